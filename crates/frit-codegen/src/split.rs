//! Two-pass forms of reductions, products, scatters and prefix scans that are long and have too few results to fill a device.
//!
//! The cuts depend on shapes alone, never on the device's size, so a sum has the same order on every run.
//!
//! A reduction over the rows of an array is *stitched* if the program also reduces or scans such an array along its rows.
//! Its first pass then takes so few rows at a time that it can share their kernel, and the array is gone through once.
//!
//! Here too a large product is padded, if no tile would divide its rows or columns.

use frit_ir::{DotDims, Indexing, Literal, Op, OpKind, Program, Region, Value, Values};
use frit_kernel::Atomic;
use frit_types::{ArrayType, BinaryOp, DType, Dims, Loc};
use rustc_hash::FxHashSet;
use smallvec::{SmallVec, smallvec};

use crate::access::{self, Update};
use crate::graph::{Graph, Splits, Types, is_view, simple_combiner};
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

/// The fewest elements worth stitching, the lengths of their rows, and the most that one piece has.
const MIN_STITCHED: usize = 1 << 19;
const STITCHED_ROWS: std::ops::RangeInclusive<usize> = 32..=4096;
const STITCHED_PIECE: usize = 1 << 13;

/// The most bytes in a table that a scatter's pieces each have a copy of.
const MAX_TABLE: usize = 32 << 10;

/// The most ops that wait to be needed. They keep their operands alive.
const MAX_WAITING: usize = 32;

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

pub fn find(program: &mut Program, has_tiles: bool, is_deterministic: bool) -> Splits {
    let mut splits = Splits::default();
    let (mut cuts, mut awkward, mut stitched, mut by_rows) = (vec![], vec![], vec![], FxHashSet::default());
    let mut graph = Graph::new(program, &splits, Default::default());
    graph.is_deterministic = is_deterministic;
    program.body.walk(&mut |op| by_rows.extend(runs_along_rows(&graph, op)));
    program.body.walk(&mut |op| {
        if let Some(rows) = stitched_rows(&graph, op, &by_rows) {
            return stitched.push((op.clone(), rows));
        }
        let sizes = Sizes::of(&graph, op).filter(|sizes| has_tiles && sizes.has_tiles());
        match sizes.map_or_else(|| choose(&graph, op), |sizes| product_cut(&graph, op, sizes)) {
            Some(cut) => cuts.push((op.clone(), cut)),
            None if sizes.is_some_and(Sizes::is_large) => awkward.push(op.clone()),
            None => {}
        }
    });
    let mut replace = |op: &Op, write: &dyn Fn(&mut Writer)| {
        let mut writer = Writer { types: &mut program.types, ops: vec![], loc: op.loc };
        write(&mut writer);
        if let Some(last) = writer.ops.last_mut() {
            last.results = op.results.clone();
            splits.ops.insert(op.results[0], writer.ops);
        }
    };
    awkward.iter().for_each(|op| replace(op, &|writer| writer.pad_product(op)));
    stitched.iter().for_each(|(op, rows)| replace(op, &|writer| writer.stitch(op, *rows)));
    for (op, cut) in &cuts {
        replace(op, &|writer| match &op.kind {
            OpKind::Reduce { dims } => writer.reduce(op, dims, *cut),
            OpKind::Dot(dims) => writer.dot(op, dims, *cut),
            OpKind::Scatter { indexing, .. } => writer.scatter(op, indexing, *cut),
            &OpKind::Scan { dim, reverse } => drop(writer.scan(op, op.operands[0], dim, reverse, *cut)),
            _ => {}
        });
    }
    let first_pass = |(op, _): &(Op, usize)| {
        let first = splits.ops[&op.results[0]].iter().find(|op| !op.regions.is_empty())?;
        Some((first.results[0], program.types[op.operands[0]].shape.clone()))
    };
    Splits { stitched: stitched.iter().filter_map(first_pass).collect(), ..splits }
}

