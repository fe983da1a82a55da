//! The program of a pass.
//!
//! It has one member of the batch and a tile of the side that is kept, and goes along the other side in steps. The
//! *rows* of its arrays are the kept side, and their *columns* the other side or a feature.

use std::f64::consts::LOG2_E;

use frit_ir::{DotDims, OpKind, Place, Precision, Value, Values};
use frit_types::{ArrayType, BinaryOp, DType, Direction, UnaryOp};
use rustc_hash::FxHashMap;
use smallvec::smallvec;

use super::band;
use super::family::{Combines, Sink};
use super::plan::{FlashPlan, Pass};
use super::stream::{Plain, carried, combine, combiner};
use super::terms::{Axis, FEATURE, Factor, Form, Term};
use crate::builder::Builder;

pub struct Program<'a> {
    pub b: &'a mut Builder,
    pub plan: &'a FlashPlan,
    pub pass: &'a Pass,
    pub arrays: &'a FxHashMap<Term, Plain>,
    /// The reciprocals of the divisors that are worth computing once.
    pub inverses: &'a FxHashMap<Term, Plain>,
    /// What decides whether the tiles outside the band are skipped, if there are any.
    pub check: Option<&'a Plain>,
    /// The rows, and the columns of a step.
    pub tile: [usize; 2],
    pub is_simd: bool,
    /// Whether a mask is applied only to the tiles that it cuts.
    pub branches: bool,
    /// How many members of the batch are worked on together.
    pub section: usize,
    /// Where the present tile starts along each axis.
    pub starts: FxHashMap<usize, Value>,
    pub made: FxHashMap<Term, Value>,
    /// What stands for the pass's own maximum in this step.
    pub peak: Option<Value>,
}

