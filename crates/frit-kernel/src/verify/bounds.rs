//! Checks each access whose range is known against its memory.
//!
//! The range of an address is known if it follows from constants, the numbers of the thread and the block, the counters
//! of loops, and data that has been clamped. Lowering makes addresses grow or fall with each of those, so the check is
//! a partial evaluation of the kernel's integers at a few *probes*, which take them to their ends.
//!
//! Unlike a bound from interval arithmetic, a probe that leaves its memory is a thread that does. So the check never
//! refuses a valid kernel. It may miss an access that only a thread between the probes makes, which the simulator
//! finds.

use cranelift_entity::SecondaryMap;
use frit_types::Direction;

use super::Check;
use crate::{Address, Binary, Expr, Kernel, Reg, Stmt, Target, Ty, Var, eval, walk};

/// Four threads of three blocks, each at the low and at the high end of all counters and data.
const PROBES: usize = 24;

/// A set of probes.
type Probes = u32;
const ALL: Probes = (1 << PROBES) - 1;

fn is_high(probe: usize) -> bool {
    probe >= PROBES / 2
}

/// An integer or a predicate, in each probe.
#[derive(Clone, Copy, Default)]
struct Sample {
    bits: [u64; PROBES],
    known: Probes,
    /// Whether it follows from the thread, the block or a counter, at least in part.
    is_placed: bool,
}

impl Sample {
    fn new(is_placed: bool, at: impl Fn(usize) -> Option<u64>) -> Self {
        let mut sample = Self { is_placed, ..Self::default() };
        for (probe, bits) in (0..PROBES).filter_map(|probe| Some((probe, at(probe)?))) {
            sample.bits[probe] = bits;
            sample.known |= 1 << probe;
        }
        sample
    }

    fn at(&self, probe: usize) -> Option<u64> {
        (self.known >> probe & 1 == 1).then_some(self.bits[probe])
    }

    /// The probes in which a predicate may be `wanted`. Data alone may go either way, but a test of data against the
    /// thread's place may be what keeps an access in bounds.
    fn probes_where(&self, wanted: bool) -> Probes {
        let holds = |&probe: &usize| self.at(probe).map_or(!self.is_placed, |bits| bits == u64::from(wanted));
        (0..PROBES).filter(holds).map(|probe| 1 << probe).sum()
    }
}

pub fn check(kernel: &Kernel, target: &Target) -> Check {
    let (last_thread, last_block) = (u64::from(kernel.block_threads) - 1, u64::from(kernel.blocks) - 1);
    let last_lane = u64::from(target.warp) - 1;
    let threads = [0, last_lane, last_thread - last_lane, last_thread];
    // The last block is often not full.
    let blocks = [0, last_block.saturating_sub(1), last_block];
    let mut prober = Prober {
        kernel,
        thread: Sample::new(true, |probe| Some(threads[probe % threads.len()])),
        block: Sample::new(true, |probe| Some(blocks[probe / threads.len() % blocks.len()])),
        exprs: SecondaryMap::new(),
        sets: SecondaryMap::new(),
        samples: SecondaryMap::new(),
        counters: SecondaryMap::new(),
    };
    walk(&kernel.body, &mut |stmt| match *stmt {
        Stmt::Let(reg, expr) => prober.exprs[reg] = Some(expr),
        Stmt::Set(var, value) => prober.sets[var].push(value),
        _ => {}
    });
    prober.list(&kernel.body, ALL)
}

struct Prober<'a> {
    kernel: &'a Kernel,
    thread: Sample,
    block: Sample,
    exprs: SecondaryMap<Reg, Option<Expr>>,
    /// All that each variable is set to, in the order of the code.
    sets: SecondaryMap<Var, Vec<Reg>>,
    /// Only for registers that are known in some probe, or are placed.
    samples: SecondaryMap<Reg, Option<Box<Sample>>>,
    /// The last value of each enclosing loop's counter.
    counters: SecondaryMap<Var, Option<u64>>,
}

