//! The Hermitian eigenvalue problem. A small matrix is made tridiagonal by reflectors, and diagonal by the implicit QR
//! iteration (Golub and Van Loan, section 8.3). A large one is faer's, which divides and conquers.

use faer::Par;
use faer::diag::Diag;
use faer::dyn_stack::{MemBuffer, MemStack};
use faer::linalg::evd::{ComputeEigenvectors, self_adjoint_evd, self_adjoint_evd_scratch};
use frit_simd::vectorised;
use frit_workers::Threads;

use crate::householder::{Reflector, TINY};
use crate::number::{Number, mirror, normalise};
use crate::padded::Padded;
use crate::reflectors::product;
use crate::rotation::Rotation;

/// The QR iteration takes about as long as faer at order 400, on an AMD EPYC with AVX-512, and less below.
const MAX_ITERATED: usize = 320;
/// A value takes about two sweeps.
const MAX_SWEEPS_PER_VALUE: usize = 30;

/// The vectors and the values, as accurate as a `rounding` of the matrix allows.
pub(crate) fn eigh<T: Number>(mut a: Padded<T>, rounding: f64, threads: Threads) -> Option<(Padded<T>, Vec<f64>)> {
    mirror(a.view_mut());
    let scale = normalise(a.view_mut())?;
    let (vectors, mut values) = if a.rows <= MAX_ITERATED { iterate(a, rounding, threads)? } else { divide(&a)? };
    values.iter_mut().for_each(|value| *value *= scale);
    Some((vectors, values))
}

fn divide<T: Number>(a: &Padded<T>) -> Option<(Padded<T>, Vec<f64>)> {
    let (mut values, mut vectors) = (Diag::zeros(a.rows), Padded::zeros(a.rows, a.rows));
    let room = self_adjoint_evd_scratch::<T>(a.rows, ComputeEigenvectors::Yes, Par::Seq, Default::default());
    let mut scratch = MemBuffer::new(room);
    let stack = MemStack::new(&mut scratch);
    self_adjoint_evd(a.view(), values.as_mut(), Some(vectors.view_mut()), Par::Seq, stack, Default::default()).ok()?;
    Some((vectors, values.column_vector().iter().map(|value: &T| value.wide().re).collect()))
}

fn iterate<T: Number>(mut a: Padded<T>, rounding: f64, threads: Threads) -> Option<(Padded<T>, Vec<f64>)> {
    let (n, height) = (a.rows, a.height);
    // The reflectors move one column on, where they are those of a QR factorisation whose first does nothing.
    let (mut packed, mut taus) = (Padded::zeros(n, n), vec![T::of(0.0)]);
    let (mut reflector, mut room) = (Reflector::new(n), Padded::zeros(n, 1));
    for k in 1..n {
        let column = &mut packed.chunks_mut()[k * height..][..height];
        column.copy_from_slice(&a.chunks()[(k - 1) * height..][..height]);
        reflector.clear(column, k);
        reflector.transform(&mut a, room.chunks_mut());
        taus.push(reflector.tau);
    }
    let mut diagonal = Vec::from_iter((0..n).map(|k| a.column(k)[k].wide().re));
    let mut beside = Vec::from_iter((1..n).map(|k| packed.column(k)[k].wide().re));
    let mut vectors = product(&packed, &taus, threads);
    vectorised!(diagonalise(&mut diagonal, &mut beside, rounding, &mut vectors))?;

    let mut order = Vec::from_iter(0..n);
    order.sort_by(|&i, &j| diagonal[i].total_cmp(&diagonal[j]));
    (0..n).for_each(|j| a.column_mut(j).copy_from_slice(vectors.column(order[j])));
    Some((a, order.into_iter().map(|j| diagonal[j]).collect()))
}

/// The *block* is the last square on the diagonal that has no negligible element beside it. A *sweep* makes a bulge at
/// its top, by Wilkinson's shift, and chases it out at the bottom.
#[inline(always)]
fn diagonalise<T: Number>(
    diagonal: &mut [f64],
    beside: &mut [f64],
    rounding: f64,
    vectors: &mut Padded<T>,
) -> Option<()> {
    let (mut last, mut sweeps_left) = (beside.len(), MAX_SWEEPS_PER_VALUE * diagonal.len());
    while last > 0 {
        let is_negligible = |k: usize| {
            beside[k] * beside[k] <= rounding * rounding * (diagonal[k] * diagonal[k + 1]).abs() + TINY * TINY
        };
        let start = (1..=last).rfind(|&k| is_negligible(k - 1)).unwrap_or(0);
        if start > 0 {
            beside[start - 1] = 0.0;
        }
        if start == last {
            last -= 1;
            continue;
        }
        sweeps_left = sweeps_left.checked_sub(1)?;
        let (half, square) = ((diagonal[last - 1] - diagonal[last]) / 2.0, beside[last - 1] * beside[last - 1]);
        let shift = diagonal[last] - square / (half + (half * half + square).sqrt().copysign(half));
        let (mut top, mut between) = (diagonal[start], beside[start]);
        let (mut kept, mut bulge) = (top - shift, between);
        for k in start..last {
            let (rotation @ Rotation { cos, sin }, length) = Rotation::clearing(kept, bulge);
            if k > start {
                beside[k - 1] = length;
            }
            let mixed = (diagonal[k + 1] - top) * sin + 2.0 * between * cos;
            (diagonal[k], top, kept) = (top + sin * mixed, diagonal[k + 1] - sin * mixed, cos * mixed - between);
            if k + 1 < last {
                (bulge, between) = (sin * beside[k + 1], cos * beside[k + 1]);
            }
            rotation.turn_neighbours(vectors, k);
        }
        (diagonal[last], beside[last - 1]) = (top, kept);
    }
    Some(())
}
