//! Loads assembled kernels, and launches them.

#![allow(unsafe_code)]

use std::ffi::{CStr, CString, c_int};
use std::ptr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use cranelift_entity::{EntityRef, PrimaryMap};
use frit_cache::Cache;
use frit_kernel::{Kernel, KernelId, Space, Target};
use frit_runtime::{DevicePtr, KernelReport, Module};
use frit_types::{Error, Result};

use crate::assembler::Assembler;
use crate::batch::Batcher;
use crate::command::{Action, Footprint, Function};
use crate::driver::{CompilerOption, FunctionAttribute, Handle};
use crate::image::Resources;
use crate::images;
use crate::lock;
use crate::printed::Printed;
use crate::ptx::control::takes_control_block;
use crate::ptx::dynamic_shared_bytes;
use crate::queue::Queue;
use crate::transfer::Rings;

pub struct CudaModule {
    printed: Arc<Printed>,
    queue: Arc<Queue>,
    batcher: Arc<Batcher>,
    uploads: Arc<Rings>,
    /// The address of the control block.
    control: DevicePtr,
    /// Room for the table of any kernel that [takes one](Kernel::takes_table). The lock is held from filling it to the
    /// launch.
    table: Option<Mutex<DevicePtr>>,
    images: Vec<Handle>,
    image_bytes: usize,
    functions: PrimaryMap<KernelId, (Arc<Function>, Measured)>,
}

/// What the driver says that a kernel became.
#[derive(Clone, Copy)]
struct Measured {
    resources: Resources,
    max_threads: u32,
    resident_blocks: u32,
}

impl CudaModule {
    pub(crate) fn new(printed: Printed, batcher: &Arc<Batcher>, uploads: &Arc<Rings>, control: DevicePtr) -> Self {
        Self {
            printed: Arc::new(printed),
            queue: batcher.queue.clone(),
            batcher: batcher.clone(),
            uploads: uploads.clone(),
            control,
            table: None,
            images: vec![],
            image_bytes: 0,
            functions: PrimaryMap::new(),
        }
    }

    pub(crate) fn load(&mut self, assembler: &Assembler, cache: &Cache) -> Result<()> {
        let printed = self.printed.clone();
        let (kernels, target) = (&printed.kernels, &printed.target);
        let mut homes = vec![Default::default(); kernels.len()];
        images::provide(&printed, assembler, cache, |image| {
            // After a fault in earlier work every image is refused, which is not the assembler's doing.
            let module = self
                .load_image(&image.bytes)
                .map_err(|error| self.queue.is_idle().err().map_or(error, |fault| Error::Invalid(fault.to_string())))?;
            for member in &image.kernels {
                homes[member.position] = (self.find(module, &member.symbol)?, module, member.symbol.clone());
            }
            Ok(())
        })?;
        for (position, (kernel, (handle, image, name))) in kernels.iter().zip(homes).enumerate() {
            let function = Function {
                handle,
                image,
                name,
                params: if kernel.takes_table { 1 } else { kernel.params },
                takes_control_block: takes_control_block(kernel),
                sizes: printed.sizes(position),
                maps: kernel.tensor_maps().into_iter().cloned().collect(),
                blocks: kernel.blocks,
                threads: kernel.block_threads,
                dynamic_shared: dynamic_shared_bytes(kernel) as u32,
                cooperative: kernel.is_cooperative(),
                footprints: footprints(kernel),
                duration: duration(kernel, target),
            };
            let measured = self.prepare(&function, target)?;
            self.functions.push((Arc::new(function), measured));
        }
        if let Some(most) = kernels.iter().filter(|kernel| kernel.takes_table).map(|kernel| kernel.params).max() {
            let (mut address, bytes) = (0, most * size_of::<DevicePtr>());
            // SAFETY: the pointer is to a local.
            self.queue.call("loading kernels", |driver| unsafe { (driver.allocate)(&mut address, bytes) })?;
            self.table = Some(Mutex::new(DevicePtr(address)));
        }
        Ok(())
    }

    /// Takes a cubin, or PTX with a final NUL.
    fn load_image(&mut self, image: &[u8]) -> Result<Handle> {
        let (mut module, mut log) = (Handle::default(), vec![0u8; 16 << 10]);
        let mut options = [CompilerOption::ErrorLog, CompilerOption::ErrorLogBytes, CompilerOption::LineTables];
        let mut values =
            [log.as_mut_ptr().cast(), ptr::without_provenance_mut(log.len() - 1), ptr::without_provenance_mut(1)];
        // SAFETY: the image is whole, each option has its value, and the log is as long as stated.
        let loaded = self.queue.call("loading kernels", |driver| unsafe {
            (driver.load_module)(&mut module, image.as_ptr(), 3, options.as_mut_ptr(), values.as_mut_ptr())
        });
        let log = CStr::from_bytes_until_nul(&log).unwrap_or_default().to_string_lossy();
        loaded.map_err(|error| match error {
            Error::Device(reason) if !log.is_empty() => Error::Device(format!("{reason}:\n{log}")),
            error => error,
        })?;
        self.images.push(module);
        self.image_bytes += image.len();
        Ok(module)
    }

    fn find(&self, image: Handle, name: &str) -> Result<Handle> {
        let (mut function, symbol) = (Handle::default(), CString::new(name).expect("a verified name has no NUL"));
        // SAFETY: the module is loaded, and the pointers are to locals.
        self.queue.call(format_args!("finding kernel {name}"), |driver| unsafe {
            (driver.function)(&mut function, image, symbol.as_ptr())
        })?;
        Ok(function)
    }

