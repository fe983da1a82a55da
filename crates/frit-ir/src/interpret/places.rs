//! Masked loads, stores and atomics.

use frit_types::Dims;

use super::array::{Array, build, indices, position};
use super::scalar;
use crate::{Change, Literal, Place};

/// Where in the array the element at `index` lies, unless it is masked off or outside.
fn locate(place: &Place, args: &[Array<'_>], index: &[usize]) -> Option<Dims> {
    let coordinate = |(dim, &size): (usize, &usize)| {
        let start = &args[Place::INDICES + dim];
        let steps = if place.steps[dim] == 0 { 0 } else { index[place.along[dim]] as i128 };
        let coordinate = start.integer(&index[..start.ty.rank()]) + steps * i128::from(place.steps[dim]);
        usize::try_from(coordinate).ok().filter(|&coordinate| coordinate < size)
    };
    args[0].ty.shape.iter().enumerate().map(coordinate).collect::<Option<_>>().filter(|_| args[1].bits(index) != 0)
}

pub(super) fn load(place: &Place, args: &[Array<'_>]) -> Literal {
    build(args[2].ty, |index| locate(place, args, index).map_or(args[2].bits(index), |at| args[0].bits(&at)))
}

/// The changed array, and what was there before.
pub(super) fn change(place: &Place, change: Change, args: &[Array<'_>]) -> [Literal; 2] {
    let (array, data, dtype) = (&args[0], &args[2], args[0].ty.dtype);
    let mut elements: Vec<u64> = (0..array.ty.elements()).map(|position| array.data.bits(position)).collect();
    let apply = |index: Dims| {
        let Some(at) = locate(place, args, &index) else { return 0 };
        let element = &mut elements[position(&array.ty.shape, &at)];
        let new = match change.combiner() {
            Some(op) => scalar::binary(op, dtype, *element, data.bits(&index)),
            None if change == Change::SwapIfEqual && *element != args[args.len() - 1].bits(&index) => *element,
            None => data.bits(&index),
        };
        std::mem::replace(element, new)
    };
    let before = Literal::from_bits(dtype, indices(&data.ty.shape).map(apply));
    [Literal::from_bits(dtype, elements), before]
}
