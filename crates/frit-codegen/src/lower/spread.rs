//! Distributions: which thread of a group holds which element.

use std::ops::Range;

use frit_kernel::Reg;
use frit_types::Dims;

use super::{Lowering, MAX_UNROLLED, copies};
use crate::index::{Coords, Index};
use crate::plan::cost::{MAX_SLOTS, REPLICATED, VECTOR_TOTALS};
use crate::tiling::MAX_SUMS;

/// A CPU would keep more vectors than this on its stack, and a loop over an array is as fast in less code.
const VECTOR_SLOTS: usize = 16;

/// A run of dimensions is flattened, cut into *units* of `run` elements, and dealt round `lanes` lanes in *steps*. A
/// thread holds all of the other dimensions. Its lane here is `lane / stride % lanes`, so where `lanes` is less than
/// the group, several threads hold the same elements. Lanes past the end repeat the last unit.
///
/// The sums of a tiled product are in *fragments*, where the dimensions after `dims` are dealt too. Then `dims` are the
/// rows, which go singly to every fourth lane. The columns go in units of two to the four lanes between, and on to
/// further warps.
#[derive(Clone, Debug, PartialEq)]
pub struct Spread {
    pub shape: Dims,
    pub dims: Range<usize>,
    pub lanes: usize,
    pub stride: usize,
    pub run: usize,
    /// For fragments, the warps that share a row. Otherwise 0.
    pub across: usize,
    /// Whether a warp has 16 neighbouring units in two steps, as it has the rows of a fragment.
    pub in_sixteens: bool,
}

/// One unit of a thread.
#[derive(Clone)]
pub struct Batch {
    pub points: Vec<Coords>,
    /// False in a lane past the end.
    pub valid: Reg,
}

impl Spread {
    /// Over at most `lanes` lanes. One dimension is dealt alone if it can keep most of them busy, since then every
    /// array that has this dimension agrees on who holds what.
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
        Self { shape: shape.into(), dims, lanes, stride, run, across: 0, in_sixteens: false }
    }

    /// The rows and columns must be whole fragments for all the warps.
    pub fn fragments(shape: &[usize], rows: Range<usize>, [down, across]: [usize; 2]) -> Self {
        Self { shape: shape.into(), dims: rows, lanes: 8 * down, stride: 4, run: 2, across, in_sixteens: true }
    }

    /// Of an array that has one element for each row of some fragments.
    pub fn rows(shape: &[usize], down: usize) -> Self {
        Self { run: 1, across: 0, ..Self::fragments(shape, 0..shape.len(), [down, 1]) }
    }

    /// Of fragments that no two warps share a row of: the spreads of the rows, and of the columns.
    pub fn factors(&self) -> (Self, Self) {
        let (rows, columns) = self.shape.split_at(self.dims.end);
        (Self::rows(rows, self.lanes / 8), Self::along(columns, 0..columns.len(), self.stride, 1, self.run))
    }

    pub fn units(&self) -> usize {
        self.shape[self.dims.clone()].iter().product::<usize>() / if self.across > 0 { 1 } else { self.run }
    }

    /// The sizes of the dimensions before the dealt ones, the steps, and the sizes of those after.
    pub fn radices(&self) -> [usize; 3] {
        let (outer, inner) = (&self.shape[..self.dims.start], &self.shape[self.dims.end..]);
        [
            outer.iter().product(),
            self.units().div_ceil(self.lanes),
            inner.iter().product::<usize>() / (8 * self.across).max(1),
        ]
    }

    pub fn batches(&self) -> usize {
        self.radices().iter().product()
    }

    /// The elements that a thread holds.
    pub fn slots(&self) -> usize {
        self.batches() * self.run
    }

    /// The size of the aligned runs of threads that each hold a whole copy.
    pub fn span(&self) -> usize {
        if self.lanes == 1 { 1 } else { self.lanes * self.stride * self.across.max(1) }
    }

    /// The dimension along which neighbouring lanes lie.
    pub fn lane_dim(&self) -> Option<usize> {
        self.dims.clone().rfind(|&dim| self.shape[dim] > 1).filter(|_| self.lanes > 1)
    }
}

