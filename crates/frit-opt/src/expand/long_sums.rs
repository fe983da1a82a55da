//! Scatters that may add very many terms to one element.
//!
//! Atomic additions to an element are one chain of roundings, so a sum of ones in `f32` would stop at 2^24. They also
//! wait for each other. The cheapest of three remedies applies:
//!
//! - A small table is *privatised*: each piece of the updates gets a copy, and the copies are summed. So too for the
//!   other combiners that have atomics, which only wait.
//! - The sums are carried in `f64`, where a pass over the table and the wider atomics cost less than a branch would.
//! - Otherwise the host branches on a sample of the indices. If that shows a *crowded* place, the sums are in `f64`.

use frit_ir::{Indexing, Op, OpKind, Program, Region, Value};
use frit_types::{ArrayType, BinaryOp, DType, Dims, Direction};
use rustc_hash::{FxHashMap, FxHashSet};
use smallvec::smallvec;

use super::duplicates::is_inside;
use crate::Context;
use crate::builder::{Builder, Term};
use crate::fold::{Access, Range, encode, is_pointwise};
use crate::rewrite::{Rewriter, rewrite};
use crate::survey::{Survey, is_rearrangement, simple_combiner};

/// The most terms that are added to an element in `f32`: if they are equal, they lose about 6e-4 of their sum. Where
/// the remedy costs little the limit is lower, and they lose 7e-5.
pub(crate) const MAX_TERMS: usize = 1 << 16;
const MAX_TERMS_IF_CHEAP: usize = 1 << 13;
/// So many `f64` fill a sector of a GPU's memory, which is what an atomic works on.
const NARROW_WINDOW: usize = 4;
/// The bytes that are written and read again to hold an element in `f64`.
const WIDENING: usize = 16;

/// The most bytes in a table that is privatised, so that a copy fits in shared memory.
const MAX_TABLE: usize = 32 << 10;
/// A piece has at least so many elements, and so many for each of the table's: fewer if it would have too many terms.
const MIN_PIECE: usize = 4096;
const PIECE_PER_ELEMENT: [usize; 2] = [16, 4];
/// Fewer pieces do not pay for the second pass, and the greater number fills any device.
const PIECES: std::ops::RangeInclusive<usize> = 16..=1024;

/// One update of so many is sampled. A place with [`MAX_TERMS`] is then seen 256 times, give or take 16.
const SAMPLING: usize = 256;
/// The samples are counted in buckets, which get so many each if the indices are even.
const SAMPLES_PER_BUCKET: usize = 4;

#[derive(Clone, Copy, PartialEq)]
enum Remedy {
    Privatise { pieces: usize },
    Widen,
    Sample,
}

pub(crate) fn block_scatters(program: Program, context: &Context) -> Program {
    let (survey, mut remedies, mut producers) = (Survey::of(&program), FxHashMap::default(), FxHashMap::default());
    let mut pending = vec![(&program.body, context.branch_bytes)];
    while let Some((region, branch_bytes)) = pending.pop() {
        for op in &region.ops {
            // The host cannot branch inside a grid.
            let inside = if matches!(op.kind, OpKind::Grid { .. }) { usize::MAX } else { branch_bytes };
            pending.extend(op.regions.iter().map(|region| (region, inside)));
            let Some(remedy) = choose(&survey, op, branch_bytes) else { continue };
            remedies.insert(op.results[0], remedy);
            producers.extend((remedy == Remedy::Sample).then(|| (op.results[0], producers_of(&survey, region, op))));
        }
    }
    if remedies.is_empty() {
        return program;
    }
    let moved: FxHashSet<Value> = producers.values().flat_map(|region| &region.ops).map(|op| op.results[0]).collect();
    rewrite(&program, &|rewriter, op| {
        let result = op.results.first()?;
        if moved.contains(result) {
            // Nothing uses this. A true copy would take the place of those in the branches.
            return Some(smallvec![rewriter.b.splat(survey.types[*result].clone(), 0)]);
        }
        let (remedy, operands) = (*remedies.get(result)?, rewriter.values(&op.operands));
        let (access, by) = with_atomics(&survey, op)?;
        let access = Access { indices: operands[1], ..access };
        Some(smallvec![match remedy {
            Remedy::Privatise { pieces } =>
                privatised(&mut rewriter.b, &access, [operands[0], operands[2]], by, pieces),
            Remedy::Widen => summed_in(&mut rewriter.b, &access, [operands[0], operands[2]], DType::F64),
            Remedy::Sample => by_sample(rewriter, &access, &producers[result]),
        }])
    })
}

