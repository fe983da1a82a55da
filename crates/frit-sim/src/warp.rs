//! Runs one warp, with a mask of active lanes, until it must wait for other warps.

use frit_kernel::{Mbarrier, Team};
use frit_runtime::Watch;

use crate::Fault;
use crate::decode::{BLOCK, Instruction, Program, THREAD};
use crate::heap::poison;
use crate::lanes::{LANES, Mask, Registers, RowId, active};
use crate::matrix::InFlight;
use crate::memory::{Memories, Shared};
use crate::races::{History, ThreadId};

/// Why a warp is not running.
#[derive(Clone, Copy, PartialEq)]
pub enum Stop {
    Finished,
    Barrier {
        team: Team,
        pc: usize,
    },
    /// It has arrived at an [`Mbarrier`], and lets the others catch up: what it does next is not ordered by that.
    Arrived,
    /// At an [`Mbarrier`], perhaps still where it was.
    Waiting {
        has_moved: bool,
    },
}

pub struct Warp {
    pub block: u32,
    pub first_thread: u32,
    pub rows: Registers,
    /// Each lane's local memory in turn.
    pub local: Vec<u8>,
    pub mask: Mask,
    pub history: History,
    /// Of the last [`Stmt::Check`](frit_kernel::Stmt::Check).
    pub origin: Option<u32>,
    /// The unfinished copies, each with the number of its batch, and the number of batches so far.
    pub copies: Vec<(usize, InFlight)>,
    pub batches: usize,
    pub width: u32,
    /// The lanes that have not ended.
    alive: Mask,
    pc: usize,
    /// For each open branch or loop, the lanes that entered it and those that wait for its `else`.
    saved: Vec<(Mask, Mask)>,
}

fn low_lanes(count: u32) -> Mask {
    Mask::MAX >> (Mask::BITS - count)
}

fn heed(watch: Watch) -> Result<(), Fault> {
    if watch.is_interrupted() { Err(String::from("it was interrupted").into()) } else { Ok(()) }
}

impl Warp {
    pub fn new(program: &Program, first_thread: u32, width: u32) -> Self {
        let mut rows = Registers::new(&program.rows, width);
        (0..width).for_each(|lane| rows.set(THREAD, lane as usize, (first_thread + lane).into()));
        let local = vec![0; program.kernel.local_bytes() * width as usize];
        let (mask, history) = (low_lanes(width), History::START);
        Self {
            block: 0,
            first_thread,
            rows,
            local,
            mask,
            history,
            origin: None,
            copies: vec![],
            batches: 0,
            width,
            alive: mask,
            pc: 0,
            saved: vec![],
        }
    }

    /// Starts again, as part of another block.
    pub fn restart(&mut self, block: u32) {
        (self.block, self.pc) = (block, 0);
        (self.mask, self.alive) = (low_lanes(self.width), low_lanes(self.width));
        self.rows.for_banks(|rows| rows[BLOCK as usize] = [block.into(); LANES]);
        poison(&mut self.local);
    }

    pub fn thread(&self, lane: usize) -> ThreadId {
        ThreadId::new(self.block, self.first_thread + lane as u32)
    }

