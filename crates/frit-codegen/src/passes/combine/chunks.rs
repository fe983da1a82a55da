//! Writes the loop over chunks: the iterations that fill the tiles, and the copying out.

use frit_kernel::{Address, Binary, Builder, Cast, Counter, Mem, Reg, Stmt, Team, Ty};
use frit_types::Direction;

use super::rows::{Formulas, Rows, Write};
use super::shape::Shape;

pub struct RowTile {
    pub rows: Rows,
    pub shape: Shape,
    pub mem: Mem,
}

/// The threads that run, which are the first of the grid.
#[derive(Clone, Copy)]
pub struct Threads {
    pub all: usize,
    pub in_block: usize,
}

pub struct Chunker<'a> {
    pub b: Builder<'a>,
    pub formulas: &'a Formulas,
    pub threads: Threads,
}

struct Chunk {
    /// The loop's counter as the chunk starts, and its iterations.
    first: Reg,
    iterations: Reg,
    /// 0 or 1, by turns.
    half: Reg,
    is_first: Reg,
    is_last: Reg,
}

/// A cell that a lane copies out.
struct OutgoingCell {
    /// From the first cell of the chunk. One that has waited has a negative distance.
    distance: Reg,
    /// In its row of the tile.
    slot: Reg,
    is_due: Reg,
}

