//! Products and triangular matrices. Floats are carried in `f64` throughout, and rounded once.

use frit_types::{ArrayType, DType, Error, Result, Routine, TriangularSolve};

use super::array::{Array, assemble, build, indices};
use super::scalar::convert;
use crate::float::encode;
use crate::signature::sizes;
use crate::{DotDims, Literal};

pub(super) fn dot(dims: &DotDims, a: &Array<'_>, b: &Array<'_>, result: &ArrayType) -> Literal {
    let ranks = [a.ty.rank(), b.ty.rank()];
    let free = [0, 1].map(|side| dims.free(side, ranks[side]));
    let contracted = sizes(a.ty, &dims.contracting[0]);
    build(result, |index| {
        let (batch, rest) = index.split_at(dims.batch[0].len());
        let outer: [_; 2] = rest.split_at(free[0].len()).into();
        let pairs = indices(&contracted).map(|inner| {
            [0, 1].map(|s| {
                assemble(ranks[s], &[(&dims.batch[s], batch), (&free[s], outer[s]), (&dims.contracting[s], &inner)])
            })
        });
        sum_of_products(a, b, pairs, result.dtype)
    })
}

pub(super) fn ragged_dot(sums_rows: bool, [a, b, ends]: [&Array<'_>; 3], result: &ArrayType) -> Literal {
    let (groups, rows) = (ends.ty.shape[0], a.ty.shape[0]);
    let end = |group: usize| ends.integer(&[group]).clamp(0, rows as i128) as usize;
    let members = |group: usize| group.checked_sub(1).map_or(0, end)..end(group);
    build(result, |index| {
        let pairs: Vec<[Vec<usize>; 2]> = if sums_rows {
            members(index[0]).map(|row| [vec![row, index[1]], vec![row, index[2]]]).collect()
        } else {
            let own = (0..groups).find(|&group| members(group).contains(&index[0]));
            let terms = |group| (0..a.ty.shape[1]).map(move |k| [vec![index[0], k], vec![group, k, index[1]]]);
            own.into_iter().flat_map(terms).collect()
        };
        sum_of_products(a, b, pairs.into_iter(), result.dtype)
    })
}

fn sum_of_products<I: AsRef<[usize]>>(
    a: &Array<'_>,
    b: &Array<'_>,
    pairs: impl Iterator<Item = [I; 2]>,
    dtype: DType,
) -> u64 {
    if a.ty.dtype.is_float() || dtype.is_float() {
        return encode(dtype, pairs.fold(0.0, |sum, [i, j]| sum + a.float(i.as_ref()) * b.float(j.as_ref())));
    }
    let products = pairs.map(|[i, j]| (a.integer(i.as_ref()) as u64).wrapping_mul(b.integer(j.as_ref()) as u64));
    convert(DType::U64, dtype, products.fold(0, u64::wrapping_add))
}

/// The other routines have several right answers, or a definition that is a better test than a second algorithm.
pub(super) fn routine(routine: Routine, complex: bool, args: &[Array<'_>]) -> Result<Vec<Literal>> {
    match (routine, !complex && args[0].ty.dtype.is_float()) {
        (Routine::Cholesky { lower }, true) => Ok(vec![cholesky(lower, &args[0])]),
        (Routine::Lu, true) => Ok(lu(&args[0])),
        (Routine::TriangularSolve(solve), true) => Ok(vec![triangular_solve(solve, &args[0], &args[1])]),
        _ => Err(Error::Unsupported(format!("the interpreter cannot run this `{}`", routine.name()))),
    }
}

fn cholesky(lower: bool, a: &Array<'_>) -> Literal {
    let n = a.ty.shape[a.ty.rank() - 1];
    map_matrices(a.ty, !lower, |batch| {
        let mut l = vec![vec![0.0; n]; n];
        for i in 0..n {
            for j in 0..=i {
                let rest = (0..j).fold(entry(a, batch, i, j, !lower), |rest, k| rest - l[i][k] * l[j][k]);
                l[i][j] = match rest {
                    _ if j < i => rest / l[j][j],
                    pivot if pivot > 0.0 => pivot.sqrt(),
                    _ => f64::NAN,
                };
            }
        }
        l
    })
}

fn lu(a: &Array<'_>) -> Vec<Literal> {
    let (batch, &[m, n]) = a.ty.shape.split_last_chunk().expect("the verifier demands matrices");
    let (mut factors, mut pivots, mut permutations) = (Vec::new(), Vec::new(), Vec::new());
    for batch in indices(batch) {
        let row = |i| (0..n).map(|j| entry(a, &batch, i, j, false)).collect();
        let (mut rows, mut origins): (Vec<Vec<f64>>, Vec<u64>) = (0..m).map(|i| (row(i), i as u64)).unzip();
        for k in 0..m.min(n) {
            let pivot = (k..m).fold(k, |best, i| if rows[i][k].abs() > rows[best][k].abs() { i } else { best });
            rows.swap(k, pivot);
            origins.swap(k, pivot);
            pivots.push(pivot as u64);
            let top = rows[k].clone();
            for row in &mut rows[k + 1..] {
                row[k] /= if top[k] == 0.0 { 1.0 } else { top[k] };
                (k + 1..n).for_each(|j| row[j] -= row[k] * top[j]);
            }
        }
        factors.extend(rows.concat());
        permutations.extend(origins);
    }
    let [pivots, permutations] = [pivots, permutations].map(|rows| Literal::from_bits(DType::I32, rows));
    vec![Literal::from_floats(a.ty.dtype, factors), pivots, permutations]
}

/// Transposing both sides turns `x op(a) = b` into a solve from the left, so only that is written out.
fn triangular_solve(solve: TriangularSolve, a: &Array<'_>, b: &Array<'_>) -> Literal {
    let rank = a.ty.rank();
    let (n, columns) = (a.ty.shape[rank - 1], b.ty.shape[if solve.left { rank - 1 } else { rank - 2 }]);
    let transposed = solve.transpose == solve.left;
    let order: Vec<usize> = if solve.lower != transposed { (0..n).collect() } else { (0..n).rev().collect() };
    map_matrices(b.ty, !solve.left, |batch| {
        let m = |i, j| entry(a, batch, i, j, transposed);
        let mut x = vec![vec![0.0; columns]; n];
        for (step, &i) in order.iter().enumerate() {
            let solved = |c: usize| {
                let rest =
                    order[..step].iter().fold(entry(b, batch, i, c, !solve.left), |rest, &k| rest - m(i, k) * x[k][c]);
                if solve.unit_diagonal { rest } else { rest / m(i, i) }
            };
            x[i] = (0..columns).map(solved).collect();
        }
        x
    })
}

fn entry(matrices: &Array<'_>, batch: &[usize], row: usize, column: usize, transposed: bool) -> f64 {
    matrices.float(&[batch, &if transposed { [column, row] } else { [row, column] }].concat())
}

/// The array of type `ty` whose matrix at each batch index, or else its transpose, has the rows that `matrix` gives.
fn map_matrices(ty: &ArrayType, transposed: bool, matrix: impl Fn(&[usize]) -> Vec<Vec<f64>>) -> Literal {
    let (batch, inner) = ty.shape.split_at(ty.rank() - 2);
    let elements = indices(batch).flat_map(|batch| {
        let rows = matrix(&batch);
        indices(inner).map(move |at| if transposed { rows[at[1]][at[0]] } else { rows[at[0]][at[1]] })
    });
    Literal::from_floats(ty.dtype, elements)
}
