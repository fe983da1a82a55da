//! The gradient of an array that a loop indexes arrives as `sum + update(zeros, part)`, which touches the whole array
//! in every iteration. This adds the part to the sum where it lies.
//!
//! Adding +0 is not nothing, for it turns -0 into +0. But a sum that starts from +0 is never -0.
//!
//! Updates that meet within an iteration then join one chain of roundings with those of all other iterations. Where
//! that could be long, they are first summed among themselves, as the program says.

use frit_ir::{Op, OpKind, Program, Value};
use frit_types::{BinaryOp, DType};
use rustc_hash::FxHashMap;
use smallvec::smallvec;

use crate::expand::{MAX_TERMS, merge};
use crate::fold::Access;
use crate::rewrite::{Rewriter, rewrite};
use crate::survey::{Survey, overwrites, simple_combiner};

pub(crate) fn add_in_place(program: Program) -> Program {
    let (survey, mut sums) = (Survey::of(&program), FxHashMap::default());
    program.body.walk(&mut |op| {
        let Some(body) = op.regions.get(1).filter(|_| op.kind == OpKind::While) else { return };
        let iterations = survey.counter(op).map_or(usize::MAX, |counter| counter.iterations as usize);
        for ((&initial, param), &next) in op.operands.iter().zip(&body.params).zip(&body.results) {
            if is_zero(&survey, initial) {
                let is_sparse = |&term: &Value| {
                    let may_merge = |access: Access| access.is_aligned() && access.count() < access.places();
                    updates_zeros(&survey, term) && long_chain(&survey, term, iterations).is_none_or(may_merge)
                };
                let (sparse, dense): (Vec<_>, Vec<_>) = terms(&survey, next).into_iter().partition(is_sparse);
                if !sparse.is_empty() && dense.contains(param) {
                    sums.insert(next, (dense, sparse, iterations));
                }
            }
        }
    });
    if sums.is_empty() {
        return program;
    }
    rewrite(&program, &|rewriter, op| {
        let (dense, sparse, iterations) = sums.get(op.results.first()?)?;
        let sum = rewriter.values(dense).into_iter().reduce(|sum, term| rewriter.b.binary(BinaryOp::Add, sum, term))?;
        let updates = sparse.iter().filter_map(|&term| survey.definition(term));
        let join = |sum, update: &Op| add(rewriter, sum, update, long_chain(&survey, update.results[0], *iterations));
        Some(smallvec![updates.fold(sum, join)])
    })
}

/// What a value is the sum of. Partial sums that have other uses stay whole.
fn terms(survey: &Survey, sum: Value) -> Vec<Value> {
    let (mut terms, mut open) = (Vec::new(), vec![sum]);
    while let Some(value) = open.pop() {
        match survey.definition(value).filter(|_| value == sum || survey.uses[value] == 1) {
            Some(op) if op.kind == OpKind::Binary(BinaryOp::Add) => open.extend(op.operands.iter().rev()),
            _ => terms.push(value),
        }
    }
    terms
}

fn is_zero(survey: &Survey, value: Value) -> bool {
    survey.splat(value).is_some_and(|(_, bits)| bits == 0)
}

fn updates_zeros(survey: &Survey, value: Value) -> bool {
    survey.definition(value).is_some_and(|op| {
        let adds = match op.kind {
            OpKind::DynamicUpdateSlice => true,
            OpKind::Scatter { unique, .. } if op.results.len() == 1 => {
                simple_combiner(&op.regions[0]) == Some(BinaryOp::Add) || unique && overwrites(&op.regions[0])
            }
            _ => false,
        };
        adds && is_zero(survey, op.operands[0])
    })
}

/// The access of a scatter that could add too many terms in `f32` to one element, over so many iterations.
fn long_chain(survey: &Survey, value: Value, iterations: usize) -> Option<Access> {
    let access = Access::of_sum(survey.types, survey.definition(value)?)?;
    (survey.types[value].dtype == DType::F32 && access.count().saturating_mul(iterations) > MAX_TERMS).then_some(access)
}

/// `sum` plus the result of an old update of zeros. With an access, the updates that meet are merged first.
fn add(rewriter: &mut Rewriter, sum: Value, update: &Op, merged: Option<Access>) -> Value {
    let (mut operands, b) = (rewriter.values(&update.operands), &mut rewriter.b);
    if let Some(access) = &merged {
        [operands[1], operands[2]] =
            merge(b, &Access { indices: operands[1], ..access.clone() }, operands[2], BinaryOp::Add);
    }
    if let OpKind::Scatter { indexing, unique } = &update.kind {
        let combiner = b.combiner(BinaryOp::Add, b.dtype(sum));
        return b.scatter(
            &[sum],
            operands[1],
            &operands[2..],
            (**indexing).clone(),
            *unique || merged.is_some(),
            combiner,
        )[0];
    }
    let (part, starts) = (operands[1], &operands[2..]);
    let old = b.dynamic_slice(sum, starts, &b.shape(part));
    let new = b.binary(BinaryOp::Add, old, part);
    b.dynamic_update_slice(sum, new, starts)
}
