//! Ops that apply a region to scalars. Each works on n arrays of one shape, as if on one array of n-tuples.

use frit_types::{ArrayType, Dims, Result};

use super::array::{Array, assemble, indices, position, replaced};
use super::layout::{WindowPlace, locate, unpad};
use crate::signature::{other_dims, sizes};
use crate::{Indexing, Literal, WindowDim};

type Tuple = Vec<u64>;

/// Runs the op's region.
type Apply<'a> = &'a mut dyn FnMut(&[u64]) -> Result<Tuple>;

pub(super) fn scatter(indexing: &Indexing, args: &[Array<'_>], combine: Apply<'_>) -> Result<Vec<Literal>> {
    let n = args.len() / 2;
    let (arrays, starts, updates, ty) = (&args[..n], &args[n], &args[n + 1..], args[0].ty);
    let mut results = zip_all(arrays);
    if results.is_empty() {
        return Ok(unzip(arrays, &results));
    }
    let inside = |place: &WindowPlace| {
        usize::try_from(place.start).ok().filter(|&start| start <= place.last_start).map(|start| start + place.offset)
    };
    for index in indices(&updates[0].ty.shape) {
        let places = locate(indexing, ty, starts, updates[0].ty, &index);
        if let Some(target) = places.iter().map(inside).collect::<Option<Dims>>() {
            let old = &mut results[position(&ty.shape, &target)];
            *old = combine(&[&old[..], &zip(updates, &index)].concat())?;
        }
    }
    Ok(unzip(arrays, &results))
}

pub(super) fn reduce(
    dims: &[usize],
    args: &[Array<'_>],
    result: &ArrayType,
    combine: Apply<'_>,
) -> Result<Vec<Literal>> {
    let (arrays, initial) = args.split_at(args.len() / 2);
    let kept = other_dims(arrays[0].ty.rank(), dims);
    let mut results = vec![zip(initial, &[]); result.elements()];
    for index in indices(&arrays[0].ty.shape) {
        let target: Dims = kept.iter().map(|&dim| index[dim]).collect();
        let total = &mut results[position(&result.shape, &target)];
        *total = combine(&[&total[..], &zip(arrays, &index)].concat())?;
    }
    Ok(unzip(arrays, &results))
}

pub(super) fn reduce_window(
    window: &[WindowDim],
    args: &[Array<'_>],
    result: &ArrayType,
    combine: Apply<'_>,
) -> Result<Vec<Literal>> {
    let (arrays, initial) = args.split_at(args.len() / 2);
    let (initial, shape) = (zip(initial, &[]), &arrays[0].ty.shape);
    let window_shape: Dims = window.iter().map(|w| w.size).collect();
    let mut results = Vec::new();
    for index in indices(&result.shape) {
        results.push(indices(&window_shape).try_fold(initial.clone(), |total, offset| {
            let source = window.iter().enumerate().map(|(d, w)| {
                unpad(index[d] * w.stride + offset[d] * w.window_dilation, w.low, w.base_dilation, shape[d])
            });
            let element = source.collect::<Option<Dims>>().map_or(initial.clone(), |source| zip(arrays, &source));
            combine(&[total, element].concat())
        })?);
    }
    Ok(unzip(arrays, &results))
}

pub(super) fn scan(dim: usize, reverse: bool, args: &[Array<'_>], combine: Apply<'_>) -> Result<Vec<Literal>> {
    let (arrays, initial) = args.split_at(args.len() / 2);
    map_lines(arrays, dim, |mut line| {
        let mut total = zip(initial, &[]);
        for step in 0..line.len() {
            let i = if reverse { line.len() - 1 - step } else { step };
            total = combine(&[&total[..], &line[i]].concat())?;
            line[i] = total.clone();
        }
        Ok(line)
    })
}

/// An insertion sort that finds each place by bisection. The standard library's sorts cannot pass on an error, and may
/// panic if the comparator is not an order.
pub(super) fn sort(dim: usize, arrays: &[Array<'_>], comes_before: Apply<'_>) -> Result<Vec<Literal>> {
    map_lines(arrays, dim, |line| {
        let mut sorted: Vec<Tuple> = Vec::new();
        for element in line {
            let (mut low, mut high) = (0, sorted.len());
            while low < high {
                let middle = low.midpoint(high);
                let pairs: Tuple = element.iter().zip(&sorted[middle]).flat_map(|(&a, &b)| [a, b]).collect();
                (low, high) = if comes_before(&pairs)?[0] != 0 { (low, middle) } else { (middle + 1, high) };
            }
            sorted.insert(low, element);
        }
        Ok(sorted)
    })
}

/// Replaces each line of elements along `dim`.
fn map_lines(
    arrays: &[Array<'_>],
    dim: usize,
    mut map: impl FnMut(Vec<Tuple>) -> Result<Vec<Tuple>>,
) -> Result<Vec<Literal>> {
    let ty = arrays[0].ty;
    let across = other_dims(ty.rank(), &[dim]);
    let mut results = vec![Tuple::new(); ty.elements()];
    for outer in indices(&sizes(ty, &across)) {
        let first = assemble(ty.rank(), &[(&across, &outer)]);
        let line = map((0..ty.shape[dim]).map(|i| zip(arrays, &replaced(&first, dim, i))).collect())?;
        for (i, element) in line.into_iter().enumerate() {
            results[position(&ty.shape, &replaced(&first, dim, i))] = element;
        }
    }
    Ok(unzip(arrays, &results))
}

fn zip(arrays: &[Array<'_>], index: &[usize]) -> Tuple {
    arrays.iter().map(|array| array.bits(index)).collect()
}

fn zip_all(arrays: &[Array<'_>]) -> Vec<Tuple> {
    indices(&arrays[0].ty.shape).map(|index| zip(arrays, &index)).collect()
}

/// One literal for each of `arrays`, with its element type.
fn unzip(arrays: &[Array<'_>], tuples: &[Tuple]) -> Vec<Literal> {
    let part =
        |(i, array): (usize, &Array<'_>)| Literal::from_bits(array.ty.dtype, tuples.iter().map(|tuple| tuple[i]));
    arrays.iter().enumerate().map(part).collect()
}

/// How many keys come before each in a stable sort.
pub(super) fn places(keys: &Array) -> Literal {
    let key = |k: usize| (keys.integer(&[k]), k);
    let place = |own: usize| (0..keys.ty.elements()).filter(|&other| key(other) < key(own)).count() as u64;
    Literal::from_bits(keys.ty.dtype, (0..keys.ty.elements()).map(place))
}
