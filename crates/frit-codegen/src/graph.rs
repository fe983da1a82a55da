//! A program with what the planner looks up in it: the definition and type of each value.

use cranelift_entity::{PrimaryMap, SecondaryMap};
use frit_ir::{Counter, Literal, Op, OpKind, Program, Region, Value};
use frit_types::{ArrayType, DType, Dims};
use rustc_hash::{FxHashMap, FxHashSet};

pub type Types = PrimaryMap<Value, ArrayType>;

#[derive(Default)]
pub struct Splits {
    /// For the first result of an op that is too long for one pass: the ops that replace it at host scope.
    pub ops: FxHashMap<Value, Vec<Op>>,
    /// For the result of a first pass that belongs in the kernel of its rows, not that of the second: their array's
    /// shape.
    pub stitched: FxHashMap<Value, Dims>,
}

/// The longest chain of changes in place that is followed.
const MAX_UPDATES: usize = 32;

pub struct Graph<'p> {
    /// The arguments whose buffers the caller gives up.
    pub donated: FxHashSet<Value>,
    arguments: FxHashSet<Value>,
    /// The results of regions, and the arrays that updates change.
    passed_on: FxHashSet<Value>,
    pub types: &'p Types,
    pub splits: &'p Splits,
    /// The conditions of loops that instances may leave on their own.
    pub tests: FxHashSet<Value>,
    /// Whether large matmuls are staged through shared memory.
    pub has_tiles: bool,
    pub is_deterministic: bool,
    /// The size of the device's largest cache.
    pub cache_bytes: usize,
    definitions: SecondaryMap<Value, Option<&'p Op>>,
    /// Which of its op's results each value is.
    positions: SecondaryMap<Value, u32>,
    /// The first result of each loop that is inside another.
    nested: FxHashSet<Value>,
    /// For each version of a reference: the result of the `Grid` that it becomes.
    references: FxHashMap<Value, Value>,
    uses: SecondaryMap<Value, u32>,
    /// For the result of each matmul: about how often it is computed. Without limit inside a `Grid`.
    repeats: FxHashMap<Value, f64>,
}

