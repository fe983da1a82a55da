//! Lets the instances of a loop stop on their own.
//!
//! `vmap` makes a loop run while `any(f(carries))`, with a body that keeps the old carries where `f` is false. Here `f`
//! becomes a carry, the loop's mask, once the promise of [`OpKind::While`] is proved:
//!
//! - `f` reads, for each instance, only parts of carries that do not change while it is idle. So it stays idle.
//! - The same holds of some part of every carry that is used after the loop.
//!
//! The body may compute `f` again, or keep it in a carry of its own, a *twin*. Scalar tests beside the `any`, such as a
//! limit on the steps, join the mask: when one fails, all instances stop together.

use frit_ir::{Op, OpKind, Program, Region, Value, Values};
use frit_types::{BinaryOp, UnaryOp};
use rustc_hash::FxHashMap;
use smallvec::smallvec;

use super::axes::trace;
use super::idle::{Assumption, negation_of, own_axes, placements};
use crate::builder::Builder;
use crate::fold::{Placement, splat_bits};
use crate::rewrite::{Rewriter, rewrite, simplify};
use crate::survey::{Survey, any_op, calls_host};

pub(crate) fn free(program: Program) -> Program {
    let survey = Survey::of(&program);
    if !any_op(&program.body, |op| !candidates(&survey, op).is_empty()) {
        return program;
    }
    simplify(rewrite(&program, &|rewriter, op| {
        let candidates = candidates(&survey, op);
        (!candidates.is_empty()).then(|| rebuild(rewriter, &survey, op, &candidates))
    }))
}

/// Each way to read a loop's condition: as a region that yields an array of which any element must be true, and then
/// the scalars that must be true as well.
fn candidates(survey: &Survey, op: &Op) -> Vec<Region> {
    if op.kind != OpKind::While || op.mask().is_some() || calls_host(op) {
        return Vec::new();
    }
    let condition = &op.regions[0];
    let mut tests = condition.results.to_vec();
    for and in condition.ops.iter().rev().filter(|op| op.kind == OpKind::Binary(BinaryOp::And)) {
        if tests.contains(&and.results[0]) {
            tests.retain(|&test| test != and.results[0]);
            tests.extend(&and.operands);
        }
    }
    let readings = tests.iter().flat_map(|&test| {
        let others = tests.iter().copied().filter(move |&other| other != test);
        let masks = survey.disjunctions(test).filter(|&mask| survey.types[mask].elements() > 1);
        masks.map(move |mask| Region {
            results: [mask].into_iter().chain(others.clone()).collect(),
            ..condition.clone()
        })
    });
    readings.collect()
}

/// One iteration of a loop, in the builder's current region.
struct Iteration {
    initial: Values,
    params: Values,
    next: Values,
    used_after: Vec<bool>,
}

fn rebuild(rewriter: &mut Rewriter, survey: &Survey, op: &Op, candidates: &[Region]) -> Values {
    let initial = rewriter.values(&op.operands);
    let entries: Vec<Values> = candidates.iter().map(|tests| rewriter.inline(tests, &initial)).collect();
    let mut types = rewriter.b.types(&initial);
    let params = rewriter.enter_body(op, &initial);
    let next = rewriter.inline(&op.regions[1], &params);
    let iteration = Iteration {
        initial,
        params,
        next,
        used_after: op.results.iter().map(|&value| survey.uses[value] > 0).collect(),
    };
    let proved = candidates.iter().zip(entries).find_map(|(tests, entry)| {
        let masks = prove(rewriter, survey, &iteration, tests, entry[0])?;
        Some((tests, entry, masks))
    });

    let Iteration { mut initial, mut next, .. } = iteration;
    let Some((tests, entry, masks)) = proved else {
        let body = rewriter.b.leave(next);
        let condition = rewriter.region(&op.regions[0]);
        return rewriter.b.emit(OpKind::While, &initial, vec![condition, body], &types);
    };
    let exit = rewriter.inline(tests, &next);
    let b = &mut rewriter.b;
    types.push(b.ty(entry[0]).clone());
    let mask = b.add_param(b.ty(entry[0]).clone());
    next.push(all_of(b, &[&[mask], &exit[..]].concat()));
    let opposite = b.unary(UnaryOp::Not, mask);
    let negations = masks.iter().filter_map(|&old| negation_of(b, old)).map(|old| (old, opposite));
    let replacements = negations.chain(masks.iter().map(|&old| (old, mask))).collect();
    let mut body = b.leave(next);
    // The opposite of the mask was built last, and is needed first.
    body.ops.sort_by_key(|op| op.results[..] != [opposite]);
    replace(&mut body, &replacements);

    initial.push(all_of(b, &entry));
    let condition = b.region(&types, |_, params| smallvec![params[params.len() - 1]]);
    b.emit(OpKind::While, &initial, vec![condition, body], &types)[..op.results.len()].into()
}

