//! The kernels of one program as PTX, and what can be said of them without a card.

use std::sync::Arc;

use frit_cache::Key;
use frit_kernel::{Kernel, Target};
use frit_runtime::{CodeFile, KernelReport, Loading};
use frit_types::Result;

use crate::image::Resources;
use crate::ptx::sizes::{self, Size};
use crate::ptx::{Dialect, Entry, Line};

/// A kernel is printed only when its text is asked for, which for one that the cache has may be never.
pub(crate) struct Printed {
    pub kernels: Vec<Kernel>,
    pub target: Target,
    pub dialect: Dialect,
    /// A program that is all one call in the source is an eager op, which is soon seen again at another shape.
    pub is_eager: bool,
    lines: Vec<Vec<Option<Line>>>,
    /// Those of each kernel that is *general*: whose code may serve other shapes, and so has no line table.
    sizes: Vec<Option<Vec<Size>>>,
    copies: Vec<Option<CodeFile>>,
}

impl Printed {
    pub fn new(kernels: &[Kernel], target: &Target, loading: &Loading) -> Result<Self> {
        let mut files: Vec<Arc<str>> = Vec::new();
        let mut line = |frame: &frit_types::Frame| {
            let known = files.iter().position(|file| *file == frame.file);
            files.extend(known.is_none().then(|| frame.file.clone()));
            Line { number: known.map_or(files.len(), |position| position + 1), frame: frame.clone() }
        };
        let mut lines: Vec<Vec<_>> = loading
            .lines
            .iter()
            .map(|frames| frames.iter().map(|frame| frame.as_ref().map(&mut line)).collect())
            .collect();
        lines.resize(kernels.len(), Vec::new());
        let mut frames = loading.lines.iter().flatten().flatten();
        let is_eager = frames.next().is_some_and(|first| frames.all(|frame| frame == first));
        let sizes: Vec<_> = kernels.iter().map(|kernel| is_eager.then(|| sizes::find(kernel))?).collect();
        lines.iter_mut().zip(&sizes).filter(|(_, sizes)| sizes.is_some()).for_each(|(lines, _)| lines.clear());
        let (dialect, copies) = (Dialect::of(target)?, loading.copies.clone());
        Ok(Self { kernels: kernels.into(), target: target.clone(), dialect, is_eager, lines, sizes, copies })
    }

    pub fn entry(&self, position: usize) -> Result<Entry> {
        frit_kernel::verify(&self.kernels[position], &self.target)?;
        Ok(self.print(position, position))
    }

    fn print(&self, position: usize, number: usize) -> Entry {
        let sizes = self.sizes[position].as_deref();
        self.dialect.entry(&self.kernels[position], number, &self.target, &self.lines[position], sizes)
    }

    pub fn is_general(&self, position: usize) -> bool {
        self.sizes[position].is_some()
    }

    /// The arguments that follow a kernel's addresses.
    pub fn sizes(&self, position: usize) -> Vec<u64> {
        self.sizes[position].iter().flatten().map(|size| size.bits).collect()
    }

    /// All that a kernel's machine code depends on, but for the assembler. Its position changes only its symbol.
    pub fn key(&self, position: usize) -> Key {
        if self.is_general(position) {
            return Key::of((self.print(position, 0).text, &self.target.architecture));
        }
        let frames: Vec<_> = self.lines[position].iter().map(|line| line.as_ref().map(|line| &line.frame)).collect();
        Key::of((&self.kernels[position], frames, &self.target.architecture, self.target.processors))
    }

    /// The user's copy of a kernel, if more than its line table differs.
    pub fn edited(&self, position: usize) -> Option<&CodeFile> {
        let copy = self.copies.get(position)?.as_ref()?;
        fn code(text: &str) -> impl Iterator<Item = &str> {
            let is_code = |line: &&str| !(line.is_empty() || line.starts_with(".file ") || line.starts_with(".loc "));
            text.lines().map(str::trim).filter(is_code)
        }
        code(&copy.text).ne(code(&self.own_code(position))).then_some(copy)
    }

    fn own_code(&self, position: usize) -> String {
        self.dialect.module([&self.print(position, position)])
    }

    pub fn report(&self, position: usize, resources: Option<Resources>) -> KernelReport {
        let (kernel, target) = (&self.kernels[position], &self.target);
        let threads = resources.map(|resources| threads_with_registers(target, resources.registers));
        let resident = |Resources { registers, .. }| {
            resident_threads(target, registers, kernel.block_threads, kernel.shared_bytes())
        };
        KernelReport {
            registers: resources.map(|resources| resources.registers),
            shared_bytes: kernel.shared_bytes(),
            local_bytes: resources.map_or(kernel.local_bytes(), |resources| resources.local_bytes),
            max_threads: threads.map(|threads| threads.min(target.max_block_threads)),
            occupancy: resources.map(|resources| f64::from(resident(resources)) / f64::from(target.processor_threads)),
            code: self.edited(position).map_or_else(|| self.own_code(position), |copy| copy.text.clone()),
        }
    }
}

/// How many threads a processor has registers for. Each of its four quarters holds whole warps, and a thread's
/// registers come in eights.
fn threads_with_registers(target: &Target, registers: u32) -> u32 {
    let warps_in_quarter = target.processor_registers / 4 / (registers.max(1).next_multiple_of(8) * target.warp);
    4 * warps_in_quarter * target.warp
}

/// How many threads a processor holds of a kernel with these registers for each thread, and such blocks.
pub fn resident_threads(target: &Target, registers: u32, block_threads: u32, shared_bytes: usize) -> u32 {
    let capacity = target.processor_threads;
    // A processor has a slot for one block in every two warps, or on some cards a few less.
    let slots = capacity / (2 * target.warp);
    let by_threads = (threads_with_registers(target, registers).min(capacity) / block_threads).min(slots);
    // Shared memory comes in lines, and from compute capability 8.0 the system takes 1 KiB more for each block.
    let reserved = if target.tensor_cores.is_some() { 1 << 10 } else { 0 };
    let taken = shared_bytes.next_multiple_of(128) + reserved;
    let by_shared = (target.shared_bytes + reserved).checked_div(taken).unwrap_or(usize::MAX);
    by_shared.min(by_threads as usize) as u32 * block_threads
}
