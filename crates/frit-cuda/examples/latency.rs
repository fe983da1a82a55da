//! Measures the fixed costs that the planner's cost model assumes of a GPU, and the speed of transfers.

use std::time::Instant;

use frit_cuda::{AssemblerSettings, CudaDevice};
use frit_kernel::{Binary, Builder, Kernel, KernelId, Stmt, Target, Team, Ty};
use frit_runtime::Device;
use frit_types::{Direction, Result};

const BARRIERS: i64 = 10_000;
const TRANSFER_BYTES: usize = 256 << 20;

fn barriers(target: &Target, team: Team, iterations: i64, blocks: u32, block_threads: u32) -> Kernel {
    let mut b = Builder::new(target);
    let zero = b.int(Ty::I32, 0);
    let done = b.var(zero);
    let head = |b: &mut Builder| {
        let before = b.get(done);
        let after = b.binary_imm(Binary::Add, before, 1);
        b.set(done, after);
        b.compare_imm(Direction::Lt, before, iterations)
    };
    b.repeat(head, |b| b.push(Stmt::Barrier(team)));
    Kernel { name: "barriers".into(), params: 4, blocks, block_threads, ..b.finish() }
}

/// Microseconds for each of `calls` calls: until they return, and until their work is done. Medians of nine rounds.
fn time(device: &dyn Device, calls: u32, mut call: impl FnMut() -> Result<()>) -> Result<[f64; 2]> {
    let mut times = [vec![], vec![]];
    for _ in 0..9 {
        let start = Instant::now();
        (0..calls).try_for_each(|_| call())?;
        times[0].push(start.elapsed());
        device.fence()?.map_or(Ok(()), |fence| fence.wait())?;
        times[1].push(start.elapsed());
    }
    Ok(times.map(|mut times| times.select_nth_unstable(4).1.as_secs_f64() * 1e6 / f64::from(calls)))
}

fn main() -> Result<()> {
    let start = Instant::now();
    let device = &CudaDevice::open(&AssemblerSettings::default())?;
    let (target, first) = (device.target(), KernelId::from_u32(0));
    println!("{}, opened in {:.0?}: {target:?}", device.kind(), start.elapsed());
    let buffer = device.allocate(TRANSFER_BYTES)?;
    let args = [buffer; 4];

    for (name, team) in [("empty launch", Team::Block), ("empty cooperative launch", Team::Grid)] {
        let kernels = [barriers(target, team, 0, target.processors, 256)];
        let [load, _] = time(device, 1, || device.load(&kernels, &Default::default()).map(drop))?;
        let module = device.load(&kernels, &Default::default())?;
        let [host, total] = time(device, 500, || module.launch(first, &args))?;
        let [iteration, _] =
            time(device, 500, || module.launch(first, &args).and_then(|()| device.download(buffer, &mut [0])))?;
        println!("{name}: {host:.2} us on the host, {total:.2} us in all, {iteration:.2} us with a flag read back");
        println!("  printed, assembled and loaded in {:.1} ms", load / 1e3);
    }
    for (team, blocks) in [(Team::Block, 1), (Team::Grid, 8), (Team::Grid, target.processors)] {
        for threads in [128, 1024] {
            let module = device.load(&[barriers(target, team, BARRIERS, blocks, threads)], &Default::default())?;
            let [_, total] = time(device, 1, || module.launch(first, &args))?;
            println!("{team} barrier, {blocks} blocks of {threads}: {:.3} us", total / BARRIERS as f64);
        }
    }
    let [host, total] = time(device, 500, || device.upload(buffer, &[1; 4]))?;
    println!("upload of 4 bytes: {host:.2} us on the host, {total:.2} us in all");
    println!("fence: {:.2} us", time(device, 500, || device.fence().map(drop))?[0]);
    let mut data = vec![1; TRANSFER_BYTES];
    let rate = |[_, total]: [f64; 2]| TRANSFER_BYTES as f64 / total / 1e3;
    println!("upload: {:.1} GB/s", rate(time(device, 1, || device.upload(buffer, &data))?));
    println!("download: {:.1} GB/s", rate(time(device, 1, || device.download(buffer, &mut data))?));
    Ok(())
}
