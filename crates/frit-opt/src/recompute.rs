//! Computes a large elementwise value again, where that saves keeping it in memory across a library call.
//!
//! Calls cut a region into *stretches*, and no kernel belongs to two. So whatever one stretch uses of an earlier one is
//! stored and loaded. A gradient uses an activation's argument and several values on the way from that to the
//! activation. The stretch gets its own copy of each such value that it can compute from what it loads anyway,
//! or from the argument.
//!
//! This runs after the last use of the builder, which would merge the copies with their originals.

use frit_ir::{Op, OpKind, Program, Region, Value};
use frit_types::DType;
use rustc_hash::{FxHashMap, FxHashSet};
use smallvec::smallvec;

use crate::prune::prune;
use crate::survey::{Types, any_op};

/// A smaller value is likely to stay in a cache.
const MIN_BYTES: usize = 4 << 20;
/// The most ops that are copied for one value.
const MAX_OPS: usize = 24;

pub(crate) fn recompute(mut program: Program) -> Program {
    if any_op(&program.body, is_call) {
        visit(&mut program.body, &mut program.types);
        prune(&mut program);
    }
    program
}

fn is_call(op: &Op) -> bool {
    matches!(op.kind, OpKind::Call(_))
}

fn visit(region: &mut Region, types: &mut Types) {
    region.ops.iter_mut().flat_map(|op| &mut op.regions).for_each(|inner| visit(inner, types));
    if !region.ops.iter().any(is_call) {
        return;
    }
    let ops = std::mem::take(&mut region.ops);
    let stored: FxHashSet<Value> =
        ops.iter().filter(|op| is_call(op)).flat_map(|op| &op.operands).chain(&region.results).copied().collect();
    let mut earlier = FxHashMap::default();
    for ops in ops.split_inclusive(is_call) {
        let loaded = ops.iter().filter(|op| !is_call(op)).flat_map(|op| op.operands.iter().copied()).collect();
        let mut stretch = Stretch { earlier: &earlier, stored: &stored, loaded, copies: FxHashMap::default(), types };
        for op in ops {
            let mut op = op.clone();
            for operand in op.operands.iter_mut().filter(|_| op.kind.is_elementwise()) {
                if stretch.is_worth_copying(*operand) {
                    *operand = stretch.copy(*operand, &mut region.ops);
                }
            }
            region.ops.push(op);
        }
        earlier.extend(ops.iter().filter_map(|op| Some((*op.results.first()?, op))));
    }
}

struct Stretch<'a> {
    /// The ops of the stretches before this one.
    earlier: &'a FxHashMap<Value, &'a Op>,
    /// What is in memory whatever this pass does.
    stored: &'a FxHashSet<Value>,
    /// The operands of its own ops.
    loaded: FxHashSet<Value>,
    copies: FxHashMap<Value, Value>,
    types: &'a mut Types,
}

impl<'a> Stretch<'a> {
    /// The op of a value that a copy may be made of. Arithmetic on 64 bits is too slow on most devices.
    fn recipe(&self, value: Value) -> Option<&'a Op> {
        let op = *self.earlier.get(&value)?;
        let is_quick = self.types[value].dtype.bytes() <= DType::F32.bytes();
        (op.kind.is_elementwise() && is_quick && !(self.stored.contains(&value) && self.loaded.contains(&value)))
            .then_some(op)
    }

    fn is_worth_copying(&self, value: Value) -> bool {
        if self.types[value].bytes() < MIN_BYTES || self.recipe(value).is_none() {
            return false;
        }
        // One result of a call may be loaded in its place, since that has been stored anyway.
        let (bytes, mut instead) = (self.types[value].bytes(), None);
        let may_replace =
            |value: Value| self.earlier.get(&value).is_some_and(|op| is_call(op)) && self.types[value].bytes() <= bytes;
        let (mut pending, mut seen) = (vec![value], FxHashSet::default());
        while let Some(value) = pending.pop() {
            match self.recipe(value) {
                Some(op) if seen.insert(value) => pending.extend(&op.operands),
                None if self.loaded.contains(&value) || self.is_small(value) => {}
                None if !may_replace(value) || *instead.get_or_insert(value) != value => return false,
                _ => {}
            }
            if seen.len() > MAX_OPS {
                return false;
            }
        }
        true
    }

    /// Whether a value takes next to nothing from memory.
    fn is_small(&self, value: Value) -> bool {
        self.earlier.get(&value).is_some_and(|op| match &op.kind {
            OpKind::Constant(literal) => literal.splat().is_some(),
            OpKind::Broadcast { .. } => self.types[op.operands[0]].elements() * 16 <= self.types[value].elements(),
            _ => false,
        })
    }

    fn copy(&mut self, value: Value, ops: &mut Vec<Op>) -> Value {
        let Some(op) = self.recipe(value) else { return value };
        if let Some(&copy) = self.copies.get(&value) {
            return copy;
        }
        let operands = op.operands.iter().map(|&operand| self.copy(operand, ops)).collect();
        let copy = self.types.push(self.types[value].clone());
        ops.push(Op { operands, results: smallvec![copy], ..op.clone() });
        self.copies.insert(value, copy);
        copy
    }
}
