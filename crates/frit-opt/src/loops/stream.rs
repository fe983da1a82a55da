//! Values of a counted loop's body that can be computed for many iterations at once, outside the loop.
//!
//! A value is *fixed* if it is the same in every iteration, and *streamed* if it depends on the iteration only through
//! layers of fixed scan arrays. Its *block* holds it for each iteration of a *chunk*, along a new first dimension.

use frit_ir::{Op, OpKind, Value, Values};
use frit_types::{ArrayType, BinaryOp, DType, Dims};
use rustc_hash::{FxHashMap, FxHashSet};

use super::axes::follow;
use super::steps::{Counted, Layers};
use crate::builder::Builder;
use crate::fold::Placement;
use crate::rewrite::Rewriter;
use crate::survey::{any_op, is_rearrangement};

/// The longest chain of ops that is taken out of a loop.
const MAX_DEPTH: usize = 32;

pub(super) struct Streams<'p> {
    pub counted: Counted<'p>,
    inside: FxHashSet<Value>,
    /// For the fixed and streamed values of the body: whether they vary, and their depth.
    known: FxHashMap<Value, (bool, usize)>,
}

impl<'p> Streams<'p> {
    pub fn of(counted: Counted<'p>) -> Self {
        let body = counted.body;
        let inside = body.params.iter().chain(body.ops.iter().flat_map(|op| &op.results)).copied().collect();
        let mut streams = Self { counted, inside, known: FxHashMap::default() };
        for op in &body.ops {
            let known = if streams.layers(op).is_some() {
                Some((true, 1))
            } else if works_on_blocks(&op.kind) {
                let join = |(varies, depth): (bool, usize), &operand| {
                    streams.lookup(operand).map(|operand| (varies | operand.0, depth.max(operand.1 + 1)))
                };
                op.operands.iter().try_fold((false, 0), join).filter(|&(_, depth)| depth <= MAX_DEPTH)
            } else {
                None
            };
            streams.known.extend(known.map(|known| (op.results[0], known)));
        }
        streams
    }

    /// Whether a value is streamed, or else fixed. `None` if it is neither.
    pub fn varies(&self, value: Value) -> Option<bool> {
        self.lookup(value).map(|(varies, _)| varies)
    }

    /// The op of the body that defines a value which is used just once.
    pub fn sole_definition(&self, value: Value) -> Option<&'p Op> {
        let survey = self.counted.survey;
        survey.definition(value).filter(|_| self.inside.contains(&value) && survey.uses[value] == 1)
    }

    /// Whether the loop seems to mix the elements along a dimension. It is known only by its size, so this is a guess.
    pub fn couples(&self, size: usize) -> bool {
        let types = self.counted.survey.types;
        let mixes = |op: &Op, k: usize| {
            let kept = || (0..types[op.results[0]].rank()).filter_map(|dim| follow(types, op, k, dim));
            let shape = &types[op.operands[k]].shape;
            (0..shape.len()).any(|dim| shape[dim] == size && kept().all(|kept| kept != dim))
        };
        size > 1
            && any_op(self.counted.body, |op| {
                // The regions of control flow are looked at on their own, and the rest lose track of dimensions
                // harmlessly.
                let is_ignored = matches!(
                    op.kind,
                    OpKind::While | OpKind::Case | OpKind::Reshape | OpKind::DynamicSlice | OpKind::DynamicUpdateSlice
                );
                !is_ignored && !op.results.is_empty() && (0..op.operands.len()).any(|k| mixes(op, k))
            })
    }

    fn lookup(&self, value: Value) -> Option<(bool, usize)> {
        if self.inside.contains(&value) { self.known.get(&value).copied() } else { Some((false, 0)) }
    }

    fn layers(&self, op: &Op) -> Option<Layers> {
        let is_read = op.kind == OpKind::DynamicSlice && self.varies(op.operands[0]) == Some(false);
        is_read.then(|| self.counted.layers(op.operands[0], op.results[0], &op.operands[1..]))?
    }
}

/// Whether [`Chunk::block`] can do an op for many iterations.
pub(super) fn works_on_blocks(kind: &OpKind) -> bool {
    kind.is_elementwise() || is_rearrangement(kind) || matches!(kind, OpKind::Slice { .. })
}

/// Consecutive iterations of a loop.
pub(super) struct Chunk<'s> {
    streams: &'s Streams<'s>,
    /// A scalar `i32`.
    pub first: Value,
    pub iterations: usize,
    /// The new value of each old one that has been taken out: its block, or the fixed value itself.
    pub built: FxHashMap<Value, Value>,
}

