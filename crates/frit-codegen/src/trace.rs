//! What the code generator records of its own work. It does no I/O, so its caller writes the texts out.

use std::fmt::Display;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

/// Shared by all the threads that work on one schedule.
#[derive(Default)]
pub struct Trace {
    /// Keeps the text of the plan, and of each kernel after each pass that changes it.
    pub keeps_text: bool,
    /// Verifies each kernel after each pass, which adds a half to the time.
    pub verifies: bool,
    /// A kernel pass that is to go wrong, for tests of the fallbacks.
    pub broken: Option<String>,
    pub records: Mutex<Records>,
}

#[derive(Default)]
pub struct Records {
    /// Each with the name of the file that it should have in a dump.
    pub texts: Vec<(String, String)>,
    /// Of each step, summed over all threads.
    pub times: Vec<(&'static str, Duration)>,
    /// The kernel pass that panicked, or left a kernel invalid.
    pub culprit: Option<Culprit>,
}

pub struct Culprit {
    pub pass: &'static str,
    pub is_optional: bool,
}

impl Trace {
    pub fn take_records(&self) -> Records {
        std::mem::take(&mut self.records())
    }

    pub(crate) fn time<T>(&self, step: &'static str, work: impl FnOnce() -> T) -> T {
        let start = Instant::now();
        let (result, time) = (work(), start.elapsed());
        let times = &mut self.records().times;
        match times.iter_mut().find(|(name, _)| *name == step) {
            Some((_, total)) => *total += time,
            None => times.push((step, time)),
        }
        result
    }

    pub(crate) fn keep(&self, file: impl Display, text: impl Display) {
        if self.keeps_text {
            let entry = (file.to_string(), text.to_string());
            self.records().texts.push(entry);
        }
    }

    pub(crate) fn keep_history(&self, kernel: impl Display, history: &[(&str, String)]) {
        for (number, (step, text)) in history.iter().enumerate() {
            self.keep(format_args!("{kernel}.{number:02}-{step}.draft"), text);
        }
    }

    pub(crate) fn blame(&self, culprit: Culprit) {
        self.records().culprit.get_or_insert(culprit);
    }

    fn records(&self) -> MutexGuard<'_, Records> {
        self.records.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
