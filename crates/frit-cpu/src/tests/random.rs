//! Seeded random kernels. Their integers stay close to the lane's number and to the boundaries that guesses concern.
//!
//! A *crowded* kernel starts with more variables than there are registers, and its loops pass them round.

use frit_kernel::{Address, Atomic, Binary, Builder, Cast, Cell, Mem, Memory, Reg, Space, Stmt, Ty, Unary, Var};
use frit_types::Direction;
use smallvec::smallvec;

use super::{Case, Ready, at_each_width, cell_of, count_to, devices, for_instances, instance, store};
use crate::lanes::LANES;
use crate::machine::Isa;

const SEEDS: u64 = 600;
const CROWDED_SEEDS: u64 = 300;
const TYPES: [Ty; 7] = [Ty::I32, Ty::I32, Ty::I32, Ty::I64, Ty::I64, Ty::F32, Ty::F64];
const CONSTANTS: [i64; 20] =
    [0, 1, 2, 3, 4, 7, 8, 15, 16, 24, 29, 31, 32, 45, 63, -1, -5, -40, i32::MAX as i64 - 20, i64::MAX - 20];
/// How many values of each type every thread records.
const RECORDS: usize = 256;

struct Generator {
    state: u64,
    threads: usize,
    regs: Vec<Reg>,
    vars: Vec<(Var, Ty)>,
    mems: Vec<Mem>,
    records: Vec<Mem>,
    /// Whether blocks keep from writing where others look.
    is_race_free: bool,
}

impl Generator {
    fn below(&mut self, bound: usize) -> usize {
        self.state = self.state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (self.state >> 33) as usize % bound
    }

    fn one_of<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    fn constant(&mut self, b: &mut Builder, ty: Ty) -> Reg {
        let value = self.one_of(&CONSTANTS);
        if ty.is_float() { b.float(ty, value as f64) } else { b.int(ty, value) }
    }

    fn value(&mut self, b: &mut Builder, ty: Ty) -> Reg {
        let fits: Vec<Reg> = self.regs.iter().copied().filter(|&reg| b.ty(reg) == ty && b.is_visible(reg)).collect();
        if fits.is_empty() { self.constant(b, ty) } else { self.one_of(&fits) }
    }

    fn operand(&mut self, b: &mut Builder, ty: Ty) -> Reg {
        if self.below(3) == 0 { self.value(b, ty) } else { self.constant(b, ty) }
    }

    fn condition(&mut self, b: &mut Builder) -> Reg {
        let (ty, direction) = (self.one_of(&TYPES), self.one_of(Direction::ALL));
        let (x, y) = (self.value(b, ty), self.operand(b, ty));
        let is_signed = ty.is_float() || self.below(2) == 0;
        let (x, y) = if self.below(4) == 0 { (y, x) } else { (x, y) };
        let first = if is_signed { b.compare(direction, x, y) } else { b.compare_unsigned(direction, x, y) };
        match self.below(8) {
            0 => b.unary(Unary::Not, first),
            1 | 2 => {
                let (op, second) = (self.one_of(&[Binary::And, Binary::And, Binary::Or]), self.condition(b));
                b.binary(op, first, second)
            }
            3 => {
                let thread = b.thread();
                b.compare_imm(direction, thread, self.below(b.target.warp as usize) as i64)
            }
            _ => first,
        }
    }

