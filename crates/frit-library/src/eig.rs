//! Eigenvalues and eigenvectors of any square matrix, from its Schur form.

use std::ops::Range;

use faer::{Mat, c64};
use frit_workers::Threads;

use crate::householder::norm;
use crate::matmuls::{add_matmul, plain};
use crate::number::{Number, normalise};
use crate::schur::{isolate, mix_columns, restore_rows, triangulate};

/// Bounds on the balancing: its rounds, and its factors as a power of two.
const MAX_ROUNDS: usize = 64;
const MAX_EXPONENT: f64 = 200.0;
/// Substitution divides by no less than the first, and rescales a vector that has grown past the second.
const LEAST_DIVISOR: f64 = 1e-150;
const LARGE: f64 = 1e100;

pub(crate) struct Eigen {
    pub values: Vec<c64>,
    /// The left and the right ones.
    pub vectors: [Option<Mat<c64>>; 2],
}

pub(crate) fn eig<T: Number>(mut a: Mat<T>, wanted: [bool; 2], threads: Threads) -> Option<Eigen> {
    let (n, mut scale) = (a.nrows(), normalise(a.as_mut())?);
    let (order, square) = isolate(&mut a);
    let factors = balance(&mut a, square);
    scale *= normalise(a.as_mut())?;
    let z = triangulate(&mut a, wanted.contains(&true), threads)?;
    let [mut t, mut z] = [a, z].map(|x| Mat::from_fn(x.nrows(), n, |i, j| x[(i, j)].wide()));
    split_pairs(&mut t, &mut z);

    let values: Vec<c64> = (0..n).map(|k| t[(k, k)]).collect();
    let side = |left: bool| {
        let mut vectors = Mat::zeros(n, n);
        if left {
            // These are the right vectors of the adjoint, which is upper triangular when read backwards.
            let x = substitute(&Mat::from_fn(n, n, |i, j| t[(n - 1 - j, n - 1 - i)].conj()));
            add_matmul(vectors.as_mut(), c64::ONE, plain(z.as_ref()), plain(x.reverse_rows_and_cols()), threads);
        } else {
            add_matmul(vectors.as_mut(), c64::ONE, plain(z.as_ref()), plain(substitute(&t).as_ref()), threads);
        }
        for (k, value) in values.iter().enumerate() {
            if T::IS_REAL && value.im < 0.0 {
                (0..n).for_each(|i| vectors[(i, k)] = vectors[(i, k - 1)].conj());
                continue;
            }
            let vector = vectors.col_as_slice_mut(k);
            vector.iter_mut().zip(&factors).for_each(|(x, &factor)| *x *= if left { factor.recip() } else { factor });
            standardise(vector, T::IS_REAL && value.im == 0.0);
        }
        restore_rows(&vectors, &order)
    };
    let vectors = [wanted[0].then(|| side(true)), wanted[1].then(|| side(false))];
    Some(Eigen { values: values.iter().map(|value| value * scale).collect(), vectors })
}

/// Takes `a` to `d⁻¹ a d`, with powers of two in the diagonal `d` that give each row of the square about the norm of
/// its column. Rounding errors are then small beside every eigenvalue of a badly scaled matrix. Returns `d`.
fn balance<T: Number>(a: &mut Mat<T>, square: Range<usize>) -> Vec<f64> {
    let mut exponents = vec![0.0; a.nrows()];
    for _ in 0..MAX_ROUNDS {
        let mut is_settled = true;
        for k in square.clone() {
            let row = norm(&square.clone().map(|j| a[(k, j)]).collect::<Vec<_>>());
            let column = norm(&a.col_as_slice(k)[square.clone()]);
            let exponent = (exponents[k] + ((row / column).log2() / 2.0).round()).clamp(-MAX_EXPONENT, MAX_EXPONENT);
            let factor = (exponent - exponents[k]).exp2();
            if row > 0.0 && column > 0.0 && column * factor + row / factor < 0.95 * (column + row) {
                for other in (0..a.nrows()).filter(|&other| other != k) {
                    a[(other, k)] = a[(other, k)].times(factor);
                    a[(k, other)] = a[(k, other)].times(factor.recip());
                }
                (exponents[k], is_settled) = (exponent, false);
            }
        }
        if is_settled {
            break;
        }
    }
    exponents.into_iter().map(f64::exp2).collect()
}

/// Makes a real Schur form triangular. Each pair of eigenvalues gets its positive imaginary part first.
fn split_pairs(t: &mut Mat<c64>, z: &mut Mat<c64>) {
    for k in 0..t.nrows() - 1 {
        let [re, b, c] = [(k, k), (k, k + 1), (k + 1, k)].map(|at| t[at].re);
        if c == 0.0 {
            continue;
        }
        // The block's first eigenvector is (cos, i sin).
        let (x, y) = (b.abs().sqrt().copysign(b), c.abs().sqrt());
        let (cos, sin) = (x / x.hypot(y), c64::I * y / x.hypot(y));
        let adjoint = |[u, v]: [c64; 2]| [u * cos - sin * v, v * cos - sin * u];
        for j in k..t.ncols() {
            [t[(k, j)], t[(k + 1, j)]] = adjoint([t[(k, j)], t[(k + 1, j)]]);
        }
        mix_columns(t, k, 0..k + 2, adjoint);
        mix_columns(z, k, 0..z.nrows(), adjoint);
        let value = c64::new(re, x.abs() * y);
        (t[(k, k)], t[(k + 1, k)], t[(k + 1, k + 1)]) = (value, c64::ZERO, value.conj());
    }
}

/// The right eigenvectors of an upper triangular matrix. Equal eigenvalues are taken to differ by a rounding error.
fn substitute(t: &Mat<c64>) -> Mat<c64> {
    let mut vectors = Mat::zeros(t.nrows(), t.nrows());
    for k in 0..t.nrows() {
        let (x, value) = (&mut vectors.col_as_slice_mut(k)[..=k], t[(k, k)]);
        let least = LEAST_DIVISOR.max(f64::EPSILON * value.size());
        x[k] = c64::ONE;
        for j in (0..=k).rev() {
            if j < k {
                let gap = t[(j, j)] - value;
                x[j] = x[j].over(if gap.size() < least { least.into() } else { gap });
            }
            let size = x[j].size();
            if size > LARGE {
                x.iter_mut().for_each(|x| *x /= size);
            }
            let solved = x[j];
            x[..j].iter_mut().zip(t.col_as_slice(j)).for_each(|(x, t)| *x -= t * solved);
        }
    }
    vectors
}

/// Gives a vector the norm 1, and makes its largest element positive.
fn standardise(vector: &mut [c64], is_real: bool) {
    let sizes = vector.iter().map(|x| x.norm()).enumerate();
    let at = sizes.fold((0, 0.0), |best, next| if next.1 > best.1 { next } else { best }).0;
    let largest = vector[at];
    vector.iter_mut().for_each(|x| *x = if is_real { x.over(largest).re.into() } else { x.over(largest) });
    vector[at] = c64::ONE;
    let length = norm(vector);
    vector.iter_mut().for_each(|x| *x /= length);
}
