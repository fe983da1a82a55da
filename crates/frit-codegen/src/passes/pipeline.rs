//! Software pipelining: starts a loop's copies several iterations ahead of their use.
//!
//! Lowering copies a tile, waits, and multiplies. Where a loop does that and the copies depend on its counters alone,
//! the tile gets several *buffers*, which the iterations take in turn. An iteration then waits for its own copies,
//! passes one barrier, and starts those of a later iteration into the buffer that the iteration before it used. Copies
//! for an iteration that will not run read nothing.

use frit_kernel::{Address, AsyncCopy, Binary, Expr, Kernel, Mem, Reg, Space, Stmt, Target, Team, Tile, Ty, Var, walk};
use frit_types::Direction;
use rustc_hash::{FxHashMap, FxHashSet};

use super::Draft;
use super::prune::prune;
use crate::edit::define;
use crate::machine::occupancy;

const MAX_BUFFERS: usize = 4;

pub fn pipeline(draft: &mut Draft, target: &Target) {
    if draft.tiles.is_empty() {
        return;
    }
    let mut body = std::mem::take(&mut draft.kernel.body);
    let Draft { kernel, pipelined: done, .. } = draft;
    Pipeliner { accesses: accesses(&body), kernel, target, done }.list(&mut body);
    draft.kernel.body = body;
    if !draft.pipelined.is_empty() {
        prune(draft);
    }
}

/// How many statements touch each memory.
fn accesses(stmts: &[Stmt]) -> FxHashMap<Mem, usize> {
    let mut counts = FxHashMap::default();
    walk(stmts, &mut |stmt| stmt.memories().for_each(|mem| *counts.entry(mem).or_default() += 1));
    counts
}

struct Pipeliner<'a> {
    kernel: &'a mut Kernel,
    target: &'a Target,
    accesses: FxHashMap<Mem, usize>,
    done: &'a mut Vec<Mem>,
}

/// What can be computed for another iteration of a loop.
struct Forecast {
    /// The variables to which each iteration adds a constant.
    steps: FxHashMap<Var, u64>,
    /// The statements that depend only on those, on read-only memory, and on what is defined outside the loop.
    recipes: FxHashMap<Reg, Stmt>,
    inside: FxHashSet<Reg>,
    condition: Reg,
}

impl Forecast {
    fn of(kernel: &Kernel, stmt: &Stmt, constants: &FxHashMap<Reg, u64>) -> Option<Self> {
        let Stmt::Loop { head, condition, body, .. } = stmt else { return None };
        let (mut inside, mut sets, mut exprs) =
            (FxHashSet::default(), FxHashMap::<Var, usize>::default(), FxHashMap::default());
        walk(std::slice::from_ref(stmt), &mut |stmt| {
            inside.extend(stmt.defines().iter().copied());
            match *stmt {
                Stmt::Set(var, _) => *sets.entry(var).or_default() += 1,
                Stmt::Let(reg, expr) => _ = exprs.insert(reg, expr),
                _ => {}
            }
        });
        let step = |stmt: &Stmt| {
            let &Stmt::Set(var, next) = stmt else { return None };
            let &Expr::Binary(Binary::Add, now, step) = exprs.get(&next)? else { return None };
            let counts = sets[&var] == 1 && exprs.get(&now) == Some(&Expr::Get(var)) && !kernel.vars[var].is_float();
            Some((var, *constants.get(&step).filter(|_| counts)?))
        };
        let mut this = Self {
            steps: body.iter().filter_map(step).collect(),
            recipes: FxHashMap::default(),
            inside,
            condition: *condition,
        };
        for stmt in head.iter().chain(body) {
            let is_recipe = match stmt {
                Stmt::Let(_, Expr::Get(var)) => this.steps.contains_key(var),
                Stmt::Let(..) => true,
                Stmt::Load(_, address) => {
                    matches!(kernel.mems[address.mem].space, Space::Global { writable: false, .. })
                }
                _ => false,
            };
            if is_recipe && this.covers(stmt) {
                this.recipes.extend(stmt.defines().iter().map(|&reg| (reg, stmt.clone())));
            }
        }
        this.covers(stmt).then_some(this)
    }

