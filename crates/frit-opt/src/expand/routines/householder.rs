//! Factorisations by Householder reflectors, in LAPACK's packed form and with its signs. See [`frit_types::Routine`].

use super::matrix::panel_width;
use super::notation::Dim::{Columns, Rows};
use super::notation::{Array, repeat};

/// `I - tau v vᴴ`, where the column `v` is zeros, a one, and then anything.
#[derive(Clone, Copy)]
struct Reflector<'b> {
    v: Array<'b>,
    tau: Array<'b>,
}

impl<'b> Reflector<'b> {
    /// The reflector whose adjoint clears a column below row `k`. Also gives that column, packed.
    fn clearing(column: Array<'b>, k: Array<'b>) -> (Self, Array<'b>) {
        let rows = column.indices(Rows);
        let (head, tail) = (column.at(Rows, k), rows.gt(k).select(column, 0.0));
        let largest = tail.largest(&[Rows]);
        let is_needed = !(largest.eq(0.0) & head.im().eq(0.0));

        // Neither `v` nor `tau` depends on the column's scale.
        let [down, up] = largest.max(head.bound()).scales();
        let (alpha, tail) = (head * down, tail * down);
        let norm = (alpha.squared() + tail.adjoint().times(tail).re()).sqrt();
        let beta = alpha.re().is_negative().select(norm, -norm);
        let gap = is_needed.select(alpha - beta, 1.0);
        let tail = tail * (gap.scalar(gap.dtype(), 1.0) / gap);
        let tau = is_needed.select(-gap / beta, 0.0);

        let top = rows.eq(k).select(is_needed.select(beta * up, head), column);
        let packed = rows.gt(k).select(tail, top);
        (Self::unpack(tail, k, tau), packed)
    }

    /// Reads the part of a column that is below row `k`.
    fn unpack(column: Array<'b>, k: Array<'b>, tau: Array<'b>) -> Self {
        let rows = column.indices(Rows);
        Self { v: rows.gt(k).select(column, rows.eq(k).convert(column.dtype())), tau }
    }

    fn adjoint(self) -> Self {
        Self { tau: self.tau.conjugate(), ..self }
    }

    /// The product with this reflector on the left.
    fn before(self, a: Array<'b>) -> Array<'b> {
        a - self.v * (self.tau * self.v.adjoint().times(a))
    }

    /// The product with this reflector on the right.
    fn after(self, a: Array<'b>) -> Array<'b> {
        a - (a.times(self.v) * self.tau) * self.v.adjoint()
    }
}

/// `a` with column `k` packed, and the columns after it reflected.
fn advance<'b>(a: Array<'b>, k: Array<'b>, packed: Array<'b>, reflected: Array<'b>) -> Array<'b> {
    let columns = a.indices(Columns);
    columns.gt(k).select(reflected, columns.eq(k).select(packed, a))
}

pub(super) struct Qr<'b> {
    pub packed: Array<'b>,
    /// A column.
    pub taus: Array<'b>,
    /// A row, with the column that each column came from.
    pub origins: Array<'b>,
}

pub(super) fn qr(a: Array<'_>, pivoting: bool) -> Qr<'_> {
    let [m, n] = a.size();
    qr_in_panels(a, pivoting, panel_width(m.min(n)))
}

fn qr_in_panels(a: Array<'_>, pivoting: bool, width: usize) -> Qr<'_> {
    let [m, n] = a.size();
    let steps = width.min(m).min(n);
    let initial = [a, a.zeros(&a.resized(steps, 1)), a.numbers(Columns)];
    let [a, taus, origins] = repeat(steps, initial, |k, [mut a, taus, mut origins]| {
        if pivoting {
            let pivot = longest_column(a, k);
            [a, origins] = [a, origins].map(|x| x.exchange(Columns, k, pivot)[0]);
        }
        let (reflector, packed) = Reflector::clearing(a.at(Columns, k), k);
        [advance(a, k, packed, reflector.adjoint().before(a)), taus.update(Rows, k, reflector.tau), origins]
    });
    if steps == m.min(n) {
        return Qr { packed: a, taus, origins };
    }

    let [top, bottom] = a.split(Rows, steps);
    let [left, rest] = bottom.split(Columns, steps);
    let rest = qr_in_panels(rest, pivoting, width);
    let [top, origins] = [top, origins].map(|x| {
        let [done, later] = x.split(Columns, steps);
        if pivoting { Array::concatenate(Columns, &[done, later.take(Columns, rest.origins)]) } else { x }
    });
    let packed = Array::concatenate(Rows, &[top, Array::concatenate(Columns, &[left, rest.packed])]);
    Qr { packed, taus: Array::concatenate(Rows, &[taus, rest.taus]), origins }
}

/// Among the rows and columns from `k` on. The norms are computed afresh, which costs one more pass over what each
/// step rewrites anyway, and cannot cancel as running ones do.
fn longest_column<'b>(a: Array<'b>, k: Array<'b>) -> Array<'b> {
    let rest = (a.indices(Rows).ge(k) & a.indices(Columns).ge(k)).select(a, 0.0);
    let [down, _] = rest.largest(&[Rows, Columns]).scales();
    (rest * down).squared().sum(Rows).find_largest(Columns, k)
}

/// The first `columns` of the product of the reflectors that have `taus`, a column.
pub(super) fn product<'b>(packed: Array<'b>, taus: Array<'b>, columns: usize) -> Array<'b> {
    product_in_panels(packed, taus, columns, panel_width(taus.len(Rows)))
}

/// The last reflector is applied first, since it and those near it change only a corner of the identity.
fn product_in_panels<'b>(packed: Array<'b>, taus: Array<'b>, columns: usize, width: usize) -> Array<'b> {
    let ([m, n], count) = (packed.size(), taus.len(Rows));
    let steps = width.min(count);
    let q = if steps == count {
        packed.identity(m, columns)
    } else {
        let rest = packed.block(steps..m, steps..n);
        let rest = product_in_panels(rest, taus.part(Rows, steps..count), columns - steps, width);
        packed.identity(steps, steps).beside_diagonally(rest)
    };
    repeat(steps, [q], |iteration, [q]| {
        let k = iteration.scalar(iteration.dtype(), steps as f64 - 1.0) - iteration;
        [Reflector::unpack(packed.at(Columns, k), k, taus.at(Rows, k)).before(q)]
    })[0]
}

/// Gives the packed matrix, and a column of taus.
pub(super) fn hessenberg(a: Array<'_>) -> [Array<'_>; 2] {
    let steps = a.len(Rows) - 1;
    repeat(steps, [a, a.zeros(&a.resized(steps, 1))], |k, [a, taus]| {
        let (reflector, packed) = Reflector::clearing(a.at(Columns, k), k + 1);
        let reflected = reflector.adjoint().before(reflector.after(a));
        [advance(a, k, packed, reflected), taus.update(Rows, k, reflector.tau)]
    })
}

/// The Hessenberg form of a Hermitian matrix is tridiagonal, and its diagonal is real but for rounding.
pub(super) fn tridiagonal(a: Array<'_>) -> [Array<'_>; 2] {
    let [packed, taus] = hessenberg(a.hermitian());
    [packed.is_diagonal().select(packed.re(), packed), taus]
}
