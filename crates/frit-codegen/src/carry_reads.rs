//! Small slices of a large carry that its loop updates in place.
//!
//! A slice is a view, and is read where it is used. That may be in the update or after it, and the whole carry would have
//! to be copied first. So it becomes a dynamic slice, which a [stage](crate::stage) stores where that saves the copy.

use frit_ir::{Literal, Op, OpKind, Program, Region, Value};
use frit_types::{ArrayType, DType};
use rustc_hash::FxHashSet;
use smallvec::smallvec;

use crate::graph::Types;
use crate::layout::MAX_SLOTS;

pub fn make_storable(program: &mut Program) {
    let mut versions = FxHashSet::default();
    program.body.walk(&mut |op| {
        if op.kind == OpKind::While {
            versions.extend(updated_versions(&op.regions[1]));
        }
    });
    if !versions.is_empty() {
        visit(&mut program.body, &mut program.types, &versions);
    }
}

/// The carries of a loop, and the results of updates of them, as far as they are updated themselves.
fn updated_versions(body: &Region) -> Vec<Value> {
    let (mut versions, mut updated) = (FxHashSet::from_iter(body.params.iter().copied()), vec![]);
    body.walk(&mut |op| {
        if matches!(op.kind, OpKind::DynamicUpdateSlice | OpKind::Scatter { .. }) && versions.contains(&op.operands[0])
        {
            updated.push(op.operands[0]);
            versions.insert(op.results[0]);
        }
    });
    updated
}

fn visit(region: &mut Region, types: &mut Types, versions: &FxHashSet<Value>) {
    for mut op in std::mem::take(&mut region.ops) {
        op.regions.iter_mut().for_each(|inner| visit(inner, types, versions));
        // A smaller carry may be in registers, where a copy is free.
        let is_small = |types: &Types| types[op.results[0]].elements() * MAX_SLOTS < types[op.operands[0]].elements();
        if let OpKind::Slice { starts, strides } = &op.kind
            && versions.contains(&op.operands[0])
            && strides.iter().all(|&stride| stride == 1)
            && is_small(types)
        {
            for &start in starts {
                let value = types.push(ArrayType::scalar(DType::I64));
                let kind = OpKind::Constant(Literal::from_bits(DType::I64, [start as u64]));
                region.ops.push(Op {
                    kind,
                    operands: smallvec![],
                    results: smallvec![value],
                    regions: vec![],
                    loc: op.loc,
                });
                op.operands.push(value);
            }
            op.kind = OpKind::DynamicSlice;
        }
        region.ops.push(op);
    }
}
