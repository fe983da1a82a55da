//! Two-pass forms of reductions, matmuls and prefix scans with too few results to fill a device.
//!
//! The cuts depend on shapes alone, never on the device's size, so a sum has the same order on every run.
//!
//! A reduction over the rows of an array is *stitched* if the program also reduces or scans such an array along its
//! rows. Its first pass then takes so few rows at a time that it can share their kernel, and the array is gone through
//! once.
//!
//! Here too a large matmul is padded, if no tile would divide its rows or columns.

mod order;
mod write;

use frit_ir::{Op, OpKind, Program, Value};
use rustc_hash::{FxHashMap, FxHashSet};

pub use self::order::expanded;
use self::write::Writer;
use crate::access;
use crate::graph::{Graph, Splits, is_view, simple_combiner};
use crate::tiling::{self, Sizes};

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
/// The side of a typical tile of a matmul, and about how many such tiles a large device needs.
const TILE: usize = 128;
const TILES: usize = 256;
/// A processor has room for several tiles of fewer elements than this, up to so many.
const SMALL_TILE: usize = 32 * 32;
const MAX_SIDE_BY_SIDE: usize = 4;
/// Fewer pieces than these do not pay for the second pass: of a sum or a scan, and of a matmul.
const MIN_PIECES: usize = 8;
const MIN_MATMUL_PIECES: usize = 3;
/// A thread sums a shorter column in about the time of a launch.
const MIN_COLUMN: usize = 1024;
/// A dot product with no more results than this runs along its terms, so a block takes each piece.
const FEW_RESULTS: usize = 16;
/// With no more terms than this for each result, the second pass of a product with a vector costs more than the narrow
/// reads that it would spare. On an H200, 8,192 by 2,048 takes 12.3 us whole, and 9.3 us and a launch in pieces.
const TERMS_PER_COLUMN: usize = 4;
/// A dimension up to this size is part of one thread's access, and does not decide which way lanes lie.
const SHORT: usize = 4;
/// A piece of a matmul has so many times as many terms as its shorter side, up to this many: its accumulators are
/// written and read again, which must be little beside reading its operands.
const TERMS_PER_SIDE: usize = 4;
const ENOUGH_TERMS: usize = 8 * TILE;
/// Pieces of a multiple of this many elements can be read with wide loads, which matters from the second length on.
const WIDE: usize = 8;
const WIDE_MATTERS: usize = 64;

/// The most ops that are looked through for an array in memory, which keeps the time linear.
const MAX_OUTER_OPS: usize = 64;

/// The fewest elements worth stitching, the lengths of their rows, and the most that one piece has.
const MIN_STITCHED: usize = 1 << 19;
const STITCHED_ROWS: std::ops::RangeInclusive<usize> = 32..=4096;
const STITCHED_PIECE: usize = 1 << 13;
/// The rows in such a piece: enough that its partial sums are a small part of the traffic.
const STITCHED_COUNTS: [usize; 3] = [32, 16, 8];

