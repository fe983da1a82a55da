//! The shapes of kernel that the planner emits.

use frit_kernel::{
    Address, Atomic, Binary, Builder, Cast, Cell, Exchange, KernelId, Memory, Reg, Space, Stmt, Team, Ty, eval,
};
use frit_runtime::Device;
use frit_types::Direction;
use smallvec::smallvec;

use super::{Case, Ready, WIDTHS, at_each_width, best_device, cell_of, count_to, for_instances, instance, load, store};
use crate::emit;
use crate::machine::{Isa, Machine};

fn ramp(ty: Ty, count: usize) -> impl Iterator<Item = u64> {
    (0..count as u64).map(move |i| if ty.is_float() { eval::from_float(ty, (i % 97) as f64) } else { i * 0x1_0301 + 1 })
}

pub fn add_row(lanes: usize, rows: usize, columns: usize, cell: Cell, index_type: Ty) -> Ready {
    let (mut case, count) = (Case::new(lanes), rows * columns);
    let [x, row, column] = [count, columns, rows].map(|cells| case.buffer(cell, ramp(cell.ty(), cells)));
    let out = case.output(cell, count);
    for_instances(&mut case.b, count, |b, i| {
        let i = b.cast(Cast::Signed, index_type, i);
        let [r, c] = [Binary::UDiv, Binary::URem].map(|op| b.binary_imm(op, i, columns as i64));
        let (x, row, column) = (load(b, x, i), load(b, row, c), load(b, column, r));
        let product = b.binary(Binary::Mul, x, column);
        let sum = b.binary(Binary::Add, product, row);
        store(b, out, i, sum);
    });
    case.finish(count)
}

/// The lanes of a block share a row, and clamp their index in its tail.
pub fn sum_rows(lanes: usize, rows: usize, columns: usize, ty: Ty) -> Ready {
    let mut case = Case::new(lanes);
    let (x, out) = (case.buffer(cell_of(ty), ramp(ty, rows * columns)), case.output(cell_of(ty), rows));
    let b = &mut case.b;
    let (row, thread, zero) = (b.block(), b.thread(), b.constant(ty, 0));
    let (sum, iterations) = (b.var(zero), b.int(Ty::I32, columns.div_ceil(lanes) as i64));
    count_to(b, iterations, |b, iteration| {
        let (start, passed) =
            (b.binary_imm(Binary::Mul, row, columns as i64), b.binary_imm(Binary::Mul, iteration, lanes as i64));
        let column = b.binary(Binary::Add, passed, thread);
        let (exists, clamped) = (
            b.compare_imm(Direction::Lt, column, columns as i64),
            b.binary_imm(Binary::Min, column, columns as i64 - 1),
        );
        let index = b.binary(Binary::Add, start, clamped);
        let (value, before) = (load(b, x, index), b.get(sum));
        let value = b.select(exists, value, zero);
        let after = b.binary(Binary::Add, before, value);
        b.set(sum, after);
    });
    let total = (0..lanes.ilog2()).rev().map(|log| 1 << log).fold(b.get(sum), |own, distance| {
        let partner = b.binary_imm(Binary::Xor, thread, distance);
        let other = b.shuffle(own, partner, lanes as u32);
        b.binary(Binary::Add, own, other)
    });
    let is_first = b.compare_imm(Direction::Eq, thread, 0);
    b.when(is_first, |b| store(b, out, row, total));
    case.finish(rows * lanes)
}

fn code(ready: &Ready) -> String {
    best_device(ready.kernel.block_threads as usize)
        .load(std::slice::from_ref(&ready.kernel), &Default::default())
        .unwrap()
        .report(KernelId::from_u32(0))
        .code
}

#[test]
fn broadcasts_with_tails() {
    for (lanes, &cell) in at_each_width(Cell::ALL) {
        for (rows, columns) in [(1, 1), (1, 5), (7, 3), (5, 4), (3, 32), (9, 37), (2, 100)] {
            add_row(lanes, rows, columns, cell, Ty::I32).check_with_pairs();
            add_row(lanes, rows, columns, cell, Ty::I64).check_with_pairs();
        }
    }
}

#[test]
fn row_sums() {
    for (lanes, ty) in at_each_width([Ty::I32, Ty::I64, Ty::F32, Ty::F64]) {
        for (rows, columns) in [(1, 3), (4, 8), (3, 45)] {
            sum_rows(lanes, rows, columns, ty).check_with_pairs();
        }
    }
}

