//! Bidiagonalisation by reflectors, which clear a column and a row in turn.
//!
//! Each changes the rest of the matrix by an outer product. Those of a panel are kept as the columns of two thin
//! factors, and subtracted in one matmul (Dongarra, Sorensen and Hammarling).

use faer::reborrow::{Reborrow, ReborrowMut};
use faer::{ColMut, Mat, MatMut};
use frit_workers::Threads;

use crate::householder::{Reflector, norm, reflect};
use crate::matmuls::{Factor, add_matmul, adjoint, column, plain};
use crate::number::Number;
use crate::padded::{Padded, numbers_mut};

/// A matrix that stays in the second-level cache is faster without panels.
const MAX_UNBLOCKED_BYTES: usize = 768 << 10;
/// The columns of a panel. The thin factors have twice as many, which is the depth of the other reflectors' matmuls.
const PANEL: usize = 16;
/// Each step of a panel errs by a rounding of the matrix as it was when the panel began. So a panel ends once this
/// share of its squares is left, which costs one digit at most. A matrix of low rank gets there in a few steps.
const CANCELLATION: f64 = 0.01;

pub(super) struct Reflectors<T> {
    pub packed: Padded<T>,
    pub taus: Vec<T>,
}

/// `leftᴴ a right`, which is real. The first reflector on the right does nothing.
pub(super) struct Bidiagonal<T> {
    pub diagonal: Vec<f64>,
    pub above: Vec<f64>,
    pub left: Reflectors<T>,
    pub right: Reflectors<T>,
}

/// For a matrix that is not wide.
pub(super) fn bidiagonalise<T: Number>(a: Padded<T>, threads: Threads) -> Bidiagonal<T> {
    let right = Reflectors { packed: Padded::zeros(a.columns, a.columns), taus: vec![T::of(0.0)] };
    let is_small = size_of_val(a.chunks()) <= MAX_UNBLOCKED_BYTES;
    let [left, right] = if is_small { by_steps(a, right, threads) } else { by_panels(a, right, threads) };
    let elements =
        |side: &Reflectors<T>, first| (first..side.taus.len()).map(|k| side.packed.column(k)[k].wide().re).collect();
    Bidiagonal { diagonal: elements(&left, 0), above: elements(&right, 1), left, right }
}

fn by_steps<T: Number>(mut a: Padded<T>, mut right: Reflectors<T>, threads: Threads) -> [Reflectors<T>; 2] {
    let (n, height, width) = (a.columns, a.height, right.packed.height);
    let (mut of_column, mut of_row) = (Reflector::new(a.rows), Reflector::new(n));
    let (mut taus, mut room) = (Vec::with_capacity(n), Padded::zeros(a.rows, 1));
    for k in 0..n {
        let (column, rest) = a.chunks_mut()[k * height..].split_at_mut(height);
        of_column.clear(column, k);
        of_column.multiply(rest, true, threads);
        taus.push(of_column.tau);
        if k + 1 < n {
            let row = &mut right.packed.chunks_mut()[(k + 1) * width..][..width];
            (k + 1..n).for_each(|j| numbers_mut(row)[j] = a.column(j)[k].conjugate());
            of_row.clear(row, k + 1);
            of_row.multiply_rows(&mut a, k + 1, room.chunks_mut());
            right.taus.push(of_row.tau);
        }
    }
    [Reflectors { packed: a, taus }, right]
}

fn by_panels<T: Number>(mut a: Padded<T>, mut right: Reflectors<T>, threads: Threads) -> [Reflectors<T>; 2] {
    let (m, n) = (a.rows, a.columns);
    let mut left = Reflectors { packed: Padded::zeros(m, n), taus: Vec::new() };
    let (mut start, mut squares) = (0, squares_from(&a, 0));
    while start < n {
        let (width, least_squares, mut end) = (PANEL.min(n - start), squares * CANCELLATION, start);
        // The matrix so far is `a - x yᴴ`.
        let [mut x, mut y] = [m, n].map(|rows| Mat::zeros(rows, 2 * width));
        while end < start + width && squares >= least_squares {
            let (k, done) = (end, 2 * (end - start));
            let factors = [x.get_mut(k.., ..done + 1), y.get_mut(k.., ..done + 1)];
            squares -= left.add(plain(a.view().get(k.., k..)), factors, threads).powi(2);
            if k + 1 < n {
                let factors = [y.get_mut(k + 1.., ..done + 2), x.get_mut(k.., ..done + 2)];
                squares -= right.add(adjoint(a.view().get(k.., k + 1..)), factors, threads).powi(2);
            }
            end += 1;
        }
        let [x, y] = [&x, &y].map(|factor| factor.get(end.., ..2 * (end - start)));
        add_matmul(a.view_mut().get_mut(end.., end..), T::of(-1.0), plain(x), adjoint(y), threads);
        if squares < least_squares {
            squares = squares_from(&a, end);
        }
        start = end;
    }
    [left, right]
}

/// The sum of the squares from some row and column on.
fn squares_from<T: Number>(a: &Padded<T>, first: usize) -> f64 {
    (first..a.columns).map(|j| norm(&a.column(j)[first..]).powi(2)).sum()
}

impl<T: Number> Reflectors<T> {
    /// Adds the reflector that clears the first column of `a - x yᴴ`. The last columns of `x` and `y` come in as zeros,
    /// and receive what it does to the other columns. Returns the element that is left of the first.
    fn add(&mut self, a: Factor<T>, factors: [MatMut<T>; 2], threads: Threads) -> f64 {
        let (k, done, one) = (self.taus.len(), factors[0].ncols() - 1, T::of(1.0));
        let [(x, mut v), (y, changes)] = factors.map(|factor| factor.split_at_col_mut(done));
        let (x, y, mut changes) = (x.rb(), y.rb(), changes.get_mut(1.., ..));

        let packed = &mut self.packed.column_mut(k)[k..];
        packed.iter_mut().enumerate().for_each(|(i, element)| *element = a.at(i, 0));
        add_matmul(ColMut::from_slice_mut(packed).as_mat_mut(), -one, plain(x), adjoint(y.get(..1, ..)), threads);
        let tau = reflect(packed);
        self.taus.push(tau);
        column(v.rb_mut(), 0).copy_from_slice(packed);
        v[(0, 0)] = one;

        if tau != T::of(0.0) {
            let (v, mut weights) = (plain(v.rb()), Mat::zeros(done, 1));
            add_matmul(weights.as_mut(), one, adjoint(x), v, threads);
            add_matmul(changes.rb_mut(), tau, a.columns_from(1).adjoint(), v, threads);
            add_matmul(changes, -tau, plain(y.get(1.., ..)), plain(weights.as_ref()), threads);
        }
        packed[0].wide().re
    }
}
