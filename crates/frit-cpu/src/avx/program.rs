//! Machine instructions in SSA form, on virtual registers.

use cranelift_entity::{PrimaryMap, entity_impl};
use smallvec::SmallVec;

use super::opcodes::{Code, Condition};
use crate::machine::Isa;

#[derive(Clone, Copy, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Virtual(u32);
entity_impl!(Virtual);

/// A kind of register. The bits that a value does not need hold anything, except that a condition is all of 0 or 1.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Class {
    General,
    /// Vectors, and scalar floats in their first lane.
    Vector,
    /// The mask registers of AVX-512.
    Mask,
}

impl Class {
    pub const ALL: [Self; 3] = [Self::General, Self::Vector, Self::Mask];
}

/// What the frame and its parts are aligned to.
pub const SLOT_BYTES: i32 = 64;

/// The contents of a register, least significant word first.
pub type Words = [u64; 8];

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Address<R> {
    /// The stack pointer, if none.
    pub base: Option<R>,
    pub index: Option<R>,
    /// How far the index is shifted left: 3 at most.
    pub shift: u8,
    pub offset: i32,
}

impl<R> Address<R> {
    pub fn stack(offset: i32) -> Self {
        Self { base: None, index: None, shift: 0, offset }
    }

    pub fn map<S>(self, mut f: impl FnMut(R) -> S) -> Address<S> {
        Address { base: self.base.map(&mut f), index: self.index.map(f), shift: self.shift, offset: self.offset }
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Operand<R> {
    Absent,
    Register(R),
    Memory(Address<R>),
    /// A constant's place in the pool after the code. Only the allocator makes these.
    Pooled(Virtual),
}

/// The code's [`Shape`](super::opcodes::Shape) says what each operand is for.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Inst<R = Virtual> {
    pub code: Code,
    pub result: Option<R>,
    pub operands: [Operand<R>; 3],
}

impl Inst {
    pub fn each_use(&self, mut visit: impl FnMut(Virtual)) {
        for operand in &self.operands {
            match *operand {
                Operand::Register(value) => visit(value),
                Operand::Memory(address) => address.base.into_iter().chain(address.index).for_each(&mut visit),
                Operand::Absent | Operand::Pooled(_) => {}
            }
        }
    }

    pub fn rename_uses(&mut self, new: impl Fn(Virtual) -> Virtual) {
        for operand in &mut self.operands {
            match operand {
                Operand::Register(value) => *value = new(*value),
                Operand::Memory(address) => *address = address.map(&new),
                Operand::Absent | Operand::Pooled(_) => {}
            }
        }
    }

    pub fn has_address(&self) -> bool {
        self.operands.iter().any(|operand| matches!(operand, Operand::Memory(_)))
    }
}

pub struct Edge {
    pub to: usize,
    pub args: Vec<Virtual>,
}

#[derive(Default)]
pub struct Block {
    pub params: Vec<Virtual>,
    pub insts: Vec<Inst>,
    /// None to return, one to jump, or two to branch.
    pub edges: SmallVec<[Edge; 2]>,
    /// A branch takes its first edge if the flags meet this.
    pub condition: Option<Condition>,
    /// The earlier blocks that lead here, in order.
    pub predecessors: SmallVec<[usize; 2]>,
    /// If this block heads a loop, the first block after that.
    pub loop_end: Option<usize>,
    pub is_cold: bool,
}

impl Block {
    pub fn each_use(&self, mut visit: impl FnMut(Virtual)) {
        self.insts.iter().for_each(|inst| inst.each_use(&mut visit));
        self.edges.iter().flat_map(|edge| &edge.args).copied().for_each(visit);
    }

    pub fn definitions(&self) -> impl Iterator<Item = Virtual> {
        self.params.iter().copied().chain(self.insts.iter().filter_map(|inst| inst.result))
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Kind {
    pub class: Class,
    /// A constant has no defining instruction. It is loaded wherever a register must hold it.
    pub constant: Option<Words>,
}

pub struct Program {
    pub isa: Isa,
    /// The bytes of a vector register that are in use, and that are kept when one is spilled.
    pub vector_bytes: i32,
    /// The first one's parameters are the function's.
    pub blocks: Vec<Block>,
    pub values: PrimaryMap<Virtual, Kind>,
    /// The bytes taken of the frame, a multiple of [`SLOT_BYTES`]. The first 8 hold the caller's stack pointer.
    pub frame_bytes: i32,
}

impl Program {
    pub fn fresh(&mut self, class: Class) -> Virtual {
        self.values.push(Kind { class, constant: None })
    }

    pub fn bytes(&self, class: Class) -> i32 {
        if class == Class::Vector { self.vector_bytes } else { size_of::<u64>() as i32 }
    }

    pub fn class(&self, value: Virtual) -> Class {
        self.values[value].class
    }

    pub fn is_constant(&self, value: Virtual) -> bool {
        self.values[value].constant.is_some()
    }
}
