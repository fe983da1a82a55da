//! Loads, stores and atomics in each space.

use frit_kernel::{Address, Atomic, Binary, Cast, Cell, Memory, Space, Stmt, Team, Ty, eval};

use crate::harness::{Shorthand, expect, kernel, noise};

/// Each thread takes 16 bytes from global through local and shared memory and back, in vectors of every width. It
/// reverses each vector that it loads, and the block reverses its threads.
fn check_vectors(cell: Cell) {
    const THREADS: usize = 64;
    let each = 16 / cell.bytes();
    let (cells, counts) = (THREADS * each, (0..=each.ilog2()).map(|power| 1 << power).collect::<Vec<usize>>());
    let kernel = kernel(1, THREADS as u32, |b| {
        let (input, output) = (b.input(0, cell, cells), b.output(1, cell, cells * counts.len()));
        let thread = b.thread();
        let own = b.binary_imm(Binary::Mul, thread, each as i64);
        let backwards = b.binary_imm(Binary::Mul, thread, -(each as i64));
        let (wide_own, zero) = (b.cast(Cast::Signed, Ty::I64, own), b.int(Ty::I32, 0));
        for (row, &count) in counts.iter().enumerate() {
            let local = b.declare(Memory { space: Space::Local, cell, cells: each });
            let shared = b.declare(Memory { space: Space::Shared { offset: row * THREADS * 16 }, cell, cells });
            let at = |mem, index, offset: usize| Address { mem, index, offset: offset as i64 };
            let hops = [
                (at(input, own, 0), at(local, zero, 0)),
                (at(local, zero, 0), at(shared, wide_own, 0)),
                (at(shared, backwards, cells - each), at(output, wide_own, row * cells)),
            ];
            for (from, to) in hops {
                for step in (0..each as i64).step_by(count) {
                    let mut values = b.load(Address { offset: from.offset + step, ..from }, count);
                    values.reverse();
                    b.push(Stmt::Store(Address { offset: to.offset + step, ..to }, values));
                }
                b.push(Stmt::Barrier(Team::Block));
            }
        }
    });
    let input: Vec<u64> = (0..cells).map(|i| noise(i) >> (64 - 8 * cell.bytes())).collect();
    expect(&kernel, &[&input], |i| input[(i % cells) ^ (cells - each) ^ (counts[i / cells] - 1)]);
}

#[test]
fn vectors_of_every_cell_and_width() {
    Cell::ALL.iter().copied().for_each(check_vectors);
}

#[test]
fn narrow_cells_are_zero_extended_and_truncated() {
    for (cell, count) in [(Cell::U8, 1), (Cell::U8, 2), (Cell::U8, 8), (Cell::U16, 1), (Cell::U16, 4)] {
        let cells = 32 * count;
        let kernel = kernel(1, 32, |b| {
            let (input, narrow) = (b.input(0, Cell::I32, cells), b.output(1, cell, cells));
            let (output, thread) = (b.output(2, Cell::I32, cells), b.thread());
            let index = b.binary_imm(Binary::Mul, thread, count as i64);
            let address = Address { mem: narrow, index, offset: 0 };
            let mut values: Vec<_> = (0..count as i64).map(|i| b.read(input, index, i)).collect();
            values[count / 2] = if count > 2 { b.int(Ty::I32, -2) } else { values[count / 2] };
            b.push(Stmt::Store(address, values.into()));
            b.push(Stmt::Barrier(Team::Block));
            for (i, value) in b.load(address, count).into_iter().enumerate() {
                b.write(output, index, i as i64, value);
            }
        });
        let input: Vec<u64> = (0..cells).map(noise).collect();
        let stored = |i: usize| if count > 2 && i % count == count / 2 { !1 } else { input[i] };
        expect(&kernel, &[&input], |i| stored(i) % (1 << (8 * cell.bytes())));
    }
}

