//! A radix sort of the rows of matrices, from the lowest *digit* of the keys' ranks to the highest.
//!
//! For each digit, one grid counts its values in every tile, and a prefix sum over the tiles says where each tile's
//! share of each value goes. A second grid sorts its tile by the digit in shared memory, so that it can store those
//! shares as runs.
//!
//! Inside a tile, every *line* of 32 elements has a bit mask of where each value occurs in it. Counting bits then gives
//! each element the number of its equals before it.

use frit_ir::{Indexing, OpKind, Value, Values};
use frit_types::{ArrayType, BinaryOp, DType, Dims, UnaryOp};
use smallvec::smallvec;

use super::order::Ranking;
use super::tiles::{Tile, Tiles, store_each, store_run};
use super::{pick, spread};
use crate::builder::Builder;

/// The least block for which it is made.
pub(super) const THREADS: usize = 256;
/// A tile waits at many barriers, so it pays to keep it small enough for several to share a processor.
const TILE: usize = 1024;
const LINE: usize = u32::BITS as usize;
/// The masks of a tile take a word for each line and each value of a digit.
const MAX_DIGIT_BITS: u32 = 7;

/// A digit costs a little more than a level of a merge, whose first levels are in shared memory.
pub(super) fn pays(length: usize, key: DType) -> bool {
    length <= 1 << 30 && (length / TILE).max(1).ilog2() >= key.bits().div_ceil(MAX_DIGIT_BITS) + 4
}

/// `arrays` start with the key.
pub(super) fn sort(b: &mut Builder, arrays: &[Value], ranking: Ranking) -> Values {
    let (tiles, width) = (Tiles::of(b, arrays[0], TILE), b.dtype(arrays[0]).bits());
    let passes = width.div_ceil(MAX_DIGIT_BITS);
    b.repeat(passes as usize, arrays, |b, pass, arrays| {
        let digit = Digit { ranking, pass, bits: width.div_ceil(passes) };
        let (values, table) = (digit.values(), [tiles.rows, tiles.per_row() * digit.values()]);
        let counts = tiles.fill(b, &[ArrayType::new(DType::I32, &table)], |b, tile, counts| {
            let keys = tiles.load(b, &arrays[..1], tile)[0];
            let digits = digit.of_tile(b, keys, tile);
            let (ones, add) = (b.full_like(digits, 1.0), Some(BinaryOp::Add));
            let (own, first) =
                (scatter(b, values, digits, ones, add), b.formula([tile.number], |[n]| [n * values as i64])[0]);
            smallvec![store_run(b, counts[0], own, [tile.row, first])]
        });
        let counts = b.reshape(counts[0], &[tiles.rows, tiles.per_row(), values]);
        let running = running_sum(b, counts, 1);
        tiles.fill(b, &b.types(arrays), |b, tile, sorted| {
            let elements = tiles.load(b, arrays, tile);
            let digits = digit.of_tile(b, elements[0], tile);
            let (places, ends) = places_in_tile(b, digits, values);
            let staged: Values = elements.into_iter().map(|array| scatter(b, TILE, places, array, None)).collect();

            // A share ends after all lower values, and after its own value in the tiles so far.
            let (zero, last) = (b.full_like(tile.row, 0.0), b.full_like(tile.row, tiles.per_row() as f64 - 1.0));
            let [so_far, totals] = [tile.number, last].map(|number| {
                let sums = b.dynamic_slice(running, &[tile.row, number, zero], &[1, 1, values]);
                b.reshape(sums, &[values])
            });
            let up_to = running_sum(b, totals, 0);
            let shifts =
                b.formula([up_to, totals, so_far, ends], |[up_to, own, so_far, end]| [up_to - own + so_far - end]);
            let digits = digit.of_tile(b, staged[0], tile);
            let (shifts, places) = (pick(b, &shifts, digits)[0], b.iota(DType::I32, &[TILE], 0));
            let columns = b.binary(BinaryOp::Add, places, shifts);
            sorted
                .iter()
                .zip(staged)
                .map(|(&matrix, staged)| store_each(b, matrix, staged, [tile.row, columns]))
                .collect()
        })
    })
}

