//! Arithmetic notation for the builder, so that an algorithm reads as its mathematics.
//!
//! An [`Array`] is a real or complex array together with the builder that it belongs to. Where two meet, a scalar and
//! each dimension of size 1 are stretched to fit the other, and a literal takes the element type of its neighbour.

use std::cell::RefCell;
use std::ops::{self, Range};

use frit_ir::{OpKind, Value, Values};
use frit_types::{ArrayType, BinaryOp, DType, Dims, Direction, UnaryOp};

use crate::builder::Builder;
use crate::fold::encode;
use crate::number::Number;

#[derive(Clone, Copy)]
pub(super) struct Array<'b> {
    builder: &'b RefCell<&'b mut Builder>,
    pub number: Number,
}

/// A dimension. Matrices lie in the last two.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Dim {
    Rows,
    Columns,
    At(usize),
}

/// An array or a literal.
pub(super) trait Operand<'b>: Copy {
    fn beside(self, other: Array<'b>) -> Array<'b>;
}

impl<'b> Operand<'b> for Array<'b> {
    fn beside(self, _: Array<'b>) -> Array<'b> {
        self
    }
}

impl<'b> Operand<'b> for f64 {
    fn beside(self, other: Array<'b>) -> Array<'b> {
        other.scalar(other.dtype(), self)
    }
}

impl<'b> Operand<'b> for usize {
    fn beside(self, other: Array<'b>) -> Array<'b> {
        (self as f64).beside(other)
    }
}

impl<'b> Array<'b> {
    pub fn new(builder: &'b RefCell<&'b mut Builder>, number: Number) -> Self {
        Self { builder, number }
    }

    /// Lends the builder for one step, which must not use an `Array`'s methods.
    pub fn with<R>(self, step: impl FnOnce(&mut Builder) -> R) -> R {
        step(&mut self.builder.borrow_mut())
    }

    /// Another array of the same builder.
    pub fn build<N: Into<Number>>(self, step: impl FnOnce(&mut Builder) -> N) -> Self {
        Self { number: self.with(step).into(), ..self }
    }

    pub fn scalar(self, dtype: DType, number: f64) -> Self {
        self.build(|b| b.splat(ArrayType::scalar(dtype), encode(dtype, number)))
    }

    /// The type of a part.
    pub fn dtype(self) -> DType {
        self.with(|b| b.dtype(self.number.re))
    }

    pub fn shape(self) -> Dims {
        self.with(|b| b.shape(self.number.re))
    }

    pub fn dim(self, dim: Dim) -> usize {
        match dim {
            Dim::Rows => self.shape().len() - 2,
            Dim::Columns => self.shape().len() - 1,
            Dim::At(dim) => dim,
        }
    }

    pub fn len(self, dim: Dim) -> usize {
        self.shape()[self.dim(dim)]
    }

    /// Applies to each part what is linear over the reals.
    pub fn map(self, mut apply: impl FnMut(&mut Builder, Value) -> Value) -> Self {
        self.build(|b| self.number.map(|part| apply(b, part)))
    }
}

/// Complex numbers.
impl Array<'_> {
    pub fn is_complex(self) -> bool {
        self.number.im.is_some()
    }

    pub fn re(self) -> Self {
        self.build(|_| self.number.re)
    }

    pub fn im(self) -> Self {
        self.build(|b| self.number.imaginary(b))
    }

    /// From two real arrays of one shape.
    pub fn complex(re: Self, im: Self) -> Self {
        re.build(|_| Number { re: re.number.re, im: Some(im.number.re) })
    }

    pub fn to_complex(self) -> Self {
        Self::complex(self.re(), self.im())
    }

    pub fn conjugate(self) -> Self {
        self.build(|b| self.number.conjugate(b))
    }

    /// The square of the absolute value.
    pub fn squared(self) -> Self {
        let square = self.re() * self.re();
        if self.is_complex() { square + self.im() * self.im() } else { square }
    }

