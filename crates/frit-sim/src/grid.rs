//! Runs the blocks of a launch, and the warps of each block, in a seeded order.

use frit_kernel::Team;
use frit_runtime::Watch;

use crate::Fault;
use crate::decode::Program;
use crate::memory::{Memories, Shared};
use crate::races::Time;
use crate::warp::{Stop, Warp};

/// A source of permutations.
pub struct Order(pub u64);

impl Order {
    fn below(&mut self, bound: usize) -> usize {
        self.0 = self.0.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (((self.0 >> 32) * bound as u64) >> 32) as usize
    }

    fn shuffle<T>(&mut self, items: &mut [T]) {
        (1..items.len()).for_each(|i| items.swap(i, self.below(i + 1)));
    }
}

struct Block {
    warps: Vec<Warp>,
    shared: Shared,
}

pub struct Grid<'a> {
    pub program: &'a Program,
    pub memories: Memories<'a>,
    pub order: &'a mut Order,
    pub warp: u32,
    pub watch: Watch<'a>,
}

impl Grid<'_> {
    pub fn run(mut self) -> Result<(), Fault> {
        let mut numbers: Vec<u32> = (0..self.program.kernel.blocks).collect();
        self.order.shuffle(&mut numbers);
        // Blocks that never wait for each other take turns in one set of registers.
        let resident = if self.program.cooperative { numbers.len() } else { 1 };
        let mut blocks: Vec<Block> = (0..resident).map(|_| self.new_block()).collect();
        let launched = self.memories.shadow.tick();
        for wave in numbers.chunks(resident) {
            for (block, &number) in blocks.iter_mut().zip(wave) {
                block.shared.reset(self.memories.shadow.tick());
                block.warps.iter_mut().for_each(|warp| warp.restart(number));
            }
            self.run_wave(&mut blocks, launched)?;
        }
        Ok(())
    }

    fn new_block(&mut self) -> Block {
        let firsts = (0..self.program.kernel.block_threads).step_by(self.warp as usize);
        let warps = firsts.map(|first| Warp::new(self.program, first, self.warp)).collect();
        Block { warps, shared: self.memories.new_shared() }
    }

    /// `synchronised` is when the whole grid last met.
    fn run_wave(&mut self, blocks: &mut [Block], mut synchronised: Time) -> Result<(), Fault> {
        loop {
            for warp in blocks.iter_mut().flat_map(|block| &mut block.warps) {
                (warp.history.block, warp.history.grid) = (synchronised, synchronised);
            }
            self.order.shuffle(blocks);
            let stop = self.run_block(&mut blocks[0])?;
            for i in 1..blocks.len() {
                let other = self.run_block(&mut blocks[i])?;
                agree((&blocks[0].warps[0], stop), (&blocks[i].warps[0], other))?;
            }
            if stop == Stop::Finished {
                return Ok(());
            }
            synchronised = self.memories.shadow.tick();
        }
    }

    /// Runs to the end, or to a barrier of the whole block.
    fn run_warps(&mut self, warps: &mut [Warp], shared: &mut Shared) -> Result<Stop, Fault> {
        let (mut stops, goes_on) =
            (vec![Stop::Arrived; warps.len()], |stop: Stop| matches!(stop, Stop::Arrived | Stop::Waiting { .. }));
        while let Some(first) = stops.iter().position(|&stop| goes_on(stop)) {
            let mut is_stuck = true;
            for (warp, stop) in warps.iter_mut().zip(&mut stops).filter(|(_, stop)| goes_on(**stop)) {
                *stop = warp.run(self.program, &mut self.memories, shared, self.watch)?;
                is_stuck &= *stop == Stop::Waiting { has_moved: false };
            }
            if is_stuck {
                return Err(format!("{} waits for a phase that never ends", warps[first].thread(0)).into());
            }
        }
        (1..warps.len()).try_for_each(|i| agree((&warps[0], stops[0]), (&warps[i], stops[i])))?;
        Ok(stops[0])
    }

    /// Runs to the end, or to a grid barrier.
    fn run_block(&mut self, Block { warps, shared }: &mut Block) -> Result<Stop, Fault> {
        loop {
            self.order.shuffle(warps);
            let stop = self.run_warps(warps, shared)?;
            if stop == Stop::Finished && !shared.barriers.is_empty() {
                return Err(format!("{} ends without having invalidated a barrier", warps[0].thread(0)).into());
            } else if !matches!(stop, Stop::Barrier { team: Team::Block, .. }) {
                return Ok(stop);
            }
            let now = self.memories.shadow.tick();
            warps.iter_mut().for_each(|warp| warp.history.block = now);
        }
    }
}

/// Two warps of one team must stop at the same place.
fn agree(a: (&Warp, Stop), b: (&Warp, Stop)) -> Result<(), Fault> {
    match (a, b) {
        _ if a.1 == b.1 => Ok(()),
        ((waiting, Stop::Barrier { team, .. }), (absent, stop))
        | ((absent, stop), (waiting, Stop::Barrier { team, .. })) => {
            let fate = if stop == Stop::Finished { "has finished" } else { "waits at another" };
            Err(format!("{} reaches a {team} barrier without {}, which {fate}", waiting.thread(0), absent.thread(0))
                .into())
        }
        _ => Ok(()),
    }
}
