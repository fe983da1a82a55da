//! Routines in the form in which libraries take them.

use serde::{Deserialize, Serialize};

use crate::{ArrayType, DType, Dims, Routine};

/// A [`Routine`] for a batch that is not empty, with the conventions of LAPACK and FFTW in the place of its own:
///
/// - Matrices are column-major, and indices count from one.
/// - `Cholesky` is of the lower triangle, and leaves the other undefined. `Lu` does not give the rows' origins. A
///   `TriangularSolve` conjugates only if it transposes. `Svd` takes no more columns than rows.
/// - An [iterative](Routine::is_iterative) routine is given only finite numbers.
/// - A routine that [can fail](Self::can_fail) has one more result: a *status* for each member of the batch. Unless
///   that is zero, the member's other results are undefined.
/// - No FFT is divided by the number of points. cuFFT is given only spectra that a real signal can have.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct SizedRoutine {
    pub routine: Routine,
    /// Of 32-bit or 64-bit floats, or complex numbers made of them. For an FFT it is the signal's.
    pub dtype: DType,
    pub batch: Dims,
    /// The lengths of a signal, or the rows and columns of the operand (in a solve, of the right-hand sides). A
    /// product of reflectors adds their number.
    pub sizes: Dims,
}

impl SizedRoutine {
    pub fn members(&self) -> usize {
        self.batch.iter().product()
    }

    /// The points of a signal, or the steps that a matrix takes.
    pub fn order(&self) -> usize {
        match self.routine {
            Routine::Fft { .. } => self.sizes.iter().product(),
            Routine::TriangularSolve(how) => self.sizes[usize::from(!how.left)],
            _ => self.sizes[0].min(self.sizes[1]),
        }
    }

    /// The leading term of the usual count of arithmetic operations, without its constant.
    pub fn operations(&self) -> usize {
        self.members()
            * match self.routine {
                Routine::Fft { .. } => self.order() * self.order().max(2).ilog2() as usize,
                _ => self.sizes[0] * self.sizes[1] * self.order(),
            }
    }

    /// Whether NVIDIA has a function for a whole batch that is faster than a call for each member. On an H200, it takes as
    /// long as a call for each 128 of the order, or for each 64 in a large `eigh`.
    pub fn is_batched(&self) -> bool {
        const ORDER_PER_CALL: usize = 128;
        /// Up to this order, its `eigh` has another algorithm, which is faster for one member too.
        const SMALL_EIGH: usize = 256;
        let (members, calls) = (self.members(), self.order() / ORDER_PER_CALL);
        i32::try_from(members).is_ok()
            && match self.routine {
                Routine::Cholesky { .. } | Routine::TriangularSolve(_) => members > calls.max(1),
                Routine::Eigh => self.order() <= SMALL_EIGH || members >= 2 * calls,
                _ => false,
            }
    }

    pub fn can_fail(&self) -> bool {
        self.routine.is_iterative() || matches!(self.routine, Routine::Cholesky { .. })
    }

    /// The types of the operands and of the results, as they are [stored](ArrayType::stored). `None` if this is not a
    /// problem that a library could be given.
    pub fn signature(&self) -> Option<[Vec<ArrayType>; 2]> {
        use Routine::*;
        let (dtype, complex) = (self.dtype, self.dtype.part().complex()?);
        let array = |dtype, shape: &[usize]| ArrayType::new(dtype, &[&self.batch[..], shape].concat()).stored();
        if self.batch.iter().chain(self.sizes.first()).any(|&size| size == 0) {
            return None;
        }
        if let Fft { inverse, real, .. } = self.routine {
            let mut kept = self.sizes.clone();
            *kept.last_mut()? = if real { self.sizes.last()? / 2 + 1 } else { *self.sizes.last()? };
            let (signal, spectrum) = (vec![array(dtype, &self.sizes)], vec![array(complex, &kept)]);
            return Some(if inverse { [spectrum, signal] } else { [signal, spectrum] });
        }
        let &[m, n] = self.sizes.first_chunk()?;
        let (k, matrix) = (self.order(), |rows, columns| array(dtype, &[columns, rows]));
        let (a, values) = (matrix(m, n), array(dtype.part(), &[k]));
        let operands = match self.routine {
            TriangularSolve(_) => vec![matrix(k, k), a.clone()],
            HouseholderProduct => vec![a.clone(), array(dtype, &[*self.sizes.get(2)?])],
            _ => vec![a.clone()],
        };
        let mut results = match self.routine {
            Cholesky { .. } | TriangularSolve(_) | HouseholderProduct => vec![a],
            Lu => vec![a, array(DType::I32, &[k])],
            Qr => vec![a, array(dtype, &[k])],
            PivotedQr => vec![a, array(dtype, &[k]), array(DType::I32, &[n])],
            Hessenberg | Tridiagonal => vec![a, array(dtype, &[m - 1])],
            Eigh => vec![a, values],
            Svd { vectors: false, .. } => vec![values],
            Svd { full, .. } => vec![values, matrix(m, if full { m } else { n }), matrix(n, n)],
            Eig { .. } => {
                [vec![array(complex, &[n])], vec![array(complex, &[n, n]); self.routine.results() - 1]].concat()
            }
            Schur => vec![a; 2],
            TridiagonalSolve { .. } | Fft { .. } => return None,
        };
        results.extend(self.can_fail().then(|| array(DType::I32, &[])));
        Some([operands, results])
    }
}
