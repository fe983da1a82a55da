//! Which part of each value an instance needs.
//!
//! A kernel has up to [`AXES`] *axes*, and runs one *instance* for each tile of them. A value's *labels* say which of
//! its dimensions runs along each axis; an instance computes only its own tile of those dimensions, and all of the
//! others. A dimension may be a multiple of its axis, and then its tiles are that much longer. Labels flow from
//! consumers to producers, and are lost where a dimension is reduced, shifted or indexed, or where two consumers
//! disagree. So every grouping is correct: a lost label only means that instances repeat work, and the cost model then
//! prefers not to split that axis.

use frit_ir::{OpKind, Value};
use rustc_hash::FxHashMap;

use crate::access::Update;
use crate::graph::{Graph, is_view};
use crate::stage::{Body, Read, Stage, Transfer};

pub const AXES: usize = 5;

/// For each axis, a dimension.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Labels(pub [Option<u8>; AXES]);

pub type LabelMap = FxHashMap<Value, Labels>;

impl Labels {
    pub fn dim(self, axis: usize) -> Option<usize> {
        self.0[axis].map(usize::from)
    }

    pub fn axis(self, dim: usize) -> Option<usize> {
        (0..AXES).find(|&axis| self.dim(axis) == Some(dim))
    }

    pub fn map(self, to: impl Fn(usize) -> Option<usize>) -> Self {
        self.map_axes(|_, dim| to(dim))
    }

    fn map_axes(self, to: impl Fn(usize, usize) -> Option<usize>) -> Self {
        Self(std::array::from_fn(|axis| Some(to(axis, self.dim(axis)?)? as u8)))
    }

    fn meet(self, other: Self) -> Self {
        Self(std::array::from_fn(|axis| self.0[axis].filter(|_| self.0[axis] == other.0[axis])))
    }

    /// From a stage's space to a value that it reads.
    pub fn through(self, read: &Read, axes: &[usize]) -> Self {
        self.map_axes(|axis, dim| (0..read.dims.len()).find(|&own| source(read, own, axes[axis]) == Some(dim)))
    }

    /// From a value to the space of a stage that reads it.
    pub fn back_through(self, read: &Read, axes: &[usize]) -> Self {
        self.map_axes(|axis, own| source(read, own, axes[axis]))
    }

    /// Gives each axis that has no dimension the first free one of its size. A size of 0 is never taken.
    pub fn fill(mut self, axes: &[usize], shape: &[usize]) -> Self {
        for (axis, &size) in axes.iter().enumerate() {
            let free = (0..shape.len()).find(|&dim| shape[dim] == size && self.axis(dim).is_none());
            self.0[axis] = self.0[axis].or(free.map(|dim| dim as u8));
        }
        self
    }
}

/// The dimension of the space whose tiles, along an axis of some size, read just their own of a dimension of the value.
fn source(read: &Read, own: usize, axis: usize) -> Option<usize> {
    read.dims[own].or(read.blocks[own].filter(|(_, count)| count.is_multiple_of(axis)).map(|(dim, _)| dim))
}

/// The shape of one of a stage's results, with 0 for each dimension that cannot have a label.
pub fn splittable(graph: &Graph, stage: &Stage, result: usize) -> frit_types::Dims {
    let mut shape: frit_types::Dims = graph.shape(stage.op.results[result]).into();
    if let OpKind::Scan { dim, .. } = stage.op.kind {
        shape[dim] = 0;
    } else if let Some(update) = Update::of(graph, stage.op) {
        shape.iter_mut().zip(&update.whole).filter(|(_, whole)| whole.is_none()).for_each(|(size, _)| *size = 0);
    } else if let Some(body) = stage.bodies.last() {
        let value = body.results[result].value;
        let place = |inner: &Stage| inner.op.results.iter().position(|&other| other == value);
        if let Some((inner, result)) = body.stages.iter().rev().find_map(|inner| Some((inner, place(inner)?))) {
            return splittable(graph, inner, result);
        }
    }
    shape
}

/// The labels of a stage's space, given those of its results.
pub fn of_space(graph: &Graph, stage: &Stage, results: Labels) -> Labels {
    Update::of(graph, stage.op).map_or(results, |update| results.map(|dim| update.whole[dim]))
}

