//! Arithmetic on one scalar or one vector. Nothing here traps, since inactive lanes hold arbitrary values.

use cranelift_codegen::ir::condcodes::{CondCode, FloatCC, IntCC};
use cranelift_codegen::ir::types::{I8, I32, I32X4, I32X8, I64};
use cranelift_codegen::ir::{InstBuilder, InstructionData, Value};
use frit_kernel::{Binary, Ty, Unary, eval};
use frit_types::Direction;

use super::Intrinsic;
use super::clif::Clif;

impl Clif<'_> {
    pub fn unary(&mut self, op: Unary, a: Value) -> Value {
        let ty = self.ty(a);
        match op {
            Unary::Neg if ty.lane_type().is_float() => self.ins().fneg(a),
            Unary::Neg => self.ins().ineg(a),
            Unary::Not if ty == I8 => self.negate(a),
            Unary::Not => self.ins().bnot(a),
            Unary::Popcount => self.lane_by_lane([a], |this, [a]| this.ins().popcnt(a)),
            Unary::Clz => self.lane_by_lane([a], |this, [a]| this.ins().clz(a)),
            Unary::Abs => self.ins().fabs(a),
            Unary::Sqrt => self.ins().sqrt(a),
            Unary::Floor => self.ins().floor(a),
            Unary::Ceil => self.ins().ceil(a),
            Unary::Trunc => self.ins().trunc(a),
            Unary::RoundEven => self.ins().nearest(a),
            Unary::Exp2Approx | Unary::RcpApprox | Unary::RsqrtApprox | Unary::Saturate | Unary::RoundTf32 => {
                unreachable!("the CPU's target has no special functions")
            }
        }
    }

    /// `constant` is the value of all lanes of `b`, where that is known. A vector may be shifted by a scalar.
    pub fn binary(&mut self, op: Binary, ty: Ty, a: Value, b: Value, constant: Option<u64>) -> Value {
        use Binary::*;
        match op {
            Add if ty.is_float() => self.ins().fadd(a, b),
            Sub if ty.is_float() => self.ins().fsub(a, b),
            Mul if ty.is_float() => self.ins().fmul(a, b),
            Div if ty.is_float() => self.ins().fdiv(a, b),
            Min | Max if ty.is_float() => self.float_extreme(op == Min, ty, a, b, constant),
            Add => self.add(a, b),
            Sub => self.ins().isub(a, b),
            Mul => match constant {
                Some(factor) => self.multiply_by(a, factor),
                None => self.ins().imul(a, b),
            },
            Div | Rem | UDiv | URem => self.divide(op, ty, a, b, constant),
            Min => self.ins().smin(a, b),
            Max => self.ins().smax(a, b),
            UMin => self.ins().umin(a, b),
            UMax => self.ins().umax(a, b),
            UMulHi => self.multiply_high(a, b),
            And => self.ins().band(a, b),
            Or => self.ins().bor(a, b),
            Xor => self.ins().bxor(a, b),
            Shl => self.ins().ishl(a, b),
            UShr => self.ins().ushr(a, b),
            SShr => self.ins().sshr(a, b),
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
            self.ins().fcmp(float, a, b)
        } else {
            self.ins().icmp(if signed { int } else { int.unsigned() }, a, b)
        }
    }

    /// The opposite of a scalar condition, as a comparison that a branch can absorb.
    pub fn negate(&mut self, condition: Value) -> Value {
        match self.definition(condition) {
            Some(InstructionData::IntCompare { cond, args: [a, b], .. }) => self.ins().icmp(cond.complement(), a, b),
            _ => self.compare_with(Direction::Eq, false, condition, 0),
        }
    }

    pub fn compare_with(&mut self, direction: Direction, signed: bool, a: Value, bits: u64) -> Value {
        let b = self.constant_like(a, bits);
        self.compare(direction, signed, a, b)
    }

    /// Cranelift's own `fmin` and `fmax` of vectors take about twice as many instructions as this.
    fn float_extreme(&mut self, is_min: bool, ty: Ty, a: Value, b: Value, constant: Option<u64>) -> Value {
        if constant.is_some_and(|bits| eval::float(ty, bits).abs() > 0.0) {
            return self.first_if_beyond(is_min, b, a);
        }
        if !self.ty(a).is_vector() && !self.is_wide() {
            return if is_min { self.ins().fmin(a, b) } else { self.ins().fmax(a, b) };
        }
        // The two orders differ only for NaNs and for zeros of opposite signs.
        let (x, y) = (self.first_if_beyond(is_min, a, b), self.first_if_beyond(is_min, b, a));
        let ordered = if is_min { self.ins().bor(x, y) } else { self.ins().band(x, y) };
        let is_nan = self.ins().fcmp(FloatCC::Unordered, a, b);
        let nan = self.constant_like(a, eval::from_float(ty, f64::NAN));
        self.choose(is_nan, nan, ordered)
    }

    /// `a` if it is less (or greater) than `b`, and else `b`, in a shape that becomes one instruction.
    fn first_if_beyond(&mut self, is_min: bool, a: Value, b: Value) -> Value {
        if self.is_wide() {
            let intrinsic = if is_min { Intrinsic::FirstIfLess } else { Intrinsic::FirstIfGreater };
            return self.intrinsic(intrinsic, self.ty(a), &[a, b]);
        }
        let (less, greater) = if is_min { (a, b) } else { (b, a) };
        let beyond = self.ins().fcmp(FloatCC::LessThan, less, greater);
        let ty = self.ty(a);
        if !ty.is_vector() {
            return self.ins().select(beyond, a, b);
        }
        let beyond = self.bitcast(ty, beyond);
        self.ins().bitselect(beyond, a, b)
    }

    pub fn multiply_by(&mut self, a: Value, factor: u64) -> Value {
        match factor {
            1 => a,
            _ if factor.is_power_of_two() => self.shift_left(a, factor.ilog2()),
            _ => {
                let factor = self.constant_like(a, factor);
                self.ins().imul(a, factor)
            }
        }
    }

    fn multiply_high(&mut self, a: Value, b: Value) -> Value {
        if self.ty(a) == I32X8 {
            return self.ins().umulhi(a, b);
        }
        if self.ty(a) != I32X4 {
            return self.lane_by_lane([a, b], |this, [a, b]| this.ins().umulhi(a, b));
        }
        let low = [a, b].map(|value| self.ins().uwiden_low(value));
        let high = [a, b].map(|value| self.ins().uwiden_high(value));
        let products = [low, high].map(|[a, b]| self.ins().imul(a, b));
        self.pick(I32X4, products, 4, &[1, 3, 5, 7])
    }

    fn divide(&mut self, op: Binary, ty: Ty, a: Value, b: Value, constant: Option<u64>) -> Value {
        let signed = matches!(op, Binary::Div | Binary::Rem);
        let quotient = match constant {
            Some(divisor @ 1..) if !signed => self.quotient_by(a, divisor),
            _ if signed => {
                // Dividing by 0 or -1 may trap. Those lanes divide the negated dividend by 1.
                let successor = self.add_constant(b, 1);
                let is_risky = self.compare_with(Direction::Le, false, successor, 1);
                let (negated, one) = (self.ins().ineg(a), self.constant_like(b, 1));
                let operands = [self.choose(is_risky, negated, a), self.choose(is_risky, one, b)];
                self.lane_by_lane(operands, |this, [a, b]| this.ins().sdiv(a, b))
            }
            _ => {
                let one = self.constant_like(b, 1);
                let divisor = self.ins().umax(b, one);
                self.lane_by_lane([a, divisor], |this, [a, b]| this.ins().udiv(a, b))
            }
        };
        if matches!(op, Binary::Div | Binary::UDiv) {
            return quotient;
        }
        let whole = self.binary(Binary::Mul, ty, quotient, b, constant);
        self.ins().isub(a, whole)
    }

    pub fn remainder_by(&mut self, a: Value, divisor: u64) -> Value {
        if divisor.is_power_of_two() {
            return self.and_constant(a, divisor - 1);
        }
        let quotient = self.quotient_by(a, divisor);
        let whole = self.multiply_by(quotient, divisor);
        self.ins().isub(a, whole)
    }

    fn quotient_by(&mut self, a: Value, divisor: u64) -> Value {
        let key = (self.current_block(), a, divisor);
        let quotient = self.quotients.get(&key).copied().unwrap_or_else(|| self.multiply_by_reciprocal(a, divisor));
        self.quotients.insert(key, quotient);
        quotient
    }

    /// Unsigned division. The reciprocal is rounded up, and precise enough to give every quotient exactly.
    fn multiply_by_reciprocal(&mut self, a: Value, divisor: u64) -> Value {
        if divisor.is_power_of_two() {
            return self.shift_right(a, divisor.ilog2());
        }
        if self.ty(a) == I32 {
            let (wide, reciprocal) = (self.ins().uextend(I64, a), self.constant(I64, u64::MAX / divisor + 1));
            let quotient = self.ins().umulhi(wide, reciprocal);
            return self.ins().ireduce(I32, quotient);
        }
        // The reciprocal needs one bit more than a lane has. Adding the dividend stands for that leading bit.
        let (log, divisor) = (divisor.ilog2(), u128::from(divisor));
        let reciprocal = (((2 << log) - divisor) << self.ty(a).lane_bits()) / divisor + 1;
        let reciprocal = self.constant_like(a, reciprocal as u64);
        let product = self.multiply_high(a, reciprocal);
        let rest = self.ins().isub(a, product);
        let half_rest = self.shift_right(rest, 1);
        let half_sum = self.ins().iadd(half_rest, product);
        self.shift_right(half_sum, log)
    }
}
