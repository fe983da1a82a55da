//! Loops whose condition is a mask: an array with an element for each instance. See [`OpKind::While`].

use frit_ir::{Literal, Op, OpKind, Program, Region, Value};
use frit_types::{ArrayType, BinaryOp, DType};
use rustc_hash::FxHashSet;
use smallvec::smallvec;

use crate::graph::Types;

/// Makes every condition a scalar, by a reduction over the whole mask. Returns the results of those reductions. A
/// kernel may compute one over an instance's own part of the mask alone.
pub fn reduce_conditions(program: &mut Program) -> FxHashSet<Value> {
    let mut tests = FxHashSet::default();
    visit(&mut program.body, &mut program.types, &mut tests);
    tests
}

fn visit(region: &mut Region, types: &mut Types, tests: &mut FxHashSet<Value>) {
    for op in &mut region.ops {
        op.regions.iter_mut().for_each(|inner| visit(inner, types, tests));
        let Some(rank @ 1..) = op.mask().map(|carry| types[op.results[carry]].rank()) else { continue };
        let [none, left, right, either, any] = [(); 5].map(|()| types.push(ArrayType::scalar(DType::Bool)));
        let loc = op.loc;
        let new = |kind, operands, result, regions| Op { kind, operands, results: smallvec![result], regions, loc };
        let or = new(OpKind::Binary(BinaryOp::Or), smallvec![left, right], either, vec![]);
        let combiner = Region { params: smallvec![left, right], ops: vec![or], results: smallvec![either] };
        let condition = &mut op.regions[0];
        let mask = std::mem::replace(&mut condition.results[0], any);
        condition.ops.extend([
            new(OpKind::Constant(Literal::from_bits(DType::Bool, [0])), smallvec![], none, vec![]),
            new(OpKind::Reduce { dims: (0..rank).collect() }, smallvec![mask, none], any, vec![combiner]),
        ]);
        tests.insert(any);
    }
}
