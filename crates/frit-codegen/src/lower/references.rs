//! The programs of a `Grid`, and their loads, stores and atomics.
//!
//! A group of threads runs each program. A reference is its buffer, whichever version of it is named. No access leaves
//! its array: an element that would is treated as masked off, and a [`Stmt::Check`] lets the simulator report it.

use frit_ir::{Change, Op, Place};
use frit_kernel::{Address, Binary, Cast, Exchange, Reg, Stmt, Team, Ty, element};
use frit_types::{ArrayType, DType, Direction};

use super::spread::{Batch, Spread};
use super::storage::Home;
use super::{Lowering, Param};
use crate::access::{self, atomic_for};
use crate::index::{Coords, Index};
use crate::stage::Stage;

/// One element of an access: its point in the stage's space, its cell, and whether this thread accesses it.
struct Element {
    point: Coords,
    cell: Index,
    active: Reg,
}

impl<'a, 'p> Lowering<'a, 'p> {
    pub(super) fn grid(&mut self, stage: &'a Stage<'p>) {
        let (body, number) = (&stage.bodies[0], self.number(self.instance, DType::I32));
        self.define(body.region.params[0], &self.spread(&[]), &[number]);
        self.body(body, &[]);
    }

    /// Where an element falls in the array, and whether it is accessed.
    pub(super) fn place_element(&mut self, op: &Op, place: &Place, at: &[Index]) -> (Coords, Reg) {
        let (coords, mask) = (access::placed(self, op, place, at), self.evaluate(op.operands[1], at));
        let (mut active, mut inside) = (mask, self.b.pred(true));
        for (dim, (&x, &size)) in coords.iter().zip(self.graph.shape(op.operands[0])).enumerate() {
            let within = self.between(x, 0, size as i64 - 1);
            active = self.and(active, within);
            if !place.overhang.contains(&dim) {
                inside = self.and(inside, within);
            }
        }
        let skipped = self.b.unary(frit_kernel::Unary::Not, mask);
        let (inside, origin) = (self.b.binary(Binary::Or, inside, skipped), self.come_from(op.loc));
        if self.b.as_constant(inside) != Some(1) && self.checked.replace((inside, origin)) != Some((inside, origin)) {
            self.b.push(Stmt::Check { inside, origin });
        }
        (coords, active)
    }

    /// Visits the elements of an access to a reference, a few at a time. Unless `by_all`, one thread has each.
    fn for_elements(
        &mut self,
        (stage, place): (&Stage, &Place),
        (spread, unrolled): (&Spread, bool),
        by_all: bool,
        visit: &mut impl FnMut(&mut Self, &Home, &[Batch], &[Element]),
    ) {
        let Some(buffer) = self.graph.reference(stage.op.operands[0]) else {
            self.refuse(stage.op, "on an array that is not a kernel's reference");
            return;
        };
        let home = self.buffer(buffer, &[], true);
        let holder = self.is_first_holder(spread, self.lane);
        self.for_batches(spread, unrolled, stage.cost(), &mut |this, batches| {
            let mut elements = vec![];
            for (point, valid) in batches.iter().flat_map(|batch| batch.points.iter().map(|point| (point, batch.valid)))
            {
                let ((coords, active), owner) = (this.place_element(stage.op, place, point), this.and(holder, valid));
                let active = if by_all { active } else { this.and(active, owner) };
                elements.push(Element { point: point.clone(), cell: this.cell(&home, &coords), active });
            }
            let (inside, origin) = (this.b.pred(true), this.come_from(stage.op.loc));
            this.b.push(Stmt::Check { inside, origin });
            visit(this, &home, batches, &elements);
        });
    }

    pub(super) fn load_reference(&mut self, stage: &Stage, place: &Place) {
        let (op, spread) = (stage.op, self.spread(&stage.space));
        let unrolled = self.unrolls(&spread, 4.0 * stage.cost());
        self.create(op.results[0], unrolled.then_some(&spread));
        self.for_elements((stage, place), (&spread, unrolled), true, &mut |this, home, batches, elements| {
            let mut regs = vec![];
            for run in elements.chunk_by(|a, b| a.active == b.active) {
                let fills: Vec<Reg> = run.iter().map(|element| this.evaluate(op.operands[2], &element.point)).collect();
                let cells: Vec<Index> = run.iter().map(|element| element.cell).collect();
                regs.extend(this.guarded(run[0].active, &fills, |this| this.load_cells(home, &cells)));
            }
            this.put(op.results[0], &spread, batches, &regs);
        });
    }

    pub(super) fn store_reference(&mut self, stage: &Stage, place: &Place) {
        let spread = self.spread(&stage.space);
        let unrolled = self.unrolls(&spread, stage.cost() + 2.0);
        self.for_elements((stage, place), (&spread, unrolled), false, &mut |this, home, _, elements| {
            let cells: Vec<_> = elements
                .iter()
                .map(|element| (element.cell, this.evaluate(stage.op.operands[2], &element.point)))
                .collect();
            let mut rest = &cells[..];
            for run in elements.chunk_by(|a, b| a.active == b.active) {
                let cells = rest.split_off(..run.len()).unwrap_or_default();
                this.when(run[0].active, |this| this.store(home, cells));
            }
        });
    }

