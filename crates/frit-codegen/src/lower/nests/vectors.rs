//! A tile of a nest on a CPU: loops, with the lanes along the last.

use frit_kernel::{Binary, Reg};
use frit_types::Direction;

use super::Run;
use crate::index::{Coords, Index};
use crate::lower::Lowering;
use crate::lower::flow::Flow;
use crate::plan::nest::{Nest, Staging};

/// The loads that may leave a nest's inner loops.
const HOISTED_LOADS: usize = 8;

impl Lowering<'_, '_> {
    pub(super) fn in_vectors(&mut self, nest: &Nest, tile: &[Index]) {
        self.code.b.hoist_budget = HOISTED_LOADS;
        self.inner_loops(nest, tile, &[]);
    }

    /// The loops after those whose `steps` are given.
    fn inner_loops(&mut self, nest: &Nest, tile: &[Index], steps: &[Index]) {
        let (k, lanes) = (steps.len(), self.instance.block_threads);
        let (each, is_row) = (nest.loops[k], k + 1 == nest.loops.len());
        let next = |this: &mut Self, step: Index| {
            let steps = [steps, &[step]].concat();
            match (nest.scatter, &nest.staging) {
                (_, Some(staging)) if is_row => this.square(nest, staging, &steps),
                (Some(scatter), _) if scatter.listing == k + 1 => {
                    let applies = this.applies(nest, scatter, &steps);
                    this.when(applies, |this| this.inner_loops(nest, tile, &steps));
                }
                _ => this.inner_loops(nest, tile, &steps),
            }
        };
        match &nest.staging {
            Some(staging) if is_row || staging.order.last() == Some(&k) => {
                self.for_tile(tile[k], each.tile / lanes, each.size.div_ceil(lanes), next)
            }
            _ if is_row => self.row(nest, tile[k], steps),
            _ => self.for_tile(tile[k], each.tile, each.size, next),
        }
    }

    /// Visits the steps of one tile of a loop, as far as the loop goes.
    fn for_tile(&mut self, number: Index, tile: usize, size: usize, body: impl FnOnce(&mut Self, Index)) {
        let (most, first) = (tile.min(size), self.code.indices.scale(number, tile));
        let step = |this: &mut Self, within: Index| {
            let step = this.code.indices.add(first, within);
            let step = this.narrowed(step, size);
            body(this, step)
        };
        match most {
            0 => {}
            1 => {
                let exists = self.code.below(first, size);
                self.when(exists, |this| step(this, Index::ZERO));
            }
            _ => {
                let left = self.code.indices.sub(Index::of(size), first);
                let limit = self.code.indices.clamp(left, 0, most as i64);
                let limit = self.code.register(limit);
                self.counted_up_to(Some(limit), most, step);
            }
        }
    }

    /// One tile of the last loop.
    fn row(&mut self, nest: &Nest, number: Index, steps: &[Index]) {
        let each = nest.loops[steps.len()];
        let (lanes, lane, runs) = (self.instance.block_threads, self.instance.thread, each.size / nest.run);
        let run_at = |this: &mut Self, run: Index, valid: Reg| {
            let first = this.code.indices.scale(run, nest.run);
            let point =
                |k| (nest.point(&mut this.code.indices, &[steps, &[first.plus(k as i64)]].concat()), Coords::new());
            Run { points: (0..nest.run).map(point).collect(), valid }
        };
        let (always, stride) = (self.code.b.pred(true), nest.copies.max(1) * lanes);
        let per_tile = each.tile / (stride * nest.run);
        if nest.copies == 0 {
            return self.for_tile(number, per_tile, runs.div_ceil(lanes), |this, vector| {
                let run = this.code.indices.dot(&[vector, lane], &[lanes, 1]);
                let exists = this.code.below(run, runs);
                this.when(exists, |this| {
                    let run = this.narrowed(run, runs);
                    let run = run_at(this, run, always);
                    this.write_runs(nest, &[run]);
                });
            });
        }
        self.for_tile(number, per_tile, runs / stride, |this, iteration| {
            let first = this.code.indices.dot(&[iteration, lane], &[stride, 1]);
            for copy in 0..nest.copies {
                let run = run_at(this, first.plus((copy * lanes) as i64), always);
                this.write_runs(nest, &[run]);
            }
        });
        // What is left of the row has the same places in every row, so its masks are constants.
        let last = each.tiles() as i64 - 1;
        let is_last = self.code.between(number, last, last);
        self.when(is_last, |this| {
            for start in (runs / stride * stride..runs).step_by(lanes) {
                let (exists, lane) =
                    (this.code.below(lane, runs - start), this.code.indices.clamp(lane, 0, (runs - start) as i64 - 1));
                this.when(exists, |this| {
                    let run = run_at(this, lane.plus(start as i64), always);
                    this.write_runs(nest, &[run]);
                });
            }
        });
    }

