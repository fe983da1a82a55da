//! Loops and branches inside a kernel.
//!
//! Their conditions are scalars, which every thread of a group holds with the same bits, so a group never diverges.

use frit_ir::Value;
use frit_kernel::{Binary, Reg, Stmt, Ty, Var, element};
use frit_types::{BinaryOp, Direction};

use super::Lowering;
use super::spread::Spread;
use super::storage::Home;
use crate::access::Update;
use crate::graph::is_view;
use crate::index::Index;

use crate::stage::{Body, Stage, Transfer};

/// An array counts as a stack if it is this many times the size of its update.
const MIN_STACK: usize = 12;

/// Where a value crosses the edge of a region.
#[derive(Clone)]
enum Carrier {
    /// It is empty, unused, a reference, or a counter that is computed from the trip.
    Nothing,
    Registers(Spread, Vec<Var>),
    /// A branch's result has no home until the first branch has ended.
    Memory(Option<Home>),
    /// Each trip reads one half and writes the other, so that nothing is copied.
    Halves(Home),
}

impl<'a, 'p> Lowering<'a, 'p> {
    pub(super) fn while_loop(&mut self, stage: &'a Stage<'p>) {
        let (op, [condition, body]) = (stage.op, &stage.bodies[..]) else { return };
        let counter = self.graph.counter(op);
        let counts = |k: usize| counter.is_some_and(|counter| counter.carry == k);
        let carriers: Vec<Carrier> =
            (0..op.results.len()).map(|k| if counts(k) { Carrier::Nothing } else { self.enter(stage, k) }).collect();

        self.stage_invariants(stage);
        let trip = |this: &mut Self, parity: Index| {
            let other = this.indices.sub(Index::of(1), parity);
            let (now, next) = (this.at_parity(&carriers, parity), this.at_parity(&carriers, other));
            for ((result, carrier), half) in body.results.iter().zip(&carriers).zip(&next) {
                if let (Carrier::Halves(_), Carrier::Memory(Some(home))) = (carrier, half) {
                    this.destinations.insert(result.value, home.clone());
                }
            }
            this.receive(&body.region.params, &now);
            this.body(body, &body.region.params);
            this.hand_over(&body.results, &op.results, &next);
            this.parities.pop();
        };
        let parity = if let Some(counter) = counter {
            self.counted(counter.trips as usize, |this, number| {
                let parity = this.indices.div_mod(number, 2).1;
                this.parities.push(parity);
                this.count(body.region.params[counter.carry], counter, number);
                trip(this, parity);
            });
            self.boundary();
            self.count(op.results[counter.carry], counter, Index::of(counter.trips as usize));
            Index::of(counter.trips as usize % 2)
        } else {
            self.uncounted(condition, &carriers, trip)
        };
        let last = self.at_parity(&carriers, parity);
        self.receive(&op.results, &last);
    }

    /// Returns the parity of the number of trips.
    fn uncounted(
        &mut self,
        condition: &'a Body<'p>,
        carriers: &[Carrier],
        trip: impl FnOnce(&mut Self, Index),
    ) -> Index {
        let zero = self.b.int(Ty::I32, 0);
        let turn = self.b.var(zero);
        self.b.open_loop();
        self.loop_depth += 1;
        let reg = self.b.get(turn);
        let parity = self.unknown(reg, 2);
        self.parities.push(parity);
        let now = self.at_parity(carriers, parity);
        self.receive(&condition.region.params, &now);
        self.body(condition, &[]);
        self.boundary();
        let condition = self.evaluate(condition.results[0].value, &[]);
        self.b.open_loop();
        trip(self, parity);
        let next = self.b.binary_imm(Binary::Xor, reg, 1);
        self.b.set(turn, next);
        self.loop_depth -= 1;
        let (body, head) = (self.b.close(), self.b.close());
        self.b.push(Stmt::Loop { head, condition, body });
        let reg = self.b.get(turn);
        self.unknown(reg, 2)
    }

