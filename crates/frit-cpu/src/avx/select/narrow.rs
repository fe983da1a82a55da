//! Loads of cells that are narrower than their lanes.

use std::{array, iter};

use frit_kernel::{Binary, Cell, Ty};
use smallvec::SmallVec;

use super::runs::Run;
use super::{Parts, Selector};
use crate::avx::format::{Format, XMM};
use crate::avx::opcodes::*;
use crate::avx::program::Operand::{Absent, Memory, Register};
use crate::avx::program::{Class, Virtual};
use crate::vector::{Access, Op, Value};

/// The bytes of the longest register.
const WINDOW: usize = 64;

impl Selector<'_> {
    /// Loads runs a second time with signs, for [`Self::signed_load`]. The load that is not used is dropped.
    pub fn offer_signs(&mut self, access: &Access, result: Value) {
        let runs = (access.cell.bytes() < 4 && access.mask.is_none()).then(|| self.runs(access, 0)).flatten();
        let Some(runs) = runs.filter(|runs| runs.iter().all(|run| run.mask.is_none())) else { return };
        let load = |Run { offset, format, .. }| {
            let address = self.address(access.pointer, offset);
            self.produce(vpmovsx(access.cell, format), [Absent, Memory(address), Absent])
        };
        let signed = match runs.into_iter().map(load).collect::<SmallVec<Parts>>()[..] {
            [low, high] => self.concatenate(self.format_of(result), [low, high]),
            ref whole => whole[0],
        };
        self.signed_loads.insert(result, signed);
    }

    /// What a shift to the right gives, if it is the second of two that spread the signs of narrow cells.
    pub fn signed_load(&self, raised: Value, count: Value) -> Option<Parts> {
        let function = self.function;
        let Op::Binary(Binary::Shl, loaded, first_count) = function.op(raised) else { return None };
        let Op::LoadLanes(id) = function.op(loaded) else { return None };
        let spare = 32u64.checked_sub(8 * function.accesses[id].cell.bytes() as u64);
        let spreads = [first_count, count].map(|count| function.as_constant(count)) == [spare; 2];
        self.signed_loads.get(&loaded).filter(|_| spreads).map(|&signed| [signed; 2])
    }

    /// Picks the cells' bytes out of windows as long as a register, if there are at most half as many as lanes.
    pub fn load_bytes(&mut self, access: &Access, format: Format) -> Option<Virtual> {
        let bytes = access.cell.bytes();
        if !self.is_avx512() || bytes >= 4 || access.index.is_some() {
            return None;
        }
        let offsets = access.lanes.iter().map(|lane| access.offsets[lane]);
        let (lowest, end) = (offsets.clone().min()?, offsets.clone().max()? + bytes as i64);
        let length = ((end - lowest) as usize).min(WINDOW);
        // No window reaches beyond the highest cell.
        let next = |&start: &i64| offsets.clone().filter(|&offset| offset >= start + length as i64).min();
        let starts = iter::successors(Some(lowest), |start| Some(next(start)?.min(end - length as i64)));
        if starts.clone().nth(access.lanes.len() / 2).is_some() {
            return None;
        }

        let table = Format { lane: Ty::I32, bytes: length.next_power_of_two().max(format.bytes) };
        let mut vector = None;
        // For each byte of the result, where it is in `vector`.
        let mut places: [u8; WINDOW] = array::from_fn(|byte| byte as u8);
        for start in starts {
            let (window, first) = (self.load_window(access, start, length), vector.map_or(0, |_| table.bytes));
            for lane in access.lanes.iter().filter(|&lane| (0..length as i64).contains(&(access.offsets[lane] - start)))
            {
                let place = first + (access.offsets[lane] - start) as usize;
                (0..bytes).for_each(|byte| places[4 * lane + byte] = (place + byte) as u8);
            }
            vector = Some(vector.map_or(window, |before| {
                let indices = self.byte_table(std::mem::replace(&mut places, array::from_fn(|byte| byte as u8)));
                self.apply(VPERMT2B.at(table), [before, window, indices])
            }));
        }
        let mut vector = vector?;
        if places.iter().zip(0..).any(|(&place, byte)| place != byte) {
            let indices = self.byte_table(places);
            vector = self.apply(VPERMB.at(table), [indices, vector]);
        }
        Some(self.with_constant(VPAND.at(format), format, vector, (1 << (8 * bytes)) - 1))
    }

    fn load_window(&mut self, access: &Access, start: i64, length: usize) -> Virtual {
        let (address, bytes) = (Memory(self.address(access.pointer, start)), length.next_power_of_two().max(XMM));
        if length == bytes {
            return self.produce(vmov_load(bytes), [Absent, address, Absent]);
        }
        let mask = self.small_constant(Class::Mask, !(u64::MAX << length));
        self.produce(VMOVDQU8_LOAD.at(Format { lane: Ty::I32, bytes }), [Absent, address, Register(mask)])
    }

    pub fn byte_table(&mut self, bytes: [u8; WINDOW]) -> Virtual {
        self.constant(Class::Vector, array::from_fn(|word| u64::from_le_bytes(bytes.as_chunks().0[word])))
    }

    /// With AVX-512, each cell goes from memory straight into a lane of zeros.
    pub fn assemble_narrow(&mut self, access: &Access, format: Format) -> Virtual {
        let cell = access.cell;
        if !self.is_avx512() {
            return self.assemble(format, |this, lane| {
                let address = this.lane_address(access, lane)?;
                Some(Register(this.load_cell(cell, address)))
            });
        }
        self.by_quarters(format, |this, quarter, lane, place| {
            let Some(address) = this.lane_address(access, lane) else { return quarter };
            let code = if cell == Cell::U8 { VPINSRB.byte(4 * place as u8) } else { VPINSRW.byte(2 * place as u8) };
            this.produce(code, [Register(quarter), Memory(address), Absent])
        })
    }
}
