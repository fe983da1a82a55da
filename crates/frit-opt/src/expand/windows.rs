//! Large windows that overlap, as several small ones.
//!
//! A window of several dimensions is separable. One of `a b` elements is a window of `a`, and then one of `b` of those
//! totals that lie `a` apart.

use frit_ir::{OpKind, Value, WindowDim};
use frit_types::{ArrayType, BinaryOp, Dims};

use crate::builder::Builder;

/// A window is factored if each element is read so many times, and if there are so many reads in all: about what a
/// further kernel costs, for each element and for its launch.
const MIN_READS_EACH: usize = 48;
const MIN_READS: usize = 1 << 20;
const IDENTITY: WindowDim = WindowDim { size: 1, stride: 1, low: 0, base_dilation: 1, window_dilation: 1 };

pub(super) fn pays(window: &[WindowDim], result: &ArrayType) -> bool {
    let [size, stride] =
        [|dim: &WindowDim| dim.size, |dim: &WindowDim| dim.stride].map(|of| window.iter().map(of).product::<usize>());
    size / stride > MIN_READS_EACH
        && size.saturating_mul(result.elements()) >= MIN_READS
        && window.iter().all(|dim| dim.base_dilation == 1)
}

pub(super) fn reduce(
    b: &mut Builder,
    [array, initial]: [Value; 2],
    by: BinaryOp,
    window: &[WindowDim],
    shape: &[usize],
) -> Value {
    let ty = ArrayType::new(b.dtype(array), shape);
    if !pays(window, &ty) {
        let combiner = b.combiner(by, ty.dtype);
        return b.emit(OpKind::ReduceWindow { window: window.into() }, &[array, initial], vec![combiner], &[ty])[0];
    }
    let dim =
        (0..window.len()).max_by_key(|&dim| window[dim].size / window[dim].stride).expect("a window has a dimension");
    let own @ WindowDim { size, stride, low, window_dilation: spacing, .. } = window[dim];
    let along = |b: &mut Builder, array: Value, only: WindowDim, length: usize| {
        let (mut window, mut shape): (_, Dims) = (vec![IDENTITY; window.len()], b.shape(array));
        (window[dim], shape[dim]) = (only, length);
        reduce(b, [array, initial], by, &window, &shape)
    };
    let mut others = window.to_vec();
    others[dim] = IDENTITY;
    if others
        .iter()
        .zip(shape)
        .zip(b.shape(array))
        .enumerate()
        .any(|(k, ((other, &to), from))| k != dim && (*other != IDENTITY || to != from))
    {
        let partial = along(b, array, own, shape[dim]);
        return reduce(b, [partial, initial], by, &others, shape);
    }

    let first = (size / stride).isqrt();
    let (second, rest) = (size / first, size % first);
    let reach = (shape[dim] - 1) * stride + (second - 1) * first * spacing + 1;
    let totals = along(b, array, WindowDim { size: first, stride: 1, ..own }, reach);
    let most =
        along(b, totals, WindowDim { size: second, low: 0, window_dilation: first * spacing, ..own }, shape[dim]);
    if rest == 0 {
        return most;
    }
    let last =
        along(b, array, WindowDim { size: rest, low: low - ((size - rest) * spacing) as i64, ..own }, shape[dim]);
    b.binary(by, most, last)
}