#[test]
fn aligned_rows_need_no_slow_path() {
    for lanes in WIDTHS {
        let [aligned, ragged] = [3 * lanes, 101].map(|columns| code(&add_row(lanes, 5, columns, Cell::F32, Ty::I32)));
        assert!(!aligned.contains("cold") && !aligned.contains("<<"), "{aligned}");
        assert_eq!(aligned.matches(&format!("f32x{lanes} = load")).count(), 2, "{aligned}");
        assert!(ragged.contains("cold") && !ragged.contains("<<"), "{ragged}");
    }
}

#[test]
fn a_single_instance_is_scalar_code() {
    let single = code(&add_row(8, 1, 1, Cell::F32, Ty::I32));
    assert!(!single.contains("cold") && !single.contains("x8"), "{single}");
}

#[test]
fn inactive_lanes_do_not_follow_wild_indices() {
    for (lanes, (ty, wild)) in at_each_width([(Ty::I32, 0x7654_3210), (Ty::I64, 1 << 50)]) {
        let mut case = Case::new(lanes);
        let indices = case.buffer(cell_of(ty), (0..21).map(|i| if i % 3 == 0 { wild } else { 25 - i }));
        let (table, out) = (case.buffer(Cell::F64, ramp(Ty::F64, 21)), case.output(Cell::F64, 21));
        for_instances(&mut case.b, 21, |b, i| {
            let index = load(b, indices, i);
            let is_valid = b.compare_imm(Direction::Lt, index, 26);
            b.when(is_valid, |b| {
                let values = b.load(Address { mem: table, index, offset: -5 }, 1);
                b.push(Stmt::Store(Address { mem: out, index, offset: -5 }, values));
            });
        });
        case.finish(21).check_with_pairs();
    }
}

/// Lanes come in runs, whose cells are `step` apart, and the runs are `stride` apart.
#[test]
fn accesses_in_runs_and_strides() {
    let shapes = Cell::ALL.iter().flat_map(|&cell| [1, 2, 3, 4, 8, 16].map(|run| (cell, run)));
    for (lanes, (cell, run)) in at_each_width(shapes) {
        for active in [2, 5, lanes - 1, lanes] {
            let mut case = Case::new(lanes);
            let (x, thread) = (case.buffer(cell, ramp(cell.ty(), 900)), case.b.thread());
            let [own, before] = [Binary::URem, Binary::UDiv].map(|op| case.b.binary_imm(op, thread, run));
            for (step, stride) in (-1..4).flat_map(|step| [-9, -1, 0, 1, 2, 5, 17, 40].map(|stride| (step, stride))) {
                let (packed, spread, b) = (case.output(cell, lanes), case.output(cell, 900), &mut case.b);
                let (within, start) = (b.binary_imm(Binary::Mul, own, step), b.binary_imm(Binary::Mul, before, stride));
                let index = b.binary(Binary::Add, start, within);
                for_instances(b, active, |b, i| {
                    let value = b.load(Address { mem: x, index, offset: 201 }, 1)[0];
                    store(b, packed, i, value);
                    let value = load(b, x, i);
                    b.push(Stmt::Store(Address { mem: spread, index, offset: 201 }, smallvec![value]));
                });
            }
            case.finish(lanes).check_with_pairs();
        }
    }
}

/// Rows of a table are picked by loaded numbers, so an index jumps where a row ends, and is otherwise a run.
fn move_rows(lanes: usize, cell: Cell, (rows, columns): (usize, usize), index_type: Ty) -> Ready {
    let (mut case, count) = (Case::new(lanes), 11 * columns);
    let picks = case.buffer(Cell::I32, (0..11).map(|pick| pick * pick % (rows as u64 + 1)));
    let [table, stored, summed] = [(); 3].map(|()| case.buffer(cell, ramp(cell.ty(), rows * columns)));
    let [forwards, backwards] = [(); 2].map(|()| case.output(cell, count));
    for_instances(&mut case.b, count, |b, i| {
        let [pick, column] = [Binary::UDiv, Binary::URem].map(|op| b.binary_imm(op, i, columns as i64));
        let row = load(b, picks, pick);
        let exists = b.compare_imm(Direction::Lt, row, rows as i64);
        b.when(exists, |b| {
            let start = b.binary_imm(Binary::Mul, row, columns as i64);
            let [index, mirrored] = [Binary::Add, Binary::Sub].map(|op| {
                let index = b.binary(op, start, column);
                b.cast(Cast::Signed, index_type, index)
            });
            let last = b.load(Address { mem: table, index: mirrored, offset: columns as i64 - 1 }, 1)[0];
            let first = load(b, table, index);
            store(b, forwards, i, first);
            store(b, backwards, i, last);
            let own = b.cast(Cast::Signed, cell.ty(), i);
            store(b, stored, index, own);
            if cell.bytes() >= 4 {
                b.push(Stmt::Atomic(Atomic::Add, Address { mem: summed, index, offset: 0 }, smallvec![own]));
            }
        });
    });
    case.finish(count)
}

