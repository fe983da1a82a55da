//! The machine's registers, and what they hold at some point.

use crate::avx::program::{Class, Virtual};
use crate::machine::Isa;

const FIRST_VECTOR: u8 = 16;
const FIRST_MASK: u8 = 48;
const REGISTERS: usize = 56;

/// The general registers by their numbers, then the vector registers, and then the mask registers.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Register(u8);

impl Register {
    pub const RAX: Self = Self(0);
    pub const RDX: Self = Self(2);
    pub const RSP: Self = Self(4);
    pub const ARGUMENTS: [Self; 6] = [Self(7), Self(6), Self(2), Self(1), Self(8), Self(9)];
    pub const CALLEE_SAVED: [Self; 6] = [Self(3), Self(5), Self(12), Self(13), Self(14), Self(15)];

    pub fn number(self) -> u8 {
        match self.class() {
            Class::General => self.0,
            Class::Vector => self.0 - FIRST_VECTOR,
            Class::Mask => self.0 - FIRST_MASK,
        }
    }

    pub fn class(self) -> Class {
        match self.0 {
            ..FIRST_VECTOR => Class::General,
            FIRST_VECTOR..FIRST_MASK => Class::Vector,
            _ => Class::Mask,
        }
    }
}

/// A set of registers, which iterates in the order of their numbers.
#[derive(Clone, Copy, Default)]
pub struct Registers(u64);

impl Registers {
    pub const ACCUMULATORS: Self = Self(1 << Register::RAX.0 | 1 << Register::RDX.0);

    /// Those that may hold values.
    pub fn of(class: Class, isa: Isa) -> Self {
        match (class, isa) {
            (Class::General, _) => Self(0xffff & !(1 << Register::RSP.0)),
            (Class::Vector, Isa::Avx512) => Self(0xffff_ffff << FIRST_VECTOR),
            (Class::Vector, _) => Self(0xffff << FIRST_VECTOR),
            // In an instruction, the number of `k0` means no mask.
            (Class::Mask, Isa::Avx512) => Self(0xfe << FIRST_MASK),
            (Class::Mask, _) => Self(0),
        }
    }

    pub fn insert(&mut self, register: Register) {
        self.0 |= 1 << register.0;
    }

    pub fn contains(self, register: Register) -> bool {
        self.0 >> register.0 & 1 == 1
    }

    pub fn without(self, other: Self) -> Self {
        Self(self.0 & !other.0)
    }
}

impl Iterator for Registers {
    type Item = Register;

    fn next(&mut self) -> Option<Register> {
        let first = (self.0 != 0).then(|| Register(self.0.trailing_zeros() as u8))?;
        self.0 &= self.0 - 1;
        Some(first)
    }
}

/// A live value is in one register at most. If it is in none, it is at home: in its slot, or in the pool of constants.
#[derive(Clone, Copy)]
pub struct State {
    isa: Isa,
    values: [Virtual; REGISTERS],
    taken: Registers,
    /// The registers whose values are at home too.
    saved: Registers,
}

impl State {
    pub fn new(isa: Isa) -> Self {
        Self { isa, values: [Virtual::default(); REGISTERS], taken: Registers(0), saved: Registers(0) }
    }

    pub fn taken(&self) -> Registers {
        self.taken
    }

    pub fn free(&self, class: Class) -> Registers {
        Registers::of(class, self.isa).without(self.taken)
    }

    pub fn value(&self, register: Register) -> Virtual {
        self.values[register.0 as usize]
    }

    pub fn find(&self, value: Virtual) -> Option<Register> {
        self.taken().find(|&register| self.value(register) == value)
    }

    /// The registers that already hold what `later` wants of them.
    pub fn agrees_with(&self, later: &Self) -> Registers {
        let mut agreeing = Registers::default();
        let candidates = Registers(self.taken.0 & later.taken.0 & (self.saved.0 | !later.saved.0));
        candidates
            .filter(|&register| self.value(register) == later.value(register))
            .for_each(|register| agreeing.insert(register));
        agreeing
    }

    pub fn is_saved(&self, register: Register) -> bool {
        self.saved.contains(register)
    }

    pub fn is_home(&self, value: Virtual) -> bool {
        self.find(value).is_none_or(|register| self.is_saved(register))
    }

    pub fn hold(&mut self, register: Register, value: Virtual, is_saved: bool) {
        self.release(register);
        self.values[register.0 as usize] = value;
        self.taken.insert(register);
        if is_saved {
            self.saved.insert(register);
        }
    }

    pub fn release(&mut self, register: Register) {
        self.taken.0 &= !(1 << register.0);
        self.saved.0 &= !(1 << register.0);
    }
}
