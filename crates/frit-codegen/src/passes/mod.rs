//! The passes over a freshly lowered kernel.
//!
//! To add one, write it in a file of its own, put it in [`PASSES`], and give it a folder of its name in `tests/passes`.
//! Each `.kernel` file there is a [`Draft`], and has a snapshot of what the pass makes of it.

mod barriers;
mod combine;
mod divide;
mod draft;
mod hoist_loads;
mod mbarriers;
mod occupancy;
mod params;
mod pipeline;
mod poll;
mod prefetch;
mod prune;
mod reuse;
mod shared;
#[cfg(test)]
mod tests;
mod turns;
mod unroll;

use std::panic::{AssertUnwindSafe, catch_unwind};

use frit_kernel::{Stmt, Target, Ty};
use frit_types::{Error, Result};

pub use self::barriers::BOUNDARY;
pub use self::draft::{Alternating, Draft, History};
use self::prefetch::Distance;
use crate::trace::{Culprit, Trace};

struct Pass {
    name: &'static str,
    /// Whether a kernel is correct without it, if only slower.
    is_optional: bool,
    round: Round,
    run: fn(&mut Draft, &Target),
}

/// A fusion may be lowered several times, and only some of its drafts get as far as each round.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Round {
    /// Every attempt. It is abandoned if the tiles of its matmuls do not fit shared memory.
    Allocate,
    /// Each layout that is a candidate. The kernel is correct afterwards.
    Synchronise,
    /// A copy of each candidate, so that it is judged about as it would run.
    Preview,
    /// The layout that was chosen.
    Tune,
    /// A whole kernel: one fusion, or several that have been linked as [phases](crate::phases).
    Finish,
}

const fn required(round: Round, name: &'static str, run: fn(&mut Draft, &Target)) -> Pass {
    Pass { name, is_optional: false, round, run }
}

const fn optional(round: Round, name: &'static str, run: fn(&mut Draft, &Target)) -> Pass {
    Pass { name, is_optional: true, round, run }
}

/// In the order in which they run.
const PASSES: &[Pass] = &[
    // Lowering writes every value to an array too, and only this finds out which arrays are needed.
    required(Round::Allocate, "prune", |draft, _| prune::prune(draft)),
    // Before allocation, because it multiplies the size of tiles.
    optional(Round::Allocate, "software-pipeline", pipeline::pipeline),
    required(Round::Allocate, "place-mbarriers", mbarriers::place_mbarriers),
    optional(Round::Allocate, "reuse-shared", reuse::reuse_shared),
    required(Round::Allocate, "allocate-shared", shared::allocate),
    // Before spilling, after which an array of one block would look like one of the whole grid.
    required(Round::Synchronise, "place-barriers", barriers::place_barriers),
    required(Round::Synchronise, "spill-shared", shared::spill),
    optional(Round::Preview, "prefetch-next", |draft, target| prefetch::prefetch(draft, target, Distance::Next)),
    optional(Round::Tune, "prefetch", |draft, target| prefetch::prefetch(draft, target, Distance::Enough)),
    optional(Round::Tune, "hoist-loads", hoist_loads::hoist_loads),
    optional(Round::Tune, "combine-stores", combine::combine_stores),
    optional(Round::Tune, "overlap-divisions", divide::overlap_divisions),
    // The last two, which only change loops, leave dead code.
    optional(Round::Tune, "prune-loops", |draft, _| prune::prune_loops(draft)),
    optional(Round::Tune, "take-turns", turns::take_turns),
    optional(Round::Tune, "choose-occupancy", occupancy::choose_occupancy),
    required(Round::Tune, "number-params", params::number_params),
    // After all that adds loops or changes their lengths.
    required(Round::Finish, "place-polls", poll::place_polls),
];

/// Runs passes as a [`Trace`] asks.
#[derive(Clone, Copy)]
pub struct Runner<'a> {
    pub target: &'a Target,
    pub trace: &'a Trace,
    /// The names of optional passes to leave out.
    pub skipped: &'a [&'static str],
}

impl Runner<'_> {
    pub fn run(&self, round: Round, draft: &mut Draft) -> Result<()> {
        let mut passes = PASSES.iter().filter(|pass| pass.round == round && !self.skipped.contains(&pass.name));
        passes.try_for_each(|pass| {
            self.run_one(pass, draft).map_err(|fault| {
                self.trace.blame(Culprit { pass: pass.name, is_optional: pass.is_optional });
                self.trace.keep_history("fault", &draft.history);
                Error::Bug(format!("the pass `{}`: {}", pass.name, fault.finding()))
            })
        })
    }

    fn run_one(&self, pass: &Pass, draft: &mut Draft) -> Result<()> {
        let run = AssertUnwindSafe(|| (pass.run)(draft, self.target));
        self.trace.time(pass.name, || catch_unwind(run)).map_err(|panic| Error::from_panic(&*panic))?;
        if self.trace.broken.as_deref() == Some(pass.name) {
            let undefined = draft.kernel.regs.push(Ty::Pred);
            draft.kernel.body.push(Stmt::Check { inside: undefined, origin: 0 });
        }
        if self.trace.keeps_text {
            draft.remember(pass.name);
        }
        if self.trace.verifies { frit_kernel::verify_code(&draft.kernel, self.target) } else { Ok(()) }
    }
}
