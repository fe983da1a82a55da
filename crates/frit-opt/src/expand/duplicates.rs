//! Finds the updates of a scatter that go to one place, without a pass over the array's windows.
//!
//! The *turn* of an update is its number, within its batch, in the order in which updates apply. The update with the
//! last turn at a place stands for all that go there. All of this needs windows that either coincide or are apart.

use frit_ir::{Indexing, Value};
use frit_types::{ArrayType, BinaryOp, Class, DType, Dims, Direction, strides};
use smallvec::smallvec;

use crate::builder::Builder;
use crate::fold::{Access, encode};

/// So many atomics on one cell take as long as about ten launches, at the rate that an H100 does them.
const CROWD: usize = 1 << 15;
/// How far ahead an update looks for its own index: within a run, and beyond rows of several lengths. Each is a
/// multiple of the widest load.
const PROBES: [usize; 3] = [4, 172, 7412];

/// The indices of an overwriting scatter, with each that a later update repeats moved out of bounds.
pub(super) fn last_writers(b: &mut Builder, access: &Access) -> Value {
    let turns = turns(b, access);
    let last = last_turns(b, access, turns);
    only_last(b, access, turns, last)
}

/// Combines the updates of each place by a sum or a product. Gives indices that do not repeat, and their totals.
pub(crate) fn merge(b: &mut Builder, access: &Access, updates: Value, op: BinaryOp) -> [Value; 2] {
    let turns = turns(b, access);
    let last = last_turns(b, access, turns);

    // The totals are shaped like the updates, and are indexed by the coordinates of the last at each place.
    let (index_dims, listed) = (access.index_dims(), access.listed_dims());
    let sizes: Dims = listed.iter().map(|&dim| access.windows[index_dims[dim]]).collect();
    let (is_inside, column) = (is_inside(b, access), [&b.shape(turns)[..], &[1]].concat());
    let coordinates = sizes.iter().zip(strides(&sizes)).map(|(&size, stride)| {
        let [coordinate] = b.formula([is_inside, last], |[is_inside, last]| {
            [is_inside.select((last / stride as i64).binary(BinaryOp::Remainder, size as i64), -1)]
        });
        b.reshape(coordinate, &column)
    });
    let coordinates: Vec<Value> = coordinates.collect();
    let coordinates = b.concatenate(&coordinates, column.len() - 1);
    let index_batch: Dims = (0..index_dims.len()).filter(|dim| !listed.contains(dim)).collect();
    let [index_map, array_batch] =
        [&listed, &index_batch].map(|dims| dims.iter().map(|&dim| index_dims[dim]).collect::<Dims>());
    let window_dims = access.indexing.window_dims.clone();
    let indexing = Indexing { window_dims, collapsed: index_map.clone(), index_map, array_batch, index_batch };
    let identity = encode(b.dtype(updates), if op == BinaryOp::Multiply { 1.0 } else { -0.0 });
    let (totals, combiner) = (b.splat(b.ty(updates).clone(), identity), b.combiner(op, b.dtype(updates)));
    let totals = b.scatter(&[totals], coordinates, &[updates], indexing, false, combiner)[0];
    [only_last(b, access, turns, last), totals]
}

fn turns(b: &mut Builder, access: &Access) -> Value {
    let mut shape = b.shape(access.indices);
    shape.pop();
    let dtype = if b.ty(access.indices).elements() <= 1 << 30 { DType::I32 } else { DType::I64 };
    let (listed, mut turns) = (access.listed_dims(), b.splat(ArrayType::new(dtype, &shape), 0));
    let sizes: Dims = listed.iter().map(|&dim| shape[dim]).collect();
    for (&dim, stride) in listed.iter().zip(strides(&sizes)) {
        let index = b.iota(dtype, &shape, dim);
        [turns] = b.formula([turns, index], |[turns, index]| [turns + index * stride as i64]);
    }
    turns
}

/// For each update that is in bounds: the last turn at its place.
fn last_turns(b: &mut Builder, access: &Access, turns: Value) -> Value {
    if access.count().saturating_pow(2) < access.places() {
        return by_pairs(b, access, turns);
    }
    // A table of the last turn at each place has the array's indexed and batched dimensions, and no windows.
    let Indexing { index_map, array_batch, index_batch, .. } = &access.indexing;
    let kept: Dims =
        (0..access.array.len()).filter(|dim| index_map.contains(dim) || array_batch.contains(dim)).collect();
    let renumber = |dims: &Dims| dims.iter().map(|dim| kept.partition_point(|other| other < dim)).collect::<Dims>();
    let mut collapsed = renumber(index_map);
    collapsed.sort_unstable();
    let (index_map, array_batch, index_batch) = (renumber(index_map), renumber(array_batch), index_batch.clone());
    let indexing = Indexing { window_dims: smallvec![], collapsed, index_map, array_batch, index_batch };
    let (sizes, dtype) = (kept.iter().map(|&dim| access.array[dim]).collect::<Dims>(), b.dtype(turns));
    let (table, maximum) = (b.splat(ArrayType::new(dtype, &sizes), 0), b.combiner(BinaryOp::Maximum, dtype));
    let contenders = without_repeated(b, access);
    let table = b.scatter(&[table], contenders, &[turns], indexing.clone(), false, maximum)[0];
    b.gather(table, access.indices, indexing, &b.shape(turns))
}

