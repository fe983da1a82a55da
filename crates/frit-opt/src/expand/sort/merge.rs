//! A merge sort along the last dimension, in which every thread has the same share of each level.
//!
//! Sorted *runs* double in length from one level to the next. A level's output is cut into *chunks*, one for each
//! thread. A binary search finds how much of each of two runs comes before a chunk, and the thread merges on from
//! there.
//!
//! A row of up to one *tile* is an instance like any other, and stays in shared memory. A longer one is a `Grid` of
//! tiles: each is first sorted by itself, and at each further level gathers the two pieces that it is the merge of.
//!
//! Indices are unsigned, and every gather clamps them. So a chunk past the end of its row needs no care: it holds
//! anything.

use frit_ir::{Value, Values};
use frit_types::{ArrayType, BinaryOp, DType, Direction};

use super::order::Order;
use super::tiles::{Tile, Tiles};
use super::{as_matrices, ending_in, pick, spread};
use crate::builder::Builder;

/// The most bytes in a chunk, and its least and greatest length. Its steps are unrolled, so a small tile has short
/// ones.
const CHUNK_BYTES: usize = 128;
const CHUNK_LENGTHS: [usize; 2] = [4, 16];

/// `arrays` start with the keys.
pub(super) fn sort(b: &mut Builder, arrays: &[Value], order: &Order, threads: usize) -> Values {
    let bytes: usize = arrays.iter().map(|&array| b.dtype(array).bytes()).sum();
    let chunk = 1 << (CHUNK_BYTES / bytes).clamp(CHUNK_LENGTHS[0], CHUNK_LENGTHS[1]).min(threads).ilog2();
    let (merger, shape) = (Merger { order, chunk, tile: chunk * threads }, b.shape(arrays[0]));
    let (dim, length) = (shape.len() - 1, shape[shape.len() - 1]);
    if length > merger.tile {
        return as_matrices(b, arrays, |b, arrays| merger.sort_long(b, arrays));
    }
    let padded = ending_in(&shape, &[length.next_multiple_of(chunk)]);
    let arrays: Values = arrays.iter().map(|&array| b.pad_after(array, &padded)).collect();
    let length_value = b.splat(ArrayType::scalar(DType::U32), length as u64);
    merger.sort_tile(b, &arrays, length_value).into_iter().map(|array| b.slice_along(array, dim, 0..length)).collect()
}

/// For each of some places in a level's output: where its two runs start, meet and end, and how far into their merge it
/// is.
#[derive(Clone, Copy)]
struct Runs {
    start: Value,
    middle: Value,
    end: Value,
    done: Value,
}

impl Runs {
    /// For rows of `length` that are sorted in runs of `run`, a power of two. These two are scalars.
    fn around(b: &mut Builder, places: Value, run: Value, length: Value) -> Self {
        let [run, length] = [run, length].map(|scalar| spread(b, scalar, places));
        let [start, middle, end, done] = b.formula([places, run, length], |[place, run, length]| {
            let done = place & (run + run - 1);
            let start = place - done;
            [start, (start + run).min(length), (start + run + run).min(length), done]
        });
        Self { start, middle, end, done }
    }
}

struct Merger<'a> {
    order: &'a Order<'a>,
    chunk: usize,
    tile: usize,
}

