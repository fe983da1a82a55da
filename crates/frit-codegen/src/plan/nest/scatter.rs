//! The nest of a scatter: loops that list its windows, and inside them loops through one window.
//!
//! A CPU applies each window as vectors, in order and with no atomics. A GPU's thread takes the same few columns of
//! several windows, and merges those that go to one place, so that sorted indices and busy rows need few atomics.

use frit_ir::OpKind;
use frit_kernel::{Target, element};

use super::tile::Tiler;
use super::{Loop, Scatter};
use crate::access::Update;
use crate::graph::Graph;
use crate::stage::Stage;

/// The windows that a GPU's thread compares, each with every other, and the most instructions for all of them.
const MERGED: usize = 8;
const MAX_CODE: f64 = 1200.0;
/// Each of a CPU's owners reads all the indices and mispredicts a branch on many, so there is one for so many elements of
/// a window, and of all windows. On two cores, four owners took three times as long as one over windows of 64.
const WINDOW_PER_OWNER: usize = 128;
const POINTS_PER_OWNER: usize = 1 << 16;

/// Whether a stage is a scatter that is faster in a nest, if it writes straight into its array.
pub fn suits_scatter(graph: &Graph, stage: &Stage, target: &Target) -> bool {
    let (OpKind::Scatter { indexing, .. }, Some(update)) = (&stage.op.kind, Update::of(graph, stage.op)) else {
        return false;
    };
    let listed = stage.space.len() - indexing.window_dims.len();
    let window: usize = stage.space[listed..].iter().product();
    let pays = match target.is_simd() {
        // A layout gives each member of a batch its own array, which stays in the kernel.
        true if !indexing.array_batch.is_empty() => {
            window >= target.warp as usize && graph.elements(update.data[0]) > graph.elements(update.arrays[0])
        }
        // Under a layout, the lanes compute several single elements at once, and then apply them by atomics.
        true => window > 1 || !update.serial().is_empty(),
        false => update.atomic.is_some(),
    };
    pays && update.arrays.len() == 1
        && stage.space.len() <= super::MAX_RANK
        && graph.elements(update.arrays[0]) > 0
        && indexing.window_dims.iter().all(|&dim| dim >= listed)
        && stage.space.iter().product::<usize>() >= target.least_nest_elements
}

impl Tiler<'_, '_> {
    /// Gives the nest at least one loop of either kind, and tells how many list the windows.
    fn listing_loops(&mut self, listed: usize) -> usize {
        let (nest, none) = (&mut self.nest, Loop { digits: 0, size: 1, tile: 1 });
        let (mut digits, mut listing) = (nest.digits.iter().filter(|digit| digit.dim < listed).count(), 0);
        while digits > 0 {
            digits -= nest.loops[listing].digits;
            listing += 1;
        }
        nest.loops.extend((listing == nest.loops.len()).then_some(none));
        nest.loops.insert(0, none);
        listing + 1
    }

    pub(super) fn scatter_in_vectors(&mut self, graph: &Graph, listed: usize) {
        let (op, listing) = (self.nest.roots[0], self.listing_loops(listed));
        let (OpKind::Scatter { indexing, .. }, Some(update)) = (&op.kind, Update::of(graph, op)) else { return };
        self.grow_for_threads();
        let mut digits = &self.nest.digits[..];
        for each in &mut self.nest.loops {
            let own = digits.split_off(..each.digits).expect("each digit is in a loop");
            if own.iter().any(|digit| update.colliding.contains(&digit.dim)) {
                each.tile = each.size;
            }
        }
        self.unroll_rows();

        let window: usize = self.nest.loops[listing..].iter().map(|each| each.size).product();
        let owners = (window / WINDOW_PER_OWNER).min(self.nest.points() / POINTS_PER_OWNER);
        let owners = owners.min(self.target.processors as usize / self.nest.blocks());
        let collapsed = indexing.index_map.iter().copied().filter(|dim| indexing.collapsed.contains(dim));
        let owned = collapsed.max_by_key(|&dim| graph.shape(op.results[0])[dim]).filter(|_| owners > 1);
        self.nest.loops[0].size = owned.map_or(1, |_| owners);
        self.nest.scatter = Some(Scatter { listing, owned, merged: 1 });
    }

    /// Leaves a loop through the windows, and one through a window.
    pub(super) fn scatter_in_threads(&mut self, graph: &Graph, listed: usize, threads: usize) {
        let listing = self.listing_loops(listed);
        let (nest, store) = (&mut self.nest, &self.found.stores[0]);
        let last = nest.loops[nest.loops.len() - 1];
        let is_contiguous = last.digits > 0 && store.strides.last() == Some(&1);
        // Atomics that are not wide coalesce only across lanes.
        let widest = self.target.atomic_cells(element::cell(graph.dtype(nest.roots[0].results[0])));
        nest.run = if is_contiguous { num_integer::gcd(last.size, widest) } else { 1 };
        let joined = |loops: &[Loop]| {
            let size = loops.iter().map(|each| each.size).product();
            Loop { digits: loops.iter().map(|each| each.digits).sum(), size, tile: size }
        };
        let [mut windows, mut window] = [joined(&nest.loops[..listing]), joined(&nest.loops[listing..])];

        let filling = nest.points() / nest.run / (self.target.processors * self.target.processor_threads / 4) as usize;
        let most = filling.min((MAX_CODE / nest.cost) as usize / nest.run).clamp(1, MERGED);
        let (merged, runs) = (1 << most.ilog2(), window.size / nest.run);
        window.tile = runs.div_ceil(runs.div_ceil(threads)) * nest.run;
        windows.tile = merged * (threads * nest.run / window.tile);
        nest.loops = vec![windows, window];
        nest.scatter = Some(Scatter { listing: 1, owned: None, merged });
    }
}
