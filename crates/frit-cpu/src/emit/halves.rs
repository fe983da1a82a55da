//! Conversions of floats of 16 bits, by arithmetic on their bits.

use frit_kernel::Binary::{Add, And, Or, Shl, Sub, UMin, UShr};
use frit_kernel::{Cast, Ty};
use frit_types::Direction;

use crate::vector::{Builder, Value};

const F32_INFINITY: u64 = 0x7f80_0000;
/// The bits of 2^-14, the least normal `f16`, as an `f32`.
const LEAST_NORMAL_F16: i64 = 113 << 23;
/// The difference between the exponent biases of `f32` and `f16`, in place.
const REBIAS: i64 = 112 << 23;

/// Drops `count` low bits, rounding to nearest even, after adding `bias`.
fn round_off(b: &mut Builder, bits: Value, count: i64, bias: i64) -> Value {
    let kept = b.binary_imm(UShr, bits, count);
    let odd = b.binary_imm(And, kept, 1);
    let almost = b.binary_imm(Add, bits, bias + (1 << (count - 1)) - 1);
    let carried = b.binary(Add, almost, odd);
    b.binary_imm(UShr, carried, count)
}

pub fn round_to_bf16(b: &mut Builder, a: Value) -> Value {
    let bits = b.cast(Cast::Bits, Ty::I32, a);
    let (rounded, high) = (round_off(b, bits, 16, 0), b.binary_imm(UShr, bits, 16));
    let (nan, is_nan) = (b.binary_imm(Or, high, 0x40), b.compare(Direction::Ne, true, a, a));
    b.select(is_nan, nan, rounded)
}

pub fn round_to_f16(b: &mut Builder, a: Value) -> Value {
    let bits = b.cast(Cast::Bits, Ty::I32, a);
    let magnitude = b.binary_imm(And, bits, 0x7fff_ffff);
    let rounded = round_off(b, magnitude, 13, -REBIAS);
    let normal = b.binary_imm(UMin, rounded, 0x7c00);

    // The last place of 0.5 is that of a subnormal `f16`, so the adder does the rounding.
    let (half, absolute) = (i64::from(0.5f32.to_bits()), b.cast(Cast::Bits, Ty::F32, magnitude));
    let sum = b.binary_imm(Add, absolute, half);
    let sum = b.cast(Cast::Bits, Ty::I32, sum);
    let subnormal = b.binary_imm(Add, sum, -half);

    let is_subnormal = b.compare_imm(Direction::Lt, true, magnitude, LEAST_NORMAL_F16 as u64);
    let number = b.select(is_subnormal, subnormal, normal);
    let is_nan = b.compare_imm(Direction::Gt, true, magnitude, F32_INFINITY);
    let fraction = b.binary_imm(UShr, magnitude, 13);
    let payload = b.binary_imm(And, fraction, 0x3ff);
    let nan = b.binary_imm(Or, payload, 0x7e00);
    let unsigned = b.select(is_nan, nan, number);
    let high = b.binary_imm(UShr, bits, 16);
    let sign = b.binary_imm(And, high, 0x8000);
    b.binary(Or, unsigned, sign)
}

pub fn widen_f16(b: &mut Builder, a: Value) -> Value {
    let magnitude = b.binary_imm(And, a, 0x7fff);
    let placed = b.binary_imm(Shl, magnitude, 13);
    let (normal, special) = (b.binary_imm(Add, placed, REBIAS), b.binary_imm(Add, placed, 2 * REBIAS));

    // A subnormal is given a leading one, which is then subtracted.
    let raised = b.binary_imm(Add, placed, LEAST_NORMAL_F16);
    let raised = b.cast(Cast::Bits, Ty::F32, raised);
    let subnormal = b.binary_imm(Sub, raised, LEAST_NORMAL_F16);
    let subnormal = b.cast(Cast::Bits, Ty::I32, subnormal);

    let is_subnormal = b.compare_imm(Direction::Lt, true, magnitude, 0x400);
    let number = b.select(is_subnormal, subnormal, normal);
    let is_special = b.compare_imm(Direction::Gt, true, magnitude, 0x7bff);
    let unsigned = b.select(is_special, special, number);
    let sign = b.binary_imm(And, a, 0x8000);
    let sign = b.binary_imm(Shl, sign, 16);
    let bits = b.binary(Or, unsigned, sign);
    b.cast(Cast::Bits, Ty::F32, bits)
}