    /// `|re| + |im|`, by which LAPACK chooses pivots.
    pub fn magnitude(self) -> Self {
        if self.is_complex() { self.re().abs() + self.im().abs() } else { self.abs() }
    }

    /// The greater of `|re|` and `|im|`, which cannot overflow.
    pub fn bound(self) -> Self {
        if self.is_complex() { self.re().abs().max(self.im().abs()) } else { self.abs() }
    }

    pub fn is_zero(self) -> Self {
        if self.is_complex() { self.re().eq(0.0) & self.im().eq(0.0) } else { self.eq(0.0) }
    }
}

macro_rules! comparisons {
    ($($method:ident $direction:ident),*) => {$(
        pub fn $method(self, other: impl Operand<'b>) -> Self {
            self.combine(other, |b, x, y| b.compare(Direction::$direction, x.re, y.re))
        }
    )*};
}

/// Operations on elements. Those that complex numbers lack are for real arrays.
impl<'b> Array<'b> {
    comparisons!(eq Eq, lt Lt, gt Gt, ge Ge);

    pub fn unary(self, op: UnaryOp) -> Self {
        self.build(|b| b.unary(op, self.number.re))
    }

    pub fn binary(self, op: BinaryOp, other: impl Operand<'b>) -> Self {
        self.combine(other, |b, x, y| b.binary(op, x.re, y.re))
    }

    pub fn abs(self) -> Self {
        self.unary(UnaryOp::Abs)
    }

    pub fn sqrt(self) -> Self {
        self.unary(UnaryOp::Sqrt)
    }

    pub fn max(self, other: impl Operand<'b>) -> Self {
        self.binary(BinaryOp::Maximum, other)
    }

    /// Whether the sign bit is set.
    pub fn is_negative(self) -> Self {
        let kind = OpKind::Compare { direction: Direction::Lt, total: true };
        self.combine(0.0, |b, x, zero| b.elementwise(kind, &[x.re, zero.re], DType::Bool))
    }

    pub fn convert(self, dtype: DType) -> Self {
        self.map(|b, part| b.convert(part, dtype))
    }

    /// `if_true` where these flags hold.
    pub fn select(self, if_true: Self, if_false: impl Operand<'b>) -> Self {
        let [flags, x, y] = align([self, if_true, if_false.beside(if_true)]);
        self.build(|b| Number::select(b, flags.number.re, x.number, y.number))
    }

    /// `x`, with NaN in every part where these flags hold.
    pub fn spoil(self, x: Self) -> Self {
        let nan = f64::NAN.beside(x);
        self.select(x.map(|_, _| nan.number.re), x)
    }

    fn combine<N: Into<Number>>(
        self,
        other: impl Operand<'b>,
        apply: impl FnOnce(&mut Builder, Number, Number) -> N,
    ) -> Self {
        let [x, y] = align([self, other.beside(self)]);
        self.build(|b| apply(b, x.number, y.number))
    }
}

fn align<const N: usize>(arrays: [Array<'_>; N]) -> [Array<'_>; N] {
    let shapes = arrays.into_iter().map(Array::shape).filter(|shape| !shape.is_empty());
    let shape = shapes.reduce(|x, y| x.into_iter().zip(y).map(|(x, y)| if x == 1 { y } else { x }).collect());
    arrays.map(|array| array.stretch(shape.as_deref().unwrap_or_default()))
}

macro_rules! operators {
    ($($name:ident $method:ident: $apply:expr;)*) => {$(
        impl<'b, T: Operand<'b>> ops::$name<T> for Array<'b> {
            type Output = Self;

            fn $method(self, other: T) -> Self {
                self.combine(other, $apply)
            }
        }
    )*};
}

operators! {
    Add add: |b, x, y| x.add(b, y);
    Sub sub: |b, x, y| x.subtract(b, y);
    Mul mul: |b, x, y| x.multiply(b, y);
    Rem rem: |b, x, y| b.binary(BinaryOp::Remainder, x.re, y.re);
    BitAnd bitand: |b, x, y| b.binary(BinaryOp::And, x.re, y.re);
    BitOr bitor: |b, x, y| b.binary(BinaryOp::Or, x.re, y.re);
}

impl<'b, T: Operand<'b>> ops::Div<T> for Array<'b> {
    type Output = Self;

