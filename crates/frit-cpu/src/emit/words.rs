//! Reads a wide vector whose cells lie at known distances, though not in a row, with as few loads as it can.
//!
//! A vector is eight *words* of 32 bits. Each load supplies several of them, and the loads are blended. None reaches
//! outside the range from the lowest cell to the highest, all of which belongs to one memory.

use std::array;
use std::ops::Range;

use cranelift_codegen::ir::types::{F32, F64, I32X8};
use cranelift_codegen::ir::{InstBuilder, Value};
use frit_kernel::{Cell, Ty};

use super::Intrinsic;
use super::cells::{ACCESS, Location};
use super::clif::Clif;
use crate::{LANES, LaneSet};

const WORD: i64 = 4;
/// A permutation is worth it if it saves more loads than this.
const PERMUTATION_COST: usize = 2;

/// Where each word of a vector is, if it matters.
type Offsets = [Option<i64>; LANES];

/// A load of one, two or eight words, which are repeated to fill a vector.
#[derive(Clone, Copy)]
struct Fetch {
    start: i64,
    words: i64,
    is_permuted: bool,
}

impl Fetch {
    /// The best one that supplies the lowest word of `wanted`.
    fn best(wanted: &Offsets, bounds: &Range<i64>) -> Option<Self> {
        let (lowest, lane) = wanted.iter().zip(0..).filter_map(|(&offset, lane)| Some((offset?, lane))).min()?;
        let whole = LANES as i64;
        let in_place = |words| Self { start: lowest - lane % words * WORD, words, is_permuted: false };
        let permuted = Self { start: lowest.min(bounds.end - whole * WORD), words: whole, is_permuted: true };
        let merit = |fetch: &Self| {
            let cost = if fetch.is_permuted { PERMUTATION_COST } else { 0 };
            fetch.supplies(wanted).iter().count().saturating_sub(cost)
        };
        let is_inside = |fetch: &Self| bounds.start <= fetch.start && fetch.start + fetch.words * WORD <= bounds.end;
        // The last wins a tie, and the smallest load is the least likely to wait for a store or cross a cache line.
        [permuted, in_place(whole), in_place(2), in_place(1)].into_iter().filter(is_inside).max_by_key(merit)
    }

    /// Which of the loaded words is the one that a lane wants.
    fn source(self, wanted: &Offsets, lane: usize) -> Option<i64> {
        let distance = wanted[lane]? - self.start;
        let word = distance / WORD;
        let is_reached =
            if self.is_permuted { (0..self.words).contains(&word) } else { word == lane as i64 % self.words };
        (distance % WORD == 0 && is_reached).then_some(word)
    }

    fn supplies(self, wanted: &Offsets) -> LaneSet {
        LaneSet::from_fn(|lane| self.source(wanted, lane).is_some())
    }
}

impl Clif<'_> {
    /// Reads the cells of one part, if they are counted from one pointer and span a word.
    pub fn read_words(&mut self, cell: Cell, locations: &[Option<Location>]) -> Option<Value> {
        let (bytes, present) = (cell.bytes() as i64, locations.iter().flatten());
        let (&(pointer, _), offsets) = (present.clone().next()?, present.clone().map(|&(_, offset)| i64::from(offset)));
        let bounds = offsets.clone().min()?..offsets.max()? + bytes;
        let is_in_reach = bounds.end - bounds.start >= WORD && i32::try_from(bounds.end).is_ok();
        if !is_in_reach || present.clone().any(|&(other, _)| other != pointer) {
            return None;
        }
        let words_per_lane = LANES / locations.len();
        let exact: Offsets = array::from_fn(|word| {
            Some(i64::from(locations[word / words_per_lane]?.1) + (word % words_per_lane) as i64 * WORD)
        });
        // A narrow cell is read with its neighbours, and then picked out.
        let containing = |offset: i64| (offset - (offset - bounds.start) % WORD).min(bounds.end - WORD);
        let mut vector = self.blend_fetches(pointer, exact.map(|offset| offset.map(containing)), &bounds);
        if bytes < WORD {
            let counts = exact.map(|offset| offset.map_or(0, |offset| 8 * (offset - containing(offset)) as u64));
            let counts = self.constant_parts(Ty::I32, counts)[0];
            let lowered = self.ins().ushr(vector, counts);
            vector = self.and_constant(lowered, (1 << (8 * bytes)) - 1);
        }
        Some(self.bitcast(self.width.vector_type(cell.ty()), vector))
    }

    fn blend_fetches(&mut self, pointer: Value, mut wanted: Offsets, bounds: &Range<i64>) -> Value {
        let mut vector = None;
        while let Some(fetch) = Fetch::best(&wanted, bounds) {
            let (fetched, supplied) = (self.fetch(pointer, fetch, &wanted), fetch.supplies(&wanted));
            vector = Some(vector.map_or(fetched, |before| {
                let mask = self.constant_parts(Ty::Pred, array::from_fn(|lane| supplied.contains(lane).into()))[0];
                self.ins().blendv(mask, fetched, before)
            }));
            supplied.iter().for_each(|lane| wanted[lane] = None);
        }
        vector.expect("some word is wanted")
    }

    fn fetch(&mut self, pointer: Value, fetch: Fetch, wanted: &Offsets) -> Value {
        let ty = match fetch.words {
            1 => F32,
            2 => F64,
            _ => I32X8,
        };
        let loaded = self.ins().load(ty, ACCESS, pointer, fetch.start as i32);
        if fetch.is_permuted {
            let sources = array::from_fn(|lane| fetch.source(wanted, lane).map_or(lane as u64, |word| word as u64));
            let sources = self.constant_parts(Ty::I32, sources)[0];
            return self.intrinsic(Intrinsic::Permute, I32X8, &[loaded, sources]);
        }
        let vector = self.width.vector_of(ty.lane_type());
        let repeated = if ty.is_vector() { loaded } else { self.ins().splat(vector, loaded) };
        self.bitcast(I32X8, repeated)
    }
}
