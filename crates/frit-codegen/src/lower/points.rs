//! Loops over a thread's points of a stage.

use super::Lowering;
use super::distribution::{Distribution, Packet};
use super::flow::Flow;
use crate::index::Index;

impl Lowering<'_, '_> {
    /// Visits this thread's units: all at once if `unrolled`, or else a few in each iteration of a loop.
    pub(super) fn for_packets(
        &mut self,
        distribution: &Distribution,
        unrolled: bool,
        cost: f64,
        visit: &mut dyn FnMut(&mut Self, &[Packet]),
    ) {
        if unrolled {
            let packets = self.instance.all_packets(&mut self.code, distribution);
            return visit(self, &packets);
        }
        let count = distribution.packets();
        let together =
            (1..=copies(4.0 * cost * distribution.run as f64)).rfind(|&n| count.is_multiple_of(n)).unwrap_or(1);
        self.counted(count / together, |this, iteration| {
            let first = this.code.indices.scale(iteration, together);
            let packets: Vec<Packet> = (0..together)
                .map(|k| this.instance.packet(&mut this.code, distribution, first.plus(k as i64)))
                .collect();
            visit(this, &packets);
        });
    }

    /// Visits a matrix in blocks of a few rows and vectors, so that a matmul uses each of its loads several times. It
    /// goes down the rows first, which keeps their part of the right operand in the nearest cache.
    pub(super) fn for_blocks(&mut self, distribution: &Distribution, visit: &mut dyn FnMut(&mut Self, &[Packet])) {
        let [rows, steps, inner] = distribution.radices();
        let dividing = |count: usize, most: usize| (1..=most).rfind(|&n| count.is_multiple_of(n)).unwrap_or(1);
        let length = steps * inner;
        let across = dividing(length, if rows > 1 { 4 } else { 8 });
        let down = dividing(rows, self.instance.strategy.totals_together / across);
        self.counted(length / across, |this, column| {
            this.counted(rows / down, |this, row| {
                let first = this.code.indices.dot(&[row, column], &[down * length, across]);
                let units = (0..down).flat_map(|i| (0..across).map(move |j| (i * length + j) as i64));
                let packets: Vec<Packet> =
                    units.map(|unit| this.instance.packet(&mut this.code, distribution, first.plus(unit))).collect();
                visit(this, &packets);
            });
        });
    }

    /// Calls `at_point` with each point's coordinates in the whole array.
    pub(super) fn at_points<T>(
        &mut self,
        packets: &[Packet],
        origin: &[Index],
        mut at_point: impl FnMut(&mut Self, &[Index]) -> T,
    ) -> Vec<T> {
        let points = packets.iter().flat_map(|packet| &packet.points);
        points
            .map(|point| {
                let at = self.code.shifted(point, origin, 1);
                at_point(self, &at)
            })
            .collect()
    }
}

/// How many steps of this cost one iteration of a loop should take, to have several loads in flight.
pub fn copies(cost: f64) -> usize {
    [8, 4, 2].into_iter().find(|&copies| copies as f64 * cost <= 100.0).unwrap_or(1)
}
