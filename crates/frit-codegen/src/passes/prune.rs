//! Dead code elimination. Removes what a kernel's results do not depend on: registers, variables, arrays, parameters,
//! and the unused cells of wide loads.

use cranelift_entity::{EntitySet, SecondaryMap};
use frit_kernel::{Expr, Mem, Memory, Reg, Space, Stmt, Var, walk};

use super::Draft;

pub fn prune_loops(draft: &mut Draft) {
    if draft.has_loop {
        prune(draft);
    }
}

pub fn prune(Draft { kernel, private, .. }: &mut Draft) {
    let mut live = Live::default();
    kernel.mems.keys().for_each(|mem| live.mems[mem] = true);
    private.iter().for_each(|&mem| live.mems[mem] = false);
    // Only a variable or an array can carry a need backwards round a loop.
    loop {
        live.grew = false;
        live.mark(&kernel.body);
        if !live.grew {
            break;
        }
    }
    live.sweep(&mut kernel.body);

    let mut used = EntitySet::new();
    walk(&kernel.body, &mut |stmt| {
        stmt.memories().for_each(|mem| _ = used.insert(mem));
    });
    for (_, memory) in kernel.mems.iter_mut().filter(|(mem, _)| !used.contains(*mem)) {
        *memory = Memory { space: Space::Local, cells: 0, ..*memory };
    }
}

#[derive(Default)]
struct Live {
    regs: SecondaryMap<Reg, bool>,
    vars: SecondaryMap<Var, bool>,
    mems: SecondaryMap<Mem, bool>,
    grew: bool,
}

impl Live {
    fn is_needed(&self, stmt: &Stmt) -> bool {
        match stmt {
            Stmt::Set(var, _) => self.vars[*var],
            Stmt::Check { .. } | Stmt::EndUnless(_) => true,
            _ if let Some(mem) = stmt.writes() => self.mems[mem],
            _ => stmt.defines().iter().any(|&reg| self.regs[reg]),
        }
    }

    /// Returns whether any of the statements is needed.
    fn mark(&mut self, stmts: &[Stmt]) -> bool {
        let mut any = false;
        for stmt in stmts.iter().rev() {
            let needed = match stmt {
                Stmt::If { then, otherwise, .. } => self.mark(then) | self.mark(otherwise),
                Stmt::Loop { head, condition, body, .. } => {
                    let in_body = self.mark(body);
                    self.regs[*condition] |= in_body;
                    let in_head = self.mark(head);
                    self.grew |= in_head && !self.regs[*condition];
                    in_body || in_head
                }
                _ => self.is_needed(stmt),
            };
            if needed {
                any = true;
                stmt.uses().into_iter().for_each(|reg| self.regs[reg] = true);
                if let Stmt::Let(_, Expr::Get(var)) = stmt {
                    self.grew |= !std::mem::replace(&mut self.vars[*var], true);
                }
                stmt.reads().into_iter().for_each(|mem| self.grew |= !std::mem::replace(&mut self.mems[mem], true));
            }
        }
        any
    }

    /// Returns whether anything but barriers is left.
    fn sweep(&self, stmts: &mut Vec<Stmt>) -> bool {
        stmts.retain_mut(|stmt| match stmt {
            Stmt::Barrier(_) | Stmt::Await(_) => true,
            Stmt::If { then: a, otherwise: b, .. } | Stmt::Loop { head: a, body: b, .. } => {
                self.sweep(a) | self.sweep(b)
            }
            Stmt::Load(regs, address) if regs.iter().any(|&reg| self.regs[reg]) => {
                while regs.len() > 1 {
                    let half = regs.len() / 2;
                    if !regs[half..].iter().any(|&reg| self.regs[reg]) {
                        regs.truncate(half);
                    } else if !regs[..half].iter().any(|&reg| self.regs[reg]) {
                        regs.drain(..half);
                        address.offset += half as i64;
                    } else {
                        break;
                    }
                }
                true
            }
            _ => self.is_needed(stmt),
        });
        stmts.iter().any(|stmt| !matches!(stmt, Stmt::Barrier(_) | Stmt::Await(_)))
    }
}