    /// Grants a function its shared memory, and asks the driver what it became.
    fn prepare(&self, function: &Function, target: &Target) -> Result<Measured> {
        let &Function { handle, ref name, blocks, threads, dynamic_shared, cooperative, .. } = function;
        let (queue, doing) = (&self.queue, format_args!("preparing kernel {name}"));
        if dynamic_shared > 0 {
            // SAFETY: the function is loaded.
            queue.call(doing, |driver| unsafe {
                (driver.set_function_attribute)(handle, FunctionAttribute::DynamicSharedBytes, dynamic_shared as c_int)
            })?;
        }
        let ask = |which| {
            let mut value = 0;
            // SAFETY: the function is loaded, and the pointer is to a local.
            queue.call(doing, |driver| unsafe { (driver.function_attribute)(&mut value, which, handle) })?;
            Ok::<_, Error>(value as u32)
        };
        let mut each = 0;
        // SAFETY: the function is loaded, and the pointer is to a local.
        queue.call(doing, |driver| unsafe {
            (driver.resident_blocks)(&mut each, handle, threads as c_int, dynamic_shared as usize)
        })?;
        let (resident, max_threads) = (each as u32 * target.processors, ask(FunctionAttribute::MaxThreads)?);
        let over = |why: String| Err(Error::Oversized(self.functions.len(), why));
        if threads > max_threads || resident == 0 {
            return over(format!(
                "kernel {name} has blocks of {threads} threads, and its registers and memory allow {max_threads}"
            ));
        }
        if cooperative && blocks > resident {
            return over(format!(
                "the {blocks} blocks of kernel {name} wait for each other, and this GPU holds only {resident} at once"
            ));
        }
        let (registers, local) = (ask(FunctionAttribute::Registers)?, ask(FunctionAttribute::LocalBytes)?);
        Ok(Measured {
            resources: Resources { registers, local_bytes: local as usize },
            max_threads,
            resident_blocks: each as u32,
        })
    }
}

/// Grid barriers share one counter, and a table hides its addresses.
fn footprints(kernel: &Kernel) -> Option<Vec<Footprint>> {
    let mut found = vec![Footprint::default(); kernel.params];
    for memory in kernel.mems.values() {
        if let Space::Global { param, writable } = memory.space {
            found[param] =
                Footprint { bytes: found[param].bytes.max(memory.bytes()), writes: found[param].writes || writable };
        }
    }
    (!kernel.is_cooperative() && !kernel.takes_table).then_some(found)
}

/// A rough time for the kernel's instructions, whether the whole card or a single thread's pace limits them.
fn duration(kernel: &Kernel, target: &Target) -> Duration {
    let (costs, threads) = (target.costs, f64::from(kernel.blocks) * f64::from(kernel.block_threads));
    let rate = (costs.lane_rate * f64::from(target.processors)).min(threads / costs.instruction);
    Duration::from_nanos((kernel.work as f64 / rate) as u64)
}

impl Module for CudaModule {
    fn launch(&self, kernel: KernelId, args: &[DevicePtr]) -> Result<()> {
        let function = &self.functions[kernel].0;
        let (name, Kernel { params, mems, .. }) = (&function.name, &self.printed.kernels[kernel.index()]);
        if args.len() != *params {
            return Err(Error::Bug(format!("kernel {name} takes {params} arguments, and was given {}", args.len())));
        }
        let push = |direct: &[DevicePtr]| {
            let mapped = function.maps.iter().filter_map(|map| match mems[map.mem].space {
                Space::Global { param, .. } => Some(args[param]),
                _ => None,
            });
            let args = direct.iter().copied().chain(function.takes_control_block.then_some(self.control)).chain(mapped);
            self.batcher.push(Action::Launch(function.clone()), args)
        };
        let Some(table) = self.table.as_ref().filter(|_| function.params < *params).map(lock) else {
            return push(args);
        };
        self.batcher.flush()?;
        self.uploads.upload(*table, &args.iter().flat_map(|arg| arg.0.to_ne_bytes()).collect::<Vec<_>>())?;
        push(&[*table])
    }

    fn spilled_bytes(&self, kernel: KernelId) -> Result<usize> {
        Ok(self.functions[kernel]
            .1
            .resources
            .local_bytes
            .saturating_sub(self.printed.kernels[kernel.index()].local_bytes()))
    }

    fn code_bytes(&self) -> usize {
        self.image_bytes
    }

    fn report(&self, kernel: KernelId) -> KernelReport {
        let (ref function, Measured { resources, max_threads, resident_blocks }) = self.functions[kernel];
        KernelReport {
            max_threads: Some(max_threads),
            occupancy: Some(
                f64::from(resident_blocks * function.threads) / f64::from(self.printed.target.processor_threads),
            ),
            ..self.printed.report(kernel.index(), Some(resources))
        }
    }
}

impl Drop for CudaModule {
    fn drop(&mut self) {
        self.batcher
            .forget(|action| matches!(action, Action::Launch(function) if self.images.contains(&function.image)));
        self.queue.retire(&self.images);
        if let Some(table) = self.table.as_ref().filter(|_| self.queue.drain().is_ok()) {
            // SAFETY: no queued work is left to read the table.
            let _ = self.queue.call("freeing memory", |driver| unsafe { (driver.free)(lock(table).0) });
        }
    }
}
