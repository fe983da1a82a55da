//! Lets a warp collect the stores of several trips, and write them in long runs.
//!
//! When each instance fills a [row](super::rows) of its own, as under `vmap` of `scan`, a warp's store touches a sector
//! in each of many rows, and is some twenty times slower than one to neighbouring cells. So the loop is cut into
//! *chunks* of trips. These write to a *tile* in shared memory, and the warp then copies the tile out, a row at a time.
//!
//! A sector that two chunks share would be written in two parts, which is slow too. Where rows are *ragged*, so that
//! chunks end within sectors, each row's last few cells wait for the next chunk. Such a tile has two halves.

use frit_kernel::{Address, Binary, Builder, Cast, Kernel, Mem, Memory, Reg, Space, Stmt, Target, Team, Ty, Var};
use frit_types::Direction;

use super::counted::{Counters, counted};
use super::judge::judge_trip;
use super::rows::{Formulas, Rows, SECTOR_BYTES, Write};

/// The rows that a lane copies at once.
const BUNCH: usize = 8;
/// The most trips in a chunk.
const MAX_TRIPS: usize = 128;
/// Tiles should leave room for this many warps on a processor, and as much again for the cache.
const WARPS: usize = 16;
/// A tile takes its memory from the cache. One of this size must halve the copying to be worth it.
const DEAR_BYTES: f64 = 32768.0;
/// Less is not worth the code.
const LEAST_GAIN: f64 = 1.05;
/// Instructions to copy out a cell of a row that is not ragged, and of one that is.
const COPYING: [f64; 2] = [4.0, 6.0];

/// The first `threads` of the grid run the kernel's stages. If there are others, those stand in a branch on `exists`.
/// Returns whether anything changed.
pub fn combine_stores(
    kernel: &mut Kernel,
    counters: &mut Counters,
    target: &Target,
    threads: usize,
    exists: Option<Reg>,
) -> bool {
    if target.is_simd() || kernel.is_cooperative() {
        return false;
    }
    let formulas = Formulas::of(kernel, counters, target.warp as usize, threads % target.warp as usize);
    let (mut body, mems) = (std::mem::take(&mut kernel.body), kernel.mems.len());
    let (offset, block_threads) = (kernel.shared_bytes(), kernel.block_threads as usize);
    Combiner { kernel, counters, target, formulas, threads, block_threads, exists, offset }.list(&mut body);
    let has_changed = kernel.mems.len() > mems;
    let is_entry = |stmt: &Stmt| matches!(stmt, Stmt::If { condition, .. } if Some(*condition) == exists);
    if let Some((place, exists)) = body.iter().position(is_entry).zip(exists).filter(|_| has_changed) {
        body.insert(place, Stmt::EndUnless(exists));
    }
    kernel.body = body;
    has_changed
}

struct Combiner<'a> {
    kernel: &'a mut Kernel,
    counters: &'a mut Counters,
    target: &'a Target,
    formulas: Formulas,
    threads: usize,
    block_threads: usize,
    exists: Option<Reg>,
    /// Where the tiles start. Each loop's have memory of their own, since warps are in different loops at once.
    offset: usize,
}

/// The shape of a tile, for chunks of some length.
#[derive(Clone, Copy)]
struct Shape {
    /// The cells in a sector, and those that a chunk adds to a row.
    sector: usize,
    run: usize,
    is_ragged: bool,
    /// The cells from one row to the next: odd, so that lanes meet in no bank.
    width: usize,
    /// For one warp.
    bytes: usize,
}

impl Shape {
    fn of(rows: &Rows, cell_bytes: usize, trips: usize, has_one_chunk: bool) -> Self {
        let (sector, run) = (SECTOR_BYTES / cell_bytes, trips * rows.length);
        let edge = rows.origin + if rows.direction < 0 { rows.length as i64 } else { 0 };
        let mut steps = rows.common.values().copied().chain([edge, rows.pitch, run as i64]);
        let is_ragged = !has_one_chunk && run >= sector && steps.any(|step| step % sector as i64 != 0);
        let width = (if is_ragged { 2 * run + sector } else { run }) | 1;
        Self { sector, run, is_ragged, width, bytes: rows.count * width * cell_bytes }
    }

