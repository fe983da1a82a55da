//! Lays out a function and writes its bytes: the hot blocks, the cold ones, the edges that need code of their own, and
//! the constants.

use rustc_hash::FxHashMap;

use super::allocate::{Allocation, Register, Residence, Step};
use super::format::XMM;
use super::opcodes::*;
use super::program::{Address, Class, Inst, Operand, Program, SLOT_BYTES, Virtual, Words};

const PAGE: i32 = 4096;
const LOOP_ALIGNMENT: usize = 32;
/// An instruction that does nothing, of each length.
const NOPS: [&[u8]; 9] = [
    &[],
    &[0x90],
    &[0x66, 0x90],
    &[0x0f, 0x1f, 0x00],
    &[0x0f, 0x1f, 0x40, 0x00],
    &[0x0f, 0x1f, 0x44, 0x00, 0x00],
    &[0x66, 0x0f, 0x1f, 0x44, 0x00, 0x00],
    &[0x0f, 0x1f, 0x80, 0x00, 0x00, 0x00, 0x00],
    &[0x0f, 0x1f, 0x84, 0x00, 0x00, 0x00, 0x00, 0x00],
];
const VZEROUPPER: [u8; 3] = [0xc5, 0xf8, 0x77];
const PUSH: u8 = 0x50;
const POP: u8 = 0x58;
const MOV_IMMEDIATE: u8 = 0xb8;
const RET: u8 = 0xc3;
const TRAP: u8 = 0xcc;
const LOCK: u8 = 0xf0;
const REX: u8 = 0x40;

const RAX: Residence = Operand::Register(Register::RAX);
const RDX: Residence = Operand::Register(Register::RDX);
const RSP: Residence = Operand::Register(Register::RSP);

pub fn function(program: &Program, allocation: &Allocation) -> Vec<u8> {
    let labels = vec![None; program.blocks.len()];
    let mut encoder = Encoder { program, bytes: vec![], labels, jumps: vec![], pooled: vec![] };
    encoder.prologue(allocation.frame_bytes);

    let mut order: Vec<usize> = (0..program.blocks.len()).collect();
    order.sort_by_key(|&block| program.blocks[block].is_cold);
    let mut detours = vec![];
    for (place, &number) in order.iter().enumerate() {
        let (block, placed, next) =
            (&program.blocks[number], &allocation.blocks[number], order.get(place + 1).copied());
        if block.loop_end.is_some() && !block.is_cold {
            encoder.align_loop();
        }
        encoder.bind(number);
        encoder.steps(&placed.steps);

        // One edge goes straight on: best one that closes a loop with moves, and else one to the next block.
        let rank = |&edge: &usize| {
            let to = block.edges[edge].to;
            (
                to <= number && !placed.edges[edge].is_empty(),
                Some(to) == next,
                program.blocks[to].is_cold == block.is_cold,
            )
        };
        let Some(straight) = (0..block.edges.len()).max_by_key(rank) else {
            encoder.epilogue();
            continue;
        };
        if let Some(condition) = block.condition {
            let (mut label, moves) = (block.edges[1 - straight].to, &placed.edges[1 - straight]);
            if !moves.is_empty() {
                detours.push((encoder.label(), moves, label));
                label = encoder.labels.len() - 1;
            }
            // The lowest bit of a condition negates it.
            encoder.jump(Some(condition as u8 ^ u8::from(straight == 0)), label);
        }
        encoder.steps(&placed.edges[straight]);
        if Some(block.edges[straight].to) != next {
            encoder.jump(None, block.edges[straight].to);
        }
    }
    for (label, moves, to) in detours {
        encoder.bind(label);
        encoder.steps(moves);
        encoder.jump(None, to);
    }
    encoder.finish()
}

/// Four bytes that hold the distance to something, from the end of their instruction.
struct Reference<T> {
    field: usize,
    end: usize,
    target: T,
}

struct Encoder<'a> {
    program: &'a Program,
    bytes: Vec<u8>,
    /// The blocks come first.
    labels: Vec<Option<usize>>,
    jumps: Vec<Reference<usize>>,
    pooled: Vec<Reference<Virtual>>,
}

