//! Two-pass forms of reductions, products and prefix scans that are long and have too few results to fill a device.
//!
//! The cuts depend on shapes alone, never on the device's size, so a sum has the same order on every run.
//!
//! Here too a large product is padded, if no tile would divide its rows or columns.

use frit_ir::{DotDims, Literal, Op, OpKind, Program, Region, Value, Values};
use frit_types::{ArrayType, BinaryOp, DType, Dims, Loc};
use smallvec::{SmallVec, smallvec};

use crate::access;
use crate::graph::{Graph, Splits, Types, simple_combiner};
use crate::tiling::{MAX_SIDE, Sizes};

/// About how many independent pieces a large device needs, if a thread takes each, and if a block does.
const THREAD_PIECES: usize = 1 << 17;
const BLOCK_PIECES: usize = 1 << 9;
/// The least length of such pieces.
const THREAD_LENGTH: usize = 32;
const BLOCK_LENGTH: usize = 4096;
/// The most pieces that the second pass combines for one result.
const MAX_PIECES: usize = 1024;
/// Less work than this takes about as long as the extra launch.
const MIN_WORK: usize = 1 << 16;
/// The side of a typical tile of a product, and about how many such tiles a large device needs.
const TILE: usize = 128;
const TILES: usize = 256;

/// The length of the pieces of a prefix scan.
const SCAN_LENGTH: usize = 1024;

/// A dimension cut into `pieces` of `length`, padded if they do not divide it.
#[derive(Clone, Copy)]
struct Cut {
    /// Among the op's reduced dimensions.
    which: usize,
    pieces: usize,
    length: usize,
}

pub fn find(program: &mut Program, has_tiles: bool) -> Splits {
    let mut splits = Splits::default();
    let (mut cuts, mut awkward) = (vec![], vec![]);
    let graph = Graph::new(program, &splits, Default::default());
    program.body.walk(&mut |op| {
        let sizes = Sizes::of(&graph, op).filter(|sizes| has_tiles && sizes.has_tiles());
        match sizes.map_or_else(|| choose(&graph, op), |sizes| product_cut(&graph, op, sizes)) {
            Some(cut) => cuts.push((op.clone(), cut)),
            None if sizes.is_some_and(Sizes::is_large) => awkward.push(op.clone()),
            None => {}
        }
    });
    for op in awkward {
        let mut writer = Writer { types: &mut program.types, ops: vec![], loc: op.loc };
        writer.pad_product(&op);
        splits.extend((!writer.ops.is_empty()).then_some((op.results[0], writer.ops)));
    }
    for (op, cut) in cuts {
        let mut writer = Writer { types: &mut program.types, ops: vec![], loc: op.loc };
        match &op.kind {
            OpKind::Reduce { dims } => writer.reduce(&op, dims, cut),
            OpKind::Dot(dims) => writer.dot(&op, dims, cut),
            &OpKind::Scan { dim, reverse } => drop(writer.scan(&op, op.operands[0], dim, reverse, cut)),
            _ => continue,
        }
        if let Some(last) = writer.ops.last_mut() {
            last.results = op.results.clone();
        }
        splits.insert(op.results[0], writer.ops);
    }
    splits
}

fn choose(graph: &Graph, op: &Op) -> Option<Cut> {
    let results = graph.elements(*op.results.first()?);
    let shape = graph.shape(*op.operands.first()?);
    let by_rows = match &op.kind {
        OpKind::Reduce { dims } => (0..shape.len()).rfind(|&dim| shape[dim] > 4).is_some_and(|dim| dims.contains(&dim)),
        OpKind::Dot(_) => results <= 16,
        OpKind::Scan { dim, .. } => return simple_combiner(&op.regions[0]).and_then(|_| scan_cut(shape, *dim)),
        _ => return None,
    };
    let reduced = access::reduced(graph, op);
    let length: usize = reduced.iter().product();
    let (wanted, least) = if by_rows { (BLOCK_PIECES, BLOCK_LENGTH) } else { (THREAD_PIECES, THREAD_LENGTH) };
    let pieces = (wanted / results.max(1)).min(length / least).min(MAX_PIECES);
    if pieces < 8 || results * length < MIN_WORK || !by_rows && length < 1024 {
        return None;
    }
    cut_among(&reduced, pieces)
}

fn product_cut(graph: &Graph, op: &Op, sizes: Sizes) -> Option<Cut> {
    let tiles = sizes.batch * sizes.rows.div_ceil(TILE) * sizes.columns.div_ceil(TILE);
    // A piece's sums are written and read again, which must be little beside reading its factors.
    let least = (4 * sizes.rows.min(sizes.columns)).clamp(TILE, 8 * TILE);
    let pieces = (TILES / tiles).min(sizes.terms / least);
    cut_among(&access::reduced(graph, op), pieces).filter(|_| pieces >= 3)
}

