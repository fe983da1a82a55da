//! Makes one iteration of several iterations of a counted loop.

use frit_kernel::{Binary, Counter, Expr, Kernel, Reg, Stmt, Ty, Var};
use frit_types::Direction;
use rustc_hash::FxHashMap;

use crate::edit::define;

/// A loop that does as many iterations as it can of the loop with this counter and body, `factor` at a time. It is
/// preceded by its own counter's start, and followed by the setting of `counter` to the first iteration that is left.
pub fn unroll(kernel: &mut Kernel, counter: Counter, body: &[Stmt], factor: usize) -> Vec<Stmt> {
    let Counter { var: counter, iterations } = counter;
    let ty = kernel.vars[counter];
    let (rounds, round) = (iterations / factor, kernel.vars.push(ty));

    let (mut all, mut head, mut inner) = (vec![], vec![], vec![]);
    let [zero, one, step, end, done] =
        [0, 1, factor, rounds, rounds * factor].map(|bits| define(kernel, ty, Expr::Const(bits as u64), &mut all));
    let now = define(kernel, ty, Expr::Get(round), &mut head);
    let condition = define(kernel, Ty::Pred, Expr::Compare(Direction::Lt, now, end), &mut head);

    let now = define(kernel, ty, Expr::Get(round), &mut inner);
    let first = define(kernel, ty, Expr::Binary(Binary::Mul, now, step), &mut inner);
    for offset in 0..factor {
        let offset = define(kernel, ty, Expr::Const(offset as u64), &mut inner);
        let iteration = define(kernel, ty, Expr::Binary(Binary::Add, first, offset), &mut inner);
        inner.extend(Copier { kernel, counter, iteration, copies: FxHashMap::default() }.list(body));
    }
    let next = define(kernel, ty, Expr::Binary(Binary::Add, now, one), &mut inner);
    inner.push(Stmt::Set(round, next));
    let joined = Stmt::Loop { head, condition, body: inner, counter: Some(Counter { var: round, iterations: rounds }) };
    all.extend([Stmt::Set(round, zero), joined, Stmt::Set(counter, done)]);
    all
}

/// Copies one iteration, with registers of its own.
struct Copier<'a> {
    kernel: &'a mut Kernel,
    counter: Var,
    iteration: Reg,
    copies: FxHashMap<Reg, Reg>,
}

impl Copier<'_> {
    fn list(&mut self, stmts: &[Stmt]) -> Vec<Stmt> {
        stmts.iter().filter_map(|stmt| self.stmt(stmt)).collect()
    }

    fn stmt(&mut self, stmt: &Stmt) -> Option<Stmt> {
        match *stmt {
            Stmt::Set(var, _) if var == self.counter => return None,
            Stmt::Let(reg, Expr::Get(var)) if var == self.counter => {
                self.copies.insert(reg, self.iteration);
                return None;
            }
            _ => {}
        }
        for &reg in stmt.defines() {
            if let Some(origin) = self.kernel.origin(reg) {
                self.kernel.set_origin(origin);
            }
            self.copies.insert(reg, self.kernel.regs.push(self.kernel.regs[reg]));
        }
        let mut copy = stmt.clone();
        copy.children_mut().for_each(|list| *list = self.list(list));
        copy.rename(|reg| self.copies.get(&reg).copied().unwrap_or(reg));
        Some(copy)
    }
}
