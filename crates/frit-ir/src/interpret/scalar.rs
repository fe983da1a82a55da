//! Ops on single elements. Operands are zero-extended bit patterns; a result may have stray bits beyond its size.

use std::f64::consts::PI;

use frit_types::{BinaryOp, DType, Direction, UnaryOp};

use crate::float::{self, decode, encode, encode_sum, mask, sign_bit};

pub(super) fn unary(op: UnaryOp, dtype: DType, a: u64) -> u64 {
    use UnaryOp::*;
    let (x, n) = (decode(dtype, a), dtype.integer(a));
    let float = |function: fn(f64) -> f64| encode(dtype, function(x));
    match op {
        Abs if dtype.is_float() => a & !sign_bit(dtype),
        Abs => n.unsigned_abs() as u64,
        Negate if dtype.is_float() => a ^ sign_bit(dtype),
        Negate => a.wrapping_neg(),
        Sign if x == 0.0 => a,
        Sign => float(f64::signum),
        Not => a ^ mask(dtype),
        Popcount => a.count_ones().into(),
        CountLeadingZeros => (a.leading_zeros() - (64 - dtype.bits())).into(),
        IsFinite => x.is_finite().into(),
        Floor => float(f64::floor),
        Ceil => float(f64::ceil),
        RoundEven => float(f64::round_ties_even),
        RoundAway => float(f64::round),
        Sqrt => float(f64::sqrt),
        Rsqrt => float(|x| 1.0 / x.sqrt()),
        Cbrt => float(libm::cbrt),
        Exp => float(libm::exp),
        Exp2 | FlushedExp2 => float(libm::exp2),
        Expm1 => float(libm::expm1),
        Log => float(libm::log),
        Log2 => float(libm::log2),
        Log1p => float(libm::log1p),
        Sin => float(libm::sin),
        Cos => float(libm::cos),
        Tan => float(libm::tan),
        Tanh => float(libm::tanh),
        Erf => float(libm::erf),
        Erfc => float(libm::erfc),
        Logistic => float(|x| libm::exp(x.min(0.0)) / (1.0 + libm::exp(-x.abs()))),
        Lgamma => float(libm::lgamma),
        Digamma => float(digamma),
    }
}

/// The difference from the function at its positive zero, term by term, so that nothing cancels there: the first terms
/// of its series, and then the asymptotic expansion.
fn digamma(x: f64) -> f64 {
    const ZERO: [f64; 2] = [1.4616321449683622, 9.549995429965697e-17];
    const TERMS: u8 = 16;
    /// The powers of `1 / x` in the expansion, with their divisors.
    const EXPANSION: [(i32, f64); 7] =
        [(1, 2.0), (2, 12.0), (4, -120.0), (6, 252.0), (8, -240.0), (10, 132.0), (12, -32760.0 / 691.0)];
    if x < 0.0 {
        let rest = x - x.round();
        // The complement is exact, where the tangent of a rounded right angle would be finite.
        let cotangent =
            if rest.abs() > 0.25 { libm::tan(PI * (0.5f64.copysign(rest) - rest)) } else { 1.0 / libm::tan(PI * rest) };
        return if rest == 0.0 { f64::NAN } else { digamma(1.0 - x) - PI * cotangent };
    }
    if x == 0.0 || x == f64::INFINITY {
        return x - 1.0 / x;
    }
    let (distance, far) = (x - ZERO[0] - ZERO[1], ZERO[0] + f64::from(TERMS));
    let log = libm::log1p(distance / far);
    let expansion = EXPANSION.map(|(n, divisor)| -libm::expm1(-f64::from(n) * log) / far.powi(n) / divisor);
    let terms = (0..TERMS).map(f64::from).map(|k| distance / (ZERO[0] + k) / (x + k));
    expansion.into_iter().rev().chain(terms.rev()).sum::<f64>() + log
}

pub(super) fn binary(op: BinaryOp, dtype: DType, a: u64, b: u64) -> u64 {
    if dtype.is_float() { float_binary(op, dtype, a, b) } else { integer_binary(op, dtype, a, b) }
}

/// An `f64` has more than twice the digits of the narrower types, so rounding twice cannot harm their arithmetic.
fn float_binary(op: BinaryOp, dtype: DType, a: u64, b: u64) -> u64 {
    use BinaryOp::*;
    let (x, y) = (decode(dtype, a), decode(dtype, b));
    let result = match op {
        Add => x + y,
        Subtract => x - y,
        Multiply => x * y,
        Divide => x / y,
        Remainder => libm::fmod(x, y),
        // The `libm` crate loses several digits when the exponent is above 2^31.
        Power => x.powf(y),
        Atan2 => libm::atan2(x, y),
        Maximum | Minimum | NextAfter if x.is_nan() || y.is_nan() => f64::NAN,
        Maximum => std::cmp::max_by(x, y, f64::total_cmp),
        Minimum => std::cmp::min_by(x, y, f64::total_cmp),
        NextAfter if x == y => y,
        NextAfter if x == 0.0 => return b & sign_bit(dtype) | 1,
        NextAfter => return if (x < y) == (x > 0.0) { a + 1 } else { a - 1 },
        And | Or | Xor | ShiftLeft | ShiftRightLogical | ShiftRightArithmetic | Threefry => {
            unreachable!("{op} of floats")
        }
    };
    encode(dtype, result)
}

