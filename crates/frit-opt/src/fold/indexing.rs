//! Gathers and scatters.
//!
//! Both are an [`Access`], and are simplified by the same steps: windows lose their unit dimensions, starts of zero
//! are dropped, an index that is an iota becomes a batch dimension, and an access with one start for all becomes a
//! dynamic slice or update.

use frit_ir::{Indexing, Op, OpKind, Region, Value, Values};
use frit_types::{ArrayType, BinaryOp, DType, Dims};
use smallvec::smallvec;

use super::constants::is_count;
use super::spread::Placement;
use super::{Range, Spread, constants};
use crate::builder::{Builder, Node};
use crate::survey::{Types, simple_combiner};

/// The most constant indices for which a gather becomes a concatenation of slices.
const FEW: usize = 8;

/// The geometry of a gather or a scatter. See [`Indexing`] for the three arrays.
#[derive(Clone)]
pub(crate) struct Access {
    pub array: Dims,
    pub indices: Value,
    pub windows: Dims,
    pub indexing: Indexing,
}

impl Access {
    /// Of a scatter whose updates are added, and may meet.
    pub fn of_sum(types: &Types, op: &Op) -> Option<Self> {
        let OpKind::Scatter { indexing, unique: false } = &op.kind else { return None };
        simple_combiner(&op.regions[0]).filter(|&combiner| combiner == BinaryOp::Add)?;
        let [array, windows] = [0, 2].map(|k| types[op.operands[k]].shape.clone());
        Some(Self { array, indices: op.operands[1], windows, indexing: (**indexing).clone() })
    }

    /// For each dimension of the indices but the last, the dimension of the windows that runs with it.
    pub fn index_dims(&self) -> Dims {
        (0..self.windows.len()).filter(|dim| !self.indexing.window_dims.contains(dim)).collect()
    }

    /// The dimensions of the indices, apart from batches, that hold more than one start. Only along these can two
    /// updates meet.
    pub fn listed_dims(&self) -> Dims {
        let sizes = self.index_dims().into_iter().map(|dim| self.windows[dim]).enumerate();
        sizes.filter(|(dim, size)| *size > 1 && !self.indexing.index_batch.contains(dim)).map(|(dim, _)| dim).collect()
    }

    /// How many windows a batch lists.
    pub fn count(&self) -> usize {
        let index_dims = self.index_dims();
        self.listed_dims().iter().map(|&dim| self.windows[index_dims[dim]]).product()
    }

    /// How many values the starts of a window can have together.
    pub fn places(&self) -> usize {
        self.indexing.index_map.iter().map(|&dim| self.array[dim]).product()
    }

    /// Whether two windows either coincide or are apart.
    pub fn is_aligned(&self) -> bool {
        self.indexing.index_map.iter().all(|dim| self.indexing.collapsed.contains(dim))
    }

    /// For each dimension of the array, the dimension of the windows that runs with it.
    pub fn to_windows(&self) -> Placement {
        let Indexing { window_dims, collapsed, array_batch, index_batch, .. } = &self.indexing;
        let (index_dims, mut window_dims) = (self.index_dims(), window_dims.iter().copied());
        let place = |dim| match array_batch.iter().position(|&batch| batch == dim) {
            Some(batch) => Some(index_dims[index_batch[batch]]),
            None if collapsed.contains(&dim) => None,
            None => window_dims.next(),
        };
        (0..self.array.len()).map(place).collect()
    }

    /// For each dimension of the windows, the dimension of the array that runs with it.
    pub fn to_array(&self) -> Placement {
        let to_windows = self.to_windows();
        (0..self.windows.len()).map(|dim| to_windows.iter().position(|&other| other == Some(dim))).collect()
    }

    /// How much of each dimension of the array one start reaches, with all batches together.
    pub fn extent(&self) -> Dims {
        self.to_windows().iter().map(|dim| dim.map_or(1, |dim| self.windows[dim])).collect()
    }

    /// The starts for each entry of the index map, with a last dimension of size 1.
    pub fn columns(&self, b: &mut Builder) -> Values {
        let last = b.ty(self.indices).rank() - 1;
        (0..self.indexing.index_map.len()).map(|entry| b.slice_along(self.indices, last, entry..entry + 1)).collect()
    }

