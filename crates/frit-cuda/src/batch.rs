//! Gathers launches and copies into batches, which [`Graphs`] submits.
//!
//! A launch costs the host microseconds, and recording one a few dozen nanoseconds. So commands are only recorded until
//! something needs them in the stream, or the batch is full. In a counted loop a batch ends with an iteration, so that
//! the next one has the same shape.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};
use std::thread::{self, ThreadId};
use std::time::Duration;

use frit_runtime::{DevicePtr, Fence};
use frit_types::{Error, Result};

use crate::command::{Action, Batch};
use crate::dependencies::MAX_COMMANDS;
use crate::graph::Graphs;
use crate::lock;
use crate::queue::{Event, Queue};

/// A *lap* is the iterations of a loop that first reach this many commands, or this much estimated time.
const LAP_COMMANDS: usize = 64;
const LAP_TIME: Duration = Duration::from_millis(5);
/// The host stays at most this far ahead of the card. Short kernels do not poll, so an interrupt waits for all of them.
const LAPS_AHEAD: usize = 16;

pub struct Batcher {
    pub queue: Arc<Queue>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    pending: Batch,
    /// A batch has the commands of one thread, so that a failure to submit it has one thread to be reported to.
    owner: Option<ThreadId>,
    failures: Vec<(ThreadId, Error)>,
    graphs: Graphs,
    lap_commands: usize,
    lap_time: Duration,
    lap_ends: VecDeque<Event>,
}

impl State {
    fn submit(&mut self, queue: &Arc<Queue>) {
        let Some(owner) = self.owner.take() else { return };
        if let Err(error) = self.graphs.submit(queue, &self.pending) {
            self.failures.push((owner, error));
        }
        self.pending.actions.clear();
        self.pending.args.clear();
    }

    fn report(&mut self) -> Result<()> {
        let own = self.failures.iter().position(|(owner, _)| *owner == thread::current().id());
        own.map_or(Ok(()), |own| Err(self.failures.remove(own).1))
    }

    fn flush(&mut self, queue: &Arc<Queue>) -> Result<()> {
        self.submit(queue);
        (self.lap_commands, self.lap_time) = Default::default();
        self.report()
    }
}

impl Batcher {
    pub fn new(queue: &Arc<Queue>) -> Self {
        Self { queue: queue.clone(), state: Mutex::default() }
    }

    pub fn push(&self, action: Action, args: impl IntoIterator<Item = DevicePtr>) -> Result<()> {
        let (mut state, thread) = (lock(&self.state), Some(thread::current().id()));
        if state.owner != thread || state.pending.actions.len() == MAX_COMMANDS {
            state.submit(&self.queue);
            state.report()?;
        }
        state.owner = thread;
        state.lap_commands += 1;
        state.lap_time = state.lap_time.saturating_add(action.duration());
        state.pending.actions.push(action);
        state.pending.args.extend(args);
        Ok(())
    }

    /// Puts all that was recorded in the stream.
    pub fn flush(&self) -> Result<()> {
        self.between_batches(|| Ok(()))
    }

    /// The same, but a failure is left for a later call to report.
    pub fn submit(&self) {
        lock(&self.state).submit(&self.queue);
    }

    /// Flushes, and lets nothing else be submitted until `action` is done.
    pub fn between_batches(&self, action: impl FnOnce() -> Result<()>) -> Result<()> {
        let mut state = lock(&self.state);
        state.flush(&self.queue).and(action())
    }

    /// Puts all that was recorded in the stream, ahead of a library's work, which counts towards the lap.
    pub fn make_way(&self, duration: Duration) -> Result<()> {
        let mut state = lock(&self.state);
        state.submit(&self.queue);
        state.lap_commands += 1;
        state.lap_time = state.lap_time.saturating_add(duration);
        state.report()
    }

    pub fn end_iteration(&self) -> Result<()> {
        let mut state = lock(&self.state);
        if state.lap_commands < LAP_COMMANDS && state.lap_time < LAP_TIME {
            return Ok(());
        }
        state.flush(&self.queue)?;
        state.lap_ends.push_front(self.queue.mark()?);
        let overdue = if state.lap_ends.len() > LAPS_AHEAD { state.lap_ends.pop_back() } else { None };
        drop(state);
        overdue.map_or(Ok(()), |end| end.wait())
    }

    /// Submits what was recorded, and destroys the graphs with an action whose function or memory is about to go.
    pub fn forget(&self, is_stale: impl Fn(&Action) -> bool) {
        let mut state = lock(&self.state);
        state.submit(&self.queue);
        state.graphs.forget(is_stale);
    }
}
