//! Finds out whether a kernel may write an output over an input.

use frit_kernel::{Address, Kernel, Mem, Reg, Stmt, Team, walk};
use rustc_hash::FxHashMap;

/// Whether the output may lie where the input does, if need be with a barrier that this adds. The caller vouches that
/// no cell of the output is written twice, unless that is in a loop and `loops_repeat`.
pub fn allow_overwrite(kernel: &mut Kernel, input: Mem, output: Mem, loops_repeat: bool) -> bool {
    let mut checker = Checker { input, output, loops_repeat, path: vec![], lists: 0, unwritten: FxHashMap::default() };
    let is_copied =
        kernel.any(|stmt| matches!(stmt, Stmt::Copy(_) | Stmt::CopyTile(_)) && stmt.reads().contains(&input));
    if is_copied || kernel.mems[input].cell != kernel.mems[output].cell {
        return false;
    }
    checker.list(&kernel.body, false) && checker.unwritten.is_empty() || separate(kernel, input, output)
}

/// In a kernel of one block, a barrier can put all reads of the input before all writes of the output.
fn separate(kernel: &mut Kernel, input: Mem, output: Mem) -> bool {
    let touches = |stmt: &Stmt, mem: Mem| {
        let mut found = false;
        walk(std::slice::from_ref(stmt), &mut |inner| {
            found |= inner.memories().any(|other| other == mem);
        });
        found
    };
    let first_write = kernel.body.iter().position(|stmt| kernel.blocks == 1 && touches(stmt, output));
    let Some(position) = first_write.filter(|&first| !kernel.body[first..].iter().any(|stmt| touches(stmt, input)))
    else {
        return false;
    };
    kernel.body.insert(position, Stmt::Barrier(Team::Block));
    true
}

/// Checks that each thread reads only cells of the input that it later writes in the output.
struct Checker {
    input: Mem,
    output: Mem,
    loops_repeat: bool,
    /// The numbers of the statement lists round the present statement.
    path: Vec<u32>,
    lists: u32,
    /// The cells that have been read and not yet written, each with the lists that are round all of its reads.
    unwritten: FxHashMap<(Reg, i64), Vec<u32>>,
}

impl Checker {
    fn list(&mut self, stmts: &[Stmt], in_loop: bool) -> bool {
        self.lists += 1;
        self.path.push(self.lists);
        let is_safe = stmts.iter().all(|stmt| self.stmt(stmt, in_loop));
        self.path.pop();
        is_safe
    }

    fn stmt(&mut self, stmt: &Stmt, in_loop: bool) -> bool {
        let cells =
            |&Address { index, offset, .. }, count: usize| (0..count as i64).map(move |cell| (index, offset + cell));
        match stmt {
            Stmt::Load(regs, address) if address.mem == self.input => {
                for cell in cells(address, regs.len()) {
                    let round = self.unwritten.entry(cell).or_insert_with(|| self.path.clone());
                    round.retain(|list| self.path.contains(list));
                }
                true
            }
            Stmt::Store(address, regs) if address.mem == self.output => {
                // A write that is not round a read may be skipped by a thread that reads, and left to another.
                let here = self.path[self.path.len() - 1];
                let is_sure = |cell| self.unwritten.remove(&cell).is_none_or(|round| round.contains(&here));
                !(in_loop && self.loops_repeat) && cells(address, regs.len()).all(is_sure)
            }
            Stmt::Atomic(_, address, _) => address.mem != self.output,
            _ => stmt.children().all(|list| self.list(list, in_loop || matches!(stmt, Stmt::Loop { .. }))),
        }
    }
}