fn cut_among(reduced: &[usize], pieces: usize) -> Option<Cut> {
    let longest = (0..reduced.len()).max_by_key(|&which| reduced[which]).filter(|_| pieces > 0)?;
    let which = reduced.iter().position(|&size| size >= pieces).unwrap_or(longest);
    Some(cut(which, reduced[which], pieces))
}

fn scan_cut(shape: &[usize], dim: usize) -> Option<Cut> {
    let rows = shape.iter().product::<usize>() / shape[dim];
    (shape[dim] >= 8 * SCAN_LENGTH && rows < 2 * BLOCK_PIECES).then(|| cut(0, shape[dim], shape[dim] / SCAN_LENGTH))
}

/// About `pieces` pieces; a number that divides `size`, if one is near.
fn cut(which: usize, size: usize, pieces: usize) -> Cut {
    let pieces = pieces.min(size);
    let dividing = (pieces.div_ceil(2)..=2 * pieces)
        .filter(|&n| size.is_multiple_of(n))
        .min_by_key(|n| (size >= 64 * n && !size.is_multiple_of(8 * n), n.abs_diff(pieces)));
    let length = dividing.map_or(size.div_ceil(pieces).next_multiple_of(8), |pieces| size / pieces);
    Cut { which, pieces: size.div_ceil(length), length }
}

struct Writer<'a> {
    types: &'a mut Types,
    ops: Vec<Op>,
    loc: Loc,
}

impl Writer<'_> {
    fn reduce(&mut self, op: &Op, dims: &Dims, cut: Cut) {
        let mut dims = dims.clone();
        dims.sort_unstable();
        let dim = dims[cut.which];
        let (arrays, initial) = op.operands.split_at(op.results.len());
        let mut operands: Values = arrays.iter().zip(initial).map(|(&a, &fill)| self.cut(a, dim, cut, fill)).collect();
        let inner: Dims = dims.iter().map(|&d| if d < dim { d } else { d + 1 }).collect();
        let place = dim - cut.which;
        let mut shape = self.types[op.results[0]].shape.clone();
        shape.insert(place, cut.pieces);
        operands.extend_from_slice(initial);
        let mut partial: Values = (op.results.iter().map(|&result| self.types[result].dtype).collect::<Vec<_>>())
            .into_iter()
            .map(|dtype| self.types.push(ArrayType::new(dtype, &shape)))
            .collect();
        let (kind, regions) = (OpKind::Reduce { dims: inner }, op.regions.clone());
        self.ops.push(Op { kind, operands, results: partial.clone(), regions, loc: self.loc });
        partial.extend_from_slice(initial);
        self.ops.push(Op { kind: OpKind::Reduce { dims: smallvec![place] }, operands: partial, ..op.clone() });
    }

    fn dot(&mut self, op: &Op, dims: &DotDims, cut: Cut) {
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

    fn pad_product(&mut self, op: &Op) {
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
            let product = self.push(op.kind.clone(), &operands, result.dtype, &shape, vec![]);
            let kind = OpKind::Pad { low: smallvec![0; shape.len()], interior: smallvec![0; shape.len()] };
            let zero = self.zero(result.dtype);
            self.ops.push(Op { kind, operands: smallvec![product, zero], ..op.clone() });
        }
    }

    /// Scans each piece, then the pieces' totals, and combines each piece with the total of those before it.
    fn scan(&mut self, op: &Op, array: Value, dim: usize, reverse: bool, cut: Cut) -> Value {
        let (ArrayType { dtype, shape }, initial) = (self.types[array].clone(), op.operands[1]);
        let Some(binary) = simple_combiner(&op.regions[0]) else { return array };
        let pieces = self.cut(array, dim, cut, initial);
        let whole = self.types[pieces].shape.clone();
        let mut short = whole.clone();
        short.remove(dim + 1);

        let combiner = || op.regions.clone();
        let totals =
            self.push(OpKind::Reduce { dims: smallvec![dim + 1] }, &[pieces, initial], dtype, &short, combiner());
        let running = match scan_cut(&short, dim) {
            Some(cut) => self.scan(op, totals, dim, reverse, cut),
            None => self.push(OpKind::Scan { dim, reverse }, &[totals, initial], dtype, &short, combiner()),
        };
        let before = self.pad(running, initial, dim, if reverse { -1 } else { 1 }, &short);
        let within = self.push(OpKind::Scan { dim: dim + 1, reverse }, &[pieces, initial], dtype, &whole, combiner());
        let dims = (0..whole.len()).filter(|&d| d != dim + 1).collect();
        let before = self.push(OpKind::Broadcast { dims }, &[before], dtype, &whole, vec![]);
        let result = self.push(OpKind::Binary(binary), &[before, within], dtype, &whole, vec![]);
        short[dim] = cut.pieces * cut.length;
        let result = self.push(OpKind::Reshape, &[result], dtype, &short, vec![]);
        self.pad(result, initial, dim, 0, &shape)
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
