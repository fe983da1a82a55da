//! Finishes a reduction down the columns of a matrix, such as a product of a vector and a matrix.
//!
//! For wide loads, each thread has a run of neighbouring results, and all the warps of a block share their steps. To
//! leave every thread with all its totals would take a shuffle for each total in each round, and a load for each total
//! of each warp. Instead the lanes divide the run among themselves as they combine it, and a single thread adds up the
//! warps' parts of each result.

use frit_kernel::Reg;

use super::Lowering;
use super::distribution::{Distribution, Packet};
use super::flow::Flow;
use super::memref::MemRef;
use crate::index::Index;
use crate::stage::Stage;

/// The parts of a reduction's results, which wait in shared memory for a barrier.
pub struct Columns<'a, 'p> {
    pub stage: &'a Stage<'p>,
    /// Indexed by part, and by position among the results.
    parts: MemRef,
    count: usize,
    results: Distribution,
}

impl<'a, 'p> Lowering<'a, 'p> {
    /// `totals` are this thread's, for each point of `packets`.
    pub(super) fn publish_columns(
        &mut self,
        stage: &'a Stage<'p>,
        (results, steps): (&Distribution, &Distribution),
        packets: &[Packet],
        totals: &[Vec<Reg>],
    ) -> Columns<'a, 'p> {
        let (op, shape, warp) = (stage.op, &results.shape, self.instance.target.warp as usize);
        let (apart, threads) = (warp.max(steps.stride), self.instance.threads);
        let (count, sharers) = (steps.span() / apart, (apart / steps.stride).min(results.run));
        let (size, dtype) = ([count, shape.iter().product()], self.accumulator(op, 0));
        let parts = self.memory.transient(&mut self.code, dtype, &size, threads);
        let (lane, rest) = (parts.lane, steps.stride * sharers);
        let (part, own) = (self.code.digit(lane, apart, count), self.code.digit(lane, steps.stride, sharers));
        let twin = self.code.digit(lane, rest, apart / rest);
        let (is_first, is_original) = (self.code.below(twin, 1), self.code.below(lane, steps.span()));
        let writes = self.code.and(is_first, is_original);
        for (packet, totals) in packets.iter().zip(totals.chunks(results.run)) {
            let totals = self.scatter_totals(op, totals.to_vec(), steps.stride, sharers);
            let totals: Vec<Reg> =
                totals.into_iter().map(|total| self.across_lanes(op, total, rest, warp)[0]).collect();
            let writes = self.code.and(writes, packet.valid);
            self.when(writes, |this| {
                for (point, total) in packet.points.iter().step_by(sharers).zip(totals) {
                    let first = this.code.indices.flatten(point, shape);
                    let position = this.code.indices.combine([(first, 1), (own, results.radices()[2] as i64)]);
                    let cell = parts.cell(&mut this.code, &[part, position]);
                    parts.store(&mut this.code, &[(cell, total)]);
                }
            });
        }
        let lanes = threads.min(size[1].next_power_of_two());
        Columns { stage, parts, count, results: Distribution::along(shape, 0..shape.len(), lanes, 1, 1) }
    }

    pub(super) fn gather_columns(&mut self, Columns { stage, parts, count, results }: &Columns) {
        let (op, value) = (stage.op, stage.op.results[0]);
        let takes_part = self.code.below(parts.lane, results.span());
        self.when(takes_part, |this| {
            this.for_packets(results, results.packets() == 1, *count as f64, &mut |this, packets| {
                let mut total = |packet: &Packet| {
                    let position = this.code.indices.flatten(&packet.points[0], &results.shape);
                    let first = vec![parts.load(&mut this.code, &[Index::ZERO, position])];
                    let total = this.fold(count - 1, *count, first, &mut |this, n, total| {
                        let part = parts.load(&mut this.code, &[n.plus(1), position]);
                        this.combine(op, &total, &[part])
                    });
                    this.rounded(op, 0, total[0])
                };
                let totals: Vec<Reg> = packets.iter().map(&mut total).collect();
                this.values.put(&mut this.code, value, results, packets, &totals);
            });
        });
    }
}
