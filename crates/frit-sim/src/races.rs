//! Finds data races, whatever order the threads happen to run in.
//!
//! Teams nest, so two accesses are ordered exactly if a barrier of some team that holds both threads lies between
//! them. Number the threads so that every team is an aligned run, and let the *level* of a set of threads be the count
//! of low bits in which their numbers differ. A clock ticks at each barrier. An earlier access is then ordered before
//! a thread's present one if its time is less than that of the thread's last barrier at their level or above.
//!
//! Each *granule* of memory keeps one [`Record`] for each [`Kind`] of access. Accesses of one kind that are not ordered
//! among themselves merge into a record of their common level and latest time. That loses nothing, because only a
//! barrier of that level can order them all. Records are never cleared: those from before a launch are simply old.

use std::fmt;
use std::ops::Range;

use crate::lanes::{MAX_LANES, Mask, active};

const THREAD_BITS: u32 = 10;
pub const MAX_BLOCK_THREADS: u32 = 1 << THREAD_BITS;

/// Block numbers wrap around beyond this, which can hide a race but cannot invent one.
const ID_BITS: u32 = 26;
const LEVEL_BITS: u32 = 5;
const LANE_LEVELS: usize = MAX_LANES.ilog2() as usize;

pub type Time = u64;

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Read,
    Write,
    Atomic,
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(["read", "write", "atomic update"][*self as usize])
    }
}

#[derive(Clone, Copy)]
pub struct ThreadId(u32);

impl ThreadId {
    pub fn new(block: u32, thread: u32) -> Self {
        Self((block << THREAD_BITS | thread) % (1 << ID_BITS))
    }
}

impl fmt::Display for ThreadId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "thread {} of block {}", self.0 % MAX_BLOCK_THREADS, self.0 >> THREAD_BITS)
    }
}

/// A time, a level and one of the threads, from the high bits down.
#[derive(Clone, Copy, Default)]
struct Record(u64);

impl Record {
    fn new(time: Time, level: u32, thread: ThreadId) -> Self {
        Self((time << LEVEL_BITS | u64::from(level)) << ID_BITS | u64::from(thread.0))
    }

    fn time(self) -> Time {
        self.0 >> (LEVEL_BITS + ID_BITS)
    }

    fn thread(self) -> ThreadId {
        ThreadId(self.0 as u32 % (1 << ID_BITS))
    }

    /// The level of the recorded threads together with another.
    fn level_with(self, thread: ThreadId) -> u32 {
        let level = (self.0 >> ID_BITS) as u32 % (1 << LEVEL_BITS);
        level.max(u32::BITS - (self.thread().0 ^ thread.0).leading_zeros())
    }
}

/// When the threads of one warp last passed a barrier of each level.
pub struct History {
    lanes: [[Time; MAX_LANES]; LANE_LEVELS],
    pub block: Time,
    pub grid: Time,
}

impl History {
    pub const START: Self = Self { lanes: [[0; MAX_LANES]; LANE_LEVELS], block: 0, grid: 0 };

    pub fn pass_lanes(&mut self, width: u32, mask: Mask, time: Time) {
        for level in &mut self.lanes[..width.ilog2() as usize] {
            active(mask).for_each(|lane| level[lane] = time);
        }
    }

    /// Accesses before this time, by threads within `level` of this lane, are ordered before what it does now.
    fn horizon(&self, lane: usize, level: u32) -> Time {
        match level {
            0 => Time::MAX,
            1..=THREAD_BITS => self.lanes.get(level as usize - 1).map_or(0, |times| times[lane]).max(self.block),
            _ => self.grid,
        }
    }
}

/// Where the records of one stretch of memory are: a run for each kind of access that the kernel makes to it.
#[derive(Clone, Copy, Default)]
pub struct Region([Option<usize>; 3]);

/// One thread's access.
pub struct Event<'a> {
    pub kind: Kind,
    pub thread: ThreadId,
    pub lane: usize,
    pub history: &'a History,
    /// When the memory came into being. Older records are about its earlier uses.
    pub born: Time,
}

#[derive(Default)]
pub struct Shadow {
    records: Vec<Record>,
    used: usize,
    now: Time,
}

impl Shadow {
    /// Forgets all regions, at the start of a launch.
    pub fn reset(&mut self) {
        // A record has 33 bits for its time, so this leaves each launch at least 2^32 ticks.
        if self.now > Time::from(u32::MAX) {
            *self = Self::default();
        }
        self.used = 0;
    }

    pub fn tick(&mut self) -> Time {
        self.now += 1;
        self.now
    }

    pub fn region(&mut self, granules: usize, accessed: [bool; 3]) -> Region {
        let region = Region(accessed.map(|is_accessed| {
            is_accessed.then(|| {
                self.used += granules;
                self.used - granules
            })
        }));
        self.records.resize(self.used.max(self.records.len()), Record::default());
        region
    }

    /// Notes an access, or returns an earlier one that it races with.
    #[inline]
    pub fn record(&mut self, region: &Region, granules: Range<usize>, event: &Event) -> Result<(), (Kind, ThreadId)> {
        let &Event { kind, thread, lane, history, born } = event;
        for other in [Kind::Read, Kind::Write, Kind::Atomic] {
            let Some(start) = region.0[other as usize] else { continue };
            for record in &mut self.records[start..][granules.clone()] {
                let mut level = 0;
                if record.time() >= born {
                    let common = record.level_with(thread);
                    if record.time() >= history.horizon(lane, common) {
                        if other != kind || kind == Kind::Write {
                            return Err((other, record.thread()));
                        }
                        level = common;
                    }
                }
                if other == kind {
                    // A merged record keeps its first thread, so that a report can name one other than the latest.
                    *record = Record::new(self.now, level, if level == 0 { thread } else { record.thread() });
                }
            }
        }
        Ok(())
    }
}
