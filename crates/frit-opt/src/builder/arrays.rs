//! Ops without regions, with their result types inferred.

use frit_ir::{DotDims, Indexing, Literal, OpKind, Precision, Value, Values};
use frit_types::{ArrayType, BinaryOp, DType, Dims, Direction, UnaryOp};
use smallvec::smallvec;

use super::Builder;
use crate::fold;

impl Builder {
    pub fn constant(&mut self, literal: Literal, shape: &[usize]) -> Value {
        let ty = ArrayType::new(literal.dtype, shape);
        self.op(OpKind::Constant(literal), &[], ty)
    }

    /// An array whose elements all have the given bits.
    pub fn splat(&mut self, ty: ArrayType, bits: u64) -> Value {
        let bits = if ty.dtype == DType::Bool { bits & 1 } else { bits };
        self.op(OpKind::Constant(Literal::from_bits(ty.dtype, [bits])), &[], ty)
    }

    /// An array of the same type as `like`, filled with a number.
    pub fn full_like(&mut self, like: Value, number: f64) -> Value {
        self.splat(self.ty(like).clone(), fold::encode(self.dtype(like), number))
    }

    pub fn iota(&mut self, dtype: DType, shape: &[usize], dim: usize) -> Value {
        self.op(OpKind::Iota { dim }, &[], ArrayType::new(dtype, shape))
    }

    pub fn unary(&mut self, op: UnaryOp, a: Value) -> Value {
        let dtype = if op == UnaryOp::IsFinite { DType::Bool } else { self.dtype(a) };
        self.elementwise(OpKind::Unary(op), &[a], dtype)
    }

    pub fn binary(&mut self, op: BinaryOp, a: Value, b: Value) -> Value {
        self.elementwise(OpKind::Binary(op), &[a, b], self.dtype(a))
    }

    pub fn compare(&mut self, direction: Direction, a: Value, b: Value) -> Value {
        self.elementwise(OpKind::Compare { direction, total: false }, &[a, b], DType::Bool)
    }

    pub fn select(&mut self, predicate: Value, if_true: Value, if_false: Value) -> Value {
        self.elementwise(OpKind::Select, &[predicate, if_true, if_false], self.dtype(if_true))
    }

    /// Selects between each pair, as far as both lists go.
    pub fn select_all(&mut self, predicate: Value, if_true: &[Value], if_false: &[Value]) -> Values {
        if_true.iter().zip(if_false).map(|(&x, &y)| self.select(predicate, x, y)).collect()
    }

    pub fn convert(&mut self, a: Value, dtype: DType) -> Value {
        self.elementwise(OpKind::Convert, &[a], dtype)
    }

    /// Reads the same bits as another type of the same width.
    pub fn bitcast(&mut self, a: Value, dtype: DType) -> Value {
        self.elementwise(OpKind::Bitcast, &[a], dtype)
    }

    /// An op whose result has the shape of its operands.
    pub fn elementwise(&mut self, kind: OpKind, operands: &[Value], dtype: DType) -> Value {
        self.op(kind, operands, self.ty(operands[0]).with_dtype(dtype))
    }

    /// Dimension `i` of `a` becomes dimension `dims[i]` of the result.
    pub fn broadcast(&mut self, a: Value, dims: &[usize], shape: &[usize]) -> Value {
        self.view(OpKind::Broadcast { dims: dims.into() }, &[a], shape)
    }

    /// Like [`Self::broadcast`], but a dimension of size 1 may go nowhere.
    pub fn arrange(&mut self, a: Value, dims: &[Option<usize>], shape: &[usize]) -> Value {
        fold::Spread::of(self, a).then(dims).build(self, shape)
    }

    pub fn reshape(&mut self, a: Value, shape: &[usize]) -> Value {
        self.view(OpKind::Reshape, &[a], shape)
    }

    pub fn transpose(&mut self, a: Value, permutation: &[usize]) -> Value {
        let shape: Dims = permutation.iter().map(|&dim| self.ty(a).shape[dim]).collect();
        self.view(OpKind::Transpose { permutation: permutation.into() }, &[a], &shape)
    }

    pub fn reverse(&mut self, a: Value, dims: &[usize]) -> Value {
        self.view(OpKind::Reverse { dims: dims.into() }, &[a], &self.shape(a))
    }

    pub fn slice(&mut self, a: Value, starts: &[usize], strides: &[usize], shape: &[usize]) -> Value {
        self.view(OpKind::Slice { starts: starts.into(), strides: strides.into() }, &[a], shape)
    }