    /// The same access in a simpler form, if there is one. Its windows may lack a unit dimension.
    fn simpler(&self, b: &mut Builder, clamps: bool) -> Option<Self> {
        self.without_unit_window().or_else(|| self.without_zero_start(b, clamps)).or_else(|| self.with_batch(b))
    }

    fn without_unit_window(&self) -> Option<Self> {
        let is_unit = |target: &usize| self.indexing.window_dims.contains(target) && self.windows[*target] == 1;
        let (dim, unit) =
            (0..).zip(self.to_windows()).find_map(|(dim, target)| Some((dim, target.filter(is_unit)?)))?;
        let mut access = self.clone();
        let Indexing { window_dims, collapsed, .. } = &mut access.indexing;
        window_dims.retain(|other| *other != unit);
        window_dims.iter_mut().filter(|other| **other > unit).for_each(|other| *other -= 1);
        collapsed.push(dim);
        collapsed.sort_unstable();
        access.windows.remove(unit);
        Some(access)
    }

    /// Drops a start that is always zero, or is clamped to it, unless it is the only one.
    fn without_zero_start(&self, b: &mut Builder, clamps: bool) -> Option<Self> {
        let (extent, columns) = (self.extent(), self.columns(b));
        let is_zero = |(&column, &dim): (&Value, &usize)| {
            b.range(column).only() == Some(0) || (clamps && extent[dim] == self.array[dim])
        };
        let entry = columns.iter().zip(&self.indexing.index_map).position(is_zero)?;
        (columns.len() > 1).then(|| self.without_start(b, entry))
    }

    /// Makes a batch dimension of one whose start counts through it.
    fn with_batch(&self, b: &mut Builder) -> Option<Self> {
        let Indexing { collapsed, index_map, index_batch, .. } = &self.indexing;
        let (entry, index_dim) = self.columns(b).into_iter().enumerate().find_map(|(entry, column)| {
            let (Spread { source, dims }, size) = (Spread::of(b, column), self.array[index_map[entry]]);
            let counts = is_count(b, source) && b.ty(source).shape[0] == size;
            let index_dim = (counts && collapsed.contains(&index_map[entry])).then(|| dims[0])??;
            (!index_batch.contains(&index_dim)).then_some((entry, index_dim))
        })?;
        let (dim, mut access) = (index_map[entry], self.without_start(b, entry));
        let Indexing { collapsed, array_batch, index_batch, .. } = &mut access.indexing;
        collapsed.retain(|other| *other != dim);
        let place = array_batch.partition_point(|&other| other < dim);
        array_batch.insert(place, dim);
        index_batch.insert(place, index_dim);
        Some(access)
    }

    fn without_start(&self, b: &mut Builder, entry: usize) -> Self {
        let (mut access, last) = (self.clone(), b.ty(self.indices).rank() - 1);
        let parts = [0..entry, entry + 1..self.indexing.index_map.len()];
        let parts = parts.map(|part| b.slice_along(self.indices, last, part));
        access.indices = b.concatenate(&parts, last);
        access.indexing.index_map.remove(entry);
        access
    }

    /// A scalar start for each dimension of the array, if all windows have the same starts.
    fn common_starts(&self, b: &mut Builder) -> Option<Values> {
        let zero = b.splat(ArrayType::scalar(b.dtype(self.indices)), 0);
        let mut starts: Values = smallvec![zero; self.array.len()];
        for (column, &dim) in self.columns(b).into_iter().zip(&self.indexing.index_map) {
            starts[dim] = Some(Spread::of(b, column)).filter(|spread| spread.varying().next().is_none())?.build(b, &[]);
        }
        Some(starts)
    }
}