#[test]
fn rows_that_are_picked_at_run_time() {
    for (lanes, &cell) in at_each_width(Cell::ALL) {
        for shape in [(1, 1), (3, 1), (2, 3), (4, 4), (3, 8), (3, 9), (5, 13), (4, 29), (6, 40), (3, 100)] {
            move_rows(lanes, cell, shape, Ty::I32).check();
            move_rows(lanes, cell, shape, Ty::I64).check();
        }
    }
}

#[test]
fn long_rows_and_small_tables_need_no_gather() {
    let machine = Machine { isa: Isa::Avx512, lanes: 16 };
    let code = |shape| emit::function(&move_rows(16, Cell::F32, shape, Ty::I32).kernel, machine, false).to_string();
    let is_gather = |line: &str| line.contains("load") && line.contains("<<");
    for (shape, gathers) in [((6, 40), false), ((4, 4), false), ((30, 3), true)] {
        assert_eq!(code(shape).lines().any(is_gather), gathers, "{}", code(shape));
    }
}

/// Only some of these shifts and masks do what a load with signs does, or what a store does anyway.
#[test]
fn narrow_cells_with_and_without_signs() {
    for (lanes, cell) in at_each_width([Cell::U8, Cell::U16]) {
        let mut case = Case::new(lanes);
        let (x, i) = (case.buffer(cell, (0..64).map(|i| i * 0x1357)), instance(&mut case.b));
        let loaded = load(&mut case.b, x, i);
        let shifts = [(24, 24), (16, 16), (25, 25), (17, 17), (24, 16), (16, 24)].map(|(left, right)| {
            let raised = case.b.binary_imm(Binary::Shl, loaded, left);
            case.b.binary_imm(Binary::SShr, raised, right)
        });
        let tripled = case.b.binary_imm(Binary::Mul, loaded, 3);
        let masks = [0x7f, 0xff, 0x7fff, 0xffff].map(|mask| case.b.binary_imm(Binary::And, tripled, mask));
        store(&mut case.b, x, i, tripled);
        for value in shifts.into_iter().chain(masks) {
            for out in [Cell::U8, Cell::U16, Cell::I32].map(|cell| case.output(cell, 64)) {
                store(&mut case.b, out, i, value);
            }
        }
        case.finish(64).check_with_pairs();
    }
}

#[test]
fn accesses_of_several_cells() {
    for lanes in WIDTHS {
        let mut case = Case::new(lanes);
        let (x, out) = (case.buffer(Cell::U16, ramp(Ty::I32, 44)), case.output(Cell::U16, 44));
        for_instances(&mut case.b, 11, |b, i| {
            let index = b.binary_imm(Binary::Mul, i, 4);
            let reversed = b.load(Address { mem: x, index, offset: 0 }, 4).into_iter().rev().collect();
            b.push(Stmt::Store(Address { mem: out, index, offset: 0 }, reversed));
        });
        case.finish(11).check_with_pairs();
    }
}

