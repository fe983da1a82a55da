//! Estimates a kernel's time from its code.

use cranelift_entity::SecondaryMap;
use frit_kernel::{Binary, Expr, Kernel, Reg, Space, Stmt, Target, Team, Ty, Unary, walk};
use rustc_hash::FxHashSet;

use super::counted::{Counters, counted};
use crate::graph::assumed_trips;
use crate::plan::cost::{Estimate, blend, busiest};

/// Nanoseconds. What the code does not show, how well accesses coalesce, is taken from the estimate.
pub fn judge(kernel: &Kernel, counters: &Counters, estimate: &Estimate, target: &Target) -> f64 {
    let mut judge = Judge::new(kernel, &kernel.body, counters, target);
    let available = judge.available;
    let Cost { issued, latency } = judge.list(&kernel.body);

    let (threads, wake) = busiest(target, kernel.blocks as usize, kernel.block_threads as usize, issued);
    let registers = (judge.registers as f64).max(estimate.registers + 24.0).min(available as f64);
    let resident = f64::from(target.processor_threads).min(f64::from(target.processor_registers) / registers);
    let waves = (threads / resident.max(kernel.block_threads.into())).ceil();
    blend([wake + threads * issued / target.costs.lane_rate, waves * latency, estimate.memory]) + target.costs.launch
}

/// The nanoseconds that one trip of a loop takes, and the registers that a thread could use besides those it needs
/// there.
pub fn judge_trip(kernel: &Kernel, stmt: &Stmt, counters: &Counters, target: &Target) -> (f64, usize) {
    let mut judge = Judge::new(kernel, std::slice::from_ref(stmt), counters, target);
    let mut trip = Cost::default();
    stmt.children().for_each(|list| trip.add(judge.list(list), 1.0));
    let (threads, _) = busiest(target, kernel.blocks as usize, kernel.block_threads as usize, trip.issued);
    let available = judge.available.min((f64::from(target.processor_registers) / threads) as usize);
    (trip.latency.max(threads * trip.issued / target.costs.lane_rate), available.saturating_sub(judge.held(stmt) + 32))
}

/// Of one thread: issue slots, and nanoseconds when nothing competes.
#[derive(Clone, Copy, Default)]
struct Cost {
    issued: f64,
    latency: f64,
}

impl Cost {
    fn add(&mut self, other: Self, times: f64) {
        self.issued += times * other.issued;
        self.latency += times * other.latency;
    }
}

struct Judge<'a> {
    kernel: &'a Kernel,
    target: &'a Target,
    counters: &'a Counters,
    constants: SecondaryMap<Reg, bool>,
    /// The stretch of straight code that defines each register, and how long after its start the value is there.
    ready: SecondaryMap<Reg, (u32, f64)>,
    stretch: u32,
    depth: u32,
    /// After a grid barrier, nothing is left in a processor's own cache.
    cooperative: bool,
    available: usize,
    /// The most that any loop holds.
    registers: usize,
}

impl<'a> Judge<'a> {
    fn new(kernel: &'a Kernel, code: &[Stmt], counters: &'a Counters, target: &'a Target) -> Self {
        let mut constants = SecondaryMap::new();
        walk(code, &mut |stmt| {
            if let Stmt::Let(reg, Expr::Const(_)) = stmt {
                constants[*reg] = true;
            }
        });
        let available = target.thread_registers.min(target.processor_registers / kernel.block_threads) as usize;
        Self {
            kernel,
            counters,
            target,
            constants,
            ready: SecondaryMap::new(),
            cooperative: kernel.is_cooperative(),
            stretch: 0,
            depth: 0,
            available,
            registers: 0,
        }
    }

    fn list(&mut self, stmts: &[Stmt]) -> Cost {
        let costs = self.target.costs;
        let mut total = Cost::default();
        let ends_stretch = |stmt: &Stmt| matches!(stmt, Stmt::Barrier(_) | Stmt::Loop { .. }) || is_choice(stmt);
        for stretch in stmts.split_inclusive(ends_stretch) {
            total.add(self.straight(stretch), 1.0);
            match stretch.last() {
                Some(Stmt::Barrier(Team::Lanes(_))) => total.latency += costs.shuffle,
                Some(Stmt::Barrier(Team::Block)) => total.add(Cost { issued: 8.0, latency: costs.block_barrier }, 1.0),
                Some(Stmt::Barrier(Team::Grid)) => total.latency += costs.grid_barrier,
                Some(stmt @ Stmt::Loop { head, body, .. }) => {
                    let trips =
                        counted(stmt, self.counters).map_or(assumed_trips(self.depth > 0), |(_, trips)| trips as f64);
                    let held = self.held(stmt) + 16;
                    self.registers = self.registers.max(held);
                    total.issued += trips * 4.0 * held.saturating_sub(self.available) as f64;
                    self.depth += 1;
                    [head, body].into_iter().for_each(|list| total.add(self.list(list), trips));
                    self.depth -= 1;
                }
                Some(stmt @ Stmt::If { then, otherwise, .. }) if is_choice(stmt) => {
                    [then, otherwise]
                        .into_iter()
                        .for_each(|list| total.add(self.list(list), if otherwise.is_empty() { 1.0 } else { 0.5 }));
                }
                _ => {}
            }
        }
        total
    }

