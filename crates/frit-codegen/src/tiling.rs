//! How a block multiplies matrices. The cost model and the lowering both ask here, so they cannot disagree.
//!
//! An instance's part of a matmul is covered in *passes*, each of which has as many accumulators as the block's
//! registers hold. A pass goes through the terms in *chunks*: it stages a *tile* of each operand in shared memory, and
//! the warps add the tiles' product to their accumulators. The warps form a rectangle, and hold the accumulators in
//! [fragments](Fragment) whether or not tensor cores compute them.

use std::ops::RangeInclusive;

use frit_ir::{Op, OpKind, Precision};
use frit_kernel::{Fragment, MmaType, Target};
use frit_types::DType;

use crate::graph::Graph;
use crate::machine::roofline::blend;

/// With fewer rows or columns than this, most of any fragment would be padding.
const MIN_SIDE: usize = 8;

/// How many warps can share a matmul in tiles.
pub const WARPS: RangeInclusive<usize> = 2..=16;

/// The most accumulators that a thread holds.
pub const MAX_ACCUMULATORS: usize = 128;

/// The most rows or columns in a pass.
pub const MAX_SIDE: usize = 256;

/// All terms are staged at once if they take no more than this many bytes. Otherwise a chunk has one line of the cache.
const MAX_WHOLE: usize = 72 << 10;
const CHUNK_BYTES: usize = 128;

/// With fewer multiplications than this in all, TF32 would lose digits and save no time.
const MIN_TF32: f64 = (1 << 22) as f64;

/// How much slower a tiling may be if it keeps each row with one warp, where that is wanted: the alternative is an
/// exchange through shared memory for each reduction and each further matmul.
const WHOLE_ROWS_GAIN: f64 = 1.8;
/// The share of a thread's instructions that are multiply-adds, in a matmul without tensor cores.
const FMA_SHARE: f64 = 0.8;
/// With fewer multiplications than this for each thread, staging the tiles takes longer than the matmul.
const MIN_PER_THREAD: usize = 128;
/// From this many multiplications on, no other layout comes near one with tiles.
const SURELY_TILED: f64 = (1 << 24) as f64;
/// The bytes of each operand's line that tensor cores take in one step, and that a thread stages at once.
const STEP_BYTES: usize = 32;
const UNIT_BYTES: usize = 16;
/// Tensor cores are so many times slower for `f64` than for 16 bits.
const DOUBLES_SLOWER: f64 = 8.0;

/// A matmul of floats as one of matrices.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sizes {
    pub batch: usize,
    pub rows: usize,
    pub columns: usize,
    pub terms: usize,
    pub dtype: DType,
    /// The narrowest type in which the operands may be multiplied.
    pub mma_type: Option<MmaType>,
    /// See [`is_repeatable`].
    pub repeatable: bool,
}

impl Sizes {
    pub fn of(graph: &Graph, op: &Op) -> Option<Self> {
        let (OpKind::Dot(dot), &[left, _]) = (&op.kind, &op.operands[..]) else { return None };
        let (dtype, result) = (graph.dtype(left), &graph.types[op.results[0]]);
        let terms: usize = dot.contracting[0].iter().map(|&dim| graph.shape(left)[dim]).product();
        let total = graph.repeats(op.results[0]) * terms as f64 * result.elements() as f64;
        let mma_type = match dtype {
            _ if !dtype.is_float() || !result.dtype.is_float() => return None,
            DType::F64 => (!dot.repeatable || dot.precision == Precision::Default).then_some(MmaType::F64),
            _ if result.dtype == DType::F64 => None,
            DType::F16 => Some(MmaType::F16),
            DType::BF16 => Some(MmaType::BF16),
            _ => (dot.precision == Precision::Default && total >= MIN_TF32).then_some(MmaType::TF32),
        };

        Some(Self { batch: 1, rows: 1, columns: 1, terms, dtype, mma_type, repeatable: dot.repeatable }.of_part(
            graph,
            op,
            &result.shape,
        ))
    }

    /// The same matmul for a part of its result.
    pub fn of_part(self, graph: &Graph, op: &Op, shape: &[usize]) -> Self {
        let [batch, rows, columns] = roles(graph, op).map(|dims| shape[dims].iter().product());
        Self { batch, rows, columns, ..self }
    }

    /// Whether some block could do it in tiles.
    pub fn has_tiles(self) -> bool {
        self.rows.min(self.columns) >= MIN_SIDE && self.terms >= STEP_BYTES / DType::F16.bytes()
    }

