//! Finds the ops that a program may run twice: on the way to a saved extreme, and again on the way to the logits that
//! meet it. *Twins* are alike in kind and in types, which needs no proof that they get the same operands.

use frit_ir::{Op, OpKind, Value};
use frit_types::{ArrayType, DType};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::logits::{self, Shift};
use crate::survey::{Survey, is_extreme, is_rearrangement};

/// Ops whose results should have the same bits if their operands have.
pub(super) type Twins<'p> = Vec<&'p Op>;

pub(super) fn find<'p>(survey: &Survey<'p>, shift: &Shift) -> Vec<Twins<'p>> {
    let Some(origin) = origin(survey, shift.by) else { return vec![] };
    let first = ancestors(survey, shift.by, |_| false);
    let reduced: Vec<Value> = first.values().filter(|op| is_extreme(op)).map(|op| op.operands[0]).collect();
    if reduced.is_empty() {
        return vec![];
    }
    let mut second =
        ancestors(survey, shift.logits, |op| op.kind == OpKind::Barrier || first.contains_key(&op.results[0]));

    // Other passes leave the logits' own arithmetic as it is written.
    let mut last_sums = vec![];
    for value in logits::with_sources(survey, vec![shift.logits]) {
        last_sums.extend(second.remove(&value).filter(|op| matches!(op.kind, OpKind::Dot(_) | OpKind::Reduce { .. })));
    }
    let earlier = second.into_values().filter(|_| origin == Origin::Residual);
    let mut groups: FxHashMap<Signature, [Twins; 2]> = FxHashMap::default();
    for op in earlier.chain(last_sums.iter().copied()) {
        groups.entry(Signature::of(survey, op)).or_default()[1].push(op);
    }
    for &op in first.values() {
        groups.entry(Signature::of(survey, op)).and_modify(|[firsts, _]| firsts.push(op));
    }
    groups.retain(|_, [firsts, _]| !firsts.is_empty());

    // A custom gradient may cut the logits into other pieces than the forward pass did.
    let sources = logits::with_sources(survey, reduced);
    let recut = last_sums.iter().filter(|op| !groups.contains_key(&Signature::of(survey, op))).filter_map(|&op| {
        let sum = terms(survey, op)?;
        let firsts = sources.iter().filter_map(|value| first.get(value).copied());
        let twins: Twins = firsts.filter(|other| terms(survey, other) == Some(sum)).chain([op]).collect();
        (twins.len() > 1).then_some(twins)
    });
    recut.chain(groups.values().map(|copies| copies.concat())).collect()
}

#[derive(PartialEq, Eq, Hash)]
pub(super) struct Signature<'p> {
    kind: &'p OpKind,
    types: Vec<&'p ArrayType>,
}

impl<'p> Signature<'p> {
    pub fn of(survey: &Survey<'p>, op: &'p Op) -> Self {
        Self {
            kind: &op.kind,
            types: op.operands.iter().chain(&op.results).map(|&value| &survey.types[value]).collect(),
        }
    }
}

/// How many terms a matmul adds for each element, and their type.
fn terms(survey: &Survey, op: &Op) -> Option<(usize, DType)> {
    let OpKind::Dot(dims) = &op.kind else { return None };
    let left = &survey.types[op.operands[0]];
    Some((dims.contracting[0].iter().map(|&dim| left.shape[dim]).product(), left.dtype))
}

/// The ops that a value follows from, with all that is in their loops and branches, each by its first result.
fn ancestors<'p>(survey: &Survey<'p>, value: Value, stops: impl Fn(&Op) -> bool) -> FxHashMap<Value, &'p Op> {
    let (mut pending, mut found) = (vec![value], FxHashMap::default());
    while let Some(value) = pending.pop() {
        let Some(op) = survey.definition(value).filter(|op| !stops(op)) else { continue };
        if op.kind == OpKind::Barrier {
            pending.extend(op.results.iter().zip(&op.operands).find(|pair| *pair.0 == value).map(|pair| pair.1));
        } else if found.insert(op.results[0], op).is_none() {
            let inside = op.regions.iter().filter(|_| matches!(op.kind, OpKind::While | OpKind::Case));
            pending.extend(op.operands.iter().chain(inside.flat_map(|region| &region.results)));
        }
    }
    found
}

#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Origin {
    /// The result of a loop or a branch.
    Control,
    /// What `jax.checkpoint` or a scan has kept for a backward pass, which makes the logits' operands again too.
    Residual,
}

/// Where a small array comes from, unless it is from a reduction on this side of all barriers and loops.
fn origin(survey: &Survey, value: Value) -> Option<Origin> {
    let (mut pending, mut seen, mut origin) = (vec![value], FxHashSet::default(), None);
    while let Some(value) = pending.pop() {
        let Some(op) = survey.definition(value).filter(|_| seen.insert(value)) else { continue };
        match &op.kind {
            OpKind::Reduce { .. } => return None,
            OpKind::Barrier | OpKind::DynamicSlice | OpKind::Gather(_) => origin = Some(Origin::Residual),
            // Such as the rows that an unrolled scan leaves over.
            OpKind::Slice { .. } if survey.definition(op.operands[0]).is_some_and(|op| op.kind == OpKind::While) => {
                origin = Some(Origin::Residual)
            }
            OpKind::While | OpKind::Case => origin = origin.or(Some(Origin::Control)),
            kind if kind.is_elementwise() || is_rearrangement(kind) => pending.extend(&op.operands),
            OpKind::Slice { .. } | OpKind::Concatenate { .. } => pending.extend(&op.operands),
            _ => {}
        }
    }
    origin
}
