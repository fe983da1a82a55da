//! Branches, loops, shuffles and barriers.

use frit_kernel::{Binary, Builder, Cast, Cell, Memory, Reg, Space, Stmt, Team, Ty};
use frit_types::Direction;

use crate::harness::{Shorthand, expect, kernel, noise};

/// Runs `value = step(value)` a number of times that may differ between threads.
fn iterate(b: &mut Builder, iterations: Reg, start: Reg, step: impl FnOnce(&mut Builder, Reg) -> Reg) -> Reg {
    let (left, value) = (b.var(iterations), b.var(start));
    let head = |b: &mut Builder| {
        let before = b.get(left);
        let after = b.binary_imm(Binary::Sub, before, 1);
        b.set(left, after);
        b.compare_imm(Direction::Gt, before, 0)
    };
    b.repeat(head, |b| {
        let before = b.get(value);
        let after = step(b, before);
        b.set(value, after);
    });
    b.get(value)
}

#[test]
fn threads_leave_nested_loops_and_take_branches_on_their_own() {
    let kernel = kernel(3, 64, |b| {
        let (output, id) = (b.output(0, Cell::I32, 192), b.id(64));
        let (outer, inner) = (b.binary_imm(Binary::URem, id, 7), b.binary_imm(Binary::URem, id, 5));
        let result = iterate(b, outer, id, |b, value| {
            iterate(b, inner, value, |b, value| {
                let (next, parity) = (b.var(value), b.binary_imm(Binary::And, value, 1));
                let condition = b.compare_imm(Direction::Eq, parity, 0);
                let [then, otherwise] = [(Binary::UShr, 1, 0), (Binary::Mul, 3, 1)].map(|(op, by, plus)| {
                    b.open_branch();
                    let scaled = b.binary_imm(op, value, by);
                    let moved = b.binary_imm(Binary::Add, scaled, plus);
                    b.set(next, moved);
                    b.close()
                });
                b.push(Stmt::If { condition, then, otherwise });
                b.get(next)
            })
        });
        b.write(output, id, 0, result);
    });
    expect(&kernel, &[], |i| (0..i % 7 * (i % 5)).fold(i as u64, |x, _| if x % 2 == 0 { x / 2 } else { 3 * x + 1 }));
}

const WIDTHS: [u32; 6] = [1, 2, 4, 8, 16, 32];

/// Each team of lanes rotates its values by one lane on each iteration of a loop. Its `iterations` are given by its
/// number.
fn check_rotation(ty: Ty, iterations: (i64, i64), rotate: impl Fn(&mut Builder, Reg, Reg, u32) -> Reg) {
    let (least, spread) = iterations;
    let kernel = kernel(1, 64, |b| {
        let (input, output) = (b.input(0, Cell::I64, 64), b.output(1, Cell::I64, 64 * WIDTHS.len()));
        let (thread, integer) = (b.thread(), if ty.bits() == 64 { Ty::I64 } else { Ty::I32 });
        let bits = b.read(input, thread, 0);
        let bits = b.cast(Cast::Signed, integer, bits);
        let start = if ty == Ty::Pred { b.compare_imm(Direction::Ne, bits, 0) } else { b.cast(Cast::Bits, ty, bits) };
        for (row, width) in WIDTHS.into_iter().enumerate() {
            let team = b.binary_imm(Binary::UDiv, thread, width.into());
            let iterations = b.binary_imm(Binary::URem, team, spread);
            let iterations = b.binary_imm(Binary::Add, iterations, least);
            let next = b.binary_imm(Binary::Add, thread, 1);
            let lane = b.binary_imm(Binary::URem, next, width.into());
            let end = iterate(b, iterations, start, |b, value| rotate(b, value, lane, width));
            let [one, zero] = [1, 0].map(|bit| b.int(integer, bit));
            let bits = if ty == Ty::Pred { b.select(end, one, zero) } else { b.cast(Cast::Bits, integer, end) };
            let bits = b.cast(Cast::Unsigned, Ty::I64, bits);
            b.write(output, thread, 64 * row as i64, bits);
        }
    });
    let input: Vec<u64> = (0..64).map(|i| noise(i) >> (64 - ty.bits())).collect();
    expect(&kernel, &[&input], |i| {
        let (width, thread) = (WIDTHS[i / 64] as usize, i % 64);
        let team = thread / width;
        input[team * width + (thread + least as usize + team % spread as usize) % width]
    });
}

const TOGETHER: (i64, i64) = (3, 1);
const APART: (i64, i64) = (0, 5);

#[test]
fn shuffles_of_every_type() {
    for &ty in Ty::ALL {
        for iterations in [TOGETHER, APART] {
            check_rotation(ty, iterations, |b, value, lane, width| b.shuffle(value, lane, width));
        }
    }
}

#[test]
fn barriers_of_lanes() {
    for iterations in [TOGETHER, APART] {
        check_rotation(Ty::I32, iterations, |b, value, lane, width| {
            let space = Space::Shared { offset: 256 * width.ilog2() as usize };
            let (shared, thread) = (b.declare(Memory { space, cell: Cell::I32, cells: 64 }), b.thread());
            let first = b.binary_imm(Binary::And, thread, -i64::from(width));
            let neighbour = b.binary(Binary::Add, first, lane);
            b.write(shared, thread, 0, value);
            b.push(Stmt::Barrier(Team::Lanes(width)));
            let value = b.read(shared, neighbour, 0);
            b.push(Stmt::Barrier(Team::Lanes(width)));
            value
        });
    }
}

/// On each iteration every thread passes its value, plus one, through global memory to a distant member of its team.
/// Each cell is read again and again by one thread, so a stale cache would show.
fn check_exchange(team: Team, blocks: u32, threads: u32) {
    const ITERATIONS: usize = 51;
    let all = (blocks * threads) as usize;
    let size = if team == Team::Grid { all } else { threads as usize };
    let distance = size / 3 + 1;
    let kernel = kernel(blocks, threads, |b| {
        let (scratch, output, id) = (b.output(0, Cell::I32, all), b.output(1, Cell::I32, all), b.id(threads));
        let (rank, moved) =
            (b.binary_imm(Binary::URem, id, size as i64), b.binary_imm(Binary::Add, id, distance as i64));
        let (first, moved) = (b.binary(Binary::Sub, id, rank), b.binary_imm(Binary::URem, moved, size as i64));
        let (source, iterations) = (b.binary(Binary::Add, first, moved), b.int(Ty::I32, ITERATIONS as i64));
        let result = iterate(b, iterations, id, |b, value| {
            b.write(scratch, id, 0, value);
            b.push(Stmt::Barrier(team));
            let value = b.read(scratch, source, 0);
            b.push(Stmt::Barrier(team));
            b.binary_imm(Binary::Add, value, 1)
        });
        b.write(output, id, 0, result);
        // An odd number of barriers leaves the next launch to start in the other phase.
        b.push(Stmt::Barrier(team));
    });
    expect(&kernel, &[], |i| (i / size * size + (i + ITERATIONS * distance) % size + ITERATIONS) as u64);
}

#[test]
fn block_barriers() {
    check_exchange(Team::Block, 5, 96);
    check_exchange(Team::Block, 2, 1024);
}

#[test]
fn grid_barriers() {
    for (blocks, threads) in [(1, 64), (2, 32), (40, 1024), (300, 64)] {
        check_exchange(Team::Grid, blocks, threads);
    }
}
