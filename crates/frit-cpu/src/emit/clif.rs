//! Building blocks in Cranelift IR. Most take scalars and vectors alike.

use std::ops::{Deref, DerefMut};

use cranelift_codegen::ir::types::{F32, F64, I8, I8X16, I32, I32X4, I32X8, I64, I64X2};
use cranelift_codegen::ir::{
    Block, BlockArg, ConstantData, Endianness, FuncRef, InstBuilder, InstructionData, MemFlagsData, Type, Value,
};
use cranelift_frontend::FunctionBuilder;
use frit_kernel::{Cast, Ty};
use rustc_hash::FxHashMap;
use smallvec::{SmallVec, smallvec};

use super::Intrinsic;
use crate::LANES;

/// The vectors that hold a warp's lanes, in order. A predicate is a mask of 32-bit lanes.
pub type Parts = SmallVec<[Value; 4]>;

/// The size of a vector, which also decides the back end.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Width {
    /// 128 bits, for Cranelift.
    Narrow,
    /// 256 bits, for [`crate::avx`].
    Wide,
}

impl Width {
    pub fn bytes(self) -> usize {
        match self {
            Self::Narrow => 16,
            Self::Wide => 32,
        }
    }

    pub fn vector_type(self, ty: Ty) -> Type {
        self.vector_of(if ty == Ty::Pred { I32 } else { scalar_type(ty) })
    }

    pub fn vector_of(self, lane: Type) -> Type {
        lane.by(self.bytes() as u32 / lane.bytes()).expect("a lane divides a vector")
    }

    pub fn part_count(self, ty: Ty) -> usize {
        LANES / self.vector_type(ty).lane_count() as usize
    }
}

pub fn scalar_type(ty: Ty) -> Type {
    match ty {
        Ty::Pred => I8,
        Ty::I32 => I32,
        Ty::I64 => I64,
        Ty::F32 => F32,
        Ty::F64 => F64,
    }
}

pub fn block_args(values: &[Value]) -> SmallVec<[BlockArg; 4]> {
    values.iter().map(|&value| value.into()).collect()
}

pub struct Clif<'a> {
    pub builder: FunctionBuilder<'a>,
    pub width: Width,
    /// Those declared so far, by the type of their first operand.
    pub intrinsics: FxHashMap<(Intrinsic, Type), FuncRef>,
    /// The 64-bit masks that each narrowed mask was made of, so that widening it again is free.
    wide_masks: FxHashMap<Value, [Value; 2]>,
    /// Quotients by constants. An index's quotient, its remainder and their guards all need the same one.
    pub quotients: FxHashMap<(Option<Block>, Value, u64), Value>,
}

impl<'a> Deref for Clif<'a> {
    type Target = FunctionBuilder<'a>;

    fn deref(&self) -> &Self::Target {
        &self.builder
    }
}

impl DerefMut for Clif<'_> {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.builder
    }
}

impl<'a> Clif<'a> {
    pub fn new(builder: FunctionBuilder<'a>, width: Width) -> Self {
        let (intrinsics, wide_masks, quotients) = Default::default();
        Self { builder, width, intrinsics, wide_masks, quotients }
    }

    pub fn is_wide(&self) -> bool {
        self.width == Width::Wide
    }

    pub fn ty(&self, value: Value) -> Type {
        self.func.dfg.value_type(value)
    }

    /// Continues in a block that has all its predecessors, and returns its parameters.
    pub fn enter(&mut self, block: Block) -> Parts {
        self.seal_block(block);
        self.switch_to_block(block);
        self.block_params(block).into()
    }

    pub fn block_with(&mut self, params: impl IntoIterator<Item = Type>) -> Block {
        let block = self.create_block();
        for ty in params {
            self.append_block_param(block, ty);
        }
        block
    }

    pub fn cold_block(&mut self) -> Block {
        let block = self.create_block();
        self.set_cold_block(block);
        block
    }

    /// Goes on if `condition` is `wanted` (not zero, for true), and leaves for `otherwise` if not.
    pub fn require(&mut self, condition: Value, wanted: bool, otherwise: Block) {
        let next = self.create_block();
        let (nonzero, zero) = if wanted { (next, otherwise) } else { (otherwise, next) };
        self.ins().brif(condition, nonzero, &[], zero, &[]);
        self.enter(next);
    }

