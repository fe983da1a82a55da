//! The host's vector instructions, chosen when the program runs.
//!
//! Code is written once, as plain loops or on [`Lanes`] or [`Floats`], and [`vectorised!`] has it compiled for each
//! set. That reaches only what is inlined into it, hence the many `#[inline(always)]` of its callers.

mod floats;
mod instructions;
mod lanes;
mod transpose;
mod vector;

pub use crate::floats::{Float, Floats, Zeros};
pub use crate::instructions::{Instructions, Level};
pub use crate::lanes::Lanes;
pub use crate::vector::{Aligned, Registers, VECTOR_BYTES, Vector, prefetch, room};
