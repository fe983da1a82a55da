//! Reductions, windows and matmuls.
//!
//! The group's lanes are shared between the results and the steps of each. A thread first combines its own steps,
//! [in blocks](super::blocked) if they are many. Lanes then combine through shuffles, warps through shared memory, and
//! thread blocks through global memory, always in one order, so that every thread that holds a result holds the same
//! bits.

use frit_ir::{Op, OpKind, Value};
use frit_kernel::{Binary, Reg, Ty, element};
use frit_types::{BinaryOp, DType, Direction};

use super::blocked::{MAX_CHAIN, Steps};
use super::columns::Columns;
use super::distribution::{Distribution, Packet};
use super::flow::Flow;
use super::memref::MemRef;
use super::points::copies;
use super::sharing::{Hoisted, Sharer, is_simple};
use super::{Lowering, MAX_UNROLLED};
use crate::access;
use crate::index::{Coords, Index};
use crate::layout::MAX_SLOTS;
use crate::stage::Stage;
use crate::tiling;

/// The most totals that a thread keeps going for one result.
const CHAINS: usize = 4;

/// A reduction whose threads have each combined what they could.
struct Partial<'a, 'p> {
    stage: &'a Stage<'p>,
    results: Distribution,
    steps: Distribution,
    packets: Vec<Packet>,
    /// For each point, one accumulator for each result of the op.
    totals: Vec<Vec<Reg>>,
}

#[derive(Default)]
pub struct Reductions<'a, 'p> {
    /// Those that wait for a barrier, which they share.
    pending: Vec<Partial<'a, 'p>>,
    columns: Vec<Columns<'a, 'p>>,
    hoisted: Hoisted,
}

impl Reductions<'_, '_> {
    pub fn is_pending(&self, value: Value) -> bool {
        let stages = self.pending.iter().map(|partial| partial.stage);
        stages.chain(self.columns.iter().map(|columns| columns.stage)).any(|stage| stage.op.results.contains(&value))
    }
}

impl<'a, 'p> Lowering<'a, 'p> {
    /// An element of a short reduction that is inlined.
    pub(super) fn reduce_alone(&mut self, op: &Op, at: &[Index]) -> Reg {
        let sizes = access::reduced(self.graph, op);
        let mut total = self.initial(op);
        for step in 0..sizes.iter().product() {
            let step = self.code.indices.unflatten(Index::of(step), &sizes);
            total = self.accumulate(op, &total, at, &step);
        }
        self.rounded(op, 0, total[0])
    }

