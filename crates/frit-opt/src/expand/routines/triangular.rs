//! The Cholesky factorisation and the triangular solve.
//!
//! Both are brought to a lower triangle by views, and both go through it in panels. Most of the work is in the products
//! that subtract a panel's share from what remains. The largest matrices go to [`blocked`] instead.
//!
//! What lies above the diagonal is either never read, or only reaches values that a select discards.

use frit_types::TriangularSolve;

use super::blocked;
use super::matrix::panel_ranges;
use super::notation::Dim::{Columns, Rows};
use super::notation::{Array, repeat};

pub(super) fn cholesky(a: Array<'_>, lower: bool) -> Array<'_> {
    // The transpose of `uᴴ u` is `l lᴴ`, where `l` is the transpose of `u`.
    let a = if lower { a } else { a.transpose() };
    let factor = if blocked::pays(a) { blocked::cholesky(a) } else { factor_in_panels(a) };
    if lower { factor } else { factor.transpose() }
}

fn factor_in_panels(a: Array<'_>) -> Array<'_> {
    let (mut rest, order) = (a, a.len(Rows));
    let mut panels = Vec::new();
    for part in panel_ranges(order) {
        let (width, height) = (part.len(), order - part.start);
        let panel = rest.part(Columns, 0..width);
        let panel = if width == 1 { factor_column(panel) } else { factor_panel(panel) };
        let below = panel.part(Rows, width..height);
        let beside = below.adjoint();
        rest = rest.block(width..height, width..height) - below.times(beside);
        panels.push(Array::concatenate(Rows, &[a.zeros(&a.resized(part.start, width)), panel]));
    }
    Array::concatenate(Columns, &panels)
}

/// Scales a column that starts on the diagonal.
fn factor_column(column: Array<'_>) -> Array<'_> {
    let root = pivot_root(column.part(Rows, 0..1));
    let factor = Array::concatenate(Rows, &[root, column.part(Rows, 1..column.len(Rows)) / root]);
    if column.is_complex() { factor.to_complex() } else { factor }
}

/// Factors a panel that starts on the diagonal. Each iteration writes one column, from those before it; the columns
/// after it are still zero, and add nothing.
pub(super) fn factor_panel(panel: Array<'_>) -> Array<'_> {
    repeat(panel.len(Columns), [panel.zeros(&panel.shape())], |j, [factor]| {
        let row = factor.at(Rows, j).adjoint();
        let column = panel.at(Columns, j) - factor.times(row);
        let root = pivot_root(column.at(Rows, j));
        let (scaled, rows) = (column / root, column.indices(Rows));
        [factor.update(Columns, j, rows.gt(j).select(scaled, rows.eq(j).select(root, 0.0)))]
    })[0]
}

/// The square root of a pivot's real part, or NaN if that is not positive.
fn pivot_root(pivot: Array<'_>) -> Array<'_> {
    pivot.re().gt(0.0).select(pivot.re().sqrt(), f64::NAN)
}

pub(super) fn solve<'b>(mut a: Array<'b>, mut sides: Array<'b>, how: TriangularSolve) -> Array<'b> {
    if how.conjugate {
        a = a.conjugate();
    }
    // A solve from the right is the transpose of one from the left.
    if !how.left {
        sides = sides.transpose();
    }
    let transposed = how.transpose == how.left;
    if transposed {
        a = a.transpose();
    }
    // With its unknowns in the opposite order, an upper triangle is a lower one.
    let upper = how.lower == transposed;
    if upper {
        (a, sides) = (a.reverse(&[Rows, Columns]), sides.reverse(&[Rows]));
    }
    let x = match blocked::pays(a) {
        true if upper => blocked::solve(a, sides, how.unit_diagonal).reverse(&[Rows]),
        true => blocked::solve(a, sides, how.unit_diagonal),
        false => solve_in_panels(a, sides, how.unit_diagonal, upper),
    };
    if how.left { x } else { x.transpose() }
}

/// If the unknowns are `reversed`, each panel of the solution is put back in order.
fn solve_in_panels<'b>(a: Array<'b>, mut sides: Array<'b>, unit_diagonal: bool, reversed: bool) -> Array<'b> {
    let order = a.len(Rows);
    let mut solved = Vec::new();
    for part in panel_ranges(order) {
        let (diagonal, below) = (a.block(part.clone(), part.clone()), a.block(part.end..order, part.clone()));
        let top = sides.part(Rows, 0..part.len());
        let x = match part.len() {
            1 if unit_diagonal => top,
            1 => top / diagonal,
            _ => substitute(diagonal, top, unit_diagonal),
        };
        sides = sides.part(Rows, part.len()..order - part.start) - below.times(x);
        solved.push(if reversed { x.reverse(&[Rows]) } else { x });
    }
    if reversed {
        solved.reverse();
    }
    Array::concatenate(Rows, &solved)
}

/// Forward substitution. Each iteration writes one row of the solution; the rows after it are still zero.
pub(super) fn substitute<'b>(a: Array<'b>, sides: Array<'b>, unit_diagonal: bool) -> Array<'b> {
    repeat(a.len(Rows), [sides.zeros(&sides.shape())], |j, [solution]| {
        let row = a.at(Rows, j);
        let left = row.indices(Columns).lt(j).select(row, 0.0);
        let x = sides.at(Rows, j) - left.times(solution);
        [solution.update(Rows, j, if unit_diagonal { x } else { x / row.at(Columns, j) })]
    })[0]
}
