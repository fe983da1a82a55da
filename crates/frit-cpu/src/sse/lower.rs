//! Blocks, constants, and the moving of lanes.

use cranelift_codegen::cursor::{Cursor, FuncCursor};
use cranelift_codegen::ir::types::{F32, F64, I8, I8X16, I32, I32X4, I64, I64X2};
use cranelift_codegen::ir::{
    self, AbiParam, BlockArg, ConstantData, Endianness, InstBuilder, MemFlagsData, Signature, StackSlot, StackSlotData,
    StackSlotKind, Type, UserFuncName, Value,
};
use cranelift_codegen::isa::CallConv;
use cranelift_entity::{EntitySet, PrimaryMap, SecondaryMap};
use frit_kernel::Ty;
use frit_types::Direction;
use smallvec::{SmallVec, smallvec};

use crate::lanes::MAX_LANES;
use crate::vector::{self, Block, Edge, Function, Op};

pub const PART_BYTES: usize = 16;

/// The vectors that hold a warp's lanes, in order, or one scalar.
pub type Parts = SmallVec<[Value; 4]>;

pub struct Lowering<'a> {
    pub source: &'a Function,
    pub cursor: FuncCursor<'a>,
    pub parts: SecondaryMap<vector::Value, Parts>,
    live: EntitySet<vector::Value>,
    blocks: PrimaryMap<Block, ir::Block>,
    frame: StackSlot,
    /// Where a vector is put, so that its lanes can be loaded.
    pub staging: StackSlot,
}

pub fn function(source: &Function, convention: CallConv) -> ir::Function {
    let mut signature = Signature::new(convention);
    let params = source.blocks.values().take(1).flat_map(|entry| entry.params());
    signature.params.extend(params.map(|param| AbiParam::new(part_type(source.ty(param)))));
    let mut function = ir::Function::with_name_signature(UserFuncName::testcase(&source.name), signature);
    let [frame, staging] = [source.frame_bytes, (MAX_LANES * size_of::<u64>()) as u32].map(|bytes| {
        function.create_sized_stack_slot(StackSlotData::new(
            StackSlotKind::ExplicitSlot,
            bytes,
            PART_BYTES.ilog2() as u8,
        ))
    });
    let blocks = source.blocks.keys().map(|_| function.dfg.make_block()).collect();
    let (cursor, parts, live) = (FuncCursor::new(&mut function), SecondaryMap::new(), source.live_values());
    let mut lowering = Lowering { source, cursor, parts, live, blocks, frame, staging };
    source.blocks.keys().for_each(|block| lowering.block(block));
    function
}

pub fn part_type(ty: vector::Type) -> Type {
    let lane = match ty.lane {
        Ty::Pred if !ty.is_vector => I8,
        Ty::Pred | Ty::I32 => I32,
        Ty::I64 => I64,
        Ty::F32 => F32,
        Ty::F64 => F64,
    };
    if ty.is_vector { lane.by(PART_BYTES as u32 / lane.bytes()).expect("a lane divides a vector") } else { lane }
}