    pub(super) fn reduce(&mut self, stage: &'a Stage<'p>) {
        let op = stage.op;
        let (origin, shape) = self.instance.part(&mut self.code, op.results[0]);
        let labels = stage.mask.map(|mask| self.instance.labels(mask)).unwrap_or_default();
        let (first_step, sizes) = self.instance.part_of(&mut self.code, &stage.space[stage.kept..], labels);
        let mut sharer = Sharer {
            instance: self.instance,
            values: &self.values,
            hoisted: &mut self.reductions.hoisted,
            hoist_budget: self.code.b.hoist_budget,
            is_in_loop: self.memory.is_in_loop(),
        };
        let (results, steps) = sharer.share_lanes(stage, &shape, &sizes);
        let distributed = sharer.scattering_lanes(op, &results, &steps);
        let by_columns = sharer.is_by_columns(stage, &results, &steps);
        let in_fragments = sharer.reduced_fragments(stage, &shape, &sizes).is_some();
        let unrolled = results.slots() <= self.instance.max_slots(&results);
        let warp = self.instance.target.warp as usize;
        let last = if distributed > 1 {
            Distribution::along(&shape, 0..shape.len(), distributed, 1, 1)
        } else {
            results.clone()
        };
        let rest = if distributed > 1 {
            Distribution { lanes: steps.lanes / distributed, stride: distributed, ..steps.clone() }
        } else {
            steps.clone()
        };
        op.results.iter().for_each(|&value| self.create(value, (unrolled && !by_columns).then_some(&last)));
        let visit = &mut |this: &mut Self, packets: &[Packet]| {
            let points = this.at_points(packets, &origin, |_, at| Coords::from(at));
            let rounds = points.len().div_ceil(this.instance.strategy.totals_together).max(1);
            let together = points.chunks(points.len().div_ceil(rounds).max(1));
            let mut totals: Vec<_> =
                together.flat_map(|points| this.own_steps(stage, points, &steps, &first_step, in_fragments)).collect();
            if by_columns {
                let columns = this.publish_columns(stage, (&results, &steps), packets, &totals);
                return this.reductions.columns.push(columns);
            }
            let mut packets = packets.to_vec();
            if distributed > 1 {
                (totals, packets) =
                    (this.scatter_totals(op, totals, 1, distributed), this.instance.all_packets(&mut this.code, &last));
            }
            let totals =
                totals.into_iter().map(|total| this.across_lanes(op, total, rest.stride, rest.span().min(warp)));
            let partial =
                Partial { stage, results: last.clone(), steps: rest.clone(), totals: totals.collect(), packets };
            if rest.span() > warp { this.reductions.pending.push(partial) } else { this.deliver(&partial) }
        };
        if !unrolled && self.instance.strategy.blocks_registers && matches!(op.kind, OpKind::Dot(_)) {
            self.for_blocks(&results, visit);
        } else {
            self.for_packets(&results, unrolled, 4.0 * stage.cost(), visit);
        }
    }