pub(super) fn gather(b: &mut Builder, node: &Node, indexing: &Indexing) -> Option<Value> {
    let (array, indices, shape) = (node.operands[0], node.operands[1], &node.ty.shape);
    let spread = Spread::of(b, array);
    if spread.varying().next().is_none() {
        return Some(spread.build(b, shape));
    }
    let access = Access { array: b.shape(array), indices, windows: shape.clone(), indexing: indexing.clone() };
    if let Some(starts) = access.common_starts(b) {
        let window = b.dynamic_slice(array, &starts, &access.extent());
        return Some(b.arrange(window, &access.to_windows(), shape));
    }
    if let Some(simpler) = access.simpler(b, true) {
        let windows = b.gather(array, simpler.indices, simpler.indexing, &simpler.windows);
        return Some(b.reshape(windows, shape));
    }

    // Looking an index up in a count gives the index back.
    if is_count(b, spread.source)
        && let [Some(dim)] = spread.dims[..]
        && indexing.index_map[..] == [dim]
        && indexing.collapsed.contains(&dim)
        && b.range(spread.source).contains(b.range(indices))
    {
        let dims: Placement = access.index_dims().into_iter().map(Some).chain([None]).collect();
        let picked = b.convert(indices, node.ty.dtype);
        return Some(b.arrange(picked, &dims, shape));
    }

    let [listed] = access.listed_dims()[..] else { return None };
    let dim = access.index_dims()[listed];
    let last = b.ty(indices).rank() - 1;
    let only_listed = Spread::of(b, indices).varying().all(|varying| varying == listed || varying == last);
    (shape[dim] <= FEW && only_listed && constants::is_known(b, indices)).then(|| {
        let mut part = shape.clone();
        part[dim] = 1;
        let window = |position| {
            let start = b.slice_along(indices, listed, position..position + 1);
            b.gather(array, start, indexing.clone(), &part)
        };
        let windows: Values = (0..shape[dim]).map(window).collect();
        b.concatenate(&windows, dim)
    })
}

pub(super) fn scatter(
    b: &mut Builder,
    operands: &[Value],
    indexing: &Indexing,
    unique: bool,
    combiner: &Region,
) -> Option<Values> {
    let lanes = operands.len() / 2;
    let (arrays, indices, updates) = (&operands[..lanes], operands[lanes], &operands[lanes + 1..]);
    let (array, windows) = (b.shape(arrays[0]), b.shape(updates[0]));
    if windows.contains(&0) {
        return Some(arrays.into());
    }
    let access = Access { array, indices, windows, indexing: indexing.clone() };
    let single = access.listed_dims().is_empty();
    if single
        && b.can_apply(combiner)
        && let Some(results) = update_in_place(b, &access, arrays, updates, combiner)
    {
        return Some(results);
    }

    let simpler =
        if indexing.index_map.is_empty() { Some(with_unit_index(b, &access)) } else { access.simpler(b, false) };
    let Access { array, indices, windows, indexing } = simpler.or((single && !unique).then(|| access.clone()))?;
    let reshape = |b: &mut Builder, values: &[Value], shape: &[usize]| -> Values {
        values.iter().map(|&value| b.reshape(value, shape)).collect()
    };
    let (arrays, updates) = (reshape(b, arrays, &array), reshape(b, updates, &windows));
    let results = b.scatter(&arrays, indices, &updates, indexing, unique || single, combiner.clone());
    Some(reshape(b, &results, &access.array))
}

/// A scatter of one window, if it is known whether that lies inside the array. A dynamic update would clamp its
/// start, where a scatter skips it.
fn update_in_place(
    b: &mut Builder,
    access: &Access,
    arrays: &[Value],
    updates: &[Value],
    combiner: &Region,
) -> Option<Values> {
    let (starts, extent) = (access.common_starts(b)?, access.extent());
    let bounds = |dim: usize| (Range::between(0, (access.array[dim] - extent[dim]) as i128), b.range(starts[dim]));
    if (0..extent.len()).map(bounds).any(|(inside, start)| start.high < 0 || start.low > inside.high) {
        return Some(arrays.into());
    }
    if !(0..extent.len()).map(bounds).all(|(inside, start)| inside.contains(start)) {
        return None;
    }
    let mut arguments: Values = arrays.iter().map(|&array| b.dynamic_slice(array, &starts, &extent)).collect();
    arguments.extend(updates.iter().map(|&update| b.arrange(update, &access.to_array(), &extent)));
    let combined = b.apply(combiner, &arguments);
    Some(arrays.iter().zip(combined).map(|(&array, part)| b.dynamic_update_slice(array, part, &starts)).collect())
}

/// Gives an access without starts a last dimension of size 1 to index, so that its indices are not empty.
fn with_unit_index(b: &mut Builder, access: &Access) -> Access {
    let mut access = access.clone();
    let mut shape = b.shape(access.indices);
    shape.pop();
    shape.push(1);
    access.indices = b.splat(ArrayType::new(DType::I32, &shape), 0);
    access.indexing.collapsed.push(access.array.len());
    access.indexing.index_map.push(access.array.len());
    access.array.push(1);
    access
}
