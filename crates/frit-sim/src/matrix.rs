//! Tensor cores, and the copies that feed them.

use frit_kernel::{Mem, MmaType, Tile, eval};

use crate::Fault;
use crate::decode::{Copy, Matrix, Mma, Pointer};
use crate::heap::poison;
use crate::lanes::{LANES, MAX_LANES, Mask, RowId, active};
use crate::memory::{Memories, Shared, Touch};
use crate::races::Kind;
use crate::warp::Warp;

/// The most terms in one step.
const DEPTH: usize = 16;

/// A row of a left operand, or a column of a right one.
type Line = [f64; DEPTH];

/// A copy that has been started and not yet awaited.
pub struct InFlight {
    mem: Mem,
    cells: [usize; MAX_LANES],
    count: usize,
    mask: Mask,
    data: [[u8; 16]; LANES],
}

impl Warp {
    /// The destination is written twice, now with garbage and at the wait with the data. So any access between the two
    /// races, or reads garbage.
    pub fn start_copy(&mut self, copy: &Copy, memories: &mut Memories, shared: &mut Shared) -> Result<(), Fault> {
        let (mask, count, sources) = (self.mask & self.rows.ballot(copy.when), copy.cells, self.cells(copy.from));
        let (reading, width) = (mask & self.rows.ballot(copy.reads), memories.cell_bytes(copy.from.mem));
        let touch = Touch { kind: Kind::Read, mem: copy.from.mem, cells: &sources, count, mask: reading };
        let (source, mut data) = (memories.touch(touch, self, shared)?, [[0; 16]; LANES]);
        for lane in active(reading) {
            data[lane][..count * width].copy_from_slice(&source[sources[lane] * width..][..count * width]);
        }
        let mut copy = InFlight { mem: copy.to.mem, cells: self.cells(copy.to), count, mask, data };
        poison(copy.data.as_flattened_mut());
        self.land(&copy, memories, shared)?;
        self.copies.push((self.batches, InFlight { data, ..copy }));
        Ok(())
    }

    pub fn await_copies(&mut self, spared: usize, memories: &mut Memories, shared: &mut Shared) -> Result<(), Fault> {
        self.batches += 1;
        let due = self.copies.partition_point(|(batch, _)| batch + spared < self.batches);
        self.copies[..due].iter().try_for_each(|(_, copy)| self.land(copy, memories, shared))?;
        self.copies.drain(..due);
        Ok(())
    }

    fn land(&self, copy: &InFlight, memories: &mut Memories, shared: &mut Shared) -> Result<(), Fault> {
        let &InFlight { mem, ref cells, count, mask, ref data } = copy;
        let width = memories.cell_bytes(mem);
        let bytes = memories.touch(Touch { kind: Kind::Write, mem, cells, count, mask }, self, shared)?;
        active(mask).for_each(|lane| {
            bytes[cells[lane] * width..][..count * width].copy_from_slice(&data[lane][..count * width])
        });
        Ok(())
    }

    pub fn load_matrices(
        &mut self,
        to: &[RowId],
        from: Pointer,
        transposed: bool,
        memories: &mut Memories,
        shared: &mut Shared,
    ) -> Result<(), Fault> {
        let (cells, width) = (self.cells(from), memories.cell_bytes(from.mem));
        let mask = (1 << (8 * to.len())) - 1;
        let touch = Touch { kind: Kind::Read, mem: from.mem, cells: &cells, count: 16 / width, mask };
        let bytes = memories.touch(touch, self, shared)?;
        for (matrix, &row) in to.iter().enumerate() {
            let half = |line: usize, column: usize| half(bytes, cells[8 * matrix + line] * width / 2 + column);
            let element = |line, column| if transposed { half(column, line) } else { half(line, column) };
            self.rows.low[row as usize] =
                std::array::from_fn(|lane| element(lane / 4, lane % 4 * 2) | element(lane / 4, lane % 4 * 2 + 1) << 16);
        }
        Ok(())
    }

