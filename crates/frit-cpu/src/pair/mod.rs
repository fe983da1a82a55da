//! Runs two blocks at once, as the halves of a warp that is twice as long.
//!
//! A plan fixes the order of sums, so it is made for one number of lanes on every processor. Longer vectors are filled
//! here instead, which changes no result. Blocks that run one thread for each element pair up into plain runs of cells.
//! Those that each take a row access two runs, and what was uniform has two values.

mod branches;
mod rewrite;

use frit_kernel::{Kernel, Mem, Space, Stmt};

pub use self::rewrite::paired;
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
    has_room && is_sized && in_pairs * MOST_COST <= alone && can_pair(kernel) && !branches::part_blocks(kernel)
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