    /// The assembler reorders straight code, so it takes about as long as its longest chain, or as issuing it all.
    fn straight(&mut self, stmts: &[Stmt]) -> Cost {
        self.stretch += 1;
        let (mut slots, mut count, mut chain) = (0.0, 0.0, 0.0f64);
        let mut visit = |stmt: &Stmt| {
            let (issue, delay) = self.instruction(stmt);
            let operands = stmt.uses().into_iter().map(|reg| self.ready[reg]);
            let done =
                operands.filter(|ready| ready.0 == self.stretch).map(|ready| ready.1).fold(0.0, f64::max) + delay;
            stmt.defines().iter().for_each(|&reg| self.ready[reg] = (self.stretch, done));
            (slots, count, chain) = (slots + issue, count + issue.min(1.0 + issue / 2.0), chain.max(done));
        };
        for stmt in stmts {
            match stmt {
                // A guard that only sets variables is a routine's slow path, which is rarely taken.
                Stmt::If { then, .. } if !is_choice(stmt) && touches_memory(then) => {
                    walk(std::slice::from_ref(stmt), &mut visit)
                }
                _ => visit(stmt),
            }
        }
        let issuing = count * self.target.costs.instruction / 2.0;
        Cost { issued: slots, latency: issuing.max(chain) + 0.3 * issuing.min(chain) }
    }

    /// Issue slots, and nanoseconds to the result.
    fn instruction(&self, stmt: &Stmt) -> (f64, f64) {
        let costs = self.target.costs;
        let plain = 1.4 * costs.instruction;
        match stmt {
            Stmt::Let(_, Expr::Const(_) | Expr::Get(_)) | Stmt::Set(..) | Stmt::Check { .. } => (0.0, 0.0),
            Stmt::Multiply(multiply) => {
                let rate = self.target.matrix_units.map_or(1.0, |units| units.rate)
                    / if multiply.factor.sum() == Ty::F64 { 2.0 } else { 1.0 };
                let issue = (16 * multiply.steps.len() * multiply.to.len()) as f64 * costs.lane_rate / rate;
                (
                    if multiply.is_grouped() { issue / 2.0 } else { issue },
                    costs.shuffle * multiply.steps.len() as f64 + if multiply.is_grouped() { 60.0 } else { 0.0 },
                )
            }
            Stmt::LoadMatrices { to, .. } => (4.0 * to.len() as f64, costs.shuffle),
            Stmt::Copy(copy) => (1.5 * (copy.cells * self.kernel.mems[copy.to.mem].cell.bytes()) as f64, plain),
            Stmt::Await(0) => (1.0, costs.load),
            Stmt::Let(reg, expr) => {
                let width = if matches!(self.kernel.regs[*reg], Ty::I64 | Ty::F64) { 2.0 } else { 1.0 };
                match expr {
                    Expr::Binary(Binary::Div | Binary::Rem | Binary::UDiv | Binary::URem, ..)
                    | Expr::Unary(Unary::Sqrt, _) => (10.0 * width, 12.0 * width * plain),
                    Expr::Unary(Unary::Exp2Approx | Unary::RcpApprox | Unary::RsqrtApprox, _) => (3.0, 4.0 * plain),
                    _ => (width, width * plain),
                }
            }
            Stmt::Load(..) | Stmt::Store(..) if self.target.is_simd() => (1.0, plain),
            Stmt::Shuffle { .. } => (4.0, costs.shuffle),
            Stmt::Load(regs, address) => {
                let delay = match self.kernel.mems[address.mem].space {
                    Space::Global { writable: true, .. } if self.cooperative => costs.load,
                    Space::Global { .. } => costs.load / 6.0,
                    _ => costs.shuffle,
                };
                (3.0 + regs.len() as f64, delay)
            }
            Stmt::Store(_, regs) => (3.0 + regs.len() as f64, plain),
            _ => (1.0, plain),
        }
    }

    /// The registers that stay occupied all round a loop.
    fn held(&self, stmt: &Stmt) -> usize {
        let (mut inside, mut outside, mut vars, mut set) =
            (FxHashSet::default(), FxHashSet::default(), FxHashSet::default(), FxHashSet::default());
        walk(std::slice::from_ref(stmt), &mut |stmt| {
            inside.extend(stmt.defines().iter().copied());
            outside.extend(stmt.uses().into_iter().filter(|&reg| !self.constants[reg] && !inside.contains(&reg)));
            match stmt {
                Stmt::Set(var, _) => drop(set.insert(*var)),
                Stmt::Let(_, Expr::Get(var)) if !set.contains(var) => drop(vars.insert(*var)),
                _ => {}
            }
        });
        let types =
            outside.iter().map(|&reg| self.kernel.regs[reg]).chain(vars.iter().map(|&var| self.kernel.vars[var]));
        types.map(|ty| ty.bits() as usize / 32).sum()
    }
}

/// Whether a statement is a real branch, and not a guard round a few instructions.
fn is_choice(stmt: &Stmt) -> bool {
    let Stmt::If { then, otherwise, .. } = stmt else { return false };
    let mut nested = false;
    walk(then, &mut |stmt| nested |= matches!(stmt, Stmt::Loop { .. } | Stmt::Barrier(_)));
    nested || !otherwise.is_empty()
}

fn touches_memory(stmts: &[Stmt]) -> bool {
    stmts.iter().any(|stmt| {
        matches!(stmt, Stmt::Store(..) | Stmt::Atomic(..)) || stmt.children().any(|list| touches_memory(list))
    })
}
