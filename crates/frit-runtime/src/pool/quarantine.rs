//! Memory that another library has let go of, but may still have work queued on.
//!
//! That work can be in any stream, and the only way to learn that all streams have got past a point is to stop until
//! they have. So the pool takes new memory instead, and waits only once it is quiet, or full, or has too much here.

use std::sync::Arc;

use super::blocks::Block;

/// The quarantine is too large from this part of the device's memory. It is small enough to leave the other library its
/// room, and on a card of 80 GB a stream of tensors of 16 MB waits once in 150 of them.
const DEVICE_SHARE: usize = 32;
/// Or from this many arrays, each of which also holds some of the host's memory. A wait costs about as much as some
/// tens of launches, which is then a hundredth of the work that made them.
const MAX_ARRAYS: usize = 4096;

pub type Lender = Arc<dyn Send + Sync>;

#[derive(Default)]
pub struct Quarantine {
    pub blocks: Vec<Block>,
    /// The owners of memory that was borrowed from one library and passed on to another.
    pub lenders: Vec<Lender>,
    pub bytes: usize,
}

impl Quarantine {
    pub fn arrays(&self) -> usize {
        self.blocks.len() + self.lenders.len()
    }

    pub fn absorb(&mut self, other: Self) {
        self.blocks.extend(other.blocks);
        self.lenders.extend(other.lenders);
        self.bytes += other.bytes;
    }

    pub fn is_too_large(&self, device_bytes: usize) -> bool {
        self.bytes > device_bytes / DEVICE_SHARE || self.arrays() >= MAX_ARRAYS
    }
}
