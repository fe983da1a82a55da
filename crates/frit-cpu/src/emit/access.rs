//! Loads, stores and atomics.
//!
//! An index with a pattern gives each lane a fixed distance from one address, and neighbouring lanes are then read or
//! written as a vector. If the pattern is a guess, or the mask may be partial, that fast path is guarded, and a short
//! loop over the active lanes stands by, out of line.

use std::array;

use cranelift_codegen::ir::types::{I32, I64};
use cranelift_codegen::ir::{Block, InstBuilder, MemFlagsData, StackSlot, Type, Value};
use frit_kernel::{Address, Atomic, Binary, Exchange, Reg, Space, Ty};
use frit_types::Direction;

use super::cells::{ACCESS, Location, Locations};
use super::clif::{Parts, block_args, scalar_type};
use super::{Emitter, Intrinsic};
use crate::analysis::Pattern;
use crate::{LANES, LaneSet};

/// Where the cells of a memory lie. Local memory interleaves the lanes, so that a uniform index reaches a vector.
#[derive(Clone, Copy)]
struct Addressing {
    start: Value,
    /// The bytes from `start` to index 0 of lane 0, from one index to the next, and from one lane to the next.
    bias: i64,
    stride: i64,
    lane_stride: i64,
}

impl Emitter<'_> {
    pub fn load(&mut self, to: Reg, address: Address) {
        let cell = self.kernel.mems[address.mem].cell;
        let possible = self.mask.possible;
        let Some(pattern) = self.index_pattern(address) else {
            let vectors = self.gather(address);
            return self.define_vectors(to, vectors);
        };
        if self.is_uniform(to) {
            let location = self.regular(address, pattern, possible)[possible.first()].expect("the lane is possible");
            let scalar = self.clif.read_cell(cell, location);
            return self.define_scalar(to, scalar);
        }
        // Inactive lanes may read too, provided that they stay inside the memory.
        let lanes = if pattern.is_uniform() { LaneSet::ALL } else { possible };
        let inside = (self.mask.bits.is_some() && !pattern.is_uniform()).then(|| self.is_inside(address, pattern));
        let slow = self.guard([self.forms[address.index].guard, inside]);
        let locations = self.regular(address, pattern, lanes);
        let mut vectors = self.clif.read_lanes(cell, &locations);
        if let Some(slow) = slow {
            let ty = self.width.vector_type(cell.ty());
            let join = self.clif.block_with((0..vectors.len()).map(|_| ty));
            self.clif.ins().jump(join, &block_args(&vectors));
            self.clif.enter(slow);
            self.each_active_lane(address, true, |this, location, lane| {
                let value = this.clif.read_cell(cell, location);
                let staged = this.staged_address(this.staged_values, ty.lane_type(), lane);
                this.clif.ins().store(ACCESS, value, staged, 0);
            });
            let staged = self.unstage(cell.ty());
            self.clif.ins().jump(join, &block_args(&staged));
            vectors = self.clif.enter(join);
        }
        self.define_vectors(to, vectors);
    }

    pub fn store(&mut self, address: Address, value: Reg) {
        let memory = self.kernel.mems[address.mem];
        let (cell, possible, is_local) = (memory.cell, self.mask.possible, memory.space == Space::Local);
        let pattern = self.index_pattern(address);
        if let Some(pattern) = pattern.filter(Pattern::is_uniform) {
            if self.is_uniform(value) && (!is_local || possible.solo().is_some()) {
                let location =
                    self.regular(address, pattern, possible)[possible.first()].expect("the lane is possible");
                let scalar = self.scalar(value);
                return self.clif.write_cell(cell, location, scalar);
            }
            if is_local && self.mask.depth > 0 {
                // No other thread can see local memory, so inactive lanes may write back what is there.
                let (locations, new) = (self.regular(address, pattern, LaneSet::ALL), self.vectors(value));
                let old = self.clif.read_lanes(cell, &locations);
                let blended = self.clif.blend(&self.mask.vectors, &new, &old);
                return self.clif.write_lanes(cell, &locations, &blended);
            }
        }
        let vectors = self.vectors(value);
        let is_full = self.mask.bits.map(|bits| self.clif.compare_with(Direction::Eq, false, bits, possible.0.into()));
        let slow = self.guard([pattern.and(self.forms[address.index].guard), is_full]);
        if let Some(pattern) = pattern {
            let locations = self.regular(address, pattern, possible);
            self.clif.write_lanes(cell, &locations, &vectors);
        } else {
            self.scatter(address, &vectors);
        }
        if let Some(slow) = slow {
            let join = self.clif.create_block();
            self.clif.ins().jump(join, &[]);
            self.clif.enter(slow);
            if let Some(pattern) = pattern.filter(|&pattern| self.can_mask(address, pattern)) {
                self.store_masked(address, pattern, &vectors);
            } else {
                self.stage(self.staged_values, &vectors);
                self.each_active_lane(address, true, |this, location, lane| {
                    let value = this.staged_lane(this.staged_values, scalar_type(cell.ty()), lane);
                    this.clif.write_cell(cell, location, value);
                });
            }
            self.clif.ins().jump(join, &[]);
            self.clif.enter(join);
        }
    }

    /// Whether one instruction can store the active lanes of a part. Their addresses are counted from a lane that may
    /// be inactive, so the offset must be too small to bring an index that has wrapped around back into bounds.
    fn can_mask(&self, address: Address, pattern: Pattern) -> bool {
        let memory = self.kernel.mems[address.mem];
        let is_contiguous = memory.space != Space::Local && pattern.steps == array::from_fn(|lane| lane as i32);
        self.clif.is_wide() && pattern.certain && is_contiguous && memory.cell.bytes() >= 4 && address.offset < 1 << 30
    }

    fn store_masked(&mut self, address: Address, pattern: Pattern, parts: &[Value]) {
        let (locations, bits) = (self.regular(address, pattern, LaneSet::ALL), self.active_bits());
        let mask = self.bits_to_mask(bits);
        let masks = self.clif.fit_mask(&mask, parts.len());
        let firsts = locations.into_iter().flatten().step_by(LANES / parts.len());
        for ((&part, mask), (pointer, offset)) in parts.iter().zip(masks).zip(firsts) {
            let pointer = self.clif.add_constant(pointer, offset.into());
            self.clif.call(Intrinsic::StoreMasked, &[part, pointer, mask], None);
        }
    }

    pub fn atomic(&mut self, op: Atomic, address: Address, value: Reg) {
        let memory = self.kernel.mems[address.mem];
        let is_contended = self.is_threaded && matches!(memory.space, Space::Global { .. });
        let vectors = self.vectors(value);
        // Lanes that are known to be apart, in memory that no other thread has, add as one vector.
        let is_apart = |pattern: &Pattern| pattern.certain && pattern.steps.is_sorted_by(|a, b| a < b);
        let is_plain = op == Atomic::Add && !is_contended && self.mask.bits.is_none();
        if let Some(pattern) = self.index_pattern(address).filter(|pattern| is_plain && is_apart(pattern)) {
            let locations = self.regular(address, pattern, self.mask.possible);
            let old = self.clif.read_lanes(memory.cell, &locations);
            let sums =
                self.clif.zip(&old, &vectors, |clif, a, b| clif.binary(Binary::Add, memory.cell.ty(), a, b, None));
            return self.clif.write_lanes(memory.cell, &locations, &sums);
        }
        self.stage(self.staged_values, &vectors);
        self.each_active_lane(address, false, |this, location, lane| {
            let value = this.staged_lane(this.staged_values, scalar_type(memory.cell.ty()), lane);
            this.clif.update(op, memory.cell, location, value, is_contended);
        });
    }

    pub fn exchange(&mut self, to: Reg, how: Exchange, address: Address, value: Reg) {
        let cell = self.kernel.mems[address.mem].cell;
        let (ty, vectors) = (scalar_type(cell.ty()), self.vectors(value));
        self.stage(self.staged_values, &vectors);
        if let Exchange::IfEqual(expected) = how {
            let vectors = self.vectors(expected);
            self.stage(self.staged_expected, &vectors);
        }
        self.each_active_lane(address, false, |this, location, lane| {
            let value = this.staged_lane(this.staged_values, ty, lane);
            let old = match how {
                Exchange::Combine(op) => this.clif.update(op, cell, location, value, this.is_threaded),
                Exchange::IfEqual(_) => {
                    let expected = this.staged_lane(this.staged_expected, ty, lane);
                    let pointer = this.clif.add_constant(location.0, location.1.into());
                    this.clif.ins().atomic_cas(MemFlagsData::trusted(), pointer, expected, value)
                }
            };
            let staged = this.staged_address(this.staged_values, ty, lane);
            this.clif.ins().store(ACCESS, old, staged, 0);
        });
        let vectors = self.unstage(cell.ty());
        self.define_vectors(to, vectors);
    }

    fn unstage(&mut self, ty: Ty) -> Parts {
        let (width, slot) = (self.width, self.staged_values);
        let part = |part| self.clif.ins().stack_load(I64, width.vector_type(ty), slot, (part * width.bytes()) as i32);
        (0..width.part_count(ty)).map(part).collect()
    }

    /// Puts vectors on the stack, where a lane can be chosen at run time.
    pub fn stage(&mut self, slot: StackSlot, parts: &[Value]) {
        for (index, &part) in parts.iter().enumerate() {
            self.clif.ins().stack_store(I64, part, slot, (index * self.width.bytes()) as i32);
        }
    }

    pub fn staged_lane(&mut self, slot: StackSlot, ty: Type, lane: Value) -> Value {
        let address = self.staged_address(slot, ty, lane);
        self.clif.ins().load(ty, ACCESS, address, 0)
    }

    fn staged_address(&mut self, slot: StackSlot, ty: Type, lane: Value) -> Value {
        let (start, lane) = (self.clif.ins().stack_addr(I64, slot, 0), self.clif.ins().uextend(I64, lane));
        self.clif.advance(start, lane, ty.bytes().into())
    }

    /// The index's pattern, if its steps are also the distances between the cells. In a huge memory, they may not be:
    /// a 32-bit index could wrap around from one lane to the next and still be in bounds.
    fn index_pattern(&self, address: Address) -> Option<Pattern> {
        let may_wrap = self.kernel.regs[address.index] == Ty::I32 && self.kernel.mems[address.mem].cells > 1 << 31;
        self.pattern(address.index).filter(|pattern| pattern.is_uniform() || !may_wrap)
    }

    /// Goes on if all conditions hold. Returns the block that is left for otherwise, if there are any.
    fn guard(&mut self, conditions: [Option<Value>; 2]) -> Option<Block> {
        let mut slow = None;
        for condition in conditions.into_iter().flatten() {
            let slow = *slow.get_or_insert_with(|| self.clif.cold_block());
            self.clif.require(condition, true, slow);
        }
        slow
    }

    fn layout(&mut self, address: Address) -> Addressing {
        let memory = self.kernel.mems[address.mem];
        let bytes = memory.cell.bytes() as i64;
        let (start, offset, stride, lane_stride) = match memory.space {
            Space::Global { param, .. } => (self.param(param), 0, bytes, 0),
            Space::Shared { offset } => (self.scratch, offset, bytes, 0),
            Space::Local => (self.scratch, self.local_offsets[address.mem], bytes * LANES as i64, bytes),
        };
        Addressing {
            start,
            bias: (offset as i64).wrapping_add(address.offset.wrapping_mul(stride)),
            stride,
            lane_stride,
        }
    }

    /// The index of the first possible lane, according to its pattern.
    fn first_index(&mut self, index: Reg, pattern: Pattern) -> Value {
        let scalar = self.scalar(index);
        let first = self.clif.add_constant(scalar, pattern.steps[self.mask.possible.first()].into());
        self.clif.extend_index(first)
    }

    /// Whether the cells of all possible lanes exist.
    fn is_inside(&mut self, address: Address, pattern: Pattern) -> Value {
        let possible = self.mask.possible;
        let distances = possible.iter().map(|lane| i64::from(pattern.steps[lane] - pattern.steps[possible.first()]));
        let (least, most) = distances.fold((0, 0), |(least, most), distance| (distance.min(least), distance.max(most)));
        let first = self.first_index(address.index, pattern);
        let lowest = self.clif.add_constant(first, address.offset.wrapping_add(least));
        let room = (self.kernel.mems[address.mem].cells as u64).saturating_sub(most.abs_diff(least));
        self.clif.compare_with(Direction::Lt, false, lowest, room)
    }

    fn regular(&mut self, address: Address, pattern: Pattern, lanes: LaneSet) -> Locations {
        let (layout, first) = (self.layout(address), self.first_index(address.index, pattern));
        let pointer = self.clif.advance(layout.start, first, layout.stride);
        let (pointer, bias) = self.clif.displace(pointer, layout.bias);
        let origin = pattern.steps[self.mask.possible.first()];
        array::from_fn(|lane| {
            let distance = i64::from(pattern.steps[lane] - origin) * layout.stride + lane as i64 * layout.lane_stride;
            lanes.contains(lane).then(|| self.clif.displace(pointer, i64::from(bias) + distance))
        })
    }

    /// Inactive lanes read the start of the memory.
    fn gather(&mut self, address: Address) -> Parts {
        let mut indices = self.vectors(address.index);
        if self.mask.bits.is_some() {
            let ty = self.kernel.regs[address.index];
            let least = if ty == Ty::I32 { i32::MIN.into() } else { i64::MIN };
            let start = self.clif.constant_parts(ty, [address.offset.wrapping_neg().max(least) as u64; LANES]);
            indices = self.clif.blend(&self.mask.vectors, &indices, &start);
        }
        self.stage(self.staged_indices, &indices);
        let (layout, cell) = (self.layout(address), self.kernel.mems[address.mem].cell);
        let width = LANES / self.width.part_count(cell.ty());
        let read = |first: usize| {
            let locations: Vec<_> = (first..first + width).map(|lane| self.locate(address, layout, lane)).collect();
            self.clif.read_part(cell, &locations)
        };
        (0..LANES).step_by(width).map(read).collect()
    }

    fn scatter(&mut self, address: Address, values: &[Value]) {
        let (layout, indices) = (self.layout(address), self.vectors(address.index));
        self.stage(self.staged_indices, &indices);
        for lane in 0..LANES {
            if let Some(location) = self.locate(address, layout, lane) {
                let value = self.clif.lane(values, lane);
                self.clif.write_cell(self.kernel.mems[address.mem].cell, location, value);
            }
        }
    }

    /// Where a lane's staged index leads, if the lane is possible. A load costs less than taking a vector apart.
    fn locate(&mut self, address: Address, layout: Addressing, lane: usize) -> Option<Location> {
        self.mask.possible.contains(lane).then(|| {
            let ty = scalar_type(self.kernel.regs[address.index]);
            let index = self.clif.ins().stack_load(I64, ty, self.staged_indices, lane as i32 * ty.bytes() as i32);
            let index = self.clif.extend_index(index);
            let pointer = self.clif.advance(layout.start, index, layout.stride);
            self.clif.displace(pointer, layout.bias.wrapping_add(lane as i64 * layout.lane_stride))
        })
    }

    /// Emits a loop that gives `body` the location and the number of each active lane, in order.
    fn each_active_lane(&mut self, address: Address, is_cold: bool, body: impl FnOnce(&mut Self, Location, Value)) {
        let indices = if is_cold { self.cold_vectors(address.index) } else { self.vectors(address.index) };
        self.stage(self.staged_indices, &indices);
        let (layout, active) = (self.layout(address), self.active_bits());
        let (top, done) = (self.clif.block_with([I32]), self.clif.create_block());
        if is_cold {
            self.clif.set_cold_block(top);
            self.clif.set_cold_block(done);
        }
        self.clif.ins().jump(top, &block_args(&[active]));
        self.clif.switch_to_block(top);

        let waiting = self.clif.block_params(top)[0];
        let lane = self.clif.ins().ctz(waiting);
        let index = self.staged_lane(self.staged_indices, scalar_type(self.kernel.regs[address.index]), lane);
        let index = self.clif.extend_index(index);
        let mut pointer = self.clif.advance(layout.start, index, layout.stride);
        if layout.lane_stride != 0 {
            let lane = self.clif.ins().uextend(I64, lane);
            pointer = self.clif.advance(pointer, lane, layout.lane_stride);
        }
        let location = self.clif.displace(pointer, layout.bias);
        body(self, location, lane);

        let below = self.clif.add_constant(waiting, -1);
        let rest = self.clif.ins().band(waiting, below);
        self.clif.ins().brif(rest, top, &block_args(&[rest]), done, &[]);
        self.clif.seal_block(top);
        self.clif.enter(done);
    }
}
