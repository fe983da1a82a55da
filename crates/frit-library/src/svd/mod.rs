//! The singular value decomposition: reflectors make the matrix bidiagonal, and then that is decomposed.
//!
//! faer's is not used, because its iterations lose the order and the accuracy of the values of a low-rank matrix.

mod bisection;
mod divide;
mod iteration;
mod reduction;
mod secular;

use faer::Mat;
use frit_workers::Threads;

use self::reduction::{Bidiagonal, Reflectors};
use crate::number::{Number, normalise};
use crate::padded::Padded;
use crate::reflectors::{multiply, qr};

/// From this many rows to a column, a QR factorisation saves more than it costs: reducing the matrix takes
/// `4mn² - 4n³/3` operations, against `2mn² + 2n³` for factoring it and reducing the triangle.
const TALL: f64 = 5.0 / 3.0;

/// `u` and `v`.
type Vectors<T> = Option<[Padded<T>; 2]>;

/// The values, and as many left and right vectors as `counts` asks for. Values alone are found to within a
/// `rounding`.
pub(crate) fn svd<T: Number>(
    mut a: Padded<T>,
    counts: Option<[usize; 2]>,
    rounding: f64,
    threads: Threads,
) -> Option<(Vec<f64>, Vectors<T>)> {
    let scale = normalise(a.view_mut())?;
    let (mut values, vectors) = if a.rows < a.columns {
        let (values, vectors) = of_upright(adjoint_of(&a), counts.map(|[_, right]| right), rounding, threads)?;
        (values, vectors.map(|[u, v]| [v, u]))
    } else {
        of_upright(a, counts.map(|[left, _]| left), rounding, threads)?
    };
    values.iter_mut().for_each(|value| *value *= scale);
    Some((values, vectors))
}

pub(crate) fn adjoint_of<T: Number>(a: &Padded<T>) -> Padded<T> {
    let mut adjoint = Padded::zeros(a.columns, a.rows);
    for i in 0..a.rows {
        adjoint.column_mut(i).iter_mut().enumerate().for_each(|(j, x)| *x = a.column(j)[i].conjugate());
    }
    adjoint
}

/// For a matrix that is not wide. There are vectors if `u` is to have some number of `columns`.
fn of_upright<T: Number>(
    mut a: Padded<T>,
    columns: Option<usize>,
    rounding: f64,
    threads: Threads,
) -> Option<(Vec<f64>, Vectors<T>)> {
    let (m, n) = (a.rows, a.columns);
    if m as f64 >= TALL * n as f64 {
        let (taus, mut triangle) = (qr(&mut a, threads), Padded::zeros(n, n));
        (0..n).for_each(|j| triangle.column_mut(j)[..=j].copy_from_slice(&a.column(j)[..=j]));
        let (values, vectors) = of_upright(triangle, columns.and(Some(n)), rounding, threads)?;
        let vectors = vectors.zip(columns).map(|([corner, v], columns)| {
            let mut u = Padded::identity(m, columns);
            (0..n).for_each(|j| u.column_mut(j)[..n].copy_from_slice(corner.column(j)));
            multiply(&a, &taus, &mut u, threads);
            [u, v]
        });
        return Some((values, vectors));
    }

    let Bidiagonal { mut diagonal, mut above, left, right } = reduction::bidiagonalise(a, threads);
    let Some(columns) = columns else {
        if let Some(values) = bisection::values(&diagonal, &above, rounding) {
            return Some((values, None));
        }
        iteration::diagonalise(&mut diagonal, &mut above, None)?;
        diagonal.sort_by(|x, y| y.total_cmp(x));
        return Some((diagonal, None));
    };
    let [mut u, mut v] = [(); 2].map(|()| Mat::identity(n, n));
    divide::diagonalise(&mut diagonal, &mut above, [u.as_mut(), v.as_mut()], threads)?;
    let mut order: Vec<usize> = (0..n).collect();
    order.sort_by(|&i, &j| diagonal[j].total_cmp(&diagonal[i]));
    let vectors = [(u, left, columns), (v, right, n)].map(|(corner, Reflectors { packed, taus }, columns)| {
        let mut side = Padded::identity(packed.rows, columns);
        for (j, &from) in order.iter().enumerate() {
            side.column_mut(j).iter_mut().zip(corner.col_as_slice(from)).for_each(|(to, &x)| *to = T::of(x));
        }
        multiply(&packed, &taus, &mut side, threads);
        side
    });
    Some((order.iter().map(|&j| diagonal[j]).collect(), Some(vectors)))
}
