//! Under `vmap`, an update of zeros that is the same for all instances is made once and then broadcast. This broadcasts
//! its data instead, so that it is an update of the carry's shape.

use frit_ir::{Op, OpKind, Program, Value, Values};
use frit_types::{BinaryOp, Dims};
use rustc_hash::FxHashMap;
use smallvec::smallvec;

use crate::rewrite::{Rewriter, rewrite};
use crate::survey::Survey;

/// `None` if no loop adds such an update to anything.
pub fn sink(program: &Program) -> Option<Program> {
    let (survey, mut updates) = (Survey::of(program), FxHashMap::default());
    program.body.walk(&mut |op| {
        let body = op.regions.get(1).filter(|_| op.kind == OpKind::While);
        let sums = body.into_iter().flat_map(|body| &body.ops).filter(|op| op.kind == OpKind::Binary(BinaryOp::Add));
        updates
            .extend(sums.flat_map(|sum| &sum.operands).filter_map(|&term| Some((term, update_behind(&survey, term)?))));
    });
    (!updates.is_empty())
        .then(|| rewrite(program, &|rewriter, op| Some(smallvec![widened(rewriter, op, updates.get(&op.id()?)?)?])))
}

fn update_behind<'p>(survey: &Survey<'p>, value: Value) -> Option<&'p Op> {
    let view = survey.definition(value).filter(|op| matches!(op.kind, OpKind::Broadcast { .. }))?;
    let update = survey.definition(view.operands[0])?;
    let fill = match update.kind {
        OpKind::Pad { .. } => 1,
        OpKind::DynamicUpdateSlice => 0,
        _ => return None,
    };
    survey.splat(update.operands[fill]).map(|_| update)
}

fn widened(rewriter: &mut Rewriter, view: &Op, update: &Op) -> Option<Value> {
    let OpKind::Broadcast { dims } = &view.kind else { return None };
    let (operands, ty) = (rewriter.values(&update.operands), rewriter.types(&view.results).pop()?);
    let from = rewriter.types(&update.results).pop()?.shape;
    if dims.iter().zip(&from).any(|(&dim, &size)| ty.shape[dim] != size) {
        return None;
    }
    let (b, data) = (&mut rewriter.b, operands[usize::from(update.kind == OpKind::DynamicUpdateSlice)]);
    let sources: Vec<Option<usize>> = (0..ty.rank()).map(|dim| dims.iter().position(|&own| own == dim)).collect();
    let window = b.shape(data);
    let sizes = sources.iter().zip(&ty.shape).map(|(source, &size)| source.map_or(size, |dim| window[dim]));
    let data = b.broadcast(data, dims, &sizes.collect::<Dims>());
    if let OpKind::Pad { low, interior } = &update.kind {
        let low = sources.iter().map(|source| source.map_or(0, |dim| low[dim])).collect();
        let interior = sources.iter().map(|source| source.map_or(0, |dim| interior[dim])).collect();
        return Some(b.op(OpKind::Pad { low, interior }, &[data, operands[1]], ty));
    }
    let (fill, zero) = (b.broadcast(operands[0], dims, &ty.shape), b.full_like(*operands.get(2)?, 0.0));
    let starts: Values = sources.iter().map(|source| source.map_or(zero, |dim| operands[2 + dim])).collect();
    Some(b.dynamic_update_slice(fill, data, &starts))
}
