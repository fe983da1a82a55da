//! Distributions: which thread of a group holds which element.

use std::ops::Range;

use frit_kernel::{Fragment, Reg};
use frit_types::Dims;

use super::code::Code;
use crate::index::{Coords, Index};
use crate::layout::REPLICATED;

/// A run of dimensions is flattened, cut into *units* of `run` elements, and distributed round `lanes` lanes in
/// *steps*. A thread holds all of the other dimensions. Its lane here is `lane / stride % lanes`, so where `lanes` is
/// less than the group, several threads hold the same elements. Lanes past the end repeat the last unit.
///
/// The accumulators of a tiled matmul are in *fragments*, where the dimensions after `dims` are distributed too. Then
/// `dims` are the rows, which go singly to every `stride`th lane. The columns go in units of two to the lanes between,
/// and on to further warps.
#[derive(Clone, Debug, PartialEq)]
pub struct Distribution {
    pub shape: Dims,
    pub dims: Range<usize>,
    pub lanes: usize,
    pub stride: usize,
    pub run: usize,
    /// For fragments, the warps that share a row. Otherwise 0.
    pub across: usize,
    /// Present if a warp has its units as it has the rows of this fragment: neighbouring ones, in two steps.
    pub fragment: Option<Fragment>,
}

/// One unit of a thread.
#[derive(Clone)]
pub struct Packet {
    pub points: Vec<Coords>,
    /// False in a lane past the end.
    pub valid: Reg,
}

impl Distribution {
    /// Over at most `lanes` lanes. One dimension is distributed alone if it can keep most of them busy, since then
    /// every array that has this dimension agrees on who holds what.
    pub fn new(shape: &[usize], lanes: usize, stride: usize, run: usize) -> Self {
        let count: usize = shape.iter().product();
        let lanes = if count <= REPLICATED { 1 } else { lanes.min(count.next_power_of_two()) };
        let inner = |dim: usize| shape[dim + 1..].iter().product::<usize>();
        let fills = |dim: usize| 2 * shape[dim] > shape[dim].next_multiple_of(lanes);
        let long =
            (0..shape.len()).filter(|&dim| lanes > 1 && inner(dim) <= 32 && fills(dim)).max_by_key(|&dim| shape[dim]);
        let dims = long.map_or(0..shape.len(), |dim| dim..dim + 1);
        Self::along(shape, dims, lanes, stride, run)
    }

    /// Units are as long as they can be, up to `run`, without giving any thread more to do.
    pub fn along(shape: &[usize], dims: Range<usize>, lanes: usize, stride: usize, run: usize) -> Self {
        let length: usize = shape[dims.clone()].iter().product();

        let fits = |run: usize| length.is_multiple_of(run) && length.div_ceil(lanes).is_multiple_of(run);
        let run = [8, 4, 2].into_iter().find(|&length| length <= run && fits(length)).unwrap_or(1);
        Self { shape: shape.into(), dims, lanes, stride, run, across: 0, fragment: None }
    }

    /// The rows and columns must be whole fragments for all the warps.
    pub fn fragments(shape: &[usize], rows: Range<usize>, fragment: Fragment, [down, across]: [usize; 2]) -> Self {
        let [lanes, stride] = fragment.lanes();
        Self { shape: shape.into(), dims: rows, lanes: lanes * down, stride, run: 2, across, fragment: Some(fragment) }
    }

    /// Of an array that has one element for each row of these fragments.
    pub fn rows(&self, shape: &[usize]) -> Self {
        Self { shape: shape.into(), dims: 0..shape.len(), run: 1, across: 0, ..self.clone() }
    }

    /// Of fragments that no two warps share a row of: the distributions of the rows, and of the columns.
    pub fn rows_and_columns(&self) -> (Self, Self) {
        let (rows, columns) = self.shape.split_at(self.dims.end);
        (self.rows(rows), Self::along(columns, 0..columns.len(), self.stride, 1, self.run))
    }

    pub fn units(&self) -> usize {
        self.shape[self.dims.clone()].iter().product::<usize>() / if self.across > 0 { 1 } else { self.run }
    }

    /// The sizes of the dimensions before the distributed ones, the steps, and the sizes of those after.
    pub fn radices(&self) -> [usize; 3] {
        let (outer, inner) = (&self.shape[..self.dims.start], &self.shape[self.dims.end..]);
        [
            outer.iter().product(),
            self.units().div_ceil(self.lanes),
            inner.iter().product::<usize>() / (2 * self.stride * self.across).max(1),
        ]
    }

    pub fn packets(&self) -> usize {
        self.radices().iter().product()
    }

    /// The elements that a thread holds.
    pub fn slots(&self) -> usize {
        self.packets() * self.run
    }

    /// The size of the aligned runs of threads that each hold a whole copy.
    pub fn span(&self) -> usize {
        if self.lanes == 1 { 1 } else { self.lanes * self.stride * self.across.max(1) }
    }

    /// The dimension along which neighbouring lanes lie.
    pub fn lane_dim(&self) -> Option<usize> {
        self.dims.clone().rfind(|&dim| self.shape[dim] > 1).filter(|_| self.lanes > 1)
    }

    /// Whether this thread is the first of those that hold the same elements, among the threads that `lane` numbers.
    pub fn is_first_holder(&self, code: &mut Code, lane: Index) -> Reg {
        let stride = if self.lanes == 1 || self.across > 0 { 1 } else { self.stride };
        let low = code.indices.div_mod(lane, stride).1;
        let (low, high) = (code.below(low, 1), code.below(lane, self.span()));
        code.and(low, high)
    }
}
