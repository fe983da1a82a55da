//! Fixes the order of the sums in a matmul whose logits meet an extreme from elsewhere, and in each matmul that the extreme
//! may have come from. Equal operands then give equal logits, however the two are fused.
//!
//! This needs no proof that they are copies, which loops with a remainder or a custom gradient may not allow.

use frit_ir::{DotDims, Op, OpKind, Precision, Program, REPEATABLE_TERMS, Value};
use frit_types::DType;
use rustc_hash::FxHashSet;
use smallvec::smallvec;

use crate::logits;
use crate::rewrite::rewrite;
use crate::survey::{Survey, any_op, is_extreme, is_rearrangement};

pub(crate) fn make_repeatable(program: Program) -> Program {
    if !any_op(&program.body, is_extreme) {
        return program;
    }
    let survey = Survey::of(&program);
    let shifts = logits::shifts(&survey, &program.body).into_iter().filter(|shift| is_saved(&survey, shift.by));
    let seconds = matmuls_of(&survey, shifts.map(|shift| shift.logits).collect());
    let mut reduced = vec![];
    program.body.walk(&mut |op| reduced.extend(op.operands.first().filter(|_| !seconds.is_empty() && is_extreme(op))));
    let firsts = matmuls_of(&survey, reduced);
    let sums = |matmuls: &[(Value, Sum)]| matmuls.iter().map(|&(_, sum)| sum).collect::<FxHashSet<Sum>>();
    let in_both = &sums(&firsts) & &sums(&seconds);
    let copies: FxHashSet<Value> =
        firsts.iter().chain(&seconds).filter(|(_, sum)| in_both.contains(sum)).map(|&(matmul, _)| matmul).collect();
    if copies.is_empty() {
        return program;
    }
    rewrite(&program, &|rewriter, op| {
        let OpKind::Dot(dims) = &op.kind else { return None };
        let (ty, operands) = (&survey.types[*copies.get(&op.results[0])?], rewriter.values(&op.operands));
        // Tensor cores round in a way of their own, and not every layout can use them.
        let b = &mut rewriter.b;
        let operands = [0, 1].map(|side| b.convert(operands[side], DType::F32));
        let dims = DotDims { precision: Precision::Highest, repeatable: true, ..DotDims::clone(dims) };
        let matmul = b.op(OpKind::Dot(Box::new(dims)), &operands, ty.with_dtype(DType::F32));
        Some(smallvec![b.convert(matmul, ty.dtype)])
    })
}

/// What copies have in common, even if only one of them has been batched.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Sum {
    terms: usize,
    dtype: DType,
}

/// The matmuls that some values follow from element by element. In `f64`, only logits beyond 1e16 are a whole unit off.
fn matmuls_of(survey: &Survey, values: Vec<Value>) -> Vec<(Value, Sum)> {
    let sum = |value: Value| {
        let Op { kind: OpKind::Dot(dims), operands, .. } = survey.definition(value)? else { return None };
        let left = &survey.types[operands[0]];
        let terms = dims.contracting[0].iter().map(|&dim| left.shape[dim]).product();
        let is_narrow = |dtype: DType| dtype.is_float() && dtype != DType::F64;
        (is_narrow(left.dtype) && is_narrow(survey.types[value].dtype) && !dims.repeatable && terms <= REPEATABLE_TERMS)
            .then_some((value, Sum { terms, dtype: left.dtype }))
    };
    logits::with_sources(survey, values).into_iter().filter_map(sum).collect()
}

/// Whether a small array comes through a barrier or from a loop, and from no reduction on this side of that.
fn is_saved(survey: &Survey, value: Value) -> bool {
    let (mut pending, mut seen, mut has_crossed) = (vec![value], FxHashSet::default(), false);
    while let Some(value) = pending.pop() {
        let Some(op) = survey.definition(value).filter(|_| seen.insert(value)) else { continue };
        match &op.kind {
            OpKind::Reduce { .. } => return false,
            OpKind::Barrier | OpKind::While | OpKind::Case | OpKind::DynamicSlice | OpKind::Gather(_) => {
                has_crossed = true
            }
            kind if kind.is_elementwise() || is_rearrangement(kind) => pending.extend(&op.operands),
            OpKind::Slice { .. } | OpKind::Concatenate { .. } => pending.extend(&op.operands),
            _ => {}
        }
    }
    has_crossed
}