#[test]
fn shuffles() {
    let sources: [fn(&mut Builder, Reg) -> Reg; 6] = [
        |b, thread| b.binary_imm(Binary::Xor, thread, 5),
        |b, thread| {
            let before = b.binary_imm(Binary::Sub, thread, 1);
            b.binary_imm(Binary::Max, before, 0)
        },
        |b, thread| b.binary_imm(Binary::Mul, thread, 3),
        |b, _| b.int(Ty::I32, 7),
        |b, _| b.block(),
        |b, thread| {
            let block = b.block();
            b.binary(Binary::Mul, thread, block)
        },
    ];
    for (lanes, &ty) in at_each_width(Ty::ALL) {
        let mut case = Case::new(lanes);
        let (x, i, thread) = (case.buffer(cell_of(ty), ramp(ty, 64)), instance(&mut case.b), case.b.thread());
        let mut value = load(&mut case.b, x, i);
        if ty == Ty::Pred {
            let residue = case.b.binary_imm(Binary::URem, value, 7);
            value = case.b.compare_imm(Direction::Lt, residue, 3);
        }
        for (source, width) in sources.iter().flat_map(|source| (0..=lanes.ilog2()).map(move |log| (source, 1 << log)))
        {
            let (out, b) = (case.output(cell_of(ty), 64), &mut case.b);
            let lane = source(b, thread);
            let lane = b.binary_imm(Binary::And, lane, width - 1);
            let shuffled = b.shuffle(value, lane, width as u32);
            store(b, out, i, shuffled);
        }
        case.finish(64).check_with_pairs();
    }
}

#[test]
fn each_thread_has_its_own_scratch_memory() {
    for lanes in WIDTHS {
        let (mut case, count) = (Case::new(lanes), 4000);
        let (x, out) = (case.buffer(Cell::I64, ramp(Ty::I64, count)), case.output(Cell::I64, count));
        let b = &mut case.b;
        let shared =
            b.declare(Memory { space: Space::Shared { offset: (1 << 20) - 128 }, cell: Cell::I64, cells: lanes });
        let local = b.declare(Memory { space: Space::Local, cell: Cell::I64, cells: 3 });
        let (i, thread) = (instance(b), b.thread());
        let (value, slot, partner) =
            (load(b, x, i), b.binary_imm(Binary::URem, i, 3), b.binary_imm(Binary::Xor, thread, 7));
        store(b, local, slot, value);
        let value = load(b, local, slot);
        store(b, shared, thread, value);
        b.push(Stmt::Barrier(Team::Block));
        let value = load(b, shared, partner);
        store(b, out, i, value);
        let mut ready = case.finish(count);
        ready.kernel.work = u64::MAX;
        ready.check_with_pairs();
    }
}

#[test]
fn atomics_lose_no_update() {
    let integers = Atomic::ALL.iter().flat_map(|&op| [(op, Ty::I32), (op, Ty::I64)]);
    for (lanes, (op, ty)) in at_each_width(integers.chain([(Atomic::Add, Ty::F32), (Atomic::Add, Ty::F64)])) {
        let (mut case, count) = (Case::new(lanes), 4001);
        let (x, bins) = (case.buffer(cell_of(ty), ramp(ty, count)), case.buffer(cell_of(ty), ramp(ty, 3)));
        for_instances(&mut case.b, count, |b, i| {
            let (value, index) = (load(b, x, i), b.binary_imm(Binary::URem, i, 3));
            // A kernel that is mostly atomics would stay on one thread.
            (0..200).for_each(|_| b.push(Stmt::Barrier(Team::Block)));
            b.push(Stmt::Atomic(op, Address { mem: bins, index, offset: 0 }, [value].into_iter().collect()));
        });
        let mut ready = case.finish(count);
        for work in [0, u64::MAX] {
            ready.kernel.work = work;
            assert_eq!(code(&ready).contains("atomic_"), work > 0);
            ready.check_with_pairs();
        }
    }
}

/// Lanes meet at a cell and blocks do not, so the outcome is the same on any number of threads.
#[test]
fn exchanges_give_what_the_cell_held() {
    let ops = Atomic::ALL.iter().copied().map(Some).chain([None]);
    for (lanes, (op, ty)) in at_each_width(ops.flat_map(|op| [(op, Ty::I32), (op, Ty::I64)])) {
        let (mut case, count) = (Case::new(lanes), 61);
        let [x, cells, out] = [(); 3].map(|()| case.buffer(cell_of(ty), ramp(ty, count)));
        for_instances(&mut case.b, count, |b, i| {
            let (own, index) = (load(b, x, i), b.binary_imm(Binary::And, i, -4));
            let value = b.binary_imm(Binary::Mul, own, -3);
            let how = op.map_or(Exchange::IfEqual(own), Exchange::Combine);
            let old = b.exchange(how, Address { mem: cells, index, offset: 0 }, value);
            store(b, out, i, old);
        });
        let mut ready = case.finish(count);
        for work in [0, u64::MAX] {
            ready.kernel.work = work;
            ready.check_with_pairs();
        }
    }
}
