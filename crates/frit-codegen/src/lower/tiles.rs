//! Stages the factors of products in shared memory.
//!
//! A tile keeps the order that its factor has in memory, so that 16 bytes move at a time: as an asynchronous copy if
//! they lie together in a buffer, and otherwise through registers. Its *lines* are swizzled for the matrix units of 16
//! bits, and else padded, so that no access meets a bank twice.

use frit_ir::{OpKind, Value};
use frit_kernel::{Address, Binary, Cast, Factor, Mem, Memory, Reg, Regs, Space, Stmt, Tile, Transfer, Ty, element};
use frit_types::DType;

use super::Lowering;
use super::product::Product;
use crate::access;
use crate::graph::is_view;
use crate::index::{Coords, Index};

/// The bytes that move at a time.
const UNIT: usize = 16;

#[derive(Clone, Copy, PartialEq)]
pub struct Form {
    pub dtype: DType,
    /// Whether a line is a term, and not a row or column of the product.
    pub transposed: bool,
    lines: usize,
    length: usize,
    /// For a swizzled tile, the width of its panels.
    pub width: Option<usize>,
    /// The cells from one line to the next.
    pitch: usize,
}

#[derive(Clone, Copy)]
pub struct Staged {
    pub mem: Mem,
    pub form: Form,
}

/// An element as far as it can be followed without computing anything, and whether it is that element and not zero.
type Origin = (Value, Coords, Reg);

/// What a tile holds.
struct Contents {
    staged: Staged,
    /// Of all that this thread staged.
    origins: Vec<Origin>,

    /// Visible as long as the contents are sure to be there.
    marker: Reg,
    /// Whether a loop counts on them.
    is_kept: bool,
}

#[derive(Default)]
pub struct Tiles {
    contents: Vec<Contents>,
}

impl Form {
    pub fn cells(&self) -> usize {
        self.lines * self.length.max(self.pitch)
    }

    pub fn panel(&self) -> usize {
        self.lines * self.pitch
    }
}

