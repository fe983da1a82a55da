//! What one register holds.

use frit_kernel::Ty;

/// The shortest vector.
pub const XMM: usize = 16;

/// A scalar, or as many lanes as fill some bytes. A predicate counts as an `I32`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Format {
    pub lane: Ty,
    pub bytes: usize,
}

pub const I32: Format = Format::new(Ty::I32, 1);
pub const I64: Format = Format::new(Ty::I64, 1);

impl Format {
    pub const fn new(lane: Ty, lanes: usize) -> Self {
        match lane {
            Ty::Pred => Self::new(Ty::I32, lanes),
            Ty::I32 | Ty::F32 => Self { lane, bytes: 4 * lanes },
            Ty::I64 | Ty::F64 => Self { lane, bytes: 8 * lanes },
        }
    }

    pub fn is_vector(self) -> bool {
        self.bytes >= XMM
    }

    /// Whether it lives in a general register.
    pub fn is_general(self) -> bool {
        !self.is_vector() && !self.lane.is_float()
    }

    /// Whether a lane has 64 bits.
    pub fn is_long(self) -> bool {
        matches!(self.lane, Ty::I64 | Ty::F64)
    }

    pub fn lane_bits(self) -> u32 {
        self.lane.bits()
    }

    pub fn lanes(self) -> usize {
        self.bytes / if self.is_long() { 8 } else { 4 }
    }

    /// The number of 32-bit words.
    pub fn words(self) -> usize {
        self.bytes / 4
    }

    pub fn scalar(self) -> Self {
        Self::new(self.lane, 1)
    }

    /// The same bytes in other lanes.
    pub fn view(self, lane: Ty) -> Self {
        Self { lane, ..self }
    }

    pub fn resized(self, bytes: usize) -> Self {
        Self { bytes, ..self }
    }
}
