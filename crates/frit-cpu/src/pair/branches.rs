//! Finds branches that a block takes as a whole, but that its neighbour may not take.
//!
//! In a loop, these are how a block skips work that is not its own. A pair would do the work of both halves, each under
//! a mask, which a count of instructions does not show.

use cranelift_entity::SecondaryMap;
use frit_kernel::{Expr, Kernel, Reg, Space, Stmt, Var};

/// What a value depends on, one bit each.
type Sources = u8;
const THREAD: Sources = 1;
const BLOCK: Sources = 2;
const DATA: Sources = 4;

pub fn part_blocks(kernel: &Kernel) -> bool {
    Survey { kernel, regs: SecondaryMap::with_capacity(kernel.regs.len()), vars: SecondaryMap::new() }
        .parts(&kernel.body, false)
}

/// One pass is enough for a hint, though it misses what comes round a loop.
struct Survey<'a> {
    kernel: &'a Kernel,
    regs: SecondaryMap<Reg, Sources>,
    vars: SecondaryMap<Var, Sources>,
}

impl Survey<'_> {
    fn parts(&mut self, stmts: &[Stmt], is_in_loop: bool) -> bool {
        stmts.iter().any(|stmt| {
            let used = stmt.uses().into_iter().fold(0, |sources, reg| sources | self.regs[reg]);
            let own = match *stmt {
                Stmt::Let(_, Expr::Thread) => THREAD,
                Stmt::Let(_, Expr::Block) => BLOCK,
                Stmt::Let(_, Expr::Get(var)) => self.vars[var],
                Stmt::Load(_, address) => match self.kernel.mems[address.mem].space {
                    Space::Global { .. } => DATA,
                    Space::Shared { .. } => DATA | BLOCK,
                    Space::Local => DATA | THREAD,
                },
                _ => 0,
            };
            stmt.defines().iter().for_each(|&reg| self.regs[reg] = used | own);
            match *stmt {
                Stmt::Set(var, _) => self.vars[var] |= used,
                Stmt::If { .. } if is_in_loop && used == BLOCK | DATA => return true,
                _ => {}
            }
            stmt.children().any(|child| self.parts(child, is_in_loop || matches!(stmt, Stmt::Loop { .. })))
        })
    }
}
