//! Identities of elementwise ops. Those that follow from the ranges of integers are in [`super::ranges`].

use frit_ir::{OpKind, Value, Values};
use frit_types::{ArrayType, BinaryOp, DType, Dims, Direction, UnaryOp};

use super::Range;
use super::constants::{decode, encode, is_count, splat_bits};
use super::spread::{Placement, Spread};
use crate::builder::{Builder, Node};

pub(super) fn fold(b: &mut Builder, node: &mut Node) -> Option<Value> {
    normalise(b, node);
    let dtype = node.ty.dtype;
    let simpler = match (&node.kind, &node.operands[..]) {
        (OpKind::Unary(op), &[x]) => unary(b, *op, x),
        (OpKind::Binary(op), &[x, y]) => binary(b, *op, x, y),
        (OpKind::Compare { direction, total }, &[x, y]) if x == y && (*total || !b.dtype(x).is_float()) => {
            Some(b.splat(node.ty.clone(), direction.holds(0, 0).into()))
        }
        (OpKind::Compare { direction, total: true }, &[x, y]) => with_nan_last(b, *direction, [x, y]),
        (OpKind::Compare { direction, .. }, &[x, y]) => {
            test_of_flag(b, *direction, x, y).or_else(|| test_of_indices(b, *direction, [x, y]))
        }
        (OpKind::Select, &[predicate, x, y]) => select(b, predicate, x, y),
        (OpKind::Convert | OpKind::Bitcast, &[x]) if *b.ty(x) == node.ty => Some(x),
        (OpKind::Convert, &[x])
            if dtype.is_integer() && is_count(b, x) && Range::of_type(dtype).contains(b.range(x)) =>
        {
            Some(b.iota(dtype, &node.ty.shape, 0))
        }
        (OpKind::Convert, &[x]) if let Some(rounded) = rounded_already(b, x, dtype) => Some(rounded),
        (OpKind::Convert, &[x]) => lossless_source(b, x).map(|source| b.convert(source, dtype)),
        (OpKind::Bitcast, &[x]) if b.ty(x).shape != node.ty.shape => return None,
        // A 16-bit float may be carried in f32, and is rounded by a cast to its bits.
        (OpKind::Bitcast, &[x]) if !matches!(dtype, DType::F16 | DType::BF16) => {
            operand_of(b, x, &OpKind::Bitcast).filter(|&source| *b.ty(source) == node.ty)
        }
        _ => None,
    };
    simpler.or_else(|| before_spread(b, node))
}

/// Gives twins one spelling: logic on booleans is `and` and `or`, and a splat stands on the right.
fn normalise(b: &Builder, node: &mut Node) {
    use BinaryOp::*;
    let order = |value: Value| (splat_bits(b, value).is_some(), value);
    match &mut node.kind {
        OpKind::Binary(op) if op.is_commutative() => {
            match (*op, node.ty.dtype) {
                (Add | Maximum, DType::Bool) => *op = Or,
                (Multiply | Minimum, DType::Bool) => *op = And,
                _ => {}
            }
            node.operands.sort_by_key(|&operand| order(operand));
        }
        OpKind::Compare { direction, total } => {
            *total &= b.dtype(node.operands[0]).is_float();
            if order(node.operands[0]).0 && !order(node.operands[1]).0 {
                *direction = direction.swapped();
                node.operands.swap(0, 1);
            }
        }
        _ => {}
    }
}

/// Does an op only over the dimensions along which some operand varies, and spreads the result.
fn before_spread(b: &mut Builder, node: &Node) -> Option<Value> {
    let shape = &node.ty.shape;
    let is_whole = |&operand: &Value| {
        !matches!(b.kind(operand), Some(OpKind::Broadcast { .. } | OpKind::Reshape | OpKind::Constant(_)))
    };
    if shape.is_empty() || node.operands.iter().any(is_whole) {
        return None;
    }
    let spreads: Vec<Spread> = node.operands.iter().map(|&operand| Spread::of(b, operand)).collect();
    let varies = |dim: &usize| spreads.iter().any(|spread| spread.varying().any(|varying| varying == *dim));
    let kept: Dims = (0..shape.len()).filter(varies).collect();
    if kept.len() == shape.len() {
        return None;
    }
    let sizes: Dims = kept.iter().map(|&dim| shape[dim]).collect();
    let dims: Placement = (0..shape.len()).map(|dim| kept.iter().position(|&other| other == dim)).collect();
    let operands: Values = spreads.into_iter().map(|spread| spread.then(&dims).build(b, &sizes)).collect();
    let core = b.op(node.kind.clone(), &operands, ArrayType::new(node.ty.dtype, &sizes));
    Some(b.broadcast(core, &kept, shape))
}

