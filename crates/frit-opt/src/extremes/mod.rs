//! Computes a saved maximum, minimum or `logsumexp` again, where it meets a second copy of the array that it was taken
//! from.
//!
//! `jax.checkpoint` may save `m = max(x)`, and compute `x` again behind a barrier or in the backward loop. The copies
//! are fused with different neighbours, so their sums may run in different orders, and then `x == m` finds nothing and
//! `exp(x - m)` can overflow. A reduction of the second copy is the same value, and agrees with that copy to the bit.
//! Where the copies cannot be shown to be such, [`pin`] gives them the same bits.

mod copies;
mod pin;
mod twins;

use frit_ir::{Op, OpKind, Program, Value, Values};
use frit_types::{BinaryOp, UnaryOp};
use rustc_hash::FxHashMap;

use self::copies::Copies;
pub(crate) use self::pin::pin_copies;
use crate::rewrite::{Rewriter, rewrite};
use crate::survey::{Survey, any_op, is_extreme, is_rearrangement, simple_combiner};

/// The most ops that are run again: about three times as many as in a `logsumexp`.
const MAX_OPS: usize = 48;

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

/// One operand of an op follows from a saved extreme, and the other from a copy of what was reduced.
struct Meeting<'p> {
    side: usize,
    /// How that operand is made of the first copy, each value after those that it needs.
    recipe: Vec<(Value, Source<'p>)>,
}

enum Source<'p> {
    Splat(u64),
    /// The first copy, and here is the second.
    Copy(Value),
    /// With the positions of its operands in the recipe.
    Op(&'p Op, Vec<usize>),
}

impl<'p> Meeting<'p> {
    fn of(survey: &'p Survey<'p>, op: &Op, side: usize) -> Option<Self> {
        let leading_to = |value: Value| survey.definition(value).filter(|op| is_step(&op.kind));
        let others = std::iter::successors(Some(op.operands[1 - side]), |&value| Some(leading_to(value)?.operands[0]));
        let mut finder = Finder { survey, copies: Copies::new(survey), others: vec![], recipe: vec![], left: MAX_OPS };
        let saved = op.operands[side];
        if !finder.reaches_extreme(saved, survey.types[saved].elements()) || !finder.copies.has_crossed() {
            return None;
        }
        (finder.others, finder.left) = (others.collect(), MAX_OPS);
        finder.add(saved)?;
        let has = |test: fn(&Source) -> bool| finder.recipe.iter().any(|(_, source)| test(source));
        let is_of_copy = has(|source| matches!(source, Source::Copy(_)))
            && has(|source| matches!(source, Source::Op(op, _) if is_extreme(op)));
        is_of_copy.then_some(Self { side, recipe: finder.recipe })
    }

    fn write(&self, rewriter: &mut Rewriter, survey: &Survey, op: &Op) -> Values {
        let mut made: Vec<Value> = vec![];
        for (value, source) in &self.recipe {
            let new = match source {
                &Source::Splat(bits) => rewriter.b.splat(survey.types[*value].clone(), bits),
                &Source::Copy(copy) => rewriter.value(copy),
                Source::Op(step, positions) => {
                    let shaped = |(&old, &k): (&Value, &usize)| rewriter.b.reshape(made[k], &survey.types[old].shape);
                    let operands: Values = step.operands.iter().zip(positions).map(shaped).collect();
                    let regions = step.regions.iter().map(|combiner| rewriter.region(combiner)).collect();
                    rewriter.b.emit(step.kind.clone(), &operands, regions, &rewriter.types(&step.results))[0]
                }
            };
            made.push(new);
        }
        let mut operands = rewriter.values(&op.operands);
        operands[self.side] = rewriter.b.reshape(made[made.len() - 1], &survey.types[op.operands[self.side]].shape);
        rewriter.b.emit(op.kind.clone(), &operands, vec![], &rewriter.types(&op.results))
    }
}

struct Finder<'p> {
    survey: &'p Survey<'p>,
    copies: Copies<'p>,
    /// What may be the second copy.
    others: Vec<Value>,
    recipe: Vec<(Value, Source<'p>)>,
    /// How many more ops may be looked at.
    left: usize,
}

impl<'p> Finder<'p> {
    /// The op that makes a value, if it is cheap to run again.
    fn maker(&mut self, value: Value) -> Option<&'p Op> {
        self.left = self.left.checked_sub(1)?;
        let is_reduction =
            |op: &Op| matches!(op.kind, OpKind::Reduce { .. }) && simple_combiner(&op.regions[0]).is_some();
        self.survey.definition(value).filter(|op| is_step(&op.kind) || op.kind.is_elementwise() || is_reduction(op))
    }

    /// Whether a value follows from an extreme, through steps and through arrays of less than so many elements.
    fn reaches_extreme(&mut self, value: Value, elements: usize) -> bool {
        let value = self.copies.source(value);
        let is_small = self.survey.types[value].elements() < elements;
        self.maker(value).filter(|op| is_small || is_step(&op.kind)).is_some_and(|op| {
            is_extreme(op) || op.operands.iter().any(|&operand| self.reaches_extreme(operand, elements))
        })
    }

    /// Gives a value's position in the recipe.
    fn add(&mut self, old: Value) -> Option<usize> {
        let value = self.copies.source(old);
        if let Some(position) = self.recipe.iter().position(|&(other, _)| other == value) {
            return Some(position);
        }
        let source = if let Some((_, bits)) = self.survey.splat(value) {
            Source::Splat(bits)
        } else if let Some(&copy) = self.others.iter().find(|&&other| self.copies.are_same(other, old)) {
            // What was saved beside its extreme has kept its bits.
            (self.copies.source(copy) != value).then_some(Source::Copy(copy))?
        } else {
            let op = self.maker(value)?;
            Source::Op(op, op.operands.iter().map(|&operand| self.add(operand)).collect::<Option<_>>()?)
        };
        self.recipe.push((value, source));
        Some(self.recipe.len() - 1)
    }
}

/// What may lie between a copy and the op where it meets its extreme.
fn is_step(kind: &OpKind) -> bool {
    is_rearrangement(kind)
        || matches!(kind, OpKind::Convert | OpKind::ReducePrecision { .. } | OpKind::Unary(UnaryOp::Negate))
}
