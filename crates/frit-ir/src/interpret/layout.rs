//! Ops that only move elements: each says where an element of its result comes from.

use frit_types::{ArrayType, Dims};

use super::array::{Array, assemble, replaced};
use crate::signature::{other_dims, spanned_dims};
use crate::{Indexing, OpKind};

/// The element of the result at `index`.
pub(super) fn element(kind: &OpKind, args: &[Array<'_>], result: &ArrayType, index: &[usize]) -> u64 {
    let (x, shape) = (&args[0], &args[0].ty.shape);
    let read = |coordinate: &dyn Fn(usize) -> usize| x.bits(&(0..shape.len()).map(coordinate).collect::<Dims>());
    match kind {
        OpKind::Broadcast { dims } => read(&|d| if shape[d] == 1 { 0 } else { index[dims[d]] }),
        OpKind::Transpose { permutation } => x.bits(&assemble(shape.len(), &[(permutation, index)])),
        OpKind::Slice { starts, strides } => read(&|d| starts[d] + index[d] * strides[d]),
        OpKind::Reverse { dims } => read(&|d| if dims.contains(&d) { shape[d] - 1 - index[d] } else { index[d] }),
        OpKind::Windows(slides) => read(&|d| {
            let sliding = slides.iter().zip(&index[shape.len()..]).find(|(slide, _)| slide.dim == d);
            sliding.map_or(index[d], |(slide, place)| index[d] * slide.stride + place * slide.dilation)
        }),
        OpKind::Pad { low, interior } => {
            let source = (0..shape.len()).map(|d| unpad(index[d], low[d], interior[d] + 1, shape[d]));
            source.collect::<Option<Dims>>().map_or(args[1].bits(&[]), |source| x.bits(&source))
        }
        OpKind::Concatenate { dim } => {
            let (mut part, mut coordinate) = (0, index[*dim]);
            while coordinate >= args[part].ty.shape[*dim] {
                coordinate -= args[part].ty.shape[*dim];
                part += 1;
            }
            args[part].bits(&replaced(index, *dim, coordinate))
        }
        OpKind::DynamicSlice => read(&|d| clamp(args[1 + d].integer(&[]), shape[d] - result.shape[d]) + index[d]),
        OpKind::DynamicUpdateSlice => {
            let update = &args[1];
            let inside = update.ty.shape.iter().enumerate().map(|(d, &size)| {
                index[d].checked_sub(clamp(args[2 + d].integer(&[]), shape[d] - size)).filter(|&i| i < size)
            });
            inside.collect::<Option<Dims>>().map_or(x.bits(index), |inside| update.bits(&inside))
        }
        OpKind::Gather(indexing) => {
            let places = locate(indexing, x.ty, &args[1], result, index);
            read(&|d| clamp(places[d].start, places[d].last_start) + places[d].offset)
        }
        _ => unreachable!("{} does more than move elements", kind.name()),
    }
}

fn clamp(start: i128, last_start: usize) -> usize {
    start.clamp(0, last_start as i128) as usize
}

/// Which of `size` elements lies at `coordinate`, once they are spread `step` apart after `low` elements of padding.
pub(super) fn unpad(coordinate: usize, low: i64, step: usize, size: usize) -> Option<usize> {
    let spread = usize::try_from(coordinate as i128 - i128::from(low)).ok()?;
    (spread.is_multiple_of(step) && spread / step < size).then_some(spread / step)
}

/// Where an element of a gather's or scatter's window lies, along one dimension of the array.
pub(super) struct WindowPlace {
    /// Where the indices say that the window starts.
    pub start: i128,
    /// The greatest start at which the window fits.
    pub last_start: usize,
    pub offset: usize,
}

/// The place along each dimension of `array`, which is not empty, of the element of `windows` at `index`.
pub(super) fn locate(
    indexing: &Indexing,
    array: &ArrayType,
    indices: &Array<'_>,
    windows: &ArrayType,
    index: &[usize],
) -> Vec<WindowPlace> {
    let mut places: Vec<_> =
        array.shape.iter().map(|size| WindowPlace { start: 0, last_start: size - 1, offset: 0 }).collect();
    for (&dim, &window_dim) in spanned_dims(indexing, array.rank()).iter().zip(&indexing.window_dims) {
        places[dim].last_start = array.shape[dim] - windows.shape[window_dim];
        places[dim].offset = index[window_dim];
    }
    let outer: Dims = other_dims(windows.rank(), &indexing.window_dims).iter().map(|&dim| index[dim]).collect();
    for (entry, &dim) in indexing.index_map.iter().enumerate() {
        places[dim].start = indices.integer(&[&outer[..], &[entry]].concat());
    }
    for (&dim, &index_dim) in indexing.array_batch.iter().zip(&indexing.index_batch) {
        places[dim].start = outer[index_dim] as i128;
    }
    places
}
