//! Arithmetic on vector registers, which hold scalar floats too.

use frit_kernel::{Binary, Ty, Unary, eval};
use frit_types::Direction;

use super::masks::Relation;
use super::{Parts, Selector};
use crate::avx::format::Format;
use crate::avx::opcodes::*;
use crate::avx::program::Virtual;
use crate::vector::{Op, Value};

/// The modes of [`vround`], with the bit that keeps it from raising an exception.
const NEAREST: u8 = 8;
const DOWN: u8 = 9;
const UP: u8 = 10;
const TOWARDS_ZERO: u8 = 11;

/// The high words of 64-bit lanes, for [`Selector::blend_words`].
pub const ODD_WORDS: u64 = 0xaaaa;

impl Selector<'_> {
    pub fn unary(&mut self, op: Unary, format: Format, a: Virtual) -> Virtual {
        let sign = 1 << (format.lane_bits() - 1);
        match op {
            Unary::Sqrt => self.float_unary(VSQRT.of(format), format, a),
            Unary::RoundEven => self.float_unary(vround(format).byte(NEAREST), format, a),
            Unary::Floor => self.float_unary(vround(format).byte(DOWN), format, a),
            Unary::Ceil => self.float_unary(vround(format).byte(UP), format, a),
            Unary::Trunc => self.float_unary(vround(format).byte(TOWARDS_ZERO), format, a),
            Unary::Abs => self.with_constant(VPAND.at(format), format, a, sign - 1),
            Unary::Not => self.with_constant(VPXOR.at(format), format, a, u64::MAX),
            Unary::Neg if format.lane.is_float() => self.with_constant(VPXOR.at(format), format, a, sign),
            Unary::Neg => {
                let zero = self.repeated(format, 0);
                self.apply(VPSUB.of(format), [zero, a])
            }
            Unary::Popcount if self.is_avx512() => self.apply(VPOPCNT.of(format), [a]),
            Unary::Clz if self.is_avx512() => self.apply(VPLZCNT.of(format), [a]),
            _ => self.lane_by_lane(format, format, [a], |this, [a]| this.scalar_unary(op, format.lane, a)),
        }
    }

    pub fn binary(&mut self, op: Binary, format: Format, a: Virtual, b: Virtual) -> Virtual {
        use Binary::*;
        let is_float = format.lane.is_float();
        // AVX2 lacks some instructions for 64-bit lanes.
        let is_lacking = format.is_long() && !self.is_avx512();
        let code = match op {
            Add if is_float => VADD.of(format),
            Sub if is_float => VSUB.of(format),
            Mul if is_float => VMUL.of(format),
            Div if is_float => VDIV.of(format),
            Min | Max if is_float => return self.ordered_extreme(op == Min, format, a, b),
            And => VPAND.at(format),
            Or => VPOR.at(format),
            Xor => VPXOR.at(format),
            Add => VPADD.of(format),
            Sub => VPSUB.of(format),
            Mul if is_lacking => return self.long_product(format, a, b),
            Mul => VPMULL.of(format),
            UMulHi if !format.is_long() => return self.high_product(format.view(Ty::I64), a, b),
            Min | Max | UMin | UMax if is_lacking => {
                let first_if = if matches!(op, Min | UMin) { Direction::Lt } else { Direction::Gt };
                let mask = self.compare_integers(first_if, matches!(op, Min | Max), format, a, b);
                return self.blend(format, mask, a, b);
            }
            Min => VPMINS.of(format),
            Max => VPMAXS.of(format),
            UMin => VPMINU.of(format),
            UMax => VPMAXU.of(format),
            SShr if is_lacking => {
                // The sign is shifted like the rest, and subtracting it then spreads it.
                let sign = self.repeated(format, 1 << 63);
                let [shifted, sign] = [a, sign].map(|value| self.binary(UShr, format, value, b));
                let flipped = self.binary(Xor, format, shifted, sign);
                return self.binary(Sub, format, flipped, sign);
            }
            Shl | UShr | SShr if let Some(count) = self.repeated_bits(format, b) => {
                return self.shift_by(op, format, a, count as u32 % format.lane_bits());
            }
            Shl => VPSLLV.of(format),
            UShr => VPSRLV.of(format),
            SShr => VPSRAV.of(format),
            UMulHi | Div | UDiv | Rem | URem => {
                return self
                    .lane_by_lane(format, format, [a, b], |this, [a, b]| this.scalar(op, format.scalar(), a, b));
            }
        };
        self.apply(code, [a, b])
    }

    pub fn with_constant(&mut self, code: Code, format: Format, a: Virtual, bits: u64) -> Virtual {
        let constant = self.repeated(format, bits);
        self.apply(code, [a, constant])
    }

    /// A scalar form fills the other lanes from a further operand. Naming `a` again makes it wait for nothing else.
    pub fn float_unary(&mut self, code: Code, format: Format, a: Virtual) -> Virtual {
        if format.is_vector() { self.apply(code, [a]) } else { self.apply(code, [a, a]) }
    }

    /// The least or the greatest, where a NaN wins and the zeros differ.
    fn ordered_extreme(&mut self, is_min: bool, format: Format, a: Virtual, b: Virtual) -> Virtual {
        let extreme = self.extreme_of_numbers(is_min, format, a, b);
        let is_nan = self.compare_floats(Relation::Unordered, format, a, b);
        let nan = self.repeated(format, eval::from_float(format.lane, f64::NAN));
        self.blend(format, is_nan, nan, extreme)
    }

    fn extreme_of_numbers(&mut self, is_min: bool, format: Format, a: Virtual, b: Virtual) -> Virtual {
        if self.is_avx512() {
            return self.apply(vrange(format, is_min), [a, b]);
        }
        // The two orders differ only for zeros of opposite signs.
        let (extreme, merge) = if is_min { (VMIN, VPOR) } else { (VMAX, VPAND) };
        let both = [[a, b], [b, a]].map(|operands| self.apply(extreme.of(format), operands));
        self.apply(merge.at(format), both)
    }

    pub fn fma(&mut self, args: [Value; 3]) -> Parts {
        let [(a, minus_a), (b, minus_b), (c, minus_c)] = args.map(|arg| match self.function.op(arg) {
            Op::Unary(Unary::Neg, negated) => (negated, true),
            _ => (arg, false),
        });
        let code = vfma(self.format_of(a), minus_a != minus_b, minus_c);
        self.map([a, b, c], |this, operands| this.apply(code, operands))
    }

    pub fn shift_by(&mut self, op: Binary, format: Format, a: Virtual, count: u32) -> Virtual {
        let code = match (self.repeated_bits(format, a), op) {
            (Some(bits), _) => return self.repeated(format, eval::binary(op, format.lane, bits, count.into())),
            (_, Binary::Shl) => VPSLL,
            (_, Binary::UShr) => VPSRL,
            _ => VPSRA,
        };
        self.apply(code.of(format).byte(count as u8), [a])
    }

    /// The union of two values, if they are the two shifts of a rotation.
    pub fn rotation(&mut self, a: Value, b: Value) -> Option<Parts> {
        let (function, format) = (self.function, self.format_of(a));
        let ((Op::Binary(Binary::Shl, x, left), Op::Binary(Binary::UShr, y, right))
        | (Op::Binary(Binary::UShr, y, right), Op::Binary(Binary::Shl, x, left))) = (function.op(a), function.op(b))
        else {
            return None;
        };
        let (left, right) = (function.as_constant(left)?, function.as_constant(right)?);
        let is_rotation = x == y && left.checked_add(right) == Some(format.lane_bits().into());
        let code = VPROL.of(format).byte(left as u8);
        (is_rotation && self.is_avx512()).then(|| self.map([x], |this, [x]| this.apply(code, [x])))
    }

    fn long_product(&mut self, format: Format, a: Virtual, b: Virtual) -> Virtual {
        let multiply = VPMULUDQ.at(format);
        let [high_a, high_b] = [a, b].map(|value| self.shift_by(Binary::UShr, format, value, 32));
        let mut middle = self.apply(multiply, [high_a, b]);
        if self.repeated_bits(format, high_b) != Some(0) {
            let other = self.apply(multiply, [a, high_b]);
            middle = self.apply(VPADD.of(format), [middle, other]);
        }
        let (middle, low) = (self.shift_by(Binary::Shl, format, middle, 32), self.apply(multiply, [a, b]));
        self.apply(VPADD.of(format), [low, middle])
    }

    /// Of 32-bit lanes, which `pairs` holds two to a lane.
    fn high_product(&mut self, pairs: Format, a: Virtual, b: Virtual) -> Virtual {
        let odd = [a, b].map(|value| self.shift_by(Binary::UShr, pairs, value, 32));
        let [even, odd] = [[a, b], odd].map(|operands| self.apply(VPMULUDQ.at(pairs), operands));
        let even = self.shift_by(Binary::UShr, pairs, even, 32);
        self.blend_words(pairs, ODD_WORDS, odd, even)
    }
}
