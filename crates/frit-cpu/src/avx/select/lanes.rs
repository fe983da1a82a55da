//! The moving of lanes: into vectors, out of them, and within them.

use std::array;

use frit_kernel::{Binary, Ty};

use super::{Parts, Selector};
use crate::avx::format::{Format, XMM};
use crate::avx::opcodes::*;
use crate::avx::program::Operand::{Absent, Memory, Register};
use crate::avx::program::{Class, Operand, Virtual};
use crate::lanes::MAX_LANES;
use crate::vector::Value;

/// For each 32-bit word of a register, the word that it takes.
pub type Sources = [usize; MAX_LANES];

/// The immediate of a shuffle that picks four of four.
fn picks(picks: [usize; 4]) -> u8 {
    picks.iter().rev().fold(0, |bits, &pick| bits << 2 | pick as u8)
}

impl Selector<'_> {
    pub fn splat(&mut self, format: Format, scalar: Value) -> Virtual {
        match self.loaded.filter(|&(loaded, _)| loaded == scalar) {
            Some((_, address)) => self.produce(vbroadcast(format), [Absent, Memory(address), Absent]),
            None => self.broadcast(format, self.whole(scalar)),
        }
    }

    pub fn broadcast(&mut self, format: Format, mut scalar: Virtual) -> Virtual {
        if let Some([bits, ..]) = self.words(scalar) {
            return self.repeated(format, bits);
        }
        if self.program.class(scalar) == Class::General {
            if self.is_avx512() {
                return self.apply(VPBROADCAST_GENERAL.of(format).reads(0), [scalar]);
            }
            scalar = self.apply(VMOVD_FROM_GENERAL.on(format.scalar()), [scalar]);
        }
        self.apply(vbroadcast(format), [scalar])
    }

    /// A vector whose lanes `lane` gives one by one, in registers or in memory. Those that it leaves out hold anything.
    pub fn assemble(
        &mut self,
        format: Format,
        mut lane: impl FnMut(&mut Self, usize) -> Option<Operand<Virtual>>,
    ) -> Virtual {
        if self.is_avx512() {
            return self.by_quarters(format, |this, quarter, index, place| {
                lane(this, index).map_or(quarter, |scalar| this.insert(format.resized(XMM), quarter, scalar, place))
            });
        }
        // A broadcast from memory is only a load, and any vector unit can blend. Inserting would need the shuffle unit.
        let mut vector = None;
        for index in 0..format.lanes() {
            let everywhere = match lane(self, index) {
                Some(Register(scalar)) => self.broadcast(format, scalar),
                Some(cell) => self.produce(vbroadcast(format), [Absent, cell, Absent]),
                None => continue,
            };
            let words = if format.is_long() { 0b11 << (2 * index) } else { 1 << index };
            vector = Some(vector.map_or(everywhere, |before| self.blend_words(format, words, everywhere, before)));
        }
        vector.unwrap_or_else(|| self.repeated(format, 0))
    }

    /// Builds a vector from pieces of 128 bits, since each blend would take a mask register. A piece starts as zeros,
    /// and `insert` takes it, a lane's number in the vector, and that in the piece.
    pub fn by_quarters(
        &mut self,
        format: Format,
        mut insert: impl FnMut(&mut Self, Virtual, usize, usize) -> Virtual,
    ) -> Virtual {
        let (short, zero) = (format.resized(XMM), self.repeated(format, 0));
        let mut vector = zero;
        for quarter in 0..format.bytes / XMM {
            let mut lanes = zero;
            for index in 0..short.lanes() {
                lanes = insert(self, lanes, quarter * short.lanes() + index, index);
            }
            if quarter == 0 {
                vector = lanes;
            } else if lanes != zero {
                vector = self.apply(vinsert(format, XMM).byte(quarter as u8), [vector, lanes]);
            }
        }
        vector
    }

    /// Sets a lane of a short vector, and keeps those before it.
    fn insert(&mut self, format: Format, vector: Virtual, scalar: Operand<Virtual>, lane: usize) -> Virtual {
        let code = match (scalar, lane) {
            (Register(float), 0) if format.lane.is_float() => return float,
            (Register(_), 0) => VMOVD_FROM_GENERAL.on(format.scalar()),
            (_, 0) => vmov_load(format.scalar().bytes),
            (Register(_), _) if format.lane == Ty::F64 => VUNPCKLPD,
            (Register(_), _) if format.lane == Ty::F32 => VINSERTPS.byte((lane as u8) << 4),
            _ => VPINSRD.on(format.scalar()).byte(lane as u8),
        };
        self.produce(code, [if lane == 0 { Absent } else { Register(vector) }, scalar, Absent])
    }

    /// Applies an operation that has no vector instruction.
    pub fn lane_by_lane<const N: usize>(
        &mut self,
        from: Format,
        to: Format,
        args: [Virtual; N],
        op: impl Fn(&mut Self, [Virtual; N]) -> Virtual,
    ) -> Virtual {
        self.assemble(to, |this, lane| {
            let scalars = args.map(|arg| this.extract(from, arg, lane));
            Some(Register(op(this, scalars)))
        })
    }

    /// The 128 bits of a vector that have a lane, and the lane's number there.
    pub fn piece_with(&mut self, format: Format, vector: Virtual, lane: usize) -> (Virtual, usize) {
        let count = format.resized(XMM).lanes();
        let code = vextract(format, XMM).byte((lane / count) as u8);
        (if lane < count { vector } else { self.apply(code, [vector]) }, lane % count)
    }

    pub fn extract(&mut self, format: Format, vector: Virtual, lane: usize) -> Virtual {
        let (scalar, shuffle) = (format.scalar(), VPERMILPS.at(format.resized(XMM)));
        if let Some(words) = self.words(vector) {
            let bits = if format.is_long() { words[lane] } else { words[lane / 2] >> (lane % 2 * 32) & 0xffff_ffff };
            return if scalar.is_general() { self.integer(bits as i64) } else { self.repeated(format, bits) };
        }
        match (self.piece_with(format, vector, lane), scalar.is_general()) {
            ((piece, 0), true) => self.apply(VMOVD_TO_GENERAL.on(scalar), [piece]),
            ((piece, lane), true) => self.apply(VPEXTRD.on(scalar).byte(lane as u8), [piece]),
            ((piece, 0), false) => piece,
            ((piece, _), false) if format.is_long() => self.apply(shuffle.byte(picks([2, 3, 2, 3])), [piece]),
            ((piece, lane), false) => self.apply(shuffle.byte(picks([lane; 4])), [piece]),
        }
    }

    pub fn halves(&mut self, format: Format, vector: Virtual) -> Parts {
        [vector, self.apply(vextract(format, format.bytes / 2).byte(1), [vector])]
    }

    pub fn concatenate(&mut self, format: Format, halves: Parts) -> Virtual {
        self.apply(vinsert(format, format.bytes / 2).byte(1), halves)
    }

    /// The low halves of the 64-bit lanes of two parts.
    pub fn low_words(&mut self, parts: Parts) -> Virtual {
        let format = Format::new(Ty::I32, self.function.machine.lanes);
        if self.is_avx512() {
            return self.permute_two(format, parts, array::from_fn(|word| 2 * word));
        }
        let interleaved = self.apply(VSHUFPS.byte(picks([0, 2, 0, 2])), parts);
        self.apply(VPERMPD.at(format).byte(picks([0, 2, 1, 3])), [interleaved])
    }

    pub fn permute(&mut self, vector: Value, sources: Value) -> Parts {
        let (ty, format, parts) = (self.function.ty(vector), self.format_of(vector), self.virtuals[vector]);
        let (lanes, lane_words) = (self.function.machine.lanes, format.scalar().words());
        if let Some(known) = self.function.as_lanes(sources) {
            return self.each_part(ty, |this, part| {
                let source = |lane: usize| known[(part * format.lanes() + lane) % lanes] as usize % lanes;
                let words = array::from_fn(|word| source(word / lane_words) * lane_words + word % lane_words);
                this.permute_two(format, parts, words)
            });
        }
        if !format.is_long() {
            return [self.apply(VPERMPS.at(format), [self.whole(sources), parts[0]]); 2];
        }
        let (long, short) = (format.view(Ty::I64), format.view(Ty::I32));
        let halves = self.halves(self.format_of(sources), self.whole(sources));
        self.each_part(ty, |this, part| {
            // Lane `n` is made of the words `2n` and `2n + 1`.
            let sources = this.apply(VPMOVZXDQ.widening(long), [halves[part]]);
            let [low, high] = [1, 33].map(|count| this.shift_by(Binary::Shl, long, sources, count));
            let even = this.binary(Binary::Or, long, low, high);
            let words = this.with_constant(VPOR.at(long), long, even, 1 << 32);
            if this.is_avx512() {
                return this.apply(VPERMT2PS.at(format), [parts[0], parts[1], words]);
            }
            let [first, second] = parts.map(|part| this.apply(VPERMPS.at(format), [words, part]));
            let is_second = this.shift_by(Binary::Shl, short, words, 31 - short.lanes().ilog2());
            this.apply(VBLENDVPS, [first, second, is_second])
        })
    }

    /// Picks words from one register followed by another.
    pub fn permute_two(&mut self, format: Format, [a, b]: Parts, sources: Sources) -> Virtual {
        let count = format.words();
        let from_b: u64 = (0..count).map(|word| u64::from(sources[word] >= count) << word).sum();
        let within = sources.map(|source| source % count);
        match from_b.count_ones() as usize {
            0 => self.permute_words(format, a, within),
            all if all == count => self.permute_words(format, b, within),
            _ if self.is_avx512() => {
                let indices = self.tabulated(format.view(Ty::I32), |word| sources[word] as u64);
                self.apply(VPERMT2PS.at(format), [a, b, indices])
            }
            _ => {
                let [a, b] = [a, b].map(|part| self.permute_words(format, part, within));
                self.blend_words(format, from_b, b, a)
            }
        }
    }

    /// The general permutation is slow, and takes a register for its indices. Most patterns have a quicker one.
    pub fn permute_words(&mut self, format: Format, a: Virtual, sources: Sources) -> Virtual {
        let is = |expected: &dyn Fn(usize) -> usize| (0..format.words()).all(|word| sources[word] == expected(word));
        // What the first four pieces of so many words take, each.
        let firsts = |piece: usize| array::from_fn::<_, 4, _>(|index| sources[index * piece] / piece % 4);
        let (words, pairs, quads) = (firsts(1), firsts(2), firsts(4));
        if is(&|word| word) {
            a
        } else if is(&|word| word / 4 * 4 + words[word % 4]) {
            self.apply(VPERMILPS.at(format).byte(picks(words)), [a])
        } else if format.bytes == self.function.machine.isa.vector_bytes() && is(&|word| quads[word / 4] * 4 + word % 4)
        {
            self.apply(vshuffle_quads(format, quads), [a, a])
        } else if is(&|word| word / 8 * 8 + pairs[word / 2 % 4] * 2 + word % 2) {
            self.apply(VPERMPD.at(format).byte(picks(pairs)), [a])
        } else {
            let indices = self.tabulated(format.view(Ty::I32), |word| sources[word] as u64);
            self.apply(VPERMPS.at(format), [indices, a])
        }
    }
}
