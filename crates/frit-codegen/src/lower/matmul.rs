//! Matmuls in tiles. See [`crate::tiling`].
//!
//! A matmul dictates how its accumulators lie in registers, and its neighbours inherit that: any array in the kernel
//! that has the same rows and columns is distributed in the same way. So what follows a matmul finds its elements where
//! it wants them, and what comes before one can leave the left operand in fragments. Where that fails, values go
//! through memory as usual.

use frit_ir::{Op, OpKind, Value};
use frit_kernel::{Reg, element};
use frit_types::{BinaryOp, Dims};

use super::Lowering;
use super::blocked::Steps;
use super::distribution::{Distribution, Packet};
use super::flow::Flow;
use super::fragments::Source;
use crate::access;
use crate::index::{Coords, Index};
use crate::plan::labels::Labels;
use crate::stage::Stage;
use crate::tiling::{self, Tiling};

/// The most terms in a [block](super::blocked) of a tile's accumulators. The totals of earlier blocks need as many
/// registers again and may spill, so this is no less than the contractions of dense layers.
const BLOCK_TERMS: usize = frit_ir::REPEATABLE_TERMS;

/// One pass of an instance's part of a matmul.
pub struct MatmulPass<'p> {
    pub op: &'p Op,
    pub tiling: Tiling,
    origin: Coords,
    /// The part's dimensions that are its batch, rows, columns and terms.
    dims: [Dims; 4],
    /// Where the pass starts in the batch, the rows and the columns.
    first: [Index; 3],
}

impl<'a, 'p> Lowering<'a, 'p> {
    /// Which of the `later` stages adds a matmul to something, if nothing else wants the matmul. Its accumulators can
    /// then start from that something, which saves their registers and the additions.
    pub(super) fn sum_that_absorbs(&mut self, stage: &Stage, later: &[(&Stage, Option<Labels>)]) -> Option<usize> {
        let (op, graph) = (stage.op, self.graph);
        let value = *op.results.first().filter(|_| matches!(op.kind, OpKind::Dot(_)) && !tiling::is_repeatable(op))?;
        let is_private = graph.uses(value) == 1 && !self.fusion.outputs.contains(&value);
        self.instance
            .tiling(stage)
            .filter(|tiling| tiling.is_exact() && is_private && self.accumulator(op, 0) == graph.dtype(value))?;
        // An update or a loop in between might overwrite the operands.
        let mut plain = later.iter().map(|(stage, _)| stage).take_while(|stage| stage.transfers.is_empty());
        plain.position(|sum| {
            let adds = match sum.op.kind {
                OpKind::Binary(BinaryOp::Add) => sum.op.operands.contains(&value),
                OpKind::Fma => sum.op.operands[2] == value,
                _ => false,
            };
            adds && self.instance.labels(sum.op.results[0]) == self.instance.labels(value)
        })
    }

