//! The local memory that the driver sets aside for kernels.
//!
//! When a kernel needs a larger stack than any before it, the driver takes that much for every thread that the card can
//! hold, which may come to gigabytes. It keeps it until the context's limit is set again.

#![allow(unsafe_code)]

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use frit_types::Result;

use crate::driver::Limit;
use crate::queue::Queue;

/// The driver rounds a stack up, by less than this.
const SLACK_BYTES: usize = 256;

pub struct Stacks {
    /// The bytes of a thread's stack when the device was opened.
    usual: usize,
    /// The most that one of Frit's kernels needs.
    largest: AtomicUsize,
}

impl Stacks {
    pub fn new(queue: &Queue) -> Result<Self> {
        Ok(Self { usual: present(queue)?, largest: 0.into() })
    }

    pub fn expect(&self, bytes: usize) {
        self.largest.fetch_max(bytes, Relaxed);
    }

    /// Returns to the usual size. One that no kernel of Frit's explains is another library's wish, and stays.
    pub fn shrink(&self, queue: &Queue) -> Result<()> {
        if !(self.usual + 1..self.largest.load(Relaxed) + SLACK_BYTES).contains(&present(queue)?) {
            return Ok(());
        }
        // SAFETY: it takes no pointer, and the driver enlarges the stacks again for a launch that needs more.
        queue.call("freeing local memory", |driver| unsafe { (driver.set_limit)(Limit::StackBytes, self.usual) })
    }
}

fn present(queue: &Queue) -> Result<usize> {
    let mut bytes = 0;
    // SAFETY: the pointer is to a local.
    queue.call("asking about local memory", |driver| unsafe { (driver.limit)(&mut bytes, Limit::StackBytes) })?;
    Ok(bytes)
}
