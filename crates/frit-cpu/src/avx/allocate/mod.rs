//! Allocates registers in one walk over the blocks.
//!
//! When a register is needed and none is free, the value whose next use is farthest away gives up its own. It is stored
//! then, unless it was before, and later instructions read it from memory where they can. A block starts as its
//! likeliest predecessor ends, and a loop starts with what it uses most (`entry`). Every other edge gets the moves that
//! make it agree (`edges`). So a cold path saves and restores whatever it needs, and costs the hot one nothing.

mod edges;
mod entry;
mod lifetimes;
mod slots;
mod state;

use std::mem;

use cranelift_entity::SecondaryMap;
use smallvec::SmallVec;

use self::lifetimes::Lifetimes;
use self::slots::Slots;
pub use self::state::Register;
use self::state::{Registers, State};
use super::opcodes::{FMA_213, FMA_231, Shape};
use super::program::{Address, Class, Inst, Operand, Program, Virtual};

pub type Residence = Operand<Register>;

#[derive(Clone, Copy, PartialEq)]
pub enum Step {
    Inst(Inst<Register>),
    /// One of the two is a register. The flags are kept.
    Move {
        class: Class,
        to: Residence,
        from: Residence,
    },
}

pub struct PlacedBlock {
    pub steps: Vec<Step>,
    /// What is done on each edge, once it is taken.
    pub edges: SmallVec<[Vec<Step>; 2]>,
}

pub struct Allocation {
    pub blocks: Vec<PlacedBlock>,
    pub frame_bytes: i32,
}

pub fn registers(program: &Program) -> Allocation {
    let lifetimes = Lifetimes::new(program);
    let mut allocator = Allocator {
        program,
        slots: Slots::new(program, &lifetimes),
        lifetimes,
        hints: SecondaryMap::new(),
        entries: vec![],
        exits: vec![],
        state: State::new(program.isa),
        pinned: Registers::default(),
        block: 0,
        position: 0,
        steps: vec![],
    };
    let bodies: Vec<Vec<Step>> = (0..program.blocks.len()).map(|block| allocator.block(block)).collect();
    let place = |(from, steps): (usize, Vec<Step>)| PlacedBlock {
        steps,
        edges: program.blocks[from].edges.iter().map(|edge| allocator.reconcile(from, edge)).collect(),
    };
    Allocation { blocks: bodies.into_iter().enumerate().map(place).collect(), frame_bytes: allocator.slots.frame_bytes }
}

struct Allocator<'a> {
    program: &'a Program,
    lifetimes: Lifetimes,
    slots: Slots,
    /// The register that each family had last.
    hints: SecondaryMap<Virtual, Option<Register>>,
    /// How each block so far starts and ends.
    entries: Vec<State>,
    exits: Vec<State>,
    state: State,
    /// The registers that the instruction at hand needs.
    pinned: Registers,
    block: usize,
    position: u32,
    steps: Vec<Step>,
}

