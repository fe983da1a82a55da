//! What is done to finished sums while they are in the cache: the scale, the bias, the addend, GELU and the rounding.

use bytemuck::{Pod, cast_slice, cast_slice_mut, pod_read_unaligned};
use frit_simd::{Instructions, Lanes, VECTOR_BYTES, Vector, vectorised};
use frit_types::{DType, Matmul};

use crate::pack::from_f16;

#[derive(Clone, Copy)]
pub struct Epilogue<'a> {
    pub result: DType,
    scale: Option<f32>,
    bias: Option<&'a [u8]>,
    addend: Option<&'a [u8]>,
    gelu: bool,
}

/// Rows of sums, `stride` vectors apart.
pub struct Sums<'a> {
    pub vectors: &'a mut [Vector],
    pub stride: usize,
    pub rows: usize,
    pub columns: usize,
}

/// A rectangle of the result, which is one dense matrix of all members' rows.
pub struct Rectangle<'a> {
    /// Its first row and column.
    pub corner: [usize; 2],
    /// The columns of the whole result.
    pub width: usize,
    /// The bytes of each row, or of all at once if it is as wide as the result.
    pub pieces: Vec<&'a mut [u8]>,
}

impl Rectangle<'_> {
    /// The elements from a place of the whole result on.
    #[inline(always)]
    fn at(&mut self, row: usize, column: usize, size: usize) -> &mut [u8] {
        let (row, column) = (row - self.corner[0], column - self.corner[1]);
        match &mut self.pieces[..] {
            [all] => &mut all[(row * self.width + column) * size..],
            rows => &mut rows[row][column * size..],
        }
    }
}

impl<'a> Epilogue<'a> {
    pub fn plain(result: DType) -> Self {
        Self { result, scale: None, bias: None, addend: None, gelu: false }
    }

