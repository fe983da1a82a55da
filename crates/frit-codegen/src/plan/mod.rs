//! Gathers a region's stages into kernels.
//!
//! Stages are taken from the last to the first. Each joins a kernel that runs no later than anything that needs it,
//! which rules out cycles, if the cost model finds that faster than a kernel of its own. A loop or branch is one more
//! stage, with one more choice: to stay on the host, with its regions planned in the same way. The kernels of
//! such a loop may then become the [`phases`] of one.

pub mod estimate;
mod fusion;
pub mod labels;
mod matmuls;
pub mod nest;
pub mod phases;
mod print;
pub mod remarks;
mod search;
mod tally;

use frit_ir::{Author, Literal, Op, OpKind, Region, Value};
use frit_kernel::{Fallback, Remark, Scope, Target};
use rustc_hash::FxHashMap;

pub use self::fusion::{Fusion, Member};
use self::fusion::{Request, Rival, Trial, stitched_shape};
use self::search::Search;

use self::phases::{Phases, Weigher};
use self::remarks::{Boundary, Obstacle};
use crate::Options;
use crate::access::Update;
use crate::graph::{Graph, is_view};
use crate::layout::MAX_SLOTS;
use crate::machine;
use crate::stage::{self, Stage};

/// Kernels are not merged past this many instructions, and a loop with more than the second number stays on the host.
/// With many live values, `ptxas` takes about a second for the first, and tens of seconds for the second.
const MAX_CODE: f64 = 4000.0;
const MAX_LOOP_CODE: f64 = 40000.0;
/// How much faster the host must promise to be. Estimates of loop kernels miss what stays in registers between stages.
/// That is no concern round a loop of many iterations, which is a kernel either way, or where each iteration of a
/// grid moves more than any cache holds.
pub const HOST_MARGIN: f64 = 1.5;
/// How much faster a kernel of phases must promise to be: than a kernel with one layout, for the same reason, and than
/// the host, whose launches overlap in a replayed graph. It follows [`HOST_MARGIN`], and is not measured.
const PHASE_MARGIN: f64 = 1.5;
/// From so many iterations on, a launch is next to nothing beside a loop.
const MANY_ITERATIONS: f64 = 100.0;
/// How many kernels a stage tries beside the first that needs it.
const NEIGHBOURS: usize = 4;
/// A stage alone would often share its launch with its producers, so this share of one is not saved by fusing it.
const SHARED_LAUNCH: f64 = 0.3;
/// A kernel is *brief* up to so many launches' time. A longer one gains little by saving a launch.
const BRIEF: f64 = 4.0;
/// Another layout is looked for if a stage adds more than this share of what fusing it could save.
const NOTICEABLE: f64 = 0.1;
/// A loop may be over the limit on code by itself, and still take in this much.
const LOOP_INTAKE: f64 = MAX_CODE / 8.0;
/// The share of a stage's cost that a stitched kernel is charged. Its gain shows only once the stages that its members
/// have in common are there too.
const STITCHED_SHARE: f64 = 0.7;
/// A constant of one value is uploaded up to this size, and filled by a kernel above it.
const MAX_UPLOADED_SPLAT: usize = 4096;

pub enum Node<'p> {
    Kernel(Box<Fusion<'p>>),
    Host(Box<Host<'p>>),
}

/// A loop, branch, call, callback or barrier, a reshape of a buffer, or a buffer with any contents.
pub struct Host<'p> {
    pub op: &'p Op,
    pub regions: Vec<Plan<'p>>,
    pub captured: Vec<Value>,
    /// For a loop whose steps are not left to the host after all, but linked into one kernel.
    pub phases: Option<Phases>,
    pub remark: Option<Remark>,
    pub fallback: Option<Fallback>,
}

pub struct Plan<'p> {
    pub region: &'p Region,
    /// In the order in which they run.
    pub nodes: Vec<Node<'p>>,
    /// The estimate in nanoseconds, with the price of its code and without calls to libraries.
    pub time: f64,
}