    fn expression(&mut self, b: &mut Builder) -> Reg {
        use Binary::*;
        let ty = self.one_of(&TYPES);
        let (x, y) = (self.value(b, ty), self.operand(b, ty));
        match self.below(12) {
            0 => {
                let condition = self.condition(b);
                b.select(condition, x, y)
            }
            1 | 2 => {
                let to = self.one_of(&TYPES);
                b.cast(if to.is_float() { Cast::Signed } else { self.one_of(&[Cast::Signed, Cast::Unsigned]) }, to, x)
            }
            3..=5 if ty.is_float() => {
                let z = self.operand(b, ty);
                let [x, y, z] =
                    [x, y, z].map(|value| if self.below(4) == 0 { b.unary(Unary::Neg, value) } else { value });
                b.fma(x, y, z)
            }
            _ if ty.is_float() => b.binary(self.one_of(&[Add, Sub, Mul, Div, Min, Max]), x, y),
            3 => b.binary_imm(self.one_of(&[Shl, UShr, SShr]), x, self.one_of(&[1, 2, 3, 5, 6, 31])),
            4 => {
                b.binary_imm(self.one_of(&[UDiv, URem, UDiv, URem, Div, Rem]), x, self.one_of(&[3, 4, 24, 29, 32, 100]))
            }
            5 if self.below(4) == 0 => b.unary(self.one_of(&[Unary::Neg, Unary::Not]), x),
            6 => {
                let count = self.value(b, Ty::I32);
                let count = b.binary_imm(And, count, i64::from(ty.bits()) - 1);
                b.binary(self.one_of(&[Shl, UShr, SShr]), x, count)
            }
            7 if self.below(2) == 0 => {
                let divisor = b.binary_imm(Max, y, 1);
                b.binary(self.one_of(&[Div, Rem, UDiv, URem, UMulHi]), x, divisor)
            }
            _ => b.binary(self.one_of(&[Add, Add, Add, Sub, Sub, Mul, Min, Max, UMin, UMax, And, Or, Xor]), x, y),
        }
    }

    /// Makes an access, whose index is brought into bounds or else tested.
    fn access(&mut self, b: &mut Builder) {
        let (mem, ty) = (self.one_of(&self.mems.clone()), self.one_of(&[Ty::I32, Ty::I32, Ty::I64]));
        let (memory, raw, offset) = (b.memory(mem), self.value(b, ty), self.below(3) as i64);
        let (room, always) = (memory.cells as i64 - offset, b.pred(true));
        let (index, is_valid) = match self.below(4) {
            0 => (b.binary_imm(Binary::URem, raw, room), always),
            1 => (b.binary_imm(Binary::UMin, raw, room - 1), always),
            2 => {
                let raised = b.binary_imm(Binary::Max, raw, -offset);
                (b.binary_imm(Binary::Min, raised, room - 1), always)
            }
            _ => {
                let room = b.int(ty, room);
                (raw, b.compare_unsigned(Direction::Lt, raw, room))
            }
        };
        let (address, value) = (Address { mem, index, offset }, self.value(b, memory.cell.ty()));
        let has_atomics = memory.space != Space::Local && memory.cell.bytes() >= 4;
        let may_write = !self.is_race_free || !matches!(memory.space, Space::Global { .. });
        b.when(is_valid, |b| match if may_write { self.below(5) } else { 4 } {
            0 if has_atomics => b.push(Stmt::Atomic(Atomic::Add, address, [value].into_iter().collect())),
            0..=2 => b.push(Stmt::Store(address, smallvec![value])),
            _ => {
                let loaded = b.load(address, 1)[0];
                self.record(b, loaded);
            }
        });
    }

    fn record(&mut self, b: &mut Builder, value: Reg) {
        self.regs.push(value);
        let mem = *self.records.iter().find(|&&mem| b.memory(mem).cell.ty() == b.ty(value)).unwrap();
        let (index, offset) = (instance(b), (self.regs.len() % RECORDS * self.threads) as i64);
        b.push(Stmt::Store(Address { mem, index, offset }, smallvec![value]));
    }

    fn declare(&mut self, b: &mut Builder) {
        let initial = self.expression(b);
        self.regs.push(initial);
        self.vars.push((b.var(initial), b.ty(initial)));
    }

    /// Sets the variables of one type all at once, each from the old value of another.
    fn exchange_variables(&mut self, b: &mut Builder) {
        let ty = self.one_of(&TYPES);
        let vars: Vec<Var> = self.vars.iter().filter(|var| var.1 == ty).map(|var| var.0).collect();
        let (old, distance): (Vec<Reg>, _) = (vars.iter().map(|&var| b.get(var)).collect(), self.below(3));
        self.regs.extend(&old);
        for (index, &var) in vars.iter().enumerate() {
            let (source, operand) = (old[(index + distance) % old.len()], self.operand(b, ty));
            let new = if self.below(2) == 0 { source } else { b.binary(Binary::Sub, source, operand) };
            b.set(var, new);
        }
    }

