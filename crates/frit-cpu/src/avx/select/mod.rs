//! Chooses machine instructions for the live part of a function, in order.
//!
//! An instruction may look through its operands to theirs, as an address or a branch does. What that leaves unused is
//! dropped afterwards. Values that differ only in type share a virtual register.

mod convert;
mod live;
mod memory;
mod scalar;
mod vector;

use std::mem;

use cranelift_codegen::ir::{self, DataFlowGraph, FuncRef, Function, InstructionData, Opcode, StackSlot, Type, Value};
use cranelift_entity::{EntitySet, SecondaryMap};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::opcodes::{Code, Effect, Shape};
use super::program::{Address, Block, Class, Edge, Inst, Kind, Operand, Program, Virtual, Words};
use crate::emit::Intrinsic;

pub fn instructions(function: &Function) -> Program {
    let mut selector = Selector::new(function);
    for block in function.layout.blocks() {
        selector.block(function, block);
    }
    selector.program
}

struct Selector<'a> {
    dfg: &'a DataFlowGraph,
    live: EntitySet<Value>,
    program: Program,
    numbers: SecondaryMap<ir::Block, usize>,
    slots: SecondaryMap<StackSlot, i32>,
    intrinsics: SecondaryMap<FuncRef, Option<Intrinsic>>,
    virtuals: SecondaryMap<Value, Virtual>,
    constants: FxHashMap<Kind, Virtual>,
    /// The pure instructions since the last join. Every access works out its own address, and most are alike.
    computed: FxHashMap<Inst, Virtual>,
    /// The latest load, until something is stored.
    loaded: Option<(Value, Address<Virtual>)>,
    insts: Vec<Inst>,
}

fn class_of(ty: Type) -> Class {
    if ty.is_int() { Class::General } else { Class::Vector }
}

impl<'a> Selector<'a> {
    fn new(function: &'a Function) -> Self {
        let mut program = Program { frame_bytes: 32, ..Program::default() };
        let (mut numbers, mut slots, mut intrinsics) = (SecondaryMap::new(), SecondaryMap::new(), SecondaryMap::new());
        for block in function.layout.blocks() {
            numbers[block] = program.blocks.len();
            program.blocks.push(Block::default());
        }
        for (slot, data) in &function.sized_stack_slots {
            slots[slot] = program.frame_bytes;
            program.frame_bytes += data.size.next_multiple_of(32) as i32;
        }
        for (callee, data) in &function.dfg.ext_funcs {
            intrinsics[callee] = Intrinsic::named(&data.name);
        }
        Self {
            dfg: &function.dfg,
            live: live::values(function),
            program,
            numbers,
            slots,
            intrinsics,
            virtuals: SecondaryMap::with_capacity(function.dfg.num_values()),
            constants: FxHashMap::default(),
            computed: FxHashMap::default(),
            loaded: None,
            insts: vec![],
        }
    }

    fn block(&mut self, function: &Function, block: ir::Block) {
        let (dfg, number) = (self.dfg, self.numbers[block]);
        let predecessors = &self.program.blocks[number].predecessors;
        if predecessors.len() != 1 || predecessors[0] + 1 != number {
            self.computed = FxHashMap::default();
        }
        let follows_cold = number > 0 && predecessors.iter().all(|&before| self.program.blocks[before].is_cold);
        self.program.blocks[number].is_cold = follows_cold || function.layout.is_cold(block);
        self.loaded = None;

        for &param in dfg.block_params(block) {
            if number == 0 || self.live.contains(param) {
                self.virtuals[param] = self.program.fresh(class_of(dfg.value_type(param)));
                self.program.blocks[number].params.push(self.virtuals[param]);
            }
        }
        for inst in function.layout.block_insts(block) {
            match (dfg.insts[inst], dfg.inst_results(inst)) {
                (InstructionData::Jump { destination, .. }, _) => self.edge(number, destination),
                (InstructionData::Brif { arg, blocks, .. }, _) => {
                    self.program.blocks[number].condition = Some(self.test(arg));
                    blocks.into_iter().for_each(|call| self.edge(number, call));
                }
                (data, []) => self.statement(data, dfg.inst_args(inst)),
                (data, &[result, ..]) if self.live.contains(result) || data.opcode().can_store() => {
                    self.virtuals[result] = self.expression(data, dfg.inst_args(inst), result);
                }
                _ => {}
            }
        }
        self.program.blocks[number].insts = mem::take(&mut self.insts);
    }

    fn edge(&mut self, from: usize, call: ir::BlockCall) {
        let (pool, target) = (&self.dfg.value_lists, call.block(&self.dfg.value_lists));
        let passed =
            call.args(pool).zip(self.dfg.block_params(target)).filter(|&(_, &param)| self.live.contains(param));
        let args = passed.filter_map(|(arg, _)| arg.as_value()).map(|arg| self.virtuals[arg]).collect();
        let (to, blocks) = (self.numbers[target], &mut self.program.blocks);
        blocks[from].edges.push(Edge { to, args });
        if to > from {
            blocks[to].predecessors.push(from);
        } else {
            blocks[to].loop_end = Some(from + 1);
        }
    }

