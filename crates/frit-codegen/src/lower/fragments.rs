//! Adds the product of one chunk to a thread's sums: by warp groups, by warps, or by the thread itself.
//!
//! Fragments are dealt round the warps along each side. A *step* is 8 of a warp's rows or columns, so a fragment has
//! two steps of rows and one of columns.

use frit_kernel::{Factor, Operand, Reg, Regs, Tile, Unary, element};
use rustc_hash::FxHashMap;

use super::Lowering;
use super::product::Product;
use super::tiles::Staged;
use crate::index::Index;
use crate::tiling::{FRAGMENT, Tiling};

/// A warp goes through a long chunk in a loop. Each trip takes the terms of this many fragments.
const DEPTHS: usize = 4;

/// Where a factor is.
#[derive(Clone, Copy)]
pub enum Source {
    /// In fragments, as sums would be.
    Registers,
    Tile(Staged),
}

/// Where among a thread's sums are those of a fragment's row step and column step.
fn slot(tiling: &Tiling, row: usize, column: usize) -> usize {
    2 * (row * tiling.fragments()[1] + column)
}

impl<'p> Lowering<'_, 'p> {
    pub(super) fn multiply_chunk(
        &mut self,
        product: &Product<'p>,
        sources: &[Source; 2],
        mut sums: Vec<Reg>,
    ) -> Vec<Reg> {
        let tiling = &product.tiling;
        let (Some(factor), [_, Source::Tile(right)]) = (tiling.factor, sources) else {
            return self.multiply_alone(product, sources, sums);
        };
        let ([down, across], firsts) = (tiling.fragments(), (0..tiling.chunk).step_by(factor.depth()));
        let multiply = |this: &mut Self, sums: &mut [Reg], row: usize, columns: std::ops::Range<usize>, steps| {
            let slots = columns.flat_map(|column| [0, 1, 2, 3].map(|i| slot(tiling, 2 * row + i / 2, column) + i % 2));
            let before: Vec<Reg> = slots.clone().map(|slot| sums[slot]).collect();
            slots.zip(this.b.multiply(factor, &before, steps)).for_each(|(slot, sum)| sums[slot] = sum);
        };
        if tiling.group > 1 {
            let group = self.digit(self.lane, tiling.group * self.target.warp as usize, tiling.warps[0] / tiling.group);
            let steps = |this: &mut Self, row: usize| -> Vec<[Operand; 2]> {
                let top = this
                    .indices
                    .scale(group, FRAGMENT[0] * tiling.group)
                    .plus((row * FRAGMENT[0] * tiling.warps[0]) as i64);
                let step = |first: usize| {
                    let left = match sources[0] {
                        Source::Registers => {
                            Operand::Fragment(this.fragment(product, sources, 0, row, Index::of(first)))
                        }
                        Source::Tile(left) => this.tile_operand(left, top, first),
                    };
                    [left, this.tile_operand(*right, Index::ZERO, first)]
                };
                firsts.clone().map(step).collect()
            };
            let all: Vec<_> = (0..down).map(|row| steps(self, row)).collect();
            all.into_iter().enumerate().for_each(|(row, steps)| multiply(self, &mut sums, row, 0..across, steps));
            return sums;
        }
        // A loop is as fast in less code. But registers cannot be indexed, and loops that copy ahead stay as they are.
        let is_long = firsts.len() >= 4 * DEPTHS && tiling.chunks() == 1 && !self.group.has_programs();
        let copies = if is_long && matches!(sources[0], Source::Tile(_)) { DEPTHS } else { firsts.len() };
        self.fold(firsts.len(), copies, sums, &mut |this, step, mut sums| {
            let first = this.indices.scale(step, factor.depth());
            let lefts: Vec<Regs> = (0..down).map(|row| this.fragment(product, sources, 0, row, first)).collect();
            for pair in 0..across.div_ceil(2) {
                let both = this.fragment(product, sources, 1, pair, first);
                for (column, right) in (2 * pair..).zip(both.chunks(factor.registers())) {
                    for (row, left) in lefts.iter().enumerate() {
                        let step = [left.clone(), right.into()].map(Operand::Fragment);
                        multiply(this, &mut sums, row, column..column + 1, vec![step]);
                    }
                }
            }
            sums
        })
    }

    fn tile_operand(&mut self, Staged { mem, form }: Staged, line: Index, term: usize) -> Operand {
        let cell = if form.transposed {
            self.tile_cell(form, Index::of(term), line)
        } else {
            self.tile_cell(form, line, Index::of(term))
        };
        let (address, width) = (self.plain_address(mem, cell), form.width.expect("the tile is swizzled"));
        Operand::Tile(Tile { address, width, panel: form.panel(), transposed: form.transposed })
    }

    /// The first of the 8 rows or columns that this thread's warp has in a step.
    fn first_line(&mut self, tiling: &Tiling, side: usize, step: Index) -> Index {
        let warp = self.digit(self.lane, self.target.warp as usize * [1, tiling.warps[0]][side], tiling.warps[side]);
        let (fragment, half) = self.indices.div_mod(step, FRAGMENT[side] / 8);
        self.indices.dot(&[fragment, warp, half], &[FRAGMENT[side] * tiling.warps[side], FRAGMENT[side], 8])
    }

    /// A factor's registers for the terms from `first` on, and for two steps: one fragment on the left, two on the
    /// right.
    fn fragment(
        &mut self,
        product: &Product<'p>,
        sources: &[Source; 2],
        side: usize,
        pair: usize,
        first: Index,
    ) -> Regs {
        let tiling = &product.tiling;
        let factor = tiling.factor.expect("there are matrix units");
        let (halves, per_word) = (factor.registers(), 4usize.div_ceil(factor.cell().bytes()));
        let steps = if side == 1 { (tiling.fragments()[1] - 2 * pair).min(2) } else { 2 };
        // The step, and the half of the terms, that a register has.
        let parts = |this: &mut Self, i: Index| match side {
            0 => (this.digit(i, 1, 2), this.digit(i, 2, halves)),
            _ => (this.digit(i, halves, steps), this.digit(i, 1, halves)),
        };
        // Sums have neighbouring columns in a lane. If they are the left factor, both factors take their terms in that
        // order.
        let in_pairs = per_word == 2 || matches!(sources[0], Source::Registers);
        let regs: Regs = match sources[side] {
            Source::Tile(tile) if per_word == 2 || factor == Factor::TF32 && !tile.form.transposed && !in_pairs => {
                let (matrix, within) = (self.digit(self.lane, 8, 4), self.digit(self.lane, 1, 8));
                let (step, half) = parts(self, matrix);
                let lines = self.first_line(tiling, side, step.plus(2 * pair as i64));
                let terms = self.indices.dot(&[half, first], &[factor.depth() / 2, 1]);
                let (line, place) = if tile.form.transposed { (terms, lines) } else { (lines, terms) };
                let line = self.indices.add(line, within);
                let address = self.tile_address(tile, line, place);
                self.b.load_matrices(address, steps * halves, tile.form.transposed)
            }
            source => (0..steps * halves)
                .map(|i| {
                    let ((step, half), row, place) =
                        (parts(self, Index::of(i)), self.digit(self.lane, 4, 8), self.digit(self.lane, 1, 4));
                    let line = self.first_line(tiling, side, step.plus(2 * pair as i64));
                    let weights = if !in_pairs {
                        [1, 4, 1]
                    } else if per_word == 2 {
                        [2, 8, 1]
                    } else {
                        [2, 1, 1]
                    };
                    let (line, term) = (self.indices.add(line, row), self.indices.dot(&[place, half, first], &weights));
                    let low = self.element(product, source, side, line, term);
                    if per_word == 1 {
                        return low;
                    }
                    let high = self.element(product, source, side, line, term.plus(1));
                    self.b.pair(factor, low, high)
                })
                .collect(),
        };
        if factor == Factor::TF32 {
            regs.into_iter().map(|reg| self.b.unary(Unary::RoundTf32, reg)).collect()
        } else {
            regs
        }
    }

    fn element(&mut self, product: &Product<'p>, source: Source, side: usize, line: Index, term: Index) -> Reg {
        let Source::Tile(tile) = source else {
            let (at, _) = self.factor_at(product, side, line, term);
            return self.evaluate(product.op.operands[side], &at);
        };
        let address = if tile.form.transposed {
            self.tile_address(tile, term, line)
        } else {
            self.tile_address(tile, line, term)
        };
        self.b.load(address, 1)[0]
    }

    /// Without matrix units, a thread takes the terms that one wide load holds in each trip.
    fn multiply_alone(&mut self, product: &Product<'p>, sources: &[Source; 2], sums: Vec<Reg>) -> Vec<Reg> {
        let (tiling, [Source::Tile(left), Source::Tile(right)]) = (&product.tiling, *sources) else { return sums };
        let (from, dtype, [down, across]) = (tiling.sizes.dtype, self.accumulator(product.op, 0), tiling.fragments());
        let (run, row, place) = ((16 / from.bytes()).min(4), self.digit(self.lane, 4, 8), self.digit(self.lane, 1, 4));
        let mut line = |side: usize, step: usize, within: Index| {
            let first = self.first_line(tiling, side, Index::of(step));
            self.indices.combine([(first, 1), (within, 1 + side as i64)])
        };
        let rows: Vec<Index> = (0..2 * down).map(|step| line(0, step, row)).collect();
        let columns: Vec<Index> = (0..2 * across).map(|k| line(1, k / 2, place).plus(k as i64 % 2)).collect();
        self.fold(tiling.chunk / run, 1, sums, &mut |this, trip, mut sums| {
            let mut loaded: FxHashMap<_, Regs> = FxHashMap::default();
            for k in 0..run as i64 {
                let term = this.indices.scale(trip, run).plus(k);
                let mut element = |tile: Staged, line: Index| {
                    let (line, place) = if tile.form.transposed { (term, line) } else { (line, term) };
                    let cell = this.tile_cell(tile.form, line, place);
                    let width = (1 << this.indices.step(cell).trailing_zeros().min(run.ilog2())) as i64;
                    let address = this.plain_address(tile.mem, cell.plus(-(cell.constant % width)));
                    let regs = loaded.entry(address).or_insert_with(|| this.b.load(address, width as usize));
                    let element = element::decode(&mut this.b, from, regs[(cell.constant % width) as usize]);
                    element::convert(&mut this.b, from, dtype, element)
                };
                let lefts: Vec<Reg> = rows.iter().map(|&row| element(left, row)).collect();
                let rights: Vec<Reg> = columns.iter().map(|&column| element(right, column)).collect();
                let factors = lefts.iter().flat_map(|&a| rights.iter().map(move |&b| (a, b)));
                sums.iter_mut().zip(factors).for_each(|(sum, (a, b))| *sum = this.b.fma(a, b, *sum));
            }
            sums
        })
    }
}