    fn statements(&mut self, b: &mut Builder, depth: usize, crowd: usize) {
        let outer_vars = self.vars.len();
        (0..crowd >> (2 * depth)).for_each(|_| self.declare(b));
        for _ in 0..3 + self.below(24 >> depth) {
            match self.below(if depth < 3 { 16 } else { 13 }) {
                0..=5 => {
                    let value = self.expression(b);
                    self.record(b, value);
                }
                6 if crowd > 0 => self.exchange_variables(b),
                6..=8 => self.access(b),
                9 => {
                    let ty = self.one_of(&TYPES);
                    let initial = self.operand(b, ty);
                    self.vars.push((b.var(initial), ty));
                }
                10..=12 if self.vars.is_empty() => {}
                10..=12 => {
                    let (var, ty) = self.one_of(&self.vars.clone());
                    let (old, operand) = (b.get(var), self.operand(b, ty));
                    self.record(b, old);
                    let new = if self.below(3) == 0 { operand } else { b.binary(Binary::Add, old, operand) };
                    b.set(var, new);
                }
                13 | 14 => {
                    let condition = self.condition(b);
                    let [then, otherwise] = [true, self.below(2) == 0].map(|exists| {
                        b.open_branch();
                        if exists {
                            self.statements(b, depth + 1, crowd);
                        }
                        b.close()
                    });
                    b.push(Stmt::If { condition, then, otherwise });
                }
                _ => {
                    let iterations = self.operand(b, Ty::I32);
                    let iterations = b.binary_imm(Binary::URem, iterations, 5);
                    count_to(b, iterations, |b, iteration| {
                        self.regs.push(iteration);
                        self.statements(b, depth + 1, crowd);
                        b.push(Stmt::Poll);
                    });
                }
            }
        }
        for (var, _) in self.vars.split_off(outer_vars) {
            let last = b.get(var);
            self.record(b, last);
        }
    }
}

fn random_kernel(lanes: usize, seed: u64, crowd: usize, is_race_free: bool) -> Ready {
    let count: usize = [1, 5, 8, 64, 77, 99][seed as usize % 6];
    let threads = count.next_multiple_of(lanes);
    let mut g =
        Generator { state: seed, threads, regs: vec![], vars: vec![], mems: vec![], records: vec![], is_race_free };
    let mut case = Case::new(lanes);
    g.records = [Ty::I32, Ty::I64, Ty::F32, Ty::F64].map(|ty| case.output(cell_of(ty), RECORDS * threads)).into();
    g.mems = Cell::ALL.iter().map(|&cell| case.buffer(cell, (0..70).map(|i| i * 37 % 101))).collect();

    let b = &mut case.b;
    for space in [Space::Shared { offset: 32 }, Space::Local] {
        let (cell, cells) = (g.one_of(Cell::ALL), 35);
        let (mem, iterations) = (b.declare(Memory { space, cell, cells }), b.int(Ty::I32, cells as i64));
        count_to(b, iterations, |b, index| {
            let value = b.cast(Cast::Signed, cell.ty(), index);
            store(b, mem, index, value);
        });
        g.mems.push(mem);
    }
    for_instances(b, count, |b, i| {
        g.regs = vec![i, i, b.thread(), b.block(), b.cast(Cast::Signed, Ty::I64, i)];
        g.statements(b, 0, crowd);
    });
    case.finish(count)
}

#[test]
fn random_kernels_match_the_evaluator() {
    at_each_width(0..SEEDS).for_each(|(lanes, seed)| random_kernel(lanes, seed, 0, false).check());
}

#[test]
fn random_kernels_match_in_pairs() {
    (0..SEEDS).for_each(|seed| random_kernel(LANES, seed, 0, true).check_with_pairs());
}

/// The largest crowd makes a frame of several pages.
#[test]
fn crowded_kernels_match_the_evaluator() {
    for (lanes, seed) in at_each_width(0..CROWDED_SEEDS) {
        let crowd = if seed % 49 == 0 { 300 } else { [8, 16, 24, 40, 64][seed as usize % 5] };
        for (_, device) in devices(lanes).filter(|(machine, _)| machine.isa != Isa::Sse) {
            random_kernel(lanes, seed, crowd, false).check_on(device);
        }
    }
}