    fn statement(&mut self, data: InstructionData, args: &[Value]) {
        match data {
            InstructionData::Store { opcode, offset, .. } => self.store(opcode, args[0], args[1], offset.into()),
            InstructionData::Call { func_ref, .. } if self.intrinsics[func_ref] == Some(Intrinsic::StoreMasked) => {
                self.store_masked(args[0], args[1], args[2]);
            }
            _ => assert_eq!(data.opcode(), Opcode::Return, "the emitter writes no other statement"),
        }
    }

    fn expression(&mut self, data: InstructionData, args: &[Value], result: Value) -> Virtual {
        use Opcode::*;
        let (ty, opcode) = (self.ty(result), data.opcode());
        let operands: SmallVec<[Virtual; 3]> = args.iter().map(|&arg| self.virtuals[arg]).collect();
        match (data, opcode) {
            (InstructionData::UnaryImm { imm, .. }, _) => {
                let spare = 64 - ty.bits();
                self.integer(imm.bits() << spare >> spare)
            }
            (InstructionData::UnaryIeee32 { imm, .. }, _) => self.repeated(ty, imm.bits().into()),
            (InstructionData::UnaryIeee64 { imm, .. }, _) => self.repeated(ty, imm.bits()),
            (InstructionData::UnaryConst { constant_handle, .. }, _) => {
                let (words, _) = self.dfg.constants.get(constant_handle).as_slice().as_chunks();
                self.constant(Class::Vector, std::array::from_fn(|word| u64::from_le_bytes(words[word])))
            }
            (InstructionData::Call { func_ref, .. }, _) => {
                self.intrinsic(self.intrinsics[func_ref].expect("only intrinsics are called"), ty, &operands)
            }
            (InstructionData::Load { offset, .. }, _) => self.load(opcode, result, args[0], offset.into()),
            (_, AtomicLoad) => self.load(Load, result, args[0], 0),
            (_, StackAddr | AtomicRmw | AtomicCas) => self.address_or_atomic(data, result, args),
            (InstructionData::BinaryImm8 { imm, .. }, Extractlane) => self.extract(ty, operands[0], imm),
            (InstructionData::TernaryImm8 { imm, .. }, Insertlane) => self.insert(ty, operands[0], args[1], imm),
            (InstructionData::IntCompare { cond, .. }, _) if ty.is_vector() => {
                self.compare_lanes(cond, ty, operands[0], operands[1])
            }
            (InstructionData::FloatCompare { cond, .. }, _) if ty.is_vector() => {
                self.compare_floats(cond, self.ty(args[0]), operands[0], operands[1])
            }
            (_, Icmp | Fcmp) => self.truth(data, args),
            (_, Select | Blendv) if let Some(extreme) = self.float_extreme(ty, args) => extreme,
            (_, Select) => self.select(ty, args[0], operands[1], operands[2]),
            (_, Splat | ScalarToVector) => self.splat(ty, args[0]),
            (_, Fma) => self.fma(ty, args),
            (_, Bitcast | Ireduce | Sextend | Uextend | Fpromote | Fdemote | VhighBits)
            | (_, FcvtToSintSat | FcvtToUintSat | FcvtFromSint | FcvtFromUint) => {
                self.convert(opcode, self.ty(args[0]), ty, operands[0])
            }
            (_, Iadd) if ty.is_int() => self.add(ty, args[0], args[1]),
            _ if ty.is_int() => self.scalar(opcode, ty, &operands),
            _ => self.vector(opcode, ty, &operands),
        }
    }

    fn ty(&self, value: Value) -> Type {
        self.dfg.value_type(value)
    }

    fn definition(&self, value: Value) -> Option<InstructionData> {
        self.dfg.value_def(value).inst().map(|inst| self.dfg.insts[inst])
    }

    fn constant(&mut self, class: Class, words: Words) -> Virtual {
        let kind = Kind { class, constant: Some(words) };
        *self.constants.entry(kind).or_insert_with(|| self.program.values.push(kind))
    }

    fn integer(&mut self, value: i64) -> Virtual {
        self.constant(Class::General, [value as u64, 0, 0, 0])
    }

    /// A vector with these bits in each lane of `ty`.
    fn repeated(&mut self, ty: Type, bits: u64) -> Virtual {
        let word = if ty.lane_bits() == 64 { bits } else { bits << 32 | bits & 0xffff_ffff };
        self.constant(Class::Vector, [word; 4])
    }

    fn words(&self, value: Virtual) -> Option<Words> {
        self.program.values[value].constant
    }

    /// A constant that an instruction on `ty` can hold.
    fn immediate(&self, ty: Type, value: Virtual) -> Option<i32> {
        let [bits, ..] = self.words(value)?;
        if ty.bits() < 64 { Some(bits as i32) } else { i32::try_from(bits as i64).ok() }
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
        self.insts.push(Inst { code, result: None, operands });
    }
}
