//! Matrices for the unblocked algorithms, which take small matrices and the panels of large ones.
//!
//! A column is whole aligned *chunks*, with zeros after its last row. So a loop has no scalar end, and one that starts
//! within a chunk masks the rows before.

use std::marker::PhantomData;

use bytemuck::{Zeroable, cast_slice, cast_slice_mut};
use faer::{MatMut, MatRef};
use frit_simd::{Aligned, Lanes, VECTOR_BYTES};

use crate::number::Number;

/// The rows of a chunk.
pub(crate) const CHUNK: usize = 8;
pub(crate) type Chunk<T> = Lanes<T, CHUNK>;

pub(crate) struct Padded<T> {
    pub rows: usize,
    pub columns: usize,
    /// The chunks of a column.
    pub height: usize,
    vectors: Aligned,
    number: PhantomData<T>,
}

impl<T: Number> Padded<T> {
    pub fn zeros(rows: usize, columns: usize) -> Self {
        let height = rows.div_ceil(CHUNK).max(1);
        let vectors = Aligned::zeros((columns * height * size_of::<Chunk<T>>()).div_ceil(VECTOR_BYTES));
        Self { rows, columns, height, vectors, number: PhantomData }
    }

    pub fn identity(rows: usize, columns: usize) -> Self {
        let mut identity = Self::zeros(rows, columns);
        (0..rows.min(columns)).for_each(|j| identity.column_mut(j)[j] = T::of(1.0));
        identity
    }

    pub fn of(a: MatRef<T>) -> Self {
        let mut copy = Self::zeros(a.nrows(), a.ncols());
        copy.view_mut().copy_from(a);
        copy
    }

    #[inline(always)]
    pub fn chunks(&self) -> &[Chunk<T>] {
        &cast_slice(&self.vectors)[..self.columns * self.height]
    }

    #[inline(always)]
    pub fn chunks_mut(&mut self) -> &mut [Chunk<T>] {
        &mut cast_slice_mut(&mut self.vectors)[..self.columns * self.height]
    }

    #[inline(always)]
    pub fn column(&self, j: usize) -> &[T] {
        &cast_slice(&self.vectors)[j * self.height * CHUNK..][..self.rows]
    }

    #[inline(always)]
    pub fn column_mut(&mut self, j: usize) -> &mut [T] {
        &mut cast_slice_mut(&mut self.vectors)[j * self.height * CHUNK..][..self.rows]
    }

    pub fn view(&self) -> MatRef<'_, T> {
        MatRef::from_column_major_slice(cast_slice(self.chunks()), self.height * CHUNK, self.columns)
            .get(..self.rows, ..)
    }

    pub fn view_mut(&mut self) -> MatMut<'_, T> {
        let (rows, padded, columns) = (self.rows, self.height * CHUNK, self.columns);
        MatMut::from_column_major_slice_mut(cast_slice_mut(self.chunks_mut()), padded, columns).get_mut(..rows, ..)
    }
}

#[inline(always)]
pub(crate) fn numbers<T: Number>(chunks: &[Chunk<T>]) -> &[T] {
    cast_slice(chunks)
}

#[inline(always)]
pub(crate) fn numbers_mut<T: Number>(chunks: &mut [Chunk<T>]) -> &mut [T] {
    cast_slice_mut(chunks)
}

/// `xᴴ y`.
#[inline(always)]
pub(crate) fn dot<T: Number>(x: &[Chunk<T>], y: &[Chunk<T>]) -> T {
    let mut sums = Chunk::zeroed();
    for (x, &y) in x.iter().zip(y) {
        sums = sums + x.each(|_, x| x.conjugate()) * y;
    }
    sums.reduce(|x, y| x + y)
}

/// `y -= factor x`.
#[inline(always)]
pub(crate) fn subtract_multiple<T: Number>(y: &mut [Chunk<T>], factor: T, x: &[Chunk<T>]) {
    for (y, &x) in y.iter_mut().zip(x) {
        *y = *y - x * Chunk::splat(factor);
    }
}

/// Subtracts multiples of `count` columns, which start `height` chunks apart.
#[inline(always)]
pub(crate) fn subtract_columns<T: Number>(
    y: &mut [Chunk<T>],
    (columns, height): (&[Chunk<T>], usize),
    count: usize,
    factor: impl Fn(usize) -> T,
) {
    /// So many columns are summed for each load and store of `y`.
    const TOGETHER: usize = 4;
    let (length, whole) = (y.len(), count - count % TOGETHER);
    let column = |k: usize| &columns[k * height..][..length];
    for k in (0..whole).step_by(TOGETHER) {
        let [a, b, c, d] = [column(k), column(k + 1), column(k + 2), column(k + 3)];
        let [p, q, r, s] = [factor(k), factor(k + 1), factor(k + 2), factor(k + 3)];
        for i in 0..length {
            y[i] = y[i]
                - ((a[i] * Chunk::splat(p) + b[i] * Chunk::splat(q))
                    + (c[i] * Chunk::splat(r) + d[i] * Chunk::splat(s)));
        }
    }
    for k in whole..count {
        subtract_multiple(y, factor(k), column(k));
    }
}
