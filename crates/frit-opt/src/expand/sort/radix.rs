//! A radix sort of the rows of matrices, from the lowest *digit* of the keys' ranks to the highest.
//!
//! For each digit, one grid counts its values in every tile, and a prefix sum over the tiles says where each tile's
//! share of each value goes. A second grid sorts its tile by the digit in shared memory, so that it can store those
//! shares as runs.

use frit_ir::{Indexing, OpKind, Value, Values};
use frit_types::{ArrayType, BinaryOp, DType, Dims};
use smallvec::smallvec;

use super::order::Ranking;
use super::tiles::{Tile, Tiles, store_each, store_run};
use super::{pick, spread};
use crate::builder::Builder;

/// The least block for which it is made.
pub(super) const THREADS: usize = 256;
/// The fastest tile on an H200, of 2,048 to 8,192, and how many fill the device. Fewer are halved.
const LARGE_TILE: usize = 4096;
const LARGE_TILES: usize = 512;
const DIGIT_BITS: u32 = 8;
const VALUES: usize = 1 << DIGIT_BITS;

/// A digit costs about as much as a level of a merge, which does about so many in the time of a radix sort's launches.
const LEAST_LEVELS: u32 = 15;

pub(super) fn pays(length: usize, key: DType) -> bool {
    length <= 1 << 30 && length.ilog2() >= key.bits().div_ceil(DIGIT_BITS) + LEAST_LEVELS
}

/// `arrays` start with the key.
pub(super) fn sort(b: &mut Builder, arrays: &[Value], ranking: Ranking) -> Values {
    let size = if b.ty(arrays[0]).elements() >= LARGE_TILES * LARGE_TILE { LARGE_TILE } else { LARGE_TILE / 2 };
    let (tiles, passes) = (Tiles::of(b, arrays[0], size), b.dtype(arrays[0]).bits().div_ceil(DIGIT_BITS));
    b.repeat(passes as usize, arrays, |b, pass, arrays| {
        let digit = Digit { ranking, pass };
        let table = ArrayType::new(DType::I32, &[tiles.rows, tiles.per_row() * VALUES]);
        let counts = tiles.fill(b, &[table], |b, tile, counts| {
            let keys = tiles.load(b, &arrays[..1], tile)[0];
            let digits = digit.of_tile(b, keys, tile);
            let (ones, add) = (b.full_like(digits, 1.0), Some(BinaryOp::Add));
            let (own, first) =
                (scatter(b, VALUES, digits, ones, add), b.formula([tile.number], |[n]| [n * VALUES as i64])[0]);
            smallvec![store_run(b, counts[0], own, [tile.row, first])]
        });
        let counts = b.reshape(counts[0], &[tiles.rows, tiles.per_row(), VALUES]);
        let running = running_sum(b, counts, 1);
        tiles.fill(b, &b.types(arrays), |b, tile, sorted| {
            let elements = tiles.load(b, arrays, tile);
            let digits = digit.of_tile(b, elements[0], tile);
            let places = b.op(OpKind::CountingSort { values: VALUES }, &[digits], b.ty(digits).clone());
            let staged: Values = elements.into_iter().map(|array| scatter(b, size, places, array, None)).collect();

            // A share ends after all lower values, and after its own value in the tiles so far.
            let (zero, last) = (b.full_like(tile.row, 0.0), b.full_like(tile.row, tiles.per_row() as f64 - 1.0));
            let [own, so_far, totals] =
                [(counts, tile.number), (running, tile.number), (running, last)].map(|(table, number)| {
                    let sums = b.dynamic_slice(table, &[tile.row, number, zero], &[1, 1, VALUES]);
                    b.reshape(sums, &[VALUES])
                });
            let elsewhere = b.binary(BinaryOp::Subtract, totals, own);
            let up_to = running_sum(b, elsewhere, 0);
            let shifts = b.formula([up_to, totals, so_far], |[up_to, total, so_far]| [up_to - total + so_far]);
            let digits = digit.of_tile(b, staged[0], tile);
            let (shifts, places) = (pick(b, &shifts, digits)[0], b.iota(DType::I32, &[size], 0));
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
}

impl Digit {
    /// What lies past the end of the row takes the greatest value. So it stays last, and is bound for no column.
    fn of_tile(&self, b: &mut Builder, keys: Value, tile: Tile) -> Value {
        let (ranks, places) = (self.ranking.ranks(b, keys), b.iota(DType::U32, &b.shape(keys), 0));
        let [pass, count] = [self.pass, tile.count].map(|scalar| spread(b, scalar, keys));
        b.formula([ranks, pass, places, count], |[rank, pass, place, count]| {
            let (greatest, shift) = (VALUES as i64 - 1, pass.to(rank.dtype()) * i64::from(DIGIT_BITS));
            [((rank >> shift) & greatest).to(DType::I32).unless(place.ge(count), greatest)]
        })[0]
    }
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
