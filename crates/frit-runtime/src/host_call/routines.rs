//! Factorisations and transforms, one member of the batch at a time.

use std::sync::OnceLock;

use frit_library::{Element, Threads, Transform};
use frit_types::{DType, Result, Routine, SizedRoutine, TriangularSolve};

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
            let transform = self.transform.get_or_init(|| Transform::new(self.element(), sizes, inverse));
            transform.run(args[0], results[0], threads);
            return Ok(());
        }
        let (members, work) = (self.problem.members(), sizes[0] * sizes[1] * self.problem.order());
        let per_part = if work >= WIDE_WORK && !routine.is_iterative() { members } else { PART_WORK.div_ceil(work) };
        let mut rest: Vec<&mut [u8]> = results.iter_mut().map(|result| &mut **result).collect();
        let parts = (0..members).step_by(per_part).map(|first| {
            let count = per_part.min(members - first);
            (first..first + count, take_share(&mut rest, count, members - first))
        });
        frit_library::share(threads, parts.collect(), |(part, mut rest)| {
            for member in part.clone().take_while(|_| !watch.is_interrupted()) {
                let own = |all: &'_ [u8]| member * (all.len() / members)..(member + 1) * (all.len() / members);
                let args: Vec<&[u8]> = args.iter().map(|all| &all[own(all)]).collect();
                let mut results = take_share(&mut rest, 1, part.end - member);
                let status = results.pop_if(|_| self.problem.can_fail());
                let failed = !self.solve_one(&args, results, threads);
                status.into_iter().for_each(|status| status.copy_from_slice(&i32::from(failed).to_ne_bytes()));
            }
        });
        watch.check()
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
            Routine::TriangularSolve(TriangularSolve { left, lower, unit_diagonal, transpose, conjugate }) => {
                let (how, order) = (Solve { left, lower, unit_diagonal, transpose, conjugate }, self.problem.order());
                triangular_solve(matrix(0, order, order), matrix(1, sizes[0], sizes[1]), how, next(), threads);
            }
            Routine::Qr => qr(a, next(), next(), threads),
            Routine::PivotedQr => pivoted_qr(a, next(), next(), next(), threads),
            Routine::HouseholderProduct => householder_product(a, matrix(1, sizes[2], 1), next(), threads),
            Routine::Hessenberg => hessenberg(a, next(), next(), threads),
            Routine::Tridiagonal => tridiagonal(a, next(), next(), threads),
            Routine::Eigh => return eigh(a, next(), next()),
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

/// Cuts the first `count` members off arrays that have `members`.
fn take_share<'a>(arrays: &mut [&'a mut [u8]], count: usize, members: usize) -> Vec<&'a mut [u8]> {
    let take = |array: &mut &'a mut [u8]| array.split_off_mut(..array.len() / members * count).unwrap_or_default();
    arrays.iter_mut().map(take).collect()
}
