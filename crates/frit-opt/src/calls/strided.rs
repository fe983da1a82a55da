//! Views as a library can read them: an offset into a stored array, and a stride for each dimension.

use frit_ir::{OpKind, Value};
use frit_types::{Dims, strides};
use smallvec::smallvec;

use crate::survey::Survey;

#[derive(Clone)]
pub(super) struct Strided {
    pub source: Value,
    pub offset: usize,
    pub shape: Dims,
    pub strides: Dims,
}

impl Strided {
    /// Looks through as many views as strides can express.
    pub fn of(survey: &Survey, value: Value) -> Self {
        let shape = &survey.types[value].shape;
        let dense = || Self { source: value, offset: 0, shape: shape.clone(), strides: strides(shape) };
        Self::of_view(survey, value).unwrap_or_else(dense)
    }

    fn of_view(survey: &Survey, value: Value) -> Option<Self> {
        use OpKind::*;
        let op = survey.definition(value)?;
        if !matches!(op.kind, Reshape | Transpose { .. } | Slice { .. } | Broadcast { .. } | Windows(_)) {
            return None;
        }
        let (mut view, shape) = (Self::of(survey, op.operands[0]), &survey.types[value].shape);
        let before = view.strides.clone();
        match &op.kind {
            Transpose { permutation } => view.strides = permutation.iter().map(|&dim| before[dim]).collect(),
            Slice { starts, strides } => {
                view.offset += starts.iter().zip(&before).map(|(start, stride)| start * stride).sum::<usize>();
                view.strides = strides.iter().zip(&before).map(|(step, stride)| step * stride).collect();
            }
            Broadcast { dims } => {
                view.strides = smallvec![0; shape.len()];
                for from in (0..dims.len()).filter(|&from| view.shape[from] > 1) {
                    view.strides[dims[from]] = before[from];
                }
            }
            Windows(slides) => {
                for slide in slides {
                    view.strides[slide.dim] *= slide.stride;
                    view.strides.push(before[slide.dim] * slide.dilation);
                }
            }
            _ => return view.reshape(shape),
        }
        Some(Self { shape: shape.clone(), ..view })
    }

    /// The same elements in the same order, if strides can find them in that shape.
    pub fn reshape(&self, shape: &[usize]) -> Option<Self> {
        let mut runs = self.runs(&(0..self.shape.len()).collect::<Dims>());
        let mut strides: Dims = smallvec![0; shape.len()];
        for dim in (0..shape.len()).rev().filter(|&dim| shape[dim] > 1) {
            let (length, stride) = runs.pop().filter(|(length, _)| length.is_multiple_of(shape[dim]))?;
            strides[dim] = stride;
            runs.extend((length > shape[dim]).then_some((length / shape[dim], stride * shape[dim])));
        }
        Some(Self { shape: shape.into(), strides, ..*self })
    }

    /// The stride of some dimensions taken as one, if they have one.
    pub fn merged(&self, dims: &[usize]) -> Option<usize> {
        match self.runs(dims)[..] {
            [] => Some(0),
            [(_, stride)] => Some(stride),
            _ => None,
        }
    }

    /// The lengths and strides that some dimensions come to, once neighbours that continue each other are merged.
    fn runs(&self, dims: &[usize]) -> Vec<(usize, usize)> {
        let mut runs = Vec::new();
        for &dim in dims.iter().filter(|&&dim| self.shape[dim] > 1) {
            let (length, stride) = (self.shape[dim], self.strides[dim]);
            let outer = runs.pop_if(|(_, outer)| *outer == length * stride).map_or(1, |(length, _)| length);
            runs.push((outer * length, stride));
        }
        runs
    }
}
