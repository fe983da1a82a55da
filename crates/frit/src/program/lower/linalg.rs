//! Products and solves.

use frit_ir::{DotDims, Indexing, OpKind, Precision};
use frit_types::{ArrayType, DType, Dims, Routine, TriangularSolve};

use super::{Ir, Lowering};
use crate::trace::Contraction;

impl Lowering {
    pub(super) fn dot(&mut self, product: &Contraction, x: &[Ir], ty: &ArrayType) -> Ir {
        let Contraction { operands: [left, right], result, is_fast } = product;
        let places = |labels: &[usize], among: &Dims| -> Dims {
            labels.iter().filter_map(|label| among.iter().position(|other| other == label)).collect()
        };
        let (batch, summed): (Vec<usize>, Vec<usize>) =
            left.iter().filter(|label| right.contains(label)).partition(|label| result.contains(label));
        let free = left.iter().chain(right).filter(|label| result.contains(label) && !batch.contains(label));
        let order: Dims = batch.iter().chain(free).copied().collect();
        let [batch, contracting] = [batch, summed].map(|labels| [left, right].map(|side| places(&labels, side)));
        let precision = if *is_fast { Precision::Default } else { Precision::Highest };
        let shape = places(&order, result).iter().map(|&dim| ty.shape[dim]).collect();
        let dot = self.op(
            OpKind::Dot(DotDims { batch, contracting, precision, repeatable: false }.into()),
            x,
            ArrayType { shape, ..*ty },
        );
        self.op(OpKind::Transpose { permutation: places(result, &order) }, &[dot], ty.clone())
    }

    /// By LU with partial pivoting.
    pub(super) fn solve(&mut self, a: Ir, b: Ir) -> Ir {
        let (ty, batch) = (self.ty(b), self.ty(b).rank() - 2);
        let rows = ArrayType::new(DType::I32, &ty.shape[..=batch]);
        let lu = OpKind::Routine { routine: Routine::Lu, complex: false };
        let factors = self.emit(lu, &[a], Vec::new(), &[self.ty(a), rows.clone(), rows.clone()]);
        let starts =
            self.op(OpKind::Reshape, &factors[2..], ArrayType::new(DType::I32, &[&rows.shape[..], &[1]].concat()));
        let whole_rows = Indexing {
            window_dims: [batch + 1][..].into(),
            collapsed: [batch][..].into(),
            index_map: [batch][..].into(),
            array_batch: (0..batch).collect(),
            index_batch: (0..batch).collect(),
        };
        let permuted = self.op(OpKind::Gather(whole_rows.into()), &[b, starts], ty.clone());
        let halfway = self.op(triangular(true, true), &[factors[0], permuted], ty.clone());
        self.op(triangular(false, false), &[factors[0], halfway], ty)
    }
}

pub(super) fn triangular(lower: bool, unit_diagonal: bool) -> OpKind {
    let solve = TriangularSolve { left: true, lower, unit_diagonal, ..TriangularSolve::default() };
    OpKind::Routine { routine: Routine::TriangularSolve(solve), complex: false }
}
