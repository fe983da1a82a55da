//! The state that the driver keeps for each thread, which Frit sets for a call and then puts back.
//!
//! While another library captures a graph, the driver by default refuses every call that is "potentially unsafe", such
//! as an allocation or a query of any stream, and invalidates the capture. It does so in the capturing thread, where
//! Frit's destructors may run, and under a capture in global mode in all other threads too. Frit's work is never part
//! of a capture, so it makes each call in the relaxed mode, which lifts that rule.
//!
//! `cuCtxSynchronize` and `cuCtxRecordEvent` invalidate a capture in every mode, and nothing tells whether one is under
//! way. So Frit uses neither.

#![allow(unsafe_code)]

use std::ffi::c_int;
use std::marker::PhantomData;

use crate::driver::{CAPTURE_MODE_RELAXED, Driver, Handle, Status};

/// While this lasts, the thread's capture mode is the relaxed one.
#[must_use]
pub struct Relaxed {
    driver: &'static Driver,
    previous: Option<c_int>,
    _this_thread: PhantomData<*const ()>,
}

impl Relaxed {
    pub fn new(driver: &'static Driver) -> Self {
        let mut mode = CAPTURE_MODE_RELAXED;
        // SAFETY: the pointer is to a local.
        let status = unsafe { (driver.exchange_capture_mode)(&mut mode) };
        Self { driver, previous: (status == Status::SUCCESS).then_some(mode), _this_thread: PhantomData }
    }
}

impl Drop for Relaxed {
    fn drop(&mut self) {
        if let Some(mode) = &mut self.previous {
            // SAFETY: the pointer is to a mode that the driver gave.
            let _ = unsafe { (self.driver.exchange_capture_mode)(mode) };
        }
    }
}

/// While this lasts, a context is current in the thread too. A thread that had none keeps it.
#[must_use]
pub struct Entered {
    mode: Relaxed,
    /// Another card's context, which is how CUDA's runtime knows the thread's device.
    displaced: Option<Handle>,
}

impl Entered {
    /// `context` is retained. If it cannot be made current, the next call fails, and its error is the one to report.
    pub fn new(driver: &'static Driver, context: Handle) -> Self {
        let mut current = Handle::default();
        // SAFETY: the pointer is to a local, and the context is alive.
        unsafe {
            let _ = (driver.current_context)(&mut current);
            if current != context {
                let _ = (driver.set_context)(context);
            }
        }
        let displaced = Some(current).filter(|&current| current != context && current != Handle::default());
        Self { mode: Relaxed::new(driver), displaced }
    }
}

impl Drop for Entered {
    fn drop(&mut self) {
        if let Some(context) = self.displaced {
            // SAFETY: the context was current in this thread, whose other code has not run since.
            let _ = unsafe { (self.mode.driver.set_context)(context) };
        }
    }
}