impl Allocator<'_> {
    fn block(&mut self, block: usize) -> Vec<Step> {
        (self.block, self.position) = (block, self.lifetimes.starts[block]);
        self.enter();
        self.entries.push(self.state);
        for &inst in &self.program.blocks[block].insts {
            self.position += 1;
            self.instruction(inst);
        }
        self.exits.push(self.state);
        mem::take(&mut self.steps)
    }

    fn instruction(&mut self, mut inst: Inst) {
        match inst.code.shape {
            Shape::Accumulate(_) => self.vacate(Registers::ACCUMULATORS),
            Shape::Fused => self.choose_fused_form(&mut inst),
            _ if inst.code.commutes => self.commute(&mut inst),
            _ => {}
        }
        inst.each_use(|value| self.state.find(value).into_iter().for_each(|register| self.pinned.insert(register)));

        let is_tied = matches!(inst.code.shape, Shape::Tied | Shape::InPlace | Shape::Fused);
        let mut operands = [Operand::Absent; 3];
        for (index, operand) in inst.operands.into_iter().enumerate().rev() {
            let may_be_home = (index == 0 && is_tied) || (index == 1 && inst.code.reads > 0);
            operands[index] = match operand {
                Operand::Register(value) if may_be_home => self.place(&self.state, value),
                Operand::Register(value) => Operand::Register(self.fetch(value)),
                Operand::Memory(address) => Operand::Memory(address.map(|value| self.fetch(value))),
                Operand::Absent | Operand::Pooled(_) => Operand::Absent,
            };
        }
        let overwritten = inst.result.filter(|_| is_tied).map(|result| {
            self.expendable(inst.operands[0]).unwrap_or_else(|| {
                let copy = self.claim(result);
                self.steps.push(Step::Move { class: copy.class(), to: Operand::Register(copy), from: operands[0] });
                copy
            })
        });

        // Any other result is written after all operands are read, so it may take the register of one.
        inst.each_use(|value| {
            self.expendable(Operand::Register(value)).into_iter().for_each(|register| self.state.release(register));
        });
        self.pinned = Registers::default();
        let result = inst.result.map(|result| {
            let register = overwritten.unwrap_or_else(|| self.claim(result));
            if self.lifetimes.spans[result].end > self.position {
                self.state.hold(register, result, false);
                self.hints[self.slots.families[result]].get_or_insert(register);
            }
            register
        });
        self.steps.push(Step::Inst(Inst { code: inst.code, result, operands }));
    }

    fn register(&self, operand: Operand<Virtual>) -> Option<Register> {
        if let Operand::Register(value) = operand { self.state.find(value) } else { None }
    }

    /// The register of an operand that has no later use.
    fn expendable(&self, operand: Operand<Virtual>) -> Option<Register> {
        match operand {
            Operand::Register(value) if self.lifetimes.spans[value].end <= self.position => self.state.find(value),
            _ => None,
        }
    }

    /// How well an operand suits being overwritten by `result`. One that is at home must be loaded in any case.
    fn aptness(&self, operand: Operand<Virtual>, result: Option<Virtual>) -> u8 {
        match (self.expendable(operand), operand) {
            (Some(register), _) => 3 + u8::from(result.and_then(|result| self.hint(result)) == Some(register)),
            (None, Operand::Register(_)) => 1 + u8::from(self.register(operand).is_none()),
            (None, _) => 0,
        }
    }

    /// Puts first the operand that is best overwritten, or second the one that is in memory.
    fn commute(&self, inst: &mut Inst) {
        let [a, b, _] = inst.operands;
        let is_better = match inst.code.shape {
            Shape::Tied => self.aptness(b, inst.result) > self.aptness(a, inst.result),
            _ => self.register(a).is_none() && self.register(b).is_some(),
        };
        if is_better {
            inst.operands.swap(0, 1);
        }
    }

    /// Orders the operands as the one to overwrite, the one that may be in memory, and the other.
    fn choose_fused_form(&self, inst: &mut Inst) {
        const ADDEND: usize = 2;
        let operands = inst.operands;
        let tied = (0..3).max_by_key(|&i| self.aptness(operands[i], inst.result)).expect("there are operands");
        let need = |i: usize| (matches!(operands[i], Operand::Memory(_)), self.register(operands[i]).is_none());
        let (a, b) = ((tied + 1) % 3, (tied + 2) % 3);
        let (memory, other) = if need(a) > need(b) { (a, b) } else { (b, a) };
        inst.operands = [tied, memory, other].map(|i| operands[i]);
        inst.code.opcode += match (tied, memory) {
            (ADDEND, _) => FMA_231,
            (_, ADDEND) => FMA_213,
            _ => 0,
        };
    }

    fn home(&self, value: Virtual) -> Residence {
        match self.program.is_constant(value) {
            true => Operand::Pooled(value),
            false => Operand::Memory(Address::stack(self.slots.offsets[value])),
        }
    }

    fn place(&self, state: &State, value: Virtual) -> Residence {
        state.find(value).map_or_else(|| self.home(value), Operand::Register)
    }

    fn hint(&self, value: Virtual) -> Option<Register> {
        self.hints[self.slots.families[value]]
    }

    /// Brings an operand into a register, and pins it there.
    fn fetch(&mut self, value: Virtual) -> Register {
        let register = self.state.find(value).unwrap_or_else(|| {
            let register = self.claim(value);
            let (to, from) = (Operand::Register(register), self.home(value));
            self.steps.push(Step::Move { class: register.class(), to, from });
            self.state.hold(register, value, true);
            register
        });
        self.pinned.insert(register);
        register
    }

    fn free_register(&self, value: Virtual) -> Option<Register> {
        let mut free = self.state.free(self.program.class(value)).without(self.pinned);
        let hint = self.hint(value).filter(|&hint| free.contains(hint));
        hint.or_else(|| free.without(Registers::ACCUMULATORS).next()).or_else(|| free.next())
    }

    /// Finds an empty register for a value, or empties one.
    fn claim(&mut self, value: Virtual) -> Register {
        self.free_register(value).unwrap_or_else(|| {
            let victim = self.victim(self.program.class(value));
            self.evict(victim);
            victim
        })
    }

    /// The register that is missed least, when all are taken.
    fn victim(&self, class: Class) -> Register {
        let candidates = Registers::of(class, self.program.isa).without(self.pinned);
        candidates.max_by_key(|&register| self.dispensability(register)).expect("no instruction needs every register")
    }

    /// A value that is saved costs no store, and often no load either.
    fn dispensability(&self, register: Register) -> u64 {
        let weight = if self.state.is_saved(register) { 3 } else { 1 };
        weight * self.distance(self.state.value(register))
    }

    fn distance(&self, value: Virtual) -> u64 {
        self.lifetimes.distance(value, self.block, self.position)
    }

    fn evict(&mut self, register: Register) {
        if !self.state.is_saved(register) {
            let (to, from) = (self.home(self.state.value(register)), Operand::Register(register));
            self.steps.push(Step::Move { class: register.class(), to, from });
        }
        self.state.release(register);
    }

    /// Empties and pins registers that an instruction destroys.
    fn vacate(&mut self, registers: Registers) {
        self.pinned = registers;
        let taken = self.state.taken();
        for register in registers.filter(|&register| taken.contains(register)) {
            let value = self.state.value(register);
            let Some(refuge) = self.free_register(value) else {
                self.evict(register);
                continue;
            };
            let [to, from] = [refuge, register].map(Operand::Register);
            self.steps.push(Step::Move { class: register.class(), to, from });
            self.state.hold(refuge, value, self.state.is_saved(register));
            self.state.release(register);
        }
    }
}
