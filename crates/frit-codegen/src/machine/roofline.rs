//! The time of a launch: that of the tightest of three bounds. They are the processors' instruction rate, the latency
//! of one thread times the waves in which threads get to run, and what the memory and the block scheduler
//! can serve.

use frit_kernel::{Demand, Target};

/// The share of the looser bounds that is not hidden behind the tightest. It also breaks ties between layouts that have
/// the same tightest bound.
const UNHIDDEN: f64 = 0.15;

/// The nanoseconds of a launch, from the host's asking for it to its end.
pub fn launch_time(demand: &Demand, target: &Target) -> f64 {
    target.costs.launch + running_time(demand, target)
}

/// The same without the launch itself.
pub fn running_time(demand: &Demand, target: &Target) -> f64 {
    let (Busiest { threads, wake }, costs) = (busiest(demand, target), &target.costs);
    let memory = [
        demand.traffic / costs.bandwidth,
        threads * demand.scattered / costs.lane_rate,
        // The first block of each processor is part of the launch.
        (demand.blocks as f64 - f64::from(target.processors)) * costs.block_start,
        demand.atomics / costs.atomic_rate,
        demand.queue / costs.cell_atomic_rate,
    ];
    blend([
        wake + threads * demand.issue / costs.lane_rate,
        (threads / demand.resident).max(1.0) * demand.latency,
        memory.into_iter().fold(0.0, f64::max),
    ])
}

/// The processor that has most to do.
pub struct Busiest {
    pub threads: f64,
    /// The time that it takes to bring in the other processors, if that pays.
    pub wake: f64,
}

pub fn busiest(&Demand { blocks, block_threads, issue, .. }: &Demand, target: &Target) -> Busiest {
    let share = (blocks as f64 / f64::from(target.processors)).max(blocks.min(1) as f64);
    let share = if super::strategy(target).knows_processors { share.ceil() } else { share };
    let [alone, shared] = [blocks as f64, share].map(|blocks| blocks * block_threads as f64);
    let (saved, wake) = ((alone - shared) * issue / target.costs.lane_rate, target.costs.wake);
    if saved > wake { Busiest { threads: shared, wake } } else { Busiest { threads: alone, wake: 0.0 } }
}

/// The time under several bounds, which never overlap perfectly.
pub fn blend(bounds: [f64; 3]) -> f64 {
    let tightest = bounds.into_iter().fold(0.0, f64::max);
    tightest + UNHIDDEN * (bounds.iter().sum::<f64>() - tightest)
}
