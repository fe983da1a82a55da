//! A compilation from start to end.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, OnceLock};
use std::thread;
use std::time::{Duration, Instant};

use frit_ir::{OpKind, Program};
use frit_kernel::{Schedule, Step};
use frit_runtime::{Executable, Loading, Pool};
use frit_types::{Error, Result};

use crate::clock::Clock;
use crate::dump::Dump;
use crate::libraries::Choices;
use crate::memory::Memory;
use crate::{Settings, edits, fallback, optimise};

/// Passes recurse through nested regions and long chains of ops, and the caller's stack may be small. Only the part
/// that is used takes memory.
const STACK_BYTES: usize = 256 << 20;
/// A compilation says what it is doing after this long, and again whenever its time has doubled.
const SILENCE: Duration = Duration::from_secs(15);

pub struct Compiled {
    pub executable: Executable,
    /// As it was given, but for the ids of its callbacks.
    pub input: Program,
    /// The time that each stage took, in order. All the checks between stages are summed under `verify`.
    pub timings: Vec<(&'static str, Duration)>,
    pub(crate) settings: Settings,
    /// The cache does not keep it.
    optimised: OnceLock<Result<Program>>,
}

impl Compiled {
    /// The program as the last pass left it.
    pub fn optimised(&self) -> Result<&Program> {
        let repeat = |clock: &Clock| {
            let job = Job::new(&self.input, self.executable.pool(), &self.settings, clock, Dump::default());
            optimise::optimise(&job)
        };
        self.optimised.get_or_init(|| watched(&self.input.name, &self.settings, repeat)).as_ref().map_err(Error::clone)
    }
}

/// What the stages of one compilation share.
pub(crate) struct Job<'a> {
    pub input: &'a Program,
    pub pool: &'a Pool,
    pub settings: &'a Settings,
    pub clock: &'a Clock,
    pub dump: Dump,
    pub libraries: Choices<'a>,
    /// Set once a fault has been worked round. The result is then not cached, so that the warning comes every time.
    pub has_faulted: OnceLock<()>,
    /// What the program's own callbacks are called, in the order of their numbers.
    callbacks: Vec<u64>,
}

/// Compiles a program for the pool's device, and loads it there.
pub fn compile(mut input: Program, pool: &Pool, settings: &Settings) -> Result<Compiled> {
    assert!(!settings.panic, "a test asked the compiler to panic");
    watched(&input.name.clone(), settings, |clock| {
        let callbacks = number_callbacks(&mut input);
        let dump = Dump::create(settings.dump.as_deref(), &input)?;
        let job = Job { callbacks, ..Job::new(&input, pool, settings, clock, dump) };
        let (executable, optimised) = job.run()?;
        let (timings, kernels) = (clock.totals(), executable.schedule().kernels.len());
        let (target, total) = (&pool.device().target().name, timings.iter().map(|(_, time)| time).sum::<Duration>());
        tracing::info!("compiled {} for {target} to {kernels} kernels in {total:.2?}", input.name);
        timings.iter().for_each(|(stage, time)| tracing::debug!("{stage} took {time:.2?}"));
        let optimised = optimised.map_or_else(OnceLock::new, |program| Ok(program).into());
        Ok(Compiled { executable, input, timings, settings: settings.clone(), optimised })
    })
}

/// Does the work on a thread of its own, while this one tells the user if it takes long.
fn watched<T: Send>(name: &str, settings: &Settings, work: impl FnOnce(&Clock) -> Result<T> + Send) -> Result<T> {
    let (clock, start, (alive, ended)) = (Clock::default(), Instant::now(), mpsc::channel::<()>());
    thread::scope(|scope| {
        let worker =
            thread::Builder::new().name("frit-compiler".into()).stack_size(STACK_BYTES).spawn_scoped(scope, || {
                let _alive = alive;
                work(&clock)
            });
        let worker =
            worker.map_err(|error| Error::OutOfMemory(format!("cannot start a thread to compile {name}: {error}")))?;
        let mut silence = settings.patience.map_or(SILENCE, |patience| patience / 2);
        while ended.recv_timeout(silence) == Err(RecvTimeoutError::Timeout) {
            silence = start.elapsed();
            let doing = match clock.present() {
                "load" => "assembling its kernels".into(),
                "schedule" => "planning its kernels".into(),
                stage => format!("in the stage `{stage}`"),
            };
            eprintln!("frit: still compiling {name} after {} s, now {doing}", silence.as_secs());
        }
        worker.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}

/// A callback's id differs from one process to the next, so the compiler and its cache see its position instead.
fn number_callbacks(program: &mut Program) -> Vec<u64> {
    let mut ids = Vec::new();
    program.body.walk_mut(&mut |op| {
        if let OpKind::Callback { id, .. } = &mut op.kind {
            let known = ids.iter().position(|other| other == id);
            ids.extend(known.is_none().then_some(*id));
            *id = known.unwrap_or(ids.len() - 1) as u64;
        }
    });
    ids
}

fn name_callbacks(steps: &mut [Step], ids: &[u64]) {
    for step in steps {
        match step {
            Step::Callback { id, .. } => *id = ids[*id as usize],
            _ => step.children_mut().into_iter().for_each(|inner| name_callbacks(inner, ids)),
        }
    }
}

impl<'a> Job<'a> {
    fn new(input: &'a Program, pool: &'a Pool, settings: &'a Settings, clock: &'a Clock, dump: Dump) -> Self {
        let libraries = Choices::new(pool.device(), settings.libraries);
        Self { input, pool, settings, clock, dump, libraries, has_faulted: OnceLock::new(), callbacks: Vec::new() }
    }

    fn run(self) -> Result<(Executable, Option<Program>)> {
        let memory = self.clock.time("cache", || Memory::of(&self));
        let recalled = self.clock.time("cache", || memory.recall());
        let (schedule, mut executable, optimised) =
            match recalled.map(|schedule| (self.load(&schedule, self.loading(&schedule)), schedule)) {
                // A plan that suited one assembler may not suit the next.
                Some((executable, schedule)) if !matches!(executable, Err(Error::Oversized(..))) => {
                    (schedule, executable?, None)
                }
                _ => {
                    let optimised = optimise::optimise(&self)?;
                    let (schedule, executable) = fallback::fit(&self, &optimised)?;
                    self.clock.time("cache", || memory.keep(&schedule));
                    (schedule, executable, Some(optimised))
                }
            };
        if let Some(folder) = &self.settings.ptx_override {
            let copies = edits::find(folder, self.input, &schedule, self.pool.device())?;
            if copies.iter().any(Option::is_some) {
                executable = self.load(&schedule, Loading { copies, ..self.loading(&schedule) })?;
            }
        }
        self.dump.write_code(&executable)?;
        Ok((executable, optimised))
    }

    pub fn loading(&self, schedule: &Schedule) -> Loading {
        let line = |&loc| self.input.locations[loc].frames.first().cloned();
        let lines = schedule.origins.values().map(|origins| origins.iter().map(line).collect()).collect();
        Loading { cache: self.settings.cache(), lines, copies: Vec::new() }
    }

    pub fn load(&self, schedule: &Schedule, loading: Loading) -> Result<Executable> {
        self.clock.time("load", || {
            let mut schedule = Schedule { locations: Arc::clone(&self.input.locations), ..schedule.clone() };
            name_callbacks(&mut schedule.steps, &self.callbacks);
            Executable::load(self.pool, schedule, &loading)
        })
    }
}
