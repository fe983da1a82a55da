//! Runs a kernel one statement at a time, and each statement one lane at a time. A stray access panics.

use cranelift_entity::SecondaryMap;
use frit_kernel::{Address, Exchange, Expr, Kernel, Mem, Reg, Space, Stmt, Var, eval};

use crate::lanes::{LaneSet, MAX_LANES};

pub fn run(kernel: &Kernel, buffers: &mut [Vec<u64>]) {
    for block in 0..kernel.blocks {
        let (regs, vars, scratch) = Default::default();
        Warp { kernel, buffers, block, regs, vars, scratch }
            .run(&kernel.body, LaneSet::all(kernel.block_threads as usize));
    }
}

struct Warp<'a> {
    kernel: &'a Kernel,
    buffers: &'a mut [Vec<u64>],
    block: u32,
    regs: SecondaryMap<Reg, [u64; MAX_LANES]>,
    vars: SecondaryMap<Var, [u64; MAX_LANES]>,
    scratch: SecondaryMap<Mem, [Vec<u64>; MAX_LANES]>,
}

impl Warp<'_> {
    fn run(&mut self, stmts: &[Stmt], active: LaneSet) {
        let holds = |this: &Self, reg: Reg, among: LaneSet| {
            LaneSet::from_fn(|lane| among.contains(lane) && this.regs[reg][lane] == 1)
        };
        for stmt in stmts {
            match stmt {
                Stmt::If { condition, then, otherwise } => {
                    let taken = holds(self, *condition, active);
                    self.run(then, taken);
                    self.run(otherwise, LaneSet(active.0 & !taken.0));
                }
                Stmt::Loop { head, condition, body, .. } => {
                    let mut looping = active;
                    while looping != LaneSet::EMPTY {
                        self.run(head, looping);
                        looping = holds(self, *condition, looping);
                        self.run(body, looping);
                    }
                }
                _ => active.iter().for_each(|lane| self.step(stmt, lane)),
            }
        }
    }

    fn step(&mut self, stmt: &Stmt, lane: usize) {
        match *stmt {
            Stmt::Let(to, expr) => self.regs[to][lane] = self.evaluate(to, expr, lane),
            Stmt::Set(var, value) => self.vars[var][lane] = self.regs[value][lane],
            Stmt::Load(ref regs, address) => {
                for (cell, &to) in regs.iter().enumerate() {
                    self.regs[to][lane] = *self.cell(address, cell, lane);
                }
            }
            Stmt::Store(address, ref regs) => {
                let mask = u64::MAX >> (64 - 8 * self.kernel.mems[address.mem].cell.bytes());
                for (cell, &value) in regs.iter().enumerate() {
                    *self.cell(address, cell, lane) = self.regs[value][lane] & mask;
                }
            }
            Stmt::Atomic(op, address, ref values) => {
                let (ty, value) = (self.kernel.regs[values[0]], self.regs[values[0]][lane]);
                let cell = self.cell(address, 0, lane);
                *cell = eval::binary(op.combiner(), ty, *cell, value);
            }
            Stmt::Exchange { to, how, address, value } => {
                let (old, value) = (*self.cell(address, 0, lane), self.regs[value][lane]);
                *self.cell(address, 0, lane) = match how {
                    Exchange::Combine(op) => eval::binary(op.combiner(), self.kernel.regs[to], old, value),
                    Exchange::IfEqual(expected) if self.regs[expected][lane] == old => value,
                    Exchange::IfEqual(_) => old,
                };
                self.regs[to][lane] = old;
            }
            Stmt::Shuffle { to, value, lane: source, width } => {
                let source = lane - lane % width as usize + self.regs[source][lane] as usize;
                self.regs[to][lane] = self.regs[value][source];
            }
            Stmt::Barrier(_) | Stmt::Poll | Stmt::If { .. } | Stmt::Loop { .. } => {}
            _ => panic!("these tests' kernels have no such statement"),
        }
    }

    fn evaluate(&self, to: Reg, expr: Expr, lane: usize) -> u64 {
        let (types, bits) = (&self.kernel.regs, |reg: Reg| self.regs[reg][lane]);
        match expr {
            Expr::Const(bits) => bits,
            Expr::Thread => lane as u64,
            Expr::Block => self.block.into(),
            Expr::Unary(op, a) => eval::unary(op, types[to], bits(a)),
            Expr::Binary(op, a, b) => eval::binary(op, types[to], bits(a), bits(b)),
            Expr::Compare(direction, a, b) => eval::compare(direction, types[a], bits(a), bits(b)).into(),
            Expr::CompareUnsigned(direction, a, b) => direction.holds(bits(a), bits(b)).into(),
            Expr::Fma(a, b, c) => eval::fma(types[to], bits(a), bits(b), bits(c)),
            Expr::Select(condition, a, b) => bits(if bits(condition) == 1 { a } else { b }),
            Expr::Cast(cast, a) => eval::cast(cast, types[a], types[to], bits(a)),
            Expr::Get(var) => self.vars[var][lane],
            Expr::Pair(factor, a, b) => eval::pair(factor, bits(a), bits(b)),
        }
    }

    fn cell(&mut self, Address { mem, index, offset }: Address, cell: usize, lane: usize) -> &mut u64 {
        let index = eval::signed(self.kernel.regs[index], self.regs[index][lane]) + offset + cell as i64;
        let memory = self.kernel.mems[mem];
        let cells = match memory.space {
            Space::Global { param, .. } => &mut self.buffers[param],
            Space::Shared { .. } => &mut self.scratch[mem][0],
            Space::Local => &mut self.scratch[mem][lane],
        };
        cells.resize(memory.cells, 0);
        &mut cells[index as usize]
    }
}
