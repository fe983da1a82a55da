//! The CPU: kernels compiled to vector code and run on threads.
//!
//! To the planner a CPU is a GPU whose block is one warp. A kernel becomes one function that runs a range of blocks,
//! with the lanes of a block side by side in vector registers. The lanes move in lockstep, so barriers cost nothing.
//! `analysis` finds what the lanes have in common, `emit` writes Cranelift IR, and `code` makes that executable:
//! through `avx` on a processor with AVX2, and through Cranelift on any other.
//!
//! Results are those of [`frit_kernel::eval`], bit for bit, except for the sign and payload of a computed NaN.

mod analysis;
mod avx;
mod call;
mod cgroup;
mod code;
mod device;
mod emit;
mod memory;
mod pool;
#[cfg(test)]
mod tests;

pub use device::CpuDevice;

/// The lanes of a warp. A value of 32 bits takes one vector of AVX2, or two of Cranelift's.
const LANES: usize = 8;

/// A set of lanes, one bit each.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct LaneSet(u8);

impl LaneSet {
    const ALL: Self = Self(u8::MAX);

    fn from_fn(contains: impl Fn(usize) -> bool) -> Self {
        Self((0..LANES).map(|lane| u8::from(contains(lane)) << lane).sum())
    }

    fn contains(self, lane: usize) -> bool {
        self.0 >> lane & 1 == 1
    }

    fn iter(self) -> impl Iterator<Item = usize> {
        (0..LANES).filter(move |&lane| self.contains(lane))
    }

    fn first(self) -> usize {
        self.0.trailing_zeros() as usize
    }

    /// The only member, if there is exactly one.
    fn solo(self) -> Option<usize> {
        self.0.is_power_of_two().then(|| self.first())
    }
}
