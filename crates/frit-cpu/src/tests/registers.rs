//! What the allocator keeps out of inner loops.

use frit_kernel::{Address, Binary, Builder, Cell, Reg, Ty, eval};

use super::{Case, Ready, count_to, instance, load, store};
use crate::lanes::LANES;
use crate::machine::{Isa, Machine};
use crate::{avx, emit};

const TERMS: usize = 20;

fn stack_accesses(isa: Isa, ready: &Ready) -> Vec<usize> {
    ready.check();
    avx::stack_accesses(&emit::function(&ready.kernel, Machine { isa, lanes: LANES }, false))
}

fn floats(count: usize) -> impl Iterator<Item = u64> {
    (0..count).map(|i| eval::from_float(Ty::F32, (i % 13) as f64))
}

/// A tile of a product, with a sum for each row and each vector of columns. `idle` values wait for the loop to end.
fn product(rows: usize, vectors: usize, idle: usize, column: fn(&mut Builder, Reg) -> Reg) -> Ready {
    let (mut case, columns) = (Case::new(LANES), vectors * LANES);
    let [left, right] = [rows, columns].map(|side| case.buffer(Cell::F32, floats(side * TERMS)));
    let outs: Vec<_> = (0..rows * vectors + idle).map(|_| case.buffer(Cell::F32, floats(LANES))).collect();
    let b = &mut case.b;
    let (i, iterations) = (instance(b), b.int(Ty::I32, TERMS as i64));
    let first: Vec<Reg> = outs.iter().map(|&out| load(b, out, i)).collect();
    let sums: Vec<_> = first.iter().map(|&value| b.var(value)).collect();
    count_to(b, iterations, |b, term| {
        let start = b.binary_imm(Binary::Mul, term, columns as i64);
        let index = b.binary(Binary::Add, start, i);
        let index = column(b, index);
        let mut read = |mem, index, offset: usize| b.load(Address { mem, index, offset: offset as i64 }, 1)[0];
        let ys: Vec<Reg> = (0..vectors).map(|vector| read(right, index, vector * LANES)).collect();
        let xs: Vec<Reg> = (0..rows).map(|row| read(left, term, row * TERMS)).collect();
        for (position, &sum) in sums[..rows * vectors].iter().enumerate() {
            let before = b.get(sum);
            let after = b.fma(xs[position / vectors], ys[position % vectors], before);
            b.set(sum, after);
        }
    });
    for (&out, &sum) in outs.iter().rev().zip(&sums) {
        let value = b.get(sum);
        store(b, out, i, value);
    }
    case.finish(LANES)
}

#[test]
fn twelve_sums_stay_in_registers() {
    for (rows, vectors) in [(12, 1), (6, 2), (4, 3)] {
        assert_eq!(stack_accesses(Isa::Avx2, &product(rows, vectors, 0, |_, index| index)), [0], "{rows} by {vectors}");
    }
}

#[test]
fn twice_as_many_do_with_avx512() {
    let ready = product(8, 3, 0, |_, index| index);
    assert_eq!(stack_accesses(Isa::Avx512, &ready), [0]);
    assert_ne!(stack_accesses(Isa::Avx2, &ready), [0]);
}

#[test]
fn values_that_pass_through_a_loop_wait_outside() {
    assert_eq!(stack_accesses(Isa::Avx2, &product(6, 2, 30, |_, index| index)), [0]);
}

#[test]
fn a_slow_path_spills_only_for_itself() {
    let clamped = product(6, 2, 0, |b, index| b.binary_imm(Binary::Min, index, 100));
    assert_eq!(stack_accesses(Isa::Avx2, &clamped), [0]);
}