fn unary(b: &mut Builder, op: UnaryOp, x: Value) -> Option<Value> {
    match op {
        UnaryOp::Negate | UnaryOp::Not => operand_of(b, x, &OpKind::Unary(op)),
        UnaryOp::Abs if b.dtype(x).is_integer() && b.range(x).low >= 0 => Some(x),
        _ => None,
    }
}

fn binary(b: &mut Builder, op: BinaryOp, x: Value, y: Value) -> Option<Value> {
    use BinaryOp::*;
    let dtype = b.dtype(x);
    let (float, bits) = (dtype.is_float(), splat_bits(b, y));
    let is = |number: f64| bits == Some(encode(dtype, number));
    let (x_range, y_range) = (b.range(x), b.range(y));
    Some(match op {
        And | Or | Maximum | Minimum if x == y => x,
        Xor | Subtract if x == y && !float => b.full_like(x, 0.0),
        // Adding +0 would turn -0 into +0. For integers the two zeros are one.
        Add if is(-0.0) => x,
        Subtract | Or | Xor | ShiftLeft | ShiftRightLogical | ShiftRightArithmetic if is(0.0) => x,
        Multiply | Divide | Power if is(1.0) => x,
        And if is(-1.0) => x,
        And if is(0.0) => y,
        Or if is(-1.0) => y,
        Xor if is(-1.0) => b.unary(UnaryOp::Not, x),
        Maximum if float && is(f64::NEG_INFINITY) => x,
        Minimum if float && is(f64::INFINITY) => x,
        Maximum | Minimum if !float && (x_range.high <= y_range.low || y_range.high <= x_range.low) => {
            if (x_range.high <= y_range.low) == (op == Minimum) { x } else { y }
        }
        Power if is(0.0) || is(-0.0) => b.full_like(x, 1.0),
        Power if is(2.0) => b.binary(Multiply, x, x),
        Power if float && is(-1.0) => {
            let one = b.full_like(x, 1.0);
            b.binary(Divide, one, x)
        }
        Divide if float => {
            let reciprocal = b.full_like(x, exact_reciprocal(dtype, bits?)?);
            b.binary(Multiply, x, reciprocal)
        }
        Remainder if !float && x_range.low >= 0 && x_range.high < y_range.low => x,
        Add if !float
            && bits.is_some()
            && let Some(inner) = b.node(x)
            && inner.kind == OpKind::Binary(Subtract) =>
        {
            (inner.operands[1] == y).then_some(inner.operands[0])?
        }
        Add if !float && bits.is_some() => {
            let inner = b.node(x).filter(|inner| inner.kind == OpKind::Binary(Add))?;
            let sum = splat_bits(b, inner.operands[1])?.wrapping_add(bits?);
            let sum = b.splat(inner.ty.clone(), sum);
            b.binary(Add, inner.operands[0], sum)
        }
        _ => return None,
    })
}

/// The reciprocal of a power of two, if the type holds it. Multiplying by it rounds just as dividing does.
fn exact_reciprocal(dtype: DType, bits: u64) -> Option<f64> {
    let divisor = decode(dtype, bits);
    let is_power_of_two = divisor.is_normal() && divisor.to_bits() << 12 == 0;
    Some(1.0 / divisor).filter(|&inverse| is_power_of_two && decode(dtype, encode(dtype, inverse)) == inverse)
}

fn select(b: &mut Builder, predicate: Value, x: Value, y: Value) -> Option<Value> {
    if let Some(bits) = splat_bits(b, predicate) {
        return Some(if bits != 0 { x } else { y });
    }
    if let Some(opposite) = operand_of(b, predicate, &OpKind::Unary(UnaryOp::Not)) {
        return Some(b.select(opposite, y, x));
    }
    let arm = |value: Value, side: usize| match b.node(value) {
        Some(inner) if inner.kind == OpKind::Select && inner.operands[0] == predicate => inner.operands[side],
        _ => value,
    };
    let arms = (arm(x, 1), arm(y, 2));
    match (splat_bits(b, x), splat_bits(b, y)) {
        _ if x == y => Some(x),
        _ if arms != (x, y) => Some(b.select(predicate, arms.0, arms.1)),
        _ if b.dtype(x) != DType::Bool => None,
        (Some(1), _) => Some(b.binary(BinaryOp::Or, predicate, y)),
        (_, Some(0)) => Some(b.binary(BinaryOp::And, predicate, x)),
        _ => None,
    }
}

