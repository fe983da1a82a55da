//! Lets a loop fill a stack in the order in which it is wanted, so that it is not held twice.
//!
//! `vmap` of `scan` stacks the steps first, and then transposes the instances to the front. Written in that order, the
//! stack is *crosswise*: a layer is a short run in each of many rows. An instance that has a row to itself writes it
//! well enough. Where the rows are coupled, [`super::batch`] goes on to write them a chunk of trips at a time.

use frit_ir::{Op, OpKind, Program, Value, Values};
use frit_types::Dims;
use rustc_hash::FxHashMap;
use smallvec::smallvec;

use super::build_loop;
use super::steps::Counted;
use crate::builder::Builder;
use crate::rewrite::{Rewriter, rewrite};
use crate::survey::Survey;

pub(super) fn turn_stacks(program: Program) -> Program {
    let (survey, mut orders) = (Survey::of(&program), FxHashMap::<Value, Dims>::default());
    // Other ops look through a transpose. Only a region's result has to be copied.
    let mut results = program.body.results.to_vec();
    program.body.walk(&mut |op| results.extend(op.regions.iter().flat_map(|region| &region.results)));
    orders.extend(results.into_iter().filter_map(|result| transposed_stack(&survey, result)));
    if orders.is_empty() {
        return program;
    }
    rewrite(&program, &|rewriter, op| {
        let orders: Vec<Option<&Dims>> = op.results.iter().map(|result| orders.get(result)).collect();
        orders.iter().any(Option::is_some).then(|| turned(rewriter, op, &orders))
    })
}

/// The output of a loop that a value is a transpose of, with the permutation.
fn transposed_stack(survey: &Survey, value: Value) -> Option<(Value, Dims)> {
    let op = survey.definition(value)?;
    match (&op.kind, &op.operands[..]) {
        (OpKind::Reshape, &[operand]) => transposed_stack(survey, operand),
        (OpKind::Transpose { permutation }, &[stack]) => {
            let counted = Counted::of(survey, survey.definition(stack)?)?;
            counted.output(counted.op.results.iter().position(|&result| result == stack)?)?;
            Some((stack, permutation.clone()))
        }
        _ => None,
    }
}

/// The loop with some carries transposed. All else sees them through transposes back, which the builder cancels.
fn turned(rewriter: &mut Rewriter, op: &Op, orders: &[Option<&Dims>]) -> Values {
    let each = |b: &mut Builder, values: &[Value], turn: fn(&mut Builder, Value, &[usize]) -> Value| -> Values {
        values.iter().zip(orders).map(|(&value, order)| order.map_or(value, |order| turn(b, value, order))).collect()
    };
    let ([condition, body], initial) = ([&op.regions[0], &op.regions[1]], rewriter.values(&op.operands));
    let initial = each(&mut rewriter.b, &initial, Builder::transpose);
    let test = |rewriter: &mut Rewriter, carries: &[Value]| {
        let carries = each(&mut rewriter.b, carries, transpose_back);
        rewriter.inline(condition, &carries)[0]
    };
    let results = build_loop(rewriter, &initial, test, |rewriter, carries| {
        let as_before = each(&mut rewriter.b, carries, transpose_back);
        let next = rewriter.inline_with(body, &as_before, |rewriter, update| {
            let carry = body.results.iter().position(|next| update.results.contains(next))?;
            let (order, operands) = (orders[carry]?, rewriter.values(&update.operands));
            let starts: Values = order.iter().map(|&dim| operands[2 + dim]).collect();
            let layer = rewriter.b.transpose(operands[1], order);
            let stack = rewriter.b.dynamic_update_slice(carries[carry], layer, &starts);
            Some(smallvec![transpose_back(&mut rewriter.b, stack, order)])
        });
        each(&mut rewriter.b, &next, Builder::transpose)
    });
    each(&mut rewriter.b, &results, transpose_back)
}

fn transpose_back(b: &mut Builder, value: Value, order: &[usize]) -> Value {
    let mut back: Dims = (0..order.len()).collect();
    back.sort_by_key(|&dim| order[dim]);
    b.transpose(value, &back)
}