struct Digit {
    ranking: Ranking,
    /// A scalar: which digit it is, from the lowest.
    pass: Value,
    bits: u32,
}

impl Digit {
    fn values(&self) -> usize {
        1 << self.bits
    }

    /// What lies past the end of the row takes the greatest value. So it stays last, and is bound for no column.
    fn of_tile(&self, b: &mut Builder, keys: Value, tile: Tile) -> Value {
        let (ranks, places) = (self.ranking.ranks(b, keys), b.iota(DType::U32, &[TILE], 0));
        let [pass, count] = [self.pass, tile.count].map(|scalar| spread(b, scalar, keys));
        b.formula([ranks, pass, places, count], |[rank, pass, place, count]| {
            let (greatest, shift) = (self.values() as i64 - 1, pass.to(rank.dtype()) * i64::from(self.bits));
            [((rank >> shift) & greatest).to(DType::I32).unless(place.ge(count), greatest)]
        })[0]
    }
}

/// Where a stable sort by its digit puts each element of a tile, and where each value's elements then end.
fn places_in_tile(b: &mut Builder, digits: Value, values: usize) -> (Value, Value) {
    let (lines, lanes) = (b.reshape(digits, &[TILE / LINE, LINE]), b.iota(DType::U32, &[TILE / LINE, LINE], 1));
    let [bits] = b.formula([lanes], |[lane]| [lane.like(1) << lane]);
    let masks = scatter(b, values, lines, bits, Some(BinaryOp::Or));
    let [counts] = b.formula([masks], |[mask]| [mask.unary(UnaryOp::Popcount).to(DType::I16)]);
    let running = running_sum(b, counts, 0);
    let totals = b.slice_along(running, 0, TILE / LINE - 1..TILE / LINE);
    let totals = b.reshape(totals, &[values]);
    let totals = b.convert(totals, DType::I32);
    let ends = running_sum(b, totals, 0);
    let starts = b.binary(BinaryOp::Subtract, ends, totals);

    let (own, start) = (pick(b, &[masks, running], lines), pick(b, &[starts], digits)[0]);
    let [equals_before] = b.formula([own[0], own[1], lanes], |[mask, so_far, lane]| {
        [so_far.to(DType::I32) - (mask >> lane).unary(UnaryOp::Popcount).to(DType::I32)]
    });
    let equals_before = b.reshape(equals_before, &[TILE]);
    (b.binary(BinaryOp::Add, start, equals_before), ends)
}

/// Rows of `length` zeros, each with its own row of updates combined into it, or put there if no two of them meet.
fn scatter(b: &mut Builder, length: usize, places: Value, updates: Value, combine: Option<BinaryOp>) -> Value {
    let (shape, dtype) = (b.shape(places), b.dtype(updates));
    let (rows, last): (Dims, Dims) = ((0..shape.len() - 1).collect(), smallvec![shape.len() - 1]);
    let zeros = b.splat(ArrayType::new(dtype, &super::ending_in(&shape, &[length])), 0);
    let (places, scalar) = (b.reshape(places, &[&shape[..], &[1]].concat()), ArrayType::scalar(dtype));
    let combiner = match combine {
        Some(op) => b.combiner(op, dtype),
        None => b.region(&[scalar.clone(), scalar], |_, params| params[1..].into()),
    };
    let (collapsed, array_batch) = (last.clone(), rows.clone());
    let indexing = Indexing { window_dims: smallvec![], collapsed, index_map: last, array_batch, index_batch: rows };
    b.scatter(&[zeros], places, &[updates], indexing, combine.is_none(), combiner)[0]
}

fn running_sum(b: &mut Builder, counts: Value, dim: usize) -> Value {
    let (zero, add) = (b.splat(ArrayType::scalar(b.dtype(counts)), 0), b.combiner(BinaryOp::Add, b.dtype(counts)));
    b.emit(OpKind::Scan { dim, reverse: false }, &[counts, zero], vec![add], &b.types(&[counts]))[0]
}
