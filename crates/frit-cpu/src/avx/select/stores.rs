//! Stores of vectors. None writes a byte that is not a lane's, since another thread may own it.

use std::array;
use std::ops::Range;

use frit_kernel::Cell;

use super::Selector;
use super::runs::Run;
use crate::avx::format::Format;
use crate::avx::opcodes::*;
use crate::avx::program::Class;
use crate::avx::program::Operand::{Absent, Memory, Register};
use crate::avx::program::Virtual;
use crate::vector::{Access, Value};

/// A permutation and a masked store are worth it if they write this many lanes on average. With their mask and
/// their indices they are four instructions, and a lane alone is one or two.
const LANES_PER_WINDOW: usize = 4;

impl Selector<'_> {
    pub fn store_lanes(&mut self, access: &Access, value: Value) {
        self.stage_indices(access);
        let (format, cell) = (self.format_of(value), access.cell);
        for part in 0..self.count(self.function.ty(value)) {
            let (lanes, vector) = (part * format.lanes()..(part + 1) * format.lanes(), self.virtuals[value][part]);
            if let Some(runs) = self.runs(access, part) {
                let pieces = if runs.len() == 1 { [vector; 2] } else { self.halves(format, vector) };
                runs.into_iter().zip(pieces).for_each(|(run, piece)| self.store_run(access, run, piece));
            } else if let Some((offset, ordered)) = self.in_order(access, format, lanes.clone(), vector) {
                self.store_run(access, Run { offset, format, mask: None }, ordered);
            } else if !self.store_windows(access, format, lanes.clone(), vector) {
                for lane in lanes {
                    if let Some(address) = self.lane_address(access, lane) {
                        self.store_lane(cell, address, value, lane);
                    }
                }
            }
        }
    }

    fn store_run(&mut self, access: &Access, Run { offset, format, mask }: Run, vector: Virtual) {
        let (code, source) = match mask {
            Some(_) => (self.masked_store(access.cell, format), vector),
            None => self.pack(access.cell, format, vector),
        };
        let address = self.address(access.pointer, offset);
        self.consume(code, [Register(source), Memory(address), mask.map_or(Absent, Register)]);
    }

    fn masked_store(&self, cell: Cell, format: Format) -> Code {
        if self.is_avx512() {
            let code = if cell.bytes() < 4 { vpmov_narrow(cell, format) } else { vmov_masked(format).opcode(0x11) };
            return code.storing();
        }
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
        if self.is_avx512() {
            return (vmov_store(bytes), self.apply(vpmov_narrow(cell, format), [vector]));
        }
        // Packing saturates, so the high bits go first.
        let low = self.with_constant(VPAND, format, vector, (1 << (8 * cell.bytes())) - 1);
        let halves = self.halves(format, low);
        let packed = self.apply(VPACKUSDW, halves);
        (vmov_store(bytes), if cell == Cell::U16 { packed } else { self.apply(VPACKUSWB, [packed, packed]) })
    }

    /// Writes cells that lie close together a *window* at a time, which is as long as a register. Says whether it did.
    fn store_windows(&mut self, access: &Access, format: Format, lanes: Range<usize>, vector: Virtual) -> bool {
        let present = lanes.clone().filter(|&lane| access.lanes.contains(lane));
        let after = |end: i64| present.clone().map(|lane| access.offsets[lane]).filter(|&offset| offset >= end).min();
        let starts = std::iter::successors(after(i64::MIN), |&start| after(start + format.bytes as i64));
        let most = present.clone().count() / LANES_PER_WINDOW;
        if !self.is_avx512() || access.index.is_some() || starts.clone().nth(most).is_some() {
            return false;
        }
        let (bytes, lane_bytes) = (access.cell.bytes(), format.scalar().bytes);
        for start in starts {
            // For each byte of the window, the byte of the register that it takes.
            let (mut sources, mut written) = ([0; 64], 0u64);
            for lane in
                present.clone().filter(|&lane| (start..start + format.bytes as i64).contains(&access.offsets[lane]))
            {
                for (at, byte) in ((access.offsets[lane] - start) as usize..).zip(0..bytes) {
                    sources[at] = ((lane - lanes.start) * lane_bytes + byte) as u8;
                    written |= 1 << at;
                }
            }
            let (code, placed, mask) = if bytes < 4 {
                let indices = self.byte_table(sources);
                (VMOVDQU8_STORE.at(format), self.apply(VPERMB.at(format), [indices, vector]), written)
            } else {
                let placed =
                    self.permute_words(format, vector, array::from_fn(|word| usize::from(sources[4 * word] / 4)));
                let cells = (0..format.lanes()).map(|cell| (written >> (cell * bytes) & 1) << cell).sum();
                (self.masked_store(access.cell, format), placed, cells)
            };
            let (address, mask) = (self.address(access.pointer, start), self.small_constant(Class::Mask, mask));
            self.consume(code, [Register(placed), Memory(address), Register(mask)]);
        }
        true
    }
}
