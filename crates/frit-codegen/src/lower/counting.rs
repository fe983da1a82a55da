//! The places of a counting sort.
//!
//! Each warp takes a stretch of the keys, a *line* at a time, and has a counter for each value. The lanes of a line find
//! their equals by setting their bits in a mask for each value. So each key learns how many equals come before it in its
//! stretch, and a prefix sum over the counters says where those start.

use frit_kernel::{Atomic, Binary, Cast, Reg, Stmt, Ty, Unary};
use frit_types::{DType, Direction};

use super::Lowering;
use super::flow::Flow;
use super::memref::MemRef;
use crate::index::Index;
use crate::stage::Stage;

/// The most lines that stand side by side in the code, with their keys in registers.
const UNROLLED_LINES: usize = 16;

impl Lowering<'_, '_> {
    pub(super) fn counting_sort(&mut self, stage: &Stage, values: usize) {
        let (keys, result, count) = (stage.op.operands[0], stage.op.results[0], stage.space[0]);
        let (threads, thread) = (self.instance.threads, self.instance.lane);
        if threads > self.instance.block_threads || !count.is_multiple_of(threads) {
            self.refuse(stage.op, "for these threads");
            return;
        }
        let lanes = threads.min(self.instance.target.warp as usize);
        let (warps, lines, (warp, lane)) = (threads / lanes, count / threads, self.code.indices.div_mod(thread, lanes));
        let [counters, masks] =
            [(); 2].map(|()| self.memory.array(&mut self.code, DType::I32, &[warps, values], threads));
        let places = self.memref_for(result);
        let zero = self.code.b.int(Ty::I32, 0);
        for table in [&counters, &masks] {
            self.fill(table, &[Index::ZERO; 2], &[warps, values], &mut |_, _| zero);
        }

        let key_of = |this: &mut Self, line: Index| {
            let position = this.code.indices.dot(&[warp, line, lane], &[lines * lanes, lanes, 1]);
            let key = this.evaluate(keys, &[position]);
            let key = this.code.b.binary_imm(Binary::And, key, values as i64 - 1);
            (position, [warp, this.code.unknown(key, values)])
        };
        let (copies, mut ranks) = (if lines <= UNROLLED_LINES { lines } else { 1 }, vec![]);
        (0..lines).filter(|_| copies > 1).for_each(|line| _ = key_of(self, Index::of(line)));
        self.fold(lines, copies, vec![], &mut |this, line, state| {
            let (position, slot) = key_of(this, line);
            let rank = this.count_line([&counters, &masks], &slot, lane, lanes);
            if copies > 1 {
                ranks.push(rank)
            } else {
                this.store_at(&places, &[position], rank)
            }
            state
        });
        self.boundary();
        self.counts_to_starts(&counters, [warps, values], lanes);
        self.boundary();
        self.fold(lines, copies, vec![], &mut |this, line, state| {
            let (position, slot) = key_of(this, line);
            let rank = match line.as_constant().filter(|_| copies > 1) {
                Some(line) => ranks[line as usize],
                None => MemRef { wide_loads: false, ..places.clone() }.load(&mut this.code, &[position]),
            };
            let start = counters.load(&mut this.code, &slot);
            let place = this.code.b.binary(Binary::Add, start, rank);
            this.store_at(&places, &[position], place);
            state
        });
        self.adopt(result, places);
    }

