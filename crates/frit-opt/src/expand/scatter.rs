//! Scatters whose updates may meet.
//!
//! The planner runs such a scatter in parallel only if a device has an atomic for its combiner: add, minimum, maximum,
//! and, or, xor of 32- or 64-bit integers, and add of such floats. Any other it runs one update at a time. So a tiny
//! scatter becomes selects, and a large one is restated with those combiners where that is possible.

use frit_ir::{Indexing, OpKind, Region, Value, Values};
use frit_types::{ArrayType, BinaryOp, Class, DType, Dims, Direction, UnaryOp, strides};
use smallvec::smallvec;

use crate::builder::Builder;
use crate::fold::{Access, Range, splat_bits};

/// Up to this many updates, each with up to this many places to go, are done by selects.
const FEW_UPDATES: usize = 4;
const FEW_PLACES: usize = 8;

/// Up to this many updates are as well done in turn.
const SERIAL_UPDATES: usize = 16;

/// A restated scatter passes over the whole array. One serial update takes about as long as this many elements do.
const ELEMENTS_PER_UPDATE: usize = 4096;

pub(super) fn scatter(
    b: &mut Builder,
    access: &Access,
    arrays: &[Value],
    updates: &[Value],
    combiner: &Region,
    unique: bool,
) -> Option<Values> {
    let Indexing { index_map, collapsed, .. } = &access.indexing;
    let (index_dims, extent) = (access.index_dims(), access.extent());
    let count: usize = access.listed_dims().iter().map(|&dim| access.windows[index_dims[dim]]).product();
    let places: usize = index_map.iter().map(|&dim| access.array[dim]).product();
    // Whether two windows either coincide or are apart.
    let aligned = index_map.iter().all(|dim| collapsed.contains(dim));
    let fills_the_rest = (0..extent.len()).all(|dim| index_map.contains(&dim) || extent[dim] == access.array[dim]);
    // One update to each row of a constant, as in the gradient of a class's score, is a comparison that need not be
    // stored.
    let is_one_hot = count == 1 && places > FEW_PLACES && arrays.iter().all(|&array| splat_bits(b, array).is_some());
    let is_tiny = !unique && count <= FEW_UPDATES && places <= FEW_PLACES;
    if (is_tiny || is_one_hot && b.ty(updates[0]).elements() > SERIAL_UPDATES)
        && aligned
        && fills_the_rest
        && b.can_apply(combiner)
    {
        return Some(by_selects(b, access, arrays, updates, combiner));
    }
    if unique {
        return None;
    }

    let worth_a_pass = |elements: usize| count > SERIAL_UPDATES && elements / ELEMENTS_PER_UPDATE <= count;
    if combiner.results[..] == combiner.params[arrays.len()..] {
        return (aligned && worth_a_pass(places)).then(|| {
            let indices = last_writers(b, access);
            b.scatter(arrays, indices, updates, access.indexing.clone(), true, combiner.clone())
        });
    }
    let (&[array], &[update]) = (arrays, updates) else { return None };
    let step = b.node(combiner.results[0]).filter(|step| step.operands == combiner.params)?;
    let OpKind::Binary(op) = step.kind else { return None };
    if count <= SERIAL_UPDATES {
        return None;
    }
    Some(smallvec![with_atomics(b, access, array, update, op, worth_a_pass(b.ty(array).elements()))?])
}

/// Offers each update in turn to every place of the array.
fn by_selects(b: &mut Builder, access: &Access, arrays: &[Value], updates: &[Value], combiner: &Region) -> Values {
    let index_dims = access.index_dims();
    let mut parts = vec![(access.columns(b), Values::from(updates))];
    for dim in access.listed_dims() {
        let mut cut = |values: &Values, dim: usize, at: usize| -> Values {
            values.iter().map(|&value| b.slice_along(value, dim, at..at + 1)).collect()
        };
        let cases = parts.iter().flat_map(|part| (0..access.windows[index_dims[dim]]).map(move |at| (part, at)));
        parts =
            cases.map(|((starts, updates), at)| (cut(starts, dim, at), cut(updates, index_dims[dim], at))).collect();
    }

    let (shape, to_array) = (&access.array, access.to_array());
    let start_dims: Vec<_> = index_dims.iter().map(|&dim| to_array[dim]).chain([None]).collect();
    parts.into_iter().fold(arrays.into(), |arrays: Values, (starts, updates)| {
        let mut hit = b.splat(ArrayType::new(DType::Bool, shape), 1);
        for (start, &dim) in starts.into_iter().zip(&access.indexing.index_map) {
            let (place, start) = (b.iota(b.dtype(start), shape, dim), b.arrange(start, &start_dims, shape));
            let here = b.compare(Direction::Eq, place, start);
            hit = b.binary(BinaryOp::And, hit, here);
        }
        let mut arguments = arrays.clone();
        arguments.extend(updates.into_iter().map(|update| b.arrange(update, &to_array, shape)));
        b.apply(combiner, &arguments).into_iter().zip(arrays).map(|(new, old)| b.select(hit, new, old)).collect()
    })
}

