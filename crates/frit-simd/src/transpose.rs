//! Transposes of a square of vectors, in registers.

use bytemuck::{Pod, cast_slice, cast_slice_mut};

use crate::vector::Vector;

pub fn portable(lanes: usize, from: (&[Vector], usize), to: (&mut [Vector], usize)) {
    if lanes == 8 { square::<u64, 8>(from, to) } else { square::<u32, 16>(from, to) }
}

fn square<W: Pod, const N: usize>((from, from_step): (&[Vector], usize), (to, to_step): (&mut [Vector], usize)) {
    let (from, to): (&[W], &mut [W]) = (cast_slice(from), cast_slice_mut(to));
    for i in 0..N {
        (0..N).for_each(|j| to[i * to_step * N + j] = from[j * from_step * N + i]);
    }
}

#[cfg(target_arch = "x86_64")]
pub mod x86 {
    use std::arch::x86_64::*;

    use bytemuck::cast;

    use crate::vector::{Registers, Vector};

    #[target_feature(enable = "avx512f")]
    pub fn avx512(lanes: usize, from: (&[Vector], usize), to: (&mut [Vector], usize)) {
        if lanes == 8 { square::<8>(from, to) } else { square::<16>(from, to) }
    }

    #[target_feature(enable = "avx512f")]
    fn square<const N: usize>((from, from_step): (&[Vector], usize), (to, to_step): (&mut [Vector], usize)) {
        // The permutation moves 32 bits at a time, and counts the second register's from 16.
        let origins = |first: usize| {
            let parts = 16 / N;
            let origin = |at: usize| (first + at / parts / 2 * parts + at % parts + at / parts % 2 * 16) as u32;
            __m512i::load(cast(std::array::from_fn::<_, 16, _>(origin)))
        };
        let (low, high, mut rows) = (origins(0), origins(8), [_mm512_setzero_si512(); N]);
        for (i, row) in rows.iter_mut().enumerate() {
            *row = __m512i::load(from[i * from_step]);
        }
        let columns =
            shuffled(rows, |x, y| [_mm512_permutex2var_epi32(x, low, y), _mm512_permutex2var_epi32(x, high, y)]);
        for (i, column) in columns.iter().enumerate() {
            to[i * to_step] = column.store();
        }
    }

    #[target_feature(enable = "avx2")]
    pub fn avx2(lanes: usize, from: (&[Vector], usize), to: (&mut [Vector], usize)) {
        // Unpacking stays within each half of a register.
        let halves = |x, y| [_mm256_permute2x128_si256::<0x20>(x, y), _mm256_permute2x128_si256::<0x31>(x, y)];
        if lanes == 8 {
            by_quarters::<4>(from, to, |x, y| halves(_mm256_unpacklo_epi64(x, y), _mm256_unpackhi_epi64(x, y)));
        } else {
            by_quarters::<8>(from, to, |x, y| halves(_mm256_unpacklo_epi32(x, y), _mm256_unpackhi_epi32(x, y)));
        }
    }

    /// A register has `N` words.
    #[inline(always)]
    fn by_quarters<const N: usize>(
        (from, from_step): (&[Vector], usize),
        (to, to_step): (&mut [Vector], usize),
        zip: impl Fn(__m256i, __m256i) -> [__m256i; 2],
    ) {
        for side in 0..2 {
            let mut quarters = [[<[__m256i; 2]>::load(Vector::ZERO)[0]; N]; 2];
            for (half, quarter) in quarters.iter_mut().enumerate() {
                for (i, row) in quarter.iter_mut().enumerate() {
                    *row = <[__m256i; 2]>::load(from[(half * N + i) * from_step])[side];
                }
                *quarter = shuffled(*quarter, &zip);
            }
            for i in 0..N {
                to[(side * N + i) * to_step] = [quarters[0][i], quarters[1][i]].store();
            }
        }
    }

    /// Transposes a square by perfect shuffles. `zip` interleaves the first halves of two rows, and then the second.
    #[inline(always)]
    fn shuffled<R: Copy, const N: usize>(mut rows: [R; N], zip: impl Fn(R, R) -> [R; 2]) -> [R; N] {
        for _ in 0..N.ilog2() {
            let before = rows;
            for i in 0..N / 2 {
                [rows[2 * i], rows[2 * i + 1]] = zip(before[i], before[i + N / 2]);
            }
        }
        rows
    }
}