impl Lowering<'_, '_> {
    /// The usual distribution of an instance's part of an array. What is shaped like the sums of a product, or like one
    /// of their columns, lies as they do.
    pub(super) fn spread(&self, shape: &[usize]) -> Spread {
        self.inherited(shape).unwrap_or_else(|| self.deal(shape, self.threads, 1))
    }

    /// Over at most `lanes` lanes. Those of a vector take the last dimension if it is not too short, since only
    /// neighbours in memory load together.
    pub(super) fn deal(&self, shape: &[usize], lanes: usize, stride: usize) -> Spread {
        let spread = Spread::new(shape, lanes, stride, self.run);
        let last = (0..shape.len()).rfind(|&dim| shape[dim] > 1).filter(|_| self.target.is_simd() && spread.lanes > 1);
        match last.filter(|&dim| 4 * shape[dim] >= 3 * shape[dim].next_multiple_of(spread.lanes)) {
            Some(dim) => Spread::along(shape, dim..dim + 1, spread.lanes, stride, self.run),
            None => spread,
        }
    }

    /// The most elements of a value that a thread may hold in registers.
    pub(super) fn max_slots(&self, spread: &Spread) -> usize {
        match spread.across {
            0 if self.target.is_simd() && spread.lanes > 1 => VECTOR_SLOTS,
            0 => MAX_SLOTS,
            _ => MAX_SUMS,
        }
    }

    /// Whether a thread's points of a stage stand side by side in the code, with their results in registers.
    pub(super) fn unrolls(&self, spread: &Spread, cost: f64) -> bool {
        // Fragments have no cheap way through memory.
        let limit = if spread.across > 0 { 4.0 * MAX_UNROLLED } else { MAX_UNROLLED };
        spread.slots() <= self.max_slots(spread) && (spread.slots() <= 4 || spread.slots() as f64 * cost <= limit)
    }

    /// The digit of `lane` that has this stride and base.
    pub(super) fn digit(&mut self, lane: Index, stride: usize, base: usize) -> Index {
        let upper = self.indices.div_mod(lane, stride).0;
        self.indices.div_mod(upper, base).1
    }

    /// Whether this thread is the first of those that hold the same elements, among the threads that `lane` numbers.
    pub(super) fn is_first_holder(&mut self, spread: &Spread, lane: Index) -> Reg {
        let stride = if spread.lanes == 1 || spread.across > 0 { 1 } else { spread.stride };
        let low = self.indices.div_mod(lane, stride).1;
        let (low, high) = (self.below(low, 1), self.below(lane, spread.span()));
        self.and(low, high)
    }

    /// This thread's unit number `n`.
    pub(super) fn batch(&mut self, spread: &Spread, n: Index) -> Batch {
        let Spread { shape, dims, lanes, stride, run, across, in_sixteens } = spread;
        let digits = self.indices.unflatten(n, &spread.radices());
        let lane = self.digit(self.lane, *stride, *lanes);
        let unit = if *in_sixteens {
            let ((fragment, half), (warp, row)) = (self.indices.div_mod(digits[1], 2), self.indices.div_mod(lane, 8));
            self.indices.dot(&[fragment, warp, half, row], &[2 * lanes, 16, 8, 1])
        } else {
            self.indices.combine([(digits[1], *lanes as i64), (lane, 1)])
        };
        if *across > 0 {
            let (place, warp) = (self.digit(self.lane, 1, *stride), self.digit(self.lane, lanes * stride, *across));
            let column = self.indices.combine([(digits[2], 8 * *across as i64), (warp, 8), (place, 2)]);
            let row = self.indices.unflatten(unit, &shape[..dims.end]);
            let point = |k: i64| {
                row.iter().copied().chain(self.indices.unflatten(column.plus(k), &shape[dims.end..])).collect()
            };
            return Batch { points: (0..2).map(point).collect(), valid: self.b.pred(true) };
        }
        let valid = self.below(unit, spread.units());
        let unit = self.indices.clamp(unit, 0, spread.units() as i64 - 1);
        let first = self.indices.scale(unit, *run);
        let outer = self.indices.unflatten(digits[0], &shape[..dims.start]);
        let inner = self.indices.unflatten(digits[2], &shape[dims.end..]);
        let points = (0..*run).map(|k| {
            let dealt = self.indices.unflatten(first.plus(k as i64), &shape[dims.clone()]);
            outer.iter().chain(&dealt).chain(&inner).copied().collect()
        });
        Batch { points: points.collect(), valid }
    }

