//! The shape of a tile, for chunks of some length.
//!
//! A sector that two chunks share would be written in two parts, which is slow too. Where rows are *ragged*, so that
//! chunks end within sectors, each row's last few cells wait for the next chunk. Such a tile has two halves.

use frit_kernel::SECTOR_BYTES;

use super::rows::Rows;

/// The rows that a lane copies at once.
const BUNCH: usize = 8;
/// Instructions to copy out a cell of a row that is not ragged, and of one that is.
const COPYING: [f64; 2] = [4.0, 6.0];

#[derive(Clone, Copy)]
pub struct Shape {
    /// The cells in a sector, and those that a chunk adds to a row.
    pub sector: usize,
    pub run: usize,
    pub is_ragged: bool,
    /// The cells from one row to the next: odd, so that lanes meet in no bank.
    pub width: usize,
    /// For one warp.
    pub bytes: usize,
}

impl Shape {
    pub fn of(rows: &Rows, cell_bytes: usize, iterations: usize, has_one_chunk: bool) -> Self {
        let (sector, run) = (SECTOR_BYTES / cell_bytes, iterations * rows.length);
        let edge = rows.origin + if rows.direction < 0 { rows.length as i64 } else { 0 };
        let mut steps = rows.common.values().copied().chain([edge, rows.pitch, run as i64]);
        let is_ragged = !has_one_chunk && run >= sector && steps.any(|step| step % sector as i64 != 0);
        let width = (if is_ragged { 2 * run + sector } else { run }) | 1;
        Self { sector, run, is_ragged, width, bytes: (rows.count * width * cell_bytes).next_multiple_of(16) }
    }

    /// Whether a ragged row's part of a chunk can be longer than a run.
    pub fn overhangs(&self) -> bool {
        self.is_ragged && !self.run.is_multiple_of(self.sector)
    }

    /// The instructions that a warp takes to copy out one row of a chunk.
    pub fn copying(&self, warp: usize) -> f64 {
        let columns = self.run + if self.overhangs() { self.sector - 1 } else { 0 };
        columns.div_ceil(warp) as f64 * COPYING[usize::from(self.is_ragged)]
    }

    pub fn bunch(&self, rows: &Rows) -> usize {
        rows.count.min(BUNCH.max(self.sector))
    }
}
