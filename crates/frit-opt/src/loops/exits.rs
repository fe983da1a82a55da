//! Lets a long counted loop stop soon after its results have become useless.
//!
//! [Speculation](super::speculate) leaves a branch that discards the results of a loop if a flag is up, and that flag
//! only ever rises in the loop. A test in every iteration would make the instances wait for each other, and the loop
//! would not be counted. So it runs in *chunks*, each a counted loop, and the flag is tested between them.

use frit_ir::{Op, OpKind, Program, Region, Value};
use frit_types::{BinaryOp, DType, UnaryOp};
use rustc_hash::{FxHashMap, FxHashSet};

use super::chunks::{self, Chunks};
use super::guards::work;
use crate::Context;
use crate::survey::{Survey, any_op, calls_host};

/// The least time of a chunk, in nanoseconds. The test after it takes a GPU about 20 µs, which is 0.2% of that.
const CHUNK_TIME: f64 = 1e7;
/// A loop of fewer chunks ends within about a tenth of a second, which nobody notices as a wait.
const MIN_CHUNKS: f64 = 8.0;
/// About how many instructions an elementary function has.
const FUNCTION_COST: f64 = 20.0;

pub(crate) fn exit_early(mut program: Program, context: &Context) -> Program {
    let plans = plan(&program, context);
    if !plans.is_empty() {
        chunks::rewrite(&mut program.body, &mut program.types, &plans);
    }
    program
}

/// The first results of the loops that will be cut into chunks, if they stay loops until then.
pub(crate) fn leaving_early(program: &Program, context: &Context) -> FxHashSet<Value> {
    plan(program, context).into_keys().collect()
}

fn plan(program: &Program, context: &Context) -> FxHashMap<Value, Chunks> {
    if !any_op(&program.body, |op| matches!(op.kind, OpKind::Callback { .. })) {
        return FxHashMap::default();
    }
    let survey = Survey::of(program);
    let mut search = Search { survey: &survey, seen: FxHashSet::default(), flags: FxHashMap::default() };
    search.region(&program.body);
    program.body.walk(&mut |op| op.regions.iter().for_each(|region| search.region(region)));
    let plan = |(first, flags): (Value, Vec<usize>)| {
        let op = survey.definition(first)?;
        let (counter, chunks) = (survey.counter(op)?, least_time(&survey, op, context) / CHUNK_TIME);
        let most = (counter.iterations as f64 / chunks).ceil() as u64;
        // A remainder needs a second copy of the loop.
        let length = || (most.div_ceil(2)..=most).rev().find(|&length| counter.iterations.is_multiple_of(length));
        (chunks >= MIN_CHUNKS).then(|| (first, Chunks { counter, length: length().unwrap_or(most), flags }))
    };
    search.flags.into_iter().filter_map(plan).collect()
}

struct Search<'p> {
    survey: &'p Survey<'p>,
    seen: FxHashSet<Value>,
    /// For the first result of a loop: the carries of which one true element makes its results useless.
    flags: FxHashMap<Value, Vec<usize>>,
}

impl Search<'_> {
    fn region(&mut self, region: &Region) {
        for (position, case) in region.ops.iter().enumerate() {
            if case.kind == OpKind::Case
                && let [keep, rerun] = &case.regions[..]
                && keep.ops.is_empty()
                && rerun.ops.iter().any(calls_host)
                && let Some(index) = self.survey.definition(case.operands[0]).filter(|op| op.kind == OpKind::Convert)
                && self.survey.types[index.operands[0]].dtype == DType::Bool
            {
                self.follow(index.operands[0], &discarded(region, position));
            }
        }
    }

    /// Finds the loops that raise a flag, among those whose results are `discarded` if it is up.
    fn follow(&mut self, flag: Value, discarded: &FxHashSet<Value>) {
        let mut pending = vec![flag];
        while let Some(flag) = pending.pop() {
            let flag = self.survey.disjunctions(flag).last().unwrap_or(flag);
            let Some(op) = self.survey.definition(flag).filter(|_| discarded.contains(&flag)) else { continue };
            let lane = op.results.iter().position(|&result| result == flag).unwrap_or_default();
            match op.kind {
                _ if !self.seen.insert(flag) => {}
                OpKind::Binary(BinaryOp::Or) => pending.extend(&op.operands),
                OpKind::Case => pending.extend(op.regions.iter().map(|branch| branch.results[lane])),
                OpKind::While if only_rises(self.survey, &op.regions[1], lane) => {
                    self.flags.entry(op.results[0]).or_default().push(lane);
                    pending.extend([op.operands[lane], op.regions[1].results[lane]]);
                }
                _ => {}
            }
        }
    }
}

/// The values, at any depth, of the ops before a branch that serve only its index and its first region.
fn discarded(region: &Region, position: usize) -> FxHashSet<Value> {
    let (mut needed, mut discarded) = (FxHashSet::from_iter(region.results.clone()), FxHashSet::default());
    let rerun = &region.ops[position].regions[1];
    needed.extend(&rerun.results);
    for op in rerun.ops.iter().chain(&region.ops[position + 1..]) {
        op.for_each_use(&mut |value| _ = needed.insert(value));
    }
    for op in region.ops[..position].iter().rev() {
        if calls_host(op) || op.results.iter().any(|result| needed.contains(result)) {
            op.for_each_use(&mut |value| _ = needed.insert(value));
        } else {
            op.walk(&mut |op| discarded.extend(&op.results));
        }
    }
    discarded
}

fn only_rises(survey: &Survey, body: &Region, carry: usize) -> bool {
    let mut up = FxHashSet::from_iter([body.params[carry]]);
    raise(survey, body, &mut up);
    up.contains(&body.results[carry])
}

/// Adds the values of a region that are true wherever those in `up` are.
fn raise(survey: &Survey, region: &Region, up: &mut FxHashSet<Value>) {
    for op in &region.ops {
        op.regions.iter().filter(|_| op.kind == OpKind::Case).for_each(|branch| raise(survey, branch, up));
        for (lane, &result) in op.results.iter().enumerate() {
            let is_up = |value: &Value| up.contains(value) || survey.splat(*value) == Some((DType::Bool, 1));
            let follows = match op.kind {
                OpKind::Binary(BinaryOp::Or) => op.operands.iter().any(is_up),
                OpKind::While => is_up(&op.operands[lane]) && only_rises(survey, &op.regions[1], lane),
                OpKind::Case => op.regions.iter().all(|branch| is_up(&branch.results[lane])),
                _ => false,
            };
            up.extend(follows.then_some(result));
        }
    }
}

/// About the least time that an op can take, in nanoseconds. A loop that is not counted is taken to run once.
fn least_time(survey: &Survey, op: &Op, context: &Context) -> f64 {
    let times = op.regions.iter().map(|region| region.ops.iter().map(|op| least_time(survey, op, context)).sum());
    let cost = match op.kind {
        OpKind::While => {
            return survey.counter(op).map_or(1.0, |counter| counter.iterations as f64) * times.sum::<f64>();
        }
        OpKind::Case => return times.fold(f64::INFINITY, f64::min),
        OpKind::Unary(UnaryOp::Abs | UnaryOp::Negate | UnaryOp::Not | UnaryOp::IsFinite) => 1.0,
        OpKind::Unary(_) | OpKind::Binary(BinaryOp::Power | BinaryOp::Atan2) => FUNCTION_COST,
        _ => 1.0,
    };
    cost * (work(survey, op) as f64 / context.throughput).max(context.latency)
}