impl<'p> Lowering<'_, 'p> {
    /// Stages a chunk of some factors, from the term `first` on. They are ready for all threads afterwards.
    pub(super) fn stage_tiles(
        &mut self,
        product: &Product<'p>,
        sides: &[usize],
        first: Index,
        is_kept: bool,
    ) -> Vec<Staged> {
        self.boundary();
        let (mut staged, mut has_copies): (Vec<Staged>, bool) = (vec![], false);
        for &side in sides {
            let form = self.form(product, side, first);
            let units = self.units(product, side, first, form);
            let origins: Vec<Origin> = units.iter().flat_map(|unit| unit.origins.iter().cloned()).collect();

            let same = |held: &&mut Contents| {
                let alike = Form { transposed: form.transposed, pitch: form.pitch, ..held.staged.form } == form;
                alike && self.b.is_visible(held.marker) && held.origins == origins
            };
            if let Some(held) = self.tiles.contents.iter_mut().find(same) {
                held.is_kept |= is_kept || self.loop_depth > 0;
                staged.push(Staged {
                    mem: held.staged.mem,
                    form: Form { transposed: form.transposed, ..held.staged.form },
                });
                continue;
            }
            let tile = Staged { mem: self.room_for(form, &staged), form };
            units.iter().for_each(|unit| has_copies |= self.stage_unit(tile, unit));
            let marker = self.b.marker();
            self.tiles.contents.push(Contents { staged: tile, origins, marker, is_kept });
            staged.push(tile);
        }
        if has_copies {
            self.b.push(Stmt::Await(0));
        }
        self.boundary();
        staged
    }

    /// Whether these many more bytes of tiles leave enough for any product.
    pub(super) fn has_spare_room(&self, bytes: usize) -> bool {
        self.tile_bytes() + bytes <= self.target.shared_bytes / 3
    }

    fn tile_bytes(&self) -> usize {
        self.out.tiles.iter().map(|&mem| self.b.memory(mem).bytes().next_multiple_of(Tile::ALIGNMENT)).sum()
    }

    /// New memory while there is plenty, since only a tile that has its own can be copied ahead. Then that of an
    /// earlier tile.
    fn room_for(&mut self, form: Form, busy: &[Staged]) -> Mem {
        let memory =
            Memory { space: Space::Shared { offset: 0 }, cell: element::cell(form.dtype), cells: form.cells() };
        let is_free = |mem: Mem| {
            let is_needed = |held: &Contents| held.staged.mem == mem && held.is_kept && self.b.is_visible(held.marker);
            busy.iter().all(|tile| tile.mem != mem) && !self.tiles.contents.iter().any(is_needed)
        };
        let suits = |&mem: &Mem| {
            self.b.memory(mem).cell == memory.cell && self.b.memory(mem).cells >= memory.cells && is_free(mem)
        };
        let earlier = self.out.tiles.iter().copied().filter(suits).min_by_key(|&mem| self.b.memory(mem).cells);
        if let Some(mem) = earlier.filter(|_| !self.has_spare_room(memory.bytes())) {
            self.tiles.contents.retain(|held| held.staged.mem != mem);
            return mem;
        }
        let mem = self.b.declare(memory);
        self.out.tiles.push(mem);
        mem
    }

    fn form(&mut self, product: &Product<'p>, side: usize, first: Index) -> Form {
        let [start, next_line, next_term] = [(0, 0), (1, 0), (0, 1)].map(|(line, term)| {
            let (value, at, _) = self.origin(product, side, Index::of(line), first.plus(term));
            self.indices.flatten(&at, self.graph.shape(value))
        });
        let (tiling, dtype) = (product.tiling, product.tiling.sizes.dtype);
        let transposed = next_line == start.plus(1) && next_term != start.plus(1);
        let (lines, length) =
            if transposed { (tiling.chunk, tiling.pass[side]) } else { (tiling.pass[side], tiling.chunk) };
        if matches!(tiling.factor, Some(Factor::F16 | Factor::BF16)) {
            let length = length.next_multiple_of(16);
            let width = 1 << length.trailing_zeros().min(6);
            return Form { dtype, transposed, lines, length, width: Some(width), pitch: width };
        }
        // Eight lines are read at 16 bytes each, or four at 32.
        let gap = if transposed || dtype == DType::F64 { 2 * UNIT } else { UNIT } / dtype.bytes();
        Form { dtype, transposed, lines, length, width: None, pitch: length.next_multiple_of(2 * gap) + gap }
    }

    fn units(&mut self, product: &Product<'p>, side: usize, first: Index, form: Form) -> Vec<Unit> {
        let run = UNIT / form.dtype.bytes();
        let (count, threads) = (form.lines * form.length / run, self.threads);
        let unit = |n: usize| {
            let number = self.lane.plus((n * threads) as i64);
            let (exists, number) = (self.below(number, count), self.indices.clamp(number, 0, count as i64 - 1));
            let (line, start) = self.indices.div_mod(number, form.length / run);
            let start = self.indices.scale(start, run);
            let origin = |k: i64| {
                let (place, term) = if form.transposed { (start.plus(k), line) } else { (line, start.plus(k)) };
                let term = self.indices.add(first, term);
                self.origin(product, side, place, term)
            };
            Unit { origins: (0..run as i64).map(origin).collect(), line, start, exists }
        };
        (0..count.div_ceil(threads)).map(unit).collect()
    }

    fn origin(&mut self, product: &Product<'p>, side: usize, line: Index, term: Index) -> Origin {
        let (mut value, (mut at, mut valid)) = (product.op.operands[side], self.factor_at(product, side, line, term));
        while let Some(op) = self.definition(value).filter(|op| is_view(&op.kind) || !self.stored.contains_key(&value))
        {
            let is_zero = |fill: Value| self.graph.literal(fill).is_some_and(|literal| literal.splat() == Some(0));
            let inside = match &op.kind {
                OpKind::Constant(_) | OpKind::Iota { .. } => break,
                OpKind::Pad { .. } if is_zero(op.operands[1]) => self.is_unpadded(op, 0, &at),
                OpKind::Load(place) if is_zero(op.operands[2]) => self.place_element(op, place, &at).1,
                OpKind::DynamicSlice | OpKind::Gather(_) => valid,
                kind if is_view(kind) => valid,
                _ => break,
            };
            (value, at, valid) = (op.operands[0], access::operand(self, op, 0, &at), self.and(valid, inside));
        }
        (value, at, valid)
    }

    /// Returns whether it has started a copy.
    fn stage_unit(&mut self, tile: Staged, unit: &Unit) -> bool {
        let (value, dtype) = (unit.origins[0].0, tile.form.dtype);
        let is_buffer = self.definition(value).is_none() && !self.stored.contains_key(&value);
        if is_buffer && self.target.matrix_units.is_some() {
            let home = self.buffer(value, &[], false);
            let cells: Vec<Index> = unit.origins.iter().map(|(_, at, _)| self.cell(&home, at)).collect();
            let moves_together = |run: usize| {
                let is_whole = cells.chunks(run).all(|cells| self.leading_run(&home, cells.iter().copied()) == run);
                is_whole && unit.origins.chunks(run).all(|run| run.iter().all(|origin| origin.2 == run[0].2))
            };
            if let Some(run) =
                [16, 8, 4].map(|bytes| bytes / dtype.bytes()).into_iter().find(|&run| run > 0 && moves_together(run))
            {
                for k in (0..cells.len()).step_by(run) {
                    let (to, from) =
                        (self.tile_address(tile, unit.line, unit.start.plus(k as i64)), self.address(&home, cells[k]));
                    self.b.push(Stmt::Copy(Transfer {
                        to,
                        from,
                        cells: run,
                        when: unit.exists,
                        reads: unit.origins[k].2,
                    }));
                }
                return true;
            }
        }
        let zero = element::constant(&mut self.b, dtype, 0);
        let element = |(value, at, valid): &Origin| {
            let element = self.evaluate(*value, at);
            let element = self.b.select(*valid, element, zero);
            element::encode(&mut self.b, dtype, element)
        };
        let (regs, address): (Regs, _) =
            (unit.origins.iter().map(element).collect(), self.tile_address(tile, unit.line, unit.start));
        self.b.when(unit.exists, |b| b.push(Stmt::Store(address, regs)));
        false
    }

    /// The cell at a place in a line, were the tile not swizzled.
    pub(super) fn tile_cell(&mut self, form: Form, line: Index, place: Index) -> Index {
        let (panel, place) = form.width.map_or((Index::ZERO, place), |width| self.indices.div_mod(place, width));
        self.indices.dot(&[panel, line, place], &[form.panel(), form.pitch, 1])
    }

    pub(super) fn plain_address(&mut self, mem: Mem, cell: Index) -> Address {
        let index = self.sum(cell.sum);
        Address { mem, index: self.b.cast(Cast::Signed, Ty::I32, index), offset: cell.constant }
    }

    pub(super) fn tile_address(&mut self, Staged { mem, form }: Staged, line: Index, place: Index) -> Address {
        let cell = self.tile_cell(form, line, place);
        let Some(width) = form.width else { return self.plain_address(mem, cell) };
        // The swizzle repeats every 8 lines, and leaves runs of 8 cells whole.
        let moved = cell.constant.rem_euclid(8 * width as i64) & !7;
        let address = self.plain_address(mem, cell.plus(-moved));
        let cell = self.b.binary_imm(Binary::Add, address.index, moved);
        let line = self.b.binary_imm(Binary::UShr, cell, 3);
        let flips = self.b.binary_imm(Binary::And, line, width as i64 - 8);
        Address { index: self.b.binary(Binary::Xor, cell, flips), ..address }
    }
}

/// What a thread stages at once.
struct Unit {
    origins: Vec<Origin>,
    line: Index,
    start: Index,
    exists: Reg,
}
