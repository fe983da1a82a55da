//! Reductions, windows and products.
//!
//! The group's lanes are shared between the results and the steps of each. A thread first combines its own steps.
//! Lanes then combine through shuffles, warps through shared memory, and blocks through global memory, always in one
//! order, so that every thread that holds a result holds the same bits.

use frit_ir::{Op, OpKind};
use frit_kernel::{Binary, Reg, element};
use frit_types::{BinaryOp, DType, Direction};

use super::spread::{Batch, Spread};
use super::storage::Home;
use super::{Lowering, MAX_UNROLLED, copies};
use crate::access;
use crate::graph::simple_combiner;
use crate::index::{Coords, Index};
use crate::plan::cost::{MAX_SLOTS, VECTOR_TOTALS};
use crate::stage::Stage;

/// The most totals that a thread keeps going for one result.
const CHAINS: usize = 4;

/// Whether a reduction has one result, and combines with one commutative operation.
pub(super) fn is_simple(op: &Op) -> bool {
    op.regions.first().is_none_or(|combiner| simple_combiner(combiner).is_some())
}

/// A reduction whose threads have each combined what they could.
pub struct Partial<'a, 'p> {
    pub stage: &'a Stage<'p>,
    results: Spread,
    steps: Spread,
    batches: Vec<Batch>,
    /// For each point, one accumulator for each result of the op.
    totals: Vec<Vec<Reg>>,
}

impl<'a, 'p> Lowering<'a, 'p> {
    /// An element of a short reduction that is inlined.
    pub(super) fn reduce_alone(&mut self, op: &Op, at: &[Index]) -> Reg {
        let sizes = access::reduced(self.graph, op);
        let mut total = self.initial(op);
        for step in 0..sizes.iter().product() {
            let step = self.indices.unflatten(Index::of(step), &sizes);
            total = self.accumulate(op, &total, at, &step);
        }
        self.rounded(op, 0, total[0])
    }

    pub(super) fn reduce(&mut self, stage: &'a Stage<'p>) {
        let op = stage.op;
        let (origin, shape) = self.part(op.results[0]);
        let labels = stage.mask.map(|mask| self.labels(mask)).unwrap_or_default();
        let (first_step, sizes) = self.part_of(&stage.space[stage.kept..], labels);
        let (results, steps) = self.share_lanes(stage, &shape, &sizes);
        let in_fragments = self.reduced_fragments(stage, &shape, &sizes).is_some();
        let unrolled = results.slots() <= self.max_slots(&results);
        let warp = self.target.warp as usize;
        let dealt = self.dealing_lanes(op, &results, &steps);
        let last = if dealt > 1 { Spread::along(&shape, 0..shape.len(), dealt, 1, 1) } else { results.clone() };
        let rest = if dealt > 1 {
            Spread { lanes: steps.lanes / dealt, stride: dealt, ..steps.clone() }
        } else {
            steps.clone()
        };
        op.results.iter().for_each(|&value| self.create(value, unrolled.then_some(&last)));
        let visit = &mut |this: &mut Self, batches: &[Batch]| {
            let points = this.at_points(batches, &origin, |_, at| Coords::from(at));
            let rounds = if this.target.is_simd() { points.len().div_ceil(VECTOR_TOTALS) } else { 1 };
            let together = points.chunks(points.len().div_ceil(rounds).max(1));
            let mut totals: Vec<_> =
                together.flat_map(|points| this.own_steps(stage, points, &steps, &first_step, in_fragments)).collect();
            let mut batches = batches.to_vec();
            if dealt > 1 {
                (totals, batches) = (this.deal_totals(op, totals, dealt), this.all_batches(&last));
            }
            let totals =
                totals.into_iter().map(|total| this.across_lanes(op, total, rest.stride, rest.span().min(warp)));
            let partial =
                Partial { stage, results: last.clone(), steps: rest.clone(), totals: totals.collect(), batches };
            if rest.span() > warp { this.pending.push(partial) } else { this.deliver(&partial) }
        };
        if !unrolled && self.target.is_simd() && matches!(op.kind, OpKind::Dot(_)) {
            self.for_blocks(&results, visit);
        } else {
            self.for_batches(&results, unrolled, 4.0 * stage.cost(), visit);
        }
    }

