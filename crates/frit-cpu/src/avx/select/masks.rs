//! Comparisons of lanes, and the choices that they make.
//!
//! With AVX2 a *mask* is a vector whose lanes are all ones or all zeros. Those of a predicate have 32 bits.
//! With AVX-512 it is a mask register, and a predicate has no bits set beyond the warp's lanes.

use frit_kernel::{Binary, Ty};
use frit_types::Direction;

use super::{Parts, Selector};
use crate::avx::format::{Format, I32, I64};
use crate::avx::opcodes::*;
use crate::avx::program::Class;
use crate::avx::program::Operand::{Absent, Register};
use crate::avx::program::Virtual;
use crate::vector::{Comparison, MASK, Op, Type, Value};

/// A comparison of floats, by its number in [`VCMP`].
#[derive(Clone, Copy)]
pub enum Relation {
    Equal = 0x00,
    Unordered = 0x03,
    NotEqual = 0x04,
    Ordered = 0x07,
    Less = 0x11,
    LessOrEqual = 0x12,
    GreaterOrEqual = 0x1d,
    Greater = 0x1e,
}

impl From<Direction> for Relation {
    fn from(direction: Direction) -> Self {
        match direction {
            Direction::Eq => Self::Equal,
            Direction::Ne => Self::NotEqual,
            Direction::Lt => Self::Less,
            Direction::Le => Self::LessOrEqual,
            Direction::Gt => Self::Greater,
            Direction::Ge => Self::GreaterOrEqual,
        }
    }
}