#[test]
fn only_the_sum_of_index_and_offset_is_in_bounds() {
    let kernel = kernel(1, 32, |b| {
        let (input, output, thread) = (b.input(0, Cell::I64, 32), b.output(1, Cell::I64, 32), b.thread());
        let shared = b.declare(Memory { space: Space::Shared { offset: 0 }, cell: Cell::I64, cells: 32 });
        let (low, high) = (b.binary_imm(Binary::Add, thread, -(1 << 30)), b.binary_imm(Binary::Add, thread, 5));
        let wide = b.cast(Cast::Signed, Ty::I64, thread);
        let far = b.binary_imm(Binary::Add, wide, 1 << 40);
        let value = b.read(input, low, 1 << 30);
        b.write(shared, high, -5, value);
        b.push(Stmt::Barrier(Team::Block));
        let value = b.read(shared, low, 1 << 30);
        b.write(output, far, -(1 << 40), value);
    });
    expect(&kernel, &[&(0..32).map(noise).collect::<Vec<_>>()], noise);
}

#[test]
fn local_memory_is_private_and_takes_computed_indices() {
    let kernel = kernel(2, 64, |b| {
        let (output, id) = (b.output(0, Cell::I32, 128), b.id(64));
        let local = b.declare(Memory { space: Space::Local, cell: Cell::I32, cells: 64 });
        let zero = b.int(Ty::I32, 0);
        for cell in 0..64 {
            let value = b.binary_imm(Binary::Mul, id, cell);
            b.write(local, zero, cell, value);
        }
        let index = b.binary_imm(Binary::URem, id, 61);
        let value = b.read(local, index, 3);
        b.write(output, id, 0, value);
    });
    expect(&kernel, &[], |i| (i * (i % 61 + 3)) as u64);
}

#[test]
fn shared_memory_beyond_48_kilobytes() {
    let kernel = kernel(3, 1024, |b| {
        let (output, id, thread) = (b.output(0, Cell::I32, 3072), b.id(1024), b.thread());
        let shared = b.declare(Memory { space: Space::Shared { offset: 60 << 10 }, cell: Cell::I32, cells: 1024 });
        b.write(shared, thread, 0, id);
        b.push(Stmt::Barrier(Team::Block));
        let opposite = b.binary_imm(Binary::Xor, thread, 1023);
        let value = b.read(shared, opposite, 0);
        b.write(output, id, 0, value);
    });
    expect(&kernel, &[], |i| i as u64 ^ 1023);
}

/// Each block combines its values into a cell of shared memory, and then that into global memory.
#[test]
fn atomics() {
    const THREADS: usize = 192;
    for cell in [Cell::I32, Cell::I64, Cell::F32, Cell::F64] {
        let ty = cell.ty();
        let ops = if ty.is_float() { &[Atomic::Add] } else { Atomic::ALL };
        let identity = |op: Atomic| match op {
            Atomic::Min => (1 << (ty.bits() - 1)) - 1,
            Atomic::Max => 1 << (ty.bits() - 1),
            Atomic::UMin | Atomic::And => eval::truncate(ty, u64::MAX),
            _ => 0,
        };
        let kernel = kernel(3, 64, |b| {
            let (input, output) = (b.input(0, cell, THREADS), b.output(1, cell, 32 * ops.len()));
            let shared = b.declare(Memory { space: Space::Shared { offset: 0 }, cell, cells: 64 });
            let (id, thread) = (b.id(64), b.thread());
            let (value, lane) = (b.read(input, id, 0), b.binary_imm(Binary::And, thread, 31));
            for (row, &op) in ops.iter().enumerate() {
                let start = b.constant(ty, identity(op));
                b.write(shared, thread, 0, start);
                b.push(Stmt::Barrier(Team::Block));
                b.push(Stmt::Atomic(
                    op,
                    Address { mem: shared, index: lane, offset: 0 },
                    [value].into_iter().collect(),
                ));
                b.push(Stmt::Barrier(Team::Block));
                let partial = b.read(shared, thread, 0);
                b.push(Stmt::Atomic(
                    op,
                    Address { mem: output, index: lane, offset: 32 * row as i64 },
                    [partial].into_iter().collect(),
                ));
            }
        });
        // Small whole numbers add up exactly in any order.
        let value =
            |i| if ty.is_float() { eval::from_float(ty, (noise(i) % 99) as f64) } else { eval::truncate(ty, noise(i)) };
        let input: Vec<u64> = (0..THREADS).map(value).collect();
        let start: Vec<u64> = ops.iter().flat_map(|&op| [identity(op); 32]).collect();
        expect(&kernel, &[&input, &start], |i| {
            let op = Binary::from_name(ops[i / 32].name()).unwrap();
            input[i % 32..].iter().step_by(32).fold(start[i], |total, &value| eval::binary(op, ty, total, value))
        });
    }
}
