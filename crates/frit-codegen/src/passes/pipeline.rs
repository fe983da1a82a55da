//! Software pipelining: starts a loop's copies several iterations ahead of their use.
//!
//! Lowering copies a tile, waits, and multiplies. Where a loop does that and the copies depend on its counters alone,
//! the tile gets several *buffers*, which the iterations take in turn. An iteration then waits for its own copies,
//! passes one barrier, and starts those of a later iteration into the buffer that the iteration before it used. Copies
//! for an iteration that fails the test read nothing. One past the exit may pass it again, which does no harm, since
//! lowering keeps every address in bounds whatever the counters hold.
//!
//! Boxes need no barrier of the block, so its warpgroups may drift apart. Each buffer has two [mbarriers](super::mbarriers)
//! instead: all warps wait for one to say that it is *full*, and the producer for the other to say that it is *empty*.

use frit_kernel::{
    Address, AsyncCopy, Binary, Expr, Kernel, Mbarrier, Mem, Reg, Space, Stmt, Target, Team, Tile, TileCopy, Ty, Var,
    walk,
};
use frit_types::Direction;
use rustc_hash::{FxHashMap, FxHashSet};

use super::Draft;
use super::barriers::BOUNDARY;
use super::mbarriers::{self, Barriers};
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

/// Removes the copies into some tiles, and the waits that nothing else needs.
fn take_copies(body: &mut Vec<Stmt>, tiles: &[Mem]) -> (Vec<AsyncCopy>, Vec<TileCopy>) {
    let (mut copies, mut boxes) = (vec![], vec![]);
    for stmt in std::mem::take(body) {
        match stmt {
            Stmt::Copy(copy) if tiles.contains(&copy.to.mem) => copies.push(copy),
            Stmt::CopyTile(copy) if tiles.contains(&copy.to.mem) => boxes.push(*copy),
            _ => body.push(stmt),
        }
    }
    if !body.iter().any(|stmt| matches!(stmt, Stmt::Copy(_) | Stmt::CopyTile(_))) {
        body.retain(|stmt| *stmt != Stmt::Await(0));
    }
    (copies, boxes)
}

/// The position after the first matmuls of warpgroups that can run together.
pub fn after_first_matmuls(body: &[Stmt]) -> Option<usize> {
    let is_wgmma = |stmt: &Stmt| matches!(stmt, Stmt::Mma(mma) if mma.is_wgmma());
    let first = body.iter().position(is_wgmma)?;
    let is_independent = |stmt: &&Stmt| {
        let is_pure =
            matches!(stmt, Stmt::Let(..) | Stmt::Set(..) | Stmt::Mma(_) | Stmt::Check { .. }) || **stmt == BOUNDARY;
        is_pure && !stmt.uses().iter().any(|reg| body[first].defines().contains(reg))
    };
    let run = body[first..].iter().take_while(is_independent).enumerate();
    run.filter(|(_, stmt)| is_wgmma(stmt)).last().map(|(last, _)| first + last + 1)
}

