//! Estimates a kernel's time from its code.

use cranelift_entity::SecondaryMap;
use frit_kernel::{Binary, Expr, Kernel, Reg, Space, Stmt, Target, Team, Ty, Unary, walk};
use rustc_hash::FxHashSet;

use crate::graph::assumed_iterations;
use crate::machine::{self, Instruction, blend, busiest, occupancy};
use crate::plan::cost::Estimate;

/// Nanoseconds. What the code does not show, how well accesses coalesce, is taken from the estimate.
pub fn judge(kernel: &Kernel, estimate: &Estimate, target: &Target) -> f64 {
    let mut judge = Judge::new(kernel, &kernel.body, target);
    let available = judge.available;
    let Cost { issued, latency } = judge.list(&kernel.body);

    let (threads, wake) = busiest(target, kernel.blocks as usize, kernel.block_threads as usize, issued);
    let registers = (judge.registers as f64).max(estimate.registers + 24.0).min(available as f64);
    let resident = occupancy::resident_threads(target, registers);
    let waves = (threads / resident.max(kernel.block_threads.into())).ceil();
    blend([wake + threads * issued / target.costs.lane_rate, waves * latency, estimate.memory]) + target.costs.launch
}

/// The nanoseconds that one iteration of a loop takes, and the registers that a thread could use besides those it needs
/// there.
pub fn judge_iteration(kernel: &Kernel, stmt: &Stmt, target: &Target) -> (f64, usize) {
    let mut judge = Judge::new(kernel, std::slice::from_ref(stmt), target);
    let mut iteration = Cost::default();
    stmt.children().for_each(|list| iteration.add(judge.list(list), 1.0));
    let (threads, _) = busiest(target, kernel.blocks as usize, kernel.block_threads as usize, iteration.issued);
    let available = judge.available.min(occupancy::registers_each(target, (threads as usize).max(1)));
    (
        iteration.latency.max(threads * iteration.issued / target.costs.lane_rate),
        available.saturating_sub(judge.held(stmt) + 32),
    )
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
    constants: SecondaryMap<Reg, bool>,
    /// The stretch of straight code that defines each register, and how long after its start the value is there.
    ready: SecondaryMap<Reg, (u32, f64)>,
    stretch: u32,
    depth: u32,
    cooperative: bool,
    available: usize,
    /// The most that any loop holds.
    registers: usize,
}

impl<'a> Judge<'a> {
    fn new(kernel: &'a Kernel, code: &[Stmt], target: &'a Target) -> Self {
        let mut constants = SecondaryMap::new();
        walk(code, &mut |stmt| {
            if let Stmt::Let(reg, Expr::Const(_)) = stmt {
                constants[*reg] = true;
            }
        });
        let available = occupancy::registers_each(target, kernel.block_threads as usize);
        Self {
            kernel,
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
        let mut total = Cost::default();
        let ends_stretch = |stmt: &Stmt| matches!(stmt, Stmt::Barrier(_) | Stmt::Loop { .. }) || is_choice(stmt);
        for stretch in stmts.split_inclusive(ends_stretch) {
            total.add(self.straight(stretch), 1.0);
            match stretch.last() {
                Some(&Stmt::Barrier(team)) => {
                    let issued = if team == Team::Block { 8.0 } else { 0.0 };
                    total.add(Cost { issued, latency: machine::barrier(self.target, team) }, 1.0)
                }
                Some(stmt @ Stmt::Loop { head, body, .. }) => {
                    let iterations =
                        stmt.counter().map_or(assumed_iterations(self.depth > 0), |counter| counter.iterations as f64);
                    let held = self.held(stmt) + 16;
                    self.registers = self.registers.max(held);
                    total.issued += iterations * 4.0 * held.saturating_sub(self.available) as f64;
                    self.depth += 1;
                    [head, body].into_iter().for_each(|list| total.add(self.list(list), iterations));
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
        let plain = machine::plain_latency(self.target);
        let access = |cells: usize, load: Option<Space>| {
            let Instruction { issue, latency } =
                machine::of(self.target).access(cells, load, self.cooperative, self.target);
            (issue, latency)
        };
        match stmt {
            Stmt::Let(_, Expr::Const(_) | Expr::Get(_)) | Stmt::Set(..) | Stmt::Check { .. } => (0.0, 0.0),
            Stmt::Mma(mma) => {
                let rate = self.target.tensor_cores.map_or(1.0, |units| units.rate)
                    / if mma.mma_type.accumulator() == Ty::F64 { 2.0 } else { 1.0 };
                let issue = (16 * mma.steps.len() * mma.to.len()) as f64 * costs.lane_rate / rate;
                (
                    if mma.is_wgmma() { issue / 2.0 } else { issue },
                    costs.shuffle * mma.steps.len() as f64 + if mma.is_wgmma() { 60.0 } else { 0.0 },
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
            Stmt::Shuffle { .. } => (4.0, costs.shuffle),
            Stmt::Load(regs, address) => access(regs.len(), Some(self.kernel.mems[address.mem].space)),
            Stmt::Store(_, regs) => access(regs.len(), None),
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
