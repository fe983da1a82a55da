//! A scan output starts as an undefined constant, so that nothing fills it, if every layer is written before any is
//! read: by a loop, and by the updates that follow it. So does a fresh array of a grid.

use std::ops::Range;

use frit_ir::{Literal, Op, OpKind, Program, Region, Value};
use rustc_hash::{FxHashMap, FxHashSet};
use smallvec::smallvec;

use super::steps::Counted;
use crate::prune::prune;
use crate::survey::{Survey, Types};

pub(crate) fn drop_fills(mut program: Program) -> Program {
    let (survey, mut scan_outputs) = (Survey::of(&program), FxHashSet::default());
    let mut parts = FxHashMap::<Value, Part>::default();
    program.body.walk(&mut |op| {
        if let OpKind::Grid { fresh, .. } = &op.kind {
            scan_outputs.extend(fresh.iter().map(|&array| op.results[array]));
        }
        let counted = Counted::of(&survey, op);
        for (k, &result) in op.results.iter().enumerate() {
            let part = match &counted {
                Some(counted) => counted.written(k).map(|(_, dim, layers)| Part { scan_output: result, dim, layers }),
                None => op.operands.first().and_then(|array| parts.get(array)?.extended(&survey, op)),
            };
            let Some(part) = part else { continue };
            scan_outputs
                .extend((part.layers.len() == survey.types[result].shape[part.dim]).then_some(part.scan_output));
            parts.insert(result, part);
        }
    });
    if !scan_outputs.is_empty() {
        undefine(&mut program.body, &mut program.types, &scan_outputs);
        prune(&mut program);
    }
    program
}

/// The layers of a loop's result that have been written.
struct Part {
    scan_output: Value,
    dim: usize,
    layers: Range<usize>,
}

impl Part {
    /// After an op that alone uses the array, if it writes the layers next to these.
    fn extended(&self, survey: &Survey, op: &Op) -> Option<Self> {
        let (OpKind::DynamicUpdateSlice, &[array, piece, ref starts @ ..]) = (&op.kind, &op.operands[..]) else {
            return None;
        };
        let ([whole, piece], Range { start, end }) =
            ([array, piece].map(|value| &survey.types[value].shape), self.layers.clone());
        let (dtype, bits) = survey.splat(starts[self.dim]).filter(|_| survey.uses[array] == 1)?;
        let first = usize::try_from(dtype.integer(bits)).ok()?;
        let last = first.checked_add(piece[self.dim]).filter(|&last| last <= whole[self.dim])?;
        let is_beside =
            (first == end || last == start) && (0..whole.len()).all(|dim| dim == self.dim || piece[dim] == whole[dim]);
        is_beside.then(|| Self { layers: first.min(start)..last.max(end), ..*self })
    }
}

/// Replaces the initial value of each carry whose result is one of `scan_outputs`.
fn undefine(region: &mut Region, types: &mut Types, scan_outputs: &FxHashSet<Value>) {
    for mut op in std::mem::take(&mut region.ops) {
        op.regions.iter_mut().for_each(|inner| undefine(inner, types, scan_outputs));
        for (initial, &result) in
            op.operands.iter_mut().zip(&op.results).filter(|(_, result)| scan_outputs.contains(result))
        {
            *initial = types.push(types[result].clone());
            let kind = OpKind::Constant(Literal::undefined(types[result].dtype));
            region.ops.push(Op {
                kind,
                operands: smallvec![],
                results: smallvec![*initial],
                regions: vec![],
                loc: op.loc,
            });
        }
        region.ops.push(op);
    }
}