    /// Combines runs of `lanes` lanes that all hold a part of every total, and leaves each total with one lane of the
    /// run. Every round halves what a lane holds, so this takes one shuffle for each total, not one for each round.
    fn deal_totals(&mut self, op: &Op, mut totals: Vec<Vec<Reg>>, lanes: usize) -> Vec<Vec<Reg>> {
        totals.resize(totals.len().next_multiple_of(lanes), totals[totals.len() - 1].clone());
        let thread = self.b.thread();
        let lane = self.b.binary_imm(Binary::And, thread, lanes as i64 - 1);
        for bit in 0..lanes.ilog2() {
            let partner = self.b.binary_imm(Binary::Xor, lane, 1 << bit);
            let own_bit = self.b.binary_imm(Binary::And, lane, 1 << bit);
            let even = self.b.compare_imm(Direction::Eq, own_bit, 0);
            let mut done: Vec<(&[Vec<Reg>], Vec<Reg>)> = vec![];
            for pair in totals.chunks(2) {
                let repeated = done.last().filter(|last| last.0 == pair).map(|last| last.1.clone());
                let total = repeated.unwrap_or_else(|| {
                    let (kept, given) =
                        (self.b.select(even, pair[0][0], pair[1][0]), self.b.select(even, pair[1][0], pair[0][0]));
                    let taken = self.b.shuffle(given, partner, lanes as u32);
                    self.combine(op, &[kept], &[taken])
                });
                done.push((pair, total));
            }
            totals = done.into_iter().map(|(_, total)| total).collect();
        }
        totals
    }

    /// Combines this thread's steps, for each of `points`.
    fn own_steps(
        &mut self,
        stage: &Stage,
        points: &[Coords],
        steps: &Spread,
        first_step: &[Index],
        in_fragments: bool,
    ) -> Vec<Vec<Reg>> {
        let op = stage.op;
        let initial = self.initial(op);
        // Several chains of additions can be under way at once.
        let chains = if is_simple(op) && steps.slots() >= 16 { (CHAINS / points.len()).max(1) } else { 1 };
        let (width, mut turn) = (points.len() * initial.len(), 0);
        let mut step = |this: &mut Self, n: Index, mut state: Vec<Reg>| {
            let batch = this.batch(steps, n);
            for step in &batch.points {
                turn = (turn + 1) % chains;
                let step = &this.shifted(step, first_step, 1);
                for (total, point) in state[turn * width..].chunks_mut(initial.len()).zip(points) {
                    let next = this.accumulate(op, total, point, step);
                    total
                        .iter_mut()
                        .zip(next)
                        .for_each(|(total, next)| *total = this.b.select(batch.valid, next, *total));
                }
            }
            state
        };
        let cost = (points.len() * steps.run) as f64 * (stage.cost() + stage.reads.len() as f64);
        let count = steps.batches();
        let from_registers =
            stage.reads.iter().any(|read| self.stored.get(&read.value).is_some_and(|s| s.spread().is_some()));
        let may_hoist = self.loop_depth > 0 && !self.target.is_simd();
        let limit = if from_registers || may_hoist { MAX_UNROLLED } else { MAX_UNROLLED / 16.0 };
        let whole = in_fragments || count as f64 * cost <= limit && steps.slots() <= 4 * MAX_SLOTS;
        // With its last step apart, a loop needs no test for lanes past the end.
        let tail = usize::from(steps.radices()[1] == count && !steps.units().is_multiple_of(steps.lanes));
        let copies = if whole { count } else { copies(cost) };
        let state = self.fold(count - tail, copies, initial.repeat(chains * points.len()), &mut step);
        let state = (count - tail..count).fold(state, |state, n| step(self, Index::of(n), state));
        let total = |point: usize| {
            let mut parts = state.chunks(initial.len()).skip(point).step_by(points.len());
            let first = parts.next().unwrap_or_default().to_vec();
            parts.fold(first, |total, part| self.combine(op, &total, part))
        };
        (0..points.len()).map(total).collect()
    }

