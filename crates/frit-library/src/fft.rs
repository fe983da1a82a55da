//! FFTs of the last dimensions of a row-major array, one dimension at a time.

use std::sync::Arc;

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use faer::MatMut;
use realfft::{ComplexToReal, RealFftPlanner, RealToComplex};
use rustfft::num_complex::Complex;
use rustfft::{Fft, FftDirection, FftNum, FftPlanner};

use crate::matmuls::bands;
use crate::number::Element;
use crate::threads::{Threads, share};

/// About this many points are worth a thread.
const POINTS_PER_PART: usize = 1 << 15;
/// So many neighbouring lines of an outer dimension are gathered at once, which uses whole cache lines.
const GATHERED: usize = 16;

/// A planned FFT, which is not normalised.
pub struct Transform(Precision);

enum Precision {
    Single(FftPlan<f32>),
    Double(FftPlan<f64>),
}

impl Transform {
    /// `signal` is the type of the forward FFT's operand, and `lengths` are its sizes, none of them zero. The
    /// spectrum of a real signal lacks the second half of its last dimension.
    pub fn new(signal: Element, lengths: &[usize], inverse: bool) -> Self {
        Self(match signal.part() {
            Element::F32 => Precision::Single(FftPlan::new(lengths, !signal.is_complex(), inverse)),
            _ => Precision::Double(FftPlan::new(lengths, !signal.is_complex(), inverse)),
        })
    }

    /// Transforms a batch. Both arrays are aligned for their numbers.
    pub fn run(&self, from: &[u8], to: &mut [u8], threads: Threads) {
        match &self.0 {
            Precision::Single(plan) => plan.run(from, to, threads),
            Precision::Double(plan) => plan.run(from, to, threads),
        }
    }
}

struct FftPlan<T> {
    last: Last<T>,
    /// For the other dimensions, the innermost first.
    outer: Vec<Arc<dyn Fft<T>>>,
}

enum Last<T> {
    Complex(Arc<dyn Fft<T>>),
    FromReal(Arc<dyn RealToComplex<T>>),
    ToReal(Arc<dyn ComplexToReal<T>>),
}

impl<T: FftNum + Pod> FftPlan<T> {
    fn new(lengths: &[usize], real: bool, inverse: bool) -> Self {
        let (&length, outer) = lengths.split_last().expect("a transform has a dimension");
        let direction = if inverse { FftDirection::Inverse } else { FftDirection::Forward };
        let mut planner = FftPlanner::new();
        let last = match (real, inverse) {
            (false, _) => Last::Complex(planner.plan_fft(length, direction)),
            (true, false) => Last::FromReal(RealFftPlanner::new().plan_fft_forward(length)),
            (true, true) => Last::ToReal(RealFftPlanner::new().plan_fft_inverse(length)),
        };
        Self { last, outer: outer.iter().rev().map(|&length| planner.plan_fft(length, direction)).collect() }
    }

    fn run(&self, from: &[u8], to: &mut [u8], threads: Threads) {
        match &self.last {
            Last::Complex(fft) => {
                lines(cast_slice(from), fft.len(), cast_slice_mut(to), fft.len(), threads, |from, to| {
                    to.copy_from_slice(from);
                    fft.process(to);
                });
                self.run_outer(cast_slice_mut(to), fft.len(), threads);
            }
            Last::FromReal(fft) => {
                let (length, half) = (fft.len(), fft.complex_len());
                lines(cast_slice(from), length, cast_slice_mut(to), half, threads, |from, to| {
                    let (mut line, mut scratch) = (fft.make_input_vec(), fft.make_scratch_vec());
                    for (from, to) in from.chunks(length).zip(to.chunks_mut(half)) {
                        line.copy_from_slice(from);
                        fft.process_with_scratch(&mut line, to, &mut scratch).expect("the sizes are the plan's");
                    }
                });
                self.run_outer(cast_slice_mut(to), half, threads);
            }
            Last::ToReal(fft) => {
                let (length, half) = (fft.len(), fft.complex_len());
                let mut spectrum = std::borrow::Cow::Borrowed(cast_slice(from));
                if !self.outer.is_empty() {
                    self.run_outer(spectrum.to_mut(), half, threads);
                }
                lines(&spectrum, half, cast_slice_mut(to), length, threads, |from, to| {
                    let (mut line, mut scratch) = (fft.make_input_vec(), fft.make_scratch_vec());
                    for (from, to) in from.chunks(half).zip(to.chunks_mut(length)) {
                        line.copy_from_slice(from);
                        line[0].im = T::zero();
                        line[if length.is_multiple_of(2) { half - 1 } else { 0 }].im = T::zero();
                        fft.process_with_scratch(&mut line, to, &mut scratch).expect("the sizes are the plan's");
                    }
                });
            }
        }
    }

    /// Transforms the outer dimensions in place. `inner` is the size of the last one.
    fn run_outer(&self, data: &mut [Complex<T>], mut inner: usize, threads: Threads) {
        for fft in &self.outer {
            let length = fft.len();
            let planes = data.chunks_mut(length * inner);
            let planes = planes.map(|plane| MatMut::from_row_major_slice_mut(plane, length, inner));
            let mut tiles = planes.flat_map(|plane| bands(plane, GATHERED)).map(|(_, tile)| tile);
            let per_part = POINTS_PER_PART.div_ceil(length * GATHERED.min(inner));
            let part = || Some(tiles.by_ref().take(per_part).collect::<Vec<_>>()).filter(|part| !part.is_empty());
            share(threads, std::iter::from_fn(part).collect(), |tiles| {
                let zero = Complex::new(T::zero(), T::zero());
                let mut gathered = vec![zero; length * GATHERED.min(inner)];
                let mut scratch = vec![zero; fft.get_inplace_scratch_len()];
                for mut tile in tiles {
                    let width = tile.ncols();
                    let gathered = &mut gathered[..length * width];
                    for (column, line) in tile.as_ref().col_iter().zip(gathered.chunks_exact_mut(length)) {
                        line.iter_mut().zip(column.iter()).for_each(|(to, &from)| *to = from);
                    }
                    fft.process_with_scratch(gathered, &mut scratch);
                    for (column, line) in tile.as_mut().col_iter_mut().zip(gathered.chunks_exact(length)) {
                        column.iter_mut().zip(line).for_each(|(to, &from)| *to = from);
                    }
                }
            });
            inner *= length;
        }
    }
}

/// Shares out runs of whole lines, which have the given lengths in the two arrays.
fn lines<From: Sync, To: Send>(
    from: &[From],
    from_length: usize,
    to: &mut [To],
    to_length: usize,
    threads: Threads,
    work: impl Fn(&[From], &mut [To]) + Sync,
) {
    let count = POINTS_PER_PART.div_ceil(from_length);
    let parts = from.chunks(count * from_length).zip(to.chunks_mut(count * to_length)).collect();
    share(threads, parts, |(from, to)| work(from, to));
}
