//! Lets a warp collect the stores of several iterations, and write them in long runs.
//!
//! When each instance fills a [row](rows) of its own, as under `vmap` of `scan`, a warp's store touches a sector
//! in each of many rows, and is some twenty times slower than one to neighbouring cells. So the loop is cut into
//! *chunks* of iterations. These write to a *tile* in shared memory, and the warp then copies the tile out, a row at a
//! time.

mod chunks;
mod rows;
mod shape;

use frit_kernel::{Builder, Counter, Kernel, Memory, Reg, SECTOR_BYTES, Space, Stmt, Target, Ty};

use self::chunks::{Chunker, RowTile, Threads};
use self::rows::{Formulas, Rows};
use self::shape::Shape;
use super::Draft;
use crate::judge::judge_iteration;
use crate::machine::{self, occupancy};

/// The most iterations in a chunk.
const MAX_ITERATIONS: usize = 128;
/// Tiles should leave room for this many warps on a processor, and as much again for the cache.
const WARPS: usize = 16;
/// A tile takes its memory from the cache. One of this size must halve the copying to be worth it.
const DEAR_BYTES: f64 = 32768.0;
/// Less is not worth the code.
const LEAST_GAIN: f64 = 1.05;

pub fn combine_stores(draft: &mut Draft, target: &Target) {
    let (kernel, threads, exists) = (&mut draft.kernel, draft.active, draft.guard);
    if !draft.has_loop || draft.is_phase || !machine::strategy(target).combines_stores || kernel.is_cooperative() {
        return;
    }
    // Before any loop is added, for the counters of those differ between threads.
    let formulas = Formulas::of(kernel, target.warp as usize, threads % target.warp as usize);
    let mut body = std::mem::take(&mut kernel.body);
    let (offset, threads) = (kernel.shared_bytes(), Threads { all: threads, in_block: kernel.block_threads as usize });
    Combiner { kernel, target, formulas, threads, exists, offset }.list(&mut body);
    let has_tiles = kernel.shared_bytes() > offset;
    let is_entry = |stmt: &Stmt| matches!(stmt, Stmt::If { condition, .. } if Some(*condition) == exists);
    if let Some((place, exists)) = body.iter().position(is_entry).zip(exists).filter(|_| has_tiles) {
        body.insert(place, Stmt::EndUnless(exists));
    }
    kernel.body = body;
}

struct Combiner<'a> {
    kernel: &'a mut Kernel,
    target: &'a Target,
    formulas: Formulas,
    threads: Threads,
    exists: Option<Reg>,
    /// Where the tiles start. Each loop's have memory of their own, since warps are in different loops at once.
    offset: usize,
}

impl Combiner<'_> {
    /// Goes only where a warp's lanes stay together.
    fn list(&mut self, stmts: &mut Vec<Stmt>) {
        for mut stmt in std::mem::take(stmts) {
            let counted = stmt.counter().filter(|counter| self.kernel.vars[counter.var] == Ty::I32);
            if counted.is_some() || matches!(stmt, Stmt::If { condition, .. } if Some(condition) == self.exists) {
                stmt.children_mut().for_each(|inner| self.list(inner));
            }
            match counted.and_then(|counter| Some((counter, self.plan(&stmt, counter)?))) {
                Some((counter, (all, length))) => stmts.extend(self.in_chunks(&stmt, counter, all, length)),
                None => stmts.push(stmt),
            }
        }
    }

    fn shape(&self, rows: &Rows, length: usize, iterations: usize) -> Shape {
        Shape::of(rows, self.kernel.mems[rows.mem].cell.bytes(), length, length == iterations)
    }

    /// The arrays that should have tiles, and the iterations in a chunk.
    fn plan(&self, stmt: &Stmt, Counter { var: counter, iterations }: Counter) -> Option<(Vec<Rows>, usize)> {
        let (Stmt::Loop { body, .. }, costs, warp) = (stmt, self.target.costs, self.target.warp as usize) else {
            return None;
        };
        let mut all = self.formulas.rows(self.kernel, body, counter, iterations);
        all.retain(|rows| {
            let shape = self.shape(rows, iterations, iterations);
            let is_scattered = rows.sectors * shape.sector >= 2 * rows.count * rows.length;
            is_scattered && shape.run >= shape.sector && rows.count.is_multiple_of(shape.bunch(rows))
        });
        let sectors = Some(all.iter().map(|rows| rows.sectors).sum::<usize>()).filter(|&sectors| sectors > 0)?;

        let (warps, block_warps) = (self.threads.all.div_ceil(warp), self.threads.in_block / warp);
        let each = warps.div_ceil(self.target.processors as usize);
        let room = occupancy::shared_each(self.target, 2 * each.min(WARPS));
        let choices = (1..=iterations.min(MAX_ITERATIONS)).filter_map(|length| {
            let shapes = || all.iter().map(|rows| (rows, self.shape(rows, length, iterations)));
            let bytes = shapes().map(|(_, shape)| shape.bytes).sum::<usize>();
            let copying = shapes().map(|(rows, shape)| rows.count as f64 * shape.copying(warp)).sum::<f64>();
            let fits = self.offset + bytes * block_warps <= self.target.shared_bytes;
            let crowding = (bytes as f64 / room as f64).max(1.0) * (1.0 + bytes as f64 / DEAR_BYTES);
            (fits && shapes().all(|(_, shape)| shape.run >= shape.sector))
                .then_some((copying / length as f64 * crowding, length))
        });
        let (copying, length) = choices.min_by(|a, b| a.0.total_cmp(&b.0))?;

        // A warp waits for the sectors of its store to leave, and memory reads and writes the whole of each.
        let rest = judge_iteration(self.kernel, stmt, self.target).0;
        let in_memory = (warps * sectors * 2 * SECTOR_BYTES) as f64 / costs.bandwidth;
        let direct = in_memory.max(rest + sectors as f64 * costs.instruction);
        (direct > LEAST_GAIN * (rest + copying * costs.instruction)).then_some((all, length))
    }

    /// A loop over chunks of `length` iterations of the given loop.
    fn in_chunks(&mut self, stmt: &Stmt, counter: Counter, all: Vec<Rows>, length: usize) -> Vec<Stmt> {
        let (iterations, warps) = (counter.iterations, self.threads.in_block / self.target.warp as usize);
        let mut tiles = vec![];
        for rows in all {
            let shape = self.shape(&rows, length, iterations);
            let (space, cell) = (Space::Shared { offset: self.offset }, self.kernel.mems[rows.mem].cell);
            let memory = Memory { space, cell, cells: warps * rows.count * shape.width };
            self.offset += memory.bytes();
            tiles.push(RowTile { rows, shape, mem: self.kernel.mems.push(memory) });
        }

        let b = Builder::resume(self.target, std::mem::take(self.kernel));
        let mut chunker = Chunker { b, formulas: &self.formulas, threads: self.threads };
        chunker.run(counter, stmt.children().flatten().cloned().collect(), &tiles, length);
        *self.kernel = chunker.b.finish();
        std::mem::take(&mut self.kernel.body)
    }
}
