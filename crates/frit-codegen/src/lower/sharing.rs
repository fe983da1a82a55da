//! Shares a group's lanes between the results of a reduction and the steps of each.

use frit_ir::{Op, OpKind, Value};
use frit_kernel::Team;
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::distribution::Distribution;
use super::instance::Instance;
use super::values::ValueTable;
use crate::graph::simple_combiner;
use crate::layout::{FAR, MAX_SLOTS, REPLICATED};
use crate::machine::{self, occupancy};
use crate::stage::{Read, Stage};
use crate::tiling;

/// Instructions: for a round of shuffles on one total, to scatter a total over the lanes, and to pass one through
/// memory.
const ROUND: usize = 5;
const SCATTERING: usize = 7;
const THROUGH_MEMORY: usize = 8;
/// A warp reads no more of the other warps' totals in turn than this. Further ones are shared out among its lanes.
const PARTS_IN_TURN: usize = 16;
/// Instructions for a load of one element that does not coalesce, for its address, and for a load from another block.
const LOAD: f64 = 3.0;
const ADDRESS: f64 = 0.5;
const FAR_LOAD: f64 = 4.0;
/// What is left of an invariant's loads once they are hoisted, so that the sharing with fewer wins a tie.
const HOISTED: f64 = 0.002;
/// The elements in a wide load.
const WIDE: usize = 4;

/// How a value's elements go to lanes, for each of its dimensions that is distributed.
type Distributed = SmallVec<[DistributedDim; 2]>;

#[derive(PartialEq)]
pub struct DistributedDim {
    dim: Option<usize>,
    lanes: usize,
    stride: usize,
    run: usize,
}

impl DistributedDim {
    fn of(distribution: &Distribution, dim: Option<usize>) -> Self {
        Self { dim, lanes: distribution.lanes, stride: distribution.stride, run: distribution.run }
    }
}

/// For each loop invariant that was loaded into registers: the ways in which it was distributed.
pub type Hoisted = FxHashMap<Value, Vec<Distributed>>;

/// The distributions of the results and of the steps.
type Sharing = (Distribution, Distribution);

pub struct Sharer<'a, 'p> {
    pub instance: &'a Instance<'a, 'p>,
    pub values: &'a ValueTable,
    pub hoisted: &'a mut Hoisted,
    /// The registers that are left for loop invariants.
    pub hoist_budget: usize,
    /// Whether the reduction is in a loop of the program.
    pub is_in_loop: bool,
}

impl Sharer<'_, '_> {
    /// The sharing that takes the fewest instructions.
    pub fn share_lanes(&mut self, stage: &Stage, shape: &[usize], sizes: &[usize]) -> Sharing {
        if let Some(fragments) = self.reduced_fragments(stage, shape, sizes) {
            return fragments.rows_and_columns();
        }
        let candidates = (0..=self.instance.threads.ilog2()).rev().flat_map(|log| {
            let results = self.instance.distribute(shape, 1 << log, 1);
            let steps = self.instance.distribute(sizes, self.instance.threads / results.lanes, results.lanes);
            let by_rows = self.instance.distribute(sizes, self.instance.threads >> log, 1);
            [
                (results, steps),
                (self.instance.distribute(shape, self.instance.threads / by_rows.lanes, by_rows.lanes), by_rows),
            ]
        });
        let candidates = candidates.filter(|(_, steps)| steps.lanes == 1 || !tiling::is_repeatable(stage.op));
        let costed = candidates.map(|sharing| (self.sharing_cost(stage, &sharing), sharing));
        let best = costed.min_by(|a, b| a.0.total_cmp(&b.0)).expect("a fusion has a lane").1;
        for read in &stage.reads {
            if self.is_invariant(read) && elements(stage, read, &best) <= self.hoist_budget as f64 {
                self.hoisted.entry(read.value).or_default().push(distributed(stage, read, &best));
            }
        }
        best
    }

    /// The distribution of what is reduced, if that is whole rows of fragments.
    pub fn reduced_fragments(&self, stage: &Stage, shape: &[usize], sizes: &[usize]) -> Option<Distribution> {
        let is_by_rows =
            matches!(&stage.op.kind, OpKind::Reduce { dims } if dims.iter().all(|&dim| dim >= shape.len()));
        let distribution = self
            .instance
            .inherited(&[shape, sizes].concat())
            .filter(|distribution| is_by_rows && distribution.across == 1)?;
        let rows = |shape: &[usize]| shape.iter().product::<usize>();
        (rows(shape) == distribution.units()).then_some(Distribution { dims: 0..shape.len(), ..distribution })
    }