/// The values of the body that equal the first result of `tests`, if that keeps the promise of a mask. `entry` is its
/// value before the loop.
fn prove(
    rewriter: &mut Rewriter,
    survey: &Survey,
    iteration: &Iteration,
    tests: &Region,
    entry: Value,
) -> Option<Values> {
    let mask = rewriter.inline(tests, &iteration.params)[0];
    if splat_bits(&rewriter.b, mask).is_some() {
        return None;
    }
    let axes = own_axes(&rewriter.b.shape(mask));
    let traced = trace(survey.types, tests, [(tests.results[0], axes.clone())]);
    let reads: Vec<Option<&Placement>> = tests.params.iter().map(|param| traced.get(param)).collect();
    if keeps_idle(&rewriter.b, iteration, &reads, &[mask]) {
        return Some(smallvec![mask]);
    }

    // By induction: a twin starts as the mask, stays false with it, and is otherwise computed as the mask is.
    (0..iteration.params.len()).filter(|&twin| iteration.initial[twin] == entry).find_map(|twin| {
        let masks: Values = smallvec![mask, iteration.params[twin]];
        let stays_false = Assumption::new(&rewriter.b, &masks, false).of(iteration.next[twin], &axes).bits == Some(0);
        if !stays_false || !keeps_idle(&rewriter.b, iteration, &reads, &masks) {
            return None;
        }
        let mut active = Assumption::new(&rewriter.b, &masks, true);
        let read = |(&next, axes): (&Value, &Option<&Placement>)| axes.map_or(next, |axes| active.of(next, axes).value);
        let next: Values = iteration.next.iter().zip(&reads).map(read).collect();
        let expected = active.of(iteration.next[twin], &axes).value;
        (rewriter.inline(tests, &next)[0] == expected).then_some(masks)
    })
}

/// Whether an idle instance changes neither what its mask `reads` of each carry, nor its part of the loop's results.
fn keeps_idle(b: &Builder, iteration: &Iteration, reads: &[Option<&Placement>], masks: &[Value]) -> bool {
    let mut idle = Assumption::new(b, masks, false);
    (0..iteration.params.len()).all(|carry| {
        let param = iteration.params[carry];
        let mut keeps = |axes: &Placement| idle.of(iteration.next[carry], axes).equals(idle.of(param, axes));
        match reads[carry] {
            Some(axes) => keeps(axes),
            None => !iteration.used_after[carry] || placements(&b.shape(masks[0]), &b.shape(param)).iter().any(keeps),
        }
    })
}

/// The conjunction of an array with others of its shape, and with scalars.
fn all_of(b: &mut Builder, tests: &[Value]) -> Value {
    let shape = b.shape(tests[0]);
    tests[1..].iter().fold(tests[0], |all, &test| {
        let test = if b.ty(test).rank() == 0 { b.broadcast(test, &[], &shape) } else { test };
        b.binary(BinaryOp::And, all, test)
    })
}

fn replace(region: &mut Region, replacements: &FxHashMap<Value, Value>) {
    let all =
        |values: &mut Values| values.iter_mut().for_each(|value| *value = *replacements.get(value).unwrap_or(value));
    for op in &mut region.ops {
        all(&mut op.operands);
        op.regions.iter_mut().for_each(|inner| replace(inner, replacements));
    }
    all(&mut region.results);
}
