//! Identities that hold for every value, NaN, infinities and signed zeros included.

use frit_types::Direction;

use super::Builder;
use crate::{Binary, Cast, Expr, MmaType, Reg, Ty, Unary, eval};

impl Builder<'_> {
    /// Orders the operands of a commutative operation, a constant last.
    pub(super) fn canonical(&self, expr: Expr) -> Expr {
        use Binary::*;
        let rank = |reg: Reg| (self.as_constant(reg).is_some(), reg);
        match expr {
            Expr::Binary(op @ (Add | Mul | Min | Max | UMin | UMax | And | Or | Xor), a, b) if rank(a) > rank(b) => {
                Expr::Binary(op, b, a)
            }
            Expr::Pair(factor, a, b) => Expr::Pair(factor, self.unrounded(factor, a), self.unrounded(factor, b)),
            Expr::Fma(a, b, c) if rank(a) > rank(b) => Expr::Fma(b, a, c),
            Expr::Compare(direction, a, b) if rank(a) > rank(b) => Expr::Compare(direction.swapped(), b, a),
            _ => expr,
        }
    }

    /// What an `F32` was before it was rounded to a factor, if it was.
    fn unrounded(&self, factor: MmaType, x: Reg) -> Reg {
        let exact = |bits: Reg| match (factor, self.definition(bits)?) {
            (MmaType::F16, Expr::Cast(Cast::ToF16, exact)) => Some(exact),
            (MmaType::BF16, Expr::Binary(Binary::Or, a, b)) => {
                [(a, b), (b, a)].into_iter().find_map(|(rounded, sign)| {
                    let Expr::Pair(MmaType::BF16, zero, exact) = self.definition(rounded)? else { return None };
                    let Expr::Binary(Binary::And, source, mask) = self.definition(sign)? else { return None };
                    let is_own = self.definition(source) == Some(Expr::Cast(Cast::Bits, exact))
                        && self.as_constant(mask) == Some(1 << 31);
                    (is_own && self.as_constant(zero) == Some(0)).then_some(exact)
                })
            }
            _ => None,
        };
        match (factor, self.definition(x)) {
            (MmaType::F16, Some(Expr::Cast(Cast::FromF16, bits)))
            | (MmaType::BF16, Some(Expr::Cast(Cast::Bits, bits))) => exact(bits).unwrap_or(x),
            _ => x,
        }
    }

    /// A simpler register with the value of `expr`, if there is one.
    pub(super) fn fold(&mut self, ty: Ty, expr: Expr) -> Option<Reg> {
        if let Some(bits) = self.evaluate(ty, expr) {
            return Some(self.constant(ty, bits));
        }
        match expr {
            Expr::Unary(op @ (Unary::Neg | Unary::Not), a) => match self.definition(a)? {
                Expr::Unary(inner, x) if inner == op => Some(x),
                _ => None,
            },
            Expr::Binary(op, a, b) if ty.is_float() => self.fold_float(ty, op, a, b),
            Expr::Binary(op, a, b) => self.fold_integer(ty, op, a, b),
            Expr::Compare(direction, a, b) if !self.ty(a).is_float() => self.fold_comparison(direction, a, b),
            Expr::Fma(a, b, c) if self.is_float(b, 1.0) => Some(self.binary(Binary::Add, a, c)),
            Expr::Fma(a, b, c) if self.is_float(c, -0.0) => Some(self.binary(Binary::Mul, a, b)),
            Expr::Select(condition, a, b) => self.fold_select(ty, condition, a, b),
            Expr::Cast(_, a) if self.ty(a) == ty => Some(a),
            Expr::Cast(cast, a) => match (cast, self.definition(a)?) {
                (Cast::Signed | Cast::Unsigned, Expr::Binary(Binary::Or, x, y))
                    if (self.ty(a), ty) == (Ty::I64, Ty::I32) =>
                {
                    self.sole_source(x, y, u32::MAX.into()).map(|low| self.cast(cast, ty, low))
                }
                (Cast::Bits, Expr::Cast(Cast::Bits, x)) => Some(x),
                (Cast::ToF16, Expr::Cast(Cast::FromF16, x)) => Some(self.binary_imm(Binary::And, x, 0xffff)),
                (Cast::Signed | Cast::Unsigned, Expr::Cast(Cast::Signed | Cast::Unsigned, x))
                    if (self.ty(x), self.ty(a), ty) == (Ty::I32, Ty::I64, Ty::I32) =>
                {
                    Some(x)
                }
                _ => None,
            },
            _ => None,
        }
    }

    /// How many low bits of an integer are known to be zero.
    pub fn trailing_zeros(&self, reg: Reg) -> u32 {
        self.possible_bits(reg).trailing_zeros()
    }

    pub(super) fn possible_bits(&self, reg: Reg) -> u64 {
        self.definitions[reg].possible
    }

    /// One of two registers, if the other never sets any of `bits`.
    fn sole_source(&self, a: Reg, b: Reg, bits: u64) -> Option<Reg> {
        [(a, b), (b, a)].into_iter().find_map(|(one, other)| (self.possible_bits(other) & bits == 0).then_some(one))
    }

    /// The bits that `expr` may set, where something is known of them.
    pub(super) fn bound_bits(&self, ty: Ty, expr: Expr) -> Option<u64> {
        let bits = |reg| self.possible_bits(reg);
        match expr {
            Expr::Const(value) => Some(value),
            Expr::Thread | Expr::Block => Some(i32::MAX as u64),
            Expr::Cast(Cast::ToF16 | Cast::ToBF16, _) => Some(0xffff),
            Expr::Cast(Cast::Unsigned, a) if (self.ty(a), ty) == (Ty::I32, Ty::I64) => Some(bits(a) & 0xffff_ffff),
            Expr::Binary(Binary::Add | Binary::Sub, a, b) if !ty.is_float() => {
                u64::MAX.checked_shl((bits(a) | bits(b)).trailing_zeros())
            }
            Expr::Binary(Binary::Mul, a, b) if !ty.is_float() => {
                u64::MAX.checked_shl(self.trailing_zeros(a) + self.trailing_zeros(b))
            }
            Expr::Binary(Binary::And, a, b) => Some(bits(a) & bits(b)),
            Expr::Binary(Binary::Or | Binary::Xor, a, b) | Expr::Select(_, a, b) => Some(bits(a) | bits(b)),
            Expr::Binary(op @ (Binary::Shl | Binary::UShr), a, count) => {
                Some(eval::binary(op, self.ty(a), bits(a), self.as_constant(count)?))
            }
            _ => None,
        }
    }

    fn evaluate(&self, ty: Ty, expr: Expr) -> Option<u64> {
        let bits = |reg| self.as_constant(reg);
        Some(match expr {
            // Hardware may differ in the last bit, and a value must not depend on whether it was folded.
            Expr::Unary(Unary::Exp2Approx | Unary::RcpApprox | Unary::RsqrtApprox | Unary::RoundTf32, _) => {
                return None;
            }
            Expr::Unary(op, a) => eval::unary(op, ty, bits(a)?),
            Expr::Binary(op, a, b) => eval::binary(op, ty, bits(a)?, bits(b)?),
            Expr::Compare(direction, a, b) => eval::compare(direction, self.ty(a), bits(a)?, bits(b)?).into(),
            Expr::CompareUnsigned(direction, a, b) => direction.holds(bits(a)?, bits(b)?).into(),
            Expr::Fma(a, b, c) => eval::fma(ty, bits(a)?, bits(b)?, bits(c)?),
            Expr::Pair(factor, a, b) => eval::pair(factor, bits(a)?, bits(b)?),
            Expr::Cast(cast, a) => eval::cast(cast, self.ty(a), ty, bits(a)?),
            Expr::Const(_) | Expr::Thread | Expr::Block | Expr::Select(..) | Expr::Get(_) => return None,
        })
    }

    fn is_float(&self, reg: Reg, value: f64) -> bool {
        self.as_constant(reg) == Some(eval::from_float(self.ty(reg), value))
    }

    fn fold_float(&mut self, ty: Ty, op: Binary, a: Reg, b: Reg) -> Option<Reg> {
        match op {
            Binary::Add if self.is_float(b, -0.0) => Some(a),
            Binary::Sub if self.is_float(b, 0.0) => Some(a),
            Binary::Mul | Binary::Div if self.is_float(b, 1.0) => Some(a),
            Binary::Max if a == b || self.is_float(b, f64::NEG_INFINITY) => Some(a),
            Binary::Min if a == b || self.is_float(b, f64::INFINITY) => Some(a),
            Binary::Div => {
                let divisor = eval::float(ty, self.as_constant(b)?);
                let exact_reciprocal = divisor.to_bits() << 12 == 0 && (1e-30..1e30).contains(&divisor.abs());
                let reciprocal = exact_reciprocal.then(|| self.float(ty, divisor.recip()))?;
                Some(self.binary(Binary::Mul, a, reciprocal))
            }
            _ => None,
        }
    }

    fn fold_integer(&mut self, ty: Ty, op: Binary, a: Reg, b: Reg) -> Option<Reg> {
        use Binary::*;
        if a == b && matches!(op, And | Or | Min | Max | UMin | UMax) {
            return Some(a);
        }
        let (k, ones) = (self.as_constant(b)?, eval::truncate(ty, u64::MAX));
        match (op, self.definition(a)) {
            (Add | Sub | Or | Xor | Shl | UShr | SShr, _) if k == 0 => Some(a),
            (Mul | Div | UDiv, _) if k == 1 => Some(a),
            (Rem | URem, _) if k == 1 => Some(self.int(ty, 0)),
            (Mul | And, _) if k == 0 => Some(b),
            (And, _) if self.possible_bits(a) & !k == 0 => Some(a),
            (Or, _) if k == ones => Some(b),
            // Where lanes make up a vector, the back end must see the quotient to tell that neighbours share it.
            (UDiv | URem, _) if self.target.is_simd() && !k.is_power_of_two() => None,
            (Div | Rem | UDiv | URem, _) if k != 0 => Some(self.divide(op, a, k)),
            (UShr, Some(Expr::Binary(Shl, x, count))) if count == b => {
                Some(self.binary_imm(And, x, eval::binary(UShr, ty, ones, k) as i64))
            }
            (UShr, Some(Expr::Binary(Or, x, y))) => {
                self.sole_source(x, y, eval::binary(Shl, ty, ones, k)).map(|high| self.binary(UShr, high, b))
            }
            (UShr, _) if eval::binary(UShr, ty, self.possible_bits(a), k) == 0 => Some(self.int(ty, 0)),
            (Sub, _) => Some(self.binary_imm(Add, a, k.wrapping_neg() as i64)),
            (Add | Mul | And | Or | Xor, Some(Expr::Binary(inner, x, j))) if inner == op => {
                let both = eval::binary(op, ty, self.as_constant(j)?, k);
                Some(self.binary_imm(op, x, both as i64))
            }
            _ => None,
        }
    }

    fn fold_comparison(&mut self, direction: Direction, a: Reg, b: Reg) -> Option<Reg> {
        if a == b {
            return Some(self.pred(direction.holds(0, 0)));
        }
        // A choice between two constants, compared with a third, is the choice's own condition.
        let Expr::Select(condition, x, y) = self.definition(a)? else { return None };
        [b, x, y].into_iter().try_for_each(|reg| self.as_constant(reg).map(drop))?;
        let (x, y) = (self.compare(direction, x, b), self.compare(direction, y, b));
        Some(self.select(condition, x, y))
    }

    fn fold_select(&mut self, ty: Ty, condition: Reg, a: Reg, b: Reg) -> Option<Reg> {
        match (self.definition(condition), self.definition(a), self.definition(b)) {
            _ if a == b => Some(a),
            (Some(Expr::Const(bits)), ..) => Some(if bits == 0 { b } else { a }),
            (Some(Expr::Unary(Unary::Not, opposite)), ..) => Some(self.select(opposite, b, a)),
            (_, Some(Expr::Select(inner, x, _)), _) if inner == condition => Some(self.select(condition, x, b)),
            (_, _, Some(Expr::Select(inner, _, y))) if inner == condition => Some(self.select(condition, a, y)),
            // Predicates are combined, not selected: no device has an instruction for it.
            _ if ty == Ty::Pred => {
                let opposite = self.unary(Unary::Not, condition);
                Some(match (self.as_constant(a), self.as_constant(b)) {
                    (Some(1), _) => self.binary(Binary::Or, condition, b),
                    (_, Some(1)) => self.binary(Binary::Or, opposite, a),
                    _ => {
                        let (a, b) = (self.binary(Binary::And, condition, a), self.binary(Binary::And, opposite, b));
                        self.binary(Binary::Or, a, b)
                    }
                })
            }
            _ => None,
        }
    }
}
