//! Plane (Givens) rotations.

use faer::MatMut;

use crate::householder::TINY;
use crate::matmuls::column;
use crate::number::Number;
use crate::padded::Padded;

#[derive(Clone, Copy)]
pub(crate) struct Rotation {
    pub cos: f64,
    pub sin: f64,
}

impl Rotation {
    pub const IDENTITY: Self = Self { cos: 1.0, sin: 0.0 };

    /// The rotation that takes `(x, y)` to `(length, 0)`, and that length. Neither number is huge.
    #[inline(always)]
    pub fn clearing(x: f64, y: f64) -> (Self, f64) {
        let length = (x * x + y * y).sqrt();
        if y == 0.0 || length < TINY {
            return Self::clearing_little(x, y);
        }
        (Self { cos: x / length, sin: y / length }, length)
    }

    #[cold]
    fn clearing_little(x: f64, y: f64) -> (Self, f64) {
        if y == 0.0 {
            return (Self::IDENTITY, x);
        }
        let (rotation, length) = Self::clearing(x / TINY, y / TINY);
        (rotation, length * TINY)
    }

    #[inline(always)]
    pub fn of(self, x: f64, y: f64) -> (f64, f64) {
        (self.cos * x + self.sin * y, self.cos * y - self.sin * x)
    }

    pub fn turn_columns(self, a: MatMut<f64>, first: usize, second: usize) {
        let (xs, ys) = a.two_cols_mut(first, second);
        let [xs, ys] = [xs, ys].map(|x| column(x.as_mat_mut(), 0));
        xs.iter_mut().zip(ys).for_each(|(x, y)| (*x, *y) = self.of(*x, *y));
    }

    /// Turns a column and the next, of numbers in double precision.
    #[inline(always)]
    pub fn turn_neighbours<T: Number>(self, a: &mut Padded<T>, first: usize) {
        type Parts = crate::padded::Chunk<f64>;
        let (height, cos, sin) = (a.height, Parts::splat(self.cos), Parts::splat(self.sin));
        let both: &mut [Parts] = bytemuck::cast_slice_mut(&mut a.chunks_mut()[first * height..][..2 * height]);
        let (xs, ys) = both.split_at_mut(both.len() / 2);
        for (x, y) in xs.iter_mut().zip(ys) {
            (*x, *y) = (cos * *x + sin * *y, cos * *y - sin * *x);
        }
    }
}