impl<'p> Graph<'p> {
    pub fn new(program: &'p Program, splits: &'p Splits, tests: FxHashSet<Value>) -> Self {
        let (mut definitions, mut positions) = (SecondaryMap::new(), SecondaryMap::new());
        let mut define = |op: &'p Op| {
            (0..).zip(&op.results).for_each(|(k, &value)| (definitions[value], positions[value]) = (Some(op), k));
        };
        splits.ops.values().flatten().for_each(|op| op.walk(&mut define));
        program.body.walk(&mut define);
        let mut nested = FxHashSet::default();
        program.body.walk(&mut |op| {
            if op.kind == OpKind::While && op.results.first().is_some_and(|first| !nested.contains(first)) {
                let mut note =
                    |inner: &Op| nested.extend(inner.results.first().filter(|_| inner.kind == OpKind::While));
                op.regions.iter().for_each(|region| region.walk(&mut note));
            }
        });
        let (mut references, mut uses) = (FxHashMap::default(), SecondaryMap::new());
        find_references(&program.body, &mut references);
        program.body.ops.iter().for_each(|op| op.for_each_use(&mut |value| uses[value] += 1));
        program.body.results.iter().for_each(|&value| uses[value] += 1);
        let mut passed_on: FxHashSet<Value> = program.body.results.iter().copied().collect();
        program.body.walk(&mut |op| {
            passed_on.extend(op.regions.iter().flat_map(|region| &region.results));
            passed_on.extend(op.operands.first().filter(|_| op.kind == OpKind::DynamicUpdateSlice));
        });
        let (donated, types) = (FxHashSet::default(), &program.types);
        let repeats = FxHashMap::default();
        let mut graph = Self {
            donated,
            arguments: program.body.params.iter().copied().collect(),
            passed_on,
            types,
            splits,
            tests,
            has_tiles: false,
            is_deterministic: false,
            cache_bytes: usize::MAX,
            definitions,
            positions,
            nested,
            references,
            uses,
            repeats,
        };
        graph.count_repeats(&program.body.ops, 1.0);
        graph
    }

    fn count_repeats(&mut self, ops: &[Op], times: f64) {
        for op in ops {
            let inside = match op.kind {
                OpKind::While => self.iterations(op).max(1.0),
                OpKind::Grid { .. } => f64::INFINITY,
                _ => 1.0,
            };
            self.repeats.extend(matches!(op.kind, OpKind::Dot(_)).then(|| (op.results[0], times)));
            op.regions.iter().for_each(|region| self.count_repeats(&region.ops, times * inside));
        }
    }

    pub fn repeats(&self, matmul: Value) -> f64 {
        self.repeats.get(&matmul).copied().unwrap_or(1.0)
    }

    /// The value whose buffer a reference lives in. `None` for any other array.
    pub fn reference(&self, value: Value) -> Option<Value> {
        self.references.get(&value).copied()
    }

    pub fn uses(&self, value: Value) -> u32 {
        self.uses[value]
    }

    /// Whether a value goes on whole, as a result or through an update, whichever kernels read it.
    pub fn is_passed_on(&self, value: Value) -> bool {
        self.passed_on.contains(&value)
    }

    /// Whether the op that reads a value may go on in its buffer, since nothing else wants that.
    pub fn is_spare(&self, value: Value) -> bool {
        let is_callers = self.arguments.contains(&value) && !self.donated.contains(&value);
        self.uses[value] == 1 && !is_callers && self.definition(value).is_none_or(|op| !is_view(&op.kind))
    }

    /// How much of one of its results a loop has to write. That is all, unless it changes only some windows of a spare
    /// array.
    pub fn share_written(&self, op: &Op, k: usize) -> f64 {
        let changed =
            self.is_spare(op.operands[k]).then(|| self.changes(op.results[k], op.operands[k], MAX_UPDATES)).flatten();
        changed.map_or(1.0, |changed| (changed / self.elements(op.results[k]).max(1) as f64).min(1.0))
    }

    /// About how many elements are written, if up to `most` updates, loops and branches make `value` of `array` in
    /// place.
    fn changes(&self, value: Value, array: Value, most: usize) -> Option<f64> {
        if value == array {
            return Some(0.0);
        }
        let (op, most) = (self.definition(value)?, most.checked_sub(1)?);
        let k = self.positions[value] as usize;
        let own = match (&op.kind, &op.regions[..]) {
            (OpKind::DynamicUpdateSlice, _) => self.elements(op.operands[1]) as f64,
            (OpKind::Scatter { .. }, _) => self.elements(op.operands[op.results.len() + 1]) as f64,
            (OpKind::While, [_, body]) => self.iterations(op) * self.changes(body.results[k], body.params[k], most)?,
            (OpKind::Case, branches) => {
                let each = branches.iter().map(|branch| self.changes(branch.results[k], array, most / branches.len()));
                return each.sum::<Option<f64>>().map(|all| all / branches.len() as f64);
            }
            _ => return None,
        };
        Some(own + self.changes(op.operands[k], array, most)?)
    }

    /// `None` for a region's parameter.
    pub fn definition(&self, value: Value) -> Option<&'p Op> {
        self.definitions[value]
    }

    /// The value that a view is of, through any number of them.
    pub fn behind_views(&self, mut value: Value) -> Value {
        while let Some(op) = self.definition(value).filter(|op| is_view(&op.kind) && !op.operands.is_empty()) {
            value = op.operands[0];
        }
        value
    }

    pub fn shape(&self, value: Value) -> &'p [usize] {
        &self.types[value].shape
    }

    pub fn dtype(&self, value: Value) -> DType {
        self.types[value].dtype
    }

    pub fn elements(&self, value: Value) -> usize {
        self.types[value].elements()
    }

    pub fn literal(&self, value: Value) -> Option<&'p Literal> {
        match &self.definition(value)?.kind {
            OpKind::Constant(literal) => Some(literal),
            _ => None,
        }
    }

    pub fn is_undefined(&self, value: Value) -> bool {
        self.literal(value).is_some_and(Literal::is_undefined)
    }

    /// How often a loop runs, or is assumed to.
    pub fn iterations(&self, op: &Op) -> f64 {
        let assumed = || assumed_iterations(op.results.first().is_some_and(|first| self.nested.contains(first)));
        self.counter(op).map_or_else(assumed, |counter| counter.iterations as f64)
    }

    /// How often each region of a loop or a branch runs, or is assumed to.
    pub fn region_runs(&self, op: &Op) -> f64 {
        if op.kind == OpKind::While { self.iterations(op) } else { 1.0 / op.regions.len().max(1) as f64 }
    }

    pub fn counter(&self, op: &Op) -> Option<Counter> {
        frit_ir::counter(op, |value| Some((self.dtype(value), self.literal(value)?.splat()?)))
    }
}

