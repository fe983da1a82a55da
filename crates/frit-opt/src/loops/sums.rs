//! Finds the reductions over a counted loop's *batch* that nothing in the loop waits for.
//!
//! A batch is an axis along which the carries evolve independently. A *term* is a reduction or a matmul that combines
//! it, and so would tie the instances together; its *shares* are what each instance adds to it.

use frit_ir::{DotDims, Op, OpKind, Value};
use frit_types::{ArrayType, BinaryOp, Dims};
use smallvec::smallvec;

use super::axes::{follow, trace};
use super::steps::Layers;
use super::stream::{Streams, prefixed, works_on_blocks};
use crate::builder::Builder;
use crate::fold::Placement;
use crate::survey::simple_combiner;

/// A shorter axis is not worth running apart.
const MIN_BATCH: usize = 8;

/// An instance keeps its share of a matmul only up to this many elements, which it may have registers for.
const SMALL_MATMUL: usize = 64;

/// The most bytes in the shares of one term.
const MAX_SHARES: usize = 32 << 20;

pub(super) struct Term<'p> {
    pub op: &'p Op,
    pub combine: BinaryOp,
    /// Which of the reduced or contracted dimensions is the batch.
    which: usize,
    /// The type of the shares, with the batch first. `None` for a matmul whose shares are too large.
    pub shares: Option<ArrayType>,
}

/// What becomes of a term.
pub(super) enum Fate<'p> {
    /// It joins a carry, through views that are listed outermost first.
    Accumulated { views: Vec<(OpKind, ArrayType)> },
    /// Something that is computed from it alone is written to a scan output.
    Stacked { update: &'p Op, layers: Layers },
}

pub(super) struct Sum<'p> {
    pub carry: usize,
    pub term: Term<'p>,
    pub fate: Fate<'p>,
}

pub(super) fn find<'p>(streams: &Streams<'p>) -> Vec<Sum<'p>> {
    let carries = (0..streams.counted.body.params.len()).filter(|&carry| streams.counted.is_used_once(carry));
    carries.flat_map(|carry| stacked(streams, carry).into_iter().chain(accumulated(streams, carry))).collect()
}

fn accumulated<'p>(streams: &Streams<'p>, carry: usize) -> Vec<Sum<'p>> {
    let body = streams.counted.body;
    let Some(&OpKind::Binary(combine)) = streams.sole_definition(body.results[carry]).map(|op| &op.kind) else {
        return Vec::new();
    };
    let (mut pending, mut leaves, mut is_carried) = (vec![(body.results[carry], Vec::new())], Vec::new(), false);
    while let Some((value, views)) = pending.pop() {
        is_carried |= value == body.params[carry] && views.is_empty();
        let Some(op) = streams.sole_definition(value) else { continue };
        match op.kind {
            OpKind::Binary(same) if same == combine => pending.extend(op.operands.iter().map(|&x| (x, views.clone()))),
            OpKind::Reshape | OpKind::Transpose { .. } => {
                let view = (op.kind.clone(), streams.counted.survey.types[value].clone());
                pending.push((op.operands[0], [views, vec![view]].concat()));
            }
            _ => leaves.push((op, views)),
        }
    }
    let sums = leaves.into_iter().filter(|_| is_carried).filter_map(|(op, views)| {
        let term = Term::of(streams, op).filter(|term| term.combine == combine)?;
        Some(Sum { carry, term, fate: Fate::Accumulated { views } })
    });
    sums.collect()
}

fn stacked<'p>(streams: &Streams<'p>, carry: usize) -> Option<Sum<'p>> {
    let (update, layers) = streams.counted.output(carry)?;
    let mut op = streams.sole_definition(update.operands[1])?;
    while works_on_blocks(&op.kind) {
        let mut others = op.operands.iter().filter(|&&operand| streams.varies(operand).is_none());
        let (Some(&only), None) = (others.next(), others.next()) else { return None };
        op = streams.sole_definition(only)?;
    }
    let term = Term::of(streams, op).filter(|term| term.shares.is_some())?;
    Some(Sum { carry, term, fate: Fate::Stacked { update, layers } })
}

