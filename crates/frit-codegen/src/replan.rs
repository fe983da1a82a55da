//! Plans a program again if the code of a loop's kernel turns out much slower than was estimated.
//!
//! Only lowered code shows a kernel's barriers, and the shared memory that limits its occupancy. The plan with that loop
//! on the host is then lowered too, since its own kernels may have such faults, and the better of them is kept.

use frit_ir::Region;
use frit_types::Result;

use crate::Options;
use crate::graph::Graph;
use crate::kernel::{self, Earlier, Made};
use crate::passes::Runner;
use crate::plan::{self, Plan};

/// Each round can open one more level of nested loops.
const MAX_ROUNDS: usize = 3;
/// By what factor a later plan, which has more kernels to compile, must be faster. It is small, because on an H200 the
/// large loop kernels of the benchmark suites exceed their judged times by more than other kernels do their estimates.
const MARGIN: f64 = 1.1;

pub struct Judged<'p> {
    pub plan: Plan<'p>,
    /// The kernel of each of its fusions.
    pub made: Vec<Made>,
    time: f64,
}

pub fn best<'p>(
    graph: &'p Graph<'p>,
    body: &'p Region,
    options: &Options,
    passes: Runner,
    earlier: &mut Earlier,
) -> Result<Judged<'p>> {
    let mut options = options.clone();
    let mut round = |options: &mut Options| -> Result<(Judged<'p>, bool)> {
        let plan = passes.trace.time("plan", || plan::plan(graph, body, passes.target, options));
        let (fusions, runs): (Vec<_>, Vec<_>) = plan.fusions(graph).into_iter().unzip();
        let (made, mut time, known) =
            (kernel::make_all(graph, &fusions, passes, earlier)?, plan.time, options.outrun.len());
        for ((fusion, runs), made) in fusions.iter().zip(runs).zip(&made) {
            time += runs * (made.time - fusion.estimate().time);
            options.outrun.extend(fusion.outrun(made.time));
        }
        tracing::debug!("a plan of {} fusions is judged to take {:.1} us", made.len(), time / 1e3);
        Ok((Judged { plan, made, time }, options.outrun.len() > known))
    };
    let (mut best, mut is_open) = round(&mut options)?;
    for _ in 1..MAX_ROUNDS {
        if !is_open {
            break;
        }
        let next;
        (next, is_open) = round(&mut options)?;
        if MARGIN * next.time < best.time {
            best = next;
        }
    }
    Ok(best)
}
