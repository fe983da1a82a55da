//! Arithmetic on vector registers, which hold scalar floats too, and the moving of lanes.

use std::array;

use cranelift_codegen::ir::condcodes::{CondCode, FloatCC, IntCC};
use cranelift_codegen::ir::types::{I32, I64, I64X4};
use cranelift_codegen::ir::{InstructionData, Opcode, Type, Value};

use super::Selector;
use crate::avx::opcodes::*;
use crate::avx::program::Operand::{Absent, Memory};
use crate::avx::program::{Class, Virtual};
use crate::emit::Intrinsic;

/// The digits of [`VPSHIFT`].
pub const LEFT: u8 = 6;
pub const RIGHT: u8 = 2;
pub const RIGHT_SIGNED: u8 = 4;

/// The modes of [`vround`], with the bit that keeps it from raising an exception.
const NEAREST: u8 = 8;
const DOWN: u8 = 9;
const UP: u8 = 10;
const TOWARDS_ZERO: u8 = 11;

/// The immediate of a shuffle that picks four of four.
fn picks(picks: [u8; 4]) -> u8 {
    picks.iter().rev().fold(0, |bits, pick| bits << 2 | pick)
}

impl Selector<'_> {
    pub fn vector(&mut self, opcode: Opcode, ty: Type, operands: &[Virtual]) -> Virtual {
        let (a, b, is_long) = (operands[0], operands[operands.len() - 1], ty.lane_bits() == 64);
        let sign = 1 << (ty.lane_bits() - 1);
        match opcode {
            Opcode::Fadd => self.apply(VADD.of(ty), [a, b]),
            Opcode::Fsub => self.apply(VSUB.of(ty), [a, b]),
            Opcode::Fmul => self.apply(VMUL.of(ty), [a, b]),
            Opcode::Fdiv => self.apply(VDIV.of(ty), [a, b]),
            Opcode::Sqrt => self.float_unary(VSQRT.of(ty), a),
            Opcode::Nearest => self.float_unary(vround(ty).byte(NEAREST), a),
            Opcode::Floor => self.float_unary(vround(ty).byte(DOWN), a),
            Opcode::Ceil => self.float_unary(vround(ty).byte(UP), a),
            Opcode::Trunc => self.float_unary(vround(ty).byte(TOWARDS_ZERO), a),
            Opcode::Fneg => self.with_constant(VPXOR, ty, a, sign),
            Opcode::Fabs => self.with_constant(VPAND, ty, a, sign - 1),
            Opcode::Band => self.apply(VPAND, [a, b]),
            Opcode::Bor => self.apply(VPOR, [a, b]),
            Opcode::Bxor => self.apply(VPXOR, [a, b]),
            Opcode::Bnot => self.not(a),
            Opcode::Blendv => self.blend(a, operands[1], b),
            Opcode::Iadd => self.apply(VPADD.of(ty), [a, b]),
            Opcode::Isub => self.apply(VPSUB.of(ty), [a, b]),
            Opcode::Ineg => {
                let zero = self.repeated(ty, 0);
                self.apply(VPSUB.of(ty), [zero, a])
            }
            Opcode::Imul if is_long => self.long_product(a, b),
            Opcode::Imul => self.apply(VPMULLD, [a, b]),
            Opcode::Umulhi if !is_long => self.high_product(a, b),
            Opcode::Smin => self.extreme(VPMINSD, IntCC::SignedLessThan, ty, a, b),
            Opcode::Smax => self.extreme(VPMAXSD, IntCC::SignedGreaterThan, ty, a, b),
            Opcode::Umin => self.extreme(VPMINUD, IntCC::UnsignedLessThan, ty, a, b),
            Opcode::Umax => self.extreme(VPMAXUD, IntCC::UnsignedGreaterThan, ty, a, b),
            Opcode::Ishl => self.shift_lanes(LEFT, VPSLLV, ty, a, b),
            Opcode::Ushr => self.shift_lanes(RIGHT, VPSRLV, ty, a, b),
            Opcode::Sshr if is_long => {
                // The sign is shifted like the rest, and subtracting it then spreads it.
                let sign = self.repeated(ty, sign);
                let [shifted, sign] = [a, sign].map(|value| self.shift_lanes(RIGHT, VPSRLV, ty, value, b));
                let flipped = self.apply(VPXOR, [shifted, sign]);
                self.apply(VPSUB.of(ty), [flipped, sign])
            }
            Opcode::Sshr => self.shift_lanes(RIGHT_SIGNED, VPSRAVD, ty, a, b),
            _ => unreachable!("the emitter writes no {opcode}.{ty}"),
        }
    }

    pub fn intrinsic(&mut self, intrinsic: Intrinsic, ty: Type, operands: &[Virtual]) -> Virtual {
        let (a, b) = (operands[0], operands[operands.len() - 1]);
        match intrinsic {
            Intrinsic::FirstIfLess => self.apply(VMIN.of(ty), [a, b]),
            Intrinsic::FirstIfGreater => self.apply(VMAX.of(ty), [a, b]),
            Intrinsic::Low => a,
            Intrinsic::High => self.apply(VEXTRACT_HIGH, [a]),
            Intrinsic::Concatenate => self.apply(VINSERT_HIGH, [a, b]),
            Intrinsic::Narrow => {
                let interleaved = self.apply(VSHUFPS.byte(picks([0, 2, 0, 2])), [a, b]);
                self.apply(VPERMPD.byte(picks([0, 2, 1, 3])), [interleaved])
            }
            Intrinsic::Permute => self.permute(a, b),
            Intrinsic::ToF16 => self.apply(VCVTPS2PH, [a]),
            Intrinsic::FromF16 => self.apply(VCVTPH2PS, [a]),
            Intrinsic::StoreMasked => unreachable!("a store has no result"),
        }
    }

    pub fn with_constant(&mut self, code: Code, ty: Type, a: Virtual, bits: u64) -> Virtual {
        let constant = self.repeated(ty, bits);
        self.apply(code, [a, constant])
    }

    /// A scalar form fills the other lanes from a further operand. Naming `a` again makes it wait for nothing else.
    pub fn float_unary(&mut self, code: Code, a: Virtual) -> Virtual {
        if code.l { self.apply(code, [a]) } else { self.apply(code, [a, a]) }
    }

    /// The 32-bit lanes of a constant.
    fn lanes(&self, a: Virtual) -> Option<[u32; 8]> {
        self.words(a).map(|words| array::from_fn(|lane| (words[lane / 2] >> (lane % 2 * 32)) as u32))
    }

    fn not(&mut self, a: Virtual) -> Virtual {
        self.with_constant(VPXOR, I64, a, u64::MAX)
    }

    pub fn blend(&mut self, mask: Virtual, a: Virtual, b: Virtual) -> Virtual {
        if let Some(lanes) = self.lanes(mask) {
            return self
                .apply(VPBLENDD.byte(lanes.iter().rev().fold(0, |bits, lane| bits << 1 | (lane >> 31) as u8)), [b, a]);
        }
        match [a, b].map(|value| self.words(value) == Some([0; 4])) {
            [_, true] => self.apply(VPAND, [mask, a]),
            [true, _] => self.apply(VPANDN, [mask, b]),
            _ => self.apply(VBLENDVPS, [b, a, mask]),
        }
    }

    /// A choice between two floats by their own comparison, as a clamp is.
    pub fn float_extreme(&mut self, ty: Type, args: &[Value]) -> Option<Virtual> {
        let InstructionData::FloatCompare { cond, args: [x, y], .. } = self.definition(args[0])? else { return None };
        let [a, b] = [args[1], args[2]].map(|value| self.virtuals[value]);
        let (compared, float) = ([self.virtuals[x], self.virtuals[y]], self.ty(x));
        let cond = if compared == [a, b] { cond } else { (compared == [b, a]).then(|| cond.swap_args())? };
        let code = match cond {
            FloatCC::LessThan => VMIN,
            FloatCC::GreaterThan => VMAX,
            _ => return None,
        };
        (float.as_int() == ty.as_int()).then(|| self.apply(code.of(float), [a, b]))
    }

    pub fn fma(&mut self, ty: Type, args: &[Value]) -> Virtual {
        let [(a, minus_a), (b, minus_b), (c, minus_c)] = array::from_fn(|i| match self.definition(args[i]) {
            Some(InstructionData::Unary { opcode: Opcode::Fneg, arg }) => (self.virtuals[arg], true),
            _ => (self.virtuals[args[i]], false),
        });
        self.apply(vfma(ty, minus_a != minus_b, minus_c), [a, b, c])
    }

    /// The count is a constant scalar, or a vector.
    fn shift_lanes(&mut self, digit: u8, variable: Code, ty: Type, a: Virtual, count: Virtual) -> Virtual {
        if self.program.class(count) == Class::Vector {
            return self.apply(variable.w(ty.lane_bits() == 64), [a, count]);
        }
        let count = self.immediate(I32, count).expect("the emitter spreads a count that is not constant");
        self.shift_by(digit, ty, a, count as u32 % ty.lane_bits())
    }

    pub fn shift_by(&mut self, digit: u8, ty: Type, a: Virtual, count: u32) -> Virtual {
        match self.words(a) {
            Some(words) if digit == RIGHT && ty == I64X4 => self.constant(Class::Vector, words.map(|x| x >> count)),
            _ => self.apply(VPSHIFT.of(ty).digit(digit).byte(count as u8), [a]),
        }
    }

    fn long_product(&mut self, a: Virtual, b: Virtual) -> Virtual {
        let [high_a, high_b] = [a, b].map(|value| self.shift_by(RIGHT, I64X4, value, 32));
        let mut middle = self.apply(VPMULUDQ, [high_a, b]);
        if self.words(high_b) != Some([0; 4]) {
            let other = self.apply(VPMULUDQ, [a, high_b]);
            middle = self.apply(VPADD.of(I64), [middle, other]);
        }
        let (middle, low) = (self.shift_by(LEFT, I64X4, middle, 32), self.apply(VPMULUDQ, [a, b]));
        self.apply(VPADD.of(I64), [low, middle])
    }

    fn high_product(&mut self, a: Virtual, b: Virtual) -> Virtual {
        let odd = [a, b].map(|value| self.shift_by(RIGHT, I64X4, value, 32));
        let (even, odd) = (self.apply(VPMULUDQ, [a, b]), self.apply(VPMULUDQ, odd));
        let even = self.shift_by(RIGHT, I64X4, even, 32);
        self.apply(VPBLENDD.byte(0b1010_1010), [even, odd])
    }

    fn extreme(&mut self, short: Code, first_if: IntCC, ty: Type, a: Virtual, b: Virtual) -> Virtual {
        if ty.lane_bits() == 32 {
            return self.apply(short, [a, b]);
        }
        let mask = self.compare_lanes(first_if, ty, a, b);
        self.blend(mask, a, b)
    }

    pub fn compare_lanes(&mut self, cond: IntCC, ty: Type, a: Virtual, b: Virtual) -> Virtual {
        match cond {
            IntCC::Equal => self.apply(VPCMPEQ.of(ty), [a, b]),
            IntCC::SignedGreaterThan => self.apply(VPCMPGT.of(ty), [a, b]),
            IntCC::UnsignedGreaterThan => {
                let biased = [a, b].map(|value| self.flip_sign(ty, value));
                self.apply(VPCMPGT.of(ty), biased)
            }
            IntCC::SignedLessThan | IntCC::UnsignedLessThan => self.compare_lanes(cond.swap_args(), ty, b, a),
            _ => {
                let opposite = self.compare_lanes(cond.complement(), ty, a, b);
                self.not(opposite)
            }
        }
    }

    fn flip_sign(&mut self, ty: Type, a: Virtual) -> Virtual {
        let signs = self.repeated(ty, 1 << (ty.lane_bits() - 1));
        match self.words(a).zip(self.words(signs)) {
            Some((words, [signs, ..])) => self.constant(Class::Vector, words.map(|word| word ^ signs)),
            None => self.apply(VPXOR, [a, signs]),
        }
    }

    pub fn compare_floats(&mut self, cond: FloatCC, ty: Type, a: Virtual, b: Virtual) -> Virtual {
        let predicate = match cond {
            FloatCC::Equal => 0x00,
            FloatCC::Unordered => 0x03,
            FloatCC::NotEqual => 0x04,
            FloatCC::Ordered => 0x07,
            FloatCC::LessThan => 0x11,
            FloatCC::LessThanOrEqual => 0x12,
            FloatCC::GreaterThanOrEqual => 0x1d,
            FloatCC::GreaterThan => 0x1e,
            _ => unreachable!("the emitter writes no fcmp {cond}"),
        };
        self.apply(VCMP.of(ty).byte(predicate).commutes(cond == cond.swap_args()), [a, b])
    }

    pub fn splat(&mut self, ty: Type, scalar: Value) -> Virtual {
        let (code, mut source) = (VBROADCAST.of(ty), self.virtuals[scalar]);
        if let Some([bits, ..]) = self.words(source) {
            return self.repeated(ty, bits);
        }
        if let Some((_, address)) = self.loaded.filter(|&(loaded, _)| loaded == scalar) {
            return self.produce(code, [Absent, Memory(address), Absent]);
        }
        if self.program.class(source) == Class::General {
            source = self.apply(VMOVD_FROM_GENERAL.on(ty.lane_type()), [source]);
        }
        self.apply(code, [source])
    }

    /// A broadcast from memory is only a load, and any vector unit can blend. Inserting would need the shuffle unit.
    pub fn insert(&mut self, ty: Type, vector: Virtual, scalar: Value, lane: u8) -> Virtual {
        let everywhere = self.splat(ty, scalar);
        let mask = if ty.lane_bits() == 64 { 0b11 << (2 * lane) } else { 1 << lane };
        self.apply(VPBLENDD.byte(mask), [vector, everywhere])
    }

    /// The half of a vector that has a lane of type `ty`, and the lane's number there.
    pub fn half_with(&mut self, ty: Type, vector: Virtual, lane: u8) -> (Virtual, u8) {
        let count = (16 / ty.bytes()) as u8;
        (if lane < count { vector } else { self.apply(VEXTRACT_HIGH, [vector]) }, lane % count)
    }

    pub fn extract(&mut self, ty: Type, vector: Virtual, lane: u8) -> Virtual {
        match (self.half_with(ty, vector, lane), ty.is_int()) {
            ((half, 0), true) => self.apply(VMOVD_TO_GENERAL.on(ty), [half]),
            ((half, lane), true) => self.apply(VPEXTRD.on(ty).byte(lane), [half]),
            ((half, 0), false) => half,
            ((half, _), false) if ty.bits() == 64 => self.apply(VPERMILPS.byte(picks([2, 3, 2, 3])), [half]),
            ((half, lane), false) => self.apply(VPERMILPS.byte(picks([lane; 4])), [half]),
        }
    }

    /// The general permutation is slow, and takes a register for its indices. Most patterns have a quicker one.
    fn permute(&mut self, a: Virtual, indices: Virtual) -> Virtual {
        if let Some(from) = self.lanes(indices).map(|lanes| lanes.map(|lane| lane as u8 % 8)) {
            if from == [0, 1, 2, 3, 4, 5, 6, 7] {
                return a;
            }
            if from == [4, 5, 6, 7, 0, 1, 2, 3] {
                return self.apply(VSWAP_HALVES, [a, a]);
            }
            if (0..4).all(|lane| from[lane] + 4 == from[lane + 4]) {
                return self.apply(VPERMILPS.byte(picks(array::from_fn(|lane| from[lane]))), [a]);
            }
            if from.chunks(2).all(|pair| pair[0] % 2 == 0 && pair[1] == pair[0] + 1) {
                return self.apply(VPERMPD.byte(picks(array::from_fn(|pair| from[2 * pair] / 2))), [a]);
            }
        }
        self.apply(VPERMPS, [indices, a])
    }
}
