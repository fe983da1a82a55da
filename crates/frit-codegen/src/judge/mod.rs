//! Reads from a kernel's code what it demands of the machine.

mod conflicts;

use cranelift_entity::SecondaryMap;
use frit_kernel::{Address, Binary, Demand, Expr, Kernel, Mbarrier, Reg, Space, Stmt, Target, Team, Ty, Unary, walk};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::graph::assumed_iterations;
use crate::machine::{self, Instruction, banks, occupancy, registers, roofline};

/// The issue slots of a block's barrier, of a shuffle, of a division or a root, and of a special function.
const BARRIER_ISSUE: f64 = 8.0;
const SHUFFLE_ISSUE: f64 = 4.0;
const DIVISION_ISSUE: f64 = 10.0;
const SPECIAL_ISSUE: f64 = 3.0;
/// The last two take as long as a chain of so many plain instructions.
const DIVISION_CHAIN: f64 = 12.0;
const SPECIAL_CHAIN: f64 = 4.0;
/// The issue slots for each byte that a thread copies to shared memory.
const COPY_ISSUE: f64 = 1.5;
/// The nanoseconds of a `wgmma`'s fence, commit and wait.
const WGMMA_LATENCY: f64 = 60.0;
/// A kernel goes through about so many arrays at once, which share the cache.
const STREAMS: usize = 4;
/// The share of the shorter of a stretch's chain and its issuing that the longer does not hide.
const UNHIDDEN: f64 = 0.3;

/// The nanoseconds of one launch. What the code does not show, its traffic, its atomics and how well its accesses
/// coalesce, is taken from the planner's `estimate`.
pub fn launch_time(kernel: &Kernel, estimate: &Demand, target: &Target) -> f64 {
    let mut judge = Judge::new(kernel, &kernel.body, target);
    judge.is_streaming = estimate.traffic > target.common_cache_bytes as f64;
    let demand = demand(kernel, judge.list(&kernel.body));
    let (block, blocks) = (f64::from(kernel.block_threads), occupancy::blocks_by_shared(target, kernel.shared_bytes()));
    let room = occupancy::resident_threads(target, judge.registers.min(judge.available) as f64);
    let room = room.min(estimate.resident).min(blocks as f64 * block).max(block);
    // A wave takes as long if it is not full.
    let threads = roofline::busiest(&demand, target).threads;
    let resident = threads / (threads / room).ceil();
    let &Demand { scattered, traffic, atomics, queue, .. } = estimate;
    roofline::launch_time(&Demand { resident, scattered, traffic, atomics, queue, ..demand }, target)
}

/// The nanoseconds that one iteration of a loop takes, and the registers that a thread could use besides those it needs
/// there.
pub fn judge_iteration(kernel: &Kernel, stmt: &Stmt, target: &Target) -> (f64, usize) {
    let mut judge = Judge::new(kernel, std::slice::from_ref(stmt), target);
    let mut iteration = Cost::default();
    stmt.children().for_each(|list| iteration.add(judge.list(list), 1.0));
    let threads = roofline::busiest(&demand(kernel, iteration), target).threads;
    let available = judge.available.min(occupancy::registers_each(target, (threads as usize).max(1)));
    let time = iteration.latency.max(threads * iteration.issued / target.costs.lane_rate);
    (time, registers::spare(available, judge.held(stmt)))
}

