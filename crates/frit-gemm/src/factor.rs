//! Where the elements of a factor come from. A *line* is a row or a column, whichever is contiguous.

use std::ops::Range;

use frit_simd::Vector;
use frit_types::DType;

#[derive(Clone, Copy)]
pub struct Factor<'a> {
    pub source: &'a dyn Source,
    pub dtype: DType,
    /// Whether a line holds the terms of one sum. Otherwise it holds one term of each.
    pub along_terms: bool,
}

pub trait Source: Sync {
    /// The same part of some lines of a member of the batch, where it lies or else in `scratch`.
    fn lines<'a>(
        &'a self,
        member: usize,
        lines: Range<usize>,
        part: Range<usize>,
        scratch: &'a mut Vec<Vector>,
    ) -> Lines<'a>;
}

/// Any other bytes may lie between and after them.
#[derive(Clone, Copy)]
pub struct Lines<'a> {
    pub bytes: &'a [u8],
    /// In bytes.
    pub stride: usize,
    pub count: usize,
    /// In elements.
    pub length: usize,
}

impl Lines<'_> {
    /// At most `count` of them.
    pub fn from(self, first: usize, count: usize) -> Self {
        Self { bytes: &self.bytes[first * self.stride..], count: count.min(self.count - first), ..self }
    }
}

/// Matrices in memory. All sizes are in bytes.
pub struct Strided<'a> {
    pub bytes: &'a [u8],
    pub size: usize,
    pub member_stride: usize,
    pub line_stride: usize,
}

impl Source for Strided<'_> {
    fn lines(&self, member: usize, lines: Range<usize>, part: Range<usize>, _: &mut Vec<Vector>) -> Lines<'_> {
        let first = member * self.member_stride + lines.start * self.line_stride + part.start * self.size;
        Lines { bytes: &self.bytes[first..], stride: self.line_stride, count: lines.len(), length: part.len() }
    }
}
