//! Decides where each result goes: to registers, to an array, to its buffer, or into the memory of a value that dies.

use frit_ir::{Op, OpKind, Value};
use frit_kernel::Reg;
use rustc_hash::FxHashMap;

use super::Lowering;
use super::distribution::Distribution;
use super::flow::Flow;
use super::memref::{Duplicate, MemRef};
use super::values::{MAX_CHOICES, Storage};
use crate::access::Update;
use crate::graph::Graph;
use crate::index::Index;

/// The memory that results can have without a copy.
#[derive(Default)]
pub struct Reuse {
    /// Values that the present stage is the last to read, and whose memory it may take over.
    pub dying: Vec<Value>,
    /// Where values should be written, so that a later stage or iteration finds them there.
    destinations: FxHashMap<Value, MemRef>,
    inherited: Vec<(Value, Value)>,
}

impl Reuse {
    /// The outputs that must start as the buffers of inputs, each with its input.
    pub fn finish(self) -> Vec<(Value, Value)> {
        self.inherited
    }
}

impl Lowering<'_, '_> {
    /// Memory for a value that is too large for registers: its own buffer, unless other instances write there and
    /// this one has to read it back.
    pub(super) fn memref_for(&mut self, value: Value) -> MemRef {
        if let Some(memref) = self.reuse.destinations.remove(&value) {
            return memref;
        }
        let (origin, shape) = self.instance.part(&mut self.code, value);
        let first = self.instance.is_first(&mut self.code, self.instance.labels(value));
        let position = self.instance.among_duplicates(self.instance.labels(value));
        let duplicate = self.code.b.as_constant(first).is_none().then_some(Duplicate { value, position });
        if self.fusion.outputs.contains(&value) && !self.instance.retry.read_back.contains(&value) {
            return MemRef { duplicate, ..self.memory.buffer(&mut self.code, value, &origin, true) };
        }
        self.memory.spill(&mut self.code, self.graph.dtype(value), &shape)
    }

    /// Has the stage that makes a value write it to `memref`.
    pub(super) fn direct(&mut self, value: Value, memref: MemRef) {
        self.reuse.destinations.insert(value, memref);
    }

    /// Lets an array that becomes an output, through loops, branches and updates, start in that output's buffer.
    pub(super) fn find_destinations(&mut self) {
        let (graph, fusion) = (self.graph, self.fusion);
        let changers = fusion.members.iter().filter(|member| member.sink.is_none()).map(|member| member.stage.op);
        for op in changers {
            for (array, result) in predecessors(graph, op) {
                let first = self.instance.is_first(&mut self.code, self.instance.labels(result));
                let is_own = self.code.b.as_constant(first).is_some()
                    && self.instance.labels(array) == self.instance.labels(result);
                if !is_own
                    || !graph.is_spare(array)
                    || fusion.inputs.contains_key(&array)
                    || fusion.outputs.contains(&array)
                {
                    continue;
                }
                let origin = self.instance.part(&mut self.code, result).0;
                let buffer =
                    fusion.outputs.contains(&result).then(|| self.memory.buffer(&mut self.code, result, &origin, true));
                let memref = buffer.or_else(|| self.reuse.destinations.get(&result).cloned());
                self.reuse.destinations.extend(memref.map(|memref| (array, memref)));
            }
        }
    }

    /// Makes room for a value that [`put`](super::values::ValueTable::put) will fill: in registers if it has a
    /// distribution, or else in memory.
    pub(super) fn create(&mut self, value: Value, distribution: Option<&Distribution>) {
        let memref = match distribution {
            None => Some(self.memref_for(value)),
            Some(distribution)
                if distribution.lanes == 1 && (self.instance.threads > 1 || distribution.slots() <= MAX_CHOICES) =>
            {
                None
            }
            Some(distribution) => Some(self.memory.transient(
                &mut self.code,
                self.graph.dtype(value),
                &distribution.shape,
                distribution.span(),
            )),
        };
        self.register_value(value, distribution.cloned(), memref);
    }

