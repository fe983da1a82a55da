//! The libraries, and the problems that they take.

use serde::{Deserialize, Serialize};

use crate::{ArrayType, Convolution, DType, Matmul, MatmulOperand, Routine, SizedRoutine};

crate::named_enum! {
    #[derive(Serialize, Deserialize)]
    pub enum Library {
        Faer = "faer", Gemm = "GEMM", RustFft = "RustFFT",
        CuBlas = "cuBLAS", CuBlasLt = "cuBLASLt", CuDnn = "cuDNN", CuFft = "cuFFT", CuSolver = "cuSOLVER",
    }
}

impl Library {
    pub fn has(self, problem: &Problem) -> bool {
        match (self, problem) {
            (_, Problem::Routine(sized)) => self.has_routine(sized.routine),
            (Self::Gemm, _) => true,
            (_, Problem::Matmul(Matmul { arithmetic, .. }) | Problem::Convolution(Convolution { arithmetic, .. }))
                if arithmetic.operands == DType::I32 =>
            {
                false
            }
            (Self::CuBlasLt, Problem::Matmul(matmul)) if matmul.arithmetic.has_bytes() => {
                let Matmul { sizes, factors: [left, right], .. } = matmul;
                let is_aligned =
                    [sizes.terms, sizes.columns].iter().all(|size| size.is_multiple_of(MatmulOperand::ALIGNMENT));
                is_aligned && !left.transposed && right.transposed && !(matmul.bias || matmul.addend || matmul.gelu)
            }
            // In double precision a bias would be a second kernel.
            (Self::CuBlasLt, Problem::Matmul(matmul)) => !(matmul.bias && matmul.arithmetic.result == DType::F64),
            (Self::CuDnn, Problem::Convolution(Convolution { arithmetic, axes, outputs_last: false, .. })) => {
                arithmetic.operands == arithmetic.result && axes.len() <= 3 && axes.iter().all(|axis| axis.is_even())
            }
            _ => false,
        }
    }

    fn has_routine(self, routine: Routine) -> bool {
        use Routine::*;
        match self {
            Self::Faer => !matches!(routine, Fft { .. } | TridiagonalSolve { .. }),
            Self::RustFft => matches!(routine, Fft { .. }),
            Self::CuBlas => matches!(routine, TriangularSolve(_)),
            Self::Gemm | Self::CuBlasLt | Self::CuDnn => false,
            Self::CuFft => matches!(routine, Fft { rank: ..=3, .. }),
            Self::CuSolver => {
                matches!(routine, Cholesky { .. } | Lu | Qr | HouseholderProduct | Tridiagonal | Eigh | Svd { .. })
            }
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Call {
    pub library: Library,
    pub problem: Problem,
}

impl Call {
    /// Whether the library writes over its first operand, as cuFFT does on the way to real numbers.
    pub fn spoils_operand(&self) -> bool {
        let Problem::Routine(SizedRoutine { routine, .. }) = self.problem else { return false };
        self.library == Library::CuFft && matches!(routine, Routine::Fft { inverse: true, real: true, .. })
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Problem {
    Routine(SizedRoutine),
    Matmul(Matmul),
    Convolution(Convolution),
}

impl Problem {
    pub fn name(&self) -> &'static str {
        match self {
            Self::Routine(sized) => sized.routine.name(),
            Self::Matmul(_) => "matmul",
            Self::Convolution(_) => "convolution",
        }
    }

    /// About how many arithmetic operations it takes.
    pub fn operations(&self) -> usize {
        match self {
            Self::Routine(sized) => sized.operations(),
            Self::Matmul(matmul) => matmul.sizes.multiplications().saturating_mul(2),
            Self::Convolution(convolution) => convolution.sizes().multiplications().saturating_mul(2),
        }
    }

    /// The types of the operands and of the results. A library sees only bytes, so an array may have any other shape of
    /// as many elements. `None` if this is not a problem that a library could be given.
    pub fn signature(&self) -> Option<[Vec<ArrayType>; 2]> {
        match self {
            Self::Routine(sized) => sized.signature(),
            Self::Matmul(matmul) => matmul.signature(),
            Self::Convolution(convolution) => convolution.signature(),
        }
    }
}
