//! Factorisations and solves of many small real matrices, with a matrix in each lane. One small matrix would leave the
//! processor waiting for each pivot.
//!
//! Each function does to a batch what its namesake in the crate's root does to one matrix. The arrays are aligned.

use bytemuck::{cast_slice, cast_slice_mut};
use frit_simd::{Aligned, Float, Floats, Instructions, VECTOR_BYTES, Vector, vectorised, with_floats};

use crate::interleave::{deinterleave, interleave, room};
use crate::matmuls::Solve;
use crate::number::{Element, Matrix, Number};

/// With more elements than these in each matrix, one matrix at a time is as fast, on an AMD EPYC with AVX-512.
pub const MAX_FACTORED: usize = 64 * 64;
/// Of the right-hand sides of a solve.
pub const MAX_SOLVED: usize = 32 * 32;

/// How many matrices are done at once, if so many `members` fill enough of the lanes.
pub fn lanes(element: Element, members: usize) -> Option<usize> {
    let lanes = VECTOR_BYTES / element.bytes();
    (!element.is_complex() && 2 * members >= lanes).then_some(lanes)
}

macro_rules! in_lanes {
    ($element:expr, |$zero:ident| $code:expr) => {
        if $element == Element::F32 {
            with_floats!(Instructions::best(), f32, |$zero| $code)
        } else {
            with_floats!(Instructions::best(), f64, |$zero| $code)
        }
    };
}

/// Each `i32` of `failures` tells whether a matrix is not positive definite.
pub fn cholesky(a: Matrix, factors: &mut [u8], failures: &mut [u8]) {
    in_lanes!(a.element, |zero| choleskys(zero, a, factors, cast_slice_mut(failures)));
}

pub fn lu(a: Matrix, factors: &mut [u8], pivots: &mut [u8]) {
    in_lanes!(a.element, |zero| lus(zero, a, factors, cast_slice_mut(pivots)));
}

pub fn triangular_solve(a: Matrix, b: Matrix, how: Solve, solutions: &mut [u8]) {
    in_lanes!(a.element, |zero| solves(zero, a, b, how, solutions));
}

/// Changes the matrices, a vector's worth at a time. `work` is told how many came before.
fn for_each_group<T: Float>(a: Matrix, results: &mut [u8], mut work: impl FnMut(usize, &mut [Vector])) {
    let length = a.rows * a.columns;
    let mut buffers = Aligned::zeros(2 * room::<T>(length));
    let (matrices, staging) = buffers.split_at_mut(room::<T>(length));
    let groups =
        cast_slice(a.bytes).chunks(T::LANES * length).zip(cast_slice_mut(results).chunks_mut(T::LANES * length));
    for (group, (from, to)) in groups.enumerate() {
        interleave::<T>(from, length, staging, matrices);
        work(group * T::LANES, &mut matrices[..length]);
        deinterleave::<T>(matrices, staging, length, to);
    }
}

/// `y -= factor x`.
#[inline(always)]
fn subtract_multiple<T, V: Floats<T>>(y: &mut [Vector], factor: V, x: &[Vector]) {
    for (y, &x) in y.iter_mut().zip(x) {
        *y = factor.load(*y).minus_product(factor, factor.load(x)).store();
    }
}

fn choleskys<T: Float + Number, V: Floats<T>>(zero: V, a: Matrix, factors: &mut [u8], failures: &mut [i32]) {
    let n = a.rows;
    for_each_group::<T>(a, factors, |first, a| {
        let failed = vectorised!(zero, {
            let (one, mut failed) = (zero.splat(T::of(1.0)), zero);
            for k in 0..n {
                let (done, own) = a[..(k + 1) * n].split_at_mut(k * n);
                let mut row = k;
                while row < n {
                    row += if n - row >= 4 {
                        subtract_shares::<T, V, 4>(zero, done, own, [row, k])
                    } else {
                        subtract_shares::<T, V, 1>(zero, done, own, [row, k])
                    };
                }
                let (pivot, root) = (zero.load(own[k]), zero.load(own[k]).sqrt());
                (failed, own[k]) = (zero.if_less(pivot, failed, one), root.store());
                let factor = one / root;
                for x in &mut own[k + 1..] {
                    *x = (zero.load(*x) * factor).store();
                }
            }
            [failed.store()]
        });
        failures[first..].iter_mut().zip(cast_slice::<_, T>(&failed)).for_each(|(to, x)| *to = x.wide().re as i32);
    });
}

