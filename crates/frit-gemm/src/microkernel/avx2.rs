//! Microkernels for AVX2, in which a vector is two registers.

use std::arch::x86_64::*;

use super::{Arithmetic, Job};

/// The arithmetic of a pair of registers, from that of one.
macro_rules! pairs {
    ($register:ty, $splat:ident, $add:ident, $step:expr) => {
        Arithmetic {
            splat: |x| [$splat(x); 2],
            step: |sums: [$register; 2], x: [$register; 2], y: [$register; 2]| {
                [$step(x[0], y[0], sums[0]), $step(x[1], y[1], sums[1])]
            },
            add: |x: [$register; 2], y: [$register; 2], _| [$add(x[0], y[0]), $add(x[1], y[1])],
            bias: None,
        }
    };
}

#[target_feature(enable = "avx2,fma")]
pub fn f32(job: Job) {
    pairs!(__m256, _mm256_set1_ps, _mm256_add_ps, _mm256_fmadd_ps).by_halves(job);
}

#[target_feature(enable = "avx2,fma")]
pub fn f64(job: Job) {
    pairs!(__m256d, _mm256_set1_pd, _mm256_add_pd, _mm256_fmadd_pd).by_halves(job);
}

#[target_feature(enable = "avx2")]
pub fn i32(job: Job) {
    let step = |x, y, sums| _mm256_add_epi32(sums, _mm256_mullo_epi32(x, y));
    pairs!(__m256i, _mm256_set1_epi32, _mm256_add_epi32, step).by_halves(job);
}

#[target_feature(enable = "avx2")]
pub fn two_i16(job: Job) {
    let step = |x, y, sums| _mm256_add_epi32(sums, _mm256_madd_epi16(x, y));
    pairs!(__m256i, _mm256_set1_epi32, _mm256_add_epi32, step).by_halves(job);
}