    /// Whether a ragged row's part of a chunk can be longer than a run.
    fn overhangs(&self) -> bool {
        self.is_ragged && !self.run.is_multiple_of(self.sector)
    }

    /// The instructions that a warp takes to copy out one row of a chunk.
    fn copying(&self, warp: usize) -> f64 {
        let columns = self.run + if self.overhangs() { self.sector - 1 } else { 0 };
        columns.div_ceil(warp) as f64 * COPYING[usize::from(self.is_ragged)]
    }

    fn bunch(&self, rows: &Rows) -> usize {
        rows.count.min(BUNCH.max(self.sector))
    }
}

struct Tile<'a> {
    rows: &'a Rows,
    shape: Shape,
    mem: Mem,
}

/// A chunk's registers. All are `I32`.
struct Chunk {
    /// The loop's counter as the chunk starts, and its trips.
    first: Reg,
    trips: Reg,
    /// 0 or 1, by turns.
    half: Reg,
    is_first: Reg,
    is_last: Reg,
}

impl Combiner<'_> {
    /// Goes only where a warp's lanes stay together.
    fn list(&mut self, stmts: &mut Vec<Stmt>) {
        for mut stmt in std::mem::take(stmts) {
            let counted = counted(&stmt, self.counters).filter(|&(counter, _)| self.kernel.vars[counter] == Ty::I32);

            if counted.is_some() || matches!(stmt, Stmt::If { condition, .. } if Some(condition) == self.exists) {
                stmt.children_mut().for_each(|inner| self.list(inner));
            }
            match counted.and_then(|(counter, trips)| Some((counter, self.plan(&stmt, counter, trips)?))) {
                Some((counter, (all, length))) => stmts.extend(self.in_chunks(stmt, counter, &all, length)),
                None => stmts.push(stmt),
            }
        }
    }

    fn shape(&self, rows: &Rows, length: usize, trips: usize) -> Shape {
        Shape::of(rows, self.kernel.mems[rows.mem].cell.bytes(), length, length == trips)
    }

    /// The arrays that should have tiles, and the trips in a chunk.
    fn plan(&self, stmt: &Stmt, counter: Var, trips: usize) -> Option<(Vec<Rows>, usize)> {
        let (Stmt::Loop { body, .. }, costs, warp) = (stmt, self.target.costs, self.target.warp as usize) else {
            return None;
        };
        let mut all = self.formulas.rows(self.kernel, body, counter, trips);
        all.retain(|rows| {
            let shape = self.shape(rows, trips, trips);
            let is_scattered = rows.sectors * shape.sector >= 2 * rows.count * rows.length;
            is_scattered && shape.run >= shape.sector && rows.count.is_multiple_of(shape.bunch(rows))
        });
        let sectors = Some(all.iter().map(|rows| rows.sectors).sum::<usize>()).filter(|&sectors| sectors > 0)?;

        let (warps, block_warps) = (self.threads.div_ceil(warp), self.block_threads / warp);
        let each = warps.div_ceil(self.target.processors as usize);
        let room = self.target.shared_bytes / (2 * each.min(WARPS));
        let choices = (1..=trips.min(MAX_TRIPS)).filter_map(|length| {
            let shapes = || all.iter().map(|rows| (rows, self.shape(rows, length, trips)));
            let bytes = shapes().map(|(_, shape)| shape.bytes + 16).sum::<usize>();
            let copying = shapes().map(|(rows, shape)| rows.count as f64 * shape.copying(warp)).sum::<f64>();
            let fits = self.offset + bytes * block_warps <= self.target.shared_bytes;
            let crowding = (bytes as f64 / room as f64).max(1.0) * (1.0 + bytes as f64 / DEAR_BYTES);
            (fits && shapes().all(|(_, shape)| shape.run >= shape.sector))
                .then_some((copying / length as f64 * crowding, length))
        });
        let (copying, length) = choices.min_by(|a, b| a.0.total_cmp(&b.0))?;

        // A warp waits for the sectors of its store to leave, and memory reads and writes the whole of each.
        let rest = judge_trip(self.kernel, stmt, self.counters, self.target).0;
        let in_memory = (warps * sectors * 2 * SECTOR_BYTES) as f64 / costs.bandwidth;
        let direct = in_memory.max(rest + sectors as f64 * costs.instruction);
        (direct > LEAST_GAIN * (rest + copying * costs.instruction / 2.0)).then_some((all, length))
    }

    /// A loop over chunks of `length` trips of the given loop.
    fn in_chunks(&mut self, stmt: Stmt, counter: Var, all: &[Rows], length: usize) -> Vec<Stmt> {
        let Stmt::Loop { head, mut body, .. } = stmt else { return vec![stmt] };
        let (trips, warps) = (self.counters[&counter], self.block_threads / self.target.warp as usize);
        let mut tiles = vec![];
        for rows in all {
            let shape = self.shape(rows, length, trips);
            let (space, cell) = (Space::Shared { offset: self.offset }, self.kernel.mems[rows.mem].cell);
            let memory = Memory { space, cell, cells: warps * rows.count * shape.width };
            self.offset += memory.bytes();
            tiles.push(Tile { rows, shape, mem: self.kernel.mems.push(memory) });
        }

        let mut builder = Builder::resume(self.target, std::mem::take(self.kernel));
        let b = &mut builder;
        let ([zero, one], chunks) = ([0, 1].map(|number| b.int(Ty::I32, number)), trips.div_ceil(length));
        let [end, rest, whole] =
            [chunks, trips - (chunks - 1) * length, length].map(|count| b.int(Ty::I32, count as i64));
        let starts: Vec<Reg> = tiles.iter().map(|tile| self.start(b, tile.rows)).collect();
        self.repeat(b, [zero, end, one], chunks, |this, b, number| {
            let [is_first, is_last] = [0, chunks - 1].map(|end| b.compare_imm(Direction::Eq, number, end as i64));
            let (first, trips, half) =
                (b.get(counter), b.select(is_last, rest, whole), b.binary_imm(Binary::And, number, 1));
            let chunk = Chunk { first, trips, half, is_first, is_last };
            this.repeat(b, [zero, trips, one], length, |this, b, trip| {
                tiles.iter().for_each(|tile| redirect(&mut body, tile, &mut this.slots(b, tile, &chunk, trip).iter()));
                head.into_iter().chain(body).for_each(|stmt| b.push(stmt));
            });
            b.push(Stmt::Barrier(Team::Lanes(this.target.warp)));
            tiles.iter().zip(starts).for_each(|(tile, start)| this.copy_out(b, tile, &chunk, start));
            b.push(Stmt::Barrier(Team::Lanes(this.target.warp)));
        });
        *self.kernel = builder.finish();
        std::mem::take(&mut self.kernel.body)
    }

    /// A loop over `from`, `from + step` and so on below `to`. For placing polls, it counts as one of about `trips`
    /// trips.
    fn repeat(
        &mut self,
        b: &mut Builder,
        [from, to, step]: [Reg; 3],
        trips: usize,
        body: impl FnOnce(&mut Self, &mut Builder, Reg),
    ) {
        let var = b.var(from);
        self.counters.insert(var, trips);
        let test = |b: &mut Builder| {
            let now = b.get(var);
            b.compare(Direction::Lt, now, to)
        };
        b.repeat(test, |b| {
            let now = b.get(var);
            body(self, b, now);
            let next = b.binary(Binary::Add, now, step);
            b.set(var, next);
        });
    }

    /// The number of the warp in its block.
    fn warp(&self, b: &mut Builder) -> Reg {
        let thread = b.thread();
        b.binary_imm(Binary::UDiv, thread, self.target.warp.into())
    }

    /// The cell at which the warp's first row starts.
    fn start(&self, b: &mut Builder, rows: &Rows) -> Reg {
        let (common, warp) = (self.formulas.rebuild(b, &rows.common, rows.index_ty), self.warp(b));
        let lowest = add_times(b, common, warp, rows.count as i64 * rows.pitch);
        b.binary_imm(Binary::Add, lowest, rows.origin + if rows.direction < 0 { rows.length as i64 - 1 } else { 0 })
    }

    /// For each store to the array, where in the tile its first cell goes. A tile's rows always run upwards.
    fn slots(&self, b: &mut Builder, Tile { rows, shape, mem }: &Tile, chunk: &Chunk, trip: Reg) -> Vec<Address> {
        let last = if rows.direction < 0 { rows.length as i64 - 1 } else { 0 };
        let slot = |write: &Write| {
            let own = self.formulas.rebuild(b, &write.own, rows.index_ty);
            let own = b.binary_imm(Binary::Sub, own, write.least);
            let [row, column] = [Binary::UDiv, Binary::URem].map(|op| b.binary_imm(op, own, rows.pitch));
            let terms = [
                (row, shape.width as i64),
                (column, rows.direction),
                (chunk.half, if shape.is_ragged { shape.run as i64 } else { 0 }),
                (trip, rows.length as i64),
            ];
            let index =
                terms.into_iter().fold(b.int(Ty::I32, 0), |sum, (term, weight)| add_times(b, sum, term, weight));
            Address { mem: *mem, index, offset: write.row * shape.width as i64 + last + rows.direction * write.column }
        };
        rows.writes.iter().map(slot).collect()
    }

    /// How many lanes of this warp run.
    fn lanes(&self, b: &mut Builder) -> Reg {
        let (warp, block_threads) = (self.target.warp as usize, self.block_threads);
        let [whole, tail] = [warp, self.threads % warp].map(|lanes| b.int(Ty::I32, lanes as i64));
        if self.threads.is_multiple_of(warp) {
            return whole;
        }
        let (block, own) = (b.block(), self.warp(b));
        let in_block = b.compare_imm(Direction::Eq, block, (self.threads / block_threads) as i64);
        let in_warp = b.compare_imm(Direction::Eq, own, (self.threads % block_threads / warp) as i64);
        let is_last = b.binary(Binary::And, in_block, in_warp);
        b.select(is_last, tail, whole)
    }

    /// The lanes go along each row together.
    fn copy_out(&mut self, b: &mut Builder, tile: &Tile, chunk: &Chunk, start: Reg) {
        let (&Tile { rows, shape, mem }, warp) = (tile, i64::from(self.target.warp));
        let (zero, thread, lanes, own) = (b.int(Ty::I32, 0), b.thread(), self.lanes(b), self.warp(b));
        let (lane, live) = (b.binary_imm(Binary::URem, thread, warp), add_times(b, zero, lanes, rows.count as i64));
        let live = b.binary_imm(Binary::UDiv, live, warp);
        let start = add_times(b, start, chunk.first, rows.direction * rows.length as i64);
        let (cells, bunch) = (b.binary_imm(Binary::Mul, chunk.trips, rows.length as i64), shape.bunch(rows) as i64);
        let most = b.int(Ty::I32, if shape.is_ragged { shape.sector as i64 - 1 } else { 0 });
        let overhang = if shape.overhangs() { most } else { b.select(chunk.is_last, most, zero) };
        let columns = b.binary(Binary::Add, cells, overhang);
        let base = add_times(b, zero, own, (rows.count * shape.width) as i64);

        self.repeat(
            b,
            [lane, columns, lanes],
            (shape.run + shape.sector).div_ceil(warp as usize),
            |this, b, column| {
                // Rows that are a bunch apart start at the same place in their sectors.
                let places: Vec<_> = (0..bunch).map(|row| tile.place(b, chunk, start, row, cells, column)).collect();
                let step = b.int(Ty::I32, bunch);
                this.repeat(b, [zero, live, step], rows.count / bunch as usize, |_, b, first| {
                    let (from, to) =
                        (add_times(b, base, first, shape.width as i64), add_times(b, start, first, rows.pitch));
                    let load = |(row, place): (i64, &Place)| {
                        let index = b.binary(Binary::Add, from, place.slot);
                        b.load(Address { mem, index, offset: row * shape.width as i64 }, 1)
                    };
                    let values: Vec<_> = (0..).zip(&places).map(load).collect();
                    for ((row, place), value) in (0..).zip(&places).zip(values) {
                        let mut happens = place.is_due;
                        if b.as_constant(lanes).is_none() {
                            let left = b.binary(Binary::Sub, live, first);
                            let is_live = b.compare_imm(Direction::Gt, left, row);
                            happens = b.binary(Binary::And, happens, is_live);
                        }
                        let index = add_times(b, to, place.distance, rows.direction);
                        b.when(happens, |b| {
                            b.push(Stmt::Store(Address { mem: rows.mem, index, offset: row * rows.pitch }, value))
                        });
                    }
                });
            },
        );
    }
}

