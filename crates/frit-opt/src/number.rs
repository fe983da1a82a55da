//! Arrays of real or complex numbers. A complex one is two real arrays, so an algorithm that is written once over
//! [`Number`] serves both, and a real one pays for no imaginary part.

use frit_ir::{Value, Values};
use frit_types::{BinaryOp, UnaryOp};

use crate::builder::Builder;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Number {
    pub re: Value,
    pub im: Option<Value>,
}

impl From<Value> for Number {
    fn from(re: Value) -> Self {
        Self { re, im: None }
    }
}

impl Number {
    /// Reads an array as it lies in memory: a complex one has a last dimension of two parts.
    pub fn unpack(b: &mut Builder, array: Value, complex: bool) -> Self {
        if !complex {
            return array.into();
        }
        let shape = b.shape(array);
        let rank = shape.len() - 1;
        let [re, im] = [0, 1].map(|part| {
            let part = b.slice_along(array, rank, part..part + 1);
            b.reshape(part, &shape[..rank])
        });
        Self { re, im: Some(im) }
    }

    /// The inverse of [`Self::unpack`].
    pub fn pack(self, b: &mut Builder) -> Value {
        let Some(im) = self.im else { return self.re };
        let mut shape = b.shape(im);
        shape.push(1);
        let parts = [self.re, im].map(|part| b.reshape(part, &shape));
        b.concatenate(&parts, shape.len() - 1)
    }

    pub fn parts(self) -> Values {
        [self.re].into_iter().chain(self.im).collect()
    }

    /// Applies to each part what is linear over the reals, such as a view or a sum.
    pub fn map(self, mut apply: impl FnMut(Value) -> Value) -> Self {
        Self { re: apply(self.re), im: self.im.map(apply) }
    }

    /// Like [`Self::map`] for two arrays of one shape or not. A real one beside a complex one gains zeros.
    pub fn zip(self, b: &mut Builder, other: Self, mut apply: impl FnMut(&mut Builder, Value, Value) -> Value) -> Self {
        let im = self.im.or(other.im).map(|_| {
            let (x, y) = (self.imaginary(b), other.imaginary(b));
            apply(b, x, y)
        });
        Self { re: apply(b, self.re, other.re), im }
    }

    pub fn imaginary(self, b: &mut Builder) -> Value {
        self.im.unwrap_or_else(|| b.full_like(self.re, 0.0))
    }

    pub fn add(self, b: &mut Builder, other: Self) -> Self {
        self.zip(b, other, |b, x, y| b.binary(BinaryOp::Add, x, y))
    }

    pub fn subtract(self, b: &mut Builder, other: Self) -> Self {
        self.zip(b, other, |b, x, y| b.binary(BinaryOp::Subtract, x, y))
    }

    pub fn multiply(self, b: &mut Builder, other: Self) -> Self {
        self.product(b, other, |b, x, y| b.binary(BinaryOp::Multiply, x, y))
    }

    /// Extends what is bilinear over the reals, such as a matmul or a convolution.
    pub fn product(
        self,
        b: &mut Builder,
        other: Self,
        mut times: impl FnMut(&mut Builder, Value, Value) -> Value,
    ) -> Self {
        match (self.im, other.im) {
            (None, _) => other.map(|part| times(b, self.re, part)),
            (_, None) => self.map(|part| times(b, part, other.re)),
            (Some(x), Some(y)) => {
                let pairs = [(self.re, other.re), (x, y), (self.re, y), (x, other.re)];
                let [rr, ii, ri, ir] = pairs.map(|(left, right)| times(b, left, right));
                Self { re: b.binary(BinaryOp::Subtract, rr, ii), im: Some(b.binary(BinaryOp::Add, ri, ir)) }
            }
        }
    }

    pub fn conjugate(self, b: &mut Builder) -> Self {
        Self { im: self.im.map(|im| b.unary(UnaryOp::Negate, im)), ..self }
    }

    pub fn select(b: &mut Builder, predicate: Value, if_true: Self, if_false: Self) -> Self {
        if_true.zip(b, if_false, |b, x, y| b.select(predicate, x, y))
    }
}