impl Lowering<'_> {
    fn block(&mut self, block: Block) {
        let (source, own) = (self.source, self.blocks[block]);
        let data = &source.blocks[block];
        self.cursor.func.layout.append_block(own);
        if data.is_cold {
            self.cursor.func.layout.set_cold(own);
        }
        self.cursor.goto_bottom(own);
        for param in data.params().filter(|&param| self.live.contains(param)) {
            let (ty, count) = (part_type(source.ty(param)), self.count(source.ty(param)));
            self.parts[param] = (0..count).map(|_| self.cursor.func.dfg.append_block_param(own, ty)).collect();
        }
        for value in data.body() {
            if self.live.contains(value) {
                self.parts[value] = self.operation(value);
            }
        }
        let edges: SmallVec<[_; 2]> = data.edges.iter().map(|edge| (self.blocks[edge.to], self.args(edge))).collect();
        match (data.condition, &edges[..]) {
            (Some(condition), [a, b]) => self.cursor.ins().brif(self.parts[condition][0], a.0, &a.1, b.0, &b.1),
            (_, [(to, args)]) => self.cursor.ins().jump(*to, args),
            _ => self.cursor.ins().return_(&[]),
        };
    }

    fn args(&self, edge: &Edge) -> Vec<BlockArg> {
        let passed = edge.args.iter().zip(self.source.blocks[edge.to].params());
        let live = passed.filter(|&(_, param)| self.live.contains(param));
        live.flat_map(|(&arg, _)| &self.parts[arg]).map(|&part| part.into()).collect()
    }

    fn operation(&mut self, value: vector::Value) -> Parts {
        let source = self.source;
        let ty = || source.ty(value);
        match source.op(value) {
            Op::Param => unreachable!("parameters come first"),
            Op::Constant(bits) => smallvec![self.constant(ty(), &[bits; MAX_LANES]); self.count(ty())],
            Op::Lanes(table) => self.constants(ty(), &source.tables[table]),
            Op::Unary(op, a) => self.map([a], |this, [a]| this.unary(op, a)),
            Op::Binary(op, a, b) => self.binary_parts(op, a, b),
            Op::Compare(comparison) => {
                let (direction, signed) = (comparison.direction, comparison.signed);
                let masks = self.map(comparison.operands, |this, [a, b]| this.compare(direction, signed, a, b));
                if masks.len() > self.count(ty()) { self.narrow(&masks) } else { masks }
            }
            Op::Fma(a, b, c) => self.map([a, b, c], |this, [a, b, c]| this.cursor.ins().fma(a, b, c)),
            Op::Select(condition, a, b) => self.select(condition, a, b),
            Op::Cast(cast, a) => self.cast_parts(cast, a, ty()),
            Op::TrailingZeros(a) => self.map([a], |this, [a]| this.cursor.ins().ctz(a)),
            Op::Splat(a) => {
                let scalar = self.parts[a][0];
                let lane = if ty().lane == Ty::Pred { self.cursor.ins().bmask(I32, scalar) } else { scalar };
                smallvec![self.cursor.ins().splat(part_type(ty()), lane); self.count(ty())]
            }
            Op::Extract(a, lane) => smallvec![self.lane(a, lane.into())],
            Op::Permute(a, sources) => self.permute(a, sources),
            Op::Bits(mask) => smallvec![self.bits(mask)],
            Op::Mask(bits) => self.mask(self.parts[bits][0]),
            Op::Frame(start) => smallvec![self.cursor.ins().stack_addr(I64, self.frame, start as i32)],
            Op::Load(cell, at) => smallvec![self.load(cell, self.parts[at.pointer][0], at.offset)],
            Op::Store(cell, at, value) => {
                self.store(cell, self.parts[at.pointer][0], at.offset, self.parts[value][0]);
                Parts::new()
            }
            Op::LoadLanes(id) => self.load_lanes(&source.accesses[id]),
            Op::StoreLanes(id, value) => {
                self.store_lanes(&source.accesses[id], value);
                Parts::new()
            }
            Op::FetchAdd(pointer, addend) => self.map([pointer, addend], |this, [pointer, addend]| {
                let (flags, op) = (MemFlagsData::trusted(), ir::AtomicRmwOp::Add);
                this.cursor.ins().atomic_rmw(part_type(ty()), flags, op, pointer, addend)
            }),
            Op::CompareExchange { pointer, expected, new } => self.map([pointer, expected, new], |this, [a, b, c]| {
                this.cursor.ins().atomic_cas(MemFlagsData::trusted(), a, b, c)
            }),
        }
    }

    pub fn ty(&self, value: Value) -> Type {
        self.cursor.func.dfg.value_type(value)
    }

    /// How many parts a value has.
    pub fn count(&self, ty: vector::Type) -> usize {
        if ty.is_vector { self.source.machine.lanes / part_type(ty).lane_count() as usize } else { 1 }
    }

    /// Applies an operation to each part of its operands.
    pub fn map<const N: usize>(
        &mut self,
        args: [vector::Value; N],
        op: impl Fn(&mut Self, [Value; N]) -> Value,
    ) -> Parts {
        (0..self.parts[args[0]].len()).map(|part| op(self, args.map(|arg| self.parts[arg][part]))).collect()
    }

    pub fn integer(&mut self, ty: Type, bits: u64) -> Value {
        self.cursor.ins().iconst(ty, bits as i64)
    }

    /// A scalar or a part, from the first of `lanes`.
    pub fn constant(&mut self, ty: vector::Type, lanes: &[u64]) -> Value {
        if !ty.is_vector && !ty.lane.is_float() {
            return self.integer(part_type(ty), lanes[0]);
        }
        let part = part_type(vector::Type::vector(ty.lane));
        let lanes = lanes.iter().map(|&bits| if ty.lane == Ty::Pred { bits.wrapping_neg() } else { bits });
        let bytes = lanes.flat_map(|bits| bits.to_le_bytes().into_iter().take(part.lane_type().bytes() as usize));
        let handle = self.cursor.func.dfg.constants.insert(bytes.take(PART_BYTES).collect());
        let vector = self.cursor.ins().vconst(part, handle);
        // This is one load, where a float constant would pass through an integer register.
        if ty.is_vector { vector } else { self.cursor.ins().extractlane(vector, 0) }
    }

    fn constants(&mut self, ty: vector::Type, lanes: &[u64]) -> Parts {
        let parts = lanes[..self.source.machine.lanes].chunks(part_type(ty).lane_count() as usize);
        parts.map(|lanes| self.constant(ty, lanes)).collect()
    }

    pub fn bitcast(&mut self, to: Type, value: Value) -> Value {
        if self.ty(value) == to {
            return value;
        }
        self.cursor.ins().bitcast(to, MemFlagsData::new().with_endianness(Endianness::Little), value)
    }

    pub fn lane(&mut self, vector: vector::Value, lane: usize) -> Value {
        let width = self.source.machine.lanes / self.parts[vector].len();
        self.cursor.ins().extractlane(self.parts[vector][lane / width], (lane % width) as u8)
    }

    /// A part whose lanes `lane` computes one by one. Those that it leaves out hold anything.
    pub fn assemble(&mut self, ty: Type, mut lane: impl FnMut(&mut Self, usize) -> Option<Value>) -> Value {
        let mut part = None;
        for index in 0..ty.lane_count() as usize {
            part = match (part, lane(self, index)) {
                (_, None) => part,
                (None, Some(scalar)) => Some(self.cursor.ins().splat(ty, scalar)),
                (Some(part), Some(scalar)) => Some(self.cursor.ins().insertlane(part, scalar, index as u8)),
            };
        }
        part.unwrap_or_else(|| {
            let zero = self.constant(vector::MASK, &[0; MAX_LANES]);
            self.bitcast(ty, zero)
        })
    }

    /// The same for a whole vector.
    pub fn assemble_all(&mut self, ty: vector::Type, mut lane: impl FnMut(&mut Self, usize) -> Value) -> Parts {
        let (count, ty) = (self.count(ty), part_type(ty));
        let firsts = (0..count).map(|part| part * ty.lane_count() as usize);
        firsts.map(|first| self.assemble(ty, |this, index| Some(lane(this, first + index)))).collect()
    }

    /// Picks pieces of `piece` bytes from `a` followed by `b`, as many as fill a part of type `to`.
    pub fn pick(&mut self, to: Type, [a, b]: [Value; 2], piece: usize, picks: &[usize]) -> Value {
        if picks.iter().copied().eq(0..picks.len()) {
            return self.bitcast(to, a);
        }
        let bytes: ConstantData =
            picks.iter().flat_map(|pick| pick * piece..(pick + 1) * piece).map(|i| i as u8).collect();
        let bytes = self.cursor.func.dfg.immediates.push(bytes);
        let first = self.bitcast(I8X16, a);
        let second = if a == b { first } else { self.bitcast(I8X16, b) };
        let picked = self.cursor.ins().shuffle(first, second, bytes);
        self.bitcast(to, picked)
    }

    /// The low halves of 64-bit lanes.
    pub fn narrow(&mut self, parts: &[Value]) -> Parts {
        parts.chunks(2).map(|pair| self.pick(I32X4, [pair[0], pair[1]], 4, &[0, 2, 4, 6])).collect()
    }

    fn select(&mut self, condition: vector::Value, a: vector::Value, b: vector::Value) -> Parts {
        if !self.source.ty(a).is_vector {
            return self.map([condition, a, b], |this, [condition, a, b]| this.cursor.ins().select(condition, a, b));
        }
        let [masks, a, b] = [condition, a, b].map(|value| self.parts[value].clone());
        let choose = |part: usize| {
            let mask = match a.len() > masks.len() {
                true => self.pick(I64X2, [masks[part / 2]; 2], 4, &[[0, 0, 1, 1], [2, 2, 3, 3]][part % 2]),
                false => masks[part],
            };
            let mask = self.bitcast(self.ty(a[part]), mask);
            self.cursor.ins().bitselect(mask, a[part], b[part])
        };
        (0..a.len()).map(choose).collect()
    }

    fn permute(&mut self, vector: vector::Value, sources: vector::Value) -> Parts {
        let (parts, lanes) = (self.parts[vector].clone(), self.source.machine.lanes);
        let Some(known) = self.source.as_lanes(sources) else { return self.permute_in_memory(vector, sources) };
        let (ty, width) = (self.ty(parts[0]), lanes / parts.len());
        let permute = |sources: &[u64]| {
            let sources: SmallVec<[usize; 4]> = sources.iter().map(|&source| source as usize % lanes).collect();
            let first = sources[0] / width;
            let second = sources.iter().map(|source| source / width).find(|&part| part != first).unwrap_or(first);
            let pick = |source: &usize| {
                Some([first, second].iter().position(|&part| part == source / width)? * width + source % width)
            };
            match sources.iter().map(pick).collect::<Option<Vec<usize>>>() {
                Some(picks) => self.pick(ty, [parts[first], parts[second]], PART_BYTES / width, &picks),
                None => self.assemble(ty, |this, lane| Some(this.lane(vector, sources[lane]))),
            }
        };
        known[..lanes].chunks(width).map(permute).collect()
    }

    fn bits(&mut self, mask: vector::Value) -> Value {
        let nibbles = self.map([mask], |this, [part]| this.cursor.ins().vhigh_bits(I32, part));
        let append = |high, low| {
            let count = self.integer(I32, I32X4.lane_count().into());
            let high = self.cursor.ins().ishl(high, count);
            self.cursor.ins().iadd(high, low)
        };
        nibbles.into_iter().rev().reduce(append).expect("a mask has parts")
    }

    fn mask(&mut self, bits: Value) -> Parts {
        let everywhere = self.cursor.ins().splat(I32X4, bits);
        let own_bits: [u64; MAX_LANES] = std::array::from_fn(|lane| 1 << lane);
        let own_bits = self.constants(vector::Type::vector(Ty::I32), &own_bits);
        let test = |own| {
            let kept = self.cursor.ins().band(everywhere, own);
            self.compare(Direction::Eq, false, kept, own)
        };
        own_bits.into_iter().map(test).collect()
    }
}