/// Column reductions of one array, as in a batch norm, are stitched to each other from this many elements, when it would
/// leave the cache between them. A piece then has so many rows. Half as many were slower on an H100.
const MIN_SHARED: usize = 1 << 23;
const SIBLING_ROWS: std::ops::RangeInclusive<usize> = 16..=64;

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
    let (mut cuts, mut awkward, mut stitched, mut by_rows) = (vec![], vec![], vec![], FxHashSet::default());
    let mut graph = Graph::new(program, &splits, Default::default());
    graph.has_tiles = has_tiles;
    program.body.walk(&mut |op| by_rows.extend(runs_along_rows(&graph, op)));
    let mut siblings = FxHashMap::<_, usize>::default();
    program.body.walk(&mut |op| {
        column_sources(&graph, op).into_iter().for_each(|source| *siblings.entry(source).or_default() += 1)
    });
    program.body.walk(&mut |op| {
        let has_sibling = has_tiles && column_sources(&graph, op).iter().any(|source| siblings[source] > 1);
        if let Some(rows) = stitched_rows(&graph, op, &by_rows, has_sibling) {
            return stitched.push((op.clone(), rows));
        }
        let sizes = Sizes::of(&graph, op).filter(|sizes| has_tiles && sizes.has_tiles());
        let cut = match sizes {
            Some(sizes) => matmul_cut(&graph, op, sizes),
            None if has_tiles && has_enough_columns(&graph, op) => None,
            None => choose(&graph, op),
        };
        match cut.filter(|_| !tiling::is_repeatable(op)) {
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
    awkward.iter().for_each(|op| replace(op, &|writer| writer.pad_matmul(op)));
    stitched.iter().for_each(|(op, rows)| replace(op, &|writer| writer.stitch(op, *rows)));
    for (op, cut) in &cuts {
        replace(op, &|writer| match &op.kind {
            OpKind::Reduce { dims } => writer.reduce(op, dims, *cut),
            OpKind::Dot(dims) => writer.dot(op, dims, *cut),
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

/// The shape of the array, if an op reduces or scans only its last dimension.
fn runs_along_rows<'p>(graph: &Graph<'p>, op: &Op) -> Option<&'p [usize]> {
    let dims = match &op.kind {
        OpKind::Reduce { dims } => &dims[..],
        OpKind::Scan { dim, .. } => std::slice::from_ref(dim),
        _ => return None,
    };
    Some(graph.shape(op.operands[0])).filter(|shape| dims == [shape.len().wrapping_sub(1)])
}

/// For a reduction down columns: the arrays too large for the cache that it is computed from, element by element.
fn column_sources(graph: &Graph, op: &Op) -> FxHashSet<Value> {
    let (OpKind::Reduce { dims }, mut seen) = (&op.kind, FxHashSet::default()) else { return FxHashSet::default() };
    let (array, mut pending) = (op.operands[0], vec![op.operands[0]]);
    if dims.iter().any(|&dim| dim + 1 == graph.shape(array).len()) || graph.elements(array) < MIN_SHARED {
        return seen;
    }
    while let Some(value) = pending.pop() {
        let source = graph.definition(value);
        if source.is_none_or(|source| !is_view(&source.kind)) && seen.len() < MAX_OUTER_OPS && seen.insert(value) {
            pending.extend(
                source.filter(|source| source.kind.is_elementwise()).into_iter().flat_map(|source| &source.operands),
            );
        }
    }
    seen
}

/// For a stitched reduction, the rows in a piece: a single one if it reduces along the rows too.
fn stitched_rows(graph: &Graph, op: &Op, by_rows: &FxHashSet<&[usize]>, has_sibling: bool) -> Option<usize> {
    let OpKind::Reduce { dims } = &op.kind else { return None };
    let shape @ [.., rows, length] = graph.shape(op.operands[0]) else { return None };
    let is_large = graph.elements(op.operands[0]) >= MIN_STITCHED && STITCHED_ROWS.contains(length);
    if !is_large || !dims.contains(&(shape.len() - 2)) || choose(graph, op).is_none() {
        return None;
    } else if !by_rows.contains(shape) {
        return SIBLING_ROWS.rev().find(|&count| has_sibling && rows.is_multiple_of(count));
    }
    let fits = |&count: &usize| rows.is_multiple_of(count) && count * length <= STITCHED_PIECE;
    if dims.contains(&(shape.len() - 1)) { Some(1) } else { STITCHED_COUNTS.into_iter().find(fits) }
}

/// Whether a product of a few rows and a matrix fills a GPU if each block takes all the terms of a few columns.
fn has_enough_columns(graph: &Graph, op: &Op) -> bool {
    let (OpKind::Dot(_), &[left, right]) = (&op.kind, &op.operands[..]) else { return false };
    let (results, terms) = (graph.elements(op.results[0]), access::reduced(graph, op).iter().product::<usize>());
    // The windows of a convolution are no such matrix, since they overlap.
    let is_matrix = |factor: Value| graph.elements(graph.behind_views(factor)) >= graph.elements(factor);
    is_matrix(left) && is_matrix(right) && results * TERMS_PER_COLUMN >= terms.max(MIN_COLUMN)
}

fn choose(graph: &Graph, op: &Op) -> Option<Cut> {
    let (results, shape) = (graph.elements(*op.results.first()?), graph.shape(*op.operands.first()?));
    match &op.kind {
        OpKind::Reduce { dims } => reduction_cut(shape, dims, is_outer(graph, op.operands[0])),
        OpKind::Dot(_) => {
            let terms = access::reduced(graph, op);
            cut_among(&terms, sum_pieces(results, terms.iter().product(), results <= FEW_RESULTS)?)
        }
        OpKind::Scan { dim, .. } => {
            // A cut doubles the combiner's work, which a GPU alone has the threads to make up for.
            let is_formula = |step: &Op| step.kind.is_elementwise() || matches!(step.kind, OpKind::Constant(_));
            let is_cut = graph.has_tiles && op.results.len() == 1 && op.regions[0].ops.iter().all(is_formula);
            scan_cut(shape, *dim).filter(|_| is_cut || simple_combiner(&op.regions[0]).is_some())
        }
        _ => None,
    }
}

/// Whether an array is computed from much smaller ones alone. It then has no order in memory for lanes to follow.
fn is_outer(graph: &Graph, array: Value) -> bool {
    let (mut pending, mut seen) = (vec![array], FxHashSet::default());
    while let Some(value) = pending.pop() {
        if graph.elements(value) * THREAD_LENGTH <= graph.elements(array) || !seen.insert(value) {
            continue;
        }
        match graph.definition(value).filter(|_| seen.len() <= MAX_OUTER_OPS) {
            Some(Op { kind: OpKind::Constant(literal), .. }) if literal.splat().is_none() => return false,
            Some(op) if is_view(&op.kind) || op.kind.is_elementwise() || is_thin_matmul(graph, op) => {
                pending.extend(&op.operands)
            }
            _ => return false,
        }
    }
    true
}

fn is_thin_matmul(graph: &Graph, op: &Op) -> bool {
    matches!(op.kind, OpKind::Dot(_)) && access::reduced(graph, op).iter().product::<usize>() <= SHORT
}

fn reduction_cut(shape: &[usize], dims: &[usize], has_no_order: bool) -> Option<Cut> {
    let sizes =
        |is_reduced: bool| (0..shape.len()).filter(move |dim| dims.contains(dim) == is_reduced).map(|dim| shape[dim]);
    let by_rows = (0..shape.len()).rfind(|&dim| shape[dim] > SHORT).is_some_and(|dim| dims.contains(&dim));
    let mut pieces = sum_pieces(sizes(false).product(), sizes(true).product(), by_rows || has_no_order)?;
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
    (pieces >= MIN_PIECES && results * length >= MIN_WORK && (by_rows || length >= MIN_COLUMN)).then_some(pieces)
}

fn matmul_cut(graph: &Graph, op: &Op, sizes: Sizes) -> Option<Cut> {
    let tiles = sizes.batch * sizes.rows.div_ceil(TILE) * sizes.columns.div_ceil(TILE);
    let least = (TERMS_PER_SIDE * sizes.rows.min(sizes.columns)).clamp(TILE, ENOUGH_TERMS);
    let side_by_side = (SMALL_TILE / (sizes.rows * sizes.columns)).clamp(1, MAX_SIDE_BY_SIDE);
    let pieces = (side_by_side * TILES / tiles).min(sizes.terms / least);
    cut_among(&access::reduced(graph, op), pieces).filter(|_| pieces >= MIN_MATMUL_PIECES)
}

fn cut_among(reduced: &[usize], pieces: usize) -> Option<Cut> {
    let longest = (0..reduced.len()).max_by_key(|&which| reduced[which]).filter(|_| pieces > 0)?;
    let which = reduced.iter().position(|&size| size >= pieces).unwrap_or(longest);
    Some(cut(which, reduced[which], pieces))
}

fn scan_cut(shape: &[usize], dim: usize) -> Option<Cut> {
    let rows = shape.iter().product::<usize>() / shape[dim];
    if shape[dim + 1..].iter().product::<usize>() >= THREAD_LENGTH {
        // Neighbouring threads take neighbouring columns, and each keeps its piece in registers.
        let is_narrow =
            rows < THREAD_PIECES / 2 && shape[dim] >= MIN_PIECES * THREAD_LENGTH && rows * shape[dim] >= MIN_WORK;
        return is_narrow.then(|| cut(0, shape[dim], shape[dim] / THREAD_LENGTH));
    }
    (shape[dim] >= MIN_PIECES * SCAN_LENGTH && rows < 2 * BLOCK_PIECES)
        .then(|| cut(0, shape[dim], shape[dim] / SCAN_LENGTH))
}

/// About `pieces` pieces; a number that divides `size`, if one is near.
fn cut(which: usize, size: usize, pieces: usize) -> Cut {
    let pieces = pieces.min(size);
    let dividing = (pieces.div_ceil(2)..=2 * pieces)
        .filter(|&n| size.is_multiple_of(n))
        .min_by_key(|n| (size >= WIDE_MATTERS * n && !size.is_multiple_of(WIDE * n), n.abs_diff(pieces)));
    let length = dividing.map_or(size.div_ceil(pieces).next_multiple_of(WIDE), |pieces| size / pieces);
    Cut { which, pieces: size.div_ceil(length), length }
}
