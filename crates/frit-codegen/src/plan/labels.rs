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
use crate::layout::AXES;
use crate::stage::{Read, Stage, Transfer};

/// For each axis, a dimension.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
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
    } else if let OpKind::CountingSort { .. } = stage.op.kind {
        shape[0] = 0;
    } else if let Some(update) = Update::of(graph, stage.op) {
        shape.iter_mut().zip(&update.whole).filter(|(_, whole)| whole.is_none()).for_each(|(size, _)| *size = 0);
    } else if let Some((maker, result)) = stage.bodies.last().and_then(|body| body.maker(result)) {
        return splittable(graph, maker, result);
    }
    shape
}

/// The labels of a stage's space, given those of its results.
pub fn of_space(graph: &Graph, stage: &Stage, results: Labels) -> Labels {
    Update::of(graph, stage.op).map_or(results, |update| results.map(|dim| update.whole[dim]))
}

/// A way in which labels flow from some values to others. It is applied again whenever one of the former changes.
#[derive(Clone, Copy)]
enum Rule<'a> {
    /// From the results of a stage without regions to what it reads.
    Plain(&'a Stage<'a>),
    /// Between a loop's result of some number, its parameters, and what it starts and goes on with.
    Carry(&'a Stage<'a>, usize),
    /// From a branch's result of some number to those of its regions.
    Choice(&'a Stage<'a>, usize),
}

/// Labels one more stage, on top of those that a kernel has so far. Labels are only ever lost, so the worklist empties,
/// after a few visits of each rule.
pub struct Labeller<'a> {
    pub graph: &'a Graph<'a>,
    pub axes: &'a [usize],
    known: &'a LabelMap,
    pub new: LabelMap,
    /// The rule that each value sets off.
    watchers: FxHashMap<Value, Rule<'a>>,
    worklist: Vec<Rule<'a>>,
    /// The masks of the loops in the stage.
    masks: Vec<Value>,
}

impl<'a> Labeller<'a> {
    pub fn new(graph: &'a Graph<'a>, axes: &'a [usize], known: &'a LabelMap) -> Self {
        Self {
            graph,
            axes,
            known,
            new: LabelMap::default(),
            watchers: FxHashMap::default(),
            worklist: vec![],
            masks: vec![],
        }
    }

    pub fn get(&self, value: Value) -> Option<Labels> {
        self.new.get(&value).or_else(|| self.known.get(&value)).copied()
    }

    pub fn demand(&mut self, value: Value, labels: Labels) {
        let old = self.get(value);
        let new = old.map_or(labels, |old| old.meet(labels));
        if old != Some(new) {
            self.new.insert(value, new);
            self.worklist.extend(self.watchers.get(&value));
        }
    }

    pub fn demand_reads(&mut self, stage: &Stage, space: Labels) {
        stage.reads.iter().for_each(|read| self.demand(read.value, space.through(read, self.axes)));
    }

    /// Has the labels of a stage's results flow to all that it needs, from now on.
    pub fn follow(&mut self, stage: &'a Stage<'a>) {
        self.add_rules(stage);
        self.settle();
    }

    /// Passes on what has been demanded.
    pub fn settle(&mut self) {
        while let Some(rule) = self.worklist.pop() {
            self.apply(rule);
        }
    }

    /// Leaves without labels the results and masks that nothing has demanded.
    pub fn close(&mut self, stage: &Stage) {
        for value in stage.op.results.iter().copied().chain(std::mem::take(&mut self.masks)) {
            if self.get(value).is_none() {
                self.demand(value, Labels::default());
            }
        }
        self.settle();
    }

    fn add_rules(&mut self, stage: &'a Stage<'a>) {
        for inner in stage.bodies.iter().flat_map(|body| &body.stages).filter(|inner| !is_view(&inner.op.kind)) {
            self.add_rules(inner);
        }
        let results = &stage.op.results;
        match (&stage.op.kind, &stage.bodies[..]) {
            (OpKind::While, [condition, _]) => {
                (0..results.len()).for_each(|k| self.watch(&carried(stage, k), Rule::Carry(stage, k)));
                self.transfer(&condition.results[0], Labels::default());
            }
            (OpKind::Case, _) => {
                (0..results.len()).for_each(|k| self.watch(&results[k..=k], Rule::Choice(stage, k)));
                self.transfer(&stage.transfers[0], Labels::default());
            }
            (OpKind::Grid { .. }, [body]) => {
                body.results.iter().for_each(|result| self.transfer(result, Labels::default()))
            }
            _ if stage.mask.is_some() => self.masks.extend(stage.mask),
            _ => self.watch(results, Rule::Plain(stage)),
        }
    }

    fn watch(&mut self, values: &[Value], rule: Rule<'a>) {
        self.watchers.extend(values.iter().map(|&value| (value, rule)));
        self.worklist.push(rule);
    }

    fn apply(&mut self, rule: Rule) {
        match rule {
            Rule::Carry(stage, k) => {
                let Some(labels) = self.unite(&carried(stage, k)) else { return };
                self.transfer(&stage.bodies[1].results[k], labels);
                self.transfer(&stage.transfers[k], labels);
            }
            Rule::Choice(stage, k) => {
                let Some(labels) = self.get(stage.op.results[k]) else { return };
                stage.bodies.iter().for_each(|branch| self.transfer(&branch.results[k], labels));
            }
            Rule::Plain(stage) => {
                let Some(labels) = self.unite(&stage.op.results) else { return };
                let shape = splittable(self.graph, stage, 0);
                let labels = labels.map(|dim| (shape[dim] > 0).then_some(dim));
                stage.op.results.iter().for_each(|&result| self.demand(result, labels));
                stage.transfers.iter().for_each(|transfer| self.transfer(transfer, labels));
                self.demand_reads(stage, of_space(self.graph, stage, labels));
            }
        }
    }

    /// Gives several values the labels that they all have.
    fn unite(&mut self, values: &[Value]) -> Option<Labels> {
        let labels = values.iter().filter_map(|&value| self.get(value)).reduce(Labels::meet)?;
        values.iter().for_each(|&value| self.demand(value, labels));
        Some(labels)
    }

    fn transfer(&mut self, transfer: &Transfer, labels: Labels) {
        if let Some(read) = &transfer.read {
            self.demand(read.value, labels.through(read, self.axes));
        }
    }
}

/// The values that are one carry of a loop.
fn carried(stage: &Stage, k: usize) -> [Value; 3] {
    [stage.op.results[k], stage.op.regions[0].params[k], stage.op.regions[1].params[k]]
}