    /// Combines runs of `lanes` lanes, `stride` apart, that all hold a part of every total, and leaves each total with
    /// one lane of the run. Every round halves what a lane holds, so this takes one shuffle for each total, not one for
    /// each round.
    pub(super) fn scatter_totals(
        &mut self,
        op: &Op,
        mut totals: Vec<Vec<Reg>>,
        stride: usize,
        lanes: usize,
    ) -> Vec<Vec<Reg>> {
        totals.resize(totals.len().next_multiple_of(lanes), totals[totals.len() - 1].clone());
        let thread = self.code.b.thread();
        let span = stride * lanes;
        let lane = self.code.b.binary_imm(Binary::And, thread, span as i64 - 1);
        for bit in stride.ilog2()..span.ilog2() {
            let partner = self.code.b.binary_imm(Binary::Xor, lane, 1 << bit);
            let own_bit = self.code.b.binary_imm(Binary::And, lane, 1 << bit);
            let even = self.code.b.compare_imm(Direction::Eq, own_bit, 0);
            let mut done: Vec<(&[Vec<Reg>], Vec<Reg>)> = vec![];
            for pair in totals.chunks(2) {
                let repeated = done.last().filter(|last| last.0 == pair).map(|last| last.1.clone());
                let total = repeated.unwrap_or_else(|| {
                    let (kept, given) = (
                        self.code.b.select(even, pair[0][0], pair[1][0]),
                        self.code.b.select(even, pair[1][0], pair[0][0]),
                    );
                    let taken = self.code.b.shuffle(given, partner, span as u32);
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
        steps: &Distribution,
        first_step: &[Index],
        in_fragments: bool,
    ) -> Vec<Vec<Reg>> {
        let op = stage.op;
        let initial = self.initial(op);
        // Several chains of additions can be under way at once.
        let chains = if is_simple(op) && !tiling::is_repeatable(op) && steps.slots() >= 16 {
            (CHAINS / points.len()).max(1)
        } else {
            1
        };
        let (width, mut turn) = (points.len() * initial.len(), 0);
        let mut step = |this: &mut Self, n: Index, mut state: Vec<Reg>| {
            let packet = this.instance.packet(&mut this.code, steps, n);
            for step in &packet.points {
                turn = (turn + 1) % chains;
                let step = &this.code.shifted(step, first_step, 1);
                for (total, point) in state[turn * width..].chunks_mut(initial.len()).zip(points) {
                    let next = this.accumulate(op, total, point, step);
                    total
                        .iter_mut()
                        .zip(next)
                        .for_each(|(total, next)| *total = this.code.b.select(packet.valid, next, *total));
                }
            }
            state
        };
        let cost = (points.len() * steps.run) as f64 * (stage.cost() + stage.reads.len() as f64);
        let count = steps.packets();
        let from_registers = stage.reads.iter().any(|read| self.values.distribution(read.value).is_some());
        let may_hoist = self.code.loop_depth > 0 && self.instance.strategy.hoists_invariants;
        let limit = if from_registers || may_hoist { MAX_UNROLLED } else { MAX_UNROLLED / 16.0 };
        let whole = in_fragments || count as f64 * cost <= limit && steps.slots() <= 4 * MAX_SLOTS;
        // With its last step apart, a loop needs no test for lanes past the end.
        let tail = usize::from(steps.radices()[1] == count && !steps.units().is_multiple_of(steps.lanes));
        let copies = if whole { count } else { copies(cost) };
        let chain = if tiling::is_repeatable(op) { frit_ir::REPEATABLE_TERMS } else { MAX_CHAIN };
        let (identity, block) =
            (initial.repeat(chains * points.len()), chain * chains.min(copies * steps.run) / steps.run);
        let own = Steps { op, identity: identity.clone(), copies, block };
        let state = self.fold_blocked(&own, count - tail, identity, &mut |this, n, _, state| step(this, n, state));
        let state = (count - tail..count).fold(state, |state, n| step(self, Index::of(n), state));
        let total = |point: usize| {
            let mut parts = state.chunks(initial.len()).skip(point).step_by(points.len());
            let first = parts.next().unwrap_or_default().to_vec();
            parts.fold(first, |total, part| self.combine(op, &total, part))
        };
        (0..points.len()).map(total).collect()
    }

    /// Combines the lanes, `stride` apart, of each aligned run of `span`.
    pub(super) fn across_lanes(&mut self, op: &Op, mut total: Vec<Reg>, stride: usize, span: usize) -> Vec<Reg> {
        if span <= stride {
            return total;
        }
        let thread = self.code.b.thread();
        let lane = self.code.b.binary_imm(Binary::And, thread, span as i64 - 1);
        for bit in (stride.ilog2()..span.ilog2()).rev() {
            let partner = self.code.b.binary_imm(Binary::Xor, lane, 1 << bit);
            let theirs: Vec<Reg> = total.iter().map(|&reg| self.code.b.shuffle(reg, partner, span as u32)).collect();
            total = self.combine(op, &total, &theirs);
        }
        // Lanes applied the combiner to the same operands in different orders, which may matter.
        if !is_simple(op) || self.instance.strategy.broadcasts_totals {
            let first = self.code.b.binary_imm(Binary::And, lane, stride as i64 - 1);
            total.iter_mut().for_each(|reg| *reg = self.code.b.shuffle(*reg, first, span as u32));
        }
        total
    }

    /// Finishes the reductions that span several warps. All of them share each barrier.
    pub(super) fn finish_reductions(&mut self) {
        let mut pending = std::mem::take(&mut self.reductions.pending);
        let columns = std::mem::take(&mut self.reductions.columns);
        if !columns.is_empty() {
            self.boundary();
            columns.iter().for_each(|columns| self.gather_columns(columns));
        }
        let mut done = self.instance.target.warp as usize;
        for reach in [self.instance.block_threads, self.instance.threads] {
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
    fn publish(&mut self, partial: &Partial, done: usize, reach: usize) -> Vec<MemRef> {
        let Partial { stage, results, steps, totals, .. } = partial;
        let (apart, parts) = Self::parts(partial, done, reach);
        let memrefs: Vec<MemRef> = (0..stage.op.results.len())
            .map(|k| {
                let dtype = self.accumulator(stage.op, k);
                self.memory.transient(&mut self.code, dtype, &[totals.len(), parts, results.lanes.min(reach)], reach)
            })
            .collect();
        let lane = memrefs[0].lane;
        let (column, part) =
            (self.code.digit(lane, results.stride, results.lanes), self.code.digit(lane, apart, parts));
        let twin = self.code.digit(lane, steps.stride, apart / steps.stride);
        let (first, original) = (self.code.below(twin, 1), self.code.below(lane, steps.span().max(results.span())));
        let writer = self.code.and(first, original);
        self.when(writer, |this| {
            for (point, total) in totals.iter().enumerate() {
                for (memref, &reg) in memrefs.iter().zip(total) {
                    let cell = memref.cell(&mut this.code, &[Index::of(point), part, column]);
                    memref.store(&mut this.code, &[(cell, reg)]);
                }
            }
        });
        memrefs
    }

    fn gather(&mut self, partial: &mut Partial, memrefs: &[MemRef], done: usize, reach: usize) {
        let (op, parts) = (partial.stage.op, Self::parts(partial, done, reach).1);
        let column = self.code.digit(memrefs[0].lane, partial.results.stride, partial.results.lanes);
        // Where a whole warp wants one total, its lanes share the parts.
        let lanes =
            if partial.steps.stride == 1 && parts > 8 { parts.min(self.instance.target.warp as usize) } else { 1 };
        let lane = self.code.digit(self.instance.thread, 1, lanes);
        for (point, total) in partial.totals.iter_mut().enumerate() {
            let fetch = |this: &mut Self, n: Index| -> Vec<Reg> {
                let part = this.code.indices.combine([(n, lanes as i64), (lane, 1)]);
                memrefs.iter().map(|memref| memref.load(&mut this.code, &[Index::of(point), part, column])).collect()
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
            let mut regs: Vec<Reg> =
                partial.totals.iter().map(|total| self.rounded(partial.stage.op, k, total[k])).collect();
            // A test may decide a program's loop. Taking it from one lane shows that the warp does not diverge there.
            let is_test = self.graph.dtype(value) == DType::Bool && self.graph.shape(value).is_empty();
            if is_test && self.fusion.has_programs() && self.instance.threads >= self.instance.target.warp as usize {
                let first = self.code.b.int(Ty::I32, 0);
                regs.iter_mut().for_each(|reg| *reg = self.code.b.shuffle(*reg, first, self.instance.target.warp));
            }
            self.values.put(&mut self.code, value, &partial.results, &partial.packets, &regs);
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
        element::convert(&mut self.code.b, from, self.graph.dtype(op.results[k]), total)
    }

    pub(super) fn initial(&mut self, op: &Op) -> Vec<Reg> {
        let dtype = self.accumulator(op, 0);
        match op.kind {
            OpKind::Dot(_) => vec![element::constant(&mut self.code.b, dtype, 0)],
            _ => op.operands[op.results.len()..].iter().map(|&value| self.evaluate(value, &[])).collect(),
        }
    }

    pub(super) fn combine(&mut self, op: &Op, a: &[Reg], b: &[Reg]) -> Vec<Reg> {
        let dtype = self.accumulator(op, 0);
        match op.regions.first() {
            Some(combiner) => self.apply(combiner, a, b),
            None => vec![element::binary(&mut self.code.b, BinaryOp::Add, dtype, a[0], b[0])],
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
                    element::convert(&mut self.code.b, from, dtype, factor)
                });
                if dtype.is_float() {
                    return vec![element::fma(&mut self.code.b, dtype, a, b, total[0])];
                }
                vec![element::binary(&mut self.code.b, BinaryOp::Multiply, dtype, a, b)]
            }
            OpKind::ReduceWindow { .. } => (0..total.len()).map(|k| self.padded(op, k, &at)).collect(),
            _ => (0..total.len()).map(|k| self.operand(op, k, &at)).collect(),
        };
        self.combine(op, total, &elements)
    }
}
