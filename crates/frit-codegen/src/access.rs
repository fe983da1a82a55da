//! Which elements of its operands an op reads. The planner and the lowering both ask here, so they cannot disagree.
//!
//! An op's *space* is what it iterates over: its result's dimensions followed by the ones that it reduces, or, for an
//! update, the dimensions of the new data.

use frit_ir::{Indexing, Op, OpKind, Place, Value};
use frit_kernel::Atomic;
use frit_types::{BinaryOp, Class, DType, Dims};
use smallvec::{SmallVec, smallvec};

use crate::graph::{Graph, simple_combiner};
use crate::index::{Coords, Index, Indices, Range};

/// Whoever follows an op's accesses, and so must give a meaning to indices that depend on data.
pub trait Reader<'p> {
    fn graph(&self) -> &'p Graph<'p>;

    fn indices(&mut self) -> &mut Indices;

    /// The integer at `at` in `value`, clamped to `0..=max`.
    fn start(&mut self, value: Value, at: &[Index], max: usize) -> Index;

    /// The integer at `at` in `value`. Outside `range` it may instead be any other that lies beyond the same end.
    fn offset(&mut self, value: Value, at: &[Index], range: Range) -> Index;
}

/// The sizes of the dimensions that an op reduces.
pub fn reduced(graph: &Graph, op: &Op) -> Dims {
    let sizes = |dims: &Dims| dims.iter().map(|&dim| graph.shape(op.operands[0])[dim]).collect();
    match &op.kind {
        OpKind::Reduce { dims } => sizes(&sorted(dims)),
        OpKind::Dot(dot) => sizes(&dot.contracting[0]),
        OpKind::ReduceWindow { window } => window.iter().map(|dim| dim.size).collect(),
        OpKind::Bitcast => graph.shape(op.operands[0]).iter().skip(graph.shape(op.results[0]).len()).copied().collect(),
        _ => smallvec![],
    }
}

fn sorted(dims: &Dims) -> Dims {
    let mut dims = dims.clone();
    dims.sort_unstable();
    dims
}

/// The element of operand `k` that a point of the op's space reads. It is always in bounds: where the op would use
/// padding or another operand instead, it is some other element. Not for the array that an update changes, nor for
/// the indices of a gather or scatter.
pub fn operand<'p>(reader: &mut impl Reader<'p>, op: &Op, k: usize, at: &[Index]) -> Coords {
    let graph = reader.graph();
    let shape = graph.shape(op.operands[k]);
    let result = graph.shape(op.results[0]);
    let (kept, reduced) = at.split_at(result.len().min(at.len()));
    let indices = reader.indices();
    if shape.is_empty() {
        return smallvec![];
    }
    match &op.kind {
        OpKind::Broadcast { dims } => {
            dims.iter().zip(shape).map(|(&dim, &size)| if size == 1 { Index::ZERO } else { at[dim] }).collect()
        }
        OpKind::Reshape => reshape(indices, at, result, shape),
        OpKind::Transpose { permutation } => place(shape.len(), permutation.iter().copied().zip(at.iter().copied())),
        OpKind::Slice { starts, strides } => {
            (0..at.len()).map(|dim| indices.scale(at[dim], strides[dim]).plus(starts[dim] as i64)).collect()
        }
        OpKind::Reverse { dims } => {
            let mut coords = Coords::from(at);
            dims.iter().for_each(|&dim| coords[dim] = indices.sub(Index::of(shape[dim] - 1), at[dim]));
            coords
        }
        OpKind::Windows(slides) => {
            let mut coords = Coords::from(&at[..shape.len()]);
            for (slide, &place) in slides.iter().zip(&at[shape.len()..]) {
                coords[slide.dim] = indices.dot(&[at[slide.dim], place], &[slide.stride, slide.dilation]);
            }
            coords
        }
        OpKind::Pad { .. } | OpKind::ReduceWindow { .. } => {
            padded(indices, op, at).iter().zip(shape).map(|(dim, &size)| dim.element(indices, size)).collect()
        }
        OpKind::Concatenate { dim } => {
            let before: usize = op.operands[..k].iter().map(|&value| graph.shape(value)[*dim]).sum();
            let mut coords = Coords::from(at);
            coords[*dim] = indices.clamp(at[*dim].plus(-(before as i64)), 0, shape[*dim] as i64 - 1);
            coords
        }
        OpKind::DynamicSlice => {
            let starts = slice_starts(reader, &op.operands[1..], shape, result);
            starts.iter().zip(at).map(|(&start, &offset)| reader.indices().add(start, offset)).collect()
        }
        OpKind::Gather(indexing) => {
            let window = Window::new(indexing, shape, result, at);
            let mut coords = window.offsets.clone();
            for start in window.starts(indexing, shape) {
                let first = reader.start(op.operands[1], &start.at, start.max);
                coords[start.dim] = reader.indices().add(first, coords[start.dim]);
            }
            coords
        }
        OpKind::Load(place) if k == 0 => {
            let coords = placed(reader, op, place, at);
            coords.iter().zip(shape).map(|(&x, &size)| reader.indices().somewhere(x, size)).collect()
        }
        OpKind::Reduce { dims } => {
            let (mut kept, mut reduced) = (kept.iter(), reduced.iter());
            (0..shape.len())
                .filter_map(|dim| if dims.contains(&dim) { reduced.next() } else { kept.next() })
                .copied()
                .collect()
        }
        OpKind::Dot(dot) => {
            let free = dot.free(k, shape.len());
            let first_free = if k == 0 { dot.batch[0].len() } else { kept.len() - free.len() };
            let pairs = dot.batch[k].iter().zip(kept).chain(free.iter().zip(&kept[first_free..]));
            place(shape.len(), pairs.chain(dot.contracting[k].iter().zip(reduced)).map(|(&dim, &index)| (dim, index)))
        }
        _ => at[..shape.len()].into(),
    }
}

