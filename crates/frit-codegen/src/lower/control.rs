//! Loops and branches inside a kernel.
//!
//! Their conditions are scalars, which every thread of a group holds with the same bits, so a group never diverges.

use frit_ir::Value;
use frit_kernel::{Binary, Reg, Stmt, Ty, Var, element};
use frit_types::{BinaryOp, Direction};

use super::Lowering;
use super::distribution::Distribution;
use super::flow::Flow;
use super::memref::MemRef;
use crate::access::Update;
use crate::graph::is_view;
use crate::index::Index;

use crate::stage::{Body, Stage, Transfer};

/// An array counts as a scan output if it is this many times the size of its update.
const MIN_SCAN_OUTPUT: usize = 12;

/// Where a value crosses the edge of a region.
#[derive(Clone)]
enum Carrier {
    /// It is empty, unused, a reference, or a counter that is computed from the iteration.
    Nothing,
    Registers(Distribution, Vec<Var>),
    /// A branch's result has no memref until the first branch has ended.
    Memory(Option<MemRef>),
    /// Each iteration reads one half and writes the other, so that nothing is copied.
    Halves(MemRef),
}

impl<'a, 'p> Lowering<'a, 'p> {
    pub(super) fn while_loop(&mut self, stage: &'a Stage<'p>) {
        let (op, [condition, body]) = (stage.op, &stage.bodies[..]) else { return };
        let counter = self.graph.counter(op);
        let counts = |k: usize| counter.is_some_and(|counter| counter.carry == k);
        let carriers: Vec<Carrier> =
            (0..op.results.len()).map(|k| if counts(k) { Carrier::Nothing } else { self.enter(stage, k) }).collect();

        self.stage_invariants(stage);
        let iteration = |this: &mut Self, parity: Index| {
            let other = this.code.indices.sub(Index::of(1), parity);
            let (now, next) = (this.at_parity(&carriers, parity), this.at_parity(&carriers, other));
            for ((result, carrier), half) in body.results.iter().zip(&carriers).zip(&next) {
                if let (Carrier::Halves(_), Carrier::Memory(Some(memref))) = (carrier, half) {
                    this.direct(result.value, memref.clone());
                }
            }
            this.receive(&body.region.params, &now);
            this.body(body, &body.region.params);
            this.hand_over(&body.results, &op.results, &next);
            this.memory.leave_loop();
        };
        let parity = if let Some(counter) = counter {
            self.counted(counter.iterations as usize, |this, number| {
                let parity = this.code.indices.div_mod(number, 2).1;
                this.memory.enter_loop(parity);
                this.count(body.region.params[counter.carry], counter, number);
                iteration(this, parity);
            });
            self.boundary();
            self.count(op.results[counter.carry], counter, Index::of(counter.iterations as usize));
            Index::of(counter.iterations as usize % 2)
        } else {
            self.uncounted(condition, &carriers, iteration)
        };
        let last = self.at_parity(&carriers, parity);
        self.receive(&op.results, &last);
    }

    /// Returns the parity of the number of iterations.
    fn uncounted(
        &mut self,
        condition: &'a Body<'p>,
        carriers: &[Carrier],
        iteration: impl FnOnce(&mut Self, Index),
    ) -> Index {
        let zero = self.code.b.int(Ty::I32, 0);
        let turn = self.code.b.var(zero);
        self.code.b.open_loop();
        self.code.loop_depth += 1;
        let reg = self.code.b.get(turn);
        let parity = self.code.unknown(reg, 2);
        self.memory.enter_loop(parity);
        let now = self.at_parity(carriers, parity);
        self.receive(&condition.region.params, &now);
        self.body(condition, &[]);
        self.boundary();
        let (test, condition) = (condition.results[0].value, self.evaluate(condition.results[0].value, &[]));
        let condition = self.instance.for_whole_warp(&mut self.code, condition, self.graph.tests.contains(&test));
        self.code.b.open_loop();
        iteration(self, parity);
        let next = self.code.b.binary_imm(Binary::Xor, reg, 1);
        self.code.b.set(turn, next);
        self.code.loop_depth -= 1;
        let (body, head) = (self.code.b.close(), self.code.b.close());
        self.code.b.push(Stmt::Loop { head, condition, body, counter: None });
        let reg = self.code.b.get(turn);
        self.code.unknown(reg, 2)
    }

