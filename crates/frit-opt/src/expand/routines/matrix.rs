//! What the factorisations share. Their matrices lie in the last two dimensions, and a vector or a number that each
//! matrix has is a matrix too, of one row or one column or both.
//!
//! Most go through a matrix in *panels* of columns: finish one panel, and go on with what remains, which has a smaller
//! static shape. A small matrix has panels of one column, and so needs no loop. A large one has a few wide panels, each
//! a loop, in which masks tell the finished part from the rest.

use std::ops::Range;

use frit_types::{ArrayType, BinaryOp, DType, Dims, Direction};
use smallvec::smallvec;

use super::notation::Dim::{Columns, Rows};
use super::notation::{Array, Dim};
use crate::expand::sort::{Order, Sorter};

/// The largest order that is done without loops.
pub(super) const SMALL: usize = 8;

/// Each panel adds a loop to the program, so they are neither narrower nor more numerous than this.
const MIN_WIDTH: usize = 64;
const MAX_PANELS: usize = 8;

pub(super) fn panel_width(order: usize) -> usize {
    if order <= SMALL { 1 } else { order.div_ceil(MAX_PANELS).next_multiple_of(MIN_WIDTH) }
}

pub(super) fn panel_ranges(order: usize) -> impl Iterator<Item = Range<usize>> {
    let width = panel_width(order);
    (0..order).step_by(width).map(move |start| start..order.min(start + width))
}

/// The distance from 1 to the next float.
pub(super) fn epsilon(dtype: DType) -> f64 {
    if dtype == DType::F64 { f64::EPSILON } else { f32::EPSILON.into() }
}

impl Array<'_> {
    /// The numbers of rows and of columns.
    pub fn size(self) -> [usize; 2] {
        [self.len(Rows), self.len(Columns)]
    }

    /// The shape of as many matrices of another size.
    pub fn resized(self, rows: usize, columns: usize) -> Dims {
        self.shape()[..self.dim(Rows)].iter().copied().chain([rows, columns]).collect()
    }

    pub fn block(self, rows: Range<usize>, columns: Range<usize>) -> Self {
        self.part(Rows, rows).part(Columns, columns)
    }

    pub fn transpose(self) -> Self {
        self.swap(Rows, Columns)
    }

    pub fn adjoint(self) -> Self {
        self.conjugate().transpose()
    }

    /// The matmul. An outer product is written elementwise, so that it can be contracted.
    pub fn times(self, other: Self) -> Self {
        if self.len(Columns) == 1 {
            return self * other;
        }
        self.build(|b| self.number.product(b, other.number, |b, x, y| b.matmul(x, y)))
    }

    /// As many matrices of the same type, with ones on the diagonal.
    pub fn identity(self, rows: usize, columns: usize) -> Self {
        let zeros = self.zeros(&self.resized(rows, columns));
        zeros.is_diagonal().select(self.scalar(self.dtype(), 1.0), zeros)
    }

    pub fn is_diagonal(self) -> Self {
        self.indices(Rows).eq(self.indices(Columns))
    }

    /// The diagonal, as a row.
    pub fn diagonal(self) -> Self {
        let [rows, columns] = self.size();
        let flat = self.reshape(&self.resized(1, rows * columns));
        let shape = self.resized(1, rows.min(columns));
        let (starts, mut strides): (Dims, Dims) = (smallvec![0; shape.len()], smallvec![1; shape.len()]);
        strides[self.dim(Columns)] = columns + 1;
        flat.map(|b, part| b.slice(part, &starts, &strides, &shape))
    }

    /// The matrix with this one and then `other` along its diagonal, and zeros beside them.
    pub fn beside_diagonally(self, other: Self) -> Self {
        let zeros = |rows: Self, columns: Self| self.zeros(&self.resized(rows.len(Rows), columns.len(Columns)));
        let bands = [[self, zeros(self, other)], [zeros(other, self), other]];
        Self::concatenate(Rows, &bands.map(|band| Self::concatenate(Columns, &band)))
    }

    /// The Hermitian matrix that has this lower triangle.
    pub fn hermitian(self) -> Self {
        let is_below = self.indices(Rows).gt(self.indices(Columns));
        let whole = is_below.select(self, self.adjoint());
        self.is_diagonal().select(whole.re(), whole)
    }

    /// The greatest [`bound`](Self::bound), or NaN if there is one.
    pub fn largest(self, dims: &[Dim]) -> Self {
        self.bound().reduce(dims, BinaryOp::Maximum, 0.0)
    }

    /// For a real number that is not negative: a power of two that takes it near to 1, and the reciprocal of that.
    /// Both are normal whatever the number is, and multiplying by them is exact unless it underflows.
    pub fn scales(self) -> [Self; 2] {
        let dtype = self.dtype();
        let (integer, mantissa_bits, bias): (_, usize, usize) =
            if dtype == DType::F64 { (DType::U64, 52, 1023) } else { (DType::U32, 23, 127) };
        let bits = self.map(|b, part| b.bitcast(part, integer));
        let exponent = bits.binary(BinaryOp::ShiftRightLogical, mantissa_bits);
        let exponent = exponent.max(1).binary(BinaryOp::Minimum, 2 * bias - 1);
        [self.scalar(integer, 2.0 * bias as f64) - exponent, exponent]
            .map(|exponent| exponent.binary(BinaryOp::ShiftLeft, mantissa_bits).map(|b, part| b.bitcast(part, dtype)))
    }

    /// The index of each row or column, as a vector for each matrix.
    pub fn numbers(self, dim: Dim) -> Self {
        let [rows, columns] = self.size();
        self.indices(dim).stretch(&if dim == Rows { self.resized(rows, 1) } else { self.resized(1, columns) })
    }

    /// In a vector of magnitudes: the first index from `k` on that has the largest. A NaN is passed over, unless it is
    /// at `k`.
    pub fn find_largest(self, dim: Dim, k: Self) -> Self {
        let (numbers, last) = (self.numbers(dim), self.len(dim) as f64 - 1.0);
        let otherwise = numbers.eq(k).select(self.scalar(self.dtype(), f64::INFINITY), -1.0);
        let size = (numbers.ge(k) & self.eq(self)).select(self, otherwise);
        let is_largest = size.eq(size.reduce(&[dim], BinaryOp::Maximum, -1.0));
        is_largest.select(numbers, last).reduce(&[dim], BinaryOp::Minimum, last)
    }

    /// Exchanges row or column `k` with the one that each matrix has in `pivot`. Returns that one too.
    pub fn exchange(self, dim: Dim, k: Self, pivot: Self) -> [Self; 2] {
        let (old, new, numbers) = (self.at(dim, k), self.take(dim, pivot), self.numbers(dim));
        let others = numbers.eq(pivot).select(old, self);
        [numbers.eq(k).select(new, others), new]
    }

    /// Sorts a real row, so that each element compares with the next in `direction`. Also gives where each came from.
    pub fn sort(self, direction: Direction) -> [Self; 2] {
        let (arrays, dim) = ([self.number.re, self.numbers(Columns).number.re], self.dim(Columns));
        let params = [self.dtype(), self.dtype(), DType::I32, DType::I32].map(ArrayType::scalar);
        let sorted = self.with(|b| {
            let comparator = b.region(&params, |b, params| smallvec![b.compare(direction, params[0], params[1])]);
            let order = Order::of(b, &comparator).expect("the comparator is elementwise");
            Sorter::NARROW.whole(b, &arrays, dim, &order)
        });
        [0, 1].map(|lane| self.build(|_| sorted[lane]))
    }
}
