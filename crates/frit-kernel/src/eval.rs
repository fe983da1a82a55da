//! What each pure operation computes, on bits zero-extended to 64. The builder folds with these, and the simulator
//! runs them, so they are the definition that the back ends are tested against.

use frit_types::Direction;
use half::{bf16, f16};

use crate::{Binary, Cast, MmaType, Ty, Unary};

/// Drops the bits that `ty` does not have.
#[inline(always)]
pub fn truncate(ty: Ty, bits: u64) -> u64 {
    bits & (u64::MAX >> (64 - ty.bits()))
}

#[inline(always)]
pub fn signed(ty: Ty, bits: u64) -> i64 {
    if ty == Ty::I32 { i64::from(bits as i32) } else { bits as i64 }
}

#[inline(always)]
pub fn float(ty: Ty, bits: u64) -> f64 {
    if ty == Ty::F32 { f64::from(f32::from_bits(bits as u32)) } else { f64::from_bits(bits) }
}

/// Rounds to `ty`. For sums, products, quotients and roots of `f32`, rounding through `f64` changes nothing.
#[inline(always)]
pub fn from_float(ty: Ty, value: f64) -> u64 {
    if ty == Ty::F32 { u64::from((value as f32).to_bits()) } else { value.to_bits() }
}

#[inline(always)]
pub fn unary(op: Unary, ty: Ty, a: u64) -> u64 {
    let sign = 1 << (ty.bits() - 1);
    let exact = |f: fn(f64) -> f64| from_float(ty, f(float(ty, a)));
    let flush = |bits: u64| if bits & 0x7f80_0000 == 0 { bits & sign } else { bits };
    let approximate = |f: fn(f64) -> f64| flush(from_float(ty, f(float(ty, flush(a)))));
    match op {
        Unary::Neg if ty.is_float() => a ^ sign,
        Unary::Neg => truncate(ty, a.wrapping_neg()),
        Unary::Not => truncate(ty, !a),
        Unary::Popcount => a.count_ones().into(),
        Unary::Clz => (a.leading_zeros() - (64 - ty.bits())).into(),
        Unary::Abs => a & !sign,
        Unary::Sqrt => exact(f64::sqrt),
        Unary::Floor => exact(f64::floor),
        Unary::Ceil => exact(f64::ceil),
        Unary::Trunc => exact(f64::trunc),
        Unary::RoundEven => exact(f64::round_ties_even),
        Unary::Exp2Approx => approximate(f64::exp2),
        Unary::RcpApprox => approximate(f64::recip),
        Unary::RsqrtApprox => approximate(|x| x.sqrt().recip()),
        Unary::Saturate => exact(|x| if x > 0.0 { x.min(1.0) } else { 0.0 }),
        Unary::RoundTf32 if float(ty, a).is_nan() => 0x7fff_e000,
        Unary::RoundTf32 => truncate(ty, a + 0x1000) & !0x1fff,
    }
}

/// Total: what the IR leaves undefined (division by zero, long shifts) gives an arbitrary value.
#[inline(always)]
pub fn binary(op: Binary, ty: Ty, a: u64, b: u64) -> u64 {
    if ty.is_float() {
        let (x, y) = (float(ty, a), float(ty, b));
        return match op {
            Binary::Add => from_float(ty, x + y),
            Binary::Sub => from_float(ty, x - y),
            Binary::Mul => from_float(ty, x * y),
            Binary::Div => from_float(ty, x / y),
            _ if x.is_nan() || y.is_nan() => from_float(ty, f64::NAN),
            _ if (op == Binary::Min) == x.total_cmp(&y).is_lt() => a,
            _ => b,
        };
    }
    let (x, y) = (signed(ty, a), signed(ty, b));
    let bits = match op {
        Binary::Add => a.wrapping_add(b),
        Binary::Sub => a.wrapping_sub(b),
        Binary::Mul => a.wrapping_mul(b),
        Binary::Div => x.checked_div(y).unwrap_or(0) as u64,
        Binary::Rem => x.checked_rem(y).unwrap_or(0) as u64,
        Binary::Min => x.min(y) as u64,
        Binary::Max => x.max(y) as u64,
        Binary::UDiv => a.checked_div(b).unwrap_or(0),
        Binary::URem => a.checked_rem(b).unwrap_or(0),
        Binary::UMin => a.min(b),
        Binary::UMax => a.max(b),
        Binary::UMulHi => ((u128::from(a) * u128::from(b)) >> ty.bits()) as u64,
        Binary::And => a & b,
        Binary::Or => a | b,
        Binary::Xor => a ^ b,
        Binary::Shl => a.wrapping_shl(b as u32),
        Binary::UShr => a.wrapping_shr(b as u32),
        Binary::SShr => x.wrapping_shr(b as u32) as u64,
    };
    truncate(ty, bits)
}

/// Of floats or signed integers. Unsigned integers compare as their bits.
#[inline(always)]
pub fn compare(direction: Direction, ty: Ty, a: u64, b: u64) -> bool {
    if ty.is_float() {
        direction.holds(float(ty, a), float(ty, b))
    } else {
        direction.holds(signed(ty, a), signed(ty, b))
    }
}

#[inline(always)]
pub fn fma(ty: Ty, a: u64, b: u64, c: u64) -> u64 {
    if ty == Ty::F32 {
        let [a, b, c] = [a, b, c].map(|bits| f32::from_bits(bits as u32));
        a.mul_add(b, c).to_bits().into()
    } else {
        f64::from_bits(a).mul_add(f64::from_bits(b), f64::from_bits(c)).to_bits()
    }
}

#[inline(always)]
pub fn cast(cast: Cast, from: Ty, to: Ty, a: u64) -> u64 {
    let is_signed = cast == Cast::Signed;
    match cast {
        Cast::Bits => a,
        Cast::ToF16 => f16::from_f32(f32::from_bits(a as u32)).to_bits().into(),
        Cast::ToBF16 => bf16::from_f32(f32::from_bits(a as u32)).to_bits().into(),
        Cast::FromF16 => f16::from_bits(a as u16).to_f32().to_bits().into(),
        Cast::Signed | Cast::Unsigned if from.is_float() => {
            let x = float(from, a);
            match (to, is_signed) {
                (Ty::F32 | Ty::F64, _) => from_float(to, x),
                (Ty::I64, true) => x as i64 as u64,
                (Ty::I64, false) => x as u64,
                (_, true) => (x as i32 as u32).into(),
                (_, false) => (x as u32).into(),
            }
        }
        Cast::Signed | Cast::Unsigned => {
            let x = if is_signed { i128::from(signed(from, a)) } else { i128::from(a) };
            match to {
                Ty::F32 => (x as f32).to_bits().into(),
                Ty::F64 => (x as f64).to_bits(),
                _ => truncate(to, x as u64),
            }
        }
    }
}

#[inline(always)]
pub fn pair(mma_type: MmaType, low: u64, high: u64) -> u64 {
    let round = |bits| cast(if mma_type == MmaType::F16 { Cast::ToF16 } else { Cast::ToBF16 }, Ty::F32, Ty::I32, bits);
    round(low) | round(high) << 16
}

/// The number that a tensor core takes an element's bits for.
#[inline(always)]
pub fn mma_type(mma_type: MmaType, bits: u64) -> f64 {
    match mma_type {
        MmaType::F16 => f16::from_bits(bits as u16).into(),
        MmaType::BF16 => float(Ty::F32, bits << 16),
        MmaType::TF32 => float(Ty::F32, bits & !0x1fff),
        MmaType::F64 => float(Ty::F64, bits),
    }
}