    /// A carrier for a loop's carry `k`, with its initial value.
    fn enter(&mut self, stage: &Stage, k: usize) -> Carrier {
        let (initial, result, body) = (stage.op.operands[k], stage.op.results[k], &stage.bodies[1]);
        let next = body.results[k].value;
        let maker = body.maker(k).map(|(maker, _)| maker).filter(|maker| !is_view(&maker.op.kind));
        // An array of which each iteration changes a small part, such as a scan's output, is cheaper to keep in memory.
        let scan_output = maker.is_some_and(|maker| {
            let update = Update::of(self.graph, maker.op);
            update.is_some_and(|update| {
                self.graph.elements(update.data[0]) * MIN_SCAN_OUTPUT <= self.graph.elements(next)
            })
        });
        match self.carrier(result, Some(initial), scan_output) {
            Carrier::Memory(_) => {}
            carrier => return carrier,
        }
        let (origin, shape) = self.instance.part(&mut self.code, result);
        let fresh = maker.is_some_and(|maker| maker.transfers.is_empty())
            && self.instance.part(&mut self.code, next) == (origin.clone(), shape.clone());
        if !fresh || body.results[..k].iter().any(|earlier| earlier.value == next) {
            return Carrier::Memory(Some(self.take_over_or_copy(initial, result)));
        }
        let halves = self.memory.halves(&mut self.code, self.graph.dtype(result), &shape);
        let first = halves.half(&mut self.code, Index::ZERO);
        self.fill(&first, &origin, &shape, &mut |this, at| this.evaluate(initial, at));
        Carrier::Halves(halves)
    }

    fn at_parity(&mut self, carriers: &[Carrier], parity: Index) -> Vec<Carrier> {
        let pick = |carrier: &Carrier| match carrier {
            Carrier::Halves(halves) => Carrier::Memory(Some(halves.half(&mut self.code, parity))),
            other => other.clone(),
        };
        carriers.iter().map(pick).collect()
    }

    /// Defines a loop's counter as it is after `iterations` iterations.
    fn count(&mut self, value: Value, counter: frit_ir::Counter, iterations: Index) {
        let dtype = self.graph.dtype(value);
        let ends = [counter.start, counter.start + counter.step * i128::from(counter.iterations)];
        let reg = if ends.into_iter().all(|end| i32::try_from(end).is_ok()) {
            let index = self.code.indices.combine([(iterations, counter.step as i64)]).plus(counter.start as i64);
            self.code.number(index, dtype)
        } else {
            let [start, step] =
                [counter.start, counter.step].map(|n| element::constant(&mut self.code.b, dtype, n as u64));
            let iterations = self.code.number(iterations, dtype);
            let advance = element::binary(&mut self.code.b, BinaryOp::Multiply, dtype, iterations, step);
            element::binary(&mut self.code.b, BinaryOp::Add, dtype, advance, start)
        };
        self.define(value, &self.instance.distribution(&[]), &[reg]);
    }

    pub(super) fn case(&mut self, stage: &'a Stage<'p>) {
        let index = self.evaluate(stage.op.operands[0], &[]);
        let index = self.instance.for_whole_warp(&mut self.code, index, false);
        let mut carriers: Vec<Carrier> =
            stage.op.results.iter().map(|&result| self.carrier(result, None, false)).collect();
        let dying = std::mem::take(&mut self.reuse.dying);
        let before = self.code.b.registers();
        let mut branches: Vec<Vec<Stmt>> = vec![];
        for branch in &stage.bodies {
            branches.push(self.branch(|this| {
                this.body(branch, &dying);
                this.find_memrefs(branch, &stage.op.results, &dying, before, &mut carriers);
                this.hand_over(&branch.results, &stage.op.results, &carriers);
            }));
        }
        let last = branches.pop().unwrap_or_default();
        let chain = branches.into_iter().enumerate().rev().fold(last, |otherwise, (k, then)| {
            vec![Stmt::If { condition: self.code.b.compare_imm(Direction::Eq, index, k as i64), then, otherwise }]
        });
        chain.into_iter().for_each(|stmt| self.code.b.push(stmt));
        self.receive(&stage.op.results, &carriers);
    }

    /// Lets the results of a `Case` stay where its first branch left them, if nothing else needs that memory, and
    /// if its address needs only the registers that there were `before` the branch.
    fn find_memrefs(
        &mut self,
        branch: &Body,
        results: &[Value],
        dying: &[Value],
        before: usize,
        carriers: &mut [Carrier],
    ) {
        let mut taken = vec![];
        for (k, carrier) in carriers.iter_mut().enumerate() {
            let Carrier::Memory(memref @ None) = carrier else { continue };
            let value = branch.results[k].value;
            let own = dying.contains(&value) || branch.stages.iter().any(|stage| stage.op.results.contains(&value));
            self.reuse.dying = if own && !taken.contains(&value) { vec![value] } else { vec![] };
            taken.push(value);
            let there = self.take_over(value, results[k]).filter(|there| there.is_older(&self.code, before));
            *memref = Some(there.unwrap_or_else(|| self.memref_for(results[k])));
        }
    }