    /// A carrier for a loop's carry `k`, with its initial value.
    fn enter(&mut self, stage: &Stage, k: usize) -> Carrier {
        let (initial, result, body) = (stage.op.operands[k], stage.op.results[k], &stage.bodies[1]);
        let next = body.results[k].value;
        let maker = body.stages.iter().find(|inner| inner.op.results.contains(&next) && !is_view(&inner.op.kind));
        // An array of which each trip changes a small part, such as a scan's output, is cheaper to keep in memory.
        let stack = maker.is_some_and(|maker| {
            let update = Update::of(self.graph, maker.op);
            update.is_some_and(|update| self.graph.elements(update.data[0]) * MIN_STACK <= self.graph.elements(next))
        });
        match self.carrier(result, Some(initial), stack) {
            Carrier::Memory(_) => {}
            carrier => return carrier,
        }
        let (origin, shape) = self.part(result);
        let fresh =
            maker.is_some_and(|maker| maker.transfers.is_empty()) && self.part(next) == (origin.clone(), shape.clone());
        if !fresh || body.results[..k].iter().any(|earlier| earlier.value == next) {
            return Carrier::Memory(Some(self.take_over_or_copy(initial, result)));
        }
        let halves = self.halves(self.graph.dtype(result), &shape);
        let first = self.half(&halves, Index::ZERO);
        self.fill(&first, &origin, &shape, &mut |this, at| this.evaluate(initial, at));
        Carrier::Halves(halves)
    }

    fn at_parity(&mut self, carriers: &[Carrier], parity: Index) -> Vec<Carrier> {
        let pick = |carrier: &Carrier| match carrier {
            Carrier::Halves(halves) => Carrier::Memory(Some(self.half(halves, parity))),
            other => other.clone(),
        };
        carriers.iter().map(pick).collect()
    }

    /// Defines a loop's counter as it is after `trips` trips.
    fn count(&mut self, value: Value, counter: frit_ir::Counter, trips: Index) {
        let dtype = self.graph.dtype(value);
        let ends = [counter.start, counter.start + counter.step * i128::from(counter.trips)];
        let reg = if ends.into_iter().all(|end| i32::try_from(end).is_ok()) {
            let index = self.indices.combine([(trips, counter.step as i64)]).plus(counter.start as i64);
            self.number(index, dtype)
        } else {
            let [start, step] = [counter.start, counter.step].map(|n| element::constant(&mut self.b, dtype, n as u64));
            let trips = self.number(trips, dtype);
            let advance = element::binary(&mut self.b, BinaryOp::Multiply, dtype, trips, step);
            element::binary(&mut self.b, BinaryOp::Add, dtype, advance, start)
        };
        self.define(value, &self.spread(&[]), &[reg]);
    }

    pub(super) fn case(&mut self, stage: &'a Stage<'p>) {
        let index = self.evaluate(stage.op.operands[0], &[]);
        let mut carriers: Vec<Carrier> =
            stage.op.results.iter().map(|&result| self.carrier(result, None, false)).collect();
        let dying = std::mem::take(&mut self.dying);
        let before = self.b.registers();
        let mut branches: Vec<Vec<Stmt>> = vec![];
        for branch in &stage.bodies {
            branches.push(self.branch(|this| {
                this.body(branch, &dying);
                this.find_homes(branch, &stage.op.results, &dying, before, &mut carriers);
                this.hand_over(&branch.results, &stage.op.results, &carriers);
            }));
        }
        let last = branches.pop().unwrap_or_default();
        let chain = branches.into_iter().enumerate().rev().fold(last, |otherwise, (k, then)| {
            vec![Stmt::If { condition: self.b.compare_imm(Direction::Eq, index, k as i64), then, otherwise }]
        });
        chain.into_iter().for_each(|stmt| self.b.push(stmt));
        self.receive(&stage.op.results, &carriers);
    }

    /// Lets the results of a `Case` stay where its first branch left them, if nothing else needs that memory, and
    /// if its address needs only the registers that there were `before` the branch.
    fn find_homes(
        &mut self,
        branch: &Body,
        results: &[Value],
        dying: &[Value],
        before: usize,
        carriers: &mut [Carrier],
    ) {
        let mut taken = vec![];
        for (k, carrier) in carriers.iter_mut().enumerate() {
            let Carrier::Memory(home @ None) = carrier else { continue };
            let value = branch.results[k].value;
            let own = dying.contains(&value) || branch.stages.iter().any(|stage| stage.op.results.contains(&value));
            self.dying = if own && !taken.contains(&value) { vec![value] } else { vec![] };
            taken.push(value);
            let there = self.take_over(value, results[k]).filter(|there| self.is_older(there, before));
            *home = Some(there.unwrap_or_else(|| self.home_for(results[k])));
        }
    }

