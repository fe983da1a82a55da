//! Which instructions the processor has.

#![allow(unsafe_code)]

use std::sync::LazyLock;

use crate::transpose;
use crate::vector::Vector;

/// Each has all that those before it have.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub enum Level {
    Portable,
    /// With FMA.
    Avx2,
    /// F, BW, DQ and VL.
    Avx512,
    Vnni,
    /// Only where its dot products are known to be faster than those of `f32`, which is on AMD's processors.
    Bf16,
}

/// A level that this processor has.
#[derive(Clone, Copy, Debug)]
pub struct Instructions(Level);

impl Instructions {
    pub fn best() -> Self {
        static BEST: LazyLock<Level> = LazyLock::new(detect);
        Self(*BEST)
    }

    pub fn all() -> impl Iterator<Item = Self> {
        use Level::*;
        [Portable, Avx2, Avx512, Vnni, Bf16].into_iter().filter(|&level| level <= Self::best().0).map(Self)
    }

    pub fn has(self, level: Level) -> bool {
        self.0 >= level
    }

    /// Runs code that the compiler vectorises, if it is inlined.
    #[inline(always)]
    pub fn vectorised<R>(self, code: impl FnOnce() -> R) -> R {
        #[cfg(target_arch = "x86_64")]
        if self.has(Level::Avx2) {
            // SAFETY: The processor has the level.
            return unsafe { if self.has(Level::Avx512) { with_avx512(code) } else { with_avx2(code) } };
        }
        code()
    }

    /// Transposes a square of 8 or 16 `lanes`. Its rows are the first of each slice, and then so many vectors apart.
    pub fn transpose(self, lanes: usize, from: (&[Vector], usize), to: (&mut [Vector], usize)) {
        #[cfg(target_arch = "x86_64")]
        if self.has(Level::Avx2) {
            let transpose = if self.has(Level::Avx512) { transpose::x86::avx512 } else { transpose::x86::avx2 };
            // SAFETY: The processor has the level.
            return unsafe { transpose(lanes, from, to) };
        }
        transpose::portable(lanes, from, to);
    }
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl")]
pub fn with_avx512<R>(code: impl FnOnce() -> R) -> R {
    code()
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2,fma")]
pub fn with_avx2<R>(code: impl FnOnce() -> R) -> R {
    code()
}

/// Evaluates an expression with the best instructions, or with those of a value.
#[macro_export]
macro_rules! vectorised {
    ($code:expr) => {
        $crate::vectorised!($crate::Instructions::best(), $code)
    };
    ($instructions:expr, $code:expr) => {
        $instructions.vectorised(
            #[inline(always)]
            || $code,
        )
    };
}

#[cfg(target_arch = "x86_64")]
fn detect() -> Level {
    macro_rules! has {
        ($($feature:tt),*) => { $(is_x86_feature_detected!($feature))&&* };
    }
    let is_amd = std::arch::x86_64::__cpuid(0).ebx == u32::from_le_bytes(*b"Auth");
    let levels = [
        (Level::Avx2, has!("avx2", "fma")),
        (Level::Avx512, has!("avx512f", "avx512bw", "avx512dq", "avx512vl")),
        (Level::Vnni, has!("avx512vnni")),
        (Level::Bf16, has!("avx512bf16") && is_amd),
    ];
    levels.into_iter().take_while(|level| level.1).last().map_or(Level::Portable, |level| level.0)
}

#[cfg(not(target_arch = "x86_64"))]
fn detect() -> Level {
    Level::Portable
}
