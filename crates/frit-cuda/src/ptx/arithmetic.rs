//! Pure expressions.

use frit_kernel::{Binary, Cast, Expr, Reg, Ty, Unary, eval};
use frit_types::Direction;

use super::{Class, HOPPER, Operand, Printer, Suffix, emit};

/// The first architecture with `min.NaN`, `max.NaN` and conversion to `bf16`.
const AMPERE: u32 = 80;

impl Printer<'_> {
    pub(super) fn expr(&mut self, ty: Ty, to: Operand, expr: Expr) {
        match expr {
            Expr::Const(bits) => self.copy(ty, to, Operand::Immediate(ty, bits)),
            Expr::Thread => emit!(self, "mov.u32 {to}, %tid.x"),
            Expr::Block => emit!(self, "mov.u32 {to}, %ctaid.x"),
            Expr::Unary(op, a) => self.unary(op, ty, to, self.operand(a)),
            Expr::Binary(op, a, b) => self.binary(op, ty, to, self.operand(a), self.operand(b)),
            Expr::Compare(direction, a, b) => self.compare(direction, 's', to, a, b),
            Expr::CompareUnsigned(direction, a, b) => self.compare(direction, 'u', to, a, b),
            Expr::Fma(a, b, c) => {
                let [a, b, c] = [a, b, c].map(|reg| self.operand(reg));
                emit!(self, "fma.rn.{ty} {to}, {a}, {b}, {c}");
            }
            Expr::Select(condition, a, b) => {
                let [condition, a, b] = [condition, a, b].map(|reg| self.operand(reg));
                emit!(self, "selp.{} {to}, {a}, {b}, {condition}", Suffix(ty, 'b'));
            }
            Expr::Cast(cast, a) => {
                let (from, a) = (self.ty(a), self.register(a));
                self.cast(cast, from, ty, to, a);
            }
            Expr::Pair(mma_type, low, high) => {
                let (low, high) = (self.register(low), self.register(high));
                emit!(self, "cvt.rn.{mma_type}x2.f32 {to}, {high}, {low}");
            }
            Expr::Get(var) => {
                let from = self.var(var);
                self.copy(ty, to, from);
            }
        }
    }

    fn unary(&mut self, op: Unary, ty: Ty, to: Operand, a: Operand) {
        let (name, reading) = match op {
            Unary::Neg => ("neg", 's'),
            Unary::Abs => ("abs", 's'),
            Unary::Not => ("not", 'b'),
            Unary::Popcount => ("popc", 'b'),
            Unary::Clz => ("clz", 'b'),
            Unary::Sqrt => ("sqrt.rn", 'f'),
            Unary::Exp2Approx => ("ex2.approx.ftz", 'f'),
            Unary::RcpApprox => ("rcp.approx.ftz", 'f'),
            Unary::RsqrtApprox => ("rsqrt.approx.ftz", 'f'),
            Unary::RoundTf32 => {
                return emit!(self, "cvt.{}.tf32.f32 {to}, {a}", if self.sm >= HOPPER { "rn" } else { "rna" });
            }
            Unary::Saturate => return emit!(self, "cvt.sat.f32.f32 {to}, {a}"),
            Unary::Floor => return emit!(self, "cvt.rmi.{ty}.{ty} {to}, {a}"),
            Unary::Ceil => return emit!(self, "cvt.rpi.{ty}.{ty} {to}, {a}"),
            Unary::Trunc => return emit!(self, "cvt.rzi.{ty}.{ty} {to}, {a}"),
            Unary::RoundEven => return emit!(self, "cvt.rni.{ty}.{ty} {to}, {a}"),
        };
        if matches!(op, Unary::Popcount | Unary::Clz) && ty == Ty::I64 {
            let count = self.fresh(Class::B32);
            emit!(self, "{name}.b64 {count}, {a}");
            emit!(self, "cvt.u64.u32 {to}, {count}");
        } else {
            emit!(self, "{name}.{} {to}, {a}", Suffix(ty, reading));
        }
    }

    fn binary(&mut self, op: Binary, ty: Ty, to: Operand, a: Operand, b: Operand) {
        use Binary::*;
        let (name, reading) = match op {
            Min | Max if ty == Ty::F32 && self.sm >= AMPERE => return emit!(self, "{op}.NaN.f32 {to}, {a}, {b}"),
            Min | Max if ty.is_float() => {
                let (number, unordered) = (self.fresh(ty), self.fresh(Class::Pred));
                let nan = Operand::Immediate(ty, eval::from_float(ty, f64::NAN));
                emit!(self, "{op}.{ty} {number}, {a}, {b}");
                emit!(self, "setp.nan.{ty} {unordered}, {a}, {b}");
                return emit!(self, "selp.{ty} {to}, {nan}, {number}, {unordered}");
            }
            _ if ty.is_float() => return emit!(self, "{op}.rn.{ty} {to}, {a}, {b}"),
            Add | Sub | Div | Rem | Min | Max => (op.name(), 's'),
            And | Or | Xor | Shl => (op.name(), 'b'),
            Mul => ("mul.lo", 's'),
            UMulHi => ("mul.hi", 'u'),
            UDiv => ("div", 'u'),
            URem => ("rem", 'u'),
            UMin => ("min", 'u'),
            UMax => ("max", 'u'),
            UShr => ("shr", 'u'),
            SShr => ("shr", 's'),
        };
        emit!(self, "{name}.{} {to}, {a}, {b}", Suffix(ty, reading));
    }

    fn compare(&mut self, direction: Direction, reading: char, to: Operand, a: Reg, b: Reg) {
        let (ty, a, b) = (self.ty(a), self.operand(a), self.operand(b));
        let name = if direction == Direction::Ne && ty.is_float() { "neu" } else { direction.name() };
        emit!(self, "setp.{name}.{} {to}, {a}, {b}", Suffix(ty, reading));
    }

    fn cast(&mut self, cast: Cast, from: Ty, ty: Ty, to: Operand, a: Operand) {
        match cast {
            Cast::Bits => emit!(self, "mov.b{} {to}, {a}", ty.bits()),
            Cast::Signed => self.convert('s', from, ty, to, a),
            Cast::Unsigned => self.convert('u', from, ty, to, a),
            Cast::ToBF16 if self.sm < AMPERE => self.round_to_bf16(to, a),
            // The hardware makes every NaN positive, so the sign is put back.
            Cast::ToBF16 => {
                let (rounded, signed) = (self.fresh(Ty::F32), self.fresh(Ty::F32));
                emit!(self, "cvt.rn.bf16x2.f32 {rounded}, {a}, 0f00000000");
                emit!(self, "copysign.f32 {signed}, {a}, {rounded}");
                emit!(self, "shr.b32 {to}, {signed}, 16");
            }
            Cast::ToF16 => {
                let (half, rounded, sign) = (self.fresh(Class::B16), self.fresh(Ty::I32), self.fresh(Ty::I32));
                emit!(self, "cvt.rn.f16.f32 {half}, {a}");
                emit!(self, "cvt.u32.u16 {rounded}, {half}");
                emit!(self, "shr.b32 {sign}, {a}, 16");
                emit!(self, "and.b32 {sign}, {sign}, 0x8000");
                emit!(self, "or.b32 {to}, {rounded}, {sign}");
            }
            Cast::FromF16 => {
                let (half, wide, sign) = (self.fresh(Class::B16), self.fresh(Ty::F32), self.fresh(Ty::I32));
                emit!(self, "cvt.u16.u32 {half}, {a}");
                emit!(self, "cvt.f32.f16 {wide}, {half}");
                emit!(self, "shl.b32 {sign}, {a}, 16");
                emit!(self, "copysign.f32 {to}, {sign}, {wide}");
            }
        }
    }

    fn convert(&mut self, reading: char, from: Ty, ty: Ty, to: Operand, a: Operand) {
        let rounding = match (from, ty) {
            (Ty::F32, Ty::F64) | (Ty::I32, Ty::I64) | (Ty::I64, Ty::I32) => "",
            (_, Ty::F32 | Ty::F64) => ".rn",
            _ => ".rzi",
        };
        let (source, result) = (Suffix(from, reading), Suffix(ty, reading));
        // The hardware turns NaN into 0 only when both sides have 32 bits.
        if from.is_float() && !ty.is_float() && from.bits().max(ty.bits()) == 64 {
            let (number, is_nan) = (self.fresh(ty), self.fresh(Class::Pred));
            emit!(self, "cvt.rzi.{result}.{source} {number}, {a}");
            emit!(self, "setp.nan.{source} {is_nan}, {a}, {a}");
            emit!(self, "selp.{result} {to}, 0, {number}, {is_nan}");
        } else {
            emit!(self, "cvt{rounding}.{result}.{source} {to}, {a}");
        }
    }

    /// Adds just under half a unit in the last place that is kept, or exactly half if that place is odd.
    fn round_to_bf16(&mut self, to: Operand, a: Operand) {
        let (sum, nan, is_nan) = (self.fresh(Class::B32), self.fresh(Class::B32), self.fresh(Class::Pred));
        emit!(self, "bfe.u32 {sum}, {a}, 16, 1");
        emit!(self, "add.u32 {sum}, {sum}, 0x7fff");
        emit!(self, "add.u32 {sum}, {sum}, {a}");
        emit!(self, "shr.u32 {sum}, {sum}, 16");
        emit!(self, "setp.nan.f32 {is_nan}, {a}, {a}");
        emit!(self, "shr.u32 {nan}, {a}, 16");
        emit!(self, "or.b32 {nan}, {nan}, 0x40");
        emit!(self, "selp.b32 {to}, {nan}, {sum}, {is_nan}");
    }
}
