//! Array programs for GPUs and CPUs.
//!
#![cfg_attr(any(doc, doctest), doc = include_str!("../../../docs/rust.md"))]
#![warn(missing_docs)]

// The derive macro names this crate as its users do.
extern crate self as frit;

mod array;
mod control;
mod element;
mod error;
mod explain;
mod jit;
mod kernel;
mod program;
mod random;
mod rules;
mod trace;
mod transform;
mod tree;

pub use frit_derive::Tree;
pub use half::{bf16, f16};
#[cfg(feature = "ndarray")]
pub use ndarray;

pub use crate::array::index::{Index, Window, window};
pub use crate::array::{Array, concatenate, stack};
pub use crate::control::{cond, fori_loop, scan, while_loop};
pub use crate::element::{Bits, Element, Float, Integer, Number};
pub use crate::error::{Error, Result};
pub use crate::explain::{CompiledKernel, Explanation, Memory};
pub use crate::jit::{Jit, jit};
pub use crate::kernel::{Elements, Kernel, Ref, Refs};
pub use crate::program::device;
pub use crate::random::Key;
pub use crate::transform::{barrier, checkpoint, grad, jacfwd, jacrev, jvp, value_and_grad, vjp, vmap};
pub use crate::tree::{Tree, zip_with};

/// No part of the API: what the derive macro needs.
#[doc(hidden)]
pub mod __private {
    pub use crate::tree::Walk;
}

#[cfg(doctest)]
#[doc = include_str!("../../../README.md")]
struct Readme;
