//! Layouts under which a kernel's largest product is done in tiles.

use frit_types::Dims;

use super::cost::{Estimate, Layout, Model};
use super::tally::{Extent, Tally};
use crate::tiling::{MAX_SIDE, MAX_SUMS};

/// A smaller product is over before its tiles are staged.
const MIN_MULTIPLICATIONS: f64 = (1 << 18) as f64;

impl Model<'_> {
    pub(super) fn best_for_product(&self, tally: &Tally, axes: &[usize], group: usize) -> Option<(Layout, Estimate)> {
        let product =
            tally.products().max_by(|a, b| a.whole.multiplications().total_cmp(&b.whole.multiplications()))?;
        let is_small = product.whole.multiplications() < MIN_MULTIPLICATIONS && self.forced_group.is_none();
        if is_small || !(2..=8).contains(&(group / self.target.warp as usize)) {
            return None;
        }
        let [batch, rows, columns] = product.extents;
        let (rows, columns) = (tiles(axes, rows), tiles(axes, columns));
        let layouts =
            rows.iter().flat_map(|rows| columns.iter().map(move |columns| (rows, columns))).map(|(rows, columns)| {
                // To split an axis that the product does not have would be to repeat the product.
                let tile = |axis: usize| match batch.axes & 1 << axis {
                    0 => rows[axis].or(columns[axis]).unwrap_or(axes[axis]),
                    _ => 1,
                };
                Layout { tile: (0..axes.len()).map(tile).collect(), group, block: None }
            });

        // Tiles that leave threads without sums, or take several passes, are estimated only if there are no others.
        let tiled: Vec<Layout> = layouts.filter(|layout| layout.tiling(product, self.target).is_some()).collect();
        let fills = |layout: &Layout| {
            let sums = product.extents[1..].iter().fold(1, |sums, &extent| layout.count(extent).saturating_mul(sums));
            (group..=MAX_SUMS * group).contains(&sums)
        };
        let is_picky = tiled.iter().any(fills);
        let tiled = tiled.into_iter().filter(|layout| !is_picky || fills(layout));
        tiled
            .map(|layout| (layout.clone(), self.estimate(tally, axes, &layout)))
            .min_by(|a, b| a.1.time.total_cmp(&b.1.time))
    }
}

/// Ways to take some rows or columns: for each axis that they run along, its tile. The last axes are taken first.
fn tiles(axes: &[usize], extent: Extent) -> Vec<Vec<Option<usize>>> {
    let own: Dims = (0..axes.len()).filter(|axis| extent.axes & 1 << axis != 0).collect();
    let mut found = vec![];
    for (wanted, multiple) in (4..=MAX_SIDE.ilog2()).flat_map(|log| [16, 1].map(|multiple| (1 << log, multiple))) {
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