    /// Counts one line's keys, and gives the number of equals before this lane's.
    fn count_line(&mut self, [counters, masks]: [&MemRef; 2], slot: &[Index], lane: Index, lanes: usize) -> Reg {
        let [zero, one] = [0, 1].map(|number| self.code.b.int(Ty::I32, number));
        let lane = self.code.register(lane);
        let lane = self.code.b.cast(Cast::Signed, Ty::I32, lane);
        let bit = self.code.b.binary(Binary::Shl, one, lane);
        let mut equals = bit;
        if lanes > 1 {
            self.boundary();
            let cell = masks.cell(&mut self.code, slot);
            let address = masks.address(&mut self.code, cell);
            self.code.b.push(Stmt::Atomic(Atomic::Or, address, smallvec::smallvec![bit]));
            self.boundary();
            equals = masks.load(&mut self.code, slot);
        }
        let (earlier, b) = (counters.load(&mut self.code, slot), &mut self.code.b);
        let lower = b.binary(Binary::Sub, bit, one);
        let lower = b.binary(Binary::And, equals, lower);
        let [rank, total] = [lower, equals].map(|mask| {
            let count = b.unary(Unary::Popcount, mask);
            b.binary(Binary::Add, earlier, count)
        });
        let is_first = b.compare(Direction::Eq, lower, zero);
        self.boundary();
        self.when(is_first, |this| {
            this.store_at(counters, slot, total);
            this.store_at(masks, slot, zero);
        });
        rank
    }

    /// An exclusive prefix sum by value, and within each value by warp.
    fn counts_to_starts(&mut self, counters: &MemRef, [warps, values]: [usize; 2], lanes: usize) {
        let (threads, thread) = (self.instance.threads, self.instance.lane);
        let (busy, each) = (threads.min(values), values.div_ceil(threads));
        let counters = MemRef { wide_loads: false, ..counters.clone() };
        let (is_busy, own) = (self.code.below(thread, busy), self.code.indices.clamp(thread, 0, busy as i64 - 1));
        let slot = |this: &mut Self, n: Index| {
            let (value, warp) = this.code.indices.div_mod(n, warps);
            [warp, this.code.indices.dot(&[own, value], &[each, 1])]
        };
        let (zero, copies) = (self.code.b.int(Ty::I32, 0), UNROLLED_LINES.min(each * warps));
        let total = self.fold(each * warps, copies, vec![zero], &mut |this, n, total| {
            let slot = slot(this, n);
            let count = counters.load(&mut this.code, &slot);
            vec![this.code.b.binary(Binary::Add, total[0], count)]
        })[0];

        // The threads scan their totals, within warps and then across them.
        let (warp, lane) = self.code.indices.div_mod(thread, lanes);
        let through = (0..lanes.ilog2()).map(|log| 1 << log).fold(total, |sum, distance| {
            let source = self.code.indices.clamp(lane.plus(-distance), 0, lanes as i64 - 1);
            let (theirs, has_none) = (self.code.shuffle(sum, source, lanes), self.code.below(lane, distance as usize));
            let theirs = self.code.b.select(has_none, zero, theirs);
            self.code.b.binary(Binary::Add, sum, theirs)
        });
        let (sums, is_last) = (
            self.memory.array(&mut self.code, DType::I32, &[warps], threads),
            self.code.between(lane, lanes as i64 - 1, i64::MAX),
        );
        self.when(is_last, |this| this.store_at(&sums, &[warp], through));
        self.boundary();
        let within = self.code.b.binary(Binary::Sub, through, total);
        let start = (0..busy.div_ceil(lanes) - 1).fold(within, |start, other| {
            let (sum, is_earlier) =
                (sums.load(&mut self.code, &[Index::of(other)]), self.code.between(warp, other as i64 + 1, i64::MAX));
            let sum = self.code.b.select(is_earlier, sum, zero);
            self.code.b.binary(Binary::Add, start, sum)
        });
        self.when(is_busy, |this| {
            this.fold(each * warps, copies, vec![start], &mut |this, n, start| {
                let slot = slot(this, n);
                let count = counters.load(&mut this.code, &slot);
                this.store_at(&counters, &slot, start[0]);
                vec![this.code.b.binary(Binary::Add, start[0], count)]
            });
        });
    }

    fn store_at(&mut self, array: &MemRef, point: &[Index], element: Reg) {
        let cell = array.cell(&mut self.code, point);
        array.store(&mut self.code, &[(cell, element)]);
    }
}
