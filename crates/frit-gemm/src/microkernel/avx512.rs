//! Microkernels for AVX-512.

use std::arch::x86_64::*;

use frit_simd::Registers;

use super::{Arithmetic, Job};

#[target_feature(enable = "avx512f")]
pub fn f32(job: Job) {
    let (splat, step) = (|x| _mm512_set1_ps(x), |sums, x, y| _mm512_fmadd_ps(x, y, sums));
    Arithmetic { splat, step, add: |x, y, _| _mm512_add_ps(x, y), bias: None }.by_pairs(job);
}

#[target_feature(enable = "avx512f")]
pub fn f64(job: Job) {
    let (splat, step) = (|x| _mm512_set1_pd(x), |sums, x, y| _mm512_fmadd_pd(x, y, sums));
    Arithmetic { splat, step, add: |x, y, _| _mm512_add_pd(x, y), bias: None }.by_pairs(job);
}

#[target_feature(enable = "avx512f")]
pub fn i32(job: Job) {
    let (splat, step) = (|x| _mm512_set1_epi32(x), |sums, x, y| _mm512_add_epi32(sums, _mm512_mullo_epi32(x, y)));
    Arithmetic { splat, step, add: |x, y, _| _mm512_add_epi32(x, y), bias: None }.by_pairs(job);
}

#[target_feature(enable = "avx512f,avx512bf16")]
pub fn two_bf16(job: Job) {
    let pairs = |x: __m512| __m512bh::load(x.store());
    let (splat, step) = (|x| _mm512_set1_ps(x), |sums, x, y| _mm512_dpbf16_ps(sums, pairs(x), pairs(y)));
    Arithmetic { splat, step, add: |x, y, _| _mm512_add_ps(x, y), bias: None }.by_pairs(job);
}

#[target_feature(enable = "avx512f,avx512vnni")]
pub fn four_i8(job: Job) {
    let (splat, step) = (|x| _mm512_set1_epi32(x), |sums, x, y| _mm512_dpbusd_epi32(sums, x, y));
    let add = |x, y, excess: Option<_>| _mm512_sub_epi32(_mm512_add_epi32(x, y), excess.expect("there is a bias"));
    Arithmetic { splat, step, add, bias: Some(i32::from_ne_bytes([128; 4])) }.by_pairs(job);
}
