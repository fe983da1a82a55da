//! Products in tiles. See [`crate::tiling`].
//!
//! A product dictates how its sums lie in registers, and its neighbours inherit that: any array in the kernel that has
//! the same rows and columns is spread in the same way. So what follows a product finds its elements where it wants
//! them, and what comes before one can leave the left factor in fragments. Where that fails, values go through memory
//! as usual.

use frit_ir::{Op, OpKind, Value};
use frit_kernel::{Factor, Reg, element};
use frit_types::{BinaryOp, Dims};

use super::Lowering;
use super::fragments::Source;
use super::spread::{Batch, Spread};
use crate::access;
use crate::graph::is_view;
use crate::index::{Coords, Index};
use crate::plan::labels::Labels;
use crate::stage::Stage;
use crate::tiling::{self, FRAGMENT, MAX_SIDE, Sizes, Tiling};

/// The matrices that a kernel keeps in fragments.
#[derive(Default)]
pub struct Shapes {
    /// The rows and columns of each, and the warps along both.
    fragments: Vec<([usize; 2], [usize; 2])>,
    whole_rows: bool,
}

/// One pass of an instance's part of a product.
pub struct Product<'p> {
    pub op: &'p Op,
    pub tiling: Tiling,
    origin: Coords,
    /// The part's dimensions that are its batch, rows, columns and terms.
    dims: [Dims; 4],
    /// Where the pass starts in the batch, the rows and the columns.
    first: [Index; 3],
}

fn stages_inside<'a, 'p>(stage: &'a Stage<'p>, found: &mut Vec<&'a Stage<'p>>) {
    found.push(stage);
    stage.bodies.iter().flat_map(|body| &body.stages).for_each(|inner| stages_inside(inner, found));
}

impl<'a, 'p> Lowering<'a, 'p> {
    pub(super) fn find_shapes(&mut self) {
        let mut stages = vec![];
        self.group.members.iter().for_each(|member| stages_inside(&member.stage, &mut stages));
        let combines = |stage: &&&Stage| matches!(stage.op.kind, OpKind::Dot(_) | OpKind::Reduce { .. });
        self.shapes.whole_rows = stages.iter().filter(combines).count() > 1;
        let tiled: Vec<_> = stages.iter().filter_map(|stage| Some((stage.op, self.tiling(stage)?))).collect();
        let sums = tiled.iter().filter(|(_, tiling)| tiling.is_exact()).map(|(_, tiling)| (tiling.pass, tiling.warps));
        let is_computed = |op: &Op| {
            let source = self.behind_views(op.operands[0]);
            stages.iter().any(|stage| !is_view(&stage.op.kind) && stage.op.results.contains(&source))
                || stages.iter().flat_map(|stage| &stage.bodies).any(|body| body.region.params.contains(&source))
        };
        let fed = tiled.iter().filter(|(op, tiling)| takes_fragments(tiling) && is_computed(op));
        let factors = fed.map(|(_, tiling)| ([tiling.sizes.rows, tiling.sizes.terms], tiling.warps));
        self.shapes.fragments = sums.chain(factors).collect();
    }

    /// The spread of an array that is shaped like a matrix in fragments, or like one of its columns.
    pub(super) fn inherited(&self, shape: &[usize]) -> Option<Spread> {
        let count = |sizes: &[usize]| sizes.iter().product::<usize>();
        self.shapes.fragments.iter().find_map(|&([rows, columns], warps)| {
            let end = (1..=shape.len()).find(|&end| count(&shape[..end]) == rows)?;
            match count(&shape[end..]) {
                1 => Some(Spread::rows(shape, warps[0])),
                rest => (rest == columns).then(|| Spread::fragments(shape, 0..end, warps)),
            }
        })
    }

    pub(super) fn tiling(&mut self, stage: &Stage) -> Option<Tiling> {
        let sizes =
            Sizes::of(self.graph, stage.op).filter(|_| self.threads == self.block_threads && !self.lessons.untiled)?;
        let sizes = sizes.of_part(self.graph, stage.op, &self.part(stage.op.results[0]).1);
        Tiling::of(sizes, self.threads, self.shapes.whole_rows, self.target)
    }

