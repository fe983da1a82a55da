//! What a device is handed: kernels, the schedule that launches them, and the description of a target.

mod builder;
pub mod element;
pub mod eval;
mod ir;
mod math;
mod matrix;
pub mod parse;
mod print;
mod schedule;
mod target;
mod tma;
mod verify;

pub use builder::Builder;
pub use ir::*;
pub use matrix::{Mma, MmaType, Operand, Tile};
pub use schedule::{CallId, Demand, Fallback, KernelId, Launch, Remark, Schedule, Scope, Slot, SlotInfo, Step};
pub use target::{Architecture, Costs, Fragment, Offer, SECTOR_BYTES, Target, TensorCores};
pub use tma::{Mbarrier, TensorMap, TileCopy};
pub use verify::{verify, verify_code};
