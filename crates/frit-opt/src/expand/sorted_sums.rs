//! A scatter's sums of floats in a fixed order: the updates are sorted by their places, and each place's run is summed
//! by a prefix scan. What this declines, the planner does one update at a time.

use frit_ir::{Indexing, OpKind, Region, Value};
use frit_types::{ArrayType, BinaryOp, DType, Dims, Direction};
use smallvec::smallvec;

use super::sort::{Order, Sorter};
use crate::builder::Builder;
use crate::fold::{Access, encode};
use crate::survey::simple_combiner;

/// Fewer updates are as well done in turn.
const MIN_UPDATES: usize = 256;

pub(super) fn scatter(
    b: &mut Builder,
    sorter: Sorter,
    access: &Access,
    [array, updates]: [Value; 2],
    combiner: &Region,
) -> Option<Value> {
    let Indexing { window_dims, collapsed, index_map, array_batch, .. } = &access.indexing;
    let (listed, window) = access.windows.split_at(access.windows.len() - window_dims.len());
    let (count, dtype) = (listed.iter().product::<usize>(), b.dtype(array));
    let is_list = matches!(index_map[..], [dim] if collapsed.contains(&dim)) && array_batch.is_empty();
    let is_sum = dtype.is_float() && simple_combiner(combiner) == Some(BinaryOp::Add);
    if !is_list || !is_sum || count < MIN_UPDATES || window_dims.iter().any(|&dim| dim < listed.len()) {
        return None;
    }
    let shape: Dims = [&[count], window].concat().into();
    let (places, updates) = (b.reshape(access.indices, &[count]), b.reshape(updates, &shape));
    let (updates, dtype) =
        if dtype.bits() < 32 { (b.convert(updates, DType::F32), DType::F32) } else { (updates, dtype) };
    let (places, turns) = (b.convert(places, DType::I64), b.iota(DType::I64, &[count], 0));
    let less = b.region(&[(); 4].map(|()| ArrayType::scalar(DType::I64)), |b, params| {
        smallvec![b.compare(Direction::Lt, params[0], params[1])]
    });
    let sorted = sorter.whole(b, &[places, turns], 0, &Order::of(b, &less)?);
    let (places, updates) = (sorted[0], b.take_along(updates, 0, sorted[1]));

    let [earlier, later] = [0..count - 1, 1..count].map(|part| b.slice_along(places, 0, part));
    let (changes, edge) = (b.compare(Direction::Ne, earlier, later), b.splat(ArrayType::new(DType::Bool, &[1]), 1));
    let (is_first, is_last) = (b.concatenate(&[edge, changes], 0), b.concatenate(&[changes, edge], 0));
    let is_first = b.broadcast(is_first, &[0], &shape);

    let types = [DType::Bool, dtype].map(ArrayType::scalar);
    let restarting = b.region(&[types.clone(), types.clone()].concat(), |b, params| {
        let sum = b.binary(BinaryOp::Add, params[1], params[3]);
        smallvec![b.binary(BinaryOp::Or, params[0], params[2]), b.select(params[2], params[3], sum)]
    });
    let operands = [is_first, updates, b.splat(types[0].clone(), 0), b.splat(types[1].clone(), encode(dtype, -0.0))];
    let sums =
        b.emit(OpKind::Scan { dim: 0, reverse: false }, &operands, vec![restarting], &b.types(&operands[..2]))[1];

    let [places] = b.formula([is_last, places], |[is_last, place]| [is_last.select(place, -1)]);
    let (places, sums) = (b.reshape(places, &[count, 1]), b.convert(sums, b.dtype(array)));
    let indexing = Indexing { window_dims: (1..shape.len()).collect(), ..access.indexing.clone() };
    Some(b.scatter(&[array], places, &[sums], indexing, true, combiner.clone())[0])
}
