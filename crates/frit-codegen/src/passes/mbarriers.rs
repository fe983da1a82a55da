//! Gives the copies of [boxes](frit_kernel::TileCopy) their barriers.
//!
//! The last warp is the *producer*, which starts them all. A set of barriers lives only as long as the
//! loop or the copies that it serves, so each use starts at phase 0.

use frit_kernel::{
    Address, Binary, Cell, Expr, Kernel, Mbarrier, Mem, Memory, Reg, Space, Stmt, Target, Team, TileCopy, Ty, walk,
};
use frit_types::Direction;

use super::Draft;
use crate::edit::define;

pub struct Barriers {
    pub mem: Mem,
    count: usize,
    zero: Reg,
    is_producer: Reg,
}

impl Barriers {
    /// With so many arrivals each. The block meets first, and they may be used once it has met again.
    pub fn open(kernel: &mut Kernel, target: &Target, arrivals: &[u32], out: &mut Vec<Stmt>) -> Self {
        let count = arrivals.len();
        let mem = kernel.mems.push(Memory { space: Space::Shared { offset: 0 }, cell: Cell::I64, cells: count });
        let operands = [Expr::Const(0), Expr::Thread, Expr::Const((kernel.block_threads - target.warp).into())];
        let [zero, thread, producer] = operands.map(|expr| define(kernel, Ty::I32, expr, out));
        let first = first_of_warp(kernel, target, thread, out);
        let is_producer = define(kernel, Ty::Pred, Expr::Compare(Direction::Eq, first, producer), out);
        let this = Self { mem, count, zero, is_producer };
        let inits = arrivals
            .iter()
            .enumerate()
            .map(|(k, &arrivals)| Stmt::Mbarrier(this.fixed(k), Mbarrier::Init { arrivals }));
        out.extend([this.by_producer(inits.collect()), Stmt::Barrier(Team::Block)]);
        this
    }

    pub fn close(&self, out: &mut Vec<Stmt>) {
        let all = (0..self.count).map(|k| Stmt::Mbarrier(self.fixed(k), Mbarrier::Invalidate));
        out.extend([Stmt::Barrier(Team::Block), self.by_producer(all.collect())]);
    }

    pub fn at(&self, index: Reg, offset: usize) -> Address {
        Address { mem: self.mem, index, offset: offset as i64 }
    }

    pub fn fixed(&self, number: usize) -> Address {
        self.at(self.zero, number)
    }

    pub fn by_producer(&self, then: Vec<Stmt>) -> Stmt {
        Stmt::If { condition: self.is_producer, then, otherwise: vec![] }
    }

    pub fn by_producer_if(&self, kernel: &mut Kernel, holds: Reg, then: Vec<Stmt>, out: &mut Vec<Stmt>) {
        let condition = define(kernel, Ty::Pred, Expr::Binary(Binary::And, self.is_producer, holds), out);
        out.push(Stmt::If { condition, then, otherwise: vec![] });
    }
}

/// What the first lane has, which the assembler then knows to be uniform.
pub fn first_of_warp(kernel: &mut Kernel, target: &Target, value: Reg, out: &mut Vec<Stmt>) -> Reg {
    let (lane, to) = (define(kernel, Ty::I32, Expr::Const(0), out), kernel.regs.push(Ty::I32));
    out.push(Stmt::Shuffle { to, value, lane, width: target.warp });
    to
}

/// Announces the bytes of some copies to a barrier, and starts them.
pub fn start(copies: Vec<TileCopy>, barrier: Address) -> impl Iterator<Item = Stmt> {
    let bytes = copies.iter().map(|copy| copy.from.box_bytes() as u32).sum();
    let copies =
        copies.into_iter().map(move |copy| Stmt::CopyTile(Box::new(TileCopy { barrier: Some(barrier), ..copy })));
    [Stmt::Mbarrier(barrier, Mbarrier::Arrive { bytes })].into_iter().chain(copies)
}

/// For the copies that software pipelining has left.
pub fn place_mbarriers(Draft { kernel, pipelined, .. }: &mut Draft, target: &Target) {
    let mut body = std::mem::take(&mut kernel.body);
    list(kernel, target, &mut body, pipelined);
    kernel.body = body;
}

fn list(kernel: &mut Kernel, target: &Target, stmts: &mut Vec<Stmt>, synchronised: &mut Vec<Mem>) {
    let (mut copies, mut started) = (Vec::<TileCopy>::new(), Vec::<(Barriers, Vec<Mem>)>::new());
    let finish = |barriers: Barriers, out: &mut Vec<Stmt>| {
        out.push(Stmt::Mbarrier(barriers.fixed(0), Mbarrier::Wait { parity: barriers.zero }));
        barriers.close(out);
    };
    for mut stmt in std::mem::take(stmts) {
        stmt.children_mut().for_each(|inner| list(kernel, target, inner, synchronised));
        // They are waited for only when their tiles are next touched, so that a loop's first copies start beside them.
        let mut touched = vec![];
        if !started.is_empty() {
            walk(std::slice::from_ref(&stmt), &mut |inner| touched.extend(inner.memories()));
        }
        let due = started.extract_if(.., |(_, tiles)| tiles.iter().any(|tile| touched.contains(tile)));
        due.for_each(|(barriers, _)| finish(barriers, stmts));
        match stmt {
            Stmt::CopyTile(copy) if copy.barrier.is_none() => copies.push(*copy),
            Stmt::Await(0) if !copies.is_empty() => {
                let (barriers, tiles) =
                    (Barriers::open(kernel, target, &[1], stmts), copies.iter().map(|copy| copy.to.mem).collect());
                stmts.extend([
                    barriers.by_producer(start(std::mem::take(&mut copies), barriers.fixed(0)).collect()),
                    stmt,
                ]);
                synchronised.push(barriers.mem);
                started.push((barriers, tiles));
            }
            _ => stmts.push(stmt),
        }
    }
    started.into_iter().for_each(|(barriers, _)| finish(barriers, stmts));
}