/// The indices, with each that one of a few later updates repeats moved out of bounds. Atomics on one cell take turns,
/// and programs send all the updates that they do not want to one spare place. Few of those are then left.
fn without_repeated(b: &mut Builder, access: &Access) -> Value {
    let (shape, index_dims) = (b.shape(access.indices), access.index_dims());
    let longest = access.listed_dims().into_iter().max_by_key(|&dim| access.windows[index_dims[dim]]);
    let Some(dim) = longest.filter(|&dim| shape[dim] >= CROWD) else { return access.indices };
    let (columns, mut is_kept) = (access.columns(b), None);
    let position = b.iota(DType::I64, &b.shape(columns[0]), dim);
    for distance in PROBES {
        let [mut differs] = b.formula([position], |[position]| [position.ge((shape[dim] - distance) as i64)]);
        for &column in &columns {
            let later = b.slice_along(column, dim, distance..shape[dim]);
            let later = b.pad_after(later, &b.shape(column));
            [differs] = b.formula([differs, column, later], |[differs, own, later]| [differs | own.ne(later)]);
        }
        is_kept = Some(is_kept.map_or(differs, |is_kept| b.binary(BinaryOp::And, is_kept, differs)));
    }
    let is_kept = is_kept.map(|is_kept| b.reshape(is_kept, &shape[..shape.len() - 1]));
    is_kept.map_or(access.indices, |is_kept| only(b, access, is_kept))
}

/// Compares each update with every other of its batch.
fn by_pairs(b: &mut Builder, access: &Access, turns: Value) -> Value {
    let (shape, listed) = (b.shape(turns), access.listed_dims());
    let pairs: Dims = shape.iter().copied().chain(listed.iter().map(|&dim| shape[dim])).collect();
    let own: Vec<Option<usize>> = (0..shape.len()).map(Some).collect();
    let mut other = own.clone();
    listed.iter().zip(shape.len()..).for_each(|(&dim, moved)| other[dim] = Some(moved));
    let mut candidates = b.arrange(turns, &other, &pairs);
    for column in access.columns(b) {
        let column = b.reshape(column, &shape);
        let [own, other] = [&own, &other].map(|dims| b.arrange(column, dims, &pairs));
        [candidates] = b.formula([own, other, candidates], |[own, other, turn]| [own.eq(other).select(turn, 0)]);
    }
    let dtype = b.dtype(turns);
    let (first, maximum) = (b.splat(ArrayType::scalar(dtype), 0), b.combiner(BinaryOp::Maximum, dtype));
    b.reduce(&[candidates], &[first], &(shape.len()..pairs.len()).collect::<Dims>(), maximum)[0]
}

/// An index that is out of bounds already is skipped whether or not it seems to be the last.
fn only_last(b: &mut Builder, access: &Access, turns: Value, last: Value) -> Value {
    let is_last = b.compare(Direction::Eq, last, turns);
    only(b, access, is_last)
}

/// The indices, with all but some moved out of bounds.
fn only(b: &mut Builder, access: &Access, is_kept: Value) -> Value {
    let shape = b.shape(access.indices);
    let is_kept = b.broadcast(is_kept, &(0..shape.len() - 1).collect::<Dims>(), &shape);
    let is_signed = b.dtype(access.indices).class() == Class::Signed;
    let indices = if is_signed { access.indices } else { b.convert(access.indices, DType::I64) };
    let nowhere = b.full_like(indices, -1.0);
    b.select(is_kept, indices, nowhere)
}

/// For each update: whether its window lies inside the array.
pub(super) fn is_inside(b: &mut Builder, access: &Access) -> Value {
    let (mut shape, extent) = (b.shape(access.indices), access.extent());
    shape.pop();
    let mut all = b.splat(ArrayType::new(DType::Bool, &shape), 1);
    for (column, &dim) in access.columns(b).into_iter().zip(&access.indexing.index_map) {
        let (start, last) = (b.reshape(column, &shape), (access.array[dim] - extent[dim]) as i64);
        [all] = b.formula([all, start], |[all, start]| {
            [all & start.to(DType::I64).ge(0) & start.to(DType::I64).lt(last + 1)]
        });
    }
    all
}