/// The indices of an overwriting scatter, with each that a later update repeats moved out of bounds.
fn last_writers(b: &mut Builder, access: &Access) -> Value {
    let Indexing { index_map, array_batch, index_batch, .. } = &access.indexing;
    let index_shape = b.shape(access.indices);
    let shape = &index_shape[..index_shape.len() - 1];
    let dtype = if b.ty(access.indices).elements() <= 1 << 30 { DType::I32 } else { DType::I64 };

    // The turn in which each update is applied within its batch.
    let (listed, mut turns) = (access.listed_dims(), b.splat(ArrayType::new(dtype, shape), 0));
    let sizes: Dims = listed.iter().map(|&dim| shape[dim]).collect();
    for (&dim, stride) in listed.iter().zip(strides(&sizes)) {
        let (index, stride) = (b.iota(dtype, shape, dim), b.full_like(turns, stride as f64));
        let offset = b.binary(BinaryOp::Multiply, index, stride);
        turns = b.binary(BinaryOp::Add, turns, offset);
    }

    // A table of the last turn at each place has the array's indexed and batched dimensions, and no windows.
    let kept: Dims =
        (0..access.array.len()).filter(|dim| index_map.contains(dim) || array_batch.contains(dim)).collect();
    let renumber = |dims: &Dims| dims.iter().map(|dim| kept.partition_point(|other| other < dim)).collect::<Dims>();
    let mut collapsed = renumber(index_map);
    collapsed.sort_unstable();
    let (index_map, array_batch, index_batch) = (renumber(index_map), renumber(array_batch), index_batch.clone());
    let indexing = Indexing { window_dims: smallvec![], collapsed, index_map, array_batch, index_batch };
    let sizes: Dims = kept.iter().map(|&dim| access.array[dim]).collect();
    let (table, maximum) = (b.splat(ArrayType::new(dtype, &sizes), 0), b.combiner(BinaryOp::Maximum, dtype));
    let table = b.scatter(&[table], access.indices, &[turns], indexing.clone(), false, maximum)[0];

    // An index that is out of bounds already is skipped whether or not it seems to be the last.
    let last = b.gather(table, access.indices, indexing, shape);
    let is_last = b.compare(Direction::Eq, last, turns);
    let is_last = b.broadcast(is_last, &(0..shape.len()).collect::<Dims>(), &index_shape);
    let is_signed = b.dtype(access.indices).class() == Class::Signed;
    let indices = if is_signed { access.indices } else { b.convert(access.indices, DType::I64) };
    let nowhere = b.full_like(indices, -1.0);
    b.select(is_last, indices, nowhere)
}

/// A scatter by a binary op, with a combiner that has an atomic. Declines if it has one already, or can have none.
fn with_atomics(
    b: &mut Builder,
    access: &Access,
    array: Value,
    update: Value,
    op: BinaryOp,
    may_convert: bool,
) -> Option<Value> {
    use BinaryOp::*;
    let dtype = b.dtype(array);
    let wide = match dtype.class() {
        _ if dtype.bits() >= 32 => dtype,
        Class::Float => DType::F32,
        _ => DType::I32,
    };
    let run = |b: &mut Builder, array: Value, update: Value, op: BinaryOp| {
        let combiner = b.combiner(op, b.dtype(array));
        b.scatter(&[array], access.indices, &[update], access.indexing.clone(), false, combiner)[0]
    };
    let (wide_array, wide_update) = (b.convert(array, wide), b.convert(update, wide));
    let result = match op {
        Subtract if may_convert || wide == dtype => {
            let negated = b.unary(UnaryOp::Negate, wide_update);
            run(b, wide_array, negated, Add)
        }
        Maximum | Minimum if may_convert && dtype.is_float() => {
            let [keys, new_keys] = [wide_array, wide_update].map(|floats| ordered_keys(b, floats, op));
            let keys = run(b, keys, new_keys, op);
            let bits = flip_negatives(b, keys);
            let floats = b.bitcast(bits, wide);
            // A NaN that was there before keeps its bits.
            let was_nan = b.compare(Direction::Ne, wide_array, wide_array);
            b.select(was_nan, wide_array, floats)
        }
        Add | Maximum | Minimum | And | Or | Xor if may_convert && wide != dtype => run(b, wide_array, wide_update, op),
        _ => return None,
    };
    Some(b.convert(result, dtype))
}

/// Integers in the order of the floats. A NaN gets the key that wins under `op`, which reads back as a NaN.
fn ordered_keys(b: &mut Builder, floats: Value, op: BinaryOp) -> Value {
    let dtype = if b.dtype(floats) == DType::F64 { DType::I64 } else { DType::I32 };
    let bits = b.bitcast(floats, dtype);
    let keys = flip_negatives(b, bits);
    let Range { low, high } = Range::of_type(dtype);
    let winner = b.splat(b.ty(keys).clone(), if op == BinaryOp::Maximum { high } else { low } as u64);
    let is_nan = b.compare(Direction::Ne, floats, floats);
    b.select(is_nan, winner, keys)
}

/// Inverts all but the sign of each negative integer. This is its own inverse.
fn flip_negatives(b: &mut Builder, bits: Value) -> Value {
    let zero = b.full_like(bits, 0.0);
    let magnitude = b.splat(b.ty(bits).clone(), Range::of_type(b.dtype(bits)).high as u64);
    let (is_negative, flipped) = (b.compare(Direction::Lt, bits, zero), b.binary(BinaryOp::Xor, bits, magnitude));
    b.select(is_negative, flipped, bits)
}