/// Of a scatter whose updates may meet, and which atomics can do: also its combiner.
fn with_atomics(survey: &Survey, op: &Op) -> Option<(Access, BinaryOp)> {
    use BinaryOp::*;
    let OpKind::Scatter { indexing, unique: false } = &op.kind else { return None };
    let [array, windows] = [0, 2].map(|k| &survey.types[op.operands[k]]);
    let by = simple_combiner(&op.regions[0])?;
    let has_atomic = by == Add || array.dtype.is_integer() && matches!(by, Maximum | Minimum | And | Or | Xor);
    let (array, windows, indexing) = (array.shape.clone(), windows.shape.clone(), (**indexing).clone());
    has_atomic.then_some((Access { array, indices: op.operands[1], windows, indexing }, by))
}

fn choose(survey: &Survey, op: &Op, branch_bytes: usize) -> Option<Remedy> {
    let (access, _) = with_atomics(survey, op)?;
    let [table, indices, updates] = [0, 1, 2].map(|k| &survey.types[op.operands[k]]);
    let (count, length) = (access.count(), access.windows[access.index_dims()[longest_listed(&access)?]]);
    let is_long = |limit: usize| table.dtype == DType::F32 && count > limit;

    let [usual, most] = PIECE_PER_ELEMENT.map(|least| updates.elements() / (least * table.elements()).max(MIN_PIECE));
    let needed = if is_long(MAX_TERMS_IF_CHEAP) { count.div_ceil(MAX_TERMS_IF_CHEAP).min(most) } else { 0 };
    let pieces = usual.min(*PIECES.end()).max(needed);
    let fits = table.bytes() <= MAX_TABLE && table.dtype.bits() >= 32 && pieces <= length;
    if fits && pieces >= *PIECES.start() {
        return Some(Remedy::Privatise { pieces });
    }
    let window: usize = access.indexing.window_dims.iter().map(|&dim| access.windows[dim]).product();
    // What `f64` adds to the traffic, beyond the storing of the indices that a sample would need.
    let atomics = if window > NARROW_WINDOW { updates.bytes() } else { 0 };
    let extra = (WIDENING * table.elements() + atomics).saturating_sub(2 * indices.bytes());
    match extra {
        0 if is_long(MAX_TERMS_IF_CHEAP) => Some(Remedy::Widen),
        _ if !is_long(MAX_TERMS) => None,
        // Windows that overlap may crowd an element though their starts differ.
        _ if extra <= branch_bytes || !access.is_aligned() => Some(Remedy::Widen),
        _ => Some(Remedy::Sample),
    }
}

fn longest_listed(access: &Access) -> Option<usize> {
    let index_dims = access.index_dims();
    access.listed_dims().into_iter().rev().max_by_key(|&dim| access.windows[index_dims[dim]])
}

fn summed_in(b: &mut Builder, access: &Access, [table, updates]: [Value; 2], dtype: DType) -> Value {
    let ([sums, terms], add) = ([table, updates].map(|x| b.convert(x, dtype)), b.combiner(BinaryOp::Add, dtype));
    let sums = b.scatter(&[sums], access.indices, &[terms], access.indexing.clone(), false, add)[0];
    b.convert(sums, b.dtype(table))
}

