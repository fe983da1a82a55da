//! The simulator, reporting its kernels as the GPU that it stands for would.

use std::sync::{Arc, OnceLock};

use cranelift_entity::EntityRef;
use frit_cuda::AssemblerSettings;
use frit_kernel::{Kernel, KernelId, Target};
use frit_runtime::{Device, DevicePtr, Fence, KernelReport, Loading, Module};
use frit_sim::SimDevice;
use frit_types::Result;

/// A kernel with fewer registers in its IR is taken not to spill much, so that most programs need no assembler.
const MAY_SPILL: usize = 4000;

pub struct Simulated {
    simulator: SimDevice,
    assembler: Arc<AssemblerSettings>,
}

impl Simulated {
    pub fn new(target: Target, assembler: AssemblerSettings) -> Self {
        Self { simulator: SimDevice::new(target), assembler: Arc::new(assembler) }
    }
}

impl Device for Simulated {
    fn kind(&self) -> &str {
        self.simulator.kind()
    }

    fn target(&self) -> &Target {
        self.simulator.target()
    }

    fn code_extension(&self) -> &'static str {
        "ptx"
    }

    fn allocate(&self, bytes: usize) -> Result<DevicePtr> {
        self.simulator.allocate(bytes)
    }

    fn free(&self, ptr: DevicePtr, bytes: usize) {
        self.simulator.free(ptr, bytes);
    }

    fn memory(&self) -> Option<(usize, usize)> {
        self.simulator.memory()
    }

    fn upload(&self, to: DevicePtr, data: &[u8]) -> Result<()> {
        self.simulator.upload(to, data)
    }

    fn download(&self, from: DevicePtr, data: &mut [u8]) -> Result<()> {
        self.simulator.download(from, data)
    }

    fn copy(&self, to: DevicePtr, from: DevicePtr, bytes: usize) -> Result<()> {
        self.simulator.copy(to, from, bytes)
    }

    fn assembles_on_demand(&self) -> bool {
        true
    }

    fn load(&self, kernels: &[Kernel], loading: &Loading) -> Result<Box<dyn Module>> {
        let module = Inspected {
            simulated: self.simulator.load(kernels, loading)?,
            kernels: kernels.into(),
            loading: loading.clone(),
            target: self.target().clone(),
            assembler: self.assembler.clone(),
            reports: OnceLock::new(),
        };
        // An edit must not go unnoticed.
        if loading.copies.iter().any(Option::is_some) {
            module.reports()?;
        }
        Ok(Box::new(module))
    }

    fn fence(&self) -> Result<Option<Box<dyn Fence>>> {
        self.simulator.fence()
    }

    fn interrupt(&self) -> Result<()> {
        self.simulator.interrupt()
    }
}

struct Inspected {
    simulated: Box<dyn Module>,
    kernels: Vec<Kernel>,
    loading: Loading,
    target: Target,
    assembler: Arc<AssemblerSettings>,
    /// The assembler takes far longer than the rest of a compilation, so it runs only if someone asks.
    reports: OnceLock<Result<Vec<KernelReport>>>,
}

impl Inspected {
    fn reports(&self) -> Result<&Vec<KernelReport>> {
        let inspect = || frit_cuda::inspect(&self.kernels, &self.target, &self.assembler, &self.loading);
        self.reports.get_or_init(inspect).as_ref().map_err(Clone::clone)
    }
}

impl Module for Inspected {
    fn launch(&self, kernel: KernelId, args: &[DevicePtr]) -> Result<()> {
        self.simulated.launch(kernel, args)
    }

    fn report(&self, kernel: KernelId) -> KernelReport {
        self.simulated.report(kernel)
    }

    fn inspect(&self, kernel: KernelId) -> Result<KernelReport> {
        Ok(self.reports()?[kernel.index()].clone())
    }

    fn spilled_bytes(&self, id: KernelId) -> Result<usize> {
        let kernel = &self.kernels[id.index()];
        Ok(if kernel.regs.len() < MAY_SPILL {
            0
        } else {
            self.reports()?[id.index()].local_bytes.saturating_sub(kernel.local_bytes())
        })
    }
}
