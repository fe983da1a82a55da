//! Global memory. Addresses are never reused, so that a stale one is always recognised.

use frit_runtime::{ALIGNMENT, DevicePtr};
use frit_types::{Error, Result};

const FIRST_ADDRESS: u64 = 1 << 40;

/// A NaN as an `f32` and as an `f64`, and far out of bounds as an index.
const GARBAGE: [u8; 4] = 0x7ff7_a5c3_u32.to_le_bytes();

pub fn poison(bytes: &mut [u8]) {
    bytes.as_chunks_mut().0.fill(GARBAGE);
}

struct Allocation {
    start: u64,
    bytes: Vec<u8>,
}

/// A byte in a live allocation. It is valid until the next allocation is freed.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct HeapByte {
    pub allocation: usize,
    pub offset: usize,
}

pub struct Heap {
    /// In order of address.
    allocations: Vec<Allocation>,
    next: u64,
    used: usize,
    capacity: usize,
}

impl Heap {
    pub fn new(capacity: usize) -> Self {
        Self { allocations: vec![], next: FIRST_ADDRESS, used: 0, capacity }
    }

    pub fn free_and_total(&self) -> (usize, usize) {
        (self.capacity - self.used, self.capacity)
    }

    pub fn allocate(&mut self, size: usize) -> Result<DevicePtr> {
        let (free, total) = self.free_and_total();
        let mut bytes = vec![];
        if size > free || bytes.try_reserve_exact(size).is_err() {
            let message =
                format!("cannot allocate {size} bytes on the simulated GPU, which has {free} of {total} free");
            return Err(Error::OutOfMemory(message));
        }
        bytes.resize(size, 0);
        poison(&mut bytes);
        let start = self.next;
        self.next += (size + 1).next_multiple_of(ALIGNMENT) as u64;
        self.used += size;
        self.allocations.push(Allocation { start, bytes });
        Ok(DevicePtr(start))
    }

    pub fn free(&mut self, ptr: DevicePtr) {
        if let Ok(position) = self.allocations.binary_search_by_key(&ptr.0, |allocation| allocation.start) {
            self.used -= self.allocations.remove(position).bytes.len();
        }
    }

    /// Finds `size` bytes at `ptr`, or says what is wrong with them.
    pub fn find(&self, DevicePtr(address): DevicePtr, size: usize) -> Result<HeapByte, String> {
        let before = self.allocations.partition_point(|allocation| allocation.start <= address).checked_sub(1);
        let found = before.and_then(|allocation| {
            let Allocation { start, bytes } = &self.allocations[allocation];
            let offset = (address - start) as usize;
            Some((HeapByte { allocation, offset }, bytes.len().checked_sub(offset)?))
        });
        match found {
            Some((place, room)) if size <= room => Ok(place),
            Some((_, room)) => Err(format!("{size} bytes are needed at {address:#x}, and the buffer has only {room}")),
            None if (FIRST_ADDRESS..self.next).contains(&address) => Err(format!("{address:#x} has been freed")),
            None => Err(format!("{address:#x} was never allocated")),
        }
    }

    /// From `place` to the end of its allocation.
    pub fn tail(&mut self, place: HeapByte) -> &mut [u8] {
        &mut self.allocations[place.allocation].bytes[place.offset..]
    }

    /// The bytes that a transfer reads or writes.
    pub fn range(&mut self, ptr: DevicePtr, size: usize) -> Result<&mut [u8]> {
        if size == 0 {
            return Ok(&mut []);
        }
        let place = self.find(ptr, size).map_err(|problem| Error::Bug(format!("a copy went astray: {problem}")))?;
        Ok(&mut self.tail(place)[..size])
    }
}