    /// A scalar with these bits, or a vector with them in each lane.
    pub fn constant(&mut self, ty: Type, bits: u64) -> Value {
        if ty.is_vector() {
            self.vector_constant(ty, &[bits; LANES][..ty.lane_count() as usize])
        } else if ty.is_float() {
            // This is one load, where a float constant would pass through an integer register.
            let vector = self.constant(self.width.vector_of(ty), bits);
            self.ins().extractlane(vector, 0)
        } else {
            self.ins().iconst(ty, (bits & u64::MAX >> (64 - ty.bits())) as i64)
        }
    }

    pub fn constant_like(&mut self, model: Value, bits: u64) -> Value {
        self.constant(self.ty(model), bits)
    }

    pub fn vector_constant(&mut self, ty: Type, lanes: &[u64]) -> Value {
        let bytes = lanes.iter().flat_map(|bits| bits.to_le_bytes().into_iter().take(ty.lane_type().bytes() as usize));
        let handle = self.func.dfg.constants.insert(bytes.collect());
        self.ins().vconst(ty, handle)
    }

    pub fn constant_parts(&mut self, ty: Ty, lanes: [u64; LANES]) -> Parts {
        let lanes = if ty == Ty::Pred { lanes.map(u64::wrapping_neg) } else { lanes };
        let vector = self.width.vector_type(ty);
        if lanes == [lanes[0]; LANES] {
            return Parts::from_elem(self.constant(vector, lanes[0]), self.width.part_count(ty));
        }
        lanes.chunks(vector.lane_count() as usize).map(|lanes| self.vector_constant(vector, lanes)).collect()
    }

    pub fn definition(&self, value: Value) -> Option<InstructionData> {
        self.func.dfg.value_def(value).inst().map(|inst| self.func.dfg.insts[inst])
    }

    fn as_constant(&self, value: Value) -> Option<i64> {
        match self.definition(value)? {
            InstructionData::UnaryImm { imm, .. } => Some(imm.bits()),
            _ => None,
        }
    }

    /// Folds scalar constants, of which lane 0 of the thread's number is one.
    pub fn add(&mut self, a: Value, b: Value) -> Value {
        match (self.as_constant(a), self.as_constant(b)) {
            (Some(addend), _) => self.add_constant(b, addend),
            (_, Some(addend)) => self.add_constant(a, addend),
            _ => self.ins().iadd(a, b),
        }
    }

    pub fn add_constant(&mut self, value: Value, addend: i64) -> Value {
        if addend == 0 {
            return value;
        }
        if let Some(constant) = self.as_constant(value) {
            return self.constant_like(value, constant.wrapping_add(addend) as u64);
        }
        let addend = self.constant_like(value, addend as u64);
        self.ins().iadd(value, addend)
    }

    pub fn and_constant(&mut self, value: Value, mask: u64) -> Value {
        let mask = self.constant_like(value, mask);
        self.ins().band(value, mask)
    }

    pub fn shift_left(&mut self, value: Value, count: u32) -> Value {
        let count = self.constant(I32, count.into());
        self.ins().ishl(value, count)
    }

    pub fn shift_right(&mut self, value: Value, count: u32) -> Value {
        let count = self.constant(I32, count.into());
        self.ins().ushr(value, count)
    }

    pub fn bitcast(&mut self, to: Type, value: Value) -> Value {
        if self.ty(value) == to {
            return value;
        }
        self.ins().bitcast(to, MemFlagsData::new().with_endianness(Endianness::Little), value)
    }

    /// Selects by a scalar condition, or by a mask with lanes as wide as those of `a` and `b`.
    pub fn choose(&mut self, condition: Value, a: Value, b: Value) -> Value {
        let ty = self.ty(a);
        if !ty.is_vector() {
            return self.ins().select(condition, a, b);
        }
        let [a, b] = [a, b].map(|value| self.bitcast(ty.as_int(), value));
        let chosen = self.ins().blendv(condition, a, b);
        self.bitcast(ty, chosen)
    }

    pub fn blend(&mut self, mask: &[Value], a: &[Value], b: &[Value]) -> Parts {
        let mask = self.fit_mask(mask, a.len());
        (0..a.len()).map(|part| self.choose(mask[part], a[part], b[part])).collect()
    }

    pub fn zip(&mut self, a: &[Value], b: &[Value], mut op: impl FnMut(&mut Self, Value, Value) -> Value) -> Parts {
        a.iter().zip(b).map(|(&a, &b)| op(self, a, b)).collect()
    }

    pub fn lane(&mut self, parts: &[Value], lane: usize) -> Value {
        let width = LANES / parts.len();
        self.ins().extractlane(parts[lane / width], (lane % width) as u8)
    }

