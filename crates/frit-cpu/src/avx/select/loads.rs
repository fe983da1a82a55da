//! Loads of vectors. Cells that lie at known distances, though not in a row, are read with as few loads as may be.
//! Others are read one by one: on Zen 5 that takes 5.7 ns for 16 lanes, and the gather instruction 5.5.
//!
//! A register is made of *words* of 32 bits. Each *fetch* supplies several of them, and the fetches are blended. None
//! reaches outside the range from the lowest cell to the highest, all of which belongs to one memory.

use std::array;
use std::ops::Range;

use frit_kernel::{Binary, Cell, Ty};
use smallvec::SmallVec;

use super::runs::Run;
use super::{Parts, Selector};
use crate::avx::format::{Format, XMM};
use crate::avx::opcodes::*;
use crate::avx::program::Operand::{Absent, Memory, Register};
use crate::avx::program::Virtual;
use crate::lanes::{LaneSet, MAX_LANES};
use crate::vector::{Access, Type, Value};

const WORD: i64 = 4;
/// A permutation is worth it if it saves more loads than this.
const PERMUTATION_COST: usize = 2;

/// Where each word of a register is, if it matters.
type Offsets = [Option<i64>; MAX_LANES];

/// A load of some words, which are repeated to fill a register.
#[derive(Clone, Copy)]
struct Fetch {
    start: i64,
    words: i64,
    is_permuted: bool,
    supplies: LaneSet,
}

impl Fetch {
    fn new(start: i64, words: i64, is_permuted: bool, wanted: &Offsets) -> Self {
        let is_reached = |lane: usize, distance: i64| match is_permuted {
            true => distance % WORD == 0 && (0..words * WORD).contains(&distance),
            false => distance == (lane as i64 & (words - 1)) * WORD,
        };
        let supplies = LaneSet::from_fn(|lane| wanted[lane].is_some_and(|offset| is_reached(lane, offset - start)));
        Self { start, words, is_permuted, supplies }
    }

    /// The best one that supplies the lowest word of `wanted`, for a register of `whole` words.
    fn best(wanted: &Offsets, bounds: &Range<i64>, whole: i64) -> Option<Self> {
        let (lowest, lane) = wanted.iter().zip(0..).filter_map(|(&offset, lane)| Some((offset?, lane))).min()?;
        let sizes = [whole, 8, 4, 2, 1].into_iter().filter(|&words| words <= whole);
        let in_place = sizes.clone().map(|words| (lowest - lane % words * WORD, words, false));
        let longest = sizes.filter(|&words| words >= 4 && words * WORD <= bounds.end - bounds.start).take(1);
        let permuted = longest.map(|words| (lowest.min(bounds.end - words * WORD), words, true));
        let inside = permuted
            .chain(in_place)
            .filter(|&(start, words, _)| bounds.start <= start && start + words * WORD <= bounds.end);
        let fetches = inside.map(|(start, words, is_permuted)| Self::new(start, words, is_permuted, wanted));
        // The last wins a tie, and the smallest load is the least likely to wait for a store or cross a cache line.
        fetches
            .max_by_key(|fetch| fetch.supplies.len().saturating_sub(usize::from(fetch.is_permuted) * PERMUTATION_COST))
    }

    /// Which of the loaded words a lane wants, if this supplies it.
    fn source(self, wanted: &Offsets, lane: usize) -> Option<usize> {
        wanted[lane].filter(|_| self.supplies.contains(lane)).map(|offset| ((offset - self.start) / WORD) as usize)
    }
}

