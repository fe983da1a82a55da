//! The innermost loops: a strip times some panels, with the sums in registers. Each set of instructions gives its
//! arithmetic as closures, which inherit its features.

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
mod portable;

use bytemuck::Pod;
use frit_simd::{Instructions, Registers, VECTOR_BYTES, Vector, prefetch};

use crate::word::Word;

/// The rows of a strip. With two panels their sums take 24 of AVX-512's 32 registers.
pub const STRIP_ROWS: usize = 12;
/// The most vectors of words in a row of a block. A strip then takes 13 kB.
pub const BLOCK_VECTORS: usize = 16;

/// `sums = strip panels`, or `+=` if it `adds`. Its factors are words, whether packed or where the caller has them.
pub struct Job<'a> {
    /// With the bytes to its next row, and to a row's next word.
    pub strip: (&'a [u8], [usize; 2]),
    /// The sums have room for a whole strip.
    pub rows: usize,
    pub panels: Panels<'a>,
    pub words: usize,
    /// Each row has a vector for each panel, and they are `stride` apart.
    pub sums: &'a mut [Vector],
    pub stride: usize,
    pub adds: bool,
}

/// Each has a vector for each word of a row of the strip.
#[derive(Clone, Copy)]
pub struct Panels<'a> {
    pub bytes: &'a [u8],
    pub count: usize,
    /// The bytes to a panel's next vector, and to the next panel.
    pub down: usize,
    pub across: usize,
}

impl Panels<'_> {
    pub fn have(&self, words: usize) -> bool {
        let last = (words - 1).saturating_mul(self.down).saturating_add((self.count - 1).saturating_mul(self.across));
        last.saturating_add(VECTOR_BYTES) <= self.bytes.len()
    }
}

#[allow(unsafe_code)]
pub fn multiply(instructions: Instructions, word: Word, job: Job) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: Each arm needs no more than the level that it asks for.
    unsafe {
        use frit_simd::Level;
        match word {
            Word::TwoBf16 if instructions.has(Level::Bf16) => return avx512::two_bf16(job),
            Word::FourI8 if instructions.has(Level::Vnni) => return avx512::four_i8(job),
            Word::F32 if instructions.has(Level::Avx512) => return avx512::f32(job),
            Word::F64 if instructions.has(Level::Avx512) => return avx512::f64(job),
            Word::I32 if instructions.has(Level::Avx512) => return avx512::i32(job),
            Word::F32 if instructions.has(Level::Avx2) => return avx2::f32(job),
            Word::F64 if instructions.has(Level::Avx2) => return avx2::f64(job),
            Word::I32 if instructions.has(Level::Avx2) => return avx2::i32(job),
            Word::TwoI16 if instructions.has(Level::Avx2) => return avx2::two_i16(job),
            _ => {}
        }
    }
    match word {
        Word::F32 => portable::f32(job),
        Word::F64 => portable::f64(job),
        Word::I32 => portable::i32(job),
        _ => unreachable!("{instructions:?} have no {word:?}"),
    }
}

/// The arithmetic on words `W` and registers `R`.
struct Arithmetic<W, Splat, Step, Add> {
    splat: Splat,
    /// From the sums, the left words and the right ones.
    step: Step,
    /// Adds two sums, and subtracts the products of the `bias`.
    add: Add,
    /// What packing has added to each word of the left factor.
    bias: Option<W>,
}

impl<W: Pod, R: Registers, Splat: Fn(W) -> R, Step: Fn(R, R, R) -> R, Add: Fn(R, R, Option<R>) -> R>
    Arithmetic<W, Splat, Step, Add>
{
    /// For 32 registers of one vector. Two panels halve the loads of the strip.
    #[inline(always)]
    #[cfg(target_arch = "x86_64")]
    fn by_pairs(&self, mut job: Job) {
        let panels = job.panels.count;
        for panel in (0..panels).step_by(2) {
            match (job.rows, panels - panel) {
                (1, 2..) => self.multiply::<1, 2>(&mut job, 0, panel),
                (..=4, 1) => self.multiply::<4, 1>(&mut job, 0, panel),
                (..=4, _) => self.multiply::<4, 2>(&mut job, 0, panel),
                (..=8, 1) => self.multiply::<8, 1>(&mut job, 0, panel),
                (..=8, _) => self.multiply::<8, 2>(&mut job, 0, panel),
                (_, 1) => self.multiply::<STRIP_ROWS, 1>(&mut job, 0, panel),
                _ => self.multiply::<STRIP_ROWS, 2>(&mut job, 0, panel),
            }
        }
    }

    /// For registers that hold only eight vectors.
    #[inline(always)]
    fn by_halves(&self, mut job: Job) {
        const HALF: usize = STRIP_ROWS / 2;
        for panel in 0..job.panels.count {
            for row in (0..job.rows).step_by(HALF) {
                match job.rows - row {
                    ..=2 => self.multiply::<2, 1>(&mut job, row, panel),
                    _ => self.multiply::<HALF, 1>(&mut job, row, panel),
                }
            }
        }
    }

    #[inline(always)]
    #[expect(
        clippy::needless_range_loop,
        reason = "loops over constant ranges unroll, and leave the sums in registers"
    )]
    #[allow(unsafe_code, reason = "a check of bounds for each load would take the registers and slots of the loads")]
    fn multiply<const ROWS: usize, const PANELS: usize>(&self, job: &mut Job, row: usize, panel: usize) {
        let (Job { strip: (strip, [down, across]), words, panels, .. }, zero) = (&*job, R::load(Vector::ZERO));
        assert!(*words > 0 && panel + PANELS <= panels.count && panels.have(*words));
        // Rows that are missing are the last one again.
        let (mut rows, length) = ([strip.as_ptr(); ROWS], (words - 1).strict_mul(*across).strict_add(size_of::<W>()));
        for i in 0..ROWS {
            rows[i] = strip[(row + i).min(job.rows - 1) * down..][..length].as_ptr();
        }
        if job.adds {
            for i in 0..ROWS {
                for j in 0..PANELS {
                    prefetch(job.sums.as_ptr().wrapping_add((row + i) * job.stride + panel + j));
                }
            }
        }
        let (mut sums, mut excess) = ([[zero; PANELS]; ROWS], [zero; PANELS]);
        for k in 0..*words {
            let mut right = [zero; PANELS];
            for j in 0..PANELS {
                let vector = panels.bytes.as_ptr().wrapping_add((panel + j) * panels.across + k * panels.down);
                // SAFETY: The panels have these words, as was asserted, and any bytes are a vector.
                right[j] = R::load(unsafe { vector.cast::<Vector>().read_unaligned() });
                if let Some(bias) = self.bias {
                    excess[j] = (self.step)(excess[j], (self.splat)(bias), right[j]);
                }
            }
            for i in 0..ROWS {
                // SAFETY: The row is a slice that reaches to its last word, and any bytes are a word.
                let left = (self.splat)(unsafe { rows[i].add(k * across).cast::<W>().read_unaligned() });
                for j in 0..PANELS {
                    sums[i][j] = (self.step)(sums[i][j], left, right[j]);
                }
            }
        }
        for i in 0..ROWS {
            let places = &mut job.sums[(row + i) * job.stride + panel..][..PANELS];
            for j in 0..PANELS {
                let before = if job.adds { R::load(places[j]) } else { zero };
                places[j] = (self.add)(before, sums[i][j], self.bias.and(Some(excess[j]))).store();
            }
        }
    }
}
