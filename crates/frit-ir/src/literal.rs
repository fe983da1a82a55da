//! The data of a constant.

use std::sync::Arc;

use frit_types::DType;

use crate::float;

/// Elements as they lie in memory. A single element stands for an array of any shape that is filled with it.
///
/// The elements of a type that is not native are read through [`Self::stored`].
#[derive(Clone, Debug, Eq, Hash)]
#[expect(clippy::derived_hash_with_manual_eq, reason = "the equality is the derived one, with a short cut")]
pub struct Literal {
    pub dtype: DType,
    pub bytes: Arc<[u8]>,
}

impl PartialEq for Literal {
    /// A constant may hold gigabytes, which its clones share.
    fn eq(&self, other: &Self) -> bool {
        self.dtype == other.dtype && (Arc::ptr_eq(&self.bytes, &other.bytes) || self.bytes == other.bytes)
    }
}

impl Literal {
    /// From the bit patterns of the elements; bits beyond an element's size are dropped, and missing ones are zero.
    pub fn from_bits(dtype: DType, elements: impl IntoIterator<Item = u64>) -> Self {
        let bytes =
            elements.into_iter().flat_map(|bits| u128::from(bits).to_le_bytes().into_iter().take(dtype.bytes()));
        Self { dtype, bytes: bytes.collect() }
    }

    /// From numbers, each rounded as `Convert` would.
    pub fn from_floats(dtype: DType, elements: impl IntoIterator<Item = f64>) -> Self {
        Self::from_bits(dtype, elements.into_iter().map(|x| float::encode(dtype, x)))
    }

    /// Stands for an array whose contents never matter, so that it need not be filled. It reads as a splat of zero.
    pub fn undefined(dtype: DType) -> Self {
        Self::from_bits(dtype, [])
    }

    /// The same bytes, as elements of a native type.
    pub fn stored(&self) -> Self {
        Self { dtype: self.dtype.stored(), bytes: self.bytes.clone() }
    }

    /// Whether nothing is stored, as is also the case for an empty array.
    pub fn is_undefined(&self) -> bool {
        self.bytes.is_empty()
    }

    /// The value of the element at a row-major position. Only 64-bit integers may be rounded.
    pub fn float(&self, position: usize) -> f64 {
        float::decode(self.dtype, self.bits(position))
    }

    /// The bits that every element has, if at most one is stored.
    pub fn splat(&self) -> Option<u64> {
        (self.bytes.len() <= self.dtype.bytes()).then(|| self.bits(0))
    }

    /// The bits of the element at a row-major position, zero-extended.
    pub fn bits(&self, position: usize) -> u64 {
        let size = self.dtype.bytes().min(self.bytes.len());
        let start = if self.bytes.len() == size { 0 } else { position * size };
        let mut bytes = [0; 8];
        bytes[..size].copy_from_slice(&self.bytes[start..start + size]);
        u64::from_le_bytes(bytes)
    }
}