    /// Combines the lanes, `stride` apart, of each aligned run of `span`.
    fn across_lanes(&mut self, op: &Op, mut total: Vec<Reg>, stride: usize, span: usize) -> Vec<Reg> {
        if span <= stride {
            return total;
        }
        let thread = self.b.thread();
        let lane = self.b.binary_imm(Binary::And, thread, span as i64 - 1);
        for bit in (stride.ilog2()..span.ilog2()).rev() {
            let partner = self.b.binary_imm(Binary::Xor, lane, 1 << bit);
            let theirs: Vec<Reg> = total.iter().map(|&reg| self.b.shuffle(reg, partner, span as u32)).collect();
            total = self.combine(op, &total, &theirs);
        }
        // Lanes applied the combiner to the same operands in different orders, which may matter. And where lanes are
        // those of a vector, a total that is seen to be the same in all becomes a scalar.
        if !is_simple(op) || self.target.is_simd() {
            let first = self.b.binary_imm(Binary::And, lane, stride as i64 - 1);
            total.iter_mut().for_each(|reg| *reg = self.b.shuffle(*reg, first, span as u32));
        }
        total
    }

    /// Finishes the reductions that span several warps. All of them share each barrier.
    pub(super) fn finish_reductions(&mut self) {
        let mut pending = std::mem::take(&mut self.pending);
        let mut done = self.target.warp as usize;
        for reach in [self.block_threads, self.threads] {
            let unfinished = |partial: &&mut Partial| partial.steps.span().min(reach) > done.max(partial.steps.stride);
            let mut round: Vec<&mut Partial> = pending.iter_mut().filter(unfinished).collect();
            if !round.is_empty() {
                self.boundary();
                let arrays: Vec<_> = round.iter().map(|partial| self.publish(partial, done, reach)).collect();
                self.boundary();
                round.iter_mut().zip(arrays).for_each(|(partial, arrays)| self.gather(partial, &arrays, done, reach));
            }
            done = reach;
        }
        pending.iter().for_each(|partial| self.deliver(partial));
    }

    /// The distance between threads that hold different parts of a total, and the number of parts, when runs of `done`
    /// threads have combined and runs of `reach` are about to.
    fn parts(partial: &Partial, done: usize, reach: usize) -> (usize, usize) {
        let apart = done.max(partial.steps.stride);
        (apart, partial.steps.span().min(reach) / apart)
    }

    /// Writes each part to arrays indexed by point, part, and lane of the result.
    fn publish(&mut self, partial: &Partial, done: usize, reach: usize) -> Vec<Home> {
        let Partial { stage, results, steps, totals, .. } = partial;
        let (apart, parts) = Self::parts(partial, done, reach);
        let homes: Vec<Home> = (0..stage.op.results.len())
            .map(|k| {
                self.transient(self.accumulator(stage.op, k), &[totals.len(), parts, results.lanes.min(reach)], reach)
            })
            .collect();
        let lane = homes[0].lane;
        let (column, part) = (self.digit(lane, results.stride, results.lanes), self.digit(lane, apart, parts));
        let twin = self.digit(lane, steps.stride, apart / steps.stride);
        let (first, original) = (self.below(twin, 1), self.below(lane, steps.span().max(results.span())));
        let writer = self.and(first, original);
        self.when(writer, |this| {
            for (point, total) in totals.iter().enumerate() {
                for (home, &reg) in homes.iter().zip(total) {
                    let cell = this.cell(home, &[Index::of(point), part, column]);
                    this.store(home, &[(cell, reg)]);
                }
            }
        });
        homes
    }

