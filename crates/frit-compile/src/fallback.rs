//! Plans a program until its kernels fit the device, and works round Frit's own faults.

use std::collections::BTreeSet;
use std::fmt::Arguments;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Mutex, PoisonError};

use cranelift_entity::EntityRef;
use frit_codegen::{Culprit, Earlier, Options, Records, Trace};
use frit_ir::Program;
use frit_kernel::{Kernel, KernelId, Schedule, Step, Stmt, walk};
use frit_runtime::{Executable, Loading};
use frit_types::{Error, Result};

use crate::dump::Dump;
use crate::pipeline::Job;

/// A kernel spills *badly* from this many bytes for each thread, which no longer stay in a processor's cache. A loop is
/// allowed more, since cutting it costs a launch on every iteration.
const BAD_SPILL: usize = 4 << 10;
const BAD_SPILL_IN_LOOP: usize = 16 << 10;

/// Each round cuts only the kernels that did not fit, and ends when they all do, or when each of them is one op.
pub fn fit(job: &Job, program: &Program) -> Result<(Schedule, Executable)> {
    let mut options = job.settings.codegen.clone();
    // Verifying after every kernel pass is slow, so otherwise only a fault in a finished kernel starts it.
    let mut verifies = job.settings.strict || job.dump.is_wanted();
    // Later rounds must not lower or assemble again the kernels that they leave alone. A CPU's always fit.
    let is_host = job.pool.device().is_host();
    let cache = if is_host { job.settings.cache() } else { job.settings.cache().or_in_memory() };
    let mut earlier = Earlier::default();
    loop {
        let planned = plan(job, program, &options, verifies, &mut earlier);
        if planned.is_err() {
            earlier = Earlier::default();
        }
        let schedule = match planned {
            Ok(schedule) => schedule,
            Err((None, Error::Bug(_))) if !verifies => {
                verifies = true;
                continue;
            }
            Err((Some(Culprit { pass, is_optional: true }), fault)) => {
                excuse(job, fault, pass, Some("without that pass"))?;
                options.skipped.push(pass);
                continue;
            }
            Err((_, fault @ Error::Bug(_))) => {
                excuse(job, fault, "schedule", (!options.unfused).then_some("with one kernel for each op"))?;
                options.unfused = true;
                continue;
            }
            Err((_, error)) => return Err(error),
        };
        let spills = |executable: Executable| {
            let spilled = schedule.kernels.keys().map(|id| executable.spilled_bytes(id));
            Ok((job.clock.time("load", || spilled.collect::<Result<Vec<_>>>())?, executable))
        };
        let loading = Loading { cache: cache.clone(), ..job.loading(&schedule) };
        let (spills, executable) = match job.load(&schedule, &loading).and_then(spills) {
            Err(Error::Oversized(kernel, why)) if cut(&schedule, KernelId::new(kernel), &why, &mut options) => continue,
            Err(Error::Oversized(_, why)) => return Err(Error::Device(why)),
            outcome => outcome?,
        };
        let mut is_cut = false;
        for ((id, kernel), spilled) in schedule.kernels.iter().zip(spills) {
            if spilled >= BAD_SPILL && (spilled >= BAD_SPILL_IN_LOOP || !has_loop(kernel)) {
                is_cut |= cut(&schedule, id, &format!("{id} spills {spilled} bytes for each thread"), &mut options);
            } else if !job.settings.budgets.allow(kernel) {
                is_cut |= cut(&schedule, id, &format!("{id} is over its budget of values"), &mut options);
            }
        }
        if !is_cut {
            return Ok((schedule, executable));
        }
    }
}

fn has_loop(kernel: &Kernel) -> bool {
    let mut found = false;
    walk(&kernel.body, &mut |stmt| found |= matches!(stmt, Stmt::Loop { .. }));
    found
}

/// Fails with the kernel pass that is to blame, if that is known.
fn plan(
    job: &Job,
    program: &Program,
    options: &Options,
    verifies: bool,
    earlier: &mut Earlier,
) -> Result<Schedule, (Option<Culprit>, Error)> {
    let target = &job.settings.budgets.shrink(job.pool.device().target());
    let lowering = format_args!("lowering broke {}", program.name);
    let trace =
        Trace { keeps_text: job.dump.is_wanted(), verifies, broken: job.settings.broken.clone(), ..Trace::default() };
    let schedule = job.clock.time("schedule", || {
        guarded(lowering, || match job.settings.broken.as_deref() {
            Some("schedule") if !options.unfused => Err(Error::Bug("a test asked it to".into())),
            _ => frit_codegen::schedule(program, target, options, &trace, earlier),
        })
    });
    let Records { texts, times, culprit } = trace.take_records();
    times.iter().for_each(|(step, time)| tracing::debug!("within schedule, {step} took {time:.2?}"));
    let finish = || {
        job.dump.replace_plan(&texts)?;
        let schedule = schedule?;
        job.dump.write_schedule(&schedule)?;
        let verify = |kernel| frit_kernel::verify(kernel, target).map_err(|error| Error::Bug(error.finding()));
        job.clock.time("verify", || guarded(lowering, || schedule.kernels.values().try_for_each(verify)))?;
        Ok(schedule)
    };
    finish().map_err(|error| (culprit, error))
}

/// Halves the number of stages that may share a kernel with any of this one's. Returns whether that changes anything.
fn cut(schedule: &Schedule, kernel: KernelId, why: &str, options: &mut Options) -> bool {
    let mut is_tighter = false;
    for step in schedule.all_steps() {
        let Step::Launch(launch) = step else { continue };
        for &stage in launch.stages.iter().filter(|_| launch.kernel == kernel) {
            let limit = options.limits.entry(stage).or_insert(usize::MAX);
            is_tighter |= launch.stages.len() / 2 < *limit;
            *limit = (launch.stages.len() / 2).min(*limit);
        }
    }
    if is_tighter {
        tracing::info!("planning a region again, because {why}");
    }
    is_tighter
}

/// Turns a panic into a fault, and puts the culprit's name on any fault.
pub fn guarded<T>(culprit: Arguments<'_>, work: impl FnOnce() -> Result<T>) -> Result<T> {
    match catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|panic| Err(Error::from_panic(&*panic))) {
        Err(Error::Bug(finding)) => Err(Error::Bug(format!("{culprit}: {finding}"))),
        outcome => outcome,
    }
}

/// Decides whether a compilation goes on `otherwise` after a fault in a stage. The first fault of each stage in a
/// process leaves a reproducer.
pub fn excuse(job: &Job, fault: Error, stage: &'static str, otherwise: Option<&str>) -> Result<()> {
    static REPORTED: Mutex<BTreeSet<&str>> = Mutex::new(BTreeSet::new());
    if job.settings.strict {
        return Err(fault);
    }
    let reproducer = || match Dump::reproducer(job.input) {
        Ok(folder) => format!("`FRIT_STRICT=1 frit run {}` replays it", folder.display()),
        Err(error) => format!("there is no reproducer: {error}"),
    };
    let Some(otherwise) = otherwise else { return Err(Error::Bug(format!("{}; {}", fault.finding(), reproducer()))) };
    if REPORTED.lock().unwrap_or_else(PoisonError::into_inner).insert(stage) {
        eprintln!("frit: {fault}. Compiling again {otherwise}, which may run slower; {}", reproducer());
    }
    _ = job.has_faulted.set(());
    Ok(())
}
