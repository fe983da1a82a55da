//! Runs two blocks at once, as the halves of a warp that is twice as long.
//!
//! A plan fixes the order of sums, so it is made for one number of lanes on every processor. Longer vectors are filled
//! here instead, which changes no result. Blocks that run one thread for each element pair up into plain runs of cells.
//! Those that each take a row access two runs, and what was uniform has two values.

use cranelift_entity::SecondaryMap;
use frit_kernel::{Binary, Cast, Expr, Kernel, Mem, Reg, Space, Stmt, Ty};
use frit_types::Direction;

use crate::machine::{Isa, Machine};
use crate::vector::Function;

/// A kernel with less [`Kernel::work`] runs for about a microsecond, which repays no second try at compiling it.
const LEAST_WORK: u64 = 30_000;
/// The shared memory of two blocks must stay in a core's own cache. On Zen 5, the kernels of `bench/operations.py` with
/// 36 to 250 KiB run about 1.25 times as fast in pairs.
const MOST_SHARED_BYTES: usize = 256 << 10;
/// A pair is chosen if it costs at most this share of two single blocks. On Zen 5, searches, sorts and pads at 0.8 to
/// 0.9 run 1.2 to 1.6 times as fast in pairs, and a gather at 0.92 runs slower.
const MOST_COST: f64 = 0.9;
/// With no more overhead than this it is sure to, and single blocks are not tried.
const PLAIN_OVERHEAD: f64 = 0.2;
/// The second half's shared memory starts at a multiple of this.
const CACHE_LINE: usize = 64;

/// Blocks that meet at atomics would come in another order, and one that waits for a lock would hold up its owner.
pub fn can_pair(kernel: &Kernel) -> bool {
    let is_global = |mem: Mem| matches!(kernel.mems[mem].space, Space::Global { .. });
    let meets =
        |stmt: &Stmt| matches!(stmt, Stmt::Atomic(..) | Stmt::Exchange { .. }) && stmt.memories().any(is_global);
    kernel.blocks > 1 && !kernel.any(meets)
}

/// Whether pairs are worth trying for a kernel that `threads` share.
pub fn may_pay(kernel: &Kernel, machine: Machine, threads: usize) -> bool {
    let has_room = machine.isa == Isa::Avx512 && machine.isa.lanes().contains(&(2 * machine.lanes));
    // The blocks of the thread that gets most.
    let [alone, in_pairs] = [1, 2].map(|size| ((kernel.blocks as usize).div_ceil(size * threads) * size) as f64);
    let is_sized = kernel.work >= LEAST_WORK && kernel.shared_bytes() <= MOST_SHARED_BYTES;
    has_room && is_sized && in_pairs * MOST_COST <= alone && can_pair(kernel)
}

/// Chooses between a function for pairs and one for single blocks.
pub fn faster(paired: Function, single: impl FnOnce() -> Function) -> Function {
    let cost = paired.cost();
    if cost.overhead <= PLAIN_OVERHEAD * cost.total {
        return paired;
    }
    let single = single();
    if cost.total <= MOST_COST * 2.0 * single.cost().total { paired } else { single }
}

pub fn paired(kernel: &Kernel) -> Kernel {
    let (lanes, blocks) = (kernel.block_threads, kernel.blocks);
    let mut pair = Kernel { blocks: blocks.div_ceil(2), block_threads: 2 * lanes, ..kernel.clone() };
    let mut body = std::mem::take(&mut pair.body);

    let (shared_bytes, mut distances) = (kernel.shared_bytes().next_multiple_of(CACHE_LINE), SecondaryMap::new());
    for (mem, memory) in pair.mems.iter_mut().filter(|(_, memory)| matches!(memory.space, Space::Shared { .. })) {
        distances[mem] = shared_bytes / memory.cell.bytes();
        memory.cells += distances[mem];
    }

    let mut writer = Writer { kernel: &mut pair, stmts: vec![] };
    let [lane, number] = [Expr::Thread, Expr::Block].map(|expr| writer.define(Ty::I32, expr));
    let half = writer.with_constant(Binary::UShr, lane, lanes.ilog2().into());
    let first = writer.with_constant(Binary::Shl, number, 1);
    let last_lane = writer.define(Ty::I32, Expr::Const((lanes - 1).into()));
    let halves = Halves {
        half,
        thread: Expr::Binary(Binary::And, lane, last_lane),
        block: Expr::Binary(Binary::Add, first, half),
        distances,
    };
    halves.rewrite(writer.kernel, &mut body);
    if blocks.is_multiple_of(2) {
        writer.stmts.append(&mut body);
    } else {
        let [block, count] = [halves.block, Expr::Const(blocks.into())].map(|expr| writer.define(Ty::I32, expr));
        let condition = writer.define(Ty::Pred, Expr::CompareUnsigned(Direction::Lt, block, count));
        writer.stmts.push(Stmt::If { condition, then: body, otherwise: vec![] });
    }
    pair.body = writer.stmts;
    pair
}

struct Writer<'a> {
    kernel: &'a mut Kernel,
    stmts: Vec<Stmt>,
}

impl Writer<'_> {
    fn define(&mut self, ty: Ty, expr: Expr) -> Reg {
        let reg = self.kernel.regs.push(ty);
        self.stmts.push(Stmt::Let(reg, expr));
        reg
    }

    fn with_constant(&mut self, op: Binary, a: Reg, bits: u64) -> Reg {
        let ty = self.kernel.regs[a];
        let b = self.define(ty, Expr::Const(bits));
        self.define(ty, Expr::Binary(op, a, b))
    }
}

/// What each half takes for its own.
struct Halves {
    /// 0 or 1.
    half: Reg,
    thread: Expr,
    block: Expr,
    /// For a shared memory, the cells from the first half's copy to the second's.
    distances: SecondaryMap<Mem, usize>,
}

impl Halves {
    fn rewrite(&self, kernel: &mut Kernel, stmts: &mut Vec<Stmt>) {
        let mut writer = Writer { kernel, stmts: Vec::with_capacity(stmts.len()) };
        // The latest index that was moved, by how much, and what it became. Accesses in a row mostly share it.
        let mut latest = None;
        for mut stmt in stmts.drain(..) {
            match &mut stmt {
                Stmt::Let(_, expr @ Expr::Thread) => *expr = self.thread,
                Stmt::Let(_, expr @ Expr::Block) => *expr = self.block,
                _ => stmt.children_mut().for_each(|child| self.rewrite(writer.kernel, child)),
            }
            for address in stmt.addresses_mut().into_iter().filter(|address| self.distances[address.mem] > 0) {
                let key = (address.index, self.distances[address.mem]);
                let known = latest.filter(|&(moved, _)| moved == key).map(|(_, index)| index);
                address.index = known.unwrap_or_else(|| self.moved(&mut writer, key.0, key.1));
                latest = Some((key, address.index));
            }
            writer.stmts.push(stmt);
        }
        *stmts = writer.stmts;
    }

    fn moved(&self, writer: &mut Writer, index: Reg, distance: usize) -> Reg {
        let (ty, mut shift) =
            (writer.kernel.regs[index], writer.with_constant(Binary::Mul, self.half, distance as u64));
        if ty != Ty::I32 {
            shift = writer.define(ty, Expr::Cast(Cast::Signed, shift));
        }
        writer.define(ty, Expr::Binary(Binary::Add, index, shift))
    }
}
