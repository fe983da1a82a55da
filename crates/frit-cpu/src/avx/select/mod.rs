//! Chooses machine instructions for the live part of a function, in order.
//!
//! An instruction may look through its operands to theirs, as an address or a branch does. What that leaves unused is
//! dropped afterwards. Values that differ only in type share a virtual register.
//!
//! A vector of 32-bit lanes takes one register, and one of 64-bit lanes may take two *parts*.

mod convert;
mod lanes;
mod loads;
mod masks;
mod memory;
mod narrow;
mod runs;
mod scalar;
mod stores;
mod vector;

use std::{array, mem};

use cranelift_entity::{EntityRef, EntitySet, PrimaryMap, SecondaryMap};
use frit_kernel::{Binary, Ty};
use rustc_hash::FxHashMap;

use super::format::Format;
use super::opcodes::{Code, Effect, Shape, TZCNT};
use super::program::{Address, Block, Class, Edge, Inst, Kind, Operand, Program, SLOT_BYTES, Virtual, Words};
use crate::lanes::MAX_LANES;
use crate::machine::Isa;
use crate::vector::{self as ir, Function, Op, Type, Value};

/// The registers of a value. If it has one, both are that.
type Parts = [Virtual; 2];

pub fn instructions(function: &Function) -> Program {
    let (staging, frame) = (SLOT_BYTES, SLOT_BYTES + (MAX_LANES * size_of::<u64>()) as i32);
    let frame_bytes = frame + function.frame_bytes.next_multiple_of(SLOT_BYTES as u32) as i32;
    let (isa, blocks) = (function.machine.isa, function.blocks.keys().map(|_| Block::default()).collect());
    let mut selector = Selector {
        function,
        live: function.live_values(),
        program: Program {
            isa,
            vector_bytes: isa.vector_bytes() as i32,
            blocks,
            values: PrimaryMap::new(),
            frame_bytes,
        },
        staging,
        frame,
        virtuals: SecondaryMap::with_capacity(function.nodes.len()),
        constants: FxHashMap::default(),
        computed: FxHashMap::default(),
        long_masks: FxHashMap::default(),
        signed_loads: FxHashMap::default(),
        loaded: None,
        insts: vec![],
    };
    function.blocks.keys().for_each(|block| selector.block(block));
    selector.program
}

struct Selector<'a> {
    function: &'a Function,
    live: EntitySet<Value>,
    program: Program,
    /// Where in the machine's frame an access's indices are put, and where the function's own frame starts.
    staging: i32,
    frame: i32,
    virtuals: SecondaryMap<Value, Parts>,
    constants: FxHashMap<Kind, Virtual>,
    /// The pure instructions since the last join. Every access works out its own address, and most are alike.
    computed: FxHashMap<Inst, Virtual>,
    /// The masks of two parts that each joined mask was made of, so that splitting it again is free.
    long_masks: FxHashMap<Virtual, Parts>,
    /// What loads of narrow cells would give with signs.
    signed_loads: FxHashMap<Value, Virtual>,
    /// The latest load, until something is stored.
    loaded: Option<(Value, Address<Virtual>)>,
    insts: Vec<Inst>,
}