    /// A vector whose lanes `lane` computes one by one.
    pub fn assemble(&mut self, count: usize, mut lane: impl FnMut(&mut Self, usize) -> Value) -> Value {
        let first = lane(self, 0);
        let ty = self.width.vector_of(self.ty(first));
        let start = self.ins().scalar_to_vector(ty, first);
        (1..count).fold(start, |vector, index| {
            let value = lane(self, index);
            self.ins().insertlane(vector, value, index as u8)
        })
    }

    /// Applies an operation that has no vector instruction.
    pub fn lane_by_lane<const N: usize>(
        &mut self,
        args: [Value; N],
        op: impl Fn(&mut Self, [Value; N]) -> Value,
    ) -> Value {
        let ty = self.ty(args[0]);
        if !ty.is_vector() {
            return op(self, args);
        }
        self.assemble(ty.lane_count() as usize, |this, lane| {
            let scalars = args.map(|arg| this.ins().extractlane(arg, lane as u8));
            op(this, scalars)
        })
    }

    /// Picks pieces of `piece` bytes from `a` followed by `b`, as many as fill a narrow vector of type `to`.
    pub fn pick(&mut self, to: Type, [a, b]: [Value; 2], piece: usize, picks: &[usize]) -> Value {
        if picks.iter().copied().eq(0..picks.len()) {
            return self.bitcast(to, a);
        }
        let bytes: ConstantData =
            picks.iter().flat_map(|pick| pick * piece..(pick + 1) * piece).map(|i| i as u8).collect();
        let bytes = self.func.dfg.immediates.push(bytes);
        let first = self.bitcast(I8X16, a);
        let second = if a == b { first } else { self.bitcast(I8X16, b) };
        let picked = self.ins().shuffle(first, second, bytes);
        self.bitcast(to, picked)
    }

    /// Gives each lane the value of its source.
    pub fn permute(&mut self, parts: &[Value], sources: [usize; LANES]) -> Parts {
        if self.is_wide() {
            return self.permute_wide(parts, sources);
        }
        let (ty, part_lanes) = (self.ty(parts[0]), LANES / parts.len());
        // Either there are two parts or a part has two lanes, so each result draws on two parts at most.
        let permute = |sources: &[usize]| {
            let first = sources[0] / part_lanes;
            let second = sources.iter().map(|source| source / part_lanes).find(|&part| part != first);
            let pick = |source: &usize| source % part_lanes + if source / part_lanes == first { 0 } else { part_lanes };
            let picks: Vec<usize> = sources.iter().map(pick).collect();
            self.pick(ty, [parts[first], parts[second.unwrap_or(first)]], ty.lane_type().bytes() as usize, &picks)
        };
        sources.chunks(part_lanes).map(permute).collect()
    }

    /// The low halves of 64-bit lanes.
    pub fn narrow(&mut self, parts: &[Value]) -> Parts {
        if self.is_wide() {
            return smallvec![self.intrinsic(Intrinsic::Narrow, I32X8, parts)];
        }
        parts.chunks(2).map(|pair| self.pick(I32X4, [pair[0], pair[1]], 4, &[0, 2, 4, 6])).collect()
    }

    pub fn narrow_mask(&mut self, mask: &[Value]) -> Parts {
        let narrow = self.narrow(mask);
        self.wide_masks.extend(narrow.iter().zip(mask.chunks(2)).map(|(&part, pair)| (part, [pair[0], pair[1]])));
        narrow
    }

    /// A predicate as a mask for each of `count` parts.
    pub fn fit_mask(&mut self, mask: &[Value], count: usize) -> Parts {
        if mask.len() == count {
            return mask.into();
        }
        let widen = |&part: &Value| match self.wide_masks.get(&part) {
            Some(wide) => Parts::from_slice(wide),
            None if self.is_wide() => self.cast_parts(Cast::Signed, Ty::I32, Ty::I64, &[part]),
            None => [[0, 0, 1, 1], [2, 2, 3, 3]].iter().map(|picks| self.pick(I64X2, [part; 2], 4, picks)).collect(),
        };
        mask.iter().flat_map(widen).collect()
    }

    /// One bit for each lane of a mask, in an `I32`.
    pub fn mask_to_bits(&mut self, mask: &[Value]) -> Value {
        if let [whole] = *mask {
            return self.ins().vhigh_bits(I32, whole);
        }
        let [low, high] = [mask[0], mask[1]].map(|part| self.ins().vhigh_bits(I32, part));
        let high = self.shift_left(high, 4);
        self.ins().iadd(low, high)
    }
}
