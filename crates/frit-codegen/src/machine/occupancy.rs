//! Occupancy: how a processor's registers and shared memory limit the threads that it keeps resident, and the other way
//! round.

use frit_kernel::Target;

/// The registers that each thread may have, if so many threads are to be resident on a processor.
pub fn registers_each(target: &Target, threads: usize) -> usize {
    (target.processor_registers as usize / threads).min(target.thread_registers as usize)
}

/// The threads that are resident on a processor if each has so many registers.
pub fn resident_threads(target: &Target, registers: f64) -> f64 {
    f64::from(target.processor_threads).min(f64::from(target.processor_registers) / registers)
}

/// The blocks for which a processor has registers, if each of their threads needs so many.
pub fn blocks_by_registers(target: &Target, block_threads: usize, registers: usize) -> usize {
    /// A thread gets its registers in multiples of this.
    const GRANULE: usize = 8;
    target.processor_registers as usize / block_threads / registers.next_multiple_of(GRANULE)
}

/// The blocks for which a processor has shared memory, if each needs so many bytes.
pub fn blocks_by_shared(target: &Target, bytes: usize) -> usize {
    target.shared_bytes.checked_div(bytes).unwrap_or(usize::MAX)
}

/// The shared memory that each block may have, if so many are to be resident.
pub fn shared_each(target: &Target, blocks: usize) -> usize {
    target.shared_bytes / blocks
}

/// The threads that the whole device can keep resident.
pub fn device_threads(target: &Target) -> u64 {
    u64::from(target.processors * target.processor_threads)
}