impl Selector<'_> {
    pub fn load_lanes(&mut self, access: &Access) -> Parts {
        self.stage_indices(access);
        let (ty, cell) = (Type::vector(access.cell.ty()), access.cell);
        let format = self.format(ty);
        self.each_part(ty, |this, part| {
            let lanes = part * format.lanes()..(part + 1) * format.lanes();
            match this.runs(access, part).as_deref() {
                Some(&[run]) => return this.load_run(access, run),
                // One fetch repeats a run that both halves want.
                Some(&[a, b]) if a.offset != b.offset || a.mask.is_some() || cell.bytes() < 4 => {
                    let halves = [a, b].map(|run| this.load_run(access, run));
                    return this.concatenate(format, halves);
                }
                _ => {}
            }
            match this.load_bytes(access, format).or_else(|| this.load_words(access, format, lanes.start)) {
                Some(vector) => vector,
                None if cell.bytes() < 4 => this.assemble_narrow(access, format),
                None => this.assemble(format, |this, lane| this.lane_address(access, lanes.start + lane).map(Memory)),
            }
        })
    }

    fn load_run(&mut self, access: &Access, Run { offset, format, mask }: Run) -> Virtual {
        let code = match (access.cell.bytes() < 4, mask) {
            (true, None) => vpmovzx(access.cell, format),
            (true, Some(_)) => vpmovzx(access.cell, format).masked(),
            (false, None) => vmov_load(format.bytes),
            (false, Some(_)) => vmov_masked(format),
        };
        let address = self.address(access.pointer, offset);
        self.produce(code, [Absent, Memory(address), mask.map_or(Absent, Register)])
    }

    /// Reads the part that starts at lane `first`, if that takes fewer loads than it has lanes.
    fn load_words(&mut self, access: &Access, format: Format, first: usize) -> Option<Virtual> {
        let (bytes, lane_words) = (access.cell.bytes() as i64, format.scalar().words());
        let exact: Offsets = array::from_fn(|word| {
            let lane = first + word / lane_words;
            let is_wanted = word < format.words() && access.lanes.contains(lane) && access.index.is_none();
            is_wanted.then(|| access.offsets[lane] + (word % lane_words) as i64 * WORD)
        });
        let bounds = *exact.iter().flatten().min()?..exact.iter().flatten().max()? + bytes.min(WORD);
        if bounds.end - bounds.start < WORD {
            return None;
        }
        // A narrow cell is read with its neighbours, and then picked out.
        let containing = |offset: i64| (offset - (offset - bounds.start) % WORD).min(bounds.end - WORD);
        let wanted = exact.map(|offset| offset.map(containing));
        let fetches = self.plan_fetches(wanted, &bounds, format, access.cell)?;
        let mut vector = self.blend_fetches(access.pointer, &fetches, &wanted, format.view(Ty::I32));
        if bytes < WORD {
            let counts = self.tabulated(format, |lane| exact[lane].map_or(0, |at| 8 * (at - containing(at)) as u64));
            let lowered = self.binary(Binary::UShr, format, vector, counts);
            vector = self.with_constant(VPAND.at(format), format, lowered, (1 << (8 * bytes)) - 1);
        }
        Some(vector)
    }

    fn plan_fetches(
        &self,
        mut wanted: Offsets,
        bounds: &Range<i64>,
        format: Format,
        cell: Cell,
    ) -> Option<SmallVec<[Fetch; 8]>> {
        let lanes = wanted.iter().flatten().count() / format.scalar().words();
        // A narrow cell that is read alone has to pass through a general register.
        let most = if cell.bytes() < 4 { lanes } else { lanes - 1 };
        // Each blend takes a mask register, which costs about as much as another load.
        let most = if self.is_avx512() { lanes / 2 } else { most };
        let mut fetches = SmallVec::new();
        while let Some(fetch) = Fetch::best(&wanted, bounds, format.words() as i64) {
            if fetches.len() == most || fetch.supplies == LaneSet::EMPTY {
                return None;
            }
            fetch.supplies.iter().for_each(|lane| wanted[lane] = None);
            fetches.push(fetch);
        }
        Some(fetches)
    }

    fn blend_fetches(&mut self, pointer: Value, fetches: &[Fetch], wanted: &Offsets, format: Format) -> Virtual {
        let mut vector = None;
        // The words of `vector` that the lanes want. One instruction permutes two registers, so they may be anywhere.
        let mut places: [usize; MAX_LANES] = array::from_fn(|lane| lane);
        for &fetch in fetches {
            let (address, bytes) = (self.address(pointer, fetch.start), (fetch.words * WORD) as usize);
            let code = match bytes {
                _ if bytes == format.bytes || fetch.is_permuted => vmov_load(bytes),
                ..XMM => vbroadcast(format.view(if fetch.words == 1 { Ty::F32 } else { Ty::F64 })),
                _ => vbroadcast_piece(format, bytes),
            };
            let mut fetched = self.produce(code, [Absent, Memory(address), Absent]);
            let source = |lane: usize| fetch.source(wanted, lane).filter(|_| fetch.is_permuted).unwrap_or(lane);
            if self.is_avx512() {
                let Some(before) = vector else {
                    (vector, places) = (Some(fetched), array::from_fn(source));
                    continue;
                };
                if fetch.is_permuted || (0..MAX_LANES).any(|lane| places[lane] != lane) {
                    let pick =
                        |lane| if fetch.supplies.contains(lane) { format.words() + source(lane) } else { places[lane] };
                    vector = Some(self.permute_two(format, [before, fetched], array::from_fn(pick)));
                    places = array::from_fn(|lane| lane);
                    continue;
                }
            }
            fetched = self.permute_words(format, fetched, array::from_fn(source));
            let supplied = fetch.supplies.0.into();
            vector = Some(vector.map_or(fetched, |before| self.blend_words(format, supplied, fetched, before)));
        }
        let vector = vector.expect("some word is wanted");
        if self.is_avx512() {
            return self.permute_words(format, vector, places);
        }
        vector
    }
}