impl Program<'_> {
    /// The kept side, and the other.
    fn sides(&self) -> [Axis; 2] {
        [1 - self.pass.along, self.pass.along].map(|side| self.plan.family.sides[side])
    }

    fn integer(&mut self, op: BinaryOp, x: Value, constant: i64) -> Value {
        let constant = self.b.full_like(x, constant as f64);
        self.b.binary(op, x, constant)
    }

    /// The tiles of the totals.
    pub fn run(&mut self, mut number: Value, terms: &[Term], outputs: &[(Vec<Axis>, DType)]) -> Values {
        let (family, [kept, _]) = (&self.plan.family, self.sides());
        let tiles = Axis { size: kept.size.div_ceil(self.tile[0]), ..kept };
        // The members of a section go through their tiles side by side.
        let [member, tile] = self.b.formula([number], |[number]| {
            let [section, tiles] = [self.section, tiles.size].map(|count| count as i64);
            let [within, rest] = [BinaryOp::Remainder, BinaryOp::Divide].map(|op| number.binary(op, section));
            [rest.binary(BinaryOp::Divide, tiles) * section + within, rest.binary(BinaryOp::Remainder, tiles)]
        });
        self.starts.insert(kept.number, tile);
        number = member;
        for axis in family.batch.iter().rev() {
            let place = self.integer(BinaryOp::Remainder, number, axis.size as i64);
            self.starts.insert(axis.number, place);
            number = self.integer(BinaryOp::Divide, number, axis.size as i64);
        }
        // Under a causal mask the last queries have most to do, so they start first.
        let (stride, first) = if self.pass.along == 1 { (-1, tiles.size as i64 - 1) } else { (1, 0) };
        let start = self.integer(BinaryOp::Multiply, self.starts[&kept.number], stride * self.tile[0] as i64);
        let start = self.integer(BinaryOp::Add, start, first * self.tile[0] as i64);
        self.starts.insert(kept.number, start);
        let is_fixed = |term: &&Term| {
            family.terms[**term].axes & (1 << kept.number | 1 << FEATURE) == 1 << kept.number | 1 << FEATURE
        };
        for &term in terms.iter().filter(is_fixed) {
            let factor = self.factor(term);
            self.made.insert(term, factor);
        }

        let mut totals = Values::new();
        for (place, (axes, dtype)) in outputs.iter().enumerate() {
            let feature = axes.last().filter(|axis| axis.number == FEATURE);
            let shape: Vec<usize> = [self.tile[0]].into_iter().chain(feature.map(|axis| axis.size)).collect();
            let initial = match self.pass.sinks.get(place).map(|&sink| &family.sinks[sink]) {
                Some(&Sink { combines: Combines::Maximum(bits), ref ty, .. }) => {
                    self.b.splat(ArrayType::new(ty.dtype, &shape), bits)
                }
                _ => self.b.splat(ArrayType::new(*dtype, &shape), 0),
            };
            totals.push(self.b.convert(initial, carried(*dtype)));
        }
        let band = self.steps(start);
        match self.check.map(|check| self.load(check, &[])) {
            None => self.sweep(band, &totals, terms),
            Some(floor) if self.pass.rescales => self.sweep_until_clear(band, floor, &totals, terms),
            Some(may_skip) => {
                let whole = [0, self.step_count() - 1].map(|step| self.b.full_like(start, step as f64));
                let steps = [0, 1].map(|end| self.b.select(may_skip, band[end], whole[end]));
                self.sweep(steps, &totals, terms)
            }
        }
    }

    fn step_count(&self) -> i64 {
        self.sides()[1].size.div_ceil(self.tile[1]) as i64
    }

    /// Whether the steps may go on past the last, to those before the band.
    fn wraps(&self) -> bool {
        let whole = band::whole(&self.plan.family);
        let first = 1 - self.pass.along;
        self.pass.rescales && self.pass.band[first] != whole[first]
    }

    /// Takes the steps from the first to the last.
    fn sweep(&mut self, [first, last]: [Value; 2], totals: &[Value], terms: &[Term]) -> Values {
        let carries = [&[first], totals].concat();
        let types = self.b.types(&carries);
        let condition = self.b.region(&types, |b, params| smallvec![b.compare(Direction::Le, params[0], last)]);
        let params = self.b.enter(&types);
        let mut next = self.step(params[0], &params[1..], terms);
        next.insert(0, self.integer(BinaryOp::Add, params[0], 1));
        let body = self.b.leave(next);
        self.b.emit(OpKind::While, &carries, vec![condition, body], &types)[1..].into()
    }

    /// Takes the steps of the band, and then all the others if a row needs them. They go on from the band's end and
    /// wrap round, so that one loop serves for both.
    fn sweep_until_clear(&mut self, band: [Value; 2], floor: Value, totals: &[Value], terms: &[Term]) -> Values {
        let carries = [&band, totals].concat();
        let (types, end) = (self.b.types(&carries), self.integer(BinaryOp::Add, band[0], self.step_count() - 1));
        let condition = self.b.region(&types, |b, params| smallvec![b.compare(Direction::Le, params[0], params[1])]);
        let params = self.b.enter(&types);
        let most = self.step_count() * (1 + i64::from(self.wraps())) - 1;
        let steps = [params[0], params[1]].map(|step| self.limited(step, most));
        let totals = self.sweep(steps, &params[2..], terms);
        let needs_more = self.needs_more(floor, &totals);
        let rest = [self.integer(BinaryOp::Add, params[1], 1), self.b.select(needs_more, end, params[1])];
        let body = self.b.leave(rest.into_iter().chain(totals).collect());
        self.b.emit(OpKind::While, &carries, vec![condition, body], &types)[2..].into()
    }

    /// This changes nothing, but shows that the loads need no guards.
    fn limited(&mut self, step: Value, most: i64) -> Value {
        let step = self.integer(BinaryOp::Maximum, step, 0);
        self.integer(BinaryOp::Minimum, step, most)
    }

    /// Whether scores outside the band may matter to some row: its maximum is too low, or a guard has passed nothing.
    fn needs_more(&mut self, floor: Value, totals: &[Value]) -> Value {
        let (kept, rows) = (self.sides()[0], [self.tile[0]]);
        let floor = self.b.broadcast(floor, &[], &rows);
        let mut is_clear = self.b.compare(Direction::Gt, totals[0], floor);
        for &count in &totals[self.pass.sinks.len()..] {
            [is_clear] = self.b.formula([is_clear, count], |[is_clear, count]| [is_clear & count.gt(0.0)]);
        }
        if !kept.size.is_multiple_of(rows[0]) {
            let operands =
                [is_clear, self.b.iota(DType::I32, &rows, 0), self.b.broadcast(self.starts[&kept.number], &[], &rows)];
            [is_clear] =
                self.b.formula(operands, |[is_clear, row, start]| [is_clear | (row + start).ge(kept.size as i64)]);
        }
        let is_open = self.b.unary(UnaryOp::Not, is_clear);
        self.b.any(is_open)
    }

    /// The first and the last step that meet the band.
    fn steps(&mut self, start: Value) -> [Value; 2] {
        let ([low, high], [kept, along]) = (self.pass.band, self.sides());
        let [low, high] = if self.pass.along == 1 { [low, high] } else { [-high, -low] };
        let last = along.size as i64 - 1;
        let ends = [(low, low + kept.size as i64 <= 1, 0), (high + self.tile[0] as i64 - 1, high >= last, last)];
        ends.map(|(offset, is_open, end)| {
            let moved =
                if is_open { self.b.full_like(start, end as f64) } else { self.integer(BinaryOp::Add, start, offset) };
            let steps = [(BinaryOp::Maximum, 0), (BinaryOp::Minimum, last), (BinaryOp::Divide, self.tile[1] as i64)];
            steps.into_iter().fold(moved, |x, (op, constant)| self.integer(op, x, constant))
        })
    }

    fn step(&mut self, number: Value, totals: &[Value], terms: &[Term]) -> Values {
        let (plan, along) = (self.plan, self.sides()[1]);
        let number = match self.wraps() {
            true => self.integer(BinaryOp::Remainder, number, self.step_count()),
            false => self.limited(number, self.step_count() - 1),
        };
        let start = self.integer(BinaryOp::Multiply, number, self.tile[1] as i64);
        self.starts.insert(along.number, start);
        // Matmuls come first, so that they can run together.
        for &term in terms.iter().filter(|&&term| matches!(plan.family.terms[term].form, Form::Matmul(_))) {
            self.term(term);
        }
        let (mut next, mut decay, mut tiles) = (Values::new(), None, vec![]);
        let mut sinks = self.pass.sinks.iter().zip(totals).peekable();
        while let Some((&number, &total)) = sinks.next() {
            let sink = &plan.family.sinks[number];
            let tile = tiles.pop().unwrap_or_else(|| self.addends(number, total));
            // The last matmuls too run together.
            if let (Combines::Matmul(..), Some(&(&number, &total)), true) = (sink.combines, sinks.peek(), self.branches)
            {
                tiles.push(self.addends(number, total));
            }
            let part = match sink.combines {
                Combines::Matmul(array, precision) => {
                    let factor = self.factor(array);
                    let tile = self.b.convert(tile, self.b.dtype(factor));
                    self.dot([tile, factor], 0, (precision, false), self.b.dtype(total))
                }
                combines => combine(self.b, tile, &[1], combines),
            };
            let earlier = decay.map_or(total, |decay| {
                let decay = self.b.convert(decay, self.b.dtype(total));
                let decay = self.b.broadcast(decay, &[0], &self.b.shape(total));
                self.b.binary(BinaryOp::Multiply, total, decay)
            });
            let combined = self.b.binary(combiner(sink.combines).0, earlier, part);
            if self.pass.rescales && decay.is_none() {
                // While a row has been masked altogether, any finite number serves as its maximum.
                let (lowest, zero) = (self.b.full_like(total, f64::NEG_INFINITY), self.b.full_like(total, 0.0));
                let is_empty = self.b.compare(Direction::Eq, combined, lowest);
                let peak = self.b.select(is_empty, zero, combined);
                let fall = self.b.binary(BinaryOp::Subtract, total, peak);
                (self.peak, decay) = (Some(peak), Some(self.exp(fall, 0)));
            }
            next.push(combined);
        }
        for (guard, &count) in self.pass.guards.iter().zip(&totals[self.pass.sinks.len()..]) {
            let tile = self.product(guard, 0, DType::F32);
            let tile = self.without_overhang(tile, Combines::Sum);
            let part = combine(self.b, tile, &[1], Combines::Sum);
            next.push(self.b.binary(BinaryOp::Add, count, part));
        }
        next
    }

    /// What a step adds to a sink's total.
    fn addends(&mut self, sink: usize, total: Value) -> Value {
        let tile = self.product(&self.plan.ways[sink].inner, self.plan.headroom(sink), self.b.dtype(total));
        self.without_overhang(tile, self.plan.family.sinks[sink].combines)
    }

    /// A tile whose columns past the end have no effect.
    fn without_overhang(&mut self, tile: Value, combines: Combines) -> Value {
        let along = self.sides()[1];
        if along.size.is_multiple_of(self.tile[1]) {
            return tile;
        }
        let (last, filling) = (along.size as i64 - self.tile[1] as i64, combiner(combines).1);
        let [is_cut] = self.b.formula([self.starts[&along.number]], |[start]| [start.gt(last)]);
        self.masked(is_cut, &|_| tile, &|this, tile| {
            let operands = [this.position(along, DType::I32), tile];
            this.b.formula(operands, |[column, tile]| [column.lt(along.size as i64).select(tile, filling)])[0]
        })
    }

    /// The tile that `whole` makes, with a `mask` if it `is_cut`. Each branch makes it, which saves moving it.
    fn masked(
        &mut self,
        is_cut: Value,
        whole: &dyn Fn(&mut Self) -> Value,
        mask: &dyn Fn(&mut Self, Value) -> Value,
    ) -> Value {
        if !self.branches {
            let tile = whole(self);
            return mask(self, tile);
        }
        let (index, mut types) = (self.b.convert(is_cut, DType::I32), vec![]);
        let branches = [false, true].map(|is_cut| {
            let made = self.made.clone();
            self.b.enter(&[]);
            let tile = whole(self);
            let tile = if is_cut { mask(self, tile) } else { tile };
            (self.made, types) = (made, vec![self.b.ty(tile).clone()]);
            self.b.leave(smallvec![tile])
        });
        self.b.emit(OpKind::Case, &[index], branches.into(), &types)[0]
    }

    /// A select, whose condition may be the same all over the band. `choice` makes the tile for either outcome.
    fn select(&mut self, condition: Term, choice: &dyn Fn(&mut Self, bool) -> Value) -> Value {
        let select = |this: &mut Self, holds: bool, tile: Value| {
            let (condition, other) = (this.term(condition), choice(this, !holds));
            if holds { this.b.select(condition, tile, other) } else { this.b.select(condition, other, tile) }
        };
        let (family, band) = (&self.plan.family, self.pass.band);
        let Some(holds) = band::truth(family, condition, band) else {
            let tile = choice(self, true);
            return select(self, true, tile);
        };
        let [queries, keys] = [0, 1].map(|side| self.tile[usize::from(side == self.pass.along)] as i64);
        let (starts, whole) = (family.sides.map(|side| self.starts[&side.number]), band::whole(family));
        let low = if band[0] == whole[0] { i32::MIN.into() } else { band[0] + queries - 1 };
        let high = if band[1] == whole[1] { i32::MAX.into() } else { band[1] - keys + 1 };
        let [is_cut] = self.b.formula(starts, |[query, key]| [(key - query).lt(low) | (key - query).gt(high)]);
        self.masked(is_cut, &|this| choice(this, holds), &|this, tile| select(this, holds, tile))
    }

    /// The exponential, divided by 2 to the power of `headroom`.
    fn exp(&mut self, x: Value, headroom: u32) -> Value {
        let shift = -f64::from(headroom);
        self.b.formula([x], |[x]| {
            [match x.dtype() {
                DType::F64 => x.unary(UnaryOp::Exp) * shift.exp2(),
                _ => x.fma(LOG2_E, shift).unary(UnaryOp::FlushedExp2),
            }]
        })[0]
    }

    /// A product that is rounded here: no later rewrite fuses an `Fma` into a sum.
    fn rounded_product(&mut self, x: Value, y: Value) -> Value {
        self.b.formula([x, y], |[x, y]| [x.fma(y, -0.0)])[0]
    }

    /// Each `If` applies to the product of the factors before it.
    fn product(&mut self, factors: &[Factor], headroom: u32, dtype: DType) -> Value {
        let zero = self.b.splat(ArrayType::new(dtype, &self.tile), 0);
        let one = self.b.full_like(zero, 1.0);
        factors.iter().fold(one, |product, &factor| {
            if let Factor::If(condition, holds) = factor {
                return self.select(condition, &|_, outcome| if outcome == holds { product } else { zero });
            }
            let x = if self.plan.peak_in(factor) == Some(self.pass.sinks[0]) {
                let distance = self.term(self.plan.family.terms[factor.term()].operands[0]);
                self.exp(distance, headroom)
            } else {
                self.term(factor.term())
            };
            let x = self.b.convert(x, dtype);
            match factor {
                Factor::Over(_) => self.b.binary(BinaryOp::Divide, product, x),
                _ if product == one => x,
                _ => self.b.binary(BinaryOp::Multiply, product, x),
            }
        })
    }

    /// Contracts the columns of the first with a dimension of the second.
    fn dot(
        &mut self,
        factors: [Value; 2],
        dim: usize,
        (precision, repeatable): (Precision, bool),
        dtype: DType,
    ) -> Value {
        let dims =
            DotDims { batch: Default::default(), contracting: [smallvec![1], smallvec![dim]], precision, repeatable };
        let ty = ArrayType::new(dtype, &[self.tile[0], self.b.ty(factors[1]).shape[1 - dim]]);
        self.b.op(OpKind::Dot(Box::new(dims)), &factors, ty)
    }

    fn position(&mut self, side: Axis, dtype: DType) -> Value {
        let (dim, tile) = (usize::from(side == self.sides()[1]), self.tile);
        let (within, start) =
            (self.b.iota(DType::I32, &tile, dim), self.b.broadcast(self.starts[&side.number], &[], &tile));
        let position = self.b.binary(BinaryOp::Add, within, start);
        self.b.convert(position, dtype)
    }

    /// A comparison of positions, as one of the columns of the tile with a limit for each row. The columns are then the
    /// same in every step, and need neither registers nor shared memory.
    fn compare_positions(&mut self, direction: Direction, [slope, at]: [i64; 2]) -> Value {
        let ([kept, along], tile) = (self.sides(), self.tile);
        let slope = if self.pass.along == 1 { slope } else { -slope };
        let shift = self.b.binary(BinaryOp::Subtract, self.starts[&kept.number], self.starts[&along.number]);
        let shift = self.integer(BinaryOp::Add, shift, -slope * at);
        let (shift, [rows, columns]) =
            (self.b.broadcast(shift, &[], &tile), [0, 1].map(|dim| self.b.iota(DType::I32, &tile, dim)));
        let limits = self.b.binary(BinaryOp::Add, rows, shift);
        self.b.compare(if slope > 0 { direction } else { direction.swapped() }, columns, limits)
    }

    /// The present tile of a term.
    fn term(&mut self, term: Term) -> Value {
        if let Some(&value) = self.made.get(&term) {
            return value;
        }
        let (terms, rounding, tile) = (&self.plan.family.terms, &self.plan.rounding, self.tile);
        let (node, dtype) = (&terms[term], carried(terms[term].dtype));
        let (is_pinned, is_as_written) =
            (rounding.pinned.contains(&term) && dtype.is_float(), rounding.is_as_written(term));
        let value = match (&node.form, &node.operands[..]) {
            (&Form::Splat(bits), _) => self.b.splat(ArrayType::new(node.dtype, &tile), bits),
            (&Form::Iota(side), _) => self.position(side, node.dtype),
            _ if let Some(array) = self.arrays.get(&term) => self.spread(array),
            (Form::Array(..) | Form::Peak(_), _) => {
                self.b.broadcast(self.peak.expect("the maximum comes first"), &[0], &tile)
            }
            // Vectors then run along the columns, and each lane adds the terms of its own score.
            (&Form::Matmul(precision), both) if self.is_simd => {
                let (left, right) = (self.factor(both[1 - self.pass.along]), &self.arrays[&both[self.pass.along]]);
                let turned: Vec<Axis> = self.own_axes(right).into_iter().rev().collect();
                let right = self.load(right, &turned);
                self.dot([left, right], 0, (precision, is_pinned), dtype)
            }
            (&Form::Matmul(precision), both) => {
                let factors = [1 - self.pass.along, self.pass.along].map(|side| self.factor(both[side]));
                self.dot(factors, 1, (precision, is_pinned), dtype)
            }
            (&Form::Elementwise(OpKind::Compare { direction, .. }), _)
                if let Some(difference) = band::difference(&self.plan.family, term) =>
            {
                self.compare_positions(direction, difference)
            }
            (Form::Elementwise(OpKind::Unary(UnaryOp::Exp)), &[x]) => {
                let x = self.term(x);
                self.exp(x, 0)
            }
            (Form::Elementwise(OpKind::Binary(BinaryOp::Divide)), &[x, y])
                if let Some(inverse) = self.inverses.get(&y).filter(|_| !is_as_written) =>
            {
                let (x, inverse) = (self.term(x), self.spread(inverse));
                if is_pinned { self.rounded_product(x, inverse) } else { self.b.binary(BinaryOp::Multiply, x, inverse) }
            }
            (Form::Elementwise(OpKind::Binary(BinaryOp::Multiply)), &[x, y]) if is_pinned => {
                let (x, y) = (self.term(x), self.term(y));
                self.rounded_product(x, y)
            }
            (Form::Elementwise(OpKind::Select), &[condition, x, y]) => {
                let is_computed = |choice: &&Term| matches!(terms[**choice].form, Form::Elementwise(_));
                [x, y]
                    .iter()
                    .filter(is_computed)
                    .flat_map(|&choice| &terms[choice].operands)
                    .for_each(|&operand| _ = self.term(operand));
                self.select(condition, &|this, holds| this.term(if holds { x } else { y }))
            }
            (Form::Elementwise(kind), operands) => {
                // A comparison rounds too, or no score would equal a maximum that was stored.
                let is_arithmetic = !matches!(
                    kind,
                    OpKind::Bitcast
                        | OpKind::Compare { .. }
                        | OpKind::ReducePrecision { .. }
                        | OpKind::Binary(BinaryOp::NextAfter)
                );
                let mut operand = |&operand: &Term| {
                    let x = self.term(operand);
                    if is_arithmetic { x } else { self.b.convert(x, terms[operand].dtype) }
                };
                let operands: Values = operands.iter().map(&mut operand).collect();
                self.b.elementwise(
                    kind.clone(),
                    &operands,
                    if is_arithmetic && *kind != OpKind::Convert { dtype } else { node.dtype },
                )
            }
        };
        let value = if is_as_written { self.b.convert(value, node.dtype) } else { value };
        let value = self.b.convert(value, dtype);
        self.made.insert(term, value);
        value
    }

    /// The present tile of an array without a feature.
    fn spread(&mut self, array: &Plain) -> Value {
        let dims: Vec<usize> = (0..2).filter(|&dim| array.axes.contains(&self.sides()[dim])).collect();
        let own: Vec<Axis> = dims.iter().map(|&dim| self.sides()[dim]).collect();
        let (part, tile) = (self.load(array, &own), self.tile);
        self.b.broadcast(part, &dims, &tile)
    }

    /// The present tile of an array with a feature, which is its columns.
    fn factor(&mut self, term: Term) -> Value {
        let array = &self.arrays[&term];
        self.made.get(&term).copied().unwrap_or_else(|| self.load(array, &self.own_axes(array)))
    }

    fn own_axes(&self, array: &Plain) -> Vec<Axis> {
        let sides = array.axes.iter().filter(|axis| self.sides().contains(axis));
        sides.chain(array.axes.iter().filter(|axis| axis.number == FEATURE)).copied().collect()
    }

    /// The place and the operands of an access to a tile that has these axes, apart from its elements. And the tile's
    /// shape.
    fn access(&mut self, array: &Plain, own: &[Axis]) -> (Box<Place>, Values, Vec<usize>) {
        let sides = self.sides();
        let length = |axis: &Axis| sides.iter().position(|side| side == axis).map_or(axis.size, |side| self.tile[side]);
        let (shape, mut place): (Vec<usize>, _) = (own.iter().map(length).collect(), Place::default());
        let mut operands: Values = smallvec![array.value, self.b.splat(ArrayType::new(DType::Bool, &shape), 1)];
        for (dim, axis) in array.axes.iter().enumerate() {
            let along = own.iter().position(|other| other == axis);
            place.along.push(along.unwrap_or(0));
            place.steps.push(along.is_some().into());
            place.overhang.extend(along.filter(|&along| !axis.size.is_multiple_of(shape[along])).map(|_| dim));
            operands.push(
                self.starts
                    .get(&axis.number)
                    .copied()
                    .unwrap_or_else(|| self.b.splat(ArrayType::scalar(DType::I32), 0)),
            );
        }
        (Box::new(place), operands, shape)
    }

    fn load(&mut self, array: &Plain, own: &[Axis]) -> Value {
        let (place, mut operands, shape) = self.access(array, own);
        let ty = ArrayType::new(self.b.dtype(array.value), &shape);
        operands.insert(2, self.b.splat(ty.clone(), 0));
        self.b.op(OpKind::Load(place), &operands, ty)
    }

    pub fn store(&mut self, array: &Plain, tile: Value) -> Value {
        let (place, mut operands, _) = self.access(array, &self.own_axes(array));
        operands.insert(2, self.b.convert(tile, self.b.dtype(array.value)));
        self.b.op(OpKind::Store(place), &operands, self.b.ty(array.value).clone())
    }
}
