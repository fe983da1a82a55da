//! The Schur form, by the QR algorithm with implicit shifts (Golub and Van Loan, "Matrix Computations", section 7.5).
//!
//! The matrix is brought to Hessenberg form. The *block* is the last square on its diagonal that is not yet triangular
//! and has no zero on its subdiagonal. A *sweep* makes a bulge at the block's top, and chases it out at the bottom. A
//! complex matrix takes one shift at a time; a real one takes two, so that it stays real.

use std::ops::Range;

use faer::perm::{swap_cols_idx, swap_rows_idx};
use faer::{Mat, c64};
use frit_workers::Threads;

use crate::householder::reflect;
use crate::number::{NEGLIGIBLE, Number, for_each, normalise};
use crate::padded::Padded;
use crate::reflectors;

/// A block that has not split after so many sweeps is given an unusual shift, which breaks any cycle.
const PATIENCE: usize = 10;

/// `t` and `z`.
pub(crate) fn schur<T: Number>(mut a: Mat<T>, threads: Threads) -> Option<[Mat<T>; 2]> {
    let scale = normalise(a.as_mut())?;
    let (order, _) = isolate(&mut a);
    let z = triangulate(&mut a, true, threads)?;
    for_each(&mut a, |x| *x = x.times(scale));
    Some([a, restore_rows(&z, &order)])
}

/// Permutes rows and columns alike, so that the matrix is triangular outside a square that is as small as can be. The
/// eigenvalues there are then exact. Returns where each row came from, and the rows of the square.
pub(crate) fn isolate<T: Number>(a: &mut Mat<T>) -> (Vec<usize>, Range<usize>) {
    let (mut order, mut square): (Vec<usize>, _) = ((0..a.nrows()).collect(), 0..a.nrows());
    loop {
        let is_alone = |at: &dyn Fn(usize) -> T, own: usize| square.clone().all(|k| k == own || at(k) == T::of(0.0));
        let (from, to) = if let Some(i) = square.clone().rfind(|&i| is_alone(&|j| a[(i, j)], i)) {
            square.end -= 1;
            (i, square.end)
        } else if let Some(j) = square.clone().find(|&j| is_alone(&|i| a[(i, j)], j)) {
            square.start += 1;
            (j, square.start - 1)
        } else {
            return (order, square);
        };
        swap_rows_idx(a.as_mut(), from, to);
        swap_cols_idx(a.as_mut(), from, to);
        order.swap(from, to);
    }
}

/// Moves each row back to where it came from.
pub(crate) fn restore_rows<T: Number>(a: &Mat<T>, order: &[usize]) -> Mat<T> {
    let mut restored = a.clone();
    (0..a.ncols()).for_each(|j| order.iter().enumerate().for_each(|(i, &from)| restored[(from, j)] = a[(i, j)]));
    restored
}

/// Replaces a matrix by its Schur form, and returns `z`. Unless `whole`, only the blocks on the diagonal are right, and
/// `z` has no rows.
pub(crate) fn triangulate<T: Number>(a: &mut Mat<T>, whole: bool, threads: Threads) -> Option<Mat<T>> {
    let (n, mut packed) = (a.nrows(), Padded::of(a.as_ref()));
    let taus = reflectors::hessenberg(&mut packed, threads);
    a.copy_from(packed.view());
    let mut z = Mat::identity(if whole { n } else { 0 }, n);
    if whole {
        z.get_mut(1.., 1..).copy_from(reflectors::product(&Padded::of(a.get(1.., ..n - 1)), &taus, threads).view());
    }
    (0..n.saturating_sub(2)).for_each(|j| a.col_as_slice_mut(j)[j + 2..].fill(T::of(0.0)));

    let (mut work, mut sweeps) = (Work { h: a, z: &mut z, block: 0..n }, 0);
    while work.block.end > 0 {
        let end = work.block.end;
        let start = (1..end).rfind(|&k| work.is_negligible(k)).unwrap_or(0);
        work.block.start = start;
        if start > 0 {
            work.h[(start, start - 1)] = T::of(0.0);
        }
        if end - start > 1 + usize::from(T::IS_REAL) {
            sweeps += 1;
            if sweeps > 30 * n.max(PATIENCE) {
                return None;
            }
            work.sweep(sweeps);
            continue;
        }
        if end - start == 2 {
            work.standardise();
        }
        (work.block, sweeps) = (0..start, 0);
    }
    Some(z)
}

