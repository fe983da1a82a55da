//! Operations on floats. An `f16` or `bf16` result is computed in `F32` and then rounded. For sums, products, quotients
//! and roots that is the same as rounding once, since `F32` has more than twice their digits.

use frit_types::{BinaryOp, DType, UnaryOp};

use super::convert::{round, round_to_odd};
use super::{pack, unpack};
use crate::builder::Val;
use crate::{Binary, Ty, Unary, math};

pub(super) fn unary(op: UnaryOp, dtype: DType, x: Val) -> Val {
    let rounded = |function: fn(Val) -> Val| round(dtype, function(x));
    match op {
        UnaryOp::Abs => x.abs(),
        UnaryOp::Negate => -x,
        UnaryOp::Sign => x.unless(x.gt(0.0), 1.0).unless(x.lt(0.0), -1.0),
        UnaryOp::IsFinite => x.abs().lt(f64::INFINITY),
        UnaryOp::Floor => x.unary(Unary::Floor),
        UnaryOp::Ceil => x.unary(Unary::Ceil),
        UnaryOp::RoundEven => x.unary(Unary::RoundEven),
        UnaryOp::RoundAway => math::round_away(x),
        UnaryOp::Sqrt => round(dtype, x.unary(Unary::Sqrt)),
        UnaryOp::Rsqrt => rounded(math::rsqrt),
        UnaryOp::Cbrt => rounded(math::cbrt),
        UnaryOp::Exp => rounded(math::exp),
        UnaryOp::Exp2 => rounded(math::exp2),
        UnaryOp::FlushedExp2 => rounded(math::flushed_exp2),
        UnaryOp::Expm1 => rounded(math::expm1),
        UnaryOp::Log => rounded(math::log),
        UnaryOp::Log2 => rounded(math::log2),
        UnaryOp::Log1p => rounded(math::log1p),
        UnaryOp::Sin => rounded(math::sin),
        UnaryOp::Cos => rounded(math::cos),
        UnaryOp::Tan => rounded(math::tan),
        UnaryOp::Tanh => rounded(math::tanh),
        UnaryOp::Erf => rounded(math::erf),
        UnaryOp::Erfc => rounded(math::erfc),
        UnaryOp::Logistic => rounded(math::logistic),
        UnaryOp::Lgamma => rounded(math::lgamma),
        UnaryOp::Digamma => rounded(math::digamma),
        UnaryOp::Not | UnaryOp::Popcount | UnaryOp::CountLeadingZeros => panic!("{dtype} has no {op}"),
    }
}

pub(super) fn binary<'s>(op: BinaryOp, dtype: DType, x: Val<'s>, y: Val<'s>) -> Val<'s> {
    match op {
        BinaryOp::Add => round(dtype, x + y),
        BinaryOp::Subtract => round(dtype, x - y),
        BinaryOp::Multiply => round(dtype, x * y),
        BinaryOp::Divide => round(dtype, divide(x, y)),
        BinaryOp::Remainder => math::remainder(x, y),
        BinaryOp::Maximum => x.binary(Binary::Max, y),
        BinaryOp::Minimum => x.binary(Binary::Min, y),
        BinaryOp::Power => round(dtype, math::power(x, y)),
        BinaryOp::Atan2 => round(dtype, math::atan2(x, y)),
        BinaryOp::NextAfter => next_after(dtype, x, y),
        _ => panic!("{dtype} has no {op}"),
    }
}

/// A GPU's exact division calls a slow routine for a dividend of zero, which sparse matrices and masks make common. A
/// small dividend in its place gives a quotient of the same sign that is finite unless the divisor is zero.
fn divide<'s>(x: Val<'s>, y: Val<'s>) -> Val<'s> {
    if !x.has_special_functions() || x.as_constant().is_some() || y.as_constant().is_some() {
        return x / y;
    }
    let zero = x.eq(0.0);
    let quotient = x.unless(zero, 2f64.powi(-60)) / y;
    quotient.unless(zero, x * quotient)
}

pub(super) fn fma<'s>(dtype: DType, x: Val<'s>, y: Val<'s>, z: Val<'s>) -> Val<'s> {
    if dtype.bits() >= 32 {
        return x.fma(y, z);
    }
    // The product is exact in `F64`, and Knuth's two-sum recovers what the addition loses.
    let (product, z) = (x.to(Ty::F64) * y.to(Ty::F64), z.to(Ty::F64));
    let sum = product + z;
    let added = sum - product;
    round(dtype, round_to_odd(sum, (product - (sum - added)) + (z - added)))
}

/// A signed integer that sorts as the float does in the total order.
pub(super) fn rank(x: Val) -> Val {
    let bits = x.bits();
    bits ^ (bits.binary(Binary::SShr, i64::from(x.ty().bits()) - 1) >> 1)
}

fn next_after<'s>(dtype: DType, x: Val<'s>, toward: Val<'s>) -> Val<'s> {
    let bits = pack(dtype, x);
    let inward = x.lt(toward) ^ x.gt(0.0);
    let least = bits.like(1).unless(toward.lt(0.0), 1 | (1 << (dtype.bits() - 1)));
    let next = (bits + bits.like(1).unless(inward, -1)).unless(x.eq(0.0), least);
    unpack(dtype, next).unless(x.eq(toward), toward).unless(x.is_nan() | toward.is_nan(), f64::NAN)
}
