//! Conversions between types.
//!
//! AVX2 converts only signed integers, and the processor answers a float that is out of range with the least of them.

use frit_kernel::{Binary, Cast, Cell, Ty};
use frit_types::Direction;

use super::masks::Relation;
use super::vector::ODD_WORDS;
use super::{Parts, Selector};
use crate::avx::format::{Format, I64, XMM};
use crate::avx::opcodes::*;
use crate::avx::program::Virtual;
use crate::vector::{Type, Value};

impl Selector<'_> {
    pub fn cast(&mut self, cast: Cast, a: Value, to: Type) -> Parts {
        let (from, parts) = (self.function.ty(a), self.virtuals[a]);
        if !to.is_vector {
            return [self.convert_scalar(cast, self.format(from), self.format(to), parts[0]); 2];
        }
        let lanes = self.format(from).lanes().min(self.format(to).lanes());
        let [source, target] = [from, to].map(|ty| Format::new(ty.lane, lanes));
        match (self.count(from), self.count(to)) {
            (2, 1) if (from.lane, to.lane) == (Ty::I64, Ty::I32) => [self.low_words(parts); 2],
            (2, 1) => {
                let halves = parts.map(|part| self.convert(cast, source, target, part));
                [self.concatenate(self.format(to), halves); 2]
            }
            (1, 2) => self.halves(self.format(from), parts[0]).map(|half| self.convert(cast, source, target, half)),
            _ => self.map([a], |this, [part]| this.convert(cast, source, target, part)),
        }
    }

    fn convert_scalar(&mut self, cast: Cast, from: Format, to: Format, a: Virtual) -> Virtual {
        let (signed, short) = (cast == Cast::Signed, from.resized(XMM));
        match (cast, from.is_general(), to.is_general()) {
            (Cast::Bits, true, _) => self.apply(VMOVD_FROM_GENERAL.on(from), [a]),
            (Cast::Bits, ..) => self.apply(VMOVD_TO_GENERAL.on(to), [a]),
            (Cast::FromF16, ..) => {
                let half = self.apply(VMOVD_FROM_GENERAL.on(from), [a]);
                self.apply(VCVTPH2PS.widening(short), [half])
            }
            (Cast::ToF16, ..) => {
                let half = self.apply(VCVTPS2PH.at(short), [a]);
                self.apply(VPEXTRW.byte(0), [half])
            }
            (_, true, true) if from.is_long() => a,
            (_, true, true) => self.apply(if signed { MOVSXD } else { MOV }, [a]),
            (_, false, false) => self.float_unary(VCVT_FLOAT.of(from), from, a),
            (_, true, false) if signed => self.signed_to_float(from, to, a),
            (_, true, false) if from.is_long() => self.unsigned_long_to_float(to, a),
            (_, true, false) => {
                let long = self.apply(MOV, [a]);
                self.signed_to_float(I64, to, long)
            }
            (_, false, true) if signed => self.float_to_signed(from, to, a),
            (_, false, true) => self.float_to_unsigned(from, to, a),
        }
    }

    /// Converts a vector to one with as many lanes.
    fn convert(&mut self, cast: Cast, from: Format, to: Format, a: Virtual) -> Virtual {
        use Ty::{F32, F64, I32, I64};
        let signed = cast == Cast::Signed;
        match (from.lane, to.lane) {
            _ if cast == Cast::Bits => a,
            _ if cast == Cast::ToF16 => {
                let packed = self.apply(VCVTPS2PH.at(from), [a]);
                self.apply(VPMOVZXWD.widening(to), [packed])
            }
            _ if cast == Cast::FromF16 => {
                let (_, packed) = self.pack(Cell::U16, from, a);
                self.apply(VCVTPH2PS.widening(to), [packed])
            }
            (I32, I64) => self.apply(if signed { VPMOVSXDQ } else { VPMOVZXDQ }.widening(to), [a]),
            (F32, F64) => self.apply(VCVT_FLOAT.widening(to), [a]),
            (F64, F32) => self.apply(VCVT_FLOAT.of(from), [a]),
            (I64, I32) => self.apply(VPMOVQD.at(from), [a]),
            (_, F32 | F64) if self.is_avx512() => self.apply(vcvt(signed, from, to), [a]),
            _ if self.is_avx512() => self.floats_to_integers(signed, from, to, a),

            (I32, F32) if signed => self.apply(VCVTDQ2PS, [a]),
            (I32, F32) => {
                let halves = [self.shift_by(Binary::UShr, from, a, 16), self.with_constant(VPAND, from, a, 0xffff)];
                let [high, low] = halves.map(|half| self.apply(VCVTDQ2PS, [half]));
                let scale = self.power_of_two(to, 16);
                self.apply(vfma(to, false, false), [high, scale, low])
            }
            (I32, F64) if signed => self.apply(VCVTDQ2PD, [a]),
            (I32, F64) => {
                let long = self.apply(VPMOVZXDQ.widening(to), [a]);
                self.longs_to_floats(false, to, long)
            }
            (I64, F64) => self.longs_to_floats(signed, to, a),
            (F32, I32) if signed => {
                let (number, limit) = (self.without_nans(from, a), self.power_of_two(from, 31));
                let is_beyond = self.compare_floats(Relation::GreaterOrEqual, from, a, limit);
                let truncated = self.apply(VCVTTPS2DQ, [number]);
                self.apply(VPXOR, [truncated, is_beyond])
            }
            (F32, I32) => self.floats_to_unsigned(from, to, a),
            (F64, I32) if signed => {
                let number = self.without_nans(from, a);
                let clamped = self.with_constant(VMIN.of(from), from, number, f64::from(i32::MAX).to_bits());
                self.apply(VCVTTPD2DQ, [clamped])
            }
            _ => self.lane_by_lane(from, to, [a], |this, [a]| this.convert_scalar(cast, from.scalar(), to.scalar(), a)),
        }
    }

    /// A float that is out of the unsigned range gives the greatest integer, so only its lower end needs care.
    fn floats_to_integers(&mut self, signed: bool, from: Format, to: Format, a: Virtual) -> Virtual {
        let number = if signed { self.without_nans(from, a) } else { self.with_constant(VMAX.of(from), from, a, 0) };
        let truncated = self.apply(vcvt(signed, from, to), [number]);
        if !signed {
            return truncated;
        }
        let limit = self.power_of_two(from, to.lane_bits() - 1);
        let is_beyond = self.compare_floats(Relation::GreaterOrEqual, from, a, limit);
        let greatest = self.repeated(to, u64::MAX >> (65 - to.lane_bits()));
        self.blend(to, is_beyond, greatest, truncated)
    }

    fn power_of_two(&mut self, format: Format, exponent: u32) -> Virtual {
        let (bias, fraction_bits) = if format.is_long() { (1023, 52) } else { (127, 23) };
        self.repeated(format, u64::from(bias + exponent) << fraction_bits)
    }

    fn without_nans(&mut self, format: Format, a: Virtual) -> Virtual {
        let (is_number, zero) = (self.compare_floats(Relation::Ordered, format, a, a), self.repeated(format, 0));
        self.blend(format, is_number, a, zero)
    }

    fn signed_to_float(&mut self, from: Format, to: Format, a: Virtual) -> Virtual {
        let rest = self.repeated(to, 0);
        self.apply(VCVT_FROM_GENERAL.of(to).on(from), [rest, a])
    }

    /// A number with the top bit is halved and doubled again. Its last bit sticks, so that it is rounded only once.
    fn unsigned_long_to_float(&mut self, to: Format, a: Virtual) -> Virtual {
        let (half, last) = (self.apply(SHR.on(I64).byte(1), [a]), self.apply(with_immediate(AND, 1), [a]));
        let (halved, zero) = (self.apply(OR.on(I64), [half, last]), self.integer(0));
        let is_large = self.compare(Direction::Lt, true, I64, a, zero);
        let fitting = self.apply(cmov(is_large).on(I64), [a, halved]);
        let float = self.signed_to_float(I64, to, fitting);
        let top = self.apply(SAR.on(I64).byte(63), [a]);
        let mask = self.apply(VMOVD_FROM_GENERAL.on(I64), [top]);
        let again = self.apply(VPAND.at(to), [float, mask]);
        self.apply(VADD.of(to), [float, again])
    }

    fn float_to_signed(&mut self, from: Format, to: Format, a: Virtual) -> Virtual {
        let truncated = self.apply(VCVTT_TO_GENERAL.of(from).w(to.is_long()), [a]);
        let limit = self.power_of_two(from, to.lane_bits() - 1);
        let (greatest, zero) = (self.integer(i64::MAX >> (64 - to.lane_bits())), self.integer(0));
        self.order(from, a, limit);
        let saturated = self.apply(cmov(Condition::AboveOrEqual).on(to), [truncated, greatest]);
        self.apply(cmov(Condition::Parity).on(to), [saturated, zero])
    }

    /// The upper half of the range converts to just the top bit, and gets its other bits from a second conversion.
    fn float_to_unsigned(&mut self, from: Format, to: Format, a: Virtual) -> Virtual {
        let (positive, lowered) = self.unsigned_ranges(from, to, a);
        let [low, high] = [positive, lowered].map(|x| self.apply(VCVTT_TO_GENERAL.of(from).w(to.is_long()), [x]));
        let is_upper = self.apply(SAR.on(to).byte(to.lane_bits() as u8 - 1), [low]);
        let rest = self.apply(AND.on(to), [high, is_upper]);
        let whole = self.apply(OR.on(to), [low, rest]);
        let (limit, greatest) = (self.power_of_two(from, to.lane_bits()), self.integer(-1));
        self.order(from, positive, limit);
        self.apply(cmov(Condition::AboveOrEqual).on(to), [whole, greatest])
    }

    /// As [`Self::float_to_unsigned`], for a vector of `f32`.
    fn floats_to_unsigned(&mut self, from: Format, to: Format, a: Virtual) -> Virtual {
        let (positive, lowered) = self.unsigned_ranges(from, to, a);
        let [low, high] = [positive, lowered].map(|x| self.apply(VCVTTPS2DQ, [x]));
        let is_upper = self.shift_by(Binary::SShr, to, low, 31);
        let rest = self.apply(VPAND, [high, is_upper]);
        let (whole, limit) = (self.apply(VPOR, [low, rest]), self.power_of_two(from, 32));
        let is_beyond = self.compare_floats(Relation::GreaterOrEqual, from, positive, limit);
        self.apply(VPOR, [whole, is_beyond])
    }

    /// The float with zero for NaN and for negatives, and that less half the range of `to`.
    fn unsigned_ranges(&mut self, from: Format, to: Format, a: Virtual) -> (Virtual, Virtual) {
        let positive = self.with_constant(VMAX.of(from), from, a, 0);
        let middle = self.power_of_two(from, to.lane_bits() - 1);
        (positive, self.apply(VSUB.of(from), [positive, middle]))
    }

    /// Each half becomes the fraction of a power of two. Taking the powers away is exact, and only the sum rounds.
    fn longs_to_floats(&mut self, signed: bool, to: Format, a: Virtual) -> Virtual {
        let (low_power, high_power, bias) = ((1u128 << 52) as f64, (1u128 << 84) as f64, u64::from(signed) << 63);
        let power = self.repeated(to, low_power.to_bits());
        let low = self.blend_words(to, ODD_WORDS, power, a);
        let high = self.shift_by(Binary::UShr, to.view(Ty::I64), a, 32);
        let high = self.with_constant(VPXOR, to, high, high_power.to_bits() | bias >> 32);
        let high = self.with_constant(VSUB.of(to), to, high, (high_power + bias as f64 + low_power).to_bits());
        self.apply(VADD.of(to), [high, low])
    }
}
