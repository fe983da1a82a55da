//! Arithmetic on general registers, and everything that goes through the flags.

use cranelift_codegen::ir::condcodes::{CondCode, FloatCC, IntCC};
use cranelift_codegen::ir::types::{I32, I64};
use cranelift_codegen::ir::{InstructionData, Opcode, Type, Value};

use super::Selector;
use crate::avx::opcodes::*;
use crate::avx::program::Operand::{Absent, Register};
use crate::avx::program::Virtual;

impl Selector<'_> {
    pub fn scalar(&mut self, opcode: Opcode, ty: Type, operands: &[Virtual]) -> Virtual {
        let (a, b) = (operands[0], operands[operands.len() - 1]);
        let mut extreme = |first_if: IntCC| {
            let condition = self.compare(first_if, ty, a, b);
            self.apply(cmov(condition).on(ty), [b, a])
        };
        match opcode {
            Opcode::Smin => extreme(IntCC::SignedLessThan),
            Opcode::Smax => extreme(IntCC::SignedGreaterThan),
            Opcode::Umin => extreme(IntCC::UnsignedLessThan),
            Opcode::Umax => extreme(IntCC::UnsignedGreaterThan),
            Opcode::Isub => self.arithmetic(SUB, ty, a, b),
            Opcode::Band => self.arithmetic(AND, ty, a, b),
            Opcode::Bor => self.arithmetic(OR, ty, a, b),
            Opcode::Bxor => self.arithmetic(XOR, ty, a, b),
            Opcode::Imul => match self.immediate(ty, b) {
                Some(factor) => self.apply(IMUL_IMMEDIATE.on(ty).immediate(Immediate::Word(factor)), [a]),
                None => self.apply(IMUL.on(ty), [a, b]),
            },
            Opcode::Umulhi => self.apply(MUL.on(ty), [a, b]),
            Opcode::Udiv => self.apply(DIV.on(ty), [a, b]),
            Opcode::Sdiv => self.apply(IDIV.on(ty), [a, b]),
            Opcode::Ishl => self.shift(SHL, SHLX, ty, a, b),
            Opcode::Ushr => self.shift(SHR, SHRX, ty, a, b),
            Opcode::Sshr => self.shift(SAR, SARX, ty, a, b),
            Opcode::Ineg | Opcode::Bmask => self.apply(NEG.on(ty), [a]),
            Opcode::Bnot => self.apply(NOT.on(ty), [a]),
            Opcode::Popcnt => self.apply(POPCNT.on(ty), [a]),
            Opcode::Clz => self.apply(LZCNT.on(ty), [a]),
            Opcode::Ctz => self.apply(TZCNT.on(ty), [a]),
            _ => unreachable!("the emitter writes no {opcode}.{ty}"),
        }
    }

    pub fn arithmetic(&mut self, code: Code, ty: Type, a: Virtual, b: Virtual) -> Virtual {
        match self.immediate(ty, b) {
            Some(value) => self.apply(with_immediate(code.on(ty), value), [a]),
            None => self.apply(code.on(ty), [a, b]),
        }
    }

    fn shift(&mut self, fixed: Code, variable: Code, ty: Type, a: Virtual, count: Virtual) -> Virtual {
        match (self.words(a), self.immediate(I32, count).map(|count| count as u32 % ty.bits())) {
            // This is how a constant index becomes an offset.
            (Some([bits, ..]), Some(count)) if fixed == SHL => self.integer((bits << count) as i64),
            (_, Some(count)) => self.apply(fixed.on(ty).byte(count as u8), [a]),
            (_, None) => self.apply(variable.on(ty), [count, a]),
        }
    }

    /// Sets the flags, and says what they meet if the comparison holds.
    pub fn compare(&mut self, cond: IntCC, ty: Type, a: Virtual, b: Virtual) -> Condition {
        match self.immediate(ty, b) {
            Some(value) => self.consume(with_immediate(CMP.on(ty), value), [Absent, Register(a), Absent]),
            None if self.immediate(ty, a).is_some() => return self.compare(cond.swap_args(), ty, b, a),
            None => self.consume(CMP.on(ty), [Register(a), Register(b), Absent]),
        }
        match cond {
            IntCC::Equal => Condition::Equal,
            IntCC::NotEqual => Condition::NotEqual,
            IntCC::SignedLessThan => Condition::Less,
            IntCC::SignedLessThanOrEqual => Condition::LessOrEqual,
            IntCC::SignedGreaterThan => Condition::Greater,
            IntCC::SignedGreaterThanOrEqual => Condition::GreaterOrEqual,
            IntCC::UnsignedLessThan => Condition::Below,
            IntCC::UnsignedLessThanOrEqual => Condition::BelowOrEqual,
            IntCC::UnsignedGreaterThan => Condition::Above,
            IntCC::UnsignedGreaterThanOrEqual => Condition::AboveOrEqual,
        }
    }

    /// Sets the flags as an unsigned comparison does. A NaN counts as below, and sets the parity.
    pub fn order(&mut self, ty: Type, a: Virtual, b: Virtual) {
        self.consume(vucomis(ty), [Register(a), Register(b), Absent]);
    }

    /// Does a comparison in the flags, if one condition can tell its outcome.
    fn comparison(&mut self, data: InstructionData) -> Option<Condition> {
        match data {
            InstructionData::IntCompare { cond, args: [a, b], .. } => {
                Some(self.compare(cond, self.ty(a), self.virtuals[a], self.virtuals[b]))
            }
            InstructionData::FloatCompare { cond, args: [a, b], .. } => {
                let (condition, a, b) = match cond {
                    FloatCC::GreaterThan => (Condition::Above, a, b),
                    FloatCC::GreaterThanOrEqual => (Condition::AboveOrEqual, a, b),
                    FloatCC::LessThan => (Condition::Above, b, a),
                    FloatCC::LessThanOrEqual => (Condition::AboveOrEqual, b, a),
                    _ => return None,
                };
                self.order(self.ty(a), self.virtuals[a], self.virtuals[b]);
                Some(condition)
            }
            _ => None,
        }
    }

    /// Sets the flags, and says what they meet if `value` is not zero.
    pub fn test(&mut self, value: Value) -> Condition {
        self.definition(value).and_then(|data| self.comparison(data)).unwrap_or_else(|| {
            let operand = Register(self.virtuals[value]);
            self.consume(TEST.on(self.ty(value)), [operand, operand, Absent]);
            Condition::NotEqual
        })
    }

    /// The outcome of a comparison of scalars, as 0 or 1.
    pub fn truth(&mut self, data: InstructionData, args: &[Value]) -> Virtual {
        if let Some(condition) = self.comparison(data) {
            return self.apply(set(condition), []);
        }
        let cond = data.fp_cond_code().expect("the flags tell every comparison of integers");
        let mask = self.compare_floats(cond, self.ty(args[0]), self.virtuals[args[0]], self.virtuals[args[1]]);
        let bits = self.apply(VMOVD_TO_GENERAL, [mask]);
        self.apply(with_immediate(AND, 1), [bits])
    }

    pub fn select(&mut self, ty: Type, condition: Value, a: Virtual, b: Virtual) -> Virtual {
        if ty.is_int() {
            let condition = self.test(condition);
            return self.apply(cmov(condition).on(ty), [b, a]);
        }
        let mask = match self.definition(condition) {
            Some(InstructionData::FloatCompare { cond, args: [x, y], .. }) if self.ty(x).bits() >= ty.bits() => {
                self.compare_floats(cond, self.ty(x), self.virtuals[x], self.virtuals[y])
            }
            _ => {
                let ones = self.apply(NEG.on(I64), [self.virtuals[condition]]);
                self.apply(VMOVD_FROM_GENERAL.on(I64), [ones])
            }
        };
        self.blend(mask, a, b)
    }
}
