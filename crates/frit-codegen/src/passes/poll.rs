//! Lets an interrupt end a long kernel.
//!
//! The *length* of some code bounds the instructions that one thread executes in it. A loop that is not provably
//! [`SHORT`] polls. A poll is a load from global memory, so it is rationed by *fuel*: each iteration burns its own
//! length, and the thread polls when none is left. All loops share one tank, so that a nest polls as often as a flat
//! loop.

use cranelift_entity::PrimaryMap;
use frit_kernel::{Binary, Expr, Kernel, Reg, Stmt, Target, Team, Ty, Var};
use frit_types::Direction;

use super::Draft;
use crate::machine;
use crate::machine::occupancy;

/// Tens of milliseconds on a busy processor.
const SHORT: u64 = 1 << 23;
/// Enough that a poll costs a thousandth of the time.
const TANK: u64 = 1 << 18;

pub fn place_polls(Draft { kernel, .. }: &mut Draft, target: &Target) {
    let Kernel { regs, vars, body, .. } = kernel;
    let is_rationed = machine::strategy(target).waits_for_loads;
    let mut placer = Placer { regs, vars, is_rationed, fuel: None, polls: false };
    let length = placer.list(body);

    // Blocks that start after the interrupt must not each run to their first poll, or to their end.
    let threads = u64::from(kernel.blocks) * u64::from(kernel.block_threads);
    let waves = threads.div_ceil(occupancy::device_threads(target));
    if placer.polls || length.saturating_mul(waves) > 4 * SHORT {
        let mut start = vec![Stmt::Poll];
        if let Some(fuel) = placer.fuel {
            placer.fill(fuel, &mut start);
        }
        body.splice(..0, start);
    }
}

struct Placer<'a> {
    regs: &'a mut PrimaryMap<Reg, Ty>,
    vars: &'a mut PrimaryMap<Var, Ty>,
    /// Where a load costs nothing, a poll on every iteration is cheaper than counting.
    is_rationed: bool,
    fuel: Option<Var>,
    polls: bool,
}

impl Placer<'_> {
    /// Returns the length of `stmts`, without the iterations that burn fuel themselves.
    fn list(&mut self, stmts: &mut [Stmt]) -> u64 {
        stmts.iter_mut().map(|stmt| self.stmt(stmt)).sum()
    }

    fn stmt(&mut self, stmt: &mut Stmt) -> u64 {
        let iterations = stmt.counter().map(|counter| counter.iterations as u64);
        match stmt {
            Stmt::If { then, otherwise, .. } => 1 + self.list(then) + self.list(otherwise),
            Stmt::Loop { head, body, .. } => {
                let test = 1 + self.list(head);
                let iteration = test + self.list(body);
                let length = iterations.map(|iterations| iterations.saturating_mul(iteration));
                let length = length.filter(|&length| length <= SHORT);
                if length.is_none() {
                    self.burn(iteration, body);
                }
                test + length.unwrap_or(0)
            }
            Stmt::Barrier(Team::Grid) => 512,
            Stmt::Mma(mma) => (4 * mma.steps.len() * mma.to.len()) as u64,
            Stmt::Load(..) | Stmt::Atomic(..) | Stmt::Exchange { .. } | Stmt::Barrier(_) => 8,
            _ => 1,
        }
    }

    fn burn(&mut self, length: u64, body: &mut Vec<Stmt>) {
        self.polls = true;
        if !self.is_rationed {
            return body.push(Stmt::Poll);
        }
        let fuel = *self.fuel.get_or_insert_with(|| self.vars.push(Ty::I32));
        let before = self.define(Ty::I32, Expr::Get(fuel), body);
        let burnt = self.define(Ty::I32, Expr::Const(length.min(TANK)), body);
        let after = self.define(Ty::I32, Expr::Binary(Binary::Sub, before, burnt), body);
        let condition = self.define(Ty::Pred, Expr::Compare(Direction::Le, before, burnt), body);
        let mut then = vec![Stmt::Poll];
        self.fill(fuel, &mut then);
        body.extend([Stmt::Set(fuel, after), Stmt::If { condition, then, otherwise: vec![] }]);
    }

    fn fill(&mut self, fuel: Var, stmts: &mut Vec<Stmt>) {
        let full = self.define(Ty::I32, Expr::Const(TANK), stmts);
        stmts.push(Stmt::Set(fuel, full));
    }

    fn define(&mut self, ty: Ty, expr: Expr, stmts: &mut Vec<Stmt>) -> Reg {
        let reg = self.regs.push(ty);
        stmts.push(Stmt::Let(reg, expr));
        reg
    }
}

#[cfg(test)]
mod tests {
    use frit_kernel::{Builder, Counter, walk};

    use super::*;

    /// Loops, each inside the one before, with their iterations where those are known.
    fn nest(b: &mut Builder, loops: &[Option<usize>]) {
        let Some((&iterations, inner)) = loops.split_first() else { return };
        let zero = b.int(Ty::I32, 0);
        let var = b.var(zero);
        b.open_loop();
        let iteration = b.get(var);
        let condition = b.compare_imm(Direction::Lt, iteration, iterations.unwrap_or(10) as i64);
        b.open_loop();
        nest(b, inner);
        let next = b.binary_imm(Binary::Add, iteration, 1);
        b.set(var, next);
        let (body, head) = (b.close(), b.close());
        b.push(Stmt::Loop { head, condition, body, counter: iterations.map(|iterations| Counter { var, iterations }) });
    }

    /// The number of polls, the one at the start included.
    fn polls(blocks: u32, loops: &[Option<usize>]) -> [usize; 2] {
        [Target::nvidia(90), Target::cpu(32)].map(|target| {
            let mut b = Builder::new(&target);
            nest(&mut b, loops);
            let kernel = Kernel { name: "k".into(), blocks, block_threads: 32, ..b.finish() };
            let mut draft = Draft { kernel, ..Draft::default() };
            place_polls(&mut draft, &target);
            let kernel = draft.kernel;
            frit_kernel::verify(&kernel, &target).unwrap();
            let mut count = 0;
            walk(&kernel.body, &mut |stmt| count += usize::from(*stmt == Stmt::Poll));
            count
        })
    }

    #[test]
    fn short_loops_pay_nothing() {
        assert_eq!(polls(100, &[Some(1000), Some(100)]), [0, 0]);
    }

    #[test]
    fn a_long_nest_polls_outside_its_short_loops() {
        assert_eq!(polls(1, &[Some(100_000), Some(1000)]), [2, 2]);
    }

    #[test]
    fn a_loop_that_is_not_counted_polls() {
        assert_eq!(polls(1, &[None]), [2, 2]);
        assert_eq!(polls(1, &[Some(10), None]), [2, 2]);
    }

    #[test]
    fn a_huge_grid_of_short_threads_polls_at_their_start() {
        assert_eq!(polls(1 << 30, &[Some(1000)]), [1, 1]);
    }
}
