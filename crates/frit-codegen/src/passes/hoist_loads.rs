//! Hoists a thread's loads above the branches that would keep them apart, in a kernel without a loop of the program.
//!
//! The assembler starts loads early, but never moves one over a branch, and a division or a routine's slow path is one.
//! A thread that divides each of its elements would then wait for each load in turn.

use frit_kernel::{Binary, Expr, Kernel, Reg, Space, Stmt, Target, Unary};
use rustc_hash::FxHashSet;

use super::Draft;
use crate::machine;

/// The most values that are loaded together.
const MAX_VALUES: usize = 32;

pub fn hoist_loads(Draft { kernel, has_loop, .. }: &mut Draft, target: &Target) {
    if !*has_loop && machine::strategy(target).waits_for_loads {
        let mut body = std::mem::take(&mut kernel.body);
        list(kernel, &mut body);
        kernel.body = body;
    }
}

fn branches(kernel: &Kernel, stmt: &Stmt) -> bool {
    match stmt {
        Stmt::Let(to, Expr::Binary(Binary::Div, ..) | Expr::Unary(Unary::Sqrt, _)) => kernel.regs[*to].is_float(),
        _ => matches!(stmt, Stmt::If { .. }),
    }
}

fn list(kernel: &Kernel, stmts: &mut Vec<Stmt>) {
    // `held` starts at a branch. What needs nothing from it goes before it, if that is a load or integer arithmetic.
    let (mut held, mut later, mut values) = (vec![], FxHashSet::<Reg>::default(), 0);
    for mut stmt in std::mem::take(stmts) {
        stmt.children_mut().for_each(|inner| list(kernel, inner));
        let loaded = match &stmt {
            Stmt::Load(regs, address)
                if matches!(kernel.mems[address.mem].space, Space::Global { writable: false, .. }) =>
            {
                regs.len()
            }
            _ => 0,
        };
        let is_arithmetic =
            matches!(&stmt, Stmt::Let(to, expr) if !kernel.regs[*to].is_float() && !matches!(expr, Expr::Get(_)));
        if values + loaded > MAX_VALUES || matches!(stmt, Stmt::Loop { .. } | Stmt::Barrier(_) | Stmt::Mma(_)) {
            stmts.append(&mut held);
            (values, later) = (0, FxHashSet::default());
        }
        let is_free = (loaded > 0 || is_arithmetic) && !stmt.uses().iter().any(|reg| later.contains(reg));
        if is_free || held.is_empty() && !branches(kernel, &stmt) {
            values += if held.is_empty() { 0 } else { loaded };
            stmts.push(stmt);
        } else {
            later.extend(stmt.defines());
            held.push(stmt);
        }
    }
    stmts.append(&mut held);
}
