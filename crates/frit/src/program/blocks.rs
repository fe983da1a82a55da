//! The block size of hand-written kernels: the one that is asked for, or else the one with the best occupancy.

use std::sync::Arc;

use frit_compile::{Compiled, KernelSummary, Settings};
use frit_cuda::resident_threads;
use frit_kernel::Target;

use crate::error::{self, Error, Result};
use crate::explain::is_hand_written;
use crate::trace::{Body, Prim};

/// The block size that the root's kernels ask for. A CPU has no blocks, but refuses what a GPU would.
pub fn asked(root: &Body, target: &Target, settings: &Settings) -> Result<Option<u32>> {
    let Target { warp, max_block_threads: most, .. } =
        if target.is_simd() { Target::nvidia(settings.target) } else { target.clone() };
    let mut chosen = None;
    error::all(root.nested().into_iter().map(|node| {
        let Prim::Grid { block_size: Some(size), .. } = node.prim else { return Ok(()) };
        let why = match *chosen.get_or_insert(size) {
            _ if size > most as usize => format!("the most that it can have is {most}"),
            _ if size == 0 || !size.is_multiple_of(warp as usize) => format!("a block is one or more warps of {warp}"),
            other if other != size => format!("another kernel of the same function asks for {other}"),
            _ => return Ok(()),
        };
        Err(Error::new(node.site, format!("the kernel asks for blocks of {size} threads, but {why}")))
    }))?;
    Ok(chosen.filter(|_| !target.is_simd()).map(|size| size as u32))
}

/// Compiles a root. If it has one hand-written kernel and asks for no block size, the kernel is assembled with the
/// planner's. Where its registers and shared memory then favour another, that is assembled too, and the better is kept.
pub fn compile_for_occupancy(
    root: &Body,
    target: &Target,
    mut settings: Settings,
    compile: impl Fn(&Settings) -> frit_types::Result<Arc<Compiled>>,
) -> frit_types::Result<Arc<Compiled>> {
    let (planned, nodes) = (compile(&settings)?, root.nested());
    let mut grids = nodes.iter().filter(|node| matches!(node.prim, Prim::Grid { .. })).map(|node| &node.prim);
    let (Some(&Prim::Grid { programs, block_size: None }), None) = (grids.next(), grids.next()) else {
        return Ok(planned);
    };
    if target.is_simd() {
        return Ok(planned);
    }
    let Some(first) = hand_written(&planned)? else { return Ok(planned) };
    let Some(size) = better_size(&first, programs, target) else { return Ok(planned) };
    settings.codegen.block = Some(size);
    let resized = compile(&settings)?;
    let is_better = hand_written(&resized)?.is_some_and(|KernelSummary { report, .. }| {
        report.occupancy > first.report.occupancy && report.local_bytes <= first.report.local_bytes
    });
    Ok(if is_better { resized } else { planned })
}

fn hand_written(compiled: &Compiled) -> frit_types::Result<Option<KernelSummary>> {
    Ok(compiled.explain()?.kernels.into_iter().find(is_hand_written))
}

/// The nearest size to the kernel's own among those that keep the most threads resident, unless it is that size.
fn better_size(kernel: &KernelSummary, programs: usize, target: &Target) -> Option<u32> {
    let &KernelSummary { blocks, block_threads, ref report, .. } = kernel;
    let (registers, warp) = (report.registers?, target.warp);
    // Each warp has its own indices, and its own part of the shared memory.
    let shared_bytes = |size: u32| report.shared_bytes * size as usize / block_threads as usize;
    let resident = |size| resident_threads(target, registers, size, shared_bytes(size));
    let is_one_group = block_threads > warp && blocks as usize == programs;
    if is_one_group || blocks <= resident(block_threads) / block_threads * target.processors {
        return None;
    }
    let sizes = (warp..=target.max_block_threads).step_by(warp as usize);
    let best = sizes.min_by_key(|&size| (std::cmp::Reverse(resident(size)), size.abs_diff(block_threads)));
    best.filter(|&size| size != block_threads)
}
