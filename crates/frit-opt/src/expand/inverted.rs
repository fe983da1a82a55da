//! Scatters by a constant table, such as the gradient of a permutation or of a quaternion's product.
//!
//! The table is inverted at compile time, so each place gathers its own few updates, in their order and without atomics.

use frit_ir::{Indexing, Literal, OpKind, Region, Value};
use frit_types::{DType, Dims, strides};

use crate::builder::Builder;
use crate::fold::Access;

/// The most updates that a place may get, each of which takes a gather, and the longest table that is inverted.
const MAX_ROUNDS: usize = 4;
const MAX_PLACES: usize = 1 << 12;

/// The windows must be aligned, and fill the dimensions that are not indexed.
pub(super) fn scatter(
    b: &mut Builder,
    access: &Access,
    [array, updates]: [Value; 2],
    combiner: &Region,
) -> Option<Value> {
    let mut indexed = access.indexing.index_map.clone();
    indexed.sort_unstable();
    let sizes: Dims = indexed.iter().map(|&dim| access.array[dim]).collect();
    let sources = sources(b, access, &indexed, &sizes)?;
    let rounds = sources.iter().map(Vec::len).max().filter(|&rounds| rounds <= MAX_ROUNDS)?;
    // Every round goes through the whole array, so most of it must be hit.
    if rounds * sources.len() > 2 * access.count() {
        return None;
    }
    let index_dims = access.index_dims();
    let listed: Dims = index_dims.iter().map(|&dim| access.windows[dim]).collect();
    let indexing = Indexing {
        window_dims: (0..access.array.len()).filter(|dim| !indexed.contains(dim)).collect(),
        collapsed: index_dims.clone(),
        index_map: index_dims,
        array_batch: Dims::new(),
        index_batch: Dims::new(),
    };
    Some((0..rounds).fold(array, |old, round| {
        let coordinates = sources.iter().flat_map(|turns| {
            let turn = turns.get(round).copied().unwrap_or(0);
            listed.iter().zip(strides(&listed)).map(move |(size, stride)| (turn / stride % size) as u64)
        });
        let table = b.constant(Literal::from_bits(DType::I32, coordinates), &[&sizes[..], &[listed.len()]].concat());
        let gathered = b.gather(updates, table, indexing.clone(), &access.array);
        let is_hit = Literal::from_bits(DType::Bool, sources.iter().map(|turns| u64::from(round < turns.len())));
        let is_hit = b.constant(is_hit, &sizes);
        let (is_hit, new) = (b.broadcast(is_hit, &indexed, &access.array), b.apply(combiner, &[old, gathered])[0]);
        b.select(is_hit, new, old)
    }))
}

/// For each place of the `indexed` dimensions: the numbers of the updates that go there.
fn sources(b: &Builder, access: &Access, indexed: &[usize], sizes: &[usize]) -> Option<Vec<Vec<usize>>> {
    let Indexing { index_map, array_batch, .. } = &access.indexing;
    let Some(OpKind::Constant(table)) = b.kind(access.indices) else { return None };
    if table.splat().is_some() || !array_batch.is_empty() || access.places().max(access.count()) > MAX_PLACES {
        return None;
    }
    let (mut sources, steps) = (vec![vec![]; access.places()], strides(sizes));
    for turn in 0..access.count() {
        let offsets = index_map.iter().enumerate().map(|(entry, dim)| {
            let start = table.dtype.integer(table.bits(turn * index_map.len() + entry));
            let start = usize::try_from(start).ok().filter(|&start| start < access.array[*dim])?;
            Some(start * steps[indexed.partition_point(|other| other < dim)])
        });
        offsets.sum::<Option<usize>>().into_iter().for_each(|place| sources[place].push(turn));
    }
    Some(sources)
}
