//! Does independent jobs side by side.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::{panic, thread};

/// Lowering recurses through long chains of ops. Only the part that is used takes memory.
const STACK_BYTES: usize = 256 << 20;

/// The result of each job, in order, from up to `threads` threads. A panic reaches the caller.
pub fn map<T: Sync, R: Send + Sync>(jobs: &[T], threads: usize, work: impl Fn(&T) -> R + Sync) -> Vec<R> {
    let (next, results) = (AtomicUsize::new(0), jobs.iter().map(|_| OnceLock::new()).collect::<Vec<_>>());
    let take = || {
        while let index = next.fetch_add(1, Ordering::Relaxed)
            && index < jobs.len()
        {
            results[index].get_or_init(|| work(&jobs[index]));
        }
    };
    let threads = threads.min(jobs.len());
    let threads = if threads > 1 { thread::available_parallelism().map_or(1, usize::from).min(threads) } else { 1 };
    thread::scope(|scope| {
        // A thread that cannot be started leaves its jobs to the others.
        let start = |_| thread::Builder::new().stack_size(STACK_BYTES).spawn_scoped(scope, take).ok();
        let helpers: Vec<_> = (1..threads).filter_map(start).collect();
        take();
        helpers.into_iter().for_each(|helper| helper.join().unwrap_or_else(|payload| panic::resume_unwind(payload)));
    });
    results.into_iter().map(|result| result.into_inner().expect("every job was taken")).collect()
}
