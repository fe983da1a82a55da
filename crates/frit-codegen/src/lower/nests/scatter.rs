//! The updates of a [scatter's nest](crate::plan::nest::Scatter).

use frit_kernel::{Binary, Reg, Unary};
use frit_types::Direction;

use super::Run;
use crate::access::Update;
use crate::index::{Coords, Index};
use crate::lower::Lowering;
use crate::lower::flow::Flow;
use crate::lower::memref::MemRef;
use crate::plan::nest::{Nest, Scatter};
use crate::stage::Stage;

impl<'a, 'p> Lowering<'a, 'p> {
    fn sink(&mut self) -> (&'a Stage<'p>, Update<'p>, MemRef) {
        let member = self.fusion.members.iter().find(|member| member.sink.is_some());
        let stage = &member.expect("the nest's root is a sink").stage;
        let update = Update::of(self.graph, stage.op).expect("a sink of a nest is a scatter");
        (stage, update, self.memory.buffer(&mut self.code, stage.op.results[0], &[], true))
    }

    /// Whether the window at some `steps` of the listing loops lies inside the array, and in its owner's part.
    pub(super) fn applies(&mut self, nest: &Nest, scatter: Scatter, steps: &[Index]) -> Reg {
        let (stage, update, _) = self.sink();
        let first: Coords = (0..nest.loops.len()).map(|k| steps.get(k).copied().unwrap_or(Index::ZERO)).collect();
        let at = nest.point(&mut self.code.indices, &first);
        let (target, is_inside) = self.target(stage, &update, &at);
        let Some(dim) = scatter.owned else { return is_inside };
        let part = self.graph.shape(update.arrays[0])[dim].div_ceil(nest.loops[0].size);
        let within = self.code.indices.combine([(target[dim], 1), (steps[0], -(part as i64))]);
        let is_own = self.code.between(within, 0, part as i64 - 1);
        self.code.and(is_inside, is_own)
    }

    /// For a CPU, whose lanes have elements of one window that [applies](Self::applies).
    pub(super) fn apply_in_order(&mut self, runs: &[Run]) {
        let (stage, update, array) = self.sink();
        for (at, _) in runs.iter().flat_map(|run| &run.points) {
            let ((target, valid), data) = (self.target(stage, &update, at), self.evaluate(update.data[0], at));
            self.write(stage, &update, std::slice::from_ref(&array), &[(target, vec![data], valid)], false);
        }
    }

    /// For a GPU.
    pub(super) fn merge_and_scatter(&mut self, nest: &Nest, Scatter { merged, .. }: Scatter, tile: &[Index]) {
        let ((stage, update, array), [windows, window]) = (self.sink(), [nest.loops[0], nest.loops[1]]);
        let (group, column) = self.code.indices.div_mod(self.instance.thread, window.tile / nest.run);
        let first = self.code.indices.dot(&[tile[0], group], &[windows.tile, merged]);
        let column = self.code.indices.dot(&[tile[1], column], &[window.tile, nest.run]);
        let (has_group, has_column) =
            (self.code.below(group, windows.tile / merged), self.code.below(column, window.size));
        let (is_busy, column) =
            (self.code.and(has_group, has_column), self.code.indices.somewhere_in_runs(column, window.size, nest.run));

        let mut own: Vec<(Vec<(Index, Reg)>, Reg)> = vec![];
        for row in (0..merged).map(|k| first.plus(k as i64)) {
            let (exists, row) = (self.code.below(row, windows.size), self.code.indices.somewhere(row, windows.size));
            let (mut valid, mut cells) = (self.code.and(is_busy, exists), vec![]);
            for k in 0..nest.run {
                let at = nest.point(&mut self.code.indices, &[row, column.plus(k as i64)]);
                let (target, is_inside) = self.target(stage, &update, &at);
                valid = self.code.and(valid, is_inside);
                cells.push((array.cell(&mut self.code, &target), self.evaluate(update.data[0], &at)));
            }
            own.push((cells, valid));
        }
        let places: Vec<Reg> = own.iter().map(|(cells, _)| self.code.register(cells[0].0)).collect();
        for later in 1..merged {
            for earlier in 0..later {
                let are_both = self.code.and(own[earlier].1, own[later].1);
                let is_same = self.code.b.compare(Direction::Eq, places[earlier], places[later]);
                let meet = self.code.and(are_both, is_same);
                for k in 0..nest.run {
                    let (total, next) = (own[earlier].0[k].1, own[later].0[k].1);
                    let both = self.apply(&stage.op.regions[0], &[total], &[next])[0];
                    own[earlier].0[k].1 = self.code.b.select(meet, both, total);
                }
                let are_apart = self.code.b.unary(Unary::Not, meet);
                own[later].1 = self.code.b.binary(Binary::And, own[later].1, are_apart);
            }
        }
        let atomic = update.atomic.expect("only such a scatter is a nest on a GPU");
        own.iter().for_each(|(cells, valid)| self.code.when(*valid, |code| array.combine(code, atomic, cells)));
    }
}
