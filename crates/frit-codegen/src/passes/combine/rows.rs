//! Recognises the arrays that a counted loop fills in *rows*.
//!
//! In each iteration, a warp writes a few neighbouring cells in each of several evenly spaced rows, and the next
//! iteration goes on where this one stopped. An address is split into what follows from the iteration, what the whole
//! block shares, and what follows from the thread's number. That last part is simply computed for every thread of a
//! block.

use std::collections::BTreeMap;

use cranelift_entity::SecondaryMap;
use frit_kernel::{
    Binary, Builder, Cast, Expr, Kernel, Mem, Reg, SECTOR_BYTES, Space, Stmt, Team, Ty, Unary, Var, eval, walk,
};
use rustc_hash::FxHashSet;

/// What a register's value follows from, besides constants.
const THREAD: u8 = 1;
const BLOCK: u8 = 2;
const DATA: u8 = 4;
/// A formula with more operations than this, written out in full, counts as data.
const MAX_FORMULA: usize = 200;

/// Registers with their weights.
pub type Terms = BTreeMap<Reg, i64>;

/// How the rows of an array lie, and who writes them.
pub struct Rows {
    pub mem: Mem,
    pub index_ty: Ty,
    /// With the loop's counter at 0, the block's lowest cell is the sum of these.
    pub common: Terms,
    pub origin: i64,
    /// The cells that each iteration adds to a row, and whether at higher (1) or lower (-1) addresses.
    pub length: usize,
    pub direction: i64,
    /// How many each warp has, and how many cells apart they start.
    pub count: usize,
    pub pitch: i64,
    /// In the order of the code.
    pub writes: Vec<Write>,
    /// The sectors that a warp touches in an iteration, counted for each store.
    pub sectors: usize,
}

impl Rows {
    /// Of an iteration's cells, counted from the lowest: the one with which it goes on from the iteration before.
    pub fn first_column(&self) -> i64 {
        if self.direction < 0 { self.length as i64 - 1 } else { 0 }
    }
}

/// Where a store goes. Its thread's `own` terms, less `least`, are cells past this row and column of the block's.
pub struct Write {
    pub own: Terms,
    pub least: i64,
    pub row: i64,
    pub column: i64,
}

#[derive(Default)]
struct Split {
    step: i64,
    common: Terms,
    own: Terms,
    constant: i64,
}

/// A store, and the conditions under which it happens.
struct Site<'k> {
    stmt: &'k Stmt,
    guards: Vec<Reg>,
}

/// The definitions of a kernel's registers.
pub struct Formulas {
    exprs: SecondaryMap<Reg, Option<(Ty, Expr)>>,
    sources: SecondaryMap<Reg, u8>,
    threads: usize,
    warp: usize,
    /// The lanes that run in the last warp, if not all do.
    tail: usize,
}

impl Formulas {
    pub fn of(kernel: &Kernel, warp: usize, tail: usize) -> Self {
        let (mut exprs, mut sources) = (SecondaryMap::new(), SecondaryMap::with_default(DATA));
        let mut sizes = SecondaryMap::<Reg, usize>::new();
        let mut counters = FxHashSet::default();
        walk(&kernel.body, &mut |stmt| {
            counters.extend(stmt.counter().map(|counter| counter.var));
            let &Stmt::Let(reg, expr) = stmt else { return };
            exprs[reg] = Some((kernel.regs[reg], expr));
            sizes[reg] = expr.operands().iter().fold(1, |size, &operand| size + sizes[operand]).min(MAX_FORMULA);
            sources[reg] = match expr {
                _ if sizes[reg] == MAX_FORMULA => DATA,
                Expr::Thread => THREAD,
                Expr::Block => BLOCK,
                Expr::Get(var) if counters.contains(&var) => BLOCK,
                Expr::Get(_) | Expr::Fma(..) | Expr::Pair(..) => DATA,
                _ => expr.operands().iter().fold(0, |all, &operand| all | sources[operand]),
            };
        });
        Self { exprs, sources, threads: kernel.block_threads as usize, warp, tail }
    }

    /// The arrays that a loop's body writes in rows, and does not otherwise touch.
    pub fn rows(&self, kernel: &Kernel, body: &[Stmt], counter: Var, iterations: usize) -> Vec<Rows> {
        let (mut sites, mut excluded, mut has_barrier) = (BTreeMap::new(), FxHashSet::default(), false);
        // Between barriers, two warps could take turns to write one cell.
        walk(body, &mut |stmt| has_barrier |= matches!(stmt, Stmt::Barrier(Team::Block | Team::Grid)));
        self.find_sites(body, &[], &mut sites, &mut excluded);
        let is_wanted = |mem: &Mem| {
            !has_barrier && !excluded.contains(mem) && matches!(kernel.mems[*mem].space, Space::Global { .. })
        };
        let wanted = sites.iter().filter(|(mem, _)| is_wanted(mem));
        wanted.filter_map(|(&mem, sites)| self.recognise(kernel, mem, sites, counter, iterations)).collect()
    }

