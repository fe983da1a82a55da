//! Conversions between element types.
//!
//! Some values reach `f16` or `bf16` only by way of `F32`, and rounding to nearest twice can be wrong. The earlier
//! steps therefore *round to odd*: they truncate, and set the last bit if anything was lost. That bit keeps an inexact
//! value from passing for a tie.

use frit_types::{Class, DType, Direction};

use super::{pack, ty, unpack};
use crate::builder::Val;
use crate::{Binary, Cast, Ty};

pub(super) fn convert(from: DType, to: DType, x: Val) -> Val {
    let cast = |dtype: DType| if dtype.class() == Class::Signed { Cast::Signed } else { Cast::Unsigned };
    match (from.class(), to.class()) {
        _ if from == to => x,
        (Class::Bool, Class::Float) => x.select(x.literal(ty(to), 1.0), 0.0),
        (Class::Bool, _) => x.select(x.literal(ty(to), 1), 0),
        (Class::Float, Class::Bool) => x.ne(0.0),
        (_, Class::Bool) => x.ne(0),
        (Class::Float, Class::Float) => round(to, x),
        (Class::Float, _) if to.bits() >= 32 => x.cast(cast(to), ty(to)),
        (Class::Float, Class::Signed) => {
            let limit: i64 = 1 << (to.bits() - 1);
            x.to(Ty::I32).binary(Binary::Max, -limit).binary(Binary::Min, limit - 1)
        }
        (Class::Float, _) => x.cast(Cast::Unsigned, Ty::I32).binary(Binary::UMin, (1 << to.bits()) - 1),
        // Every float has all the integers of a byte.
        (_, Class::Float) if from.bits() == 8 => x.cast(cast(from), ty(to)),
        (_, Class::Float) if to == DType::BF16 && from.bits() >= 32 => {
            let wide = if from.bits() == 32 { DType::F32 } else { DType::F64 };
            round(to, shorten_to_odd(from, wide.fraction_bits() + 1, x).cast(cast(from), ty(wide)))
        }
        // An integer that `F32` must round is beyond the range of `f16` anyway.
        (_, Class::Float) => round(to, x.cast(cast(from), ty(to))),
        _ => unpack(to, x.cast(cast(from), ty(to))),
    }
}

/// Rounds an `F32` or `F64` to the nearest element of a float type.
pub(super) fn round(dtype: DType, x: Val) -> Val {
    let cast = match dtype {
        DType::F16 => Cast::ToF16,
        DType::BF16 => Cast::ToBF16,
        _ => return x.to(ty(dtype)),
    };
    let single = x.to(Ty::F32);
    let single = if x.ty() == Ty::F64 { round_to_odd(single, x - single.to(Ty::F64)) } else { single };
    match single.quick_bf16().filter(|_| dtype == DType::BF16 && single.as_constant().is_none()) {
        Some(bits) => (bits | (single.bits() & i64::from(i32::MIN))).float(),
        None => unpack(dtype, single.cast(cast, Ty::I32)),
    }
}

/// Rounds `nearest + residual` to odd, given that it rounds to `nearest`. A NaN residual counts as none.
pub(super) fn round_to_odd<'s>(nearest: Val<'s>, residual: Val<'s>) -> Val<'s> {
    let bits = nearest.bits();
    let overshot = bits.lt(0) ^ residual.lt(0.0);
    nearest.unless(residual.abs().gt(0.0), (bits.unless(overshot, bits - 1) | 1).float())
}

/// Rounds a 32- or 64-bit integer to odd, if it has more than `digits` digits, so that it no longer does.
fn shorten_to_odd(dtype: DType, digits: u32, x: Val) -> Val {
    let (limit, low): (i64, i64) = (1 << digits, (1 << (dtype.bits() - digits)) - 1);
    let magnitude = if dtype.class() == Class::Signed { x.binary(Binary::Max, -x) } else { x };
    x.unless(magnitude.compare_unsigned(Direction::Gt, limit), (x | ((x & low) + low)) & !low)
}

pub(super) fn reduce_precision(dtype: DType, exponent_bits: u32, mantissa_bits: u32, x: Val) -> Val {
    let fraction = dtype.fraction_bits();
    let exponent = dtype.bits() - 1 - fraction;
    let mut bits = pack(dtype, x);
    if mantissa_bits < fraction {
        let dropped = i64::from(fraction - mantissa_bits);
        let is_odd = (bits >> dropped) & 1;
        bits = (bits + is_odd + ((1 << (dropped - 1)) - 1)) & (-1 << dropped);
    }
    let mut result = unpack(dtype, bits);
    if exponent_bits < exponent {
        let bias = (1 << exponent_bits.saturating_sub(1)) - 1;
        let size = result.abs();
        let size = size.unless(size.lt(2f64.powi(1 - bias)), 0.0).unless(size.ge(2f64.powi(1 + bias)), f64::INFINITY);
        result = size.times_sign(x);
    }
    result.unless(x.is_nan(), x)
}
