//! NVIDIA GPUs: the PTX printer, the assemblers, and a device on the driver.
//!
//! Nothing of CUDA is needed to build this crate, and only the driver, loaded at run time, is needed to use it.

mod assembler;
mod batch;
mod card;
mod command;
mod control;
mod device;
mod driver;
mod graph;
mod images;
mod module;
mod printed;
pub mod ptx;
mod ptxas;
mod queue;
mod stacks;
mod tool;
mod transfer;
mod vendor;

pub use assembler::{AssemblerChoice, AssemblerSettings, find_ptxas, inspect};
pub use card::Card;
pub use device::CudaDevice;
pub use printed::resident_threads;
pub use vendor::find_libraries;
