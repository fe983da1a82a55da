//! Small edits of a kernel that has been lowered.

use frit_kernel::{Binary, Cast, Expr, Kernel, Mem, Reg, Stmt, Ty};
use rustc_hash::FxHashMap;

pub fn define(kernel: &mut Kernel, ty: Ty, expr: Expr, stmts: &mut Vec<Stmt>) -> Reg {
    let reg = kernel.regs.push(ty);
    stmts.push(Stmt::Let(reg, expr));
    reg
}

/// Adds to each address in some memories the cell at which that memory now starts.
pub fn redirect(kernel: &mut Kernel, stmts: &mut Vec<Stmt>, starts: &FxHashMap<Mem, Reg>) {
    let mut moved = FxHashMap::default();
    for mut stmt in std::mem::take(stmts) {
        stmt.children_mut().for_each(|inner| redirect(kernel, inner, starts));
        for address in stmt.addresses_mut() {
            let Some(&start) = starts.get(&address.mem) else { continue };
            address.index = *moved.entry((start, address.index)).or_insert_with(|| {
                let ty = if kernel.regs[start] == Ty::I64 { Ty::I64 } else { kernel.regs[address.index] };
                let [start, index] = [start, address.index].map(|reg| widened(kernel, reg, ty, stmts));
                define(kernel, ty, Expr::Binary(Binary::Add, start, index), stmts)
            });
        }
        stmts.push(stmt);
    }
}

pub fn widened(kernel: &mut Kernel, reg: Reg, ty: Ty, stmts: &mut Vec<Stmt>) -> Reg {
    if kernel.regs[reg] == ty { reg } else { define(kernel, ty, Expr::Cast(Cast::Signed, reg), stmts) }
}
