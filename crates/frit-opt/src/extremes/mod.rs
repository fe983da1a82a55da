//! Computes a saved maximum or minimum again, where it meets a second copy of the array that it was taken from.
//!
//! `jax.checkpoint` may save `m = max(x)`, and compute `x` again behind a barrier or in the backward loop. The copies
//! are fused with different neighbours, so their sums may run in different orders, and then `x == m` finds nothing and
//! `exp(x - m)` can overflow. A reduction of the second copy is the same value, and agrees with that copy to the bit.

mod copies;

use frit_ir::{Op, OpKind, Program, Value, Values};
use frit_types::{BinaryOp, UnaryOp};
use rustc_hash::FxHashMap;

use self::copies::Copies;
use crate::rewrite::{Rewriter, rewrite};
use crate::survey::{Survey, any_op, is_extreme, is_rearrangement};

pub(crate) fn recompute_extremes(program: Program) -> Program {
    let has_copies = any_op(&program.body, |op| matches!(op.kind, OpKind::Barrier | OpKind::DynamicSlice));
    if !has_copies || !any_op(&program.body, is_extreme) {
        return program;
    }
    let (survey, mut meetings) = (Survey::of(&program), FxHashMap::default());
    program.body.walk(&mut |op| {
        if matches!(op.kind, OpKind::Compare { .. } | OpKind::Binary(BinaryOp::Add | BinaryOp::Subtract)) {
            let found = [0, 1].into_iter().find_map(|side| Meeting::of(&survey, op, side));
            meetings.extend(found.map(|meeting| (op.results[0], meeting)));
        }
    });
    if meetings.is_empty() {
        return program;
    }
    rewrite(&program, &|rewriter, op| Some(meetings.get(op.results.first()?)?.write(rewriter, &survey, op)))
}

/// One operand of an op is a saved extreme, and the other comes from a copy of what was reduced.
struct Meeting<'p> {
    side: usize,
    copy: Value,
    /// The ops that lead from that operand back to the first copy. One of them is the reduction.
    steps: Vec<&'p Op>,
}

impl<'p> Meeting<'p> {
    fn of(survey: &'p Survey<'p>, op: &Op, side: usize) -> Option<Self> {
        let (mut copies, mut steps) = (Copies::new(survey), vec![]);
        let mut step = survey.definition(copies.source(op.operands[side]))?;
        while is_step(&step.kind) {
            steps.push(step);
            step = survey.definition(copies.source(step.operands[0]))?;
        }
        if !is_extreme(step) || survey.splat(step.operands[1]).is_none() || !copies.has_crossed() {
            return None;
        }
        let leading_to = |value: Value| survey.definition(value).filter(|op| is_step(&op.kind));
        loop {
            steps.push(step);
            let first = step.operands[0];
            let mut others =
                std::iter::successors(Some(op.operands[1 - side]), |&value| Some(leading_to(value)?.operands[0]));
            if let Some(copy) = others.find(|&other| copies.are_same(other, first)) {
                // What was saved beside its extreme has kept its bits.
                return (copies.source(copy) != copies.source(first)).then_some(Self { side, copy, steps });
            }
            step = leading_to(first)?;
        }
    }

    fn write(&self, rewriter: &mut Rewriter, survey: &Survey, op: &Op) -> Values {
        let extreme = self.steps.iter().rev().fold(rewriter.value(self.copy), |value, step| {
            let mut operands = vec![rewriter.b.reshape(value, &survey.types[step.operands[0]].shape)];
            if let Some((&initial, (_, bits))) =
                step.operands.get(1).and_then(|initial| Some((initial, survey.splat(*initial)?)))
            {
                operands.push(rewriter.b.splat(survey.types[initial].clone(), bits));
            }
            let regions = step.regions.iter().map(|combiner| rewriter.region(combiner)).collect();
            rewriter.b.emit(step.kind.clone(), &operands, regions, &rewriter.types(&step.results))[0]
        });
        let mut operands = rewriter.values(&op.operands);
        operands[self.side] = rewriter.b.reshape(extreme, &survey.types[op.operands[self.side]].shape);
        rewriter.b.emit(op.kind.clone(), &operands, vec![], &rewriter.types(&op.results))
    }
}

/// What may lie between a copy, its reduction, and the op where the two meet.
fn is_step(kind: &OpKind) -> bool {
    is_rearrangement(kind)
        || matches!(kind, OpKind::Convert | OpKind::ReducePrecision { .. } | OpKind::Unary(UnaryOp::Negate))
}