impl Merger<'_> {
    /// Sorts the first `length` elements of rows that are whole chunks.
    fn sort_tile(&self, b: &mut Builder, arrays: &[Value], length: Value) -> Values {
        let shape = b.shape(arrays[0]);
        let chunks = shape[shape.len() - 1] / self.chunk;
        let (levels, sorted) = (chunks.next_power_of_two().ilog2(), self.sort_chunks(b, arrays, length));
        let sorted = b.repeat(levels as usize, &sorted, |b, level, sorted| {
            let (places, run) = (self.chunk_starts(b, &shape), doubled(b, self.chunk, level, DType::U32));
            let (runs, rows) = (Runs::around(b, places, run, length), reshaped(b, sorted, &shape));
            self.merge(b, &rows, runs, self.chunk << levels.saturating_sub(1))
        });
        reshaped(b, &sorted, &shape)
    }

    fn chunk_starts(&self, b: &mut Builder, shape: &[usize]) -> Value {
        let numbers = b.iota(DType::U32, &ending_in(shape, &[shape[shape.len() - 1] / self.chunk]), shape.len() - 1);
        b.formula([numbers], |[number]| [number * self.chunk as i64])[0]
    }

    /// Sorts each chunk, which becomes a last dimension. Only neighbours are exchanged, which keeps ties in order.
    fn sort_chunks(&self, b: &mut Builder, arrays: &[Value], length: Value) -> Values {
        let (shape, half) = (b.shape(arrays[0]), self.chunk / 2);
        let (dim, chunks) = (shape.len(), shape[shape.len() - 1] / self.chunk);
        let halves = ending_in(&shape, &[chunks, half]);
        let every_other = |b: &mut Builder, array: Value, first: usize| {
            let pairs = b.reshape(array, &ending_in(&shape, &[chunks, half, 2]));
            let side = b.slice_along(pairs, dim + 1, first..first + 1);
            b.reshape(side, &halves)
        };
        let places = b.iota(DType::U32, &shape, dim - 1);
        let length = spread(b, length, places);
        let exists = b.compare(Direction::Lt, places, length);
        let sides = [0, 1].map(|first| arrays.iter().map(|&array| every_other(b, array, first)).collect::<Values>());

        let part = |b: &mut Builder, arrays: &[Value], part: std::ops::Range<usize>| -> Values {
            arrays.iter().map(|&array| b.slice_along(array, dim, part.clone())).collect()
        };
        let sides = b.repeat(half, &sides.concat(), |b, _, sides| {
            let ((evens, odds), exist) = (sides.split_at(arrays.len()), [0, 1].map(|k| every_other(b, exists, k)));
            let [evens, odds] = self.exchange(b, evens, odds, exist[1]);
            let (lower, upper) = (part(b, &odds, 0..half - 1), part(b, &evens, 1..half));
            let upper_exists = b.slice_along(exist[0], dim, 1..half);
            let [lower, upper] = self.exchange(b, &lower, &upper, upper_exists);
            let (first, last) = (part(b, &evens, 0..1), part(b, &odds, half - 1..half));
            let pieces = first.into_iter().zip(upper).chain(lower.into_iter().zip(last));
            pieces.map(|(before, after)| b.concatenate(&[before, after], dim)).collect()
        });
        let (evens, odds) = sides.split_at(arrays.len());
        let interleave = |(&evens, &odds): (&Value, &Value)| {
            let columns: Values =
                (0..self.chunk).map(|k| b.slice_along([evens, odds][k % 2], dim, k / 2..k / 2 + 1)).collect();
            b.concatenate(&columns, dim)
        };
        evens.iter().zip(odds).map(interleave).collect()
    }

    fn exchange(&self, b: &mut Builder, lower: &[Value], upper: &[Value], upper_exists: Value) -> [Values; 2] {
        let overtakes = self.order.before(b, upper, lower);
        let swap = b.binary(BinaryOp::And, overtakes, upper_exists);
        [b.select_all(swap, upper, lower), b.select_all(swap, lower, upper)]
    }

    /// Where the rest of the first run starts. No run is longer than `longest`.
    fn search(&self, b: &mut Builder, keys: &[Value], runs: Runs, longest: usize) -> Value {
        let Runs { start, middle, end, done } = runs;
        // The elements at `i` and at `mirror - i` are the two that would decide if the rest started at `i`.
        let [low, high, mirror] = b.formula([start, middle, end, done], |[start, middle, end, done]| {
            let reach = start + done;
            [reach - done.min(end - middle), reach.min(middle), reach + middle - 1]
        });
        b.repeat(longest.ilog2() as usize + 1, &[low, high], |b, _, bounds| {
            let [probe, opposite] = b.formula([bounds[0], bounds[1], mirror], |[low, high, mirror]| {
                let probe = (low + high) >> 1;
                [probe, mirror - probe]
            });
            let (first, second) = (pick(b, keys, probe), pick(b, keys, opposite));
            let overtakes = self.order.before(b, &second, &first);
            let bounds = b.formula([bounds[0], bounds[1], probe, overtakes], |[low, high, probe, overtakes]| {
                [overtakes.select(low, (probe + 1).min(high)), overtakes.select(probe, high)]
            });
            bounds[..].into()
        })[0]
    }

    /// The chunk that starts at each place of `runs`, along a new last dimension.
    fn merge(&self, b: &mut Builder, arrays: &[Value], runs: Runs, longest: usize) -> Values {
        let (keys, others) = arrays.split_at(self.order.keys.len());
        let Runs { start, middle, end, done } = runs;
        let mut i = self.search(b, keys, runs, longest);
        let [mut j] = b.formula([start, middle, done, i], |[start, middle, done, i]| [start + middle + done - i]);
        let (mut first, mut second) = (pick(b, keys, i), pick(b, keys, j));
        let (mut column, mut columns) = (b.shape(i), vec![Values::new(); arrays.len()]);
        column.push(1);
        for _ in 0..self.chunk {
            let overtakes = self.order.before(b, &second, &first);
            let [is_second, source, next] =
                b.formula([i, j, middle, end, overtakes], |[i, j, middle, end, overtakes]| {
                    let is_second = j.lt(end) & (i.ge(middle) | overtakes);
                    [is_second, is_second.select(j, i), is_second.select(j, i) + 1]
                });
            let elements = b.select_all(is_second, &second, &first).into_iter().chain(pick(b, others, source));
            columns.iter_mut().zip(elements).for_each(|(columns, element)| columns.push(b.reshape(element, &column)));
            let following = pick(b, keys, next);
            (i, first) = (b.select(is_second, i, next), b.select_all(is_second, &first, &following));
            (j, second) = (b.select(is_second, next, j), b.select_all(is_second, &following, &second));
        }
        columns.iter().map(|columns| b.concatenate(columns, column.len() - 1)).collect()
    }

    /// Sorts the rows of matrices.
    fn sort_long(&self, b: &mut Builder, arrays: &[Value]) -> Values {
        let cut = Tiles::of(b, arrays[0], self.tile);
        let (rows, length, tiles, unsigned) = (cut.rows, cut.length, cut.per_row(), cut.unsigned());
        let sorted = cut.make(b, arrays, |b, tile| {
            let elements = cut.load(b, arrays, tile);
            self.sort_tile(b, &elements, tile.count)
        });
        b.repeat(tiles.next_power_of_two().ilog2() as usize, &sorted, |b, level, sorted| {
            let (numbers, run) = (b.iota(unsigned, &[rows, tiles], 1), doubled(b, self.tile, level, unsigned));
            let ([places], whole) =
                (b.formula([numbers], |[n]| [n * self.tile as i64]), b.full_like(run, length as f64));
            let runs = Runs::around(b, places, run, whole);
            let rests = self.search(b, &sorted[..self.order.keys.len()], runs, length.next_power_of_two() / 2);
            let flat = reshaped(b, sorted, &[rows * length]);
            cut.make(b, sorted, |b, Tile { row, number: tile, first, count }| {
                let [next] = b.formula([tile], |[tile]| [tile + 1]);
                let [rest, next_rest] = [tile, next].map(|tile| {
                    let element = b.dynamic_slice(rests, &[row, tile], &[1, 1]);
                    b.reshape(element, &[])
                });
                let [row, first] = [row, first].map(|index| b.convert(index, unsigned));
                let Runs { middle, end, .. } = Runs::around(b, first, run, whole);
                let scalars = [row, first, middle, end, rest, next_rest];
                // The length of the first piece, and what to add to a place in the tile to find it in either piece.
                let [split, to_first, to_second] = b.formula(scalars, |[row, first, middle, end, rest, next_rest]| {
                    let (split, base) =
                        ((first + self.tile as i64).lt(end).select(next_rest, middle) - rest, row * length as i64);
                    [split, base + rest, base + middle + first - rest - split]
                });
                self.merge_pieces(b, &flat, [to_first, to_second], split, count)
            })
        })
    }

    /// A tile of `count` elements: the merge of a piece of length `split` and one of the rest.
    fn merge_pieces(&self, b: &mut Builder, flat: &[Value], shifts: [Value; 2], split: Value, count: Value) -> Values {
        let places = b.iota(b.dtype(split), &[self.tile], 0);
        let operands = [shifts[0], shifts[1], split].map(|scalar| spread(b, scalar, places));
        let [sources] = b.formula([places, operands[0], operands[1], operands[2]], |[place, first, second, split]| {
            [place + place.lt(split).select(first, second)]
        });
        let (pieces, done, split) =
            (pick(b, flat, sources), self.chunk_starts(b, &[self.tile]), b.convert(split, DType::U32));
        let runs =
            Runs { start: b.full_like(done, 0.0), middle: spread(b, split, done), end: spread(b, count, done), done };
        let merged = self.merge(b, &pieces, runs, self.tile / 2);
        reshaped(b, &merged, &[self.tile])
    }
}

fn doubled(b: &mut Builder, length: usize, times: Value, dtype: DType) -> Value {
    b.formula([times], |[times]| [times.to(dtype).like(length as i64) << times.to(dtype)])[0]
}

fn reshaped(b: &mut Builder, arrays: &[Value], shape: &[usize]) -> Values {
    arrays.iter().map(|&array| b.reshape(array, shape)).collect()
}
