//! Shares a group's lanes between the results of a reduction and the steps of each.

use frit_ir::{Op, OpKind};
use smallvec::SmallVec;

use super::Lowering;
use super::reduce::is_simple;
use super::spread::Spread;
use crate::plan::cost::{MAX_SLOTS, REPLICATED};
use crate::stage::{Read, Stage};

/// How a value's elements go to lanes: for each of its dimensions that is dealt, that dimension, and the lanes, stride
/// and run.
pub type Dealt = SmallVec<[(Option<usize>, [usize; 3]); 2]>;

/// The spreads of the results and of the steps.
type Sharing = (Spread, Spread);

impl Lowering<'_, '_> {
    /// The sharing that takes the fewest instructions.
    pub(super) fn share_lanes(&mut self, stage: &Stage, shape: &[usize], sizes: &[usize]) -> Sharing {
        if let Some(fragments) = self.reduced_fragments(stage, shape, sizes) {
            return fragments.factors();
        }
        let candidates = (0..=self.threads.ilog2()).rev().flat_map(|log| {
            let results = self.deal(shape, 1 << log, 1);
            let steps = self.deal(sizes, self.threads / results.lanes, results.lanes);
            let by_rows = self.deal(sizes, self.threads >> log, 1);
            [(results, steps), (self.deal(shape, self.threads / by_rows.lanes, by_rows.lanes), by_rows)]
        });
        let costed = candidates.map(|sharing| (self.sharing_cost(stage, &sharing), sharing));
        let best = costed.min_by(|a, b| a.0.total_cmp(&b.0)).expect("a group has a lane").1;
        for read in &stage.reads {
            if self.is_invariant(read) && elements(stage, read, &best) <= self.b.hoist_budget as f64 {
                self.hoisted.entry(read.value).or_default().push(dealt(stage, read, &best));
            }
        }
        best
    }

    /// The spread of what is reduced, if that is whole rows of fragments.
    pub(super) fn reduced_fragments(&self, stage: &Stage, shape: &[usize], sizes: &[usize]) -> Option<Spread> {
        let is_by_rows =
            matches!(&stage.op.kind, OpKind::Reduce { dims } if dims.iter().all(|&dim| dim >= shape.len()));
        let spread = self.inherited(&[shape, sizes].concat()).filter(|spread| is_by_rows && spread.across == 1)?;
        let rows = |shape: &[usize]| shape.iter().product::<usize>();
        let warps = [spread.lanes / 8, 1];
        (rows(shape) == spread.units()).then(|| Spread::fragments(&spread.shape, 0..shape.len(), warps))
    }

    /// The lanes over which totals are dealt while they are combined, if every lane has a part of many of them.
    pub(super) fn dealing_lanes(&self, op: &Op, results: &Spread, steps: &Spread) -> usize {
        let many = results.lanes == 1 && (REPLICATED + 1..=MAX_SLOTS).contains(&results.slots());
        let lanes = steps.lanes.min(self.target.warp as usize).min(results.slots().next_power_of_two());
        if many && is_simple(op) { lanes } else { 1 }
    }

    fn sharing_cost(&self, stage: &Stage, sharing: &Sharing) -> f64 {
        let ((results, steps), warp) = (sharing, self.target.warp as usize);
        if steps.span() > warp && results.slots() > MAX_SLOTS {
            return f64::INFINITY;
        }
        let dealt = self.dealing_lanes(stage.op, results, steps);
        let (totals, stride) = (results.slots().div_ceil(dealt), steps.stride * dealt);
        let rounds = (steps.span().min(warp) / stride).max(1).ilog2() as usize;
        let mut combining = 5 * totals * rounds + if dealt > 1 { 7 * results.slots() } else { 0 };
        if steps.span() > warp {
            let parts = steps.span() / warp.max(stride);
            combining += totals * (8 + 2 * if stride == 1 { parts.min(16) } else { parts });
            combining += if steps.span() > self.block_threads { 1000 } else { 30 };
        }
        // Results that are not where a following stage has its points go through memory.
        if totals > 1 && results.lanes > 1 && *results != self.spread(&results.shape) {
            combining += 8 * totals + 30;
        }
        // Totals that leave a thread too few registers are spilled at every step.
        let registers =
            (self.target.processor_registers as usize / self.block_threads).min(self.target.thread_registers as usize);
        if (registers / 2 + 1..=MAX_SLOTS).contains(&(results.slots() * stage.op.results.len())) {
            combining += 2 * results.slots() * steps.slots();
        }
        let reads: f64 = stage.reads.iter().map(|read| self.read_cost(stage, read, sharing)).sum();
        (results.slots() * steps.slots()) as f64 * stage.cost() + reads + combining as f64
    }