    /// A part of one dimension, and all of the others.
    pub fn slice_along(&mut self, a: Value, dim: usize, part: std::ops::Range<usize>) -> Value {
        let mut shape = self.shape(a);
        let (mut starts, strides): (Dims, Dims) = (smallvec![0; shape.len()], smallvec![1; shape.len()]);
        (starts[dim], shape[dim]) = (part.start, part.len());
        self.slice(a, &starts, &strides, &shape)
    }

    /// Fills up to a shape with zeros.
    pub fn pad_after(&mut self, a: Value, shape: &[usize]) -> Value {
        let zero = self.splat(ArrayType::scalar(self.dtype(a)), 0);
        self.view(
            OpKind::Pad { low: smallvec![0; shape.len()], interior: smallvec![0; shape.len()] },
            &[a, zero],
            shape,
        )
    }

    pub fn concatenate(&mut self, pieces: &[Value], dim: usize) -> Value {
        let mut shape = self.shape(pieces[0]);
        shape[dim] = pieces.iter().map(|&piece| self.ty(piece).shape[dim]).sum();
        self.view(OpKind::Concatenate { dim }, pieces, &shape)
    }

    pub fn dynamic_slice(&mut self, a: Value, starts: &[Value], shape: &[usize]) -> Value {
        self.view(OpKind::DynamicSlice, &[&[a], starts].concat(), shape)
    }

    pub fn dynamic_update_slice(&mut self, a: Value, update: Value, starts: &[Value]) -> Value {
        self.view(OpKind::DynamicUpdateSlice, &[&[a, update], starts].concat(), &self.shape(a))
    }

    /// The part of `a`, of size 1 in `dim`, at a scalar index.
    pub fn index_along(&mut self, a: Value, dim: usize, index: Value) -> Value {
        let mut shape = self.shape(a);
        shape[dim] = 1;
        let starts = self.starts_along(shape.len(), dim, index);
        self.dynamic_slice(a, &starts, &shape)
    }

    /// Overwrites `a` from a scalar index of `dim` on.
    pub fn update_along(&mut self, a: Value, update: Value, dim: usize, index: Value) -> Value {
        let starts = self.starts_along(self.ty(a).rank(), dim, index);
        self.dynamic_update_slice(a, update, &starts)
    }

    pub fn gather(&mut self, a: Value, indices: Value, indexing: Indexing, shape: &[usize]) -> Value {
        self.view(OpKind::Gather(Box::new(indexing)), &[a, indices], shape)
    }

    /// Picks elements along `dim`. The indices are one vector that all rows share, or else have the result's shape.
    pub fn take_along(&mut self, a: Value, dim: usize, indices: Value) -> Value {
        let (mut shape, mut index_shape) = (self.shape(a), self.shape(indices));
        let others: Dims = (0..shape.len()).filter(|&other| other != dim).collect();
        let mut indexing = Indexing { collapsed: smallvec![dim], index_map: smallvec![dim], ..Indexing::default() };
        if let [count] = index_shape[..] {
            (shape[dim], indexing.window_dims) = (count, others);
        } else {
            (shape, indexing.array_batch, indexing.index_batch) = (index_shape.clone(), others.clone(), others);
        }
        index_shape.push(1);
        let indices = self.reshape(indices, &index_shape);
        self.gather(a, indices, indexing, &shape)
    }

    /// The product, at full precision, of the matrices in the last two dimensions.
    pub fn matmul(&mut self, a: Value, b: Value) -> Value {
        let mut shape = self.shape(a);
        let rows = shape.len() - 2;
        shape[rows + 1] = self.ty(b).shape[rows + 1];
        let batch: Dims = (0..rows).collect();
        let contracting = [smallvec![rows + 1], smallvec![rows]];
        let dims =
            DotDims { batch: [batch.clone(), batch], contracting, precision: Precision::Highest, repeatable: false };
        self.view(OpKind::Dot(Box::new(dims)), &[a, b], &shape)
    }

    fn starts_along(&mut self, rank: usize, dim: usize, index: Value) -> Vec<Value> {
        let mut starts = vec![self.full_like(index, 0.0); rank];
        starts[dim] = index;
        starts
    }

    /// An op whose result has the element type of its first operand.
    fn view(&mut self, kind: OpKind, operands: &[Value], shape: &[usize]) -> Value {
        self.op(kind, operands, ArrayType::new(self.dtype(operands[0]), shape))
    }
}
