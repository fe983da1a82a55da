//! Keeps the sweepers still across a fork, and for good once the process is ending.
//!
//! A child that was forked during a sweep would find the pool locked by a thread that it lacks. A sweep during the exit
//! would call a driver that is being taken down.
#![allow(unsafe_code)]

use std::sync::Once;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::thread;
use std::time::{Duration, Instant};

/// A sweep that takes longer is waiting for another library's kernel, which may never end.
const PATIENCE: Duration = Duration::from_secs(5);

static PAUSES: AtomicUsize = AtomicUsize::new(0);
static SWEEPS: AtomicUsize = AtomicUsize::new(0);

/// Exit handlers run last to first, so this must come after the driver is loaded.
pub fn install() {
    static INSTALLED: Once = Once::new();
    // SAFETY: The handlers only count and sleep, and the C library forgets them if their code is unloaded.
    INSTALLED.call_once(|| unsafe {
        libc::pthread_atfork(Some(pause), Some(resume), Some(start_afresh));
        libc::atexit(pause);
    });
}

pub fn unless_paused(sweep: impl FnOnce()) {
    SWEEPS.fetch_add(1, SeqCst);
    if PAUSES.load(SeqCst) == 0 {
        sweep();
    }
    SWEEPS.fetch_sub(1, SeqCst);
}

extern "C" fn pause() {
    PAUSES.fetch_add(1, SeqCst);
    let start = Instant::now();
    while SWEEPS.load(SeqCst) > 0 && start.elapsed() < PATIENCE {
        thread::sleep(Duration::from_micros(100));
    }
}

extern "C" fn resume() {
    PAUSES.fetch_sub(1, SeqCst);
}

extern "C" fn start_afresh() {
    PAUSES.store(0, SeqCst);
    SWEEPS.store(0, SeqCst);
}
