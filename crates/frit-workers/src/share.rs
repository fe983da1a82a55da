//! Work on threads that the caller keeps.

use std::panic::{self, AssertUnwindSafe};
use std::sync::{Mutex, PoisonError};

/// Calls a function the given number of times, on any threads, and returns when all calls have.
pub type Threads<'a> = &'a (dyn Fn(usize, &(dyn Fn() + Sync)) + Sync);

/// Does `work` to each part. A panic reaches the caller, and never the threads.
pub fn share<Part: Send>(threads: Threads, parts: Vec<Part>, work: impl Fn(Part) + Sync) {
    let count = parts.len();
    if count <= 1 {
        return parts.into_iter().for_each(work);
    }
    let state = Mutex::new((parts.into_iter(), None));
    let lock = || state.lock().unwrap_or_else(PoisonError::into_inner);
    threads(count, &|| {
        let Some(part) = lock().0.next() else { return };
        if let Err(payload) = panic::catch_unwind(AssertUnwindSafe(|| work(part))) {
            lock().1 = Some(payload);
        }
    });
    if let Some(payload) = lock().1.take() {
        panic::resume_unwind(payload);
    }
}