/// A comparison of a boolean, or of one widened to an integer, with 0 or 1.
fn test_of_flag(b: &mut Builder, direction: Direction, x: Value, y: Value) -> Option<Value> {
    let flag = Some(lossless_source(b, x).unwrap_or(x)).filter(|&flag| b.dtype(flag) == DType::Bool)?;
    let other = b.range(y).only()?;
    match (direction.holds(0, other), direction.holds(1, other)) {
        (false, true) => Some(flag),
        (true, false) => Some(b.unary(UnaryOp::Not, flag)),
        _ => None,
    }
}

/// Sorts compare floats totally once all zeros are +0 and all NaNs one positive NaN. Plain comparisons say the same.
fn with_nan_last(b: &mut Builder, direction: Direction, operands: [Value; 2]) -> Option<Value> {
    let [x, y] = operands.map(|operand| behind_canonical(b, operand));
    let (x, y) = if matches!(direction, Direction::Gt | Direction::Ge) { (y?, x?) } else { (x?, y?) };
    Some(
        b.formula([x, y], |[x, y]| {
            [match direction {
                Direction::Lt | Direction::Gt => !x.ge(y) & x.eq(x),
                Direction::Le | Direction::Ge => y.ge(x) | y.is_nan(),
                Direction::Eq => x.eq(y) | x.is_nan() & y.is_nan(),
                Direction::Ne => x.ne(y) & (x.eq(x) | y.eq(y)),
            }]
        })[0],
    )
}

/// The `x` of `select(x != x, NaN, select(x == 0, +0, x))`.
fn behind_canonical(b: &Builder, value: Value) -> Option<Value> {
    let operands = |value: Value, kind: OpKind| Some(b.node(value).filter(|node| node.kind == kind)?.operands.clone());
    let test = |value: Value, direction| operands(value, OpKind::Compare { direction, total: false });
    let outer = operands(value, OpKind::Select)?;
    let inner = operands(outer[2], OpKind::Select)?;
    let (x, nan) = (inner[2], decode(b.dtype(value), splat_bits(b, outer[1])?));
    let joins_nans = nan.is_nan() && nan.is_sign_positive() && test(outer[0], Direction::Ne)?[..] == [x, x];
    let joins_zeros = splat_bits(b, inner[1]) == Some(0) && test(inner[0], Direction::Eq)?[..] == [x, inner[1]];
    (joins_nans && joins_zeros).then_some(x)
}

/// Compares two indices in 32 bits, so that equal masks are one value whatever integers they were written with.
fn test_of_indices(b: &mut Builder, direction: Direction, operands: [Value; 2]) -> Option<Value> {
    let is_wide_index = |&operand: &Value| {
        let is_index = matches!(b.kind(Spread::of(b, operand).source), Some(OpKind::Iota { .. }));
        b.dtype(operand) == DType::I64 && is_index && Range::of_type(DType::I32).contains(b.range(operand))
    };
    operands.iter().all(is_wide_index).then(|| {
        let [x, y] = operands.map(|operand| {
            let (spread, shape) = (Spread::of(b, operand), b.shape(operand));
            let source = b.op(
                b.kind(spread.source).cloned().expect("it is an iota"),
                &[],
                b.ty(spread.source).with_dtype(DType::I32),
            );
            b.arrange(source, &spread.dims, &shape)
        });
        b.compare(direction, x, y)
    })
}

/// What an `f32` was widened from, if that had just been rounded to a narrower float.
fn rounded_already(b: &Builder, x: Value, narrow: DType) -> Option<Value> {
    let is_widened = b.dtype(x) == DType::F32 && matches!(narrow, DType::F16 | DType::BF16);
    let source = operand_of(b, x, &OpKind::Convert).filter(|&source| is_widened && b.dtype(source) == narrow)?;
    operand_of(b, source, &OpKind::Convert).and(Some(source))
}

/// What an integer was converted from, if the conversion kept its value.
pub(super) fn lossless_source(b: &Builder, x: Value) -> Option<Value> {
    let source = operand_of(b, x, &OpKind::Convert)?;
    let fits = Range::of_type(b.dtype(x)).contains(b.range(source));
    (b.dtype(x).is_integer() && !b.dtype(source).is_float() && fits).then_some(source)
}

pub(super) fn operand_of(b: &Builder, value: Value, kind: &OpKind) -> Option<Value> {
    b.node(value).filter(|node| node.kind == *kind).map(|node| node.operands[0])
}
