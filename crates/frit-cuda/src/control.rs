//! The host's side of the [control block](crate::ptx::control).

#![allow(unsafe_code)]

use std::ptr;
use std::sync::atomic::{AtomicU32, Ordering};

use frit_runtime::{ALIGNMENT, DevicePtr};
use frit_types::Result;

use crate::driver::PINNED_AND_MAPPED;
use crate::ptx::control::{FLAG_ADDRESS, RELAY};
use crate::queue::Queue;

/// A cooperative kernel overlaps no other, so they can all use the same. Modules may outlive their device, so it stays
/// allocated as long as the context.
pub struct ControlBlock {
    pub address: DevicePtr,
    flag: &'static AtomicU32,
}

impl ControlBlock {
    pub fn new(queue: &Queue) -> Result<Self> {
        const DOING: &str = "opening the GPU";
        let (mut address, mut flag) = (0, ptr::null_mut());
        // SAFETY: the pointers are to locals. The flag's memory is aligned, and is never freed.
        let flag = unsafe {
            queue.call(DOING, |driver| (driver.allocate)(&mut address, ALIGNMENT))?;
            queue.call(DOING, |driver| (driver.allocate_pinned)(&mut flag, size_of::<u32>(), PINNED_AND_MAPPED))?;
            AtomicU32::from_ptr(flag.cast())
        };
        flag.store(0, Ordering::SeqCst);
        // Mapped memory has the same address on the card as on the host.
        let mapped = flag.as_ptr() as u64;
        for (offset, word) in
            [(0, 0), (RELAY, 0), (FLAG_ADDRESS, mapped as u32), (FLAG_ADDRESS + 4, (mapped >> 32) as u32)]
        {
            queue.write(address + offset, word)?;
        }
        Ok(Self { address: DevicePtr(address), flag })
    }

    pub fn interrupt(&self) {
        self.flag.store(1, Ordering::SeqCst);
    }

    /// Behind the work that is queued, withdraws the interrupt and clears the count of an abandoned barrier.
    pub fn reset(&self, queue: &Queue) -> Result<()> {
        let words = [self.flag.as_ptr() as u64, self.address.0 + RELAY, self.address.0];
        words.into_iter().try_for_each(|word| queue.write(word, 0))
    }
}
