//! Measures the rates of the machine model on the device that `FRIT_DEVICE` names, and prints each beside the figure in
//! its [`Target`]. A dash marks a rate that the model does without.
//!
//! `cargo run --release -p frit-devices --example calibrate`
//!
//! With `--quick` each microbenchmark only shows that it runs, which a simulator can do too.

mod kernels;

use std::time::{Duration, Instant};

use frit_compile::Settings;
use frit_kernel::{Kernel, KernelId, Target, Team};
use frit_runtime::{Buffer, Device, Module, Pool};
use frit_types::Result;

use crate::kernels::Grid;

/// Each time is the least of so many, since whatever else the machine does can only add to it. A slow
/// microbenchmark has as many as fit in the patience.
const ROUNDS: usize = 25;
const PATIENCE: Duration = Duration::from_millis(200);
/// Enough independent instructions that none waits for another.
const CHAINS: usize = 8;
/// Neighbouring links of a chain of loads are in different lines of any cache.
const LINK_CELLS: usize = 64;

fn main() -> Result<()> {
    let pool = frit_devices::open(&Settings::from_env()?, &[])?;
    let bench = Bench::new(&pool, std::env::args().any(|arg| arg == "--quick"))?;
    println!("{}, with {} processors", pool.device().kind(), bench.target.processors);
    println!("{:44}{:>12}{:>12}", "", "measured", "model");
    bench.launches()?;
    bench.latencies()?;
    bench.rates()?;
    bench.tensor_cores()?;
    bench.transfers()
}

fn show(name: &str, measured: f64, model: impl Into<Option<f64>>) {
    let model = model.into().filter(|model| model.is_finite()).map_or("-".into(), |model| format!("{model:.2}"));
    println!("{name:44}{measured:12.2}{model:>12}");
}

struct Bench<'a> {
    device: &'a dyn Device,
    target: Target,
    is_quick: bool,
    /// Several times as large as any cache. Kernels read the first and write the second.
    buffers: [Buffer; 2],
}

impl<'a> Bench<'a> {
    fn new(pool: &'a Pool, is_quick: bool) -> Result<Self> {
        let mut target = pool.device().actual();
        if is_quick {
            target = Target { processors: 2, own_cache_bytes: 16 << 10, common_cache_bytes: 64 << 10, ..target };
        }
        let zeros = vec![0; 8 * target.common_cache_bytes.next_power_of_two()];
        Ok(Self { device: pool.device(), target, is_quick, buffers: [pool.upload(&zeros)?, pool.upload(&zeros)?] })
    }

    fn launches(&self) -> Result<()> {
        let (costs, calls) = (self.target.costs, self.repeats(1000));
        let empty = self.load(kernels::empty(self.warp()))?;
        let launch = self.time(calls, || self.launch(&*empty))?;
        show("launch, ns", launch, costs.launch);
        // A block is long enough that the processor which launches the kernel cannot take the others' blocks too.
        let busy = |grid| {
            let module = self.load(kernels::multiply_adds(grid, 1, 1, self.repeats(1 << 15)))?;
            self.time(self.repeats(100), || self.launch(&*module))
        };
        show(
            "wake, ns",
            busy(Grid { blocks: self.target.processors, ..self.warp() })? - busy(self.warp())?,
            costs.wake,
        );
        let blocks = self.step(1 << 16, |blocks| kernels::empty(Grid { blocks: blocks as u32, ..self.warp() }))?;
        show("block_start, ns", blocks, costs.block_start);
        let read_back = || self.launch(&*empty).and_then(|()| self.device.download(self.buffers[1].ptr(), &mut [0]));
        show("round_trip, ns", self.time(calls, read_back)? - launch, costs.round_trip);
        Ok(())
    }

    fn latencies(&self) -> Result<()> {
        let (Target { costs, own_cache_bytes, common_cache_bytes, .. }, warp) = (self.target.clone(), self.warp());
        let chain = self.step(1 << 16, |steps| kernels::multiply_adds(warp, 1, 1, steps))?;
        show("instruction, each waiting for the last, ns", chain, costs.instruction);
        if self.target.cached_instructions < usize::MAX {
            let length = self.repeats(3 * self.target.cached_instructions / 2).div_ceil(CHAINS * kernels::UNROLLED);
            let step = self.step(1 << 8, |steps| kernels::multiply_adds(warp, CHAINS, length, steps))?;
            show("far_instruction, ns", step / (CHAINS * length) as f64, costs.far_instruction);
        }
        show("shuffle, ns", self.step(1 << 16, |steps| kernels::shuffles(warp, steps))?, costs.shuffle);
        let barriers = |team| self.step(1 << 13, |steps| kernels::barriers(self.block_each(), team, steps));
        show("block_barrier, ns", barriers(Team::Block)?, costs.block_barrier);
        if self.target.grid_barriers {
            show("grid_barrier, ns", barriers(Team::Grid)?, costs.grid_barrier);
        }
        let levels = [
            ("near_load, ns", own_cache_bytes / 4, costs.near_load),
            ("load, ns", common_cache_bytes / 8, costs.load),
            ("far_load, ns", self.buffers[0].bytes(), costs.far_load),
        ];
        for (name, bytes, model) in levels {
            let links = self.write_chain(bytes)?;
            show(name, self.step(links.max(1 << 14), |steps| kernels::chase(warp, bytes, steps))?, model);
        }
        Ok(())
    }