impl<'p> Term<'p> {
    fn of(streams: &Streams<'p>, op: &'p Op) -> Option<Self> {
        use BinaryOp::*;
        let (survey, &[result]) = (streams.counted.survey, &op.results[..]) else { return None };
        let ty = &survey.types[result];
        let (combine, combined) = match &op.kind {
            OpKind::Dot(dims) if ty.dtype.is_float() => (Add, &dims.contracting[..]),
            OpKind::Reduce { dims } => match (simple_combiner(&op.regions[0])?, survey.splat(op.operands[1])?) {
                (op @ Add, (_, 0)) | (op @ (And | Or | Maximum | Minimum), _) => (op, std::slice::from_ref(dims)),
                _ => return None,
            },
            _ => return None,
        };
        // In sixteen bits, a sum over the iterations would lose too much before the sum over the batch.
        if combine == Add && ty.dtype.is_float() && ty.dtype.bits() < 32 {
            return None;
        }
        let size = |which: usize| survey.types[op.operands[0]].shape[combined[0][which]];
        let is_batch = |&which: &usize| {
            let roots = op.operands.iter().zip(combined).map(|(&operand, dims)| (operand, Some(dims[which])));
            size(which) >= MIN_BATCH && is_independent(streams, size(which), roots)
        };
        let which = (0..combined[0].len()).filter(is_batch).max_by_key(|&which| size(which))?;
        // An axis that the term keeps may serve as the batch just as well.
        let has_another = (0..ty.rank()).filter(|&dim| ty.shape[dim] >= size(which).min(32 * MIN_BATCH)).any(|dim| {
            let roots = (0..combined.len()).map(|k| (op.operands[k], follow(survey.types, op, k, dim)));
            is_independent(streams, ty.shape[dim], roots)
        });
        let shares = ArrayType::new(ty.dtype, &prefixed(size(which), ty.shape.iter().copied()));
        let is_matmul = matches!(op.kind, OpKind::Dot(_));
        let is_small = shares.bytes() <= MAX_SHARES && (!is_matmul || ty.elements() <= SMALL_MATMUL);
        (!has_another && (is_small || is_matmul)).then(|| Self {
            op,
            combine,
            which,
            shares: is_small.then_some(shares),
        })
    }

    /// The bits of a value that changes nothing when it is combined with another.
    pub fn identity(&self, streams: &Streams) -> u64 {
        let survey = streams.counted.survey;
        match self.combine {
            BinaryOp::Add => crate::fold::encode(survey.types[self.op.results[0]].dtype, -0.0),
            _ => survey.splat(self.op.operands[1]).map_or(0, |(_, bits)| bits),
        }
    }

    /// The shares, from the new values of the operands.
    pub fn build_shares(&self, b: &mut Builder, operands: &[Value], ty: ArrayType) -> Value {
        match &self.op.kind {
            OpKind::Reduce { dims } => {
                let others = (0..b.ty(operands[0]).rank()).filter(|&dim| dim != dims[self.which]);
                let order = prefixed(dims[self.which], others);
                let reduced: Dims = (1..order.len()).filter(|&dim| dims.contains(&order[dim])).collect();
                let array = b.transpose(operands[0], &order);
                if reduced.is_empty() { array } else { self.reduce(b, array, operands[1], &reduced) }
            }
            OpKind::Dot(dims) => {
                let mut dims = DotDims::clone(dims);
                (0..2).for_each(|side| dims.batch[side].insert(0, dims.contracting[side].remove(self.which)));
                b.op(OpKind::Dot(Box::new(dims)), operands, ty)
            }
            _ => unreachable!("a term is a reduction or a matmul"),
        }
    }

    pub fn reduce(&self, b: &mut Builder, array: Value, initial: Value, dims: &[usize]) -> Value {
        let combiner = b.combiner(self.combine, b.dtype(array));
        b.reduce(&[array], &[initial], dims, combiner)[0]
    }
}

/// Whether an axis of some values, of length `size`, runs through all the carries that they depend on. Carries with
/// fewer elements than that, such as counters, may be common to all instances.
fn is_independent(streams: &Streams, size: usize, roots: impl Iterator<Item = (Value, Option<usize>)>) -> bool {
    let (types, body) = (streams.counted.survey.types, streams.counted.body);
    let roots: Vec<(Value, Placement)> = roots.map(|(value, dim)| (value, smallvec![dim])).collect();
    let mut carries: Vec<Option<Placement>> = vec![None; body.params.len()];
    loop {
        let wanted = body.results.iter().zip(&carries).filter_map(|(&next, axis)| Some((next, axis.clone()?)));
        let traced = trace(types, body, roots.iter().cloned().chain(wanted));
        let found: Vec<_> = body.params.iter().map(|param| traced.get(param).cloned()).collect();
        let is_lost = |param: &Value| traced.get(param).is_some_and(|axis| axis[0].is_none());
        if body.params.iter().any(|param| is_lost(param) && types[*param].elements() >= size) {
            return false;
        }
        if found == carries {
            return found.iter().flatten().any(|axis| axis[0].is_some());
        }
        carries = found;
    }
}
