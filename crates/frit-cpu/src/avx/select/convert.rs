//! Conversions of a scalar, or of a vector to one with as many lanes.
//!
//! The processor converts only signed integers, and answers a float that is out of range with the least of them.

use cranelift_codegen::ir::condcodes::{FloatCC, IntCC};
use cranelift_codegen::ir::types::{F32X4, F32X8, F64X4, I8X8, I16X8, I32, I32X4, I32X8, I64, I64X4};
use cranelift_codegen::ir::{Opcode, Type};

use super::vector::{RIGHT, RIGHT_SIGNED};
use super::{Selector, class_of};
use crate::avx::opcodes::*;
use crate::avx::program::Virtual;

impl Selector<'_> {
    pub fn convert(&mut self, opcode: Opcode, from: Type, to: Type, a: Virtual) -> Virtual {
        use Opcode::*;
        match (opcode, from, to) {
            (Bitcast, ..) if class_of(from) == class_of(to) => a,
            (Bitcast, ..) if from.is_int() => self.apply(VMOVD_FROM_GENERAL.on(from), [a]),
            (Bitcast, ..) => self.apply(VMOVD_TO_GENERAL.on(to), [a]),
            (VhighBits, I32X8, I32) => self.apply(VMOVMSKPS, [a]),

            (Ireduce, I64, I32) => a,
            (Sextend, I32, I64) => match self.immediate(I32, a) {
                Some(value) => self.integer(value.into()),
                None => self.apply(MOVSXD, [a]),
            },
            (Uextend, I32, I64) => self.apply(MOV, [a]),
            (Ireduce, I32X8, I16X8 | I8X8) => self.pack(to, a),
            (Sextend, I32X4, I64X4) => self.apply(VPMOVSXDQ, [a]),
            (Uextend, I32X4, I64X4) => self.apply(VPMOVZXDQ, [a]),
            (Uextend, I16X8, I32X8) => self.apply(VPMOVZXWD, [a]),
            (Uextend, I8X8, I32X8) => self.apply(VPMOVZXBD, [a]),
            (Fpromote | Fdemote, ..) => self.float_unary(VCVT_FLOAT.of(from), a),

            (FcvtFromSint, I32 | I64, _) => self.signed_to_float(from, to, a),
            (FcvtFromUint, I32, _) => {
                let long = self.apply(MOV, [a]);
                self.signed_to_float(I64, to, long)
            }
            (FcvtFromUint, I64, _) => self.unsigned_long_to_float(to, a),
            (FcvtToSintSat, _, I32 | I64) => self.float_to_signed(from, to, a),
            (FcvtToUintSat, _, I32 | I64) => self.float_to_unsigned(from, to, a),

            (FcvtFromSint, I32X8, F32X8) => self.apply(VCVTDQ2PS, [a]),
            (FcvtFromUint, I32X8, F32X8) => {
                let halves = [self.shift_by(RIGHT, from, a, 16), self.with_constant(VPAND, from, a, 0xffff)];
                let [high, low] = halves.map(|half| self.apply(VCVTDQ2PS, [half]));
                let scale = self.power_of_two(to, 16);
                self.apply(vfma(to, false, false), [high, scale, low])
            }
            (FcvtFromSint, I32X4, F64X4) => self.apply(VCVTDQ2PD, [a]),
            (FcvtFromUint, I32X4, F64X4) => {
                let long = self.apply(VPMOVZXDQ, [a]);
                self.longs_to_floats(false, long)
            }
            (FcvtFromSint | FcvtFromUint, I64X4, F64X4) => self.longs_to_floats(opcode == FcvtFromSint, a),
            (FcvtToSintSat, F32X8, I32X8) => {
                let (number, limit) = (self.without_nans(from, a), self.power_of_two(from, 31));
                let is_beyond = self.compare_floats(FloatCC::GreaterThanOrEqual, from, a, limit);
                let truncated = self.apply(VCVTTPS2DQ, [number]);
                self.apply(VPXOR, [truncated, is_beyond])
            }
            (FcvtToUintSat, F32X8, I32X8) => self.floats_to_unsigned(a),
            (FcvtToSintSat, F64X4, I32X4) => {
                let number = self.without_nans(from, a);
                let clamped = self.with_constant(VMIN.of(from), from, number, f64::from(i32::MAX).to_bits());
                self.apply(VCVTTPD2DQ, [clamped])
            }
            _ => unreachable!("the emitter writes no {opcode} from {from} to {to}"),
        }
    }

    fn power_of_two(&mut self, ty: Type, exponent: u32) -> Virtual {
        let (bias, fraction_bits) = if ty.lane_bits() == 64 { (1023, 52) } else { (127, 23) };
        self.repeated(ty, u64::from(bias + exponent) << fraction_bits)
    }

    fn without_nans(&mut self, ty: Type, a: Virtual) -> Virtual {
        let is_number = self.compare_floats(FloatCC::Ordered, ty, a, a);
        self.apply(VPAND, [a, is_number])
    }

    /// Packing saturates, so the high bits go first.
    fn pack(&mut self, to: Type, a: Virtual) -> Virtual {
        let low = self.with_constant(VPAND, I32, a, (1 << to.lane_bits()) - 1);
        let high = self.apply(VEXTRACT_HIGH, [low]);
        let halves = self.apply(VPACKUSDW, [low, high]);
        if to == I16X8 { halves } else { self.apply(VPACKUSWB, [halves, halves]) }
    }

    fn signed_to_float(&mut self, from: Type, to: Type, a: Virtual) -> Virtual {
        let rest = self.repeated(F32X4, 0);
        self.apply(VCVT_FROM_GENERAL.of(to).on(from), [rest, a])
    }

    /// A number with the top bit is halved and doubled again. Its last bit sticks, so that it is rounded only once.
    fn unsigned_long_to_float(&mut self, to: Type, a: Virtual) -> Virtual {
        let (half, last) = (self.apply(SHR.on(I64).byte(1), [a]), self.apply(with_immediate(AND, 1), [a]));
        let (halved, zero) = (self.apply(OR.on(I64), [half, last]), self.integer(0));
        let is_large = self.compare(IntCC::SignedLessThan, I64, a, zero);
        let fitting = self.apply(cmov(is_large).on(I64), [a, halved]);
        let float = self.signed_to_float(I64, to, fitting);
        let top = self.apply(SAR.on(I64).byte(63), [a]);
        let mask = self.apply(VMOVD_FROM_GENERAL.on(I64), [top]);
        let again = self.apply(VPAND, [float, mask]);
        self.apply(VADD.of(to), [float, again])
    }

    fn float_to_signed(&mut self, from: Type, to: Type, a: Virtual) -> Virtual {
        let truncated = self.apply(VCVTT_TO_GENERAL.of(from).w(to == I64), [a]);
        let limit = self.power_of_two(from, to.bits() - 1);
        let (greatest, zero) = (self.integer(i64::MAX >> (64 - to.bits())), self.integer(0));
        self.order(from, a, limit);
        let saturated = self.apply(cmov(Condition::AboveOrEqual).on(to), [truncated, greatest]);
        self.apply(cmov(Condition::Parity).on(to), [saturated, zero])
    }

    /// The upper half of the range converts to just the top bit, and gets its other bits from a second conversion.
    fn float_to_unsigned(&mut self, from: Type, to: Type, a: Virtual) -> Virtual {
        let (positive, lowered) = self.unsigned_ranges(from, to, a);
        let [low, high] = [positive, lowered].map(|x| self.apply(VCVTT_TO_GENERAL.of(from).w(to == I64), [x]));
        let is_upper = self.apply(SAR.on(to).byte(to.bits() as u8 - 1), [low]);
        let rest = self.apply(AND.on(to), [high, is_upper]);
        let whole = self.apply(OR.on(to), [low, rest]);
        let (limit, greatest) = (self.power_of_two(from, to.bits()), self.integer(-1));
        self.order(from, positive, limit);
        self.apply(cmov(Condition::AboveOrEqual).on(to), [whole, greatest])
    }

    /// As [`Self::float_to_unsigned`], for a vector of `f32`.
    fn floats_to_unsigned(&mut self, a: Virtual) -> Virtual {
        let (positive, lowered) = self.unsigned_ranges(F32X8, I32X8, a);
        let [low, high] = [positive, lowered].map(|x| self.apply(VCVTTPS2DQ, [x]));
        let is_upper = self.shift_by(RIGHT_SIGNED, I32X8, low, 31);
        let rest = self.apply(VPAND, [high, is_upper]);
        let (whole, limit) = (self.apply(VPOR, [low, rest]), self.power_of_two(F32X8, 32));
        let is_beyond = self.compare_floats(FloatCC::GreaterThanOrEqual, F32X8, positive, limit);
        self.apply(VPOR, [whole, is_beyond])
    }

    /// The float with zero for NaN and for negatives, and that less half the range of `to`.
    fn unsigned_ranges(&mut self, from: Type, to: Type, a: Virtual) -> (Virtual, Virtual) {
        let positive = self.with_constant(VMAX.of(from), from, a, 0);
        let middle = self.power_of_two(from, to.lane_bits() - 1);
        (positive, self.apply(VSUB.of(from), [positive, middle]))
    }

    /// Each half becomes the fraction of a power of two. Taking the powers away is exact, and only the sum rounds.
    fn longs_to_floats(&mut self, signed: bool, a: Virtual) -> Virtual {
        let (low_power, high_power, bias) = ((1u128 << 52) as f64, (1u128 << 84) as f64, u64::from(signed) << 63);
        let low = self.with_constant(VPBLENDD.byte(0b1010_1010), I64, a, low_power.to_bits());
        let high = self.shift_by(RIGHT, I64X4, a, 32);
        let high = self.with_constant(VPXOR, I64, high, high_power.to_bits() | bias >> 32);
        let high = self.with_constant(VSUB.of(F64X4), I64, high, (high_power + bias as f64 + low_power).to_bits());
        self.apply(VADD.of(F64X4), [high, low])
    }
}