    fn rates(&self) -> Result<()> {
        let (costs, full, processors) = (self.target.costs, self.full(), f64::from(self.target.processors));
        let threads = f64::from(full.blocks * full.threads) / processors;
        let step = self.step(1 << 18, |steps| kernels::multiply_adds(full, CHAINS, 1, steps))?;
        show("lane_rate, instructions/ns", threads * CHAINS as f64 / step, costs.lane_rate);

        let bytes = self.buffers[0].bytes();
        let copy = self.load(kernels::copy(full, bytes))?;
        show("bandwidth, bytes/ns", 2.0 * bytes as f64 / self.time(1, || self.launch(&*copy))?, costs.bandwidth);
        let (cached, each) = (self.target.common_cache_bytes.next_power_of_two() / 8, full.access_bytes() as f64);
        let step = self.step(1 << 12, |steps| kernels::reads(full, cached, steps))?;
        show("feed_bandwidth, bytes/ns", threads * each / step, costs.feed_bandwidth);
        let shared = |stride| self.step(1 << 12, |steps| kernels::shared_reads(full, stride, steps));
        let step = shared(1)?;
        show("shared_bandwidth, bytes/ns", threads * each / step, costs.shared_bandwidth);
        let in_one_bank = costs.shared_bandwidth * each / (4 * self.target.shared_banks) as f64;
        show("the same with all lanes in one bank", threads * each / shared(kernels::ONE_BANK)?, in_one_bank);

        let atomics = [
            ("atomic_rate, adds/ns", cached, costs.atomic_rate),
            ("cell_atomic_rate, adds/ns", 4, costs.cell_atomic_rate),
        ];
        for (name, bytes, model) in atomics {
            show(name, threads * processors / self.step(1 << 8, |steps| kernels::atomics(full, bytes, steps))?, model);
        }
        Ok(())
    }

    fn tensor_cores(&self) -> Result<()> {
        let Some(units) = self.target.tensor_cores else { return Ok(()) };
        let grid = self.block_each();
        let rate = |by_warpgroups| {
            let step = self.step(1 << 12, |steps| kernels::matmuls(grid, by_warpgroups, steps));
            step.map(|step| f64::from(grid.threads / self.target.warp) * kernels::WARP_MULTIPLICATIONS / step)
        };
        let by_warps = rate(false)?;
        show("tensor cores' rate, multiplications/ns", by_warps, units.rate);
        if units.warpgroup.is_some() {
            show("warpgroup_gain", rate(true)? / by_warps, units.warpgroup_gain);
        }
        Ok(())
    }

    fn transfers(&self) -> Result<()> {
        let (mut data, buffer) = (vec![1; self.buffers[0].bytes()], self.buffers[0].ptr());
        let bytes = data.len() as f64;
        show("upload, bytes/ns", bytes / self.time(1, || self.device.upload(buffer, &data))?, None);
        show("download, bytes/ns", bytes / self.time(1, || self.device.download(buffer, &mut data))?, None);
        Ok(())
    }

    fn warp(&self) -> Grid<'_> {
        Grid { target: &self.target, blocks: 1, threads: self.target.warp }
    }

    /// A block of the usual size on each processor.
    fn block_each(&self) -> Grid<'_> {
        let threads = (8 * self.target.warp).min(self.target.max_block_threads);
        Grid { blocks: self.target.processors, threads, ..self.warp() }
    }

    /// As many such blocks as are resident at once.
    fn full(&self) -> Grid<'_> {
        let grid = self.block_each();
        Grid { blocks: grid.blocks * (self.target.processor_threads / grid.threads), ..grid }
    }

    /// Links the start of the first buffer into one cycle, in an order that no prefetcher follows. Gives its length.
    fn write_chain(&self, bytes: usize) -> Result<usize> {
        let (mut cells, links) = (vec![0u32; bytes / 4], 1usize << (bytes / 4 / LINK_CELLS).ilog2());
        // A linear congruential generator with a full period.
        (0..links).for_each(|link| cells[link * LINK_CELLS] = ((link * 1_664_525 + 1) % links * LINK_CELLS) as u32);
        let data: Vec<u8> = cells.into_iter().flat_map(u32::to_ne_bytes).collect();
        self.device.upload(self.buffers[0].ptr(), &data).map(|()| links)
    }

    fn repeats(&self, count: usize) -> usize {
        if self.is_quick { kernels::UNROLLED } else { count }
    }

    fn load(&self, kernel: Kernel) -> Result<Box<dyn Module>> {
        frit_kernel::verify(&kernel, &self.target)?;
        self.device.load(&[kernel], &Default::default())
    }

    fn launch(&self, module: &dyn Module) -> Result<()> {
        module.launch(KernelId::from_u32(0), &self.buffers.each_ref().map(Buffer::ptr))
    }

    /// The nanoseconds of one step of a kernel: what twice as many steps add, so that all else cancels.
    fn step(&self, steps: usize, kernel: impl Fn(usize) -> Kernel) -> Result<f64> {
        let time = |steps| self.load(kernel(steps)).and_then(|module| self.time(1, || self.launch(&*module)));
        let steps = self.repeats(steps);
        Ok((time(2 * steps)? - time(steps)?) / steps as f64)
    }

    /// The nanoseconds for each of `calls` calls, until their work is done.
    fn time(&self, calls: usize, mut call: impl FnMut() -> Result<()>) -> Result<f64> {
        let (mut least, began) = (Duration::MAX, Instant::now());
        for _ in 0..if self.is_quick { 1 } else { ROUNDS } {
            let start = Instant::now();
            (0..calls).try_for_each(|_| call())?;
            self.device.fence()?.map_or(Ok(()), |fence| fence.wait())?;
            least = least.min(start.elapsed());
            if began.elapsed() > PATIENCE {
                break;
            }
        }
        Ok(least.as_nanos() as f64 / calls as f64)
    }
}
