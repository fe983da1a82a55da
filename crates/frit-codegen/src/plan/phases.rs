//! Weighs making one kernel of a loop that has been planned for the host, with its fusions as [phases](crate::phases).
//!
//! That puts a grid barrier in the place of each launch, and saves the round trip of a loop that tests data. But all
//! phases have one block size, and each processor runs one block at a time, so only brief kernels gain.

use std::iter::Sum;

use frit_ir::{Op, OpKind};
use frit_kernel::{Demand, Team};
use rustc_hash::FxHashSet;

use super::estimate::price;
use super::search::Search;
use super::{MAX_CODE, Node, Plan};
use crate::graph::Graph;
use crate::layout::COPY_BYTES;
use crate::machine::{self, roofline};

/// The block sizes that are tried, in warps: those in which matmuls have tiles that fill a processor's tensor cores.
const BLOCK_WARPS: [usize; 3] = [4, 8, 16];
/// Separate kernels are assembled side by side and equal ones only once, so phases may not have much more code together
/// than one of those.
const MAX_PHASED_CODE: f64 = 2.0 * MAX_CODE;

/// A loop as a kernel of phases.
#[derive(Clone, Copy)]
pub struct Phases {
    pub block_threads: usize,
    pub total: Total,
}

/// Of some fusions and the loops round them.
#[derive(Clone, Copy, Default)]
pub struct Total {
    /// Nanoseconds of running alone.
    pub time: f64,
    pub traffic: f64,
    pub code: f64,
    pub fusions: usize,
    pub follows_data: bool,
    /// Whether the host would wait for the device to decide a loop or a branch.
    pub waits: bool,
}

impl Sum for Total {
    fn sum<I: Iterator<Item = Self>>(parts: I) -> Self {
        parts.fold(Self::default(), |a, b| Self {
            time: a.time + b.time,
            traffic: a.traffic + b.traffic,
            code: a.code + b.code,
            fusions: a.fusions + b.fusions,
            follows_data: a.follows_data || b.follows_data,
            waits: a.waits || b.waits,
        })
    }
}

/// With a [`Search::phase_block`] it adds up phases, and otherwise launches.
pub struct Weigher<'a, 'p> {
    pub graph: &'p Graph<'p>,
    pub search: Search<'a>,
}

impl Weigher<'_, '_> {
    /// The fastest way to run a loop in phases, if there is any.
    pub fn best(&self, op: &Op, regions: &[Plan]) -> Option<Phases> {
        let target = self.search.target;
        if !target.grid_barriers || self.search.forced_block.is_some() {
            return None;
        }
        let sizes = BLOCK_WARPS.map(|warps| (warps * target.warp as usize).min(target.max_block_threads as usize));
        let trials = sizes.into_iter().filter_map(|block_threads| {
            Some(Phases { block_threads, total: self.for_blocks_of(block_threads).of_loop(op, regions)? })
        });
        trials.filter(|phases| phases.total.fusions > 0).min_by(|a, b| a.total.time.total_cmp(&b.total.time))
    }

    /// The time of a kernel of phases, to be compared with others: with its launch and the price of its code.
    pub fn price(&self, Phases { total, .. }: Phases) -> f64 {
        let target = self.search.target;
        if total.code > MAX_PHASED_CODE {
            f64::INFINITY
        } else {
            target.costs.launch + price(total.code, target) + total.time
        }
    }

    /// Gives each fusion in a loop its layouts as a phase.
    pub fn lay_out(&self, op: &Op, regions: &mut [Plan], phases: Phases) {
        let search = self.for_blocks_of(phases.block_threads).search;
        for node in regions.iter_mut().skip(self.unused_regions(op)).flat_map(|plan| &mut plan.nodes) {
            match node {
                Node::Kernel(fusion) => {
                    fusion.layouts = Vec::from_iter(fusion.as_phase(&search));
                    fusion.finish(&search);
                }
                Node::Host(inner) => {
                    (inner.phases, inner.remark, inner.fallback) = (None, None, None);
                    self.lay_out(inner.op, &mut inner.regions, phases);
                }
            }
        }
    }

    /// `None` if the loop holds something that only the host can do.
    pub fn of_loop(&self, op: &Op, regions: &[Plan]) -> Option<Total> {
        let (is_counted, target) = (self.graph.counter(op).is_some(), self.search.target);
        let used = regions.iter().skip(self.unused_regions(op));
        let iteration: Total = used.map(|plan| self.of_plan(plan)).sum::<Option<_>>()?;
        let (once, each) = match self.search.phase_block {
            Some(block_threads) => self.copies(op, block_threads),
            None => (0.0, if is_counted { 0.0 } else { target.costs.round_trip }),
        };
        let time = once + self.graph.iterations(op) * (iteration.time + each);
        let traffic = self.graph.iterations(op) * iteration.traffic;
        Some(Total {
            time,
            traffic,
            follows_data: iteration.follows_data || !is_counted,
            waits: iteration.waits || !is_counted,
            ..iteration
        })
    }

