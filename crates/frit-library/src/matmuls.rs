//! Matmuls and triangular solves, in which the factorisations spend their time. Large ones are shared out in tiles.

use faer::linalg::matmul::matmul_with_conj;
use faer::linalg::triangular_solve::{
    solve_lower_triangular_in_place_with_conj, solve_unit_lower_triangular_in_place_with_conj,
};
use faer::{Accum, Conj, Mat, MatMut, MatRef, Par};
use frit_workers::{Threads, share};

use crate::number::Number;

pub(crate) const TILE_COLUMNS: usize = 192;
const TILE_ROWS: usize = 768;
/// Fewer multiplications than this are not worth a second thread.
const SHARED_WORK: usize = 1 << 20;
/// The most terms that faer sums at once. It cuts them into blocks of a few hundred, and adds those in turn.
const BLOCK_TERMS: usize = 1 << 14;

/// A factor of a matmul.
#[derive(Clone, Copy)]
pub(crate) struct Factor<'a, T>(MatRef<'a, T>, Conj);

pub(crate) fn plain<T>(a: MatRef<'_, T>) -> Factor<'_, T> {
    Factor(a, Conj::No)
}

pub(crate) fn adjoint<T>(a: MatRef<'_, T>) -> Factor<'_, T> {
    Factor(a.transpose(), Conj::Yes)
}

impl<T: Number> Factor<'_, T> {
    pub fn adjoint(self) -> Self {
        Self(self.0.transpose(), self.1.compose(Conj::Yes))
    }

    pub fn columns_from(self, first: usize) -> Self {
        Self(self.0.get(.., first..), self.1)
    }

    pub fn at(self, i: usize, j: usize) -> T {
        if self.1 == Conj::Yes { self.0[(i, j)].conjugate() } else { self.0[(i, j)] }
    }
}

/// Cuts a matrix into bands of columns, each with the number of its first.
pub(crate) fn bands<T>(mut rest: MatMut<'_, T>, width: usize) -> Vec<(usize, MatMut<'_, T>)> {
    let mut bands = Vec::new();
    while rest.ncols() > width {
        let (band, later) = rest.split_at_col_mut(width);
        bands.push((bands.len() * width, band));
        rest = later;
    }
    bands.push((bands.len() * width, rest));
    bands
}

/// `c += factor a b`.
pub(crate) fn add_matmul<T: Number>(c: MatMut<T>, factor: T, a: Factor<T>, b: Factor<T>, threads: Threads) {
    let tile = |(i, j, c): (usize, usize, MatMut<T>)| {
        let (left, right) = (a.0.subrows(i, c.nrows()), b.0.subcols(j, c.ncols()));
        add_pairwise(c, factor, Factor(left, a.1), Factor(right, b.1));
    };
    if c.nrows() * c.ncols() * a.0.ncols() < SHARED_WORK {
        return tile((0, 0, c));
    }
    let mut tiles = Vec::new();
    for (j, band) in bands(c, TILE_COLUMNS) {
        tiles.extend(bands(band.transpose_mut(), TILE_ROWS).into_iter().map(|(i, c)| (i, j, c.transpose_mut())));
    }
    share(threads, tiles, tile);
}

/// Sums each half of a long contraction on its own, so that the error does not grow with its length.
fn add_pairwise<T: Number>(mut c: MatMut<T>, factor: T, a: Factor<T>, b: Factor<T>) {
    if a.0.ncols() <= BLOCK_TERMS {
        return matmul_with_conj(c, Accum::Add, a.0, a.1, b.0, b.1, factor, Par::Seq);
    }
    let half = (a.0.ncols() / 2).next_multiple_of(BLOCK_TERMS);
    let ((a_first, a_second), (b_first, b_second)) = (a.0.split_at_col(half), b.0.split_at_row(half));
    let mut second = Mat::zeros(c.nrows(), c.ncols());
    add_pairwise(c.as_mut(), factor, Factor(a_first, a.1), Factor(b_first, b.1));
    add_pairwise(second.as_mut(), factor, Factor(a_second, a.1), Factor(b_second, b.1));
    c += second;
}

/// Solves `op(a) x = b` if `left`, or else `x op(a) = b`.
#[derive(Clone, Copy, Debug, Default)]
pub struct Solve {
    pub left: bool,
    pub lower: bool,
    pub unit_diagonal: bool,
    pub transpose: bool,
    pub conjugate: bool,
}

/// Overwrites the right-hand sides. Views bring every kind of solve to a lower triangle on the left.
pub(crate) fn solve<T: Number>(mut a: MatRef<T>, mut x: MatMut<T>, how: Solve, threads: Threads) {
    if !how.left {
        x = x.transpose_mut();
    }
    let transposed = how.transpose == how.left;
    if transposed {
        a = a.transpose();
    }
    if how.lower == transposed {
        (a, x) = (a.reverse_rows_and_cols(), x.reverse_rows_mut());
    }
    let conjugate = if how.conjugate { Conj::Yes } else { Conj::No };
    let width = if a.nrows() * a.ncols() * x.ncols() < SHARED_WORK { usize::MAX } else { TILE_COLUMNS };
    share(threads, bands(x, width), |(_, x)| match how.unit_diagonal {
        true => solve_unit_lower_triangular_in_place_with_conj(a, conjugate, x, Par::Seq),
        false => solve_lower_triangular_in_place_with_conj(a, conjugate, x, Par::Seq),
    });
}

/// A column of a matrix whose columns are contiguous.
pub(crate) fn column<T>(a: MatMut<'_, T>, j: usize) -> &mut [T] {
    a.col_mut(j).try_as_col_major_mut().expect("the matrix is column-major").as_slice_mut()
}
