//! The copy engine and its barriers.
//!
//! A box arrives at once. It is noted as written then, so a thread that reads it without having waited is in a race.

use frit_kernel::{Mbarrier, Space, Tile};

use crate::Fault;
use crate::decode::{Pointer, TileCopy};
use crate::lanes::{MAX_LANES, RowId};
use crate::memory::{Memories, Shared, Touch};
use crate::races::{Kind, Time};
use crate::warp::Warp;

/// The cells that a swizzle keeps together.
const RUN: usize = 8;

#[derive(Default)]
pub struct BarrierState {
    arrivals: u32,
    /// What has come in this phase. Bytes count as they are announced, and are taken off as they arrive.
    arrived: u32,
    bytes: i64,
    phase: u64,
    /// When the last phase ended, and whether it had copies for which nobody has waited.
    ended: Time,
    is_owed: bool,
}

impl BarrierState {
    fn advance(&mut self, memories: &mut Memories) {
        if (self.arrived, self.bytes) == (self.arrivals, 0) {
            (self.arrived, self.phase, self.ended) = (0, self.phase + 1, memories.shadow.tick());
        }
    }
}

impl Warp {
    fn barrier_offset(&self, at: Pointer, memories: &Memories) -> usize {
        let Space::Shared { offset } = memories.program.kernel.mems[at.mem].space else {
            unreachable!("it is verified")
        };
        offset + 8 * self.cells(at)[0]
    }

    fn fault(&self, what: &str) -> Fault {
        format!("{} {what}", self.thread(0)).into()
    }

    fn barrier<'s>(
        &self,
        at: Pointer,
        memories: &Memories,
        shared: &'s mut Shared,
    ) -> Result<&'s mut BarrierState, Fault> {
        let state = shared.barriers.get_mut(&self.barrier_offset(at, memories));
        state.ok_or_else(|| self.fault("uses a barrier that is not initialised"))
    }

    /// Returns whether the warp may go on. A wait finds its parity in the `operand`.
    pub fn mbarrier(
        &mut self,
        (at, action, operand): (Pointer, Mbarrier, RowId),
        memories: &mut Memories,
        shared: &mut Shared,
    ) -> Result<bool, Fault> {
        let offset = self.barrier_offset(at, memories);
        let kind =
            if matches!(action, Mbarrier::Init { .. } | Mbarrier::Invalidate) { Kind::Write } else { Kind::Atomic };
        memories.touch(Touch { kind, mem: at.mem, cells: &self.cells(at), count: 1, mask: 1 }, self, shared)?;
        if let Mbarrier::Init { arrivals } = action {
            let old = shared.barriers.insert(offset, BarrierState { arrivals, ..BarrierState::default() });
            return old.map_or(Ok(true), |_| Err(self.fault("initialises a barrier twice")));
        }
        let state = self.barrier(at, memories, shared)?;
        match action {
            Mbarrier::Arrive { .. } | Mbarrier::Signal if state.arrived == state.arrivals => {
                return Err(self.fault("arrives too often"));
            }
            Mbarrier::Arrive { bytes } => {
                (state.arrived, state.bytes) = (state.arrived + 1, state.bytes + i64::from(bytes));
                state.advance(memories);
            }
            Mbarrier::Signal => {
                let ended = state.ended;
                state.arrived += 1;
                state.advance(memories);
                state.ended = ended;
            }
            Mbarrier::Wait { .. } if state.phase % 2 == self.rows.get(operand, 0) => return Ok(false),
            Mbarrier::Wait { .. } => {
                (self.history.block, state.is_owed) = (self.history.block.max(state.ended), false);
            }
            _ if state.is_owed => return Err(self.fault("invalidates a barrier before its copies have arrived")),
            _ => _ = shared.barriers.remove(&offset),
        }
        Ok(true)
    }

    pub fn copy_tile(&mut self, copy: &TileCopy, memories: &mut Memories, shared: &mut Shared) -> Result<(), Fault> {
        let TileCopy { to, from, start, barrier } = copy;
        let mut at: Vec<i64> = start.iter().map(|&row| (self.rows.get(row, 0) as i32).into()).collect();
        let (first, last) = (self.cells(*to)[0], at.len() - 1);
        if at[last] % RUN as i64 != 0 || !first.is_multiple_of(RUN * from.width) {
            return Err(self.fault("copies a box that is misaligned"));
        }
        let corner = [at[from.along], at[last]];
        for cell in (0..from.lines * from.width).step_by(RUN) {
            (at[from.along], at[last]) =
                (corner[0] + (cell / from.width) as i64, corner[1] + (cell % from.width) as i64);
            let source = at.iter().zip(&from.shape).try_fold(0, |flat, (&x, &size)| {
                usize::try_from(x).ok().filter(|&x| x < size).map(|x| flat * size + x)
            });
            let (mut data, mask) = ([0; 2 * RUN], 1);
            if let Some(source) = source {
                let touch = Touch { kind: Kind::Read, mem: from.mem, cells: &[source; MAX_LANES], count: RUN, mask };
                data.copy_from_slice(&memories.touch(touch, self, shared)?[2 * source..][..2 * RUN]);
            }
            let place = Tile::swizzle(first + cell, from.width);
            let touch = Touch { kind: Kind::Write, mem: to.mem, cells: &[place; MAX_LANES], count: RUN, mask };
            memories.touch(touch, self, shared)?[2 * place..][..2 * RUN].copy_from_slice(&data);
        }
        let state = self.barrier(*barrier, memories, shared)?;
        (state.bytes, state.is_owed) = (state.bytes - from.box_bytes() as i64, true);
        state.advance(memories);
        Ok(())
    }
}
