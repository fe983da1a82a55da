//! Scatters whose updates may meet.
//!
//! The planner runs such a scatter in parallel only if a device has an atomic for its combiner: add, minimum, maximum,
//! and, or, xor of 32- or 64-bit integers, and add of such floats. Any other it runs one update at a time. So a tiny
//! scatter becomes selects, and a large one is restated with those combiners where that is possible. Not on a CPU,
//! whose atomics are no faster than updates in turn.
//!
//! Sums and products of 16-bit floats are carried in `f32`: in a copy of the array, or in one row for each update where
//! the array is much larger than they are.

use frit_ir::{OpKind, Region, Value, Values};
use frit_types::{ArrayType, BinaryOp, Class, DType, Direction, UnaryOp};
use smallvec::smallvec;

use super::duplicates::{last_writers, merge};
use super::inverted;
use crate::builder::Builder;
use crate::fold::{Access, Range, splat_bits};
use crate::survey::simple_combiner;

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
    is_simd: bool,
) -> Option<Values> {
    let (index_map, extent) = (&access.indexing.index_map, access.extent());
    let (count, places, aligned) = (access.count(), access.places(), access.is_aligned());
    let worth_a_pass = |elements: usize| count > SERIAL_UPDATES && elements / ELEMENTS_PER_UPDATE <= count;
    if !unique
        && matches!(b.dtype(arrays[0]), DType::F16 | DType::BF16)
        && let Some(op @ (BinaryOp::Add | BinaryOp::Subtract | BinaryOp::Multiply)) = simple_combiner(combiner)
    {
        let is_whole = !aligned || places <= FEW_PLACES.max(count) || worth_a_pass(b.ty(arrays[0]).elements());
        return Some(smallvec![carried(b, access, [arrays[0], updates[0]], op, is_whole, is_simd)]);
    }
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
    if let (&[array], &[update], true) = (arrays, updates, aligned && fills_the_rest && b.can_apply(combiner))
        && let Some(gathered) = inverted::scatter(b, access, [array, update], combiner)
    {
        return Some(smallvec![gathered]);
    }

    if is_simd {
        return None;
    }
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

/// A sum, difference or product of 16-bit floats, which is carried in `f32` and rounded once.
fn carried(
    b: &mut Builder,
    access: &Access,
    [array, updates]: [Value; 2],
    op: BinaryOp,
    is_whole: bool,
    is_simd: bool,
) -> Value {
    let (dtype, updates) = (b.dtype(array), b.convert(updates, DType::F32));
    if is_whole {
        let (wide, combiner) = (b.convert(array, DType::F32), b.combiner(op, DType::F32));
        let totals = scatter(b, access, &[wide], &[updates], &combiner, false, is_simd).unwrap_or_else(|| {
            b.scatter(&[wide], access.indices, &[updates], access.indexing.clone(), false, combiner)
        });
        return b.convert(totals[0], dtype);
    }
    let [indices, totals] = merge(b, access, updates, if op == BinaryOp::Subtract { BinaryOp::Add } else { op });
    let old = b.gather(array, access.indices, access.indexing.clone(), &access.windows);
    let [new] = b.formula([old, totals], |[old, totals]| [old.to(DType::F32).binary(op, totals).to(dtype)]);
    let overwrite = b.region(&[(); 2].map(|()| ArrayType::scalar(dtype)), |_, params| smallvec![params[1]]);
    b.scatter(&[array], indices, &[new], access.indexing.clone(), true, overwrite)[0]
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
