//! Accesses whose index has no pattern that can be relied on, but whose cells mostly lie together.
//!
//! A load takes a *window* of as many cells as there are lanes, gives it to the lanes that want a cell of it, and goes
//! on until all are served. A store or an atomic goes through the *runs* of lanes whose cells follow one another, in
//! order, each under a mask. Both are right for any index, and quick if they go round only once or twice.

use frit_kernel::{Address, Binary, Cast, Reg, Space, Ty, Unary};
use frit_types::Direction;
use smallvec::smallvec;

use super::Emitter;
use crate::lanes::{LaneSet, MAX_LANES};
use crate::machine::Isa;
use crate::vector::{Access, Edge, I32, MASK, Op, Value};

/// The most windows that a load of 16 lanes may be expected to take: their gather has about the instructions of two.
/// A slow path may take twice as many, since it would otherwise loop over the lanes.
const MOST_WINDOWS: f64 = 1.6;
/// A memory of up to so many windows is read whole, with no loop.
const TABLE_WINDOWS: usize = 2;

impl Emitter<'_> {
    /// Whether all lanes see one memory, and a 32-bit index into it cannot wrap around.
    fn is_plain_array(&self, address: Address) -> bool {
        let (memory, limit) = (self.kernel.mems[address.mem], 1 << 30);
        memory.space != Space::Local && memory.cells < limit && address.offset.unsigned_abs() < limit as u64
    }

    fn can_use_windows(&self, address: Address) -> bool {
        self.machine.isa > Isa::Sse && self.is_plain_array(address)
    }

    pub fn is_table(&self, address: Address) -> bool {
        let cells = self.kernel.mems[address.mem].cells;
        self.can_use_windows(address) && (1..=TABLE_WINDOWS * self.machine.lanes).contains(&cells)
    }

    /// Whether a load is best done by windows.
    pub fn suits_windows(&self, address: Address, is_cold: bool) -> bool {
        let (lanes, cells) = (self.machine.lanes as f64, self.kernel.mems[address.mem].cells);
        let is_near = self.analysis.trend(address.index).is_some_and(|trend| {
            let windows = ((trend.spread as f64 + 1.0) / lanes).max(1.0) + (lanes - 1.0) / trend.period as f64;
            windows <= MOST_WINDOWS * if is_cold { 2.0 } else { lanes / MAX_LANES as f64 }
        });
        is_near && self.can_use_windows(address) && cells >= self.machine.lanes
    }

    pub fn suits_runs(&self, address: Address) -> bool {
        let is_run = self.analysis.trend(address.index).is_some_and(|trend| trend.step == Some(1));
        is_run && self.machine.isa.masks_freely() && self.is_plain_array(address)
    }

    /// The number of each lane's cell in its memory.
    fn cell_numbers(&mut self, index: Reg, offset: i64, is_cold: bool) -> Value {
        let indices = if is_cold { self.cold_vector(index) } else { self.vector(index) };
        let indices = self.b.cast(Cast::Signed, Ty::I32, indices);
        self.step(indices, offset)
    }

    pub fn look_up(&mut self, address: Address, is_cold: bool) -> Value {
        let (cells, lanes) = (self.kernel.mems[address.mem].cells, self.machine.lanes);
        let numbers = self.cell_numbers(address.index, address.offset, is_cold);
        let mut found = None;
        for first in (0..cells).step_by(lanes) {
            let start = self.b.constant(I32, first as u64);
            let access = Access { lanes: LaneSet::all(lanes.min(cells - first)), ..self.run_from(address.mem, start) };
            let window = self.b.load_lanes(access);
            let picked = self.b.push(Op::Permute(window, numbers), self.b.ty(window));
            found = Some(found.map_or(picked, |earlier| {
                let is_earlier = self.b.compare_imm(Direction::Lt, true, numbers, first as u64);
                self.b.select(is_earlier, earlier, picked)
            }));
        }
        found.expect("a table has cells")
    }

    pub fn load_by_windows(&mut self, address: Address, is_cold: bool) -> Value {
        let (memory, lanes) = (self.kernel.mems[address.mem], self.machine.lanes);
        let numbers = self.cell_numbers(address.index, address.offset, is_cold);
        self.stage(self.staged.indices, numbers);
        let ([top, done], active) = (self.loop_blocks(is_cold), self.active_bits());
        let nothing = self.b.constant(self.b.ty(numbers).of(memory.cell.ty()), 0);
        let params = self.b.follow(top, &[active, nothing]);
        let waiting = params[0];
        self.expect_turns(address);

        // The lanes may run either way, so the window starts at the lower of their ends.
        let (first, above) = (self.b.push(Op::TrailingZeros(waiting), I32), self.b.unary(Unary::Clz, waiting));
        let last = self.b.binary_imm(Binary::Xor, above, 31);
        let [a, b] = [first, last].map(|lane| self.staged_index(lane));
        let lowest = self.b.binary(Binary::UMin, a, b);
        let start = self.b.binary_imm(Binary::UMin, lowest, (memory.cells - lanes) as i64);
        let (access, starts) = (self.run_from(address.mem, start), self.b.splat(start));
        let (window, places) = (self.b.load_lanes(access), self.b.binary(Binary::Sub, numbers, starts));
        let picked = self.b.push(Op::Permute(window, places), self.b.ty(window));
        let is_outside = self.b.compare_imm(Direction::Ge, false, places, lanes as u64);
        let (found, outside) = (self.b.select(is_outside, params[1], picked), self.b.bits(is_outside));

        let rest = self.b.binary(Binary::And, waiting, outside);
        let is_more = self.b.compare_imm(Direction::Ne, false, rest, 0);
        self.b.branch(is_more, Edge { to: top, args: smallvec![rest, found] }, done);
        self.b.enter(done);
        found
    }

    /// Emits a loop that gives `body` an access for each run.
    pub fn each_run(&mut self, address: Address, is_cold: bool, body: impl FnOnce(&mut Self, Access)) {
        // The lanes of a run agree on where lane 0 would be.
        let numbers = self.cell_numbers(address.index, address.offset, is_cold);
        let own = self.b.lanes(Ty::I32, |lane| lane as u64);
        let origins = self.b.binary(Binary::Sub, numbers, own);
        self.stage(self.staged.indices, origins);
        let ([top, done], active) = (self.loop_blocks(is_cold), self.active_bits());
        let waiting = self.b.follow(top, &[active])[0];
        self.expect_turns(address);

        let first = self.b.push(Op::TrailingZeros(waiting), I32);
        let origin = self.staged_index(first);
        let everywhere = self.b.splat(origin);
        let differs = self.b.compare(Direction::Ne, false, origins, everywhere);
        let differing = self.b.bits(differs);
        let others = self.b.binary(Binary::And, differing, waiting);
        // These are the bits from the lowest of the others upwards.
        let negated = self.b.unary(Unary::Neg, others);
        let later = self.b.binary(Binary::Or, others, negated);
        let rest = self.b.binary(Binary::And, waiting, later);
        let run = self.b.binary(Binary::Xor, waiting, rest);
        let (mask, access) = (Some(self.b.push(Op::Mask(run), MASK)), self.run_from(address.mem, origin));
        body(self, Access { mask, ..access });

        let is_more = self.b.compare_imm(Direction::Ne, false, rest, 0);
        self.b.branch(is_more, Edge { to: top, args: smallvec![rest] }, done);
        self.b.enter(done);
    }

    fn expect_turns(&mut self, address: Address) {
        let period = self.analysis.trend(address.index).map_or(1, |trend| trend.period);
        self.b.expect_iterations((self.machine.lanes as u64).div_ceil(period) as usize);
    }

    fn staged_index(&mut self, lane: Value) -> Value {
        let lane = self.b.cast(Cast::Unsigned, Ty::I64, lane);
        self.staged_lane(self.staged.indices, Ty::I32, lane)
    }
}
