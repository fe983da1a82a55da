//! Small eager reductions, matmuls, scans and sorts, in a form that is the same for many lengths.
//!
//! Such an op is soon seen again at another length, and the assembler takes far longer than it runs. So its longest
//! dimension is padded to one of a few *buckets*, and its length and its constants become data. The kernels that pad and
//! slice are elementwise, and so take their sizes as arguments. Barriers keep them apart from the one between.

use std::cell::{Cell, RefCell};

use frit_ir::{Op, OpKind, Program, Value, Values};
use frit_types::{ArrayType, Class, DType, Dims, Direction};
use rustc_hash::FxHashMap;
use smallvec::smallvec;

use super::sort::Order;
use crate::Context;
use crate::builder::Builder;
use crate::fold::{encode, is_pointwise, splat_bits};
use crate::rewrite::{Rewriter, rewrite};

/// The lengths that are padded to the next of these.
const BUCKETS: [usize; 3] = [8, 512, 4096];
/// The most elements in a padded array, which then takes about as long as its launch.
const MAX_ELEMENTS: usize = 1 << 16;

#[derive(Clone, Copy)]
struct Bucket {
    /// Every dimension of this size is padded.
    length: usize,
    padded: usize,
}

pub(crate) fn pad_to_bucket(program: Program, context: &Context) -> Program {
    let Some(bucket) = Some(&program).filter(|_| !context.is_simd).and_then(Bucket::of) else { return program };
    // The padded form of each value. The rewriter has a slice of that, which is dead unless it is a result.
    let (map, is_declined) = (RefCell::new(FxHashMap::default()), Cell::new(false));
    let padded = rewrite(&program, &|rewriter, op| {
        if !program.body.ops.iter().any(|top| std::ptr::eq(top, op)) {
            return None;
        }
        let mut map = map.borrow_mut();
        if map.is_empty() {
            for &param in &program.body.params {
                let argument = rewriter.value(param);
                map.insert(param, bucket.pad(&mut rewriter.b, argument));
            }
        }
        let operands: Values = op.operands.iter().map(|old| map[old]).collect();
        let Some(results) = bucket.op(rewriter, op, operands) else {
            is_declined.set(true);
            map.extend(op.results.iter().map(|&old| (old, rewriter.b.splat(bucket.ty(&program.types[old]), 0))));
            return None;
        };
        map.extend(op.results.iter().copied().zip(results.iter().copied()));
        // Combiners may use the program's scalars, which keep their plain form for that.
        let plain = matches!(op.kind, OpKind::Constant(_)).then(|| rewriter.op(op));
        let sliced = op.results.iter().zip(results).map(|(&old, new)| {
            let is_result = program.body.results.contains(&old);
            let new = if is_result { opaque(&mut rewriter.b, new) } else { new };
            let shape = &program.types[old].shape;
            rewriter.b.slice(new, &vec![0; shape.len()], &vec![1; shape.len()], shape)
        });
        Some(plain.unwrap_or_else(|| sliced.collect()))
    });
    if is_declined.get() { program } else { padded }
}

fn opaque(b: &mut Builder, value: Value) -> Value {
    b.emit(OpKind::Barrier, &[value], Vec::new(), &b.types(&[value]))[0]
}

impl Bucket {
    fn of(program: &Program) -> Option<Self> {
        let shape = |value: &Value| &program.types[*value].shape;
        let length = *program.body.params.iter().flat_map(shape).max()?;
        let bucket =
            Self { length, padded: *BUCKETS.iter().find(|&&size| size >= length).filter(|_| length > BUCKETS[0])? };
        let goes_along = |op: &Op| {
            let is_long = |&dim: &usize| shape(&op.operands[0])[dim] == length;
            match &op.kind {
                OpKind::Reduce { dims } => dims.iter().any(is_long),
                OpKind::Dot(dot) => dot.contracting[0].iter().any(is_long),
                OpKind::Scan { dim, .. } | OpKind::Sort { dim } => is_long(dim),
                _ => false,
            }
        };
        let mut values = program.body.params.iter().chain(program.body.ops.iter().flat_map(|op| &op.results));
        let is_small = values.all(|&value| (1..=MAX_ELEMENTS).contains(&bucket.ty(&program.types[value]).elements()));
        (is_small && program.body.ops.iter().any(goes_along) && program.is_eager()).then_some(bucket)
    }