    pub fn mma(&mut self, mma: &Mma, memories: &mut Memories, shared: &mut Shared) -> Result<(), Fault> {
        let &Mma { mma_type, ref to, ref accumulators, ref steps } = mma;
        let group = memories.program.group;
        let first_row = 16 * (self.first_thread as usize / LANES % group);
        let mut totals: Vec<_> = accumulators.iter().map(|&row| self.rows.low[row as usize]).collect();
        for [left, right] in steps {
            let mut lines = |matrix: &Matrix, wanted: std::ops::Range<usize>| match matrix {
                Matrix::Fragment(rows) => Ok(self.fragment(mma_type, rows, wanted.len())),
                Matrix::Tile(at, tile) => self.tile(mma_type, *at, tile, wanted, memories, shared),
            };
            let (rows, columns) = (lines(left, first_row..first_row + 16)?, lines(right, 0..2 * accumulators.len())?);
            for (i, total) in totals.iter_mut().enumerate() {
                for (lane, bits) in total.iter_mut().enumerate() {
                    let (row, column) =
                        (&rows[lane / 4 + 8 * (i / 2 % 2)], &columns[8 * (i / 4) + 2 * (lane % 4) + i % 2]);
                    let terms = row.iter().zip(column).take(mma_type.depth());
                    *bits = eval::from_float(
                        mma_type.accumulator(),
                        terms.fold(eval::float(mma_type.accumulator(), *bits), |sum, (a, b)| sum + a * b),
                    );
                }
            }
        }
        to.iter().zip(totals).for_each(|(&row, total)| self.rows.low[row as usize] = total);
        Ok(())
    }

    fn fragment(&self, mma_type: MmaType, rows: &[RowId], count: usize) -> Vec<Line> {
        let (mut lines, halves) = (vec![[0.0; DEPTH]; count], count / 8);
        let (per_word, bits) = (4usize.div_ceil(mma_type.cell().bytes()), 8 * mma_type.cell().bytes());
        for (i, &row) in rows.iter().enumerate() {
            for (lane, &word) in self.rows.low[row as usize].iter().enumerate() {
                let line = &mut lines[lane / 4 + 8 * (i % halves)][per_word * (lane % 4 + 4 * (i / halves))..];
                (0..per_word).for_each(|k| line[k] = eval::mma_type(mma_type, word >> (bits * k)));
            }
        }
        lines
    }

    fn tile(
        &self,
        mma_type: MmaType,
        at: Pointer,
        tile: &Tile,
        wanted: std::ops::Range<usize>,
        memories: &mut Memories,
        shared: &mut Shared,
    ) -> Result<Vec<Line>, Fault> {
        let starts = self.cells(at);
        if starts[..LANES] != [starts[0]; LANES] || starts[0] % (8 * tile.width) >= tile.width {
            return Err(
                format!("{} names a tile that is not uniform, or not in the first of 8 lines", self.thread(0)).into()
            );
        }
        let cell = |line: usize, term: usize| Tile::swizzle(starts[0] + tile.distance(line, term), tile.width);
        let places = wanted.clone().flat_map(|line| (0..DEPTH).map(move |term| (line, term)));
        let runs = places.filter(|&(line, term)| if tile.transposed { line } else { term } % 8 == 0);
        for runs in runs.map(|(line, term)| cell(line, term)).collect::<Vec<_>>().chunks(LANES) {
            let cells = std::array::from_fn(|lane| runs[lane % runs.len()]);
            memories.touch(
                Touch { kind: Kind::Read, mem: at.mem, cells: &cells, count: 8, mask: (1 << LANES) - 1 },
                self,
                shared,
            )?;
        }
        let bytes =
            memories.touch(Touch { kind: Kind::Read, mem: at.mem, cells: &starts, count: 8, mask: 0 }, self, shared)?;
        Ok(wanted
            .map(|line| std::array::from_fn(|term| eval::mma_type(mma_type, half(bytes, cell(line, term)))))
            .collect())
    }
}

fn half(bytes: &[u8], cell: usize) -> u64 {
    u16::from_le_bytes([bytes[2 * cell], bytes[2 * cell + 1]]).into()
}