/// The ops of a region that the host runs, with those that are split replaced. A split reduction, and the small values that
/// follow from it, wait until something needs them: a kernel can take in only work that nothing before it depends on.
pub fn expanded<'p>(graph: &'p Graph<'p>, region: &'p Region) -> Vec<&'p Op> {
    let (mut ops, mut waiting, mut awaited) = (vec![], Vec::<&Op>::new(), FxHashSet::<Value>::default());
    for op in &region.ops {
        let split = op.results.first().and_then(|first| graph.splits.ops.get(first));
        let mut depends = false;
        op.for_each_use(&mut |value| depends |= awaited.contains(&value));
        let is_small = (op.kind.is_elementwise() || is_view(&op.kind)) && graph.elements(op.results[0]) < MIN_WORK;
        let is_fence = !matches!(op.kind, OpKind::Reduce { .. } | OpKind::Scan { .. }) && !op.regions.is_empty()
            || matches!(
                op.kind,
                OpKind::Call(_) | OpKind::Barrier | OpKind::Callback { .. } | OpKind::DynamicUpdateSlice
            );
        if is_fence || depends && !is_small || waiting.len() > MAX_WAITING {
            ops.append(&mut waiting);
            (awaited, depends) = (FxHashSet::default(), false);
        }
        let waits = depends || split.is_some() && matches!(op.kind, OpKind::Reduce { .. });
        if waits { &mut waiting } else { &mut ops }.extend(split.map_or(std::slice::from_ref(op), |ops| ops));
        awaited.extend(op.results.iter().filter(|_| waits));
    }
    ops.append(&mut waiting);
    ops
}

/// The shape of the array, if an op reduces or scans only its last dimension.
fn runs_along_rows<'p>(graph: &Graph<'p>, op: &Op) -> Option<&'p [usize]> {
    let dims = match &op.kind {
        OpKind::Reduce { dims } => &dims[..],
        OpKind::Scan { dim, .. } => std::slice::from_ref(dim),
        _ => return None,
    };
    Some(graph.shape(op.operands[0])).filter(|shape| dims == [shape.len().wrapping_sub(1)])
}

/// How many rows a piece takes, if a reduction is stitched. It is one if the rows themselves are reduced too.
fn stitched_rows(graph: &Graph, op: &Op, by_rows: &FxHashSet<&[usize]>) -> Option<usize> {
    let OpKind::Reduce { dims } = &op.kind else { return None };
    let shape @ [.., rows, length] = graph.shape(op.operands[0]) else { return None };
    let is_large = graph.elements(op.operands[0]) >= MIN_STITCHED && STITCHED_ROWS.contains(length);
    if !is_large || !by_rows.contains(shape) || !dims.contains(&(shape.len() - 2)) || choose(graph, op).is_none() {
        return None;
    }
    let fits = |&count: &usize| rows.is_multiple_of(count) && count * length <= STITCHED_PIECE;
    if dims.contains(&(shape.len() - 1)) { Some(1) } else { [32, 16, 8].into_iter().find(fits) }
}

fn choose(graph: &Graph, op: &Op) -> Option<Cut> {
    let (results, shape) = (graph.elements(*op.results.first()?), graph.shape(*op.operands.first()?));
    match &op.kind {
        OpKind::Reduce { dims } => reduction_cut(shape, dims),
        OpKind::Dot(_) => {
            let terms = access::reduced(graph, op);
            cut_among(&terms, sum_pieces(results, terms.iter().product(), results <= 16)?)
        }
        OpKind::Scatter { indexing, .. } => scatter_cut(graph, op, indexing),
        OpKind::Scan { dim, .. } => simple_combiner(&op.regions[0]).and_then(|_| scan_cut(shape, *dim)),
        _ => None,
    }
}

fn reduction_cut(shape: &[usize], dims: &[usize]) -> Option<Cut> {
    let sizes =
        |is_reduced: bool| (0..shape.len()).filter(move |dim| dims.contains(dim) == is_reduced).map(|dim| shape[dim]);
    let by_rows = (0..shape.len()).rfind(|&dim| shape[dim] > 4).is_some_and(|dim| dims.contains(&dim));
    let mut pieces = sum_pieces(sizes(false).product(), sizes(true).product(), by_rows)?;
    // The first pass leaves alone the dimensions before the one that is cut, so they are pieces too.
    for (which, size) in sizes(true).enumerate() {
        if size >= pieces {
            return Some(cut(which, size, pieces));
        }
        pieces = pieces.div_ceil(size);
    }
    None
}