fn place(rank: usize, entries: impl Iterator<Item = (usize, Index)>) -> Coords {
    let mut coords: Coords = smallvec![Index::ZERO; rank];
    entries.for_each(|(dim, index)| coords[dim] = index);
    coords
}

/// Maps each run of dimensions to the run of the same size, so that a dimension that survives keeps its index.
fn reshape(indices: &mut Indices, at: &[Index], from: &[usize], to: &[usize]) -> Coords {
    let mut coords = Coords::new();
    let mut next = 0;
    while coords.len() < to.len() {
        let (first, mut end) = (next, coords.len() + 1);
        let (mut have, mut need) = (1, to[coords.len()]);
        while have != need {
            if have < need {
                have *= from[next];
                next += 1;
            } else {
                need *= to[end];
                end += 1;
            }
        }
        let position = indices.flatten(&at[first..next], &from[first..next]);
        let run = indices.unflatten(position, &to[coords.len()..end]);
        coords.extend(run);
    }
    coords
}

/// Where an element of a load or store falls in its array, which may be outside.
pub fn placed<'p>(reader: &mut impl Reader<'p>, op: &Op, place: &Place, at: &[Index]) -> Coords {
    let graph = reader.graph();
    let coordinate = |(dim, &size): (usize, &usize)| {
        let (index, step) = (op.operands[Place::INDICES + dim], place.steps[dim]);
        let (own, count) = match step {
            0 => (Index::ZERO, 1),
            _ => (at[place.along[dim]], graph.shape(op.operands[2])[place.along[dim]]),
        };
        let reach = step * (count as i64 - 1);
        let start =
            reader.offset(index, &at[..graph.shape(index).len()], (-reach.max(0), size as i64 - 1 - reach.min(0)));
        reader.indices().combine([(start, 1), (own, step)])
    };
    graph.shape(op.operands[0]).iter().enumerate().map(coordinate).collect()
}

/// The clamped starts of a dynamic slice or update.
pub fn slice_starts<'p>(reader: &mut impl Reader<'p>, starts: &[Value], array: &[usize], slice: &[usize]) -> Coords {
    let room = array.iter().zip(slice).map(|(whole, part)| whole - part);
    starts
        .iter()
        .zip(room)
        .map(|(&start, max)| if max == 0 { Index::ZERO } else { reader.start(start, &[], max) })
        .collect()
}

/// A position along a dimension whose elements stand `spacing` apart. It may lie outside, or between two.
pub struct Spaced {
    pub position: Index,
    pub spacing: usize,
}

impl Spaced {
    pub fn last(&self, size: usize) -> usize {
        (size - 1) * self.spacing
    }

    fn element(&self, indices: &mut Indices, size: usize) -> Index {
        let inside = indices.somewhere(self.position, self.last(size) + 1);
        indices.div_mod(inside, self.spacing).0
    }
}

/// Where a point of a `Pad` or `ReduceWindow` falls in the operand.
pub fn padded(indices: &mut Indices, op: &Op, at: &[Index]) -> SmallVec<[Spaced; 4]> {
    match &op.kind {
        OpKind::Pad { low, interior } => {
            (0..at.len()).map(|dim| Spaced { position: at[dim].plus(-low[dim]), spacing: interior[dim] + 1 }).collect()
        }
        OpKind::ReduceWindow { window } => (window.iter().zip(at).zip(&at[window.len()..]))
            .map(|((dim, &corner), &offset)| Spaced {
                position: indices
                    .combine([(corner, dim.stride as i64), (offset, dim.window_dilation as i64)])
                    .plus(-dim.low),
                spacing: dim.base_dilation,
            })
            .collect(),
        _ => smallvec![],
    }
}

/// One element of the windows of a gather or scatter.
pub struct Window {
    /// For each dimension of the array: the element's place, apart from the window's start.
    pub offsets: Coords,
    /// For each dimension of the array: the window's size, and the dimension of the windows that runs along it.
    pub sizes: Dims,
    pub along: SmallVec<[Option<usize>; 4]>,
    /// The window's place in the indices, without their last dimension.
    row: Coords,
}

