//! Hands work to libraries: [routines](call_libraries), and large [matmuls and convolutions](call_matmuls).

mod convolutions;
mod epilogue;
mod fp8;
mod gelu;
mod matmuls;
mod routines;
mod strided;
mod strides;

use frit_ir::{DotDims, Op, OpKind, Precision, Program, Region, Value};
use frit_types::{Arithmetic, ArrayType, Call, DType, Dims, Library, Problem};
use rustc_hash::FxHashMap;
use smallvec::smallvec;

pub(crate) use fp8::{Fp8Call, find_fp8_calls};
pub(crate) use routines::call_libraries;

use self::convolutions::{ConvolutionCall, Sliding};
use self::epilogue::Users;
use self::matmuls::MatmulCall;
use crate::Context;
use crate::builder::Builder;
use crate::rewrite::rewrite;
use crate::survey::{Survey, any_op};

/// A matmul with a shorter side than this takes about as long as moving its arrays does.
const THIN: usize = 8;

/// Visits each region that the host may run, and tells whether it lies in a loop that could be one kernel.
fn for_each_region<'p>(region: &'p Region, in_loop: bool, visit: &mut impl FnMut(&'p Region, bool)) {
    let in_loop = in_loop && !any_op(region, |op| op.kind == OpKind::Barrier);
    visit(region, in_loop);
    for op in region.ops.iter().filter(|op| matches!(op.kind, OpKind::While | OpKind::Case)) {
        op.regions.iter().for_each(|inner| for_each_region(inner, in_loop || op.kind == OpKind::While, visit));
    }
}

/// A `Dot` that a library might take.
struct Site<'a, 'p> {
    survey: &'a Survey<'p>,
    op: &'p Op,
    dims: &'p DotDims,
    arithmetic: Arithmetic,
    choose: &'a dyn Fn(Problem) -> Option<Call>,
}

impl Site<'_, '_> {
    fn shape(&self, side: usize) -> &[usize] {
        &self.survey.types[self.op.operands[side]].shape
    }

    fn free(&self, side: usize) -> Dims {
        self.dims.free(side, self.shape(side).len())
    }

    /// The dimension of the result that a free dimension of an operand becomes.
    fn place(&self, side: usize, dim: usize) -> usize {
        let before = self.dims.batch[0].len() + side * self.free(0).len();
        before + self.free(side).iter().filter(|&&other| other < dim).count()
    }
}

enum Replacement {
    Matmul(MatmulCall),
    Convolution(ConvolutionCall),
}

impl Replacement {
    fn is_call(&self) -> bool {
        !matches!(self, Self::Convolution(ConvolutionCall { library: None, .. }))
    }
}

/// The call that would take a matmul, and the value that it would stand for.
fn replacement(
    survey: &Survey,
    op: &Op,
    users: &Users,
    choose: &dyn Fn(Problem) -> Option<Call>,
) -> Option<(Value, Replacement)> {
    let OpKind::Dot(dims) = &op.kind else { return None };
    let [operands, result] = [op.operands[0], op.results[0]].map(|value| survey.types[value].dtype);
    let tf32 = operands == DType::F32 && dims.precision == Precision::Default;
    let site = Site { survey, op, dims, arithmetic: Arithmetic { operands, result, tf32 }, choose };
    match Sliding::of(&site) {
        _ if !site.arithmetic.is_valid() || dims.repeatable => None,
        Some(sliding) => sliding.pose().map(|call| (op.results[0], Replacement::Convolution(call))),
        None => matmuls::pose(&site, users).map(|call| (call.last, Replacement::Matmul(call))),
    }
}

/// Whether a library would take a matmul that stands alone.
pub(crate) fn suits_a_library(survey: &Survey, op: &Op, context: &Context) -> bool {
    let choose = |problem| (context.choose_library)(&problem, false).map(|library| Call { library, problem });
    replacement(survey, op, &Users::of(survey, &Region::default()), &choose).is_some_and(|(_, found)| found.is_call())
}

pub(crate) fn call_matmuls(program: Program, context: &Context) -> Program {
    // A library may take the matmuls that a convolution has been written out as.
    match replace(program, context) {
        (program, true) => replace(program, context).0,
        (program, false) => program,
    }
}

/// Also tells whether there are new matmuls.
fn replace(program: Program, context: &Context) -> (Program, bool) {
    if !any_op(&program.body, |op| matches!(op.kind, OpKind::Dot(_))) {
        return (program, false);
    }
    let (survey, mut replacements) = (Survey::of(&program), FxHashMap::default());
    for_each_region(&program.body, false, &mut |region, in_loop| {
        let choose = |problem| (context.choose_library)(&problem, in_loop).map(|library| Call { library, problem });
        let users = Users::of(&survey, region);
        for op in &region.ops {
            let found = replacement(&survey, op, &users, &choose);
            replacements.extend(found.map(|(value, replacement)| (value, (op.loc, replacement))));
        }
    });
    if replacements.is_empty() {
        return (program, false);
    }
    let replaced = rewrite(&program, &|rewriter, op| {
        let (loc, replacement) = replacements.get(op.results.first()?)?;
        rewriter.b.loc = *loc;
        let shape = &program.types[op.results[0]].shape;
        Some(smallvec![match replacement {
            Replacement::Matmul(call) => call.emit(rewriter, shape),
            Replacement::Convolution(call) => call.emit(rewriter, shape),
        }])
    });
    (replaced, replacements.values().any(|(_, replacement)| !replacement.is_call()))
}

fn emit(b: &mut Builder, library: Library, problem: Problem, operands: &[Value], ty: ArrayType) -> Value {
    b.emit(OpKind::Call(Box::new(Call { library, problem })), operands, Vec::new(), &[ty])[0]
}

/// An order of some dimensions, and then the others, which have size 1.
fn completed(order: &[usize], rank: usize) -> Dims {
    order.iter().copied().chain((0..rank).filter(|dim| !order.contains(dim))).collect()
}

/// Puts an array's dimensions in an order, which may leave out those of size 1.
fn ordered(b: &mut Builder, x: Value, order: &[usize]) -> Value {
    b.transpose(x, &completed(order, b.ty(x).rank()))
}

/// The array of a shape whose elements `x` holds with the dimensions in another order.
fn restored(b: &mut Builder, x: Value, order: &[usize], shape: &[usize]) -> Value {
    let order = completed(order, shape.len());
    let x = b.reshape(x, &order.iter().map(|&dim| shape[dim]).collect::<Dims>());
    let mut back: Dims = (0..order.len()).collect();
    back.sort_by_key(|&at| order[at]);
    b.transpose(x, &back)
}
