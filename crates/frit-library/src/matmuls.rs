//! Matmuls and triangular solves, in which the factorisations spend their time. Large ones are shared out in tiles.

use faer::linalg::matmul::matmul_with_conj;
use faer::linalg::triangular_solve::{
    solve_lower_triangular_in_place_with_conj, solve_unit_lower_triangular_in_place_with_conj,
};
use faer::{Accum, Conj, Mat, MatMut, MatRef, Par};

use crate::number::Number;
use crate::threads::{Threads, share};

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

/// A batch of matrices where they lie. A *line* is a row, or a column if they are `transposed`, and is contiguous.
#[derive(Clone, Copy)]
pub struct Matrices<'a, T> {
    pub numbers: &'a [T],
    /// How many lines a matrix has, and their length.
    pub lines: [usize; 2],
    pub member_stride: usize,
    pub line_stride: usize,
    pub transposed: bool,
}

impl<'a, T> Matrices<'a, T> {
    fn member(&self, member: usize) -> MatRef<'a, T> {
        let (numbers, [count, length]) = (&self.numbers[member * self.member_stride..], self.lines);
        let lines = MatRef::from_column_major_slice_with_stride(numbers, length, count, self.line_stride);
        if self.transposed { lines } else { lines.transpose() }
    }
}

/// Adds each member's matmul to its dense row-major matrix.
pub(crate) fn add_matmuls<T: Number>(sums: &mut [T], left: Matrices<T>, right: Matrices<T>, threads: Threads) {
    let ((rows, terms), columns) = (left.member(0).shape(), right.member(0).ncols());
    let work = rows * columns * terms;
    // Members that are cut into tiles have use for all threads.
    let is_wide = rows > 4 * TILE_COLUMNS;
    let per_part =
        if is_wide && work >= SHARED_WORK { sums.len() / (rows * columns) } else { SHARED_WORK.div_ceil(work) };
    share(threads, sums.chunks_mut(per_part * rows * columns).enumerate().collect(), |(part, sums)| {
        for (member, sums) in (part * per_part..).zip(sums.chunks_exact_mut(rows * columns)) {
            let [a, b] = [&right, &left].map(|factor| plain(factor.member(member).transpose()));
            add_matmul(MatMut::from_column_major_slice_mut(sums, columns, rows), T::of(1.0), a, b, threads);
        }
    });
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
