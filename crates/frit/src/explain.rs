//! What a function became.

use std::fmt;

use frit_compile::{Compiled, KernelSummary};

/// The plan of a compiled function, from [`Jit::explain`](crate::Jit::explain). It prints a line for each kernel and
/// note.
#[derive(Clone, Debug)]
pub struct Explanation {
    kernels: Vec<CompiledKernel>,
    launches: Option<u64>,
    notes: Vec<String>,
}

impl Explanation {
    pub(crate) fn of(compiled: &Compiled) -> frit_types::Result<Self> {
        let frit_compile::Explanation { kernels, launches, notes, .. } = compiled.explain()?;
        Ok(Self { kernels: kernels.into_iter().map(CompiledKernel).collect(), launches, notes })
    }

    /// In the order of their first launches.
    pub fn kernels(&self) -> &[CompiledKernel] {
        &self.kernels
    }

    /// The most kernels, library calls and copies that one call executes; `None` if data decides.
    pub fn launches(&self) -> Option<u64> {
        self.launches
    }

    /// A sentence for each loop that is not at thread scope, with what stopped it. The wording may change.
    pub fn notes(&self) -> &[String] {
        &self.notes
    }
}

impl fmt::Display for Explanation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let launches = self.launches.map_or("as data decides".into(), |launches| launches.to_string());
        write!(f, "kernels: {}, launches: {launches}", self.kernels.len())?;
        self.kernels.iter().try_for_each(|kernel| write!(f, "\n{kernel}"))?;
        self.notes.iter().try_for_each(|note| write!(f, "\n{note}"))
    }
}

/// One kernel, and its resources. One is `None` where the device has no such thing, or no assembler has reported it.
#[derive(Clone, Debug)]
pub struct CompiledKernel(KernelSummary);

/// The memory that a kernel has besides its arrays.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Memory {
    /// For each block.
    pub shared_bytes: usize,
    /// For each thread.
    pub local_bytes: usize,
}

pub(crate) fn is_hand_written(kernel: &KernelSummary) -> bool {
    kernel.name.contains("grid")
}

impl CompiledKernel {
    pub(crate) fn is_hand_written(&self) -> bool {
        is_hand_written(&self.0)
    }

    /// The registers of each thread.
    pub fn registers(&self) -> Option<usize> {
        self.0.report.registers.map(|registers| registers as usize)
    }

    /// Its shared and local memory.
    pub fn memory(&self) -> Memory {
        Memory { shared_bytes: self.0.report.shared_bytes, local_bytes: self.0.report.local_bytes }
    }

    /// The threads in each of its blocks. On the CPU they are the lanes of a vector.
    pub fn block_size(&self) -> usize {
        self.0.block_threads as usize
    }

    /// The largest block that this code could be launched with.
    pub fn max_threads(&self) -> Option<usize> {
        self.0.report.max_threads.map(|threads| threads as usize)
    }

    /// The share of a multiprocessor's threads that it keeps resident.
    pub fn occupancy(&self) -> Option<f64> {
        self.0.report.occupancy
    }

    /// The `file:line` of each of its operations, without repeats.
    pub fn source(&self) -> &[String] {
        &self.0.source
    }

    /// PTX for a GPU, real or simulated; vector IR for the CPU.
    pub fn code(&self) -> &str {
        &self.0.report.code
    }
}

impl fmt::Display for CompiledKernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let KernelSummary { id, name, scope, blocks, block_threads, report, .. } = &self.0;
        write!(f, "{id}-{name}: {scope} scope, {blocks} x {block_threads} threads")?;
        report.max_threads.iter().try_for_each(|most| write!(f, " (largest block {most})"))?;
        report.registers.iter().try_for_each(|registers| write!(f, ", {registers} registers"))?;
        write!(f, ", {} shared and {} local bytes", report.shared_bytes, report.local_bytes)?;
        report.occupancy.iter().try_for_each(|share| write!(f, ", occupancy {:.0}%", 100.0 * share))
    }
}
