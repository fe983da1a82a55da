//! Recognises counted loops.

use frit_types::{BinaryOp, Class, DType, Direction};

use crate::{Op, OpKind, Value};

/// A scalar carry that alone decides how often a loop runs, and never wraps around.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Counter {
    pub carry: usize,
    pub start: i128,
    pub step: i128,
    pub iterations: u64,
}

/// The counter of a `While`. `constant` gives the type and bits of a value that is a scalar constant.
pub fn counter(op: &Op, constant: impl Fn(Value) -> Option<(DType, u64)>) -> Option<Counter> {
    let [condition, _] = &op.regions[..] else { return None };
    if condition.ops.iter().any(Op::has_effects) {
        return None;
    }
    // Of several counters that must all be in range, the first to leave it decides.
    let (mut required, mut counters) = (vec![condition.results[0]], Vec::new());
    for test in condition.ops.iter().rev() {
        let before = required.len();
        required.retain(|value| !test.results.contains(value));
        match test.kind {
            _ if required.len() == before => {}
            OpKind::Binary(BinaryOp::And) => required.extend(&test.operands),
            _ => counters.push(tested_by(op, test, &constant)?),
        }
    }
    counters.into_iter().min_by_key(|counter| counter.iterations).filter(|_| required.is_empty())
}

fn tested_by(op: &Op, test: &Op, constant: &impl Fn(Value) -> Option<(DType, u64)>) -> Option<Counter> {
    let integer = |value| constant(value).filter(|(dtype, _)| dtype.is_integer()).map(|(t, bits)| t.integer(bits));
    let (condition, body) = (&op.regions[0], &op.regions[1]);
    let OpKind::Compare { direction, .. } = test.kind else { return None };
    let (carry, direction, limit) =
        [(0, direction), (1, direction.swapped())].into_iter().find_map(|(side, way)| {
            let carry = condition.params.iter().position(|&param| param == test.operands[side])?;
            Some((carry, way, integer(test.operands[1 - side])?))
        })?;
    let (dtype, _) = constant(op.operands[carry])?;
    let start = integer(op.operands[carry])?;

    let advance = body.ops.iter().rfind(|op| op.results.contains(&body.results[carry]))?;
    let step = match (&advance.kind, &advance.operands[..]) {
        (OpKind::Binary(BinaryOp::Add), &[a, b] | &[b, a]) if a == body.params[carry] => integer(b)?,
        (OpKind::Binary(BinaryOp::Subtract), &[a, b]) if a == body.params[carry] => -integer(b)?,
        _ => return None,
    };

    let iterations = match direction {
        _ if !direction.holds(start, limit) => 0,
        Direction::Lt if step > 0 => (limit - start - 1) / step + 1,
        Direction::Le if step > 0 => (limit - start) / step + 1,
        Direction::Gt if step < 0 => (start - limit - 1) / -step + 1,
        Direction::Ge if step < 0 => (start - limit) / -step + 1,
        _ => return None,
    };
    let span = 1i128 << dtype.bits();
    let range = if dtype.class() == Class::Signed { -span / 2..span / 2 } else { 0..span };
    range.contains(&(start + iterations * step)).then_some(Counter {
        carry,
        start,
        step,
        iterations: iterations as u64,
    })
}