    /// Computes a sum of terms again, where the builder is.
    pub fn rebuild(&self, b: &mut Builder, terms: &Terms, ty: Ty) -> Reg {
        terms.iter().fold(b.int(ty, 0), |sum, (&reg, &weight)| {
            let term = self.repeat(b, reg);
            let term = b.cast(Cast::Signed, ty, term);
            let term = b.binary_imm(Binary::Mul, term, weight);
            b.binary(Binary::Add, sum, term)
        })
    }

    fn repeat(&self, b: &mut Builder, reg: Reg) -> Reg {
        match self.exprs[reg].expect("a term does not follow from data") {
            (_, Expr::Get(counter)) => b.get(counter),
            (ty, expr) => {
                let expr = expr.map(|operand| self.repeat(b, operand));
                b.pure(ty, expr)
            }
        }
    }

    fn find_sites<'k>(
        &self,
        stmts: &'k [Stmt],
        guards: &[Reg],
        sites: &mut BTreeMap<Mem, Vec<Site<'k>>>,
        excluded: &mut FxHashSet<Mem>,
    ) {
        for stmt in stmts {
            match stmt {
                Stmt::Store(address, _) => {
                    sites.entry(address.mem).or_default().push(Site { stmt, guards: guards.into() })
                }
                Stmt::If { condition, then, otherwise }
                    if otherwise.is_empty() && self.sources[*condition] == THREAD =>
                {
                    self.find_sites(then, &[guards, &[*condition]].concat(), sites, excluded)
                }
                _ => walk(std::slice::from_ref(stmt), &mut |inner| excluded.extend(inner.memories())),
            }
        }
    }

    /// The stores may be put off to the end of a chunk if they all move alike from iteration to iteration, no row runs
    /// into the next, each warp writes every new cell of its own rows exactly once, and the lanes of a partial warp
    /// have its first rows.
    fn recognise(&self, kernel: &Kernel, mem: Mem, sites: &[Site], counter: Var, iterations: usize) -> Option<Rows> {
        let (mut splits, mut index_ty) = (vec![], Ty::I32);
        for site in sites {
            let Stmt::Store(address, regs) = site.stmt else { return None };
            let mut split = Split { constant: address.offset, ..Split::default() };
            self.split(address.index, 1, counter, &mut split)?;
            splits.push((split, regs.len() as i64));
            index_ty = kernel.regs[address.index];
        }
        let (step, common) = (splits[0].0.step, splits[0].0.common.clone());
        let (length, written) = (step.unsigned_abs() as usize, splits.iter().map(|split| split.1).sum::<i64>());
        let agree = splits.iter().all(|(split, _)| split.step == step && split.common == common);
        // A warp must have room for two rows.
        if !agree || length == 0 || 2 * length > written as usize * self.warp {
            return None;
        }

        // For each store: the threads that do it, with the sums of their own terms.
        let tables: Vec<Vec<(usize, i64)>> =
            sites.iter().zip(&splits).map(|(site, (split, _))| self.table(&site.guards, &split.own)).collect();
        let (per_sector, mut cells, mut sectors) = ((SECTOR_BYTES / kernel.mems[mem].cell.bytes()) as i64, vec![], 0);
        for (table, (split, width)) in tables.iter().zip(&splits) {
            let firsts = table.iter().filter(|(thread, _)| *thread < self.warp).map(|(_, own)| own + split.constant);
            sectors += firsts.clone().map(|cell| cell.div_euclid(per_sector)).collect::<FxHashSet<_>>().len();
            cells.extend(firsts.flat_map(|first| first..first + width));
        }
        cells.sort_unstable();
        let (origin, pitch, count) = (*cells.first()?, cells.get(length)? - cells[0], cells.len() / length);
        if pitch < (length * iterations) as i64 {
            return None;
        }

        let (mut unwritten, mut writes) = (vec![true; self.threads / self.warp * count * length], vec![]);
        for (table, (split, width)) in tables.iter().zip(splits) {
            let least = table.iter().map(|(_, own)| *own).min()?;
            let first = Some(least + split.constant - origin).filter(|&first| first >= 0)?;
            for &(thread, own) in table {
                let row = ((own - least) / pitch + first / pitch) as usize;
                let column = ((own - least) % pitch + first % pitch) as usize;
                let is_live = row % count < count * self.tail / self.warp;
                let is_its_own = row / count == thread / self.warp && is_live == (thread % self.warp < self.tail);
                if !is_its_own || column + width as usize > length {
                    return None;
                }
                let cells = &mut unwritten[row * length + column..][..width as usize];
                cells.iter_mut().all(std::mem::take).then_some(())?;
            }
            writes.push(Write { own: split.own, least, row: first / pitch, column: first % pitch });
        }
        let direction = step.signum();
        let rows = Rows { mem, index_ty, common, origin, length, direction, count, pitch, writes, sectors };
        (!unwritten.contains(&true)).then_some(rows)
    }

    /// Adds a multiple of a register to `split`. Indices do not overflow, so casts between integers change nothing.
    fn split(&self, reg: Reg, weight: i64, counter: Var, split: &mut Split) -> Option<()> {
        let constant = |reg: Reg| match self.exprs[reg]? {
            (ty, Expr::Const(bits)) => Some(eval::signed(ty, bits)),
            _ => None,
        };
        let parts = match self.exprs[reg].filter(|_| self.sources[reg] & DATA == 0)?.1 {
            _ if let Some(value) = constant(reg) => {
                split.constant += weight.checked_mul(value)?;
                return Some(());
            }
            Expr::Get(var) if var == counter => {
                split.step += weight;
                return Some(());
            }
            Expr::Binary(Binary::Add, a, b) => vec![(a, 1), (b, 1)],
            Expr::Binary(Binary::Sub, a, b) => vec![(a, 1), (b, -1)],
            Expr::Unary(Unary::Neg, a) => vec![(a, -1)],
            Expr::Binary(Binary::Mul, a, b) if let Some(factor) = constant(b) => vec![(a, factor)],
            Expr::Binary(Binary::Shl, a, b) if let Some(shift) = constant(b) => vec![(a, 1 << shift)],
            Expr::Cast(Cast::Signed, a) if self.exprs[a]?.0 == Ty::I32 => vec![(a, 1)],
            _ => {
                let terms = match self.sources[reg] {
                    THREAD => &mut split.own,
                    BLOCK if !self.follows(reg, counter) => &mut split.common,
                    _ => return None,
                };
                *terms.entry(reg).or_default() += weight;
                return Some(());
            }
        };
        parts.into_iter().try_for_each(|(part, factor)| self.split(part, weight.checked_mul(factor)?, counter, split))
    }

    fn follows(&self, reg: Reg, counter: Var) -> bool {
        self.exprs[reg].is_some_and(|(_, expr)| {
            expr == Expr::Get(counter) || expr.operands().iter().any(|&operand| self.follows(operand, counter))
        })
    }

    fn table(&self, guards: &[Reg], own: &Terms) -> Vec<(usize, i64)> {
        let sum = |thread: usize| {
            own.iter().map(|(&reg, weight)| weight * eval::signed(self.ty(reg), self.value(reg, thread))).sum()
        };
        let active = (0..self.threads).filter(|&thread| guards.iter().all(|&guard| self.value(guard, thread) != 0));
        active.map(|thread| (thread, sum(thread))).collect()
    }

    fn ty(&self, reg: Reg) -> Ty {
        self.exprs[reg].expect("a term does not follow from data").0
    }

    /// Of a register that follows from the thread's number alone.
    fn value(&self, reg: Reg, thread: usize) -> u64 {
        let (ty, expr) = self.exprs[reg].expect("a term does not follow from data");
        let of = |operand: Reg| self.value(operand, thread);
        match expr {
            Expr::Const(bits) => bits,
            Expr::Thread => thread as u64,
            Expr::Unary(op, a) => eval::unary(op, ty, of(a)),
            Expr::Binary(op, a, b) => eval::binary(op, ty, of(a), of(b)),
            Expr::Compare(direction, a, b) => eval::compare(direction, self.ty(a), of(a), of(b)).into(),
            Expr::CompareUnsigned(direction, a, b) => direction.holds(of(a), of(b)).into(),
            Expr::Select(condition, a, b) => of(if of(condition) != 0 { a } else { b }),
            Expr::Cast(cast, a) => eval::cast(cast, self.ty(a), ty, of(a)),
            Expr::Block | Expr::Get(_) | Expr::Fma(..) | Expr::Pair(..) => unreachable!("{reg} has other sources"),
        }
    }
}
