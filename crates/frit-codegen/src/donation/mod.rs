//! Lets a kernel write its results over the donated arguments that it is the last to read.
//!
//! Any other dead buffer is simply released, and is the next that the pool hands out. Overwriting has a price: the
//! assembler must then keep that array's loads in order with the kernel's stores.

mod overwrite;

use frit_ir::{OpKind, Value};
use frit_kernel::{Kernel, Mem, Space};

use self::overwrite::allow_overwrite;
use crate::graph::Graph;
use crate::lower::Param;
use crate::plan::Fusion;

/// How many outputs an input tries.
const CANDIDATES: usize = 256;

/// Adds to `pairs` outputs with the `spent` inputs whose buffers they can take, and marks those inputs as changing.
pub fn pair(
    graph: &Graph,
    fusion: &Fusion,
    spent: &[Value],
    kernel: &mut Kernel,
    params: &[Param],
    mut pairs: Vec<(Value, Value)>,
) -> Vec<(Value, Value)> {
    let views = |kernel: &Kernel, value: Value| -> Vec<Mem> {
        let is_of = |space| matches!(space, Space::Global { param, .. } if matches!(params[param], Param::Value(own) if own == value));
        kernel.mems.iter().filter(|(_, memory)| is_of(memory.space)).map(|(mem, _)| mem).collect()
    };
    // An update first copies its array and then changes it, and a scan in two passes also writes twice.
    let is_written_once = |value: &Value| {
        let kind = graph.definition(*value).map(|op| &op.kind);
        !matches!(kind, Some(OpKind::DynamicUpdateSlice | OpKind::Scatter { .. } | OpKind::Scan { .. } | OpKind::Case))
    };
    let mut free = Vec::new();
    // Each input takes the earliest output that it can, which leaves the later ones to inputs that are read later.
    if !spent.is_empty() {
        free.extend(
            fusion.outputs.iter().rev().copied().filter(is_written_once).map(|output| (output, views(kernel, output))),
        );
    }
    free.retain(|(output, _)| pairs.iter().all(|pair| pair.0 != *output));
    for &input in spent {
        let [read] = views(kernel, input)[..] else { continue };
        let fits = |(output, written): &(Value, Vec<Mem>)| {
            graph.types[*output].bytes() == graph.types[input].bytes()
                && matches!(written[..], [written] if allow_overwrite(kernel, read, written, fusion.has_loop()))
        };
        let Some(position) = free.iter().take(CANDIDATES).position(fits) else { continue };
        pairs.push((free.remove(position).0, input));
        if let Space::Global { writable, .. } = &mut kernel.mems[read].space {
            *writable = true;
        }
    }
    pairs
}