    pub fn run(
        &mut self,
        program: &Program,
        memories: &mut Memories,
        shared: &mut Shared,
        watch: Watch,
    ) -> Result<Stop, Fault> {
        heed(watch)?;
        let mut count = 0usize;
        while let Some(instruction) = program.code.get(self.pc) {
            (self.pc, count) = (self.pc + 1, count + 1);
            match *instruction {
                Instruction::Compute(compute, ref ids) => self.rows.for_banks(|rows| compute(rows, ids)),
                Instruction::Set { to, from } if self.mask != low_lanes(self.width) => {
                    active(self.mask).for_each(|lane| self.rows.set(to, lane, self.rows.get(from, lane)));
                }
                Instruction::Get { to, from } | Instruction::Set { to, from } => {
                    self.rows.for_banks(|rows| rows[to as usize] = rows[from as usize]);
                }
                Instruction::Access(ref access) => memories.access(access, self, shared)?,
                Instruction::Copy(ref copy) => self.start_copy(copy, memories, shared)?,
                Instruction::Await(spared) => self.await_copies(spared, memories, shared)?,
                Instruction::CopyTile(ref copy) => {
                    self.require_whole(self.width, || "a copy of a box".into())?;
                    self.copy_tile(copy, memories, shared)?;
                }
                Instruction::Mbarrier(at, action, parity) => {
                    self.require_whole(self.width, || "an mbarrier".into())?;
                    if !self.mbarrier((at, action, parity), memories, shared)? {
                        self.pc -= 1;
                        return Ok(Stop::Waiting { has_moved: count > 1 });
                    } else if action == (Mbarrier::Arrive { bytes: 0 }) {
                        return Ok(Stop::Arrived);
                    }
                }
                Instruction::LoadMatrices { ref to, from, transposed } => {
                    self.require_whole(self.width, || "a load of matrices".into())?;
                    self.load_matrices(to, from, transposed, memories, shared)?;
                }
                Instruction::Mma(ref mma) => {
                    self.require_whole(self.width, || "a product of matrices".into())?;
                    self.mma(mma, memories, shared)?;
                }
                Instruction::Check { inside, origin } => {
                    self.origin = Some(origin);
                    if self.mask & !self.rows.ballot(inside) != 0 {
                        return Err(Fault {
                            finding: "an access that is out of bounds and not masked off".into(),
                            origin: self.origin,
                        });
                    }
                }
                Instruction::Shuffle { to, value, lane, width } => self.shuffle(to, value, lane, width)?,
                Instruction::Barrier(team) => {
                    let width = if let Team::Lanes(width) = team { width } else { self.width };
                    self.require_whole(width, || format!("a {team} barrier"))?;
                    if !matches!(team, Team::Lanes(_)) {
                        return Ok(Stop::Barrier { team, pc: self.pc });
                    }
                    self.history.pass_lanes(width, self.mask, memories.shadow.tick());
                }
                Instruction::EndUnless(holds) => {
                    self.alive &= self.rows.ballot(holds);
                    self.continue_with(self.alive, program.code.len());
                }
                Instruction::If { condition, otherwise } => {
                    let taken = self.mask & self.rows.ballot(condition);
                    self.saved.push((self.mask, self.mask & !taken));
                    self.continue_with(taken, otherwise);
                }
                Instruction::Else { join } => self.continue_with(self.saved.last().expect("a branch is open").1, join),
                Instruction::Loop => self.saved.push((self.mask, 0)),
                Instruction::While { condition, join } => {
                    self.continue_with(self.mask & self.rows.ballot(condition), join);
                }
                Instruction::Jump(pc) => {
                    heed(watch)?;
                    self.pc = pc;
                }
                Instruction::Join => self.mask = self.saved.pop().expect("a branch or loop is open").0,
            }
        }
        if !self.copies.is_empty() {
            return Err(format!("{} ends before its copies do", self.thread(0)).into());
        }
        Ok(Stop::Finished)
    }

    fn continue_with(&mut self, mask: Mask, pc_if_empty: usize) {
        self.mask = mask;
        if mask == 0 {
            self.pc = pc_if_empty;
        }
    }

    fn shuffle(&mut self, to: RowId, values: RowId, sources: RowId, width: u32) -> Result<(), Fault> {
        self.require_whole(width, || format!("a shuffle of {width} lanes"))?;
        for lane in active(self.mask) {
            let source = self.rows.get(sources, lane);
            if source >= width.into() || self.alive & 1 << (lane & !(width as usize - 1) | source as usize) == 0 {
                return Err(format!("{} shuffles from lane {} of {width}", self.thread(lane), source as i32).into());
            }
            self.rows.set(to, lane, self.rows.get(values, lane & !(width as usize - 1) | source as usize));
        }
        Ok(())
    }

    /// Each aligned run of `width` lanes must be wholly active or wholly idle, but for those that have ended.
    fn require_whole(&self, width: u32, what: impl Fn() -> String) -> Result<(), Fault> {
        if self.mask == low_lanes(self.width) {
            return Ok(());
        }
        for team in (0..self.width).step_by(width as usize).map(|first| low_lanes(width) << first & self.alive) {
            if let (Some(present), Some(absent)) = (active(team & self.mask).next(), active(team & !self.mask).next()) {
                return Err(
                    format!("{} reaches {} without {}", self.thread(present), what(), self.thread(absent)).into()
                );
            }
        }
        Ok(())
    }
}
