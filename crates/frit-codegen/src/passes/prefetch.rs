//! Loads a counted loop's inputs ahead of their use.
//!
//! A kernel with few threads has nothing to run while one of them waits for memory. Where a load's address depends on
//! the counter alone, as for the stacked inputs of a scan, each iteration starts the next one's load and uses the last.
//! Iterations that are too short to cover the wait are first joined into longer ones.

use frit_kernel::{Address, Binary, Counter, Expr, Kernel, Mem, Reg, Regs, Space, Stmt, Target, Var, walk};
use rustc_hash::{FxHashMap, FxHashSet};

use super::Draft;
use super::prune::prune;
use super::unroll::unroll;
use crate::edit::define;
use crate::judge::judge_iteration;
use crate::machine::{self, occupancy};

/// The most values that a loop holds for its next iteration, and the fewest iterations that are worth it.
const MAX_VALUES: usize = 24;
const MIN_ITERATIONS: usize = 16;
/// The most statements in a joined iteration, and the fewest such iterations.
const MAX_STATEMENTS: usize = 700;
const MIN_ROUNDS: usize = 4;

#[derive(Clone, Copy, PartialEq)]
pub enum Distance {
    /// One iteration.
    Next,
    /// As many iterations as a load takes.
    Enough,
}

pub fn prefetch(draft: &mut Draft, target: &Target, distance: Distance) {
    let (kernel, alone) = (&mut draft.kernel, draft.group == 1);
    let threads = u64::from(kernel.blocks) * u64::from(kernel.block_threads);
    if !machine::strategy(target).waits_for_loads || threads > occupancy::device_threads(target) / 2 {
        return;
    }
    let mut body = std::mem::take(&mut kernel.body);
    let vars = kernel.vars.len();
    Prefetcher { kernel, target, alone, distance }.list(&mut body, false);
    kernel.body = body;
    if kernel.vars.len() > vars {
        prune(draft);
    }
}

struct Prefetcher<'a> {
    kernel: &'a mut Kernel,
    target: &'a Target,
    /// Whether no other thread writes what a thread reads.
    alone: bool,
    distance: Distance,
}

/// The body's registers that are functions of the counter and of what is defined outside the loop.
type Recipes = FxHashMap<Reg, Expr>;