impl Encoder<'_> {
    /// Makes an aligned frame. Each page of it is touched in turn, so that it cannot step over the stack's guard page.
    fn prologue(&mut self, frame_bytes: i32) {
        Register::CALLEE_SAVED.into_iter().for_each(|register| self.short(PUSH, false, register));
        self.transfer(Class::General, RAX, RSP);
        self.encode(with_immediate(AND.w(true), -SLOT_BYTES), None, None, RSP);
        for step in (0..frame_bytes).step_by(PAGE as usize).map(|done| PAGE.min(frame_bytes - done)) {
            self.encode(with_immediate(SUB.w(true), step), None, None, RSP);
            self.transfer(Class::General, Operand::Memory(Address::stack(0)), RAX);
        }
    }

    fn epilogue(&mut self) {
        self.transfer(Class::General, RSP, Operand::Memory(Address::stack(0)));
        Register::CALLEE_SAVED.into_iter().rev().for_each(|register| self.short(POP, false, register));
        self.bytes.extend(VZEROUPPER);
        self.bytes.push(RET);
    }

    fn finish(mut self) -> Vec<u8> {
        let resolve = |bytes: &mut Vec<u8>, field: usize, end: usize, target: usize| {
            bytes[field..field + 4].copy_from_slice(&(target as i32 - end as i32).to_le_bytes());
        };
        for Reference { field, end, target } in self.jumps {
            resolve(&mut self.bytes, field, end, self.labels[target].expect("every label is bound"));
        }
        let mut pool = FxHashMap::default();
        for Reference { field, end, target } in self.pooled {
            let start = *pool.entry(target).or_insert_with(|| {
                let (kind, size) =
                    (self.program.values[target], self.program.bytes(self.program.class(target)) as usize);
                let start = self.bytes.len().next_multiple_of(size);
                self.bytes.resize(start, TRAP);
                self.bytes.extend(kind.constant.into_iter().flatten().flat_map(u64::to_le_bytes).take(size));
                start
            });
            resolve(&mut self.bytes, field, end, start);
        }
        self.bytes
    }

    fn align_loop(&mut self) {
        let mut missing = self.bytes.len().next_multiple_of(LOOP_ALIGNMENT) - self.bytes.len();
        while missing > 0 {
            let nop = NOPS[missing.min(NOPS.len() - 1)];
            self.bytes.extend(nop);
            missing -= nop.len();
        }
    }

    fn label(&mut self) -> usize {
        self.labels.push(None);
        self.labels.len() - 1
    }

    fn bind(&mut self, label: usize) {
        self.labels[label] = Some(self.bytes.len());
    }

    fn jump(&mut self, condition: Option<u8>, label: usize) {
        let end = self.bytes.len() as isize + 2;
        if let Some(distance) = self.labels[label].and_then(|target| i8::try_from(target as isize - end).ok()) {
            return self.bytes.extend([condition.map_or(0xeb, |condition| 0x70 + condition), distance as u8]);
        }
        match condition {
            Some(condition) => self.bytes.extend([0x0f, 0x80 + condition]),
            None => self.bytes.push(0xe9),
        }
        self.jumps.push(Reference { field: self.bytes.len(), end: self.bytes.len() + 4, target: label });
        self.bytes.extend([0; 4]);
    }

    fn steps(&mut self, steps: &[Step]) {
        for step in steps {
            match *step {
                Step::Inst(inst) => self.instruction(inst),
                Step::Move { class, to, from } => self.transfer(class, to, from),
            }
        }
    }

    fn instruction(&mut self, Inst { code, result, operands: [first, second, third] }: Inst<Register>) {
        let register = |place| if let Operand::Register(register) = place { Some(register) } else { None };
        let written = result.map_or(Operand::Absent, Operand::Register);
        if let Some(mask) = register(third).filter(|third| third.class() == Class::Mask) {
            let (reg, vvvv) =
                if code.shape == Shape::Consume { (register(first), None) } else { (result, register(first)) };
            return self.encode_masked(code, reg, vvvv, second, mask.number());
        }
        match code.shape {
            Shape::Plain | Shape::Load => {
                let code = register(third).map_or(code, |mask| code.byte(mask.number() << 4));
                self.encode(code, result, register(first), second);
            }
            Shape::Tied | Shape::Fused => self.encode(code, result, register(third), second),
            Shape::InPlace => self.encode(code, None, None, written),
            Shape::Shift => self.encode(code, None, result, first),
            Shape::Extract => self.encode(code, register(first), None, written),
            Shape::Consume => self.encode(code, register(first), register(third), second),
            Shape::Set => {
                self.encode(code, None, None, written);
                self.encode(MOVZX_BYTE, result, None, written);
            }
            Shape::Accumulate(accumulation) => {
                self.transfer(Class::General, RAX, first);
                match accumulation {
                    // This is `cdq` or `cqo`.
                    Accumulation::Quotient { signed: true } => self.bytes.extend([REX | u8::from(code.w) << 3, 0x99]),
                    Accumulation::Quotient { signed: false } => self.encode(XOR, Some(Register::RDX), None, RDX),
                    Accumulation::HighProduct | Accumulation::Exchange => {}
                }
                self.encode(code, register(third), None, second);
                self.transfer(
                    Class::General,
                    written,
                    if accumulation == Accumulation::HighProduct { RDX } else { RAX },
                );
            }
        }
    }

    fn transfer(&mut self, class: Class, to: Residence, from: Residence) {
        let constant = if let Operand::Pooled(value) = from { self.program.values[value].constant } else { None };
        let bytes = self.program.vector_bytes as u8;
        match (class, to, from, constant) {
            _ if to == from => {}
            (Class::General, Operand::Register(to), _, Some([bits, ..])) => {
                let is_long = bits > u32::MAX.into();
                self.short(MOV_IMMEDIATE, is_long, to);
                self.bytes.extend(&bits.to_le_bytes()[..if is_long { 8 } else { 4 }]);
            }
            (Class::Vector, Operand::Register(register), _, Some(words)) if words == Words::default() => {
                self.encode(VPXOR.length(16), Some(register), Some(register), to);
            }
            (Class::General, Operand::Register(to), ..) => self.encode(MOV.w(true), Some(to), None, from),
            (Class::Vector, Operand::Register(to), ..) => {
                self.encode(VMOVAPS.length(bytes).reads(bytes), Some(to), None, from)
            }
            (Class::Mask, Operand::Register(to), ..) => self.encode(KMOV, Some(to), None, from),
            (Class::General, _, Operand::Register(from), _) => self.encode(MOV_STORE.w(true), Some(from), None, to),
            (Class::Vector, _, Operand::Register(from), _) => {
                self.encode(vmov_store(bytes.into()), Some(from), None, to)
            }
            (Class::Mask, _, Operand::Register(from), _) => self.encode(KMOV_STORE, Some(from), None, to),
            _ => unreachable!("a move has a register on one side"),
        }
    }

    /// An instruction that has its register in its opcode.
    fn short(&mut self, opcode: u8, w: bool, register: Register) {
        let extensions = u8::from(w) << 3 | register.number() >> 3;
        self.bytes.extend((extensions != 0).then_some(REX | extensions));
        self.bytes.push(opcode + register.number() % 8);
    }

    fn encode(&mut self, code: Code, reg: Option<Register>, vvvv: Option<Register>, rm: Residence) {
        self.encode_masked(code, reg, vvvv, rm, 0);
    }

    fn encode_masked(&mut self, code: Code, reg: Option<Register>, vvvv: Option<Register>, rm: Residence, mask: u8) {
        let (reg, vvvv) = (reg.map_or(code.digit, Register::number), vvvv.map_or(0, Register::number));
        let (base, index) = match rm {
            Operand::Register(register) => (register.number(), 0),
            Operand::Memory(Address { base, index, .. }) => {
                (base.unwrap_or(Register::RSP).number(), index.map_or(0, Register::number))
            }
            Operand::Pooled(_) | Operand::Absent => (0, 0),
        };
        let is_evex = code.form == Form::Evex || code.length > 32 || (reg | vvvv | base) >= 16;
        // EVEX has the fifth bit of a register in `r/m` where an index has its fourth.
        let rxb = (reg >> 3 & 1) << 2 | (index >> 3 | base >> 4) << 1 | base >> 3 & 1;
        if is_evex {
            self.evex_opcode(code, rxb, reg >> 4, vvvv, mask);
        } else {
            self.opcode(code, rxb, vvvv);
        }

        let modrm = |mode: u8, rm: u8| mode << 6 | (reg % 8) << 3 | (rm % 8);
        match rm {
            Operand::Register(_) => self.bytes.push(modrm(3, base)),
            Operand::Memory(address) => {
                // The number of `rsp` announces an index byte, where it means none. That of `rbp` needs an offset.
                let unit = if is_evex { code.reads.into() } else { 1 };
                let (mode, offset, offset_bytes) = match i8::try_from(address.offset / unit) {
                    _ if address.offset == 0 && base % 8 != 5 => (0, 0, 0),
                    Ok(units) if address.offset % unit == 0 => (1, units.into(), 1),
                    _ => (2, address.offset, 4),
                };
                if address.index.is_some() || base % 8 == 4 {
                    let index = address.index.unwrap_or(Register::RSP).number();
                    self.bytes.extend([modrm(mode, 4), address.shift << 6 | (index % 8) << 3 | (base % 8)]);
                } else {
                    self.bytes.push(modrm(mode, base));
                }
                self.bytes.extend(&offset.to_le_bytes()[..offset_bytes]);
            }
            Operand::Pooled(_) => self.bytes.extend([modrm(0, 5), 0, 0, 0, 0]),
            Operand::Absent => unreachable!("every instruction has an operand in `r/m`"),
        }
        let address_end = self.bytes.len();
        match code.immediate {
            Immediate::None => {}
            Immediate::Byte(byte) => self.bytes.push(byte),
            Immediate::Word(word) => self.bytes.extend(word.to_le_bytes()),
        }
        if let Operand::Pooled(target) = rm {
            self.pooled.push(Reference { field: address_end - 4, end: self.bytes.len(), target });
        }
    }

    fn evex_opcode(&mut self, code: Code, rxb: u8, high_reg: u8, vvvv: u8, mask: u8) {
        assert!(matches!(code.form, Form::Either | Form::Evex), "an instruction of AVX2 has an operand of AVX-512");
        let length = (code.length / XMM as u8).ilog2() as u8;
        self.bytes.extend([
            0x62,
            !rxb << 5 | (!high_reg & 1) << 4 | code.map as u8,
            u8::from(code.evex_w) << 7 | (!vvvv & 15) << 3 | 1 << 2 | code.prefix as u8,
            u8::from(code.zeroes) << 7 | length << 5 | (!vvvv >> 4 & 1) << 3 | mask,
            code.opcode,
        ]);
    }

    /// Writes the prefixes and the opcode. `rxb` has the fourth bits of the numbers in `reg`, the index and the base.
    fn opcode(&mut self, code: Code, rxb: u8, vvvv: u8) {
        let w = u8::from(code.w);
        if code.form != Form::Legacy {
            let last = (!vvvv & 15) << 3 | u8::from(code.length == 32) << 2 | code.prefix as u8;
            if code.map == Map::M0F && !code.w && rxb & 0b011 == 0 {
                self.bytes.extend([0xc5, (!rxb & 0b100) << 5 | last]);
            } else {
                self.bytes.extend([0xc4, !rxb << 5 | code.map as u8, w << 7 | last]);
            }
        } else {
            // Without a REX prefix, some numbers of byte registers name the second bytes of others.
            let has_bytes = code.shape == Shape::Set || code == MOVZX_BYTE || code == MOV_STORE_BYTE;
            self.bytes.extend((code.effect == Effect::Locks).then_some(LOCK));
            self.bytes.extend([None, Some(0x66), Some(0xf3), Some(0xf2)][code.prefix as usize]);
            self.bytes.extend((code.w || rxb != 0 || has_bytes).then_some(REX | w << 3 | rxb));
            self.bytes.extend([&[][..], &[0x0f], &[0x0f, 0x38], &[0x0f, 0x3a]][code.map as usize]);
        }
        self.bytes.push(code.opcode);
    }
}