/// The eigenvalues of `[[a, b], [c, d]]`, the one nearer to `d` first.
fn eigenvalues(corner: [c64; 4]) -> [c64; 2] {
    let scale = corner.iter().map(|x| x.size()).sum::<f64>().max(NEGLIGIBLE);
    let [a, b, c, d] = corner.map(|x| x / scale);
    let half = (a - d) / 2.0;
    let root = (half * half + b * c).sqrt();
    let far = half + if (half * root.conj()).re < 0.0 { -root } else { root };
    [if far == c64::ZERO { d } else { d - (b * c).over(far) }, d + far].map(|x| x * scale)
}

struct Work<'a, T> {
    h: &'a mut Mat<T>,
    z: &'a mut Mat<T>,
    block: Range<usize>,
}

impl<T: Number> Work<'_, T> {
    /// The square of order 2 whose first row is `k`, row by row.
    fn corner(&self, k: usize) -> [c64; 4] {
        [(k, k), (k, k + 1), (k + 1, k), (k + 1, k + 1)].map(|at| self.h[at].wide())
    }

    /// Whether the element left of the diagonal in row `k` can be dropped: it is tiny beside its neighbours, and so is
    /// what it does to the eigenvalue beside it (Ahues and Tisseur).
    fn is_negligible(&self, k: usize) -> bool {
        let [a, b, c, d] = self.corner(k - 1);
        let mut near = a.size() + d.size();
        if near == 0.0 {
            let others = [k - 1, k + 1].into_iter().filter(|row| (1..self.h.nrows()).contains(row));
            near = others.map(|row| self.h[(row, row - 1)].size()).sum();
        }
        let is_harmless = || b.size() * c.size() <= NEGLIGIBLE.max(f64::EPSILON * d.size() * (a - d).size());
        c.size() <= NEGLIGIBLE || (c.size() <= f64::EPSILON * near && is_harmless())
    }

    /// Only the first shift serves a complex matrix.
    fn shifts(&self, sweeps: usize) -> [c64; 2] {
        let Range { start, end } = self.block;
        if sweeps.is_multiple_of(PATIENCE) {
            let (row, near) = if sweeps.is_multiple_of(2 * PATIENCE) { (end - 1, end - 2) } else { (start, start + 1) };
            let reach: f64 = [row, near].iter().filter(|&&k| k > start).map(|&k| self.h[(k, k - 1)].size()).sum();
            return [0.66, -0.66].map(|im| self.h[(row, row)].wide() + c64::new(0.75, im) * reach);
        }
        let [near, _] = eigenvalues(self.corner(end - 2));
        [near, near.conj()]
    }

    fn sweep(&mut self, sweeps: usize) {
        let (Range { start, end }, [first, second]) = (self.block.clone(), self.shifts(sweeps));
        let [a, b, c, d] = self.corner(start);
        // The first column of the product of the shifted matrices, up to a factor.
        let mut bulge = [a - first, c, c64::ZERO].map(T::narrow);
        if T::IS_REAL {
            let scale = (a - second).size() + c.size();
            let (c, e) = (c / scale, self.h[(start + 2, start + 1)].wide());
            bulge = [c * b + (a - first) * ((a - second) / scale), c * (a + d - first - second), c * e].map(T::narrow);
        }
        for k in start..end - 1 {
            let length = (end - k).min(2 + usize::from(T::IS_REAL));
            if k > start {
                bulge[..length].copy_from_slice(&self.h.col_as_slice(k - 1)[k..k + length]);
            }
            let tau = reflect(&mut bulge[..length]);
            if k > start {
                let column = &mut self.h.col_as_slice_mut(k - 1)[k..k + length];
                column.fill(T::of(0.0));
                column[0] = bulge[0];
            }
            let one = T::of(1.0);
            match length {
                2 => self.transform(k, |x| reflected(x, [one, bulge[1]], tau.conjugate())),
                _ => self.transform(k, |x| reflected(x, [one, bulge[1], bulge[2]], tau.conjugate())),
            }
        }
    }

    /// Makes a real block of order 2 triangular, or, if its eigenvalues are complex, gives it an equal diagonal.
    fn standardise(&mut self) {
        let k = self.block.start;
        let measure = |work: &Self| {
            let [a, b, c, d] = work.corner(k).map(|x| x.re);
            let scale = (a - d).abs().max(b.abs()).max(c.abs()).max(NEGLIGIBLE);
            [(a - d) / 2.0 / scale, b / scale, c / scale]
        };
        let [half, b, c] = measure(self);
        if half != 0.0 && half * half + b * c < 4.0 * f64::EPSILON {
            let (sum, length) = (b + c, (b + c).hypot(2.0 * half));
            self.rotate(k, length + sum.abs(), -2.0 * half * 1f64.copysign(sum));
            let mean = (self.h[(k, k)] + self.h[(k + 1, k + 1)]).times(0.5);
            (self.h[(k, k)], self.h[(k + 1, k + 1)]) = (mean, mean);
        }
        let [half, b, c] = measure(self);
        let has_pair = half == 0.0 && b != 0.0 && (b < 0.0) != (c < 0.0);
        if c != 0.0 && !has_pair {
            self.rotate(k, half + (half * half + b * c).sqrt().copysign(half), c);
            self.h[(k + 1, k)] = T::of(0.0);
        }
    }

    /// Turns the basis in the plane of `k` and `k + 1`, so that its first vector points along `(x, y)`.
    fn rotate(&mut self, k: usize, x: f64, y: f64) {
        let [cos, sin] = [x, y].map(|part| T::of(part / x.hypot(y)));
        self.transform(k, |[u, v]| [cos * u + sin * v, cos * v - sin * u]);
    }

    /// Takes `h` to `qᴴ h q` and `z` to `z q`. `q` mixes `N` indices from `k` on, and `adjoint` multiplies by `qᴴ`.
    #[inline]
    fn transform<const N: usize>(&mut self, k: usize, adjoint: impl Fn([T; N]) -> [T; N] + Copy) {
        let span = if self.z.nrows() > 0 { 0..self.h.nrows() } else { self.block.clone() };
        for j in k..span.end {
            let part: &mut [T; N] = self.h.col_as_slice_mut(j)[k..].first_chunk_mut().expect("the rows exist");
            *part = adjoint(*part);
        }
        mix_columns(self.h, k, span.start..self.block.end.min(k + N + 1), adjoint);
        mix_columns(self.z, k, 0..self.z.nrows(), adjoint);
    }
}

