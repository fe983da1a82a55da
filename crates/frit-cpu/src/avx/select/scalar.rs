//! Arithmetic on general registers, and everything that goes through the flags.

use frit_kernel::{Binary, Ty, Unary};
use frit_types::Direction;

use super::Selector;
use crate::avx::format::Format;
use crate::avx::opcodes::*;
use crate::avx::program::Operand::{Absent, Register};
use crate::avx::program::Virtual;
use crate::vector::{Comparison, Op, Value};

impl Selector<'_> {
    pub fn scalar_unary(&mut self, op: Unary, ty: Ty, a: Virtual) -> Virtual {
        let code = match op {
            Unary::Not if ty == Ty::Pred => with_immediate(XOR, 1),
            Unary::Not => NOT,
            Unary::Neg => NEG,
            Unary::Popcount => POPCNT,
            Unary::Clz => LZCNT,
            _ => unreachable!("the vector IR has no {op} of {ty}"),
        };
        self.apply(code.on(Format::new(ty, 1)), [a])
    }

    pub fn scalar(&mut self, op: Binary, format: Format, a: Virtual, b: Virtual) -> Virtual {
        let mut extreme = |first_if: Direction, signed: bool| {
            let condition = self.compare(first_if, signed, format, a, b);
            self.apply(cmov(condition).on(format), [b, a])
        };
        match op {
            Binary::Min => extreme(Direction::Lt, true),
            Binary::Max => extreme(Direction::Gt, true),
            Binary::UMin => extreme(Direction::Lt, false),
            Binary::UMax => extreme(Direction::Gt, false),
            Binary::Sub => self.arithmetic(SUB, format, a, b),
            Binary::And => self.arithmetic(AND, format, a, b),
            Binary::Or => self.arithmetic(OR, format, a, b),
            Binary::Xor => self.arithmetic(XOR, format, a, b),
            Binary::Mul => match self.immediate(format, b) {
                Some(factor) => self.apply(IMUL_IMMEDIATE.on(format).immediate(Immediate::Word(factor)), [a]),
                None => self.apply(IMUL.on(format), [a, b]),
            },
            Binary::UMulHi => self.apply(MUL.on(format), [a, b]),
            Binary::UDiv => self.apply(DIV.on(format), [a, b]),
            Binary::Div => self.apply(IDIV.on(format), [a, b]),
            Binary::Shl => self.shift(SHL, SHLX, format, a, b),
            Binary::UShr => self.shift(SHR, SHRX, format, a, b),
            Binary::SShr => self.shift(SAR, SARX, format, a, b),
            Binary::Add | Binary::Rem | Binary::URem => unreachable!("a sum is an address, and there is no remainder"),
        }
    }

    fn arithmetic(&mut self, code: Code, format: Format, a: Virtual, b: Virtual) -> Virtual {
        match self.immediate(format, b) {
            Some(value) => self.apply(with_immediate(code.on(format), value), [a]),
            None => self.apply(code.on(format), [a, b]),
        }
    }

    fn shift(&mut self, fixed: Code, variable: Code, format: Format, a: Virtual, count: Virtual) -> Virtual {
        match self.words(count) {
            Some([count, ..]) => self.apply(fixed.on(format).byte(count as u8 % format.lane_bits() as u8), [a]),
            None => self.apply(variable.on(format), [count, a]),
        }
    }

    /// Sets the flags, and says what they meet if the comparison holds.
    pub fn compare(&mut self, direction: Direction, signed: bool, format: Format, a: Virtual, b: Virtual) -> Condition {
        match self.immediate(format, b) {
            Some(0) => self.consume(TEST.on(format), [Register(a), Register(a), Absent]),
            Some(value) => self.consume(with_immediate(CMP.on(format), value), [Absent, Register(a), Absent]),
            None if self.immediate(format, a).is_some() => {
                return self.compare(direction.swapped(), signed, format, b, a);
            }
            None => self.consume(CMP.on(format), [Register(a), Register(b), Absent]),
        }
        match (direction, signed) {
            (Direction::Eq, _) => Condition::Equal,
            (Direction::Ne, _) => Condition::NotEqual,
            (Direction::Lt, true) => Condition::Less,
            (Direction::Le, true) => Condition::LessOrEqual,
            (Direction::Gt, true) => Condition::Greater,
            (Direction::Ge, true) => Condition::GreaterOrEqual,
            (Direction::Lt, false) => Condition::Below,
            (Direction::Le, false) => Condition::BelowOrEqual,
            (Direction::Gt, false) => Condition::Above,
            (Direction::Ge, false) => Condition::AboveOrEqual,
        }
    }

    /// Sets the flags as an unsigned comparison does. A NaN counts as below, and sets the parity.
    pub fn order(&mut self, format: Format, a: Virtual, b: Virtual) {
        self.consume(vucomis(format), [Register(a), Register(b), Absent]);
    }

    /// Does a comparison in the flags, if one condition can tell its outcome.
    fn comparison(&mut self, Comparison { direction, signed, operands }: Comparison) -> Option<Condition> {
        let (format, [a, b]) = (self.format_of(operands[0]), operands.map(|operand| self.whole(operand)));
        if let (Op::Bits(mask), Some(0)) = (self.function.op(operands[0]), self.function.as_constant(operands[1]))
            && direction == Direction::Ne
            && self.is_avx512()
        {
            let mask = Register(self.whole(mask));
            self.consume(KORTEST, [mask, mask, Absent]);
            return Some(Condition::NotEqual);
        }
        let (condition, a, b) = match direction {
            _ if format.is_general() => return Some(self.compare(direction, signed, format, a, b)),
            Direction::Gt => (Condition::Above, a, b),
            Direction::Ge => (Condition::AboveOrEqual, a, b),
            Direction::Lt => (Condition::Above, b, a),
            Direction::Le => (Condition::AboveOrEqual, b, a),
            Direction::Eq | Direction::Ne => return None,
        };
        self.order(format, a, b);
        Some(condition)
    }

    /// Sets the flags, and says what they meet if a predicate holds.
    pub fn test(&mut self, predicate: Value) -> Condition {
        if let Op::Compare(comparison) = self.function.op(predicate)
            && let Some(condition) = self.comparison(comparison)
        {
            return condition;
        }
        let operand = Register(self.whole(predicate));
        self.consume(TEST, [operand, operand, Absent]);
        Condition::NotEqual
    }

    /// The outcome of a comparison of scalars, as 0 or 1.
    pub fn truth(&mut self, comparison: Comparison) -> Virtual {
        if let Some(condition) = self.comparison(comparison) {
            return self.apply(set(condition), []);
        }
        let [a, b] = comparison.operands;
        let mask = self.compare_floats(comparison.direction.into(), self.format_of(a), self.whole(a), self.whole(b));
        let bits = self.mask_to_bits(mask);
        self.apply(with_immediate(AND, 1), [bits])
    }
}