fn demand(kernel: &Kernel, Cost { issued, latency }: Cost) -> Demand {
    let (blocks, block_threads) = (kernel.blocks as usize, kernel.block_threads as usize);
    Demand { blocks, block_threads, issue: issued, latency, ..Demand::default() }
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
    replays: FxHashMap<Address, usize>,
    /// The stretch of straight code that defines each register, and how long after its start the value is there.
    ready: SecondaryMap<Reg, (u32, f64)>,
    stretch: u32,
    depth: u32,
    cooperative: bool,
    /// Whether the kernel goes through more memory than a cache holds.
    is_streaming: bool,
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
            replays: conflicts::find(kernel, code, target),
            ready: SecondaryMap::new(),
            cooperative: kernel.is_cooperative(),
            is_streaming: false,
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
                    let issued = if team == Team::Block { BARRIER_ISSUE } else { 0.0 };
                    total.add(Cost { issued, latency: machine::barrier(self.target, team) }, 1.0)
                }
                Some(stmt @ Stmt::Loop { head, body, .. }) => {
                    let iterations =
                        stmt.counter().map_or(assumed_iterations(self.depth > 0), |counter| counter.iterations as f64);
                    let needed = registers::for_loop(self.held(stmt));
                    self.registers = self.registers.max(needed);
                    total.issued += iterations * registers::spill_issue(needed, self.available);
                    self.depth += 1;
                    let mut iteration = Cost::default();
                    [head, body].into_iter().for_each(|list| iteration.add(self.list(list), 1.0));
                    total.add(Cost { latency: iteration.latency.max(self.fetching(stmt)), ..iteration }, iterations);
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

    /// The nanoseconds in which a loop's code arrives, if it is too long to stay in a processor's cache.
    fn fetching(&self, stmt: &Stmt) -> f64 {
        let mut length = 0;
        walk(std::slice::from_ref(stmt), &mut |stmt| length += usize::from(!is_free(stmt)));
        if length > self.target.cached_instructions { length as f64 * self.target.costs.far_instruction } else { 0.0 }
    }

    /// The assembler reorders straight code, so it takes about as long as its longest chain, or as issuing it all.
    fn straight(&mut self, stmts: &[Stmt]) -> Cost {
        self.stretch += 1;
        let (mut slots, mut count, mut chain) = (0.0, 0.0, 0.0f64);
        let mut visit = |stmt: &Stmt| {
            let (issue, delay) = self.instruction(stmt);
            // A load that only sets a variable has been started for a later iteration.
            let operands = stmt.uses().into_iter().filter(|_| !is_free(stmt)).map(|reg| self.ready[reg]);
            let done =
                operands.filter(|ready| ready.0 == self.stretch).map(|ready| ready.1).fold(0.0, f64::max) + delay;
            let ready = done + self.miss(stmt);
            stmt.defines().iter().for_each(|&reg| self.ready[reg] = (self.stretch, ready));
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
        Cost { issued: slots, latency: issuing.max(chain) + UNHIDDEN * issuing.min(chain) }
    }

    /// How much longer a statement takes if it loads from one of the arrays that the kernel streams through.
    fn miss(&self, stmt: &Stmt) -> f64 {
        let (Stmt::Load(_, address), costs) = (stmt, &self.target.costs) else { return 0.0 };
        let is_far =
            self.is_streaming && STREAMS * self.kernel.mems[address.mem].bytes() > self.target.common_cache_bytes;
        if is_far { costs.far_load - costs.near_load } else { 0.0 }
    }

    /// Issue slots, and nanoseconds to the result.
    fn instruction(&self, stmt: &Stmt) -> (f64, f64) {
        let costs = self.target.costs;
        let plain = machine::plain_latency(self.target);
        let access = |address: &Address, cells: usize, load: Option<Space>| {
            let Instruction { issue, latency } =
                machine::of(self.target).access(cells, load, self.cooperative, self.target);
            let replay = banks::replay(self.target);
            let replays = self.replays.get(address).map_or(0.0, |&replays| replays as f64);
            (issue + replays * replay.issue, latency + replays * replay.latency)
        };
        match stmt {
            _ if is_free(stmt) => (0.0, 0.0),
            Stmt::Mma(mma) => {
                let rate = self.target.tensor_cores.map_or(1.0, |units| units.rate)
                    / if mma.mma_type.accumulator() == Ty::F64 { 2.0 } else { 1.0 };
                let issue = (16 * mma.steps.len() * mma.to.len()) as f64 * costs.lane_rate / rate;
                (
                    if mma.is_wgmma() { issue / 2.0 } else { issue },
                    costs.shuffle * mma.steps.len() as f64 + if mma.is_wgmma() { WGMMA_LATENCY } else { 0.0 },
                )
            }
            Stmt::LoadMatrices { to, .. } => (SHUFFLE_ISSUE * to.len() as f64, costs.shuffle),
            Stmt::Copy(copy) => (COPY_ISSUE * (copy.cells * self.kernel.mems[copy.to.mem].cell.bytes()) as f64, plain),
            Stmt::Mbarrier(_, Mbarrier::Wait { .. }) => (SHUFFLE_ISSUE, costs.shuffle),
            Stmt::Await(0) => (1.0, costs.load),
            Stmt::Let(reg, expr) => {
                let width = if matches!(self.kernel.regs[*reg], Ty::I64 | Ty::F64) { 2.0 } else { 1.0 };
                match expr {
                    Expr::Binary(Binary::Div | Binary::Rem | Binary::UDiv | Binary::URem, ..)
                    | Expr::Unary(Unary::Sqrt, _) => (DIVISION_ISSUE * width, DIVISION_CHAIN * width * plain),
                    Expr::Unary(Unary::Exp2Approx | Unary::RcpApprox | Unary::RsqrtApprox, _) => {
                        (SPECIAL_ISSUE, SPECIAL_CHAIN * plain)
                    }
                    _ => (width, width * plain),
                }
            }
            Stmt::Shuffle { .. } => (SHUFFLE_ISSUE, costs.shuffle),
            Stmt::Load(regs, address) => access(address, regs.len(), Some(self.kernel.mems[address.mem].space)),
            Stmt::Store(address, regs) => access(address, regs.len(), None),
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

/// Whether a statement becomes no instruction.
fn is_free(stmt: &Stmt) -> bool {
    matches!(stmt, Stmt::Let(_, Expr::Const(_) | Expr::Get(_)) | Stmt::Set(..) | Stmt::Check { .. })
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
