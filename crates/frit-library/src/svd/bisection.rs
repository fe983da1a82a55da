//! The singular values of an upper bidiagonal matrix by bisection, many side by side.
//!
//! The stationary qd transform factors `bᵀ b - shift`, and has as many negative pivots as there are squares of values
//! below the shift. Its roundings are those of the matrix's elements, so each value is accurate beside itself
//! (Fernando, "Accurately counting singular values of bidiagonal matrices").

use frit_simd::{Lanes, vectorised};

use crate::householder::TINY;

/// So many values are sought at once, which hides the latency of a division.
const TOGETHER: usize = 32;

/// The values, descending, each to within a `rounding`. `None` if one is too small to be squared. No element is huge.
pub(super) fn values(diagonal: &[f64], above: &[f64], rounding: f64) -> Option<Vec<f64>> {
    let squares = Vec::from_iter(diagonal.iter().zip(above.iter().chain([&0.0])).map(|(x, y)| [x * x, y * y]));
    let largest = squares.iter().fold(0.0, |largest, [x, y]| x.max(*y).max(largest));
    // Halving the floats that lie between two bounds finds the exponent first, and then a bit in each step.
    let bounds = [TINY * TINY, TINY.max(5.0 * largest)].map(f64::to_bits);
    let (n, resolution) = (diagonal.len(), (rounding / f64::EPSILON).max(1.0) as u64);
    let mut values = Vec::with_capacity(n + TOGETHER);
    while values.len() < n {
        if n - values.len() > TOGETHER / 2 {
            values.extend(vectorised!(bisect::<TOGETHER>(&squares, values.len(), bounds, resolution)));
        } else {
            values.extend(vectorised!(bisect::<{ TOGETHER / 2 }>(&squares, values.len(), bounds, resolution)));
        }
        if values[0] < 2.0 * TINY {
            return None;
        }
    }
    Some(values[..n].iter().rev().copied().collect())
}

/// The values from the one that has `first` below it.
#[inline(always)]
fn bisect<const N: usize>(squares: &[[f64; 2]], first: usize, [low, high]: [u64; 2], resolution: u64) -> [f64; N] {
    let (mut lows, mut width) = ([low; N], high - low);
    while width > resolution {
        width = width.div_ceil(2);
        let shifts = Lanes::splat(0.0).each(|lane, _| f64::from_bits(lows[lane] + width));
        let (mut counts, mut rest) = (Lanes::<u64, N>::splat(0), Lanes::<f64, N>::splat(0.0) - shifts);
        for &[own, next] in squares {
            // A pivot that is not zero is at least a rounding of its terms, so no quotient overflows.
            let least = f64::EPSILON * own + f64::MIN_POSITIVE;
            let pivots = (Lanes::splat(own) + rest).each(|_, pivot| if pivot == 0.0 { least } else { pivot });
            counts = counts.each(|lane, count| count + (pivots.0[lane].to_bits() >> 63));
            rest = rest / pivots * Lanes::splat(next) - shifts;
        }
        lows = Lanes(lows).each(|lane, low| low + if counts.0[lane] <= (first + lane) as u64 { width } else { 0 }).0;
    }
    lows.map(|low| f64::from_bits(low + width / 2).sqrt())
}
