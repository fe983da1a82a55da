//! Finds what the lanes of a warp have in common.
//!
//! A value has a [`Pattern`] if its lanes differ from lane 0 by steps that are known at compile time: all zero for a
//! *uniform* value, 0, 1, 2… for the index of a contiguous access. One scalar then stands for the whole warp. Any other
//! value is *varying*, and may still have a [`Trend`].
//!
//! Clamps, quotients and bounds tests keep a pattern in all warps but the few that straddle a boundary. Such a pattern
//! rests on a [`Guess`], which scalar code tests at run time; one that rests on none is *certain*.
//!
//! A branch or loop whose condition is not uniform *diverges*: it runs under a mask. The *possible* lanes are those
//! that the mask may hold. Where only one is possible, as under `thread == 0`, every value is uniform.

mod pattern;
mod trend;

use cranelift_entity::{EntitySet, SecondaryMap};
use frit_kernel::{Binary, Expr, Kernel, Reg, Space, Stmt, Ty, Var};
pub use pattern::{Claim, Guess, Pattern};
use trend::Trend;

use crate::lanes::{LaneSet, MAX_LANES};

#[derive(Clone, Copy, Default)]
pub struct RegFacts {
    pub pattern: Option<Pattern>,
    pub guess: Option<Guess>,
    pub expr: Option<Expr>,
    /// If it has no pattern.
    trend: Option<Trend>,
    /// For a predicate, the lanes in which it is always false.
    never: u16,
}

#[derive(Clone, Copy, Default)]
pub struct VarFacts {
    /// A certain pattern that all its values have.
    pub pattern: Option<Pattern>,
    is_set: bool,
    /// How many masks enclose the variable's whole life. Only a `Set` under more must spare the inactive lanes.
    pub masks: usize,
}

pub struct Analysis<'a> {
    kernel: &'a Kernel,
    pub regs: SecondaryMap<Reg, RegFacts>,
    pub vars: SecondaryMap<Var, VarFacts>,
    /// The conditions of the loops that diverge.
    divergent: EntitySet<Reg>,
    /// The variables that are used beyond the statement list that first sets them.
    pub unscoped: EntitySet<Var>,
    declared: EntitySet<Var>,
    changed: bool,
}

impl<'a> Analysis<'a> {
    pub fn new(kernel: &'a Kernel) -> Self {
        let mut this = Self {
            kernel,
            regs: SecondaryMap::with_capacity(kernel.regs.len()),
            vars: SecondaryMap::new(),
            divergent: EntitySet::new(),
            unscoped: EntitySet::new(),
            declared: EntitySet::new(),
            changed: true,
        };
        this.find_unscoped(&kernel.body, &mut EntitySet::new());
        // Variables and loops start out as regular as can be and only ever lose that, so this ends.
        while std::mem::take(&mut this.changed) {
            this.declared.clear();
            this.visit(&kernel.body, LaneSet::all(kernel.block_threads as usize), 0);
        }
        this
    }

    /// A register's pattern, as code that only the `possible` lanes run sees it.
    pub fn pattern(&self, reg: Reg, possible: LaneSet) -> Option<Pattern> {
        restrict(self.regs[reg].pattern, self.kernel.regs[reg], possible)
    }

    pub fn is_uniform(&self, reg: Reg, possible: LaneSet) -> bool {
        self.pattern(reg, possible).is_some_and(|pattern| pattern.is_uniform())
    }

    pub fn trend(&self, reg: Reg) -> Option<Trend> {
        let facts = &self.regs[reg];
        facts.pattern.map(|pattern| Trend::of_pattern(pattern, self.kernel.block_threads as usize)).or(facts.trend)
    }

    /// The bits of each lane of a register, if they are known at compile time.
    pub fn lanes(&self, reg: Reg) -> Option<[u64; MAX_LANES]> {
        self.regs[reg].pattern?.lanes(self.kernel.regs[reg])
    }

    /// Those of the `possible` lanes in which `condition` may be `wanted`.
    pub fn narrow(&self, possible: LaneSet, condition: Reg, wanted: bool) -> LaneSet {
        let never = self.regs[condition].never;
        match wanted {
            true => LaneSet(possible.0 & !never),
            false if self.lanes(condition).is_some() => LaneSet(possible.0 & never),
            false => possible,
        }
    }

    pub fn loop_diverges(&self, condition: Reg, possible: LaneSet) -> bool {
        possible.solo().is_none() && self.divergent.contains(condition)
    }

    fn find_unscoped(&mut self, stmts: &[Stmt], in_scope: &mut EntitySet<Var>) {
        let mut declared_here = vec![];
        for stmt in stmts {
            match *stmt {
                Stmt::Set(var, _) if self.declared.insert(var) => {
                    in_scope.insert(var);
                    declared_here.push(var);
                }
                Stmt::Set(var, _) | Stmt::Let(_, Expr::Get(var)) if !in_scope.contains(var) => {
                    self.unscoped.insert(var);
                }
                _ => stmt.children().for_each(|child| self.find_unscoped(child, in_scope)),
            }
        }
        for var in declared_here {
            in_scope.remove(var);
        }
    }