fn privatised(b: &mut Builder, access: &Access, [table, updates]: [Value; 2], by: BinaryOp, pieces: usize) -> Value {
    let listed = longest_listed(access).expect("a scatter with pieces lists updates");
    let (dim, dtype) = (access.index_dims()[listed], b.dtype(table));
    // A number that divides the updates saves their padding, and pieces of whole vectors have wide loads.
    let size = access.windows[dim];
    let dividing = (pieces.div_ceil(2)..=2 * pieces).filter(|&n| size.is_multiple_of(n));
    let dividing = dividing.min_by_key(|n| (size >= 64 * n && !size.is_multiple_of(8 * n), n.abs_diff(pieces)));
    let length = dividing.map_or(size.div_ceil(pieces).next_multiple_of(8), |pieces| size / pieces);
    let pieces = size.div_ceil(length);

    let identity = match by {
        BinaryOp::Maximum => Range::of_type(dtype).low as u64,
        BinaryOp::Minimum => Range::of_type(dtype).high as u64,
        BinaryOp::And => u64::MAX,
        _ => encode(dtype, -0.0),
    };
    let nothing = b.splat(ArrayType::scalar(dtype), identity);
    let anywhere = b.splat(ArrayType::scalar(b.dtype(access.indices)), 0);
    let [indices, updates] = [(access.indices, listed, anywhere), (updates, dim, nothing)].map(|(array, dim, fill)| {
        let mut ty = b.ty(array).clone();
        ty.shape[dim] = pieces * length;
        let pad = OpKind::Pad { low: smallvec![0; ty.rank()], interior: smallvec![0; ty.rank()] };
        let padded = b.op(pad, &[array, fill], ty.clone());
        ty.shape[dim] = length;
        ty.shape.insert(dim, pieces);
        b.reshape(padded, &ty.shape)
    });
    let after = |cut: usize, dims: &Dims| dims.iter().map(|&dim| dim + usize::from(dim >= cut)).collect::<Dims>();
    let old = &access.indexing;
    let indexing = Indexing {
        window_dims: after(dim, &old.window_dims),
        collapsed: after(0, &old.collapsed),
        index_map: after(0, &old.index_map),
        array_batch: [0].into_iter().chain(after(0, &old.array_batch)).collect(),
        index_batch: [listed].into_iter().chain(after(listed, &old.index_batch)).collect(),
    };
    let (copies, combiner) =
        (b.broadcast(nothing, &[], &[&[pieces], &access.array[..]].concat()), b.combiner(by, dtype));
    let copies = b.scatter(&[copies], indices, &[updates], indexing, false, combiner)[0];
    let combiner = b.combiner(by, dtype);
    let totals = b.reduce(&[copies], &[nothing], &[0], combiner)[0];
    b.binary(by, table, totals)
}

/// The ops that would fuse into a scatter and serve nothing else, as a region that yields its table and its updates.
/// They move into its branches, or the updates would have to be stored.
fn producers_of(survey: &Survey, region: &Region, scatter: &Op) -> Region {
    let results = smallvec![scatter.operands[0], scatter.operands[2]];
    let (mut producers, mut uses) = (Region { results, ..Region::default() }, FxHashMap::<Value, usize>::default());
    producers.results.iter().for_each(|&value| *uses.entry(value).or_default() += 1);
    for op in region.ops.iter().rev() {
        let fuses = is_pointwise(&op.kind)
            || is_rearrangement(&op.kind)
            || matches!(op.kind, OpKind::Gather(_) | OpKind::Slice { .. } | OpKind::Concatenate { .. });
        if fuses && uses.get(&op.results[0]) == Some(&survey.uses[op.results[0]]) {
            op.operands.iter().for_each(|&value| *uses.entry(value).or_default() += 1);
            producers.ops.push(op.clone());
        }
    }
    producers.ops.reverse();
    producers
}

