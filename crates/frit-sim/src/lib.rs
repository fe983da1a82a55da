//! A simulated GPU. It runs the kernel IR that a real one is given, a warp at a time, and turns what would there be a
//! wrong number or a hang into an error:
//!
//! - an access that is out of bounds or misaligned, and a write to memory that the kernel takes as read-only;
//! - a buffer that is freed, or smaller than the kernel's view of it;
//! - a data race on shared or global memory, even between lanes of a warp and even if both write the same value;
//! - a barrier or shuffle that only part of its team reaches, and a cooperative grid that could not be resident;
//! - a use of what an unfinished copy writes.
//!
//! Fresh memory holds garbage, which may be loaded. Work is done when it is queued, so a launch returns its own fault.

mod decode;
mod grid;
mod heap;
mod lanes;
mod matrix;
mod memory;
mod races;
mod tma;
mod warp;

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use cranelift_entity::PrimaryMap;
use frit_kernel::{Kernel, KernelId, Target};
use frit_runtime::{Device, DevicePtr, Fence, Interrupts, KernelReport, Loading, Module};
use frit_types::{Error, Frame, Result};

use crate::decode::{Program, decode};
use crate::grid::{Grid, Order};
use crate::heap::Heap;
use crate::memory::Memories;
use crate::races::Shadow;

const DEFAULT_MEMORY: usize = 4 << 30;

/// What a kernel did wrong.
struct Fault {
    finding: String,
    /// Where in the program, if the mistake is the program's and not the compiler's.
    origin: Option<u32>,
}

impl From<String> for Fault {
    fn from(finding: String) -> Self {
        Self { finding, origin: None }
    }
}

struct State {
    heap: Heap,
    shadow: Shadow,
    order: Order,
}

/// A panic leaves nothing half done but the contents of memory, so the device stays usable after one.
fn lock(state: &Mutex<State>) -> MutexGuard<'_, State> {
    state.lock().unwrap_or_else(PoisonError::into_inner)
}

pub struct SimDevice {
    kind: String,
    target: Target,
    state: Arc<Mutex<State>>,
    interrupts: Arc<Interrupts>,
}

impl SimDevice {
    /// A device with 4 GiB of memory.
    pub fn new(target: Target) -> Self {
        let state = State { heap: Heap::new(DEFAULT_MEMORY), shadow: Shadow::default(), order: Order(0) };
        Self {
            kind: format!("simulated {}", target.architecture),
            target,
            state: Arc::new(Mutex::new(state)),
            interrupts: Arc::default(),
        }
    }

    /// Replaces the device's memory by an empty one of this size.
    pub fn with_memory(self, bytes: usize) -> Self {
        lock(&self.state).heap = Heap::new(bytes);
        self
    }

    /// Chooses the order in which blocks and warps run.
    pub fn with_seed(self, seed: u64) -> Self {
        lock(&self.state).order = Order(seed);
        self
    }
}

impl Device for SimDevice {
    fn kind(&self) -> &str {
        &self.kind
    }

    fn target(&self) -> &Target {
        &self.target
    }

    fn allocate(&self, bytes: usize) -> Result<DevicePtr> {
        lock(&self.state).heap.allocate(bytes)
    }

    fn free(&self, ptr: DevicePtr, _bytes: usize) {
        lock(&self.state).heap.free(ptr);
    }

    fn memory(&self) -> Option<(usize, usize)> {
        Some(lock(&self.state).heap.free_and_total())
    }

    fn upload(&self, to: DevicePtr, data: &[u8]) -> Result<()> {
        lock(&self.state).heap.range(to, data.len())?.copy_from_slice(data);
        Ok(())
    }

    fn download(&self, from: DevicePtr, data: &mut [u8]) -> Result<()> {
        data.copy_from_slice(lock(&self.state).heap.range(from, data.len())?);
        Ok(())
    }

    fn copy(&self, to: DevicePtr, from: DevicePtr, bytes: usize) -> Result<()> {
        if to.0.abs_diff(from.0) < bytes as u64 {
            return Err(Error::Bug(format!("a copy of {bytes} bytes from {:#x} to {:#x} overlaps", from.0, to.0)));
        }
        let heap = &mut lock(&self.state).heap;
        let data = heap.range(from, bytes)?.to_vec();
        heap.range(to, bytes)?.copy_from_slice(&data);
        Ok(())
    }

    fn load(&self, kernels: &[Kernel], loading: &Loading) -> Result<Box<dyn Module>> {
        let Target { warp, max_block_threads, .. } = self.target;
        if warp as usize > lanes::MAX_LANES || max_block_threads > races::MAX_BLOCK_THREADS {
            let message = format!("cannot simulate warps of {warp} lanes in blocks of {max_block_threads} threads");
            return Err(Error::Unsupported(message));
        }
        kernels.iter().try_for_each(|kernel| frit_kernel::verify(kernel, &self.target))?;
        Ok(Box::new(SimModule {
            programs: kernels.iter().map(|kernel| decode(kernel, &self.target)).collect(),
            lines: loading.lines.clone(),
            warp,
            state: self.state.clone(),
            interrupts: self.interrupts.clone(),
        }))
    }

    fn fence(&self) -> Result<Option<Box<dyn Fence>>> {
        Ok(None)
    }

    fn interrupt(&self) -> Result<()> {
        self.interrupts.raise();
        Ok(())
    }
}

struct SimModule {
    programs: PrimaryMap<KernelId, Program>,
    lines: Vec<Vec<Option<Frame>>>,
    warp: u32,
    state: Arc<Mutex<State>>,
    interrupts: Arc<Interrupts>,
}

impl Module for SimModule {
    fn launch(&self, kernel: KernelId, args: &[DevicePtr]) -> Result<()> {
        let (program, watch) = (&self.programs[kernel], self.interrupts.watch());
        let State { heap, shadow, order } = &mut *lock(&self.state);
        let outcome = Memories::bind(program, args, heap, shadow)
            .map_err(Fault::from)
            .and_then(|memories| Grid { program, memories, order, warp: self.warp, watch }.run());
        watch.check()?;
        outcome.map_err(|Fault { finding, origin }| {
            let Some(origin) = origin else {
                return Error::Bug(format!("kernel {} ({kernel}) is faulty: {finding}", program.kernel.name));
            };
            let line = self.lines.get(kernel.as_u32() as usize).and_then(|lines| lines.get(origin as usize)?.as_ref());
            Error::Invalid(format!(
                "the kernel at {} has {finding}",
                line.map_or("an unknown place".into(), Frame::to_string)
            ))
        })
    }

    fn report(&self, kernel: KernelId) -> KernelReport {
        let kernel = &self.programs[kernel].kernel;
        let (shared_bytes, local_bytes) = (kernel.shared_bytes(), kernel.local_bytes());
        KernelReport { shared_bytes, local_bytes, code: kernel.to_string(), ..KernelReport::default() }
    }
}