    fn first_pass(&mut self, stage: &Stage<'p>, tiling: Tiling) -> MatmulPass<'p> {
        let (origin, shape) = self.instance.part(&mut self.code, stage.op.results[0]);
        let [batch, rows, columns] = tiling::roles(self.graph, stage.op).map(|dims| Dims::from(&shape[dims]));
        let dims = [batch, rows, columns, stage.space[stage.kept..].into()];
        MatmulPass { op: stage.op, tiling, origin, dims, first: [Index::ZERO; 3] }
    }

    /// Stages, before a loop, the operands of its matmuls that are the same in every iteration.
    pub(super) fn stage_invariants(&mut self, stage: &Stage<'p>) {
        for inner in &stage.bodies[1].stages {
            let is_whole = |tiling: &Tiling| tiling.passes() == [1; 3] && tiling.chunks() == 1;
            let Some(tiling) = self.instance.tiling(inner).filter(is_whole) else { continue };
            let matmul = self.first_pass(inner, tiling);
            for side in 0..2 {
                let is_invariant = stage.captured.contains(&self.graph.behind_views(inner.op.operands[side]));
                // A warpgroup is as fast with a tile, and the registers are better spent on accumulators.
                let boxes = (is_invariant && side == 0).then(|| self.boxes(&matmul, side, Index::ZERO)).flatten();
                let bytes =
                    boxes.as_ref().map_or(tiling.bytes(), |boxes| boxes.form.cells() * tiling.sizes.dtype.bytes());
                let is_wanted = boxes.is_some() || is_invariant && !(side == 0 && self.is_in_fragments(&matmul));
                if is_wanted && self.tiles.has_spare_room(&self.code, bytes) {
                    self.finish_reductions();
                    self.stage_tiles(&matmul, &[side], Index::ZERO, true);
                    self.tiles.kept_lefts.extend((side == 0).then_some(inner.op.results[0]));
                }
            }
        }
    }

    fn is_in_fragments(&self, matmul: &MatmulPass) -> bool {
        let distribution = self.values.distribution(self.graph.behind_views(matmul.op.operands[0]));
        let is_kept = self.tiles.kept_lefts.contains(&matmul.op.results[0]);
        !is_kept && matmul.tiling.takes_fragments() && distribution.is_some_and(|distribution| distribution.across == 1)
    }

    /// Computes a matmul, or else the `sum` that absorbs it.
    pub(super) fn matmul(&mut self, stage: &'a Stage<'p>, sum: Option<&'a Stage<'p>>) {
        let tiling = self.instance.tiling(stage).expect("the matmul has tiles");
        let (mut matmul, op) = (self.first_pass(stage, tiling), stage.op);
        let (value, dtype) = (sum.unwrap_or(stage).op.results[0], self.accumulator(op, 0));
        let (shape, zero) = (self.instance.shape(value), element::constant(&mut self.code.b, dtype, 0));
        self.code.come_from(op.loc);
        if tiling.is_exact() {
            let rows = 0..matmul.dims[0].len() + matmul.dims[1].len();
            let distribution = Distribution::fragments(&shape, rows, tiling.fragment, tiling.warps);
            let packets = self.instance.all_packets(&mut self.code, &distribution);
            let initial = self.at_points(&packets, &matmul.origin, |this, at| {
                sum.map_or(zero, |sum| this.without(sum.op, op.results[0], at))
            });
            let accumulators = self.pass(&matmul, initial);
            self.create(value, Some(&distribution));
            return self.values.put(&mut self.code, value, &distribution, &packets, &accumulators);
        }
        self.create(value, None);
        let (passes, distribution) =
            (tiling.passes(), Distribution::fragments(&tiling.pass, 0..1, tiling.fragment, tiling.warps));
        self.fold(passes.iter().product(), 1, vec![], &mut |this, pass, _| {
            let pass = this.code.indices.unflatten(pass, &passes);
            matmul.first = [
                pass[0],
                this.code.indices.scale(pass[1], tiling.pass[0]),
                this.code.indices.scale(pass[2], tiling.pass[1]),
            ];
            let accumulators = this.pass(&matmul, vec![zero; distribution.slots()]);
            let points: Vec<Coords> = this
                .instance
                .all_packets(&mut this.code, &distribution)
                .into_iter()
                .flat_map(|batch| batch.points)
                .collect();
            let element = |point: &Coords| {
                let (point, valid) = this.point(&matmul, [point[0], point[1], Index::ZERO]);
                Packet { points: vec![point[..shape.len()].into()], valid }
            };
            let packets: Vec<Packet> = points.iter().map(element).collect();
            this.values.put(&mut this.code, value, &distribution, &packets, &accumulators);
            vec![]
        });
    }

    /// An element of a sum, without one of its terms.
    fn without(&mut self, sum: &Op, term: Value, at: &[Index]) -> Reg {
        let others: Vec<Reg> =
            sum.operands.iter().filter(|&&value| value != term).map(|&value| self.evaluate(value, at)).collect();
        let dtype = self.graph.dtype(term);
        others
            .into_iter()
            .reduce(|a, b| element::binary(&mut self.code.b, BinaryOp::Multiply, dtype, a, b))
            .expect("a sum has two terms")
    }

    /// Adds all terms to the accumulators of a pass, and rounds them.
    fn pass(&mut self, matmul: &MatmulPass<'p>, accumulators: Vec<Reg>) -> Vec<Reg> {
        let (tiling, in_fragments) = (matmul.tiling, self.is_in_fragments(matmul));
        let identity = self.initial(matmul.op).repeat(accumulators.len());
        let steps = Steps { op: matmul.op, identity, copies: 1, block: BLOCK_TERMS / tiling.chunk };
        let accumulators =
            self.fold_blocked(&steps, tiling.chunks(), accumulators, &mut |this, chunk, _, accumulators| {
                let first = this.code.indices.scale(chunk, tiling.chunk);
                let mut tiles = this
                    .stage_tiles(matmul, &[0, 1][usize::from(in_fragments)..], first, false)
                    .into_iter()
                    .map(Source::Tile);
                let left = if in_fragments { Some(Source::Registers) } else { tiles.next() };
                let sources = [left, tiles.next()].map(|source| source.expect("each operand has a source"));
                this.code.come_from(matmul.op.loc);
                this.multiply_chunk(matmul, &sources, accumulators)
            });
        accumulators.into_iter().map(|sum| self.rounded(matmul.op, 0, sum)).collect()
    }

    /// The point of the part's space for a row and a column of the pass and a term, and whether there is one.
    fn point(&mut self, matmul: &MatmulPass, [row, column, term]: [Index; 3]) -> (Coords, Reg) {
        let [batch, first_row, first_column] = matmul.first;
        let places = [batch, self.code.indices.add(first_row, row), self.code.indices.add(first_column, column), term];
        let (mut point, mut valid) = (Coords::new(), self.code.b.pred(true));
        for (place, dims) in places.into_iter().zip(&matmul.dims) {
            let exists = self.code.below(place, dims.iter().product());
            let place = self.code.indices.somewhere(place, dims.iter().product());
            point.extend(self.code.indices.unflatten(place, dims));
            valid = self.code.and(valid, exists);
        }
        (point, valid)
    }

    /// The coordinates in an operand of its element for a row or column of the pass and a term, and whether there is
    /// one.
    pub(super) fn operand_at(&mut self, matmul: &MatmulPass, side: usize, line: Index, term: Index) -> (Coords, Reg) {
        let mut places = [Index::ZERO, Index::ZERO, term];
        places[side] = line;
        let (mut point, valid) = self.point(matmul, places);
        let origin = &matmul.origin;
        let kept = self.code.shifted(&point[..origin.len()], origin, 1);
        point[..origin.len()].copy_from_slice(&kept);
        (access::operand(self, matmul.op, side, &point), valid)
    }
}
