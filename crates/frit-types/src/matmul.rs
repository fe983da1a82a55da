//! Matmuls in the form in which libraries take them.

use serde::{Deserialize, Serialize};

use crate::{ArrayType, DType};

/// The numbers of a matmul or a convolution. Sums are carried in at least `f32`, and rounded once.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Arithmetic {
    pub operands: DType,
    pub result: DType,
    /// Whether operands of `f32` may be rounded to TF32.
    pub tf32: bool,
}

impl Arithmetic {
    pub fn is_valid(self) -> bool {
        match self.operands {
            DType::F16 | DType::BF16 => !self.tf32 && [self.operands, DType::F32].contains(&self.result),
            DType::F32 => self.result == DType::F32,
            DType::F64 => !self.tf32 && self.result == DType::F64,
            _ => false,
        }
    }
}

/// Each member of the batch multiplies a matrix `[rows, terms]` by one `[terms, columns]`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct MatmulSizes {
    pub batch: usize,
    pub rows: usize,
    pub columns: usize,
    pub terms: usize,
}

impl MatmulSizes {
    pub fn multiplications(self) -> usize {
        [self.rows, self.columns, self.terms].into_iter().fold(self.batch, usize::saturating_mul)
    }

    pub fn shortest_side(self) -> usize {
        self.rows.min(self.columns).min(self.terms)
    }
}

/// Where a factor's matrices lie in their array, in elements. A *line* is a row, or a column if they are `transposed`,
/// and is contiguous.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct MatmulOperand {
    /// The size of the whole array.
    pub elements: usize,
    pub offset: usize,
    pub member_stride: usize,
    pub line_stride: usize,
    pub transposed: bool,
}

impl MatmulOperand {
    /// The bytes that an offset must be a multiple of, for a library to use its widest loads.
    pub const ALIGNMENT: usize = 16;
}

/// `gelu(left right + bias + addend)`, with the operands in that order, of which the last two are optional. The result
/// and the addend are dense arrays `[batch, rows, columns]`, and the bias is one row. All three have one type.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Matmul {
    pub arithmetic: Arithmetic,
    pub sizes: MatmulSizes,
    pub factors: [MatmulOperand; 2],
    pub bias: bool,
    pub addend: bool,
    /// Whether [`gelu`] is applied.
    pub gelu: bool,
}

impl Matmul {
    /// How many lines a matrix of the left (0) or the right factor has, and their length.
    pub fn lines(&self, side: usize) -> [usize; 2] {
        let MatmulSizes { rows, columns, terms, .. } = self.sizes;
        let [down, across] = [[rows, terms], [terms, columns]][side];
        if self.factors[side].transposed { [across, down] } else { [down, across] }
    }

    /// The elements from the first of a factor to its last.
    pub fn span(&self, side: usize) -> usize {
        let ([count, length], factor) = (self.lines(side), self.factors[side]);
        let last_member = (self.sizes.batch - 1).saturating_mul(factor.member_stride);
        last_member.saturating_add((count - 1).saturating_mul(factor.line_stride)).saturating_add(length)
    }

    pub(crate) fn signature(&self) -> Option<[Vec<ArrayType>; 2]> {
        let Self { arithmetic, sizes: MatmulSizes { batch, rows, columns, .. }, factors, .. } = *self;
        let fits = |side: usize| {
            let MatmulOperand { elements, offset, line_stride, .. } = factors[side];
            let is_aligned = offset.is_multiple_of(MatmulOperand::ALIGNMENT / arithmetic.operands.bytes());
            is_aligned && line_stride >= self.lines(side)[1] && offset.saturating_add(self.span(side)) <= elements
        };
        if !(arithmetic.is_valid() && self.sizes.multiplications() > 0 && fits(0) && fits(1)) {
            return None;
        }
        let result = ArrayType::new(arithmetic.result, &[batch, rows, columns]);
        let mut operands = factors.map(|factor| ArrayType::new(arithmetic.operands, &[factor.elements])).to_vec();
        operands.extend(self.bias.then(|| ArrayType::new(arithmetic.result, &[columns])));
        operands.extend(self.addend.then(|| result.clone()));
        Some([operands, vec![result]])
    }
}

/// GELU in its approximation by `tanh`, and the argument of that `tanh`.
pub fn gelu(x: f64) -> [f64; 2] {
    let argument = std::f64::consts::FRAC_2_PI.sqrt() * (x + 0.044715 * x * x * x);
    [x * (0.5 * (1.0 + argument.tanh())), argument]
}
