//! What the values of a loop's body are in the instances where a mask is known to be false, or known to be true.
//!
//! An instance is an index into the mask's long dimensions, its *axes*. Each question names the dimension of the value
//! that runs with each axis, and so the part of the value that belongs to an instance.

use frit_ir::{Op, OpKind, Value};
use frit_types::{BinaryOp, DType, UnaryOp};
use rustc_hash::FxHashMap;

use super::axes::{follow_all, long_dims};
use crate::builder::Builder;
use crate::fold::{Placement, is_gathered_from, is_sliced_from, splat_bits};
use crate::survey::{Types, is_rearrangement, overwrites};

/// How far a question is followed, which bounds the scan output.
const MAX_DEPTH: usize = 256;

/// The most ways in which a mask's axes are tried on one array.
const MAX_PLACEMENTS: usize = 64;

/// An instance's part of a value is that of another value, and perhaps a known constant too.
#[derive(Clone, Copy)]
pub(super) struct Known {
    pub value: Value,
    pub bits: Option<u64>,
}

impl Known {
    pub fn equals(self, other: Self) -> bool {
        self.value == other.value || (self.bits.is_some() && self.bits == other.bits)
    }
}

pub(super) struct Assumption<'b> {
    b: &'b Builder,
    types: &'b Types,
    definitions: FxHashMap<Value, &'b Op>,
    known: FxHashMap<(Value, Placement), Known>,
    depth: usize,
}

impl<'b> Assumption<'b> {
    /// Looks at the region that is being built, given that each of `masks` has the value `truth`.
    pub fn new(b: &'b Builder, masks: &[Value], truth: bool) -> Self {
        let (region, types) = b.current();
        let (mut definitions, mut known) = (FxHashMap::default(), FxHashMap::default());
        region.walk(&mut |op| definitions.extend(op.results.iter().map(|&result| (result, op))));
        for &mask in masks {
            for (value, truth) in [(mask, truth)].into_iter().chain(negation_of(b, mask).map(|value| (value, !truth))) {
                known.insert((value, own_axes(&types[mask].shape)), Known { value, bits: Some(truth.into()) });
            }
        }
        Self { b, types, definitions, known, depth: 0 }
    }

    pub fn of(&mut self, value: Value, axes: &Placement) -> Known {
        if let Some(&known) = self.known.get(&(value, axes.clone())) {
            return known;
        }
        let op = self.definitions.get(&value).copied().filter(|_| self.depth < MAX_DEPTH);
        self.depth += 1;
        let derived = op.and_then(|op| self.derive(op, value, axes));
        self.depth -= 1;
        let known = derived.unwrap_or(Known { value, bits: splat_bits(self.b, value) });
        self.known.insert((value, axes.clone()), known);
        known
    }

    fn operand(&mut self, op: &Op, k: usize, axes: &Placement) -> Known {
        self.of(op.operands[k], &follow_all(self.types, op, k, axes))
    }

    fn derive(&mut self, op: &Op, value: Value, axes: &Placement) -> Option<Known> {
        let lane = op.results.iter().position(|&result| result == value)?;
        let is_flag = self.types[value].dtype == DType::Bool;
        match &op.kind {
            kind if is_rearrangement(kind) => Some(Known { value, bits: self.operand(op, 0, axes).bits }),
            OpKind::Unary(UnaryOp::Not) if is_flag => {
                Some(Known { value, bits: self.operand(op, 0, axes).bits.map(|bits| bits ^ 1) })
            }
            OpKind::Binary(logic @ (BinaryOp::And | BinaryOp::Or)) if is_flag => {
                let [x, y] = [0, 1].map(|k| self.operand(op, k, axes));
                let neutral = u64::from(*logic == BinaryOp::And);
                let decide = |x: Known, y: Known| x.bits.map(|bits| if bits == neutral { y } else { x });
                decide(x, y).or(decide(y, x))
            }
            OpKind::Select => match self.operand(op, 0, axes).bits {
                Some(truth) => Some(self.operand(op, 2 - truth as usize, axes)),
                None => Some(self.operand(op, 1, axes)).filter(|first| first.equals(self.operand(op, 2, axes))),
            },
            OpKind::DynamicUpdateSlice | OpKind::Scatter { .. } if op.results.len() == 1 => {
                self.changes_nothing(op, axes).then(|| self.operand(op, 0, axes))
            }
            OpKind::While => {
                let body = &op.regions[1];
                (self.of(body.results[lane], axes).value == body.params[lane]).then(|| self.of(op.operands[lane], axes))
            }
            OpKind::Case => {
                let yields: Vec<Known> = op.regions.iter().map(|branch| self.of(branch.results[lane], axes)).collect();
                // A value that two branches name is defined outside both.
                yields.iter().all(|other| other.value == yields[0].value).then_some(yields[0])
            }
            _ => None,
        }
    }

    /// Whether an update is out of bounds, or writes back what it has read.
    fn changes_nothing(&mut self, op: &Op, axes: &Placement) -> bool {
        let OpKind::Scatter { indexing, .. } = &op.kind else {
            return is_sliced_from(self.b, self.operand(op, 1, axes).value, op.operands[0], &op.operands[2..]);
        };
        let (array, indices) = (op.operands[0], op.operands[1]);
        self.operand(op, 1, axes).bits.is_some_and(|bits| self.types[indices].dtype.integer(bits) < 0)
            || overwrites(&op.regions[0])
                && is_gathered_from(self.b, self.operand(op, 2, axes).value, [array, indices], indexing)
    }
}

/// The axes of a mask, as dimensions of the mask itself.
pub(super) fn own_axes(shape: &[usize]) -> Placement {
    long_dims(shape).into_iter().map(Some).collect()
}

/// The ways in which the axes of a mask could lie in an array.
pub(super) fn placements(mask: &[usize], shape: &[usize]) -> Vec<Placement> {
    long_dims(mask).into_iter().fold(vec![Placement::new()], |partial, axis| {
        let longer = partial.iter().flat_map(|placed| {
            let free = (0..shape.len()).filter(|&dim| shape[dim] == mask[axis] && !placed.contains(&Some(dim)));
            free.map(|dim| placed.iter().copied().chain([Some(dim)]).collect())
        });
        longer.take(MAX_PLACEMENTS).collect()
    })
}

pub(super) fn negation_of(b: &Builder, mask: Value) -> Option<Value> {
    b.node(mask).filter(|node| node.kind == OpKind::Unary(UnaryOp::Not)).map(|node| node.operands[0])
}
