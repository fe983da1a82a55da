//! What a value costs to compute, and which values are cheaper to compute again than to store.

use frit_ir::{Op, OpKind, Region, Value};
use frit_kernel::element;
use rustc_hash::FxHashMap;

use super::{LARGE, SHORT};
use crate::access;
use crate::graph::{Graph, is_view};

/// The most instructions in a light value, and in one that no cache would hold: about what a store and a load cost.
const LIGHT: u32 = 12;
const LIGHT_IF_HUGE: u32 = 30;
/// The same for a value that is computed from as much data as it holds, and is so large that writing it costs more.
const LIGHT_IF_NO_SMALLER: u32 = 4;
const UNCACHED: usize = 1 << 20;
/// Data that is so many times smaller than a value costs next to nothing to read.
const MUCH_LESS: usize = 32;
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
        OpKind::CountingSort { .. } => 4 * FEW,
        OpKind::DynamicSlice | OpKind::Load(_) => 0,
        ref kind => u32::from(!is_view(kind)),
    }
}

/// How often an op takes its operands for one element, if it can be inlined.
fn steps(graph: &Graph, op: &Op) -> Option<u32> {
    match op.kind {
        // Like an outer product, as in the distances between two sets of points.
        OpKind::Dot(_) if is_short_sum(graph, op) && graph.types[op.results[0]].bytes() >= graph.cache_bytes => {
            Some(access::reduced(graph, op).iter().product::<usize>() as u32)
        }
        ref kind => (is_view(kind) || kind.is_elementwise()).then_some(1),
    }
}

/// Whether a reduction or a matmul has so few terms and so many results that it is treated as an elementwise op.
pub fn is_short_sum(graph: &Graph, op: &Op) -> bool {
    matches!(op.results[..], [result] if graph.elements(result) >= LARGE)
        && access::reduced(graph, op).iter().product::<usize>() <= SHORT
}

/// A value that takes few instructions to compute from no more data than it holds: a mask, an outer sum, a widening.
#[derive(Clone, Copy)]
pub struct Light {
    cost: u32,
    /// Of the stored values that it is computed from.
    bytes: usize,
}

impl Light {
    /// Whether computing it again pays only if it would otherwise go through memory.
    pub fn only_beside_memory(self) -> bool {
        self.cost > LIGHT
    }
}

/// The ops, at any depth, that make a huge and very light value from much less data.
pub fn outer_values<'p>(graph: &Graph, region: &'p Region) -> impl Iterator<Item = &'p Op> {
    let mut ops = vec![];
    region.walk(&mut |op| ops.push(op));
    let light = light_values(graph, &ops);
    ops.into_iter().filter(move |op| {
        op.results.first().and_then(|value| Some((light.get(value)?, graph.types[*value].bytes()))).is_some_and(
            |(light, size)| size >= graph.cache_bytes && light.cost <= LIGHT && light.bytes <= size / MUCH_LESS,
        )
    })
}

pub fn light_values(graph: &Graph, ops: &[&Op]) -> FxHashMap<Value, Light> {
    let mut recipes: FxHashMap<Value, Light> = FxHashMap::default();
    for op in ops {
        let Some(steps) = steps(graph, op) else { continue };
        let size = graph.types[op.results[0]].bytes();
        let (mut cost, mut bytes) = (op_cost(graph, op), 0);
        for operand in &op.operands {
            let recipe =
                recipes.get(operand).copied().unwrap_or(Light { cost: 0, bytes: graph.types[*operand].bytes() });
            (cost, bytes) = (cost + recipe.cost, bytes + recipe.bytes);
        }
        cost *= steps;
        // Each allows for small operands beside the large one, such as a scale or a bias.
        let is_light = if size < graph.cache_bytes {
            cost <= LIGHT && bytes * 2 <= size
        } else {
            cost <= LIGHT_IF_HUGE && bytes <= size / 5 * 3
        };
        // Bytes that are cut out of bytes are quantised weights.
        let is_field = graph.dtype(op.results[0]).is_integer() && graph.dtype(op.results[0]).bits() == 8;
        if is_light || (size >= UNCACHED || is_field) && cost <= LIGHT_IF_NO_SMALLER && bytes <= size + size / 16 {
            recipes.insert(op.results[0], Light { cost, bytes });
        }
    }
    recipes
}