fn integer_binary(op: BinaryOp, dtype: DType, a: u64, b: u64) -> u64 {
    use BinaryOp::*;
    let (m, n) = (dtype.integer(a), dtype.integer(b));
    let count = b.min(dtype.bits().into());
    let result = match op {
        Add if dtype == DType::Bool => m | n,
        Add => m + n,
        Subtract => m - n,
        Multiply => m.wrapping_mul(n),
        Divide => m.checked_div(n).unwrap_or(-1),
        Remainder => m.checked_rem(n).unwrap_or(m),
        Maximum => m.max(n),
        Minimum => m.min(n),
        Power if n < 0 && m.abs() != 1 => 0,
        Power => wrapping_power(m, n.unsigned_abs()),
        And => m & n,
        Or => m | n,
        Xor => m ^ n,
        ShiftLeft => m << count,
        ShiftRightLogical => i128::from(a) >> count,
        ShiftRightArithmetic => (i128::from(a) - 2 * i128::from(a & sign_bit(dtype))) >> count,
        Threefry => threefry(a, b).into(),
        Atan2 | NextAfter => unreachable!("{op} of integers"),
    };
    result as u64
}

fn wrapping_power(base: i128, exponent: u128) -> i128 {
    if exponent == 0 {
        return 1;
    }
    wrapping_power(base.wrapping_mul(base), exponent / 2).wrapping_mul(if exponent % 2 == 1 { base } else { 1 })
}

pub(super) fn compare(direction: Direction, total: bool, dtype: DType, a: u64, b: u64) -> bool {
    let rank = |bits: u64| if bits & sign_bit(dtype) == 0 { bits | sign_bit(dtype) } else { bits ^ mask(dtype) };
    match (dtype.is_float(), total) {
        (true, true) => direction.holds(rank(a), rank(b)),
        (true, false) => direction.holds(decode(dtype, a), decode(dtype, b)),
        (false, _) => direction.holds(dtype.integer(a), dtype.integer(b)),
    }
}

pub(super) fn fma(dtype: DType, a: u64, b: u64, c: u64) -> u64 {
    let [x, y, z] = [a, b, c].map(|bits| decode(dtype, bits));
    if dtype == DType::F64 {
        return libm::fma(x, y, z).to_bits();
    }
    // A product of narrower floats is exact in `f64`, and Knuth's two-sum recovers what the addition lost.
    let (product, sum) = (x * y, x * y + z);
    let added = sum - product;
    encode_sum(dtype, sum, (product - (sum - added)) + (z - added))
}

pub(super) fn convert(from: DType, to: DType, a: u64) -> u64 {
    let n = from.integer(a);
    match to {
        _ if from == to => a,
        _ if from.is_float() => encode(to, decode(from, a)),
        _ if to.is_float() => encode_sum(to, n as f64, (n - n as f64 as i128) as f64),
        DType::Bool => (n != 0).into(),
        _ => n as u64,
    }
}

/// Rounds the mantissa to nearest even, then sends what a narrower exponent cannot hold to infinity or zero.
pub(super) fn reduce_precision(dtype: DType, a: u64, exponent_bits: u32, mantissa_bits: u32) -> u64 {
    if !decode(dtype, a).is_finite() {
        return a;
    }
    let (sign, mut magnitude) = (a & sign_bit(dtype), a & !sign_bit(dtype));
    let unit = 1 << float::mantissa_bits(dtype).saturating_sub(mantissa_bits);
    let (quotient, rest) = (magnitude / unit, magnitude % unit);
    magnitude = unit * (quotient + u64::from(2 * rest > unit || (2 * rest == unit && quotient % 2 == 1)));

    if exponent_bits < dtype.bits() - 1 - float::mantissa_bits(dtype) {
        let bias = (1 << (exponent_bits - 1)) - 1;
        match decode(dtype, magnitude) {
            x if x >= libm::scalbn(1.0, bias + 1) => magnitude = encode(dtype, f64::INFINITY),
            x if x < libm::scalbn(1.0, 1 - bias) => magnitude = 0,
            _ => {}
        }
    }
    sign | magnitude
}

fn threefry(key: u64, counter: u64) -> u64 {
    const ROTATIONS: [u32; 8] = [13, 15, 26, 6, 17, 29, 16, 24];
    let [[k0, k1], [mut x, mut y]] = [key, counter].map(|both| [(both >> 32) as u32, both as u32]);
    let keys = [k0, k1, k0 ^ k1 ^ 0x1bd1_1bda];
    for round in 0..=20 {
        if round % 4 == 0 {
            let n = round / 4;
            (x, y) = (x.wrapping_add(keys[n % 3]), y.wrapping_add(keys[(n + 1) % 3]).wrapping_add(n as u32));
        }
        if round < 20 {
            x = x.wrapping_add(y);
            y = y.rotate_left(ROTATIONS[round % 8]) ^ x;
        }
    }
    u64::from(x) << 32 | u64::from(y)
}
