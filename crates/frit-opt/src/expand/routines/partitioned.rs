//! Long tridiagonal systems in parallel, by a structured QR factorisation.
//!
//! Two rows of the system are an *equation* between two pairs of unknowns, its *start* and its *end*, which is the next
//! one's start. A thread takes a run of equations, and eliminates the pairs between them by Givens rotations. That leaves
//! one equation for each run: a shorter system of the same form. Once that is solved, each thread substitutes back.
//!
//! Rotations make this backward stable for every matrix, which partial pivoting is not in this order of elimination.

use super::notation::Dim::{At, Columns, Rows};
use super::notation::{Array, Dim, iterate, leading, repeat};

/// The longest run. An H200 takes about as long for so many steps as for the two launches of another level.
const MAX_RUN: usize = 32;
/// Shorter systems are as fast in order, and so are more of them than this, which fill the device.
const MIN_ORDER: usize = 256;
const MAX_MEMBERS: usize = 4096;

/// The coefficients of the start and of the end, and the right-hand sides.
type Row<'b> = [Array<'b>; 5];
type Pair<'b> = [Array<'b>; 2];

pub(super) fn pays(diagonal: Array) -> bool {
    diagonal.len(Rows) >= MIN_ORDER && diagonal.resized(1, 1).iter().product::<usize>() <= MAX_MEMBERS
}

/// The diagonals are columns.
pub(super) fn solve<'b>([below, on, above]: [Array<'b>; 3], sides: Array<'b>) -> Array<'b> {
    let (n, rows) = (on.len(Rows), on.indices(Rows));
    let levels = (n.div_ceil(2) - 1).ilog(MAX_RUN) + 1;
    let run = (2..MAX_RUN).find(|run| 2 * run.pow(levels) >= n).unwrap_or(MAX_RUN);
    let count = run.pow(levels);

    // Rows of the identity fill the last runs.
    let [below, above] = [rows.gt(0).select(below, 0.0), rows.lt(n - 1).select(above, 0.0)];
    let halves = |x: Array<'b>, fill: f64| {
        let more = x.zeros(&x.shape_with(Rows, 2 * count - n)) + fill;
        let pairs = Array::concatenate(Rows, &[x, more]).reshape(&x.resized(count, 2 * x.len(Columns)));
        pairs.split(Columns, x.len(Columns))
    };
    let [below, on, above, sides] =
        [(below, 0.0), (on, 1.0), (above, 0.0), (sides, 0.0)].map(|(x, fill)| halves(x, fill));
    let zero = on[0].zeros(&on[0].shape());
    let equations = [[below[0], on[0], above[0], zero, sides[0]], [zero, below[1], on[1], above[1], sides[1]]];

    let (starts, last) = starts_and_end(equations, run);
    let pairs = Array::concatenate(Columns, &[starts[1], following(starts[0], last[0])]);
    pairs.reshape(&sides[0].shape_with(Rows, 2 * count)).part(Rows, 0..n)
}

/// Each row's successor.
fn following<'b>(x: Array<'b>, last: Array<'b>) -> Array<'b> {
    Array::concatenate(Rows, &[x.part(Rows, 1..x.len(Rows)), last])
}

/// The start of each equation, and the end of the last.
fn starts_and_end<'b>(equations: [Row<'b>; 2], run: usize) -> (Pair<'b>, Pair<'b>) {
    let count = equations[0][0].len(Rows);
    if count == 1 {
        // The first start and the last end each have one unknown, and one place beyond the matrix.
        let mut rows = equations.map(|[_, first, last, _, sides]| [first, last, sides]);
        rotate(&mut rows, 0, 1, 0);
        let [[pivot, coupling, upper], [_, last_pivot, lower]] = rows;
        let last = last_pivot.is_zero().spoil(lower / last_pivot);
        let (first, zero) = (pivot.is_zero().spoil((upper - coupling * last) / pivot), last.zeros(&last.shape()));
        return ([zero, first], [pivot.is_zero().spoil(last), zero]);
    }
    // The steps of a run come before the runs, so that neighbouring threads have neighbouring elements.
    let batch = equations[0][0].dim(Rows);
    let (steps, shape) =
        (At(batch), |x: Array, sizes: &[usize]| [&x.shape()[..batch], sizes, &[x.len(Columns)]].concat());
    let in_runs = |x: Array<'b>| x.reshape(&shape(x, &[count / run, run])).swap(steps, Rows);
    let (factor, reduced) = eliminate(equations.map(|row| row.map(in_runs)), steps);
    let (starts, last) = starts_and_end(reduced.map(|row| row.map(|x| x.reshape(&shape(x, &[count / run])))), run);
    let [starts, ends] = [starts, [0, 1].map(|k| following(starts[k], last[k]))]
        .map(|pair| pair.map(|x| x.reshape(&shape(x, &[1, count / run]))));
    let inner = substitute(&factor, starts, ends, steps);
    let all = |k: usize| Array::concatenate(steps, &[starts[k], inner[k]]).swap(steps, Rows);
    ([0, 1].map(|k| all(k).reshape(&shape(starts[k], &[count]))), last)
}

