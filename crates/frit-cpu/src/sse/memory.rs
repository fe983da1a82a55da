//! Loads and stores: of a whole part where its cells follow one another, and else of each lane.

use cranelift_codegen::ir::types::{I8X16, I32, I32X4, I64, I64X2};
use cranelift_codegen::ir::{InstBuilder, MemFlagsData, Value};
use frit_kernel::Cell;

use super::lower::{Lowering, PART_BYTES, Parts, part_type};
use crate::vector::{self, Access, Type};

const ACCESS: MemFlagsData = MemFlagsData::new().with_notrap();

impl Lowering<'_> {
    fn displace(&mut self, pointer: Value, offset: i64) -> (Value, i32) {
        i32::try_from(offset).map(|offset| (pointer, offset)).unwrap_or_else(|_| {
            let offset = self.integer(I64, offset as u64);
            (self.cursor.ins().iadd(pointer, offset), 0)
        })
    }

    pub fn load(&mut self, cell: Cell, pointer: Value, offset: i64) -> Value {
        let ((pointer, offset), ins) = (self.displace(pointer, offset), self.cursor.ins());
        match cell {
            Cell::U8 => ins.uload8(I32, ACCESS, pointer, offset),
            Cell::U16 => ins.uload16(I32, ACCESS, pointer, offset),
            _ => ins.load(part_type(Type::scalar(cell.ty())), ACCESS, pointer, offset),
        }
    }

    pub fn store(&mut self, cell: Cell, pointer: Value, offset: i64, value: Value) {
        let ((pointer, offset), ins) = (self.displace(pointer, offset), self.cursor.ins());
        match cell {
            Cell::U8 => ins.istore8(ACCESS, value, pointer, offset),
            Cell::U16 => ins.istore16(ACCESS, value, pointer, offset),
            _ => ins.store(ACCESS, value, pointer, offset),
        };
    }

    pub fn load_lanes(&mut self, access: &Access) -> Parts {
        access.index.into_iter().for_each(|index| self.stage(index));
        let ty = part_type(Type::vector(access.cell.ty()));
        let (lanes, width) = (self.source.machine.lanes, ty.lane_count() as usize);
        let load_part = |first: usize| {
            let Some(offset) = access.whole_run(first..first + width) else {
                return self.assemble(ty, |this, lane| {
                    let pointer = this.lane_pointer(access, first + lane)?;
                    Some(this.load(access.cell, pointer, access.offsets[first + lane]))
                });
            };
            let (pointer, offset) = self.displace(self.parts[access.pointer][0], offset);
            match access.cell {
                Cell::U8 => {
                    let word = self.cursor.ins().load(I32, ACCESS, pointer, offset);
                    let word = self.cursor.ins().scalar_to_vector(I32X4, word);
                    let bytes = self.bitcast(I8X16, word);
                    let halves = self.cursor.ins().uwiden_low(bytes);
                    self.cursor.ins().uwiden_low(halves)
                }
                Cell::U16 => self.cursor.ins().uload16x4(ACCESS, pointer, offset),
                _ => self.cursor.ins().load(ty, ACCESS, pointer, offset),
            }
        };
        (0..lanes).step_by(width).map(load_part).collect()
    }

    pub fn store_lanes(&mut self, access: &Access, value: vector::Value) {
        access.index.into_iter().for_each(|index| self.stage(index));
        let parts = self.parts[value].clone();
        let width = self.source.machine.lanes / parts.len();
        for (first, part) in (0..).step_by(width).zip(parts) {
            if let Some(offset) = access.whole_run(first..first + width) {
                let (pointer, offset) = self.displace(self.parts[access.pointer][0], offset);
                let packed = self.pack(access.cell, part);
                self.cursor.ins().store(ACCESS, packed, pointer, offset);
                continue;
            }
            for lane in first..first + width {
                if let Some(pointer) = self.lane_pointer(access, lane) {
                    let scalar = self.lane(value, lane);
                    self.store(access.cell, pointer, access.offsets[lane], scalar);
                }
            }
        }
    }

    /// A value whose bytes are the cells of a part's lanes.
    fn pack(&mut self, cell: Cell, part: Value) -> Value {
        let picked = match cell {
            Cell::U8 => self.pick(I32X4, [part; 2], 1, &[0, 4, 8, 12].repeat(4)),
            Cell::U16 => self.pick(I64X2, [part; 2], 2, &[0, 2, 4, 6].repeat(2)),
            _ => return part,
        };
        self.cursor.ins().extractlane(picked, 0)
    }

    /// A load costs less than taking a vector apart.
    fn stage(&mut self, vector: vector::Value) {
        for (index, &part) in self.parts[vector].iter().enumerate() {
            self.cursor.ins().stack_store(I64, part, self.staging, (index * PART_BYTES) as i32);
        }
    }

    /// What a lane's offset counts from, if the lane takes part. Any index is staged.
    fn lane_pointer(&mut self, access: &Access, lane: usize) -> Option<Value> {
        let pointer = access.lanes.contains(lane).then(|| self.parts[access.pointer][0])?;
        let Some(index) = access.index else { return Some(pointer) };
        let ty = part_type(self.source.ty(index)).lane_type();
        let index = self.cursor.ins().stack_load(I64, ty, self.staging, lane as i32 * ty.bytes() as i32);
        Some(self.advance(pointer, index, access.shift.into()))
    }

    fn advance(&mut self, pointer: Value, index: Value, shift: u32) -> Value {
        let index = if self.ty(index) == I64 { index } else { self.cursor.ins().sextend(I64, index) };
        let shift = self.integer(I32, shift.into());
        let distance = self.cursor.ins().ishl(index, shift);
        self.cursor.ins().iadd(pointer, distance)
    }

    pub fn permute_in_memory(&mut self, vector: vector::Value, sources: vector::Value) -> Parts {
        self.stage(vector);
        let (ty, last) = (self.source.ty(vector), self.integer(I32, self.source.machine.lanes as u64 - 1));
        let (lane_type, start) = (part_type(ty).lane_type(), self.cursor.ins().stack_addr(I64, self.staging, 0));
        self.assemble_all(ty, |this, lane| {
            let source = this.lane(sources, lane);
            let source = this.cursor.ins().band(source, last);
            let pointer = this.advance(start, source, lane_type.bytes().ilog2());
            this.cursor.ins().load(lane_type, ACCESS, pointer, 0)
        })
    }
}
