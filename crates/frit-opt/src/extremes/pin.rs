//! Makes [twins](super::twins) give the same bits, however their neighbours differ.
//!
//! Arithmetic is kept from being contracted or widened. A matmul or a sum adds its terms in a fixed order, unless all its
//! twins would be the same call to a library. Those, and the other kinds of sum, stand between barriers, where each is
//! planned as its twins of the same shape are.

use frit_ir::{DotDims, Op, OpKind, Precision, Program, REPEATABLE_TERMS, Value, Values};
use frit_types::{ArrayType, BinaryOp, DType, Dims};
use rustc_hash::FxHashMap;
use smallvec::smallvec;

use super::twins::{self, Twins, is_selection};
use crate::builder::Builder;
use crate::fold::encode;
use crate::rewrite::{Rewriter, rewrite};
use crate::survey::{Survey, any_op, simple_combiner};
use crate::{Context, calls, logits, widen};

/// The most terms of a reduction in one chain, which keeps it as accurate as any other.
const CHAIN: usize = 512;

/// If an op is among several twins, the later kind wins.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Pin {
    Rounded,
    Isolated,
    Repeatable,
}

pub(crate) fn pin_copies(program: Program, context: &Context) -> Program {
    if !any_op(&program.body, is_selection) {
        return program;
    }
    let (survey, mut pins) = (Survey::of(&program), FxHashMap::<Value, Pin>::default());
    for twins in logits::shifts(&survey, &program.body).iter().flat_map(|shift| twins::find(&survey, shift)) {
        let Some(pin) = choose(&survey, &twins, context) else { continue };
        for op in twins {
            pins.entry(op.results[0]).and_modify(|old| *old = pin.max(*old)).or_insert(pin);
        }
    }
    if pins.is_empty() {
        return program;
    }
    rewrite(&program, &|rewriter, op| match (pins.get(op.results.first()?)?, &op.kind) {
        (Pin::Rounded, _) => Some(rounded(rewriter, op)),
        (Pin::Repeatable, OpKind::Dot(dims)) => Some(repeatable(rewriter, op, dims)),
        (Pin::Repeatable, OpKind::Reduce { dims }) => Some(repeatable_sum(rewriter, op, dims)),
        _ => Some(isolated(rewriter, &survey, op)),
    })
}

fn choose(survey: &Survey, twins: &Twins, context: &Context) -> Option<Pin> {
    let op = twins[0];
    let is_float = |value: &Value| survey.types[*value].dtype.is_float();
    let types = |op: &Op| Vec::from_iter(op.operands.iter().chain(&op.results).map(|&value| &survey.types[value]));
    let are_alike = || twins.iter().all(|other| other.kind == op.kind && types(other) == types(op));
    let adds = |op: &&Op| simple_combiner(&op.regions[0]) == Some(BinaryOp::Add);
    match op.kind {
        _ if !op.results.iter().any(is_float) || is_selection(op) => None,
        OpKind::Reduce { .. } if twins.iter().all(adds) => Some(Pin::Repeatable),
        OpKind::Dot(_) if !is_float(&op.operands[0]) => None,
        OpKind::Dot(_) if are_alike() && calls::suits_a_library(survey, op, context) => Some(Pin::Isolated),
        OpKind::Dot(_) => Some(Pin::Repeatable),
        OpKind::Reduce { .. } | OpKind::ReduceWindow { .. } | OpKind::Scan { .. } | OpKind::Routine { .. } => {
            Some(Pin::Isolated)
        }
        OpKind::Binary(BinaryOp::Multiply) => Some(Pin::Rounded),
        _ => widen::is_arithmetic(survey, op).then_some(Pin::Rounded),
    }
}

/// Rounding to its own type changes nothing, but no rewrite looks through it.
fn rounded(rewriter: &mut Rewriter, op: &Op) -> Values {
    let result = rewriter.op(op)[0];
    let dtype = rewriter.b.dtype(result);
    let mantissa_bits = dtype.fraction_bits();
    let kind = OpKind::ReducePrecision { exponent_bits: dtype.bits() - 1 - mantissa_bits, mantissa_bits };
    smallvec![rewriter.b.elementwise(kind, &[result], dtype)]
}

