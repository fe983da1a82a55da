//! What a device is handed: kernels, the schedule that launches them, and the description of a target.

mod builder;
pub mod element;
pub mod eval;
mod ir;
mod math;
mod matrix;
mod print;
mod schedule;
mod target;
mod verify;

pub use builder::Builder;
pub use ir::*;
pub use matrix::{Factor, Multiply, Operand, Tile};
pub use schedule::{CallId, KernelId, Launch, Remark, Schedule, Scope, Slot, SlotInfo, Step};
pub use target::{Costs, MatrixUnits, Offer, SECTOR_BYTES, Target};
pub use verify::verify;