impl<'s> Chunk<'s> {
    pub fn new(streams: &'s Streams<'s>, first: Value, iterations: usize) -> Self {
        Self { streams, first, iterations, built: FxHashMap::default() }
    }

    pub fn block_type(&self, ty: &ArrayType) -> ArrayType {
        ArrayType::new(ty.dtype, &prefixed(self.iterations, ty.shape.iter().copied()))
    }

    pub fn fixed(&mut self, rewriter: &mut Rewriter, value: Value) -> Value {
        let survey = self.streams.counted.survey;
        let Some(op) = survey.definition(value).filter(|_| self.streams.inside.contains(&value)) else {
            return rewriter.value(value);
        };
        if let Some(&built) = self.built.get(&value) {
            return built;
        }
        let operands: Values = op.operands.iter().map(|&operand| self.fixed(rewriter, operand)).collect();
        let built = rewriter.b.op(op.kind.clone(), &operands, survey.types[value].clone());
        *self.built.entry(value).or_insert(built)
    }

    /// The block of a value that is computed from fixed values, streamed ones, and those whose blocks are built.
    pub fn block(&mut self, rewriter: &mut Rewriter, value: Value) -> Value {
        let survey = self.streams.counted.survey;
        let ty = self.block_type(&survey.types[value]);
        let shifted = |dims: &[usize]| prefixed(0, dims.iter().map(|dim| dim + 1));
        if self.streams.varies(value) == Some(false) {
            let fixed = self.fixed(rewriter, value);
            return rewriter.b.broadcast(fixed, &(1..ty.rank()).collect::<Dims>(), &ty.shape);
        }
        if let Some(&built) = self.built.get(&value) {
            return built;
        }
        let op = survey.definition(value).expect("a streamed value is no carry");
        let built = if let Some(layers) = self.streams.layers(op) {
            let scan_array = self.fixed(rewriter, op.operands[0]);
            self.read(&mut rewriter.b, scan_array, layers, &ty.shape)
        } else {
            let operands: Values = op.operands.iter().map(|&operand| self.block(rewriter, operand)).collect();
            let kind = match &op.kind {
                OpKind::Broadcast { dims } => OpKind::Broadcast { dims: shifted(dims) },
                OpKind::Transpose { permutation } => OpKind::Transpose { permutation: shifted(permutation) },
                OpKind::Slice { starts, strides } => {
                    OpKind::Slice { starts: prefixed(0, starts.clone()), strides: prefixed(1, strides.clone()) }
                }
                kind => kind.clone(),
            };
            rewriter.b.op(kind, &operands, ty)
        };
        *self.built.entry(value).or_insert(built)
    }

    fn read(&self, b: &mut Builder, scan_array: Value, layers: Layers, shape: &[usize]) -> Value {
        let (starts, window) = self.window(b, scan_array, layers);
        let part = b.dynamic_slice(scan_array, &starts, &window);
        let part = if layers.downwards { b.reverse(part, &[layers.dim]) } else { part };
        let places: Placement =
            (0..window.len()).map(|dim| Some(if dim == layers.dim { 0 } else { dim + 1 })).collect();
        b.arrange(part, &places, shape)
    }

    /// Puts a block of layers into a scan array.
    pub fn write(&self, b: &mut Builder, scan_array: Value, layers: Layers, block: Value) -> Value {
        let (starts, window) = self.window(b, scan_array, layers);
        let others = (0..window.len()).map(|dim| (dim != layers.dim).then_some(dim));
        let part = b.arrange(block, &[Some(layers.dim)].into_iter().chain(others).collect::<Placement>(), &window);
        let part = if layers.downwards { b.reverse(part, &[layers.dim]) } else { part };
        b.dynamic_update_slice(scan_array, part, &starts)
    }

    fn window(&self, b: &mut Builder, scan_array: Value, layers: Layers) -> (Values, Dims) {
        let (way, origin) = match layers.downwards {
            true => (BinaryOp::Subtract, layers.first + 1 - self.iterations),
            false => (BinaryOp::Add, layers.first),
        };
        let [zero, origin] = [0, origin as u64].map(|bits| b.splat(ArrayType::scalar(DType::I64), bits));
        let (mut window, first) = (b.shape(scan_array), b.convert(self.first, DType::I64));
        let mut starts = Values::from_elem(zero, window.len());
        (starts[layers.dim], window[layers.dim]) = (b.binary(way, origin, first), self.iterations);
        (starts, window)
    }
}

pub(super) fn prefixed(first: usize, rest: impl IntoIterator<Item = usize>) -> Dims {
    [first].into_iter().chain(rest).collect()
}
