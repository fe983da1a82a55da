//! Prefix scans.
//!
//! Up to a warp of lanes walks each row in steps. In a step every lane scans its own unit, the lanes scan their units'
//! totals through shuffles, and the total of all earlier steps is carried along. A long row is walked
//! [in blocks](super::blocked).

use frit_kernel::Reg;

use super::blocked::{MAX_CHAIN, Steps};
use super::distribution::{Distribution, Packet};
use super::{Lowering, points};
use crate::index::{Coords, Index};
use crate::stage::Stage;

impl Lowering<'_, '_> {
    pub(super) fn scan(&mut self, stage: &Stage, dim: usize, reverse: bool) {
        let op = stage.op;
        let (origin, shape) = self.instance.part(&mut self.code, op.results[0]);
        let mut across = shape.clone();
        let length = std::mem::replace(&mut across[dim], 1);
        let (count, inner) = (across.iter().product::<usize>(), shape[dim + 1..].iter().product::<usize>());
        // Where rows lie side by side, a few lanes for each would spend more on shuffles than they save.
        let spare = self.instance.threads / count.next_power_of_two();
        let lanes = if inner == 1 {
            self.instance.threads
        } else if spare > 4 {
            spare
        } else {
            1
        };
        let lanes = Distribution::new(&[length], lanes.clamp(1, self.instance.target.warp as usize), 1, 1).lanes;
        let along = Distribution::along(&[length], 0..1, lanes, 1, if inner == 1 { self.instance.run } else { 1 });
        let rows = Distribution::new(&across, self.instance.threads / lanes, lanes, 1);

        // The result stays in registers if the rows are not distributed, and if its units are in their usual order.
        let whole = Distribution { shape: shape.clone(), dims: dim..dim + 1, ..along.clone() };
        let unrolled = rows.lanes == 1 && (!reverse || lanes == 1) && self.instance.unrolls(&whole, stage.cost() + 8.0);
        op.results.iter().for_each(|&value| self.create(value, unrolled.then_some(&whole)));
        let holders = Distribution { lanes: lanes * rows.lanes, ..along.clone() };
        let mut held = rustc_hash::FxHashMap::default();

        self.for_packets(&rows, unrolled, f64::INFINITY, &mut |this, packets| {
            for row in packets {
                let initial = this.initial(op);
                let copies =
                    if unrolled { along.packets() } else { points::copies(stage.cost() * along.run as f64 + 20.0) };
                let block = if lanes == 1 { MAX_CHAIN / along.run } else { MAX_CHAIN };
                let steps = Steps { op, identity: initial.clone(), copies, block };
                this.fold_blocked(&steps, along.packets(), initial, &mut |this, n, earlier, before| {
                    let unit = this.instance.packet(&mut this.code, &along, n);
                    let mut points = vec![row.points[0].clone(); along.run];
                    for (point, step) in points.iter_mut().zip(&unit.points) {
                        point[dim] =
                            if reverse { this.code.indices.sub(Index::of(length - 1), step[0]) } else { step[0] };
                    }
                    let packet = [Packet { points, valid: this.code.and(row.valid, unit.valid) }];
                    let elements = this.at_points(&packet, &origin, |this, at| -> Vec<Reg> {
                        (0..before.len()).map(|k| this.operand(op, k, at)).collect()
                    });
                    let busy = n.as_constant().map_or(lanes, |n| lanes.min(along.units() - n as usize * lanes));
                    let (scanned, total) = this.scan_step(stage, elements, earlier, &before, lanes, busy);
                    if unrolled {
                        held.extend(packet[0].points.iter().cloned().zip(scanned));
                    } else {
                        this.put_all(stage, &holders, &packet, &scanned);
                    }
                    total
                });
            }
        });
        if unrolled {
            let packets = self.instance.all_packets(&mut self.code, &whole);
            let points = packets.iter().flat_map(|packet| &packet.points);
            let scanned: Vec<Vec<Reg>> = points.map(|point: &Coords| held[point].clone()).collect();
            self.put_all(stage, &whole, &packets, &scanned);
        }
    }

    /// Scans one step, given the total of `earlier` blocks and that `before` it in its own. Gives this lane's results,
    /// and the block's new total. Lanes past the first `busy` repeat the last unit, so they must repeat its results
    /// too: a later read may take them from any holder.
    fn scan_step(
        &mut self,
        stage: &Stage,
        elements: Vec<Vec<Reg>>,
        earlier: Option<&[Reg]>,
        before: &[Reg],
        lanes: usize,
        busy: usize,
    ) -> (Vec<Vec<Reg>>, Vec<Reg>) {
        let combiner = &stage.op.regions[0];
        let join = |this: &mut Self, earlier: &[Reg], later: &[Reg]| this.apply(combiner, earlier, later);
        let whole = |this: &mut Self, own: &[Reg]| earlier.map_or(own.to_vec(), |earlier| join(this, earlier, own));
        let mut prefix = before.to_vec();
        if lanes == 1 {
            let results = elements.iter().map(|element| {
                prefix = join(self, &prefix, element);
                whole(self, &prefix)
            });
            return (results.collect(), prefix);
        }
        let lane = self.code.digit(self.instance.lane, 1, lanes);
        let lane = self.code.indices.clamp(lane, 0, busy as i64 - 1);
        let mut total = elements.iter().skip(1).fold(elements[0].clone(), |total, next| join(self, &total, next));
        let from_below = |this: &mut Self, total: &[Reg], distance: usize| -> (Vec<Reg>, Reg) {
            let source = this.code.indices.clamp(lane.plus(-(distance as i64)), 0, lanes as i64 - 1);
            (total.iter().map(|&reg| this.code.shuffle(reg, source, lanes)).collect(), this.code.below(lane, distance))
        };
        for distance in (0..lanes.ilog2()).map(|log| 1 << log) {
            let (theirs, none) = from_below(self, &total, distance);
            let both = join(self, &theirs, &total);
            total.iter_mut().zip(both).for_each(|(own, both)| *own = self.code.b.select(none, *own, both));
        }
        let of_last = |this: &mut Self, regs: &[Reg]| -> Vec<Reg> {
            regs.iter().map(|&reg| this.code.shuffle(reg, Index::of(lanes - 1), lanes)).collect()
        };
        let after = join(self, before, &total);
        if elements.len() == 1 {
            return (vec![whole(self, &after)], of_last(self, &after));
        }
        let (theirs, none) = from_below(self, &after, 1);
        prefix.iter_mut().zip(theirs).for_each(|(own, theirs)| *own = self.code.b.select(none, *own, theirs));
        prefix = whole(self, &prefix);
        let mut scanned = vec![];
        for element in elements {
            prefix = join(self, &prefix, &element);
            scanned.push(prefix.clone());
        }
        (scanned, of_last(self, &after))
    }

    /// `elements` has, for each point, one register for each result.
    pub(super) fn put_all(
        &mut self,
        stage: &Stage,
        distribution: &Distribution,
        packets: &[Packet],
        elements: &[Vec<Reg>],
    ) {
        for (k, &value) in stage.op.results.iter().enumerate() {
            let regs: Vec<Reg> = elements.iter().map(|element| element[k]).collect();
            self.values.put(&mut self.code, value, distribution, packets, &regs);
        }
    }
}
