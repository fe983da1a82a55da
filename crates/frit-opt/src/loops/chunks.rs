//! Runs a counted loop in chunks, and stops between two of them if a flag is up. See [`super::exits`].
//!
//! The ops are written directly. The builder would undo what the last passes have done to the loop and its stacks.

use frit_ir::{Counter, Literal, Op, OpKind, Region, Value, Values};
use frit_types::{ArrayType, BinaryOp, DType, Direction, Loc, UnaryOp};
use rustc_hash::FxHashMap;
use smallvec::smallvec;

use crate::survey::Types;

pub(super) struct Chunks {
    pub counter: Counter,
    /// The iterations in a chunk.
    pub length: u64,
    /// The carries of which one true element ends the loop.
    pub flags: Vec<usize>,
}

/// `plans` are found by the first result of their loop.
pub(super) fn rewrite(region: &mut Region, types: &mut Types, plans: &FxHashMap<Value, Chunks>) {
    for mut op in std::mem::take(&mut region.ops) {
        op.regions.iter_mut().for_each(|inner| rewrite(inner, types, plans));
        match op.results.first().and_then(|first| plans.get(first)) {
            Some(plan) => Writer { types, loc: op.loc, ops: &mut region.ops }.in_chunks(op, plan),
            None => region.ops.push(op),
        }
    }
}

struct Writer<'a> {
    types: &'a mut Types,
    loc: Loc,
    ops: &'a mut Vec<Op>,
}

impl Writer<'_> {
    fn in_chunks(&mut self, mut op: Op, Chunks { counter, length, flags }: &Chunks) {
        let (body, rest) = (op.regions.remove(1), counter.iterations % length);
        let remainder = (rest > 0).then(|| self.copy(&body));
        let end = counter.start + counter.step * i128::from(counter.iterations - rest);
        let condition = self.region(&op.results, |w, carries| {
            let end = w.constant(w.types[carries[counter.carry]].dtype, end as u64);
            let goes_on = w.compare(Direction::Ne, carries[counter.carry], end);
            smallvec![flags.iter().fold(goes_on, |goes_on, &flag| {
                let is_up = w.any(carries[flag]);
                let is_down = w.scalar(OpKind::Unary(UnaryOp::Not), &[is_up], DType::Bool);
                w.binary(BinaryOp::And, goes_on, is_down)
            })]
        });
        let chunk = self.region(&op.results, |w, carries| {
            let next = w.like(carries);
            w.chunk(body, counter, *length, carries, &next);
            next
        });
        let results = if rest > 0 { self.like(&op.results) } else { op.results.clone() };
        self.push(OpKind::While, &op.operands, &results, vec![condition, chunk]);
        if let Some(body) = remainder {
            self.chunk(body, counter, rest, &results, &op.results);
        }
    }

    /// A counted loop of some iterations of the body. The old counter follows from the iteration, so that its step
    /// stays known.
    fn chunk(&mut self, mut body: Region, counter: &Counter, iterations: u64, initial: &[Value], results: &[Value]) {
        let (first, dtype) = (initial[counter.carry], self.types[initial[counter.carry]].dtype);
        let initial = [&[self.constant(DType::I32, 0)], initial].concat();
        let condition = self.region(&initial, |w, carries| {
            let limit = w.constant(DType::I32, iterations);
            smallvec![w.compare(Direction::Lt, carries[0], limit)]
        });
        let [iteration, last, unused] = [initial[0], initial[0], first].map(|value| self.like(&[value])[0]);
        let (old, mut ops) = (std::mem::replace(&mut body.params[counter.carry], unused), Vec::new());
        let mut w = Writer { types: self.types, loc: self.loc, ops: &mut ops };
        let (number, step) = (w.scalar(OpKind::Convert, &[iteration], dtype), w.constant(dtype, counter.step as u64));
        let (advance, one) = (w.binary(BinaryOp::Multiply, number, step), w.constant(DType::I32, 1));
        w.push(OpKind::Binary(BinaryOp::Add), &[first, advance], &[old], Vec::new());
        body.results.insert(0, w.binary(BinaryOp::Add, iteration, one));
        body.params.insert(0, iteration);
        body.ops.splice(..0, ops);
        self.push(OpKind::While, &initial, &[&[last], results].concat(), vec![condition, body]);
    }

    /// The same region with values of its own.
    fn copy(&mut self, region: &Region) -> Region {
        let mut own = region.params.clone();
        region
            .walk(&mut |op| own.extend(op.regions.iter().flat_map(|inner| &inner.params).chain(&op.results).copied()));
        let copies: FxHashMap<Value, Value> = own.iter().copied().zip(self.like(&own)).collect();
        let rename = |values: &mut Values| values.iter_mut().for_each(|old| *old = *copies.get(old).unwrap_or(old));
        let edges = |region: &mut Region| [&mut region.params, &mut region.results].into_iter().for_each(rename);
        let mut copy = region.clone();
        edges(&mut copy);
        copy.walk_mut(&mut |op| {
            [&mut op.operands, &mut op.results].into_iter().for_each(rename);
            op.regions.iter_mut().for_each(edges);
        });
        copy
    }

    /// A region whose parameters have the types of some values.
    fn region(&mut self, like: &[Value], build: impl FnOnce(&mut Writer, &[Value]) -> Values) -> Region {
        let (params, mut ops) = (self.like(like), Vec::new());
        let results = build(&mut Writer { types: self.types, loc: self.loc, ops: &mut ops }, &params);
        Region { params, ops, results }
    }

    fn any(&mut self, flags: Value) -> Value {
        let rank @ 1.. = self.types[flags].rank() else { return flags };
        let none = self.constant(DType::Bool, 0);
        let or = self.region(&[none, none], |w, both| smallvec![w.binary(BinaryOp::Or, both[0], both[1])]);
        let any = self.like(&[none]);
        self.push(OpKind::Reduce { dims: (0..rank).collect() }, &[flags, none], &any, vec![or]);
        any[0]
    }

    fn constant(&mut self, dtype: DType, bits: u64) -> Value {
        self.scalar(OpKind::Constant(Literal::from_bits(dtype, [bits])), &[], dtype)
    }

    fn compare(&mut self, direction: Direction, a: Value, b: Value) -> Value {
        self.scalar(OpKind::Compare { direction, total: false }, &[a, b], DType::Bool)
    }

    fn binary(&mut self, op: BinaryOp, a: Value, b: Value) -> Value {
        self.scalar(OpKind::Binary(op), &[a, b], self.types[a].dtype)
    }

    fn scalar(&mut self, kind: OpKind, operands: &[Value], dtype: DType) -> Value {
        let result = self.types.push(ArrayType::scalar(dtype));
        self.push(kind, operands, &[result], Vec::new());
        result
    }

    fn like(&mut self, values: &[Value]) -> Values {
        values.iter().map(|&value| self.types.push(self.types[value].clone())).collect()
    }

    fn push(&mut self, kind: OpKind, operands: &[Value], results: &[Value], regions: Vec<Region>) {
        self.ops.push(Op { kind, operands: operands.into(), results: results.into(), regions, loc: self.loc });
    }
}
