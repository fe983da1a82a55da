//! The cost model: how long a tally takes under a layout, and the best layout for it.
//!
//! The time is that of the tightest of three bounds: the device's instruction rate, its memory bandwidth, and the
//! latency of one thread's chain of instructions, loads and barriers, times the waves in which threads get to run.

use frit_kernel::{Target, Team};
use frit_types::Dims;

use super::tally::{Item, TalliedMatmul, Tally};
use crate::layout::{Flow, Layout, MAX_SLOTS, REPLICATED, grid_blocks};
use crate::machine::{self, Walk, blend, busiest, occupancy};
use crate::tiling::{MAX_ACCUMULATORS, Sizes, Tiling};

/// Instructions that each thread spends on finding its place.
const PROLOGUE: f64 = 16.0;
/// So much code is as dear as a launch, and twice as much as four.
const CODE_PER_LAUNCH: f64 = 500.0;
/// Tiles are not grown past this much code.
const TILED_CODE: f64 = 1500.0;

impl Layout {
    pub(super) fn tiling(&self, TalliedMatmul { whole, extents }: TalliedMatmul, target: &Target) -> Option<Tiling> {
        let [batch, rows, columns] = extents.map(|extent| self.count(extent));
        Tiling::of(Sizes { batch, rows, columns, ..whole }, self.group, false, target)
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Estimate {
    /// Nanoseconds, with the launch and the price of the code.
    pub time: f64,
    /// The part of that which memory alone would take.
    pub memory: f64,
    /// Instructions in the code, and executed by all threads together.
    pub code: f64,
    pub work: f64,
    /// Registers that stored values take in each thread.
    pub registers: f64,
}

/// What run time is worth giving up to have no such kernel to compile. Kernels are compiled side by side, so the
/// largest counts most. Only loops grow past the limit, and they have no smaller form to be pushed to.
pub fn price(code: f64, target: &Target) -> f64 {
    target.costs.launch * (code.min(super::MAX_CODE) / CODE_PER_LAUNCH).powi(2)
}

pub struct Model<'a> {
    pub target: &'a Target,
    /// A group size to use wherever the target allows it.
    pub forced_group: Option<usize>,
    /// The block size of every `Grid`.
    pub forced_block: Option<usize>,
}

impl Model<'_> {
    pub fn best(&self, tally: &Tally, axes: &[usize]) -> (Layout, Estimate) {
        let best = self.layouts(tally, axes, false).into_iter().min_by(|a, b| a.1.time.total_cmp(&b.1.time));
        best.expect("there is a group size")
    }

    /// The best layout in which a thread takes no axis whole, and so runs no loop of its own.
    pub fn finest(&self, tally: &Tally, axes: &[usize]) -> (Layout, Estimate) {
        let layout = Layout { tile: axes.iter().map(|_| 1).collect(), group: 1, block: None };
        let estimate = self.estimate(tally, axes, &layout);
        self.grow_tiles(tally, axes, layout, estimate)
    }

    /// The best layout for each group size. With `variants`, also those that may prove better once they are lowered.
    pub fn layouts(&self, tally: &Tally, axes: &[usize], variants: bool) -> Vec<(Layout, Estimate)> {
        let block = self.target.max_block_threads as usize;
        let largest = if tally.has_loop && !tally.has_programs && self.target.grid_barriers {
            block * grid_blocks(self.target)
        } else {
            block
        };
        let sizes = (0..=largest.ilog2()).map(|log| 1 << log).filter(|&group| group == 1 || group >= 4);
        let groups: Vec<usize> = match self.forced_group {
            Some(group) => vec![group.next_power_of_two().min(largest)],
            None if block == self.target.warp as usize => vec![1, block],
            None => sizes.collect(),
        };
        let mut found = vec![];
        for group in groups {
            if tally.has_programs {
                let warp = self.target.warp as usize;
                let group = if tally.has_locks { group.max(warp) } else { group };
                let group = self.group_for_repeatable(tally, group).min(block);
                // A group of several warps is a whole block.
                let group = if self.forced_block.is_some_and(|block| block != group) { group.min(warp) } else { group };
                let layout = Layout { tile: axes.iter().map(|_| 1).collect(), group, block: self.forced_block };
                found.push((layout.clone(), self.estimate(tally, axes, &layout)));
                continue;
            }
            found.extend(self.best_for_matmul(tally, axes, group));
            let whole_axes = if group > block { (1 << axes.len()) - 1 } else { 0 }..1usize << axes.len();
            let layouts = whole_axes.map(|whole| {
                let tile = axes.iter().enumerate().map(|(axis, &size)| if whole & 1 << axis != 0 { size } else { 1 });
                Layout { tile: tile.collect(), group, block: None }
            });
            let mut ranked: Vec<_> = layouts.map(|layout| (self.estimate(tally, axes, &layout), layout)).collect();
            ranked.sort_by(|a, b| b.0.time.total_cmp(&a.0.time));
            let Some((estimate, layout)) = ranked.pop() else { continue };
            let grown = self.grow_tiles(tally, axes, layout.clone(), estimate);
            if variants {
                // Two instances in a group share their loop invariants.
                let mut paired = layout.clone();
                let even = (0..axes.len()).rfind(|&axis| layout.tile[axis] == 1 && axes[axis].is_multiple_of(2));
                if let Some(axis) =
                    even.filter(|_| group > 1 && layout.instances(axes) > self.target.processors as usize)
                {
                    paired.tile[axis] = 2;
                    found.push((paired.clone(), self.estimate(tally, axes, &paired)));
                }
                let close = ranked.pop().filter(|second| second.0.time < 1.2 * estimate.time);
                found.extend(close.map(|(estimate, layout)| (layout, estimate)));
                found.extend((grown.0 != layout).then_some((layout, estimate)));
            }
            found.push(grown);
        }
        found
    }

