//! A kernel of [loop nests](crate::plan::nest). Each block finds its nest and its tile from its number.

mod scatter;
mod threads;
mod vectors;

use frit_kernel::{Reg, Stmt};
use frit_types::Dims;

use super::Lowering;
use super::flow::Flow;
use crate::index::{Coords, Index};
use crate::plan::nest::{Nest, Nests};

/// The points that a thread takes together, each with its place in the tile, and whether they exist.
struct Run {
    points: Vec<(Coords, Coords)>,
    valid: Reg,
}

impl Lowering<'_, '_> {
    pub(super) fn nests(&mut self, nests: &Nests) {
        let block = self.code.b.block();
        let block = self.code.unknown(block, nests.blocks());
        let (round, slot) = self.code.indices.div_mod(block, nests.blocks() / nests.rounds);
        self.find_nest(nests, &nests.nests, round, slot);
    }

    /// A binary search. `slot` counts from the turn of the first of the `candidates`.
    fn find_nest(&mut self, nests: &Nests, candidates: &[Nest], round: Index, slot: Index) {
        if let [nest] = candidates {
            let slot = self.narrowed(slot, nests.turn(nest));
            // The blocks of a nest are spread evenly over the rounds.
            let [first, end] = [round, round.plus(1)].map(|round| {
                let share = self.code.indices.scale(round, nest.blocks());
                self.code.indices.div_mod(share, nests.rounds).0
            });
            let number = self.code.indices.add(first, slot);
            let beyond = self.code.indices.sub(number, end);
            let exists = self.code.below(beyond, 0);
            return self.when(exists, |this| {
                let number = this.narrowed(number, nest.blocks());
                let tile =
                    this.code.indices.unflatten(number, &nest.loops.iter().map(|each| each.tiles()).collect::<Dims>());
                match nest.scatter {
                    _ if this.instance.target.is_simd() => this.in_vectors(nest, &tile),
                    Some(scatter) => this.merge_and_scatter(nest, scatter, &tile),
                    None => this.in_threads(nest, &tile),
                }
            });
        }
        let (first, second) = candidates.split_at(candidates.len() / 2);
        let turns: usize = first.iter().map(|nest| nests.turn(nest)).sum();
        let condition = self.code.below(slot, turns);
        let [then, otherwise] = [(first, slot), (second, slot.plus(-(turns as i64)))]
            .map(|(half, slot)| self.branch(|this| this.find_nest(nests, half, round, slot)));
        self.code.b.push(Stmt::If { condition, then, otherwise });
    }

    /// An index that is known to lie in `0..size` here.
    fn narrowed(&mut self, x: Index, size: usize) -> Index {
        let (low, high) = self.code.indices.range(x);
        if low >= 0 && high < size as i64 {
            return x;
        }
        let reg = self.code.register(x);
        self.code.unknown(reg, size)
    }

    /// Computes and stores the outputs. All loads come first, and are not guarded.
    fn write_runs(&mut self, nest: &Nest, runs: &[Run]) {
        if nest.scatter.is_some() {
            return self.apply_in_order(runs);
        }
        let mut elements = vec![];
        for (at, _) in runs.iter().flat_map(|run| &run.points) {
            for op in &nest.roots {
                let key = (op.results[0], at.clone());
                let element = self.values.recall(&self.code, &key).unwrap_or_else(|| self.compute(op, at));
                self.values.remember(key, element);
                elements.push(element);
            }
        }
        let mut rest = &elements[..];
        for Run { points, valid } in runs {
            let own = rest.split_off(..points.len() * nest.roots.len()).expect("each point has its elements");
            for (k, op) in nest.roots.iter().enumerate() {
                let buffer = self.memory.buffer(&mut self.code, op.results[0], &[], true);
                let cells = points.iter().map(|(at, _)| buffer.cell(&mut self.code, at));
                let cells: Vec<(Index, Reg)> = cells.zip(own[k..].iter().copied().step_by(nest.roots.len())).collect();
                self.code.when(*valid, |code| buffer.store(code, &cells));
            }
        }
    }
}
