//! Makes a group's kernel.
//!
//! The cost model sees only sizes, and cannot know which reads will turn out to be registers, shuffles or barriers.
//! That matters most in loops, so a loop is lowered under several layouts, and the code itself is judged.

use frit_ir::{OpKind, Value};
use frit_kernel::{Kernel, Mem, Reg, Remark, Scope, Target, Team};
use frit_types::{Error, Loc, Result};

use crate::finish::{self, Counters, Distance};
use crate::graph::{Graph, is_view};
use crate::lower::{self, Lessons, Lowered, Param};
use crate::plan::Group;
use crate::plan::cost::{self, Estimate, Layout};
use crate::{remarks, workers};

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

pub struct Made {
    pub kernel: Kernel,
    pub params: Vec<Param>,
    /// Outputs that must start as the buffers of inputs, each with its input.
    pub inherited: Vec<(Value, Value)>,
    pub origins: Vec<Loc>,
    pub scope: Scope,
    pub remarks: Vec<Remark>,
}

/// A kernel that is correct, but not yet tuned.
#[derive(Clone)]
struct Draft {
    kernel: Kernel,
    params: Vec<Param>,
    arrays: Vec<Mem>,
    origins: Vec<Loc>,
    counters: Counters,
    exists: Option<Reg>,
    inherited: Vec<(Value, Value)>,
}

impl Draft {
    fn prefetched(mut self, layout: &Layout, target: &Target, distance: Distance) -> Self {
        if finish::prefetch(&mut self.kernel, &mut self.counters, target, layout.group == 1, distance) {
            finish::prune(&mut self.kernel, &self.arrays);
        }
        self
    }
}

pub fn make<'p>(graph: &'p Graph<'p>, group: &Group<'p>, target: &Target) -> Result<Made> {
    let attempt = |(layout, estimate): &(Layout, Estimate)| -> Result<(f64, Draft)> {
        let draft = with_layout(graph, group, layout, estimate, target)?;
        if group.layouts.len() == 1 {
            return Ok((estimate.time, draft));
        }
        let Draft { kernel, counters, .. } = draft.clone().prefetched(layout, target, Distance::OneTrip);
        let handicap = layout.handicap(&group.axes, group.has_programs().then_some(estimate.code));
        let time = finish::judge(&kernel, &counters, estimate, target) * handicap + cost::price(estimate.code, target);
        tracing::trace!("{layout:?}: estimated {:.1} us, judged {:.1} us", estimate.time / 1e3, time / 1e3);
        Ok((time, draft))
    };
    let most = LEAST_LAYOUTS + (group.estimate().time / TIME_PER_LAYOUT) as usize;
    // Fewer threads for a program only multiply its code.
    let is_compact = |(_, estimate): &&(Layout, Estimate)| {
        !group.has_programs() || estimate.code <= MORE_CODE * group.estimate().code
    };
    let candidates: Vec<_> = group.layouts.iter().filter(is_compact).take(most).collect();
    let is_promising = |estimate: &Estimate, best: f64| estimate.time <= PROMISING * best.max(group.estimate().time);

    // The first few are likely to be wanted whatever the others turn out to be, so they are lowered side by side.
    let mut code = 0.0;
    let is_likely = |(_, estimate): &&&(Layout, Estimate)| {
        code += estimate.code;
        code <= EFFORT as f64 / 2.0 && is_promising(estimate, 0.0)
    };
    let likely = candidates.iter().take_while(is_likely).count();
    let mut ready = workers::map(&candidates[..likely], likely, |candidate| attempt(candidate)).into_iter();
    let (mut best, mut effort): (Option<(f64, &Layout, Draft)>, usize) = (None, 0);
    for candidate @ (layout, estimate) in candidates {
        let made = ready.next();
        if best.as_ref().is_some_and(|best| effort > EFFORT || !is_promising(estimate, best.0)) {
            continue;
        }
        let (time, draft) = made.unwrap_or_else(|| attempt(candidate))?;
        effort += draft.kernel.regs.len();
        if best.as_ref().is_none_or(|best| time < best.0) {
            best = Some((time, layout, draft));
        }
    }
    let (time, layout, draft) = best.expect("a group has a layout");
    let Draft { mut kernel, params, arrays, origins, mut counters, exists, inherited } =
        draft.prefetched(layout, target, Distance::Enough);
    let threads = layout.instances(&group.axes) * layout.group;
    if !group.has_loop() {
        finish::gather_loads(&mut kernel, target);
    } else {
        finish::combine_stores(&mut kernel, &mut counters, target, threads, exists);
        finish::overlap_divisions(&mut kernel, target);
        finish::prune(&mut kernel, &arrays);
    }
    finish::choose_residents(&mut kernel, target);
    kernel.name = name(group);
    finish::place_polls(&mut kernel, &counters, target);
    let params = finish::number_params(&mut kernel).into_iter().map(|old| params[old].clone()).collect();
    let scope = layout.scope(target);
    let made =
        Made { kernel, params, inherited, origins, scope, remarks: remarks::in_kernel(graph, group, layout, scope) };
    let (name, stages, axes) = (&made.kernel.name, group.members.len(), &group.axes);
    tracing::debug!("{name}: {stages} stages, axes {axes:?}, {layout:?}, about {:.1} us", time / 1e3);
    Ok(made)
}