    fn visit(&mut self, stmts: &[Stmt], possible: LaneSet, masks: usize) {
        for stmt in stmts {
            match stmt {
                &Stmt::Let(to, expr) => self.define(to, expr, possible),
                &Stmt::Set(var, value) => {
                    if self.declared.insert(var) && !self.unscoped.contains(var) {
                        self.vars[var].masks = masks;
                    }
                    let is_whole = masks == self.vars[var].masks;
                    // Steps are added to a scalar, which a predicate does not allow.
                    let is_number = self.kernel.vars[var] != Ty::Pred;
                    let is_kept =
                        |pattern: &Pattern| is_whole && pattern.certain && (is_number || pattern.is_uniform());
                    self.assign(var, self.pattern(value, possible).filter(is_kept));
                }
                Stmt::Load(to, address) => {
                    let is_private = self.kernel.mems[address.mem].space == Space::Local && possible.solo().is_none();
                    let is_uniform = !is_private && self.is_uniform(address.index, possible);
                    let trend = self.trend(address.index).filter(|trend| trend.is_flat() && !is_private);
                    for &to in to {
                        (self.regs[to].pattern, self.regs[to].trend) = (is_uniform.then_some(Pattern::UNIFORM), trend);
                    }
                }
                &Stmt::Shuffle { to, value, lane, width } => {
                    let is_broadcast = width == self.kernel.block_threads && self.is_uniform(lane, possible);
                    self.regs[to].pattern =
                        (is_broadcast || self.is_uniform(value, possible)).then_some(Pattern::UNIFORM);
                    let trend = self.trend(lane).filter(Trend::is_flat);
                    self.regs[to].trend = trend.and_then(|trend| trend.with_jumps(width.into()));
                }
                &Stmt::Exchange { to, .. } => self.regs[to].pattern = None,
                Stmt::Store(..) | Stmt::Atomic(..) | Stmt::Barrier(_) | Stmt::Poll | Stmt::Check { .. } => {}
                Stmt::Copy(_)
                | Stmt::CopyTile(_)
                | Stmt::Mbarrier(..)
                | Stmt::Await(_)
                | Stmt::LoadMatrices { .. }
                | Stmt::Mma(_)
                | Stmt::EndUnless(_) => {}
                Stmt::If { condition, then, otherwise } => {
                    for (arm, wanted) in [(then, true), (otherwise, false)] {
                        match self.narrow(possible, *condition, wanted) {
                            _ if self.is_uniform(*condition, possible) => self.visit(arm, possible, masks),
                            LaneSet::EMPTY => {}
                            narrowed => self.visit(arm, narrowed, masks + 1),
                        }
                    }
                }
                Stmt::Loop { head, condition, body, .. } => {
                    let masks = masks + usize::from(self.loop_diverges(*condition, possible));
                    self.visit(head, possible, masks);
                    if !self.is_uniform(*condition, possible) {
                        self.changed |= self.divergent.insert(*condition);
                    }
                    self.visit(body, possible, masks);
                }
            }
        }
    }

    fn define(&mut self, to: Reg, expr: Expr, possible: LaneSet) {
        let ty = self.kernel.regs[to];
        let (pattern, guess) = match expr {
            Expr::Get(var) => {
                if !self.vars[var].is_set {
                    self.assign(var, Some(Pattern::UNIFORM));
                }
                (self.vars[var].pattern, None)
            }
            _ => pattern::infer(self.kernel, ty, expr, |reg| self.pattern(reg, possible))
                .map_or((None, None), |(pattern, guess)| (Some(pattern), guess)),
        };
        let pattern = restrict(pattern, ty, possible);
        let never = match (pattern.and_then(|pattern| pattern.lanes(ty)), expr) {
            (Some(lanes), _) => LaneSet::from_fn(|lane| lanes[lane] == 0).0,
            (_, Expr::Binary(Binary::And, a, b)) => self.regs[a].never | self.regs[b].never,
            _ => 0,
        };
        let constant = |reg: Reg| self.regs[reg].pattern?.constant();
        let trend = pattern.is_none().then(|| trend::infer(self.kernel, ty, expr, |reg| self.trend(reg), constant));
        self.regs[to] = RegFacts { pattern, guess, expr: Some(expr), trend: trend.flatten(), never };
    }

    fn assign(&mut self, var: Var, pattern: Option<Pattern>) {
        let facts = &mut self.vars[var];
        if std::mem::replace(&mut facts.is_set, true) {
            let joined = facts.pattern.zip(pattern).and_then(|(old, new)| old.join(new));
            self.changed |= joined != facts.pattern;
            facts.pattern = joined;
        } else {
            facts.pattern = pattern;
        }
    }
}

fn restrict(pattern: Option<Pattern>, ty: Ty, possible: LaneSet) -> Option<Pattern> {
    let Some(lane) = possible.solo() else { return pattern };
    Some(
        pattern
            .and_then(|pattern| pattern.lanes(ty))
            .map_or(Pattern::UNIFORM, |lanes| Pattern::of_constant(lanes[lane])),
    )
}
