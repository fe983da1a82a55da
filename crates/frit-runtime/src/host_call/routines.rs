//! Factorisations and transforms, one member of the batch at a time, or a few small ones.

use std::ops::Range;
use std::sync::OnceLock;

use frit_library::{Element, Matrix, Solve, Transform, batched};
use frit_types::{DType, Result, Routine, SizedRoutine, TriangularSolve};
use frit_workers::{Threads, share};

use crate::Watch;

/// Members are shared out in parts of about this many multiplications.
const PART_WORK: usize = 1 << 16;
/// From this many on, a member has use for all threads, unless its routine is iterative.
const WIDE_WORK: usize = 1 << 27;

pub struct Routines {
    problem: SizedRoutine,
    transform: OnceLock<Transform>,
}

impl Routines {
    pub fn new(problem: &SizedRoutine) -> Self {
        Self { problem: problem.clone(), transform: OnceLock::new() }
    }

    /// An interrupt takes effect between two members of the batch.
    pub fn solve(&self, args: &[&[u8]], results: &mut [&mut [u8]], threads: Threads, watch: Watch) -> Result<()> {
        let SizedRoutine { routine, sizes, .. } = &self.problem;
        if let Routine::Fft { inverse, .. } = *routine {
            let transform =
                self.transform.get_or_init(|| Transform::new(self.element(), self.problem.members(), sizes, inverse));
            transform.run(args[0], results[0], threads);
            return Ok(());
        }
        let (members, work) = (self.problem.members(), sizes[0] * sizes[1] * self.problem.order());
        let per_part = if work >= WIDE_WORK && !routine.is_iterative() { members } else { PART_WORK.div_ceil(work) };
        let lanes = self.lanes();
        let per_part = per_part.next_multiple_of(lanes.unwrap_or(1));
        let mut rest: Vec<&mut [u8]> = results.iter_mut().map(|result| &mut **result).collect();
        let parts = (0..members).step_by(per_part).map(|first| {
            let count = per_part.min(members - first);
            (first..first + count, take_share(&mut rest, count, members - first))
        });
        share(threads, parts.collect(), |(part, mut rest)| {
            let args_of = |own: Range<usize>| -> Vec<&[u8]> {
                args.iter()
                    .map(|all| &all[own.start * (all.len() / members)..own.end * (all.len() / members)])
                    .collect()
            };
            if lanes.is_some() && !watch.is_interrupted() {
                return self.solve_in_lanes(&args_of(part), &mut rest);
            }
            for member in part.clone().take_while(|_| !watch.is_interrupted()) {
                let args = args_of(member..member + 1);
                let mut results = take_share(&mut rest, 1, part.end - member);
                let status = results.pop_if(|_| self.problem.can_fail());
                let failed = !self.solve_one(&args, results, threads);
                status.into_iter().for_each(|status| status.copy_from_slice(&i32::from(failed).to_ne_bytes()));
            }
        });
        watch.check()
    }

    /// How many members are solved at once, if it is more than one.
    fn lanes(&self) -> Option<usize> {
        let SizedRoutine { routine, sizes, .. } = &self.problem;
        let (elements, order) = (sizes[0] * sizes[1], self.problem.order());
        let is_small = match routine {
            Routine::Cholesky { .. } | Routine::Lu => elements <= batched::MAX_FACTORED,
            Routine::TriangularSolve(_) => elements <= batched::MAX_SOLVED && order * order <= batched::MAX_FACTORED,
            _ => false,
        };
        batched::lanes(self.element(), self.problem.members()).filter(|_| is_small)
    }

    fn solve_in_lanes(&self, args: &[&[u8]], results: &mut [&mut [u8]]) {
        let (element, sizes, order) = (self.element(), &self.problem.sizes, self.problem.order());
        let last = Matrix { element, rows: sizes[0], columns: sizes[1], bytes: args[args.len() - 1] };
        match (self.problem.routine, results) {
            (Routine::Cholesky { .. }, [factors, failures]) => batched::cholesky(last, factors, failures),
            (Routine::Lu, [factors, pivots]) => batched::lu(last, factors, pivots),
            (Routine::TriangularSolve(how), [solutions]) => {
                let a = Matrix { element, rows: order, columns: order, bytes: args[0] };
                batched::triangular_solve(a, last, solve(how), solutions);
            }
            _ => unreachable!("it is not batched"),
        }
    }

    /// Whether it succeeded.
    fn solve_one(&self, args: &[&[u8]], results: Vec<&mut [u8]>, threads: Threads) -> bool {
        use frit_library::*;
        let (element, sizes) = (self.element(), &self.problem.sizes);
        let matrix = |arg: usize, rows, columns| Matrix { element, rows, columns, bytes: args[arg] };
        let (a, mut results) = (matrix(0, sizes[0], sizes[1]), results.into_iter());
        let mut next = || results.next().expect("the results are those of the problem");
        match self.problem.routine {
            Routine::Cholesky { .. } => return cholesky(a, next(), threads),
            Routine::Lu => lu(a, next(), next(), threads),
            Routine::TriangularSolve(how) => {
                let (how, order) = (solve(how), self.problem.order());
                triangular_solve(matrix(0, order, order), matrix(1, sizes[0], sizes[1]), how, next(), threads);
            }
            Routine::Qr => qr(a, next(), next(), threads),
            Routine::PivotedQr => pivoted_qr(a, next(), next(), next(), threads),
            Routine::HouseholderProduct => householder_product(a, matrix(1, sizes[2], 1), next(), threads),
            Routine::Hessenberg => hessenberg(a, next(), next(), threads),
            Routine::Tridiagonal => tridiagonal(a, next(), next(), threads),
            Routine::Eigh => return eigh(a, next(), next(), threads),
            Routine::Svd { vectors, .. } => return svd(a, next(), vectors.then(|| [next(), next()]), threads),
            Routine::Eig { left, right } => return eig(a, next(), [left, right].map(|on| on.then(&mut next)), threads),
            Routine::Schur => return schur(a, next(), next(), threads),
            Routine::TridiagonalSolve { .. } | Routine::Fft { .. } => unreachable!("it is no problem on matrices"),
        }
        true
    }

    fn element(&self) -> Element {
        match self.problem.dtype {
            DType::F32 => Element::F32,
            DType::F64 => Element::F64,
            DType::C64 => Element::C64,
            _ => Element::C128,
        }
    }
}

fn solve(TriangularSolve { left, lower, unit_diagonal, transpose, conjugate }: TriangularSolve) -> Solve {
    Solve { left, lower, unit_diagonal, transpose, conjugate }
}

/// Cuts the first `count` members off arrays that have `members`.
fn take_share<'a>(arrays: &mut [&'a mut [u8]], count: usize, members: usize) -> Vec<&'a mut [u8]> {
    let take = |array: &mut &'a mut [u8]| array.split_off_mut(..array.len() / members * count).unwrap_or_default();
    arrays.iter_mut().map(take).collect()
}
