//! The Cholesky factorisation and the triangular solve of a few large matrices.
//!
//! A panel is a loop over *blocks* of one shape, so that it needs few kernels. Each iteration finishes one block, and
//! then subtracts its share from the whole panel in one product. What that does to the finished part is never read.
//!
//! Both take a lower triangle, and extend it by the identity to a whole number of blocks.

use std::ops::Range;

use super::notation::Dim::{Columns, Rows};
use super::notation::{Array, repeat};
use super::triangular::{factor_panel, substitute};

const FACTOR_BLOCK: usize = 64;
const SOLVE_BLOCK: usize = 128;
/// The rows below a diagonal block that are factored together.
const STRIP: usize = 32;

/// Each panel adds kernels, so they have no fewer blocks and are no more numerous than this.
const MIN_BLOCKS: usize = 16;
const MAX_PANELS: usize = 4;

/// Blocks do more work, to have less of it in sequence. That gains nothing for a batch which fills the device.
const MIN_ORDER: usize = 257;
const MAX_MEMBERS: usize = 16;

pub(super) fn pays(a: Array) -> bool {
    a.len(Rows) >= MIN_ORDER && a.resized(1, 1).iter().product::<usize>() <= MAX_MEMBERS
}

pub(super) fn cholesky(a: Array<'_>) -> Array<'_> {
    let mut rest = extended(a, FACTOR_BLOCK, false);
    let order = rest.len(Rows);
    let mut panels = Vec::new();
    for part in panel_ranges(order, FACTOR_BLOCK) {
        let (width, height) = (part.len(), order - part.start);
        let panel = rest.part(Columns, 0..width);
        let [_, panel] =
            repeat(width / FACTOR_BLOCK, [panel, panel.zeros(&panel.shape())], |iteration, [left, factor]| {
                let first = iteration * FACTOR_BLOCK;
                let block = factor_block(left.window(Columns, first, FACTOR_BLOCK), first);
                [left - block.times(block.part(Rows, 0..width).adjoint()), factor.update(Columns, first, block)]
            });
        let below = panel.part(Rows, width..height);
        rest = rest.block(width..height, width..height) - below.times(below.adjoint());
        panels.push(Array::concatenate(Rows, &[a.zeros(&a.resized(part.start, width)), panel]));
    }
    Array::concatenate(Columns, &panels).block(0..a.len(Rows), 0..a.len(Rows))
}

/// Factors a block of columns that meets the diagonal at row `first`. Each strip of rows is factored beneath a copy of
/// the diagonal block, so that it needs nothing from any other, and no inverse is formed.
fn factor_block<'b>(block: Array<'b>, first: Array<'b>) -> Array<'b> {
    let (batch, strips) = (&block.shape()[..block.dim(Rows)], block.len(Rows) / STRIP);
    let stacked = |count: usize, rows: usize| [batch, &[count, rows, FACTOR_BLOCK]].concat();
    let diagonal = block.window(Rows, first, FACTOR_BLOCK);
    let copies = diagonal.reshape(&stacked(1, FACTOR_BLOCK)).stretch(&stacked(strips, FACTOR_BLOCK));
    let factors = factor_panel(Array::concatenate(Rows, &[copies, block.reshape(&stacked(strips, STRIP))]));
    // The strips that are the diagonal block itself come out as its factor, with garbage above the diagonal.
    let factor = factors.part(Rows, FACTOR_BLOCK..FACTOR_BLOCK + STRIP).reshape(&block.shape());
    let (rows, diagonal) = (block.indices(Rows), block.indices(Columns) + first);
    rows.gt(diagonal).select(factor, rows.eq(diagonal).select(factor.re(), 0.0))
}

/// Forward substitution by blocks. A product with a diagonal block's inverse would have less work in sequence, but that
/// inverse can overflow, or lose all digits, where the solution does neither.
pub(super) fn solve<'b>(a: Array<'b>, sides: Array<'b>, unit_diagonal: bool) -> Array<'b> {
    let lower = extended(a, SOLVE_BLOCK, unit_diagonal);
    let order = lower.len(Rows);
    let padding = sides.zeros(&sides.shape_with(Rows, order - a.len(Rows)));
    let (mut rest, mut solved) = (Array::concatenate(Rows, &[sides, padding]), Vec::new());
    for part in panel_ranges(order, SOLVE_BLOCK) {
        let (own, [top, later]) = (lower.block(part.clone(), part.clone()), rest.split(Rows, part.len()));
        let [_, x] = repeat(part.len() / SOLVE_BLOCK, [top, top.zeros(&top.shape())], |iteration, [left, solution]| {
            let first = iteration * SOLVE_BLOCK;
            let columns = own.window(Columns, first, SOLVE_BLOCK);
            let [diagonal, wanted] = [columns, left].map(|all| all.window(Rows, first, SOLVE_BLOCK));
            let x = substitute(diagonal, wanted, unit_diagonal);
            [left - columns.times(x), solution.update(Rows, first, x)]
        });
        rest = later - lower.block(part.end..order, part).times(x);
        solved.push(x);
    }
    Array::concatenate(Rows, &solved).part(Rows, 0..a.len(Rows))
}

fn panel_ranges(order: usize, block: usize) -> impl Iterator<Item = Range<usize>> {
    let width = order.div_ceil((order / block / MIN_BLOCKS).clamp(1, MAX_PANELS)).next_multiple_of(block);
    (0..order).step_by(width).map(move |start| start..order.min(start + width))
}

/// The lower triangle, with zeros above it, and then the identity up to a multiple of `block`.
fn extended(a: Array<'_>, block: usize, unit_diagonal: bool) -> Array<'_> {
    let (order, identity) = (a.len(Rows), a.identity(a.len(Rows), a.len(Rows)));
    let is_read = if unit_diagonal { Array::gt } else { Array::ge }(a.indices(Rows), a.indices(Columns));
    let more = order.next_multiple_of(block) - order;
    is_read.select(a, identity).beside_diagonally(a.identity(more, more))
}
