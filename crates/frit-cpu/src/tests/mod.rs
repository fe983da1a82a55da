//! Kernels written through the builder, run on the device and on a plain evaluator.

mod device;
mod memory;
mod operations;
mod pairs;
mod random;
mod reference;
mod registers;
mod shapes;
mod verifier;

use std::sync::LazyLock;

use frit_kernel::{Address, Binary, Builder, Cell, Kernel, KernelId, Mem, Memory, Reg, Space, Stmt, Ty, eval};
use frit_runtime::{ALIGNMENT, Device};
use frit_types::Direction;
use smallvec::smallvec;

use crate::code::Compiler;
use crate::lanes::LANES;
use crate::machine::Machine;
use crate::{CpuDevice, pair};

const WIDTHS: [usize; 2] = [LANES, 2 * LANES];

/// One for each back end and number of lanes that this processor can run. Each has more threads than the machine may,
/// so that launches are shared wherever the tests run.
static DEVICES: LazyLock<Vec<(Machine, CpuDevice)>> = LazyLock::new(|| {
    Machine::supported()
        .map(|machine| (machine, CpuDevice::with(Compiler::new(machine).unwrap(), 4).unwrap()))
        .collect()
});

/// From the oldest instruction set to the newest.
fn devices(lanes: usize) -> impl Iterator<Item = &'static (Machine, CpuDevice)> {
    DEVICES.iter().filter(move |(machine, _)| machine.lanes == lanes)
}

fn best_device(lanes: usize) -> &'static CpuDevice {
    &devices(lanes).last().unwrap().1
}

/// Pairs each item with each number of lanes.
fn at_each_width<T>(items: impl IntoIterator<Item = T, IntoIter: Clone>) -> impl Iterator<Item = (usize, T)> {
    let items = items.into_iter();
    WIDTHS.into_iter().flat_map(move |lanes| items.clone().map(move |item| (lanes, item)))
}

/// A kernel being written, and the cells that its buffers start with.
struct Case {
    b: Builder<'static>,
    buffers: Vec<(Cell, Vec<u64>)>,
}

impl Case {
    fn new(lanes: usize) -> Self {
        Self { b: Builder::new(best_device(lanes).target()), buffers: vec![] }
    }

    fn buffer(&mut self, cell: Cell, cells: impl IntoIterator<Item = u64>) -> Mem {
        let cells: Vec<u64> = cells.into_iter().map(|bits| bits & u64::MAX >> (64 - 8 * cell.bytes())).collect();
        let space = Space::Global { param: self.buffers.len(), writable: true };
        let mem = self.b.declare(Memory { space, cell, cells: cells.len() });
        self.buffers.push((cell, cells));
        mem
    }

    fn output(&mut self, cell: Cell, cells: usize) -> Mem {
        self.buffer(cell, vec![0x55; cells])
    }

    fn finish(self, instances: usize) -> Ready {
        let (params, target) = (self.buffers.len(), self.b.target);
        let blocks = (instances as u32).div_ceil(target.warp);
        let kernel = Kernel { name: "test".into(), params, blocks, block_threads: target.warp, ..self.b.finish() };
        frit_kernel::verify(&kernel, target).unwrap();
        Ready { kernel, buffers: self.buffers }
    }
}

struct Ready {
    kernel: Kernel,
    buffers: Vec<(Cell, Vec<u64>)>,
}

impl Ready {
    /// Checks every back end that the machine can run.
    fn check(&self) {
        devices(self.kernel.block_threads as usize).for_each(|(_, device)| self.check_on(device));
    }

    /// The same, and also with its blocks in pairs if it is as a plan would have it. They must not race.
    fn check_with_pairs(&self) {
        self.check();
        if self.kernel.block_threads as usize == LANES && pair::can_pair(&self.kernel) {
            let paired = pair::paired(&self.kernel);
            devices(2 * LANES).for_each(|(_, device)| self.check_as(&paired, device));
        }
    }

    fn check_on(&self, device: &CpuDevice) {
        self.check_as(&self.kernel, device);
    }

