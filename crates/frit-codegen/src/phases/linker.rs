//! Writes the kernel that runs the phases.
//!
//! Phases share the block's shared memory, so each one that uses it ends with a block barrier. Those that do not depend
//! on each other have no grid barrier between them, and each starts at the block where the last one ended, so that
//! small ones run side by side.

use cranelift_entity::EntityRef;
use frit_kernel::{
    Address, Binary, Builder, Cast, Cell, Counter, Expr, Kernel, Mem, Memory, Reg, Slot, Space, Stmt, Target, Team, Ty,
    Var, walk,
};
use frit_types::{Direction, Loc};
use rustc_hash::{FxHashMap, FxHashSet};

use super::buffers::{Action, Assigned, Buffer, Half, Place, Test};
use super::{Linked, Parts};
use crate::edit::{define, redirect, widened};
use crate::layout::COPY_BYTES;
use crate::passes::Draft;

pub fn written_slots(parts: &Parts, assigned: &Assigned) -> FxHashSet<Slot> {
    let mut written = FxHashSet::default();
    visit(&assigned.actions, &mut |action| match action {
        Action::Run(launch, args) => {
            written.extend(written_params(&parts.kernels[launch.kernel]).map(|param| assigned.places[args[param]].slot))
        }
        Action::Copy { to, .. } => _ = written.insert(assigned.places[*to].slot),
        Action::Loop { .. } | Action::Case { .. } => {}
    });
    written
}

/// All but the host's steps.
pub fn write(parts: &Parts, assigned: &Assigned, written: &FxHashSet<Slot>, target: &Target) -> Linked {
    let (mut blocks, mut source) = (0, vec![]);
    visit(&assigned.actions, &mut |action| match action {
        Action::Run(launch, _) => {
            blocks += parts.kernels[launch.kernel].blocks as usize;
            source.extend(&launch.source);
        }
        Action::Copy { bytes, .. } => blocks += bytes.div_ceil(COPY_BYTES * parts.block_threads),
        Action::Loop { .. } | Action::Case { .. } => {}
    });
    let mut seen = FxHashSet::default();
    source.retain(|&loc| seen.insert(loc));
    let (blocks, block_threads) = (blocks.clamp(1, target.processors as usize) as u32, parts.block_threads as u32);
    let mut kernel = Kernel { name: "while_phases".into(), blocks, block_threads, ..Kernel::default() };
    let mut body = vec![];
    let zero = define(&mut kernel, Ty::I32, Expr::Const(0), &mut body);
    let parities: Vec<Var> = (0..assigned.loops).map(|_| kernel.vars.push(Ty::I32)).collect();
    body.extend(parities.iter().map(|&parity| Stmt::Set(parity, zero)));
    let mut linker = Linker {
        parts,
        assigned,
        written,
        target,
        kernel,
        parities,
        args: vec![],
        views: FxHashMap::default(),
        origins: vec![],
        pending: FxHashMap::default(),
        taken: 0,
    };
    linker.actions(&assigned.actions, 1, &mut body);
    let Linker { kernel, args, origins, .. } = linker;
    let kernel = Kernel { params: args.len(), takes_table: args.len() > target.max_params, body, ..kernel };
    let threads = blocks as usize * parts.block_threads;
    let draft = Draft { kernel, group: threads, active: threads, has_loop: true, ..Draft::default() };
    Linked { draft, args, origins, source, before: vec![], after: vec![] }
}

fn visit<'a>(actions: &'a [Action], each: &mut impl FnMut(&'a Action)) {
    for action in actions {
        each(action);
        match action {
            Action::Loop { test: Test::Flag { head, .. }, body, .. } => {
                [head, body].into_iter().for_each(|list| visit(list, each))
            }
            Action::Loop { body, .. } => visit(body, each),
            Action::Case { branches, .. } => branches.iter().for_each(|branch| visit(branch, each)),
            Action::Run(..) | Action::Copy { .. } => {}
        }
    }
}

fn written_params(kernel: &Kernel) -> impl Iterator<Item = usize> {
    let mut mems = FxHashSet::default();
    walk(&kernel.body, &mut |stmt| mems.extend(stmt.writes()));
    mems.into_iter()
        .filter_map(|mem| if let Space::Global { param, .. } = kernel.mems[mem].space { Some(param) } else { None })
}