    /// Defines a value as what is already in `memref`.
    pub(super) fn adopt(&mut self, value: Value, memref: MemRef) {
        self.register_value(value, None, Some(memref));
        let Storage { origin, shape, output, .. } = self.values.storage(value).expect("it was just stored");
        if let Some((output, first)) = output.clone() {
            let (origin, shape) = (origin.clone(), shape.clone());
            self.boundary();
            self.when(first, |this| this.fill(&output, &origin, &shape, &mut |this, at| this.evaluate(value, at)));
        }
    }

    fn register_value(&mut self, value: Value, distribution: Option<Distribution>, memref: Option<MemRef>) {
        let (origin, shape) = self.instance.part(&mut self.code, value);
        let output =
            self.fusion.outputs.contains(&value).then(|| self.memory.buffer(&mut self.code, value, &origin, true));
        let output = output.filter(|output| memref.as_ref().is_none_or(|memref| memref.mem != output.mem));
        let output = output.map(|output| (output, self.instance.is_first(&mut self.code, self.instance.labels(value))));
        self.values.insert(value, Storage { origin, shape, distribution, memref, output });
    }

    /// Writes each element of a part to `memref`.
    pub(super) fn fill(
        &mut self,
        memref: &MemRef,
        origin: &[Index],
        shape: &[usize],
        element: &mut dyn FnMut(&mut Self, &[Index]) -> Reg,
    ) {
        let (distribution, always) = (self.instance.distribution(shape), self.code.b.pred(true));
        self.for_packets(&distribution, self.instance.unrolls(&distribution, 1.0), 1.0, &mut |this, packets| {
            let regs = this.at_points(packets, origin, &mut *element);
            memref.store_packets(&mut this.code, always, &distribution, packets, &regs);
        });
    }

    /// The memory of a value that is about to die, if it has the layout that `successor` needs.
    pub(super) fn take_over(&mut self, value: Value, successor: Value) -> Option<MemRef> {
        let (origin, shape) = self.instance.part(&mut self.code, successor);
        self.values.storage(value).filter(|stored| stored.origin == origin && stored.shape == shape)?;
        let read_once = self.reuse.dying.iter().filter(|&&other| other == value).count() == 1;
        self.values.only_memref(value).filter(|_| read_once).cloned()
    }

    /// Memory for `successor` that holds the elements of `value`.
    pub(super) fn take_over_or_copy(&mut self, value: Value, successor: Value) -> MemRef {
        self.take_over(value, successor).unwrap_or_else(|| {
            let (memref, (origin, shape)) = (self.memref_for(successor), self.instance.part(&mut self.code, successor));
            let is_in_buffers = self.fusion.inputs.contains_key(&value) && self.memory.is_buffer_of(&memref, successor);
            if is_in_buffers && self.graph.is_spare(value) {
                self.reuse.inherited.push((successor, value));
            } else if self.graph.is_undefined(value) {
                self.memory.leave_unfilled(&memref);
            } else {
                self.fill(&memref, &origin, &shape, &mut |this, at| this.evaluate(value, at));
            }
            memref
        })
    }
}

/// The arrays whose memory an op's results may take over, each with its result. Of a branch, only what its loops leave.
fn predecessors(graph: &Graph, op: &Op) -> Vec<(Value, Value)> {
    let paired = |arrays: &[Value]| arrays.iter().copied().zip(op.results.iter().copied()).collect::<Vec<_>>();
    match op.kind {
        OpKind::Case => op
            .regions
            .iter()
            .flat_map(|branch| {
                let is_left =
                    |value: &Value| branch.ops.iter().any(|op| op.kind == OpKind::While && op.results.contains(value));
                paired(&branch.results).into_iter().filter(move |(array, _)| is_left(array))
            })
            .collect(),
        OpKind::While => paired(&op.operands),
        _ => Update::of(graph, op).map_or(vec![], |update| paired(update.arrays)),
    }
}
