//! The kernel IR's arithmetic, on scalars and vectors alike. Nothing here traps, since inactive lanes hold anything.

use frit_kernel::{Binary, Cast, Ty, Unary, eval};
use frit_types::Direction;

use super::{Emitter, halves};
use crate::vector::{Comparison, I32, Op, Value};

impl Emitter<'_> {
    pub fn unary(&mut self, op: Unary, a: Value) -> Value {
        match (op, self.b.op(a)) {
            // A branch can absorb a comparison.
            (Unary::Not, Op::Compare(Comparison { direction, signed, operands: [x, y] }))
                if !self.b.ty(x).lane.is_float() =>
            {
                self.b.compare(opposite(direction), signed, x, y)
            }
            _ => self.b.unary(op, a),
        }
    }

    pub fn binary(&mut self, op: Binary, a: Value, b: Value) -> Value {
        use Binary::*;
        let ty = self.b.ty(a).lane;
        match op {
            // The order of NaNs and of zeros takes several instructions, and a bound that is neither needs none.
            Min | Max
                if ty.is_float() && self.b.as_constant(b).is_some_and(|bits| eval::float(ty, bits).abs() > 0.0) =>
            {
                let is_beyond = self.b.compare(if op == Min { Direction::Lt } else { Direction::Gt }, true, b, a);
                self.b.select(is_beyond, b, a)
            }
            Div | Rem | UDiv | URem if !ty.is_float() => self.divide(op, a, b),
            Shl | UShr | SShr => {
                let count = self.b.cast(Cast::Unsigned, ty, b);
                self.b.binary(op, a, count)
            }
            _ => self.b.binary(op, a, b),
        }
    }

    pub fn cast(&mut self, cast: Cast, to: Ty, a: Value) -> Value {
        match (cast, self.machine.isa.converts_f16()) {
            (Cast::ToBF16, _) => halves::round_to_bf16(&mut self.b, a),
            (Cast::ToF16, false) => halves::round_to_f16(&mut self.b, a),
            (Cast::FromF16, false) => halves::widen_f16(&mut self.b, a),
            _ => self.b.cast(cast, to, a),
        }
    }

    fn divide(&mut self, op: Binary, a: Value, b: Value) -> Value {
        let quotient = match (op, self.b.as_constant(b)) {
            (Binary::URem, Some(divisor @ 1..)) => return self.remainder_by(a, divisor),
            (Binary::UDiv, Some(divisor @ 1..)) => self.quotient_by(a, divisor),
            (Binary::UDiv | Binary::URem, _) => {
                let divisor = self.b.binary_imm(Binary::UMax, b, 1);
                self.b.binary(Binary::UDiv, a, divisor)
            }
            _ => {
                // Dividing by 0 or -1 may trap. Those lanes divide the negated dividend by 1.
                let successor = self.b.binary_imm(Binary::Add, b, 1);
                let is_risky = self.b.compare_imm(Direction::Le, false, successor, 1);
                let (negated, one) = (self.b.unary(Unary::Neg, a), self.b.constant_like(b, 1));
                let (dividend, divisor) = (self.b.select(is_risky, negated, a), self.b.select(is_risky, one, b));
                self.b.binary(Binary::Div, dividend, divisor)
            }
        };
        if matches!(op, Binary::Div | Binary::UDiv) {
            return quotient;
        }
        let whole = self.b.binary(Binary::Mul, quotient, b);
        self.b.binary(Binary::Sub, a, whole)
    }

    pub fn remainder_by(&mut self, a: Value, divisor: u64) -> Value {
        if divisor.is_power_of_two() {
            return self.b.binary_imm(Binary::And, a, (divisor - 1) as i64);
        }
        let quotient = self.quotient_by(a, divisor);
        let whole = self.b.binary_imm(Binary::Mul, quotient, divisor as i64);
        self.b.binary(Binary::Sub, a, whole)
    }

    fn quotient_by(&mut self, a: Value, divisor: u64) -> Value {
        let key = (self.b.current_block(), a, divisor);
        let quotient = self.quotients.get(&key).copied().unwrap_or_else(|| self.multiply_by_reciprocal(a, divisor));
        self.quotients.insert(key, quotient);
        quotient
    }

    /// Unsigned division. The reciprocal is rounded up, and precise enough to give every quotient exactly.
    fn multiply_by_reciprocal(&mut self, a: Value, divisor: u64) -> Value {
        let (b, log) = (&mut self.b, divisor.ilog2());
        if divisor.is_power_of_two() {
            return b.binary_imm(Binary::UShr, a, log.into());
        }
        if b.ty(a) == I32 {
            let wide = b.cast(Cast::Unsigned, Ty::I64, a);
            let quotient = b.binary_imm(Binary::UMulHi, wide, (u64::MAX / divisor + 1) as i64);
            return b.cast(Cast::Unsigned, Ty::I32, quotient);
        }
        // The reciprocal needs one bit more than a lane has. Adding the dividend stands for that leading bit.
        let divisor = u128::from(divisor);
        let reciprocal = (((2 << log) - divisor) << b.ty(a).lane.bits()) / divisor + 1;
        let product = b.binary_imm(Binary::UMulHi, a, reciprocal as i64);
        let rest = b.binary(Binary::Sub, a, product);
        let half_rest = b.binary_imm(Binary::UShr, rest, 1);
        let half_sum = b.binary(Binary::Add, half_rest, product);
        b.binary_imm(Binary::UShr, half_sum, log.into())
    }
}

/// The comparison of integers that holds where this one does not.
fn opposite(direction: Direction) -> Direction {
    match direction {
        Direction::Eq => Direction::Ne,
        Direction::Ne => Direction::Eq,
        Direction::Lt => Direction::Ge,
        Direction::Le => Direction::Gt,
        Direction::Gt => Direction::Le,
        Direction::Ge => Direction::Lt,
    }
}
