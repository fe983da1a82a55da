//! Finds the ops that a program may run twice: on the way to an extreme, and again on the way to the logits that meet it.
//!
//! Both ways are followed back one sum at a time, until they join or differ. *Twins* are ops of one kind that are as many
//! sums back. They may have other shapes, since a custom gradient may cut the logits into other pieces, and nothing proves
//! that they get the same operands.

use frit_ir::{Op, OpKind, Value};
use frit_types::{BinaryOp, DType, UnaryOp};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::logits::Shift;
use crate::survey::{Survey, simple_combiner};

/// Ops whose results should have the same bits if their operands have.
pub(super) type Twins<'p> = Vec<&'p Op>;

pub(super) fn find<'p>(survey: &Survey<'p>, shift: &Shift) -> Vec<Twins<'p>> {
    let (mut first, mut second) = (selected_from(survey, shift.by), vec![shift.logits]);
    let (mut seen, mut found) = (FxHashSet::default(), vec![]);
    while !first.is_empty() && !second.is_empty() {
        let firsts = back_to_sums(survey, first, &mut seen, |_| true);
        // What has been saved has kept its bits.
        let seconds = back_to_sums(survey, second, &mut seen, |op| op.kind != OpKind::Barrier);
        let mut kinds: FxHashMap<Kind, [Twins; 2]> = FxHashMap::default();
        for (copy, ops) in [firsts, seconds].into_iter().enumerate() {
            ops.into_iter().for_each(|op| kinds.entry(Kind::of(survey, op)).or_default()[copy].push(op));
        }
        let is_sum_of = |copy: usize, ops: &[Twins; 2]| ops[copy].first().is_some_and(|op| is_sum(op));
        let has_sums = kinds.values().any(|ops| is_sum_of(1, ops));
        kinds.retain(|_, ops| ops.iter().all(|ops| !ops.is_empty()));
        [first, second] = [0, 1].map(|copy| {
            let sums = kinds.values().filter(|ops| is_sum_of(copy, ops)).flat_map(|ops| &ops[copy]);
            sums.flat_map(|op| op.operands.iter().copied()).collect()
        });
        if !(found.is_empty() && has_sums && second.is_empty()) {
            found.extend(kinds.values().map(|ops| ops.concat()));
        }
    }
    found
}

#[derive(PartialEq, Eq, Hash)]
struct Kind<'p> {
    name: &'static str,
    /// Of an op that is no sum.
    kind: Option<&'p OpKind>,
    terms: usize,
    dtype: Option<DType>,
}

impl<'p> Kind<'p> {
    fn of(survey: &Survey, op: &'p Op) -> Self {
        let ty = op.operands.first().map(|&operand| &survey.types[operand]);
        let dims = match &op.kind {
            OpKind::Dot(dims) => &dims.contracting[0][..],
            OpKind::Reduce { dims } => dims,
            OpKind::Scan { dim, .. } => std::slice::from_ref(dim),
            _ => &[],
        };
        let terms = ty.map_or(1, |ty| dims.iter().map(|&dim| ty.shape[dim]).product());
        Self { name: op.kind.name(), kind: (!is_sum(op)).then_some(&op.kind), terms, dtype: ty.map(|ty| ty.dtype) }
    }
}

/// Whether an op picks among its elements: an extreme of any kind, the place of one, or a sort.
pub(super) fn is_selection(op: &Op) -> bool {
    let is_extreme = || matches!(simple_combiner(&op.regions[0]), Some(BinaryOp::Maximum | BinaryOp::Minimum));
    match op.kind {
        OpKind::Reduce { .. } => op.results.len() > 1 || is_extreme(),
        OpKind::ReduceWindow { .. } | OpKind::Scan { .. } | OpKind::Scatter { .. } => is_extreme(),
        _ => matches!(op.kind, OpKind::Sort { .. }),
    }
}

/// Whether the order of an op's roundings depends on the plan.
fn is_sum(op: &Op) -> bool {
    use OpKind::*;
    matches!(op.kind, Dot(_) | Reduce { .. } | ReduceWindow { .. } | Scan { .. } | Routine { .. }) && !is_selection(op)
}

/// The arrays from which a value has been selected. It may since have been moved, scaled and added to.
fn selected_from(survey: &Survey, value: Value) -> Vec<Value> {
    let (mut pending, mut seen, mut arrays) = (vec![value], FxHashSet::default(), vec![]);
    while let Some(value) = pending.pop() {
        let Some(op) = survey.definition(value).filter(|_| seen.insert(value)) else { continue };
        let is_bent = matches!(op.kind, OpKind::Unary(unary) if unary != UnaryOp::Negate);
        if is_selection(op) {
            arrays.extend(&op.operands);
        } else if !is_sum(op) && !is_bent {
            pending.extend(sources(op, value));
        }
    }
    arrays
}

/// The new ops that some values follow from, as far back as the first sums.
fn back_to_sums<'p>(
    survey: &Survey<'p>,
    mut pending: Vec<Value>,
    seen: &mut FxHashSet<Value>,
    crosses: impl Fn(&Op) -> bool,
) -> Vec<&'p Op> {
    let mut found = vec![];
    while let Some(value) = pending.pop() {
        let Some(op) = survey.definition(value).filter(|op| crosses(op) && seen.insert(value)) else { continue };
        found.push(op);
        if !is_sum(op) {
            pending.extend(sources(op, value));
        }
    }
    found
}

/// What one result of an op is made of.
fn sources(op: &Op, result: Value) -> Vec<Value> {
    let k = op.results.iter().position(|&other| other == result).unwrap_or(0);
    match op.kind {
        OpKind::Barrier => vec![op.operands[k]],
        OpKind::While => vec![op.operands[k], op.regions[1].results[k]],
        OpKind::Case => op.regions.iter().map(|branch| branch.results[k]).collect(),
        _ => op.operands.to_vec(),
    }
}
