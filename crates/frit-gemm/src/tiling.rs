//! How a product is cut up. The cuts of the terms fix the order of the sums, so they follow from the sizes alone.

use std::ops::Range;

use frit_types::MatmulSizes;

use crate::microkernel::{BLOCK_VECTORS, STRIP_ROWS};
use crate::word::Word;

/// The packed block of the right factor has at most so many vectors, which is half a second-level cache of 1 MB.
const PACKED_VECTORS: usize = 8192;
/// The sums of the largest tile then take at most 3 MB.
const MAX_ROWS: usize = 768;
/// Members that lie side by side read the same cache lines, which must stay until the last has had its turn.
const MAX_SHARED_ROWS: usize = 192;
/// Up to so many rows, reading the right factor takes longer than multiplying by it.
const FEW_ROWS: usize = 2 * STRIP_ROWS;
/// Blocks then follow its lines, and are only so many words across them, which a prefetcher can keep track of. Of 8,
/// 16 and 32, this did best over 1 to 8 rows, on an AMD EPYC with AVX-512.
const STREAMS: usize = 16;
/// Packing a word takes about as long as so many multiplications of words: a third of a cycle, against 32 in each.
const PACKING_COST: usize = 12;
/// So many multiplications of words take a few microseconds, as does handing them to another thread.
const LEAST_WORK: usize = 1 << 19;
/// A long sum with few results is split (split-K) into runs of at least so many terms, so that adding up the partial
/// sums takes a small share of the time. There are at most so many runs, and so many partial sums.
const SPLIT_TERMS: usize = 4096;
const MAX_SPLITS: usize = 64;
const MAX_PARTIAL_SUMS: usize = 1 << 20;

#[derive(Clone, Copy, Debug)]
pub struct Tiling {
    /// A thread takes a tile of each of so many members at a time.
    pub members: usize,
    pub rows: usize,
    pub columns: usize,
    pub block_terms: usize,
    /// The terms of one partial sum.
    pub split_terms: usize,
}

impl Tiling {
    /// `along_terms` is the right factor's.
    pub fn new(sizes: MatmulSizes, side_by_side: bool, along_terms: bool, word: Word, cores: usize) -> Self {
        let MatmulSizes { batch, rows, columns, terms } = sizes;
        let (lanes, pair) = (word.lanes(), 2 * word.lanes());
        let splits = (terms / SPLIT_TERMS).min(MAX_PARTIAL_SUMS / (batch * rows * columns)).clamp(1, MAX_SPLITS);
        let split_terms = even(terms, terms.div_ceil(splits), lanes * word.terms());

        let follows_rows = rows <= FEW_ROWS && !along_terms && columns > BLOCK_VECTORS * lanes;
        let most_words = if follows_rows { STREAMS } else { BLOCK_VECTORS * lanes };
        let block_terms = even(split_terms, most_words * word.terms(), lanes * word.terms());
        let most_columns = match rows <= FEW_ROWS && along_terms && terms > block_terms {
            true => 2 * STREAMS,
            false => PACKED_VECTORS / most_words * lanes,
        };
        let most_rows = if side_by_side && batch > 1 { MAX_SHARED_ROWS } else { MAX_ROWS };

        let words = split_terms.div_ceil(word.terms());
        let work = |[rows, columns]: [usize; 2]| (rows * columns + PACKING_COST * (rows + columns)) * words;
        // Threads do not all end together, and the last is taken to be half a tile late.
        let time = |tile: &[usize; 2]| {
            let tiles = splits * batch * rows.div_ceil(tile[0]) * columns.div_ceil(tile[1]);
            (2 * tiles.div_ceil(cores) + usize::from(cores > 1)) * work(*tile)
        };
        let smaller = |&[down, across]: &[usize; 2]| {
            let lower = (down > STRIP_ROWS).then(|| [even(rows, down - STRIP_ROWS, STRIP_ROWS), across]);
            let narrower = (across > pair).then(|| [down, even(columns, across - pair, pair)]);
            let next = if down >= across { lower.or(narrower) } else { narrower.or(lower) };
            next.filter(|&tile| work(tile) >= LEAST_WORK)
        };
        let largest = [even(rows, most_rows, STRIP_ROWS), even(columns, most_columns, pair)];
        let tile = std::iter::successors(Some(largest), smaller).min_by_key(time).unwrap_or(largest);

        let members = match side_by_side {
            true if tile[1] >= columns => (most_columns / columns).min(batch * rows.div_ceil(tile[0]) / (2 * cores)),
            false if tile[0] >= rows && tile[1] >= columns => LEAST_WORK / work(tile),
            _ => 1,
        };
        Self { members: members.max(1), rows: tile[0], columns: tile[1], block_terms, split_terms }
    }
}

/// The length, in whole units, of the fewest equal parts that are no longer than `most` in whole units.
fn even(whole: usize, most: usize, unit: usize) -> usize {
    whole.div_ceil(whole.div_ceil(most)).next_multiple_of(unit)
}

pub fn cut(whole: Range<usize>, length: usize) -> impl Iterator<Item = Range<usize>> + Clone {
    whole.clone().step_by(length).map(move |start| start..whole.end.min(start + length))
}
