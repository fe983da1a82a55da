//! Layouts under which a kernel's largest matmul is done in tiles.

use frit_kernel::MmaType;
use frit_types::Dims;

use super::estimate::Estimate;
use super::search::Search;
use super::tally::{Item, TalliedMatmul, Tally};
use crate::layout::{Extent, Layout};
use crate::tiling::{MAX_ACCUMULATORS, MAX_SIDE, WARPS};

/// A smaller matmul is over before its tiles are staged.
const MIN_MULTIPLICATIONS: f64 = (1 << 18) as f64;

/// The share of a thread's registers that may hold accumulators. The rest is for an operand's fragments and for
/// addresses: with 160 accumulators in 255 registers, the gradient of attention with 128 features spills at most a few
/// words.
const ACCUMULATOR_SHARE: f64 = 2.0 / 3.0;
/// A warpgroup's operands stay in shared memory, and the copy engine needs no addresses: 192 accumulators fit.
const WARPGROUP_SHARE: f64 = 0.76;

/// With more warps, a thread has too few registers for a tile that would keep them busy.
const MAX_WARPS: usize = 8;

impl Search<'_> {
    /// The nearest group in which a program's repeatable matmuls are done in tiles. They feed further matmuls, and can
    /// do so in registers only if each warp has whole rows, so there are no more warps than that needs if the
    /// accumulators fit. Nor are there fewer, where that many make warpgroups.
    pub(super) fn group_for_repeatable(&self, tally: &Tally, group: usize) -> usize {
        let repeatable = tally.matmuls().find(|matmul| matmul.whole.repeatable);
        let Some((TalliedMatmul { whole, .. }, fragment)) = repeatable.zip(self.target.fragment) else {
            return group;
        };
        let (warp, by_rows) = (self.target.warp as usize, whole.rows / fragment.rows);
        let matmuls = tally.entries.iter().filter(|entry| entry.item == Item::Tiles);
        let accumulators: f64 = matmuls
            .filter_map(|entry| entry.matmul.map(|own| entry.copies * (own.whole.rows * own.whole.columns) as f64))
            .sum();
        let by_warpgroups = self.target.has_warpgroups() && whole.dtype.bits() == 16;
        let share = if by_warpgroups { WARPGROUP_SHARE } else { ACCUMULATOR_SHARE };
        let fits = accumulators <= share * f64::from(self.target.thread_registers) * (by_rows * warp) as f64;
        let has_fragments =
            self.target.tensor_cores.is_some() && whole.mma_type.is_some_and(|mma_type| mma_type != MmaType::F64);
        let most = if fits && has_fragments { by_rows } else { usize::MAX };
        let least = if fits && by_warpgroups { by_rows } else { 0 };
        (group / warp).clamp(least, most).clamp(*WARPS.start(), *WARPS.end()) * warp
    }

    pub(super) fn best_for_matmul(&self, tally: &Tally, axes: &[usize], group: usize) -> Option<(Layout, Estimate)> {
        let matmul = tally.matmuls().max_by(|a, b| a.whole.multiplications().total_cmp(&b.whole.multiplications()))?;
        let is_small = matmul.whole.multiplications() < MIN_MULTIPLICATIONS && self.forced_group.is_none();
        if is_small || !(*WARPS.start()..=MAX_WARPS).contains(&(group / self.target.warp as usize)) {
            return None;
        }
        let [batch, rows, columns] = matmul.extents;
        let least = self.target.fragment?.rows;
        let (rows, columns) = (tiles(axes, rows, least), tiles(axes, columns, least));
        let layouts =
            rows.iter().flat_map(|rows| columns.iter().map(move |columns| (rows, columns))).map(|(rows, columns)| {
                // To split an axis that the matmul does not have would be to repeat the matmul.
                let tile = |axis: usize| match batch.axes & 1 << axis {
                    0 => rows[axis].or(columns[axis]).unwrap_or(axes[axis]),
                    _ => 1,
                };
                Layout { tile: (0..axes.len()).map(tile).collect(), group, block: self.block() }
            });

        // Tiles that leave threads without accumulators, or take several passes, are estimated only if there are no
        // others.
        let tiled: Vec<Layout> = layouts.filter(|layout| layout.tiling(matmul, self.target).is_some()).collect();
        let fills = |layout: &Layout| {
            let accumulators = matmul.extents[1..]
                .iter()
                .fold(1, |accumulators, &extent| layout.count(extent).saturating_mul(accumulators));
            (group..=MAX_ACCUMULATORS * group).contains(&accumulators)
        };
        let is_picky = tiled.iter().any(fills);
        let tiled = tiled.into_iter().filter(|layout| !is_picky || fills(layout));
        tiled
            .map(|layout| (layout.clone(), self.estimate(tally, axes, &layout)))
            .min_by(|a, b| a.1.time.total_cmp(&b.1.time))
    }
}

/// Ways to take some rows or columns: for each axis that they run along, its tile. The last axes are taken first,
/// and a multiple of `least` is preferred.
fn tiles(axes: &[usize], extent: Extent, least: usize) -> Vec<Vec<Option<usize>>> {
    let own: Dims = (0..axes.len()).filter(|axis| extent.axes & 1 << axis != 0).collect();
    let mut found = vec![];
    for (wanted, multiple) in
        (least.ilog2()..=MAX_SIDE.ilog2()).flat_map(|log| [least, 1].map(|multiple| (1 << log, multiple)))
    {
        let (mut tile, mut taken) = (vec![None; axes.len()], extent.local);
        for &axis in own.iter().rev() {
            let dividing = (1..=wanted / taken).rev().filter(|&size| axes[axis].is_multiple_of(size));
            let size =
                dividing.clone().find(|size| (size * taken).is_multiple_of(multiple)).or(dividing.max()).unwrap_or(1);
            (tile[axis], taken) = (Some(size), taken * size);
        }
        if !found.contains(&tile) {
            found.push(tile);
        }
    }
    found
}
