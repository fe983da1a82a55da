//! Matmuls in the form in which libraries take them.

use serde::{Deserialize, Serialize};

use crate::{ArrayType, DType};

/// The numbers of a matmul or a convolution. Sums are carried in `i32` or at least `f32`, and rounded once.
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
            DType::F8E4M3Fn | DType::F8E5M2 => {
                !self.tf32 && [DType::F16, DType::BF16, DType::F32].contains(&self.result)
            }
            DType::I8 | DType::I32 => !self.tf32 && self.result == DType::I32,
            DType::F32 => self.result == DType::F32,
            DType::F64 => !self.tf32 && self.result == DType::F64,
            _ => false,
        }
    }

    /// Tensor cores take such operands only with their terms side by side in memory.
    pub fn has_bytes(self) -> bool {
        self.operands.bytes() == 1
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

/// `gelu(left right scale + bias + addend)`, with the operands in that order, of which the last three are optional. The
/// result and the addend are dense arrays `[batch, rows, columns]`, and the bias is one row. All three have one type.
/// The scale is one `f32`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Matmul {
    pub arithmetic: Arithmetic,
    pub sizes: MatmulSizes,
    pub factors: [MatmulOperand; 2],
    /// The type of the right factor. It differs from the left's only between the two kinds of fp8.
    pub right: DType,
    pub scale: bool,
    pub bias: bool,
    pub addend: bool,
    /// Whether [`gelu`] is applied.
    pub gelu: bool,
}

impl Matmul {
    /// With nothing but the product.
    pub fn new(arithmetic: Arithmetic, sizes: MatmulSizes, factors: [MatmulOperand; 2]) -> Self {
        let right = arithmetic.operands;
        Self { arithmetic, sizes, factors, right, scale: false, bias: false, addend: false, gelu: false }
    }

    pub fn dtype(&self, side: usize) -> DType {
        [self.arithmetic.operands, self.right][side]
    }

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
        let is_fp8 = |side: usize| {
            self.dtype(side).is_narrow() && Arithmetic { operands: self.dtype(side), ..arithmetic }.is_valid()
        };
        let agree = self.right == arithmetic.operands && !self.scale || is_fp8(0) && is_fp8(1);
        if !(arithmetic.is_valid() && agree && self.sizes.multiplications() > 0 && fits(0) && fits(1)) {
            return None;
        }
        let result = ArrayType::new(arithmetic.result, &[batch, rows, columns]);
        let mut operands =
            factors.map(|factor| ArrayType::new(arithmetic.operands.stored(), &[factor.elements])).to_vec();
        operands.extend(self.scale.then(|| ArrayType::scalar(DType::F32)));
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