fn isolated(rewriter: &mut Rewriter, survey: &Survey, op: &Op) -> Values {
    let fence = |b: &mut Builder, values: &[Value]| b.emit(OpKind::Barrier, values, vec![], &b.types(values));
    let mut operands = Values::new();
    for &old in &op.operands {
        operands.push(match survey.definition(old) {
            Some(Op { kind: OpKind::Constant(_), .. }) => rewriter.value(old),
            // Windows overlap, so they stay a view.
            Some(Op { kind: kind @ OpKind::Windows(_), operands, .. }) => {
                let array = rewriter.values(operands);
                let array = fence(&mut rewriter.b, &array);
                rewriter.b.op(kind.clone(), &array, survey.types[old].clone())
            }
            _ => {
                let operand = rewriter.value(old);
                fence(&mut rewriter.b, &[operand])[0]
            }
        });
    }
    let regions = op.regions.iter().map(|combiner| rewriter.region(combiner)).collect();
    let results = rewriter.b.emit(op.kind.clone(), &operands, regions, &rewriter.types(&op.results));
    fence(&mut rewriter.b, &results)
}

/// Tensor cores round in a way of their own, and not every layout can use them.
fn repeatable(rewriter: &mut Rewriter, op: &Op, dims: &DotDims) -> Values {
    let (ty, operands) = (rewriter.types(&op.results).remove(0), rewriter.values(&op.operands));
    let b = &mut rewriter.b;
    let wide = if [ty.dtype, b.dtype(operands[0])].contains(&DType::F64) { DType::F64 } else { DType::F32 };
    let operands = [0, 1].map(|side| b.convert(operands[side], wide));
    let dims = DotDims { precision: Precision::Highest, repeatable: true, ..dims.clone() };
    let matmul = in_chains(b, &dims, operands, &ty.with_dtype(wide));
    smallvec![b.convert(matmul, ty.dtype)]
}

/// A sum as matmuls with ones, each of which takes a chain of the terms that are left.
fn repeatable_sum(rewriter: &mut Rewriter, op: &Op, dims: &[usize]) -> Values {
    let (ty, operands) = (rewriter.types(&op.results).remove(0), rewriter.values(&op.operands));
    let (b, wide) = (&mut rewriter.b, if ty.dtype == DType::F64 { DType::F64 } else { DType::F32 });
    let (shape, rank) = (b.shape(operands[0]), ty.rank());
    let order: Dims = (0..shape.len()).filter(|dim| !dims.contains(dim)).chain(dims.iter().copied()).collect();
    let with = |last: &[usize]| [&ty.shape[..], last].concat();
    let (terms, mut count) = (b.transpose(operands[0], &order), dims.iter().map(|&dim| shape[dim]).product::<usize>());
    let mut terms = b.convert(terms, wide);
    while count > 1 {
        let (length, chains) = (count.min(CHAIN), count.div_ceil(CHAIN));
        let row = b.reshape(terms, &with(&[count]));
        let padded = b.pad_after(row, &with(&[chains * length]));
        let ones = b.splat(ArrayType::new(wide, &[length]), encode(wide, 1.0));
        let factors = [b.reshape(padded, &with(&[chains, length])), ones];
        let contracting = [smallvec![rank + 1], smallvec![0]];
        let dims = DotDims { batch: Default::default(), contracting, precision: Precision::Highest, repeatable: true };
        (terms, count) = (b.op(OpKind::Dot(Box::new(dims)), &factors, ArrayType::new(wide, &with(&[chains]))), chains);
    }
    let (total, initial) = (b.reshape(terms, &ty.shape), b.convert(operands[1], wide));
    let initial = b.broadcast(initial, &[], &ty.shape);
    let total = b.binary(BinaryOp::Add, total, initial);
    smallvec![b.convert(total, ty.dtype)]
}

/// Halves a matmul's terms until each part may be added in one chain.
fn in_chains(b: &mut Builder, dims: &DotDims, operands: [Value; 2], ty: &ArrayType) -> Value {
    let sizes: Vec<usize> = dims.contracting[0].iter().map(|&dim| b.ty(operands[0]).shape[dim]).collect();
    let longest = (0..sizes.len()).max_by_key(|&at| sizes[at]);
    let Some(at) = longest.filter(|_| sizes.iter().product::<usize>() > REPEATABLE_TERMS) else {
        return b.op(OpKind::Dot(Box::new(dims.clone())), &operands, ty.clone());
    };
    let [first, second] = [0..sizes[at] / 2, sizes[at] / 2..sizes[at]].map(|part| {
        let halves = [0, 1].map(|side| b.slice_along(operands[side], dims.contracting[side][at], part.clone()));
        in_chains(b, dims, halves, ty)
    });
    b.binary(BinaryOp::Add, first, second)
}
