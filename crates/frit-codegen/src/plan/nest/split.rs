//! Index-set splitting: cuts a space at the seams of its concatenations and paddings, and its dimensions into the
//! digits that its reshapes take apart.

use frit_ir::OpKind;
use frit_kernel::Target;

use super::probe::{Found, Probe};
use super::{Digit, Nest};
use crate::machine;

/// The instructions that splitting may add to those of one point, since each part has a copy of what they share.
const MORE_CODE: f64 = 600.0;
/// Arrays that are interleaved in runs of up to so many elements, as complex numbers are, stay together in a thread.
pub const INTERLEAVED: usize = 4;
/// A part with this share of a dimension is its interior. The margins on either side of it are not cut further.
const INTERIOR: f64 = 0.75;
/// A part with less than this share of the space has no seams worth more code.
const SLIVER: f64 = 1.0 / 64.0;

pub type Part<'p> = (Nest<'p>, Found);

pub fn split<'p>(probe: Probe, spaces: Vec<Nest<'p>>, target: &Target) -> Option<Vec<Part<'p>>> {
    let probed = |nest: Nest<'p>| probe.all(&nest).map(|found| (nest, found));
    let mut pending: Vec<Part> = spaces.into_iter().map(probed).collect::<Option<_>>()?;
    let points: usize = pending.iter().map(|(nest, _)| nest.points()).sum();
    let least = target.least_nest_elements.max((SLIVER * points as f64) as usize);
    let (mut done, mut spare_code) = (vec![], MORE_CODE);
    while let Some(largest) = (0..pending.len()).max_by_key(|&k| pending[k].0.points()) {
        let (nest, found) = pending.remove(largest);
        let may_cut = nest.points() >= least && !matches!(nest.roots[0].kind, OpKind::Scatter { .. });
        let affordable = found.seams.chunk_by(|a, b| a.0 == b.0).filter(|_| may_cut).find_map(|seams| {
            let parts: Vec<Part> = cut(&nest, seams, target)?.into_iter().map(probed).collect::<Option<_>>()?;
            let more = parts.iter().map(|(_, found)| found.cost).sum::<f64>() - found.cost;
            (more <= spare_code).then_some((parts, more))
        });
        match affordable {
            Some((parts, more)) => {
                pending.extend(parts);
                spare_code -= more;
            }
            None => done.push(with_factors(probe, (nest, found))?),
        }
    }
    Some(done)
}

/// The parts between the seams of one digit.
fn cut<'p>(nest: &Nest<'p>, seams: &[(usize, usize)], target: &Target) -> Option<Vec<Nest<'p>>> {
    let (digit, Digit { dim, size, .. }) = (seams[0].0, nest.digits[seams[0].0]);
    let row: usize = nest.digits[digit..].iter().map(|digit| digit.size).product();
    if row <= INTERLEAVED {
        return None;
    }
    let mut bounds: Vec<usize> = [0].into_iter().chain(seams.iter().map(|seam| seam.1)).chain([size]).collect();
    let longest = bounds.windows(2).max_by_key(|part| part[1] - part[0])?;
    if (longest[1] - longest[0]) as f64 >= INTERIOR * size as f64 {
        if row < machine::strategy(target).least_peeled_row {
            return None;
        }
        bounds = vec![0, longest[0], longest[1], size];
        bounds.dedup();
    }
    let part = |ends: &[usize]| {
        let mut part = nest.clone();
        part.origin[dim] += ends[0];
        part.digits[digit].size = ends[1] - ends[0];
        part.digits.retain(|digit| digit.size > 1);
        part
    };
    Some(bounds.windows(2).map(part).collect())
}

/// Gives each quotient and remainder of a digit a digit of its own.
fn with_factors<'p>(probe: Probe, (mut nest, mut found): Part<'p>) -> Option<Part<'p>> {
    while let Some(&(k, divisor)) = found.divisors.iter().find(|&&(k, by)| nest.digits[k].size.is_multiple_of(by))
        && nest.digits.len() < 2 * super::MAX_RANK
    {
        let Digit { dim, size, scale } = nest.digits[k];
        let factors =
            [Digit { dim, size: size / divisor, scale: scale * divisor }, Digit { dim, size: divisor, scale }];
        nest.digits.splice(k..=k, factors);
        found = probe.all(&nest)?;
    }
    Some((nest, found))
}
