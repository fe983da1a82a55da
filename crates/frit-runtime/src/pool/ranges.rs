//! The idle part of a host's large blocks, as ranges of addresses that are split and coalesced.
//!
//! A GPU keeps idle blocks by class, so it holds the sum of all classes' peaks. A host shares its memory with the whole
//! process, and can take back any run of pages. So there a block is cut from the smallest idle range that holds it, and
//! one range serves every size. That matters because fresh pages are slow: each is zeroed at its first use.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use crate::{Device, DevicePtr};

pub struct Ranges {
    device: Arc<dyn Device>,
    /// The length of each, by its start.
    by_start: BTreeMap<usize, usize>,
    /// The same, as lengths and starts.
    by_length: BTreeSet<(usize, usize)>,
}

impl Ranges {
    pub fn new(device: Arc<dyn Device>) -> Self {
        Self { device, by_start: BTreeMap::new(), by_length: BTreeSet::new() }
    }

    pub fn take(&mut self, bytes: usize) -> Option<DevicePtr> {
        let &(length, start) = self.by_length.range((bytes, 0)..).next()?;
        self.remove(start, length);
        self.insert(start + bytes, length - bytes);
        Some(DevicePtr(start as u64))
    }

    pub fn put_back(&mut self, ptr: DevicePtr, bytes: usize) {
        let (mut start, mut end) = (ptr.0 as usize, ptr.0 as usize + bytes);
        if let Some((&before, &length)) = self.by_start.range(..start).next_back()
            && before + length == start
        {
            self.remove(before, length);
            start = before;
        }
        if let Some(&length) = self.by_start.get(&end) {
            self.remove(end, length);
            end += length;
        }
        self.insert(start, end - start);
    }

    /// Frees up to this many bytes, which are whole pages, and tells how many. The shortest ranges serve the fewest
    /// sizes, so they go first.
    pub fn give_back(&mut self, bytes: usize) -> usize {
        let mut freed = 0;
        while let Some(&(length, start)) = self.by_length.first().filter(|_| freed < bytes) {
            let kept = length.saturating_sub(bytes - freed);
            self.remove(start, length);
            self.insert(start, kept);
            self.device.free(DevicePtr((start + kept) as u64), length - kept);
            freed += length - kept;
        }
        freed
    }

    fn insert(&mut self, start: usize, length: usize) {
        if length > 0 {
            self.by_start.insert(start, length);
            self.by_length.insert((length, start));
        }
    }

    fn remove(&mut self, start: usize, length: usize) {
        self.by_start.remove(&start);
        self.by_length.remove(&(length, start));
    }
}

impl Drop for Ranges {
    fn drop(&mut self) {
        self.give_back(usize::MAX);
    }
}
