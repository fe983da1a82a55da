//! Makes a fusion's kernel: lowers it, and takes it through the [passes](crate::passes).
//!
//! The cost model sees only sizes, and cannot know which reads will turn out to be registers, shuffles or barriers.
//! That matters most in loops, so a loop is lowered under several layouts, and the code itself is judged.

use std::collections::BTreeSet;

use frit_ir::{OpKind, Value};
use frit_kernel::{Cell, Demand, Fallback, Kernel, Mem, Memory, Space};
use frit_types::{ArrayType, DType, Loc, Result};
use rustc_hash::FxHashMap;

use crate::graph::{Graph, is_view};
use crate::judge;
use crate::layout::Layout;
use crate::lower::{self, Lowered, Param, Retry};
use crate::passes::{History, Round, Runner};
use crate::plan::Fusion;
use crate::plan::estimate::{Estimate, price};
use crate::signature::{self, Names};

/// Further layouts are lowered until they have defined this many registers, and only if their estimate is within this
/// factor of the best so far.
const EFFORT: usize = 40_000;
const PROMISING: f64 = 3.0;
/// A program's other layouts may have this much more code than the first.
const MORE_CODE: f64 = 1.5;
/// A brief loop has little to gain: beyond the first few, a layout is tried for each of so many nanoseconds that it
/// runs.
const LEAST_LAYOUTS: usize = 4;
const TIME_PER_LAYOUT: f64 = 10_000.0;

/// So many instructions take long enough to lower for another thread to help.
const CODE_PER_THREAD: f64 = 250.0;

#[derive(Clone)]
pub struct Made {
    pub kernel: Kernel,
    pub params: Vec<Param>,
    /// Outputs that must start as the buffers of inputs, each with its input.
    pub inherited: Vec<(Value, Value)>,
    pub origins: Vec<Loc>,
    pub layout: Layout,
    /// As it was estimated.
    pub demand: Demand,
    /// In nanoseconds, with the price of its code and its handicap.
    pub time: f64,
    pub fallbacks: BTreeSet<Fallback>,
    pub history: History,
}

/// The kernel under one layout: correct, but not yet tuned.
struct Candidate<'a> {
    layout: &'a Layout,
    lowered: Lowered,
    fallbacks: BTreeSet<Fallback>,
    demand: Demand,
    /// In nanoseconds, with the price of its code and its handicap.
    time: f64,
}

/// The kernels from earlier plans of one program, so that a later plan lowers only the fusions that have changed.
#[derive(Default)]
pub struct Earlier(FxHashMap<Identity, Made>);

/// Which fusion of a program it is. A [signature] says only what kind it is.
#[derive(PartialEq, Eq, Hash)]
struct Identity {
    /// Each with whether it is a sink.
    stages: Vec<(Option<u32>, bool)>,
    outputs: Vec<Value>,
    layouts: Vec<Layout>,
}

impl Identity {
    fn of(fusion: &Fusion) -> Self {
        Self {
            stages: fusion.members.iter().map(|member| (member.stage.number(), member.sink.is_some())).collect(),
            outputs: fusion.outputs.clone(),
            layouts: fusion.layouts.iter().map(|(layout, _)| layout.clone()).collect(),
        }
    }
}

/// The kernel of each fusion. Of those that have one [signature], only the first is lowered.
pub fn make_all<'p>(
    graph: &'p Graph<'p>,
    fusions: &[&Fusion<'p>],
    passes: Runner,
    earlier: &mut Earlier,
) -> Result<Vec<Made>> {
    let twins = passes.trace.time("signatures", || twins(graph, fusions));
    let firsts: Vec<&Fusion> =
        (0..fusions.len()).filter(|&number| twins[number].first == number).map(|number| fusions[number]).collect();
    let known = |fusion: &Fusion| earlier.0.get(&Identity::of(fusion)).cloned();
    let threads = (firsts.iter().map(|fusion| fusion.estimate().code).sum::<f64>() / CODE_PER_THREAD) as usize;
    let lowered =
        frit_workers::map(&firsts, threads, |fusion| known(fusion).map_or_else(|| make(graph, fusion, passes), Ok));
    let lowered: Vec<Made> = lowered.into_iter().collect::<Result<_>>()?;
    earlier.0.extend(firsts.iter().map(|fusion| Identity::of(fusion)).zip(lowered.iter().cloned()));
    let mut lowered = lowered.into_iter();
    let mut made: Vec<Made> = vec![];
    for Twin { first, names } in &twins {
        let next = match made.get(*first) {
            Some(original) => original.clone().renamed(&twins[*first].names, names),
            None => lowered.next().expect("each first has been lowered"),
        };
        made.push(next);
    }
    Ok(made)
}

