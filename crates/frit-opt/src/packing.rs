//! Quantised weights: arrays whose elements share bytes, and the decoding of bytes where they are used.

use frit_ir::{Literal, Op, OpKind, Program, Region, Value, Values};
use frit_types::{ArrayType, BinaryOp, DType, Loc, UnaryOp};
use rustc_hash::FxHashMap;
use smallvec::smallvec;

use crate::hoist::{MATMUL_BYTES, is_view};
use crate::prune::prune;
use crate::survey::{Types, any_op};

/// The most ops that decode a weight. An 8-bit float takes about half as many.
const MAX_OPS: usize = 48;

/// Has a program take and give its arrays [packed](ArrayType::packed).
pub fn pack_signature(mut program: Program) -> Program {
    let Program { types, body, .. } = &mut program;
    let mut writer = Writer { types, ops: vec![] };
    body.params.iter_mut().for_each(|param| *param = writer.unpack(*param));
    writer.ops.append(&mut body.ops);
    body.results.iter_mut().for_each(|result| *result = writer.pack(*result));
    body.ops = writer.ops;
    program
}

struct Writer<'a> {
    types: &'a mut Types,
    ops: Vec<Op>,
}

impl Writer<'_> {
    fn op(&mut self, kind: OpKind, operands: &[Value], dtype: DType, shape: &[usize]) -> Value {
        let result = self.types.push(ArrayType::new(dtype, shape));
        self.ops.push(Op {
            kind,
            operands: operands.into(),
            results: smallvec![result],
            regions: vec![],
            loc: Loc::default(),
        });
        result
    }

    /// The packed type, and the shapes of all its fields: by bytes, and in one row.
    fn forms(&self, value: Value) -> Option<(ArrayType, ArrayType, Vec<usize>, [usize; 1])> {
        let ty = Some(self.types[value].clone()).filter(|ty| ty.dtype.per_byte() > 1)?;
        let (packed, count) = (ty.packed(), ty.dtype.per_byte());
        let (fields, row) = ([&packed.shape[..], &[count]].concat(), [packed.elements() * count]);
        Some((ty, packed, fields, row))
    }

    /// Defines a value from a new one, which it returns.
    fn unpack(&mut self, value: Value) -> Value {
        let Some((ty, packed, fields, row)) = self.forms(value) else { return value };
        let bytes = self.types.push(packed);
        let mut elements = self.op(OpKind::Bitcast, &[bytes], ty.dtype, &fields);
        if row[0] > ty.elements() {
            let all = self.op(OpKind::Reshape, &[elements], ty.dtype, &row);
            elements = self.op(
                OpKind::Slice { starts: smallvec![0], strides: smallvec![1] },
                &[all],
                ty.dtype,
                &[ty.elements()],
            );
        }
        self.ops.push(Op {
            kind: OpKind::Reshape,
            operands: smallvec![elements],
            results: smallvec![value],
            regions: vec![],
            loc: Loc::default(),
        });
        bytes
    }

    fn pack(&mut self, mut value: Value) -> Value {
        let Some((ty, packed, fields, row)) = self.forms(value) else { return value };
        if row[0] > ty.elements() {
            let flat = self.op(OpKind::Reshape, &[value], ty.dtype, &[ty.elements()]);
            let zero = self.op(OpKind::Constant(Literal::from_bits(ty.dtype, [0])), &[], ty.dtype, &[]);
            value = self.op(OpKind::Pad { low: smallvec![0], interior: smallvec![0] }, &[flat, zero], ty.dtype, &row);
        }
        let fields = self.op(OpKind::Reshape, &[value], ty.dtype, &fields);
        self.op(OpKind::Bitcast, &[fields], DType::U8, &packed.shape)
    }
}

/// Moves into each loop with matmuls the ops that make its large arrays from smaller ones of bytes. Each iteration then
/// reads the bytes, and decodes them in registers.
pub(crate) fn sink_decoding(mut program: Program) -> Program {
    if program.types.values().any(|ty| ty.dtype.bits() == 8 && 8 * ty.bytes() > MATMUL_BYTES) {
        Sinker { types: &mut program.types, cheap: FxHashMap::default() }.region(&mut program.body);
        prune(&mut program);
    }
    program
}

struct Sinker<'a> {
    types: &'a mut Types,
    /// The ops so far that cost next to nothing in registers.
    cheap: FxHashMap<Value, Op>,
}

impl Sinker<'_> {
    fn region(&mut self, region: &mut Region) {
        for op in &mut region.ops {
            if op.kind == OpKind::While && any_op(&op.regions[1], |inner| matches!(inner.kind, OpKind::Dot(_))) {
                self.sink_into(&mut op.regions[1]);
            }
            op.regions.iter_mut().for_each(|inner| self.region(inner));
            if is_cheap(&op.kind) {
                self.cheap.insert(op.results[0], op.clone());
            }
        }
    }

    fn sink_into(&mut self, body: &mut Region) {
        let (mut ops, mut copies) = (vec![], FxHashMap::default());
        body.walk_mut(&mut |op| {
            // Any other op might want it in memory.
            if is_cheap(&op.kind) || matches!(op.kind, OpKind::Dot(_) | OpKind::DynamicSlice | OpKind::Gather(_)) {
                for operand in op.operands.iter_mut() {
                    if self.is_decoded(*operand) {
                        *operand = self.copy(*operand, &mut copies, &mut ops);
                    }
                }
            }
        });
        body.ops.splice(..0, ops);
    }

    fn is_decoded(&self, value: Value) -> bool {
        let (size, mut seen, mut sources) = (self.types[value].bytes(), vec![value], vec![]);
        let mut next = 0;
        while let Some(&value) = seen.get(next).filter(|_| size > MATMUL_BYTES && next < MAX_OPS) {
            match self.cheap.get(&value) {
                Some(op) => {
                    seen.extend(op.operands.iter().filter(|operand| !seen.contains(operand)).collect::<Vec<_>>())
                }
                None => sources.push(&self.types[value]),
            }
            next += 1;
        }
        let is_of_bytes = sources
            .iter()
            .max_by_key(|ty| ty.bytes())
            .is_some_and(|ty| ty.dtype.bits() == 8 && ty.dtype != DType::Bool);
        next == seen.len() && is_of_bytes && sources.iter().map(|ty| ty.bytes()).sum::<usize>() < size
    }

    fn copy(&mut self, value: Value, copies: &mut FxHashMap<Value, Value>, ops: &mut Vec<Op>) -> Value {
        let Some(op) = self.cheap.get(&value).filter(|_| !copies.contains_key(&value)).cloned() else {
            return copies.get(&value).copied().unwrap_or(value);
        };
        let operands: Values = op.operands.iter().map(|&operand| self.copy(operand, copies, ops)).collect();
        let copy = self.types.push(self.types[value].clone());
        ops.push(Op { operands, results: smallvec![copy], ..op });
        copies.insert(value, copy);
        copy
    }
}

fn is_cheap(kind: &OpKind) -> bool {
    use BinaryOp::*;
    match kind {
        OpKind::Constant(literal) => literal.splat().is_some(),
        OpKind::Unary(op) => *op == UnaryOp::Negate,
        OpKind::Binary(op) => matches!(
            op,
            Add | Subtract | Multiply | And | Or | Xor | ShiftLeft | ShiftRightLogical | ShiftRightArithmetic
        ),
        _ => {
            is_view(kind) || matches!(kind, OpKind::Convert | OpKind::Bitcast | OpKind::Select | OpKind::Compare { .. })
        }
    }
}
