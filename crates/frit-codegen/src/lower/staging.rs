//! Stages the operands of matmuls in shared memory.
//!
//! A tile keeps the order that its operand has in memory. In a loop it comes from the copy engine if it is [made of
//! boxes](super::boxes). Otherwise 16 bytes move at a time: as an asynchronous copy if they lie together in a buffer,
//! and else through registers. Its *lines* are swizzled for the tensor cores of 16
//! bits, and else padded, so that no access meets a bank twice.

use frit_ir::{Op, OpKind, Value};
use frit_kernel::{AsyncCopy, Reg, Regs, Stmt, element};

use super::Lowering;
use super::matmul::MatmulPass;
use super::tiles::{Form, Origin, Staged, UNIT};
use crate::access;
use crate::graph::is_view;
use crate::index::Index;

impl<'p> Lowering<'_, 'p> {
    /// Stages a chunk of some operands, from the term `first` on. They are ready for all threads afterwards.
    pub(super) fn stage_tiles(
        &mut self,
        matmul: &MatmulPass<'p>,
        sides: &[usize],
        first: Index,
        is_kept: bool,
    ) -> Vec<Staged> {
        self.boundary();
        let (mut staged, mut has_copies): (Vec<Staged>, bool) = (vec![], false);
        for &side in sides {
            let boxes = (is_kept || self.code.loop_depth > 0).then(|| self.boxes(matmul, side, first)).flatten();
            let (form, units, origins) = if let Some(boxes) = &boxes {
                (boxes.form, vec![], boxes.origins(self.code.b.pred(true)))
            } else {
                let form = self.form(matmul, side, first);
                let units = self.units(matmul, side, first, form);
                let origins = units.iter().flat_map(|unit| unit.origins.iter().cloned()).collect();
                (form, units, origins)
            };
            if let Some(tile) = self.tiles.find(&self.code, form, &origins, is_kept) {
                staged.push(tile);
                continue;
            }
            let tile = Staged { mem: self.tiles.room_for(&mut self.code, form, &staged, boxes.is_some()), form };
            if let Some(boxes) = &boxes {
                self.copy_boxes(tile, boxes);
                has_copies = true;
            }
            units.iter().for_each(|unit| has_copies |= self.stage_unit(tile, unit));
            self.tiles.note(&mut self.code, tile, origins, is_kept);
            staged.push(tile);
        }
        if has_copies {
            self.code.b.push(Stmt::Await(0));
        }
        self.boundary();
        staged
    }

    fn form(&mut self, matmul: &MatmulPass<'p>, side: usize, first: Index) -> Form {
        let [start, next_line, next_term] = [(0, 0), (1, 0), (0, 1)].map(|(line, term)| {
            let (value, at, _) = self.origin(matmul, side, Index::of(line), first.plus(term), false);
            self.code.indices.flatten(&at, self.graph.shape(value))
        });
        Form::of(&matmul.tiling, side, next_line == start.plus(1) && next_term != start.plus(1))
    }

    fn units(&mut self, matmul: &MatmulPass<'p>, side: usize, first: Index, form: Form) -> Vec<Unit> {
        let run = UNIT / form.dtype.bytes();
        let (count, threads) = (form.lines * form.length / run, self.instance.threads);
        let unit = |n: usize| {
            let number = self.instance.lane.plus((n * threads) as i64);
            let (exists, number) =
                (self.code.below(number, count), self.code.indices.clamp(number, 0, count as i64 - 1));
            let (line, start) = self.code.indices.div_mod(number, form.length / run);
            let start = self.code.indices.scale(start, run);
            let origin = |k: i64| {
                let (place, term) = if form.transposed { (start.plus(k), line) } else { (line, start.plus(k)) };
                let term = self.code.indices.add(first, term);
                self.origin(matmul, side, place, term, false)
            };
            Unit { origins: (0..run as i64).map(origin).collect(), line, start, exists }
        };
        (0..count.div_ceil(threads)).map(unit).collect()
    }

    /// With `reloads`, it goes on past a load that has been stored.
    pub(super) fn origin(
        &mut self,
        matmul: &MatmulPass<'p>,
        side: usize,
        line: Index,
        term: Index,
        reloads: bool,
    ) -> Origin {
        let graph = self.graph;
        let is_transparent = |op: &Op| {
            is_view(&op.kind)
                || reloads && matches!(op.kind, OpKind::Load(_)) && graph.reference(op.operands[0]).is_none()
        };
        let (mut value, (mut at, mut valid)) = (matmul.op.operands[side], self.operand_at(matmul, side, line, term));
        while let Some(op) = self.definition(value).filter(|op| is_transparent(op) || !self.values.is_stored(value)) {
            let is_zero = |fill: Value| self.graph.literal(fill).is_some_and(|literal| literal.splat() == Some(0));
            let inside = match &op.kind {
                OpKind::Constant(_) | OpKind::Iota { .. } => break,
                OpKind::Pad { .. } if is_zero(op.operands[1]) => self.is_unpadded(op, 0, &at),
                OpKind::Load(place) if is_zero(op.operands[2]) => self.place_element(op, place, &at).1,
                OpKind::DynamicSlice | OpKind::Gather(_) => valid,
                kind if is_view(kind) => valid,
                _ => break,
            };
            (value, at, valid) = (op.operands[0], access::operand(self, op, 0, &at), self.code.and(valid, inside));
        }
        (value, at, valid)
    }

    /// Returns whether it has started a copy.
    fn stage_unit(&mut self, tile: Staged, unit: &Unit) -> bool {
        let (value, dtype) = (unit.origins[0].0, tile.form.dtype);
        let is_buffer = self.definition(value).is_none() && !self.values.is_stored(value);
        if is_buffer && self.instance.target.tensor_cores.is_some() {
            let memref = self.memory.buffer(&mut self.code, value, &[], false);
            let cells: Vec<Index> = unit.origins.iter().map(|(_, at, _)| memref.cell(&mut self.code, at)).collect();
            let moves_together = |run: usize| {
                let is_whole =
                    cells.chunks(run).all(|cells| memref.leading_run(&self.code, cells.iter().copied()) == run);
                is_whole && unit.origins.chunks(run).all(|run| run.iter().all(|origin| origin.2 == run[0].2))
            };
            if let Some(run) =
                [16, 8, 4].map(|bytes| bytes / dtype.bytes()).into_iter().find(|&run| run > 0 && moves_together(run))
            {
                for k in (0..cells.len()).step_by(run) {
                    let (to, from) = (
                        tile.address(&mut self.code, unit.line, unit.start.plus(k as i64)),
                        memref.address(&mut self.code, cells[k]),
                    );
                    self.code.b.push(Stmt::Copy(AsyncCopy {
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
        let zero = element::constant(&mut self.code.b, dtype, 0);
        let element = |(value, at, valid): &Origin| {
            let element = self.evaluate(*value, at);
            let element = self.code.b.select(*valid, element, zero);
            element::encode(&mut self.code.b, dtype, element)
        };
        let (regs, address): (Regs, _) =
            (unit.origins.iter().map(element).collect(), tile.address(&mut self.code, unit.line, unit.start));
        self.code.b.when(unit.exists, |b| b.push(Stmt::Store(address, regs)));
        false
    }
}

/// What a thread stages at once.
struct Unit {
    origins: Vec<Origin>,
    line: Index,
    start: Index,
    exists: Reg,
}