    pub(super) fn body(&mut self, body: &'a Body<'p>, owned: &[Value]) {
        let needed = |stage: &&Stage| {
            !is_view(&stage.op.kind) && stage.op.results.iter().any(|v| self.group.labels.contains_key(v))
        };
        let stages: Vec<_> = body.stages.iter().filter(needed).map(|stage| (stage, None)).collect();
        self.stages(&stages, owned, &body.results);
    }

    fn carrier(&mut self, result: Value, initial: Option<Value>, stack: bool) -> Carrier {
        let is_held = self.group.labels.contains_key(&result) && self.graph.reference(result).is_none();
        if self.graph.elements(result) == 0 || !is_held {
            return Carrier::Nothing;
        }
        let (origin, shape) = self.part(result);
        let spread = self.spread(&shape);
        if spread.slots() > if stack { MIN_STACK } else { self.max_slots(&spread) } {
            return Carrier::Memory(None);
        }
        let batches = self.all_batches(&spread);
        let regs = self.at_points(&batches, &origin, |this, at| match initial {
            Some(initial) => this.evaluate(initial, at),
            None => element::constant(&mut this.b, this.graph.dtype(result), 0),
        });
        Carrier::Registers(spread, regs.into_iter().map(|reg| self.b.var(reg)).collect())
    }

    /// Defines values as what the carriers hold.
    fn receive(&mut self, values: &[Value], carriers: &[Carrier]) {
        self.boundary();
        for (&value, carrier) in values.iter().zip(carriers) {
            match carrier {
                Carrier::Registers(spread, vars) => {
                    let regs: Vec<Reg> = vars.iter().map(|&var| self.b.get(var)).collect();
                    self.define(value, spread, &regs);
                }
                Carrier::Memory(Some(home)) => self.adopt(value, home.clone()),
                _ => {}
            }
        }
    }

    pub(super) fn define(&mut self, value: Value, spread: &Spread, regs: &[Reg]) {
        self.create(value, Some(spread));
        let batches = self.all_batches(spread);
        self.put(value, spread, &batches, regs);
    }

    /// Moves a region's results into the carriers, all at once. `shapes` are values with the carriers' parts.
    fn hand_over(&mut self, results: &[Transfer], shapes: &[Value], carriers: &[Carrier]) {
        self.boundary();
        let home_of =
            |this: &Self, value: Value| this.stored.get(&value).and_then(|stored| stored.only_home()).cloned();
        let mut moves = vec![];
        for ((result, &like), carrier) in results.iter().zip(shapes).zip(carriers) {
            let (origin, shape) = self.part(like);
            match carrier {
                Carrier::Registers(spread, vars) => {
                    let batches = self.all_batches(spread);
                    let regs = self.at_points(&batches, &origin, |this, at| this.evaluate(result.value, at));
                    vars.iter().zip(regs).for_each(|(&var, reg)| self.b.set(var, reg));
                }
                Carrier::Memory(Some(home)) if home_of(self, result.value).as_ref() != Some(home) => {
                    moves.push((result, home, origin, shape));
                }
                _ => {}
            }
        }
        // A result that is read from memory which another is about to overwrite is put aside first.
        let mut aside = vec![];
        for (result, home, origin, shape) in &moves {
            let source = result.read.as_ref().and_then(|read| home_of(self, read.value));
            let threatened = source.is_some_and(|source| moves.iter().any(|other| other.1.mem == source.mem));
            aside.push(threatened.then(|| {
                let copy = self.array(home.dtype, shape, self.threads);
                self.fill(&copy, origin, shape, &mut |this, at| this.evaluate(result.value, at));
                copy
            }));
        }
        self.boundary();
        for ((result, home, origin, shape), aside) in moves.iter().zip(aside) {
            self.fill(home, origin, shape, &mut |this, at| match &aside {
                Some(copy) => {
                    let point = this.shifted(at, origin, -1);
                    this.load(copy, &point)
                }
                None => this.evaluate(result.value, at),
            });
        }
    }
}
