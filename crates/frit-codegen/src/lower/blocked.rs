//! Blocked summation.
//!
//! The error of a total grows with its *chain*: the roundings that it goes through, one after another. How many steps
//! fall to a thread depends on the scope, so a thread that has many takes them in *blocks*. Each block starts from the
//! identity, and its total joins that of the blocks before it. Where that chain would be long too, blocks nest.

use frit_ir::Op;
use frit_kernel::Reg;

use super::Lowering;
use super::flow::Flow;
use crate::index::Index;

/// The longest chain. So many equal terms in `f32` lose 4e-6 of their sum, and the end of a block adds under 1% to its
/// instructions.
pub(super) const MAX_CHAIN: usize = 512;

/// The steps that a thread takes of a reduction, matmul or scan.
pub(super) struct Steps<'o> {
    pub op: &'o Op,
    /// The totals of no steps.
    pub identity: Vec<Reg>,
    /// How many steps one iteration of a loop takes.
    pub copies: usize,
    /// The most steps in a block.
    pub block: usize,
}

/// Takes a step, given its number, the totals of all earlier blocks if there are blocks, and those of its own block.
type Step<'f, L> = dyn FnMut(&mut L, Index, Option<&[Reg]>, Vec<Reg>) -> Vec<Reg> + 'f;

impl Lowering<'_, '_> {
    /// Like [`fold`](Self::fold), in blocks if the op rounds and the steps are many.
    pub(super) fn fold_blocked(
        &mut self,
        steps: &Steps,
        count: usize,
        totals: Vec<Reg>,
        step: &mut Step<'_, Self>,
    ) -> Vec<Reg> {
        let rounds = match steps.op.regions.first() {
            Some(combiner) => combiner.rounds(self.graph.types),
            None => self.accumulator(steps.op, 0).is_float(),
        };
        if !rounds {
            return self.fold(count, steps.copies, totals, &mut |this, n, totals| step(this, n, None, totals));
        }
        self.blocks(steps, (Index::ZERO, count), None, totals, step)
    }

    fn blocks(
        &mut self,
        steps: &Steps,
        (first, count): (Index, usize),
        earlier: Option<&[Reg]>,
        totals: Vec<Reg>,
        step: &mut Step<'_, Self>,
    ) -> Vec<Reg> {
        if count <= steps.block.max(steps.copies) {
            return self.fold(count, steps.copies, totals, &mut |this, n, totals| {
                let n = this.code.indices.add(first, n);
                step(this, n, earlier, totals)
            });
        }
        let length = block_length(steps, count);
        let mut block = |this: &mut Self, n: Index, count: usize, totals: Vec<Reg>| {
            let first = this.code.indices.combine([(first, 1), (n, length as i64)]);
            let before = earlier.map_or(totals.clone(), |earlier| this.combine_all(steps.op, earlier, &totals));
            let own = this.blocks(steps, (first, count), Some(&before), steps.identity.clone(), step);
            this.combine_all(steps.op, &totals, &own)
        };
        let totals = self.fold(count / length, 1, totals, &mut |this, n, totals| block(this, n, length, totals));
        match count % length {
            0 => totals,
            rest => block(self, Index::of(count / length), rest, totals),
        }
    }

    /// Combines two lists of totals, each of which has a register for each result of the op.
    fn combine_all(&mut self, op: &Op, a: &[Reg], b: &[Reg]) -> Vec<Reg> {
        let pairs = a.chunks(op.results.len()).zip(b.chunks(op.results.len()));
        pairs.flat_map(|(a, b)| self.combine(op, a, b)).collect()
    }
}

/// The steps in each of the outermost blocks: whole iterations, and if possible a divisor of `count`, since a remainder
/// needs a second copy of the loop.
fn block_length(steps: &Steps, count: usize) -> usize {
    let iterations = (steps.block / steps.copies).max(1);
    let most = count.div_ceil(MAX_CHAIN * steps.copies).next_multiple_of(iterations);
    let mut lengths = (most.div_ceil(4)..=most).rev().take(MAX_CHAIN).map(|iterations| iterations * steps.copies);
    lengths.find(|&length| count.is_multiple_of(length)).unwrap_or(most * steps.copies)
}
