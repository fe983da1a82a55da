//! The Cholesky and LU factorisations. Each does the left half of its columns, subtracts their share from the right
//! half, and does that.

use faer::dyn_stack::{MemBuffer, MemStack};
use faer::linalg::cholesky::llt::factor::{cholesky_in_place, cholesky_in_place_scratch};
use faer::reborrow::{Reborrow, ReborrowMut};
use faer::{MatMut, Par};

use crate::matmuls::{Solve, TILE_COLUMNS, add_matmul, adjoint, bands, column, plain, solve};
use crate::number::Number;
use crate::threads::{Threads, share};

/// Up to this many steps of an LU factorisation are done one by one.
const FEW_STEPS: usize = 8;

/// Whether the matrix is positive definite. Its upper triangle is left undefined.
pub(crate) fn cholesky<T: Number>(mut a: MatMut<T>, threads: Threads) -> bool {
    let n = a.nrows();
    if n <= TILE_COLUMNS {
        (0..n).for_each(|j| a[(j, j)] = T::of(a[(j, j)].wide().re));
        let mut scratch = MemBuffer::new(cholesky_in_place_scratch::<T>(n, Par::Seq, Default::default()));
        let stack = MemStack::new(&mut scratch);
        let outcome = cholesky_in_place(a.rb_mut(), Default::default(), Par::Seq, stack, Default::default());
        (0..n).for_each(|j| a[(j, j)] = T::of(a[(j, j)].wide().re));
        return outcome.is_ok();
    }
    let half = (n / 2).next_multiple_of(16);
    let (mut corner, _, mut below, mut rest) = a.split_at_mut(half, half);
    if !cholesky(corner.rb_mut(), threads) {
        return false;
    }
    let how = Solve { lower: true, transpose: true, conjugate: true, ..Solve::default() };
    solve(corner.rb(), below.rb_mut(), how, threads);
    let below = below.rb();
    share(threads, bands(rest.rb_mut(), TILE_COLUMNS), |(j, band)| {
        let beside = adjoint(below.subrows(j, band.ncols()));
        add_matmul(band.get_mut(j.., ..), T::of(-1.0), plain(below.get(j.., ..)), beside, threads);
    });
    cholesky(rest, threads)
}

/// Takes one step for each of `pivots`, which receive the rows that were exchanged.
pub(crate) fn lu<T: Number>(a: MatMut<T>, pivots: &mut [usize], threads: Threads) {
    if pivots.len() <= FEW_STEPS {
        return lu_by_steps(a, pivots);
    }
    let half = (pivots.len() / 2).next_multiple_of(FEW_STEPS);
    let ((mut left, mut right), (early, late)) = (a.split_at_col_mut(half), pivots.split_at_mut(half));
    lu(left.rb_mut(), early, threads);
    exchange(right.rb_mut(), early);

    let ((corner, below), (mut top, mut rest)) = (left.split_at_row_mut(half), right.split_at_row_mut(half));
    let how = Solve { left: true, lower: true, unit_diagonal: true, ..Solve::default() };
    solve(corner.rb(), top.rb_mut(), how, threads);
    add_matmul(rest.rb_mut(), T::of(-1.0), plain(below.rb()), plain(top.rb()), threads);
    lu(rest, late, threads);
    exchange(below, late);
    late.iter_mut().for_each(|pivot| *pivot += half);
}

fn lu_by_steps<T: Number>(mut a: MatMut<T>, pivots: &mut [usize]) {
    for (k, pivot) in pivots.iter_mut().enumerate() {
        let candidates = column(a.rb_mut(), k);
        let larger = |best: (usize, f64), (i, x): (usize, &T)| if x.size() > best.1 { (i, x.size()) } else { best };
        *pivot = candidates.iter().enumerate().skip(k).fold((k, candidates[k].size()), larger).0;
        (0..a.ncols()).for_each(|j| column(a.rb_mut(), j).swap(k, *pivot));

        let (done, mut rest) = a.rb_mut().split_at_col_mut(k + 1);
        let (&mut diagonal, multipliers) = column(done, k)[k..].split_first_mut().expect("a step has a row");
        if diagonal != T::of(0.0) {
            multipliers.iter_mut().for_each(|x| *x = x.over(diagonal));
        }
        for j in 0..rest.ncols() {
            let (&mut top, below) = column(rest.rb_mut(), j)[k..].split_first_mut().expect("a step has a row");
            below.iter_mut().zip(&*multipliers).for_each(|(x, &multiplier)| *x -= multiplier * top);
        }
    }
}

fn exchange<T>(mut a: MatMut<T>, pivots: &[usize]) {
    for j in 0..a.ncols() {
        let column = column(a.rb_mut(), j);
        pivots.iter().enumerate().for_each(|(row, &pivot)| column.swap(row, pivot));
    }
}