    /// A complex divisor is scaled before it is squared. That is all done before it is stretched.
    fn div(self, divisor: T) -> Self {
        let divisor = divisor.beside(self);
        if !divisor.is_complex() {
            return self.combine(divisor, |b, x, y| x.map(|part| b.binary(BinaryOp::Divide, part, y.re)));
        }
        let scaled = divisor / divisor.bound();
        self * (scaled.conjugate() / scaled.squared()) / divisor.bound()
    }
}

impl ops::Neg for Array<'_> {
    type Output = Self;

    fn neg(self) -> Self {
        self.map(|b, part| b.unary(UnaryOp::Negate, part))
    }
}

impl ops::Not for Array<'_> {
    type Output = Self;

    fn not(self) -> Self {
        self.unary(UnaryOp::Not)
    }
}

/// Views and reductions. All but `reshape` and `stretch` keep the rank.
impl Array<'_> {
    pub fn reshape(self, shape: &[usize]) -> Self {
        self.map(|b, part| b.reshape(part, shape))
    }

    pub fn stretch(self, shape: &[usize]) -> Self {
        let dims: Dims = (0..self.shape().len()).collect();
        self.map(|b, part| b.broadcast(part, &dims, shape))
    }

    /// Its shape, with another length along one dimension.
    pub fn shape_with(self, dim: Dim, len: usize) -> Dims {
        let mut shape = self.shape();
        shape[self.dim(dim)] = len;
        shape
    }

    pub fn zeros(self, shape: &[usize]) -> Self {
        self.map(|b, part| b.splat(ArrayType::new(b.dtype(part), shape), 0))
    }

    /// Each element's `i32` index along a dimension. The other dimensions have size 1.
    pub fn indices(self, dim: Dim) -> Self {
        let (dim, mut shape) = (self.dim(dim), self.shape());
        (0..shape.len()).filter(|&other| other != dim).for_each(|other| shape[other] = 1);
        self.build(|b| b.iota(DType::I32, &shape, dim))
    }

    pub fn part(self, dim: Dim, range: Range<usize>) -> Self {
        let dim = self.dim(dim);
        self.map(|b, part| b.slice_along(part, dim, range.clone()))
    }

    /// What lies before an index, and the rest.
    pub fn split(self, dim: Dim, index: usize) -> [Self; 2] {
        [self.part(dim, 0..index), self.part(dim, index..self.len(dim))]
    }

    pub fn reverse(self, dims: &[Dim]) -> Self {
        let dims: Dims = dims.iter().map(|&dim| self.dim(dim)).collect();
        self.map(|b, part| b.reverse(part, &dims))
    }

    pub fn swap(self, first: Dim, second: Dim) -> Self {
        let mut permutation: Dims = (0..self.shape().len()).collect();
        permutation.swap(self.dim(first), self.dim(second));
        self.map(|b, part| b.transpose(part, &permutation))
    }

    pub fn concatenate(dim: Dim, pieces: &[Self]) -> Self {
        let (first, dim) = (pieces[0], pieces[0].dim(dim));
        let join = |part: fn(Self) -> Self| {
            let parts: Values = pieces.iter().map(|&piece| part(piece).number.re).collect();
            first.build(|b| b.concatenate(&parts, dim))
        };
        let re = join(Self::re);
        if pieces.iter().any(|piece| piece.is_complex()) { Self::complex(re, join(Self::im)) } else { re }
    }

    /// The layer at a scalar index.
    pub fn at(self, dim: Dim, index: Self) -> Self {
        let dim = self.dim(dim);
        self.map(|b, part| b.index_along(part, dim, index.number.re))
    }

    /// So many layers from a scalar index on.
    pub fn window(self, dim: Dim, start: Self, len: usize) -> Self {
        let (shape, mut starts) = (self.shape_with(dim, len), vec![0.0.beside(start).number.re; self.shape().len()]);
        starts[self.dim(dim)] = start.number.re;
        self.map(|b, part| b.dynamic_slice(part, &starts, &shape))
    }

    /// With another layer at a scalar index.
    pub fn update(self, dim: Dim, index: Self, layer: Self) -> Self {
        let dim = self.dim(dim);
        self.build(|b| self.number.zip(b, layer.number, |b, part, new| b.update_along(part, new, dim, index.number.re)))
    }

    /// The layers that `indices` name. These are one vector for the whole array, or else have its rank.
    pub fn take(self, dim: Dim, mut indices: Self) -> Self {
        if indices.shape().len() > 1 {
            indices = indices.stretch(&self.shape_with(dim, indices.len(dim)));
        }
        let dim = self.dim(dim);
        self.map(|b, part| b.take_along(part, dim, indices.number.re))
    }

    /// Reduces each part.
    pub fn reduce(self, dims: &[Dim], op: BinaryOp, initial: f64) -> Self {
        let (dims, mut shape): (Dims, _) = (dims.iter().map(|&dim| self.dim(dim)).collect(), self.shape());
        dims.iter().for_each(|&dim| shape[dim] = 1);
        let initial = initial.beside(self).number.re;
        self.map(|b, part| {
            let combiner = b.combiner(op, b.dtype(part));
            let reduced = b.reduce(&[part], &[initial], &dims, combiner)[0];
            b.reshape(reduced, &shape)
        })
    }

    pub fn sum(self, dim: Dim) -> Self {
        self.reduce(&[dim], BinaryOp::Add, 0.0)
    }
}