    pub(super) fn all_batches(&mut self, spread: &Spread) -> Vec<Batch> {
        (0..spread.batches()).map(|n| self.batch(spread, Index::of(n))).collect()
    }

    /// Visits this thread's units: all at once if `unrolled`, or else a few in each trip of a loop.
    pub(super) fn for_batches(
        &mut self,
        spread: &Spread,
        unrolled: bool,
        cost: f64,
        visit: &mut dyn FnMut(&mut Self, &[Batch]),
    ) {
        if unrolled {
            let batches = self.all_batches(spread);
            return visit(self, &batches);
        }
        let count = spread.batches();
        let together = (1..=copies(4.0 * cost * spread.run as f64)).rfind(|&n| count.is_multiple_of(n)).unwrap_or(1);
        self.counted(count / together, |this, trip| {
            let first = this.indices.scale(trip, together);
            let batches: Vec<Batch> = (0..together).map(|k| this.batch(spread, first.plus(k as i64))).collect();
            visit(this, &batches);
        });
    }

    /// Visits a matrix in blocks of a few rows and vectors, so that a product uses each of its loads several times. It
    /// goes down the rows first, which keeps their part of the right factor in the nearest cache.
    pub(super) fn for_blocks(&mut self, spread: &Spread, visit: &mut dyn FnMut(&mut Self, &[Batch])) {
        let [rows, steps, inner] = spread.radices();
        let dividing = |count: usize, most: usize| (1..=most).rfind(|&n| count.is_multiple_of(n)).unwrap_or(1);
        let length = steps * inner;
        let across = dividing(length, if rows > 1 { 4 } else { 8 });
        let down = dividing(rows, VECTOR_TOTALS / across);
        self.counted(length / across, |this, column| {
            this.counted(rows / down, |this, row| {
                let first = this.indices.dot(&[row, column], &[down * length, across]);
                let units = (0..down).flat_map(|i| (0..across).map(move |j| (i * length + j) as i64));
                let batches: Vec<Batch> = units.map(|unit| this.batch(spread, first.plus(unit))).collect();
                visit(this, &batches);
            });
        });
    }

    /// Calls `at_point` with each point's coordinates in the whole array.
    pub(super) fn at_points<T>(
        &mut self,
        batches: &[Batch],
        origin: &[Index],
        mut at_point: impl FnMut(&mut Self, &[Index]) -> T,
    ) -> Vec<T> {
        let points = batches.iter().flat_map(|batch| &batch.points);
        points
            .map(|point| {
                let at = self.shifted(point, origin, 1);
                at_point(self, &at)
            })
            .collect()
    }

    /// `point + sign * origin`.
    pub(super) fn shifted(&mut self, point: &[Index], origin: &[Index], sign: i64) -> Coords {
        let shift = |(&x, &by): (&Index, &Index)| {
            if by == Index::ZERO { x } else { self.indices.combine([(x, 1), (by, sign)]) }
        };
        point.iter().zip(origin).map(shift).collect()
    }
}
