//! Coalesces a nest's digits into loops, and tiles those.
//!
//! A *transposing* nest reads a large input in another order than it writes. Its tile is then long enough in both orders
//! for whole cache lines. It is read in the one order and written in the other: on a GPU by way of shared memory, and on
//! a CPU in squares of vector registers.

use frit_ir::Value;
use frit_kernel::Target;
use frit_types::Dims;
use num_integer::{gcd, lcm};
use rustc_hash::FxHashSet;

use super::probe::{Access, Found, Probe};
use super::split::{INTERLEAVED, Part};
use super::{Digit, Loop, Nest, Nests, Staging};

/// Two orders that begin with the same run of so many bytes are as good as one.
const LINE_BYTES: usize = 64;
/// The elements in a tile: at least, if it transposes, and on a CPU at most.
const TRANSPOSED_TILE: usize = 2048;
const CACHED_TILE: usize = 8192;
/// A CPU's threads should have so many tiles to share, unless those would have fewer instructions than this.
const TILES: usize = 64;
const LEAST_TILE_WORK: f64 = 4096.0;
/// The warps of a GPU's block.
const WARPS: usize = 4;
const STAGING_WARPS: usize = 8;
/// The bytes of each input that a GPU's thread should have in flight, and the most elements.
const BYTES_IN_FLIGHT: usize = 32;
const MAX_POINTS: usize = 16;
/// The most instructions that stand side by side in a thread's code.
const MAX_CODE: f64 = 400.0;
/// A thread takes about so many overlapping windows, if neighbours share so many loads, within so much code. That counts
/// each load for every window.
const SLIDES: usize = 4;
const MIN_SHARED_LOADS: usize = 4;
const SLIDING_CODE: f64 = 2400.0;
/// On a CPU, a loop of fewer instructions is unrolled.
const SHORT_LOOP: f64 = 16.0;
/// A nest with less than this share of its kernel's points is compiled for size.
const MINOR: f64 = 1.0 / 32.0;
/// The most values that one nest stages.
const MAX_STAGED: usize = 4;

pub fn tile<'p>(probe: Probe, parts: Vec<Part<'p>>, target: &Target) -> Nests<'p> {
    let points: usize = parts.iter().map(|(nest, _)| nest.points()).sum();
    let bytes: usize = parts.iter().map(|(nest, found)| nest.points() * found.stores[0].bytes).sum();
    let mut tilers: Vec<Tiler> = parts.into_iter().map(|part| Tiler::new(part, points, target)).collect();
    if let Some(rows) = rows_of_columns(&tilers, bytes, target) {
        tilers.sort_by(|a, b| a.nest.origin.cmp(&b.nest.origin));
        tilers.iter_mut().for_each(|tiler| tiler.as_column(rows));
        let nests: Vec<Nest> = tilers.into_iter().map(|tiler| tiler.nest).collect();
        let rounds = nests.iter().map(Nest::blocks).max().unwrap_or(1);
        return Nests { nests, rounds, block_threads: target.warp as usize };
    }
    let warps = if let Some(listed) = tilers[0].nest.scatter_listed() {
        let warps = WARPS.min((target.max_block_threads / target.warp) as usize);
        match target.is_simd() {
            true => tilers[0].scatter_in_vectors(probe.graph, listed),
            false => tilers[0].scatter_in_threads(probe.graph, listed, warps * target.warp as usize),
        }
        warps
    } else if target.is_simd() {
        tilers.iter_mut().for_each(|tiler| tiler.in_vectors(probe));
        1
    } else {
        tilers.iter_mut().for_each(|tiler| tiler.stage(probe));
        let warps = if tilers.iter().any(|tiler| tiler.nest.staging.is_some()) { STAGING_WARPS } else { WARPS };
        let warps = warps.min((target.max_block_threads / target.warp) as usize);
        let direct = tilers.iter_mut().filter(|tiler| tiler.nest.staging.is_none());
        direct.for_each(|tiler| tiler.in_threads(warps * target.warp as usize));
        warps
    };
    let nests: Vec<Nest> = tilers.into_iter().map(|tiler| tiler.nest).collect();
    // A round's outputs fit the cache that its blocks share. A nest with fewer blocks than there are rounds idles.
    let cache = if target.is_simd() { target.own_cache_bytes } else { target.common_cache_bytes / 8 };
    let blocks: usize = nests.iter().map(Nest::blocks).sum();
    let rounds = if nests.len() > 1 { (bytes / cache).min(blocks / (2 * nests.len())).max(1) } else { 1 };
    Nests { nests, rounds, block_threads: warps * target.warp as usize }
}

