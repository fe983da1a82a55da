//! Accesses of cells that follow one another: in all of a register, or in each half of it.

use smallvec::{SmallVec, smallvec};

use super::Selector;
use crate::avx::format::Format;
use crate::avx::opcodes::KSHIFTR;
use crate::avx::program::Virtual;
use crate::vector::{Access, Type};

/// Up to so many lanes are accessed one by one sooner than under a mask.
const FEW_LANES: u32 = 2;

#[derive(Clone, Copy)]
pub struct Run {
    pub offset: i64,
    pub format: Format,
    /// Unless all its lanes take part.
    pub mask: Option<Virtual>,
}

impl Selector<'_> {
    /// The one or two runs that a part of an access is made of.
    pub fn runs(&mut self, access: &Access, part: usize) -> Option<SmallVec<[Run; 2]>> {
        let ty = Type::vector(access.cell.ty());
        let whole = self.format(ty);
        let lanes = part * whole.lanes()..(part + 1) * whole.lanes();
        let offsets: SmallVec<[i64; 2]> = match access.run(lanes.clone()) {
            Some(offset) => smallvec![offset],
            None => access.half_runs(lanes.clone())?.into(),
        };
        let (format, mask) =
            (whole.resized(whole.bytes / offsets.len()), access.mask.map(|mask| self.fit_mask(mask, ty)[part]));
        let all = !(u64::MAX << format.lanes());
        let run = |(index, offset): (usize, i64)| {
            let present = u64::from(access.lanes.0) >> (lanes.start + index * format.lanes()) & all;
            let mask = match mask {
                Some(mask) if index > 0 => Some(self.apply(KSHIFTR.byte(format.lanes() as u8), [mask])),
                Some(mask) => Some(mask),
                None if present == all => None,
                None if self.is_avx512() && present.count_ones() > FEW_LANES => {
                    Some(self.constant_mask(format, present))
                }
                None => return None,
            };
            Some(Run { offset, format, mask })
        };
        offsets.into_iter().enumerate().map(run).collect()
    }
}
