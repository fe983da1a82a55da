//! When two blocks share a warp, and what that makes of rows.

use frit_kernel::{Address, Atomic, Binary, Cell, Kernel, KernelId, Stmt, Ty};
use frit_runtime::Device;
use frit_types::Direction;
use smallvec::smallvec;

use super::shapes::{add_row, sum_rows};
use super::{Case, Ready, count_to, devices, instance, load, store};
use crate::code::{Compiler, Options};
use crate::lanes::LANES;
use crate::machine::{Isa, Machine};
use crate::pair;

/// The lanes that a kernel with much work gets on a processor with AVX-512.
fn chosen_lanes(ready: &Ready, threads: usize) -> usize {
    let compiler = Compiler::new(Machine { isa: Isa::Avx512, lanes: LANES }).unwrap();
    let kernel = Kernel { work: u64::MAX, ..ready.kernel.clone() };
    let options = Options { is_threaded: threads > 1, may_pair: pair::may_pay(&kernel, compiler.machine, threads) };
    compiler.function(&kernel, options).machine.lanes
}

/// A block copies a row, which is its own or else one that it is told. `limit` cuts the rows short.
fn copy_rows(cell: Cell, (rows, columns): (usize, usize), is_told: bool, limit: Option<usize>) -> Ready {
    let mut case = Case::new(LANES);
    let [x, out] = [1, 3].map(|step| case.buffer(cell, (0..(rows * columns) as u64).map(|i| i * step)));
    let picks = case.buffer(Cell::I32, (0..rows as u64).rev());
    let limits = case.buffer(Cell::I32, limit.map(|limit| limit as u64).into_iter().chain([columns as u64]));
    let b = &mut case.b;
    let (row, thread, zero) = (b.block(), b.thread(), b.int(Ty::I32, 0));
    let (source, limit) = (if is_told { load(b, picks, row) } else { row }, load(b, limits, zero));
    let iterations = b.int(Ty::I32, columns.div_ceil(LANES) as i64);
    count_to(b, iterations, |b, iteration| {
        let passed = b.binary_imm(Binary::Mul, iteration, LANES as i64);
        let column = b.binary(Binary::Add, passed, thread);
        let exists = b.compare(Direction::Lt, column, limit);
        b.when(exists, |b| {
            let [from, to] = [source, row].map(|row| {
                let start = b.binary_imm(Binary::Mul, row, columns as i64);
                b.binary(Binary::Add, start, column)
            });
            let value = load(b, x, from);
            store(b, out, to, value);
        });
    });
    case.finish(rows * LANES)
}

#[test]
fn rows_with_tails() {
    for &cell in Cell::ALL {
        for shape in [(2, 3), (3, 8), (4, 21), (5, 40)] {
            for (is_told, limit) in [(false, None), (false, Some(2)), (true, None)] {
                copy_rows(cell, shape, is_told, limit).check_with_pairs();
            }
        }
    }
}

#[test]
fn blocks_are_paired_where_their_accesses_stay_regular() {
    assert_eq!(chosen_lanes(&add_row(LANES, 64, 64, Cell::F32, Ty::I32), 2), 2 * LANES);
    assert_eq!(chosen_lanes(&sum_rows(LANES, 64, 64, Ty::F32), 2), 2 * LANES);
    assert_eq!(chosen_lanes(&copy_rows(Cell::F32, (64, 64), true, None), 2), LANES);
}

#[test]
fn pairs_leave_no_thread_idle() {
    assert_eq!(chosen_lanes(&sum_rows(LANES, 8, 64, Ty::F32), 4), 2 * LANES);
    assert_eq!(chosen_lanes(&sum_rows(LANES, 8, 64, Ty::F32), 8), LANES);
}

#[test]
fn blocks_that_skip_the_work_of_others_stay_single() {
    let mut case = Case::new(LANES);
    let (owners, out) = (case.buffer(Cell::I32, (0..100).map(|i| i % 4)), case.output(Cell::I32, 4 * LANES));
    let b = &mut case.b;
    let (block, i, iterations) = (b.block(), instance(b), b.int(Ty::I32, 100));
    count_to(b, iterations, |b, iteration| {
        let owner = load(b, owners, iteration);
        let is_own = b.compare(Direction::Eq, owner, block);
        b.when(is_own, |b| store(b, out, i, iteration));
    });
    let ready = case.finish(4 * LANES);
    ready.check_with_pairs();
    assert_eq!(chosen_lanes(&ready, 1), LANES);
}

#[test]
fn atomics_keep_their_order() {
    let mut case = Case::new(LANES);
    let (sums, i) = (case.output(Cell::I32, 640), instance(&mut case.b));
    case.b.push(Stmt::Atomic(Atomic::Add, Address { mem: sums, index: i, offset: 0 }, smallvec![i]));
    assert_eq!(chosen_lanes(&case.finish(640), 1), LANES);
}

#[test]
fn a_device_launches_an_odd_number_of_blocks_in_pairs() {
    let mut ready = sum_rows(LANES, 101, 64, Ty::F32);
    ready.kernel.work = u64::MAX;
    for (machine, device) in devices(LANES) {
        let module = device.load(std::slice::from_ref(&ready.kernel), &Default::default()).unwrap();
        let code = module.report(KernelId::from_u32(0)).code;
        assert_eq!(code.contains("16 lanes"), machine.isa == Isa::Avx512, "{code}");
        ready.check_on(device);
    }
}
