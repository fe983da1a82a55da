//! The QR iteration on an upper bidiagonal matrix, as in Demmel and Kahan, "Accurate singular values of bidiagonal
//! matrices". Each value is accurate beside itself, however small it is beside the largest.
//!
//! The *block* is the last square on the diagonal that is not yet diagonal and has no zero above its diagonal. A
//! *sweep* makes a bulge at the block's top, and chases it out at the bottom.

use frit_simd::vectorised;

use crate::number::NEGLIGIBLE;
use crate::padded::Padded;
use crate::rotation::Rotation;

/// A shift cannot tell apart values that are nearer than a few roundings.
const TOLERANCE: f64 = 4.0 * f64::EPSILON;
/// A shift perturbs every value by a rounding of the largest. So a block takes none if its condition number is above
/// this many times its order, which is LAPACK's rule.
const MAX_CONDITION: f64 = 100.0;
/// A value takes two or three sweeps.
const MAX_SWEEPS_PER_VALUE: usize = 100;

/// Replaces the diagonal by the singular values, in no order, and multiplies `u` and `v` by the vectors.
pub(super) fn diagonalise(
    diagonal: &mut [f64],
    above: &mut [f64],
    vectors: Option<&mut [Padded<f64>; 2]>,
) -> Option<()> {
    vectorised!(iterate(diagonal, above, vectors))
}

#[inline(always)]
fn iterate(diagonal: &mut [f64], above: &mut [f64], mut vectors: Option<&mut [Padded<f64>; 2]>) -> Option<()> {
    let (mut end, mut sweeps_left) = (diagonal.len(), MAX_SWEEPS_PER_VALUE * diagonal.len());
    while end > 1 {
        let start = (1..end).rfind(|&k| above[k - 1].abs() <= NEGLIGIBLE).unwrap_or(0);
        if start + 1 == end {
            end = start;
            continue;
        }
        let mut block = Block { diagonal: &mut diagonal[start..end], above: &mut above[start..end - 1] };
        let Some(least) = block.split_or_estimate() else { continue };
        sweeps_left = sweeps_left.checked_sub(1)?;
        let record = Record { vectors: vectors.as_deref_mut(), start };
        if largest(block.diagonal).max(largest(block.above)) >= MAX_CONDITION * (end - start) as f64 * least {
            block.sweep_without_shift(record);
        } else {
            block.sweep(record);
        }
    }
    for (k, value) in diagonal.iter_mut().enumerate().filter(|(_, value)| value.is_sign_negative()) {
        *value = -*value;
        vectors.iter_mut().for_each(|[_, v]| v.column_mut(k).iter_mut().for_each(|x| *x = -*x));
    }
    Some(())
}

pub(super) fn largest(numbers: &[f64]) -> f64 {
    numbers.iter().fold(0.0, |largest, x| if x.abs() > largest { x.abs() } else { largest })
}

/// The vectors, and where the block starts.
struct Record<'a> {
    vectors: Option<&'a mut [Padded<f64>; 2]>,
    start: usize,
}

impl Record<'_> {
    /// Takes the rotations of a row of the block.
    #[inline(always)]
    fn add(&mut self, k: usize, [left, right]: [Rotation; 2]) {
        if let Some([u, v]) = &mut self.vectors {
            left.turn_neighbours(u, self.start + k);
            right.turn_neighbours(v, self.start + k);
        }
    }
}

struct Block<'a> {
    diagonal: &'a mut [f64],
    above: &'a mut [f64],
}

impl Block<'_> {
    /// Clears an element above the diagonal that matters to no value, or else estimates the least value.
    fn split_or_estimate(&mut self) -> Option<f64> {
        let last = self.above.len() - 1;
        if self.above[last].abs() <= TOLERANCE * self.diagonal[last + 1].abs() {
            self.above[last] = 0.0;
            return None;
        }
        let (mut running, mut least) = (self.diagonal[0].abs(), self.diagonal[0].abs());
        for (above, next) in self.above.iter_mut().zip(&self.diagonal[1..]) {
            if above.abs() <= TOLERANCE * running {
                *above = 0.0;
                return None;
            }
            running = next.abs() * (running / (running + above.abs()));
            least = least.min(running);
        }
        Some(least)
    }

    /// Shifts by the lesser singular value of the last two rows.
    #[inline(always)]
    fn sweep(self, mut record: Record) {
        let Self { diagonal, above } = self;
        let last = above.len() - 1;
        let [a, b, c] = [diagonal[last], above[last], diagonal[last + 1]].map(f64::abs);
        let shift = a * (2.0 * c / ((a + c).hypot(b) + (a - c).hypot(b)));

        let first = diagonal[0];
        let (mut kept, mut bulge) = ((first.abs() - shift) * (first.signum() + shift / first), above[0]);
        for k in 0..=last {
            let (right, length) = Rotation::clearing(kept, bulge);
            if k > 0 {
                above[k - 1] = length;
            }
            let ((top, beside), (below, next)) = (right.of(diagonal[k], above[k]), right.of(0.0, diagonal[k + 1]));
            let (left, length) = Rotation::clearing(top, below);
            diagonal[k] = length;
            (kept, diagonal[k + 1]) = left.of(beside, next);
            if k < last {
                (bulge, above[k + 1]) = left.of(0.0, above[k + 1]);
            }
            record.add(k, [left, right]);
        }
        above[last] = kept;
    }

    /// Without a shift a sweep subtracts nothing, so no digits cancel. It also moves a zero to the bottom.
    #[inline(always)]
    fn sweep_without_shift(self, mut record: Record) {
        let Self { diagonal, above } = self;
        let (last, mut left, mut right) = (above.len() - 1, Rotation::IDENTITY, Rotation::IDENTITY);
        for k in 0..=last {
            let length;
            (right, length) = Rotation::clearing(diagonal[k] * right.cos, above[k]);
            if k > 0 {
                above[k - 1] = left.sin * length;
            }
            (left, diagonal[k]) = Rotation::clearing(left.cos * length, diagonal[k + 1] * right.sin);
            record.add(k, [left, right]);
        }
        let rest = diagonal[last + 1] * right.cos;
        (diagonal[last + 1], above[last]) = (rest * left.cos, rest * left.sin);
    }
}
