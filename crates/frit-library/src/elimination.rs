//! The Cholesky and LU factorisations. Each does the left half of its columns, subtracts their share from the right
//! half, and does that. Narrow matrices are left-looking: a column takes the shares of several before it at once.

use faer::MatMut;
use faer::reborrow::{Reborrow, ReborrowMut};
use frit_simd::vectorised;
use frit_workers::{Threads, share};

use crate::matmuls::{Solve, TILE_COLUMNS, add_matmul, adjoint, bands, column, plain, solve};
use crate::number::Number;
use crate::padded::{CHUNK, Chunk, Padded, numbers, numbers_mut, subtract_columns};

/// Up to this order a matrix of `f32` about fits the first-level cache, and is not halved.
const MAX_UNBLOCKED: usize = 128;
/// Nor is a tall one of so few columns.
const FEW_COLUMNS: usize = 16;

/// Whether the matrix is positive definite. Its upper triangle is left undefined.
pub(crate) fn cholesky<T: Number>(a: &mut Padded<T>, threads: Threads) -> bool {
    if a.rows <= MAX_UNBLOCKED {
        vectorised!(cholesky_by_columns(a))
    } else {
        cholesky_by_halves(a.view_mut(), threads)
    }
}

/// Takes one step for each of `pivots`, which receive the rows that were exchanged.
pub(crate) fn lu<T: Number>(a: &mut Padded<T>, pivots: &mut [usize], threads: Threads) {
    if is_narrow(a.rows, pivots) {
        vectorised!(lu_by_panels(a, pivots))
    } else {
        lu_by_halves(a.view_mut(), pivots, threads)
    }
}

fn is_narrow(rows: usize, pivots: &[usize]) -> bool {
    rows <= MAX_UNBLOCKED || pivots.len() <= FEW_COLUMNS
}

fn on_a_copy<T: Number, R>(mut a: MatMut<T>, work: impl FnOnce(&mut Padded<T>) -> R) -> R {
    let mut copy = Padded::of(a.rb());
    let result = work(&mut copy);
    a.copy_from(copy.view());
    result
}

#[inline(always)]
fn cholesky_by_columns<T: Number>(a: &mut Padded<T>) -> bool {
    let height = a.height;
    for j in 0..a.columns {
        let (done, rest) = a.chunks_mut().split_at_mut(j * height);
        let (own, lane) = (&mut rest[j / CHUNK..height], j % CHUNK);
        own[0] = own[0].from_lane(lane, Chunk::splat(T::of(0.0)));
        subtract_columns(own, (&done[j / CHUNK..], height), j, |k| numbers(done)[k * height * CHUNK + j].conjugate());
        let pivot = numbers(own)[lane].wide().re;
        if pivot.is_nan() || pivot <= 0.0 {
            return false;
        }
        let (root, factor) = (T::of(pivot.sqrt()), Chunk::splat(T::of(pivot.sqrt().recip())));
        for x in &mut *own {
            *x = *x * factor;
        }
        own[0] = own[0].from_lane(lane + 1, Chunk::splat(root));
    }
    true
}

fn cholesky_by_halves<T: Number>(a: MatMut<T>, threads: Threads) -> bool {
    let n = a.nrows();
    if n <= MAX_UNBLOCKED {
        return on_a_copy(a, |a| cholesky(a, threads));
    }
    let half = (n / 2).next_multiple_of(16);
    let (mut corner, _, mut below, mut rest) = a.split_at_mut(half, half);
    if !cholesky_by_halves(corner.rb_mut(), threads) {
        return false;
    }
    let how = Solve { lower: true, transpose: true, conjugate: true, ..Solve::default() };
    solve(corner.rb(), below.rb_mut(), how, threads);
    let below = below.rb();
    share(threads, bands(rest.rb_mut(), TILE_COLUMNS), |(j, band)| {
        let beside = adjoint(below.subrows(j, band.ncols()));
        add_matmul(band.get_mut(j.., ..), T::of(-1.0), plain(below.get(j.., ..)), beside, threads);
    });
    cholesky_by_halves(rest, threads)
}