    fn gather(&mut self, partial: &mut Partial, homes: &[Home], done: usize, reach: usize) {
        let (op, parts) = (partial.stage.op, Self::parts(partial, done, reach).1);
        let column = self.digit(homes[0].lane, partial.results.stride, partial.results.lanes);
        // Where a whole warp wants one total, its lanes share the parts.
        let lanes = if partial.steps.stride == 1 && parts > 8 { parts.min(self.target.warp as usize) } else { 1 };
        let lane = self.digit(self.thread, 1, lanes);
        for (point, total) in partial.totals.iter_mut().enumerate() {
            let fetch = |this: &mut Self, n: Index| -> Vec<Reg> {
                let part = this.indices.combine([(n, lanes as i64), (lane, 1)]);
                homes.iter().map(|home| this.load(home, &[Index::of(point), part, column])).collect()
            };
            let first = fetch(self, Index::ZERO);
            let own = self.fold(parts / lanes - 1, 16, first, &mut |this, n, total| {
                let part = fetch(this, n.plus(1));
                this.combine(op, &total, &part)
            });
            *total = self.across_lanes(op, own, 1, lanes);
        }
    }

    fn deliver(&mut self, partial: &Partial) {
        for (k, &value) in partial.stage.op.results.iter().enumerate() {
            let regs: Vec<Reg> =
                partial.totals.iter().map(|total| self.rounded(partial.stage.op, k, total[k])).collect();
            self.put(value, &partial.results, &partial.batches, &regs);
        }
    }

    /// The type in which result `k` is accumulated.
    pub(super) fn accumulator(&self, op: &Op, k: usize) -> DType {
        let (operand, result) = (self.graph.dtype(op.operands[k]), self.graph.dtype(op.results[k]));
        match op.kind {
            OpKind::Dot(_) if operand == DType::F64 || result == DType::F64 => DType::F64,
            OpKind::Dot(_) if operand.is_float() || result.is_float() => DType::F32,
            _ => result,
        }
    }

    pub(super) fn rounded(&mut self, op: &Op, k: usize, total: Reg) -> Reg {
        let from = self.accumulator(op, k);
        element::convert(&mut self.b, from, self.graph.dtype(op.results[k]), total)
    }

    pub(super) fn initial(&mut self, op: &Op) -> Vec<Reg> {
        let dtype = self.accumulator(op, 0);
        match op.kind {
            OpKind::Dot(_) => vec![element::constant(&mut self.b, dtype, 0)],
            _ => op.operands[op.results.len()..].iter().map(|&value| self.evaluate(value, &[])).collect(),
        }
    }

    fn combine(&mut self, op: &Op, a: &[Reg], b: &[Reg]) -> Vec<Reg> {
        let dtype = self.accumulator(op, 0);
        match op.regions.first() {
            Some(combiner) => self.apply(combiner, a, b),
            None => vec![element::binary(&mut self.b, BinaryOp::Add, dtype, a[0], b[0])],
        }
    }

    /// Takes one more step of the result at `point`.
    fn accumulate(&mut self, op: &Op, total: &[Reg], point: &[Index], step: &[Index]) -> Vec<Reg> {
        let at: Coords = point.iter().chain(step).copied().collect();
        let elements: Vec<Reg> = match op.kind {
            OpKind::Dot(_) => {
                let (from, dtype) = (self.graph.dtype(op.operands[0]), self.accumulator(op, 0));
                let [a, b] = [0, 1].map(|k| {
                    let factor = self.operand(op, k, &at);
                    element::convert(&mut self.b, from, dtype, factor)
                });
                if dtype.is_float() {
                    return vec![element::fma(&mut self.b, dtype, a, b, total[0])];
                }
                vec![element::binary(&mut self.b, BinaryOp::Multiply, dtype, a, b)]
            }
            OpKind::ReduceWindow { .. } => (0..total.len()).map(|k| self.padded(op, k, &at)).collect(),
            _ => (0..total.len()).map(|k| self.operand(op, k, &at)).collect(),
        };
        self.combine(op, total, &elements)
    }
}