    fn ty(self, ty: &ArrayType) -> ArrayType {
        let shape: Dims = ty.shape.iter().map(|&size| if size == self.length { self.padded } else { size }).collect();
        ArrayType { shape, ..*ty }
    }

    fn pad(self, b: &mut Builder, array: Value) -> Value {
        let padded = b.pad_after(array, &self.ty(b.ty(array)).shape);
        opaque(b, padded)
    }

    /// An op on padded arrays, whose padding holds anything.
    fn op(self, rewriter: &mut Rewriter, op: &Op, mut operands: Values) -> Option<Values> {
        let (from, types) = (rewriter.types(&op.operands), rewriter.types(&op.results));
        let regions: Vec<_> = op.regions.iter().map(|region| rewriter.region(region)).collect();
        let (b, count) = (&mut rewriter.b, types.len());
        let mut fill = |b: &mut Builder, k: usize, dims: &[usize], fill: Value| {
            let long = dims.iter().filter(|&&dim| from[k].shape[dim] == self.length);
            operands[k] = long.fold(operands[k], |array, &dim| self.filled(b, array, dim, fill));
        };
        match &op.kind {
            OpKind::Constant(literal) => return Some(smallvec![self.constant(b, &types[0], literal.splat()?)]),
            OpKind::Reduce { .. } | OpKind::Scan { .. } => {
                let dims = match &op.kind {
                    OpKind::Reduce { dims } => dims.clone(),
                    &OpKind::Scan { dim, .. } => smallvec![dim],
                    _ => Dims::new(),
                };
                let initial = rewriter.values(&op.operands[count..]);
                (0..count).for_each(|k| fill(&mut rewriter.b, k, &dims, initial[k]));
                operands[count..].copy_from_slice(&initial);
            }
            OpKind::Dot(dot) => {
                let zero = b.splat(ArrayType::scalar(from[0].dtype), 0);
                (0..2).for_each(|side| fill(b, side, &dot.contracting[side], zero));
            }
            &OpKind::Sort { dim } => {
                // The sort is stable, so the padding stays behind the keys that equal it.
                let order = Order::of(b, &regions[0])?;
                let (key, ranking) = (order.keys[0], order.ranking(b)?);
                let last = b.splat(ArrayType::scalar(from[key].dtype), ranking.last(from[key].dtype));
                fill(b, key, &[dim], last);
            }
            OpKind::Reshape => {
                let long = |ty: &ArrayType| ty.shape.iter().copied().filter(|&size| size > 1).collect::<Dims>();
                (long(&from[0]) == long(&types[0])).then_some(())?;
            }
            OpKind::Broadcast { .. } | OpKind::Transpose { .. } | OpKind::Iota { .. } => {}
            kind if is_pointwise(kind) && from.iter().all(|ty| ty.shape == types[0].shape) => {}
            _ => return None,
        }
        let types: Vec<_> = types.iter().map(|ty| self.ty(ty)).collect();
        Some(rewriter.b.emit(op.kind.clone(), &operands, regions, &types))
    }

    /// Any float but the plainest may follow from the length, as the divisor of a mean does.
    fn constant(self, b: &mut Builder, ty: &ArrayType, bits: u64) -> Value {
        let scalar = b.splat(ArrayType::scalar(ty.dtype), bits);
        let is_plain = ty.dtype.class() != Class::Float
            || [0.0, 1.0, f64::NAN].iter().any(|&plain| splat_bits(b, scalar) == Some(encode(ty.dtype, plain)));
        let scalar = if is_plain { scalar } else { opaque(b, scalar) };
        b.broadcast(scalar, &[], &self.ty(ty).shape)
    }

    /// With a scalar in the padding of one dimension.
    fn filled(self, b: &mut Builder, array: Value, dim: usize, fill: Value) -> Value {
        let (shape, length) = (b.shape(array), b.splat(ArrayType::scalar(DType::I32), self.length as u64));
        let length = opaque(b, length);
        let ([length, fill], position) =
            ([length, fill].map(|x| b.broadcast(x, &[], &shape)), b.iota(DType::I32, &shape, dim));
        let is_inside = b.compare(Direction::Lt, position, length);
        b.select(is_inside, array, fill)
    }
}
