//! Contracts a product and the sum that uses it into one `Fma`.
//!
//! Deciding this here, and never in a kernel, gives a value the same bits in every place where the planner recomputes
//! it. A product may reach its sum through negations, reshapes and transposes, if none of them has another use.
//! [Logits](crate::logits) are left alone.

use frit_ir::{Op, OpKind, Program, Region, Value};
use frit_types::{BinaryOp, DType, UnaryOp};
use rustc_hash::{FxHashMap, FxHashSet};
use smallvec::smallvec;

use crate::builder::Builder;
use crate::logits;
use crate::rewrite::rewrite;
use crate::survey::Survey;

pub(crate) fn contract(program: Program) -> Program {
    let (survey, mut products) = (Survey::of(&program), FxHashMap::default());
    find(&survey, &program.body, &logits::find(&survey, &program.body), &mut products);
    if products.is_empty() {
        return program;
    }
    rewrite(program, &|rewriter, op| {
        let side = *products.get(op.results.first()?)?;
        let operands = rewriter.values(&op.operands);
        let b = &mut rewriter.b;
        let (mut factors, mut addend) = (factors(b, operands[side])?, operands[1 - side]);
        match (op.kind == OpKind::Binary(BinaryOp::Subtract), side) {
            (true, 0) => addend = b.unary(UnaryOp::Negate, addend),
            (true, _) => factors = negate(b, factors),
            (false, _) => {}
        }
        Some(smallvec![b.elementwise(OpKind::Fma, &[factors[0], factors[1], addend], b.dtype(addend))])
    })
}

/// Records, under the result of each sum to contract, which operand is the product. A product from outside the region
/// is left where it is.
fn find(survey: &Survey, region: &Region, logits: &FxHashSet<Value>, sums: &mut FxHashMap<Value, usize>) {
    let mut products = FxHashSet::default();
    for Op { kind, operands, results, regions, .. } in &region.ops {
        regions.iter().for_each(|region| find(survey, region, logits, sums));
        let &[result] = &results[..] else { continue };
        let is_product = match kind {
            OpKind::Binary(BinaryOp::Multiply) => matches!(survey.types[result].dtype, DType::F32 | DType::F64),
            OpKind::Unary(UnaryOp::Negate) | OpKind::Reshape | OpKind::Transpose { .. } => {
                products.contains(&operands[0])
            }
            OpKind::Binary(BinaryOp::Add | BinaryOp::Subtract) => {
                sums.extend(operands.iter().rposition(|operand| products.contains(operand)).map(|side| (result, side)));
                false
            }
            _ => false,
        };
        if is_product && survey.uses[result] == 1 && !logits.contains(&result) {
            products.insert(result);
        }
    }
}

/// Two arrays whose product is a value.
fn factors(b: &mut Builder, product: Value) -> Option<[Value; 2]> {
    let (mut steps, mut node) = (Vec::new(), b.node(product)?);
    while matches!(node.kind, OpKind::Unary(UnaryOp::Negate) | OpKind::Reshape | OpKind::Transpose { .. }) {
        let inner = b.node(node.operands[0])?;
        steps.push(std::mem::replace(&mut node, inner));
    }
    let (OpKind::Binary(BinaryOp::Multiply), &[x, y]) = (&node.kind, &node.operands[..]) else { return None };
    Some(steps.iter().rev().fold([x, y], |factors, step| match step.kind {
        OpKind::Unary(_) => negate(b, factors),
        _ => factors.map(|factor| b.op(step.kind.clone(), &[factor], step.ty.clone())),
    }))
}

/// Negates one factor: the second if that is free, or else the first.
fn negate(b: &mut Builder, mut factors: [Value; 2]) -> [Value; 2] {
    let side = usize::from(matches!(b.kind(factors[1]), Some(OpKind::Constant(_) | OpKind::Unary(UnaryOp::Negate))));
    factors[side] = b.unary(UnaryOp::Negate, factors[side]);
    factors
}