    pub fn is_tiled(&self, tally: &Tally, layout: &Layout) -> bool {
        tally.matmuls().any(|matmul| layout.tiling(matmul, self.target).is_some())
    }

    /// Tries larger tiles along the last two axes that are split, for wide accesses and for reuse.
    fn grow_tiles(&self, tally: &Tally, axes: &[usize], mut layout: Layout, mut best: Estimate) -> (Layout, Estimate) {
        let split: Dims = (0..axes.len()).rev().filter(|&axis| layout.tile[axis] == 1).take(2).collect();
        let tiles: &[usize] = if layout.group == 1 { &[2, 4, 8] } else { &[4, 8, 32] };
        for axis in split {
            let mut trial = layout.clone();
            for &tile in tiles.iter().filter(|&&tile| axes[axis].is_multiple_of(tile)) {
                trial.tile[axis] = tile;
                let estimate = self.estimate(tally, axes, &trial);
                let margin = if layout.group > 1 { machine::strategy(self.target).tile_margin } else { 1.0 };
                if estimate.time * margin < best.time && estimate.code <= TILED_CODE {
                    (layout.tile[axis], best) = (tile, estimate);
                }
            }
        }
        (layout, best)
    }

    pub fn estimate(&self, tally: &Tally, axes: &[usize], layout: &Layout) -> Estimate {
        let (target, costs) = (self.target, &self.target.costs);
        let (machine, strategy) = (machine::of(target), machine::strategy(target));
        let (group, warp) = (layout.group, target.warp as usize);
        let (instances, block_threads) = (layout.instances(axes), layout.block_threads(axes, target));
        let barrier = |lanes: usize| match lanes.min(group) {
            1 => 0.0,
            lanes if lanes <= warp => machine::barrier(target, Team::Lanes(lanes as u32)),
            lanes if lanes <= block_threads => machine::barrier(target, Team::Block) + 2.0 * costs.shuffle,
            _ => machine::barrier(target, Team::Grid),
        };
        let tilings: Vec<(TalliedMatmul, Tiling)> =
            tally.matmuls().filter_map(|matmul| Some((matmul, layout.tiling(matmul, target)?))).collect();
        let max_slots = if tilings.iter().any(|(_, tiling)| tiling.is_exact()) { MAX_ACCUMULATORS } else { MAX_SLOTS };
        let is_in_memory = |count: usize, bytes: usize| {
            let in_block = (count * bytes).saturating_mul(block_threads) / group;
            layout.slots(count) > max_slots
                && (group == 1 && !strategy.caches_private_arrays || in_block > target.shared_bytes / 4)
        };
        let (mut instructions, mut extra_issue, mut waiting, mut code) = (PROLOGUE, 0.0, 0.0, 0.0);
        let mut scattered = 0.0;
        let (mut carried_registers, mut widest, mut traffic) = (0.0, 0.0f64, tally.traffic);
        let (mut accumulators, mut shared) = (0.0f64, 0);
        for entry in &tally.entries {
            if let Some((_, tiling)) = tilings.iter().find(|(matmul, _)| entry.matmul == Some(*matmul)) {
                if entry.item == Item::Tiles {
                    let (time, passes) = (tiling.time(target), tiling.passes().iter().product::<usize>() as f64);
                    let (held, chunks) = ((tiling.pass[0] * tiling.pass[1] / group) as f64, tiling.chunks() as f64);
                    extra_issue += entry.runs * time * costs.lane_rate / group as f64;
                    waiting +=
                        entry.runs * (time + passes * chunks * 3.0 * costs.block_barrier) + passes * 3.0 * costs.load;
                    instructions +=
                        entry.runs * passes * (30.0 * chunks + if tiling.is_exact() { 0.0 } else { 8.0 * held });
                    code += entry.copies * tiling.code();
                    accumulators = accumulators.max(held * tiling.sizes.dtype.bytes().div_ceil(4) as f64);
                    shared += tiling.bytes() * if entry.runs * chunks > entry.copies { 3 } else { 1 };
                }
                continue;
            }
            match entry.item {
                Item::Tiles => {}
                Item::Work(extent) => {
                    let slots = layout.slots(layout.count(extent));
                    instructions += entry.runs * slots as f64;
                    code += entry.copies * if slots <= 4 * MAX_SLOTS { slots as f64 } else { 8.0 };
                }
                Item::Combine { kept, steps, by_rows } => {
                    let (kept, steps) = (layout.count(kept), layout.count(steps));
                    let for_rows = if by_rows && steps >= warp { group.min(warp) } else { 1 };
                    let lanes = (group / kept.next_power_of_two()).max(for_rows).min(steps.next_power_of_two());
                    let rounds = f64::from(lanes.min(warp).ilog2()) * if lanes > warp { 2.0 } else { 1.0 };
                    let each = (kept * lanes).div_ceil(group) as f64 * rounds * 3.0;
                    instructions += entry.runs * each;
                    code += entry.copies * each.min(500.0);
                    waiting += entry.runs * (rounds * costs.shuffle + barrier(lanes));
                }
                Item::Scan { rows, length } => {
                    // Its work has been counted as if all the group could share it.
                    let rows = layout.count(rows);
                    let shared = layout.slots(rows * length);
                    instructions += entry.runs * length.div_ceil(warp).saturating_sub(shared) as f64;
                }
                Item::Exchange(extent) => {
                    let count = layout.count(extent);
                    waiting += if count <= REPLICATED { 0.0 } else { entry.runs * barrier(count) };
                }
                Item::Store { extent, bytes, carried } => {
                    let count = layout.count(extent);
                    let slots = layout.slots(count);
                    let registers = (slots * bytes.div_ceil(4)) as f64;
                    if slots > max_slots {
                        instructions += entry.runs * slots as f64 * strategy.spill_instructions;
                        if is_in_memory(count, bytes) {
                            traffic += entry.runs * 2.0 * (count * bytes) as f64 * instances as f64;
                            waiting += entry.runs * slots as f64 * costs.load / 8.0;
                        }
                    } else if carried {
                        carried_registers += entry.copies * registers;
                    } else {
                        widest = widest.max(registers);
                    }
                }
                Item::Handover { extent, bytes, is_passed_on } => {
                    // A buffer that could be avoided does cost more than an array which stays in the cache.
                    let count = layout.count(extent);
                    if is_in_memory(count, bytes) && (is_passed_on || !strategy.caches_private_arrays) {
                        traffic -= entry.runs.min(1.0) * 2.0 * (count * bytes) as f64 * instances as f64;
                    }
                }
                Item::Access(access) => {
                    let walk = Walk { access: &access, axes, layout };
                    let each = machine.requests(walk, target);
                    let (requests, issue) = (each.count, entry.runs * each.count * each.issue);
                    instructions += entry.runs * requests * each.instructions;
                    extra_issue += issue;
                    if each.are_repeated {
                        scattered += issue;
                    }
                    if tally.has_loop {
                        traffic += entry.runs * machine.write_amplification(walk);
                    }
                    // A program that cannot hold what it reads loads it afresh for each use, by when it has left the
                    // caches.
                    if tally.has_programs && access.flow == Flow::In && requests > (MAX_SLOTS / 8) as f64 {
                        traffic += (entry.runs - 1.0).max(0.0)
                            * (usize::from(access.bytes) * layout.count(access.distinct) * instances) as f64;
                    }
                    if access.flow != Flow::Out {
                        // Eight loads are in flight at once, and a loop's are cached or started an iteration ahead.
                        waiting += (entry.runs * requests / 8.0).max(0.25) * costs.load
                            / if entry.runs > 8.0 { 4.0 } else { 1.0 };
                    }
                    code += entry.copies * if requests <= MAX_SLOTS as f64 { requests * 2.0 } else { 16.0 };
                }
            }
        }

        // What follows a matmul works on its accumulators where they are.
        let registers = if tilings.is_empty() {
            carried_registers + 2.0 * widest
        } else {
            (carried_registers + widest / 2.0).max(accumulators) + 24.0
        };
        let available = occupancy::registers_each(target, block_threads) as f64;
        let needed = registers + 24.0;
        instructions *= (needed / available).clamp(1.0, 4.0).powi(2).min(4.0);
        let by_shared = occupancy::blocks_by_shared(target, shared).max(1).saturating_mul(block_threads);
        let resident = occupancy::resident_threads(target, needed.min(available)).min(by_shared as f64);
        let blocks = instances.saturating_mul(group).div_ceil(block_threads);
        let (threads_each, wake) = busiest(target, blocks, block_threads, instructions + extra_issue);
        let bounds = [
            wake + threads_each * (instructions + extra_issue) / costs.lane_rate,
            (threads_each / resident).max(1.0) * (instructions * costs.instruction + waiting),
            traffic / costs.bandwidth,
        ];
        let handicap = if tally.has_loop { layout.handicap(axes, tally.has_programs.then_some(code)) } else { 1.0 };
        let time = costs.launch + price(code, target) + blend(bounds) * handicap;
        let memory = bounds[2].max(threads_each * scattered / costs.lane_rate);
        Estimate { time, memory, code, work: instances.saturating_mul(group) as f64 * instructions, registers }
    }
}
