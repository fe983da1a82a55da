//! Runs the passes, and does without one that breaks the program.

use frit_ir::Program;
use frit_opt::{Context, PASSES, Pass};
use frit_types::{Error, Result};

use crate::fallback::{excuse, guarded};
use crate::pipeline::Job;

pub fn optimise(job: &Job) -> Result<Program> {
    job.clock.time("verify", || frit_ir::verify(job.input))?;
    let mut skipped = Vec::new();
    loop {
        match attempt(job, &skipped) {
            Ok(program) => return Ok(program),
            Err((Some(pass), fault @ Error::Bug(_))) => {
                excuse(job, fault, pass.name, pass.is_optional.then_some("without that pass"))?;
                skipped.push(pass.name);
            }
            Err((_, error)) => return Err(error),
        }
    }
}

/// A pass consumes its program, so the work starts again from the input.
fn attempt(job: &Job, skipped: &[&str]) -> Result<Program, (Option<&'static Pass>, Error)> {
    let target = job.pool.device().target();
    let context = Context {
        choose_library: &|problem, in_loop| job.libraries.choose(problem, in_loop),
        least_scores: job.settings.budgets.shrink(target).least_flash_scores,
        is_simd: target.is_simd(),
        sorting_threads: target.max_block_threads.min(256) as usize,
        is_deterministic: job.settings.codegen.deterministic,
        branch_bytes: ((target.costs.round_trip + 2.0 * target.costs.launch) * target.costs.bandwidth) as usize,
        latency: target.costs.instruction,
        // A CPU's number of threads is nominal, and a loop may get only one.
        throughput: target.costs.lane_rate * if target.is_simd() { 1.0 } else { target.processors.into() },
    };
    let mut program = job.input.clone();
    for (number, pass) in (1..).zip(PASSES).filter(|(_, pass)| !skipped.contains(&pass.name)) {
        let culprit = format_args!("the pass `{}` broke {}", pass.name, job.input.name);
        let run = || guarded(culprit, || Ok((pass.run)(program, &context)));
        program = job.clock.time(pass.name, run).map_err(|fault| (Some(pass), fault))?;
        if job.settings.broken.as_deref() == Some(pass.name) {
            damage(&mut program);
        }
        job.dump
            .write(&format!("{number:02}-{}.ir", pass.name), format_args!("{program:#}"))
            .map_err(|error| (None, error))?;
        let verify = || guarded(culprit, || frit_ir::verify(&program).map_err(|error| Error::Bug(error.finding())));
        job.clock.time("verify", verify).map_err(|fault| (Some(pass), fault))?;
    }
    Ok(program)
}

/// What a faulty pass might do, for tests: the last op's first operand gets another shape.
fn damage(program: &mut Program) {
    if let Some(&operand) = program.body.ops.last().and_then(|op| op.operands.first()) {
        program.types[operand].shape.push(2);
    }
}