    fn of_plan(&self, plan: &Plan) -> Option<Total> {
        let total: Total = plan.nodes.iter().map(|node| self.of_node(node)).sum::<Option<_>>()?;
        let target = self.search.target;
        let barriers = if self.search.phase_block.is_some() { barriers(plan) } else { 0 };
        Some(Total { time: total.time + barriers as f64 * machine::barrier(target, Team::Grid), ..total })
    }

    fn of_node(&self, node: &Node) -> Option<Total> {
        let (target, is_phase) = (self.search.target, self.search.phase_block.is_some());
        match node {
            Node::Kernel(fusion) => {
                let estimate = if is_phase { fusion.as_phase(&self.search)?.1 } else { fusion.estimate() };
                let start = if is_phase { 0.0 } else { target.costs.launch };
                let time = start + roofline::running_time(&estimate.demand, target);
                Some(Total {
                    time,
                    traffic: estimate.demand.traffic,
                    code: estimate.code,
                    fusions: 1,
                    follows_data: fusion.follows_data(),
                    waits: false,
                })
            }
            Node::Host(inner) => match (&inner.op.kind, inner.phases) {
                (_, Some(Phases { total, .. })) if !is_phase => {
                    Some(Total { time: target.costs.launch + total.time, waits: false, ..total })
                }
                (OpKind::Case, _) => {
                    let all: Total = inner.regions.iter().map(|plan| self.of_plan(plan)).sum::<Option<_>>()?;
                    let (share, wait) =
                        (self.graph.region_runs(inner.op), if is_phase { 0.0 } else { target.costs.round_trip });
                    let (time, traffic) = (wait + share * all.time, share * all.traffic);
                    Some(Total { time, traffic, follows_data: true, waits: true, ..all })
                }
                (OpKind::While, _) => self.of_loop(inner.op, &inner.regions),
                (OpKind::Reshape | OpKind::Constant(_), _) => Some(Total::default()),
                _ => None,
            },
        }
    }

    /// The time of the copies that the host does without: once, and in each iteration. A carry that is not updated in
    /// place is copied in and out, and one that only takes over another value is copied in each iteration.
    fn copies(&self, op: &Op, block_threads: usize) -> (f64, f64) {
        let (graph, body, target) = (self.graph, &op.regions[1], self.search.target);
        let copy = |k: usize| {
            let bytes = graph.types[body.params[k]].bytes();
            let demand = Demand {
                blocks: bytes.div_ceil(COPY_BYTES * block_threads),
                block_threads,
                resident: block_threads as f64,
                latency: target.costs.load,
                traffic: 2.0 * bytes as f64,
                ..Demand::default()
            };
            roofline::running_time(&demand, target)
        };
        let made: FxHashSet<_> = body.ops.iter().flat_map(|op| &op.results).collect();
        let is_moved = |&k: &usize| !made.contains(&graph.behind_views(body.results[k]));
        let replaced = || (0..body.params.len()).filter(|&k| graph.share_written(op, k) >= 1.0);
        let once = 2.0 * (machine::barrier(target, Team::Grid) + replaced().map(copy).sum::<f64>());
        (once, replaced().filter(is_moved).map(copy).sum())
    }

    /// A counted loop's condition is never run.
    fn unused_regions(&self, op: &Op) -> usize {
        usize::from(op.kind == OpKind::While && self.graph.counter(op).is_some())
    }

    fn for_blocks_of(&self, block_threads: usize) -> Self {
        Self { graph: self.graph, search: Search { phase_block: Some(block_threads), ..self.search } }
    }
}

/// The grid barriers of a region's phases: one before each that needs what has been made since the last, and one at the
/// end.
fn barriers(plan: &Plan) -> usize {
    let (mut recent, mut count) = (FxHashSet::default(), 1);
    for node in &plan.nodes {
        let (uses, results) = node.uses_and_results();
        let (does_work, depends) = (
            !matches!(node, Node::Host(host) if host.regions.is_empty()),
            uses.iter().any(|value| recent.contains(value)),
        );
        if does_work && depends {
            recent.clear();
            count += 1;
        }
        if does_work || depends {
            recent.extend(results);
        }
    }
    count
}
