//! The thread that gives a pool's memory back once nothing is going on.
//!
//! It looks at the pool once a *tick*. A tick is *quiet* if nothing was allocated in it, no call began or is under way,
//! and the device has no work. Freeing waits for the device and stops every call meanwhile, so the sweeper frees only
//! after several quiet ticks. A busy pool relieves a full device itself, between two calls.

use std::sync::{Arc, Weak};
use std::thread;
use std::time::Duration;

use super::{Pool, Shared, State, pauses};

const TICK: Duration = Duration::from_secs(1);
const QUIET_TICKS: u32 = 3;
/// When no array is alive, the programs' constants may keep this much.
const CONSTANT_BYTES: usize = 16 << 20;

/// Starts a thread that lasts as long as the pool. Without it the pool still works.
pub fn start(pool: &Pool) {
    let pool = Arc::downgrade(&pool.0);
    pauses::install();
    _ = thread::Builder::new().name("frit-sweeper".into()).spawn(move || serve(&pool));
}

fn serve(pool: &Weak<Shared>) {
    let mut sweeper = Sweeper::default();
    while pool.strong_count() > 0 {
        thread::sleep(TICK);
        pauses::unless_paused(|| pool.upgrade().into_iter().for_each(|pool| sweeper.tick(&Pool(pool))));
    }
}

#[derive(Default)]
pub struct Sweeper {
    /// The pool's activity at the last tick.
    activity: usize,
    quiet_ticks: u32,
    /// The blocks that were in use after the last sweep of this quiet spell.
    swept: Option<usize>,
}

impl Sweeper {
    pub fn tick(&mut self, pool: &Pool) {
        let mut state = pool.state();
        state.blocks.tick += 1;
        let is_quiet = self.is_unchanged(&state);
        self.activity = state.activity();
        if is_quiet && self.swept == Some(state.blocks.in_use) && state.quarantine.arrays() == 0 {
            return;
        }
        drop(state);
        // A driver may keep any caller waiting, so it is asked without the lock.
        if !(is_quiet && pool.device().is_idle()) {
            (self.quiet_ticks, self.swept) = (0, None);
            return;
        }
        self.quiet_ticks += 1;
        if self.quiet_ticks >= QUIET_TICKS {
            self.sweep(pool);
        }
    }

    fn is_unchanged(&self, state: &State) -> bool {
        state.calls_under_way == 0 && state.activity() == self.activity
    }

    fn sweep(&mut self, pool: &Pool) {
        pool.end_quarantine();
        let Some((in_use, held)) = self.trim(pool) else { return };
        if held > CONSTANT_BYTES {
            pool.0.constants.evict_if_count_is(in_use);
            self.trim(pool);
        }
    }

    /// Gives the blocks in use and the bytes held afterwards, unless work has begun again.
    fn trim(&mut self, pool: &Pool) -> Option<(usize, usize)> {
        let mut state = Some(pool.state()).filter(|state| self.is_unchanged(state))?;
        if self.swept.is_none() {
            pool.device().rest();
        }
        state.blocks.trim();
        self.swept = Some(state.blocks.in_use);
        Some((state.blocks.in_use, state.blocks.statistics.bytes_held))
    }
}
