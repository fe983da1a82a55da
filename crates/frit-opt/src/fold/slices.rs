//! Ops that cut arrays and join them. A slice moves towards the array that holds its elements.

use frit_ir::{OpKind, Value, Values};
use frit_types::Dims;
use smallvec::smallvec;

use super::constants::splat_bits;
use super::{Spread, is_sliced_from};
use crate::builder::{Builder, Node};

/// The most pieces that a rule gives a concatenation. Without a limit, an array that grows piece by piece would take
/// quadratic time.
const MAX_PIECES: usize = 16;

/// The longest dimension in which an update at a fixed place becomes a concatenation. Along a longer one, it is
/// better done in place.
const SHORT: usize = 8;

/// So many elements are worth a few scalar ops to keep them out of memory.
const LARGE: usize = 1 << 16;

pub(super) fn slice(b: &mut Builder, x: Value, starts: &[usize], strides: &[usize], shape: &[usize]) -> Option<Value> {
    let (from, rank) = (b.shape(x), shape.len());
    if from[..] == *shape {
        return Some(x);
    }
    if (0..rank).any(|dim| shape[dim] == 1 && strides[dim] != 1) {
        let strides: Dims = (0..rank).map(|dim| if shape[dim] == 1 { 1 } else { strides[dim] }).collect();
        return Some(b.slice(x, starts, &strides, shape));
    }
    let spread = Spread::of(b, x);
    if spread.varying().next().is_none() {
        return Some(spread.build(b, shape));
    }
    if spread.source != x {
        let pick = |of: &[usize], unit| spread.dims.iter().map(|dim| dim.map_or(unit, |dim| of[dim])).collect::<Dims>();
        let part = b.slice(spread.source, &pick(starts, 0), &pick(strides, 1), &pick(shape, 1));
        return Some(b.arrange(part, &spread.dims, shape));
    }

    let inner = b.node(x).filter(|_| b.may_descend())?;
    let last = |dim: usize| starts[dim] + (shape[dim] - 1) * strides[dim];
    match &inner.kind {
        OpKind::Iota { .. } if starts[0] == 0 && strides[0] == 1 => Some(b.iota(inner.ty.dtype, shape, 0)),
        OpKind::Slice { starts: origin, strides: steps } => {
            let starts: Dims = (0..rank).map(|dim| origin[dim] + starts[dim] * steps[dim]).collect();
            let strides: Dims = (0..rank).map(|dim| strides[dim] * steps[dim]).collect();
            Some(b.slice(inner.operands[0], &starts, &strides, shape))
        }
        OpKind::Reverse { dims } => {
            let mirror = |dim: usize| if dims.contains(&dim) { from[dim] - 1 - last(dim) } else { starts[dim] };
            let part = b.slice(inner.operands[0], &(0..rank).map(mirror).collect::<Dims>(), strides, shape);
            Some(b.reverse(part, dims))
        }
        OpKind::Pad { low, interior } if interior.iter().all(|&gap| gap == 0) => {
            let sizes = b.shape(inner.operands[0]);
            let ends = |dim: usize| (starts[dim] as i64 - low[dim], last(dim) as i64 - low[dim], sizes[dim] as i64);
            if (0..rank).map(ends).any(|(first, last, size)| last < 0 || first >= size) {
                return Some(b.broadcast(inner.operands[1], &[], shape));
            }
            (0..rank).map(ends).all(|(first, last, size)| first >= 0 && last < size).then(|| {
                let starts: Dims = (0..rank).map(|dim| ends(dim).0 as usize).collect();
                b.slice(inner.operands[0], &starts, strides, shape)
            })
        }
        // Looking at one element should not make the whole array be stored.
        OpKind::Select if shape.iter().all(|&size| size == 1) && inner.ty.elements() >= LARGE => {
            let [predicate, x, y] = [0, 1, 2].map(|at| b.slice(inner.operands[at], starts, strides, shape));
            Some(b.select(predicate, x, y))
        }
        &OpKind::Concatenate { dim } => {
            // Each piece that the slice meets, with the slice's start and size in it.
            let (mut parts, mut offset) = (Vec::new(), 0);
            let taken_before = |end: usize| end.saturating_sub(starts[dim]).div_ceil(strides[dim]).min(shape[dim]);
            for &piece in &inner.operands {
                let end = offset + b.ty(piece).shape[dim];
                let (first, count) = (taken_before(offset), taken_before(end) - taken_before(offset));
                if count > 0 {
                    parts.push((piece, starts[dim] + first * strides[dim] - offset, count));
                }
                offset = end;
            }
            if parts.len() == inner.operands.len() || parts.len() > MAX_PIECES {
                return None;
            }
            let (mut starts, mut shape) = (Dims::from(starts), Dims::from(shape));
            let cut = |(piece, start, count)| {
                (starts[dim], shape[dim]) = (start, count);
                b.slice(piece, &starts, strides, &shape)
            };
            let pieces: Values = parts.into_iter().map(cut).collect();
            Some(b.concatenate(&pieces, dim))
        }
        _ => None,
    }
}

pub(super) fn reverse(b: &mut Builder, x: Value, dims: &[usize]) -> Option<Value> {
    let inner = b.node(x);
    let (source, before) = match inner.as_deref() {
        Some(Node { kind: OpKind::Reverse { dims }, operands, .. }) => (operands[0], &dims[..]),
        _ => (x, &[][..]),
    };
    let spread = Spread::of(b, source);
    let mut flipped: Dims = spread.varying().filter(|dim| dims.contains(dim) != before.contains(dim)).collect();
    flipped.sort_unstable();
    match flipped[..] {
        [] => Some(source),
        _ => (source != x || flipped[..] != *dims).then(|| b.reverse(source, &flipped)),
    }
}