    pub(super) fn atomic(&mut self, stage: &Stage, place: &Place, change: Change) {
        let (op, spread) = (stage.op, self.spread(&stage.space));
        let (dtype, is_wanted) = (self.graph.dtype(op.results[0]), self.graph.uses(op.results[1]) > 0);
        // A swap may be a lock, and then it stands for all that the program does before and after.
        let fence = change.combiner().is_none().then(|| Stmt::Barrier(self.team()));
        fence.iter().for_each(|fence| self.b.push(fence.clone()));
        self.create(op.results[1], None);
        let unrolled = self.unrolls(&spread, stage.cost() + 20.0);
        self.for_elements((stage, place), (&spread, unrolled), false, &mut |this, home, batches, elements| {
            let zero = element::constant(&mut this.b, dtype, 0);
            let change_one = |Element { point, cell, active }: &Element| {
                let data = this.evaluate(op.operands[2], point);
                let expected =
                    (change == Change::SwapIfEqual).then(|| this.evaluate(op.operands[op.operands.len() - 1], point));
                let native = change.combiner().and_then(|combiner| atomic_for(combiner, dtype));
                this.guarded(*active, &[zero], |this| match native.map(|native| (native, this.address(home, *cell))) {
                    Some((native, address)) if is_wanted => {
                        vec![this.b.exchange(Exchange::Combine(native), address, data)]
                    }
                    Some((native, address)) => {
                        this.b.push(Stmt::Atomic(native, address, data));
                        vec![zero]
                    }
                    None => vec![this.retry(op, *cell, &|this, old| match (change.combiner(), expected) {
                        (Some(combiner), _) => element::binary(&mut this.b, combiner, dtype, old, data),
                        (_, Some(expected)) => {
                            let [held, wanted] = [old, expected].map(|x| element::to_bits(&mut this.b, dtype, x));
                            let is_equal = this.b.compare(Direction::Eq, held, wanted);
                            this.b.select(is_equal, data, old)
                        }
                        _ => data,
                    })],
                })[0]
            };
            let before: Vec<Reg> = elements.iter().map(change_one).collect();
            this.put(op.results[1], &spread, batches, &before);
        });
        fence.into_iter().for_each(|fence| self.b.push(fence));
    }

    /// Changes an element by swapping the word that holds it, until nobody has come between. Gives the old element.
    fn retry(&mut self, op: &Op, cell: Index, change: &dyn Fn(&mut Self, Reg) -> Reg) -> Reg {
        let buffer = self.graph.reference(op.operands[0]).expect("the array is a reference");
        let ty = &self.graph.types[buffer];
        let (word, bits) = (if ty.dtype.bytes() == 8 { DType::U64 } else { DType::U32 }, 8 * ty.dtype.bytes());
        let (holder, words) = (element::ty(word), ArrayType::new(word, &[ty.bytes().div_ceil(word.bytes())]));
        let (index, within) = self.indices.div_mod(cell, word.bytes() / ty.dtype.bytes());
        let mem = self.words.get(&buffer).copied().unwrap_or_else(|| self.param(Param::Value(buffer), &words, true));
        self.words.insert(buffer, mem);
        let (address, shift) =
            (Address { mem, index: self.register(index), offset: 0 }, self.indices.scale(within, bits));
        let shift = self.register(shift);
        let shift = self.b.cast(Cast::Signed, Ty::I32, shift);
        let element_of = |this: &mut Self, word: Reg| {
            let low = this.b.binary(Binary::UShr, word, shift);
            element::from_bits(&mut this.b, ty.dtype, low)
        };

        // The first swap guesses, and serves as a load if the guess is wrong.
        let guess = self.b.int(holder, 0);
        let guess = self.b.var(guess);
        self.b.open_loop();
        let expected = self.b.get(guess);
        let old = element_of(self, expected);
        let new = change(self, old);
        let (new, field) =
            (element::to_bits(&mut self.b, ty.dtype, new), self.b.constant(holder, u64::MAX >> (64 - bits)));
        let [new, field] = [new, field].map(|bits| self.b.binary(Binary::Shl, bits, shift));
        let others = self.b.unary(frit_kernel::Unary::Not, field);
        let others = self.b.binary(Binary::And, expected, others);
        let new = self.b.binary(Binary::Or, others, new);
        let found = self.b.exchange(Exchange::IfEqual(expected), address, new);
        self.b.set(guess, found);
        let condition = self.b.compare(Direction::Ne, found, expected);
        let head = self.b.close();
        self.b.push(Stmt::Loop { head, condition, body: vec![] });
        let word = self.b.get(guess);
        element_of(self, word)
    }

    fn team(&self) -> Team {
        if self.threads <= self.target.warp as usize { Team::Lanes(self.threads as u32) } else { Team::Block }
    }

    /// What `build` gives where `condition` holds, and elsewhere `otherwise`.
    fn guarded(&mut self, condition: Reg, otherwise: &[Reg], build: impl FnOnce(&mut Self) -> Vec<Reg>) -> Vec<Reg> {
        if self.b.as_constant(condition) == Some(1) {
            return build(self);
        }
        let vars: Vec<_> = otherwise.iter().map(|&reg| self.b.var(reg)).collect();
        self.when(condition, |this| vars.iter().zip(build(this)).for_each(|(&var, reg)| this.b.set(var, reg)));
        vars.iter().map(|&var| self.b.get(var)).collect()
    }
}
