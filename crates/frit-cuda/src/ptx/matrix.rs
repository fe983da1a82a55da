//! Tensor cores, and the copies that feed them.
//!
//! A warpgroup's matmul runs beside the code that follows it. The printer waits for it as late as the kernel IR's
//! meaning allows: before a use of its results, a barrier, a store or control flow.
//!
//! If a kernel has `wgmma` in several basic blocks, `ptxas` up to 13.0 may take the registers of a fragment for dead
//! after the `wgmma` that reads them, although a later iteration reads them again. So there each `wgmma` gets copies of
//! its own, which do die with it, unless its fragments do anyway.

use std::collections::{BTreeMap, BTreeSet};

use cranelift_entity::{EntitySet, SecondaryMap};
use frit_kernel::{
    self as kernel, Address, AsyncCopy, Binary, Expr, Kernel, Mbarrier, Mma, MmaType, Reg, Stmt, Team, Tile, Ty, Unary,
    walk,
};

use super::memory::vector;
use super::{Class, HOPPER, Operand, Printer, emit};

impl Printer<'_> {
    pub(super) fn start_copy(&mut self, AsyncCopy { to, from, cells, when, reads }: AsyncCopy) {
        let bytes = cells * self.kernel.mems[to.mem].cell.bytes();
        let (to, from, size) = (self.address(to), self.address(from), self.fresh(Class::B32));
        let (when, reads, cache) = (self.operand(when), self.operand(reads), if bytes == 16 { "cg" } else { "ca" });
        emit!(self, "selp.b32 {size}, {bytes}, 0, {reads}");
        emit!(self, "@{when} cp.async.{cache}.shared.global {to}, {from}, {bytes}, {size}");
    }

    pub(super) fn await_copies(&mut self, batches: u32) {
        emit!(self, "cp.async.commit_group");
        emit!(self, "cp.async.wait_group {batches}");
    }

    pub(super) fn load_matrices(&mut self, to: &[Reg], address: Address, transposed: bool) {
        let (address, order) = (self.address(address), if transposed { ".trans" } else { "" });
        let words: Vec<_> = to.iter().map(|&reg| self.define(reg)).collect();
        emit!(self, "ldmatrix.sync.aligned.m8n8.x{}{order}.shared.b16 {}, {address}", to.len(), braced(&words));
    }

    pub(super) fn mma(&mut self, mma: &Mma) {
        let Mma { mma_type, to, accumulators, steps } = mma;
        let totals: Vec<_> = to.iter().map(|&reg| self.regs[reg].unwrap_or_else(|| self.define(reg))).collect();
        let is_zero = |&sum: &Reg| matches!(self.operand(sum), Operand::Immediate(_, bits) if bits == 0);
        let from_zero = mma.is_wgmma() && accumulators.iter().all(is_zero);
        if !from_zero {
            totals
                .iter()
                .zip(accumulators)
                .for_each(|(&total, &sum)| self.copy(mma_type.accumulator(), total, self.operand(sum)));
        }
        let mut operands: Vec<_> =
            steps.iter().map(|step| step.each_ref().map(|operand| self.mma_operand(operand))).collect();
        if !mma.is_wgmma() {
            return operands.iter().for_each(|[left, right]| self.multiply_in_warp(*mma_type, &totals, left, right));
        }
        let may_last = |[left, _]: &[kernel::Operand; 2]| matches!(left, kernel::Operand::Fragment(regs) if regs.iter().any(|reg| !self.fleeting.contains(reg)));
        if self.copies_fragments && steps.iter().any(may_last) {
            self.pin_copies(operands.iter_mut().flat_map(|[left, _]| left));
        }
        emit!(self, "wgmma.fence.sync.aligned");
        let instruction = format!("wgmma.mma_async.sync.aligned.m64n{}k16.f32.{mma_type}.{mma_type}", 2 * to.len());
        for (number, ([left, right], step)) in operands.iter().zip(steps).enumerate() {
            let orders = step.iter().filter_map(|operand| match operand {
                kernel::Operand::Tile(tile) => Some(if tile.transposed { ", 1" } else { ", 0" }),
                kernel::Operand::Fragment(_) => None,
            });
            let (adds, orders) = (u8::from(number > 0 || !from_zero), orders.collect::<String>());
            emit!(self, "{instruction} {}, {}, {}, {adds}, 1, 1{orders}", braced(&totals), vector(left), vector(right));
        }
        emit!(self, "wgmma.commit_group.sync.aligned");
        self.unfinished.extend(to);
    }

    /// Has each warpgroup's matmul in a loop's body work in the variables that its results go to. The assembler would
    /// move them there and back in each iteration.
    pub(super) fn accumulate_in_place(&mut self, body: &[Stmt]) {
        let (mut homes, mut touched) = (BTreeMap::new(), SecondaryMap::<kernel::Var, u32>::new());
        for stmt in body.iter().rev() {
            walk(std::slice::from_ref(stmt), &mut |inner| {
                if let Stmt::Set(var, _) | Stmt::Let(_, Expr::Get(var)) = *inner {
                    touched[var] += 1;
                }
            });
            match stmt {
                Stmt::Set(var, value) => _ = homes.insert(value, *var),
                Stmt::Mma(mma) if mma.is_wgmma() => {
                    for (&reg, &var) in mma
                        .to
                        .iter()
                        .filter_map(|reg| Some((reg, homes.get(reg)?)))
                        .filter(|(_, var)| touched[**var] == 1)
                    {
                        self.regs[reg] = Some(self.var(var));
                    }
                }
                _ => {}
            }
        }
    }

    /// Replaces registers by copies that the assembler leaves where they are. It would see through a `mov`, and could
    /// hoist out of a loop what did not depend on the active lanes.
    fn pin_copies<'o>(&mut self, registers: impl Iterator<Item = &'o mut Operand>) {
        let lanes = self.fresh(Class::B32);
        emit!(self, "activemask.b32 {lanes}");
        for register in registers {
            let copy = self.fresh(Class::B32);
            emit!(self, "prmt.b32 {copy}, {register}, {lanes}, 0x3210");
            *register = copy;
        }
    }

    /// Waits for the warpgroup's matmuls, if a statement must not overtake them.
    pub(super) fn finish_matmuls_before(&mut self, stmt: Option<&Stmt>) {
        if !self.unfinished.is_empty() && !stmt.is_some_and(|stmt| self.may_overtake(stmt)) {
            emit!(self, "wgmma.wait_group.sync.aligned 0");
            self.unfinished.clear();
        }
    }

    fn may_overtake(&self, stmt: &Stmt) -> bool {
        let is_independent = match stmt {
            Stmt::Let(..)
            | Stmt::Set(..)
            | Stmt::Load(..)
            | Stmt::Copy(_)
            | Stmt::CopyTile(_)
            | Stmt::Mma(_)
            | Stmt::Check { .. } => true,
            // An arrival says that the thread has finished with some memory, unless it announces a copy.
            Stmt::Mbarrier(_, action) => *action != Mbarrier::Arrive { bytes: 0 },
            Stmt::If { then, otherwise, .. } => {
                let mut inner = then.iter().chain(otherwise);
                then.iter().any(|stmt| matches!(stmt, Stmt::CopyTile(_))) && inner.all(|stmt| self.may_overtake(stmt))
            }
            _ => false,
        };
        is_independent && !stmt.uses().iter().any(|reg| self.unfinished.contains(reg))
    }

    fn multiply_in_warp(&mut self, mma_type: MmaType, totals: &[Operand], left: &[Operand], right: &[Operand]) {
        // Before Hopper, a matmul of `f64` has only 8 rows.
        let parts = if mma_type == MmaType::F64 && self.sm < HOPPER { 2 } else { 1 };
        let (rows, depth, sum, right) = (16 / parts, mma_type.depth(), mma_type.accumulator(), braced(right));
        for (totals, left) in totals.chunks(totals.len() / parts).zip(left.chunks(left.len() / parts)) {
            let (totals, left, types) = (braced(totals), braced(left), format!("{sum}.{mma_type}.{mma_type}.{sum}"));
            emit!(self, "mma.sync.aligned.m{rows}n8k{depth}.row.col.{types} {totals}, {left}, {right}, {totals}");
        }
    }

    fn mma_operand(&mut self, operand: &kernel::Operand) -> Vec<Operand> {
        match operand {
            kernel::Operand::Fragment(regs) => regs.iter().map(|&reg| self.register(reg)).collect(),
            kernel::Operand::Tile(tile) => vec![self.descriptor(tile)],
        }
    }

    /// Its fields count 16 bytes: the start at bit 0, the distance between panels at 16, and that between runs of 8
    /// lines at 32. The top two bits name the swizzle.
    fn descriptor(&mut self, tile: &Tile) -> Operand {
        let ((base, bytes), low, descriptor) = (self.pointer(tile.address), self.fresh(Ty::I32), self.fresh(Ty::I64));
        let panel = if tile.transposed { tile.panel / 8 } else { 1 };
        let high = Operand::Immediate(Ty::I32, tile.width as u64 | u64::from(7 - tile.width.ilog2()) << 30);
        emit!(self, "bfe.u32 {low}, {base}, 4, 14");
        emit!(self, "add.s32 {low}, {low}, {}", bytes / 16 + ((panel as i64) << 16));
        emit!(self, "mov.b64 {descriptor}, {{{low}, {high}}}");
        descriptor
    }
}