fn find_references(region: &Region, found: &mut FxHashMap<Value, Value>) {
    let follow = |found: &mut FxHashMap<Value, Value>, from: &[Value], to: &[Value]| {
        for (from, &to) in from.iter().zip(to) {
            found.extend(found.get(from).map(|&buffer| (to, buffer)));
        }
    };
    for op in &region.ops {
        for inner in &op.regions {
            match op.kind {
                OpKind::Grid { .. } => found.extend(inner.params[1..].iter().copied().zip(op.results.iter().copied())),
                OpKind::While => follow(found, &op.operands, &inner.params),
                _ => {}
            }
            find_references(inner, found);
        }
        match op.kind {
            OpKind::Store(_) | OpKind::Atomic(..) => follow(found, &op.operands[..1], &op.results),
            OpKind::While => follow(found, &op.operands, &op.results),
            OpKind::Case => follow(found, &op.regions[0].results, &op.results),
            _ => {}
        }
    }
}

/// Of a loop that is not counted. An inner one is most often a search or a retry, which ends soon.
pub fn assumed_iterations(nested: bool) -> f64 {
    const SEARCH: f64 = 4.0;
    /// Enough that the body outweighs what is done once, as in a solver.
    const SOLVER: f64 = 50.0;
    if nested { SEARCH } else { SOLVER }
}

/// A *view* computes nothing: it is a constant, or its operand under a fixed map of indices.
pub fn is_view(kind: &OpKind) -> bool {
    use OpKind::*;
    matches!(
        kind,
        Constant(_)
            | Iota { .. }
            | Broadcast { .. }
            | Reshape
            | Transpose { .. }
            | Slice { .. }
            | Reverse { .. }
            | Windows(_)
    )
}

/// Gives each region its own copy of the views that it uses, so that only computed values cross into a region.
pub fn localise_views(program: &mut Program) {
    let mut views = Views { types: &mut program.types, definitions: FxHashMap::default() };
    views.region(&mut program.body);
}

struct Views<'a> {
    types: &'a mut Types,
    definitions: FxHashMap<Value, Op>,
}

impl Views<'_> {
    fn region(&mut self, region: &mut Region) {
        let mut local = FxHashMap::default();
        for mut op in std::mem::take(&mut region.ops) {
            if is_view(&op.kind) {
                // Copied where it is first used, which also drops those that only inner regions need.
                self.definitions.insert(op.results[0], op);
                continue;
            }
            op.operands.iter_mut().for_each(|value| *value = self.local(*value, &mut local, &mut region.ops));
            for inner in &mut op.regions {
                match op.kind {
                    OpKind::While | OpKind::Case | OpKind::Grid { .. } => self.region(inner),
                    _ => self.combiner(inner, &mut local, &mut region.ops),
                }
            }
            region.ops.push(op);
        }
        region.results.iter_mut().for_each(|value| *value = self.local(*value, &mut local, &mut region.ops));
    }

    /// A combiner is part of its op, and uses the views of the region around it.
    fn combiner(&mut self, region: &mut Region, local: &mut FxHashMap<Value, Value>, ops: &mut Vec<Op>) {
        for op in &mut region.ops {
            op.operands.iter_mut().for_each(|value| *value = self.local(*value, local, ops));
            op.regions.iter_mut().for_each(|inner| self.combiner(inner, local, ops));
        }
        region.results.iter_mut().for_each(|value| *value = self.local(*value, local, ops));
    }

    fn local(&mut self, value: Value, local: &mut FxHashMap<Value, Value>, ops: &mut Vec<Op>) -> Value {
        copy_into(ops, value, &self.definitions, self.types, local)
    }
}

/// Adds to `ops` a copy of each of the `definitions` that a value needs, unless there is a `local` one already.
pub fn copy_into(
    ops: &mut Vec<Op>,
    value: Value,
    definitions: &FxHashMap<Value, Op>,
    types: &mut Types,
    local: &mut FxHashMap<Value, Value>,
) -> Value {
    if let Some(&copy) = local.get(&value) {
        return copy;
    }
    let Some(mut op) = definitions.get(&value).cloned() else { return value };
    op.operands.iter_mut().for_each(|operand| *operand = copy_into(ops, *operand, definitions, types, local));
    let copy = types.push(types[value].clone());
    op.results[0] = copy;
    ops.push(op);
    local.insert(value, copy);
    copy
}

/// The operation of a combiner that is a single one, applied to an accumulator and an element.
pub fn simple_combiner(combiner: &Region) -> Option<frit_types::BinaryOp> {
    let ([op], &[a, b]) = (&combiner.ops[..], &combiner.params[..]) else { return None };
    let direct = op.results == combiner.results && (op.operands[..] == [a, b] || op.operands[..] == [b, a]);
    match op.kind {
        OpKind::Binary(binary) if binary.is_commutative() && direct => Some(binary),
        _ => None,
    }
}