/// On a CPU, nests that are narrow *columns* of the same rows take a few rows each, from left to right. A cache line is then
/// finished while it is near, and by one thread. Gives the rows of a round, if all nests are such columns.
fn rows_of_columns(tilers: &[Tiler], bytes: usize, target: &Target) -> Option<usize> {
    let [Tiler { nest: first, .. }, _, ..] = tilers else { return None };
    let all_rows = first.loops[0].size;
    // The inputs take the other half of the cache.
    let rows = (all_rows * (target.own_cache_bytes / 2) / bytes.max(1)).max(1).next_multiple_of(target.warp as usize);
    let is_column = |tiler @ Tiler { nest, found, .. }: &Tiler| {
        nest.loops[0].size == all_rows
            && nest.points() / all_rows * rows <= CACHED_TILE
            && std::ptr::eq(nest.roots[0], first.roots[0])
            && tiler.strides(&found.stores[0])[0] * all_rows * found.stores[0].bytes == bytes
            && found.loads.iter().all(|load| tiler.other_order(load).is_none())
    };
    (target.is_simd() && rows < all_rows && tilers.iter().all(is_column)).then_some(rows)
}

pub(super) struct Tiler<'a, 'p> {
    pub nest: Nest<'p>,
    pub found: Found,
    pub target: &'a Target,
    /// The last few loops hold interleaved arrays, and have so many steps together.
    interleaved_loops: usize,
    interleaved: usize,
    is_minor: bool,
}

impl<'a, 'p> Tiler<'a, 'p> {
    fn new((mut nest, found): Part<'p>, all_points: usize, target: &'a Target) -> Self {
        let (mut interleaved_loops, mut interleaved, mut inner) = (0, 1, 1);
        let listed = nest.scatter_listed();
        for k in (0..nest.digits.len()).rev() {
            let size = nest.digits[k].size;
            inner *= size;
            let is_listing = |k: usize| listed.is_some_and(|listed| nest.digits[k].dim < listed);
            let joins = !nest.loops.is_empty() && found.joins(&nest, k) && is_listing(k) == is_listing(k + 1);
            match nest.loops.first_mut() {
                Some(next) if joins => (next.digits, next.size) = (next.digits + 1, next.size * size),
                _ => nest.loops.insert(0, Loop { digits: 1, size, tile: 1 }),
            }
            if inner <= INTERLEAVED && listed.is_none() && found.seams.iter().any(|seam| seam.0 == k) {
                (interleaved_loops, interleaved) = (nest.loops.len(), inner);
            }
        }
        if nest.loops.len() == interleaved_loops {
            nest.loops.insert(0, Loop { digits: 0, size: 1, tile: 1 });
        }
        nest.cost = found.cost;
        let is_minor = (nest.points() as f64) < MINOR * all_points as f64 && nest.points() < CACHED_TILE;
        Self { nest, found, target, interleaved_loops, interleaved, is_minor }
    }

    /// How far a step of each loop moves an access.
    fn strides(&self, access: &Access) -> Dims {
        let ends = self.nest.loops.iter().scan(0, |end, each| {
            *end += each.digits;
            Some(*end)
        });
        ends.map(|end| end.checked_sub(1).map_or(0, |last| access.strides[last])).collect()
    }

    /// The loops in the order of an access, from the slowest, if it is large and that order is not the outputs'.
    fn other_order(&self, access: &Access) -> Option<Dims> {
        let (loops, strides) = (&self.nest.loops, self.strides(access));
        let outer = loops.len() - self.interleaved_loops;
        let mut order: Dims = (0..loops.len()).collect();
        order[..outer].sort_by_key(|&k| std::cmp::Reverse(strides[k].wrapping_sub(1)));
        let first = (0..outer).rfind(|&k| order[k] != k)?;
        let common: usize = loops[first + 1..].iter().map(|each| each.size).product();
        let is_large = (0..outer).all(|k| strides[k] > 0 || loops[k].size <= INTERLEAVED);
        let is_near = strides[order[first]] * access.bytes < LINE_BYTES;
        let transposes = is_large && is_near && strides[first] > 0 && common * access.bytes < LINE_BYTES;
        (transposes && !access.is_dynamic && access.bytes > 0).then_some(order)
    }

    /// Makes the tile hold about so many steps of the fastest loops of an order.
    fn grow(&mut self, order: &[usize], steps: usize) {
        /// Tiles of whole vectors have wide accesses.
        const WIDE: usize = 8;
        let mut held = 1;
        for &k in order.iter().rev() {
            let (each, wanted) = (&mut self.nest.loops[k], steps.div_ceil(held));
            let even = each.size.div_ceil(((each.size + wanted / 2) / wanted).max(1));
            each.tile = each.tile.max(even.next_multiple_of(if wanted > WIDE { WIDE } else { 1 }).min(each.size));
            held *= each.tile;
            if held >= steps || each.tile < each.size {
                return;
            }
        }
    }