    fn is_invariant(&self, read: &Read) -> bool {
        !self.parities.is_empty() && !self.target.is_simd() && !read.dynamic && !self.stored.contains_key(&read.value)
    }

    /// Instructions that a thread spends on a read.
    fn read_cost(&self, stage: &Stage, read: &Read, sharing: &Sharing) -> f64 {
        let (dealt, mut elements) = (dealt(stage, read, sharing), elements(stage, read, sharing));
        if let Some(held) = self.stored.get(&read.value).and_then(|stored| stored.spread()) {
            if held.lanes == 1 && dealt.is_empty()
                || dealt[..] == [(held.lane_dim(), [held.lanes, held.stride, held.run])]
            {
                return 0.0;
            }
            if held.span() > self.block_threads {
                return 4.0 * elements + 1000.0;
            }
        } else if self.is_invariant(read) {
            if self.hoisted.get(&read.value).is_some_and(|ways| ways.contains(&dealt)) {
                return 0.0;
            }
            elements = (elements - self.b.hoist_budget as f64).max(0.002 * elements);
        }
        let gap = match varying(stage, read, sharing).find(|(spread, _)| spread.stride == 1) {
            // A vector is loaded at once only if all its lanes run along memory.
            _ if self.target.is_simd() => {
                let is_whole = |(spread, dim): (&Spread, usize)| spread.lanes == self.threads && read.strides[dim] == 1;
                if varying(stage, read, sharing).all(is_whole) { 0.2 } else { 3.0 }
            }
            Some((spread, dim)) => read.strides[dim].min(spread.lanes).min(self.target.warp as usize) as f64,
            None => 1.0,
        };
        // Neighbours that one thread wants come in one load, and one that all lanes want is broadcast.
        let (results, steps) = sharing;
        let wide = [(results, 0), (steps, stage.kept)].into_iter().any(|(spread, first)| {
            let together = |dim: usize| spread.run >= 4 || spread.lanes == 1 || !spread.dims.contains(&dim);
            (0..spread.shape.len())
                .any(|dim| read.strides[first + dim] == 1 && spread.shape[dim].is_multiple_of(4) && together(dim))
        });
        let in_common = varying(stage, read, sharing).all(|(spread, _)| spread.stride > 1);
        elements * if wide && self.run >= 4 && (in_common || gap > 1.0) { gap } else { 0.5 + 3.0 * gap }
    }
}

/// The spreads whose lanes read different elements, each with its dimension of the stage's space.
fn varying<'s>(
    stage: &Stage,
    read: &'s Read,
    (results, steps): &'s Sharing,
) -> impl Iterator<Item = (&'s Spread, usize)> {
    let dims = [(results, 0), (steps, stage.kept)].map(|(spread, first)| Some((spread, spread.lane_dim()? + first)));
    dims.into_iter().flatten().filter(|&(_, dim)| read.strides[dim] > 0)
}

fn dealt(stage: &Stage, read: &Read, sharing: &Sharing) -> Dealt {
    let own_dim = |dim: usize| read.dims.iter().position(|&source| source == Some(dim));
    varying(stage, read, sharing)
        .map(|(spread, dim)| (own_dim(dim), [spread.lanes, spread.stride, spread.run]))
        .collect()
}

/// The distinct elements that a thread reads.
fn elements(stage: &Stage, read: &Read, (results, steps): &Sharing) -> f64 {
    let along = |spread: &Spread, strides: &[usize]| {
        let size = |dims: &mut dyn Iterator<Item = usize>| {
            dims.filter(|&dim| strides[dim] > 0).map(|dim| spread.shape[dim]).product::<usize>()
        };
        let dealt = size(&mut spread.dims.clone()).min(spread.radices()[1] * spread.run);
        dealt * size(&mut (0..strides.len()).filter(|dim| !spread.dims.contains(dim)))
    };
    let (kept, reduced) = read.strides.split_at(stage.kept);
    let of_results = if results.slots() > MAX_SLOTS { results.slots() } else { along(results, kept) };
    read.times * (of_results * along(steps, reduced)) as f64
}
