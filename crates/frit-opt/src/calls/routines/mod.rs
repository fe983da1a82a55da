//! Hands routines to libraries.
//!
//! A library takes a [`SizedRoutine`], whose conventions are not a routine's. All that lies between the two is written
//! here as array ops, which fuse with their neighbours and are the same for every library.

mod cusolver;

use frit_ir::{OpKind, Program, Value, Values};
use frit_types::{
    ArrayType, BinaryOp, Call, DType, Dims, Direction, Library, Problem, Routine, SizedRoutine, TriangularSolve,
    UnaryOp,
};
use rustc_hash::FxHashMap;
use smallvec::smallvec;

use super::for_each_region;
use crate::Context;
use crate::builder::Builder;
use crate::number::Number;
use crate::rewrite::rewrite;
use crate::survey::any_op;

pub(crate) fn call_libraries(program: Program, context: &Context) -> Program {
    if !any_op(&program.body, |op| matches!(op.kind, OpKind::Routine { .. })) {
        return program;
    }
    let mut in_loops = FxHashMap::default();
    for_each_region(&program.body, false, &mut |region, in_loop| {
        in_loops.extend(region.ops.iter().filter_map(|op| Some((*op.results.first()?, in_loop))));
    });
    rewrite(program, &|rewriter, op| {
        let OpKind::Routine { routine, complex } = op.kind else { return None };
        let (operands, types) = (rewriter.values(&op.operands), rewriter.types(&op.results));
        let (problem, transposed) = pose(routine, complex, &rewriter.b.types(&operands), &types)?;
        let library = (context.choose_library)(&Problem::Routine(problem.clone()), *in_loops.get(&op.results[0])?)?;
        let mut caller = Caller { b: &mut rewriter.b, rows: problem.batch.len(), library, problem, transposed };
        let operands: Values = operands.iter().map(|&x| caller.b.convert(x, caller.problem.dtype.part())).collect();
        let results = match library {
            Library::CuSolver => caller.guarded(routine, &operands),
            _ => caller.routine(routine, &operands),
        };
        Some(results.into_iter().zip(&types).map(|(x, ty)| rewriter.b.convert(x, ty.dtype)).collect())
    })
}

/// The problem, and whether its matrices are the transposes of the routine's. Those are the same bytes, and so are
/// preferred wherever they serve.
fn pose(
    routine: Routine,
    complex: bool,
    operands: &[ArrayType],
    results: &[ArrayType],
) -> Option<(SizedRoutine, bool)> {
    let part = if operands[0].dtype == DType::F64 { DType::F64 } else { DType::F32 };
    let shape = |ty: &ArrayType, complex: bool| Dims::from(&ty.shape[..ty.rank() - usize::from(complex)]);
    let problem = |routine, complex, batch: &[usize], sizes: &[usize]| {
        let dtype = if complex { part.complex()? } else { part };
        Some(SizedRoutine { routine, dtype, batch: batch.into(), sizes: sizes.into() })
    };
    if let Routine::Fft { rank, inverse, real } = routine {
        let signal = shape(if inverse { &results[0] } else { &operands[0] }, !real);
        let (batch, lengths) = signal.split_at(signal.len() - rank);
        return Some((problem(routine, !real, batch, lengths)?, false));
    }
    let matrices = shape(&operands[usize::from(matches!(routine, Routine::TriangularSolve(_)))], complex);
    let (batch, &[m, n]) = matrices.split_last_chunk()?;
    let (routine, transposed) = match routine {
        Routine::TridiagonalSolve { .. } => return None,
        Routine::Cholesky { lower } => (Routine::Cholesky { lower: true }, !lower),
        Routine::TriangularSolve(how) => {
            let conjugate = how.conjugate && how.transpose && complex;
            let other = TriangularSolve { left: !how.left, lower: !how.lower, conjugate, ..how };
            // One row is also one column, for which libraries have a better way.
            if how.left && n == 1 && !conjugate {
                let by_column = TriangularSolve { left: true, transpose: !how.transpose, ..other };
                return Some((problem(Routine::TriangularSolve(by_column), complex, batch, &[m, 1])?, true));
            }
            (Routine::TriangularSolve(other), true)
        }
        _ => (routine, matches!(routine, Routine::Svd { .. }) && m <= n),
    };
    let mut sizes = if transposed { vec![n, m] } else { vec![m, n] };
    sizes.extend((routine == Routine::HouseholderProduct).then(|| operands[1].shape[batch.len()]));
    Some((problem(routine, complex, batch, &sizes)?, transposed))
}

struct Caller<'b> {
    b: &'b mut Builder,
    library: Library,
    problem: SizedRoutine,
    transposed: bool,
    /// The first dimension after the batch.
    rows: usize,
}