/// The first fusion that has the same signature as some fusion, and what the numbers in that stand for in this one.
struct Twin {
    first: usize,
    names: Names,
}

fn twins(graph: &Graph, fusions: &[&Fusion]) -> Vec<Twin> {
    // Most fusions are the only one of their size, and need no signature.
    let size = |fusion: &Fusion| (fusion.members.len(), fusion.estimate().time.to_bits());
    let (mut counts, mut firsts) = (FxHashMap::<_, usize>::default(), FxHashMap::default());
    fusions.iter().for_each(|fusion| *counts.entry(size(fusion)).or_default() += 1);
    let twin = |(number, fusion): (usize, &&Fusion)| {
        if counts[&size(fusion)] == 1 {
            return Twin { first: number, names: Names::default() };
        }
        let (signature, names) = signature::of(graph, fusion);
        Twin { first: *firsts.entry(signature).or_insert(number), names }
    };
    fusions.iter().enumerate().map(twin).collect()
}

impl Made {
    fn renamed(mut self, from: &Names, to: &Names) -> Self {
        let passed =
            self.params.iter_mut().filter_map(|param| if let Param::Value(value) = param { Some(value) } else { None });
        let inherited = self.inherited.iter_mut().flat_map(|(output, input)| [output, input]);
        passed.chain(inherited).for_each(|value| *value = from.values.translate(*value, &to.values));
        self.origins.iter_mut().for_each(|loc| *loc = from.locs.translate(*loc, &to.locs));
        self
    }
}

fn make<'p>(graph: &'p Graph<'p>, fusion: &Fusion<'p>, passes: Runner) -> Result<Made> {
    let Candidate { layout, lowered, mut fallbacks, demand, time } = best_candidate(graph, fusion, passes)?;
    let Lowered { mut draft, mut params, origins, inherited, .. } = lowered;
    passes.run(Round::Tune, &mut draft)?;
    if !draft.is_phase {
        passes.run(Round::Finish, &mut draft)?;
    }
    let kernel = draft.kernel;
    // What lowering did not ask for is a spilled array.
    let param =
        |(mem, memory): (Mem, &Memory)| params.remove(&mem).unwrap_or_else(|| Param::Scratch(array_type(memory)));
    let params =
        kernel.mems.iter().filter(|(_, memory)| matches!(memory.space, Space::Global { .. })).map(param).collect();
    fallbacks.extend(kernel.takes_table.then_some(Fallback::ParameterTable));
    let (name, stages, axes) = (&kernel.name, fusion.members.len(), &fusion.axes);
    tracing::debug!("{name}: {stages} stages, axes {axes:?}, {layout:?}, about {:.1} us", time / 1e3);
    Ok(Made {
        kernel,
        params,
        inherited,
        origins,
        layout: layout.clone(),
        demand,
        time,
        fallbacks,
        history: draft.history,
    })
}

