//! The gradients of a strided convolution, for Frit's own kernels.
//!
//! JAX writes them as convolutions of an array that is spread out with zeros. But an input meets only every `stride`th
//! tap, and which ones depends on its *phase*: its place modulo the stride. So the input's gradient is a plain
//! convolution with fewer taps, which has the phases as further channels.

use frit_ir::{DotDims, OpKind, Precision, Slide, Value};
use frit_types::{ArrayType, Axis, Convolution, Dims, Role};
use smallvec::{SmallVec, smallvec};

use crate::builder::Builder;

pub(super) fn can_expand(problem: &Convolution) -> bool {
    let is_plain = |axis: &Axis| axis.dilation == 1 && axis.input as i64 + axis.low > 0;
    let has_work = problem.sizes().multiplications() > 0;
    has_work && (problem.wanted == Role::Filter || problem.axes.iter().all(is_plain))
}

/// The operands and the result are those of the problem.
pub(super) fn expand(b: &mut Builder, problem: &Convolution, operands: [Value; 2], precision: Precision) -> Value {
    let mut gradient = Gradient { b, problem, operands, precision };
    if problem.wanted == Role::Filter { gradient.of_filter() } else { gradient.of_input() }
}

struct Gradient<'a> {
    b: &'a mut Builder,
    problem: &'a Convolution,
    operands: [Value; 2],
    precision: Precision,
}

/// Some phases along an axis, and the taps that each of them meets.
#[derive(Clone, Copy)]
struct Phases {
    first: usize,
    count: usize,
    taps: usize,
}

/// Windows along an axis, of an array with so many zeros before it.
struct Sweep {
    low: i64,
    count: usize,
    stride: usize,
    places: usize,
    dilation: usize,
}