impl Selector<'_> {
    /// A mask of the lanes whose bits are set.
    pub fn constant_mask(&mut self, format: Format, bits: u64) -> Virtual {
        if self.is_avx512() {
            return self.small_constant(Class::Mask, bits & !(u64::MAX << format.lanes()));
        }
        self.tabulated(format, |lane| (bits >> lane & 1).wrapping_neg())
    }

    /// The bits of a constant mask, one for each lane.
    fn mask_bits(&self, format: Format, mask: Virtual) -> Option<u64> {
        let words = self.words(mask)?;
        if self.is_avx512() {
            return Some(words[0]);
        }
        let last_bit = |lane: usize| (lane + 1) * format.lane_bits() as usize - 1;
        Some((0..format.lanes()).map(|lane| (words[last_bit(lane) / 64] >> (last_bit(lane) % 64) & 1) << lane).sum())
    }

    /// The form of an instruction on mask registers that takes the warp's lanes, and clears the other bits.
    fn for_warp(&self, code: Code) -> Code {
        if self.function.machine.lanes <= 8 { code.prefix(Prefix::P66) } else { code }
    }

    pub fn not_mask(&mut self, format: Format, a: Virtual) -> Virtual {
        if self.is_avx512() {
            return self.apply(self.for_warp(KNOT), [a]);
        }
        self.with_constant(VPXOR.at(format), format, a, u64::MAX)
    }

    pub fn combine_masks(&mut self, op: Binary, a: Virtual, b: Virtual) -> Virtual {
        if self.is_avx512() {
            let code = match op {
                Binary::And => KAND,
                Binary::Or => KOR,
                _ => KXOR,
            };
            return self.apply(code, [a, b]);
        }
        self.binary(op, self.format(MASK), a, b)
    }

    pub fn splat_mask(&mut self, predicate: Virtual) -> Virtual {
        let ones = self.apply(NEG.on(I32), [predicate]);
        if self.is_avx512() {
            return self.bits_to_mask(ones);
        }
        self.broadcast(self.format(MASK), ones)
    }

    pub fn mask_to_bits(&mut self, mask: Virtual) -> Virtual {
        if self.is_avx512() {
            return self.apply(KMOV_TO_GENERAL, [mask]);
        }
        self.apply(VMOVMSKPS, [mask])
    }

    pub fn bits_to_mask(&mut self, bits: Virtual) -> Virtual {
        if self.is_avx512() {
            return self.apply(self.for_warp(KMOV_FROM_GENERAL), [bits]);
        }
        let format = self.format(MASK);
        let (everywhere, own) = (self.broadcast(format, bits), self.tabulated(format, |lane| 1 << lane));
        let kept = self.apply(VPAND.at(format), [everywhere, own]);
        self.apply(VPCMPEQ.of(format), [kept, own])
    }

    pub fn compare_vectors(&mut self, Comparison { direction, signed, operands }: Comparison) -> Virtual {
        let format = self.format_of(operands[0]);
        let masks = self.map(operands, |this, [a, b]| match format.lane.is_float() {
            true => this.compare_floats(direction.into(), format, a, b),
            false => this.compare_integers(direction, signed, format, a, b),
        });
        if self.count(self.function.ty(operands[0])) == 1 {
            return masks[0];
        }
        let joined = self.join_masks(masks);
        self.long_masks.insert(joined, masks);
        joined
    }

    fn join_masks(&mut self, masks: Parts) -> Virtual {
        if self.is_avx512() {
            return self.apply(KUNPCKBW, [masks[1], masks[0]]);
        }
        self.low_words(masks)
    }

    /// A predicate as a mask for each part of a vector.
    pub fn fit_mask(&mut self, predicate: Value, ty: Type) -> Parts {
        let (mask, format) = (self.whole(predicate), self.format(ty));
        if self.count(ty) == 1 {
            return [mask; 2];
        }
        if let Some(&masks) = self.long_masks.get(&mask) {
            return masks;
        }
        if let Some(bits) = self.mask_bits(self.format(MASK), mask) {
            return [bits, bits >> format.lanes()].map(|bits| self.constant_mask(format, bits));
        }
        if self.is_avx512() {
            return [mask, self.apply(KSHIFTR.byte(format.lanes() as u8), [mask])];
        }
        self.halves(self.format(MASK), mask).map(|half| self.apply(VPMOVSXDQ.widening(format), [half]))
    }

    pub fn compare_floats(&mut self, relation: Relation, format: Format, a: Virtual, b: Virtual) -> Virtual {
        let commutes =
            matches!(relation, Relation::Equal | Relation::NotEqual | Relation::Ordered | Relation::Unordered);
        let code = VCMP.of(format).byte(relation as u8).commutes(commutes);
        if self.is_avx512() {
            return self.apply(code.to_mask(), [a, b]);
        }
        self.apply(code, [a, b])
    }

    pub fn compare_integers(
        &mut self,
        direction: Direction,
        signed: bool,
        format: Format,
        a: Virtual,
        b: Virtual,
    ) -> Virtual {
        if self.is_avx512() {
            return self.apply(vpcmp(direction, signed, format), [a, b]);
        }
        let opposite = match direction {
            Direction::Eq => return self.apply(VPCMPEQ.of(format), [a, b]),
            Direction::Gt => {
                let operands = [a, b].map(|value| if signed { value } else { self.flip_sign(format, value) });
                return self.apply(VPCMPGT.of(format), operands);
            }
            Direction::Lt => return self.compare_integers(Direction::Gt, signed, format, b, a),
            Direction::Ne => Direction::Eq,
            Direction::Le => Direction::Gt,
            Direction::Ge => Direction::Lt,
        };
        let opposite = self.compare_integers(opposite, signed, format, a, b);
        self.not_mask(format, opposite)
    }

    fn flip_sign(&mut self, format: Format, a: Virtual) -> Virtual {
        let sign = 1 << (format.lane_bits() - 1);
        match self.repeated_bits(format, a) {
            Some(bits) => self.repeated(format, bits ^ sign),
            None => self.with_constant(VPXOR.at(format), format, a, sign),
        }
    }

    pub fn select(&mut self, condition: Value, a: Value, b: Value) -> Parts {
        let (ty, format) = (self.function.ty(a), self.format_of(a));
        if format.is_general() {
            let condition = self.test(condition);
            return [self.apply(cmov(condition).on(format), [self.whole(b), self.whole(a)]); 2];
        }
        if let Some(code) = self.float_extreme(condition, a, b) {
            return self.map([a, b], |this, operands| this.apply(code, operands));
        }
        if ty == MASK {
            let [condition, a, b] = [condition, a, b].map(|value| self.whole(value));
            let difference = self.combine_masks(Binary::Xor, a, b);
            let change = self.combine_masks(Binary::And, difference, condition);
            return [self.combine_masks(Binary::Xor, b, change); 2];
        }
        let masks = if ty.is_vector { self.fit_mask(condition, ty) } else { [self.scalar_mask(condition, format); 2] };
        self.each_part(ty, |this, part| this.blend(format, masks[part], this.virtuals[a][part], this.virtuals[b][part]))
    }

    /// A mask for choosing between scalar floats.
    fn scalar_mask(&mut self, condition: Value, format: Format) -> Virtual {
        if let Op::Compare(Comparison { direction, operands: [x, y], .. }) = self.function.op(condition)
            && let compared = self.format_of(x)
            && compared.lane.is_float()
            && compared.bytes >= format.bytes
        {
            return self.compare_floats(direction.into(), compared, self.whole(x), self.whole(y));
        }
        if self.is_avx512() {
            return self.bits_to_mask(self.whole(condition));
        }
        let ones = self.apply(NEG.on(I64), [self.whole(condition)]);
        self.apply(VMOVD_FROM_GENERAL.on(I64), [ones])
    }

    /// The instruction for a choice between two floats by their own comparison, as a clamp is.
    fn float_extreme(&self, condition: Value, a: Value, b: Value) -> Option<Code> {
        let Op::Compare(Comparison { direction, operands, .. }) = self.function.op(condition) else { return None };
        let (float, compared) = (self.format_of(operands[0]), operands.map(|value| self.virtuals[value]));
        let [first, second] = [a, b].map(|value| self.virtuals[value]);
        let direction = if compared == [first, second] {
            direction
        } else {
            (compared == [second, first]).then(|| direction.swapped())?
        };
        let code = match direction {
            Direction::Lt => VMIN,
            Direction::Gt => VMAX,
            _ => return None,
        };
        (float.lane.is_float() && float.is_long() == self.format_of(a).is_long()).then(|| code.of(float))
    }

    /// `a` in the lanes of a mask, and `b` in the others.
    pub fn blend(&mut self, format: Format, mask: Virtual, a: Virtual, b: Virtual) -> Virtual {
        let is_zero = [a, b].map(|value| self.repeated_bits(format, value) == Some(0));
        if self.is_avx512() {
            return match is_zero {
                [_, true] => self.produce(vmov_masked(format), [Absent, Register(a), Register(mask)]),
                _ => self.apply(VBLENDM.of(format), [b, a, mask]),
            };
        }
        match (self.mask_bits(format.view(Ty::I32), mask), is_zero) {
            (Some(words), _) => self.blend_words(format, words, a, b),
            (_, [_, true]) => self.apply(VPAND.at(format), [mask, a]),
            (_, [true, _]) => self.apply(VPANDN.at(format), [mask, b]),
            _ => self.apply(VBLENDVPS.at(format), [b, a, mask]),
        }
    }

    /// `a` in the 32-bit words whose bits are set, and `b` in the others.
    pub fn blend_words(&mut self, format: Format, words: u64, a: Virtual, b: Virtual) -> Virtual {
        if self.is_avx512() {
            let mask = self.constant_mask(format.view(Ty::I32), words);
            return self.blend(format.view(Ty::I32), mask, a, b);
        }
        self.apply(VPBLENDD.at(format).byte(words as u8), [b, a])
    }
}
