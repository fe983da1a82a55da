use std::env;
use std::sync::LazyLock;

use frit_cuda::{AssemblerChoice, AssemblerSettings, CudaDevice, inspect};
use frit_kernel::{Address, Binary, Builder, Cell, Kernel, KernelId, Mem, Memory, Reg, Space, Stmt, Target};
use frit_runtime::{ALIGNMENT, Device};
use frit_sim::SimDevice;

pub fn has_gpu() -> bool {
    env::var("FRIT_DEVICE").is_ok_and(|device| device == "gpu")
}

pub fn real_ptxas() -> AssemblerSettings {
    let ptxas = env::var_os("FRIT_PTXAS").map(Into::into);
    AssemblerSettings { choice: AssemblerChoice::Ptxas, ptxas, ..AssemblerSettings::default() }
}

pub static DEVICES: LazyLock<Vec<Box<dyn Device>>> = LazyLock::new(open_devices);

pub fn open_devices() -> Vec<Box<dyn Device>> {
    let mut devices: Vec<Box<dyn Device>> = vec![Box::new(SimDevice::new(Target::nvidia(90)))];
    if has_gpu() {
        let open = || CudaDevice::open(&real_ptxas()).unwrap();
        devices.push(Box::new(open()));
        devices.push(Box::new(open().posing_as(75)));
    }
    devices
}

/// Builds a kernel that has one argument for each global memory.
pub fn kernel(blocks: u32, block_threads: u32, build: impl FnOnce(&mut Builder)) -> Kernel {
    let target = Target::nvidia(90);
    let mut builder = Builder::new(&target);
    build(&mut builder);
    let kernel = builder.finish();
    let params = kernel.mems.values().filter(|memory| matches!(memory.space, Space::Global { .. })).count();
    Kernel { name: "test".into(), params, blocks, block_threads, ..kernel }
}

pub trait Shorthand {
    fn input(&mut self, param: usize, cell: Cell, cells: usize) -> Mem;
    fn output(&mut self, param: usize, cell: Cell, cells: usize) -> Mem;
    fn read(&mut self, mem: Mem, index: Reg, offset: i64) -> Reg;
    fn write(&mut self, mem: Mem, index: Reg, offset: i64, value: Reg);
    /// This thread's number in the grid.
    fn id(&mut self, block_threads: u32) -> Reg;
}

impl Shorthand for Builder<'_> {
    fn input(&mut self, param: usize, cell: Cell, cells: usize) -> Mem {
        self.declare(Memory { space: Space::Global { param, writable: false }, cell, cells })
    }

    fn output(&mut self, param: usize, cell: Cell, cells: usize) -> Mem {
        self.declare(Memory { space: Space::Global { param, writable: true }, cell, cells })
    }

    fn read(&mut self, mem: Mem, index: Reg, offset: i64) -> Reg {
        self.load(Address { mem, index, offset }, 1)[0]
    }

    fn write(&mut self, mem: Mem, index: Reg, offset: i64, value: Reg) {
        self.push(Stmt::Store(Address { mem, index, offset }, [value].into_iter().collect()));
    }

    fn id(&mut self, block_threads: u32) -> Reg {
        let (block, thread) = (self.block(), self.thread());
        let first = self.binary_imm(Binary::Mul, block, block_threads.into());
        self.binary(Binary::Add, first, thread)
    }
}

/// Runs a kernel on every device. Arguments start with the cells in `initial`, and zeros after those. `check` is given
/// the device's name and the final cells of every argument.
pub fn run(kernel: &Kernel, initial: &[&[u64]], check: impl Fn(&str, &[Vec<u64>])) {
    let kernels = std::slice::from_ref(kernel);
    for target in [75, 86, 90].map(Target::nvidia) {
        inspect(kernels, &target, &real_ptxas(), &Default::default())
            .unwrap_or_else(|error| panic!("{}: {error}", target.architecture));
    }
    let views: Vec<_> = kernel.mems.values().filter(|memory| matches!(memory.space, Space::Global { .. })).collect();
    for device in DEVICES.iter() {
        let size = |view: &Memory| view.bytes().next_multiple_of(ALIGNMENT);
        let args: Vec<_> = views.iter().map(|view| device.allocate(size(view)).unwrap()).collect();
        for (param, view) in views.iter().enumerate() {
            let cells = initial.get(param).copied().unwrap_or_default().iter();
            let mut bytes: Vec<u8> =
                cells.flat_map(|cell| cell.to_le_bytes().into_iter().take(view.cell.bytes())).collect();
            bytes.resize(size(view), 0);
            device.upload(args[param], &bytes).unwrap();
        }
        device.load(kernels, &Default::default()).unwrap().launch(KernelId::from_u32(0), &args).unwrap();
        let download = |(view, &arg): (&&Memory, _)| {
            let mut bytes = vec![0; view.cells * view.cell.bytes()];
            device.download(arg, &mut bytes).unwrap();
            device.free(arg, size(view));
            let cell = |bytes: &[u8]| bytes.iter().rev().fold(0, |cell, &byte| cell << 8 | u64::from(byte));
            bytes.chunks(view.cell.bytes()).map(cell).collect()
        };
        let results: Vec<Vec<u64>> = views.iter().zip(&args).map(download).collect();
        check(&format!("{} ({})", device.kind(), device.target().architecture), &results);
    }
}

/// Checks that cell `i` of the last argument ends as `expected(i)`.
pub fn expect(kernel: &Kernel, initial: &[&[u64]], expected: impl Fn(usize) -> u64) {
    run(kernel, initial, |device, results| {
        for (i, &cell) in results.last().unwrap().iter().enumerate() {
            assert_eq!(cell, expected(i), "cell {i} on {device}");
        }
    });
}

/// Well mixed bits that depend only on `i`.
pub fn noise(i: usize) -> u64 {
    let mix = |x: u64| (x ^ x >> 31).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    mix(mix(mix(i as u64 + 1))).rotate_left(24)
}