    pub(super) fn body(&mut self, body: &'a Body<'p>, owned: &[Value]) {
        let needed = |stage: &&Stage| {
            !is_view(&stage.op.kind) && stage.op.results.iter().any(|v| self.fusion.labels.contains_key(v))
        };
        let stages: Vec<_> = body.stages.iter().filter(needed).map(|stage| (stage, None)).collect();
        self.stages(&stages, owned, &body.results);
    }

    fn carrier(&mut self, result: Value, initial: Option<Value>, scan_output: bool) -> Carrier {
        let is_held = self.fusion.labels.contains_key(&result) && self.graph.reference(result).is_none();
        if self.graph.elements(result) == 0 || !is_held {
            return Carrier::Nothing;
        }
        let (origin, shape) = self.instance.part(&mut self.code, result);
        let distribution = self.instance.distribution(&shape);
        if distribution.slots() > if scan_output { MIN_SCAN_OUTPUT } else { self.instance.max_slots(&distribution) } {
            return Carrier::Memory(None);
        }
        let packets = self.instance.all_packets(&mut self.code, &distribution);
        let regs = self.at_points(&packets, &origin, |this, at| match initial {
            Some(initial) => this.evaluate(initial, at),
            None => element::constant(&mut this.code.b, this.graph.dtype(result), 0),
        });
        Carrier::Registers(distribution, regs.into_iter().map(|reg| self.code.b.var(reg)).collect())
    }

    /// Defines values as what the carriers hold.
    fn receive(&mut self, values: &[Value], carriers: &[Carrier]) {
        self.boundary();
        for (&value, carrier) in values.iter().zip(carriers) {
            match carrier {
                Carrier::Registers(distribution, vars) => {
                    let regs: Vec<Reg> = vars.iter().map(|&var| self.code.b.get(var)).collect();
                    self.define(value, distribution, &regs);
                }
                Carrier::Memory(Some(memref)) => self.adopt(value, memref.clone()),
                _ => {}
            }
        }
    }

    pub(super) fn define(&mut self, value: Value, distribution: &Distribution, regs: &[Reg]) {
        self.create(value, Some(distribution));
        let packets = self.instance.all_packets(&mut self.code, distribution);
        self.values.put(&mut self.code, value, distribution, &packets, regs);
    }

    /// Moves a region's results into the carriers, all at once. `shapes` are values with the carriers' parts.
    fn hand_over(&mut self, results: &[Transfer], shapes: &[Value], carriers: &[Carrier]) {
        self.boundary();
        let memref_of = |this: &Self, value: Value| this.values.only_memref(value).cloned();
        let mut moves = vec![];
        for ((result, &like), carrier) in results.iter().zip(shapes).zip(carriers) {
            let (origin, shape) = self.instance.part(&mut self.code, like);
            match carrier {
                Carrier::Registers(distribution, vars) => {
                    let packets = self.instance.all_packets(&mut self.code, distribution);
                    let regs = self.at_points(&packets, &origin, |this, at| this.evaluate(result.value, at));
                    vars.iter().zip(regs).for_each(|(&var, reg)| self.code.b.set(var, reg));
                }
                Carrier::Memory(Some(memref)) if memref_of(self, result.value).as_ref() != Some(memref) => {
                    moves.push((result, memref, origin, shape));
                }
                _ => {}
            }
        }
        // A result that is read from memory which another is about to overwrite is put aside first.
        let mut aside = vec![];
        for (result, memref, origin, shape) in &moves {
            let source = result.read.as_ref().and_then(|read| memref_of(self, read.value));
            let threatened = source.is_some_and(|source| moves.iter().any(|other| other.1.mem == source.mem));
            aside.push(threatened.then(|| {
                let copy = self.memory.array(&mut self.code, memref.dtype, shape, self.instance.threads);
                self.fill(&copy, origin, shape, &mut |this, at| this.evaluate(result.value, at));
                copy
            }));
        }
        self.boundary();
        for ((result, memref, origin, shape), aside) in moves.iter().zip(aside) {
            self.fill(memref, origin, shape, &mut |this, at| match &aside {
                Some(copy) => {
                    let point = this.code.shifted(at, origin, -1);
                    copy.load(&mut this.code, &point)
                }
                None => this.evaluate(result.value, at),
            });
        }
    }
}
