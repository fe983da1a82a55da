//! Prefix scans.
//!
//! Up to a warp of lanes walks each row in steps. In a step every lane scans its own unit, the lanes scan their units'
//! totals through shuffles, and the total of all earlier steps is carried along.

use frit_kernel::Reg;

use super::Lowering;
use super::spread::{Batch, Spread};
use crate::index::{Coords, Index};
use crate::stage::Stage;

impl Lowering<'_, '_> {
    pub(super) fn scan(&mut self, stage: &Stage, dim: usize, reverse: bool) {
        let op = stage.op;
        let (origin, shape) = self.part(op.results[0]);
        let mut across = shape.clone();
        let length = std::mem::replace(&mut across[dim], 1);
        let (count, inner) = (across.iter().product::<usize>(), shape[dim + 1..].iter().product::<usize>());
        // Where rows lie side by side, a few lanes for each would spend more on shuffles than they save.
        let spare = self.threads / count.next_power_of_two();
        let lanes = if inner == 1 {
            self.threads
        } else if spare > 4 {
            spare
        } else {
            1
        };
        let lanes = Spread::new(&[length], lanes.clamp(1, self.target.warp as usize), 1, 1).lanes;
        let along = Spread::along(&[length], 0..1, lanes, 1, if inner == 1 { self.run } else { 1 });
        let rows = Spread::new(&across, self.threads / lanes, lanes, 1);

        // The result stays in registers if the rows are not dealt, and if its units are in their usual order.
        let whole = Spread { shape: shape.clone(), dims: dim..dim + 1, ..along.clone() };
        let unrolled = rows.lanes == 1 && (!reverse || lanes == 1) && self.unrolls(&whole, stage.cost() + 8.0);
        op.results.iter().for_each(|&value| self.create(value, unrolled.then_some(&whole)));
        let holders = Spread { lanes: lanes * rows.lanes, ..along.clone() };
        let mut held = rustc_hash::FxHashMap::default();

        self.for_batches(&rows, unrolled, f64::INFINITY, &mut |this, batches| {
            for row in batches {
                let initial = this.initial(op);
                let copies =
                    if unrolled { along.batches() } else { super::copies(stage.cost() * along.run as f64 + 20.0) };
                this.fold(along.batches(), copies, initial, &mut |this, n, before| {
                    let unit = this.batch(&along, n);
                    let mut points = vec![row.points[0].clone(); along.run];
                    for (point, step) in points.iter_mut().zip(&unit.points) {
                        point[dim] = if reverse { this.indices.sub(Index::of(length - 1), step[0]) } else { step[0] };
                    }
                    let batch = [Batch { points, valid: this.and(row.valid, unit.valid) }];
                    let elements = this.at_points(&batch, &origin, |this, at| -> Vec<Reg> {
                        (0..before.len()).map(|k| this.operand(op, k, at)).collect()
                    });
                    let busy = n.as_constant().map_or(lanes, |n| lanes.min(along.units() - n as usize * lanes));
                    let (scanned, total) = this.scan_step(stage, elements, &before, lanes, busy);
                    if unrolled {
                        held.extend(batch[0].points.iter().cloned().zip(scanned));
                    } else {
                        this.put_all(stage, &holders, &batch, &scanned);
                    }
                    total
                });
            }
        });
        if unrolled {
            let batches = self.all_batches(&whole);
            let points = batches.iter().flat_map(|batch| &batch.points);
            let scanned: Vec<Vec<Reg>> = points.map(|point: &Coords| held[point].clone()).collect();
            self.put_all(stage, &whole, &batches, &scanned);
        }
    }

    /// Scans one step, given the total `before` it. Gives this lane's results, and the new total. Lanes past the first
    /// `busy` repeat the last unit, so they must repeat its results too: a later read may take them from any holder.
    fn scan_step(
        &mut self,
        stage: &Stage,
        elements: Vec<Vec<Reg>>,
        before: &[Reg],
        lanes: usize,
        busy: usize,
    ) -> (Vec<Vec<Reg>>, Vec<Reg>) {
        let combiner = &stage.op.regions[0];
        let join = |this: &mut Self, earlier: &[Reg], later: &[Reg]| this.apply(combiner, earlier, later);
        let mut prefix = before.to_vec();
        if lanes > 1 {
            let lane = self.digit(self.lane, 1, lanes);
            let lane = self.indices.clamp(lane, 0, busy as i64 - 1);
            let mut total = elements.iter().skip(1).fold(elements[0].clone(), |total, next| join(self, &total, next));
            let from_below = |this: &mut Self, total: &[Reg], distance: usize| -> (Vec<Reg>, Reg) {
                let source = this.indices.clamp(lane.plus(-(distance as i64)), 0, lanes as i64 - 1);
                (total.iter().map(|&reg| this.shuffle(reg, source, lanes)).collect(), this.below(lane, distance))
            };
            for distance in (0..lanes.ilog2()).map(|log| 1 << log) {
                let (theirs, none) = from_below(self, &total, distance);
                let both = join(self, &theirs, &total);
                total.iter_mut().zip(both).for_each(|(own, both)| *own = self.b.select(none, *own, both));
            }
            let (theirs, none) = from_below(self, &total, 1);
            let both = join(self, before, &theirs);
            prefix.iter_mut().zip(both).for_each(|(own, both)| *own = self.b.select(none, *own, both));
        }
        let mut scanned = vec![];
        for element in elements {
            prefix = join(self, &prefix, &element);
            scanned.push(prefix.clone());
        }
        if lanes > 1 {
            prefix.iter_mut().for_each(|reg| *reg = self.shuffle(*reg, Index::of(lanes - 1), lanes));
        }
        (scanned, prefix)
    }

    /// `elements` has, for each point, one register for each result.
    pub(super) fn put_all(&mut self, stage: &Stage, spread: &Spread, batches: &[Batch], elements: &[Vec<Reg>]) {
        for (k, &value) in stage.op.results.iter().enumerate() {
            let regs: Vec<Reg> = elements.iter().map(|element| element[k]).collect();
            self.put(value, spread, batches, &regs);
        }
    }
}
