//! The elements that a slice, a gather or an update reaches, by their coordinates in the array.

use frit_ir::{Indexing, Op, OpKind, Value, Values};
use frit_types::{ArrayType, BinaryOp, DType, Dims};
use smallvec::smallvec;

use crate::builder::Builder;
use crate::fold::{Access, Placement, Range, Spread};
use crate::survey::simple_combiner;

pub fn is_read(kind: &OpKind) -> bool {
    matches!(kind, OpKind::Slice { .. } | OpKind::DynamicSlice | OpKind::Gather(_))
}

#[derive(PartialEq)]
pub struct Window {
    /// The op that reads it, and its operands after the array.
    kind: OpKind,
    operands: Values,
    array: Dims,
    pub shape: Dims,
    /// For each dimension of the array: the window's own that runs with it, where the window starts once that is
    /// clamped, and each element's coordinate. These values and the next have the window's shape.
    along: Placement,
    starts: Values,
    coords: Values,
    /// Whether a scatter would write it, since no start needs clamping.
    inside: Value,
}

impl Window {
    pub fn new(b: &mut Builder, kind: OpKind, operands: Values, array: &[usize], shape: &[usize]) -> Self {
        let dtype = if array.iter().all(|&size| i32::try_from(size).is_ok()) { DType::I32 } else { DType::I64 };
        let number = |b: &mut Builder, number: usize| b.splat(ArrayType::new(dtype, shape), number as u64);
        let mut along: Placement = (0..array.len()).map(Some).collect();
        let mut starts: Values = smallvec![number(b, 0); array.len()];
        let (mut strides, mut inside) = (&vec![1; array.len()][..], b.splat(ArrayType::new(DType::Bool, shape), 1));
        match &kind {
            OpKind::Slice { starts: firsts, strides: steps } => {
                (starts, strides) = (firsts.iter().map(|&first| number(b, first)).collect(), steps);
            }
            OpKind::Gather(indexing) => {
                let indexing = (**indexing).clone();
                let access = Access { array: array.into(), indices: operands[0], windows: shape.into(), indexing };
                let (extent, places) = (access.extent(), access.index_dims().into_iter().map(Some));
                let places: Placement = places.chain([None]).collect();
                for (column, &dim) in access.columns(b).into_iter().zip(&access.indexing.index_map) {
                    let column = b.arrange(column, &places, shape);
                    let start = clamp(b, column, array[dim] - extent[dim]);
                    [starts[dim], inside] = b.formula([start, column, inside], |[start, column, inside]| {
                        [start.to(dtype), inside & start.eq(column)]
                    });
                }
                along = access.to_windows();
            }
            _ => {
                for (dim, &start) in operands.iter().enumerate() {
                    let start = clamp(b, start, array[dim] - shape[dim]);
                    let start = b.convert(start, dtype);
                    starts[dim] = b.broadcast(start, &[], shape);
                }
            }
        }
        let coord = |dim: usize| {
            let Some(own) = along[dim] else { return starts[dim] };
            let place = b.iota(dtype, shape, own);
            b.formula([starts[dim], place], |[start, place]| [start + place * strides[dim] as i64])[0]
        };
        let coords = (0..array.len()).map(coord).collect();
        Self { kind, operands, array: array.into(), shape: shape.into(), along, starts, coords, inside }
    }

    /// The first elements along each dimension.
    pub fn corner(b: &mut Builder, array: &[usize], shape: &[usize]) -> Self {
        let kind = OpKind::Slice { starts: smallvec![0; array.len()], strides: smallvec![1; array.len()] };
        Self::new(b, kind, smallvec![], array, shape)
    }

    pub fn read(&self, b: &mut Builder, array: Value) -> Value {
        b.op(self.kind.clone(), &[&[array], &self.operands[..]].concat(), ArrayType::new(b.dtype(array), &self.shape))
    }

    /// Reads it from a scalar, or from an array that may have size 1 in place of any of its dimensions.
    pub fn look_up(&self, b: &mut Builder, array: Value) -> Value {
        let (spread, is_slice) = (Spread::of(b, array), matches!(self.kind, OpKind::Slice { .. }));
        if is_slice && spread.varying().all(|dim| self.shape[dim] == self.array[dim]) {
            return spread.build(b, &self.shape);
        }
        self.pick(b, array, |dim| self.coords[dim])
    }