    /// Whether it is sure to be done in tiles.
    pub fn is_large(self) -> bool {
        self.has_tiles() && self.multiplications() >= SURELY_TILED
    }

    pub fn multiplications(self) -> f64 {
        [self.batch, self.rows, self.columns, self.terms].iter().map(|&size| size as f64).product()
    }
}

/// Whether an op is a [repeatable](frit_ir::DotDims::repeatable) matmul. One that has tiles on a GPU is always done in
/// them, and any other adds its terms one by one, as tiles without tensor cores do. Both start from zero.
pub fn is_repeatable(op: &Op) -> bool {
    matches!(&op.kind, OpKind::Dot(dot) if dot.repeatable)
}

/// The dimensions of a matmul's result that are its batch, its rows and its columns.
pub fn roles(graph: &Graph, op: &Op) -> [std::ops::Range<usize>; 3] {
    let OpKind::Dot(dot) = &op.kind else { return [0..0, 0..0, 0..0] };
    let (batch, columns) = (dot.batch[0].len(), graph.shape(op.operands[0]).len() - dot.contracting[0].len());
    [0..batch, batch..columns, columns..graph.shape(op.results[0]).len()]
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Tiling {
    pub sizes: Sizes,
    pub fragment: Fragment,
    /// What tensor cores multiply. Without it, each thread does its own multiplications.
    pub mma_type: Option<MmaType>,
    /// The warps that multiply together.
    pub warpgroup: usize,
    /// Along the rows and along the columns: the warps, and the size of a pass.
    pub warps: [usize; 2],
    pub pass: [usize; 2],
    /// The terms in a chunk.
    pub chunk: usize,
}

impl Tiling {
    /// `None` where tiles would not pay. With `whole_rows`, each row stays with one warp if it can, which is what
    /// reductions of rows and further matmuls want.
    pub fn of(sizes: Sizes, threads: usize, whole_rows: bool, target: &Target) -> Option<Self> {
        let warps = threads / target.warp as usize;
        let pays = sizes.has_tiles()
            && (sizes.repeatable || sizes.multiplications() >= (MIN_PER_THREAD * sizes.batch * threads) as f64);
        let is_block = WARPS.contains(&warps) && threads <= target.max_block_threads as usize;
        let fragment = target.fragment.filter(|_| is_block && pays)?;
        let units = target.tensor_cores;
        let mma_type =
            sizes.mma_type.filter(|&mma_type| units.is_some_and(|units| mma_type != MmaType::F64 || units.doubles));
        let warpgroups =
            units.and_then(|units| units.warpgroup).filter(|_| matches!(mma_type, Some(MmaType::F16 | MmaType::BF16)));
        let candidates = (0..=warps.ilog2()).map(|log| [warps >> log, 1 << log]).map(|warps| {
            let warpgroup =
                warpgroups.filter(|&warpgroup| warps[1] == 1 && warps[0].is_multiple_of(warpgroup)).unwrap_or(1);
            Self::arranged(sizes, fragment, mma_type, warpgroup, warps, target)
        });
        let time =
            |tiling: &Self| tiling.time(target) * if whole_rows && tiling.warps[1] > 1 { WHOLE_ROWS_GAIN } else { 1.0 };
        candidates.min_by(|a, b| time(a).total_cmp(&time(b)))
    }

    fn arranged(
        sizes: Sizes,
        fragment: Fragment,
        mma_type: Option<MmaType>,
        warpgroup: usize,
        warps: [usize; 2],
        target: &Target,
    ) -> Self {
        let (threads, bytes) = (warps[0] * warps[1] * target.warp as usize, sizes.dtype.bytes());
        let registers = (target.processor_registers as usize / threads / 2).min(MAX_ACCUMULATORS);
        let accumulators = if mma_type.is_none() || mma_type == Some(MmaType::F64) { registers / 2 } else { registers };
        let (whole, least) = ([sizes.rows, sizes.columns], [0, 1].map(|side| fragment.sides()[side] * warps[side]));
        let mut pass =
            [0, 1].map(|side| whole[side].div_ceil(whole[side].div_ceil(MAX_SIDE)).next_multiple_of(least[side]));
        while pass[0] * pass[1] > accumulators * threads {
            let side = usize::from(pass[0] == least[0] || pass[1] > pass[0] && pass[1] > least[1]);
            pass[side] = (pass[side] / 2).next_multiple_of(least[side]);
        }
        let terms = sizes.terms.next_multiple_of(STEP_BYTES / bytes);
        // The left operand of attention's scores is staged only once.
        let staged = if sizes.repeatable && warpgroup > 1 { pass[1] } else { pass[0] + pass[1] };
        let is_short = terms * staged * bytes <= MAX_WHOLE.min(target.shared_bytes / 2) && terms <= MAX_SIDE;
        let line =
            if (pass[0] + pass[1]) * CHUNK_BYTES * 2 > target.shared_bytes { CHUNK_BYTES / 2 } else { CHUNK_BYTES };
        Self {
            sizes,
            fragment,
            mma_type,
            warpgroup,
            warps,
            pass,
            chunk: if is_short { terms } else { terms.min(line / bytes) },
        }
    }

    /// Through the batch, the rows and the columns.
    pub fn passes(&self) -> [usize; 3] {
        [self.sizes.batch, self.sizes.rows.div_ceil(self.pass[0]), self.sizes.columns.div_ceil(self.pass[1])]
    }

    /// Of a warp.
    fn lanes(&self) -> usize {
        self.fragment.lanes().iter().product()
    }

    pub fn chunks(&self) -> usize {
        self.sizes.terms.div_ceil(self.chunk)
    }

    /// The fragments of a warp, along the rows and along the columns.
    pub fn fragments(&self) -> [usize; 2] {
        [0, 1].map(|side| self.pass[side] / (self.fragment.sides()[side] * self.warps[side]))
    }

    /// Whether one pass is exactly the result, which then stays in the registers of its accumulators.
    pub fn is_exact(&self) -> bool {
        self.sizes.batch == 1 && self.pass == [self.sizes.rows, self.sizes.columns]
    }

    /// Whether the left operand can be in the fragments of accumulators.
    pub fn takes_fragments(&self) -> bool {
        let Sizes { rows, terms, .. } = self.sizes;
        let is_whole = self.chunks() == 1 && terms == self.chunk && terms <= MAX_SIDE && self.is_exact();
        let fits = rows * terms <= MAX_ACCUMULATORS * self.lanes() * self.warps[0];
        is_whole && fits && self.warps[1] == 1 && self.mma_type.is_some_and(|mma_type| mma_type != MmaType::F64)
    }

    /// The bytes of a chunk's tiles.
    pub fn bytes(&self) -> usize {
        self.chunk * (self.pass[0] + self.pass[1]) * self.sizes.dtype.bytes()
    }

    /// The nanoseconds for which it keeps a processor busy.
    pub fn time(&self, target: &Target) -> f64 {
        let ([rows, columns], bytes) = (self.pass.map(|side| side as f64), self.sizes.dtype.bytes() as f64);
        let [down, across] = self.warps.map(|warps| warps as f64);
        let costs = &target.costs;
        let (units, warpgroup_gain) =
            target.tensor_cores.map_or((0.0, 0.0), |units| (units.rate, units.warpgroup_gain));
        let (rate, read) = match self.mma_type {
            _ if self.warpgroup > 1 => {
                (warpgroup_gain * units, rows + columns * rows / (self.fragment.rows * self.warpgroup) as f64)
            }
            Some(MmaType::F64) => (units / DOUBLES_SLOWER, across * rows + down * columns),
            Some(_) => (2.0 * units / bytes, across * rows + down * columns),
            None => (FMA_SHARE * costs.lane_rate / (bytes / 4.0).max(1.0), 2.0 * (across * rows + down * columns)),
        };
        let staged = (rows + columns) * bytes;
        let term = blend([
            rows * columns / rate,
            (read * bytes + staged) / costs.shared_bandwidth,
            staged / costs.feed_bandwidth,
        ]);
        term * (self.passes().iter().product::<usize>() * self.chunks() * self.chunk) as f64
    }

    /// About how many instructions it stands for in the code.
    pub fn code(&self) -> f64 {
        /// For a `wgmma` with its descriptors, for a fragment without tensor cores, to stage a unit, and for the loops.
        const WGMMA: usize = 8;
        const FMAS: usize = 16;
        const STAGING: usize = 8;
        const LOOPS: usize = 100;
        let ([down, across], steps) = (self.fragments(), self.chunk * self.sizes.dtype.bytes() / STEP_BYTES);
        let multiplying = match self.mma_type {
            _ if self.warpgroup > 1 => WGMMA * down * steps,
            Some(_) => (down * across + 2 * down + across) * steps,
            None => FMAS * down * across,
        };
        let units = self.bytes() / UNIT_BYTES / (self.warps[0] * self.warps[1] * self.lanes());
        (multiplying + STAGING * units + LOOPS) as f64
    }
}