fn by_sample(rewriter: &mut Rewriter, access: &Access, producers: &Region) -> Value {
    let is_crowded = is_crowded(&mut rewriter.b, access);
    let branches = [DType::F32, DType::F64].map(|dtype| {
        rewriter.b.enter(&[]);
        let operands = rewriter.inline_with(producers, &[], |rewriter, op| Some(rewriter.op(op)));
        let sums = summed_in(&mut rewriter.b, access, [operands[0], operands[1]], dtype);
        if dtype == DType::F32 {
            return rewriter.b.leave(smallvec![sums]);
        }
        // This keeps the branch on the host, so that the usual case has the kernels that it would have alone.
        let sums = rewriter.b.emit(OpKind::Barrier, &[sums], Vec::new(), &rewriter.b.types(&[sums]));
        rewriter.b.leave(sums)
    });
    let (index, ty) = (rewriter.b.convert(is_crowded, DType::I32), ArrayType::new(DType::F32, &access.array));
    rewriter.b.emit(OpKind::Case, &[index], branches.into(), &[ty])[0]
}

/// Whether some place seems to get more than [`MAX_TERMS`] updates. Sharing a bucket can only make it seem so.
fn is_crowded(b: &mut Builder, access: &Access) -> Value {
    let (shape, width) = (b.shape(access.indices), access.indexing.index_map.len());
    let samples = b.ty(access.indices).elements() / width / SAMPLING;
    let buckets = (samples / SAMPLES_PER_BUCKET).next_power_of_two();

    // Each run of updates gives one sample, from a place in it that follows no pattern.
    let run = b.iota(DType::U64, &[samples], 0);
    let [picked] = b.formula([run], |[run]| [run * SAMPLING as i64 + (mix(run) & (SAMPLING as i64 - 1))]);
    let strides = frit_types::strides(&shape[..shape.len() - 1]);
    let coordinate = |b: &mut Builder, dim: usize| {
        b.formula([picked], |[picked]| [(picked / strides[dim] as i64).binary(BinaryOp::Remainder, shape[dim] as i64)])
            [0]
    };
    let coordinates: Vec<Value> = (0..strides.len()).map(|dim| coordinate(b, dim)).collect();
    let columns: Vec<Value> = coordinates.iter().map(|&column| b.reshape(column, &[samples, 1])).collect();
    let (at, all) = (b.concatenate(&columns, 1), (0..strides.len()).collect::<Dims>());
    let rows = Indexing { window_dims: smallvec![1], collapsed: all.clone(), index_map: all, ..Indexing::default() };
    let sample = Access { indices: b.gather(access.indices, at, rows, &[samples, width]), ..access.clone() };

    let starts = sample.columns(b).into_iter().map(|column| b.reshape(column, &[samples])).collect::<Vec<_>>();
    let batches = access.indexing.index_batch.iter().map(|&dim| coordinates[dim]);
    let hash = starts.into_iter().chain(batches).fold(b.full_like(run, 0.0), |hash, part| {
        b.formula([hash, part], |[hash, part]| [mix(hash + part.to(DType::U64))])[0]
    });
    let is_inside = is_inside(b, &sample);
    let [bucket] = b.formula([is_inside, hash], |[is_inside, hash]| {
        [is_inside.select((hash & (buckets as i64 - 1)).to(DType::I32), -1)]
    });
    let [counts, ones] = [(buckets, 0), (samples, 1)].map(|(size, n)| b.splat(ArrayType::new(DType::I32, &[size]), n));
    let (bucket, add) = (b.reshape(bucket, &[samples, 1]), b.combiner(BinaryOp::Add, DType::I32));
    let cells = Indexing { collapsed: smallvec![0], index_map: smallvec![0], ..Indexing::default() };
    let counts = b.scatter(&[counts], bucket, &[ones], cells, false, add)[0];
    let limit = b.full_like(counts, (MAX_TERMS / SAMPLING) as f64);
    let is_over = b.compare(Direction::Gt, counts, limit);
    b.any(is_over)
}

/// Multiplicative hashing of a `u64`, in two rounds, by 2^64 over the golden ratio.
fn mix(x: Term) -> Term {
    (0..2).fold(x, |x, _| {
        let product = x * 0x9e37_79b9_7f4a_7c15_u64.cast_signed();
        product ^ (product >> 32)
    })
}
