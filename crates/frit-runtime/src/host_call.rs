//! Calls to the libraries that are built in, which work in the host's memory.

mod routines;

use frit_gemm::Machine;
use frit_types::{Convolution, Matmul, Problem, Result};
use frit_workers::Threads;

use self::routines::Routines;
use crate::{Buffer, Callable, Pool, Watch};

pub struct HostCall(Work);

enum Work {
    Routines(Routines),
    Matmul(Matmul),
    Convolution(Convolution),
}

impl HostCall {
    pub fn new(problem: &Problem) -> Self {
        Self(match problem {
            Problem::Routine(sized) => Work::Routines(Routines::new(sized)),
            Problem::Matmul(matmul) => Work::Matmul(*matmul),
            Problem::Convolution(convolution) => Work::Convolution(convolution.clone()),
        })
    }

    /// The arrays are aligned for their elements.
    pub fn solve(&self, args: &[&[u8]], results: &mut [&mut [u8]], threads: Threads, watch: Watch) -> Result<()> {
        // After an interrupt, the parts that remain are left out.
        let watchful = |count: usize, work: &(dyn Fn() + Sync)| {
            threads(count, &|| {
                if !watch.is_interrupted() {
                    work();
                }
            });
        };
        let machine = Machine::new(&watchful, frit_workers::cores());
        match &self.0 {
            Work::Routines(routines) => return routines.solve(args, results, threads, watch),
            Work::Matmul(matmul) => machine.multiply(matmul, args, results[0]),
            Work::Convolution(convolution) => machine.convolve(convolution, [args[0], args[1]], results[0]),
        }
        watch.check()
    }
}

/// For a device with memory of its own: the arrays are copied to the host and back.
impl Callable for HostCall {
    fn run(&self, pool: &Pool, args: &[Buffer], results: &[Buffer]) -> Result<()> {
        let watch = pool.watch();
        let room = |buffer: &Buffer| vec![0u64; buffer.bytes().div_ceil(size_of::<u64>())];
        let mut memory: Vec<Vec<u64>> = args.iter().chain(results).map(room).collect();
        let arrays = memory.iter_mut().zip(args.iter().chain(results));
        let mut arrays: Vec<&mut [u8]> =
            arrays.map(|(words, buffer)| &mut bytemuck::cast_slice_mut(words)[..buffer.bytes()]).collect();
        let (inputs, outputs) = arrays.split_at_mut(args.len());
        args.iter().zip(&mut *inputs).try_for_each(|(arg, input)| arg.download(input))?;
        self.solve(&inputs.iter().map(|input| &**input).collect::<Vec<_>>(), outputs, &on_new_threads, watch)?;
        let mut filled = results.iter().zip(outputs).filter(|(_, output)| !output.is_empty());
        filled.try_for_each(|(result, output)| pool.device().upload(result.ptr(), output))
    }
}

/// The [`Threads`] of a caller that keeps none.
fn on_new_threads(count: usize, work: &(dyn Fn() + Sync)) {
    frit_workers::map(0..count, count, |_| work());
}
