//! Reading and writing cells whose locations are known, as vectors where they follow one another.

use cranelift_codegen::ir::types::{I8X8, I8X16, I16X8, I32, I32X4, I64, I64X2};
use cranelift_codegen::ir::{AtomicRmwOp, InstBuilder, MemFlagsData, Type, Value};
use frit_kernel::{Atomic, Binary, Cell};
use frit_types::Direction;

use super::clif::{Clif, Parts, block_args, scalar_type};
use crate::LANES;

pub const ACCESS: MemFlagsData = MemFlagsData::new().with_notrap();

/// A pointer and a displacement in bytes.
pub type Location = (Value, i32);
/// Where each lane's cell is, for the lanes that take part.
pub type Locations = [Option<Location>; LANES];

/// The first location, if the lanes' cells follow one another.
fn contiguous(cell: Cell, locations: &[Option<Location>]) -> Option<Location> {
    let (pointer, first) = locations[0]?;
    let follows = |lane: usize| locations[lane] == Some((pointer, first.wrapping_add((lane * cell.bytes()) as i32)));
    (1..locations.len()).all(follows).then_some((pointer, first))
}

/// A warp's cells side by side, if they are narrower than its lanes.
fn packed_type(cell: Cell) -> Option<Type> {
    match cell {
        Cell::U8 => Some(I8X8),
        Cell::U16 => Some(I16X8),
        _ => None,
    }
}

