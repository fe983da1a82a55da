//! Element types.
//!
//! Devices compute with the *native* types. The others, which are *complex* or *narrow*, appear only in a program's
//! first form, and are rewritten in terms of native ones before anything else is done.

use serde::{Deserialize, Serialize};

crate::named_enum! {
    /// The type of an array's elements. In memory a `Bool` is one byte, 0 or 1. A complex number is its real part and
    /// then its imaginary one. A narrow number is the low bits of one byte, whose other bits mean nothing.
    #[derive(Serialize, Deserialize)]
    pub enum DType {
        Bool = "bool",
        I8 = "i8", I16 = "i16", I32 = "i32", I64 = "i64",
        U8 = "u8", U16 = "u16", U32 = "u32", U64 = "u64",
        F16 = "f16", BF16 = "bf16", F32 = "f32", F64 = "f64",

        C64 = "c64", C128 = "c128",

        I1 = "i1", I2 = "i2", I4 = "i4",
        U1 = "u1", U2 = "u2", U4 = "u4",
        F4E2M1Fn = "f4e2m1fn", F6E2M3Fn = "f6e2m3fn", F6E3M2Fn = "f6e3m2fn",
        F8E3M4 = "f8e3m4", F8E4M3 = "f8e4m3", F8E5M2 = "f8e5m2", F8E4M3Fn = "f8e4m3fn",
        F8E4M3Fnuz = "f8e4m3fnuz", F8E4M3B11Fnuz = "f8e4m3b11fnuz", F8E5M2Fnuz = "f8e5m2fnuz",
        F8E8M0Fnu = "f8e8m0fnu",
    }
}

/// The family of an element type, which decides what an op means.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Class {
    Bool,
    Signed,
    Unsigned,
    Float,
    Complex,
}

impl DType {
    pub const NATIVE: &[Self] = Self::ALL.split_at(Self::C64 as usize).0;

    pub fn class(self) -> Class {
        use DType::*;
        match self {
            Bool => Class::Bool,
            I1 | I2 | I4 | I8 | I16 | I32 | I64 => Class::Signed,
            U1 | U2 | U4 | U8 | U16 | U32 | U64 => Class::Unsigned,
            F4E2M1Fn | F6E2M3Fn | F6E3M2Fn | F16 | BF16 | F32 | F64 => Class::Float,
            F8E3M4 | F8E4M3 | F8E5M2 | F8E4M3Fn | F8E4M3Fnuz | F8E4M3B11Fnuz | F8E5M2Fnuz | F8E8M0Fnu => Class::Float,
            C64 | C128 => Class::Complex,
        }
    }

    /// The bits that hold a value.
    pub fn bits(self) -> u32 {
        use DType::*;
        match self {
            Bool | I1 | U1 => 1,
            I2 | U2 => 2,
            I4 | U4 | F4E2M1Fn => 4,
            F6E2M3Fn | F6E3M2Fn => 6,
            I8 | U8 | F8E3M4 | F8E4M3 | F8E5M2 | F8E4M3Fn | F8E4M3Fnuz | F8E4M3B11Fnuz | F8E5M2Fnuz | F8E8M0Fnu => 8,
            I16 | U16 | F16 | BF16 => 16,
            I32 | U32 | F32 => 32,
            I64 | U64 | F64 | C64 => 64,
            C128 => 128,
        }
    }

    /// The stored bits of the mantissa of `bf16`, `f16`, `f32` or `f64`.
    pub fn fraction_bits(self) -> u32 {
        match self {
            Self::BF16 => 7,
            Self::F16 => 10,
            Self::F32 => 23,
            _ => 52,
        }
    }

    /// The size of an element in memory.
    pub fn bytes(self) -> usize {
        self.bits().div_ceil(8) as usize
    }

    /// How many elements are [packed](crate::ArrayType::packed) in a byte: 1 unless they are smaller.
    pub fn per_byte(self) -> usize {
        if self.is_narrow() { 8 / self.bits() as usize } else { 1 }
    }

    pub fn is_float(self) -> bool {
        self.class() == Class::Float
    }

    pub fn is_integer(self) -> bool {
        matches!(self.class(), Class::Signed | Class::Unsigned)
    }

    pub fn is_complex(self) -> bool {
        self.class() == Class::Complex
    }

    pub fn is_native(self) -> bool {
        self < Self::C64
    }

    pub fn is_narrow(self) -> bool {
        self > Self::C128
    }

    /// The type of a complex number's parts. Any other type is its own.
    pub fn part(self) -> Self {
        match self {
            Self::C64 => Self::F32,
            Self::C128 => Self::F64,
            _ => self,
        }
    }

    /// The complex type that has parts of this one.
    pub fn complex(self) -> Option<Self> {
        [Self::C64, Self::C128].into_iter().find(|complex| complex.part() == self)
    }

    /// The native type of what an element consists of in memory.
    pub fn stored(self) -> Self {
        if self.is_narrow() { Self::U8 } else { self.part() }
    }

    /// The integer that `bits` encode, for a boolean or integer type. A `U64` above `i64::MAX` keeps its value.
    pub fn integer(self, bits: u64) -> i128 {
        let unused = 64 - self.bits();
        match self.class() {
            Class::Signed => i128::from((bits << unused) as i64 >> unused),
            _ => i128::from(bits << unused >> unused),
        }
    }
}
