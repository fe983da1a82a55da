//! Writes the ops that take the place of one that is split. The last gives the results.

use frit_ir::{DotDims, Literal, Op, OpKind, Region, Value, Values};
use frit_types::{ArrayType, BinaryOp, DType, Dims, Loc};
use rustc_hash::FxHashMap;
use smallvec::{SmallVec, smallvec};

use super::{Cut, TILE, reduction_cut, scan_cut};
use crate::graph::{Types, simple_combiner};
use crate::tiling::MAX_SIDE;

pub struct Writer<'a> {
    pub types: &'a mut Types,
    pub ops: Vec<Op>,
    pub loc: Loc,
}

impl Writer<'_> {
    pub fn reduce(&mut self, op: &Op, dims: &Dims, cut: Cut) {
        let mut dims = dims.clone();
        dims.sort_unstable();
        let dim = dims[cut.which];
        let (arrays, initial) = op.operands.split_at(op.results.len());
        let arrays: Values = arrays.iter().zip(initial).map(|(&a, &fill)| self.cut(a, dim, cut, fill)).collect();
        let partial = self.reduce_like(op, &arrays, dims[cut.which..].iter().map(|dim| dim + 1).collect());
        self.reduce_like(op, &partial, dims[..=cut.which].into());
    }

    pub fn stitch(&mut self, op: &Op, rows: usize) {
        let (OpKind::Reduce { dims }, (arrays, initial)) = (&op.kind, op.operands.split_at(op.results.len())) else {
            unreachable!("only a reduction is stitched");
        };
        let shape = self.types[arrays[0]].shape.clone();
        let last = shape.len() - 1;
        let cut = Cut { which: 0, pieces: shape[last - 1] / rows, length: rows };
        let pieces =
            |(&array, &fill): (&Value, &Value)| if rows > 1 { self.cut(array, last - 1, cut, fill) } else { array };
        let pieces: Values = arrays.iter().zip(initial).map(pieces).collect();
        let partial = self.reduce_like(op, &pieces, smallvec![last]);
        let dims: Dims = dims.iter().copied().filter(|&dim| dim != last).collect();
        match reduction_cut(&self.types[partial[0]].shape, &dims, false) {
            Some(cut) => {
                self.reduce(&Op { operands: [&partial[..], initial].concat().into(), ..op.clone() }, &dims, cut)
            }
            None => drop(self.reduce_like(op, &partial, dims)),
        }
    }

    /// Reduces other arrays with an op's combiner and initial values.
    fn reduce_like(&mut self, op: &Op, arrays: &[Value], dims: Dims) -> Values {
        let sizes = self.types[arrays[0]].shape.iter().enumerate().filter(|(dim, _)| !dims.contains(dim));
        let shape: Dims = sizes.map(|(_, &size)| size).collect();
        let results: Values =
            arrays.iter().map(|&array| self.types.push(ArrayType::new(self.types[array].dtype, &shape))).collect();
        let operands = [arrays, &op.operands[arrays.len()..]].concat().into();
        self.ops.push(Op { kind: OpKind::Reduce { dims }, operands, results: results.clone(), ..op.clone() });
        results
    }

    pub fn dot(&mut self, op: &Op, dims: &DotDims, cut: Cut) {
        let mut dims = dims.clone();
        let zero = self.zero(self.types[op.operands[0]].dtype);
        let operands = [0, 1].map(|side| {
            let dim = dims.contracting[side][cut.which];
            let moved = dims.batch[side].iter_mut().chain(&mut dims.contracting[side]);
            moved.filter(|d| **d >= dim).for_each(|d| *d += 1);
            dims.batch[side].insert(0, dim);
            self.cut(op.operands[side], dim, cut, zero)
        });
        let result = self.types[op.results[0]].clone();
        let dtype = if result.dtype.is_float() && result.dtype.bits() < 32 { DType::F32 } else { result.dtype };
        let mut shape = result.shape.clone();
        shape.insert(0, cut.pieces);
        let partial = self.push(OpKind::Dot(Box::new(dims)), &operands, dtype, &shape, vec![]);
        let (zero, add) = (self.zero(dtype), self.combiner(BinaryOp::Add, dtype));
        let sum = self.push(OpKind::Reduce { dims: smallvec![0] }, &[partial, zero], dtype, &result.shape, vec![add]);
        if dtype != result.dtype {
            self.push(OpKind::Convert, &[sum], result.dtype, &result.shape, vec![]);
        }
    }

    pub fn pad_matmul(&mut self, op: &Op) {
        let OpKind::Dot(dims) = &op.kind else { return };
        let (result, dtype) = (self.types[op.results[0]].clone(), self.types[op.operands[0]].dtype);
        let (mut shape, mut next) = (result.shape.clone(), dims.batch[0].len());
        let operands = [0, 1].map(|side| {
            let mut padded = self.types[op.operands[side]].shape.clone();
            let free = dims.free(side, padded.len());
            next += free.len();
            let has_tile = |size: usize| (TILE / 2..=MAX_SIDE).step_by(16).any(|tile| size.is_multiple_of(tile));
            let Some(&last) = free.last().filter(|&&last| padded[last] > MAX_SIDE && !has_tile(padded[last])) else {
                return op.operands[side];
            };
            padded[last] = padded[last].next_multiple_of(if padded[last] < 8 * TILE { TILE / 2 } else { TILE });
            shape[next - 1] = padded[last];
            let zero = self.zero(dtype);
            self.pad(op.operands[side], zero, last, 0, &padded)
        });
        if shape != result.shape {
            let matmul = self.push(op.kind.clone(), &operands, result.dtype, &shape, vec![]);
            let kind = OpKind::Pad { low: smallvec![0; shape.len()], interior: smallvec![0; shape.len()] };
            let zero = self.zero(result.dtype);
            self.ops.push(Op { kind, operands: smallvec![matmul, zero], ..op.clone() });
        }
    }

    /// Scans each piece, then the pieces' totals, and combines each piece with the total of those before it.
    pub fn scan(&mut self, op: &Op, array: Value, dim: usize, reverse: bool, cut: Cut) -> Value {
        let (ArrayType { dtype, shape }, initial) = (self.types[array].clone(), op.operands[1]);
        let pieces = self.cut(array, dim, cut, initial);
        let whole = self.types[pieces].shape.clone();
        let mut short = whole.clone();
        short.remove(dim + 1);

        let combiner = || op.regions.clone();
        let scan = |this: &mut Self| {
            this.push(OpKind::Scan { dim: dim + 1, reverse }, &[pieces, initial], dtype, &whole, combiner())
        };
        // A reduction needs a combiner that commutes, and is worth its work only if that is less than storing the scan.
        let within = simple_combiner(&op.regions[0]).is_none().then(|| scan(self));
        let totals = if let Some(within) = within {
            let (mut starts, mut ends): (Dims, _) = (smallvec![0; whole.len()], whole.clone());
            (starts[dim + 1], ends[dim + 1]) = (if reverse { 0 } else { cut.length - 1 }, 1);
            let last = self.push(
                OpKind::Slice { starts, strides: smallvec![1; whole.len()] },
                &[within],
                dtype,
                &ends,
                vec![],
            );
            self.push(OpKind::Reshape, &[last], dtype, &short, vec![])
        } else {
            self.push(OpKind::Reduce { dims: smallvec![dim + 1] }, &[pieces, initial], dtype, &short, combiner())
        };
        let running = match scan_cut(&short, dim) {
            Some(cut) => self.scan(op, totals, dim, reverse, cut),
            None => self.push(OpKind::Scan { dim, reverse }, &[totals, initial], dtype, &short, combiner()),
        };
        let before = self.pad(running, initial, dim, if reverse { -1 } else { 1 }, &short);
        let within = within.unwrap_or_else(|| scan(self));
        let dims = (0..whole.len()).filter(|&d| d != dim + 1).collect();
        let before = self.push(OpKind::Broadcast { dims }, &[before], dtype, &whole, vec![]);
        let result = self.apply(&op.regions[0], [before, within]);
        short[dim] = cut.pieces * cut.length;
        let result = self.push(OpKind::Reshape, &[result], dtype, &short, vec![]);
        if short == shape { result } else { self.pad(result, initial, dim, 0, &shape) }
    }

    /// Runs a combiner of elementwise ops and constants on each pair of elements.
    fn apply(&mut self, combiner: &Region, arrays: [Value; 2]) -> Value {
        let shape = self.types[arrays[0]].shape.clone();
        let mut lifted: FxHashMap<Value, Value> = combiner.params.iter().copied().zip(arrays).collect();
        let lift = |this: &mut Self, lifted: &FxHashMap<Value, Value>, scalar: Value| {
            let spread = || {
                this.push(OpKind::Broadcast { dims: smallvec![] }, &[scalar], this.types[scalar].dtype, &shape, vec![])
            };
            lifted.get(&scalar).copied().unwrap_or_else(spread)
        };
        for op in &combiner.ops {
            let operands: Values = op.operands.iter().map(|&operand| lift(self, &lifted, operand)).collect();
            let result = self.push(op.kind.clone(), &operands, self.types[op.results[0]].dtype, &shape, vec![]);
            lifted.insert(op.results[0], result);
        }
        lift(self, &lifted, combiner.results[0])
    }

    /// Replaces a dimension by two: the piece, and the place in it.
    fn cut(&mut self, array: Value, dim: usize, cut: Cut, fill: Value) -> Value {
        let ArrayType { dtype, mut shape } = self.types[array].clone();
        let padded = std::mem::replace(&mut shape[dim], cut.pieces * cut.length) != shape[dim];
        let array = if padded { self.pad(array, fill, dim, 0, &shape) } else { array };
        shape[dim] = cut.length;
        shape.insert(dim, cut.pieces);
        self.push(OpKind::Reshape, &[array], dtype, &shape, vec![])
    }

    fn pad(&mut self, array: Value, fill: Value, dim: usize, before: i64, shape: &[usize]) -> Value {
        let mut low: SmallVec<[i64; 4]> = smallvec![0; shape.len()];
        low[dim] = before;
        let kind = OpKind::Pad { low, interior: smallvec![0; shape.len()] };
        self.push(kind, &[array, fill], self.types[array].dtype, shape, vec![])
    }

    fn zero(&mut self, dtype: DType) -> Value {
        self.push(OpKind::Constant(Literal::from_bits(dtype, [0])), &[], dtype, &[], vec![])
    }

    fn combiner(&mut self, binary: BinaryOp, dtype: DType) -> Region {
        let [a, b, result] = [(); 3].map(|()| self.types.push(ArrayType::scalar(dtype)));
        let (params, results): (Values, Values) = (smallvec![a, b], smallvec![result]);
        let kind = OpKind::Binary(binary);
        let op = Op { kind, operands: params.clone(), results: results.clone(), regions: vec![], loc: self.loc };
        Region { params, ops: vec![op], results }
    }

    fn push(&mut self, kind: OpKind, operands: &[Value], dtype: DType, shape: &[usize], regions: Vec<Region>) -> Value {
        let result = self.types.push(ArrayType::new(dtype, shape));
        self.ops.push(Op { kind, operands: operands.into(), results: smallvec![result], regions, loc: self.loc });
        result
    }
}
