//! Keeps the result of a depthwise convolution in the order of its input.
//!
//! A `Dot` has its batch first. If the batch is an array's channels, which lie last, then its lanes would read along one
//! dimension and write along another. Where the right factor is only a vector for each member, it is spread over the
//! left one's rows. Those are then part of the batch, which may have any order.

use frit_ir::{DotDims, Op, OpKind, Program};
use frit_types::{ArrayType, Dims};
use smallvec::smallvec;

use crate::fold::Placement;
use crate::rewrite::rewrite;
use crate::survey::{Types, any_op};

pub(crate) fn order_channels(program: Program) -> Program {
    if !any_op(&program.body, |op| kept_dims(&program.types, op).is_some()) {
        return program;
    }
    rewrite(&program, &|rewriter, op| {
        let ((dims, kept), ty) = (kept_dims(&program.types, op)?, &program.types[op.results[0]]);
        let (factors, b) = (rewriter.values(&op.operands), &mut rewriter.b);
        let (shape, mut places): (_, Placement) = (b.shape(factors[0]), smallvec![None; b.ty(factors[1]).rank()]);
        for pairs in [&dims.batch, &dims.contracting] {
            pairs[0].iter().zip(&pairs[1]).for_each(|(&left, &right)| places[right] = Some(left));
        }
        let spread = b.arrange(factors[1], &places, &shape);
        let contracting = [(); 2].map(|()| dims.contracting[0].clone());
        let ordered = DotDims { batch: [kept.clone(), kept.clone()], contracting, ..dims.clone() };
        let sizes: Dims = kept.iter().map(|&dim| shape[dim]).collect();
        let product = b.op(OpKind::Dot(Box::new(ordered)), &[factors[0], spread], ArrayType::new(ty.dtype, &sizes));
        let original = [&dims.batch[0][..], &dims.free(0, shape.len())].concat();
        let places: Placement = kept.iter().map(|dim| original.iter().position(|other| other == dim)).collect();
        Some(smallvec![b.arrange(product, &places, &ty.shape)])
    })
}

/// The dimensions that such a matmul keeps of its left factor, if the last long one is of the batch and others are not.
fn kept_dims<'p>(types: &Types, op: &'p Op) -> Option<(&'p DotDims, Dims)> {
    let OpKind::Dot(dims) = &op.kind else { return None };
    let [left, right] = [0, 1].map(|side| &types[op.operands[side]].shape);
    let kept: Dims = (0..left.len()).filter(|dim| !dims.contracting[0].contains(dim)).collect();
    let is_vector = dims.free(1, right.len()).iter().all(|&dim| right[dim] == 1);
    let has_rows = dims.free(0, left.len()).iter().any(|&dim| left[dim] > 1);
    let ends_in_batch = kept.iter().rfind(|&&dim| left[dim] > 1).is_some_and(|last| dims.batch[0].contains(last));
    (is_vector && has_rows && ends_in_batch && !dims.repeatable).then_some((dims, kept))
}