/// How many basic blocks of the machine code hold a `wgmma`. The assembler gives divisions and roots a slow path.
pub(super) fn blocks_with_wgmma(stmts: &[Stmt]) -> usize {
    use Binary::{Div, Rem, UDiv, URem};
    let branches = |stmt: &Stmt| match stmt {
        Stmt::Let(_, expr) => matches!(expr, Expr::Binary(Div | Rem | UDiv | URem, ..) | Expr::Unary(Unary::Sqrt, _)),
        Stmt::Mbarrier(_, Mbarrier::Wait { .. }) => true,
        Stmt::If { .. } | Stmt::Loop { .. } | Stmt::Poll | Stmt::EndUnless(_) | Stmt::Barrier(Team::Grid) => true,
        _ => false,
    };
    let is_wgmma = |stmt: &Stmt| matches!(stmt, Stmt::Mma(mma) if mma.is_wgmma());
    let nested: usize = stmts.iter().flat_map(Stmt::children).map(|inner| blocks_with_wgmma(inner)).sum();
    nested + stmts.split(branches).filter(|block| block.iter().any(is_wgmma)).count()
}

/// The registers that follow from a matmul of the same iteration, and that only one statement reads.
pub(super) fn fleeting_fragments(kernel: &Kernel) -> BTreeSet<Reg> {
    fn visit(stmts: &[Stmt], regs: &mut EntitySet<Reg>, vars: &mut EntitySet<kernel::Var>, fleeting: &mut Vec<Reg>) {
        for stmt in stmts {
            let mut follows = stmt.uses().iter().any(|&reg| regs.contains(reg));
            match *stmt {
                Stmt::Loop { .. } => stmt
                    .children()
                    .for_each(|inner| visit(inner, &mut EntitySet::new(), &mut EntitySet::new(), fleeting)),
                Stmt::If { .. } => stmt.children().for_each(|inner| visit(inner, regs, vars, fleeting)),
                Stmt::Set(var, _) if follows => _ = vars.insert(var),
                Stmt::Let(_, Expr::Get(var)) => follows = vars.contains(var),
                Stmt::Mma(_) => {
                    fleeting.extend(stmt.uses().into_iter().filter(|&reg| regs.contains(reg)));
                    follows = true;
                }
                _ => {}
            }
            stmt.defines().iter().filter(|_| follows).for_each(|&reg| _ = regs.insert(reg));
        }
    }
    let (mut fleeting, mut uses) = (vec![], SecondaryMap::<Reg, u32>::new());
    if kernel.has_warpgroups() {
        visit(&kernel.body, &mut EntitySet::new(), &mut EntitySet::new(), &mut fleeting);
        walk(&kernel.body, &mut |stmt| stmt.uses().iter().for_each(|&reg| uses[reg] += 1));
    }
    fleeting.into_iter().filter(|&reg| uses[reg] == 1).collect()
}

fn braced(words: &[Operand]) -> String {
    if let [word] = words { format!("{{{word}}}") } else { vector(words) }
}
