//! The LU factorisation.
//!
//! A small matrix is held as separate rows, which selects exchange. A large one goes in panels. Row numbers are kept in
//! matrices of one column, so that they move as the rows do.

use frit_types::TriangularSolve;

use super::matrix::{SMALL, panel_ranges};
use super::notation::Dim::{Columns, Rows};
use super::notation::{Array, repeat};
use super::triangular::solve;

/// Gives the factors, the pivots and the rows' origins.
pub(super) fn lu(a: Array<'_>) -> [Array<'_>; 3] {
    let factor = if a.len(Rows).max(a.len(Columns)) <= SMALL { by_rows } else { by_panels };
    factor(a, a.numbers(Rows))
}

fn by_rows<'b>(a: Array<'b>, origins: Array<'b>) -> [Array<'b>; 3] {
    let [m, n] = a.size();
    let [mut rows, mut origins] = [a, origins].map(|all| (0..m).map(|i| all.part(Rows, i..i + 1)).collect::<Vec<_>>());
    let (numbers, mut pivots) = (origins.clone(), Vec::new());
    for k in 0..m.min(n) {
        let magnitude = |row: Array<'b>| row.part(Columns, k..k + 1).magnitude();
        let (mut pivot, mut largest) = (numbers[k], magnitude(rows[k]));
        for i in k + 1..m {
            let size = magnitude(rows[i]);
            let is_larger = size.gt(largest);
            (pivot, largest) = (is_larger.select(numbers[i], pivot), is_larger.select(size, largest));
        }
        pivots.push(pivot);
        for i in k + 1..m {
            let is_pivot = pivot.eq(numbers[i]);
            for list in [&mut rows, &mut origins] {
                (list[k], list[i]) = (is_pivot.select(list[i], list[k]), is_pivot.select(list[k], list[i]));
            }
        }
        let cut = |row: Array<'b>| [0..k, k..k + 1, k + 1..n].map(|part| row.part(Columns, part));
        let [_, diagonal, top] = cut(rows[k]);
        for row in &mut rows[k + 1..] {
            let [done, element, rest] = cut(*row);
            let multiplier = over_pivot(element, diagonal);
            *row = Array::concatenate(Columns, &[done, multiplier, rest - multiplier * top]);
        }
    }
    [rows, pivots, origins].map(|list| Array::concatenate(Rows, &list))
}

fn by_panels<'b>(mut rest: Array<'b>, mut origins: Array<'b>) -> [Array<'b>; 3] {
    let [m, n] = rest.size();
    // The multipliers so far, in the rows that are not finished.
    let mut left = rest.part(Columns, 0..0);
    let mut finished: [Vec<Array>; 3] = Default::default();
    for part in panel_ranges(m.min(n)) {
        let width = part.len();
        let [panel, right] = rest.split(Columns, width);
        let [panel, pivots, order] = factor_panel(panel);
        let [permuted, right, numbers] = [left, right, origins].map(|x| x.take(Rows, order));
        let both = Array::concatenate(Columns, &[permuted, panel]);
        let [[done, lower], [mut upper, right], [numbers, later]] =
            [both, right, numbers].map(|x| x.split(Rows, width));
        let [diagonal, multipliers] = panel.split(Rows, width);
        if part.end < n {
            let how = TriangularSolve { left: true, lower: true, unit_diagonal: true, ..TriangularSolve::default() };
            upper = solve(diagonal, upper, how);
        }
        (rest, left, origins) = (right - multipliers.times(upper), lower, later);

        let bands = [Array::concatenate(Columns, &[done, upper]), pivots + part.start, numbers];
        finished.iter_mut().zip(bands).for_each(|(list, band)| list.push(band));
    }
    if m > n {
        finished[0].push(left);
        finished[2].push(origins);
    }
    finished.map(|list| Array::concatenate(Rows, &list))
}

/// Each iteration exchanges two rows of the panel, and eliminates below the pivot.
fn factor_panel(panel: Array<'_>) -> [Array<'_>; 3] {
    let (width, numbers) = (panel.len(Columns), panel.numbers(Rows));
    repeat(width, [panel, numbers.part(Rows, 0..width), numbers], |k, [panel, pivots, order]| {
        let column = panel.at(Columns, k);
        let pivot = column.magnitude().find_largest(Rows, k);
        let [[panel, top], [order, _], [column, diagonal]] = [panel, order, column].map(|x| x.exchange(Rows, k, pivot));
        let (multipliers, columns) = (over_pivot(column, diagonal), panel.indices(Columns));
        let below = columns.gt(k).select(panel - multipliers * top, columns.eq(k).select(multipliers, panel));
        [panel.indices(Rows).gt(k).select(below, panel), pivots.update(Rows, k, pivot), order]
    })
}

/// Divides by a pivot, unless it is zero.
pub(super) fn over_pivot<'b>(x: Array<'b>, pivot: Array<'b>) -> Array<'b> {
    x / (!pivot.is_zero()).select(pivot, 1.0)
}