    /// `args` are those after the factors.
    pub fn of(matmul: &Matmul, args: &[&'a [u8]]) -> Self {
        let mut args = args.iter().copied();
        let [scale, bias, addend] = [matmul.scale, matmul.bias, matmul.addend].map(|has| has.then(|| args.next())?);
        Self { result: matmul.arithmetic.result, scale: scale.map(pod_read_unaligned), bias, addend, gelu: matmul.gelu }
    }

    /// Writes sums whose first belongs at a row and a column of the whole result, and spoils them.
    pub fn finish(&self, instructions: Instructions, mut sums: Sums, place: [usize; 2], to: &mut Rectangle) {
        if self.scale.is_some() || self.bias.is_some() || self.addend.is_some() || self.gelu {
            vectorised!(instructions, self.change(&mut sums, place, to.width));
        }
        match self.result {
            DType::F16 => vectorised!(instructions, store::<_, _, 16>(sums, place, to, to_f16)),
            DType::BF16 => vectorised!(instructions, store::<_, _, 16>(sums, place, to, to_bf16)),
            DType::F64 => vectorised!(instructions, store::<_, _, 8>(sums, place, to, |sum: u64| sum)),
            _ => vectorised!(instructions, store::<_, _, 16>(sums, place, to, |sum: u32| sum)),
        }
    }

    #[inline(always)]
    fn change(&self, sums: &mut Sums, [row, column]: [usize; 2], width: usize) {
        let (size, count) = (self.result.bytes(), sums.columns);
        let padded = count.next_multiple_of(VECTOR_BYTES / size_of::<f32>());
        for i in 0..sums.rows {
            let vectors = &mut sums.vectors[i * sums.stride..];
            if let Some(scale) = self.scale {
                change(vectors, padded, |sum: f32| sum * scale);
            }
            for (terms, first) in [(self.bias, column), (self.addend, (row + i) * width + column)] {
                if let Some(terms) = terms {
                    add(vectors, &terms[first * size..][..count * size], self.result);
                }
            }
            match self.result {
                DType::F64 if self.gelu => change(vectors, count, |x: f64| frit_types::gelu(x)[0]),
                DType::F32 if self.gelu => change(vectors, count, |x: f32| frit_types::gelu(x.into())[0] as f32),
                DType::F16 | DType::BF16 if self.gelu => change(vectors, padded, gelu),
                _ => {}
            }
        }
    }
}

#[inline(always)]
fn store<S: Pod, R: Pod, const LANES: usize>(
    sums: Sums,
    [row, column]: [usize; 2],
    to: &mut Rectangle,
    round: impl Fn(S) -> R,
) {
    let (vectors, size) = (cast_slice::<_, S>(sums.vectors).as_chunks::<LANES>().0, LANES * size_of::<R>());
    let (whole, rest) = (sums.columns / LANES, sums.columns % LANES * size_of::<R>());
    for i in 0..sums.rows {
        let (vectors, to) = (&vectors[i * sums.stride..], to.at(row + i, column, size_of::<R>()));
        for (to, vector) in to[..whole * size].chunks_exact_mut(size).zip(vectors) {
            to.copy_from_slice(cast_slice(&rounded(vector, &round)));
        }
        if rest > 0 {
            copy_short(&cast_slice(&rounded(&vectors[whole], &round))[..rest], &mut to[whole * size..][..rest]);
        }
    }
}

#[inline(always)]
fn rounded<S: Pod, R: Pod, const LANES: usize>(sums: &[S; LANES], round: impl Fn(S) -> R) -> [R; LANES] {
    Lanes::splat(R::zeroed())
        .each(
            #[inline(always)]
            |lane, _| round(sums[lane]),
        )
        .0
}

/// From 2 to 64 bytes, as two copies of a constant size that may overlap, which are no calls.
#[inline(always)]
fn copy_short(from: &[u8], to: &mut [u8]) {
    macro_rules! by_size {
        ($($size:literal)*) => {$(
            if let Some(last) = from.len().checked_sub($size) {
                to[..$size].copy_from_slice(&from[..$size]);
                return to[last..][..$size].copy_from_slice(&from[last..][..$size]);
            }
        )*};
    }
    by_size!(32 16 8 4 2);
}

#[inline(always)]
fn change<S: Pod>(vectors: &mut [Vector], count: usize, by: impl Fn(S) -> S) {
    for sum in &mut cast_slice_mut(vectors)[..count] {
        *sum = by(*sum);
    }
}

/// Adds terms to sums of the type in which theirs is summed.
#[inline(always)]
pub fn add(sums: &mut [Vector], terms: &[u8], dtype: DType) {
    #[inline(always)]
    fn each<S: Pod, T: Pod>(sums: &mut [Vector], terms: &[u8], add: impl Fn(S, T) -> S) {
        for (sum, &term) in cast_slice_mut(sums).iter_mut().zip(cast_slice(terms)) {
            *sum = add(*sum, term);
        }
    }
    match dtype {
        DType::F64 => each(sums, terms, |sum: f64, term: f64| sum + term),
        DType::I32 => each(sums, terms, i32::wrapping_add),
        DType::F16 => each(sums, terms, |sum: f32, term| sum + from_f16(term)),
        DType::BF16 => each(sums, terms, |sum: f32, term: u16| sum + f32::from_bits(u32::from(term) << 16)),
        _ => each(sums, terms, |sum: f32, term: f32| sum + term),
    }
}

#[inline(always)]
fn to_bf16(x: f32) -> u16 {
    let bits = x.to_bits();
    let rounded = bits.wrapping_add(0x7fff + (bits >> 16 & 1));
    ((if x.is_nan() { bits | 0x0040_0000 } else { rounded }) >> 16) as u16
}

/// It has no branch. Adding a half leaves a subnormal result in the last bits, rounded.
#[inline(always)]
fn to_f16(x: f32) -> u16 {
    const REBIAS: u32 = (127 - 15) << 23;
    let (sign, bits) = (x.to_bits() >> 16 & 0x8000, x.abs().to_bits());
    let normal = (bits.wrapping_sub(REBIAS).wrapping_add(0xfff + (bits >> 13 & 1)) >> 13).min(0x7c00);
    let subnormal = (x.abs() + 0.5).to_bits().wrapping_sub(0.5f32.to_bits());
    let magnitude = if bits < REBIAS + (1 << 23) { subnormal } else { normal };
    (sign | if x.is_nan() { 0x7e00 } else { magnitude }) as u16
}

/// [`frit_types::gelu`] as `x / (1 + exp(-2 argument))`, far within the rounding of a 16-bit type.
#[inline(always)]
fn gelu(x: f32) -> f32 {
    use std::f32::consts::{FRAC_2_SQRT_PI, LN_2, LOG2_E, SQRT_2};
    /// Adding it leaves the nearest integer in the last bits.
    const ROUNDER: f32 = (3 << 22) as f32;
    let power = (-SQRT_2 * FRAC_2_SQRT_PI * LOG2_E) * x * (1.0 + 0.044715 * x * x);
    // At the upper bound the exponent field makes an infinity.
    let power = power.clamp(-64.0, 128.0);
    let shifted = power + ROUNDER;
    let rest = (power - (shifted - ROUNDER)) * LN_2;
    let series = 1.0 + rest * (1.0 + rest * (0.5 + rest * (1.0 / 6.0 + rest * (1.0 / 24.0 + rest * (1.0 / 120.0)))));
    x / (1.0 + series * f32::from_bits(shifted.to_bits().wrapping_add(127) << 23))
}