/// Gives two rows of the triangular factor for each step, and the equation that remains of each run. Such a row has the
/// coefficients of the pair that the step eliminates, and then a [`Row`] from the run's start to the step's end.
fn eliminate<'b>(equations: [Row<'b>; 2], steps: Dim) -> (Vec<Array<'b>>, [Row<'b>; 2]) {
    let count = equations[0][0].len(steps) - 1;
    let [first, later] = [0..1, 1..count + 1].map(|part| equations.map(|row| row.map(|x| x.part(steps, part.clone()))));
    let like = |k: usize| later[0][if k % 7 == 6 { 4 } else { 0 }];
    let mut carries = first.concat();
    carries.extend((0..14).map(|k| like(k).zeros(&like(k).shape())));
    let last = iterate(
        &carries,
        |step, _| step.lt(count),
        |step, carries| {
            let zero = carries[0].zeros(&carries[0].shape());
            let old = |row: &[Array<'b>]| [row[2], row[3], row[0], row[1], zero, zero, row[4]];
            let new = later
                .map(|row| row.map(|x| x.at(steps, step)))
                .map(|[a, b, c, d, sides]| [a, b, zero, zero, c, d, sides]);
            let mut rows = [old(&carries[..5]), old(&carries[5..10]), new[0], new[1]];
            // In this order, the first two of either column need nothing from each other.
            for (top, bottom, column) in [(0, 1, 0), (2, 3, 0), (0, 2, 0), (1, 3, 1), (1, 2, 1)] {
                rotate(&mut rows, top, bottom, column);
            }
            // Like LAPACK, a singular system gives NaN throughout.
            rows[2][6] = (rows[0][0].is_zero() | rows[1][1].is_zero()).spoil(rows[2][6]);
            let factor = rows[..2].concat().into_iter().zip(&carries[10..]).map(|(x, all)| all.update(steps, step, x));
            rows[2][2..].iter().chain(&rows[3][2..]).copied().chain(factor).collect()
        },
    );
    (last[10..].into(), [0, 5].map(|first| leading(&last[first..])))
}

/// The pairs between the equations of each run.
fn substitute<'b>(factor: &[Array<'b>], start: Pair<'b>, end: Pair<'b>, steps: Dim) -> Pair<'b> {
    let (count, blank) = (factor[6].len(steps), factor[6].zeros(&factor[6].shape()));
    let [.., first, second] = repeat(count, [end[0], end[1], blank, blank], |done, [c, d, first, second]| {
        let step = done.scalar(done.dtype(), count as f64 - 1.0) - done;
        let at = |k: usize| factor[k].at(steps, step);
        let rest = |row: usize| {
            at(row + 6) - at(row + 2) * start[0] - at(row + 3) * start[1] - at(row + 4) * c - at(row + 5) * d
        };
        let b = rest(7) / at(8);
        let a = (rest(0) - at(1) * b) / at(0);
        [a, b, first.update(steps, step, a), second.update(steps, step, b)]
    });
    [first, second]
}

/// Rotates two rows so that the `bottom` one has a zero in a column. Both have zeros before that.
fn rotate<const N: usize>(rows: &mut [[Array<'_>; N]], top: usize, bottom: usize, column: usize) {
    let [down, _] = rows[top][column].bound().max(rows[bottom][column].bound()).scales();
    let [a, b] = [top, bottom].map(|row| rows[row][column] * down);
    let square = a.squared() + b.squared();
    let norm = (!square.eq(0.0)).select(square, 1.0).sqrt();
    let (cosine, sine) = ((!square.eq(0.0)).select(a / norm, 1.0), b / norm);
    let [upper, lower] = rows.get_disjoint_mut([top, bottom]).expect("they are two of the rows");
    for (x, y) in upper.iter_mut().zip(lower).skip(column) {
        (*x, *y) = (cosine.conjugate() * *x + sine.conjugate() * *y, cosine * *y - sine * *x);
    }
}
