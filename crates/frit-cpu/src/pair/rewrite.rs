//! Rewrites a kernel so that each half of a warp is one of its blocks, with its own copy of shared memory.

use cranelift_entity::SecondaryMap;
use frit_kernel::{Binary, Cast, Expr, Kernel, Mem, Reg, Space, Stmt, Ty};
use frit_types::Direction;

/// The second half's shared memory starts at a multiple of this.
const CACHE_LINE: usize = 64;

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
    let own = writer.with_constant(Binary::Shl, number, 1);
    // An odd last block is the second half, beside its idle neighbour. A half beyond the arrays would have its masked
    // accesses on absent pages, which made a kernel 50 times as slow on Zen 5.
    let is_even = blocks.is_multiple_of(2);
    let first = if is_even { own } else { writer.with_constant(Binary::Min, own, (blocks - 2).into()) };
    let last_lane = writer.define(Ty::I32, Expr::Const((lanes - 1).into()));
    let halves = Halves {
        half,
        thread: Expr::Binary(Binary::And, lane, last_lane),
        block: Expr::Binary(Binary::Add, first, half),
        distances,
    };
    halves.rewrite(writer.kernel, &mut body);
    if is_even {
        writer.stmts.append(&mut body);
    } else {
        let block = writer.define(Ty::I32, halves.block);
        let condition = writer.define(Ty::Pred, Expr::CompareUnsigned(Direction::Ge, block, own));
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