struct Linker<'a> {
    parts: &'a Parts<'a>,
    assigned: &'a Assigned<'a>,
    written: &'a FxHashSet<Slot>,
    target: &'a Target,
    kernel: Kernel,
    /// For each loop: which of its halves is the current one.
    parities: Vec<Var>,
    args: Vec<Slot>,
    views: FxHashMap<(Place, Cell, usize), Mem>,
    origins: Vec<Loc>,
    /// What has been accessed since the last grid barrier, and whether it was written.
    pending: FxHashMap<Place, bool>,
    /// The first block that has had the least to do since then.
    taken: u32,
}

impl Linker<'_> {
    /// `times` is how often they run, as far as that is known.
    fn actions(&mut self, actions: &[Action], times: u64, out: &mut Vec<Stmt>) {
        for action in actions {
            match *action {
                Action::Run(launch, ref args) => {
                    let phase = &self.parts.kernels[launch.kernel];
                    self.kernel.work = self.kernel.work.saturating_add(phase.work.saturating_mul(times));
                    self.phase(phase, args, &self.parts.origins[launch.kernel], out);
                }
                Action::Copy { bytes: 0, .. } => {}
                Action::Copy { to, from, bytes } => self.phase(&self.copy(bytes), &[to, from], &[], out),
                Action::Case { index, ref branches } => {
                    let index = self.read_scalar(index, Cell::I32, out);
                    self.choose(index, 0, branches, times, out);
                }
                Action::Loop { number, ref test, ref body } => {
                    self.synchronise(out);
                    match *test {
                        Test::Count(iterations) => self.counted(iterations, out, |this, _, inside| {
                            this.iteration(number, body, times.saturating_mul(iterations), inside)
                        }),
                        Test::Flag { head: ref actions, flag } => {
                            let (mut head, mut inside) = (vec![], vec![]);
                            self.actions(actions, times, &mut head);
                            let (condition, on_leaving) = (self.read_flag(flag, &mut head), self.pending.clone());
                            self.iteration(number, body, times, &mut inside);
                            self.pending = on_leaving;
                            out.push(Stmt::Loop { head, condition, body: inside, counter: None });
                        }
                    }
                }
            }
        }
    }

    fn iteration(&mut self, number: usize, body: &[Action], times: u64, out: &mut Vec<Stmt>) {
        self.actions(body, times, out);
        self.synchronise(out);
        let parity = self.define(Ty::I32, Expr::Get(self.parities[number]), out);
        let other = self.with_constant(Binary::Xor, parity, 1, out);
        out.push(Stmt::Set(self.parities[number], other));
    }

    /// Runs the branch that `index` names, of those from number `first` on. All threads take the same one.
    fn choose(&mut self, index: Reg, first: u64, branches: &[Vec<Action>], times: u64, out: &mut Vec<Stmt>) {
        let [branch, later @ ..] = branches else { return };
        if later.is_empty() {
            return self.actions(branch, times, out);
        }
        let number = self.define(Ty::I32, Expr::Const(first), out);
        let condition = self.define(Ty::Pred, Expr::Compare(Direction::Eq, index, number), out);
        let (before, mut then, mut otherwise) = (self.pending.clone(), vec![], vec![]);
        self.actions(branch, times, &mut then);
        let after = std::mem::replace(&mut self.pending, before);
        self.choose(index, first + 1, later, times, &mut otherwise);
        after.into_iter().for_each(|(place, wrote)| *self.pending.entry(place).or_default() |= wrote);
        out.push(Stmt::If { condition, then, otherwise });
    }

    fn read_flag(&mut self, flag: Buffer, out: &mut Vec<Stmt>) -> Reg {
        let (byte, zero) = (self.read_scalar(flag, Cell::U8, out), self.define(Ty::I32, Expr::Const(0), out));
        self.define(Ty::Pred, Expr::Compare(Direction::Ne, byte, zero), out)
    }

    /// Every thread reads it.
    fn read_scalar(&mut self, buffer: Buffer, cell: Cell, out: &mut Vec<Stmt>) -> Reg {
        let place = self.assigned.places[buffer];
        self.wait_for(&[(place, false)], out);
        let mem = self.view(place, cell, 1);
        let zero = self.define(Ty::I32, Expr::Const(0), out);
        let index = place.half.map_or(zero, |half| self.start(half, mem, out));
        let scalar = self.kernel.regs.push(cell.ty());
        out.push(Stmt::Load([scalar].into_iter().collect(), Address { mem, index, offset: 0 }));
        scalar
    }

    fn phase(&mut self, phase: &Kernel, args: &[Buffer], origins: &[Loc], out: &mut Vec<Stmt>) {
        let places: Vec<Place> = args.iter().map(|&buffer| self.assigned.places[buffer]).collect();
        let reads = places.iter().map(|&place| (place, false));
        self.wait_for(&Vec::from_iter(reads.chain(written_params(phase).map(|param| (places[param], true)))), out);

        let blocks = self.kernel.blocks;
        let block = self.define(Ty::I32, Expr::Block, out);
        let moved = self.with_constant(Binary::Add, block, (blocks - self.taken).into(), out);
        let first = self.with_constant(Binary::URem, moved, blocks.into(), out);
        self.taken = (self.taken + phase.blocks) % blocks;
        let run = |this: &mut Self, block: Reg, out: &mut Vec<Stmt>| {
            let end = this.define(Ty::I32, Expr::Const(phase.blocks.into()), out);
            let condition = this.define(Ty::Pred, Expr::CompareUnsigned(Direction::Lt, block, end), out);
            let mut then = this.inline(phase, &places, origins, block);
            then.extend((phase.shared_bytes() > 0).then_some(Stmt::Barrier(Team::Block)));
            out.push(Stmt::If { condition, then, otherwise: vec![] });
        };
        match phase.blocks.div_ceil(blocks) {
            1 => run(self, first, out),
            waves => self.counted(waves.into(), out, |this, wave, inside| {
                let earlier = this.with_constant(Binary::Mul, wave, blocks.into(), inside);
                let block = this.define(Ty::I32, Expr::Binary(Binary::Add, earlier, first), inside);
                run(this, block, inside);
            }),
        }
    }

    /// A phase's code, with registers, variables and memories of this kernel, for its block number `block`.
    fn inline(&mut self, phase: &Kernel, places: &[Place], origins: &[Loc], block: Reg) -> Vec<Stmt> {
        let (mut stmts, mut mems, mut starts) = (vec![], vec![], FxHashMap::default());
        for &memory in phase.mems.values() {
            let Space::Global { param, .. } = memory.space else {
                mems.push(self.kernel.mems.push(memory));
                continue;
            };
            let mem = self.view(places[param], memory.cell, memory.cells);
            starts.extend(places[param].half.map(|half| (mem, self.start(half, mem, &mut stmts))));
            mems.push(mem);
        }
        let (regs, vars, first_origin) = (self.kernel.regs.len(), self.kernel.vars.len(), self.origins.len() as u32);
        let renamer = Renamer { regs, vars, first_origin, mems, block };
        self.kernel
            .origins
            .extend(phase.origins.iter().map(|&(reg, origin)| (renamer.reg(reg), first_origin + origin)));
        self.origins.extend(origins);
        phase.regs.values().for_each(|&ty| _ = self.kernel.regs.push(ty));
        phase.vars.values().for_each(|&ty| _ = self.kernel.vars.push(ty));
        let mut body = phase.body.clone();
        renamer.list(&mut body);
        redirect(&mut self.kernel, &mut body, &starts);
        stmts.append(&mut body);
        stmts
    }

    /// A memory for `cells` cells from the start of a place, or of either half.
    fn view(&mut self, place: Place, cell: Cell, cells: usize) -> Mem {
        *self.views.entry((place, cell, cells)).or_insert_with(|| {
            let param = self.args.iter().position(|&slot| slot == place.slot).unwrap_or(self.args.len());
            self.args.extend((param == self.args.len()).then_some(place.slot));
            let space = Space::Global { param, writable: self.written.contains(&place.slot) };
            let cells = cells + place.half.map_or(0, |half| half.pitch / cell.bytes());
            self.kernel.mems.push(Memory { space, cell, cells })
        })
    }

    /// The cell of `mem` at which a half starts now.
    fn start(&mut self, half: Half, mem: Mem, out: &mut Vec<Stmt>) -> Reg {
        let Memory { cell, cells, .. } = self.kernel.mems[mem];
        let parity = self.define(Ty::I32, Expr::Get(self.parities[half.of_loop]), out);
        let which = if half.is_next { self.with_constant(Binary::Xor, parity, 1, out) } else { parity };
        let which =
            widened(&mut self.kernel, which, if cells <= self.target.max_short_index { Ty::I32 } else { Ty::I64 }, out);
        self.with_constant(Binary::Mul, which, (half.pitch / cell.bytes()) as u64, out)
    }

    /// Passes a grid barrier if these accesses, of which some may be writes, conflict with pending ones.
    fn wait_for(&mut self, accesses: &[(Place, bool)], out: &mut Vec<Stmt>) {
        if accesses.iter().any(|(place, writes)| self.pending.get(place).is_some_and(|wrote| wrote | writes)) {
            self.synchronise(out);
        }
        accesses.iter().for_each(|&(place, writes)| *self.pending.entry(place).or_default() |= writes);
    }

    fn synchronise(&mut self, out: &mut Vec<Stmt>) {
        if !self.pending.is_empty() {
            out.push(Stmt::Barrier(Team::Grid));
        }
        self.pending.clear();
        self.taken = 0;
    }

    /// A kernel that copies its second argument to its first.
    fn copy(&self, bytes: usize) -> Kernel {
        let unit = COPY_BYTES.min(1 << bytes.trailing_zeros());
        let cell = [Cell::I32, Cell::U16].into_iter().find(|cell| cell.bytes() <= unit).unwrap_or(Cell::U8);
        let (units, cells, threads) = (bytes / unit, bytes / cell.bytes(), self.parts.block_threads);
        let ty = if cells + threads * COPY_BYTES <= self.target.max_short_index { Ty::I32 } else { Ty::I64 };
        let mut b = Builder::new(self.target);
        let [to, from] =
            [0, 1].map(|param| b.declare(Memory { space: Space::Global { param, writable: true }, cell, cells }));
        let [block, thread] = [b.block(), b.thread()].map(|reg| b.cast(Cast::Signed, ty, reg));
        let first = b.binary_imm(Binary::Mul, block, threads as i64);
        let number = b.binary(Binary::Add, first, thread);
        let exists = b.compare_imm(Direction::Lt, number, units as i64);
        b.when(exists, |b| {
            let index = b.binary_imm(Binary::Mul, number, (unit / cell.bytes()) as i64);
            let regs = b.load(Address { mem: from, index, offset: 0 }, unit / cell.bytes());
            b.push(Stmt::Store(Address { mem: to, index, offset: 0 }, regs));
        });
        Kernel { params: 2, blocks: units.div_ceil(threads) as u32, ..b.finish() }
    }

    /// Runs what `body` writes for each number below `iterations`.
    fn counted(&mut self, iterations: u64, out: &mut Vec<Stmt>, body: impl FnOnce(&mut Self, Reg, &mut Vec<Stmt>)) {
        let ty = if i32::try_from(iterations).is_ok() { Ty::I32 } else { Ty::I64 };
        let (var, mut head, mut inside) = (self.kernel.vars.push(ty), vec![], vec![]);
        let [zero, end] = [0, iterations].map(|bits| self.define(ty, Expr::Const(bits), out));
        out.push(Stmt::Set(var, zero));
        let now = self.define(ty, Expr::Get(var), &mut head);
        let condition = self.define(Ty::Pred, Expr::CompareUnsigned(Direction::Lt, now, end), &mut head);
        body(self, now, &mut inside);
        let next = self.with_constant(Binary::Add, now, 1, &mut inside);
        inside.push(Stmt::Set(var, next));
        let counter = Some(Counter { var, iterations: iterations as usize });
        out.push(Stmt::Loop { head, condition, body: inside, counter });
    }

    fn define(&mut self, ty: Ty, expr: Expr, out: &mut Vec<Stmt>) -> Reg {
        define(&mut self.kernel, ty, expr, out)
    }

    fn with_constant(&mut self, op: Binary, a: Reg, bits: u64, out: &mut Vec<Stmt>) -> Reg {
        let ty = self.kernel.regs[a];
        let b = self.define(ty, Expr::Const(bits), out);
        self.define(ty, Expr::Binary(op, a, b), out)
    }
}

/// From a phase's names to the kernel's, where its registers, variables and origins follow so many others.
struct Renamer {
    regs: usize,
    vars: usize,
    first_origin: u32,
    mems: Vec<Mem>,
    block: Reg,
}

impl Renamer {
    fn reg(&self, reg: Reg) -> Reg {
        Reg::new(self.regs + reg.index())
    }

    fn list(&self, stmts: &mut [Stmt]) {
        for stmt in stmts {
            stmt.rename(|reg| self.reg(reg));
            stmt.addresses_mut().into_iter().for_each(|address| address.mem = self.mems[address.mem.index()]);
            match stmt {
                Stmt::Let(_, Expr::Get(var))
                | Stmt::Set(var, _)
                | Stmt::Loop { counter: Some(Counter { var, .. }), .. } => *var = Var::new(self.vars + var.index()),
                // Kernel IR has no move, and this is one.
                Stmt::Let(_, expr @ Expr::Block) => *expr = Expr::Binary(Binary::Or, self.block, self.block),
                Stmt::Check { origin, .. } => *origin += self.first_origin,
                _ => {}
            }
            stmt.children_mut().for_each(|inner| self.list(inner));
        }
    }
}
