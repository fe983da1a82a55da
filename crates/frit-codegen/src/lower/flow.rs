//! Guards and counted loops.

use frit_kernel::{Binary, Counter, Reg, Stmt, Ty};
use frit_types::Direction;

use super::code::Code;
use crate::index::Index;

/// One step of [`Flow::fold`].
type Step<'f, L> = dyn FnMut(&mut L, Index, Vec<Reg>) -> Vec<Reg> + 'f;

/// Gives control flow to anything that holds the [`Code`], and hands all of that to what builds the inside.
pub trait Flow<'a>: Sized {
    fn code(&mut self) -> &mut Code<'a>;

    fn when(&mut self, condition: Reg, then: impl FnOnce(&mut Self)) {
        match self.code().b.as_constant(condition) {
            Some(0) => {}
            Some(_) => then(self),
            None => {
                let then = self.branch(then);
                self.code().b.push(Stmt::If { condition, then, otherwise: vec![] });
            }
        }
    }

    fn branch(&mut self, build: impl FnOnce(&mut Self)) -> Vec<Stmt> {
        self.code().b.open_branch();
        build(self);
        self.code().b.close()
    }

    /// Runs `body` for each number below `iterations`.
    fn counted(&mut self, iterations: usize, body: impl FnOnce(&mut Self, Index)) {
        self.counted_up_to(None, iterations, body);
    }

    /// The same, but it may end sooner, at a `limit` in a register. Only for a CPU, whose passes rewrite no loop.
    fn counted_up_to(&mut self, limit: Option<Reg>, iterations: usize, body: impl FnOnce(&mut Self, Index)) {
        let least = if i32::try_from(iterations).is_ok() { Ty::I32 } else { Ty::I64 };
        let ty = limit.map_or(least, |limit| self.code().b.ty(limit));
        let zero = self.code().b.int(ty, 0);
        let counter = self.code().b.var(zero);
        self.code().b.open_loop();
        let iteration = self.code().b.get(counter);
        let limit = limit.unwrap_or_else(|| self.code().b.int(ty, iterations as i64));
        let condition = self.code().b.compare(Direction::Lt, iteration, limit);
        self.code().b.open_loop();
        self.code().loop_depth += 1;
        // Read again, or what depends on it could move to the head, where it reaches `iterations`.
        let iteration = self.code().b.get(counter);
        let index = self.code().unknown(iteration, iterations);
        body(self, index);
        self.code().loop_depth -= 1;
        let next = self.code().b.binary_imm(Binary::Add, iteration, 1);
        self.code().b.set(counter, next);
        let (body, head) = (self.code().b.close(), self.code().b.close());
        self.code().b.push(Stmt::Loop { head, condition, body, counter: Some(Counter { var: counter, iterations }) });
    }

    /// Threads `state` through `count` steps, with up to `copies` of them in the code of a loop.
    fn fold(&mut self, count: usize, copies: usize, mut state: Vec<Reg>, step: &mut Step<'_, Self>) -> Vec<Reg> {
        let iterations = if count < 2 * copies { 0 } else { count / copies };
        if iterations > 0 {
            let vars: Vec<_> = state.iter().map(|&reg| self.code().b.var(reg)).collect();
            self.counted(iterations, |this, iteration| {
                let first = this.code().indices.scale(iteration, copies);
                let state = vars.iter().map(|&var| this.code().b.get(var)).collect();
                let state = (0..copies).fold(state, |state, copy| step(this, first.plus(copy as i64), state));
                vars.iter().zip(state).for_each(|(&var, reg)| this.code().b.set(var, reg));
            });
            state = vars.iter().map(|&var| self.code().b.get(var)).collect();
        }
        (iterations * copies..count).fold(state, |state, n| step(self, Index::of(n), state))
    }
}

impl<'a> Flow<'a> for Code<'a> {
    fn code(&mut self) -> &mut Self {
        self
    }
}
