//! The Hermitian eigenvalue problem.

use faer::diag::Diag;
use faer::dyn_stack::{MemBuffer, MemStack};
use faer::linalg::evd::{ComputeEigenvectors, self_adjoint_evd, self_adjoint_evd_scratch};
use faer::{Mat, Par};

use crate::number::{Number, mirror, normalise};

/// The vectors and the values.
pub(crate) fn eigh<T: Number>(mut a: Mat<T>) -> Option<(Mat<T>, Vec<f64>)> {
    mirror(&mut a);
    let (n, scale) = (a.nrows(), normalise(&mut a)?);
    let (mut values, mut vectors) = (Diag::zeros(n), Mat::zeros(n, n));
    let room = self_adjoint_evd_scratch::<T>(n, ComputeEigenvectors::Yes, Par::Seq, Default::default());
    let mut scratch = MemBuffer::new(room);
    let stack = MemStack::new(&mut scratch);
    self_adjoint_evd(a.as_ref(), values.as_mut(), Some(vectors.as_mut()), Par::Seq, stack, Default::default()).ok()?;
    Some((vectors, values.column_vector().iter().map(|value| value.wide().re * scale).collect()))
}
