//! The *control block*: the few words through which kernels meet each other and hear from the host.
//!
//! # Interrupts
//!
//! While a kernel runs, another thread may be stuck in the driver (loading a module waits for the card), and then no
//! call to it gets through. So the host only sets a *flag* in its own pinned memory. Reading that over the bus is too
//! slow for every poll, so the card keeps a *relay*: the tick of its clock in which some thread last read the flag, or
//! [`INTERRUPTED`]. A poll reads the relay, and the first thread to find it out of date renews it.

use frit_kernel::{Kernel, Stmt};

/// Offsets in the block. The grid barrier's counter is at zero, with a cache line to itself.
pub const RELAY: u64 = 128;
pub const FLAG_ADDRESS: u64 = 136;

pub const INTERRUPTED: u32 = u32::MAX;
/// A tick is 2^27 nanoseconds, about an eighth of a second.
pub const TICK_BITS: u32 = 27;

/// Whether the kernel takes the block's address as an extra, last argument.
pub fn takes_control_block(kernel: &Kernel) -> bool {
    kernel.is_cooperative() || kernel.contains(&Stmt::Poll)
}
