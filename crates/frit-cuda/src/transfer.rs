//! Copies between the host and the device, through a ring of pinned chunks: the host fills or empties one while the
//! card works on the others. One thread copies far more slowly than the bus, so a large transfer is split between
//! several, each with a ring.

#![allow(unsafe_code)]

use std::ptr;
use std::sync::{Arc, Mutex};

use frit_runtime::{DevicePtr, Fence};
use frit_types::Result;

use crate::lock;
use crate::queue::{Event, Queue};

const CHUNKS: usize = 4;
const CHUNK_BYTES: usize = 1 << 20;

/// A thread is worth starting for this much.
const BYTES_PER_THREAD: usize = 4 << 20;
const MAX_THREADS: usize = 6;

/// The rings of one direction. All but the first are made when a transfer needs them.
pub struct Rings {
    queue: Arc<Queue>,
    threads: usize,
    rings: Mutex<Vec<Ring>>,
}

impl Rings {
    pub fn new(queue: &Arc<Queue>) -> Result<Self> {
        let threads = frit_workers::cores().min(MAX_THREADS);
        Ok(Self { queue: queue.clone(), threads, rings: Mutex::new(vec![Ring::new(queue)?]) })
    }

    pub fn upload(&self, to: DevicePtr, data: &[u8]) -> Result<()> {
        let share = self.share(data.len());
        self.in_parallel(to, share, data.chunks(share), Ring::upload)
    }

    pub fn download(&self, from: DevicePtr, data: &mut [u8]) -> Result<()> {
        let share = self.share(data.len());
        self.in_parallel(from, share, data.chunks_mut(share), Ring::download)
    }

    /// The bytes that each thread takes.
    fn share(&self, bytes: usize) -> usize {
        bytes.div_ceil(self.threads).max(BYTES_PER_THREAD).next_multiple_of(CHUNK_BYTES)
    }

    fn in_parallel<Part: Send>(
        &self,
        start: DevicePtr,
        share: usize,
        mut parts: impl ExactSizeIterator<Item = Part> + Send,
        transfer: fn(&mut Ring, DevicePtr, Part) -> Result<()>,
    ) -> Result<()> {
        let (mut rings, count) = (lock(&self.rings), parts.len());
        if count <= 1 {
            return parts.try_for_each(|part| transfer(&mut rings[0], start, part));
        }
        // Where the system refuses a ring or a thread, the others take its part.
        let missing = count.saturating_sub(rings.len());
        rings.extend((0..missing).map_while(|_| Ring::new(&self.queue).ok()));
        let parts = Mutex::new(parts.zip((start.0..).step_by(share)));
        let next = || lock(&parts).next();
        let work =
            |ring: &mut Ring| std::iter::from_fn(next).try_for_each(|(part, at)| transfer(ring, DevicePtr(at), part));
        frit_workers::map(rings.iter_mut().take(count), count, work).into_iter().collect()
    }
}

struct Ring {
    queue: Arc<Queue>,
    memory: *mut u8,
    /// For each chunk that the card may still be using, the end of that use.
    busy: [Option<Event>; CHUNKS],
    /// Where the next upload goes. Small ones share a chunk, so that many can be queued without waiting.
    chunk: usize,
    filled: usize,
}

// SAFETY: the ring owns its memory, which is not tied to a thread.
unsafe impl Send for Ring {}

impl Ring {
    fn new(queue: &Arc<Queue>) -> Result<Self> {
        let mut memory = ptr::null_mut();
        // SAFETY: the pointer is to a local.
        queue.call("pinning memory", |driver| unsafe {
            (driver.allocate_pinned)(&mut memory, CHUNKS * CHUNK_BYTES, 0)
        })?;
        Ok(Self { queue: queue.clone(), memory, busy: Default::default(), chunk: 0, filled: 0 })
    }

    /// Waits until the card has finished with a chunk, and returns its start.
    fn claim(&mut self, chunk: usize) -> Result<*mut u8> {
        self.busy[chunk].as_ref().map_or(Ok(()), Event::wait)?;
        self.busy[chunk] = None;
        Ok(self.memory.wrapping_add(chunk * CHUNK_BYTES))
    }

    fn upload(&mut self, to: DevicePtr, data: &[u8]) -> Result<()> {
        for (piece, to) in data.chunks(CHUNK_BYTES).zip((to.0..).step_by(CHUNK_BYTES)) {
            if self.filled + piece.len() > CHUNK_BYTES {
                self.busy[self.chunk] = Some(self.queue.mark()?);
                (self.chunk, self.filled) = ((self.chunk + 1) % CHUNKS, 0);
            }
            let staged = self.claim(self.chunk)?.wrapping_add(self.filled);
            self.filled += piece.len().next_multiple_of(64);
            // SAFETY: this part of the chunk is unused since the card last finished with it, and is left alone until
            // the chunk's next event. The caller vouches for the device's range.
            self.queue.call("copying to the GPU", |driver| unsafe {
                ptr::copy_nonoverlapping(piece.as_ptr(), staged, piece.len());
                (driver.copy_to_device)(to, staged, piece.len(), self.queue.stream)
            })?;
        }
        Ok(())
    }

    fn download(&mut self, from: DevicePtr, data: &mut [u8]) -> Result<()> {
        let total = data.len();
        let mut requests = (0..total).step_by(CHUNK_BYTES);
        requests.by_ref().take(CHUNKS).try_for_each(|offset| self.request(from, offset, total))?;
        for (i, piece) in data.chunks_mut(CHUNK_BYTES).enumerate() {
            let staged = self.claim(i % CHUNKS)?;
            // SAFETY: the card has finished writing this piece into its chunk.
            unsafe { ptr::copy_nonoverlapping(staged, piece.as_mut_ptr(), piece.len()) };
            requests.next().map_or(Ok(()), |offset| self.request(from, offset, total))?;
        }
        Ok(())
    }

    /// Queues the download of the piece at `offset` into its chunk.
    fn request(&mut self, from: DevicePtr, offset: usize, total: usize) -> Result<()> {
        let (chunk, bytes) = (offset / CHUNK_BYTES % CHUNKS, (total - offset).min(CHUNK_BYTES));
        let staged = self.claim(chunk)?;
        // SAFETY: the piece fits the chunk, which is not read before its event. The caller vouches for the source.
        self.queue.call("copying from the GPU", |driver| unsafe {
            (driver.copy_to_host)(staged, from.0 + offset as u64, bytes, self.queue.stream)
        })?;
        self.busy[chunk] = Some(self.queue.mark()?);
        Ok(())
    }
}

impl Drop for Ring {
    /// While the card is busy the memory is left to the end of the process, which must not wait for a long kernel.
    fn drop(&mut self) {
        if self.queue.is_idle() == Ok(true) {
            // SAFETY: no copy is under way, and none follows.
            let _ = self.queue.call("unpinning memory", |driver| unsafe { (driver.free_pinned)(self.memory) });
        }
    }
}
