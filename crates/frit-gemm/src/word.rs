//! The forms in which microkernels take their factors.

use frit_simd::{Instructions, Level};
use frit_types::DType;

/// What a packed word holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Word {
    F32,
    F64,
    I32,
    /// The processor takes subnormal factors, products and sums of these for zeros.
    TwoBf16,
    TwoI16,
    /// Those of the left factor have 128 added, since the processor takes them without a sign.
    FourI8,
}

impl Word {
    /// The fastest for operands of a type.
    pub fn fastest(instructions: Instructions, operands: DType) -> Self {
        match operands {
            DType::F64 => Self::F64,
            DType::I8 if instructions.has(Level::Vnni) => Self::FourI8,
            DType::I8 if instructions.has(Level::Avx2) => Self::TwoI16,
            DType::I8 | DType::I32 => Self::I32,
            DType::BF16 | DType::F8E4M3Fn | DType::F8E5M2 if instructions.has(Level::Bf16) => Self::TwoBf16,
            _ => Self::F32,
        }
    }

    pub fn terms(self) -> usize {
        match self {
            Self::F32 | Self::F64 | Self::I32 => 1,
            Self::TwoBf16 | Self::TwoI16 => 2,
            Self::FourI8 => 4,
        }
    }

    pub fn sum(self) -> DType {
        match self {
            Self::F32 | Self::TwoBf16 => DType::F32,
            Self::F64 => DType::F64,
            Self::I32 | Self::TwoI16 | Self::FourI8 => DType::I32,
        }
    }

    /// How many make a vector.
    pub fn lanes(self) -> usize {
        if self == Self::F64 { 8 } else { 16 }
    }
}
