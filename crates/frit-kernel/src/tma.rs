//! Copies of whole tiles by a processor's copy engine (TMA), and the barriers that tell when they have arrived.
//!
//! Only a target with [warpgroups](crate::TensorCores::warpgroup) has them.

use frit_types::Dims;
use serde::{Deserialize, Serialize};

use crate::{Address, Kernel, Mem, Reg, Regs, Stmt, walk};

/// An array of 16-bit cells in read-only global memory, and the shape of the boxes that are copied from it.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct TensorMap {
    pub mem: Mem,
    /// Its last dimension is a multiple of 8 cells.
    pub shape: Dims,
    /// A box has `lines` along this dimension, `width` cells along the last, and one along each other.
    pub along: usize,
    pub lines: usize,
    pub width: usize,
}

impl TensorMap {
    pub const MAX_RANK: usize = 5;
    pub const MAX_LINES: usize = 256;
    /// A kernel gets each as an argument of this size.
    pub const BYTES: usize = 128;

    pub fn box_bytes(&self) -> usize {
        2 * self.lines * self.width
    }
}

/// A box on its way to a panel of a [`Tile`](crate::Tile). What lies outside the array arrives as zeros.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct TileCopy {
    pub to: Address,
    pub from: TensorMap,
    /// The box's first element: an `I32` for each dimension, of which the last is a multiple of 8.
    pub start: Regs,
    /// The [`Mbarrier`] that counts its bytes. In a draft it may have none yet. Then the whole block starts it together,
    /// and it is finished by the next [`Stmt::Await`].
    pub barrier: Option<Address>,
}

/// What a warp does to a barrier that lies in an `I64` cell of shared memory, and at which warps arrive without
/// waiting. Its *phase* ends when all arrivals have come, and all the bytes that they have announced.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Mbarrier {
    /// Starts phase 0. Others may use it after a barrier of the block.
    Init { arrivals: u32 },
    /// Arrives, and announces bytes.
    Arrive { bytes: u32 },
    /// Arrives in the same way, but only to keep time: it makes nothing visible.
    Signal,
    /// Waits until the present phase does not have this parity, an `I32`. Then all that came before the arrivals is
    /// visible, and all that was copied.
    Wait { parity: Reg },
    /// Makes it plain memory again.
    Invalidate,
}

impl Kernel {
    /// In the order of their first use.
    pub fn tensor_maps(&self) -> Vec<&TensorMap> {
        let mut maps = vec![];
        walk(&self.body, &mut |stmt| match stmt {
            Stmt::CopyTile(copy) if !maps.contains(&&copy.from) => maps.push(&copy.from),
            _ => {}
        });
        maps
    }

    /// The room that its arguments take without a table, in addresses.
    pub fn param_words(&self) -> usize {
        // The first map is aligned to its size.
        let maps = self.tensor_maps().len();
        self.params + (maps + maps.min(1)) * TensorMap::BYTES / size_of::<u64>()
    }
}
