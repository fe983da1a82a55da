//! Carries chains of arithmetic on 16-bit floats in `f32`.
//!
//! A result that only the next operation uses is not rounded. One that is used twice, and so may well be stored, still
//! is, and so is every explicit conversion. So are the operands of a subtraction, and [logits](crate::logits): a value
//! that is computed again must cancel against its stored maximum. Deciding this here, and never in a kernel, gives the
//! same bits under every plan.

use frit_ir::{Op, OpKind, Program, Region, Value, Values};
use frit_types::{BinaryOp, DType, UnaryOp};
use rustc_hash::FxHashSet;
use smallvec::smallvec;

use crate::logits;
use crate::rewrite::rewrite;
use crate::survey::Survey;

pub(crate) fn widen(program: Program) -> Program {
    if !program.types.values().any(|ty| matches!(ty.dtype, DType::F16 | DType::BF16)) {
        return program;
    }
    let (mut unrounded, mut last) = (FxHashSet::default(), FxHashSet::default());
    let survey = Survey::of(&program);
    find(&survey, &program.body, &logits::find(&survey, &program.body), &mut unrounded, &mut last);
    if unrounded.is_empty() {
        return program;
    }
    rewrite(program, &|rewriter, op| {
        let result = *op.results.first().filter(|result| unrounded.contains(result) || last.contains(result))?;
        let (operands, dtype) = (rewriter.values(&op.operands), rewriter.types(&op.results)[0].dtype);
        let b = &mut rewriter.b;
        let operands: Values = operands.into_iter().map(|operand| b.convert(operand, DType::F32)).collect();
        let wide = b.elementwise(op.kind.clone(), &operands, DType::F32);
        Some(smallvec![if unrounded.contains(&result) { wide } else { b.convert(wide, dtype) }])
    })
}

pub(crate) fn is_arithmetic(survey: &Survey, op: &Op) -> bool {
    use {BinaryOp::*, UnaryOp::*};
    let rounds = matches!(op.kind, OpKind::Binary(Add | Subtract | Multiply | Divide))
        || matches!(
            op.kind,
            OpKind::Unary(Negate | Sqrt | Rsqrt | Exp | Exp2 | Expm1 | Log | Log1p | Sin | Cos | Tanh)
                | OpKind::Unary(Erf | Erfc | Logistic)
        );
    rounds && matches!(survey.types[op.results[0]].dtype, DType::F16 | DType::BF16)
}

/// `last` gets the results of the operations that take an unrounded operand.
fn find(
    survey: &Survey,
    region: &Region,
    logits: &FxHashSet<Value>,
    unrounded: &mut FxHashSet<Value>,
    last: &mut FxHashSet<Value>,
) {
    let mut lone = FxHashSet::default();
    for op in &region.ops {
        if matches!(op.kind, OpKind::While | OpKind::Case | OpKind::Grid { .. }) {
            op.regions.iter().for_each(|inner| find(survey, inner, logits, unrounded, last));
        } else if is_arithmetic(survey, op) {
            let cancels = op.kind == OpKind::Binary(BinaryOp::Subtract);
            for &operand in op.operands.iter().filter(|operand| !cancels && lone.contains(*operand)) {
                unrounded.insert(operand);
                last.insert(op.results[0]);
            }
            lone.extend(Some(op.results[0]).filter(|result| survey.uses[*result] == 1 && !logits.contains(result)));
        }
    }
}
