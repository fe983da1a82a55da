//! The singular value decomposition of a matrix that has *weights* in its first row and *poles* on the rest of its
//! diagonal. The first pole is zero, the others rise strictly, and the largest element is near 1.
//!
//! Its values are the roots of the secular equation `1 + Σ weight² / (pole² - value²) = 0`, one after each pole. The
//! vectors depend on those denominators, which would cancel, so a root is held as its distance from the nearest pole.

use faer::Mat;
use frit_simd::{Lanes, vectorised};

use crate::householder::norm;
use crate::padded::{CHUNK, Chunk};

/// The first weight cannot be deflated. If it is less than this, it is raised, to keep its root off the pole.
const LEAST_WEIGHT: f64 = f64::EPSILON * f64::EPSILON;
/// Interpolation takes four or five steps for most roots. After this many, every other step is a bisection.
const PATIENCE: usize = 10;

/// The values, `u` and `v`.
pub(super) fn decompose(poles: &[f64], weights: Vec<f64>) -> (Vec<f64>, [Mat<f64>; 2]) {
    vectorised!(solve(poles, weights))
}

#[inline(always)]
fn solve(poles: &[f64], mut weights: Vec<f64>) -> (Vec<f64>, [Mat<f64>; 2]) {
    let n = poles.len();
    weights[0] = weights[0].abs().max(LEAST_WEIGHT).copysign(weights[0]);
    let mut denominators = Mat::zeros(n, n);
    let mut values = Vec::with_capacity(n);
    for k in 0..n {
        values.push(root(poles, &weights, k, denominators.col_as_slice_mut(k)));
    }

    // The vectors are orthogonal only if the roots are exact. So the weights are replaced by those for which they are,
    // by Löwner's formula.
    let mut squares = denominators.col_as_slice(n - 1).to_vec();
    for k in 0..n - 1 {
        let (own, pair) = (denominators.col_as_slice(k), [poles[k], poles[k + 1]]);
        for (j, ((square, denominator), &pole)) in squares.iter_mut().zip(own).zip(poles).enumerate() {
            *square *= denominator / gap(pole, if k >= j { pair[1] } else { pair[0] });
        }
    }
    weights.iter_mut().zip(squares).for_each(|(weight, square)| *weight = square.abs().sqrt().copysign(*weight));

    let (mut u, mut v) = (Mat::zeros(n, n), denominators);
    for k in 0..n {
        let (u, v) = (u.col_as_slice_mut(k), v.col_as_slice_mut(k));
        for ((u, v), (weight, pole)) in u.iter_mut().zip(&mut *v).zip(weights.iter().zip(poles)) {
            *v = weight / *v;
            *u = pole * *v;
        }
        u[0] = -1.0;
        for column in [u, v] {
            let factor = norm(column).recip();
            for x in column {
                *x *= factor;
            }
        }
    }
    (values, [u, v])
}

/// `x² - y²`, without cancellation.
#[inline(always)]
fn gap(x: f64, y: f64) -> f64 {
    (x - y) * (x + y)
}