pub(super) fn pad(b: &mut Builder, node: &Node, low: &[i64], interior: &[usize]) -> Option<Value> {
    let (x, fill, shape) = (node.operands[0], node.operands[1], &node.ty.shape);
    let (from, spread) = (b.shape(x), Spread::of(b, x));
    let same_splat = splat_bits(b, x).is_some_and(|bits| splat_bits(b, fill) == Some(bits));
    if from.contains(&0) || same_splat || spread.source == fill {
        return Some(b.broadcast(fill, &[], shape));
    }
    let only_crops = |dim: usize| {
        (interior[dim] == 0 || from[dim] == 1) && low[dim] <= 0 && shape[dim] as i64 - low[dim] <= from[dim] as i64
    };
    (0..shape.len()).all(only_crops).then(|| {
        let starts: Dims = low.iter().map(|&low| -low as usize).collect();
        b.slice(x, &starts, &vec![1; shape.len()], shape)
    })
}

pub(super) fn concatenate(b: &mut Builder, operands: &[Value], dim: usize) -> Option<Value> {
    let mut pieces = Values::new();
    for (position, operand) in operands.iter().enumerate() {
        let room = MAX_PIECES.saturating_sub(pieces.len() + operands.len() - position - 1);
        let nested = b.node(*operand).filter(|node| node.kind == OpKind::Concatenate { dim });
        let nested = nested.filter(|node| node.operands.len() <= room);
        for &piece in nested.as_ref().map_or(std::slice::from_ref(operand), |node| &node.operands) {
            if b.ty(piece).elements() == 0 {
                continue;
            }
            match pieces.last().and_then(|&previous| join(b, previous, piece, dim)) {
                Some(joined) => *pieces.last_mut()? = joined,
                None => pieces.push(piece),
            }
        }
    }
    match pieces[..] {
        [only] => Some(only),
        _ => (pieces[..] != *operands).then(|| b.concatenate(&pieces, dim)),
    }
}

/// Two neighbours as one value, if they are equal splats or adjacent slices of one array.
fn join(b: &mut Builder, first: Value, second: Value, dim: usize) -> Option<Value> {
    let (one, two) = (b.node(first)?, b.node(second)?);
    let mut ty = one.ty.clone();
    ty.shape[dim] += two.ty.shape[dim];
    match (&one.kind, &two.kind) {
        (OpKind::Constant(x), OpKind::Constant(y)) if x.splat()? == y.splat()? => Some(b.splat(ty, x.bits(0))),
        (OpKind::Slice { starts, strides }, next) if one.operands == two.operands => {
            let mut after = starts.clone();
            after[dim] += one.ty.shape[dim] * strides[dim];
            let adjacent = *next == OpKind::Slice { starts: after, strides: strides.clone() };
            // A slice of a concatenation would be split again.
            let whole = matches!(b.kind(one.operands[0]), Some(OpKind::Concatenate { .. }));
            (adjacent && !whole).then(|| b.slice(one.operands[0], starts, strides, &ty.shape))
        }
        _ => None,
    }
}

pub(super) fn dynamic_slice(b: &mut Builder, node: &mut Node) -> Option<Value> {
    let (x, shape) = (node.operands[0], &node.ty.shape);
    let spread = Spread::of(b, x);
    if spread.varying().next().is_none() {
        return Some(spread.build(b, shape));
    }
    let starts = clamp_starts(b, &mut node.operands[1..], &b.shape(x), shape)?;
    Some(b.slice(x, &starts, &vec![1; shape.len()], shape))
}

pub(super) fn dynamic_update_slice(b: &mut Builder, node: &mut Node) -> Option<Value> {
    let (x, update, shape) = (node.operands[0], node.operands[1], &node.ty.shape);
    let window = b.shape(update);
    if window.contains(&0) || splat_bits(b, x).is_some_and(|bits| splat_bits(b, update) == Some(bits)) {
        return Some(x);
    }
    let starts = clamp_starts(b, &mut node.operands[2..], shape, &window);
    if is_sliced_from(b, update, x, &node.operands[2..]) {
        return Some(x);
    }
    let starts = starts.filter(|_| shape.iter().zip(&window).all(|(size, part)| size == part || *size <= SHORT))?;
    Some(splice(b, x, update, &starts))
}

/// Puts an update into an array at a fixed place, by concatenation.
fn splice(b: &mut Builder, x: Value, update: Value, starts: &[usize]) -> Value {
    let (shape, window) = (b.shape(x), b.shape(update));
    let Some(dim) = (0..shape.len()).find(|&dim| shape[dim] != window[dim]) else { return update };
    let (start, end) = (starts[dim], starts[dim] + window[dim]);
    let [before, middle, after] = [0..start, start..end, end..shape[dim]].map(|part| b.slice_along(x, dim, part));
    let middle = splice(b, middle, update, starts);
    b.concatenate(&[before, middle, after], dim)
}

/// Replaces each start that clamping leaves one value by that value. Returns the starts if all are so.
fn clamp_starts(b: &mut Builder, starts: &mut [Value], shape: &[usize], window: &[usize]) -> Option<Dims> {
    let mut fixed: Dims = smallvec![];
    for (dim, start) in starts.iter_mut().enumerate() {
        let range = b.range(*start);
        let [low, high] = [range.low, range.high].map(|end| end.clamp(0, (shape[dim] - window[dim]) as i128));
        if low == high {
            *start = b.splat(b.ty(*start).clone(), low as u64);
            fixed.push(low as usize);
        }
    }
    (fixed.len() == shape.len()).then_some(fixed)
}