    /// For each of its elements, that of another array at some coordinates, which are clamped.
    fn pick(&self, b: &mut Builder, array: Value, coord: impl Fn(usize) -> Value) -> Value {
        let (spread, shape) = (Spread::of(b, array), b.shape(array));
        let dims: Dims = spread.varying().collect();
        if dims.is_empty() {
            return spread.build(b, &self.shape);
        }
        let places: Placement = (0..shape.len()).map(|dim| dims.iter().position(|&other| other == dim)).collect();
        let source = spread.then(&places).build(b, &dims.iter().map(|&dim| shape[dim]).collect::<Dims>());
        let column = [&self.shape[..], &[1]].concat();
        let columns: Values = dims.iter().map(|&dim| b.reshape(coord(dim), &column)).collect();
        let (indices, all): (_, Dims) = (b.concatenate(&columns, self.shape.len()), (0..dims.len()).collect());
        b.gather(
            source,
            indices,
            Indexing { collapsed: all.clone(), index_map: all, ..Indexing::default() },
            &self.shape,
        )
    }

    /// Writes an update's window. The array may have size 1 in place of a dimension that the window takes whole, if the
    /// data does not vary along that.
    pub fn write(&self, b: &mut Builder, array: Value, data: Value) -> Value {
        let mut shape = self.shape.clone();
        for (&size, own) in b.shape(array).iter().zip(&self.along) {
            own.iter().for_each(|&own| shape[own] = shape[own].min(size));
        }
        let data = b.slice(data, &vec![0; shape.len()], &vec![1; shape.len()], &shape);
        let OpKind::Gather(indexing) = &self.kind else { return b.dynamic_update_slice(array, data, &self.operands) };
        let scalar = ArrayType::scalar(b.dtype(array));
        let overwrite = b.region(&[scalar.clone(), scalar], |_, params| smallvec![params[1]]);
        b.scatter(&[array], self.operands[0], &[data], (**indexing).clone(), true, overwrite)[0]
    }
}

fn clamp(b: &mut Builder, start: Value, most: usize) -> Value {
    let most = Range::of_type(b.dtype(start)).high.min(most as i128) as i64;
    b.formula([start], |[start]| [start.binary(BinaryOp::Maximum, 0).min(most)])[0]
}

/// A dynamic update, a scatter of one window for each batch, or a pad, which updates its fill.
pub struct Update {
    pub window: Window,
    data: Value,
    combiner: Option<BinaryOp>,
}

impl Update {
    pub fn new(b: &mut Builder, op: &Op, operands: &[Value], array: &[usize]) -> Self {
        let (kind, places, data) = match &op.kind {
            OpKind::Scatter { indexing, .. } => (OpKind::Gather(indexing.clone()), operands[1..2].into(), operands[2]),
            OpKind::Pad { low, .. } => {
                let starts = low.iter().map(|&low| b.splat(ArrayType::scalar(DType::I64), low as u64));
                (OpKind::DynamicSlice, starts.collect(), operands[0])
            }
            _ => (OpKind::DynamicSlice, operands[2..].into(), operands[1]),
        };
        let window = Window::new(b, kind, places, array, &b.shape(data));
        Self { window, data, combiner: op.regions.first().and_then(simple_combiner) }
    }

    /// What another window holds after the update, given what it held before.
    pub fn lay_over(&self, b: &mut Builder, other: &Window, old: Value) -> Value {
        let (hits, data) = if self.window.coords == other.coords && self.window.along == other.along {
            (self.window.inside, self.data)
        } else {
            self.meet(b, other)
        };
        let new = self.combiner.map_or(data, |combiner| b.binary(combiner, old, data));
        b.select(hits, new, old)
    }

    /// Which elements of another window are updated, and their data.
    fn meet(&self, b: &mut Builder, other: &Window) -> (Value, Value) {
        let Window { array, shape, along, starts, inside, .. } = &self.window;
        let dim_of = |own: usize| along.iter().position(|&dim| dim == Some(own)).expect("it has no list of windows");
        // Starts vary only along batch dimensions, in which a place in the window is a coordinate.
        let of_batch = |b: &mut Builder, value| other.pick(b, value, |own| other.coords[dim_of(own)]);
        let (mut hits, mut offsets) = (of_batch(b, *inside), other.coords.clone());
        for (dim, offset) in offsets.iter_mut().enumerate() {
            let size = along[dim].map_or(1, |own| shape[own]);
            if size < array[dim] {
                let start = of_batch(b, starts[dim]);
                [*offset, hits] = b.formula([*offset, start, hits], |[coord, start, hits]| {
                    let offset = coord - start;
                    [offset, hits & if size == 1 { coord.eq(start) } else { offset.ge(0) & offset.lt(size as i64) }]
                });
            }
        }
        (hits, other.pick(b, self.data, |own| offsets[dim_of(own)]))
    }
}