fn lu_by_halves<T: Number>(a: MatMut<T>, pivots: &mut [usize], threads: Threads) {
    if is_narrow(a.nrows(), pivots) {
        return on_a_copy(a, |a| lu(a, pivots, threads));
    }
    let half = (pivots.len() / 2).next_multiple_of(FEW_COLUMNS);
    let ((mut left, mut right), (early, late)) = (a.split_at_col_mut(half), pivots.split_at_mut(half));
    lu_by_halves(left.rb_mut(), early, threads);
    exchange(right.rb_mut(), early);

    let ((corner, below), (mut top, mut rest)) = (left.split_at_row_mut(half), right.split_at_row_mut(half));
    let how = Solve { left: true, lower: true, unit_diagonal: true, ..Solve::default() };
    solve(corner.rb(), top.rb_mut(), how, threads);
    add_matmul(rest.rb_mut(), T::of(-1.0), plain(below.rb()), plain(top.rb()), threads);
    lu_by_halves(rest, late, threads);
    exchange(below, late);
    late.iter_mut().for_each(|pivot| *pivot += half);
}

/// A panel has as many columns as a chunk has rows, so its triangle lies in one chunk of each.
#[inline(always)]
fn lu_by_panels<T: Number>(a: &mut Padded<T>, pivots: &mut [usize]) {
    let (rows, height) = (a.rows, a.height);
    for (first, pivots) in pivots.chunks_mut(CHUNK).enumerate() {
        let (done, rest) = a.chunks_mut().split_at_mut(first * CHUNK * height);
        let (panel, rest) = rest.split_at_mut(pivots.len() * height);
        lu_by_steps(&mut panel[first..], height, rows - first * CHUNK, pivots);
        for columns in [done, &mut *rest] {
            for column in columns.chunks_exact_mut(height) {
                let column = numbers_mut(&mut column[first..]);
                pivots.iter().enumerate().for_each(|(row, &pivot)| column.swap(row, pivot));
            }
        }
        let mut triangle = [Chunk::splat(T::of(0.0)); CHUNK];
        triangle.iter_mut().zip(panel.chunks_exact(height)).for_each(|(to, column)| *to = column[first]);
        for column in rest.chunks_exact_mut(height) {
            let mut top = column[first];
            for (k, &multipliers) in triangle[..CHUNK - 1].iter().enumerate() {
                top = (top - multipliers * Chunk::splat(top.0[k])).from_lane(k + 1, top);
            }
            column[first] = top;
        }
        for column in rest.chunks_exact_mut(height) {
            let (top, below) = column[first..].split_at_mut(1);
            subtract_columns(below, (&panel[first + 1..], height), pivots.len(), |k| top[0].0[k]);
        }
        pivots.iter_mut().for_each(|pivot| *pivot += first * CHUNK);
    }
}

/// The panel's columns start `height` chunks apart, and have `rows`.
#[inline(always)]
fn lu_by_steps<T: Number>(panel: &mut [Chunk<T>], height: usize, rows: usize, pivots: &mut [usize]) {
    let (length, width) = (rows.div_ceil(CHUNK), pivots.len());
    for (k, pivot) in pivots.iter_mut().enumerate() {
        let candidates = &numbers(&panel[k * height..])[..rows];
        let mut best = (k, candidates[k].size());
        for (i, x) in candidates.iter().enumerate().skip(k + 1) {
            if x.size() > best.1 {
                best = (i, x.size());
            }
        }
        let diagonal = candidates[best.0];
        *pivot = best.0;
        (0..width).for_each(|j| numbers_mut(&mut panel[j * height..]).swap(k, *pivot));

        let (multipliers, rest) = panel[k * height..].split_at_mut(length);
        if diagonal != T::of(0.0) {
            let above = multipliers[0];
            for x in &mut *multipliers {
                *x = x.each(|_, x| x.over(diagonal));
            }
            multipliers[0] = multipliers[0].from_lane(k + 1, above);
        }
        for j in 1..width - k {
            let column = &mut rest[j * height - length..][..length];
            let top = Chunk::splat(column[0].0[k]);
            column[0] = (column[0] - multipliers[0] * top).from_lane(k + 1, column[0]);
            for (x, &multipliers) in column[1..].iter_mut().zip(&multipliers[1..]) {
                *x = *x - multipliers * top;
            }
        }
    }
}

fn exchange<T>(mut a: MatMut<T>, pivots: &[usize]) {
    for j in 0..a.ncols() {
        let column = column(a.rb_mut(), j);
        pivots.iter().enumerate().for_each(|(row, &pivot)| column.swap(row, pivot));
    }
}
