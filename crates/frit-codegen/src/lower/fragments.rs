//! Adds the product of one chunk to a thread's accumulators: by warpgroups, by warps, or by the thread itself.
//!
//! Fragments are distributed round the warps along each side. A *step* is half of a fragment's rows, or all of its
//! columns. The lanes' places for tensor cores are those that [`frit_kernel::Mma`] defines.

use frit_kernel::{MmaType, Operand, Reg, Regs, Tile, Unary, element};
use rustc_hash::FxHashMap;

use super::Lowering;
use super::flow::Flow;
use super::matmul::MatmulPass;
use super::tiles::{Staged, plain_address};
use crate::index::Index;
use crate::tiling::Tiling;

/// A warp goes through a long chunk in a loop. Each iteration takes the terms of this many fragments.
const DEPTHS: usize = 4;

/// Where an operand is.
#[derive(Clone, Copy)]
pub enum Source {
    /// In fragments, as accumulators would be.
    Registers,
    Tile(Staged),
}

/// Where among a thread's accumulators are those of a fragment's row step and column step.
fn slot(tiling: &Tiling, row: usize, column: usize) -> usize {
    2 * (row * tiling.fragments()[1] + column)
}

impl<'p> Lowering<'_, 'p> {
    pub(super) fn multiply_chunk(
        &mut self,
        matmul: &MatmulPass<'p>,
        sources: &[Source; 2],
        mut accumulators: Vec<Reg>,
    ) -> Vec<Reg> {
        let tiling = &matmul.tiling;
        let (Some(mma_type), [_, Source::Tile(right)]) = (tiling.mma_type, sources) else {
            return self.multiply_alone(matmul, sources, accumulators);
        };
        let ([down, across], firsts) = (tiling.fragments(), (0..tiling.chunk).step_by(mma_type.depth()));
        let multiply =
            |this: &mut Self, accumulators: &mut [Reg], row: usize, columns: std::ops::Range<usize>, steps| {
                let slots =
                    columns.flat_map(|column| [0, 1, 2, 3].map(|i| slot(tiling, 2 * row + i / 2, column) + i % 2));
                let before: Vec<Reg> = slots.clone().map(|slot| accumulators[slot]).collect();
                slots.zip(this.code.b.mma(mma_type, &before, steps)).for_each(|(slot, sum)| accumulators[slot] = sum);
            };
        if tiling.warpgroup > 1 {
            let warpgroup = self.instance.warpgroup;
            let steps = |this: &mut Self, row: usize| -> Vec<[Operand; 2]> {
                let top = this
                    .code
                    .indices
                    .scale(warpgroup, tiling.fragment.rows * tiling.warpgroup)
                    .plus((row * tiling.fragment.rows * tiling.warps[0]) as i64);
                let step = |first: usize| {
                    let left = match sources[0] {
                        Source::Registers => {
                            Operand::Fragment(this.fragment(matmul, sources, 0, row, Index::of(first)))
                        }
                        Source::Tile(left) => this.tile_operand(left, top, first),
                    };
                    [left, this.tile_operand(*right, Index::ZERO, first)]
                };
                firsts.clone().map(step).collect()
            };
            let all: Vec<_> = (0..down).map(|row| steps(self, row)).collect();
            all.into_iter()
                .enumerate()
                .for_each(|(row, steps)| multiply(self, &mut accumulators, row, 0..across, steps));
            return accumulators;
        }
        // A loop is as fast in less code. But registers cannot be indexed, and loops that copy ahead stay as they are.
        let is_long = firsts.len() >= 4 * DEPTHS && tiling.chunks() == 1 && !self.fusion.has_programs();
        let copies = if is_long && matches!(sources[0], Source::Tile(_)) { DEPTHS } else { firsts.len() };
        self.fold(firsts.len(), copies, accumulators, &mut |this, step, mut accumulators| {
            let first = this.code.indices.scale(step, mma_type.depth());
            let lefts: Vec<Regs> = (0..down).map(|row| this.fragment(matmul, sources, 0, row, first)).collect();
            for pair in 0..across.div_ceil(2) {
                let both = this.fragment(matmul, sources, 1, pair, first);
                for (column, right) in (2 * pair..).zip(both.chunks(mma_type.registers())) {
                    for (row, left) in lefts.iter().enumerate() {
                        let step = [left.clone(), right.into()].map(Operand::Fragment);
                        multiply(this, &mut accumulators, row, column..column + 1, vec![step]);
                    }
                }
            }
            accumulators
        })
    }

    fn tile_operand(&mut self, Staged { mem, form }: Staged, line: Index, term: usize) -> Operand {
        let cell = if form.transposed {
            form.cell(&mut self.code, Index::of(term), line)
        } else {
            form.cell(&mut self.code, line, Index::of(term))
        };
        let (address, width) = (plain_address(&mut self.code, mem, cell), form.width.expect("the tile is swizzled"));
        Operand::Tile(Tile { address, width, panel: form.panel(), transposed: form.transposed })
    }

    /// The first of the rows or columns that this thread's warp has in a step.
    fn first_line(&mut self, tiling: &Tiling, side: usize, step: Index) -> Index {
        let warp = self.code.digit(
            self.instance.lane,
            self.instance.target.warp as usize * [1, tiling.warps[0]][side],
            tiling.warps[side],
        );
        let (lines, steps) = (tiling.fragment.sides()[side], [2, 1][side]);
        let (fragment, half) = self.code.indices.div_mod(step, steps);
        self.code.indices.dot(&[fragment, warp, half], &[lines * tiling.warps[side], lines, lines / steps])
    }

    /// An operand's registers for the terms from `first` on, and for two steps: one fragment on the left, two on the
    /// right.
    fn fragment(
        &mut self,
        matmul: &MatmulPass<'p>,
        sources: &[Source; 2],
        side: usize,
        pair: usize,
        first: Index,
    ) -> Regs {
        let tiling = &matmul.tiling;
        let mma_type = tiling.mma_type.expect("there are tensor cores");
        let (halves, per_word) = (mma_type.registers(), 4usize.div_ceil(mma_type.cell().bytes()));
        let steps = if side == 1 { (tiling.fragments()[1] - 2 * pair).min(2) } else { 2 };
        // The step, and the half of the terms, that a register has.
        let parts = |this: &mut Self, i: Index| match side {
            0 => (this.code.digit(i, 1, 2), this.code.digit(i, 2, halves)),
            _ => (this.code.digit(i, halves, steps), this.code.digit(i, 1, halves)),
        };
        // Accumulators have neighbouring columns in a lane. If they are the left operand, both operands take their
        // terms in that order.
        let in_pairs = per_word == 2 || matches!(sources[0], Source::Registers);
        let regs: Regs = match sources[side] {
            Source::Tile(tile) if per_word == 2 || mma_type == MmaType::TF32 && !tile.form.transposed && !in_pairs => {
                let (matrix, within) =
                    (self.code.digit(self.instance.lane, 8, 4), self.code.digit(self.instance.lane, 1, 8));
                let (step, half) = parts(self, matrix);
                let lines = self.first_line(tiling, side, step.plus(2 * pair as i64));
                let terms = self.code.indices.dot(&[half, first], &[mma_type.depth() / 2, 1]);
                let (line, place) = if tile.form.transposed { (terms, lines) } else { (lines, terms) };
                let line = self.code.indices.add(line, within);
                let address = tile.address(&mut self.code, line, place);
                self.code.b.load_matrices(address, steps * halves, tile.form.transposed)
            }
            source => (0..steps * halves)
                .map(|i| {
                    let ((step, half), row, place) = (
                        parts(self, Index::of(i)),
                        self.code.digit(self.instance.lane, 4, 8),
                        self.code.digit(self.instance.lane, 1, 4),
                    );
                    let line = self.first_line(tiling, side, step.plus(2 * pair as i64));
                    let weights = if !in_pairs {
                        [1, 4, 1]
                    } else if per_word == 2 {
                        [2, 8, 1]
                    } else {
                        [2, 1, 1]
                    };
                    let (line, term) =
                        (self.code.indices.add(line, row), self.code.indices.dot(&[place, half, first], &weights));
                    let low = self.element(matmul, source, side, line, term);
                    if per_word == 1 {
                        return low;
                    }
                    let high = self.element(matmul, source, side, line, term.plus(1));
                    self.code.b.pair(mma_type, low, high)
                })
                .collect(),
        };
        if mma_type == MmaType::TF32 {
            regs.into_iter().map(|reg| self.code.b.unary(Unary::RoundTf32, reg)).collect()
        } else {
            regs
        }
    }

    fn element(&mut self, matmul: &MatmulPass<'p>, source: Source, side: usize, line: Index, term: Index) -> Reg {
        let Source::Tile(tile) = source else {
            let (at, _) = self.operand_at(matmul, side, line, term);
            return self.evaluate(matmul.op.operands[side], &at);
        };
        let address = if tile.form.transposed {
            tile.address(&mut self.code, term, line)
        } else {
            tile.address(&mut self.code, line, term)
        };
        self.code.b.load(address, 1)[0]
    }

    /// Without tensor cores, a thread takes the terms that one wide load holds in each iteration.
    fn multiply_alone(&mut self, matmul: &MatmulPass<'p>, sources: &[Source; 2], accumulators: Vec<Reg>) -> Vec<Reg> {
        let (tiling, [Source::Tile(left), Source::Tile(right)]) = (&matmul.tiling, *sources) else {
            return accumulators;
        };
        let (from, dtype, [down, across]) = (tiling.sizes.dtype, self.accumulator(matmul.op, 0), tiling.fragments());
        let (run, [in_column, in_row]) = ((16 / from.bytes()).min(4), tiling.fragment.lanes());
        let (row, place) =
            (self.code.digit(self.instance.lane, in_row, in_column), self.code.digit(self.instance.lane, 1, in_row));
        let mut line = |side: usize, step: usize, within: Index| {
            let first = self.first_line(tiling, side, Index::of(step));
            self.code.indices.combine([(first, 1), (within, 1 + side as i64)])
        };
        let rows: Vec<Index> = (0..2 * down).map(|step| line(0, step, row)).collect();
        let columns: Vec<Index> = (0..2 * across).map(|k| line(1, k / 2, place).plus(k as i64 % 2)).collect();
        self.fold(tiling.chunk / run, 1, accumulators, &mut |this, iteration, mut accumulators| {
            let mut loaded: FxHashMap<_, Regs> = FxHashMap::default();
            for k in 0..run as i64 {
                let term = this.code.indices.scale(iteration, run).plus(k);
                let mut element = |tile: Staged, line: Index| {
                    let (line, place) = if tile.form.transposed { (term, line) } else { (line, term) };
                    let cell = tile.form.cell(&mut this.code, line, place);
                    let width = (1 << this.code.indices.step(cell).trailing_zeros().min(run.ilog2())) as i64;
                    let address = plain_address(&mut this.code, tile.mem, cell.plus(-(cell.constant % width)));
                    let regs = loaded.entry(address).or_insert_with(|| this.code.b.load(address, width as usize));
                    let element = element::decode(&mut this.code.b, from, regs[(cell.constant % width) as usize]);
                    element::convert(&mut this.code.b, from, dtype, element)
                };
                let lefts: Vec<Reg> = rows.iter().map(|&row| element(left, row)).collect();
                let rights: Vec<Reg> = columns.iter().map(|&column| element(right, column)).collect();
                let operands = lefts.iter().flat_map(|&a| rights.iter().map(move |&b| (a, b)));
                accumulators.iter_mut().zip(operands).for_each(|(sum, (a, b))| *sum = this.code.b.fma(a, b, *sum));
            }
            accumulators
        })
    }
}
