//! Finds the *logits* of a program: the `x` of `exp(x - m)`, where `m` is repeated along a dimension.
//!
//! That `m` is a maximum or a `logsumexp` of `x`, perhaps of another copy of it: `jax.checkpoint` and custom gradients
//! save `m` and compute `x` again. If the copies round differently, the exponential magnifies the difference, by e^64
//! at a mask's fill of -1e9. Rewrites that change rounding depend on how often a value is used, which differs between
//! the copies, so they leave logits as they are written.

use frit_ir::{OpKind, Region, Value};
use frit_types::{BinaryOp, UnaryOp};
use rustc_hash::FxHashSet;

use crate::fold::is_pointwise;
use crate::survey::{Survey, is_rearrangement, simple_combiner};

/// The logits, and all that they follow from element by element.
pub(crate) fn find(survey: &Survey, region: &Region) -> FxHashSet<Value> {
    let mut pending = vec![];
    region.walk(&mut |op| {
        if let OpKind::Unary(base @ (UnaryOp::Exp | UnaryOp::Exp2)) = op.kind {
            pending.extend(minuend(survey, op.operands[0], base));
        }
    });
    // Of the first copy only the maximum may be left. It can reach the second through a loop's stacks, so it is known
    // by its type alone.
    let types: FxHashSet<_> = pending.iter().map(|&logits| &survey.types[logits]).collect();
    region.walk(&mut |op| {
        let is_maximum =
            matches!(op.kind, OpKind::Reduce { .. }) && simple_combiner(&op.regions[0]) == Some(BinaryOp::Maximum);
        pending.extend(op.operands.first().filter(|&&operand| is_maximum && types.contains(&survey.types[operand])));
    });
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

/// What an exponent subtracts a repeated array from, behind conversions, masks and a change of base.
fn minuend(survey: &Survey, mut exponent: Value, base: UnaryOp) -> Option<Value> {
    let is_splat = |value: Value| survey.splat(value).is_some();
    loop {
        let op = survey.definition(exponent)?;
        exponent = match (&op.kind, &op.operands[..]) {
            (OpKind::Binary(BinaryOp::Subtract), &[x, m]) => return is_repeated(survey, m).then_some(x),
            (OpKind::Binary(BinaryOp::Multiply), &[x, scale]) if base == UnaryOp::Exp2 && is_splat(scale) => x,
            (OpKind::Select, &[_, x, fill] | &[_, fill, x]) if is_splat(fill) => x,
            (OpKind::Convert | OpKind::Reshape | OpKind::Transpose { .. }, &[x]) => x,
            _ => return None,
        };
    }
}

fn is_repeated(survey: &Survey, value: Value) -> bool {
    survey.definition(value).filter(|op| is_rearrangement(&op.kind)).is_some_and(|op| {
        survey.types[op.operands[0]].elements() < survey.types[value].elements() || is_repeated(survey, op.operands[0])
    })
}