impl Chunker<'_> {
    /// Runs the iterations of a counted loop, `length` in each chunk.
    pub fn run(&mut self, counter: Counter, mut iteration: Vec<Stmt>, tiles: &[RowTile], length: usize) {
        let (iterations, barrier) = (counter.iterations, Stmt::Barrier(Team::Lanes(self.b.target.warp)));
        let chunks = iterations.div_ceil(length);
        let [zero, one, end, whole, rest] =
            [0, 1, chunks, length, iterations - (chunks - 1) * length].map(|count| self.int(count));
        let starts: Vec<Reg> = tiles.iter().map(|tile| self.start(&tile.rows)).collect();
        self.repeat([zero, end, one], chunks, |this, number| {
            let b = &mut this.b;
            let [is_first, is_last] = [0, chunks - 1].map(|end| b.compare_imm(Direction::Eq, number, end as i64));
            let (iterations, half) = (b.select(is_last, rest, whole), b.binary_imm(Binary::And, number, 1));
            let chunk = Chunk { first: b.get(counter.var), iterations, half, is_first, is_last };
            this.repeat([zero, iterations, one], length, |this, number| {
                for tile in tiles {
                    let mut slots = tile.rows.writes.iter().map(|write| this.slot(tile, write, &chunk, number));
                    redirect(&mut iteration, &tile.rows, &mut slots);
                }
                iteration.into_iter().for_each(|stmt| this.b.push(stmt));
            });
            this.b.push(barrier.clone());
            tiles.iter().zip(starts).for_each(|(tile, start)| this.copy_out(tile, &chunk, start));
            this.b.push(barrier);
        });
    }

    /// The cell at which the warp's first row starts.
    fn start(&mut self, rows: &Rows) -> Reg {
        let (common, warp) = (self.formulas.rebuild(&mut self.b, &rows.common, rows.index_ty), self.warp());
        let lowest = self.add_times(common, warp, rows.count as i64 * rows.pitch);
        self.b.binary_imm(Binary::Add, lowest, rows.origin + rows.first_column())
    }

    /// Where in the tile a store's first cell goes. A tile's rows always run upwards.
    fn slot(
        &mut self,
        RowTile { rows, shape, mem }: &RowTile,
        write: &Write,
        chunk: &Chunk,
        iteration: Reg,
    ) -> Address {
        let own = self.formulas.rebuild(&mut self.b, &write.own, rows.index_ty);
        let own = self.b.binary_imm(Binary::Sub, own, write.least);
        let [row, column] = [Binary::UDiv, Binary::URem].map(|op| self.b.binary_imm(op, own, rows.pitch));
        let terms = [
            (row, shape.width as i64),
            (column, rows.direction),
            (chunk.half, if shape.is_ragged { shape.run as i64 } else { 0 }),
            (iteration, rows.length as i64),
        ];
        let index = terms.into_iter().fold(self.int(0), |sum, (term, weight)| self.add_times(sum, term, weight));
        let offset = write.row * shape.width as i64 + rows.first_column() + rows.direction * write.column;
        Address { mem: *mem, index, offset }
    }

    /// The lanes go along each row together.
    fn copy_out(&mut self, tile: &RowTile, chunk: &Chunk, start: Reg) {
        let (RowTile { rows, shape, .. }, width) = (tile, self.b.target.warp as usize);
        let (zero, lanes, warp, bunch) = (self.int(0), self.lanes(), self.warp(), shape.bunch(rows));
        let (step, base) = (self.int(bunch), self.add_times(zero, warp, (rows.count * shape.width) as i64));
        let start = self.add_times(start, chunk.first, rows.direction * rows.length as i64);
        let most = self.int(if shape.is_ragged { shape.sector - 1 } else { 0 });
        let b = &mut self.b;
        let (thread, shares) = (b.thread(), b.binary_imm(Binary::Mul, lanes, rows.count as i64));
        let (lane, live) =
            (b.binary_imm(Binary::URem, thread, width as i64), b.binary_imm(Binary::UDiv, shares, width as i64));
        let cells = b.binary_imm(Binary::Mul, chunk.iterations, rows.length as i64);
        let overhang = if shape.overhangs() { most } else { b.select(chunk.is_last, most, zero) };
        let columns = b.binary(Binary::Add, cells, overhang);

        self.repeat([lane, columns, lanes], (shape.run + shape.sector).div_ceil(width), |this, column| {
            // Rows that are a bunch apart start at the same place in their sectors.
            let places: Vec<_> =
                (0..bunch as i64).map(|row| this.place(tile, chunk, start, row, cells, column)).collect();
            this.repeat([zero, live, step], rows.count / bunch, |this, first| {
                let (from, to) =
                    (this.add_times(base, first, shape.width as i64), this.add_times(start, first, rows.pitch));
                let left = this.b.as_constant(live).is_none().then(|| this.b.binary(Binary::Sub, live, first));
                this.copy_bunch(tile, &places, from, to, left);
            });
        });
    }

    /// A cell of each of several rows. If the warp may lack some of them, `left` is how many rows it has from here on.
    fn copy_bunch(
        &mut self,
        RowTile { rows, shape, mem }: &RowTile,
        places: &[OutgoingCell],
        from: Reg,
        to: Reg,
        left: Option<Reg>,
    ) {
        let load = |(row, place): (i64, &OutgoingCell)| {
            let index = self.b.binary(Binary::Add, from, place.slot);
            self.b.load(Address { mem: *mem, index, offset: row * shape.width as i64 }, 1)
        };
        let values: Vec<_> = (0..).zip(places).map(load).collect();
        for ((row, place), value) in (0..).zip(places).zip(values) {
            let (index, b) = (self.add_times(to, place.distance, rows.direction), &mut self.b);
            let is_live = left.map(|left| b.compare_imm(Direction::Gt, left, row));
            let happens = is_live.map_or(place.is_due, |is_live| b.binary(Binary::And, place.is_due, is_live));
            b.when(happens, |b| b.push(Stmt::Store(Address { mem: rows.mem, index, offset: row * rows.pitch }, value)));
        }
    }

    /// The chunk has added `cells` to each row, from `start` on in the first.
    fn place(
        &mut self,
        RowTile { rows, shape, .. }: &RowTile,
        chunk: &Chunk,
        start: Reg,
        row: i64,
        cells: Reg,
        column: Reg,
    ) -> OutgoingCell {
        let (zero, b) = (self.int(0), &mut self.b);
        if !shape.is_ragged {
            return OutgoingCell { distance: column, slot: column, is_due: b.pred(true) };
        }
        let start = b.binary_imm(Binary::Add, start, row * rows.pitch);
        let start = b.cast(Cast::Signed, Ty::I32, start);
        // Downwards, a sector begins at its highest cell.
        let start = b.binary_imm(Binary::Xor, start, rows.direction.min(0));
        let end = b.binary(Binary::Add, start, cells);
        let [waited, waiting] = [(start, chunk.is_first), (end, chunk.is_last)].map(|(edge, is_outermost)| {
            let past = b.binary_imm(Binary::And, edge, shape.sector as i64 - 1);
            b.select(is_outermost, zero, past)
        });
        let (distance, due) = (b.binary(Binary::Sub, column, waited), b.binary(Binary::Sub, cells, waiting));
        let (slot, b) = (self.add_times(distance, chunk.half, shape.run as i64), &mut self.b);
        let (is_behind, wrapped) =
            (b.compare_imm(Direction::Lt, slot, 0), b.binary_imm(Binary::Add, slot, 2 * shape.run as i64));
        OutgoingCell {
            distance,
            slot: b.select(is_behind, wrapped, slot),
            is_due: b.compare(Direction::Lt, distance, due),
        }
    }

    /// The number of the warp in its block.
    fn warp(&mut self) -> Reg {
        let thread = self.b.thread();
        self.b.binary_imm(Binary::UDiv, thread, self.b.target.warp.into())
    }

    /// How many lanes of this warp run.
    fn lanes(&mut self) -> Reg {
        let (Threads { all, in_block }, width) = (self.threads, self.b.target.warp as usize);
        let [whole, tail] = [width, all % width].map(|lanes| self.int(lanes));
        if all.is_multiple_of(width) {
            return whole;
        }
        let last = [(self.b.block(), all / in_block), (self.warp(), all % in_block / width)];
        let [block, warp] = last.map(|(own, last)| self.b.compare_imm(Direction::Eq, own, last as i64));
        let is_last = self.b.binary(Binary::And, block, warp);
        self.b.select(is_last, tail, whole)
    }

    /// A loop over `from`, `from + step` and so on below `to`. Polls are placed as if it had `iterations` iterations.
    fn repeat(&mut self, [from, to, step]: [Reg; 3], iterations: usize, body: impl FnOnce(&mut Self, Reg)) {
        let var = self.b.var(from);
        self.b.open_loop();
        let now = self.b.get(var);
        let condition = self.b.compare(Direction::Lt, now, to);
        self.b.open_loop();
        let now = self.b.get(var);
        body(self, now);
        let next = self.b.binary(Binary::Add, now, step);
        self.b.set(var, next);
        let (body, head) = (self.b.close(), self.b.close());
        self.b.push(Stmt::Loop { head, condition, body, counter: Some(Counter { var, iterations }) });
    }

    /// `sum + term * weight`, in the type of `sum`.
    fn add_times(&mut self, sum: Reg, term: Reg, weight: i64) -> Reg {
        let term = self.b.cast(Cast::Signed, self.b.ty(sum), term);
        let product = self.b.binary_imm(Binary::Mul, term, weight);
        self.b.binary(Binary::Add, sum, product)
    }

    fn int(&mut self, value: usize) -> Reg {
        self.b.int(Ty::I32, value as i64)
    }
}

/// Sends the stores to some rows to `slots` instead.
fn redirect(stmts: &mut Vec<Stmt>, rows: &Rows, slots: &mut impl Iterator<Item = Address>) {
    for mut stmt in std::mem::take(stmts) {
        match &stmt {
            Stmt::Store(address, regs) if address.mem == rows.mem => {
                let slot = slots.next().expect("each store has a slot");
                let cell = |k: i64| Address { offset: slot.offset + k * rows.direction, ..slot };
                stmts.extend((0..).zip(regs).map(|(k, &reg)| Stmt::Store(cell(k), [reg][..].into())));
            }
            _ => {
                stmt.children_mut().for_each(|inner| redirect(inner, rows, slots));
                stmts.push(stmt);
            }
        }
    }
}