    /// The lanes over which totals are distributed while they are combined, if every lane has a part of many of them.
    pub fn scattering_lanes(&self, op: &Op, results: &Distribution, steps: &Distribution) -> usize {
        let many = results.lanes == 1 && (REPLICATED + 1..=MAX_SLOTS).contains(&results.slots());
        let lanes = steps.lanes.min(self.instance.target.warp as usize).min(results.slots().next_power_of_two());
        if many && is_simple(op) { lanes } else { 1 }
    }

    /// Whether a reduction is finished as one of [columns](super::columns).
    pub fn is_by_columns(&self, stage: &Stage, results: &Distribution, steps: &Distribution) -> bool {
        let Instance { threads, block_threads, target, .. } = *self.instance;
        let has_runs = results.run >= WIDE && results.lanes > 1 && results.fragment.is_none();
        let spans_warps = steps.span() > results.span().max(target.warp as usize) && steps.stride == results.span();
        let runs_down = |read: &Read| {
            read.strides[..stage.kept].contains(&1)
                && !read.strides[stage.kept..].contains(&1)
                && read.strides[stage.kept..].iter().any(|&stride| stride > 1)
        };
        let is_long = steps.shape.iter().product::<usize>() >= FAR && stage.reads.iter().any(runs_down);
        has_runs
            && spans_warps
            && is_long
            && threads == block_threads
            && results.slots() <= MAX_SLOTS
            && is_simple(stage.op)
    }

    fn sharing_cost(&self, stage: &Stage, sharing: &Sharing) -> f64 {
        let ((results, steps), warp) = (sharing, self.instance.target.warp as usize);
        if steps.span() > warp && results.slots() > MAX_SLOTS {
            return f64::INFINITY;
        }
        let distributed = self.scattering_lanes(stage.op, results, steps);
        let (totals, stride) = (results.slots().div_ceil(distributed), steps.stride * distributed);
        let rounds = (steps.span().min(warp) / stride).max(1).ilog2() as usize;
        let mut combining = ROUND * totals * rounds + if distributed > 1 { SCATTERING * results.slots() } else { 0 };
        let by_columns = self.is_by_columns(stage, results, steps);
        if by_columns {
            let parts = steps.span() / warp.max(stride);
            combining = SCATTERING * results.slots() + 2 * (parts + self.barrier(Team::Block));
        } else if steps.span() > warp {
            let parts = steps.span() / warp.max(stride);
            combining += totals * (THROUGH_MEMORY + 2 * if stride == 1 { parts.min(PARTS_IN_TURN) } else { parts });
            combining +=
                self.barrier(if steps.span() > self.instance.block_threads { Team::Grid } else { Team::Block });
        }
        // Results that are not where a following stage has its points go through memory.
        if !by_columns && totals > 1 && results.lanes > 1 && *results != self.instance.distribution(&results.shape) {
            combining += THROUGH_MEMORY * totals + self.barrier(Team::Block);
        }
        // Totals that leave a thread too few registers are spilled at every step.
        let registers = occupancy::registers_each(self.instance.target, self.instance.block_threads);
        if (registers / 2 + 1..=MAX_SLOTS).contains(&(results.slots() * stage.op.results.len())) {
            combining += 2 * results.slots() * steps.slots();
        }
        let is_wide = |read: &Read| by_columns && results.lane_dim().is_some_and(|dim| read.strides[dim] == 1);
        let cost =
            |read: &Read| self.read_cost(stage, read, sharing) / if is_wide(read) { results.run as f64 } else { 1.0 };
        let reads: f64 = stage.reads.iter().map(cost).sum();
        (results.slots() * steps.slots()) as f64 * stage.cost() + reads + combining as f64
    }

    /// A barrier's time in instructions. A warp issues about one in a nanosecond, if none waits for another.
    fn barrier(&self, team: Team) -> usize {
        machine::barrier(self.instance.target, team) as usize
    }

