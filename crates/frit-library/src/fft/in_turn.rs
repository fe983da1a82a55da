//! Transforms of one line after another, by rustfft.

use std::sync::Arc;

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use faer::MatMut;
use faer::reborrow::{Reborrow, ReborrowMut};
use realfft::{ComplexToReal, RealFftPlanner, RealToComplex};
use rustfft::num_complex::Complex;
use rustfft::{Fft, FftDirection, FftNum, FftPlanner};

/// So many neighbouring columns are gathered at once, which uses whole cache lines.
const GATHERED: usize = 16;

pub(super) enum InTurn<T> {
    Complex(Arc<dyn Fft<T>>),
    FromReal(Arc<dyn RealToComplex<T>>),
    ToReal(Arc<dyn ComplexToReal<T>>),
}

impl<T: FftNum + Pod> InTurn<T> {
    pub fn new(length: usize, real: bool, inverse: bool) -> Self {
        let direction = if inverse { FftDirection::Inverse } else { FftDirection::Forward };
        match (real, inverse) {
            (false, _) => Self::Complex(FftPlanner::new().plan_fft(length, direction)),
            (true, false) => Self::FromReal(RealFftPlanner::new().plan_fft_forward(length)),
            (true, true) => Self::ToReal(RealFftPlanner::new().plan_fft_inverse(length)),
        }
    }

    /// Transforms contiguous lines.
    pub fn rows(&self, from: &[T], to: &mut [T]) {
        match self {
            Self::Complex(fft) => {
                to.copy_from_slice(from);
                fft.process(cast_slice_mut(to));
            }
            Self::FromReal(fft) => {
                let (mut line, mut scratch) = (fft.make_input_vec(), fft.make_scratch_vec());
                for (from, to) in from.chunks(fft.len()).zip(cast_slice_mut(to).chunks_mut(fft.complex_len())) {
                    line.copy_from_slice(from);
                    fft.process_with_scratch(&mut line, to, &mut scratch).expect("the sizes are the plan's");
                }
            }
            Self::ToReal(fft) => {
                let (length, half) = (fft.len(), fft.complex_len());
                let (mut line, mut scratch) = (fft.make_input_vec(), fft.make_scratch_vec());
                for (from, to) in cast_slice(from).chunks(half).zip(to.chunks_mut(length)) {
                    line.copy_from_slice(from);
                    line[0].im = T::zero();
                    line[if length.is_multiple_of(2) { half - 1 } else { 0 }].im = T::zero();
                    fft.process_with_scratch(&mut line, to, &mut scratch).expect("the sizes are the plan's");
                }
            }
        }
    }

    /// Transforms the columns of some row-major matrices in place.
    pub fn columns(&self, bands: Vec<MatMut<Complex<T>>>) {
        let Self::Complex(fft) = self else { unreachable!("only the last dimension is real") };
        let (length, zero) = (fft.len(), Complex::new(T::zero(), T::zero()));
        let (mut gathered, mut scratch) = (Vec::new(), vec![zero; fft.get_inplace_scratch_len()]);
        for mut piece in super::regrouped(bands, GATHERED).flatten() {
            gathered.resize(length * piece.ncols(), zero);
            for (i, row) in piece.rb().row_iter().enumerate() {
                gathered[i..].iter_mut().step_by(length).zip(row.iter()).for_each(|(to, &from)| *to = from);
            }
            fft.process_with_scratch(&mut gathered, &mut scratch);
            for (i, row) in piece.rb_mut().row_iter_mut().enumerate() {
                row.iter_mut().zip(gathered[i..].iter().step_by(length)).for_each(|(to, &from)| *to = from);
            }
        }
    }
}
