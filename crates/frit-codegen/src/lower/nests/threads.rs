//! A tile of a nest on a GPU: its runs go round the threads of a block.

use frit_ir::Value;
use frit_kernel::Reg;
use frit_types::Dims;

use super::Run;
use crate::index::{Coords, Index};
use crate::lower::Lowering;
use crate::lower::flow::Flow;
use crate::lower::memref::MemRef;
use crate::plan::nest::{Nest, Staging};

/// Shared memory has so many bytes in a bank.
const BANK_BYTES: usize = 4;
/// A tile's rows are padded from this length on, so that its columns go round the banks.
const PADDED_ROW: usize = 16;

impl Lowering<'_, '_> {
    pub(super) fn in_threads(&mut self, nest: &Nest, tile: &[Index]) {
        let runs = |this: &mut Self| this.own_runs(nest, tile, &(0..tile.len()).collect::<Dims>(), nest.run);
        let Some(Staging { values, order, run }) = &nest.staging else {
            let runs = runs(self);
            return self.write_runs(nest, &runs);
        };
        let arrays: Vec<MemRef> = values.iter().map(|&value| self.padded_tile(nest, value)).collect();
        let (read, mut elements) = (self.own_runs(nest, tile, order, *run), vec![]);
        for (at, _) in read.iter().flat_map(|run| &run.points) {
            elements.extend(values.iter().map(|&value| self.evaluate(value, at)));
        }
        let mut elements = elements.into_iter();
        for Run { points, valid } in &read {
            let own: Vec<Reg> = elements.by_ref().take(points.len() * arrays.len()).collect();
            self.code.when(*valid, |code| {
                for ((_, place), own) in points.iter().zip(own.chunks(arrays.len())) {
                    for (array, &element) in arrays.iter().zip(own) {
                        let cell = array.cell(code, place);
                        array.store(code, &[(cell, element)]);
                    }
                }
            });
        }
        self.boundary();
        let runs = runs(self);
        for (at, place) in runs.iter().flat_map(|run| &run.points) {
            for (&value, array) in values.iter().zip(&arrays) {
                let element = array.load(&mut self.code, place);
                self.values.remember((value, at.clone()), element);
            }
        }
        self.write_runs(nest, &runs);
    }

    fn padded_tile(&mut self, nest: &Nest, value: Value) -> MemRef {
        let dtype = self.graph.dtype(value);
        let (bank, mut cells, mut is_padded) = ((BANK_BYTES / dtype.bytes()).max(1), 1usize, false);
        let mut strides: Dims = smallvec::smallvec![0; nest.loops.len()];
        for (stride, each) in strides.iter_mut().zip(&nest.loops).rev().filter(|(_, each)| each.tile > 1) {
            if cells >= PADDED_ROW && !std::mem::replace(&mut is_padded, true) {
                cells = (cells.div_ceil(bank) | 1) * bank;
            }
            (*stride, cells) = (cells, cells * each.tile);
        }
        MemRef { strides, ..self.memory.array(&mut self.code, dtype, &[cells], self.instance.block_threads) }
    }

    /// This thread's part of a tile, whose runs go round the threads in an order of the loops. One that does not exist
    /// has the points of some other.
    fn own_runs(&mut self, nest: &Nest, tile: &[Index], order: &[usize], run: usize) -> Vec<Run> {
        let (sizes, threads): (Dims, _) =
            (order.iter().map(|&k| nest.loops[k].tile).collect(), self.instance.block_threads);
        let count = sizes.iter().product::<usize>() / run;
        let own = |first: usize| {
            let (code, number) = (&mut self.code, self.instance.thread.plus(first as i64));
            let (mut valid, number) = (code.below(number, count), code.indices.clamp(number, 0, count as i64 - 1));
            let start = code.indices.scale(number, run);
            let point = |k: usize| {
                let (mut place, mut steps) = (Coords::from(tile), Coords::from(tile));
                for (&k, within) in order.iter().zip(code.indices.unflatten(start.plus(k as i64), &sizes)) {
                    let (each, step) = (nest.loops[k], code.indices.dot(&[tile[k], within], &[nest.loops[k].tile, 1]));
                    let exists = code.below(step, each.size);
                    (valid, place[k]) = (code.and(valid, exists), within);
                    steps[k] = code.indices.somewhere_in_runs(step, each.size, run);
                }
                (nest.point(&mut code.indices, &steps), place)
            };
            Run { points: (0..run).map(point).collect(), valid }
        };
        (0..count).step_by(threads).map(own).collect()
    }
}
