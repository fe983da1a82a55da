//! Gives a branch its own copy of each huge array that is cheap to compute from small ones.
//!
//! What crosses into a region is stored. A branch that is seldom taken, such as a solver's test for convergence, would
//! otherwise have the common path write such an array in every iteration.

use frit_ir::{Op, OpKind, Program, Region, Value};
use rustc_hash::FxHashMap;

use crate::graph::{Graph, Splits, Types};
use crate::stage::outer_values;

pub fn copy_outer_values(program: &mut Program, cache_bytes: usize) {
    let mut is_needed = false;
    program.body.walk(&mut |op| is_needed |= op.kind == OpKind::Case);
    if !is_needed || program.types.values().all(|ty| ty.bytes() < cache_bytes) {
        return;
    }
    let splits = Splits::default();
    let mut graph = Graph::new(program, &splits, Default::default());
    graph.cache_bytes = cache_bytes;
    let outer = outer_values(&graph, &program.body).map(|op| (op.results[0], op.clone())).collect();
    let mut copier = Copier { outer, types: &mut program.types };
    program.body.walk_mut(&mut |op| {
        op.regions.iter_mut().filter(|_| op.kind == OpKind::Case).for_each(|branch| copier.branch(branch));
    });
}

struct Copier<'a> {
    outer: FxHashMap<Value, Op>,
    types: &'a mut Types,
}

impl Copier<'_> {
    fn branch(&mut self, branch: &mut Region) {
        let mut local = FxHashMap::default();
        for mut op in std::mem::take(&mut branch.ops) {
            op.operands.iter_mut().for_each(|value| *value = self.local(*value, &mut local, &mut branch.ops));
            local.extend(op.results.iter().map(|&value| (value, value)));
            branch.ops.push(op);
        }
    }

    fn local(&mut self, value: Value, local: &mut FxHashMap<Value, Value>, ops: &mut Vec<Op>) -> Value {
        if let Some(&copy) = local.get(&value) {
            return copy;
        }
        let Some(mut op) = self.outer.get(&value).cloned() else { return value };
        op.operands.iter_mut().for_each(|operand| *operand = self.local(*operand, local, ops));
        let copy = self.types.push(self.types[value].clone());
        op.results[0] = copy;
        ops.push(op);
        local.insert(value, copy);
        copy
    }
}