    /// Runs `kernel` in its place. Compares every cell with the evaluator's, and checks that nothing was written past a
    /// buffer's end.
    fn check_as(&self, kernel: &Kernel, device: &CpuDevice) {
        let mut expected: Vec<Vec<u64>> = self.buffers.iter().map(|(_, cells)| cells.clone()).collect();
        reference::run(&self.kernel, &mut expected);

        let (mut args, mut images) = (vec![], vec![]);
        for (cell, cells) in &self.buffers {
            let mut image: Vec<u8> =
                cells.iter().flat_map(|bits| bits.to_le_bytes().into_iter().take(cell.bytes())).collect();
            image.resize((image.len() + 64).next_multiple_of(ALIGNMENT), 0xaa);
            args.push(device.allocate(image.len()).unwrap());
            device.upload(args[images.len()], &image).unwrap();
            images.push(image);
        }
        let module = device.load(std::slice::from_ref(kernel), &Default::default()).unwrap();
        module.launch(KernelId::from_u32(0), &args).unwrap();
        let text = || format!("{kernel}\n{}", module.report(KernelId::from_u32(0)).code);
        for (param, (mut image, expected)) in images.into_iter().zip(expected).enumerate() {
            device.download(args[param], &mut image).unwrap();
            device.free(args[param], image.len());
            let cell = self.buffers[param].0;
            let (cells, margin) = image.split_at(expected.len() * cell.bytes());
            assert!(margin.iter().all(|&byte| byte == 0xaa), "buffer {param} overflowed in\n{}", text());
            let is_nan = |bits| cell.ty().is_float() && eval::float(cell.ty(), bits).is_nan();
            for (index, (bytes, wanted)) in cells.chunks(cell.bytes()).zip(expected).enumerate() {
                let got = bytes.iter().rev().fold(0, |bits, &byte| bits << 8 | u64::from(byte));
                let agrees = got == wanted || (is_nan(got) && is_nan(wanted));
                assert!(agrees, "cell {index} of buffer {param} is {got:#x}, not {wanted:#x}, in\n{}", text());
            }
        }
    }
}

fn cell_of(ty: Ty) -> Cell {
    match ty {
        Ty::Pred | Ty::I32 => Cell::I32,
        Ty::I64 => Cell::I64,
        Ty::F32 => Cell::F32,
        Ty::F64 => Cell::F64,
    }
}

fn instance(b: &mut Builder) -> Reg {
    let (block, thread) = (b.block(), b.thread());
    let first = b.binary_imm(Binary::Mul, block, b.target.warp.into());
    b.binary(Binary::Add, first, thread)
}

/// Runs `body` in the first `count` instances.
fn for_instances(b: &mut Builder, count: usize, body: impl FnOnce(&mut Builder, Reg)) {
    let instance = instance(b);
    let exists = b.compare_imm(Direction::Lt, instance, count as i64);
    b.when(exists, |b| body(b, instance));
}

/// Runs `body` with a counter that goes from zero up to `iterations`.
fn count_to(b: &mut Builder, iterations: Reg, body: impl FnOnce(&mut Builder, Reg)) {
    let zero = b.int(Ty::I32, 0);
    let counter = b.var(zero);
    let head = |b: &mut Builder| {
        let iteration = b.get(counter);
        b.compare(Direction::Lt, iteration, iterations)
    };
    b.repeat(head, |b| {
        let iteration = b.get(counter);
        body(b, iteration);
        let next = b.binary_imm(Binary::Add, iteration, 1);
        b.set(counter, next);
    });
}

fn load(b: &mut Builder, mem: Mem, index: Reg) -> Reg {
    b.load(Address { mem, index, offset: 0 }, 1)[0]
}

/// A predicate is stored as 0 or 1.
fn store(b: &mut Builder, mem: Mem, index: Reg, mut value: Reg) {
    if b.ty(value) == Ty::Pred {
        let (one, zero) = (b.int(Ty::I32, 1), b.int(Ty::I32, 0));
        value = b.select(value, one, zero);
    }
    b.push(Stmt::Store(Address { mem, index, offset: 0 }, smallvec![value]));
}