impl Clif<'_> {
    pub fn extend_index(&mut self, index: Value) -> Value {
        if self.ty(index) == I64 { index } else { self.ins().sextend(I64, index) }
    }

    pub fn advance(&mut self, pointer: Value, index: Value, stride: i64) -> Value {
        let distance = self.multiply_by(index, stride as u64);
        self.ins().iadd(pointer, distance)
    }

    pub fn displace(&mut self, pointer: Value, bytes: i64) -> Location {
        i32::try_from(bytes).map_or_else(|_| (self.add_constant(pointer, bytes), 0), |bytes| (pointer, bytes))
    }

    pub fn read_cell(&mut self, cell: Cell, (pointer, offset): Location) -> Value {
        match cell {
            Cell::U8 => self.ins().uload8(I32, ACCESS, pointer, offset),
            Cell::U16 => self.ins().uload16(I32, ACCESS, pointer, offset),
            _ => self.ins().load(scalar_type(cell.ty()), ACCESS, pointer, offset),
        }
    }

    pub fn write_cell(&mut self, cell: Cell, (pointer, offset): Location, value: Value) {
        match cell {
            Cell::U8 => self.ins().istore8(ACCESS, value, pointer, offset),
            Cell::U16 => self.ins().istore16(ACCESS, value, pointer, offset),
            _ => self.ins().store(ACCESS, value, pointer, offset),
        };
    }

    pub fn read_lanes(&mut self, cell: Cell, locations: &Locations) -> Parts {
        let width = LANES / self.width.part_count(cell.ty());
        locations.chunks(width).map(|locations| self.read_part(cell, locations)).collect()
    }

    pub fn read_part(&mut self, cell: Cell, locations: &[Option<Location>]) -> Value {
        let ty = self.width.vector_type(cell.ty());
        match (contiguous(cell, locations), cell) {
            (Some((pointer, offset)), _)
                if self.is_wide()
                    && let Some(packed) = packed_type(cell) =>
            {
                let packed = self.ins().load(packed, ACCESS, pointer, offset);
                self.ins().uextend(ty, packed)
            }
            (Some(location), Cell::U8) => {
                let word = self.read_cell(Cell::I32, location);
                let word = self.ins().scalar_to_vector(I32X4, word);
                let bytes = self.bitcast(I8X16, word);
                let halves = self.ins().uwiden_low(bytes);
                self.ins().uwiden_low(halves)
            }
            (Some((pointer, offset)), Cell::U16) => self.ins().uload16x4(ACCESS, pointer, offset),
            (Some((pointer, offset)), _) => self.ins().load(ty, ACCESS, pointer, offset),
            (None, _)
                if self.is_wide()
                    && let Some(vector) = self.read_words(cell, locations) =>
            {
                vector
            }
            (None, _) => {
                let Some(&first) = locations.iter().flatten().next() else { return self.constant(ty, 0) };
                let value = self.read_cell(cell, first);
                let mut vector = self.ins().splat(ty, value);
                for (lane, location) in locations.iter().enumerate() {
                    if let Some(location) = location.filter(|&location| location != first) {
                        let value = self.read_cell(cell, location);
                        vector = self.ins().insertlane(vector, value, lane as u8);
                    }
                }
                vector
            }
        }
    }

    pub fn write_lanes(&mut self, cell: Cell, locations: &Locations, parts: &[Value]) {
        for (locations, &part) in locations.chunks(LANES / parts.len()).zip(parts) {
            let Some((pointer, offset)) = contiguous(cell, locations) else {
                for (lane, &location) in locations.iter().enumerate() {
                    if let Some(location) = location {
                        let value = self.ins().extractlane(part, lane as u8);
                        self.write_cell(cell, location, value);
                    }
                }
                continue;
            };
            let value = self.pack(cell, part);
            self.ins().store(ACCESS, value, pointer, offset);
        }
    }

    /// A value whose bytes are the cells of a vector's lanes.
    fn pack(&mut self, cell: Cell, part: Value) -> Value {
        let picked = match packed_type(cell) {
            None => return part,
            Some(packed) if self.is_wide() => return self.ins().ireduce(packed, part),
            Some(I8X8) => self.pick(I32X4, [part; 2], 1, &[0, 4, 8, 12].repeat(4)),
            Some(_) => self.pick(I64X2, [part; 2], 2, &[0, 2, 4, 6].repeat(2)),
        };
        self.ins().extractlane(picked, 0)
    }

    /// Returns what the cell held.
    pub fn update(&mut self, op: Atomic, cell: Cell, location: Location, value: Value, is_contended: bool) -> Value {
        let (plain, locked) = match op {
            Atomic::Add => (Binary::Add, AtomicRmwOp::Add),
            Atomic::Min => (Binary::Min, AtomicRmwOp::Smin),
            Atomic::Max => (Binary::Max, AtomicRmwOp::Smax),
            Atomic::UMin => (Binary::UMin, AtomicRmwOp::Umin),
            Atomic::UMax => (Binary::UMax, AtomicRmwOp::Umax),
            Atomic::And => (Binary::And, AtomicRmwOp::And),
            Atomic::Or => (Binary::Or, AtomicRmwOp::Or),
            Atomic::Xor => (Binary::Xor, AtomicRmwOp::Xor),
        };
        if !is_contended {
            let old = self.read_cell(cell, location);
            let new = self.binary(plain, cell.ty(), old, value, None);
            self.write_cell(cell, location, new);
            return old;
        }
        let (ty, pointer) = (self.ty(value), self.add_constant(location.0, location.1.into()));
        if ty.is_int() && (op == Atomic::Add || !self.is_wide()) {
            return self.ins().atomic_rmw(ty, MemFlagsData::trusted(), locked, pointer, value);
        }
        let (retry, done) = (self.block_with([ty.as_int()]), self.create_block());
        let initial = self.ins().load(ty.as_int(), ACCESS, pointer, 0);
        self.ins().jump(retry, &block_args(&[initial]));
        self.switch_to_block(retry);
        let expected = self.block_params(retry)[0];
        let old = self.bitcast(ty, expected);
        let new = self.binary(plain, cell.ty(), old, value, None);
        let new = self.bitcast(ty.as_int(), new);
        let found = self.ins().atomic_cas(MemFlagsData::trusted(), pointer, expected, new);
        let succeeded = self.compare(Direction::Eq, false, found, expected);
        self.ins().brif(succeeded, done, &[], retry, &block_args(&[found]));
        self.seal_block(retry);
        self.enter(done);
        old
    }
}
