//! Links the host's steps for a loop into one persistent kernel.
//!
//! Each kernel that the host would have launched is a *phase* of it, and keeps its own layout. So a matmul has its tiles
//! and tensor cores next to a reduction over the whole array, and a `Grid` runs inside a loop. The kernel has at most
//! one block for each processor, and those go through a phase's blocks in turn.
//!
//! [`buffers`] does once what the host does on every iteration, to find the memory of each array. [`linker`] writes the
//! kernel, with a grid barrier wherever a phase depends on an earlier one.

mod buffers;
mod linker;

use cranelift_entity::PrimaryMap;
use frit_kernel::{Kernel, KernelId, Slot, SlotInfo, Step, Target};
use frit_types::Loc;

use crate::passes::Draft;

/// A loop as the host would run it.
pub struct Parts<'a> {
    /// Loops, branches, launches and the steps that manage buffers, and no others.
    pub steps: &'a [Step],
    /// The slots that the steps take over and leave their results in. They change no other buffer from outside.
    pub carries: &'a [Slot],
    /// All have blocks of `block_threads`, and none is cooperative.
    pub kernels: &'a PrimaryMap<KernelId, Kernel>,
    pub origins: &'a PrimaryMap<KernelId, Vec<Loc>>,
    pub block_threads: usize,
}

/// One launch that does the same.
pub struct Linked {
    pub draft: Draft,
    pub args: Vec<Slot>,
    pub origins: Vec<Loc>,
    pub source: Vec<Loc>,
    /// What the host does before the launch, and after it.
    pub before: Vec<Step>,
    pub after: Vec<Step>,
}

/// Adds to `slots` those of the kernel's scratch memory.
pub fn link(parts: &Parts, slots: &mut PrimaryMap<Slot, SlotInfo>, target: &Target) -> Linked {
    let assigned = buffers::assign(parts, slots);
    let written = linker::written_slots(parts, &assigned);
    let mut linked = linker::write(parts, &assigned, &written, target);
    let changed = parts.carries.iter().copied().filter(|slot| written.contains(slot));
    linked.before = changed.map(Step::Unshare).chain(assigned.scratch.iter().copied().map(Step::Allocate)).collect();
    linked.after = vec![Step::Assign { to: parts.carries.into(), from: assigned.results }];
    linked.after.extend(assigned.scratch.into_iter().map(Step::Release));
    linked
}