/// The boxes of a loop. Their barriers say that each buffer is full, and then that each is empty.
struct Ring {
    boxes: Vec<TileCopy>,
    barriers: Barriers,
    /// Whether all iterations so far would pass the test. Nothing waits for the copies of any after those.
    goes_on: Var,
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
            let is_copy = |stmt: &Stmt| matches!(stmt, Stmt::Copy(_) | Stmt::CopyTile(_));
            let has_copies = stmt.children().flatten().any(is_copy);
            match has_copies.then(|| Forecast::of(self.kernel, &stmt, constants)).flatten() {
                Some(forecast) => self.start_early(stmt, &forecast, stmts),
                None => stmts.push(stmt),
            }
        }
    }

    /// The tiles that only this loop touches, and that it writes only with copies that can be started early.
    fn tiles(&self, body: &[Stmt], forecast: &Forecast) -> Vec<Mem> {
        let (here, mut writes, mut tiles) = (accesses(body), FxHashMap::<Mem, usize>::default(), vec![]);
        walk(body, &mut |stmt| stmt.writes().into_iter().for_each(|mem| *writes.entry(mem).or_default() += 1));
        let mut read = FxHashSet::default();
        for stmt in body {
            match stmt.writes().filter(|_| matches!(stmt, Stmt::Copy(_) | Stmt::CopyTile(_))) {
                Some(mem) if forecast.covers(stmt) && !read.contains(&mem) => {
                    let left = writes.entry(mem).and_modify(|left| *left -= 1).or_default();
                    tiles.extend((*left == 0 && here[&mem] == self.accesses[&mem]).then_some(mem));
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

    fn start_early(&mut self, mut stmt: Stmt, forecast: &Forecast, out: &mut Vec<Stmt>) {
        let iterations = stmt.counter().map_or(usize::MAX, |counter| counter.iterations);
        let Stmt::Loop { body, .. } = &mut stmt else { return out.push(stmt) };
        let tiles = self.tiles(body, forecast);
        let buffers = if tiles.is_empty() { 1 } else { self.buffers(&tiles).min(iterations) };
        if buffers < 2 {
            return out.push(stmt);
        }
        let (copies, boxes) = take_copies(body, &tiles);
        for &tile in &tiles {
            let memory = &mut self.kernel.mems[tile];
            memory.cells = buffers * memory.bytes().next_multiple_of(Tile::ALIGNMENT) / memory.cell.bytes();
        }
        let ring = (!boxes.is_empty()).then(|| self.ring(boxes, buffers, out));
        out.extend(ring.is_none().then_some(Stmt::Barrier(Team::Block)));
        for iteration in 0..buffers - 1 {
            out.extend((iteration > 0 && !copies.is_empty()).then_some(Stmt::Await(buffers as u32)));
            let buffer = self.constant(Ty::I32, iteration as u64, out);
            self.copy_ahead(
                &copies,
                ring.as_ref().map(|ring| (ring, None)),
                forecast,
                iteration as u64,
                (buffer, buffers),
                out,
            );
        }
        // The buffer of an iteration and of the one before it, and the parities of their rounds.
        let vars = [0, buffers - 1, 0, 1].map(|first| {
            let (var, first) = (self.kernel.vars.push(Ty::I32), self.constant(Ty::I32, first as u64, out));
            out.push(Stmt::Set(var, first));
            var
        });

        let mut new = vec![];
        if !copies.is_empty() {
            new.extend([Stmt::Await(buffers as u32 - 2), Stmt::Barrier(Team::Block)]);
        }
        let [now, spare, parity, spare_parity] = vars.map(|var| define(self.kernel, Ty::I32, Expr::Get(var), &mut new));
        new.extend(ring.iter().map(|ring| Stmt::Mbarrier(ring.barriers.at(now, 0), Mbarrier::Wait { parity })));
        let (mut ahead, refill) = (vec![], ring.as_ref().map(|ring| (ring, Some(spare_parity))));
        self.copy_ahead(&copies, refill, forecast, buffers as u64 - 1, (spare, buffers), &mut ahead);
        self.redirect(body, &tiles, (now, buffers));
        // A warpgroup's matmul runs while the copies are started.
        let place = after_first_matmuls(body).unwrap_or(0);
        body.splice(place..place, ahead);
        body.splice(..0, new);
        body.extend(
            ring.iter().map(|ring| Stmt::Mbarrier(ring.barriers.at(now, buffers), Mbarrier::Arrive { bytes: 0 })),
        );

        let [zero, one, last] = [0, 1, buffers as u64 - 1].map(|bits| self.constant(Ty::I32, bits, body));
        let wraps = define(self.kernel, Ty::Pred, Expr::Compare(Direction::Eq, now, last), body);
        let mut int = |expr| define(self.kernel, Ty::I32, expr, body);
        let [next, flipped] =
            [Expr::Binary(Binary::Add, now, one), Expr::Binary(Binary::Xor, parity, one)].map(&mut int);
        let [next, next_parity] = [Expr::Select(wraps, zero, next), Expr::Select(wraps, flipped, parity)].map(int);
        body.extend(vars.into_iter().zip([next, now, next_parity, parity]).map(|(var, reg)| Stmt::Set(var, reg)));
        out.push(stmt);
        out.extend((!copies.is_empty()).then_some(Stmt::Await(0)));
        ring.iter().for_each(|ring| ring.barriers.close(out));
        self.done.extend(tiles.into_iter().chain(ring.map(|ring| ring.barriers.mem)));
    }

    fn ring(&mut self, boxes: Vec<TileCopy>, buffers: usize, out: &mut Vec<Stmt>) -> Ring {
        let arrivals =
            [1, self.kernel.block_threads / self.target.warp].map(|arrivals| vec![arrivals; buffers]).concat();
        let (goes_on, always) = (self.kernel.vars.push(Ty::Pred), self.constant(Ty::Pred, 1, out));
        out.push(Stmt::Set(goes_on, always));
        Ring { boxes, barriers: Barriers::open(self.kernel, self.target, &arrivals, out), goes_on }
    }

    /// Starts the copies of the iteration that is `distance` after the present one. Boxes come with the parity of the
    /// round that last used the buffer, if one may have.
    fn copy_ahead(
        &mut self,
        copies: &[AsyncCopy],
        ring: Option<(&Ring, Option<Reg>)>,
        forecast: &Forecast,
        distance: u64,
        buffer: (Reg, usize),
        out: &mut Vec<Stmt>,
    ) {
        let (counters, runs) = self.counters(forecast, distance, out);
        let mut made = FxHashMap::default();
        for copy in copies {
            let [to, from, when, reads] = [copy.to.index, copy.from.index, copy.when, copy.reads]
                .map(|reg| self.repeat(reg, forecast, &counters, &mut made, out));
            let reads = define(self.kernel, Ty::Pred, Expr::Binary(Binary::And, reads, runs), out);
            let to = self.in_buffer(Address { index: to, ..copy.to }, buffer, out);
            out.push(Stmt::Copy(AsyncCopy { to, from: Address { index: from, ..copy.from }, when, reads, ..*copy }));
        }
        let Some((Ring { boxes, barriers, goes_on }, last_round)) = ring else { return };
        let so_far = define(self.kernel, Ty::Pred, Expr::Get(*goes_on), out);
        let runs = define(self.kernel, Ty::Pred, Expr::Binary(Binary::And, so_far, runs), out);
        out.push(Stmt::Set(*goes_on, runs));
        let mut then = vec![];
        let moved = |copy: &TileCopy| {
            let mut again = |reg: &Reg| self.repeat(*reg, forecast, &counters, &mut made, &mut then);
            let (start, index) = (copy.start.iter().map(&mut again).collect(), again(&copy.to.index));
            TileCopy { to: self.in_buffer(Address { index, ..copy.to }, buffer, &mut then), start, ..copy.clone() }
        };
        let boxes = boxes.iter().map(moved).collect();
        then.extend(
            last_round.map(|parity| Stmt::Mbarrier(barriers.at(buffer.0, buffer.1), Mbarrier::Wait { parity })),
        );
        then.extend(mbarriers::start(boxes, barriers.at(buffer.0, 0)));
        barriers.by_producer_if(self.kernel, runs, then, out);
    }

    /// The counters of the iteration that is `distance` after the present one, and whether it would pass the test.
    fn counters(&mut self, forecast: &Forecast, distance: u64, out: &mut Vec<Stmt>) -> (FxHashMap<Var, Reg>, Reg) {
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
        (counters, runs)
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
