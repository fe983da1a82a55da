//! The tiles in shared memory: how each is laid out, what it holds, and when its memory can be used again.

use frit_ir::Value;
use frit_kernel::{Address, Binary, Cast, Mem, Memory, MmaType, Reg, Space, Tile, Ty, element};
use frit_types::DType;

use super::code::Code;
use crate::index::{Coords, Index};
use crate::tiling::Tiling;

/// The bytes that a thread moves at a time.
pub const UNIT: usize = 16;

#[derive(Clone, Copy, PartialEq)]
pub struct Form {
    pub dtype: DType,
    /// Whether a line is a term, and not a row or column of the matmul.
    pub transposed: bool,
    pub lines: usize,
    pub length: usize,
    /// For a swizzled tile, the width of its panels.
    pub width: Option<usize>,
    /// The cells from one line to the next.
    pub pitch: usize,
}

#[derive(Clone, Copy)]
pub struct Staged {
    pub mem: Mem,
    pub form: Form,
}

/// An element as far as it can be followed without computing anything, and whether it is that element and not zero.
pub type Origin = (Value, Coords, Reg);

/// What a tile holds.
struct Contents {
    staged: Staged,
    /// Of all that this thread staged.
    origins: Vec<Origin>,
    /// Visible as long as the contents are sure to be there.
    marker: Reg,
    /// Whether a loop counts on them.
    is_kept: bool,
    /// Whether they were staged before that loop.
    is_invariant: bool,
}

#[derive(Default)]
pub struct Tiles {
    mems: Vec<Mem>,
    contents: Vec<Contents>,
    /// How many the copy engine has filled.
    pub copied: usize,
    /// The matmuls whose left operand a loop keeps in a tile, although it may be in fragments too.
    pub kept_lefts: Vec<Value>,
}

impl Tiles {
    pub fn finish(self) -> Vec<Mem> {
        self.mems
    }

    /// A tile that already holds these elements, in either order. With `is_kept`, a loop counts on them.
    pub fn find(&mut self, code: &Code, form: Form, origins: &[Origin], is_kept: bool) -> Option<Staged> {
        let held = self.contents.iter_mut().find(|held| {
            let alike = Form { transposed: form.transposed, pitch: form.pitch, ..held.staged.form } == form;
            alike && code.b.is_visible(held.marker) && held.origins == origins
        })?;
        held.is_kept |= is_kept || code.loop_depth > 0;
        Some(Staged { form: Form { transposed: form.transposed, ..held.staged.form }, ..held.staged })
    }

    /// Notes what a tile has just been filled with.
    pub fn note(&mut self, code: &mut Code, staged: Staged, origins: Vec<Origin>, is_kept: bool) {
        self.contents.push(Contents { staged, origins, marker: code.b.marker(), is_kept, is_invariant: is_kept });
    }

    /// Whether these many more bytes of tiles leave enough for any matmul.
    pub fn has_spare_room(&self, code: &Code, bytes: usize) -> bool {
        self.bytes(code) + bytes <= code.b.target.shared_bytes / 3
    }

    fn bytes(&self, code: &Code) -> usize {
        self.mems.iter().map(|&mem| code.b.memory(mem).bytes().next_multiple_of(Tile::ALIGNMENT)).sum()
    }

    /// New memory while there is plenty, since only a tile that has its own can be copied ahead. Then that of an
    /// earlier tile. The copy engine gets its own while all that is not kept could have two buffers.
    pub fn room_for(&mut self, code: &mut Code, form: Form, busy: &[Staged], is_boxed: bool) -> Mem {
        let memory =
            Memory { space: Space::Shared { offset: 0 }, cell: element::cell(form.dtype), cells: form.cells() };
        let is_free = |mem: Mem| {
            let is_needed = |held: &Contents| held.staged.mem == mem && held.is_kept && code.b.is_visible(held.marker);
            busy.iter().all(|tile| tile.mem != mem) && !self.contents.iter().any(is_needed)
        };
        let suits = |&mem: &Mem| {
            code.b.memory(mem).cell == memory.cell && code.b.memory(mem).cells >= memory.cells && is_free(mem)
        };
        let earlier = self.mems.iter().copied().filter(suits).min_by_key(|&mem| code.b.memory(mem).cells);
        let kept =
            self.contents.iter().filter(|held| held.is_invariant).map(|held| code.b.memory(held.staged.mem).bytes());
        let doubled = (2 * (self.bytes(code) + memory.bytes())).saturating_sub(kept.sum());
        let has_room = self.has_spare_room(code, memory.bytes()) || is_boxed && doubled < code.b.target.shared_bytes;
        if let Some(mem) = earlier.filter(|_| !has_room) {
            self.contents.retain(|held| held.staged.mem != mem);
            return mem;
        }
        let mem = code.b.declare(memory);
        self.mems.push(mem);
        mem
    }
}

impl Form {
    pub fn of(tiling: &Tiling, side: usize, transposed: bool) -> Self {
        let (dtype, sides) = (tiling.sizes.dtype, (tiling.pass[side], tiling.chunk));
        let (lines, length) = if transposed { (sides.1, sides.0) } else { sides };
        if matches!(tiling.mma_type, Some(MmaType::F16 | MmaType::BF16)) {
            let length = length.next_multiple_of(16);
            let width = 1 << length.trailing_zeros().min(6);
            return Self { dtype, transposed, lines, length, width: Some(width), pitch: width };
        }
        // Eight lines are read at 16 bytes each, or four at 32.
        let gap = if transposed || dtype == DType::F64 { 2 * UNIT } else { UNIT } / dtype.bytes();
        Self { dtype, transposed, lines, length, width: None, pitch: length.next_multiple_of(2 * gap) + gap }
    }

    pub fn cells(&self) -> usize {
        self.lines * self.length.max(self.pitch)
    }

    pub fn panel(&self) -> usize {
        self.lines * self.pitch
    }

    /// The cell at a place in a line, were the tile not swizzled.
    pub fn cell(&self, code: &mut Code, line: Index, place: Index) -> Index {
        let (panel, place) = self.width.map_or((Index::ZERO, place), |width| code.indices.div_mod(place, width));
        code.indices.dot(&[panel, line, place], &[self.panel(), self.pitch, 1])
    }
}

impl Staged {
    pub fn address(&self, code: &mut Code, line: Index, place: Index) -> Address {
        let Self { mem, form } = *self;
        let cell = form.cell(code, line, place);
        let Some(width) = form.width else { return plain_address(code, mem, cell) };
        // The swizzle repeats every 8 lines, and leaves runs of 8 cells whole.
        let moved = cell.constant.rem_euclid(8 * width as i64) & !7;
        let address = plain_address(code, mem, cell.plus(-moved));
        let cell = code.b.binary_imm(Binary::Add, address.index, moved);
        let line = code.b.binary_imm(Binary::UShr, cell, 3);
        let flips = code.b.binary_imm(Binary::And, line, width as i64 - 8);
        Address { index: code.b.binary(Binary::Xor, cell, flips), ..address }
    }
}

pub fn plain_address(code: &mut Code, mem: Mem, cell: Index) -> Address {
    let index = code.sum(cell.sum);
    Address { mem, index: code.b.cast(Cast::Signed, Ty::I32, index), offset: cell.constant }
}