impl Plan<'_> {
    /// How many of its loops, at any depth, launch kernels in each iteration.
    pub fn host_loops(&self) -> usize {
        let count = |node: &Node| match node {
            Node::Host(host) if host.phases.is_none() => {
                usize::from(host.op.kind == OpKind::While) + host.regions.iter().map(Plan::host_loops).sum::<usize>()
            }
            _ => 0,
        };
        self.nodes.iter().map(count).sum()
    }
}

impl Node<'_> {
    /// The values that it reads or takes over, and those that it makes.
    pub fn uses_and_results(&self) -> (Vec<Value>, Vec<Value>) {
        match self {
            Self::Host(host) => {
                (host.op.operands.iter().chain(&host.captured).copied().collect(), host.op.results.to_vec())
            }
            Self::Kernel(fusion) => {
                let (arrays, results): (Vec<Value>, Vec<Value>) = fusion.sinks().unzip();
                let mut uses: Vec<Value> = fusion.inputs.keys().copied().chain(arrays).collect();
                uses.sort_unstable();
                (uses, fusion.outputs.iter().copied().chain(results).collect())
            }
        }
    }
}

impl<'p> Plan<'p> {
    /// Its kernels at any depth, in order, each with about how often it runs. A loop's body comes before its
    /// condition, which is never run if it is counted.
    pub fn fusions<'a>(&'a self, graph: &Graph) -> Vec<(&'a Fusion<'p>, f64)> {
        let inside = |node: &'a Node<'p>| match node {
            Node::Kernel(fusion) => vec![(&**fusion, 1.0)],
            Node::Host(host) => {
                let Host { op, regions, .. } = &**host;
                let run = match (&op.kind, &regions[..]) {
                    (OpKind::While, [_, body]) if graph.counter(op).is_some() => vec![body],
                    (OpKind::While, [condition, body]) => vec![body, condition],
                    _ => regions.iter().collect(),
                };
                let fusions = run.into_iter().flat_map(|plan| plan.fusions(graph));
                fusions.map(|(fusion, runs)| (fusion, runs * graph.region_runs(op))).collect()
            }
        };
        self.nodes.iter().flat_map(inside).collect()
    }
}

/// Whether a value's buffer is filled before the program starts.
pub fn is_uploaded(graph: &Graph, value: Value) -> bool {
    let bytes = graph.types[value].bytes();
    let small = |data: &Literal| bytes == 0 || bytes <= MAX_UPLOADED_SPLAT && !data.is_undefined();
    graph.literal(value).is_some_and(|data| data.splat().is_none() || small(data))
}

pub fn plan<'p>(graph: &'p Graph<'p>, region: &'p Region, target: &Target, options: &Options) -> Plan<'p> {
    let [forced_group, forced_block] = [options.group, options.block].map(|size| size.map(|size| size as usize));
    let search = Search { target, forced_group, forced_block, phase_block: None };
    let mut planner = Planner {
        graph,
        search,
        options,
        nodes: vec![],
        uses: FxHashMap::default(),
        claims: FxHashMap::default(),
        fence: 0,
        time: 0.0,
    };
    region.results.iter().for_each(|&value| planner.uses.entry(value).or_default().buffer = true);
    stage::on_host(graph, region).stages.into_iter().rev().for_each(|stage| planner.place(stage));
    let Planner { mut nodes, search, mut time, .. } = planner;
    nodes.reverse();
    for node in &mut nodes {
        if let Node::Kernel(fusion) = node {
            fusion.finish(&search);
            let is_donated = fusion.inputs.keys().any(|value| graph.donated.contains(value));
            if machine::strategy(target).prefers_threads || is_donated {
                fusion.prefer_threads(&search, is_donated);
            }
            fusion.prefer_nests(graph, &search);
            time += fusion.estimate().time;
        }
    }
    Plan { region, nodes, time }
}

/// Whether a stage combines more arrays than a thread has registers for. A group would repeat the combiner for each
/// round of shuffles, and the assembler would take minutes, so such a stage gets a kernel to itself at thread scope.
fn is_vast(stage: &Stage) -> bool {
    stage.bodies.is_empty() && stage.transfers.is_empty() && stage.op.results.len() > MAX_SLOTS
}

