//! Rewrites of whole loops, which remove what would keep the planner from running their instances apart.

mod axes;
mod batch;
mod chunks;
mod exits;
mod fills;
mod free;
mod guards;
mod idle;
mod in_place;
mod scan_outputs;
mod sparse;
mod speculate;
mod split;
mod steps;
mod stream;
mod sums;

use frit_ir::{OpKind, Value, Values};

pub(crate) use batch::batch_steps;
pub(crate) use exits::{exit_early, leaving_early};
pub(crate) use fills::drop_fills;
pub(crate) use free::free;
pub(crate) use guards::drop_guards;
pub(crate) use in_place::update_in_place;
pub(crate) use scan_outputs::lay_out_scan_outputs;
pub(crate) use sparse::add_in_place;
pub(crate) use speculate::speculate;
pub(crate) use split::split;

use crate::rewrite::Rewriter;

/// Builds a loop. Both regions are given the carries.
fn build_loop<'a>(
    rewriter: &mut Rewriter<'a>,
    initial: &[Value],
    condition: impl FnOnce(&mut Rewriter<'a>, &[Value]) -> Value,
    body: impl FnOnce(&mut Rewriter<'a>, &[Value]) -> Values,
) -> Values {
    let types = rewriter.b.types(initial);
    let carries = rewriter.b.enter(&types);
    let test = condition(rewriter, &carries);
    let condition = rewriter.b.leave([test][..].into());
    let carries = rewriter.b.enter(&types);
    let next = body(rewriter, &carries);
    let body = rewriter.b.leave(next);
    rewriter.b.emit(OpKind::While, initial, vec![condition, body], &types)
}
