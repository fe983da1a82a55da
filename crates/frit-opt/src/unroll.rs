//! Unrolls short counted loops, so that their indices become constants.

use frit_ir::{Op, OpKind, Program, Region, Value};
use rustc_hash::FxHashMap;

use crate::Context;
use crate::loops::leaving_early;
use crate::rewrite::{Scalars, rewrite};

const MAX_ITERATIONS: u64 = 8;

/// The most ops that a loop may unroll to, counting the loops inside it as they will be after unrolling.
const MAX_OPS: usize = 640;
/// The same for a loop that only counts with its counter, and so has no index to gain.
const MAX_OPS_WITHOUT_INDEX: usize = 160;

const MIN_TILE: usize = 1024;

pub(crate) fn unroll(program: Program, context: &Context) -> Program {
    let mut chosen = FxHashMap::default();
    choose(&program, &program.body, &Scalars::of(&program), &mut chosen);
    // Only a loop can be left between two of its iterations.
    let leaving = leaving_early(&program, context);
    chosen.retain(|first, iterations| *iterations <= 1 || !leaving.contains(first));
    if chosen.is_empty() {
        return program;
    }
    rewrite(program, &|rewriter, op| {
        let iterations = *chosen.get(op.results.first()?)?;
        let initial = rewriter.values(&op.operands);
        Some((0..iterations).fold(initial, |carries, _| rewriter.inline(&op.regions[1], &carries)))
    })
}

/// Records the iterations of each loop to unroll under its first result. Returns the region's size afterwards.
fn choose(program: &Program, region: &Region, scalars: &Scalars, chosen: &mut FxHashMap<Value, u64>) -> usize {
    let mut total = 0;
    for op in &region.ops {
        let inside: usize = op.regions.iter().map(|region| choose(program, region, scalars, chosen)).sum();
        let counter = if op.kind == OpKind::While { frit_ir::counter(op, |value| scalars.get(value)) } else { None };
        let mut reads = 0;
        if let Some(counter) = counter {
            let body = &op.regions[1];
            body.ops
                .iter()
                .for_each(|op| op.for_each_use(&mut |value| reads += usize::from(value == body.params[counter.carry])));
        }
        // One read is that which counts on.
        let most = if reads > 1 { MAX_OPS } else { MAX_OPS_WITHOUT_INDEX };
        total += match counter.map(|counter| counter.iterations) {
            Some(iterations)
                if iterations <= 1 || (iterations <= MAX_ITERATIONS && iterations as usize * inside <= most) =>
            {
                chosen.insert(op.results[0], iterations);
                iterations as usize * inside
            }
            // A grid is a kernel, which each copy would compile again.
            _ if is_tiled(program, op) || matches!(op.kind, OpKind::Grid { .. }) => MAX_OPS,
            _ => 1 + inside,
        };
    }
    total
}

/// Whether an op is a matmul that a kernel would write much code for, and whose factors a loop can fetch ahead.
fn is_tiled(program: &Program, op: &Op) -> bool {
    let is_large = |&value: &Value| program.types[value].elements() >= MIN_TILE;
    matches!(op.kind, OpKind::Dot(_)) && op.operands.iter().chain(&op.results).all(is_large)
}
