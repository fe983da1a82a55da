//! Factorisations by Householder reflectors, `I - tau v vᴴ`, in LAPACK's packed form.

use faer::reborrow::Reborrow;
use faer::{Mat, MatMut, MatRef};
use frit_workers::Threads;

use crate::householder::{Reflector, norm};
use crate::matmuls::{Solve, add_matmul, adjoint, plain, solve};
use crate::number::{Number, mirror};
use crate::padded::Padded;

/// How many reflectors are applied together.
const PANEL: usize = 32;
/// They are applied one by one to fewer columns than a panel has, where coupling them would take as long as that, and
/// to a matrix that about fits the first-level cache.
const LEAST_BLOCKED_COLUMNS: usize = PANEL;
const LEAST_BLOCKED_ELEMENTS: usize = 1 << 13;

fn is_blocked(rows: usize, columns: usize) -> bool {
    columns >= LEAST_BLOCKED_COLUMNS && rows * columns >= LEAST_BLOCKED_ELEMENTS
}

/// Clears a column below a row, and applies the reflector's adjoint to the columns up to `end`. Returns `tau`.
fn step<T: Number>(
    a: &mut Padded<T>,
    [row, column, end]: [usize; 3],
    reflector: &mut Reflector<T>,
    threads: Threads,
) -> T {
    let height = a.height;
    let (first, rest) = a.chunks_mut()[column * height..end * height].split_at_mut(height);
    reflector.clear(first, row);
    reflector.multiply(rest, true, threads);
    reflector.tau
}

/// Multiplies `c` by the product of some reflectors, or by its adjoint. That product is `I - v (I + d s)⁻¹ d vᴴ`, where
/// `d` has the taus on its diagonal and `s` is the part of `vᴴ v` above its own.
fn apply<T: Number>(packed: MatRef<T>, taus: &[T], as_adjoint: bool, c: MatMut<T>, threads: Threads) {
    let (count, one) = (taus.len(), T::of(1.0));
    let mut v = packed.get(.., ..count).to_owned();
    for j in 0..count {
        v.col_as_slice_mut(j)[..j].fill(T::of(0.0));
        v[(j, j)] = one;
    }
    let (v, mut coupling, mut weights) = (v.as_ref(), Mat::zeros(count, count), Mat::zeros(count, c.ncols()));
    add_matmul(coupling.as_mut(), one, adjoint(v), plain(v), threads);
    add_matmul(weights.as_mut(), one, adjoint(v), plain(c.rb()), threads);
    let scale_rows = |a: &mut Mat<T>, by: fn(T) -> T| {
        (0..a.ncols()).for_each(|j| a.col_as_slice_mut(j).iter_mut().zip(taus).for_each(|(x, &tau)| *x *= by(tau)));
    };
    scale_rows(&mut coupling, |tau| tau);
    if !as_adjoint {
        scale_rows(&mut weights, |tau| tau);
    }
    let how = Solve { left: true, lower: false, unit_diagonal: true, transpose: as_adjoint, conjugate: as_adjoint };
    solve(coupling.as_ref(), weights.as_mut(), how, threads);
    if as_adjoint {
        scale_rows(&mut weights, T::conjugate);
    }
    add_matmul(c, -one, plain(v), plain(weights.as_ref()), threads);
}

pub(crate) fn qr<T: Number>(a: &mut Padded<T>, threads: Threads) -> Vec<T> {
    let (steps, mut reflector) = (a.rows.min(a.columns), Reflector::new(a.rows));
    let mut taus = Vec::with_capacity(steps);
    for start in (0..steps).step_by(PANEL) {
        let stop = steps.min(start + PANEL);
        let end = if is_blocked(a.rows - start, a.columns - stop) { stop } else { a.columns };
        taus.extend((start..stop).map(|k| step(a, [k, k, end], &mut reflector, threads)));
        if end < a.columns {
            let (panel, rest) = a.view_mut().get_mut(start.., start..).split_at_col_mut(stop - start);
            apply(panel.rb(), &taus[start..], true, rest, threads);
        }
    }
    taus
}

/// Moves the entries of `order` as it does the columns.
pub(crate) fn pivoted_qr<T: Number>(a: &mut Padded<T>, order: &mut [usize], threads: Threads) -> Vec<T> {
    let (mut taus, mut reflector) = (Vec::new(), Reflector::new(a.rows));
    for k in 0..a.rows.min(a.columns) {
        let norms = (k..a.columns).map(|j| (j, norm(&a.column(j)[k..])));
        let pivot = norms.fold((k, 0.0), |best, next| if next.1 > best.1 { next } else { best }).0;
        faer::perm::swap_cols_idx(a.view_mut(), k, pivot);
        order.swap(k, pivot);
        taus.push(step(a, [k, k, a.columns], &mut reflector, threads));
    }
    taus
}

/// The leading columns of the product, as many as `packed` has.
pub(crate) fn product<T: Number>(packed: &Padded<T>, taus: &[T], threads: Threads) -> Padded<T> {
    let mut q = Padded::identity(packed.rows, packed.columns);
    multiply_from(packed, taus, &mut q, |row| row, threads);
    q
}

/// Multiplies `c` by the product of all the reflectors.
pub(crate) fn multiply<T: Number>(packed: &Padded<T>, taus: &[T], c: &mut Padded<T>, threads: Threads) {
    multiply_from(packed, taus, c, |_| 0, threads);
}

/// From each row down, `c` is zero before that row's `first` column.
fn multiply_from<T: Number>(
    packed: &Padded<T>,
    taus: &[T],
    c: &mut Padded<T>,
    first: fn(usize) -> usize,
    threads: Threads,
) {
    let (height, mut reflector) = (c.height, Reflector::new(c.rows));
    for (panel, own) in taus.chunks(PANEL).enumerate().rev() {
        let start = panel * PANEL;
        if is_blocked(c.rows - start, c.columns - first(start)) {
            apply(
                packed.view().get(start.., start..),
                own,
                false,
                c.view_mut().get_mut(start.., first(start)..),
                threads,
            );
            continue;
        }
        for k in (start..start + own.len()).rev() {
            reflector.unpack(&packed.chunks()[k * height..][..height], k, taus[k]);
            reflector.multiply(&mut c.chunks_mut()[first(k) * height..], false, threads);
        }
    }
}

pub(crate) fn hessenberg<T: Number>(a: &mut Padded<T>, threads: Threads) -> Vec<T> {
    let (n, mut taus) = (a.rows, Vec::new());
    let (mut reflector, mut room) = (Reflector::new(n), Padded::zeros(n, 1));
    for k in 1..n {
        taus.push(step(a, [k, k - 1, n], &mut reflector, threads));
        reflector.multiply_rows(a, 0, room.chunks_mut());
    }
    taus
}

pub(crate) fn tridiagonal<T: Number>(a: &mut Padded<T>, threads: Threads) -> Vec<T> {
    mirror(a.view_mut());
    let taus = hessenberg(a, threads);
    mirror(a.view_mut());
    taus
}
