//! Tridiagonal systems, by Gaussian elimination with partial pivoting.
//!
//! Each step has two candidates for the pivot row: what remains of the rows so far, and the next row. Taking the second
//! gives the upper factor a second superdiagonal. A row is kept as its three coefficients from the pivot's column on,
//! and its right-hand sides.

use super::lu::over_pivot;
use super::matrix::epsilon;
use super::notation::Dim::Rows;
use super::notation::{Array, repeat};
use frit_types::BinaryOp;

/// The diagonals are columns.
pub(super) fn solve<'b>([below, on, above]: [Array<'b>; 3], sides: Array<'b>, perturb: bool) -> Array<'b> {
    let [mut pivots, near, far, sides] = eliminate([below, on, above, sides]);
    if perturb {
        let [x, y, z] = [pivots, near, far].map(|diagonal| diagonal.largest(&[Rows]));
        let epsilon = epsilon(on.dtype());
        let least = x.max(y).max(z) * epsilon;
        // A matrix of zeros has no scale of its own.
        let least = (!least.eq(0.0)).select(least, epsilon * epsilon);
        pivots = pivots.bound().lt(least).select(pivots + pivots.re().lt(0.0).select(-least, least), pivots);
    }

    let (n, zeros) = (on.len(Rows), sides.zeros(&sides.shape_with(Rows, 1)));
    let [solution, ..] =
        repeat(n, [sides.zeros(&sides.shape()), zeros, zeros], |iteration, [solution, next, after]| {
            let i = iteration.scalar(iteration.dtype(), n as f64 - 1.0) - iteration;
            let [pivot, near, far, side] = [pivots, near, far, sides].map(|x| x.at(Rows, i));
            let x = (side - far * after - near * next) / pivot;
            [solution.update(Rows, i, x), x, next]
        });
    pivots.is_zero().reduce(&[Rows], BinaryOp::Or, 0.0).spoil(solution)
}

/// From the rows of the system to those of the upper factor.
fn eliminate<'b>([below, on, above, sides]: [Array<'b>; 4]) -> [Array<'b>; 4] {
    let n = on.len(Rows);
    let above = above.indices(Rows).lt(n - 1).select(above, 0.0);
    let [pivots, near, far, reduced] = [on, on, on, sides].map(|x| x.zeros(&x.shape()));
    let [first, second, side] = [on, above, sides].map(|x| x.part(Rows, 0..1));
    let later = [below, on, above, sides].map(|x| x.part(Rows, 1..n));

    let initial = [pivots, near, far, reduced, first, second, side];
    let [pivots, near, far, reduced, first, _, side] =
        repeat(n - 1, initial, |i, [upper @ .., first, second, side]| {
            let (old, new) = ([first, second, first.zeros(&first.shape()), side], later.map(|x| x.at(Rows, i)));
            let swap = new[0].magnitude().gt(first.magnitude());
            let [top, bottom] = [[new, old], [old, new]].map(|[x, y]| [0, 1, 2, 3].map(|k| swap.select(x[k], y[k])));
            let multiplier = over_pivot(bottom[0], top[0]);
            let [first, second, side] = [1, 2, 3].map(|k| bottom[k] - multiplier * top[k]);
            let [pivots, near, far, reduced] = [0, 1, 2, 3].map(|k| upper[k].update(Rows, i, top[k]));
            [pivots, near, far, reduced, first, second, side]
        });
    let last = on.indices(Rows).eq(n - 1);
    [last.select(first, pivots), near, far, last.select(side, reduced)]
}
