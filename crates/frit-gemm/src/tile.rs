//! The loops over one tile: blocks of terms, bands of rows, and strips.

use std::cell::Cell;
use std::ops::Range;

use bytemuck::cast_slice;
use frit_simd::{Instructions, VECTOR_BYTES, Vector, room};

use crate::epilogue::{self, Sums};
use crate::factor::{Factor, Lines};
use crate::microkernel::{self, BLOCK_VECTORS, Job, Panels, STRIP_ROWS};
use crate::pack::{Packer, Places, Underflow};
use crate::tiling::cut;
use crate::word::Word;

/// The rows that are asked of the left factor at once: whole strips, and whole squares to transpose.
const BAND_ROWS: usize = 96;
/// Between packed rows. One more vector than a block has keeps them out of each other's sets in the cache.
const ROW_VECTORS: usize = BLOCK_VECTORS + 1;
/// A factor that needs no conversion is read where it lies, if each word takes part in at most so many passes of a
/// microkernel.
const FEW_PASSES: usize = 2;
/// The most blocks that are added in turn. A longer sum is halved, so that its error does not grow with its length.
const BLOCKS_IN_TURN: usize = 64;

/// A thread's buffers. It keeps them, because fresh pages would take longer than a small matmul. They come to a few
/// megabytes at most.
#[derive(Default)]
pub struct Workspace {
    packed: Packed,
    sums: Vec<Vector>,
}

#[derive(Default)]
struct Packed {
    band: Vec<Vector>,
    panels: Vec<Vector>,
    gathered: [Vec<Vector>; 2],
    /// Words that have yet to be transposed.
    crossed: Vec<Vector>,
}

impl Workspace {
    pub fn with<R>(work: impl FnOnce(&mut Self) -> R) -> R {
        thread_local!(static OWN: Cell<Workspace> = Cell::default());
        let mut own = OWN.take();
        let result = work(&mut own);
        OWN.set(own);
        result
    }
}

/// Takes finished sums, and the row of their member that they start at.
type Finish<'a> = &'a mut dyn FnMut(Sums, usize);

pub struct Tile<'a> {
    pub instructions: Instructions,
    pub word: Word,
    pub factors: &'a [Factor<'a>; 2],
    pub member: usize,
    pub rows: Range<usize>,
    pub columns: Range<usize>,
    pub block_terms: usize,
}