    fn behind_views(&self, mut value: Value) -> Value {
        while let Some(op) = self.graph.definition(value).filter(|op| is_view(&op.kind) && !op.operands.is_empty()) {
            value = op.operands[0];
        }
        value
    }

    /// Which of the `later` stages adds a product to something, if nothing else wants the product. Its sums can then
    /// start from that something, which saves their registers and the additions.
    pub(super) fn sum_that_absorbs(&mut self, stage: &Stage, later: &[(&Stage, Option<Labels>)]) -> Option<usize> {
        let (op, graph) = (stage.op, self.graph);
        let value = *op.results.first().filter(|_| matches!(op.kind, OpKind::Dot(_)))?;
        let is_private = graph.uses(value) == 1 && !self.group.outputs.contains(&value);
        self.tiling(stage)
            .filter(|tiling| tiling.is_exact() && is_private && self.accumulator(op, 0) == graph.dtype(value))?;
        // An update or a loop in between might overwrite the factors.
        let mut plain = later.iter().map(|(stage, _)| stage).take_while(|stage| stage.transfers.is_empty());
        plain.position(|sum| {
            let adds = match sum.op.kind {
                OpKind::Binary(BinaryOp::Add) => sum.op.operands.contains(&value),
                OpKind::Fma => sum.op.operands[2] == value,
                _ => false,
            };
            adds && self.labels(sum.op.results[0]) == self.labels(value)
        })
    }