fn with_layout<'p>(
    graph: &'p Graph<'p>,
    group: &Group<'p>,
    layout: &Layout,
    estimate: &Estimate,
    target: &Target,
) -> Result<Draft> {
    let block_threads = layout.block_threads(&group.axes, target);
    let blocks = layout.instances(&group.axes).saturating_mul(layout.group).div_ceil(block_threads);
    let too_many = |_| Error::Unsupported(format!("a kernel needs {blocks} blocks, and a grid has at most 2^31 - 1"));
    let mut lessons = Lessons::default();
    loop {
        let lowered = lower::lower(graph, group, layout, estimate, target, &lessons)?;
        if lowered.overflowed && !lessons.wide || !lowered.read_back.is_empty() {
            lessons.wide |= lowered.overflowed;
            lessons.read_back.extend(lowered.read_back);
            continue;
        }
        let mut kernel = lowered.kernel;
        kernel.blocks = i32::try_from(blocks).map_err(too_many)? as u32;
        kernel.block_threads = block_threads as u32;
        kernel.work = estimate.work as u64;
        finish::prune(&mut kernel, &lowered.arrays);
        let pipelined = finish::pipeline(&mut kernel, &lowered.tiles, &lowered.counters, target);
        if !pipelined.is_empty() {
            finish::prune(&mut kernel, &lowered.arrays);
        }
        let spilled = finish::place_shared(&mut kernel, &lowered.tiles, target.shared_bytes);
        if !spilled.is_empty() {
            lessons.untiled |= spilled.iter().any(|mem| lowered.tiles.contains(mem));
            lessons.spilled.extend((0..lowered.arrays.len()).filter(|&k| spilled.contains(&lowered.arrays[k])));
            continue;
        }
        let near = if layout.group <= target.warp as usize { Team::Lanes(layout.group as u32) } else { Team::Block };
        let far = if layout.group > block_threads { Team::Grid } else { near };
        finish::place_barriers(&mut kernel, near, far, &lowered.alternating, &pipelined);
        let Lowered { params, arrays, origins, counters, exists, inherited, .. } = lowered;
        return Ok(Draft { kernel, params, arrays, origins, counters, exists, inherited });
    }
}

/// The kinds of the most telling stages.
fn name(group: &Group) -> String {
    let mut kinds: Vec<&OpKind> = group.members.iter().rev().map(|member| &member.stage.op.kind).collect();
    kinds.sort_by_key(|kind| (!matches!(kind, OpKind::While), kind.is_elementwise() || is_view(kind)));
    let mut names = vec![];
    for name in kinds.into_iter().map(OpKind::name) {
        if names.len() < 3 && !names.contains(&name) {
            names.push(name);
        }
    }
    names.join("_")
}
