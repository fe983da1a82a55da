//! Keeps a step that changes a little of an array from touching all of it.
//!
//! Under `vmap`, loops and branches choose between whole arrays: `select(mask, update(array), array)`. The choice moves
//! into the update. A scatter skips a window that is out of bounds, so it is masked through its indices.

use frit_ir::{Op, OpKind, Program, Region, Value, Values};
use frit_types::{ArrayType, Class, DType, UnaryOp};
use smallvec::smallvec;

use crate::builder::Builder;
use crate::fold::{Access, Placement, Spread, is_gathered_from};
use crate::rewrite::{Rewriter, rewrite};
use crate::survey::{Survey, any_op, overwrites};

pub(crate) fn mask_updates(program: Program) -> Program {
    let survey = Survey::of(&program);
    let chooses = |op: &Op| op.kind == OpKind::Select && histories(&survey, op).is_some();
    if !any_op(&program.body, |op| chooses(op) || matches!(op.kind, OpKind::Scatter { unique: true, .. })) {
        return program;
    }
    rewrite(&program, &|rewriter, op| match op.kind {
        OpKind::Select => Some(smallvec![sink(rewriter, &survey, op)?]),
        OpKind::Scatter { unique: true, .. } if op.results.len() == 1 => {
            let (operands, combiner) = (rewriter.values(&op.operands), rewriter.region(&op.regions[0]));
            let operands = without_write_back(&mut rewriter.b, op, &operands, &combiner)?;
            let types = rewriter.b.types(&operands[..1]);
            Some(rewriter.b.emit(op.kind.clone(), &operands, vec![combiner], &types))
        }
        _ => None,
    })
}

/// The array that both arms of a select are made from, and the updates that lead to each, the last first.
fn histories<'p>(survey: &Survey<'p>, select: &Op) -> Option<(Value, [Vec<&'p Op>; 2])> {
    let history = |mut array: Value| {
        let is_update = |op: &&Op| matches!(op.kind, OpKind::DynamicUpdateSlice | OpKind::Scatter { .. });
        let mut updates = Vec::new();
        while let Some(op) = survey.definition(array).filter(is_update)
            && (op.results.len(), survey.uses[array]) == (1, 1)
        {
            updates.push(op);
            array = op.operands[0];
        }
        (array, updates)
    };
    let [(one, first), (other, second)] = [1, 2].map(|arm| history(select.operands[arm]));
    (one == other).then_some((one, [first, second]))
}

fn sink(rewriter: &mut Rewriter, survey: &Survey, select: &Op) -> Option<Value> {
    let (base, histories) = histories(survey, select)?;
    let (mut array, mask) = (rewriter.value(base), rewriter.value(select.operands[0]));
    let masks = [mask, rewriter.b.unary(UnaryOp::Not, mask)];
    for (mask, updates) in masks.into_iter().zip(histories) {
        for update in updates.into_iter().rev() {
            let mut operands = rewriter.values(&update.operands);
            operands[0] = array;
            array = match update.regions.first().map(|combiner| rewriter.region(combiner)) {
                Some(combiner) => masked_scatter(&mut rewriter.b, update, operands, combiner, mask)?,
                None => masked_slice(&mut rewriter.b, &operands, mask),
            };
        }
    }
    Some(array)
}

fn masked_slice(b: &mut Builder, operands: &[Value], mask: Value) -> Value {
    let (array, update, starts) = (operands[0], operands[1], &operands[2..]);
    let (whole, window, spread) = (b.shape(array), b.shape(update), Spread::of(b, mask));
    let is_whole = spread.varying().all(|dim| window[dim] == whole[dim]);
    let mask = if is_whole { spread.build(b, &window) } else { b.dynamic_slice(mask, starts, &window) };
    let old = b.dynamic_slice(array, starts, &window);
    let update = b.select(mask, update, old);
    b.dynamic_update_slice(array, update, starts)
}

fn masked_scatter(b: &mut Builder, op: &Op, mut operands: Values, combiner: Region, mask: Value) -> Option<Value> {
    let access = access(b, op, &operands)?;
    let (spread, to_windows, extent) = (Spread::of(b, mask), access.to_windows(), access.extent());
    if !spread.varying().all(|dim| extent[dim] == access.array[dim]) {
        return None;
    }
    let mask = spread.then(&to_windows).build(b, &access.windows);
    if let Some(indices) = masked_indices(b, &access, mask) {
        operands[1] = indices;
    } else if overwrites(&combiner) {
        let old = b.gather(operands[0], access.indices, access.indexing, &access.windows);
        operands[2] = b.select(mask, operands[2], old);
    } else {
        return None;
    }
    Some(b.emit(op.kind.clone(), &operands, vec![combiner], &b.types(&operands[..1]))[0])
}

/// The operands of a scatter that writes `select(mask, new, what is there)`, with the old windows skipped instead.
fn without_write_back(b: &mut Builder, op: &Op, operands: &[Value], combiner: &Region) -> Option<Values> {
    let access = access(b, op, operands)?;
    let choice = b.node(operands[2]).filter(|node| node.kind == OpKind::Select && overwrites(combiner))?;
    let is_old = |value| is_gathered_from(b, value, [operands[0], operands[1]], &access.indexing);
    let (mask, new) = match choice.operands[..] {
        [mask, new, old] if is_old(old) => (mask, new),
        [mask, old, new] if is_old(old) => (b.unary(UnaryOp::Not, mask), new),
        _ => return None,
    };
    Some(smallvec![operands[0], masked_indices(b, &access, mask)?, new])
}

/// Indices that are out of bounds where a mask of the windows is false, if it keeps or drops each window whole.
fn masked_indices(b: &mut Builder, access: &Access, mask: Value) -> Option<Value> {
    let (spread, index_dims) = (Spread::of(b, mask), access.index_dims());
    let places: Placement = (0..access.windows.len()).map(|dim| index_dims.iter().position(|&at| at == dim)).collect();
    if spread.varying().any(|dim| places[dim].is_none()) {
        return None;
    }
    let is_signed = b.dtype(access.indices).class() == Class::Signed;
    let indices = if is_signed { access.indices } else { b.convert(access.indices, DType::I64) };
    let ty: ArrayType = b.ty(indices).clone();
    let (mask, nowhere) = (spread.then(&places).build(b, &ty.shape), b.full_like(indices, -1.0));
    Some(b.select(mask, indices, nowhere))
}

fn access(b: &Builder, op: &Op, operands: &[Value]) -> Option<Access> {
    let OpKind::Scatter { indexing, .. } = &op.kind else { return None };
    let (array, windows) = (b.shape(operands[0]), b.shape(operands[2]));
    Some(Access { array, indices: operands[1], windows, indexing: (**indexing).clone() })
}