fn best_candidate<'a, 'p>(graph: &'p Graph<'p>, fusion: &'a Fusion<'p>, passes: Runner) -> Result<Candidate<'a>> {
    let attempt = |(layout, estimate): &'a (Layout, Estimate)| -> Result<Candidate<'a>> {
        let candidate = with_layout(graph, fusion, layout, estimate, passes)?;
        if fusion.layouts.len() == 1 && fusion.rivals.is_empty() {
            return Ok(candidate);
        }
        let mut preview = candidate.lowered.draft.clone();
        passes.run(Round::Preview, &mut preview)?;
        let handicap = layout.handicap(&fusion.axes, fusion.has_programs().then_some(estimate.code));
        let judged =
            passes.trace.time("judge", || judge::launch_time(&preview.kernel, &candidate.demand, passes.target));
        let time = judged * handicap + price(estimate.code, passes.target);
        tracing::trace!("{layout:?}: estimated {:.1} us, judged {:.1} us", estimate.time / 1e3, time / 1e3);
        Ok(Candidate { time, ..candidate })
    };
    let most = LEAST_LAYOUTS + (fusion.estimate().time / TIME_PER_LAYOUT) as usize;
    // Fewer threads for a program only multiply its code.
    let is_compact = |(_, estimate): &&(Layout, Estimate)| {
        !fusion.has_programs() || estimate.code <= MORE_CODE * fusion.estimate().code
    };
    let layouts: Vec<_> = fusion.layouts.iter().filter(is_compact).take(most).collect();
    let is_promising = |estimate: &Estimate, best: f64| estimate.time <= PROMISING * best.max(fusion.estimate().time);

    // The first few are likely to be wanted whatever the others turn out to be, so they are lowered side by side.
    let mut code = 0.0;
    let is_likely = |(_, estimate): &&&(Layout, Estimate)| {
        code += estimate.code;
        code <= EFFORT as f64 / 2.0 && is_promising(estimate, 0.0)
    };
    let likely = layouts.iter().take_while(is_likely).count();
    let mut ready = frit_workers::map(&layouts[..likely], likely, |layout| attempt(layout)).into_iter();
    let (mut best, mut effort): (Option<Candidate>, usize) = (None, 0);
    for layout @ (_, estimate) in layouts {
        let made = ready.next();
        if best.as_ref().is_some_and(|best| effort > EFFORT || !is_promising(estimate, best.time)) {
            continue;
        }
        let candidate = made.unwrap_or_else(|| attempt(layout))?;
        effort += candidate.lowered.draft.kernel.regs.len();
        if best.as_ref().is_none_or(|best| candidate.time < best.time) {
            best = Some(candidate);
        }
    }
    Ok(best.expect("a fusion has a layout"))
}

/// Lowers until an attempt needs nothing that it was not told of.
fn with_layout<'a, 'p>(
    graph: &'p Graph<'p>,
    fusion: &Fusion<'p>,
    layout: &'a Layout,
    estimate: &Estimate,
    passes: Runner,
) -> Result<Candidate<'a>> {
    let mut retry = Retry::default();
    loop {
        let mut lowered =
            passes.trace.time("lower", || lower::lower(graph, fusion, layout, estimate, passes.target, &retry))?;
        if retry.learn(&lowered.findings) {
            continue;
        }
        let draft = &mut lowered.draft;
        draft.kernel.name = name(fusion);
        if passes.trace.keeps_text {
            draft.remember("lower");
        }
        passes.run(Round::Allocate, draft)?;
        if draft.spilled.iter().any(|mem| draft.tiles.contains(mem) || draft.pipelined.contains(mem)) {
            (retry.untiled, retry.wholly_untiled) = (true, retry.untiled);
            continue;
        }
        passes.run(Round::Synchronise, draft)?;
        let spills =
            lowered.spills.iter().filter(|&&(mem, _)| draft.kernel.mems[mem].cells > 0).map(|&(_, spill)| spill);
        let shared = (!draft.spilled.is_empty()).then_some(Fallback::SharedSpill);
        let fallbacks = retry.fallbacks().chain(spills).chain(shared).collect();
        let demand = Demand { scattered: estimate.scattered, ..estimate.demand };
        return Ok(Candidate { layout, lowered, fallbacks, demand, time: estimate.time });
    }
}

fn array_type(memory: &Memory) -> ArrayType {
    let dtype = match memory.cell {
        Cell::U8 => DType::U8,
        Cell::U16 => DType::U16,
        Cell::I32 => DType::I32,
        Cell::I64 => DType::I64,
        Cell::F32 => DType::F32,
        Cell::F64 => DType::F64,
    };
    ArrayType::new(dtype, &[memory.cells])
}

/// The kinds of the most telling stages.
fn name(fusion: &Fusion) -> String {
    let mut kinds: Vec<&OpKind> = fusion.members.iter().rev().map(|member| &member.stage.op.kind).collect();
    kinds.sort_by_key(|kind| (!matches!(kind, OpKind::While), kind.is_elementwise() || is_view(kind)));
    let mut names = vec![];
    for name in kinds.into_iter().map(OpKind::name) {
        if names.len() < 3 && !names.contains(&name) {
            names.push(name);
        }
    }
    names.join("_")
}