impl Gradient<'_> {
    fn of_filter(&mut self) -> Value {
        let ([input, output], rank) = (self.operands, self.problem.axes.len());
        let sweep = |&Axis { filter, output, stride, dilation, low, .. }: &Axis| Sweep {
            low,
            count: filter,
            stride: dilation,
            places: output,
            dilation: stride,
        };
        let windows = self.windows(input, &Vec::from_iter(self.problem.axes.iter().map(sweep)));
        let summed = [0].into_iter().chain(rank + 3..2 * rank + 3).collect();
        let product = self.dot([windows, output], [rank + 1; 2], [summed, (0..=rank).collect()]);
        // It has the groups, the taps, the inputs and the outputs.
        self.b.transpose(product, &[0, rank + 2].into_iter().chain(1..rank + 2).collect::<Dims>())
    }

    fn of_input(&mut self) -> Value {
        let (Convolution { axes, .. }, mut shape) = (self.problem, self.problem.shape(Role::Input));
        let by_phase = self.phases(&mut vec![]);
        (1..).zip(axes).for_each(|(dim, axis)| shape[dim] = periods(axis) * axis.stride);
        let padded = self.b.reshape(by_phase, &shape);
        self.pad(padded, axes.iter().map(|axis| -axis.low), &self.problem.shape(Role::Input))
    }

    /// The gradient with a period and a phase for each axis, at the phases that are `chosen` along the first axes. The
    /// early phases have one more tap unless the stride divides the filter. A tap of zero would spread a NaN too far.
    fn phases(&mut self, chosen: &mut Vec<Phases>) -> Value {
        let Some(&Axis { filter, stride, .. }) = self.problem.axes.get(chosen.len()) else { return self.part(chosen) };
        let (taps, longer) = (filter / stride, filter % stride);
        let kinds = [
            Phases { first: 0, count: longer, taps: taps + 1 },
            Phases { first: longer, count: stride - longer, taps },
        ];
        let mut parts = vec![];
        for kind in kinds.into_iter().filter(|kind| kind.count > 0) {
            chosen.push(kind);
            parts.push(self.phases(chosen));
            chosen.pop();
        }
        self.b.concatenate(&parts, 2 * chosen.len() + 2)
    }

    fn part(&mut self, chosen: &[Phases]) -> Value {
        let (&Convolution { images, groups, inputs, ref axes, arithmetic, .. }, rank) = (self.problem, chosen.len());
        if chosen.iter().any(|phases| phases.taps == 0) {
            let space = axes.iter().zip(chosen).flat_map(|(axis, phases)| [periods(axis), phases.count]);
            let shape: Dims = [images].into_iter().chain(space).chain([groups, inputs]).collect();
            return self.b.splat(ArrayType::new(arithmetic.result, &shape), 0);
        }
        let [filter, output] = self.operands;
        let sweep = |(axis, &Phases { taps, .. }): (&Axis, &Phases)| Sweep {
            low: taps as i64 - 1,
            count: periods(axis),
            stride: 1,
            places: taps,
            dilation: 1,
        };
        let windows = self.windows(output, &Vec::from_iter(axes.iter().zip(chosen).map(sweep)));

        // The filter gets a dimension for the phases in the place of each of its own, and then those of the taps.
        let (mut shape, mut starts) = (self.b.shape(filter), Dims::from_elem(0, rank + 3));
        (2..).zip(chosen).for_each(|(dim, phases)| starts[dim] = phases.first);
        (2..).zip(axes.iter().zip(chosen)).for_each(|(dim, (axis, phases))| {
            shape[dim] = (phases.taps - 1) * axis.stride + phases.count;
        });
        let own = self.b.slice(filter, &starts, &vec![1; rank + 3], &shape);
        let slides = (2..).zip(axes).map(|(dim, axis)| Slide { dim, stride: 1, dilation: axis.stride }).collect();
        (2..).zip(chosen).for_each(|(dim, phases)| shape[dim] = phases.count);
        shape.extend(chosen.iter().map(|phases| phases.taps));
        let own = self.b.op(OpKind::Windows(slides), &[own], ArrayType::new(arithmetic.operands, &shape));
        let taps: Dims = (rank + 3..2 * rank + 3).collect();
        let own = self.b.reverse(own, &taps);

        let summed = [rank + 2, 1].map(|outputs| taps.iter().copied().chain([outputs]).collect());
        // It has the groups, the images, the periods, the phases and the inputs.
        let product = self.dot([windows, own], [rank + 1, 0], summed);
        let space = (0..rank).flat_map(|axis| [2 + axis, 2 + rank + axis]);
        self.b.transpose(product, &[1].into_iter().chain(space).chain([0, 2 * rank + 2]).collect::<Dims>())
    }

    /// Of an input or an output.
    fn windows(&mut self, array: Value, sweeps: &[Sweep]) -> Value {
        let mut shape = self.b.shape(array);
        for (dim, sweep) in (1..).zip(sweeps) {
            shape[dim] = (sweep.count - 1) * sweep.stride + (sweep.places - 1) * sweep.dilation + 1;
        }
        let padded = self.pad(array, sweeps.iter().map(|sweep| sweep.low), &shape);
        (1..).zip(sweeps).for_each(|(dim, sweep)| shape[dim] = sweep.count);
        shape.extend(sweeps.iter().map(|sweep| sweep.places));
        let slides = (1..).zip(sweeps).map(|(dim, &Sweep { stride, dilation, .. })| Slide { dim, stride, dilation });
        self.b.op(OpKind::Windows(slides.collect()), &[padded], ArrayType::new(self.b.dtype(array), &shape))
    }

    fn pad(&mut self, array: Value, lows: impl Iterator<Item = i64>, shape: &[usize]) -> Value {
        let (low, dtype): (SmallVec<_>, _) = ([0].into_iter().chain(lows).chain([0, 0]).collect(), self.b.dtype(array));
        let (zero, interior) = (self.b.splat(ArrayType::scalar(dtype), 0), smallvec![0; shape.len()]);
        self.b.op(OpKind::Pad { low, interior }, &[array, zero], ArrayType::new(dtype, shape))
    }

    fn dot(&mut self, factors: [Value; 2], groups: [usize; 2], contracting: [Dims; 2]) -> Value {
        let (batch, precision) = (groups.map(|dim| smallvec![dim]), self.precision);
        let (dims, shapes) =
            (DotDims { batch, contracting, precision, repeatable: false }, factors.map(|x| self.b.shape(x)));
        let free = |side: usize| dims.free(side, shapes[side].len()).into_iter().map(move |dim| (side, dim));
        let kept = free(0).chain(free(1)).map(|(side, dim)| shapes[side][dim]);
        let ty = ArrayType::new(
            self.problem.arithmetic.result,
            &[self.problem.groups].into_iter().chain(kept).collect::<Dims>(),
        );
        self.b.op(OpKind::Dot(Box::new(dims)), &factors, ty)
    }
}

/// How many strides it takes to cover the input and the padding before it.
fn periods(axis: &Axis) -> usize {
    ((axis.input as i64 + axis.low) as usize).div_ceil(axis.stride)
}
