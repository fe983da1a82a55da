//! Frit's own linear algebra and FFTs.
//!
//! They serve small problems on every device, where the planner gives each to a thread or to a few, and problems of
//! any size where there is no library. So each is written once, for real and complex numbers and for any batch, and
//! the amount of IR is bounded: only tiny sizes are unrolled.

mod blocked;
mod fourier;
mod householder;
mod jacobi;
mod lu;
mod matrix;
mod notation;
mod partitioned;
mod triangular;
mod tridiagonal;

use std::cell::RefCell;

use frit_ir::{Value, Values};
use frit_types::{ArrayType, DType, Routine};

use self::householder::Qr;
use self::notation::Array;
use self::notation::Dim::Columns;
use crate::builder::Builder;
use crate::number::Number;

/// Expands a routine whose results have the given types, if Frit has a form of it. The first operand is not empty.
pub(super) fn expand(
    b: &mut Builder,
    routine: Routine,
    complex: bool,
    operands: &[Value],
    types: &[ArrayType],
    is_simd: bool,
) -> Option<Values> {
    let builder = RefCell::new(b);
    let operand = |k: usize| {
        let is_signal = matches!(routine, Routine::Fft { inverse: false, real: true, .. });
        let number = Number::unpack(&mut builder.borrow_mut(), operands[k], complex && !is_signal);
        let array = Array::new(&builder, number);
        // Sixteen bits are too few for running sums.
        if array.dtype() == DType::F64 { array } else { array.convert(DType::F32) }
    };
    let column = |k: usize| operand(k).reshape(&[&operand(k).shape()[..], &[1]].concat());
    let a = operand(0);
    let results: Vec<Array> = match routine {
        Routine::Cholesky { lower } => vec![triangular::cholesky(a, lower)],
        Routine::Lu => lu::lu(a).into(),
        Routine::TriangularSolve(how) => vec![triangular::solve(a, operand(1), how)],
        Routine::TridiagonalSolve { perturb: false } if !is_simd && partitioned::pays(column(1)) => {
            vec![partitioned::solve([0, 1, 2].map(column), operand(3))]
        }
        Routine::TridiagonalSolve { perturb } => vec![tridiagonal::solve([0, 1, 2].map(column), operand(3), perturb)],
        Routine::Qr | Routine::PivotedQr => {
            let Qr { packed, taus, origins } = householder::qr(a, routine == Routine::PivotedQr);
            vec![packed, taus, origins]
        }
        Routine::HouseholderProduct => vec![householder::product(a, column(1), a.len(Columns))],
        Routine::Hessenberg => householder::hessenberg(a).into(),
        Routine::Tridiagonal => householder::tridiagonal(a).into(),
        Routine::Eigh => jacobi::eigh(a).into(),
        Routine::Svd { full, .. } => jacobi::svd(a, full).into(),
        Routine::Fft { rank, inverse, real } => {
            vec![fourier::fft(a, rank, inverse, real, types[0].shape[a.dim(Columns)])]
        }
        Routine::Eig { .. } | Routine::Schur => return None,
    };
    // Results that were not asked for are dead, and pruned with all that only they need.
    let result = |(array, ty): (Array, &ArrayType)| {
        let array = array.convert(ty.dtype);
        array.build(|b| array.number.pack(b)).reshape(&ty.shape).number.re
    };
    Some(results.into_iter().zip(types).map(result).collect())
}
