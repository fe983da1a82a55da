//! Tells which fusions are the same but for the names of their values, as those of a model's layers are.
//!
//! A *signature* spells out all that lowering can see of a fusion, with values and source locations numbered as they
//! are met. It is compared whole, so no collision can give a fusion another's kernel. Whatever lowering learns to ask
//! of the [`Graph`] must be written here too.

use std::hash::{Hash, Hasher};

use frit_ir::{Op, OpKind, Value};
use frit_types::Loc;
use rustc_hash::FxHashMap;

use crate::graph::{Graph, is_view};
use crate::plan::Fusion;
use crate::plan::estimate::Estimate;
use crate::stage::{Stage, Transfer};

/// A larger constant is not copied into a signature, and so is equal only to itself.
const MAX_LITERAL_BYTES: usize = 4096;

#[derive(Default, PartialEq, Eq, Hash)]
pub struct Signature(Vec<u8>);

impl Hasher for Signature {
    fn write(&mut self, bytes: &[u8]) {
        self.0.extend(bytes);
    }

    fn finish(&self) -> u64 {
        unreachable!("a signature only collects what is hashed")
    }
}

/// What the numbers in a signature stand for.
#[derive(Default)]
pub struct Names {
    pub values: Numbering<Value>,
    pub locs: Numbering<Loc>,
}

pub struct Numbering<T> {
    numbers: FxHashMap<T, usize>,
    items: Vec<T>,
}

impl<T> Default for Numbering<T> {
    fn default() -> Self {
        Self { numbers: FxHashMap::default(), items: vec![] }
    }
}

impl<T: Copy + Eq + Hash> Numbering<T> {
    /// What stands where `item` does, in another fusion of the same signature.
    pub fn translate(&self, item: T, other: &Self) -> T {
        other.items[self.numbers[&item]]
    }

    /// Its number, and whether that is new.
    fn number(&mut self, item: T) -> (usize, bool) {
        let next = self.items.len();
        let number = *self.numbers.entry(item).or_insert(next);
        self.items.extend((number == next).then_some(item));
        (number, number == next)
    }
}

pub fn of(graph: &Graph, fusion: &Fusion) -> (Signature, Names) {
    let mut writer = Writer { graph, fusion, signature: Signature::default(), names: Names::default() };
    writer.write((&fusion.axes, fusion.members.len(), fusion.inputs.len(), fusion.layouts.len()));
    for (layout, estimate) in &fusion.layouts {
        let Estimate { time, demand, scattered, code, work, registers } = *estimate;
        let figures = [time, demand.issue, demand.latency, demand.traffic, scattered, code, work, registers];
        writer.write((layout, figures.map(f64::to_bits)));
    }
    for member in fusion.members.iter().rev() {
        writer.write(member.sink);
        writer.stage(&member.stage);
    }
    writer.values(&fusion.outputs);
    (writer.signature, writer.names)
}

struct Writer<'a, 'p> {
    graph: &'a Graph<'p>,
    fusion: &'a Fusion<'p>,
    signature: Signature,
    names: Names,
}

impl Writer<'_, '_> {
    fn write(&mut self, item: impl Hash) {
        item.hash(&mut self.signature);
    }

    fn stage(&mut self, stage: &Stage) {
        self.op(stage.op);
        self.values(stage.mask.as_slice());
        self.transfers(&stage.transfers);
        self.write(stage.bodies.len());
        for body in &stage.bodies {
            self.values(&body.region.params);
            self.write(body.stages.len());
            body.stages.iter().for_each(|inner| self.stage(inner));
            self.transfers(&body.results);
        }
    }

    fn transfers(&mut self, transfers: &[Transfer]) {
        self.write(transfers.len());
        for Transfer { value, read } in transfers {
            self.value(*value);
            self.values(read.as_ref().map(|read| read.value).as_slice());
        }
    }

    /// With its combiner. The regions of control flow are written as stages.
    fn op(&mut self, op: &Op) {
        let (loc, _) = self.names.locs.number(op.loc);
        match &op.kind {
            OpKind::Constant(literal) if literal.bytes.len() > MAX_LITERAL_BYTES => self.write((true, op.id())),
            kind => self.write((false, kind)),
        }
        self.write((loc, op.results.len()));
        op.results.iter().for_each(|&result| _ = self.name(result));
        self.values(&op.operands);
        if !matches!(op.kind, OpKind::While | OpKind::Case | OpKind::Grid { .. }) {
            self.combiners(op);
        }
    }

    fn combiners(&mut self, op: &Op) {
        self.write(op.regions.len());
        for region in &op.regions {
            self.values(&region.params);
            self.write(region.ops.len());
            for inner in &region.ops {
                self.op(inner);
                if inner.kind == OpKind::Case {
                    self.combiners(inner);
                }
            }
            self.values(&region.results);
        }
    }

    fn values(&mut self, values: &[Value]) {
        self.write(values.len());
        values.iter().for_each(|&value| self.value(value));
    }

    /// A value that is met for the first time is an input or a parameter, or else inlined.
    fn value(&mut self, value: Value) {
        if self.name(value) {
            let is_seen_through = |op: &&Op| is_view(&op.kind) || !self.fusion.inputs.contains_key(&value);
            let definition = self.graph.definition(value).filter(is_seen_through);
            self.write(definition.is_some());
            definition.into_iter().for_each(|op| self.op(op));
        }
    }

    /// Writes its number, and if that is new, which it returns, what is known of it.
    fn name(&mut self, value: Value) -> bool {
        let (graph, fusion, (number, is_new)) = (self.graph, self.fusion, self.names.values.number(value));
        self.write(number);
        if is_new {
            self.write((&graph.types[value], fusion.labels.get(&value), fusion.inputs.contains_key(&value)));
            self.write((graph.uses(value).min(2), graph.is_spare(value), graph.repeats(value).to_bits()));
            self.write(graph.reference(value).is_some());
            graph.reference(value).into_iter().for_each(|buffer| _ = self.name(buffer));
        }
        is_new
    }
}