impl Tile<'_> {
    pub fn compute(&self, terms: Range<usize>, workspace: &mut Workspace, finish: Finish) -> Result<(), Underflow> {
        // Sums that are finished at once need room for only one strip.
        let rows = if terms.len() <= self.block_terms { STRIP_ROWS } else { self.rows.len() };
        let sums = room(&mut workspace.sums, rows.next_multiple_of(STRIP_ROWS) * self.stride());
        if terms.len() <= BLOCKS_IN_TURN * self.block_terms {
            return self.sum_in_turn(terms, sums, &mut workspace.packed, Some(finish));
        }
        self.sum_pairwise(terms, sums, &mut workspace.packed)?;
        finish(Sums { vectors: sums, stride: self.stride(), rows, columns: self.columns.len() }, self.rows.start);
        Ok(())
    }

    fn panels(&self) -> usize {
        self.columns.len().div_ceil(self.word.lanes())
    }

    /// Between the rows of the sums. An odd one keeps them out of each other's sets in the cache.
    fn stride(&self) -> usize {
        self.panels() | 1
    }

    fn sum_pairwise(&self, terms: Range<usize>, sums: &mut [Vector], packed: &mut Packed) -> Result<(), Underflow> {
        if terms.len() <= BLOCKS_IN_TURN * self.block_terms {
            return self.sum_in_turn(terms, sums, packed, None);
        }
        let middle = terms.start + (terms.len() / 2).next_multiple_of(self.block_terms);
        self.sum_pairwise(terms.start..middle, sums, packed)?;
        let mut later = vec![Vector::ZERO; sums.len()];
        self.sum_pairwise(middle..terms.end, &mut later, packed)?;
        epilogue::add(sums, cast_slice(&later), self.word.sum());
        Ok(())
    }

    fn sum_in_turn(
        &self,
        terms: Range<usize>,
        sums: &mut [Vector],
        packed: &mut Packed,
        mut finish: Option<Finish>,
    ) -> Result<(), Underflow> {
        let Packed { band, panels, gathered: [left_room, right_room], crossed } = packed;
        let (stride, left) = (self.stride(), self.factors[0]);
        let reuses_strip = finish.is_some() && terms.len() <= self.block_terms;
        let packed_steps = [ROW_VECTORS * VECTOR_BYTES, VECTOR_BYTES / self.word.lanes()];
        let band = room(band, BAND_ROWS * ROW_VECTORS);
        for block in cut(terms.clone(), self.block_terms) {
            let words = block.len().div_ceil(self.word.terms());
            let right = self.lines(1, self.columns.clone(), block.clone(), right_room);
            let panels = self.right_in_place(right).map_or_else(|| self.pack_right(right, panels, crossed), Ok)?;
            for rows in cut(self.rows.clone(), BAND_ROWS) {
                let lines = self.lines(0, rows.clone(), block.clone(), left_room);
                let in_place = self.left_in_place(lines);
                if !left.along_terms && in_place.is_none() {
                    self.pack_band(lines, band, crossed)?;
                }
                for strip in cut(rows.clone(), STRIP_ROWS) {
                    let first = strip.start - rows.start;
                    let packed = if let Some(steps) = in_place {
                        (&lines.bytes[first * steps[0]..], steps)
                    } else if left.along_terms {
                        let to = Places { vectors: band, down: ROW_VECTORS, across: 1 };
                        self.packer(0).pack(lines.from(first, STRIP_ROWS), to)?;
                        (cast_slice(band), packed_steps)
                    } else {
                        (cast_slice(&band[first * ROW_VECTORS..]), packed_steps)
                    };
                    let sums = &mut sums[if reuses_strip { 0 } else { (strip.start - self.rows.start) * stride }..];
                    let (rows, adds) = (strip.len(), block.start > terms.start);
                    let job = Job { strip: packed, rows, panels, words, sums, stride, adds };
                    microkernel::multiply(self.instructions, self.word, job);
                    if let Some(finish) = finish.as_mut().filter(|_| block.end == terms.end) {
                        finish(Sums { vectors: sums, stride, rows, columns: self.columns.len() }, strip.start);
                    }
                }
            }
        }
        Ok(())
    }

    fn packer(&self, side: usize) -> Packer {
        let Factor { dtype, along_terms, .. } = self.factors[side];
        Packer { instructions: self.instructions, dtype, word: self.word, is_left: side == 0, along_terms }
    }

    /// Some terms of some rows of the left factor, or of columns of the right one.
    fn lines<'a>(
        &'a self,
        side: usize,
        own: Range<usize>,
        terms: Range<usize>,
        room: &'a mut Vec<Vector>,
    ) -> Lines<'a> {
        let Factor { source, along_terms, .. } = self.factors[side];
        let [lines, part] = if along_terms { [own, terms] } else { [terms, own] };
        source.lines(self.member, lines, part, room)
    }

    /// The bytes to the next row and to the next word. Columns have to be so close that a block of them takes no more
    /// of the first-level cache than two packed strips.
    fn left_in_place(&self, lines: Lines) -> Option<[usize; 2]> {
        let (Factor { dtype, along_terms, .. }, size) = (self.factors[0], VECTOR_BYTES / self.word.lanes());
        let is_close = along_terms || lines.stride <= 2 * STRIP_ROWS * size;
        let steps = if along_terms { [lines.stride, size] } else { [size, lines.stride] };
        (dtype == self.word.sum() && is_close && self.panels() <= 2 * FEW_PASSES).then_some(steps)
    }

    /// The last panel may take in other numbers, which only reach sums that are left out.
    fn right_in_place<'a>(&self, lines: Lines<'a>) -> Option<Panels<'a>> {
        let Factor { dtype, along_terms, .. } = self.factors[1];
        let panels = Panels { bytes: lines.bytes, count: self.panels(), down: lines.stride, across: VECTOR_BYTES };
        let suits = dtype == self.word.sum() && !along_terms && self.rows.len() <= FEW_PASSES * STRIP_ROWS;
        (suits && panels.have(lines.count)).then_some(panels)
    }

    fn pack_right<'a>(
        &self,
        lines: Lines,
        panels: &'a mut Vec<Vector>,
        crossed: &mut Vec<Vector>,
    ) -> Result<Panels<'a>, Underflow> {
        let (packer, lanes) = (self.packer(1), self.word.lanes());
        let words = (if packer.along_terms { lines.length } else { lines.count }).div_ceil(self.word.terms());
        // One more vector keeps the panels out of each other's sets in the cache.
        let (count, across) = (self.panels(), (words + 1) * VECTOR_BYTES);
        let packed = |vectors: &'a [Vector]| Panels { bytes: cast_slice(vectors), count, down: VECTOR_BYTES, across };
        // The last square of a panel spills into the next one, which is written later.
        let panels = room(panels, count * (words + 1) + lanes);
        if !packer.along_terms {
            packer.pack(lines, Places { vectors: panels, down: 1, across: words + 1 })?;
            return Ok(packed(panels));
        }
        let crossed = room(crossed, lanes * ROW_VECTORS);
        for panel in 0..self.panels() {
            let own = lines.from(panel * lanes, lanes);
            packer.pack(own, Places { vectors: crossed, down: ROW_VECTORS, across: 1 })?;
            for square in 0..words.div_ceil(lanes) {
                let to = &mut panels[panel * (words + 1) + square * lanes..];
                self.instructions.transpose(lanes, (&crossed[square..], ROW_VECTORS), (to, 1));
            }
        }
        Ok(packed(panels))
    }

    /// For a left factor whose lines are columns.
    fn pack_band(&self, lines: Lines, band: &mut [Vector], crossed: &mut Vec<Vector>) -> Result<(), Underflow> {
        let lanes = self.word.lanes();
        let (squares, square_terms) = (lines.length.div_ceil(lanes), lanes * self.word.terms());
        let crossed = room(crossed, squares * lanes);
        for (at, terms) in cut(0..lines.count, square_terms).enumerate() {
            debug_assert!(at < BLOCK_VECTORS);
            let to = Places { vectors: crossed, down: 1, across: lanes };
            self.packer(0).pack(lines.from(terms.start, square_terms), to)?;
            for square in 0..squares {
                let to = &mut band[square * lanes * ROW_VECTORS + at..];
                self.instructions.transpose(lanes, (&crossed[square * lanes..], 1), (to, ROW_VECTORS));
            }
        }
        Ok(())
    }
}
