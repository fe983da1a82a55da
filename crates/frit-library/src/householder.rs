//! One Householder reflector, `I - tau v vᴴ`: making it, and multiplying by it.

use bytemuck::Zeroable;
use frit_simd::vectorised;
use frit_workers::{Threads, share};

use crate::number::Number;
use crate::padded::{CHUNK, Chunk, Padded, dot, numbers, numbers_mut, subtract_columns, subtract_multiple};

/// Squares of numbers below this lose digits to underflow.
pub(crate) const TINY: f64 = 1e-140;
/// So many columns are reflected together, which hides the latency of their sums.
const TOGETHER: usize = 4;
/// So many chunks take about ten microseconds, and are worth a thread.
const SHARED_CHUNKS: usize = 1 << 13;

pub(crate) fn norm<T: Number>(x: &[T]) -> f64 {
    let (whole, rest) = x.split_at(x.len() / CHUNK * CHUNK);
    let mut squares: f64 = rest.iter().map(|x| x.wide().norm_sqr()).sum();
    if !whole.is_empty() {
        let chunks: &[Chunk<T>] = bytemuck::cast_slice(whole);
        squares += vectorised!(dot(chunks, chunks)).wide().re;
    }
    if squares.is_nan() || (squares > TINY * TINY && squares.is_finite()) {
        return squares.sqrt();
    }
    x.iter().fold(0.0, |norm, x| x.wide().norm().hypot(norm))
}

/// Replaces `x` by a real `beta` and the rest of `v`, and returns `tau`.
pub(crate) fn reflect<T: Number>(x: &mut [T]) -> T {
    let (head, tail) = (x[0].wide(), norm(&x[1..]));
    if tail == 0.0 && head.im == 0.0 {
        return T::of(0.0);
    }
    let length = head.norm().hypot(tail);
    if length < TINY {
        // Subnormal numbers have too few digits to keep the reflector unitary.
        let boost = 600f64.exp2();
        x.iter_mut().for_each(|x| *x = x.times(boost));
        let tau = reflect(x);
        x[0] = x[0].times(boost.recip());
        return tau;
    }
    let [beta, tau, factor] = coefficients(x[0], length);
    x[1..].iter_mut().for_each(|x| *x *= factor);
    x[0] = beta;
    tau
}

/// `beta`, `tau`, and the factor that takes a vector to `v`.
#[inline(always)]
fn coefficients<T: Number>(head: T, length: f64) -> [T; 3] {
    let (head, beta) = (head.wide(), -length.copysign(head.wide().re));
    [T::of(beta), T::narrow((beta - head) / beta), T::of(1.0).over(T::narrow(head - beta))]
}

/// It serves for one reflector after another, of columns of one height.
pub(crate) struct Reflector<T> {
    pub tau: T,
    /// The first row that it changes.
    row: usize,
    v: Padded<T>,
}

impl<T: Number> Reflector<T> {
    pub fn new(rows: usize) -> Self {
        Self { tau: T::of(0.0), row: 0, v: Padded::zeros(rows, 1) }
    }

    /// From the chunk of its first row on, with zeros before that row.
    #[inline(always)]
    pub fn v(&self) -> &[Chunk<T>] {
        &self.v.chunks()[self.row / CHUNK..]
    }

    /// Becomes the one that is packed in a column from a row on.
    pub fn unpack(&mut self, column: &[Chunk<T>], row: usize, tau: T) {
        (self.row, self.tau) = (row, tau);
        let v = &mut self.v.chunks_mut()[row / CHUNK..];
        v.copy_from_slice(&column[row / CHUNK..]);
        numbers_mut(v)[..row % CHUNK].fill(T::of(0.0));
        numbers_mut(v)[row % CHUNK] = T::of(1.0);
    }

    /// Becomes the one that clears a column below a row, and is packed there.
    pub fn clear(&mut self, column: &mut [Chunk<T>], row: usize) {
        let (own, lane, zero) = (&mut column[row / CHUNK..], row % CHUNK, Chunk::zeroed());
        let is_done = vectorised!({
            let (head, below) = (numbers(own)[lane], own[0].from_lane(lane + 1, zero));
            let mut squares = below.each(|_, x| x.conjugate()) * below;
            for &x in &own[1..] {
                squares = squares + x.each(|_, x| x.conjugate()) * x;
            }
            let tail = squares.reduce(|x, y| x + y).wide().re;
            let all = tail + head.wide().norm_sqr();
            if !(tail > TINY * TINY && all.is_finite()) {
                return false;
            }
            let [beta, tau, factor] = coefficients(head, all.sqrt());
            let (v, factor) = (&mut self.v.chunks_mut()[row / CHUNK..], Chunk::splat(factor));
            v[0] = (below * factor).from_lane(lane + 1, Chunk::splat(T::of(1.0))).from_lane(lane, zero);
            own[0] = v[0].from_lane(lane + 1, Chunk::splat(beta)).from_lane(lane, own[0]);
            for (v, x) in v[1..].iter_mut().zip(&mut own[1..]) {
                *x = *x * factor;
                *v = *x;
            }
            (self.row, self.tau) = (row, tau);
            true
        });
        if !is_done {
            let tau = reflect(&mut numbers_mut(column)[row..self.v.rows]);
            self.unpack(column, row, tau);
        }
    }

