//! How a layout turns a stage's accesses into requests to memory.

use frit_kernel::SECTOR_BYTES;

use super::cost::{Layout, MAX_SLOTS, Model, VECTOR_TOTALS};
use super::labels::AXES;
use super::tally::{Access, Flow};

/// An array of fewer elements stays in a CPU's cache however it is walked.
const CACHED: usize = 1 << 16;

impl Model<'_> {
    /// The further bytes of traffic if several instances share each short run of a loop's output. Memory then reads and
    /// writes a whole sector for each run. An instance that has the run to itself can collect those of several trips.
    pub(super) fn partial_sectors(&self, access: &Access, axes: &[usize], layout: &Layout) -> f64 {
        let run = usize::from(access.local_stride);
        let is_shared =
            |axis: usize| (1..access.local_stride).contains(&access.strides[axis]) && layout.tile[axis] < axes[axis];
        let is_short = access.flow == Flow::Out && run * usize::from(access.bytes) < SECTOR_BYTES;
        if self.target.is_simd() || !is_short || !(0..axes.len().min(AXES)).any(is_shared) {
            return 0.0;
        }
        layout.count(access.distinct) as f64 * layout.instances(axes) as f64 * (2 * SECTOR_BYTES) as f64 / run as f64
    }

    /// The memory instructions that each thread issues, and the cache lines that a warp touches with each.
    pub(super) fn requests(&self, access: &Access, axes: &[usize], layout: &Layout) -> (f64, f64) {
        let (kept, distinct) = (layout.count(access.kept), layout.count(access.distinct));
        let points = layout.slots(kept.saturating_mul(access.steps));
        let elements = match layout.group {
            1 if self.target.is_simd() && access.steps > 8 && kept > VECTOR_TOTALS => distinct.max(points / 4),
            1 if kept <= MAX_SLOTS => distinct,
            1 => points,
            _ => layout.slots(distinct).max(points / 2),
        };
        let tiled = (0..axes.len().min(AXES)).filter(|&axis| layout.tile[axis] > 1).map(|axis| access.strides[axis]);
        // A vector's lanes run along the last dimension of an elementwise stage, whatever that is to each of its
        // arrays.
        let has_no_choice = self.target.is_simd() && layout.group > 1 && access.steps == 1 && access.kept.local == 1;
        let last = (0..axes.len().min(AXES)).rfind(|&axis| layout.tile[axis] > 1 && access.kept.axes & 1 << axis != 0);
        let nearest = match last.filter(|&axis| has_no_choice && layout.tile[axis] >= layout.group) {
            Some(axis) => access.strides[axis].into(),
            None => tiled.chain([access.local_stride]).filter(|&stride| stride > 0).min().map_or(0, usize::from),
        };
        let tiled = || (0..axes.len().min(AXES)).filter(|&axis| layout.tile[axis] > 1 && access.strides[axis] > 0);
        // A short axis that no other continues.
        let is_broken_off = |size: usize| {
            let mut others =
                tiled().map(|axis| usize::from(access.strides[axis])).filter(|&stride| stride > 1).peekable();
            size < 8 && others.peek().is_some() && others.all(|stride| stride > size)
        };
        let is_uneven =
            tiled().any(|axis| access.strides[axis] == 1 && is_broken_off(axes[axis]) && !axes[axis].is_multiple_of(4));
        let wide = !is_uneven && !self.target.is_simd() && nearest == 1 && distinct.is_multiple_of(4 * layout.group);
        let is_narrow = access.bytes < 4 && !self.target.is_simd();
        let run = if !wide {
            1
        } else if is_narrow && distinct.is_multiple_of(8 * layout.group) {
            8
        } else {
            4
        };

        // The lanes of a warp run first over a group, then over the axes from the last.
        let warp = self.target.warp as usize;
        let line = if is_narrow { 2 * warp } else { warp };
        let split =
            (0..axes.len()).rev().map(|a| (axes[a] / layout.tile[a], usize::from(access.strides[a]) * layout.tile[a]));
        let (mut lanes, mut rows, mut span) = (warp, 1, run);
        // A group's lanes are neighbours only as far as its tile is wide.
        let narrow = tiled()
            .filter(|&axis| access.strides[axis] == 1 && (layout.tile[axis] < axes[axis] || is_broken_off(axes[axis])));
        let beside = narrow
            .map(|axis| layout.tile[axis].div_ceil(run))
            .min()
            .filter(|_| !self.target.is_simd())
            .unwrap_or(layout.group)
            .min(layout.group);
        let own = [(beside, nearest * run), (layout.group / beside, line)];
        for (count, stride) in own.into_iter().chain(split) {
            let taken = count.min(lanes);
            lanes = lanes.div_ceil(taken);
            if stride < line { span += (taken - 1) * stride } else { rows *= taken }
        }
        let whole = rows == 1 && (span == 1 || span == line);
        // Vectors that walk down the columns of a large array use half of each cache line, and nothing fetches it
        // ahead.
        let is_far = nearest >= 64 && elements >= 32 && distinct.saturating_mul(layout.instances(axes)) >= CACHED;
        let lines = match self.target.is_simd() {
            true if !whole && is_far => 3 * line,
            true if !whole => line,
            true if is_far && span > 1 => 4,
            _ => rows * span.div_ceil(line),
        };
        ((elements / run).max(1) as f64, lines as f64)
    }
}
