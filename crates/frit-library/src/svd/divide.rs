//! Singular vectors of an upper bidiagonal matrix, as in Gu and Eisenstat, "A divide-and-conquer algorithm for the
//! bidiagonal SVD".
//!
//! Without its middle row, the matrix is two smaller ones. In their singular vectors it is diagonal but for that row,
//! and such a matrix is decomposed by its [secular equation](super::secular). A matrix here may have one more column
//! than rows, and then the last column of its `v` spans its null space.

use faer::reborrow::{Reborrow, ReborrowMut};
use faer::{Mat, MatMut};
use frit_workers::Threads;

use super::iteration::{self, largest};
use super::secular;
use crate::matmuls::{add_matmul, column, plain};
use crate::number::NEGLIGIBLE;
use crate::padded::Padded;
use crate::rotation::Rotation;

/// Up to this order the QR iteration is used. It is a little above LAPACK's 25, so that a power of two ends in it.
const LEAF: usize = 32;
/// What deflation may drop, beside the largest element.
const TOLERANCE: f64 = 4.0 * f64::EPSILON;

/// Replaces the diagonal by the singular values, in no order. `u` and `v` come in as identities.
pub(super) fn diagonalise(
    diagonal: &mut [f64],
    above: &mut [f64],
    [mut u, mut v]: [MatMut<f64>; 2],
    threads: Threads,
) -> Option<()> {
    let n = diagonal.len();
    if n <= LEAF {
        if above.len() == n {
            clear_last_column(diagonal, above, v.rb_mut());
        }
        let mut copies = [Padded::of(u.rb()), Padded::of(v.rb())];
        iteration::diagonalise(diagonal, &mut above[..n - 1], Some(&mut copies))?;
        [u, v].into_iter().zip(copies).for_each(|(mut side, copy)| side.copy_from(copy.view()));
        return Some(());
    }
    let (middle, next) = (n / 2, n / 2 + 1);
    let upper = [u.rb_mut().get_mut(..middle, ..middle), v.rb_mut().get_mut(..next, ..next)];
    diagonalise(&mut diagonal[..middle], &mut above[..middle], upper, threads)?;
    let lower = [u.rb_mut(), v.rb_mut()].map(|side| side.get_mut(next.., next..));
    diagonalise(&mut diagonal[next..], &mut above[next..], lower, threads)?;

    let element = |j: usize| if j < next { diagonal[middle] * v[(middle, j)] } else { above[middle] * v[(next, j)] };
    let mut row: Vec<f64> = (0..v.ncols()).map(element).collect();
    if row.len() > n {
        gather_into(middle, n, &mut row).turn_columns(v.rb_mut(), middle, n);
    }
    diagonal[middle] = 0.0;
    merge(diagonal, &mut row[..n], middle, [u, v], threads);
    Some(())
}

/// Makes a matrix square, by chasing the element of its last column out at the top.
fn clear_last_column(diagonal: &mut [f64], above: &mut [f64], mut v: MatMut<f64>) {
    let n = diagonal.len();
    let mut bulge = above[n - 1];
    for k in (0..n).rev() {
        let rotation;
        (rotation, diagonal[k]) = Rotation::clearing(diagonal[k], bulge);
        if k > 0 {
            (above[k - 1], bulge) = rotation.of(above[k - 1], 0.0);
        }
        rotation.turn_columns(v.rb_mut(), k, n);
    }
}

/// Rotates the whole of one element of a row into another.
fn gather_into(kept: usize, cleared: usize, row: &mut [f64]) -> Rotation {
    let (rotation, length) = Rotation::clearing(row[kept], row[cleared]);
    (row[kept], row[cleared]) = (length, 0.0);
    rotation
}

/// Decomposes the matrix that is diagonal but for its `middle` row.
fn merge(diagonal: &mut [f64], row: &mut [f64], middle: usize, [mut u, mut v]: [MatMut<f64>; 2], threads: Threads) {
    let scale = largest(diagonal).max(largest(row));
    if scale <= NEGLIGIBLE {
        return;
    }
    // Deflation: a column is finished if it has nothing in the row, and of two with equal values one can be made so.
    let mut others: Vec<usize> = (0..row.len()).filter(|&j| j != middle && row[j].abs() > TOLERANCE * scale).collect();
    others.sort_by(|&i, &j| diagonal[i].total_cmp(&diagonal[j]));
    let mut coupled = vec![middle];
    for j in others {
        let previous = coupled[coupled.len() - 1];
        if diagonal[j] - diagonal[previous] > TOLERANCE * scale {
            coupled.push(j);
            continue;
        }
        let rotation = gather_into(previous, j, row);
        rotation.turn_columns(v.rb_mut(), previous, j);
        if previous != middle {
            rotation.turn_columns(u.rb_mut(), previous, j);
        }
    }

    let [poles, weights] = [&*diagonal, row].map(|all| coupled.iter().map(|&j| all[j] / scale).collect::<Vec<_>>());
    let (values, [left, right]) = secular::decompose(&poles, weights);
    coupled.iter().zip(values).for_each(|(&j, value)| diagonal[j] = value * scale);
    for (side, factor) in [(u, left), (v, right)] {
        let (upper, lower) = side.split_at_row_mut(middle + 1);
        [upper, lower].into_iter().for_each(|half| multiply_columns(half, &coupled, &factor, threads));
    }
}

/// Multiplies some columns by a square factor. About half of them are zero, and are left out of the matmul.
fn multiply_columns(mut a: MatMut<f64>, columns: &[usize], factor: &Mat<f64>, threads: Threads) {
    let terms: Vec<usize> =
        (0..columns.len()).filter(|&k| column(a.rb_mut(), columns[k]).iter().any(|&x| x != 0.0)).collect();
    let (mut left, mut right) = (Mat::zeros(a.nrows(), terms.len()), Mat::zeros(terms.len(), columns.len()));
    terms
        .iter()
        .enumerate()
        .for_each(|(j, &k)| left.col_as_slice_mut(j).copy_from_slice(column(a.rb_mut(), columns[k])));
    for j in 0..columns.len() {
        let own = factor.col_as_slice(j);
        right.col_as_slice_mut(j).iter_mut().zip(&terms).for_each(|(to, &k)| *to = own[k]);
    }
    let mut product = Mat::zeros(a.nrows(), columns.len());
    add_matmul(product.as_mut(), 1.0, plain(left.as_ref()), plain(right.as_ref()), threads);
    columns.iter().enumerate().for_each(|(k, &j)| column(a.rb_mut(), j).copy_from_slice(product.col_as_slice(k)));
}
