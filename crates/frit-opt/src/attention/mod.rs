//! Computes attention without storing its scores.
//!
//! Nothing here looks for one spelling. The *scores* are all the arrays of a *family*: what follows element by element
//! from matmuls that are much larger than their factors. If they end only in *sinks*, which are sums, maxima and
//! matmuls along their rows or columns, then each sink can be computed by a *pass* that makes the scores again, a tile
//! at a time. That holds for any mask, bias or dropout, and for gradients of any form.
//!
//! [`family`] finds the scores and writes them as [`terms`]. [`plan`] gathers the sinks into few passes, and
//! [`rounding`] gives the scores the same bits in each. [`band`] finds the tiles that a mask may let a pass skip, and
//! [`bounds`] the check that the data must pass for that. [`stream`] writes each pass as a `Grid` of one [`program`]
//! for each [`tile`], which then takes over its [`epilogue`].

mod band;
mod bounds;
mod epilogue;
mod family;
mod plan;
mod program;
mod rounding;
mod stream;
mod terms;
mod tile;

use std::cell::RefCell;

use frit_ir::{Op, OpKind, Program, Region, Value};
use rustc_hash::{FxHashMap, FxHashSet};
use smallvec::smallvec;

use self::plan::FlashPlan;
use self::stream::Writer;
use crate::Context;
use crate::rewrite::rewrite;
use crate::survey::{Survey, any_op, calls_host};

pub(crate) fn flash_attention(program: Program, context: &Context) -> Program {
    if !any_op(&program.body, |op| family::is_source(&program.types, op, context.least_scores)) {
        return program;
    }
    let (survey, mut plans) = (Survey::of(&program), vec![]);
    let body = reorder(&survey, &program.body, context, &mut plans);
    if plans.is_empty() {
        return program;
    }
    let numbered = plans.iter().enumerate();
    let sinks: FxHashMap<Value, (usize, usize)> = numbered
        .flat_map(|(plan, own)| own.family.sinks.iter().enumerate().map(move |(k, sink)| (sink.result, (plan, k))))
        .collect();
    let totals = RefCell::new(vec![FxHashMap::default(); plans.len()]);
    let streamed = rewrite(Program { body, ..program.clone() }, &|rewriter, op| {
        let &(plan, sink) = sinks.get(op.results.first()?)?;
        let totals = &mut totals.borrow_mut()[plan];
        Some(smallvec![Writer { rewriter, plan: &plans[plan], totals, context }.result(sink)])
    });
    epilogue::absorb_epilogues(streamed)
}

/// A region without its scores, in an order where each sink follows all that its pass needs. The sinks still name the
/// scores, so it is fit only to be rewritten.
fn reorder(survey: &Survey, region: &Region, context: &Context, plans: &mut Vec<FlashPlan>) -> Region {
    let families = family::find(survey, region, context.least_scores).into_iter();
    let widest = if context.is_simd { usize::MAX } else { tile::MAX_FEATURES };
    let found: Vec<FlashPlan> = families.map(|family| FlashPlan::of(region, family, widest)).collect();
    let order = Sorter::sort(region, &found);
    plans.extend(found.into_iter().filter(|_| order.is_some()));
    let copy = |position: usize| {
        let op = &region.ops[position];
        let inner = |(k, inner): (usize, &Region)| match (&op.kind, k) {
            (OpKind::While, _) if !context.streams_in_loops => inner.clone(),
            (OpKind::While, 1) | (OpKind::Case, _) => reorder(survey, inner, context, plans),
            _ => inner.clone(),
        };
        let regions = op.regions.iter().enumerate().map(inner).collect();
        Op { kind: op.kind.clone(), operands: op.operands.clone(), results: op.results.clone(), regions, loc: op.loc }
    };
    let ops = order.unwrap_or_else(|| (0..region.ops.len()).collect()).into_iter().map(copy).collect();
    Region { params: region.params.clone(), ops, results: region.results.clone() }
}

struct Sorter {
    /// For each op, the positions of those that must come before it.
    needs: Vec<Vec<usize>>,
    started: Vec<bool>,
    done: Vec<bool>,
    order: Vec<usize>,
}

impl Sorter {
    /// `None` if passes would wait for each other.
    fn sort(region: &Region, plans: &[FlashPlan]) -> Option<Vec<usize>> {
        let numbered = || region.ops.iter().enumerate();
        let positions: FxHashMap<Value, usize> =
            numbered().flat_map(|(k, op)| op.results.iter().map(move |&value| (value, k))).collect();
        let sinks = plans
            .iter()
            .flat_map(|plan| plan.family.sinks.iter().enumerate().map(move |(k, sink)| (sink.result, plan.inputs(k))));
        let (mut inputs, mut last_effect): (FxHashMap<Value, Vec<Value>>, _) = (sinks.collect(), None);
        let needs = numbered().map(|(position, op)| {
            let mut used = op.results.first().and_then(|result| inputs.remove(result)).unwrap_or_default();
            if used.is_empty() {
                op.for_each_use(&mut |value| used.push(value));
            }
            let effect = calls_host(op).then(|| last_effect.replace(position)).flatten();
            used.iter().filter_map(|value| positions.get(value).copied()).chain(effect).collect()
        });
        let flags = vec![false; region.ops.len()];
        let mut sorter = Self { needs: needs.collect(), started: flags.clone(), done: flags, order: vec![] };
        let scores: FxHashSet<&Value> = plans.iter().flat_map(|plan| &plan.family.scores).collect();
        let mut kept = numbered().filter(|(_, op)| !op.results.iter().any(|value| scores.contains(value)));
        kept.try_for_each(|(position, _)| sorter.visit(position)).map(|()| sorter.order)
    }

    fn visit(&mut self, position: usize) -> Option<()> {
        if std::mem::replace(&mut self.started[position], true) {
            return self.done[position].then_some(());
        }
        std::mem::take(&mut self.needs[position]).into_iter().try_for_each(|need| self.visit(need))?;
        self.done[position] = true;
        self.order.push(position);
        Some(())
    }
}
