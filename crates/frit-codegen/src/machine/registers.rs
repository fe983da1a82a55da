//! The registers that a thread needs besides those that can be counted, and what it costs to have too few.
//!
//! The assembler allocates them, so these are allowances. The later the count is made, the more of them it sees itself.

/// Indices and addresses, which stages do not show and lowered code does.
const ADDRESSES: usize = 8;
/// What is computed and used up within one iteration.
const TEMPORARIES: usize = 16;
/// What the assembler needs besides all that is live, less what it can compute again.
const ASSEMBLER: usize = 4;
/// Left free when registers are given away for speed, since a spill would cost more than they gain.
const RESERVE: usize = 8;

/// A thread's instructions are not taken to grow more than this by spilling.
const WORST_SPILLING: f64 = 4.0;
/// The issue slots, in each iteration, for a register that a loop holds and cannot have: a load, a store, and waits.
const SPILL_ISSUE: f64 = 4.0;

/// For stages whose stored values take so many.
pub fn for_values(values: f64) -> f64 {
    values + (ADDRESSES + TEMPORARIES) as f64
}

/// For lowered code that holds so many all round a loop.
pub fn for_loop(held: usize) -> usize {
    held + TEMPORARIES
}

/// For lowered code in which at most so many are live.
pub fn for_code(live: usize) -> usize {
    live + ASSEMBLER
}

/// Those that loop invariants or prefetched values may take.
pub fn spare(available: usize, values: usize) -> usize {
    available.saturating_sub(values + ADDRESSES + TEMPORARIES + RESERVE)
}

/// By what factor a thread's instructions grow if it has too few: both the spilled share and its cost for each grow.
pub fn spill_factor(needed: f64, available: f64) -> f64 {
    (needed / available).powi(2).clamp(1.0, WORST_SPILLING)
}

/// The issue slots that spills add to each iteration of a lowered loop.
pub fn spill_issue(needed: usize, available: usize) -> f64 {
    SPILL_ISSUE * needed.saturating_sub(available) as f64
}