/// The root after pole `k`. `gaps` receives each pole's square less the root's.
#[inline(always)]
fn root(poles: &[f64], weights: &[f64], k: usize, gaps: &mut [f64]) -> f64 {
    let measure_from = |origin: usize, gaps: &mut [f64]| {
        gaps.iter_mut().zip(poles).for_each(|(place, &pole)| *place = gap(pole, poles[origin]));
    };
    // The unknown is `x = root² - poles[origin]²`, and it lies between zero and where it starts.
    let (mut origin, is_last) = (k, k + 1 == poles.len());
    measure_from(origin, gaps);
    let mut x = if is_last { weights.iter().map(|weight| weight * weight).sum() } else { gaps[k + 1] / 2.0 };
    let mut sums = Sums::at(x, gaps, weights, k);
    if !is_last && sums.total() < 0.0 {
        (origin, x) = (k + 1, -x);
        measure_from(origin, gaps);
    }

    let (mut near, mut far) = (0.0, x.abs());
    for step in 0.. {
        if sums.is_rounding_error() {
            break;
        }
        *(if (sums.total() < 0.0) == (origin == k) { &mut near } else { &mut far }) = x.abs();
        let mut next = sums.interpolate(x, gaps, k, origin) * x.signum();
        if !(near < next && next < far) || (step >= PATIENCE && step % 2 == 0) {
            // Halving the floats that lie between the bounds ends in 64 steps, however near to zero the root is.
            next = f64::from_bits(near.to_bits().midpoint(far.to_bits()));
            if next == near {
                break;
            }
        }
        x = next.copysign(x);
        sums = Sums::at(x, gaps, weights, k);
    }
    gaps.iter_mut().for_each(|gap| *gap -= x);
    (poles[origin] * poles[origin] + x).sqrt()
}

/// The terms of the equation and their derivatives, summed over the poles before a root and over those after it.
struct Sums {
    terms: [f64; 2],
    slopes: [f64; 2],
}

impl Sums {
    #[inline(always)]
    fn at(x: f64, gaps: &[f64], weights: &[f64], k: usize) -> Self {
        let add = |(terms, slopes): (f64, f64), (gap, weight): (&f64, &f64)| {
            let ratio = weight / (gap - x);
            (terms + weight * ratio, slopes + ratio * ratio)
        };
        let whole = |gaps: &[[f64; CHUNK]], weights: &[[f64; CHUNK]]| {
            vectorised!({
                let [mut terms, mut slopes] = [Chunk::splat(0.0); 2];
                for (&gaps, &weights) in gaps.iter().zip(weights) {
                    let ratios = Lanes(weights) / (Lanes(gaps) - Chunk::splat(x));
                    (terms, slopes) = (terms + Lanes(weights) * ratios, slopes + ratios * ratios);
                }
                (terms.reduce(|x, y| x + y), slopes.reduce(|x, y| x + y))
            })
        };
        // The nearest poles have the largest terms, and come last.
        let (early, late) = (k / CHUNK * CHUNK, gaps.len() - gaps.len().saturating_sub(k + 2) / CHUNK * CHUNK);
        let [before, after] =
            [0..early, late..gaps.len()].map(|far| whole(gaps[far.clone()].as_chunks().0, weights[far].as_chunks().0));
        let before = gaps[early..=k].iter().zip(&weights[early..=k]).fold(before, add);
        let after = gaps[k + 1..late].iter().zip(&weights[k + 1..late]).rfold(after, add);
        Self { terms: [before.0, after.0], slopes: [before.1, after.1] }
    }

    fn total(&self) -> f64 {
        1.0 + self.terms[0] + self.terms[1]
    }

    fn is_rounding_error(&self) -> bool {
        self.total().abs() <= 2.0 * f64::EPSILON * (1.0 - self.terms[0] + self.terms[1])
    }

    /// The root of the function that has the same value and slopes at `x`, and only the poles beside the root (Li's
    /// "middle way").
    fn interpolate(&self, x: f64, gaps: &[f64], k: usize, origin: usize) -> f64 {
        let [own_slope, other_slope] = [self.slopes[origin - k], self.slopes[k + 1 - origin]];
        let (own, constant) = (own_slope * x * x, self.total() + own_slope * x);
        let Some(&pole) = gaps.get(2 * k + 1 - origin) else { return own / constant };
        let (other, constant) = (other_slope * (pole - x).powi(2), constant - other_slope * (pole - x));
        // It is a root of `constant x² - linear x + own pole`.
        let linear = constant * pole + own + other;
        let radical = (linear * linear - 4.0 * constant * own * pole).abs().sqrt();
        if linear > 0.0 { 2.0 * own * pole / (linear + radical) } else { (linear - radical) / (2.0 * constant) }
    }
}