impl Prober<'_> {
    fn list(&mut self, stmts: &[Stmt], mut active: Probes) -> Check {
        for stmt in stmts {
            match *stmt {
                Stmt::Let(reg, expr) if !self.kernel.regs[reg].is_float() => {
                    let sample = self.evaluate(self.kernel.regs[reg], expr);
                    self.samples[reg] = (sample.known != 0 || sample.is_placed).then(|| Box::new(sample));
                }
                Stmt::Set(var, _) => self.counters[var] = None,
                Stmt::EndUnless(holds) => active &= self.sample(holds).probes_where(true),
                Stmt::If { condition, ref then, ref otherwise } => {
                    self.list(then, active & self.sample(condition).probes_where(true))?;
                    self.list(otherwise, active & self.sample(condition).probes_where(false))?;
                }
                Stmt::Loop { ref head, condition, ref body, .. } => {
                    if let Some((counter, iterations)) = self.counter(condition, body) {
                        self.counters[counter] = Some(iterations.saturating_sub(1));
                    }
                    self.list(head, active)?;
                    self.list(body, active & self.sample(condition).probes_where(true))?;
                }
                _ => self.accesses(stmt, active).map_err(|problem| format!("`{stmt}`: {problem}"))?,
            }
        }
        Ok(())
    }

    fn sample(&self, reg: Reg) -> &Sample {
        const UNKNOWN: Sample = Sample { bits: [0; PROBES], known: 0, is_placed: false };
        self.samples[reg].as_deref().unwrap_or(&UNKNOWN)
    }

    fn constant(&self, reg: Reg) -> Option<u64> {
        if let Expr::Const(bits) = self.exprs[reg]? { Some(bits) } else { None }
    }

    /// The variable that a loop counts from zero in steps of one, and its iterations.
    fn counter(&self, condition: Reg, body: &[Stmt]) -> Option<(Var, u64)> {
        let Expr::Compare(Direction::Lt, now, end) = self.exprs[condition]? else { return None };
        let Expr::Get(var) = self.exprs[now]? else { return None };
        let [first, next] = self.sets[var][..] else { return None };
        let Expr::Binary(Binary::Add, before, step) = self.exprs[next]? else { return None };
        let counts = self.constant(first) == Some(0)
            && self.constant(step) == Some(1)
            && self.exprs[before] == Some(Expr::Get(var))
            && body.contains(&Stmt::Set(var, next));
        counts.then_some((var, self.constant(end)?))
    }

    fn evaluate(&self, ty: Ty, expr: Expr) -> Sample {
        let operands = expr.operands();
        match expr {
            Expr::Const(bits) => Sample { bits: [bits; PROBES], known: ALL, is_placed: false },
            Expr::Thread => self.thread,
            Expr::Block => self.block,
            Expr::Get(var) => match self.counters[var] {
                Some(last) => Sample::new(true, |probe| Some(if is_high(probe) { last } else { 0 })),
                None => Sample::default(),
            },
            _ if operands.iter().all(|&reg| self.samples[reg].is_none()) => Sample::default(),
            _ => {
                let is_placed = operands.iter().any(|&reg| self.sample(reg).is_placed);
                Sample::new(is_placed, |probe| self.evaluate_at(ty, expr, probe))
            }
        }
    }

    fn evaluate_at(&self, ty: Ty, expr: Expr, probe: usize) -> Option<u64> {
        let (at, ty_of) = (|reg| self.sample(reg).at(probe), |reg| self.kernel.regs[reg]);
        Some(match expr {
            Expr::Binary(op, a, b) => match (op, at(a), at(b)) {
                (_, Some(a), Some(b)) => eval::binary(op, ty, a, b),
                (Binary::And, Some(0), _) | (Binary::And, _, Some(0)) => 0,
                // Data that is clamped can reach the end of its range.
                (Binary::Min | Binary::UMin, None, Some(end)) if is_high(probe) && !self.sample(a).is_placed => end,
                (Binary::Max, None, Some(end)) if !is_high(probe) && !self.sample(a).is_placed => end,
                _ => return None,
            },
            Expr::Unary(op, a) => eval::unary(op, ty, at(a)?),
            Expr::Compare(direction, a, b) => eval::compare(direction, ty_of(a), at(a)?, at(b)?).into(),
            Expr::CompareUnsigned(direction, a, b) => direction.holds(at(a)?, at(b)?).into(),
            Expr::Select(condition, a, b) => at(if at(condition)? == 1 { a } else { b })?,
            Expr::Cast(cast, a) => eval::cast(cast, ty_of(a), ty, at(a)?),
            _ => return None,
        })
    }

    fn accesses(&self, stmt: &Stmt, active: Probes) -> Check {
        // What is read may run on into the padding at the end of a memory.
        let readable = |address: Address| self.kernel.mems[address.mem].bytes() / self.cell_bytes(address);
        let writable = |address: Address| self.kernel.mems[address.mem].cells;
        match *stmt {
            Stmt::Load(ref to, address) => self.access(address, to.len(), readable(address), active),
            Stmt::LoadMatrices { address, .. } => {
                self.access(address, 16 / self.cell_bytes(address), readable(address), active)
            }
            Stmt::Store(address, ref values) | Stmt::Atomic(_, address, ref values) => {
                self.access(address, values.len(), writable(address), active)
            }
            Stmt::Exchange { address, .. } => self.access(address, 1, writable(address), active),
            Stmt::Copy(copy) => {
                let active = active & self.sample(copy.when).probes_where(true);
                self.access(copy.to, copy.cells, writable(copy.to), active)?;
                let reading = active & self.sample(copy.reads).probes_where(true);
                self.access(copy.from, copy.cells, readable(copy.from), reading)
            }
            Stmt::CopyTile(ref copy) => self.access(copy.to, copy.from.box_bytes() / 2, writable(copy.to), active),
            Stmt::Mbarrier(address, _) => self.access(address, 1, writable(address), active),
            _ => Ok(()),
        }
    }

    fn cell_bytes(&self, address: Address) -> usize {
        self.kernel.mems[address.mem].cell.bytes()
    }

    /// Checks an access to `count` cells, of a memory that has `limit`.
    fn access(&self, Address { mem, index, offset }: Address, count: usize, limit: usize, active: Probes) -> Check {
        for probe in (0..PROBES).filter(|probe| active >> probe & 1 == 1) {
            let Some(bits) = self.sample(index).at(probe) else { continue };
            let first = i128::from(eval::signed(self.kernel.regs[index], bits)) + i128::from(offset);
            if first < 0 || first + count as i128 > limit as i128 {
                let (thread, block, cells) =
                    (self.thread.bits[probe], self.block.bits[probe], self.kernel.mems[mem].cells);
                return Err(format!(
                    "thread {thread} of block {block} starts at cell {first} of {mem}, which has {cells}"
                ));
            }
        }
        Ok(())
    }
}