impl Selector<'_> {
    fn block(&mut self, block: ir::Block) {
        let (function, number) = (self.function, block.index());
        let (data, predecessors) = (&function.blocks[block], &self.program.blocks[number].predecessors);
        if predecessors.len() != 1 || predecessors[0] + 1 != number {
            self.computed = FxHashMap::default();
        }
        let follows_cold = number > 0 && predecessors.iter().all(|&before| self.program.blocks[before].is_cold);
        self.program.blocks[number].is_cold = follows_cold || data.is_cold;
        self.loaded = None;

        for param in data.params().filter(|&param| self.live.contains(param)).collect::<Vec<_>>() {
            let (ty, class) = (function.ty(param), self.class(function.ty(param)));
            self.virtuals[param] = self.each_part(ty, |this, _| {
                let part = this.program.fresh(class);
                this.program.blocks[number].params.push(part);
                part
            });
        }
        for value in data.body() {
            match function.op(value) {
                _ if !self.live.contains(value) => {}
                Op::Store(cell, location, value) => self.store(cell, location, value),
                Op::StoreLanes(id, value) => self.store_lanes(&function.accesses[id], value),
                op => self.virtuals[value] = self.expression(op, value),
            }
        }
        self.program.blocks[number].condition = data.condition.map(|condition| self.test(condition));
        data.edges.iter().for_each(|edge| self.edge(number, edge));
        self.program.blocks[number].insts = mem::take(&mut self.insts);
    }

    fn edge(&mut self, from: usize, edge: &ir::Edge) {
        let passed = edge.args.iter().zip(self.function.blocks[edge.to].params());
        let live = passed.filter(|&(_, param)| self.live.contains(param));
        let args =
            live.flat_map(|(&arg, _)| &self.virtuals[arg][..self.count(self.function.ty(arg))]).copied().collect();
        let (to, blocks) = (edge.to.index(), &mut self.program.blocks);
        blocks[from].edges.push(Edge { to, args });
        if to > from {
            blocks[to].predecessors.push(from);
        } else {
            blocks[to].loop_end = Some(from + 1);
        }
    }

    fn expression(&mut self, op: Op, result: Value) -> Parts {
        let (function, format) = (self.function, self.format_of(result));
        let ty = function.ty(result);
        let single = match op {
            Op::Param | Op::Store(..) | Op::StoreLanes(..) => unreachable!("{result} is no expression"),
            Op::Constant(bits) if format.is_general() => self.integer(bits as i64),
            Op::Constant(bits) if ty.lane != Ty::Pred => self.repeated(format, bits),
            Op::Constant(bits) => self.constant_mask(format, bits.wrapping_neg()),
            Op::Lanes(table) => return self.constant_lanes(ty, &function.tables[table]),

            Op::Unary(_, a) if ty == ir::MASK => self.not_mask(format, self.whole(a)),
            Op::Unary(op, a) if format.is_general() => self.scalar_unary(op, ty.lane, self.whole(a)),
            Op::Unary(op, a) => return self.map([a], |this, [a]| this.unary(op, format, a)),
            Op::Binary(op, a, b) if ty == ir::MASK => self.combine_masks(op, self.whole(a), self.whole(b)),
            Op::Binary(Binary::Add, a, b) if format.is_general() => self.add(format, a, b),
            Op::Binary(op, a, b) if format.is_general() => self.scalar(op, format, self.whole(a), self.whole(b)),
            Op::Binary(Binary::SShr, a, b) if let Some(loaded) = self.signed_load(a, b) => return loaded,
            Op::Binary(Binary::Or, a, b) if let Some(rotated) = self.rotation(a, b) => return rotated,
            Op::Binary(op, a, b) => return self.map([a, b], |this, [a, b]| this.binary(op, format, a, b)),
            Op::Compare(comparison) if ty.is_vector => self.compare_vectors(comparison),
            Op::Compare(comparison) => self.truth(comparison),
            Op::Fma(a, b, c) => return self.fma([a, b, c]),
            Op::Select(condition, a, b) => return self.select(condition, a, b),
            Op::Cast(cast, a) => return self.cast(cast, a, ty),
            Op::TrailingZeros(a) => self.apply(TZCNT.on(format), [self.whole(a)]),

            Op::Splat(a) if ty == ir::MASK => self.splat_mask(self.whole(a)),
            Op::Splat(a) => self.splat(format, a),
            Op::Extract(a, lane) => {
                let (from, lane) = (self.format_of(a), usize::from(lane));
                self.extract(from, self.virtuals[a][lane / from.lanes()], lane % from.lanes())
            }
            Op::Permute(a, sources) => return self.permute(a, sources),
            Op::Bits(mask) => self.mask_to_bits(self.whole(mask)),
            Op::Mask(bits) => self.bits_to_mask(self.whole(bits)),

            Op::Frame(_) | Op::FetchAdd(..) | Op::CompareExchange { .. } => self.frame_or_atomic(op, result),
            Op::Load(cell, location) => self.load(cell, location, result),
            Op::LoadLanes(id) => {
                self.offer_signs(&function.accesses[id], result);
                return self.load_lanes(&function.accesses[id]);
            }
        };
        [single; 2]
    }

    fn is_avx512(&self) -> bool {
        self.function.machine.isa == Isa::Avx512
    }

    /// The format of each part.
    fn format(&self, ty: Type) -> Format {
        let machine = self.function.machine;
        let whole = Format::new(ty.lane, if ty.is_vector { machine.lanes } else { 1 });
        whole.resized(whole.bytes.min(machine.isa.vector_bytes()))
    }

    fn format_of(&self, value: Value) -> Format {
        self.format(self.function.ty(value))
    }

    /// How many parts a value has.
    fn count(&self, ty: Type) -> usize {
        1 + usize::from(ty.is_vector && self.format(ty).lanes() < self.function.machine.lanes)
    }

    fn class(&self, ty: Type) -> Class {
        if ty == ir::MASK && self.is_avx512() {
            return Class::Mask;
        }
        if self.format(ty).is_general() { Class::General } else { Class::Vector }
    }

    /// The register of a value that has one.
    fn whole(&self, value: Value) -> Virtual {
        self.virtuals[value][0]
    }

    fn each_part(&mut self, ty: Type, mut part: impl FnMut(&mut Self, usize) -> Virtual) -> Parts {
        let first = part(self, 0);
        [first, if self.count(ty) == 2 { part(self, 1) } else { first }]
    }

    /// Applies an operation to each part of its operands.
    fn map<const N: usize>(&mut self, args: [Value; N], op: impl Fn(&mut Self, [Virtual; N]) -> Virtual) -> Parts {
        self.each_part(self.function.ty(args[0]), |this, part| op(this, args.map(|arg| this.virtuals[arg][part])))
    }

    fn constant(&mut self, class: Class, words: Words) -> Virtual {
        let kind = Kind { class, constant: Some(words) };
        *self.constants.entry(kind).or_insert_with(|| self.program.values.push(kind))
    }

    fn small_constant(&mut self, class: Class, bits: u64) -> Virtual {
        self.constant(class, array::from_fn(|word| if word == 0 { bits } else { 0 }))
    }

    fn integer(&mut self, value: i64) -> Virtual {
        self.small_constant(Class::General, value as u64)
    }

    /// A vector with these bits in each lane, which serves for every length.
    fn repeated(&mut self, format: Format, bits: u64) -> Virtual {
        let word = if format.is_long() { bits } else { bits << 32 | bits & 0xffff_ffff };
        self.constant(Class::Vector, array::from_fn(|_| word))
    }

    /// A vector with bits of its own in each lane.
    fn tabulated(&mut self, format: Format, lane: impl Fn(usize) -> u64) -> Virtual {
        let word = |word: usize| match word * 8 < format.bytes {
            true if format.is_long() => lane(word),
            true => lane(2 * word + 1) << 32 | lane(2 * word) & 0xffff_ffff,
            false => 0,
        };
        self.constant(Class::Vector, array::from_fn(word))
    }

    fn constant_lanes(&mut self, ty: Type, lanes: &[u64; MAX_LANES]) -> Parts {
        let format = self.format(ty);
        self.each_part(ty, |this, part| match ty.lane {
            Ty::Pred => this.constant_mask(format, lanes.iter().rev().fold(0, |bits, lane| bits << 1 | lane)),
            _ => this.tabulated(format, |lane| lanes[part * format.lanes() + lane]),
        })
    }

    fn words(&self, value: Virtual) -> Option<Words> {
        self.program.values[value].constant
    }

    /// The bits that all lanes of a constant have.
    fn repeated_bits(&self, format: Format, value: Virtual) -> Option<u64> {
        let words = self.words(value)?;
        let bits = if format.is_long() { words[0] } else { words[0] >> 32 };
        let is_even = format.is_long() || words[0] as u32 == bits as u32;
        (is_even && words.iter().all(|&word| word == words[0])).then_some(bits)
    }

    /// A constant that an instruction on general registers can hold.
    fn immediate(&self, format: Format, value: Virtual) -> Option<i32> {
        let [bits, ..] = self.words(value)?;
        if format.is_long() { i32::try_from(bits as i64).ok() } else { Some(bits as i32) }
    }

    /// Emits an instruction on registers.
    fn apply<const N: usize>(&mut self, code: Code, args: [Virtual; N]) -> Virtual {
        let mut operands = [Operand::Absent; 3];
        let first = usize::from(N == 1 && code.shape == Shape::Plain);
        operands[first..first + N].copy_from_slice(&args.map(Operand::Register));
        self.produce(code, operands)
    }

    fn produce(&mut self, code: Code, operands: [Operand<Virtual>; 3]) -> Virtual {
        let inst = Inst { code, result: None, operands };
        let mut append = || {
            let result = self.program.fresh(code.class);
            self.insts.push(Inst { result: Some(result), ..inst });
            result
        };
        let is_pure = code.effect == Effect::None && (code.reads == 0 || !inst.has_address());
        if is_pure { *self.computed.entry(inst).or_insert_with(append) } else { append() }
    }

    fn consume(&mut self, code: Code, operands: [Operand<Virtual>; 3]) {
        self.loaded = self.loaded.filter(|_| !code.writes_memory());
        self.insts.push(Inst { code, result: None, operands });
    }
}
