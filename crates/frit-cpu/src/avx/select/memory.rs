//! Addresses, and the loads, stores and atomics of scalars.

use frit_kernel::{Binary, Cell};

use super::Selector;
use crate::avx::format::{Format, I64};
use crate::avx::opcodes::*;
use crate::avx::program::Operand::{Absent, Memory, Register};
use crate::avx::program::{Address, Virtual};
use crate::vector::{Access, Location, Op, Value};

/// The most that an address can shift its index by.
const LONGEST_SHIFT: u8 = 3;

impl Selector<'_> {
    pub fn address(&mut self, pointer: Value, offset: i64) -> Address<Virtual> {
        match self.function.op(pointer) {
            Op::Binary(Binary::Add, base, addend) => match self.function.as_constant(addend) {
                Some(addend) => self.address(base, offset.wrapping_add(addend as i64)),
                None => {
                    let address = self.based(base, offset);
                    self.indexed(address, addend)
                }
            },
            _ => self.based(pointer, offset),
        }
    }

    /// An address that has no index.
    fn based(&mut self, base: Value, offset: i64) -> Address<Virtual> {
        let plain = Address { base: Some(self.whole(base)), index: None, shift: 0, offset: 0 };
        match (self.function.op(base), i32::try_from(offset)) {
            (Op::Frame(start), Ok(offset)) => Address::stack(self.frame + start as i32 + offset),
            (_, Ok(offset)) => Address { offset, ..plain },
            (_, Err(_)) => {
                let far = Address { index: Some(self.integer(offset)), ..plain };
                Address { base: Some(self.produce(LEA.w(true), [Absent, Memory(far), Absent])), ..plain }
            }
        }
    }

    fn indexed(&self, address: Address<Virtual>, addend: Value) -> Address<Virtual> {
        if let Op::Binary(Binary::Shl, index, count) = self.function.op(addend)
            && let Some(shift) = self.function.as_constant(count).filter(|&shift| shift <= LONGEST_SHIFT.into())
        {
            return Address { index: Some(self.whole(index)), shift: shift as u8, ..address };
        }
        Address { index: Some(self.whole(addend)), ..address }
    }

    /// Adds with `lea`, which overwrites neither operand.
    pub fn add(&mut self, format: Format, a: Value, b: Value) -> Virtual {
        let addend = self.immediate(format, self.whole(b));
        let address = self.based(a, addend.unwrap_or(0).into());
        let address = if addend.is_some() { address } else { self.indexed(address, b) };
        self.produce(LEA.w(format.is_long()), [Absent, Memory(address), Absent])
    }

    /// Puts an access's indices in the frame. A load costs less than taking a vector apart.
    pub fn stage_indices(&mut self, access: &Access) {
        let Some(index) = access.index else { return };
        let format = self.format_of(index);
        for part in 0..self.count(self.function.ty(index)) {
            let address = Address::stack(self.staging + (part * format.bytes) as i32);
            self.consume(vmov_store(format.bytes), [Register(self.virtuals[index][part]), Memory(address), Absent]);
        }
    }

    /// Where a lane's cell is, if the lane takes part. Any index is staged.
    pub fn lane_address(&mut self, access: &Access, lane: usize) -> Option<Address<Virtual>> {
        let offset = access.lanes.contains(lane).then_some(access.offsets[lane])?;
        let Some(index) = access.index else { return Some(self.address(access.pointer, offset)) };
        let format = self.format_of(index).scalar();
        let staged = Memory(Address::stack(self.staging + (lane * format.bytes) as i32));
        let mut index = self.produce(if format.is_long() { MOV.on(I64) } else { MOVSXD }, [Absent, staged, Absent]);
        let mut shift = access.shift;
        if shift > LONGEST_SHIFT {
            (index, shift) = (self.apply(SHL.on(I64).byte(shift), [index]), 0);
        }
        Some(Address { index: Some(index), shift, ..self.based(access.pointer, offset) })
    }

    pub fn load(&mut self, cell: Cell, location: Location, result: Value) -> Virtual {
        let address = self.address(location.pointer, location.offset);
        self.loaded = (cell.bytes() >= 4).then_some((result, address));
        self.load_cell(cell, address)
    }

    pub fn load_cell(&mut self, cell: Cell, address: Address<Virtual>) -> Virtual {
        let code = match cell {
            Cell::U8 => MOVZX_BYTE,
            Cell::U16 => MOVZX_HALF,
            Cell::I32 | Cell::I64 => MOV.on(Format::new(cell.ty(), 1)).shape(Shape::Load),
            Cell::F32 | Cell::F64 => vmov_load(cell.bytes()),
        };
        self.produce(code, [Absent, Memory(address), Absent])
    }

    pub fn store(&mut self, cell: Cell, location: Location, value: Value) {
        let address = self.address(location.pointer, location.offset);
        if let Op::Extract(vector, lane) = self.function.op(value) {
            return self.store_lane(cell, address, vector, lane.into());
        }
        let code = match cell {
            Cell::U8 => MOV_STORE_BYTE,
            Cell::U16 => MOV_STORE_HALF,
            Cell::I32 | Cell::I64 => MOV_STORE.on(self.format_of(value)),
            Cell::F32 | Cell::F64 => vmov_store(cell.bytes()),
        };
        self.consume(code, [Register(self.whole(value)), Memory(address), Absent]);
    }

    pub fn store_lane(&mut self, cell: Cell, address: Address<Virtual>, vector: Value, lane: usize) {
        let format = self.format_of(vector);
        let (piece, lane) =
            self.piece_with(format, self.virtuals[vector][lane / format.lanes()], lane % format.lanes());
        let code = match (cell, lane as u8) {
            (Cell::U8, lane) => VPEXTRB.byte(4 * lane),
            (Cell::U16, lane) => VPEXTRW.byte(2 * lane),
            (_, 0) => vmov_store(cell.bytes()),
            (_, lane) => VPEXTRD.on(format.scalar()).byte(lane),
        };
        self.consume(code.storing(), [Register(piece), Memory(address), Absent]);
    }

    pub fn frame_or_atomic(&mut self, op: Op, result: Value) -> Virtual {
        let format = self.format_of(result);
        let (code, pointer, first, third) = match op {
            Op::FetchAdd(pointer, addend) => (XADD.on(format), pointer, Register(self.whole(addend)), Absent),
            Op::CompareExchange { pointer, expected, new } => {
                (CMPXCHG.on(format), pointer, Register(self.whole(expected)), Register(self.whole(new)))
            }
            _ => (LEA.w(true), result, Absent, Absent),
        };
        self.loaded = None;
        let address = self.address(pointer, 0);
        self.produce(code, [first, Memory(address), third])
    }
}