impl Prefetcher<'_> {
    fn list(&mut self, stmts: &mut Vec<Stmt>, is_repeated: bool) {
        for mut stmt in std::mem::take(stmts) {
            let repeats = is_repeated || matches!(stmt, Stmt::Loop { .. });
            stmt.children_mut().for_each(|inner| self.list(inner, repeats));
            let Some(counter) = stmt.counter().filter(|counter| counter.iterations >= MIN_ITERATIONS) else {
                stmts.push(stmt);
                continue;
            };
            match (self.factor(&stmt, counter, is_repeated), &mut stmt) {
                (factor @ 2.., Stmt::Loop { body, counter: Some(rest), .. }) => {
                    for joined in unroll(self.kernel, counter, body, factor) {
                        self.pipeline(joined, factor * MAX_VALUES, stmts);
                    }
                    rest.iterations %= factor;
                    stmts.extend((rest.iterations > 0).then_some(stmt));
                }
                _ => self.pipeline(stmt, MAX_VALUES, stmts),
            }
        }
    }

    /// How many iterations to join.
    fn factor(&self, stmt: &Stmt, counter: Counter, is_repeated: bool) -> usize {
        let (Stmt::Loop { body, .. }, Distance::Enough) = (stmt, self.distance) else { return 1 };
        let (_, loads) = self.early_loads(counter.var, &mut body.clone(), usize::MAX);
        let words = |(regs, _): &(Regs, Address)| regs.len() * self.kernel.regs[regs[0]].bits() as usize / 32;
        let (words, mut statements) = (loads.iter().map(words).sum::<usize>(), 0);
        let is_small =
            |(_, address): &(Regs, Address)| self.kernel.mems[address.mem].bytes() <= self.target.shared_bytes;
        // What a loop reads again and again stays in the processor's own cache, which is about as large as its shared
        // memory.
        if words == 0 || words > MAX_VALUES || is_repeated && loads.iter().all(is_small) {
            return 1;
        }
        walk(body, &mut |_| statements += 1);
        let (iterations, (time, spare)) = (counter.iterations, judge_iteration(self.kernel, stmt, self.target));
        let wanted = (self.target.costs.far_load / time).round() as usize;
        let most = wanted.min(spare / (2 * words)).min(MAX_STATEMENTS / statements).min(iterations / MIN_ROUNDS);
        // The iterations that are left over would need the body once more, and wait for each of their loads.
        (most - most / 4..=most).rev().find(|&factor| iterations.is_multiple_of(factor)).unwrap_or(most)
    }

    /// Takes out of a body the loads that could be done in an earlier iteration, up to so many values.
    fn early_loads(&self, counter: Var, body: &mut Vec<Stmt>, limit: usize) -> (Recipes, Vec<(Regs, Address)>) {
        let (mut inside, mut written) = (FxHashSet::default(), FxHashSet::default());
        walk(body, &mut |stmt| {
            inside.extend(stmt.defines().iter().copied());
            written.extend(stmt.writes());
        });
        let steady = |mem: Mem| match self.kernel.mems[mem].space {
            Space::Global { writable, .. } => !writable || self.alone && !written.contains(&mem),
            Space::Local => !written.contains(&mem),
            Space::Shared { .. } => false,
        };
        let (mut recipes, mut loads, mut values) = (Recipes::default(), vec![], 0);
        body.retain(|stmt| {
            let follows = |reg: &Reg| recipes.contains_key(reg) || !inside.contains(reg);
            match stmt {
                Stmt::Let(_, Expr::Get(var)) if *var != counter => {}
                Stmt::Let(reg, expr) if expr.operands().iter().all(follows) => drop(recipes.insert(*reg, *expr)),
                Stmt::Load(regs, address)
                    if recipes.contains_key(&address.index) && steady(address.mem) && values + regs.len() <= limit =>
                {
                    values += regs.len();
                    loads.push((regs.clone(), *address));
                    return false;
                }
                _ => {}
            }
            true
        });
        (recipes, loads)
    }

    /// Appends a statement. If it is a counted loop, its loads are moved.
    fn pipeline(&mut self, mut stmt: Stmt, limit: usize, before: &mut Vec<Stmt>) {
        let Stmt::Loop { ref mut body, counter: Some(Counter { var: counter, iterations }), .. } = stmt else {
            return before.push(stmt);
        };
        let (recipes, loads) = self.early_loads(counter, body, limit);
        if loads.is_empty() {
            return before.push(stmt);
        }

        let ty = self.kernel.vars[counter];
        let [zero, one, last] =
            [0, 1, iterations as u64 - 1].map(|bits| define(self.kernel, ty, Expr::Const(bits), before));
        let mut top = vec![];
        let iteration = define(self.kernel, ty, Expr::Get(counter), &mut top);
        let next = define(self.kernel, ty, Expr::Binary(Binary::Add, iteration, one), &mut top);
        let next = define(self.kernel, ty, Expr::Binary(Binary::Min, next, last), &mut top);
        let (mut at_first, mut at_next) = (FxHashMap::default(), FxHashMap::default());
        for (regs, address) in loads {
            let first = self.load(&regs, address, &recipes, zero, &mut at_first, before);
            let ahead = self.load(&regs, address, &recipes, next, &mut at_next, &mut top);
            for ((reg, first), ahead) in regs.into_iter().zip(first).zip(ahead) {
                let var = self.kernel.vars.push(self.kernel.regs[reg]);
                before.push(Stmt::Set(var, first));
                top.push(Stmt::Let(reg, Expr::Get(var)));
                body.push(Stmt::Set(var, ahead));
            }
        }
        body.splice(..0, top);
        before.push(stmt);
    }

    /// Repeats a load as it would be in the given iteration.
    fn load(
        &mut self,
        like: &Regs,
        address: Address,
        recipes: &Recipes,
        iteration: Reg,
        made: &mut FxHashMap<Reg, Reg>,
        stmts: &mut Vec<Stmt>,
    ) -> Regs {
        let index = self.repeat(address.index, recipes, iteration, made, stmts);
        let regs: Regs = like.iter().map(|&reg| self.kernel.regs.push(self.kernel.regs[reg])).collect();
        stmts.push(Stmt::Load(regs.clone(), Address { index, ..address }));
        regs
    }

    fn repeat(
        &mut self,
        reg: Reg,
        recipes: &Recipes,
        iteration: Reg,
        made: &mut FxHashMap<Reg, Reg>,
        stmts: &mut Vec<Stmt>,
    ) -> Reg {
        let expr = match (made.get(&reg), recipes.get(&reg)) {
            (Some(&copy), _) => return copy,
            (_, None) => return reg,
            (_, Some(Expr::Get(_))) => return iteration,
            (_, Some(expr)) => expr.map(|operand| self.repeat(operand, recipes, iteration, made, stmts)),
        };
        let ty = self.kernel.regs[reg];
        let copy = define(self.kernel, ty, expr, stmts);
        made.insert(reg, copy);
        copy
    }
}
