//! Matmuls and convolutions in the host's memory, after Goto and van de Geijn, "Anatomy of high-performance matrix
//! multiplication".
//!
//! The result is cut into *tiles*, which threads take. A tile is summed one *block* of terms at a time. The right
//! factor's block is *packed* into the second-level cache, and the left's into the first, a *strip* of rows at a time.
//! Packing also converts: it makes *words*, each of which holds as many terms as the processor multiplies in one lane.
//! A microkernel multiplies a strip by one or two *panels*, which are the columns of a cache line. A convolution is a
//! matmul whose factor of patches is gathered as it is packed.
//!
//! The order of each sum depends on the sizes, the types and the processor, and never on the number of threads.

mod convolution;
mod epilogue;
mod factor;
mod microkernel;
mod pack;
mod patches;
mod product;
#[cfg(test)]
mod tests;
mod tile;
mod tiling;
mod word;

use frit_simd::Instructions;
use frit_types::{Convolution, Matmul};
use frit_workers::Threads;

use crate::epilogue::Epilogue;
use crate::factor::{Factor, Strided};
use crate::product::Product;

/// What does the work.
#[derive(Clone, Copy)]
pub struct Machine<'a> {
    instructions: Instructions,
    threads: Threads<'a>,
    cores: usize,
}

impl<'a> Machine<'a> {
    /// The tiles are cut to suit so many `cores`.
    pub fn new(threads: Threads<'a>, cores: usize) -> Self {
        Self { instructions: Instructions::best(), threads, cores }
    }

    /// The arrays are those of the problem's signature, and are aligned for their elements.
    pub fn multiply(self, matmul: &Matmul, args: &[&[u8]], result: &mut [u8]) {
        let arrays = [0, 1].map(|side| {
            let (layout, size) = (matmul.factors[side], matmul.dtype(side).bytes());
            let [member_stride, line_stride] = [layout.member_stride, layout.line_stride].map(|stride| stride * size);
            Strided { bytes: &args[side][layout.offset * size..], size, member_stride, line_stride }
        });
        let factors = [0, 1].map(|side| Factor {
            source: &arrays[side],
            dtype: matmul.dtype(side),
            along_terms: matmul.factors[side].transposed == (side == 1),
        });
        let epilogue = Epilogue::of(matmul, &args[2..]);
        Product { sizes: matmul.sizes, side_by_side: false, factors, epilogue }.compute(self, result);
    }

    /// Likewise.
    pub fn convolve(self, convolution: &Convolution, args: [&[u8]; 2], result: &mut [u8]) {
        convolution::compute(self, convolution, args, result);
    }
}
