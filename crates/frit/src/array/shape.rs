//! Operations that move elements and compute nothing.

use super::checked_type;
use crate::error::{self, Result};
use crate::trace::{self, Prim, Value, require};
use crate::{Array, Element};

pub(super) fn require_axis(x: &Value, axis: usize) -> Result<()> {
    require!(axis < x.rank(), "{} has no axis {axis}", x.ty);
    Ok(())
}

/// The value in a shape that it broadcasts to.
pub(crate) fn broadcast_to(x: &Value, shape: &[usize]) -> Result<Value> {
    let fits = x.shape().iter().rev().zip(shape.iter().rev()).all(|(&from, &to)| from == to || from == 1);
    require!(fits && x.rank() <= shape.len(), "{} does not broadcast to shape {shape:?}", x.ty);
    Ok(x.expand(&checked_type(x.ty.dtype, shape)?.shape))
}

impl<T: Element> Array<T> {
    /// The same elements, in row-major order, in another shape.
    #[track_caller]
    pub fn reshape(&self, shape: &[usize]) -> Self {
        Self::build(|| {
            let (x, ty) = (self.value()?, checked_type(T::DTYPE, shape)?);
            require!(x.ty.elements() == ty.elements(), "{} cannot be reshaped to {shape:?}", x.ty);
            Ok(x.reshape(shape))
        })
    }

    /// With a new axis of size 1 at this place.
    #[track_caller]
    pub fn insert_axis(&self, axis: usize) -> Self {
        Self::build(|| {
            let x = self.value()?;
            require!(axis <= x.rank(), "{} has no place for an axis {axis}", x.ty);
            Ok(x.insert_dim(axis))
        })
    }

    /// Repeated along new first axes, and along those of size 1.
    #[track_caller]
    pub fn broadcast_to(&self, shape: &[usize]) -> Self {
        Self::build(|| broadcast_to(&self.value()?, shape))
    }

    /// Axis `i` of the result is axis `axes[i]` of this array.
    #[track_caller]
    pub fn transpose(&self, axes: &[usize]) -> Self {
        Self::build(|| {
            let x = self.value()?;
            let is_order = axes.len() == x.rank() && (0..x.rank()).all(|axis| axes.contains(&axis));
            require!(is_order, "{axes:?} is not an order of the axes of {}", x.ty);
            Ok(x.transpose(axes.iter().copied()))
        })
    }

    /// With the last two axes exchanged.
    #[track_caller]
    pub fn t(&self) -> Self {
        Self::build(|| {
            let x = self.value()?;
            require!(x.rank() >= 2, "{} does not hold matrices", x.ty);
            Ok(x.t())
        })
    }

    /// In reverse order along an axis.
    #[track_caller]
    pub fn flip(&self, axis: usize) -> Self {
        Self::build(|| {
            let x = self.value()?;
            require_axis(&x, axis).map(|()| x.apply(Prim::Reverse(axis)))
        })
    }
}

/// Joins arrays along an axis that they have.
#[track_caller]
pub fn concatenate<T: Element>(arrays: &[Array<T>], axis: usize) -> Array<T> {
    Array::build(|| {
        let pieces = pieces(arrays)?;
        let others = |x: &Value| [&x.shape()[..axis], &x.shape()[axis + 1..]].concat();
        for piece in &pieces {
            require_axis(piece, axis)?;
            require!(others(piece) == others(&pieces[0]), "{} and {} differ off axis {axis}", pieces[0].ty, piece.ty);
        }
        Ok(trace::concatenate(pieces, axis))
    })
}

/// Joins arrays of one shape along a new first axis. It is how a small vector is made of its elements.
#[track_caller]
pub fn stack<T: Element>(arrays: &[Array<T>]) -> Array<T> {
    Array::build(|| {
        let pieces = pieces(arrays)?;
        for piece in &pieces {
            require!(piece.ty == pieces[0].ty, "{} and {} cannot be stacked", pieces[0].ty, piece.ty);
        }
        Ok(trace::concatenate(pieces.iter().map(|piece| piece.insert_dim(0)).collect(), 0))
    })
}

fn pieces<T: Element>(arrays: &[Array<T>]) -> Result<Vec<Value>> {
    require!(!arrays.is_empty(), "there are no arrays to join");
    error::all(arrays.iter().map(Array::value))
}
