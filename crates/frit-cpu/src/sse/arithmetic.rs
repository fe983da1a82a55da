//! Arithmetic and conversions, of one scalar or one part.

use cranelift_codegen::ir::condcodes::{FloatCC, IntCC};
use cranelift_codegen::ir::types::{F32X4, F64, F64X2, I8, I32, I32X4, I64X2};
use cranelift_codegen::ir::{InstBuilder, Type, Value};
use frit_kernel::{Binary, Cast, Ty, Unary};
use frit_types::Direction;

use super::lower::{Lowering, Parts, part_type};
use crate::vector::{self, Op};

impl Lowering<'_> {
    pub fn unary(&mut self, op: Unary, a: Value) -> Value {
        let ty = self.ty(a);
        match op {
            Unary::Neg if ty.lane_type().is_float() => self.cursor.ins().fneg(a),
            Unary::Neg => self.cursor.ins().ineg(a),
            Unary::Not if ty == I8 => {
                let zero = self.integer(I8, 0);
                self.compare(Direction::Eq, false, a, zero)
            }
            Unary::Not => self.cursor.ins().bnot(a),
            Unary::Popcount => self.lane_by_lane([a], |this, [a]| this.cursor.ins().popcnt(a)),
            Unary::Clz => self.lane_by_lane([a], |this, [a]| this.cursor.ins().clz(a)),
            Unary::Abs => self.cursor.ins().fabs(a),
            Unary::Sqrt => self.cursor.ins().sqrt(a),
            Unary::Floor => self.cursor.ins().floor(a),
            Unary::Ceil => self.cursor.ins().ceil(a),
            Unary::Trunc => self.cursor.ins().trunc(a),
            Unary::RoundEven => self.cursor.ins().nearest(a),
            _ => unreachable!("the vector IR has no {op}"),
        }
    }

    /// Cranelift shifts a vector only by a scalar.
    pub fn binary_parts(&mut self, op: Binary, a: vector::Value, b: vector::Value) -> Parts {
        if !matches!(op, Binary::Shl | Binary::UShr | Binary::SShr) {
            return self.map([a, b], |this, [a, b]| this.binary(op, a, b));
        }
        let count = match self.source.op(b) {
            Op::Constant(count) => self.integer(I32, count as u32 as u64),
            Op::Splat(count) => self.parts[count][0],
            _ => return self.map([a, b], |this, parts| this.lane_by_lane(parts, |this, [a, b]| this.binary(op, a, b))),
        };
        self.map([a], |this, [a]| this.binary(op, a, count))
    }

    fn binary(&mut self, op: Binary, a: Value, b: Value) -> Value {
        use Binary::*;
        let (ty, is_float) = (self.ty(a), self.ty(a).lane_type().is_float());
        let ins = self.cursor.ins();
        match op {
            Add if is_float => ins.fadd(a, b),
            Sub if is_float => ins.fsub(a, b),
            Mul if is_float => ins.fmul(a, b),
            Div if is_float => ins.fdiv(a, b),
            Min if is_float => ins.fmin(a, b),
            Max if is_float => ins.fmax(a, b),
            Add => ins.iadd(a, b),
            Sub => ins.isub(a, b),
            Mul => ins.imul(a, b),
            Div => self.lane_by_lane([a, b], |this, [a, b]| this.cursor.ins().sdiv(a, b)),
            UDiv => self.lane_by_lane([a, b], |this, [a, b]| this.cursor.ins().udiv(a, b)),
            Min => ins.smin(a, b),
            Max => ins.smax(a, b),
            UMin => ins.umin(a, b),
            UMax => ins.umax(a, b),
            UMulHi if ty == I32X4 => {
                let low = [a, b].map(|value| self.cursor.ins().uwiden_low(value));
                let high = [a, b].map(|value| self.cursor.ins().uwiden_high(value));
                let products = [low, high].map(|[a, b]| self.cursor.ins().imul(a, b));
                self.pick(I32X4, products, 4, &[1, 3, 5, 7])
            }
            UMulHi => self.lane_by_lane([a, b], |this, [a, b]| this.cursor.ins().umulhi(a, b)),
            And => ins.band(a, b),
            Or => ins.bor(a, b),
            Xor => ins.bxor(a, b),
            Shl => ins.ishl(a, b),
            UShr => ins.ushr(a, b),
            SShr => ins.sshr(a, b),
            Rem | URem => unreachable!("the vector IR has no {op}"),
        }
    }

    /// Gives a scalar condition, or a mask with lanes as wide as the operands'.
    pub fn compare(&mut self, direction: Direction, signed: bool, a: Value, b: Value) -> Value {
        let (float, int) = match direction {
            Direction::Eq => (FloatCC::Equal, IntCC::Equal),
            Direction::Ne => (FloatCC::NotEqual, IntCC::NotEqual),
            Direction::Lt => (FloatCC::LessThan, IntCC::SignedLessThan),
            Direction::Le => (FloatCC::LessThanOrEqual, IntCC::SignedLessThanOrEqual),
            Direction::Gt => (FloatCC::GreaterThan, IntCC::SignedGreaterThan),
            Direction::Ge => (FloatCC::GreaterThanOrEqual, IntCC::SignedGreaterThanOrEqual),
        };
        if self.ty(a).lane_type().is_float() {
            self.cursor.ins().fcmp(float, a, b)
        } else {
            self.cursor.ins().icmp(if signed { int } else { int.unsigned() }, a, b)
        }
    }

    fn lane_by_lane<const N: usize>(&mut self, args: [Value; N], op: impl Fn(&mut Self, [Value; N]) -> Value) -> Value {
        let ty = self.ty(args[0]);
        if !ty.is_vector() {
            return op(self, args);
        }
        self.assemble(ty, |this, lane| {
            let scalars = args.map(|arg| this.cursor.ins().extractlane(arg, lane as u8));
            Some(op(this, scalars))
        })
    }

    pub fn cast_parts(&mut self, cast: Cast, a: vector::Value, to: vector::Type) -> Parts {
        let (from, parts, signed) = (self.source.ty(a), self.parts[a].clone(), cast == Cast::Signed);
        // No vector instruction turns a 64-bit float into a 64-bit integer.
        let is_in_place = from.lane.bits() == to.lane.bits() && (from.lane != Ty::F64 || cast == Cast::Bits);
        match (from.lane, to.lane) {
            _ if is_in_place || !to.is_vector => self.map([a], |this, [a]| this.cast(cast, part_type(to), a)),
            (Ty::I32, Ty::I64) => {
                let widen = |part| match signed {
                    true => [self.cursor.ins().swiden_low(part), self.cursor.ins().swiden_high(part)],
                    false => [self.cursor.ins().uwiden_low(part), self.cursor.ins().uwiden_high(part)],
                };
                parts.into_iter().flat_map(widen).collect()
            }
            (Ty::I64, Ty::I32) => self.narrow(&parts),
            (Ty::I32 | Ty::F32, Ty::F64) => {
                let widen = |part| {
                    let high = self.pick(part_type(from), [part; 2], 4, &[2, 3, 2, 3]);
                    [part, high].map(|half| self.low_half_to_f64(signed, half))
                };
                parts.into_iter().flat_map(widen).collect()
            }
            (Ty::F64, Ty::F32 | Ty::I32) if signed => {
                let narrow = |pair: &[Value]| {
                    let halves = [pair[0], pair[1]].map(|part| self.f64_to_low_half(to.lane, part));
                    self.pick(part_type(to), halves, 8, &[0, 2])
                };
                parts.chunks(2).map(narrow).collect()
            }
            _ => self.assemble_all(to, |this, lane| {
                let value = this.lane(a, lane);
                this.cast(cast, part_type(to).lane_type(), value)
            }),
        }
    }

    /// Converts a scalar, or a part to one with as many lanes.
    fn cast(&mut self, cast: Cast, to: Type, a: Value) -> Value {
        if cast == Cast::Bits {
            return self.bitcast(to, a);
        }
        let (from, signed, ins) = (self.ty(a), cast == Cast::Signed, self.cursor.ins());
        match (from.lane_type().is_float(), to.lane_type().is_float()) {
            (true, true) if to == F64 => ins.fpromote(to, a),
            (true, true) => ins.fdemote(to, a),
            (true, false) if signed => ins.fcvt_to_sint_sat(to, a),
            (true, false) => ins.fcvt_to_uint_sat(to, a),
            (false, true) if signed => ins.fcvt_from_sint(to, a),
            (false, true) => ins.fcvt_from_uint(to, a),
            _ if to.bits() < from.bits() => ins.ireduce(to, a),
            _ if signed => ins.sextend(to, a),
            _ => ins.uextend(to, a),
        }
    }

    fn low_half_to_f64(&mut self, signed: bool, a: Value) -> Value {
        if self.ty(a) == F32X4 {
            self.cursor.ins().fvpromote_low(a)
        } else if signed {
            let wide = self.cursor.ins().swiden_low(a);
            self.cursor.ins().fcvt_from_sint(F64X2, wide)
        } else {
            let wide = self.cursor.ins().uwiden_low(a);
            self.cursor.ins().fcvt_from_uint(F64X2, wide)
        }
    }

    fn f64_to_low_half(&mut self, to: Ty, a: Value) -> Value {
        if to == Ty::F32 {
            return self.cursor.ins().fvdemote(a);
        }
        // Cranelift has vector instructions for these two only as a pair.
        let wide = self.cursor.ins().fcvt_to_sint_sat(I64X2, a);
        let zero = self.constant(vector::Type::vector(Ty::I64), &[0; 2]);
        let narrow = self.cursor.ins().snarrow(wide, zero);
        self.bitcast(I32X4, narrow)
    }
}