    fn covers(&self, stmt: &Stmt) -> bool {
        stmt.uses().iter().all(|reg| self.recipes.contains_key(reg) || !self.inside.contains(reg))
    }
}

impl Pipeliner<'_> {
    fn list(&mut self, stmts: &mut Vec<Stmt>) {
        let mut constants = FxHashMap::default();
        walk(stmts, &mut |stmt| {
            if let Stmt::Let(reg, Expr::Const(bits)) = *stmt {
                constants.insert(reg, bits);
            }
        });
        self.visit(stmts, &constants);
    }

    fn visit(&mut self, stmts: &mut Vec<Stmt>, constants: &FxHashMap<Reg, u64>) {
        for mut stmt in std::mem::take(stmts) {
            stmt.children_mut().for_each(|inner| self.visit(inner, constants));
            let has_copies = stmt.children().flatten().any(|inner| matches!(inner, Stmt::Copy(_)));
            let forecast = has_copies.then(|| Forecast::of(self.kernel, &stmt, constants)).flatten();
            let is_changed = forecast.is_some_and(|forecast| self.start_early(&mut stmt, &forecast, stmts));
            stmts.push(stmt);
            stmts.extend(is_changed.then_some(Stmt::Await(0)));
        }
    }

    /// The tiles that only this loop touches, and that it writes only with copies that can be started early.
    fn tiles(&self, body: &[Stmt], forecast: &Forecast) -> Vec<Mem> {
        let (here, mut writes, mut tiles) = (accesses(body), FxHashMap::<Mem, usize>::default(), vec![]);
        walk(body, &mut |stmt| stmt.writes().into_iter().for_each(|mem| *writes.entry(mem).or_default() += 1));
        let mut read = FxHashSet::default();
        for stmt in body {
            match stmt {
                Stmt::Copy(AsyncCopy { to: Address { mem, .. }, .. })
                    if forecast.covers(stmt) && !read.contains(mem) =>
                {
                    let left = writes.entry(*mem).and_modify(|left| *left -= 1).or_default();
                    tiles.extend((*left == 0 && here[mem] == self.accesses[mem]).then_some(*mem));
                }
                _ => walk(std::slice::from_ref(stmt), &mut |stmt| read.extend(stmt.reads())),
            }
        }
        tiles
    }

    /// As many as leave room for a second block, if that is three, and else as many as fit.
    fn buffers(&self, tiles: &[Mem]) -> usize {
        let size = |mem: Mem| self.kernel.mems[mem].bytes().next_multiple_of(Tile::ALIGNMENT);
        let shared = self.kernel.mems.iter().filter(|(_, memory)| matches!(memory.space, Space::Shared { .. }));
        let (used, each) =
            (shared.map(|(mem, _)| size(mem)).sum::<usize>(), tiles.iter().map(|&mem| size(mem)).sum::<usize>());
        let fitting = |room: usize| (1 + room.saturating_sub(used + Tile::ALIGNMENT) / each).min(MAX_BUFFERS);
        let is_crowded = self.kernel.blocks > self.target.processors;
        [3, 2]
            .map(|blocks| fitting(occupancy::shared_each(self.target, blocks)))
            .into_iter()
            .find(|&buffers| is_crowded && buffers >= 3)
            .unwrap_or(fitting(self.target.shared_bytes))
    }

    fn start_early(&mut self, stmt: &mut Stmt, forecast: &Forecast, before: &mut Vec<Stmt>) -> bool {
        let iterations = stmt.counter().map_or(usize::MAX, |counter| counter.iterations);
        let Stmt::Loop { body, .. } = stmt else { return false };
        let tiles = self.tiles(body, forecast);
        let buffers = if tiles.is_empty() { 1 } else { self.buffers(&tiles).min(iterations) };
        if buffers < 2 {
            return false;
        }
        let mut copies = vec![];
        body.retain(|stmt| match stmt {
            Stmt::Copy(copy) if tiles.contains(&copy.to.mem) => {
                copies.push(*copy);
                false
            }
            _ => true,
        });
        if !body.iter().any(|stmt| matches!(stmt, Stmt::Copy(_))) {
            body.retain(|stmt| *stmt != Stmt::Await(0));
        }
        for &tile in &tiles {
            let memory = &mut self.kernel.mems[tile];
            memory.cells = buffers * memory.bytes().next_multiple_of(Tile::ALIGNMENT) / memory.cell.bytes();
        }

        before.push(Stmt::Barrier(Team::Block));
        for iteration in 0..buffers - 1 {
            before.extend((iteration > 0).then_some(Stmt::Await(buffers as u32)));
            let buffer = self.constant(Ty::I32, iteration as u64, before);
            self.copy_ahead(&copies, forecast, iteration as u64, (buffer, buffers), before);
        }
        let [read, written] = [0, buffers - 1].map(|first| {
            let (var, first) = (self.kernel.vars.push(Ty::I32), self.constant(Ty::I32, first as u64, before));
            before.push(Stmt::Set(var, first));
            var
        });

        let mut new = vec![Stmt::Await(buffers as u32 - 2), Stmt::Barrier(Team::Block)];
        let [now, spare] = [read, written].map(|var| define(self.kernel, Ty::I32, Expr::Get(var), &mut new));
        let mut ahead = vec![];
        self.copy_ahead(&copies, forecast, buffers as u64 - 1, (spare, buffers), &mut ahead);
        self.redirect(body, &tiles, (now, buffers));
        // A warpgroup's matmul runs while the copies are started.
        let is_wgmma = |stmt: &Stmt| matches!(stmt, Stmt::Mma(mma) if mma.is_wgmma());
        let is_pure = |stmt: &&Stmt| matches!(stmt, Stmt::Let(..) | Stmt::Mma(_));
        let place = body.iter().position(is_wgmma).map_or(0, |first| {
            let Stmt::Mma(matmul) = &body[first] else { return first };
            let run = body[first..]
                .iter()
                .take_while(|stmt| is_pure(stmt) && !stmt.uses().iter().any(|reg| matmul.to.contains(reg)));
            first + 1 + run.enumerate().filter(|(_, stmt)| is_wgmma(stmt)).last().map_or(0, |(last, _)| last)
        });
        body.splice(place..place, ahead);
        body.splice(..0, new);

        let [zero, one, last] = [0, 1, buffers as u64 - 1].map(|bits| self.constant(Ty::I32, bits, body));
        let wraps = define(self.kernel, Ty::Pred, Expr::Compare(Direction::Eq, now, last), body);
        let next = define(self.kernel, Ty::I32, Expr::Binary(Binary::Add, now, one), body);
        let next = define(self.kernel, Ty::I32, Expr::Select(wraps, zero, next), body);
        body.extend([Stmt::Set(read, next), Stmt::Set(written, now)]);
        self.done.extend(tiles);
        true
    }

    /// Starts the copies of the iteration that is `distance` after the present one.
    fn copy_ahead(
        &mut self,
        copies: &[AsyncCopy],
        forecast: &Forecast,
        distance: u64,
        buffer: (Reg, usize),
        out: &mut Vec<Stmt>,
    ) {
        let mut counters = FxHashMap::default();
        let mut steps: Vec<_> = forecast.steps.iter().map(|(&var, &step)| (var, step)).collect();
        steps.sort_unstable();
        let nows: Vec<Reg> =
            steps.iter().map(|&(var, _)| define(self.kernel, self.kernel.vars[var], Expr::Get(var), out)).collect();
        for (&(var, step), &now) in steps.iter().zip(&nows) {
            let (ty, advance) = (self.kernel.vars[var], step.wrapping_mul(distance));
            let advance = self.constant(ty, frit_kernel::eval::truncate(ty, advance), out);
            counters.insert(var, define(self.kernel, ty, Expr::Binary(Binary::Add, now, advance), out));
        }
        let runs = self.repeat(forecast.condition, forecast, &counters, &mut FxHashMap::default(), out);
        // An address may need loads, which are safe only for an iteration that runs.
        if forecast.recipes.values().any(|recipe| matches!(recipe, Stmt::Load(..))) {
            for (&(var, _), &now) in steps.iter().zip(&nows) {
                counters.insert(
                    var,
                    define(self.kernel, self.kernel.vars[var], Expr::Select(runs, counters[&var], now), out),
                );
            }
        }
        let mut made = FxHashMap::default();
        for copy in copies {
            let [to, from, when, reads] = [copy.to.index, copy.from.index, copy.when, copy.reads]
                .map(|reg| self.repeat(reg, forecast, &counters, &mut made, out));
            let reads = define(self.kernel, Ty::Pred, Expr::Binary(Binary::And, reads, runs), out);
            let to = self.in_buffer(Address { index: to, ..copy.to }, buffer, out);
            out.push(Stmt::Copy(AsyncCopy { to, from: Address { index: from, ..copy.from }, when, reads, ..*copy }));
        }
    }

    /// Computes a register again, for other values of the counters.
    fn repeat(
        &mut self,
        reg: Reg,
        forecast: &Forecast,
        counters: &FxHashMap<Var, Reg>,
        made: &mut FxHashMap<Reg, Reg>,
        out: &mut Vec<Stmt>,
    ) -> Reg {
        let mut recipe = match (made.get(&reg), forecast.recipes.get(&reg)) {
            (Some(&copy), _) => return copy,
            (_, None) => return reg,
            (_, Some(Stmt::Let(_, Expr::Get(var)))) => return counters[var],
            (_, Some(recipe)) => recipe.clone(),
        };
        for operand in recipe.uses() {
            let copy = self.repeat(operand, forecast, counters, made, out);
            made.insert(operand, copy);
        }
        made.extend(recipe.defines().iter().map(|&old| (old, self.kernel.regs.push(self.kernel.regs[old]))));
        recipe.rename(|reg| made[&reg]);
        out.push(recipe);
        made[&reg]
    }

    /// Has all that reads the tiles read one buffer of each.
    fn redirect(&mut self, stmts: &mut Vec<Stmt>, tiles: &[Mem], buffer: (Reg, usize)) {
        let mut moved = FxHashMap::default();
        for mut stmt in std::mem::take(stmts) {
            stmt.children_mut().for_each(|inner| self.redirect(inner, tiles, buffer));
            for address in stmt.addresses_mut().into_iter().filter(|address| tiles.contains(&address.mem)) {
                address.index = *moved
                    .entry((address.mem, address.index))
                    .or_insert_with(|| self.in_buffer(*address, buffer, stmts).index);
            }
            stmts.push(stmt);
        }
    }

    fn in_buffer(&mut self, address: Address, (buffer, buffers): (Reg, usize), out: &mut Vec<Stmt>) -> Address {
        let cells = self.constant(Ty::I32, (self.kernel.mems[address.mem].cells / buffers) as u64, out);
        let start = define(self.kernel, Ty::I32, Expr::Binary(Binary::Mul, buffer, cells), out);
        Address { index: define(self.kernel, Ty::I32, Expr::Binary(Binary::Add, address.index, start), out), ..address }
    }

    fn constant(&mut self, ty: Ty, bits: u64, out: &mut Vec<Stmt>) -> Reg {
        define(self.kernel, ty, Expr::Const(bits), out)
    }
}