    fn tile_elements(&self) -> usize {
        self.nest.loops.iter().map(|each| each.tile).product()
    }

    fn grow_both(&mut self, order: &[usize]) {
        let (own, mut steps): (Dims, _) = ((0..order.len()).collect(), 16);
        while self.tile_elements() < TRANSPOSED_TILE.min(self.nest.points()) {
            self.grow(order, steps);
            if steps <= 32 || self.tile_elements() < TRANSPOSED_TILE {
                self.grow(&own, steps);
            }
            steps *= 2;
        }
    }

    /// Coalesces the last two loops.
    fn join_last(&mut self) {
        let [.., outer, inner] = self.nest.loops[..] else { return };
        self.nest.loops.truncate(self.nest.loops.len() - 2);
        let (digits, size) = (outer.digits + inner.digits, outer.size * inner.size);
        self.nest.loops.push(Loop { digits, size, tile: outer.tile * inner.size });
    }

    pub(super) fn grow_for_threads(&mut self) {
        let steps = (self.nest.points() / TILES).min(CACHED_TILE).max((LEAST_TILE_WORK / self.nest.cost) as usize);
        self.grow(&(0..self.nest.loops.len()).collect::<Dims>(), steps.max(self.target.warp as usize));
    }

    /// For a CPU.
    fn in_vectors(&mut self, probe: Probe) {
        let lanes = self.target.warp as usize;
        let Some(order) = self.found.loads.iter().find_map(|load| self.other_order(load)) else {
            self.grow_for_threads();
            return self.unroll_rows();
        };
        let staged = self.transposed_values(probe).filter(|(_, order, load)| {
            let (column, row) = (order[order.len() - 1], order.len() - 1);
            let is_square = column != row && [column, row].iter().all(|&k| self.nest.loops[k].size >= lanes);
            is_square && self.strides(load)[column] == 1 && lanes as f64 * self.nest.cost <= 2.0 * MAX_CODE
        });
        let Some((values, order, _)) = staged else {
            self.grow_both(&order);
            return self.unroll_rows();
        };
        self.grow_both(&order);
        for k in [order[order.len() - 1], order.len() - 1] {
            self.nest.loops[k].tile = self.nest.loops[k].tile.next_multiple_of(lanes);
        }
        self.nest.staging = Some(Staging { values, order, run: 1 });
    }

    /// Its rows lie apart in the outputs, so joining them costs more in stores than a few instructions save.
    fn as_column(&mut self, rows: usize) {
        self.nest.loops.iter_mut().for_each(|each| each.tile = each.size);
        self.nest.loops[0].tile = rows;
        self.unroll_rows_from(if self.nest.cost < SHORT_LOOP { 2 } else { self.target.warp as usize });
    }

    pub(super) fn unroll_rows(&mut self) {
        self.unroll_rows_from(self.target.warp as usize);
    }

    /// Joins rows of fewer than `least` runs. So many vectors then stand side by side that each lane has the same place in
    /// its row every time.
    fn unroll_rows_from(&mut self, least: usize) {
        let (lanes, cost, run, mut period) = (self.target.warp as usize, self.nest.cost, self.interleaved, 1);
        while let [.., _, row] = self.nest.loops[..]
            && row.size < least * run
            && self.nest.scatter_listed().is_none()
        {
            period = row.size.div_ceil(run);
            self.join_last();
        }
        let row = self.nest.loops.last_mut().expect("there is a loop");
        let mut copies = period / gcd(period, lanes);
        if (self.is_minor || (2 * copies * run) as f64 * cost > MAX_CODE) && row.size > lanes * run {
            copies = 0;
        }
        while copies > 0 && (copies * run) as f64 * cost < SHORT_LOOP && 2 * copies * run * lanes <= row.tile {
            copies *= 2;
        }
        row.tile = row.tile.next_multiple_of(copies.max(1) * lanes * run);
        (self.nest.run, self.nest.copies) = (run, copies);
    }

    /// The most neighbours that a GPU's thread can take with each wide access, if the loops are tiled as they are.
    fn run(&self, order: &[usize], access: &Access) -> usize {
        let (strides, outer) = (self.strides(access), self.nest.loops.len() - self.interleaved_loops);
        let (mut contiguous, mut is_open, mut aligned) = (self.interleaved, true, 0);
        for &k in order[..outer].iter().rev() {
            let Loop { size, tile, .. } = self.nest.loops[k];
            if is_open && strides[k] == contiguous {
                (contiguous, is_open) = (contiguous * gcd(tile, size), tile == size);
            } else {
                (aligned, is_open) = (gcd(aligned, strides[k]), false);
            }
        }
        let widest = self.found.loads.iter().chain(&self.found.stores).filter(|access| access.strides.contains(&1));
        let most = (self.target.vector_bytes / widest.map(|access| access.bytes).max().unwrap_or(1).max(1)).min(8);
        let aligned = gcd(gcd(contiguous, aligned), access.offset.unsigned_abs() as usize);
        let mut run = gcd(aligned, most.max(1));
        while run > 1 && run as f64 * self.nest.cost > 2.0 * MAX_CODE {
            run /= 2;
        }
        lcm(run, self.interleaved)
    }