/// A stage as a kernel of its own.
struct Alone<'p> {
    fusion: Fusion<'p>,
    trial: Trial,
    sink: bool,
}

/// A place for a stage in the fusion of some node.
struct Candidate {
    node: usize,
    trial: Trial,
    sink: bool,
}

/// The regions of a loop or branch, planned for the host to run.
struct OnHost<'p> {
    regions: Vec<Plan<'p>>,
    time: f64,
}

/// Who needs a value. Nodes are numbered from the end of the region.
#[derive(Default)]
struct Uses {
    /// The least number of a node that may compute it.
    bound: usize,
    /// A kernel that reads it, and whether anything else needs it.
    reader: Option<usize>,
    buffer: bool,
}

struct Planner<'a, 'p> {
    graph: &'p Graph<'p>,
    search: Search<'a>,
    options: &'a Options,
    nodes: Vec<Node<'p>>,
    uses: FxHashMap<Value, Uses>,
    /// For a buffer that a node changes in place: the least number of a node that may still read it.
    claims: FxHashMap<Value, usize>,
    /// The node of the last barrier that was placed. A stage joins no kernel beyond it but one that needs it.
    fence: usize,
    /// Of the host's nodes.
    time: f64,
}

impl<'p> Planner<'_, 'p> {
    fn place(&mut self, stage: Stage<'p>) {
        let op = stage.op;
        let is_buffer = op.kind == OpKind::Reshape || matches!(&op.kind, OpKind::Constant(data) if data.is_undefined());
        let needed = op.results.iter().any(|value| self.uses.contains_key(value));
        if is_view(&op.kind) && (!needed || is_uploaded(self.graph, op.results[0])) {
            return;
        }
        if let OpKind::Grid { author, .. } = op.kind {
            return self.add_grid(stage, author);
        }
        let is_requested =
            self.options.unfused && !stage.bodies.is_empty() || self.options.phased && op.kind == OpKind::While;
        if is_buffer || stage.host_only || is_requested {
            let obstacle = if stage.host_only { Obstacle::HostOnly } else { Obstacle::Requested };
            return self.add_host(stage, self.on_host(op), obstacle);
        }

        let Alone { mut fusion, trial: alone, sink } = self.alone(&stage);
        let (mut time, mut rival) = (alone.estimate.time, None);
        if !stage.bodies.is_empty() {
            if self.limit(&stage) == Some(0) {
                return self.add_host(stage, self.on_host(op), Obstacle::Oversized);
            }
            if stage.number().is_some_and(|number| self.options.outrun.contains(&number)) {
                return self.add_host(stage, self.on_host(op), Obstacle::Outrun);
            }
            if alone.estimate.code > MAX_LOOP_CODE {
                return self.add_host(stage, self.on_host(op), Obstacle::TooMuchCode);
            }
            if alone.buffers > self.max_buffers() {
                return self.add_host(stage, self.on_host(op), Obstacle::TooManyArrays);
            }
            let least_on_host = self.graph.region_runs(op) * self.search.target.costs.launch;
            if time > least_on_host && self.options.group.is_none() {
                let on_host = self.on_host(op);
                let is_outer =
                    stage.bodies.iter().flat_map(|body| &body.stages).any(|inner| self.is_long_loop(inner.op));
                tracing::trace!(
                    "a loop is estimated at {:.1} us, and at {:.1} us on the host",
                    time / 1e3,
                    on_host.time / 1e3
                );
                let is_in_memory = alone.layout.scope(self.search.target) == Scope::Grid
                    && alone.estimate.demand.traffic > self.graph.region_runs(op) * self.graph.cache_bytes as f64;
                // There a barrier drains the memory's queues as a launch does, so little is gained for much code.
                if is_in_memory && alone.estimate.code > MAX_CODE && self.graph.counter(op).is_some() {
                    return self.add_host(stage, on_host, Obstacle::TooMuchCode);
                }
                if on_host.time * if is_outer || is_in_memory { 1.0 } else { HOST_MARGIN } < time {
                    return self.add_host(stage, on_host, Obstacle::Slower);
                }
                if let Some(phases) = self.phases(&stage, &on_host).filter(|&phases| self.pays(phases, time)) {
                    let remark = remarks::in_phases(self.graph, alone.part(&fusion.axes), &stage);
                    return self.add_node(stage, on_host, Some(phases), Some(remark), None);
                }
                let number = stage.number().filter(|_| machine::strategy(self.search.target).replans_loops);
                rival = number.map(|stage| Rival { stage, in_kernel: time, on_host: on_host.time });
            }
        }
        if sink {
            time += self.filling(&stage);
        }

        let joined = match self.scatters_rows(&stage) {
            true => Err(Boundary::InPlace),
            false => self.best_fusion(&stage, sink, time, alone.estimate.code),
        };
        let (node, trial) = match joined {
            Ok(Candidate { node, trial, sink }) => {
                self.record(&stage, node, sink);
                (node, trial)
            }
            Err(boundary) => {
                (fusion.boundary, fusion.limit) = (boundary, self.limit(&stage));
                self.record(&stage, self.nodes.len(), sink);
                fusion.add(stage, alone);
                fusion.rivals.extend(rival);
                return self.nodes.push(Node::Kernel(Box::new(fusion)));
            }
        };
        let limit = self.limit(&stage);
        if let Node::Kernel(fusion) = &mut self.nodes[node] {
            fusion.limit = fusion.limit.into_iter().chain(limit).min();
            fusion.add(stage, trial);
            fusion.rivals.extend(rival);
        }
    }

    /// A grid is a kernel of its own, which changes its arrays in place.
    fn add_grid(&mut self, stage: Stage<'p>, author: Author) {
        let request = self.request(&stage, true, None);
        let mut fusion = Fusion::around(self.graph, &request);
        let trial = fusion.try_adding(self.graph, &self.search, &request);
        fusion.boundary = Boundary::Refused(Obstacle::Programs(author));
        self.record(&stage, self.nodes.len(), true);
        fusion.add(stage, trial);
        self.nodes.push(Node::Kernel(Box::new(fusion)));
    }

    fn limit(&self, stage: &Stage) -> Option<usize> {
        self.options.limits.get(&stage.number()?).copied().or(is_vast(stage).then_some(1))
    }

    /// An update is a sink if that is faster.
    fn alone(&self, stage: &Stage<'p>) -> Alone<'p> {
        let attempt = |sink| {
            let request = self.request(stage, sink, None);
            let fusion = Fusion::around(self.graph, &request);
            let forced_group = if is_vast(stage) { Some(1) } else { self.search.forced_group };
            let trial = fusion.try_adding(self.graph, &Search { forced_group, ..self.search }, &request);
            Alone { fusion, trial, sink }
        };
        if self.scatters_rows(stage) {
            return attempt(true);
        }
        let whole = attempt(false);
        if Update::of(self.graph, stage.op).is_none() {
            return whole;
        }
        let sink = attempt(true);
        if sink.trial.estimate.time + self.filling(stage) < whole.trial.estimate.time { sink } else { whole }
    }

    /// Whether a stage is a scatter that a CPU does in nests. No layout applies whole rows in order.
    fn scatters_rows(&self, stage: &Stage) -> bool {
        let target = self.search.target;
        target.is_simd() && self.search.forced_group.is_none() && nest::suits_scatter(self.graph, stage, target)
    }

    /// The time that it takes to give a sink its array as a buffer, where that could have been avoided.
    fn filling(&self, stage: &Stage) -> f64 {
        let costs = &self.search.target.costs;
        let mut array = stage.op.operands[0];
        while let Some(op) = self.graph.definition(array) {
            match op.kind {
                OpKind::DynamicUpdateSlice | OpKind::Scatter { .. } => array = op.operands[0],
                OpKind::While | OpKind::Case => break,
                _ => return costs.launch + self.graph.types[array].bytes() as f64 / costs.bandwidth,
            }
        }
        0.0
    }

    /// The fusion that gains most from taking the stage, if any does.
    fn best_fusion(&self, stage: &Stage<'p>, sink: bool, alone: f64, code: f64) -> Result<Candidate, Boundary> {
        if self.options.unfused {
            return Err(Boundary::Refused(Obstacle::Requested));
        }
        let results = || stage.op.results.iter().filter_map(|value| self.uses.get(value));
        let claims = stage.inputs().filter_map(|value| self.claims.get(&value).copied());
        let stitched = stitched_shape(self.graph, stage);
        let bound = results().map(|uses| uses.bound + usize::from(stitched.is_some())).chain(claims).max().unwrap_or(0);
        let launch = self.search.target.costs.launch;
        let kernels = (bound + 1..self.nodes.len()).rev().filter(|&node| matches!(self.nodes[node], Node::Kernel(_)));
        let mut allowance = alone - SHARED_LAUNCH * launch;
        let mut best = Err(match bound.checked_sub(1).map(|next| &self.nodes[next]) {
            None => Boundary::End,
            Some(Node::Host(host)) if host.phases.is_some() => Boundary::Refused(Obstacle::Phases),
            Some(Node::Host(host)) => Boundary::Host(host.op.kind.name()),
            Some(Node::Kernel(_)) => Boundary::InPlace,
        });
        for node in [bound].into_iter().chain(kernels.take(NEIGHBOURS)) {
            let Some(Node::Kernel(fusion)) = self.nodes.get(node) else { continue };
            let consumer = stage.op.results.iter().any(|value| fusion.inputs.contains_key(value));
            if fusion.has_programs() {
                if consumer && best.is_err() {
                    best = Err(fusion.boundary);
                }
                continue;
            }
            // An unrelated sibling brings nothing but the launch, and may keep the kernel from taking its own
            // producers.
            let is_invited = fusion.stitched.is_some_and(|shape| shape == stitched.unwrap_or(&stage.space));
            if !consumer && node < self.fence {
                continue;
            }
            if !consumer
                && !is_invited
                && alone > BRIEF * launch
                && !stage.inputs().any(|value| self.shares(fusion, value))
            {
                continue;
            }
            let sink = sink && !consumer;
            let mut trial = fusion.try_adding(self.graph, &self.search, &self.request(stage, sink, Some(node)));
            let before = fusion.estimate();
            if trial.estimate.time - before.time > NOTICEABLE * allowance.min(launch) {
                trial.lay_out_anew(&self.search, &fusion.axes);
            }
            let allowed = if trial.has_loop() { (before.code.max(code) + LOOP_INTAKE).min(MAX_LOOP_CODE) } else { 0.0 };
            let extra = (trial.estimate.time - before.time) * if is_invited { STITCHED_SHARE } else { 1.0 };
            let obstacles = [
                (
                    fusion.limit.into_iter().chain(self.limit(stage)).any(|limit| fusion.members.len() >= limit),
                    Obstacle::Oversized,
                ),
                (trial.estimate.code > allowed.max(MAX_CODE), Obstacle::TooMuchCode),
                (trial.buffers > self.max_buffers(), Obstacle::TooManyArrays),
                (!(extra < allowance || consumer && self.options.group.is_some()), Obstacle::Slower),
            ];
            match obstacles.into_iter().find(|(holds, _)| *holds) {
                Some((_, obstacle)) if consumer && best.is_err() => best = Err(Boundary::Refused(obstacle)),
                Some(_) => {}
                None => {
                    (allowance, best) = (extra, Ok(Candidate { node, trial, sink }));
                    if consumer {
                        break;
                    }
                }
            }
        }
        best
    }

    fn shares(&self, fusion: &Fusion, value: Value) -> bool {
        self.graph.elements(value) > 1 && fusion.inputs.contains_key(&value)
    }

    /// Leaves a quarter for scratch memory.
    fn max_buffers(&self) -> usize {
        self.search.target.max_params * 3 / 4
    }

    fn request<'a>(&self, stage: &'a Stage<'p>, sink: bool, node: Option<usize>) -> Request<'a, 'p> {
        let outside = |value: &Value| self.uses.get(value).is_some_and(|uses| uses.buffer || uses.reader != node);
        Request {
            stage,
            sink,
            outputs: (0..stage.op.results.len()).filter(|&k| outside(&stage.op.results[k])).collect(),
        }
    }

    /// Notes what a stage in the kernel `node` needs.
    fn record(&mut self, stage: &Stage, node: usize, sink: bool) {
        for value in stage.inputs_as(sink) {
            let uses = self.uses.entry(value).or_default();
            uses.bound = uses.bound.max(node);
            uses.buffer |= *uses.reader.get_or_insert(node) != node;
        }
        if sink {
            stage.transfers.iter().for_each(|transfer| self.need_buffer(transfer.value, node, true));
        }
    }

    fn need_buffer(&mut self, value: Value, node: usize, claimed: bool) {
        let uses = self.uses.entry(value).or_default();
        (uses.bound, uses.buffer) = (uses.bound.max(node + 1), true);
        if claimed {
            let claim = self.claims.entry(value).or_default();
            *claim = (node + 1).max(*claim);
        }
    }

    fn is_long_loop(&self, op: &Op) -> bool {
        op.kind == OpKind::While && self.graph.iterations(op) >= MANY_ITERATIONS
    }

    fn on_host(&self, op: &'p Op) -> OnHost<'p> {
        let regions: Vec<Plan> =
            op.regions.iter().map(|region| plan(self.graph, region, self.search.target, self.options)).collect();
        let (all, round_trip) =
            (regions.iter().map(|plan| plan.time).sum::<f64>(), self.search.target.costs.round_trip);
        let time = match op.kind {
            OpKind::While if self.graph.counter(op).is_some() => self.graph.region_runs(op) * regions[1].time,
            OpKind::While => self.graph.region_runs(op) * (all + round_trip),
            OpKind::Case => self.graph.region_runs(op) * all + round_trip,
            _ => 0.0,
        };
        OnHost { regions, time }
    }

    fn weigher(&self) -> Weigher<'_, 'p> {
        Weigher { graph: self.graph, search: self.search }
    }

    /// A loop's best form as a kernel of phases, if it may be one.
    fn phases(&self, stage: &Stage, on_host: &OnHost) -> Option<Phases> {
        let is_wanted = self.options.phased || !self.options.unfused;
        let is_allowed = stage.op.kind == OpKind::While && is_wanted && self.limit(stage) != Some(0);
        is_allowed.then(|| self.weigher().best(stage.op, &on_host.regions))?
    }

    fn pays(&self, phases: Phases, rival: f64) -> bool {
        self.options.phased || PHASE_MARGIN * self.weigher().price(phases) < rival
    }

    fn add_host(&mut self, stage: Stage<'p>, on_host: OnHost<'p>, obstacle: Obstacle) {
        // Where the host waits in each iteration, its launches cannot run ahead.
        let launched = || {
            let total = self.weigher().of_loop(stage.op, &on_host.regions);
            total.map_or(0.0, |total| total.time * if total.waits { PHASE_MARGIN } else { 1.0 })
        };
        let phases = self.phases(&stage, &on_host).filter(|&phases| self.pays(phases, launched()));
        let remark = (stage.op.kind == OpKind::While).then(|| remarks::on_host(&stage, obstacle, phases));
        self.add_node(stage, on_host, phases, remark, obstacle.fallback());
    }

    fn add_node(
        &mut self,
        stage: Stage<'p>,
        on_host: OnHost<'p>,
        phases: Option<Phases>,
        remark: Option<Remark>,
        fallback: Option<Fallback>,
    ) {
        let (op, node, OnHost { mut regions, time }) = (stage.op, self.nodes.len(), on_host);
        op.operands.iter().for_each(|&value| self.need_buffer(value, node, op.kind == OpKind::While));
        stage.captured.iter().for_each(|&value| self.need_buffer(value, node, false));
        if op.kind == OpKind::Barrier {
            self.fence = node;
        }
        if let Some(phases) = phases {
            self.weigher().lay_out(op, &mut regions, phases);
        }
        self.time += phases.map_or(time, |phases| self.weigher().price(phases).min(time));
        let host = Host { op, regions, captured: stage.captured, phases, remark, fallback };
        self.nodes.push(Node::Host(Box::new(host)));
    }
}
