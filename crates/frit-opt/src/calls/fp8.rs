//! Matmuls of fp8 matrices. They are found before the program is legalized, which would leave only arithmetic on bytes.
//!
//! A factor is the matrix itself, or the matrix widened and multiplied by one number, which is how quantised models
//! spell it. The scales then multiply the sums, so the scaled elements are never rounded.

use frit_ir::{Op, OpKind, Precision, Program, Value, Values};
use frit_types::{Arithmetic, ArrayType, BinaryOp, DType, Dims, Library, Matmul, MatmulOperand, MatmulSizes, Problem};
use rustc_hash::FxHashMap;

use super::{emit, for_each_region, ordered};
use crate::Context;
use crate::builder::Builder;
use crate::survey::Survey;

const FORMATS: [DType; 2] = [DType::F8E4M3Fn, DType::F8E5M2];

pub(crate) struct Fp8Call {
    library: Library,
    matmul: Matmul,
    /// Each matrix, with the order that its dimensions have in the call.
    factors: [(Value, Dims); 2],
    scales: Values,
    shape: Dims,
}

/// By the result of the `Dot` that each stands for.
pub(crate) fn find_fp8_calls(program: &Program, context: &Context) -> FxHashMap<Value, Fp8Call> {
    let mut calls = FxHashMap::default();
    if program.types.values().any(|ty| FORMATS.contains(&ty.dtype)) {
        let survey = Survey::of(program);
        for_each_region(&program.body, false, &mut |region, in_loop| {
            let choose = |problem: Problem| (context.choose_library)(&problem, in_loop);
            calls.extend(region.ops.iter().filter_map(|op| Some((*op.results.first()?, pose(&survey, op, &choose)?))));
        });
    }
    calls
}

fn pose(survey: &Survey, op: &Op, choose: &dyn Fn(Problem) -> Option<Library>) -> Option<Fp8Call> {
    let OpKind::Dot(dims) = &op.kind else { return None };
    let ty = &survey.types[op.results[0]];
    let [(left, left_scale), (right, right_scale)] = [factor(survey, op.operands[0])?, factor(survey, op.operands[1])?];
    // Tensor cores add a few products at a time in less than `f32`.
    if dims.precision != Precision::Default || !ty.dtype.is_float() || ty.elements() == 0 {
        return None;
    }
    let matrices = [left, right].map(|matrix| &survey.types[matrix]);
    let free = [0, 1].map(|side| dims.free(side, matrices[side].rank()));
    let size = |side: usize, dims: &[usize]| dims.iter().map(|&dim| matrices[side].shape[dim]).product();
    let (batch, terms) = (size(0, &dims.batch[0]), size(0, &dims.contracting[0]));
    let sizes = MatmulSizes { batch, rows: size(0, &free[0]), columns: size(1, &free[1]), terms };
    // Tensor cores want the terms last. Another library takes a matrix whose terms come first as it is.
    let has_terms_first = |side: usize| dims.contracting[side].iter().max() < free[side].iter().min() && terms > 1;
    let layout = |side: usize, terms_first: bool| {
        let elements = matrices[side].elements();
        MatmulOperand {
            elements,
            offset: 0,
            member_stride: elements / batch,
            line_stride: if terms_first { size(side, &free[side]) } else { terms },
            transposed: terms_first == (side == 0),
        }
    };
    let result = if ty.dtype.is_narrow() { DType::F32 } else { ty.dtype };
    let arithmetic = Arithmetic { operands: matrices[0].dtype, result, tf32: false };
    let scales: Values = left_scale.into_iter().chain(right_scale).collect();
    let taken = |terms_first: [bool; 2]| {
        let plain = Matmul::new(arithmetic, sizes, [0, 1].map(|side| layout(side, terms_first[side])));
        let matmul = Matmul { right: matrices[1].dtype, scale: !scales.is_empty(), ..plain };
        let problem = Problem::Matmul(matmul);
        Some((problem.signature().and_then(|_| choose(problem))?, matmul, terms_first))
    };
    let (library, matmul, terms_first) = [[0, 1].map(has_terms_first), [false; 2]].into_iter().find_map(taken)?;
    let order = |side: usize| {
        let [free, terms] = [&free[side][..], &dims.contracting[side]];
        let [lines, along] = if terms_first[side] { [terms, free] } else { [free, terms] };
        [&dims.batch[side][..], lines, along].concat().into()
    };
    Some(Fp8Call { library, matmul, factors: [(left, order(0)), (right, order(1))], scales, shape: ty.shape.clone() })
}

/// The fp8 matrix behind an operand, and its scale.
fn factor(survey: &Survey, operand: Value) -> Option<(Value, Option<Value>)> {
    // In `f16` a scaled element might have overflowed.
    let is_wide = matches!(survey.types[operand].dtype, DType::BF16 | DType::F32);
    let scaled = survey.definition(operand).filter(|op| is_wide && op.kind == OpKind::Binary(BinaryOp::Multiply));
    let Some(&[x, y]) = scaled.map(|op| &op.operands[..]) else { return Some((unwidened(survey, operand)?, None)) };
    [(x, y), (y, x)].into_iter().find_map(|(x, y)| Some((unwidened(survey, x)?, Some(behind_broadcasts(survey, y)?))))
}

fn unwidened(survey: &Survey, value: Value) -> Option<Value> {
    match survey.types[value].dtype {
        dtype if FORMATS.contains(&dtype) => Some(value),
        DType::F16 | DType::BF16 | DType::F32 => {
            let source = survey.definition(value).filter(|op| op.kind == OpKind::Convert)?.operands[0];
            unwidened(survey, source)
        }
        _ => None,
    }
}

/// The one number that fills an array.
fn behind_broadcasts(survey: &Survey, value: Value) -> Option<Value> {
    if survey.types[value].elements() == 1 {
        return Some(value);
    }
    let broadcast = survey.definition(value).filter(|op| matches!(op.kind, OpKind::Broadcast { .. }))?;
    behind_broadcasts(survey, broadcast.operands[0])
}

impl Fp8Call {
    /// `stored` gives the array that holds a value of the source.
    pub fn emit(&self, b: &mut Builder, stored: impl Fn(Value) -> Value) -> Value {
        let mut operands: Values =
            self.factors.iter().map(|(matrix, order)| ordered(b, stored(*matrix), order)).collect();
        let one = b.splat(ArrayType::scalar(DType::F32), 1f32.to_bits().into());
        let scale = self.scales.iter().fold(one, |product, &scale| {
            let scale = b.reshape(stored(scale), &[]);
            let scale = b.convert(scale, DType::F32);
            b.binary(BinaryOp::Multiply, product, scale)
        });
        operands.extend(self.matmul.scale.then_some(scale));
        let ty = ArrayType::new(self.matmul.arithmetic.result, &self.shape);
        emit(b, self.library, Problem::Matmul(self.matmul), &operands, ty)
    }
}
