//! Factorisations by Householder reflectors, `I - tau v vᴴ`, in LAPACK's packed form.

use faer::reborrow::{Reborrow, ReborrowMut};
use faer::{ColRef, Mat, MatMut, MatRef};

use crate::matmuls::{Solve, add_matmul, adjoint, column, plain, solve};
use crate::number::{Number, mirror};
use crate::threads::Threads;

/// How many reflectors are applied together.
const PANEL: usize = 32;
/// Squares of numbers below this lose digits to underflow.
pub(crate) const TINY: f64 = 1e-140;

pub(crate) fn norm<T: Number>(x: &[T]) -> f64 {
    let squares: f64 = x.iter().map(|x| x.wide().norm_sqr()).sum();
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
    let beta = -head.norm().hypot(tail).copysign(head.re);
    if beta.abs() < TINY {
        // Subnormal numbers have too few digits to keep the reflector unitary.
        let boost = 600f64.exp2();
        x.iter_mut().for_each(|x| *x = x.times(boost));
        let tau = reflect(x);
        x[0] = x[0].times(boost.recip());
        return tau;
    }
    let factor = T::of(1.0).over(T::narrow(head - beta));
    x[1..].iter_mut().for_each(|x| *x *= factor);
    x[0] = T::of(beta);
    T::narrow((beta - head) / beta)
}

/// Makes the reflector for the first column, and applies its adjoint to the others. Returns `tau` and `v`.
fn step<T: Number>(a: MatMut<T>, threads: Threads) -> (T, Vec<T>) {
    let (first, mut rest) = a.split_at_col_mut(1);
    let first = column(first, 0);
    let (tau, mut v) = (reflect(first), first.to_vec());
    v[0] = T::of(1.0);
    if tau != T::of(0.0) {
        let (v, mut weights) = (ColRef::from_slice(&v).as_mat(), Mat::zeros(1, rest.ncols()));
        add_matmul(weights.as_mut(), tau.conjugate(), adjoint(v), plain(rest.rb()), threads);
        add_matmul(rest.rb_mut(), T::of(-1.0), plain(v), plain(weights.as_ref()), threads);
    }
    (tau, v)
}

/// Multiplies `c` by the product of some reflectors, or by its adjoint. That product is `I - v (I + d s)⁻¹ d vᴴ`, where
/// `d` has the taus on its diagonal and `s` is the part of `vᴴ v` above its own.
fn apply<T: Number>(packed: MatRef<T>, taus: &[T], as_adjoint: bool, c: MatMut<T>, threads: Threads) {
    let (count, one) = (taus.len(), T::of(1.0));
    let v = Mat::from_fn(packed.nrows(), count, |i, j| if i > j { packed[(i, j)] } else { T::of(f64::from(i == j)) });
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

pub(crate) fn qr<T: Number>(a: &mut Mat<T>, threads: Threads) -> Vec<T> {
    let (steps, mut taus) = (a.nrows().min(a.ncols()), Vec::new());
    for start in (0..steps).step_by(PANEL) {
        let width = PANEL.min(steps - start);
        let (mut panel, rest) = a.get_mut(start.., start..).split_at_col_mut(width);
        taus.extend((0..width).map(|k| step(panel.rb_mut().get_mut(k.., k..), threads).0));
        if rest.ncols() > 0 {
            apply(panel.rb(), &taus[start..], true, rest, threads);
        }
    }
    taus
}

/// Moves the entries of `order` as it does the columns.
pub(crate) fn pivoted_qr<T: Number>(a: &mut Mat<T>, order: &mut [usize], threads: Threads) -> Vec<T> {
    let mut taus = Vec::new();
    for k in 0..a.nrows().min(a.ncols()) {
        let norms = (k..a.ncols()).map(|j| (j, norm(&a.col_as_slice(j)[k..])));
        let pivot = norms.fold((k, 0.0), |best, next| if next.1 > best.1 { next } else { best }).0;
        faer::perm::swap_cols_idx(a.as_mut(), k, pivot);
        order.swap(k, pivot);
        taus.push(step(a.get_mut(k.., k..), threads).0);
    }
    taus
}

/// The leading columns of the product, as many as `packed` has.
pub(crate) fn product<T: Number>(packed: MatRef<T>, taus: &[T], threads: Threads) -> Mat<T> {
    let mut q = Mat::identity(packed.nrows(), packed.ncols());
    for (panel, taus) in taus.chunks(PANEL).enumerate().rev() {
        let start = panel * PANEL;
        apply(packed.get(start.., start..), taus, false, q.get_mut(start.., start..), threads);
    }
    q
}

/// Multiplies `c` by the product of all the reflectors.
pub(crate) fn multiply<T: Number>(packed: MatRef<T>, taus: &[T], mut c: MatMut<T>, threads: Threads) {
    for (panel, taus) in taus.chunks(PANEL).enumerate().rev() {
        let start = panel * PANEL;
        apply(packed.get(start.., start..), taus, false, c.rb_mut().get_mut(start.., ..), threads);
    }
}

pub(crate) fn hessenberg<T: Number>(a: &mut Mat<T>, threads: Threads) -> Vec<T> {
    let mut taus = Vec::new();
    for k in 1..a.nrows() {
        let (tau, v) = step(a.get_mut(k.., k - 1..), threads);
        if tau != T::of(0.0) {
            let (v, mut weights) = (ColRef::from_slice(&v).as_mat(), Mat::zeros(a.nrows(), 1));
            add_matmul(weights.as_mut(), tau, plain(a.get(.., k..)), plain(v), threads);
            add_matmul(a.get_mut(.., k..), T::of(-1.0), plain(weights.as_ref()), adjoint(v), threads);
        }
        taus.push(tau);
    }
    taus
}

pub(crate) fn tridiagonal<T: Number>(a: &mut Mat<T>, threads: Threads) -> Vec<T> {
    mirror(a);
    let taus = hessenberg(a, threads);
    mirror(a);
    taus
}