    /// Multiplies whole columns by it, or by its adjoint.
    pub fn multiply(&self, columns: &mut [Chunk<T>], as_adjoint: bool, threads: Threads) {
        if self.tau == T::of(0.0) {
            return;
        }
        let (tau, height) = (if as_adjoint { self.tau.conjugate() } else { self.tau }, self.v.height);
        let work = |mut columns: &mut [Chunk<T>]| {
            vectorised!({
                while let Some(some) = columns.split_off_mut(..TOGETHER * height) {
                    self.multiply_some::<TOGETHER>(some, tau);
                }
                while let Some(one) = columns.split_off_mut(..height) {
                    self.multiply_some::<1>(one, tau);
                }
            })
        };
        if columns.len() < 2 * SHARED_CHUNKS {
            return work(columns);
        }
        let part = SHARED_CHUNKS.div_ceil(height).next_multiple_of(TOGETHER) * height;
        share(threads, columns.chunks_mut(part).collect(), work);
    }

    #[inline(always)]
    fn multiply_some<const N: usize>(&self, mut rest: &mut [Chunk<T>], tau: T) {
        let (v, lane, mut sums) = (self.v(), self.row % CHUNK, [Chunk::<T>::zeroed(); N]);
        let mut columns: [&mut [Chunk<T>]; N] = std::array::from_fn(|_| Default::default());
        for j in 0..N {
            let (column, later) = rest.split_at_mut(self.v.height);
            (columns[j], rest) = (&mut column[self.row / CHUNK..][..v.len()], later);
            sums[j] = (v[0].each(|_, x| x.conjugate()) * columns[j][0]).from_lane(lane, sums[j]);
        }
        for i in 1..v.len() {
            for j in 0..N {
                sums[j] = sums[j] + v[i].each(|_, x| x.conjugate()) * columns[j][i];
            }
        }
        for j in 0..N {
            sums[j] = Chunk::splat(tau * sums[j].reduce(|x, y| x + y));
            columns[j][0] = (columns[j][0] - v[0] * sums[j]).from_lane(lane, columns[j][0]);
        }
        for i in 1..v.len() {
            for j in 0..N {
                columns[j][i] = columns[j][i] - v[i] * sums[j];
            }
        }
    }

    /// Multiplies a matrix by it from the right, from the chunk of some row on. `room` has a column's chunks.
    pub fn multiply_rows(&self, a: &mut Padded<T>, first_row: usize, room: &mut [Chunk<T>]) {
        if self.tau == T::of(0.0) {
            return;
        }
        let (v, height, first) = (&self.v.column(0)[self.row..], a.height, first_row / CHUNK);
        let (columns, product) = (&mut a.chunks_mut()[self.row * height + first..], &mut room[first..height]);
        vectorised!({
            product.fill(Chunk::zeroed());
            subtract_columns(product, (columns, height), v.len(), |j| v[j]);
            for (j, v) in v.iter().enumerate() {
                subtract_multiple(&mut columns[j * height..], -self.tau * v.conjugate(), product);
            }
        });
    }

    /// Multiplies a Hermitian matrix by its adjoint from the left, and by it from the right, as far as that changes the
    /// square from its row on. `room` has a column's chunks.
    pub fn transform(&self, a: &mut Padded<T>, room: &mut [Chunk<T>]) {
        if self.tau == T::of(0.0) {
            return;
        }
        let (v, height, first, lane) = (self.v(), a.height, self.row / CHUNK, self.row % CHUNK);
        let count = a.columns - self.row;
        let (columns, w) = (&mut a.chunks_mut()[self.row * height + first..], &mut room[first..height]);
        vectorised!({
            w.fill(Chunk::zeroed());
            subtract_columns(w, (columns, height), count, |j| -self.tau * numbers(v)[lane + j]);
            let factor = self.tau.times(0.5) * dot(w, v);
            subtract_multiple(w, factor, v);
            for j in 0..count {
                let [p, q] =
                    [Chunk::splat(numbers(w)[lane + j].conjugate()), Chunk::splat(numbers(v)[lane + j].conjugate())];
                for (x, (&v, &w)) in columns[j * height..].iter_mut().zip(v.iter().zip(&*w)) {
                    *x = *x - (v * p + w * q);
                }
            }
        });
    }
}