/// One start of a window: where it is in the indices, and the greatest that fits dimension `dim` of the array.
pub struct Start {
    pub dim: usize,
    pub at: Coords,
    pub max: usize,
}

impl Window {
    pub fn new(indexing: &Indexing, array: &[usize], windows: &[usize], at: &[Index]) -> Self {
        let row_dims: Dims = (0..windows.len()).filter(|dim| !indexing.window_dims.contains(dim)).collect();
        let mut window_dims = indexing.window_dims.iter();
        let (mut sizes, mut along) = (Dims::new(), SmallVec::<[_; 4]>::new());
        for dim in 0..array.len() {
            let (size, source) = match indexing.array_batch.iter().position(|&batch| batch == dim) {
                Some(k) => (1, Some(row_dims[indexing.index_batch[k]])),
                None if indexing.collapsed.contains(&dim) => (1, None),
                None => window_dims.next().map_or((1, None), |&source| (windows[source], Some(source))),
            };
            sizes.push(size);
            along.push(source);
        }
        let offsets = along.iter().map(|source| source.map_or(Index::ZERO, |source| at[source])).collect();
        Self { offsets, sizes, along, row: row_dims.iter().map(|&dim| at[dim]).collect() }
    }

    pub fn starts(&self, indexing: &Indexing, array: &[usize]) -> Vec<Start> {
        (indexing.index_map.iter().enumerate())
            .map(|(k, &dim)| Start {
                dim,
                at: self.row.iter().copied().chain([Index::of(k)]).collect(),
                max: array[dim] - self.sizes[dim],
            })
            .collect()
    }
}

/// A `DynamicUpdateSlice` or a `Scatter`.
pub struct Update<'p> {
    pub arrays: &'p [Value],
    pub data: &'p [Value],
    /// For each dimension of the arrays that the update leaves whole: the matching dimension of the data.
    pub whole: SmallVec<[Option<usize>; 4]>,
    /// Dimensions of the data along which several updates may meet in one element.
    pub colliding: Dims,
    /// How threads may apply colliding updates at once. Without it, one thread applies them in order.
    pub atomic: Option<Atomic>,
}

impl<'p> Update<'p> {
    pub fn of(graph: &Graph, op: &'p Op) -> Option<Self> {
        let count = op.results.len();
        let (arrays, data) = match op.kind {
            OpKind::DynamicUpdateSlice => (&op.operands[..1], &op.operands[1..2]),
            OpKind::Scatter { .. } => (&op.operands[..count], &op.operands[count + 1..]),
            _ => return None,
        };
        let (array, space) = (graph.shape(arrays[0]), graph.shape(data[0]));
        let mut along: SmallVec<[_; 4]> = (0..array.len()).map(Some).collect();
        let (mut colliding, mut atomic) = (Dims::new(), None);
        if let OpKind::Scatter { indexing, unique } = &op.kind {
            along = Window::new(indexing, array, space, &vec![Index::ZERO; space.len()]).along;
            let apart = |dim: usize| {
                let runs_along = along.iter().position(|&source| source == Some(dim));
                runs_along.is_some_and(|target| !indexing.index_map.contains(&target) || array[target] == space[dim])
            };
            let rows = (0..space.len()).any(|dim| space[dim] > 1 && !along.contains(&Some(dim)));
            if !unique && rows {
                colliding = (0..space.len()).filter(|&dim| !apart(dim)).collect();
                let dtype = graph.dtype(arrays[0]);
                let may_reorder = !(graph.is_deterministic && dtype.is_float());
                atomic = simple_combiner(&op.regions[0]).filter(|_| may_reorder).and_then(|op| atomic_for(op, dtype));
            }
        }
        let whole = along.iter().zip(array).map(|(source, &size)| source.filter(|&dim| space[dim] == size)).collect();
        Some(Self { arrays, data, whole, colliding, atomic })
    }

    /// The dimensions of the data that one thread must walk in order.
    pub fn serial(&self) -> &[usize] {
        if self.atomic.is_some() { &[] } else { &self.colliding }
    }
}

pub fn atomic_for(op: BinaryOp, dtype: DType) -> Option<Atomic> {
    Some(match (op, dtype.class()) {
        _ if dtype.bits() < 32 => return None,
        (BinaryOp::Add, _) => Atomic::Add,
        (_, Class::Float) => return None,
        (BinaryOp::Minimum, Class::Signed) => Atomic::Min,
        (BinaryOp::Maximum, Class::Signed) => Atomic::Max,
        (BinaryOp::Minimum, _) => Atomic::UMin,
        (BinaryOp::Maximum, _) => Atomic::UMax,
        (BinaryOp::And, _) => Atomic::And,
        (BinaryOp::Or, _) => Atomic::Or,
        (BinaryOp::Xor, _) => Atomic::Xor,
        _ => return None,
    })
}
