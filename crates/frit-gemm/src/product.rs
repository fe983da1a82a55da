//! A batch of matmuls, shared out over threads.

use std::ops::Range;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use bytemuck::cast_slice_mut;
use frit_simd::{VECTOR_BYTES, Vector};
use frit_types::MatmulSizes;
use frit_workers::share;

use crate::Machine;
use crate::epilogue::{self, Epilogue, Rectangle, Sums};
use crate::factor::Factor;
use crate::pack::Underflow;
use crate::tile::{Tile, Workspace};
use crate::tiling::{Tiling, cut};
use crate::word::Word;

pub struct Product<'a> {
    pub sizes: MatmulSizes,
    /// Whether the result is `[rows, batch, columns]`, as with the groups of a convolution.
    pub side_by_side: bool,
    pub factors: [Factor<'a>; 2],
    pub epilogue: Epilogue<'a>,
}

/// What a thread takes at a time: the same tile of some members.
struct Part<'a> {
    members: Range<usize>,
    rows: Range<usize>,
    columns: Range<usize>,
    result: Rectangle<'a>,
}

impl Product<'_> {
    /// Numbers that the fastest words would flush are rare. So it starts with those, and starts again if it meets one.
    pub fn compute(&self, machine: Machine, result: &mut [u8]) {
        if self.compute_in(Word::fastest(machine.instructions, self.factors[0].dtype), machine, result).is_err() {
            self.compute_in(Word::F32, machine, result).unwrap_or_else(|_| unreachable!("`f32` flushes nothing"));
        }
    }

    fn compute_in(&self, word: Word, machine: Machine, result: &mut [u8]) -> Result<(), Underflow> {
        let tiling = Tiling::new(self.sizes, self.side_by_side, self.factors[1].along_terms, word, machine.cores);
        let (runs, sum) = (cut(0..self.sizes.terms, tiling.split_terms), word.sum());
        if tiling.split_terms >= self.sizes.terms {
            return self.sum_runs(word, machine, &tiling, &self.epilogue, runs.zip([result]));
        }
        let bytes = result.len() / self.epilogue.result.bytes() * sum.bytes();
        let mut partial = vec![0u64; (runs.clone().count() * bytes).div_ceil(size_of::<u64>())];
        let partial = &mut cast_slice_mut(&mut partial)[..runs.clone().count() * bytes];
        self.sum_runs(word, machine, &tiling, &Epilogue::plain(sum), runs.zip(partial.chunks_mut(bytes)))?;
        share(machine.threads, self.parts(&tiling, result, self.epilogue.result.bytes()), |mut part| {
            let columns = part.columns.len();
            let mut vectors = vec![Vector::ZERO; (columns * sum.bytes()).div_ceil(VECTOR_BYTES)];
            for (member, row) in part.members.flat_map(|member| part.rows.clone().map(move |row| (member, row))) {
                let place = self.place(member, row, part.columns.start);
                let first = (place[0] * part.result.width + place[1]) * sum.bytes();
                vectors.fill(Vector::ZERO);
                for sums in partial.chunks(bytes) {
                    epilogue::add(&mut vectors, &sums[first..][..columns * sum.bytes()], sum);
                }
                let sums = Sums { vectors: &mut vectors, stride: 0, rows: 1, columns };
                self.epilogue.finish(machine.instructions, sums, place, &mut part.result);
            }
        });
        Ok(())
    }

    /// Sums each run of terms into an array of its own.
    fn sum_runs<'r>(
        &self,
        word: Word,
        Machine { instructions, threads, .. }: Machine,
        tiling: &Tiling,
        epilogue: &Epilogue,
        runs: impl Iterator<Item = (Range<usize>, &'r mut [u8])>,
    ) -> Result<(), Underflow> {
        let parts = runs.flat_map(|(terms, result)| {
            self.parts(tiling, result, epilogue.result.bytes()).into_iter().map(move |part| (terms.clone(), part))
        });
        let (underflows, factors, block_terms) = (AtomicBool::new(false), &self.factors, tiling.block_terms);
        share(threads, parts.collect(), |(terms, Part { members, rows, columns, mut result })| {
            Workspace::with(|workspace| {
                for member in members.take_while(|_| !underflows.load(Relaxed)) {
                    let mut finish = |sums: Sums, row| {
                        epilogue.finish(instructions, sums, self.place(member, row, columns.start), &mut result);
                    };
                    let (rows, columns) = (rows.clone(), columns.clone());
                    let tile = Tile { instructions, word, factors, member, rows, columns, block_terms };
                    if tile.compute(terms.clone(), workspace, &mut finish).is_err() {
                        underflows.store(true, Relaxed);
                    }
                }
            });
        });
        if underflows.into_inner() { Err(Underflow) } else { Ok(()) }
    }

    /// Where an element of a member lies, with the whole result as one matrix.
    fn place(&self, member: usize, row: usize, column: usize) -> [usize; 2] {
        match self.side_by_side {
            true => [row, member * self.sizes.columns + column],
            false => [member * self.sizes.rows + row, column],
        }
    }

    /// Cuts up a result whose elements have a `size`.
    fn parts<'r>(&self, tiling: &Tiling, mut result: &'r mut [u8], size: usize) -> Vec<Part<'r>> {
        let MatmulSizes { batch, rows, columns, .. } = self.sizes;
        let [stacked, beside] = if self.side_by_side { [1, batch] } else { [batch, 1] };
        let (width, mut parts) = (beside * columns, Vec::new());
        let tiles = |members: usize, length: usize, tile: usize| {
            cut(0..members, tiling.members)
                .flat_map(move |members| cut(0..length, tile).map(move |own| (members.clone(), own)))
        };
        for (stacked, rows) in tiles(stacked, rows, tiling.rows) {
            let (first, height) = (parts.len(), stacked.len() * rows.len());
            parts.extend(tiles(beside, columns, tiling.columns).map(|(beside, columns)| {
                let members = if self.side_by_side { beside } else { stacked.clone() };
                let corner = self.place(members.start, rows.start, columns.start);
                Part { members, rows: rows.clone(), columns, result: Rectangle { corner, width, pieces: Vec::new() } }
            }));
            let mut take = |elements: usize| result.split_off_mut(..elements * size).expect("the result has its size");
            if let [only] = &mut parts[first..] {
                only.result.pieces.push(take(height * width));
                continue;
            }
            parts[first..].iter_mut().for_each(|part| part.result.pieces.reserve(height));
            for _ in 0..height {
                for part in &mut parts[first..] {
                    let members = if self.side_by_side { part.members.len() } else { 1 };
                    part.result.pieces.push(take(members * part.columns.len()));
                }
            }
        }
        parts
    }
}
