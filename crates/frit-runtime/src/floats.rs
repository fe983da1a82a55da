//! The floating-point mode: rounding, the flushing of subnormals, and traps.
//!
//! It belongs to a thread, and a new thread starts with its parent's. Frit's callers may have any, as after
//! `torch.set_flush_denormal` or after loading a library that was built with `-ffast-math`. So all that computes with
//! floats, or starts a thread that does, runs [in the default mode](with_default_floats).
#![allow(unsafe_code)]

use std::cell::Cell;

thread_local! {
    /// The mode that the thread had outside Frit, while it is inside.
    static CALLERS: Cell<Option<register::Mode>> = const { Cell::new(None) };
}

/// Does the work in IEEE 754's default mode, and then puts the thread's own back.
pub fn with_default_floats<T>(work: impl FnOnce() -> T) -> T {
    struct Outermost;
    impl Drop for Outermost {
        fn drop(&mut self) {
            leave();
        }
    }
    let _outermost = enter().then(|| Outermost);
    apart(work)
}

/// Runs the caller's own code, such as a callback, in the caller's mode. A change that it makes to that lasts.
pub fn with_callers_floats<T>(work: impl FnOnce() -> T) -> T {
    struct Return;
    impl Drop for Return {
        fn drop(&mut self) {
            enter();
        }
    }
    let _return = leave().then(|| Return);
    apart(work)
}

/// Returns whether the thread was outside.
fn enter() -> bool {
    let is_outside = CALLERS.get().is_none();
    if is_outside {
        CALLERS.set(Some(register::exchange(register::DEFAULT)));
    }
    is_outside
}

/// Returns whether the thread was inside.
fn leave() -> bool {
    CALLERS.take().map(register::exchange).is_some()
}

/// The optimiser knows of no mode, and could move inlined arithmetic across a change of it.
#[inline(never)]
fn apart<T>(work: impl FnOnce() -> T) -> T {
    std::hint::black_box(std::hint::black_box(work)())
}

#[cfg(target_arch = "x86_64")]
mod register {
    use std::arch::asm;

    /// MXCSR, without the flags that record past exceptions.
    pub type Mode = u32;
    pub const DEFAULT: Mode = 0x1f80;
    const FLAGS: u32 = 0x3f;

    pub fn exchange(mode: Mode) -> Mode {
        let mut old = 0u32;
        // SAFETY: The instruction writes four bytes to a local.
        unsafe { asm!("stmxcsr [{}]", in(reg) &mut old, options(nostack, preserves_flags)) };
        if old & !FLAGS != mode {
            // SAFETY: The mode is the one that Rust assumes, or the one that the caller's code had chosen for itself.
            unsafe { asm!("ldmxcsr [{}]", in(reg) &(mode | old & FLAGS), options(nostack)) };
        }
        old & !FLAGS
    }
}

#[cfg(target_arch = "aarch64")]
mod register {
    use std::arch::asm;

    /// FPCR.
    pub type Mode = u64;
    pub const DEFAULT: Mode = 0;

    pub fn exchange(mode: Mode) -> Mode {
        let old;
        // SAFETY: The mode is the one that Rust assumes, or the one that the caller's code had chosen for itself.
        unsafe { asm!("mrs {}, fpcr", "msr fpcr, {}", out(reg) old, in(reg) mode, options(nostack)) };
        old
    }
}
