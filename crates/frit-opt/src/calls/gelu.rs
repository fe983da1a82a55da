//! Recognises GELU by its values. A 16-bit type has few enough numbers to try them all.

use std::collections::BTreeSet;

use frit_ir::{OpKind, Value};
use frit_types::{BinaryOp, DType, UnaryOp, gelu};

use super::epilogue::Users;
use crate::fold::{decode, encode};

const MAX_STEPS: usize = 32;

/// An op of a chain. Its operands count the chain's values, of which the first is the argument.
enum Step {
    Constant(f64),
    Unary(fn(f64) -> f64, usize),
    Binary(fn(f64, f64) -> f64, [usize; 2]),
}

/// The value that is GELU of `x`, if all uses of `x` serve only to compute it.
pub(super) fn find(users: &Users, x: Value) -> Option<Value> {
    let (survey, dtype) = (users.survey, users.survey.types[x].dtype);
    let (mut values, mut steps, mut open_uses) = (vec![x], Vec::new(), survey.uses[x]);
    let mut next: BTreeSet<usize> = users.positions(x).iter().copied().collect();
    while let Some(op) = next.pop_first().map(|at| &users.region.ops[at]).filter(|_| steps.len() < MAX_STEPS) {
        let mut operands = Vec::new();
        for &operand in &op.operands {
            if let Some((dtype, bits)) = survey.splat(operand) {
                steps.push(Step::Constant(decode(dtype, bits)));
                values.push(operand);
            } else {
                open_uses = open_uses.checked_sub(1)?;
            }
            operands.push(values.iter().position(|&value| value == operand)?);
        }
        let result = *op.results.first()?;
        let result_type = survey.types[result].dtype;
        steps.push(step(&op.kind, &operands).filter(|_| [dtype, DType::F32, DType::F64].contains(&result_type))?);
        values.push(result);
        if open_uses == 0 && result_type == dtype && is_gelu(&steps, dtype) {
            return Some(result);
        }
        open_uses += survey.uses[result];
        next.extend(users.positions(result));
    }
    None
}

fn step(kind: &OpKind, operands: &[usize]) -> Option<Step> {
    let unary = |apply| Some(Step::Unary(apply, operands[0]));
    let binary = |apply| Some(Step::Binary(apply, [operands[0], operands[1]]));
    match kind {
        OpKind::Convert => unary(|x| x),
        OpKind::Unary(UnaryOp::Negate) => unary(|x| -x),
        OpKind::Unary(UnaryOp::Exp) => unary(f64::exp),
        OpKind::Unary(UnaryOp::Tanh) => unary(f64::tanh),
        OpKind::Unary(UnaryOp::Logistic) => unary(|x| 1.0 / (1.0 + (-x).exp())),
        OpKind::Binary(BinaryOp::Add) => binary(|x, y| x + y),
        OpKind::Binary(BinaryOp::Subtract) => binary(|x, y| x - y),
        OpKind::Binary(BinaryOp::Multiply) => binary(|x, y| x * y),
        OpKind::Binary(BinaryOp::Divide) => binary(|x, y| x / y),
        OpKind::Binary(BinaryOp::Power) => binary(f64::powf),
        _ => None,
    }
}

/// Whether a chain, computed without rounding, differs from GELU by no more than the rounding of its constants
/// explains.
fn is_gelu(steps: &[Step], dtype: DType) -> bool {
    let one = encode(dtype, 1.0);
    let (epsilon, mut values) = (decode(dtype, one + 1) - 1.0, vec![0.0; steps.len() + 1]);
    // Starting from 1 rejects nearly any other function at once.
    (0..1 << 16).map(|count| decode(dtype, (one + count) & 0xffff)).all(|x| {
        values[0] = x;
        for (at, step) in steps.iter().enumerate() {
            values[at + 1] = match *step {
                Step::Constant(number) => number,
                Step::Unary(apply, a) => apply(values[a]),
                Step::Binary(apply, [a, b]) => apply(values[a], values[b]),
            };
        }
        let (found, [wanted, argument]) = (values[steps.len()], gelu(x));
        if found == wanted || !wanted.is_finite() {
            return found == wanted || (found.is_nan() && wanted.is_nan());
        }
        // What a relative change in the argument of `tanh` does to the result, and what `1 + tanh` loses in `f64`.
        let sensitivity = argument.abs() * (1.0 - wanted / x) * 2.0;
        (found - wanted).abs() <= epsilon * wanted.abs() * (0.25 + sensitivity) + x.abs() * 1e-9
    })
}