/// A cell that a lane copies out.
struct Place {
    /// From the first cell of the chunk. One that waited has a negative distance.
    distance: Reg,
    /// In its row of the tile.
    slot: Reg,
    is_due: Reg,
}

impl Tile<'_> {
    /// The chunk has added `cells` to each row, from `start` on in the first.
    fn place(&self, b: &mut Builder, chunk: &Chunk, start: Reg, row: i64, cells: Reg, column: Reg) -> Place {
        let Self { rows, shape, .. } = self;
        if !shape.is_ragged {
            return Place { distance: column, slot: column, is_due: b.pred(true) };
        }
        // Downwards, a sector begins at its highest cell.
        let start = b.binary_imm(Binary::Add, start, row * rows.pitch);
        let start = b.cast(Cast::Signed, Ty::I32, start);
        let start = b.binary_imm(Binary::Xor, start, rows.direction.min(0));
        let end = b.binary(Binary::Add, start, cells);
        let [waited, waiting] = [(start, chunk.is_first), (end, chunk.is_last)].map(|(edge, is_outermost)| {
            let (none, past) = (b.int(Ty::I32, 0), b.binary_imm(Binary::And, edge, shape.sector as i64 - 1));
            b.select(is_outermost, none, past)
        });
        let (distance, due) = (b.binary(Binary::Sub, column, waited), b.binary(Binary::Sub, cells, waiting));
        let slot = add_times(b, distance, chunk.half, shape.run as i64);
        let (is_behind, wrapped) =
            (b.compare_imm(Direction::Lt, slot, 0), b.binary_imm(Binary::Add, slot, 2 * shape.run as i64));
        Place { distance, slot: b.select(is_behind, wrapped, slot), is_due: b.compare(Direction::Lt, distance, due) }
    }
}

/// Sends the stores to a tile's array to its `slots` instead.
fn redirect<'a>(stmts: &mut Vec<Stmt>, tile: &Tile, slots: &mut impl Iterator<Item = &'a Address>) {
    for mut stmt in std::mem::take(stmts) {
        match &stmt {
            Stmt::Store(address, regs) if address.mem == tile.rows.mem => {
                let slot = slots.next().expect("each store has a slot");
                let cell = |k: i64| Address { offset: slot.offset + k * tile.rows.direction, ..*slot };
                stmts.extend((0..).zip(regs).map(|(k, &reg)| Stmt::Store(cell(k), [reg][..].into())));
            }
            _ => {
                stmt.children_mut().for_each(|inner| redirect(inner, tile, slots));
                stmts.push(stmt);
            }
        }
    }
}

/// `sum + term * weight`, in the type of `sum`.
fn add_times(b: &mut Builder, sum: Reg, term: Reg, weight: i64) -> Reg {
    let term = b.cast(Cast::Signed, b.ty(sum), term);
    let product = b.binary_imm(Binary::Mul, term, weight);
    b.binary(Binary::Add, sum, product)
}
