//! Finds the bank conflicts in some code, by working out the addresses of its first warp in each loop's first iteration.

use std::rc::Rc;

use frit_kernel::{Address, Expr, Kernel, Reg, Space, Stmt, Target, Var, eval};
use rustc_hash::FxHashMap;

use crate::machine::banks;

/// For each address in shared memory that has a conflict: how many times its access is replayed. An address that depends
/// on data is taken to have none.
pub fn find(kernel: &Kernel, code: &[Stmt], target: &Target) -> FxHashMap<Address, usize> {
    let mut warp =
        Warp { kernel, target, known: Default::default(), vars: Default::default(), found: Default::default() };
    if target.shared_banks > 0 && kernel.shared_bytes() > 0 {
        warp.list(code, &mut vec![]);
    }
    warp.found
}

/// The bits of a register in each lane.
type Lanes = Rc<[u64]>;

/// A register is worked out only when an address needs it.
enum Known {
    Later(Expr),
    Same(Reg),
    Now(Option<Lanes>),
}

struct Warp<'a> {
    kernel: &'a Kernel,
    target: &'a Target,
    known: FxHashMap<Reg, Known>,
    /// What each variable was last set to.
    vars: FxHashMap<Var, Reg>,
    found: FxHashMap<Address, usize>,
}

impl Warp<'_> {
    /// The code runs in the lanes where each guard has its truth.
    fn list(&mut self, stmts: &[Stmt], guards: &mut Vec<(Reg, bool)>) {
        for stmt in stmts {
            match stmt {
                Stmt::Let(reg, Expr::Get(var)) => {
                    self.known.extend(self.vars.get(var).map(|&value| (*reg, Known::Same(value))));
                }
                &Stmt::Let(reg, expr) if !self.kernel.regs[reg].is_float() => {
                    self.known.insert(reg, Known::Later(expr));
                }
                &Stmt::Set(var, reg) => drop(self.vars.insert(var, reg)),
                Stmt::Load(regs, address) | Stmt::Store(address, regs) => self.access(*address, regs.len(), guards),
                Stmt::If { condition, then, otherwise } => {
                    for (arm, truth) in [(then, true), (otherwise, false)] {
                        guards.push((*condition, truth));
                        self.list(arm, guards);
                        guards.pop();
                    }
                }
                _ => stmt.children().for_each(|list| self.list(list, guards)),
            }
        }
    }

    fn access(&mut self, address: Address, cells: usize, guards: &[(Reg, bool)]) {
        let memory = self.kernel.mems[address.mem];
        let Space::Shared { offset } = memory.space else { return };
        let Some(indices) = self.lanes(address.index) else { return };
        let guards: Vec<_> = guards.iter().filter_map(|&(reg, truth)| Some((self.lanes(reg)?, truth))).collect();
        let byte = |(lane, &index): (usize, &u64)| {
            let cell = eval::signed(self.kernel.regs[address.index], index).wrapping_add(address.offset);
            let is_active = guards.iter().all(|(holds, truth)| (holds[lane] != 0) == *truth);
            let cell = usize::try_from(cell).ok().filter(|&cell| is_active && cell < memory.cells)?;
            Some(offset + cell * memory.cell.bytes())
        };
        let bytes: Vec<_> = indices.iter().enumerate().map(byte).collect();
        let replays = banks::replays(&bytes, cells * memory.cell.bytes(), self.target);
        self.found.extend((replays > 0).then_some((address, replays)));
    }

    fn lanes(&mut self, reg: Reg) -> Option<Lanes> {
        let lanes = match self.known.get(&reg)? {
            Known::Now(lanes) => return lanes.clone(),
            &Known::Later(expr) => self.compute(reg, expr),
            &Known::Same(other) => self.lanes(other),
        };
        self.known.insert(reg, Known::Now(lanes.clone()));
        lanes
    }

    fn compute(&mut self, reg: Reg, expr: Expr) -> Option<Lanes> {
        let operands: Vec<Lanes> = expr.operands().into_iter().map(|reg| self.lanes(reg)).collect::<Option<_>>()?;
        let types = &self.kernel.regs;
        let in_lane = |lane: usize| {
            let operand = |k: usize| operands[k][lane];
            Some(match expr {
                Expr::Const(bits) => bits,
                Expr::Thread => lane as u64,
                Expr::Block => 0,
                Expr::Unary(op, _) => eval::unary(op, types[reg], operand(0)),
                Expr::Binary(op, ..) => eval::binary(op, types[reg], operand(0), operand(1)),
                Expr::Compare(direction, a, _) => eval::compare(direction, types[a], operand(0), operand(1)).into(),
                Expr::CompareUnsigned(direction, ..) => direction.holds(operand(0), operand(1)).into(),
                Expr::Select(..) => operand(if operand(0) != 0 { 1 } else { 2 }),
                Expr::Cast(cast, a) => eval::cast(cast, types[a], types[reg], operand(0)),
                Expr::Fma(..) | Expr::Pair(..) | Expr::Get(_) => return None,
            })
        };
        (0..self.target.warp as usize).map(in_lane).collect()
    }
}

#[cfg(test)]
mod tests {
    use frit_kernel::{Binary, Builder, Cell, Memory};
    use frit_types::Direction;

    use super::*;

    /// Of a store down a column of a tile, by the first `lanes` lanes.
    fn replays(width: i64, lanes: i64) -> usize {
        let target = Target::nvidia(90);
        let mut b = Builder::new(&target);
        let mem = b.declare(Memory { space: Space::Shared { offset: 0 }, cell: Cell::I32, cells: 64 * 64 });
        let thread = b.thread();
        let first = b.binary_imm(Binary::Mul, thread, width);
        let (var, takes_part) = (b.var(first), b.compare_imm(Direction::Lt, thread, lanes));
        b.when(takes_part, |b| {
            let index = b.get(var);
            b.push(Stmt::Store(Address { mem, index, offset: 3 }, [thread].into_iter().collect()));
        });
        let kernel = b.finish();
        find(&kernel, &kernel.body, &target).values().sum()
    }

    #[test]
    fn a_column_conflicts_in_its_active_lanes_unless_rows_are_padded() {
        assert_eq!([replays(32, 32), replays(32, 8), replays(16, 32), replays(33, 32)], [31, 7, 15, 0]);
    }
}
