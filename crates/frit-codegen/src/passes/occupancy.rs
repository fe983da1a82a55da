//! Decides how many blocks of a kernel with matmuls a processor should have room for.
//!
//! One block's warps multiply and do their other work in step, so only a second block keeps both kinds of unit busy.
//! The assembler does not know that, and takes what registers it likes unless it is told.

use frit_kernel::{Expr, Kernel, Reg, Stmt, Target, walk};
use rustc_hash::FxHashSet;

use super::Draft;
use crate::machine::{occupancy, registers};

/// The shared memory that the driver keeps for each block.
const RESERVED_BYTES: usize = 1024;
/// Further blocks find both kinds of unit busy already.
const MOST: usize = 4;

pub fn choose_occupancy(Draft { kernel, .. }: &mut Draft, target: &Target) {
    let (mut constants, mut loops) = (FxHashSet::default(), vec![]);
    walk(&kernel.body, &mut |stmt| match stmt {
        Stmt::Let(reg, Expr::Const(_)) => _ = constants.insert(*reg),
        Stmt::Loop { body, .. } if body.iter().any(|stmt| matches!(stmt, Stmt::Mma(_))) => loops.push(body),
        _ => {}
    });
    let Some(live) = loops.into_iter().map(|body| pressure(kernel, body, &constants)).max() else { return };
    let by_registers = occupancy::blocks_by_registers(target, kernel.block_threads as usize, registers::for_code(live));
    let by_shared = occupancy::blocks_by_shared(target, kernel.shared_bytes() + RESERVED_BYTES);
    kernel.min_resident_blocks =
        by_registers.min(by_shared).min(MOST).min(kernel.blocks.div_ceil(target.processors) as usize) as u32;
}

/// The most words that are live at once in a loop's body.
fn pressure(kernel: &Kernel, body: &[Stmt], constants: &FxHashSet<Reg>) -> usize {
    let (mut stmts, mut inside) = (vec![], FxHashSet::<Reg>::default());
    walk(body, &mut |stmt| {
        inside.extend(stmt.defines());
        stmts.push(stmt);
    });
    let words = |reg: &Reg| kernel.regs[*reg].bits() as usize / 32;
    let mut live: FxHashSet<Reg> = stmts
        .iter()
        .flat_map(|stmt| stmt.uses())
        .filter(|reg| !inside.contains(reg) && !constants.contains(reg))
        .collect();
    // A carry is counted through the registers that are read from it at the start and written to it at the end.
    let (mut now, mut most) = (live.iter().map(words).sum::<usize>(), 0);
    for stmt in stmts.into_iter().rev() {
        now -= stmt.defines().iter().filter(|reg| live.remove(reg)).map(words).sum::<usize>();
        now +=
            stmt.uses().iter().filter(|&&reg| !constants.contains(&reg) && live.insert(reg)).map(words).sum::<usize>();
        most = most.max(now);
    }
    most
}
