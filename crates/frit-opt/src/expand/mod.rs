//! Expansions: ops rewritten in terms of simpler ones, so that the planner need not know them.

mod duplicates;
mod eager;
mod gather;
mod inverted;
mod long_sums;
mod ragged;
mod routines;
mod scatter;
mod sort;
mod sorted_sums;
mod windows;

use frit_ir::{OpKind, Program};
use smallvec::smallvec;

pub(crate) use self::duplicates::merge;
pub(crate) use self::eager::pad_to_bucket;
pub(crate) use self::long_sums::{MAX_TERMS, block_scatters};
use crate::Context;
use crate::fold::Access;
use crate::rewrite::{Rule, rewrite};
use crate::survey::{any_op, simple_combiner};

/// Expands sorts, routines, grouped matmuls and large windows.
pub(crate) fn algorithms(program: Program, context: &Context) -> Program {
    let has_sorts = any_op(&program.body, |op| matches!(op.kind, OpKind::Sort { .. }));
    let reaches = if has_sorts { sort::reaches(&program) } else { Default::default() };
    let wanted = |kind: &OpKind| {
        matches!(
            kind,
            OpKind::Sort { .. } | OpKind::Routine { .. } | OpKind::RaggedDot { .. } | OpKind::ReduceWindow { .. }
        )
    };
    expand(program, wanted, &|rewriter, op| {
        let operands = rewriter.values(&op.operands);
        match op.kind {
            OpKind::Sort { dim } => {
                let comparator = rewriter.region(&op.regions[0]);
                let wanted =
                    op.results.iter().map(|result| reaches.get(result).copied().unwrap_or(usize::MAX)).max()?;
                let order = sort::Order::of(&rewriter.b, &comparator)?;
                Some(sort::Sorter { threads: context.sorting_threads }.sort(
                    &mut rewriter.b,
                    &operands,
                    dim,
                    &order,
                    wanted,
                ))
            }
            OpKind::RaggedDot { sums_rows, precision } => {
                let ragged =
                    ragged::Ragged::new(&rewriter.b, &operands, &rewriter.types(&op.results)[0], precision, context);
                Some(smallvec![if sums_rows {
                    ragged.sum_rows(&mut rewriter.b)
                } else {
                    ragged.map_rows(&mut rewriter.b)
                }])
            }
            OpKind::ReduceWindow { ref window } => {
                let (by, ty) = (simple_combiner(&op.regions[0])?, &rewriter.types(&op.results)[0]);
                let factored = || windows::reduce(&mut rewriter.b, [operands[0], operands[1]], by, window, &ty.shape);
                windows::pays(window, ty).then(factored).map(|totals| smallvec![totals])
            }
            OpKind::Routine { routine, complex } => {
                let results = rewriter.types(&op.results);
                routines::expand(&mut rewriter.b, routine, complex, &operands, &results, context.is_simd)
            }
            _ => None,
        }
    })
}

/// Rewrites the scatters that the planner would run one update at a time, or that would fill an array for one update.
pub(crate) fn scatters(program: Program, context: &Context) -> Program {
    let wanted = |kind: &OpKind| matches!(kind, OpKind::Scatter { .. });
    expand(program, wanted, &|rewriter, op| {
        let OpKind::Scatter { indexing, unique } = &op.kind else { return None };
        let (operands, lanes) = (rewriter.values(&op.operands), op.results.len());
        let (arrays, indices, updates) = (&operands[..lanes], operands[lanes], &operands[lanes + 1..]);
        let (array, windows) = (rewriter.b.shape(arrays[0]), rewriter.b.shape(updates[0]));
        let access = Access { array, indices, windows, indexing: (**indexing).clone() };
        let combiner = rewriter.region(&op.regions[0]);
        let sorts = context.is_deterministic && !context.is_simd && !unique;
        if let (true, &[array], &[update]) = (sorts, arrays, updates) {
            let sorter = sort::Sorter { threads: context.sorting_threads };
            if let Some(sums) = sorted_sums::scatter(&mut rewriter.b, sorter, &access, [array, update], &combiner) {
                return Some(smallvec![sums]);
            }
        }
        scatter::scatter(&mut rewriter.b, &access, arrays, updates, &combiner, *unique, context.is_simd)
    })
}

/// Turns gathers from tiny arrays into selects.
pub(crate) fn gathers(program: Program) -> Program {
    expand(program, |kind| matches!(kind, OpKind::Gather(_)), &|rewriter, op| {
        let OpKind::Gather(indexing) = &op.kind else { return None };
        let (operands, copy) = (rewriter.values(&op.operands), rewriter.op(op));
        let b = &mut rewriter.b;
        let (array, windows) = (b.shape(operands[0]), b.shape(copy[0]));
        let access = Access { array, indices: operands[1], windows, indexing: (**indexing).clone() };
        Some(gather::by_selects(b, &access, operands[0]).map_or(copy, |picked| smallvec![picked]))
    })
}

/// Applies a rule to the ops of some kinds. A program that has none is not copied.
fn expand(program: Program, wanted: fn(&OpKind) -> bool, rule: Rule) -> Program {
    if !any_op(&program.body, |op| wanted(&op.kind)) {
        return program;
    }
    rewrite(program, &|rewriter, op| if wanted(&op.kind) { rule(rewriter, op) } else { None })
}
