//! Allocates shared memory, and spills to global memory the arrays that do not fit.
//!
//! A spilled array keeps its meaning: each block has a copy of its own. So spilling changes only addresses, and neither
//! the lowering nor the barriers depend on where an array ends up.

use frit_kernel::{Binary, Expr, Memory, Space, Target, Tile, Ty};
use rustc_hash::FxHashMap;

use super::Draft;
use crate::edit::{define, redirect, widened};

/// Gives each shared array its offset, and notes those that do not fit, the largest ones. Tiles and mbarriers come first, because
/// they can be nowhere else.
pub fn allocate(Draft { kernel, tiles, pipelined, spilled, .. }: &mut Draft, target: &Target) {
    let mut shared: Vec<_> =
        kernel.mems.iter_mut().filter(|(_, memory)| matches!(memory.space, Space::Shared { .. })).collect();
    shared.sort_by_key(|(mem, memory)| (!tiles.contains(mem), !pipelined.contains(mem), memory.bytes()));
    let mut offset = 0;
    for (mem, memory) in shared {
        memory.space = Space::Shared { offset };
        offset += memory.bytes().next_multiple_of(if tiles.contains(&mem) { Tile::ALIGNMENT } else { 1 });
        if offset > target.shared_bytes {
            spilled.push(mem);
        }
    }
}

/// Moves each array that did not fit to a new parameter. The blocks' copies follow each other.
pub fn spill(Draft { kernel, spilled, .. }: &mut Draft, target: &Target) {
    if spilled.is_empty() {
        return;
    }
    let (mut prologue, mut starts) = (vec![], FxHashMap::default());
    let block = define(kernel, Ty::I32, Expr::Block, &mut prologue);
    for &mem in &*spilled {
        let memory = kernel.mems[mem];
        let pitch = memory.bytes() / memory.cell.bytes();
        let cells = pitch * kernel.blocks as usize;
        let ty = if cells <= target.max_short_index { Ty::I32 } else { Ty::I64 };
        let block = widened(kernel, block, ty, &mut prologue);
        let pitch = define(kernel, ty, Expr::Const(pitch as u64), &mut prologue);
        starts.insert(mem, define(kernel, ty, Expr::Binary(Binary::Mul, block, pitch), &mut prologue));
        kernel.mems[mem] = Memory { space: Space::Global { param: kernel.params, writable: true }, cells, ..memory };
        kernel.params += 1;
    }
    let mut body = std::mem::take(&mut kernel.body);
    redirect(kernel, &mut body, &starts);
    prologue.append(&mut body);
    kernel.body = prologue;
}