    /// For a GPU, if the nest does not transpose: one loop, whose steps go round the threads.
    fn in_threads(&mut self, threads: usize) {
        self.nest.loops.iter_mut().for_each(|each| each.tile = each.size);
        let run = self.run(&(0..self.nest.loops.len()).collect::<Dims>(), &self.found.stores[0]);
        let bytes = self.found.loads.iter().chain(&self.found.stores).map(|access| access.bytes).max().unwrap_or(1);
        let filling = self.nest.points() / (self.target.processors * self.target.processor_threads / 2) as usize;
        let points = (BYTES_IN_FLIGHT / bytes).min(MAX_POINTS).min((MAX_CODE / self.nest.cost) as usize).min(filling);
        let run = self.slide(run).unwrap_or(run);
        while self.nest.loops.len() > 1 {
            self.join_last();
        }
        self.nest.loops[0].tile = (threads * run * (points / run).max(1)).min(self.nest.points());
        self.nest.run = run;
    }

    /// Where windows overlap, gives a GPU's thread a few of them along an outer digit, which share most of their loads.
    /// Those steps come just before the `run` in the order of the digits. Gives the points that a thread then takes.
    fn slide(&mut self, mut run: usize) -> Option<usize> {
        let (last, bytes) = (self.nest.digits.len().checked_sub(1)?, self.found.stores[0].bytes);
        let digit = (0..last).max_by_key(|&digit| self.found.shared_loads(digit))?;
        if self.found.shared_loads(digit) < MIN_SHARED_LOADS || self.interleaved > 1 {
            return None;
        }
        let filling = self.nest.points() / (self.target.processors * self.target.processor_threads / 4) as usize;
        let most = ((SLIDING_CODE / self.nest.cost) as usize).min(filling);
        while run > 1 && (!self.nest.digits[last].size.is_multiple_of(run) || SLIDES * run > most && run * bytes > 4) {
            run /= 2;
        }
        let steps = (2..=(most / run).min(2 * SLIDES - 1))
            .rfind(|&steps| self.nest.digits[digit].size.is_multiple_of(steps))?;
        for (k, size) in [(digit, steps), (last, run)] {
            let whole = self.nest.digits[k];
            self.nest.digits[k] = Digit { size: whole.size / size, scale: whole.scale * size, ..whole };
            self.nest.digits.push(Digit { size, ..whole });
        }
        let size = self.nest.points();
        self.nest.loops = vec![Loop { digits: self.nest.digits.len(), size, tile: size }];
        Some(steps * run)
    }

    /// The values that the outputs are made from element by element, and that transpose their inputs in one way. Also
    /// gives the order of the loops for that, and the load that has it.
    fn transposed_values(&self, probe: Probe) -> Option<(Vec<Value>, Dims, Access)> {
        if self.is_minor || self.found.loads.iter().all(|load| self.other_order(load).is_none()) {
            return None;
        }
        let mut pending: Vec<Value> = self.nest.roots.iter().map(|op| op.results[0]).collect();
        let (mut seen, mut found) = (FxHashSet::default(), None);
        while let Some(value) = pending.pop() {
            if !seen.insert(value) || probe.graph.splits.ops.contains_key(&value) {
                continue;
            }
            if let Some(op) = probe.definition(value).filter(|op| op.kind.is_elementwise()) {
                pending.extend(&op.operands);
                continue;
            }
            let loads = probe.one(&self.nest, value).map_or(vec![], |found| found.loads);
            if let Some((order, load)) = loads.into_iter().find_map(|load| Some((self.other_order(&load)?, load))) {
                let (values, first, _) = found.get_or_insert((vec![], order.clone(), load));
                values.extend((*first == order && values.len() < MAX_STAGED).then_some(value));
            }
        }
        found
    }

    /// For a GPU, if the nest transposes.
    fn stage(&mut self, probe: Probe) {
        let Some((values, order, load)) = self.transposed_values(probe) else { return };
        self.grow_both(&order);
        let bytes: usize = values.iter().map(|&value| probe.graph.dtype(value).bytes()).sum();
        // Half of shared memory is left for the padding, and for other blocks.
        if 2 * bytes * self.tile_elements() <= self.target.shared_bytes {
            self.nest.run = self.run(&(0..order.len()).collect::<Dims>(), &self.found.stores[0]);
            self.nest.staging = Some(Staging { values, run: self.run(&order, &load), order });
        }
    }
}
