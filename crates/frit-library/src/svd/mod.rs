//! The singular value decomposition: reflectors make the matrix bidiagonal, and then that is decomposed.
//!
//! faer's is not used, because its iterations lose the order and the accuracy of the values of a low-rank matrix.

mod divide;
mod iteration;
mod reduction;
mod secular;

use faer::Mat;

use self::reduction::Bidiagonal;
use crate::number::{Number, normalise};
use crate::reflectors::{multiply, qr};
use crate::threads::Threads;

/// From this many rows to a column, a QR factorisation saves more than it costs: reducing the matrix takes
/// `4mn² - 4n³/3` operations, against `2mn² + 2n³` for factoring it and reducing the triangle.
const TALL: f64 = 5.0 / 3.0;

/// `u` and `v`.
type Vectors<T> = Option<[Mat<T>; 2]>;

/// The values, and as many left and right vectors as `counts` asks for.
pub(crate) fn svd<T: Number>(
    mut a: Mat<T>,
    counts: Option<[usize; 2]>,
    threads: Threads,
) -> Option<(Vec<f64>, Vectors<T>)> {
    let scale = normalise(&mut a)?;
    let (mut values, vectors) = if a.nrows() < a.ncols() {
        let (values, vectors) = of_upright(adjoint_of(&a), counts.map(|[_, right]| right), threads)?;
        (values, vectors.map(|[u, v]| [v, u]))
    } else {
        of_upright(a, counts.map(|[left, _]| left), threads)?
    };
    values.iter_mut().for_each(|value| *value *= scale);
    Some((values, vectors))
}

pub(crate) fn adjoint_of<T: Number>(a: &Mat<T>) -> Mat<T> {
    Mat::from_fn(a.ncols(), a.nrows(), |i, j| a[(j, i)].conjugate())
}

/// For a matrix that is not wide. There are vectors if `u` is to have some number of `columns`.
fn of_upright<T: Number>(mut a: Mat<T>, columns: Option<usize>, threads: Threads) -> Option<(Vec<f64>, Vectors<T>)> {
    let (m, n) = a.shape();
    if m as f64 >= TALL * n as f64 {
        let taus = qr(&mut a, threads);
        let triangle = Mat::from_fn(n, n, |i, j| if i <= j { a[(i, j)] } else { T::of(0.0) });
        let (values, vectors) = of_upright(triangle, columns.and(Some(n)), threads)?;
        let vectors = vectors.zip(columns).map(|([u, v], columns)| {
            let mut u = extended(&u, m, columns);
            multiply(a.as_ref(), &taus, u.as_mut(), threads);
            [u, v]
        });
        return Some((values, vectors));
    }

    let Bidiagonal { mut diagonal, mut above, left, right } = reduction::bidiagonalise(a, threads);
    let Some(columns) = columns else {
        iteration::diagonalise(&mut diagonal, &mut above, None)?;
        diagonal.sort_by(|x, y| y.total_cmp(x));
        return Some((diagonal, None));
    };
    let [mut u, mut v] = [(); 2].map(|()| Mat::identity(n, n));
    divide::diagonalise(&mut diagonal, &mut above, [u.as_mut(), v.as_mut()], threads)?;
    let mut order: Vec<usize> = (0..n).collect();
    order.sort_by(|&i, &j| diagonal[j].total_cmp(&diagonal[i]));
    let [u, mut v] = [u, v].map(|x: Mat<f64>| Mat::from_fn(n, n, |i, j| T::of(x[(i, order[j])])));
    let mut u = extended(&u, m, columns);
    multiply(left.packed.as_ref(), &left.taus, u.as_mut(), threads);
    multiply(right.packed.as_ref(), &right.taus, v.get_mut(1.., ..), threads);
    Some((order.iter().map(|&j| diagonal[j]).collect(), Some([u, v])))
}

/// The identity, with a square matrix in its first rows and columns.
fn extended<T: Number>(corner: &Mat<T>, rows: usize, columns: usize) -> Mat<T> {
    let mut whole = Mat::identity(rows, columns);
    whole.get_mut(..corner.nrows(), ..corner.ncols()).copy_from(corner);
    whole
}
