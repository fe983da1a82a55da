//! A scatter's sums of floats in a fixed order: the updates are sorted by their places, and each place's run is summed
//! by a prefix scan. What this declines, the planner does one update at a time.

use frit_ir::{Indexing, OpKind, Region, Value};
use frit_types::{ArrayType, BinaryOp, DType, Dims, Direction};
use smallvec::smallvec;

use super::duplicates::is_inside;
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
    let is_sum = b.dtype(array).is_float() && simple_combiner(combiner) == Some(BinaryOp::Add);
    if !is_sum || !access.is_aligned() || access.count() < MIN_UPDATES {
        return None;
    }
    // The dimensions that tell places apart, those of a batch too, become the first of a table.
    let Indexing { window_dims, index_map, array_batch, index_batch, collapsed } = &access.indexing;
    let keyed: Dims = array_batch.iter().chain(index_map).copied().collect();
    let order: Dims = keyed.iter().copied().chain((0..access.array.len()).filter(|dim| !keyed.contains(dim))).collect();
    let turned = b.transpose(array, &order);
    let (whole, rows) = (b.shape(turned), keyed.iter().map(|&dim| access.array[dim]).product());
    let table = b.reshape(turned, &[&[rows], &whole[keyed.len()..]].concat());

    let is_inside = is_inside(b, access);
    let listed = b.shape(is_inside);
    let mut digits: Vec<Value> = index_batch.iter().map(|&dim| b.iota(DType::I64, &listed, dim)).collect();
    digits.extend(access.columns(b).into_iter().map(|column| b.reshape(column, &listed)));
    let first = b.splat(ArrayType::new(DType::I64, &listed), 0);
    let places = digits.into_iter().zip(&whole).fold(first, |place, (digit, &size)| {
        b.formula([place, digit], |[place, digit]| [place * size as i64 + digit.to(DType::I64)])[0]
    });
    let [places] = b.formula([is_inside, places], |[is_inside, place]| [is_inside.select(place, -1)]);

    let updates = b.transpose(updates, &[access.index_dims(), window_dims.clone()].concat());
    let shape = [&[listed.iter().product()], &b.shape(updates)[listed.len()..]].concat();
    let (places, updates) = (b.reshape(places, &shape[..1]), b.reshape(updates, &shape));
    let (places, sums) = totals(b, sorter, places, updates, rows)?;
    let indexing = Indexing {
        window_dims: (1..shape.len()).collect(),
        collapsed: [0]
            .into_iter()
            .chain((1..).zip(&order[keyed.len()..]).filter(|(_, dim)| collapsed.contains(dim)).map(|(k, _)| k))
            .collect(),
        index_map: smallvec![0],
        ..Indexing::default()
    };
    let table = b.scatter(&[table], places, &[sums], indexing, true, combiner.clone())[0];
    let (turned, mut back) = (b.reshape(table, &whole), (0..order.len()).collect::<Dims>());
    back.sort_by_key(|&at| order[at]);
    Some(b.transpose(turned, &back))
}

/// A column of places that do not repeat, or else are -1, and the sum of each one's rows of updates.
fn totals(b: &mut Builder, sorter: Sorter, places: Value, updates: Value, rows: usize) -> Option<(Value, Value)> {
    let (shape, given) = (b.shape(updates), b.dtype(updates));
    let (count, dtype) = (shape[0], given);
    let index = if rows.max(count) <= 1 << 30 { DType::I32 } else { DType::I64 };
    let (updates, dtype) =
        if dtype.bits() < 32 { (b.convert(updates, DType::F32), DType::F32) } else { (updates, dtype) };
    let (places, turns) = (b.convert(places, index), b.iota(index, &[count], 0));
    let less = b.region(&[(); 4].map(|()| ArrayType::scalar(index)), |b, params| {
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
    Some((b.reshape(places, &[count, 1]), b.convert(sums, given)))
}
