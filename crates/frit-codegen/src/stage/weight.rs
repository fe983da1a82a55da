//! What a value costs to compute, and which values are cheaper to compute again than to store.

use frit_ir::{Op, OpKind, Value};
use frit_kernel::element;
use rustc_hash::{FxHashMap, FxHashSet};

use crate::graph::{Graph, is_view};

/// The most instructions in a light value, and in one that no cache would hold: about what a store and a load cost.
const LIGHT: u32 = 12;
const LIGHT_IF_HUGE: u32 = 30;
/// The same for a value that is computed from as much data as it holds, and is so large that writing it costs more.
const LIGHT_IF_NO_SMALLER: u32 = 4;
const UNCACHED: usize = 1 << 20;
/// The instructions that turn an index from data into an address, or that round to fewer digits.
const FEW: u32 = 4;

/// Instructions for one element of an op, or for one step of its reduction.
pub fn op_cost(graph: &Graph, op: &Op) -> u32 {
    let combiner = || op.regions[0].ops.iter().map(|op| op_cost(graph, op)).sum::<u32>();
    match op.kind {
        OpKind::Unary(unary) => element::unary_cost(unary, graph.dtype(op.operands[0])),
        OpKind::Binary(binary) => element::binary_cost(binary, graph.dtype(op.operands[0])),
        OpKind::Reduce { .. } | OpKind::ReduceWindow { .. } | OpKind::Scan { .. } => combiner(),
        OpKind::Scatter { .. } => FEW + combiner(),
        OpKind::Gather(_) | OpKind::ReducePrecision { .. } => FEW,
        OpKind::Concatenate { .. } => op.operands.len().ilog2(),
        OpKind::DynamicSlice | OpKind::Load(_) => 0,
        ref kind => u32::from(!is_view(kind)),
    }
}

/// Values that take few instructions to compute from no more data than they hold: masks, outer sums, widenings, shifts.
pub fn light_values(graph: &Graph, ops: &[&Op]) -> FxHashSet<Value> {
    let mut recipes: FxHashMap<Value, (u32, usize)> = FxHashMap::default();
    for op in ops.iter().filter(|op| is_view(&op.kind) || op.kind.is_elementwise()) {
        let size = graph.types[op.results[0]].bytes();
        let (mut cost, mut bytes) = (op_cost(graph, op), 0);
        for operand in &op.operands {
            let recipe = recipes.get(operand).copied().unwrap_or((0, graph.types[*operand].bytes()));
            (cost, bytes) = (cost + recipe.0, bytes + recipe.1);
        }
        // Each allows for small operands beside the large one, such as a scale or a bias.
        let is_light = if size < graph.cache_bytes {
            cost <= LIGHT && bytes * 2 <= size
        } else {
            cost <= LIGHT_IF_HUGE && bytes <= size / 5 * 3
        };
        if is_light || size >= UNCACHED && cost <= LIGHT_IF_NO_SMALLER && bytes <= size + size / 16 {
            recipes.insert(op.results[0], (cost, bytes));
        }
    }
    recipes.into_keys().collect()
}