impl Caller<'_> {
    fn routine(&mut self, routine: Routine, operands: &[Value]) -> Values {
        use Routine::*;
        let a = operands[0];
        match routine {
            Fft { inverse, real, .. } => smallvec![self.transform(a, inverse, real)],
            TriangularSolve(how) => {
                let a = if how.conjugate && !how.transpose { self.conjugate(a) } else { a };
                let solutions = self.call(&[a, operands[1]])[0];
                smallvec![self.b.reshape(solutions, &self.b.shape(operands[1]))]
            }
            Cholesky { lower } => {
                let results = self.factor(operands, &[0]);
                let kept = self.triangle(results[0], if lower { Direction::Ge } else { Direction::Le });
                let factor = self.select_or(kept, results[0], 0.0);
                let succeeded = self.is_zero(results[1]);
                smallvec![self.select_or(succeeded, factor, f64::NAN)]
            }
            Lu => {
                let results = self.factor(operands, &[0]);
                let pivots = self.count_from_zero(results[1]);
                smallvec![results[0], pivots, self.origins(pivots)]
            }
            PivotedQr => {
                let results = self.factor(operands, &[0]);
                smallvec![results[0], results[1], self.count_from_zero(results[2])]
            }
            Qr | HouseholderProduct | Hessenberg | Tridiagonal => self.factor(operands, &[0]),
            Eigh => {
                let a = self.lower_half(a);
                self.iterate(a, &[0])
            }
            Svd { vectors: false, .. } => self.iterate(a, &[]),
            Svd { .. } => {
                let mut results = self.iterate(a, &[1, 2]);
                if self.transposed {
                    results.swap(1, 2);
                }
                results
            }
            Eig { .. } => self.iterate(a, &[1, 2][..routine.results() - 1]),
            Schur => self.iterate(a, &[0, 1]),
            TridiagonalSolve { .. } => unreachable!("no library has it"),
        }
    }

    fn call(&mut self, operands: &[Value]) -> Values {
        let [taken, results] = self.problem.signature().expect("the problem comes from a routine");
        let operands: Values = operands.iter().zip(taken).map(|(&x, ty)| self.b.reshape(x, &ty.shape)).collect();
        let call = Call { library: self.library, problem: Problem::Routine(self.problem.clone()) };
        self.b.emit(OpKind::Call(Box::new(call)), &operands, Vec::new(), &results)
    }

    /// Calls a routine whose first operand holds matrices, as do the results at `matrices`.
    fn factor(&mut self, operands: &[Value], matrices: &[usize]) -> Values {
        let mut operands = Values::from(operands);
        operands[0] = self.change_layout(operands[0]);
        let mut results = self.call(&operands);
        // cuSOLVER can pass over a NaN, and leave a factor that looks sound.
        if self.library == Library::CuSolver && !self.problem.routine.is_iterative() {
            let is_sound = self.reads_no_nan(operands[0]);
            results[0] = self.select_or(is_sound, results[0], f64::NAN);
        }
        matrices.iter().for_each(|&at| results[at] = self.change_layout(results[at]));
        results
    }

    /// For each of a problem's matrices, whose columns are the rows of `a`.
    fn reads_no_nan(&mut self, a: Value) -> Value {
        let mut is_harmless = self.b.compare(Direction::Eq, a, a);
        if matches!(self.problem.routine, Routine::Cholesky { .. } | Routine::Tridiagonal) {
            let is_unread = self.triangle(a, Direction::Gt);
            is_harmless = self.b.binary(BinaryOp::Or, is_harmless, is_unread);
        }
        self.everywhere(is_harmless)
    }

    /// Like [`Self::factor`]. A library may never come to an end with a matrix that is not finite, so it gets zeros.
    fn iterate(&mut self, a: Value, matrices: &[usize]) -> Values {
        let is_finite = self.b.unary(UnaryOp::IsFinite, a);
        let is_finite = self.everywhere(is_finite);
        let a = self.select_or(is_finite, a, 0.0);
        let mut results = self.factor(&[a], matrices);
        let converged = self.is_zero(results.pop().expect("there is a status"));
        let is_good = self.b.binary(BinaryOp::And, is_finite, converged);
        results.into_iter().map(|result| self.select_or(is_good, result, f64::NAN)).collect()
    }

    /// For each member of the batch, whether all its elements are true.
    fn everywhere(&mut self, each: Value) -> Value {
        let all = self.b.combiner(BinaryOp::And, DType::Bool);
        let (truth, dims) = (self.b.splat(ArrayType::scalar(DType::Bool), 1), self.rows..self.b.ty(each).rank());
        self.b.reduce(&[each], &[truth], &dims.collect::<Dims>(), all)[0]
    }

    fn transform(&mut self, x: Value, inverse: bool, real: bool) -> Value {
        let x = if inverse && real && self.library == Library::CuFft { self.symmetrise(x) } else { x };
        let result = self.call(&[x])[0];
        if !inverse {
            return result;
        }
        let factor = self.b.full_like(result, 1.0 / self.problem.order() as f64);
        self.b.binary(BinaryOp::Multiply, result, factor)
    }

    /// Takes from half a spectrum what would make its signal complex. That lies where the last frequency is its own
    /// opposite, and there each point becomes its mean with the conjugate of the opposite point.
    fn symmetrise(&mut self, spectrum: Value) -> Value {
        let (b, sizes) = (&mut *self.b, &self.problem.sizes);
        let (last, n) = (self.rows + sizes.len() - 1, sizes[sizes.len() - 1]);
        let spectrum = Number::unpack(b, spectrum, true);
        let shape = b.shape(spectrum.re);
        let frequency = b.iota(DType::I64, &shape, last);
        let own_opposites = [0].into_iter().chain(n.is_multiple_of(2).then_some(n / 2));
        let symmetric = own_opposites.fold(spectrum, |symmetric, own| {
            let edge = spectrum.map(|part| b.slice_along(part, last, own..own + 1));
            let half = b.full_like(edge.re, 0.5);
            let halved = edge.multiply(b, half.into());
            let mirrored = halved.map(|part| {
                (self.rows..last).fold(part, |x, dim| {
                    let [first, rest] = [0..1, 1..shape[dim]].map(|range| b.slice_along(x, dim, range));
                    let rest = b.reverse(rest, &[dim]);
                    b.concatenate(&[first, rest], dim)
                })
            });
            let opposite = mirrored.conjugate(b);
            let mean = halved.add(b, opposite).map(|part| b.broadcast(part, &Dims::from_iter(0..=last), &shape));
            let own = b.full_like(frequency, own as f64);
            let is_own = b.compare(Direction::Eq, frequency, own);
            Number::select(b, is_own, mean, symmetric)
        });
        symmetric.pack(b)
    }

    /// Undoing the exchanges, the last first, takes each row back to where it came from.
    fn origins(&mut self, pivots: Value) -> Value {
        let (dim, SizedRoutine { batch, sizes, .. }) = (self.rows, &self.problem);
        let (shape, steps) = ([&batch[..], &sizes[..1]].concat(), self.problem.order());
        let rows = self.b.iota(DType::I32, &shape, dim);
        self.b.repeat(steps, &[rows], |b, done, rows| {
            let last = b.full_like(done, steps as f64 - 1.0);
            let step = b.binary(BinaryOp::Subtract, last, done);
            let pivot = b.index_along(pivots, dim, step);
            let (step, pivot) = (b.broadcast(step, &[], &shape), b.broadcast(pivot, &Dims::from_iter(0..=dim), &shape));
            let [is_step, is_pivot] = [step, pivot].map(|row| b.compare(Direction::Eq, rows[0], row));
            let others = b.select(is_pivot, step, rows[0]);
            smallvec![b.select(is_step, pivot, others)]
        })[0]
    }

    /// From the routine's layout of matrices to the problem's, or back.
    fn change_layout(&mut self, a: Value) -> Value {
        let mut permutation: Dims = (0..self.b.ty(a).rank()).collect();
        if !self.transposed {
            permutation.swap(self.rows, self.rows + 1);
        }
        self.b.transpose(a, &permutation)
    }

    /// What is read of Hermitian matrices, and zeros.
    fn lower_half(&mut self, a: Value) -> Value {
        let a = Number::unpack(self.b, a, self.problem.dtype.is_complex());
        let mut keep = |part, direction| {
            let kept = self.triangle(part, direction);
            self.select_or(kept, part, 0.0)
        };
        Number { re: keep(a.re, Direction::Ge), im: a.im.map(|im| keep(im, Direction::Gt)) }.pack(self.b)
    }

    /// Compares each element's row with its column.
    fn triangle(&mut self, like: Value, direction: Direction) -> Value {
        let shape = self.b.shape(like);
        let [row, column] = [self.rows, self.rows + 1].map(|dim| self.b.iota(DType::I32, &shape, dim));
        self.b.compare(direction, row, column)
    }

    /// `kept` has the leading dimensions of `x`.
    fn select_or(&mut self, kept: Value, x: Value, otherwise: f64) -> Value {
        let (kept, otherwise) = (self.for_each_element(kept, x), self.b.full_like(x, otherwise));
        self.b.select(kept, x, otherwise)
    }

    /// Broadcasts an array that has the leading dimensions of another.
    fn for_each_element(&mut self, x: Value, like: Value) -> Value {
        self.b.broadcast(x, &Dims::from_iter(0..self.b.ty(x).rank()), &self.b.shape(like))
    }

    fn conjugate(&mut self, a: Value) -> Value {
        Number::unpack(self.b, a, self.problem.dtype.is_complex()).conjugate(self.b).pack(self.b)
    }

    fn is_zero(&mut self, status: Value) -> Value {
        let zero = self.b.full_like(status, 0.0);
        self.b.compare(Direction::Eq, status, zero)
    }

    fn count_from_zero(&mut self, indices: Value) -> Value {
        let one = self.b.full_like(indices, 1.0);
        self.b.binary(BinaryOp::Subtract, indices, one)
    }
}
