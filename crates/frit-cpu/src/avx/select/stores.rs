//! Stores of vectors. None writes a byte that is not a lane's, since another thread may own it.

use std::array;
use std::ops::Range;

use frit_kernel::Cell;

use super::Selector;
use crate::avx::format::Format;
use crate::avx::opcodes::*;
use crate::avx::program::Operand::{Absent, Memory, Register};
use crate::avx::program::Virtual;
use crate::vector::{Access, Type, Value};

impl Selector<'_> {
    pub fn store_lanes(&mut self, access: &Access, value: Value) {
        self.stage_indices(access);
        let (format, cell) = (self.format_of(value), access.cell);
        for part in 0..self.count(self.function.ty(value)) {
            let (lanes, vector) = (part * format.lanes()..(part + 1) * format.lanes(), self.virtuals[value][part]);
            if let Some((offset, mask)) = self.masked_run(access, part) {
                let address = self.address(access.pointer, offset);
                self.consume(self.masked_store(cell, format), [Register(vector), Memory(address), Register(mask)]);
            } else if let Some((offset, ordered)) = self.in_order(access, format, lanes.clone(), vector) {
                let ((code, packed), address) =
                    (self.pack(cell, format, ordered), self.address(access.pointer, offset));
                self.consume(code, [Register(packed), Memory(address), Absent]);
            } else {
                for lane in lanes {
                    if let Some(address) = self.lane_address(access, lane) {
                        self.store_lane(cell, address, value, lane);
                    }
                }
            }
        }
    }

    /// The offset and the mask of a part that is a run of cells, of which only some are accessed.
    pub fn masked_run(&mut self, access: &Access, part: usize) -> Option<(i64, Virtual)> {
        let ty = Type::vector(access.cell.ty());
        let format = self.format(ty);
        let lanes = part * format.lanes()..(part + 1) * format.lanes();
        let offset = access.run(lanes.clone())?;
        access.mask.map(|mask| (offset, self.fit_mask(mask, ty)[part]))
    }

    fn masked_store(&self, cell: Cell, format: Format) -> Code {
        assert!(self.function.machine.isa.can_mask(cell), "the machine has no masked store of {cell}");
        VMASKMOVPS_STORE.at(format)
    }

    /// Where a part's cells start and its lanes in their order, if they fill a run.
    fn in_order(
        &mut self,
        access: &Access,
        format: Format,
        lanes: Range<usize>,
        vector: Virtual,
    ) -> Option<(i64, Virtual)> {
        if let Some(offset) = access.whole_run(lanes.clone()) {
            return Some((offset, vector));
        }
        let (offsets, bytes) = (&access.offsets[lanes.clone()], access.cell.bytes());
        let start = *offsets.iter().min().filter(|_| access.index.is_none())?;
        let writer = |cell: usize| offsets.iter().position(|&offset| offset == start + (cell * bytes) as i64);
        let is_filled = lanes.enumerate().all(|(cell, lane)| access.lanes.contains(lane) && writer(cell).is_some());
        let words = format.scalar().words();
        let source = |word: usize| writer(word / words).map_or(0, |lane| lane * words + word % words);
        is_filled.then(|| (start, self.permute_words(format, vector, array::from_fn(source))))
    }

    /// The store for a whole run, and the register that it takes.
    pub fn pack(&mut self, cell: Cell, format: Format, vector: Virtual) -> (Code, Virtual) {
        let bytes = cell.bytes() * format.lanes();
        if cell.bytes() >= 4 {
            return (vmov_store(bytes), vector);
        }
        // Packing saturates, so the high bits go first.
        let low = self.with_constant(VPAND, format, vector, (1 << (8 * cell.bytes())) - 1);
        let halves = self.halves(format, low);
        let packed = self.apply(VPACKUSDW, halves);
        (vmov_store(bytes), if cell == Cell::U16 { packed } else { self.apply(VPACKUSWB, [packed, packed]) })
    }
}
