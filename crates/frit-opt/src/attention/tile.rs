//! The tile of a pass's programs, and the order in which they run.

use super::band;
use super::plan::{FlashPlan, Pass};
use super::terms::{Form, Term};
use crate::Context;

/// A program's rows and the columns of a step, and less of each if its arrays are so wide that registers would run out.
const TILES: [(usize, [usize; 2]); 3] = [(200, [128, 64]), (400, [64, 64]), (usize::MAX, [64, 32])];

/// For warpgroups, best first. With 128 rows two of them share each tile, which halves what the cache has to deliver.
const WARPGROUP_TILES: [[usize; 2]; 4] = [[128, 128], [128, 64], [64, 64], [64, 32]];
/// The most accumulators of a thread.
const ACCUMULATORS: usize = 192;
/// With no more features than this in all its factors, two blocks of the second tile fit a processor.
const PAIRED_WIDTH: usize = 256;
/// For the tiles that stay, and two buffers of each that passes by.
const SHARED_BYTES: usize = 224 << 10;

/// The most features that a pass adds up on a GPU, which take two thirds of the accumulators.
pub const MAX_FEATURES: usize = 256;

pub struct Tile {
    pub sides: [usize; 2],
    /// How many members of the batch are worked on together.
    pub section: usize,
    pub by_warpgroups: bool,
}

impl Tile {
    /// `terms` are all that the pass computes or loads.
    pub fn of(plan: &FlashPlan, pass: &Pass, terms: &[Term], context: &Context) -> Self {
        let (family, kept) = (&plan.family, plan.family.sides[1 - pass.along]);
        let factors = || terms.iter().copied().filter(|&term| plan.features(term) > 0);
        let by_warpgroups = context.has_warpgroups && factors().all(|term| family.terms[term].dtype.bits() == 16);
        let width: usize = factors().map(|term| plan.features(term)).sum();
        let members: usize = family.batch.iter().map(|axis| axis.size).product();
        let mut sides = TILES.iter().find(|(widest, _)| width <= *widest).map_or(TILES[0].1, |entry| entry.1);
        if by_warpgroups {
            let staying = factors().filter(|&term| family.terms[term].axes & 1 << kept.number != 0);
            let staying: usize = staying.map(|term| plan.features(term)).sum();
            let matmuls = terms.iter().filter(|&&term| matches!(family.terms[term].form, Form::Matmul(_))).count();
            let sums = plan.summed_features(&pass.sinks);
            let accumulators = |[_, columns]: [usize; 2]| (sums + matmuls * columns) / 2;
            // On an H200, blocks that hide each other's waits beat larger tiles wherever they fit. A pass along the
            // queries also holds their statistics, and has room for them in blocks of 64 rows.
            let best = match pass.along {
                0 if sums < MAX_FEATURES => 2,
                _ if members * kept.size.div_ceil(128) < context.processors => 2,
                _ => usize::from(width <= PAIRED_WIDTH),
            };
            let fits = |&&tile: &&[usize; 2]| {
                accumulators(tile) <= ACCUMULATORS
                    && 2 * (tile[0] * staying + 2 * tile[1] * (width - staying)) <= SHARED_BYTES
            };
            sides = WARPGROUP_TILES[best..].iter().find(fits).copied().unwrap_or(sides);
        }
        sides[0] = sides[0].min(kept.size.next_multiple_of(64));

        // Under a causal mask the longest program takes twice the mean. If the last section has that much for every
        // processor, all end together. More would only crowd the cache.
        let is_even = pass.band == band::whole(family);
        let least = if is_even { 1 } else { (2 * context.processors / kept.size.div_ceil(sides[0])).max(1) };
        let section = (least..members).find(|&count| members.is_multiple_of(count)).unwrap_or(members);
        Self { sides, section, by_warpgroups }
    }
}
