//! A stack of which a loop writes every layer and reads none starts as an undefined constant, so that nothing fills it.
//! So does a fresh array of a grid.

use frit_ir::{Literal, Op, OpKind, Program, Region, Value};
use rustc_hash::FxHashSet;
use smallvec::smallvec;

use super::steps::Counted;
use crate::prune::prune;
use crate::survey::{Survey, Types};

pub(crate) fn drop_fills(mut program: Program) -> Program {
    let (survey, mut stacks) = (Survey::of(&program), FxHashSet::default());
    program.body.walk(&mut |op| {
        if let OpKind::Grid { fresh, .. } = &op.kind {
            stacks.extend(fresh.iter().map(|&array| op.results[array]));
        }
        let Some(counted) = Counted::of(&survey, op) else { return };
        stacks.extend((0..op.results.len()).filter(|&carry| counted.overwrites(carry)).map(|carry| op.results[carry]));
    });
    if !stacks.is_empty() {
        undefine(&mut program.body, &mut program.types, &stacks);
        prune(&mut program);
    }
    program
}

/// Replaces the initial value of each carry whose result is one of `stacks`.
fn undefine(region: &mut Region, types: &mut Types, stacks: &FxHashSet<Value>) {
    for mut op in std::mem::take(&mut region.ops) {
        op.regions.iter_mut().for_each(|inner| undefine(inner, types, stacks));
        for (initial, &result) in op.operands.iter_mut().zip(&op.results).filter(|(_, result)| stacks.contains(result))
        {
            *initial = types.push(types[result].clone());
            let kind = OpKind::Constant(Literal::undefined(types[result].dtype));
            region.ops.push(Op {
                kind,
                operands: smallvec![],
                results: smallvec![*initial],
                regions: vec![],
                loc: op.loc,
            });
        }
        region.ops.push(op);
    }
}
