//! The instructions of tensor cores.
//!
//! A warp multiplies a matrix of 16 rows by one of 8 columns, and adds the product to its *accumulators*. Each matrix
//! is held in *fragments*: registers of all 32 lanes. Call a lane's number divided by 4 its *row*, and the remainder
//! its *place*. A *word* is one register's worth of an operand, which is two elements if they have 16 bits, the first
//! in the low half.
//!
//! - Accumulator `i` is at `row + 8 * (i / 2 % 2)`, in column `8 * (i / 4) + 2 * place + i % 2`.
//! - Register `i` of the left operand is word `place + 4 * (i / 2)` of `row + 8 * (i % 2)`.
//! - Register `i` of the right operand is word `place + 4 * i` of the column that has the number of the lane's row.
//!
//! Where the target has [warpgroups](crate::TensorCores::warpgroup), their warps can instead act together, on a right
//! operand of 16 bits that is a [`Tile`] of up to 256 columns. Each warp still has 16 rows of the left operand and of
//! the accumulators.

use frit_types::named_enum;
use serde::{Deserialize, Serialize};

use crate::{Address, Cell, Reg, Regs, Ty};

named_enum! {
    /// The type of the operands. Accumulators are `F32`, or `F64` like their operands.
    #[derive(Serialize, Deserialize)]
    pub enum MmaType {
        F16 = "f16",
        BF16 = "bf16",
        /// An `F32` whose low 13 bits are ignored.
        TF32 = "tf32",
        F64 = "f64",
    }
}

impl MmaType {
    pub fn cell(self) -> Cell {
        match self {
            Self::F16 | Self::BF16 => Cell::U16,
            Self::TF32 => Cell::F32,
            Self::F64 => Cell::F64,
        }
    }

    pub fn accumulator(self) -> Ty {
        if self == Self::F64 { Ty::F64 } else { Ty::F32 }
    }

    /// The terms that one step adds to each sum.
    pub fn depth(self) -> usize {
        32 / self.cell().bytes()
    }

    /// The registers of a right operand. A left one has twice as many.
    pub fn registers(self) -> usize {
        if self == Self::F64 { 1 } else { 2 }
    }
}

/// One step's part of a matrix of 16-bit elements in shared memory.
///
/// The matrix is cut into *panels*, each of which is a list of *lines* of `width` cells. The part starts at `address`.
/// It has a line for each row of a left operand or column of a right one. If it is `transposed`, it has one for each
/// term, in as many panels as it takes. Cells lie where [`Tile::swizzle`] moves them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Tile {
    /// The same in all lanes of a warpgroup, and in the first of 8 lines.
    pub address: Address,
    /// 16, 32 or 64.
    pub width: usize,
    /// The cells from one panel to the next.
    pub panel: usize,
    pub transposed: bool,
}

impl Tile {
    /// The multiple of bytes at which its memory must start.
    pub const ALIGNMENT: usize = 1024;

    /// Permutes the runs of 8 cells in each line, so that the same run of 8 lines in a row meets every bank once.
    #[inline]
    pub fn swizzle(cell: usize, width: usize) -> usize {
        cell ^ (cell >> 3 & (width - 8))
    }

    /// How far from its address the element of a row or column and a term would be, were it not swizzled.
    #[inline]
    pub fn distance(&self, line: usize, term: usize) -> usize {
        match self.transposed {
            false => line * self.width + term,
            true => line / self.width * self.panel + term * self.width + line % self.width,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Operand {
    Fragment(Regs),
    Tile(Tile),
}

/// Gives `to` the `accumulators` plus the products of some steps, each of a left and a right operand. The terms are
/// added in a fixed order, with at least the precision of the accumulators. The whole warp, or warpgroup, must reach
/// it.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Mma {
    pub mma_type: MmaType,
    pub to: Vec<Reg>,
    pub accumulators: Vec<Reg>,
    pub steps: Vec<[Operand; 2]>,
}

impl Mma {
    pub fn tiles(&self) -> impl Iterator<Item = &Tile> {
        self.steps
            .iter()
            .flatten()
            .filter_map(|operand| if let Operand::Tile(tile) = operand { Some(tile) } else { None })
    }

    /// Whether it is the work of a warpgroup.
    pub fn is_wgmma(&self) -> bool {
        self.tiles().next().is_some()
    }

    pub fn uses(&self) -> impl Iterator<Item = Reg> {
        let operands = self.steps.iter().flatten().flat_map(|operand| match operand {
            Operand::Fragment(regs) => &regs[..],
            Operand::Tile(tile) => std::slice::from_ref(&tile.address.index),
        });
        self.accumulators.iter().chain(operands).copied()
    }

    pub fn registers_mut(&mut self) -> impl Iterator<Item = &mut Reg> {
        let operands = self.steps.iter_mut().flatten().flat_map(|operand| match operand {
            Operand::Fragment(regs) => &mut regs[..],
            Operand::Tile(tile) => std::slice::from_mut(&mut tile.address.index),
        });
        self.to.iter_mut().chain(&mut self.accumulators).chain(operands)
    }
}
