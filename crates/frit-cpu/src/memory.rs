//! Buffers in the host's memory.
//!
//! Linux grants more memory than there is, or than a control group allows, and kills the process when that is touched.
//! So the heap keeps count itself, and refuses first.

#![allow(unsafe_code)]

use std::ops::Range;
use std::path::Path;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::{io, mem, ptr};

use frit_runtime::{DevicePtr, page_bytes};
use frit_types::{Error, Result};

use crate::cgroup::{self, Cgroup};

const HUGE_PAGE: usize = 2 << 20;
/// This part of a group's limit is left free. The tables of small pages take a 512th, and the rest lets the process
/// compile, and handle the error.
const RESERVE_SHARE: usize = 32;

pub struct Heap {
    /// Physical memory and swap, or the least that a group allows.
    capacity: usize,
    groups: Vec<Cgroup>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    used: usize,
    /// The parts of buffers that may have untouched pages, which a group does not count yet.
    fresh: Vec<Range<usize>>,
}

impl Heap {
    pub fn new() -> Result<Self> {
        // SAFETY: The structure holds only integers.
        let mut info: libc::sysinfo = unsafe { mem::zeroed() };
        // SAFETY: The call fills the structure that it is given.
        if unsafe { libc::sysinfo(&mut info) } != 0 {
            return Err(Error::Device(format!("cannot find the size of memory: {}", io::Error::last_os_error())));
        }
        let [memory, swap] = [info.totalram, info.totalswap].map(|units| units as usize * info.mem_unit as usize);
        Ok(Self::on_machine(Path::new("/"), memory, swap))
    }

    pub fn on_machine(root: &Path, memory: usize, swap: usize) -> Self {
        let groups = cgroup::limiting(root, memory, swap);
        let capacity = groups.iter().map(|group| group.limit).fold(memory + swap, usize::min);
        Self { capacity, groups, state: Mutex::default() }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The bytes that can still be allocated, and the bytes in all.
    pub fn room(&self) -> (usize, usize) {
        (self.free_bytes(&mut self.state(), usize::MAX), self.capacity)
    }

    /// It may give too few, if those are `enough`.
    fn free_bytes(&self, state: &mut State, enough: usize) -> usize {
        let mut free = self.capacity - state.used;
        for group in &self.groups {
            let left = |used: usize| (group.limit - group.limit / RESERVE_SHARE).saturating_sub(used);
            let mut room = left(group.usage() + state.fresh.iter().map(Range::len).sum::<usize>());
            if room < enough {
                let untouched = state.fresh.iter_mut().map(untouched_bytes).sum::<usize>();
                state.fresh.retain(|range| !range.is_empty());
                room = left(group.usage().saturating_sub(group.cached()) + untouched);
            }
            free = free.min(room);
        }
        free
    }

    pub fn allocate(&self, bytes: usize) -> Result<DevicePtr> {
        let mut state = self.state();
        let free = self.free_bytes(&mut state, bytes);
        let start = (bytes <= free).then(|| map(bytes)).flatten().ok_or_else(|| {
            let total = self.capacity;
            Error::OutOfMemory(format!(
                "out of memory on the CPU: cannot allocate {bytes} bytes, with {free} of {total} free"
            ))
        })?;
        state.used += bytes;
        if !self.groups.is_empty() {
            state.fresh.push(start..start + bytes);
        }
        Ok(DevicePtr(start as u64))
    }

    /// # Safety
    /// The range must be a buffer of this heap, or whole pages of some, and nothing may use it again.
    pub unsafe fn free(&self, ptr: DevicePtr, bytes: usize) {
        let (mut state, start, end) = (self.state(), ptr.0 as usize, ptr.0 as usize + bytes);
        // SAFETY: The caller vouches for the range.
        unsafe { libc::munmap(start as *mut _, bytes.max(1)) };
        state.used -= bytes;
        let around = |range: &Range<usize>| [range.start..range.end.min(start), range.start.max(end)..range.end];
        state.fresh = state.fresh.iter().flat_map(around).filter(|range| !range.is_empty()).collect();
    }
}

/// Unlike `malloc`, this gives memory that leaves the process as soon as it is freed.
fn map(bytes: usize) -> Option<usize> {
    let (access, kind) = (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
    // SAFETY: A new mapping, at an address of the kernel's choice, changes no other.
    let start = unsafe { libc::mmap(ptr::null_mut(), bytes.max(1), access, kind, -1, 0) };
    if start == libc::MAP_FAILED {
        return None;
    }
    // Faulting a large buffer in by small pages takes longer than most kernels do.
    if bytes > HUGE_PAGE {
        // SAFETY: The range is the new buffer, and the advice changes no contents.
        unsafe { libc::madvise(start, bytes, libc::MADV_HUGEPAGE) };
    }
    Some(start as usize)
}

/// It also narrows the range, to start at its first such page.
fn untouched_bytes(range: &mut Range<usize>) -> usize {
    let mut pages = vec![0u8; range.len().div_ceil(page_bytes())];
    // SAFETY: There is a byte for each page. If the call fails, all of them count as untouched.
    unsafe { libc::mincore(range.start as *mut _, range.len(), pages.as_mut_ptr()) };
    let is_resident = |page: &&u8| **page & 1 == 1;
    range.start = range.end.min(range.start + pages.iter().take_while(is_resident).count() * page_bytes());
    (pages.len() - pages.iter().filter(is_resident).count()) * page_bytes()
}