    fn is_invariant(&self, read: &Read) -> bool {
        self.is_in_loop
            && self.instance.strategy.hoists_invariants
            && !read.dynamic
            && !self.values.is_stored(read.value)
    }

    /// Instructions that a thread spends on a read.
    fn read_cost(&self, stage: &Stage, read: &Read, sharing: &Sharing) -> f64 {
        let (distributed, mut elements) = (distributed(stage, read, sharing), elements(stage, read, sharing));
        if let Some(held) = self.values.distribution(read.value) {
            if held.lanes == 1 && distributed.is_empty()
                || distributed[..] == [DistributedDim::of(held, held.lane_dim())]
            {
                return 0.0;
            }
            if held.span() > self.instance.block_threads {
                return FAR_LOAD * elements + self.barrier(Team::Grid) as f64;
            }
        } else if self.is_invariant(read) {
            if self.hoisted.get(&read.value).is_some_and(|ways| ways.contains(&distributed)) {
                return 0.0;
            }
            elements = (elements - self.hoist_budget as f64).max(HOISTED * elements);
        }
        let innermost = varying(stage, read, sharing).find(|(distribution, _)| distribution.stride == 1);
        let stride = innermost.map(|(distribution, dim)| read.strides[dim].min(distribution.lanes));
        let is_contiguous = varying(stage, read, sharing)
            .all(|(distribution, dim)| distribution.lanes == self.instance.threads && read.strides[dim] == 1);
        let gap = machine::of(self.instance.target).gather_penalty(stride, is_contiguous, self.instance.target);
        // Neighbours that one thread wants come in one load, and one that all lanes want is broadcast.
        let (results, steps) = sharing;
        let wide = [(results, 0), (steps, stage.kept)].into_iter().any(|(distribution, first)| {
            let together =
                |dim: usize| distribution.run >= WIDE || distribution.lanes == 1 || !distribution.dims.contains(&dim);
            (0..distribution.shape.len()).any(|dim| {
                read.strides[first + dim] == 1 && distribution.shape[dim].is_multiple_of(WIDE) && together(dim)
            })
        });
        let in_common = varying(stage, read, sharing).all(|(distribution, _)| distribution.stride > 1);
        elements
            * if wide && self.instance.run >= WIDE && (in_common || gap > 1.0) { gap } else { ADDRESS + LOAD * gap }
    }
}

/// Whether a reduction has one result, and combines with one commutative operation.
pub fn is_simple(op: &Op) -> bool {
    op.regions.first().is_none_or(|combiner| simple_combiner(combiner).is_some())
}

/// The distributions whose lanes read different elements, each with its dimension of the stage's space.
fn varying<'s>(
    stage: &Stage,
    read: &'s Read,
    (results, steps): &'s Sharing,
) -> impl Iterator<Item = (&'s Distribution, usize)> {
    let dims = [(results, 0), (steps, stage.kept)]
        .map(|(distribution, first)| Some((distribution, distribution.lane_dim()? + first)));
    dims.into_iter().flatten().filter(|&(_, dim)| read.strides[dim] > 0)
}

fn distributed(stage: &Stage, read: &Read, sharing: &Sharing) -> Distributed {
    let own_dim = |dim: usize| read.dims.iter().position(|&source| source == Some(dim));
    varying(stage, read, sharing).map(|(distribution, dim)| DistributedDim::of(distribution, own_dim(dim))).collect()
}

/// The distinct elements that a thread reads.
fn elements(stage: &Stage, read: &Read, (results, steps): &Sharing) -> f64 {
    let along = |distribution: &Distribution, strides: &[usize]| {
        let size = |dims: &mut dyn Iterator<Item = usize>| {
            dims.filter(|&dim| strides[dim] > 0).map(|dim| distribution.shape[dim]).product::<usize>()
        };
        let distributed = size(&mut distribution.dims.clone()).min(distribution.radices()[1] * distribution.run);
        distributed * size(&mut (0..strides.len()).filter(|dim| !distribution.dims.contains(dim)))
    };
    let (kept, reduced) = read.strides.split_at(stage.kept);
    let of_results = if results.slots() > MAX_SLOTS { results.slots() } else { along(results, kept) };
    read.times * (of_results * along(steps, reduced)) as f64
}