fn sum_pieces(results: usize, length: usize, by_rows: bool) -> Option<usize> {
    let (wanted, least) = if by_rows { (BLOCK_PIECES, BLOCK_LENGTH) } else { (THREAD_PIECES, THREAD_LENGTH) };
    let pieces = (wanted / results.max(1)).min(length / least).min(MAX_PIECES);
    (pieces >= 8 && results * length >= MIN_WORK && (by_rows || length >= 1024)).then_some(pieces)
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

/// Sums into a small table collide all the time, so each piece of the updates gets a table of its own.
fn scatter_cut(graph: &Graph, op: &Op, indexing: &Indexing) -> Option<Cut> {
    let update = Update::of(graph, op).filter(|update| update.atomic == Some(Atomic::Add))?;
    let (table, data) = (&graph.types[op.results[0]], &graph.types[update.data[0]]);
    let is_listed = !indexing.window_dims.contains(&0) && !indexing.index_batch.contains(&0);
    let pieces = (data.elements() / (16 * table.elements()).max(BLOCK_LENGTH)).min(MAX_PIECES);
    (is_listed && table.bytes() <= MAX_TABLE && pieces >= 16 && data.shape[0] >= pieces)
        .then(|| cut(0, data.shape[0], pieces))
}

fn scan_cut(shape: &[usize], dim: usize) -> Option<Cut> {
    let rows = shape.iter().product::<usize>() / shape[dim];
    if shape[dim + 1..].iter().product::<usize>() >= THREAD_LENGTH {
        // Neighbouring threads take neighbouring columns, and each keeps its piece in registers.
        let is_narrow = rows < THREAD_PIECES / 2 && shape[dim] >= 8 * THREAD_LENGTH && rows * shape[dim] >= MIN_WORK;
        return is_narrow.then(|| cut(0, shape[dim], shape[dim] / THREAD_LENGTH));
    }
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
        let arrays: Values = arrays.iter().zip(initial).map(|(&a, &fill)| self.cut(a, dim, cut, fill)).collect();
        let partial = self.reduce_like(op, &arrays, dims[cut.which..].iter().map(|dim| dim + 1).collect());
        self.reduce_like(op, &partial, dims[..=cut.which].into());
    }

    fn stitch(&mut self, op: &Op, rows: usize) {
        let (OpKind::Reduce { dims }, (arrays, initial)) = (&op.kind, op.operands.split_at(op.results.len())) else {
            return;
        };
        let shape = self.types[arrays[0]].shape.clone();
        let last = shape.len() - 1;
        let cut = Cut { which: 0, pieces: shape[last - 1] / rows, length: rows };
        let pieces =
            |(&array, &fill): (&Value, &Value)| if rows > 1 { self.cut(array, last - 1, cut, fill) } else { array };
        let pieces: Values = arrays.iter().zip(initial).map(pieces).collect();
        let partial = self.reduce_like(op, &pieces, smallvec![last]);
        let dims: Dims = dims.iter().copied().filter(|&dim| dim != last).collect();
        match reduction_cut(&self.types[partial[0]].shape, &dims) {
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

    fn scatter(&mut self, op: &Op, indexing: &Indexing, cut: Cut) {
        let ArrayType { dtype, shape } = self.types[op.results[0]].clone();
        let sign = if dtype.is_float() { 1 << (dtype.bits() - 1) } else { 0 };
        let (nothing, first) = (self.scalar(dtype, sign), self.zero(self.types[op.operands[1]].dtype));
        let (indices, updates) = (self.cut(op.operands[1], 0, cut, first), self.cut(op.operands[2], 0, cut, nothing));
        let shifted = |dims: &Dims| dims.iter().map(|dim| dim + 1).collect::<Dims>();
        let batch = |dims: &Dims| [0].into_iter().chain(shifted(dims)).collect();
        let indexing = Box::new(Indexing {
            window_dims: shifted(&indexing.window_dims),
            collapsed: shifted(&indexing.collapsed),
            index_map: shifted(&indexing.index_map),
            array_batch: batch(&indexing.array_batch),
            index_batch: batch(&indexing.index_batch),
        });
        let all = [&[cut.pieces], &shape[..]].concat();
        let tables = self.push(OpKind::Broadcast { dims: smallvec![] }, &[nothing], dtype, &all, vec![]);
        let kind = OpKind::Scatter { indexing, unique: false };
        let tables = self.push(kind, &[tables, indices, updates], dtype, &all, op.regions.clone());
        let sum =
            self.push(OpKind::Reduce { dims: smallvec![0] }, &[tables, nothing], dtype, &shape, op.regions.clone());
        self.push(OpKind::Binary(BinaryOp::Add), &[op.operands[0], sum], dtype, &shape, vec![]);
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
        if short == shape { result } else { self.pad(result, initial, dim, 0, &shape) }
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
        self.scalar(dtype, 0)
    }

    fn scalar(&mut self, dtype: DType, bits: u64) -> Value {
        self.push(OpKind::Constant(Literal::from_bits(dtype, [bits])), &[], dtype, &[], vec![])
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