/// Subtracts from some rows of column `k` what the columns that are done add to them. Returns how many rows.
#[inline(always)]
fn subtract_shares<T, V: Floats<T>, const ROWS: usize>(
    zero: V,
    done: &[Vector],
    own: &mut [Vector],
    [row, k]: [usize; 2],
) -> usize {
    let mut sums = [zero; ROWS];
    for column in done.chunks_exact(own.len()) {
        let factor = zero.load(column[k]);
        for (sum, &x) in sums.iter_mut().zip(&column[row..][..ROWS]) {
            *sum = sum.plus_product(factor, zero.load(x));
        }
    }
    for (x, sum) in own[row..][..ROWS].iter_mut().zip(sums) {
        *x = (zero.load(*x) - sum).store();
    }
    ROWS
}

fn lus<T: Float + Number, V: Floats<T>>(zero: V, a: Matrix, factors: &mut [u8], pivots: &mut [i32]) {
    let (m, n, steps) = (a.rows, a.columns, a.rows.min(a.columns));
    for_each_group::<T>(a, factors, |first, a| {
        vectorised!(zero, {
            let one = zero.splat(T::of(1.0));
            for k in 0..steps {
                let mut row = zero.splat(T::of(k as f64));
                let (mut best, mut largest) = (row, magnitude(zero.load(a[k * m + k]), zero));
                for &x in &a[k * m..][k + 1..m] {
                    let size = magnitude(zero.load(x), zero);
                    row = row + one;
                    (best, largest) = (largest.if_less(size, row, best), largest.if_less(size, size, largest));
                }
                let (best, numbers) = ([best.store()], cast_slice_mut::<_, T>(a));
                let members = pivots[first * steps..].chunks_exact_mut(steps).zip(cast_slice::<_, T>(&best));
                for (lane, (pivots, best)) in members.enumerate() {
                    let best = best.wide().re as usize;
                    pivots[k] = best as i32 + 1;
                    if best != k {
                        (0..n).for_each(|j| {
                            numbers.swap((j * m + k) * T::LANES + lane, (j * m + best) * T::LANES + lane)
                        });
                    }
                }

                let (own, rest) = a[k * m..].split_at_mut(m);
                // Below a pivot of zero nothing is divided. One that is NaN stays, through the product.
                let divisor = zero.if_less(largest, zero.load(own[k]), one + zero * largest);
                for x in &mut own[k + 1..] {
                    *x = (zero.load(*x) / divisor).store();
                }
                for column in rest.chunks_exact_mut(m) {
                    let top = zero.load(column[k]);
                    subtract_multiple(&mut column[k + 1..], top, &own[k + 1..]);
                }
            }
        });
    });
}

#[inline(always)]
fn magnitude<T, V: Floats<T>>(x: V, zero: V) -> V {
    x.if_less(zero, zero - x, x)
}

fn solves<T: Float + Number, V: Floats<T>>(zero: V, a: Matrix, b: Matrix, how: Solve, solutions: &mut [u8]) {
    let (n, numbers, transposed) = (a.rows, cast_slice::<_, T>(a.bytes), how.transpose == how.left);
    let mut buffers = Aligned::zeros(2 * room::<T>(n * n));
    let (triangles, staging) = buffers.split_at_mut(room::<T>(n * n));
    // Strides bring every kind of solve to the left.
    let [down, across] = if transposed { [n, 1] } else { [1, n] };
    let [step, next, count] = if how.left { [1, b.rows, b.columns] } else { [b.rows, 1, b.rows] };
    for_each_group::<T>(b, solutions, |first, x| {
        let own = &numbers[first * n * n..];
        interleave(&own[..own.len().min(T::LANES * n * n)], n * n, staging, triangles);
        vectorised!(zero, {
            for done in 0..n {
                let (k, later) =
                    if how.lower == transposed { (n - 1 - done, 0..n - 1 - done) } else { (done, done + 1..n) };
                for j in 0..count {
                    let mut solved = zero.load(x[k * step + j * next]);
                    if !how.unit_diagonal {
                        solved = solved / zero.load(triangles[k * n + k]);
                        x[k * step + j * next] = solved.store();
                    }
                    for i in later.clone() {
                        let (place, factor) =
                            (&mut x[i * step + j * next], zero.load(triangles[i * down + k * across]));
                        *place = zero.load(*place).minus_product(factor, solved).store();
                    }
                }
            }
        });
    });
}