    /// A square of as many vectors as there are lanes. The steps of its two loops count squares, and a last one that is
    /// not full is moved back over its neighbour, whose elements it does not write.
    fn square(&mut self, nest: &Nest, staging: &Staging, steps: &[Index]) {
        let (lanes, lane, sides) =
            (self.instance.block_threads, self.instance.thread, [staging.order[steps.len() - 1], steps.len() - 1]);
        let wanted = sides.map(|k| self.code.indices.scale(steps[k], lanes));
        let corner =
            [0, 1].map(|side| self.code.indices.clamp(wanted[side], 0, (nest.loops[sides[side]].size - lanes) as i64));
        let point = |this: &mut Self, within: [Index; 2]| {
            let mut steps = Coords::from(steps);
            (0..2).for_each(|side| steps[sides[side]] = this.code.indices.add(corner[side], within[side]));
            nest.point(&mut this.code.indices, &steps)
        };
        for &value in &staging.values {
            let column = |k: usize| {
                let at = point(self, [lane, Index::of(k)]);
                self.evaluate(value, &at)
            };
            let columns = (0..lanes).map(column).collect();
            for (k, row) in self.transposed(columns).into_iter().enumerate() {
                let at = point(self, [Index::of(k), lane]);
                self.values.remember((value, at), row);
            }
        }
        let repeated = [0, 1].map(|side| self.code.indices.sub(wanted[side], corner[side]));
        for k in 0..lanes {
            let (within, mut valid) = ([Index::of(k), lane], self.code.b.pred(true));
            for side in (0..2).filter(|&side| !nest.loops[sides[side]].size.is_multiple_of(lanes)) {
                let [own, first] = [within[side], repeated[side]].map(|x| self.code.register(x));
                let is_new = self.code.b.compare(Direction::Ge, own, first);
                valid = self.code.and(valid, is_new);
            }
            let points = vec![(point(self, within), Coords::new())];
            self.write_runs(nest, &[Run { points, valid }]);
        }
    }

    /// Each round exchanges one bit of the lane's number with that of the vector's.
    fn transposed(&mut self, mut vectors: Vec<Reg>) -> Vec<Reg> {
        let (b, lanes) = (&mut self.code.b, vectors.len());
        let lane = b.thread();
        for bit in (0..lanes.ilog2()).map(|log| 1 << log) {
            let (partner, own) =
                (b.binary_imm(Binary::Xor, lane, bit as i64), b.binary_imm(Binary::And, lane, bit as i64));
            let is_low = b.compare_imm(Direction::Eq, own, 0);
            for low in (0..lanes).filter(|low| low & bit == 0) {
                let (first, second) = (vectors[low], vectors[low | bit]);
                let given = b.select(is_low, second, first);
                let taken = b.shuffle(given, partner, lanes as u32);
                (vectors[low], vectors[low | bit]) = (b.select(is_low, first, taken), b.select(is_low, taken, second));
            }
        }
        vectors
    }
}
