//! Finds the *logits* of a program: the `x` of `exp(x - m)`, `exp(m - x)` or `x == m`, where `m` is repeated along a
//! dimension or by a gather.
//!
//! That `m` is an extreme or a `logsumexp` of `x`, perhaps of another copy of it: `jax.checkpoint` and custom gradients
//! save `m` and compute `x` again. If the copies round differently, the exponential magnifies the difference, by e^64
//! at a mask's fill of -1e9. Rewrites that change rounding depend on how often a value is used, which differs between
//! the copies, so they leave logits as they are written. The order of the sums before them is left to
//! [`crate::extremes`].

use frit_ir::{Op, OpKind, Region, Value};
use frit_types::{BinaryOp, Direction, UnaryOp};
use rustc_hash::FxHashSet;

use crate::fold::is_pointwise;
use crate::survey::{Survey, is_extreme, is_rearrangement};

/// Logits, and the repeated array that they meet.
pub(crate) struct Shift {
    pub logits: Value,
    pub by: Value,
}

pub(crate) fn shifts(survey: &Survey, region: &Region) -> Vec<Shift> {
    let mut found = vec![];
    region.walk(&mut |op| match op.kind {
        OpKind::Unary(UnaryOp::Exp | UnaryOp::Exp2) => found.extend(shifted(survey, op.operands[0])),
        OpKind::Compare { direction: Direction::Eq | Direction::Ne, .. }
            if survey.types[op.operands[0]].dtype.is_float() =>
        {
            found.extend(beside(op, |m| is_repeated(survey, m)))
        }
        _ => {}
    });
    found
}

/// The logits, and all that they follow from element by element.
pub(crate) fn find(survey: &Survey, region: &Region) -> FxHashSet<Value> {
    let mut pending: Vec<Value> = shifts(survey, region).iter().map(|shift| shift.logits).collect();
    // Of the first copy only the extreme may be left. It can reach the second through a loop's stacks, so it is known
    // by its type alone.
    let types: FxHashSet<_> = pending.iter().map(|&logits| &survey.types[logits]).collect();
    region.walk(&mut |op| {
        pending
            .extend(op.operands.first().filter(|&&operand| is_extreme(op) && types.contains(&survey.types[operand])));
    });
    with_sources(survey, pending)
}

/// Some values, and all that they follow from element by element.
fn with_sources(survey: &Survey, mut pending: Vec<Value>) -> FxHashSet<Value> {
    let mut found = FxHashSet::default();
    while let Some(value) = pending.pop() {
        if found.insert(value)
            && let Some(op) = survey.definition(value).filter(|op| is_pointwise(&op.kind) || is_rearrangement(&op.kind))
        {
            pending.extend(&op.operands);
        }
    }
    found
}

/// What an exponent takes the difference of with a repeated array, behind conversions, masks, signs and scales.
fn shifted(survey: &Survey, mut exponent: Value) -> Option<Shift> {
    let is_uniform = |value: Value| survey.splat(value).is_some() || is_repeated(survey, value);
    loop {
        let op = survey.definition(exponent)?;
        exponent = match (&op.kind, &op.operands[..]) {
            (OpKind::Binary(BinaryOp::Subtract), _) => return beside(op, |m| is_repeated(survey, m)),
            (OpKind::Binary(BinaryOp::Add), _) => {
                return beside(op, |m| is_repeated(survey, m) && is_negated(survey, m));
            }
            (OpKind::Binary(BinaryOp::Multiply | BinaryOp::Divide), _) => beside(op, is_uniform)?.logits,
            (OpKind::Select, &[_, x, fill] | &[_, fill, x]) if survey.splat(fill).is_some() => x,
            (OpKind::Convert | OpKind::Reshape | OpKind::Transpose { .. } | OpKind::Unary(UnaryOp::Negate), &[x]) => x,
            _ => return None,
        };
    }
}

/// The one of an op's two operands that stands beside one which passes a test.
fn beside(op: &Op, test: impl Fn(Value) -> bool) -> Option<Shift> {
    let side = [1, 0].into_iter().find(|&side| test(op.operands[side]))?;
    Some(Shift { logits: op.operands[1 - side], by: op.operands[side] })
}

fn is_negated(survey: &Survey, value: Value) -> bool {
    survey.definition(value).is_some_and(|op| {
        op.kind == OpKind::Unary(UnaryOp::Negate) || is_rearrangement(&op.kind) && is_negated(survey, op.operands[0])
    })
}

fn is_repeated(survey: &Survey, value: Value) -> bool {
    let moves = |op: &&Op| is_rearrangement(&op.kind) || matches!(op.kind, OpKind::Gather(_));
    survey.definition(value).filter(moves).is_some_and(|op| {
        survey.types[op.operands[0]].elements() < survey.types[value].elements() || is_repeated(survey, op.operands[0])
    })
}
