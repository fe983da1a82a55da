//! Gives a branch its own copy of each huge array that is cheap to compute from small ones.
//!
//! What crosses into a region is stored. A branch that is seldom taken, such as a solver's test for convergence, would
//! otherwise have the common path write such an array in every iteration.

use frit_ir::{Op, OpKind, Program, Region, Value};
use rustc_hash::FxHashMap;

use crate::graph::{Graph, Splits, Types, copy_into};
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
    let Program { body, types, .. } = program;
    body.walk_mut(&mut |op| {
        op.regions.iter_mut().filter(|_| op.kind == OpKind::Case).for_each(|branch| give_copies(branch, &outer, types));
    });
}

fn give_copies(branch: &mut Region, outer: &FxHashMap<Value, Op>, types: &mut Types) {
    let mut local = FxHashMap::default();
    for mut op in std::mem::take(&mut branch.ops) {
        op.operands.iter_mut().for_each(|value| *value = copy_into(&mut branch.ops, *value, outer, types, &mut local));
        local.extend(op.results.iter().map(|&value| (value, value)));
        branch.ops.push(op);
    }
}
