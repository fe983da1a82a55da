//! Brings arrays into the lanes of vectors, one in each, and back. The same scalar algorithm then runs on all at once.

use bytemuck::{cast_slice, cast_slice_mut};
use frit_simd::{Float, Instructions, Vector};

/// The vectors that arrays of a length need, in either buffer.
pub(crate) fn room<T: Float>(length: usize) -> usize {
    length.next_multiple_of(T::LANES)
}

/// Lanes without an array keep what `staging` has for them.
pub(crate) fn interleave<T: Float>(arrays: &[T], length: usize, staging: &mut [Vector], to: &mut [Vector]) {
    let (instructions, squares) = (Instructions::best(), length.div_ceil(T::LANES));
    for (line, array) in staging.chunks_exact_mut(squares).zip(arrays.chunks_exact(length)) {
        cast_slice_mut(line)[..length].copy_from_slice(array);
    }
    for at in 0..squares {
        instructions.transpose(T::LANES, (&staging[at..], squares), (&mut to[at * T::LANES..], 1));
    }
}

pub(crate) fn deinterleave<T: Float>(from: &[Vector], staging: &mut [Vector], length: usize, arrays: &mut [T]) {
    let (instructions, squares) = (Instructions::best(), length.div_ceil(T::LANES));
    for at in 0..squares {
        instructions.transpose(T::LANES, (&from[at * T::LANES..], 1), (&mut staging[at..], squares));
    }
    for (line, array) in staging.chunks_exact(squares).zip(arrays.chunks_exact_mut(length)) {
        array.copy_from_slice(&cast_slice(line)[..length]);
    }
}