    fn first_pass(&mut self, stage: &Stage<'p>, tiling: Tiling) -> Product<'p> {
        let (origin, shape) = self.part(stage.op.results[0]);
        let [batch, rows, columns] = tiling::roles(self.graph, stage.op).map(|dims| Dims::from(&shape[dims]));
        let dims = [batch, rows, columns, stage.space[stage.kept..].into()];
        Product { op: stage.op, tiling, origin, dims, first: [Index::ZERO; 3] }
    }

    /// Stages, before a loop, the factors of its products that are the same in every trip.
    pub(super) fn stage_invariants(&mut self, stage: &Stage<'p>) {
        for inner in &stage.bodies[1].stages {
            let is_whole = |tiling: &Tiling| tiling.passes() == [1; 3] && tiling.chunks() == 1;
            let Some(tiling) = self.tiling(inner).filter(is_whole) else { continue };
            let product = self.first_pass(inner, tiling);
            for side in 0..2 {
                let is_invariant = stage.captured.contains(&self.behind_views(inner.op.operands[side]));
                if is_invariant && !(side == 0 && self.is_in_fragments(&product)) && self.has_spare_room(tiling.bytes())
                {
                    self.finish_reductions();
                    self.stage_tiles(&product, &[side], Index::ZERO, true);
                }
            }
        }
    }

    fn is_in_fragments(&self, product: &Product) -> bool {
        let stored = self.stored.get(&self.behind_views(product.op.operands[0]));
        takes_fragments(&product.tiling)
            && stored.and_then(|stored| stored.spread()).is_some_and(|spread| spread.across == 1)
    }

    /// Computes a product, or else the `sum` that absorbs it.
    pub(super) fn product(&mut self, stage: &'a Stage<'p>, sum: Option<&'a Stage<'p>>) {
        let tiling = self.tiling(stage).expect("the product has tiles");
        let (mut product, op) = (self.first_pass(stage, tiling), stage.op);
        let (value, dtype) = (sum.unwrap_or(stage).op.results[0], self.accumulator(op, 0));
        let (shape, zero) = (self.part(value).1, element::constant(&mut self.b, dtype, 0));
        self.come_from(op.loc);
        if tiling.is_exact() {
            let rows = 0..product.dims[0].len() + product.dims[1].len();
            let spread = Spread::fragments(&shape, rows, tiling.warps);
            let batches = self.all_batches(&spread);
            let initial = self.at_points(&batches, &product.origin, |this, at| {
                sum.map_or(zero, |sum| this.without(sum.op, op.results[0], at))
            });
            let sums = self.pass(&product, initial);
            self.create(value, Some(&spread));
            return self.put(value, &spread, &batches, &sums);
        }
        self.create(value, None);
        let (passes, spread) = (tiling.passes(), Spread::fragments(&tiling.pass, 0..1, tiling.warps));
        self.fold(passes.iter().product(), 1, vec![], &mut |this, pass, _| {
            let pass = this.indices.unflatten(pass, &passes);
            product.first =
                [pass[0], this.indices.scale(pass[1], tiling.pass[0]), this.indices.scale(pass[2], tiling.pass[1])];
            let sums = this.pass(&product, vec![zero; spread.slots()]);
            let points: Vec<Coords> = this.all_batches(&spread).into_iter().flat_map(|batch| batch.points).collect();
            let element = |point: &Coords| {
                let (point, valid) = this.point(&product, [point[0], point[1], Index::ZERO]);
                Batch { points: vec![point[..shape.len()].into()], valid }
            };
            let batches: Vec<Batch> = points.iter().map(element).collect();
            this.put(value, &spread, &batches, &sums);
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
            .reduce(|a, b| element::binary(&mut self.b, BinaryOp::Multiply, dtype, a, b))
            .expect("a sum has two terms")
    }

    /// Adds all terms to the sums of a pass, and rounds them.
    fn pass(&mut self, product: &Product<'p>, sums: Vec<Reg>) -> Vec<Reg> {
        let (tiling, in_fragments) = (product.tiling, self.is_in_fragments(product));
        let sums = self.fold(tiling.chunks(), 1, sums, &mut |this, chunk, sums| {
            let first = this.indices.scale(chunk, tiling.chunk);
            let mut tiles = this
                .stage_tiles(product, &[0, 1][usize::from(in_fragments)..], first, false)
                .into_iter()
                .map(Source::Tile);
            let left = if in_fragments { Some(Source::Registers) } else { tiles.next() };
            let sources = [left, tiles.next()].map(|source| source.expect("each factor has a source"));
            this.come_from(product.op.loc);
            this.multiply_chunk(product, &sources, sums)
        });
        sums.into_iter().map(|sum| self.rounded(product.op, 0, sum)).collect()
    }

    /// The point of the part's space for a row and a column of the pass and a term, and whether there is one.
    fn point(&mut self, product: &Product, [row, column, term]: [Index; 3]) -> (Coords, Reg) {
        let [batch, first_row, first_column] = product.first;
        let places = [batch, self.indices.add(first_row, row), self.indices.add(first_column, column), term];
        let (mut point, mut valid) = (Coords::new(), self.b.pred(true));
        for (place, dims) in places.into_iter().zip(&product.dims) {
            let exists = self.below(place, dims.iter().product());
            let place = self.indices.somewhere(place, dims.iter().product());
            point.extend(self.indices.unflatten(place, dims));
            valid = self.and(valid, exists);
        }
        (point, valid)
    }

    /// The coordinates in a factor of its element for a row or column of the pass and a term, and whether there is one.
    pub(super) fn factor_at(&mut self, product: &Product, side: usize, line: Index, term: Index) -> (Coords, Reg) {
        let mut places = [Index::ZERO, Index::ZERO, term];
        places[side] = line;
        let (mut point, valid) = self.point(product, places);
        let origin = &product.origin;
        let kept = self.shifted(&point[..origin.len()], origin, 1);
        point[..origin.len()].copy_from_slice(&kept);
        (access::operand(self, product.op, side, &point), valid)
    }
}

/// Whether the left factor can be in the fragments of sums.
fn takes_fragments(tiling: &Tiling) -> bool {
    let Sizes { rows, terms, .. } = tiling.sizes;
    let is_whole = tiling.chunks() == 1 && terms == tiling.chunk && terms <= MAX_SIDE && tiling.is_exact();
    let fits = rows * terms <= tiling::MAX_SUMS * FRAGMENT[0] * 2 * tiling.warps[0];
    is_whole && fits && tiling.warps[1] == 1 && tiling.factor.is_some_and(|factor| factor != Factor::F64)
}
