//! The programs of a `Grid`, and their loads, stores and atomics.
//!
//! A group of threads runs each program. A reference is its buffer, whichever version of it is named. No access leaves
//! its array: an element that would is treated as masked off, and a [`Stmt::Check`] lets the simulator report it.

use frit_ir::{Change, Op, Place};
use frit_kernel::{Address, Binary, Cast, Exchange, Reg, Stmt, Ty, element};
use frit_types::{ArrayType, DType, Direction};

use super::Lowering;
use super::distribution::{Distribution, Packet};
use super::flow::Flow;
use super::memref::MemRef;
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
        let (body, number) = (&stage.bodies[0], self.code.number(self.instance.number, DType::I32));
        self.define(body.region.params[0], &self.instance.distribution(&[]), &[number]);
        self.body(body, &[]);
    }

    /// Where an element falls in the array, and whether it is accessed.
    pub(super) fn place_element(&mut self, op: &Op, place: &Place, at: &[Index]) -> (Coords, Reg) {
        let (coords, mask) = (access::placed(self, op, place, at), self.evaluate(op.operands[1], at));
        let (mut active, mut inside) = (mask, self.code.b.pred(true));
        for (dim, (&x, &size)) in coords.iter().zip(self.graph.shape(op.operands[0])).enumerate() {
            let within = self.code.between(x, 0, size as i64 - 1);
            active = self.code.and(active, within);
            if !place.overhang.contains(&dim) {
                inside = self.code.and(inside, within);
            }
        }
        let skipped = self.code.b.unary(frit_kernel::Unary::Not, mask);
        let inside = self.code.b.binary(Binary::Or, inside, skipped);
        self.code.check(inside, op.loc);
        (coords, active)
    }

    /// Visits the elements of an access to a reference, a few at a time. Unless `by_all`, one thread has each.
    fn for_elements(
        &mut self,
        (stage, place): (&Stage, &Place),
        (distribution, unrolled): (&Distribution, bool),
        by_all: bool,
        visit: &mut impl FnMut(&mut Self, &MemRef, &[Packet], &[Element]),
    ) {
        let Some(buffer) = self.graph.reference(stage.op.operands[0]) else {
            self.refuse(stage.op, "on an array that is not a kernel's reference");
            return;
        };
        let memref = self.memory.buffer(&mut self.code, buffer, &[], true);
        let holder = distribution.is_first_holder(&mut self.code, self.instance.lane);
        self.for_packets(distribution, unrolled, stage.cost(), &mut |this, packets| {
            let mut elements = vec![];
            for (point, valid) in
                packets.iter().flat_map(|packet| packet.points.iter().map(|point| (point, packet.valid)))
            {
                let ((coords, active), owner) =
                    (this.place_element(stage.op, place, point), this.code.and(holder, valid));
                let active = if by_all { active } else { this.code.and(active, owner) };
                elements.push(Element { point: point.clone(), cell: memref.cell(&mut this.code, &coords), active });
            }
            let (inside, origin) = (this.code.b.pred(true), this.code.come_from(stage.op.loc));
            this.code.b.push(Stmt::Check { inside, origin });
            visit(this, &memref, packets, &elements);
        });
    }

    pub(super) fn load_reference(&mut self, stage: &Stage, place: &Place) {
        let (op, distribution) = (stage.op, self.instance.distribution(&stage.space));
        let unrolled = self.instance.unrolls(&distribution, 4.0 * stage.cost());
        self.create(op.results[0], unrolled.then_some(&distribution));
        self.for_elements((stage, place), (&distribution, unrolled), true, &mut |this, memref, packets, elements| {
            let mut regs = vec![];
            for run in elements.chunk_by(|a, b| a.active == b.active) {
                let fills: Vec<Reg> = run.iter().map(|element| this.evaluate(op.operands[2], &element.point)).collect();
                let cells: Vec<Index> = run.iter().map(|element| element.cell).collect();
                regs.extend(this.guarded(run[0].active, &fills, |this| memref.load_cells(&mut this.code, &cells)));
            }
            this.values.put(&mut this.code, op.results[0], &distribution, packets, &regs);
        });
    }

    pub(super) fn store_reference(&mut self, stage: &Stage, place: &Place) {
        let distribution = self.instance.distribution(&stage.space);
        let unrolled = self.instance.unrolls(&distribution, stage.cost() + 2.0);
        self.for_elements((stage, place), (&distribution, unrolled), false, &mut |this, memref, _, elements| {
            let cells: Vec<_> = elements
                .iter()
                .map(|element| (element.cell, this.evaluate(stage.op.operands[2], &element.point)))
                .collect();
            let mut rest = &cells[..];
            for run in elements.chunk_by(|a, b| a.active == b.active) {
                let cells = rest.split_off(..run.len()).unwrap_or_default();
                this.when(run[0].active, |this| memref.store(&mut this.code, cells));
            }
        });
    }

    pub(super) fn atomic(&mut self, stage: &Stage, place: &Place, change: Change) {
        let (op, distribution) = (stage.op, self.instance.distribution(&stage.space));
        let (dtype, is_wanted) = (self.graph.dtype(op.results[0]), self.graph.uses(op.results[1]) > 0);
        // A swap may be a lock, and then it stands for all that the program does before and after.
        let fence = change.combiner().is_none().then(|| Stmt::Barrier(self.instance.team()));
        fence.iter().for_each(|fence| self.code.b.push(fence.clone()));
        self.create(op.results[1], None);
        let unrolled = self.instance.unrolls(&distribution, stage.cost() + 20.0);
        self.for_elements((stage, place), (&distribution, unrolled), false, &mut |this, memref, packets, elements| {
            let zero = element::constant(&mut this.code.b, dtype, 0);
            let change_one = |Element { point, cell, active }: &Element| {
                let data = this.evaluate(op.operands[2], point);
                let expected =
                    (change == Change::SwapIfEqual).then(|| this.evaluate(op.operands[op.operands.len() - 1], point));
                let native = change.combiner().and_then(|combiner| atomic_for(combiner, dtype));
                this.guarded(*active, &[zero], |this| {
                    match native.map(|native| (native, memref.address(&mut this.code, *cell))) {
                        Some((native, address)) if is_wanted => {
                            vec![this.code.b.exchange(Exchange::Combine(native), address, data)]
                        }
                        Some((native, address)) => {
                            this.code.b.push(Stmt::Atomic(native, address, [data].into_iter().collect()));
                            vec![zero]
                        }
                        None => vec![this.retry(op, *cell, &|this, old| match (change.combiner(), expected) {
                            (Some(combiner), _) => element::binary(&mut this.code.b, combiner, dtype, old, data),
                            (_, Some(expected)) => {
                                let [held, wanted] =
                                    [old, expected].map(|x| element::to_bits(&mut this.code.b, dtype, x));
                                let is_equal = this.code.b.compare(Direction::Eq, held, wanted);
                                this.code.b.select(is_equal, data, old)
                            }
                            _ => data,
                        })],
                    }
                })[0]
            };
            let before: Vec<Reg> = elements.iter().map(change_one).collect();
            this.values.put(&mut this.code, op.results[1], &distribution, packets, &before);
        });
        fence.into_iter().for_each(|fence| self.code.b.push(fence));
    }

    /// Changes an element by swapping the word that holds it, until nobody has come between. Gives the old element.
    fn retry(&mut self, op: &Op, cell: Index, change: &dyn Fn(&mut Self, Reg) -> Reg) -> Reg {
        let buffer = self.graph.reference(op.operands[0]).expect("the array is a reference");
        let ty = &self.graph.types[buffer];
        let (word, bits) = (if ty.dtype.bytes() == 8 { DType::U64 } else { DType::U32 }, 8 * ty.dtype.bytes());
        let (holder, words) = (element::ty(word), ArrayType::new(word, &[ty.bytes().div_ceil(word.bytes())]));
        let (index, within) = self.code.indices.div_mod(cell, word.bytes() / ty.dtype.bytes());
        let mem = self.memory.words(&mut self.code, buffer, &words);
        let (address, shift) =
            (Address { mem, index: self.code.register(index), offset: 0 }, self.code.indices.scale(within, bits));
        let shift = self.code.register(shift);
        let shift = self.code.b.cast(Cast::Signed, Ty::I32, shift);
        let element_of = |this: &mut Self, word: Reg| {
            let low = this.code.b.binary(Binary::UShr, word, shift);
            element::from_bits(&mut this.code.b, ty.dtype, low)
        };

        // The first swap guesses, and serves as a load if the guess is wrong.
        let guess = self.code.b.int(holder, 0);
        let guess = self.code.b.var(guess);
        self.code.b.open_loop();
        let expected = self.code.b.get(guess);
        let old = element_of(self, expected);
        let new = change(self, old);
        let (new, field) =
            (element::to_bits(&mut self.code.b, ty.dtype, new), self.code.b.constant(holder, u64::MAX >> (64 - bits)));
        let [new, field] = [new, field].map(|bits| self.code.b.binary(Binary::Shl, bits, shift));
        let others = self.code.b.unary(frit_kernel::Unary::Not, field);
        let others = self.code.b.binary(Binary::And, expected, others);
        let new = self.code.b.binary(Binary::Or, others, new);
        let found = self.code.b.exchange(Exchange::IfEqual(expected), address, new);
        self.code.b.set(guess, found);
        let condition = self.code.b.compare(Direction::Ne, found, expected);
        let head = self.code.b.close();
        self.code.b.push(Stmt::Loop { head, condition, body: vec![], counter: None });
        let word = self.code.b.get(guess);
        element_of(self, word)
    }

    /// What `build` gives where `condition` holds, and elsewhere `otherwise`.
    fn guarded(&mut self, condition: Reg, otherwise: &[Reg], build: impl FnOnce(&mut Self) -> Vec<Reg>) -> Vec<Reg> {
        if self.code.b.as_constant(condition) == Some(1) {
            return build(self);
        }
        let vars: Vec<_> = otherwise.iter().map(|&reg| self.code.b.var(reg)).collect();
        self.when(condition, |this| vars.iter().zip(build(this)).for_each(|(&var, reg)| this.code.b.set(var, reg)));
        vars.iter().map(|&var| self.code.b.get(var)).collect()
    }
}
