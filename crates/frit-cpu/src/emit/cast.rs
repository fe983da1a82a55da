//! Conversions between types.

use cranelift_codegen::ir::types::{F32X4, F64, F64X2, I32X4, I64X2};
use cranelift_codegen::ir::{InstBuilder, Type, Value};
use frit_kernel::{Cast, Ty};
use frit_types::Direction;

use super::clif::{Clif, Parts};

const F32_INFINITY: u64 = 0x7f80_0000;
/// The bits of 2^-14, the least normal `f16`, as an `f32`.
const LEAST_NORMAL_F16: u64 = 113 << 23;
/// The difference between the exponent biases of `f32` and `f16`, in place.
const REBIAS: i64 = 112 << 23;

impl Clif<'_> {
    pub fn cast_parts(&mut self, cast: Cast, from: Ty, to: Ty, parts: &[Value]) -> Parts {
        if let Some(converted) = self.is_wide().then(|| self.cast_wide(cast, from, to, parts)).flatten() {
            return converted;
        }
        let (signed, width) = (cast == Cast::Signed, self.width);
        // No vector instruction turns a 64-bit float into a 64-bit integer.
        let is_vectorised = from != Ty::F64 || cast == Cast::Bits;
        match (from, to) {
            (Ty::I32, Ty::I64) => {
                let widen = |&part: &Value| match signed {
                    true => [self.ins().swiden_low(part), self.ins().swiden_high(part)],
                    false => [self.ins().uwiden_low(part), self.ins().uwiden_high(part)],
                };
                parts.iter().flat_map(widen).collect()
            }
            (Ty::I64, Ty::I32) => self.narrow(parts),
            (Ty::I32 | Ty::F32, Ty::F64) => {
                let widen = |&part: &Value| {
                    let high = self.pick(width.vector_type(from), [part; 2], 4, &[2, 3, 2, 3]);
                    [part, high].map(|half| self.low_half_to_f64(signed, half))
                };
                parts.iter().flat_map(widen).collect()
            }
            (Ty::F64, Ty::F32 | Ty::I32) if signed => {
                let narrow = |pair: &[Value]| {
                    let halves = [pair[0], pair[1]].map(|part| self.f64_to_low_half(to, part));
                    self.pick(width.vector_type(to), halves, 8, &[0, 2])
                };
                parts.chunks(2).map(narrow).collect()
            }
            _ if from.bits() == to.bits() && is_vectorised => {
                parts.iter().map(|&part| self.cast(cast, width.vector_type(to), part)).collect()
            }
            _ => {
                let (lane_type, lanes) =
                    (width.vector_type(to).lane_type(), width.vector_type(to).lane_count() as usize);
                let convert = |part| {
                    self.assemble(lanes, |this, lane| {
                        let value = this.lane(parts, part * lanes + lane);
                        this.cast(cast, lane_type, value)
                    })
                };
                (0..width.part_count(to)).map(convert).collect()
            }
        }
    }

    /// Converts a scalar, or a vector to one with as many lanes.
    pub fn cast(&mut self, cast: Cast, to: Type, a: Value) -> Value {
        let (from, signed) = (self.ty(a), cast == Cast::Signed);
        match (cast, from.lane_type().is_float(), to.lane_type().is_float()) {
            (Cast::Bits, ..) => self.bitcast(to, a),
            (Cast::ToF16, ..) => self.round_to_f16(a),
            (Cast::ToBF16, ..) => self.round_to_bf16(a),
            (Cast::FromF16, ..) => self.widen_f16(to, a),
            _ if from == to => a,
            (_, true, true) if to.lane_type() == F64 => self.ins().fpromote(to, a),
            (_, true, true) => self.ins().fdemote(to, a),
            (_, true, false) if signed => self.ins().fcvt_to_sint_sat(to, a),
            (_, true, false) => self.ins().fcvt_to_uint_sat(to, a),
            (_, false, true) if signed => self.ins().fcvt_from_sint(to, a),
            (_, false, true) => self.ins().fcvt_from_uint(to, a),
            _ if to.bits() < from.bits() => self.ins().ireduce(to, a),
            _ if signed => self.ins().sextend(to, a),
            _ => self.ins().uextend(to, a),
        }
    }

    fn low_half_to_f64(&mut self, signed: bool, a: Value) -> Value {
        if self.ty(a) == F32X4 {
            self.ins().fvpromote_low(a)
        } else if signed {
            let wide = self.ins().swiden_low(a);
            self.ins().fcvt_from_sint(F64X2, wide)
        } else {
            let wide = self.ins().uwiden_low(a);
            self.ins().fcvt_from_uint(F64X2, wide)
        }
    }

    fn f64_to_low_half(&mut self, to: Ty, a: Value) -> Value {
        if to == Ty::F32 {
            return self.ins().fvdemote(a);
        }
        // Cranelift has vector instructions for these two only as a pair.
        let (wide, zero) = (self.ins().fcvt_to_sint_sat(I64X2, a), self.constant(I64X2, 0));
        let narrow = self.ins().snarrow(wide, zero);
        self.bitcast(I32X4, narrow)
    }

    /// Drops `count` low bits, rounding to nearest even, after adding `bias`.
    fn round_off(&mut self, bits: Value, count: u32, bias: i64) -> Value {
        let kept = self.shift_right(bits, count);
        let odd = self.and_constant(kept, 1);
        let almost = self.add_constant(bits, bias + (1 << (count - 1)) - 1);
        let carried = self.ins().iadd(almost, odd);
        self.shift_right(carried, count)
    }

    fn round_to_bf16(&mut self, a: Value) -> Value {
        let bits = self.bitcast(self.ty(a).as_int(), a);
        let rounded = self.round_off(bits, 16, 0);
        let (high, quiet) = (self.shift_right(bits, 16), self.constant_like(bits, 0x40));
        let nan = self.ins().bor(high, quiet);
        let is_nan = self.compare(Direction::Ne, true, a, a);
        self.choose(is_nan, nan, rounded)
    }

    fn round_to_f16(&mut self, a: Value) -> Value {
        let (float, int) = (self.ty(a), self.ty(a).as_int());
        let bits = self.bitcast(int, a);
        let magnitude = self.and_constant(bits, 0x7fff_ffff);

        let (rounded, infinity) = (self.round_off(magnitude, 13, -REBIAS), self.constant(int, 0x7c00));
        let normal = self.ins().umin(rounded, infinity);

        // The last place of 0.5 is that of a subnormal `f16`, so the adder does the rounding.
        let half = 0.5f32.to_bits();
        let (absolute, addend) = (self.bitcast(float, magnitude), self.constant(float, half.into()));
        let sum = self.ins().fadd(absolute, addend);
        let sum = self.bitcast(int, sum);
        let subnormal = self.add_constant(sum, -i64::from(half));

        let is_subnormal = self.compare_with(Direction::Lt, true, magnitude, LEAST_NORMAL_F16);
        let number = self.choose(is_subnormal, subnormal, normal);
        let is_nan = self.compare_with(Direction::Gt, true, magnitude, F32_INFINITY);
        let (fraction, quiet) = (self.shift_right(magnitude, 13), self.constant(int, 0x7e00));
        let payload = self.and_constant(fraction, 0x3ff);
        let nan = self.ins().bor(quiet, payload);
        let unsigned = self.choose(is_nan, nan, number);
        let high = self.shift_right(bits, 16);
        let sign = self.and_constant(high, 0x8000);
        self.ins().bor(unsigned, sign)
    }

    fn widen_f16(&mut self, float: Type, a: Value) -> Value {
        let magnitude = self.and_constant(a, 0x7fff);
        let placed = self.shift_left(magnitude, 13);
        let (normal, special) = (self.add_constant(placed, REBIAS), self.add_constant(placed, 2 * REBIAS));

        // A subnormal is given a leading one, which is then subtracted.
        let raised = self.add_constant(placed, LEAST_NORMAL_F16 as i64);
        let (raised, leading) = (self.bitcast(float, raised), self.constant(float, LEAST_NORMAL_F16));
        let subnormal = self.ins().fsub(raised, leading);
        let subnormal = self.bitcast(float.as_int(), subnormal);

        let is_subnormal = self.compare_with(Direction::Lt, true, magnitude, 0x400);
        let number = self.choose(is_subnormal, subnormal, normal);
        let is_special = self.compare_with(Direction::Gt, true, magnitude, 0x7bff);
        let unsigned = self.choose(is_special, special, number);
        let sign = self.and_constant(a, 0x8000);
        let sign = self.shift_left(sign, 16);
        let bits = self.ins().bor(unsigned, sign);
        self.bitcast(float, bits)
    }
}