#[inline]
fn reflected<T: Number, const N: usize>(x: [T; N], v: [T; N], tau: T) -> [T; N] {
    let weight = tau * (1..N).fold(x[0], |sum, i| sum + v[i].conjugate() * x[i]);
    std::array::from_fn(|i| if i == 0 { x[0] - weight } else { x[i] - weight * v[i] })
}

/// Multiplies some rows of `N` columns from `k` on by `q`, where `adjoint` multiplies a column by `qᴴ`.
#[inline]
pub(crate) fn mix_columns<T: Number, const N: usize>(
    a: &mut Mat<T>,
    k: usize,
    rows: Range<usize>,
    adjoint: impl Fn([T; N]) -> [T; N],
) {
    let count = rows.len();
    let mut columns = a.get_mut(rows, k..k + N).col_iter_mut();
    let mut columns: [&mut [T]; N] = std::array::from_fn(|_| {
        let column = columns.next().and_then(|column| column.try_as_col_major_mut());
        &mut column.expect("the columns exist").as_slice_mut()[..count]
    });
    for i in 0..count {
        let mixed = adjoint(columns.each_ref().map(|column| column[i].conjugate()));
        columns.iter_mut().zip(mixed).for_each(|(column, value)| column[i] = value.conjugate());
    }
}
