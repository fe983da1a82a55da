//! Passes over a freshly lowered kernel.

mod barriers;
mod combine;
mod counted;
mod divide;
mod gather;
mod judge;
mod overwrite;
mod pipeline;
mod poll;
mod prefetch;
mod prune;
mod residents;

mod unroll;

use frit_kernel::{Kernel, Mem, Space, Tile};

pub use self::barriers::{BOUNDARY, place_barriers};
pub use self::combine::combine_stores;
pub use self::counted::Counters;
pub use self::divide::overlap_divisions;
pub use self::gather::gather_loads;
pub use self::judge::judge;
pub use self::overwrite::allow_overwrite;
pub use self::pipeline::pipeline;
pub use self::poll::place_polls;
pub use self::prefetch::{Distance, prefetch};
pub use self::prune::prune;
pub use self::residents::choose_residents;

/// Gives each shared array its offset. Returns those that do not fit in `capacity` bytes, the largest ones.
/// The `tiles` come first, because they can be nowhere else.
pub fn place_shared(kernel: &mut Kernel, tiles: &[Mem], capacity: usize) -> Vec<Mem> {
    let mut shared: Vec<_> =
        kernel.mems.iter_mut().filter(|(_, memory)| matches!(memory.space, Space::Shared { .. })).collect();
    shared.sort_by_key(|(mem, memory)| (!tiles.contains(mem), memory.bytes()));
    let (mut offset, mut left_out) = (0, vec![]);
    for (mem, memory) in shared {
        memory.space = Space::Shared { offset };
        offset += memory.bytes().next_multiple_of(if tiles.contains(&mem) { Tile::ALIGNMENT } else { 1 });
        if offset > capacity {
            left_out.push(mem);
        }
    }
    left_out
}

/// Numbers the parameters that are left from zero. Returns their old numbers.
pub fn number_params(kernel: &mut Kernel) -> Vec<usize> {
    let mut kept = vec![];
    for memory in kernel.mems.values_mut() {
        if let Space::Global { param, .. } = &mut memory.space {
            kept.push(std::mem::replace(param, kept.len()));
        }
    }
    kernel.params = kept.len();
    kept
}