/// A counted loop. The body is given the number of the iteration, and keeps each carry real or complex.
pub(super) fn repeat<'b, const N: usize>(
    iterations: usize,
    initial: [Array<'b>; N],
    body: impl FnOnce(Array<'b>, [Array<'b>; N]) -> [Array<'b>; N],
) -> [Array<'b>; N] {
    match iterations {
        0 => initial,
        1 => body(initial[0].scalar(DType::I32, 0.0), initial),
        _ => leading(&iterate(
            &initial,
            |iteration, _| iteration.lt(iterations),
            |iteration, carries| body(iteration, leading(carries)).into(),
        )),
    }
}

/// A loop. Both regions are given the number of the iteration, and the carries.
pub(super) fn iterate<'b>(
    initial: &[Array<'b>],
    condition: impl FnOnce(Array<'b>, &[Array<'b>]) -> Array<'b>,
    body: impl FnOnce(Array<'b>, &[Array<'b>]) -> Vec<Array<'b>>,
) -> Vec<Array<'b>> {
    let zero = initial[0].scalar(DType::I32, 0.0);
    let initial = [&[zero], initial].concat();
    let flatten = |arrays: &[Array]| -> Values { arrays.iter().flat_map(|array| array.number.parts()).collect() };
    let regroup = |values: Values| -> Vec<Array<'b>> {
        let mut values = values.into_iter();
        initial.iter().map(|like| like.map(|_, _| values.next().expect("each part is a carry"))).collect()
    };
    let operands = flatten(&initial);
    let types = zero.with(|b| b.types(&operands));

    let params = regroup(zero.with(|b| b.enter(&types)));
    let test = condition(params[0], &params[1..]);
    let condition = zero.with(|b| b.leave(test.number.parts()));

    let params = regroup(zero.with(|b| b.enter(&types)));
    let mut next = body(params[0], &params[1..]);
    next.insert(0, params[0] + 1);
    let body = zero.with(|b| b.leave(flatten(&next)));
    regroup(zero.with(|b| b.emit(OpKind::While, &operands, vec![condition, body], &types))).split_off(1)
}

pub(super) fn leading<'b, const N: usize>(arrays: &[Array<'b>]) -> [Array<'b>; N] {
    std::array::from_fn(|position| arrays[position])
}
