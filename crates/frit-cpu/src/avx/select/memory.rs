//! Addresses, loads, stores and atomics.

use cranelift_codegen::ir::types::I64;
use cranelift_codegen::ir::{AtomicRmwOp, InstructionData, Opcode, Type, Value};

use super::Selector;
use crate::avx::opcodes::*;
use crate::avx::program::Operand::{Absent, Memory, Register};
use crate::avx::program::{Address, Virtual};

impl Selector<'_> {
    fn address(&self, pointer: Value, offset: i32) -> Address<Virtual> {
        match self.definition(pointer) {
            Some(InstructionData::Binary { opcode: Opcode::Iadd, args: [base, addend] }) => {
                match self.immediate(I64, self.virtuals[addend]).and_then(|addend| addend.checked_add(offset)) {
                    Some(offset) => self.address(base, offset),
                    None => self.indexed(self.based(base, offset), addend),
                }
            }
            _ => self.based(pointer, offset),
        }
    }

    fn based(&self, base: Value, offset: i32) -> Address<Virtual> {
        match self.definition(base) {
            Some(InstructionData::StackAddr { stack_slot, offset: inner, .. }) => {
                Address::stack(self.slots[stack_slot] + i32::from(inner) + offset)
            }
            _ => Address { base: Some(self.virtuals[base]), index: None, shift: 0, offset },
        }
    }

    fn indexed(&self, address: Address<Virtual>, addend: Value) -> Address<Virtual> {
        if let Some(InstructionData::Binary { opcode: Opcode::Ishl, args: [index, count] }) = self.definition(addend)
            && let Some([shift @ 0..4, ..]) = self.words(self.virtuals[count])
        {
            return Address { index: Some(self.virtuals[index]), shift: shift as u8, ..address };
        }
        Address { index: Some(self.virtuals[addend]), ..address }
    }

    /// Adds with `lea`, which overwrites neither operand.
    pub fn add(&mut self, ty: Type, a: Value, b: Value) -> Virtual {
        let address = match self.immediate(ty, self.virtuals[b]) {
            Some(addend) => self.based(a, addend),
            None => self.indexed(self.based(a, 0), b),
        };
        self.produce(LEA.w(ty == I64), [Absent, Memory(address), Absent])
    }

    pub fn load(&mut self, opcode: Opcode, result: Value, pointer: Value, offset: i32) -> Virtual {
        let (ty, address) = (self.ty(result), self.address(pointer, offset));
        let code = match opcode {
            Opcode::Uload8 => MOVZX_BYTE,
            Opcode::Uload16 => MOVZX_HALF,
            _ if ty.is_int() => MOV.on(ty).shape(Shape::Load),
            _ => vmov_load(ty.bytes()),
        };
        self.loaded = (opcode == Opcode::Load).then_some((result, address));
        self.produce(code, [Absent, Memory(address), Absent])
    }

    pub fn store(&mut self, opcode: Opcode, value: Value, pointer: Value, offset: i32) {
        let (ty, whole) = (self.ty(value), self.virtuals[value]);
        let (code, source) = match (opcode, self.definition(value)) {
            (Opcode::Istore8, _) => (MOV_STORE_BYTE, whole),
            (Opcode::Istore16, _) => (MOV_STORE_HALF, whole),
            (_, Some(InstructionData::BinaryImm8 { opcode: Opcode::Extractlane, arg, imm })) => {
                let (half, lane) = self.half_with(ty, self.virtuals[arg], imm);
                let code = if lane == 0 { vmov_store(ty.bytes()) } else { VPEXTRD.w(ty.bits() == 64).byte(lane) };
                (code.storing(), half)
            }
            _ if ty.is_int() => (MOV_STORE.on(ty), whole),
            _ => (vmov_store(ty.bytes()), whole),
        };
        self.loaded = None;
        self.consume(code, [Register(source), Memory(self.address(pointer, offset)), Absent]);
    }

    pub fn store_masked(&mut self, value: Value, pointer: Value, mask: Value) {
        let [value, mask] = [value, mask].map(|arg| Register(self.virtuals[arg]));
        self.loaded = None;
        self.consume(VMASKMOVPS_STORE, [value, Memory(self.address(pointer, 0)), mask]);
    }

    pub fn address_or_atomic(&mut self, data: InstructionData, result: Value, args: &[Value]) -> Virtual {
        let (ty, arg) = (self.ty(result), |position: usize| Register(self.virtuals[args[position]]));
        let (code, operands) = match data {
            InstructionData::StackAddr { .. } => (LEA.w(true), [Absent, Memory(self.based(result, 0)), Absent]),
            InstructionData::AtomicRmw { op: AtomicRmwOp::Add, .. } => {
                (XADD.on(ty), [arg(1), Memory(self.address(args[0], 0)), Absent])
            }
            InstructionData::AtomicCas { .. } => (CMPXCHG.on(ty), [arg(1), Memory(self.address(args[0], 0)), arg(2)]),
            _ => unreachable!("the emitter writes other atomics as loops"),
        };
        self.loaded = None;
        self.produce(code, operands)
    }
}
