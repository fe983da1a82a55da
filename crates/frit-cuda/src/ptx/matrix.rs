//! Matrix units, and the copies that feed them.
//!
//! A warp group's product runs beside the code that follows it. The printer waits for it as late as the kernel IR's
//! meaning allows: before a use of its results, a barrier, a store or control flow.

use frit_kernel::{self as kernel, Address, Factor, Multiply, Reg, Stmt, Tile, Transfer, Ty};

use super::memory::vector;
use super::{Class, HOPPER, Operand, Printer, emit};

impl Printer<'_> {
    pub(super) fn start_copy(&mut self, Transfer { to, from, cells, when, reads }: Transfer) {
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

    pub(super) fn multiply(&mut self, multiply: &Multiply) {
        let Multiply { factor, to, sums, steps } = multiply;
        let totals: Vec<_> = to.iter().map(|&reg| self.define(reg)).collect();
        let is_zero = |&sum: &Reg| matches!(self.operand(sum), Operand::Immediate(_, bits) if bits == 0);
        let from_zero = multiply.is_grouped() && sums.iter().all(is_zero);
        if !from_zero {
            totals.iter().zip(sums).for_each(|(&total, &sum)| self.copy(factor.sum(), total, self.operand(sum)));
        }
        let factors: Vec<_> = steps.iter().map(|step| step.each_ref().map(|operand| self.factor(operand))).collect();
        if !multiply.is_grouped() {
            return factors.iter().for_each(|[left, right]| self.multiply_in_warp(*factor, &totals, left, right));
        }
        emit!(self, "wgmma.fence.sync.aligned");
        let instruction = format!("wgmma.mma_async.sync.aligned.m64n{}k16.f32.{factor}.{factor}", 2 * to.len());
        for (number, ([left, right], step)) in factors.iter().zip(steps).enumerate() {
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

    /// Waits for the warp group's products, if a statement must not overtake them.
    pub(super) fn finish_products_before(&mut self, stmt: Option<&Stmt>) {
        let may_overtake = |stmt: &Stmt| {
            matches!(stmt, Stmt::Let(..) | Stmt::Load(..) | Stmt::Copy(_) | Stmt::Multiply(_) | Stmt::Check { .. })
                && !stmt.uses().iter().any(|reg| self.unfinished.contains(reg))
        };
        if !self.unfinished.is_empty() && !stmt.is_some_and(may_overtake) {
            emit!(self, "wgmma.wait_group.sync.aligned 0");
            self.unfinished.clear();
        }
    }

    fn multiply_in_warp(&mut self, factor: Factor, totals: &[Operand], left: &[Operand], right: &[Operand]) {
        // Before Hopper, a product of `f64` has only 8 rows.
        let parts = if factor == Factor::F64 && self.sm < HOPPER { 2 } else { 1 };
        let (rows, depth, sum, right) = (16 / parts, factor.depth(), factor.sum(), braced(right));
        for (totals, left) in totals.chunks(totals.len() / parts).zip(left.chunks(left.len() / parts)) {
            let (totals, left, types) = (braced(totals), braced(left), format!("{sum}.{factor}.{factor}.{sum}"));
            emit!(self, "mma.sync.aligned.m{rows}n8k{depth}.row.col.{types} {totals}, {left}, {right}, {totals}");
        }
    }

    fn factor(&mut self, operand: &kernel::Operand) -> Vec<Operand> {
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

fn braced(words: &[Operand]) -> String {
    if let [word] = words { format!("{{{word}}}") } else { vector(words) }
}
