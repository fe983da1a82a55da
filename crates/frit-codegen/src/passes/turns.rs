//! Has two warpgroups take turns on the tensor cores, so that each does its arithmetic while the other multiplies.
//!
//! In a loop that multiplies, works on the product and multiplies again, as attention does, a *turn* lasts from the late
//! matmuls of one iteration to the early ones of the next.

use frit_kernel::{Binary, Expr, Kernel, Mbarrier, Space, Stmt, Target, Team, Ty, walk};

use super::Draft;
use super::mbarriers::{Barriers, first_of_warp};
use super::pipeline::after_first_matmuls;
use crate::edit::define;

pub fn take_turns(Draft { kernel, .. }: &mut Draft, target: &Target) {
    let Some(warps) = target.tensor_cores.and_then(|units| units.warpgroup) else { return };
    if kernel.block_threads == 2 * warps as u32 * target.warp {
        let mut body = std::mem::take(&mut kernel.body);
        list(kernel, target, warps as u32, &mut body);
        kernel.body = body;
    }
}

/// Where a turn ends, and where the next begins. A warpgroup could not wait for its turn while the other waits for it at
/// a barrier.
fn places(stmt: &Stmt) -> Option<[usize; 2]> {
    let (Stmt::Loop { body, .. }, mut meets) = (stmt, false) else { return None };
    walk(std::slice::from_ref(stmt), &mut |stmt| meets |= matches!(stmt, Stmt::Barrier(Team::Block | Team::Grid)));
    let end = after_first_matmuls(body).filter(|_| !meets)?;
    let is_mma = |stmt: &Stmt| matches!(stmt, Stmt::Mma(_));
    let works_on_product = body[end..].iter().any(|stmt| matches!(stmt, Stmt::Let(_, Expr::Unary(..))));
    works_on_product.then(|| [end, body[end..].iter().position(is_mma).map_or(body.len(), |late| end + late)])
}

fn list(kernel: &mut Kernel, target: &Target, warps: u32, stmts: &mut Vec<Stmt>) {
    for mut stmt in std::mem::take(stmts) {
        stmt.children_mut().for_each(|inner| list(kernel, target, warps, inner));
        let offset = kernel.shared_bytes();
        let (Some([end, begin]), Stmt::Loop { body, .. }, true) =
            (places(&stmt), &mut stmt, offset + 16 <= target.shared_bytes)
        else {
            stmts.push(stmt);
            continue;
        };
        let barriers = Barriers::open(kernel, target, &[warps; 2], stmts);
        kernel.mems[barriers.mem].space = Space::Shared { offset };
        let operands = [Expr::Thread, Expr::Const((warps * target.warp).ilog2().into()), Expr::Const(1)];
        let [thread, bits, one] = operands.map(|expr| define(kernel, Ty::I32, expr, stmts));
        let own = define(kernel, Ty::I32, Expr::Binary(Binary::UShr, thread, bits), stmts);
        let own = first_of_warp(kernel, target, own, stmts);
        let other = define(kernel, Ty::I32, Expr::Binary(Binary::Xor, own, one), stmts);
        let (phase, pass) = (kernel.vars.push(Ty::I32), Stmt::Mbarrier(barriers.at(other, 0), Mbarrier::Signal));
        let wait = |parity| Stmt::Mbarrier(barriers.at(own, 0), Mbarrier::Wait { parity });
        // The first warpgroup's first turn is free.
        stmts.extend([wait(other), Stmt::Set(phase, own)]);

        let mut take = vec![];
        let parity = define(kernel, Ty::I32, Expr::Get(phase), &mut take);
        let next = define(kernel, Ty::I32, Expr::Binary(Binary::Xor, parity, one), &mut take);
        take.extend([wait(parity), Stmt::Set(phase, next)]);
        body.splice(begin..begin, take);
        body.insert(end, pass.clone());
        stmts.extend([stmt, pass]);
        barriers.close(stmts);
    }
}
