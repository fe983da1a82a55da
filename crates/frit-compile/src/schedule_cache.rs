//! The schedules of whole programs, in the cache. A device keeps the machine code of their kernels there itself.
//!
//! Source locations are not part of a program's key, and are taken from the program in hand. So an edit that only moves
//! lines is no miss.

use std::sync::Arc;

use frit_cache::{Cache, Key};
use frit_kernel::{Schedule, Slot};
use frit_types::ArrayType;
use serde::{Deserialize, Serialize};

use crate::libraries::Choice;
use crate::pipeline::Job;

/// Digesting and copying more constants than this would take longer than planning does.
const MAX_CONSTANT_BYTES: usize = 32 << 20;

/// What a key is made of, in the words that say why it has changed.
const PARTS: [&str; 4] = ["the types of its arguments", "its ops or constants", "the settings", "the device"];

/// The constants' bytes follow it.
#[derive(Serialize, Deserialize)]
struct Record<S> {
    libraries: Vec<Choice>,
    constants: Vec<(Slot, usize)>,
    schedule: S,
}

pub struct ScheduleCache<'a> {
    job: &'a Job<'a>,
    cache: Cache,
    /// Or why the program is not cached.
    parts: Result<[[u8; 32]; 4], &'static str>,
}

impl<'a> ScheduleCache<'a> {
    pub fn of(job: &'a Job<'a>) -> Self {
        let (program, settings, cache) = (job.input, job.settings, job.settings.cache());
        let mut constant_bytes = 0;
        program.body.walk(&mut |op| {
            if let frit_ir::OpKind::Constant(literal) = &op.kind {
                constant_bytes += literal.bytes.len();
            }
        });
        let parts = match () {
            () if cache.folder().is_none() => Err("there is none"),
            () if job.dump.is_wanted() || settings.broken.is_some() => Err("its stages are to be dumped or tested"),
            () if constant_bytes > MAX_CONSTANT_BYTES => Err("its constants are too large"),
            () => {
                let params: Vec<&ArrayType> = program.body.params.iter().map(|&param| &program.types[param]).collect();
                let ops = Key::of((&program.body, program.types.values().as_slice(), program.is_eager()));
                let device = Key::of(format!("{:?}", job.pool.device().target()));
                let settings = Key::of((&settings.codegen, &settings.budgets, settings.libraries));
                Ok([Key::of(params), ops, settings, device].map(|key| key.0))
            }
        };
        Self { job, cache, parts }
    }

    pub fn recall(&self) -> Option<Schedule> {
        let (name, outcome) = (&self.job.input.name, self.read());
        match &outcome {
            Ok(_) => tracing::info!("{name} is in the cache"),
            Err(why) => {
                tracing::info!("{name} missed the cache: {}", why.map_or_else(|| self.difference(), String::from))
            }
        }
        outcome.ok()
    }

    /// Fails with the reason, unless there is simply no entry.
    fn read(&self) -> Result<Schedule, Option<&'static str>> {
        const UNREADABLE: Option<&str> = Some("its entry cannot be read");
        let parts = self.parts?;
        let bytes = self.cache.get(|| Key::of(parts)).ok_or(None)?;
        let (record, mut rest): (Record<Schedule>, _) = postcard::take_from_bytes(&bytes).map_err(|_| UNREADABLE)?;
        if !self.job.libraries.would_repeat(&record.libraries) {
            return Err(Some("other libraries are installed now"));
        }
        let constant = |(slot, bytes)| Some((slot, Arc::from(rest.split_off(..bytes)?)));
        let constants = record.constants.into_iter().map(constant).collect::<Option<_>>().ok_or(UNREADABLE)?;
        Ok(Schedule { constants, ..record.schedule })
    }

    pub fn keep(&self, schedule: &Schedule) {
        let Some(parts) = self.parts.ok().filter(|_| self.job.has_faulted.get().is_none()) else { return };
        self.cache.put(|| {
            let constants = schedule.constants.iter().map(|(slot, data)| (*slot, data.len())).collect();
            let record = Record { libraries: self.job.libraries.made(), constants, schedule };
            let mut bytes = postcard::to_stdvec(&record).expect("a record has nothing that can fail");
            schedule.constants.iter().for_each(|(_, data)| bytes.extend_from_slice(data));
            (Key::of(parts), bytes)
        });
        self.cache.put(|| (self.latest(), parts.concat()));
    }

    /// Where the parts of the latest program of this name are kept.
    fn latest(&self) -> Key {
        Key::of(("latest", &self.job.input.name))
    }

    fn difference(&self) -> String {
        let (Ok(parts), Some(latest)) = (self.parts, self.cache.get(|| self.latest())) else {
            return match self.cache.check() {
                Ok(()) => "this build of Frit has kept no program of that name".into(),
                Err(why) => format!("its folder cannot be used: {why}"),
            };
        };
        match parts.iter().zip(latest.chunks(32)).position(|(now, then)| now != then) {
            Some(part) => format!("it differs from the last program of that name in {}", PARTS[part]),
            None => "its entry was damaged or removed".into(),
        }
    }
}
