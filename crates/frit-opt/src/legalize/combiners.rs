//! Carries the totals of reductions and scans in `f32`, where their floats are narrower and their combiner rounds.
//!
//! A combiner of one op is widened wherever it is built (`fold/reductions.rs`). This is for all the others, such as
//! `logaddexp`, and comes before narrow floats have become bytes.

use frit_ir::{Op, OpKind, Program, Region, Value};
use frit_types::{BinaryOp, DType, Loc};
use rustc_hash::FxHashMap;
use smallvec::smallvec;

use crate::survey::{Types, simple_combiner};

pub(super) fn widen_combiners(program: &mut Program) {
    if program.types.values().any(|ty| is_short(ty.dtype)) {
        visit(&mut program.body, &mut program.types);
    }
}

fn is_short(dtype: DType) -> bool {
    dtype.is_float() && dtype.bits() < 32
}

fn visit(region: &mut Region, types: &mut Types) {
    for mut op in std::mem::take(&mut region.ops) {
        let is_wanted = matches!(op.kind, OpKind::Reduce { .. } | OpKind::ReduceWindow { .. } | OpKind::Scan { .. })
            && op.results.iter().any(|&result| is_short(types[result].dtype))
            && op.regions[0].rounds(types)
            && !matches!(simple_combiner(&op.regions[0]), Some(BinaryOp::Add | BinaryOp::Multiply));
        if !is_wanted {
            op.regions.iter_mut().for_each(|inner| visit(inner, types));
            region.ops.push(op);
            continue;
        }
        let (results, mut widener) = (op.results.clone(), Widener { types, loc: op.loc, wide: FxHashMap::default() });
        widener.op(op, &mut region.ops);
        results.into_iter().for_each(|result| widener.round(result, result, &mut region.ops));
    }
}

struct Widener<'a> {
    types: &'a mut Types,
    loc: Loc,
    /// The `f32` that takes the place of each short value that has been defined.
    wide: FxHashMap<Value, Value>,
}

impl Widener<'_> {
    fn op(&mut self, mut op: Op, ops: &mut Vec<Op>) {
        // These depend on the format, and so keep their types.
        if matches!(op.kind, OpKind::Constant(_) | OpKind::Bitcast | OpKind::Binary(BinaryOp::NextAfter)) {
            for operand in &mut op.operands {
                if self.wide.contains_key(operand) {
                    let rounded = self.types.push(self.types[*operand].clone());
                    self.round(std::mem::replace(operand, rounded), rounded, ops);
                }
            }
            return ops.push(op);
        }
        op.operands.iter_mut().for_each(|operand| *operand = self.read(*operand, ops));
        for region in &mut op.regions {
            region.params.iter_mut().for_each(|param| *param = self.define(*param));
            std::mem::take(&mut region.ops).into_iter().for_each(|op| self.op(op, &mut region.ops));
            region.results.iter_mut().for_each(|result| *result = self.read(*result, &mut region.ops));
        }
        op.results.iter_mut().for_each(|result| *result = self.define(*result));
        ops.push(op);
    }

    fn define(&mut self, value: Value) -> Value {
        if !is_short(self.types[value].dtype) {
            return value;
        }
        let wide = self.types.push(self.types[value].with_dtype(DType::F32));
        self.wide.insert(value, wide);
        wide
    }

    fn read(&mut self, value: Value, ops: &mut Vec<Op>) -> Value {
        match self.wide.get(&value) {
            Some(&wide) => wide,
            None if is_short(self.types[value].dtype) => {
                let wide = self.types.push(self.types[value].with_dtype(DType::F32));
                ops.push(self.conversion(value, wide));
                wide
            }
            None => value,
        }
    }

    /// Defines `rounded` from what has taken the place of `value`, if anything has.
    fn round(&self, value: Value, rounded: Value, ops: &mut Vec<Op>) {
        ops.extend(self.wide.get(&value).map(|&wide| self.conversion(wide, rounded)));
    }

    fn conversion(&self, from: Value, to: Value) -> Op {
        Op { kind: OpKind::Convert, operands: smallvec![from], results: smallvec![to], regions: vec![], loc: self.loc }
    }
}
