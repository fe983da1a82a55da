//! Convolutions and their gradients in the form in which libraries take them.

use serde::{Deserialize, Serialize};

use crate::{Arithmetic, ArrayType, Dims, MatmulSizes};

crate::named_enum! {
    /// One of the three arrays of a convolution.
    #[derive(Serialize, Deserialize)]
    pub enum Role { Input = "input", Filter = "filter", Output = "output" }
}

/// A spatial dimension, with its length in each array. Output `i` and tap `k` of the filter meet at input
/// `i * stride + k * dilation - low`, which is a zero if there is no such input.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Axis {
    pub input: usize,
    pub filter: usize,
    pub output: usize,
    pub stride: usize,
    pub dilation: usize,
    pub low: i64,
}

impl Axis {
    pub const UNIT: Self = Self { input: 1, filter: 1, output: 1, stride: 1, dilation: 1, low: 0 };

    /// The padding after the input that the last output reaches. It is negative if inputs are left over.
    pub fn high(self) -> i64 {
        ((self.output - 1) * self.stride + (self.filter - 1) * self.dilation + 1) as i64 - self.low - self.input as i64
    }

    /// Whether it has just the outputs that there is room for with the padding `low` on both sides.
    pub fn is_even(self) -> bool {
        self.low >= 0 && (0..self.stride as i64).contains(&(self.low - self.high()))
    }

    pub fn length(self, role: Role) -> usize {
        [self.input, self.filter, self.output][role as usize]
    }
}

/// Computes one array from the other two, which are its operands in the order of [`Role`]. The input and the filter
/// that it computes are gradients, from that of the output.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Convolution {
    pub wanted: Role,
    pub arithmetic: Arithmetic,
    pub images: usize,
    pub groups: usize,
    /// The channels of one group.
    pub inputs: usize,
    pub outputs: usize,
    pub axes: Vec<Axis>,
    /// Whether the filter is `[space.., inputs, groups, outputs]`, and not `[groups, outputs, space.., inputs]`.
    pub outputs_last: bool,
}

impl Convolution {
    /// The arrays are dense, and have their channels last.
    pub fn shape(&self, role: Role) -> Dims {
        let (first, last): (&[usize], &[usize]) = match role {
            Role::Input => (&[self.images], &[self.groups, self.inputs]),
            Role::Filter if self.outputs_last => (&[], &[self.inputs, self.groups, self.outputs]),
            Role::Filter => (&[self.groups, self.outputs], &[self.inputs]),
            Role::Output => (&[self.images], &[self.groups, self.outputs]),
        };
        let space = self.axes.iter().map(|axis| axis.length(role));
        first.iter().copied().chain(space).chain(last.iter().copied()).collect()
    }

    /// The places in space of one image or filter.
    pub fn places(&self, role: Role) -> usize {
        self.axes.iter().map(|axis| axis.length(role)).product()
    }

    pub fn given(&self) -> impl Iterator<Item = Role> {
        Role::ALL.iter().copied().filter(|&role| role != self.wanted)
    }

    /// The matmul of the input's patches and the filter.
    pub fn sizes(&self) -> MatmulSizes {
        let (rows, terms) = (self.images * self.places(Role::Output), self.inputs * self.places(Role::Filter));
        MatmulSizes { batch: self.groups, rows, columns: self.outputs, terms }
    }

    pub(crate) fn signature(&self) -> Option<[Vec<ArrayType>; 2]> {
        let moves = |axis: &Axis| axis.input > 0 && axis.stride > 0 && axis.dilation > 0;
        let has_work = self.sizes().multiplications() > 0 && !self.axes.is_empty();
        let is_valid = self.arithmetic.is_valid() && has_work && self.axes.iter().all(moves);
        let operands = self.given().map(|role| ArrayType::new(self.arithmetic.operands, &self.shape(role))).collect();
        is_valid.then(|| [operands, vec![ArrayType::new(self.arithmetic.result, &self.shape(self.wanted))]])
    }
}