/// Labels one more stage, on top of those that a kernel has so far.
pub struct Labeller<'a> {
    pub graph: &'a Graph<'a>,
    pub axes: &'a [usize],
    known: &'a LabelMap,
    pub new: LabelMap,
    changed: bool,
    /// The masks of the loops that have been visited.
    masks: Vec<Value>,
}

impl<'a> Labeller<'a> {
    pub fn new(graph: &'a Graph<'a>, axes: &'a [usize], known: &'a LabelMap) -> Self {
        Self { graph, axes, known, new: LabelMap::default(), changed: false, masks: vec![] }
    }

    pub fn get(&self, value: Value) -> Option<Labels> {
        self.new.get(&value).or_else(|| self.known.get(&value)).copied()
    }

    pub fn demand(&mut self, value: Value, labels: Labels) {
        let old = self.get(value);
        let new = old.map_or(labels, |old| old.meet(labels));
        if old != Some(new) {
            self.new.insert(value, new);
            self.changed = true;
        }
    }

    pub fn demand_reads(&mut self, stage: &Stage, space: Labels) {
        stage.reads.iter().for_each(|read| self.demand(read.value, space.through(read, self.axes)));
    }

    /// Passes the labels of a stage's results to all that it needs. Labels are only ever lost, so this ends.
    pub fn settle(&mut self, stage: &Stage) {
        loop {
            self.changed = false;
            self.stage(stage);
            if !self.changed || stage.bodies.is_empty() {
                return;
            }
        }
    }

    /// Leaves without labels the results and masks that nothing has demanded.
    pub fn close(&mut self, stage: &Stage) {
        for value in stage.op.results.iter().copied().chain(std::mem::take(&mut self.masks)) {
            if self.get(value).is_none() {
                self.demand(value, Labels::default());
            }
        }
        self.settle(stage);
    }

    /// Gives several values the labels that they all have.
    fn unite(&mut self, values: impl Iterator<Item = Value> + Clone) -> Option<Labels> {
        let labels = values.clone().filter_map(|value| self.get(value)).reduce(Labels::meet)?;
        values.for_each(|value| self.demand(value, labels));
        Some(labels)
    }

    fn transfer(&mut self, transfer: &Transfer, labels: Labels) {
        if let Some(read) = &transfer.read {
            self.demand(read.value, labels.through(read, self.axes));
        }
    }

    fn stage(&mut self, stage: &Stage) {
        let results = &stage.op.results;
        match (&stage.op.kind, &stage.bodies[..]) {
            (OpKind::While, [condition, body]) => {
                for (k, &result) in results.iter().enumerate() {
                    let same = [result, condition.region.params[k], body.region.params[k]];
                    if let Some(labels) = self.unite(same.into_iter()) {
                        self.transfer(&body.results[k], labels);
                        self.transfer(&stage.transfers[k], labels);
                    }
                }
                self.transfer(&condition.results[0], Labels::default());
                self.body(body);
                self.body(condition);
            }
            (OpKind::Case, branches) => {
                self.transfer(&stage.transfers[0], Labels::default());
                for branch in branches {
                    for (&result, transfer) in results.iter().zip(&branch.results) {
                        self.get(result).into_iter().for_each(|labels| self.transfer(transfer, labels));
                    }
                    self.body(branch);
                }
            }
            (OpKind::Grid { .. }, [body]) => {
                body.results.iter().for_each(|result| self.transfer(result, Labels::default()));
                self.body(body);
            }
            _ if stage.mask.is_some() => self.masks.extend(stage.mask),
            _ => {
                let Some(labels) = self.unite(results.iter().copied()) else { return };
                let shape = splittable(self.graph, stage, 0);
                let labels = labels.map(|dim| (shape[dim] > 0).then_some(dim));
                results.iter().for_each(|&result| self.demand(result, labels));
                stage.transfers.iter().for_each(|transfer| self.transfer(transfer, labels));
                self.demand_reads(stage, of_space(self.graph, stage, labels));
            }
        }
    }

    fn body(&mut self, body: &Body) {
        body.stages.iter().rev().filter(|stage| !is_view(&stage.op.kind)).for_each(|stage| self.stage(stage));
    }
}
