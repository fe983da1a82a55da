//! Branches and loops. One whose lanes may disagree runs under a mask.

use std::mem;

use frit_kernel::{Binary, Reg, Stmt, Ty, Unary};
use frit_types::Direction;
use smallvec::smallvec;

use super::Emitter;
use crate::lanes::LaneSet;
use crate::vector::{Edge, I32, MASK, Op, Value};

/// The lanes that run the code being emitted.
pub struct Mask {
    pub possible: LaneSet,
    /// The active lanes, one bit each, unless they are always the possible ones.
    pub bits: Option<Value>,
    /// The same as a vector.
    pub vector: Option<Value>,
    /// How many masks enclose the code, this one included.
    pub depth: usize,
}

impl Emitter<'_> {
    pub fn active_bits(&mut self) -> Value {
        self.mask.bits.unwrap_or_else(|| self.b.constant(I32, self.mask.possible.0.into()))
    }

    pub fn active_vector(&mut self) -> Value {
        let possible = self.mask.possible;
        self.mask.vector.unwrap_or_else(|| self.b.lanes(Ty::Pred, |lane| possible.contains(lane).into()))
    }

    pub fn uniform_branch(&mut self, condition: Reg, then: &[Stmt], otherwise: &[Stmt]) {
        let (condition, join) = (self.scalar(condition), self.join([then, otherwise]));
        let (skip, second) = (self.edge(&join), (!otherwise.is_empty()).then(|| self.b.block()));
        self.b.require(condition, true, second.map_or_else(|| skip.clone(), Edge::from));
        self.statements(then);
        if let Some(second) = second {
            let edge = self.edge(&join);
            self.b.jump(edge);
            self.b.enter(second);
            self.restore(&join, &skip.args);
            self.statements(otherwise);
        }
        self.arrive(&join, None);
    }

    pub fn uniform_loop(&mut self, head: &[Stmt], condition: Reg, body: &[Stmt], iterations: usize) {
        let (top, done) = (self.join([head, body]), self.b.block());
        self.arrive(&top, None);
        self.b.expect_iterations(iterations);
        self.statements(head);
        let (condition, last) = (self.scalar(condition), self.edge(&top));
        // Cranelift lays a loop's body out after its head only if the exit is the branch's first target.
        let is_over = self.unary(Unary::Not, condition);
        self.b.require(is_over, false, done);
        self.statements(body);
        let back = self.edge(&top);
        self.b.jump(back);
        self.b.enter(done);
        self.restore(&top, &last.args);
    }

    /// Runs `stmts` in those active lanes where `condition` is `wanted`.
    pub fn masked_arm(&mut self, condition: Reg, wanted: bool, stmts: &[Stmt]) {
        let possible = self.analysis.narrow(self.mask.possible, condition, wanted);
        if stmts.is_empty() || possible == LaneSet::EMPTY {
            return;
        }
        let done = self.join([stmts, &[]]);
        let active = if self.analysis.lanes(condition).is_some() && self.mask.bits.is_none() {
            None
        } else if self.forms[condition].guard.is_some() {
            let none = self.edge(&done);
            let bits = self.guessed_bits(condition, wanted, none);
            Some((bits, self.b.push(Op::Mask(bits), MASK)))
        } else {
            let (predicate, none) = (self.vector(condition), self.edge(&done));
            let predicate = self.polarise(predicate, wanted);
            Some(self.restrict(predicate, none))
        };
        // Some lane is active here, so a lane that alone is possible is that one.
        let (bits, vector) = active.filter(|_| possible.solo().is_none()).unzip();
        let depth = self.mask.depth + 1;
        let outer = mem::replace(&mut self.mask, Mask { possible, bits, vector, depth });
        self.statements(stmts);
        self.mask = outer;
        self.arrive(&done, None);
    }

    /// The active lanes where a condition that is guessed to be uniform is `wanted`. Leaves by `none` without any.
    fn guessed_bits(&mut self, condition: Reg, wanted: bool, none: Edge) -> Value {
        let (slow, arm, active) = (self.b.cold_block(), self.b.block(), self.active_bits());
        let (guard, scalar) = (self.forms[condition].guard.expect("the condition is a guess"), self.scalar(condition));
        self.b.require(guard, true, slow);
        // Were this edge to lead straight out, the moves on it would be laid out in the fast path's way.
        let skip = self.b.cold_block();
        self.b.require(scalar, wanted, skip);
        self.b.jump(Edge { to: arm, args: smallvec![active] });
        self.b.enter(skip);
        self.b.jump(none.clone());

        self.b.enter(slow);
        let predicate = self.cold_vector(condition);
        let predicate = self.polarise(predicate, wanted);
        let bits = self.b.bits(predicate);
        let bits = self.b.binary(Binary::And, bits, active);
        let is_any = self.b.compare_imm(Direction::Ne, false, bits, 0);
        self.b.branch(is_any, Edge { to: arm, args: smallvec![bits] }, none);
        self.b.enter(arm);
        self.b.param(I32)
    }

    pub fn masked_loop(&mut self, head: &[Stmt], condition: Reg, body: &[Stmt], iterations: usize) {
        let Mask { possible, depth, .. } = self.mask;
        let (top, done, entering) = (self.join([head, body]), self.b.block(), self.active_vector());
        let vector = self.arrive(&top, Some(entering));
        self.b.expect_iterations(iterations);
        let bits = vector.map(|vector| self.b.bits(vector));
        let outer = mem::replace(&mut self.mask, Mask { possible, bits, vector, depth: depth + 1 });
        self.statements(head);
        let (predicate, last) = (self.vector(condition), self.edge(&top));
        let (bits, vector) = self.restrict(predicate, done.into());
        (self.mask.bits, self.mask.vector) = (Some(bits), Some(vector));
        self.statements(body);
        let mut back = self.edge(&top);
        back.args.push(vector);
        self.b.jump(back);
        self.mask = outer;
        self.b.enter(done);
        self.restore(&top, &last.args);
    }

    /// The active lanes where a predicate holds, as bits and as a vector. Leaves by `none` without any.
    fn restrict(&mut self, mut predicate: Value, none: Edge) -> (Value, Value) {
        if self.mask.depth > 0 {
            let active = self.active_vector();
            predicate = self.b.binary(Binary::And, predicate, active);
        }
        let bits = self.b.bits(predicate);
        let is_any = self.b.compare_imm(Direction::Ne, false, bits, 0);
        self.b.require(is_any, true, none);
        (bits, predicate)
    }

    fn polarise(&mut self, predicate: Value, wanted: bool) -> Value {
        if wanted { predicate } else { self.unary(Unary::Not, predicate) }
    }
}
