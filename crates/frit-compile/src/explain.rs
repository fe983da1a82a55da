//! What a program became.

use std::time::{Duration, Instant};

use frit_kernel::{Kernel, KernelId, Launch, Remark, Scope, Step};
use frit_runtime::KernelReport;
use frit_types::{Call, Result};

use crate::{Compiled, launches};

#[derive(Clone, Debug)]
pub struct Explanation {
    /// In the order of their first launches. A kernel that is launched from several places appears once.
    pub kernels: Vec<KernelSummary>,
    /// The most kernels, library calls and copies that one call executes when no error callback fires; `None` if data
    /// decides.
    pub launches: Option<u64>,
    /// Why each loop that is not at thread scope is not, and what libraries are called for.
    pub notes: Vec<String>,
    pub timings: Vec<(&'static str, Duration)>,
}

#[derive(Clone, Debug)]
pub struct KernelSummary {
    pub id: KernelId,
    pub name: String,
    pub scope: Scope,
    pub blocks: u32,
    pub block_threads: u32,
    /// The `file:line` of each of its ops, without repeats.
    pub source: Vec<String>,
    /// Why its last op was not fused into what follows.
    pub boundary: String,
    /// The size of the arrays that it reads or writes.
    pub bytes: usize,
    pub report: KernelReport,
}

impl Compiled {
    pub fn explain(&self) -> Result<Explanation> {
        let (schedule, start) = (self.executable.schedule(), Instant::now());
        let mut kernels: Vec<KernelSummary> = Vec::new();
        let steps = schedule.all_steps();
        for step in &steps {
            let &Step::Launch(Launch { kernel: id, scope, ref source, ref boundary, .. }) = *step else { continue };
            let position = kernels.iter().position(|summary| summary.id == id).unwrap_or(kernels.len());
            if position == kernels.len() {
                let &Kernel { ref name, blocks, block_threads, .. } = &schedule.kernels[id];
                let (name, report) = (name.clone(), self.executable.report(id)?);
                kernels.push(KernelSummary {
                    id,
                    name,
                    scope,
                    blocks,
                    block_threads,
                    source: Vec::new(),
                    boundary: boundary.clone(),
                    bytes: schedule.kernels[id].global_bytes(),
                    report,
                });
            }
            let lines = &mut kernels[position].source;
            for frame in source.iter().filter_map(|&loc| schedule.locations[loc].frames.first()) {
                let line = frame.to_string();
                if !lines.contains(&line) {
                    lines.push(line);
                }
            }
        }
        let note = |Remark { subject, text, cause }: &Remark| {
            let cause = cause.map(|loc| format!(" ({})", schedule.locations[loc])).unwrap_or_default();
            format!("The loop at {} {text}{cause}.", schedule.locations[*subject])
        };
        let mut notes: Vec<String> = schedule.remarks.iter().map(note).collect();
        for step in steps {
            let Step::Call { call, results, .. } = step else { continue };
            let (Call { library, problem }, loc) = (&schedule.calls[*call], schedule.slots[results[0]].loc);
            let note = format!("The `{}` at {} is a call to {library}.", problem.name(), schedule.locations[loc]);
            if !notes.contains(&note) {
                notes.push(note);
            }
        }
        let mut timings = self.timings.clone();
        timings.extend(self.executable.pool().device().assembles_on_demand().then(|| ("assemble", start.elapsed())));
        Ok(Explanation { kernels, notes, launches: self.launches(), timings })
    }

    /// The same count as [`Explanation::launches`], without asking the device about each kernel.
    pub fn launches(&self) -> Option<u64> {
        launches::count(self.executable.schedule(), &self.build.settings.codegen.donated)
    }

    /// The optimised program, then its schedule.
    pub fn text(&self) -> Result<String> {
        Ok(format!("{}\n{}", self.optimised()?, self.executable.schedule()))
    }
}
