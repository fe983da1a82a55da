//! The lanes of a warp.

/// The lanes that kernels are planned for, on every processor.
pub const LANES: usize = 8;
/// The most lanes that a warp may have. A table with an entry for each lane has this many.
pub const MAX_LANES: usize = 16;

/// A set of lanes, one bit each.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct LaneSet(pub u16);

impl LaneSet {
    pub const EMPTY: Self = Self(0);

    /// The first `count` lanes.
    pub fn all(count: usize) -> Self {
        Self(u16::MAX >> (MAX_LANES - count))
    }

    pub fn from_fn(contains: impl Fn(usize) -> bool) -> Self {
        Self((0..MAX_LANES).map(|lane| u16::from(contains(lane)) << lane).sum())
    }

    pub fn contains(self, lane: usize) -> bool {
        self.0 >> lane & 1 == 1
    }

    pub fn iter(self) -> impl Iterator<Item = usize> + Clone {
        (self.first()..MAX_LANES - self.0.leading_zeros() as usize).filter(move |&lane| self.contains(lane))
    }

    pub fn len(self) -> usize {
        self.0.count_ones() as usize
    }

    pub fn first(self) -> usize {
        self.0.trailing_zeros() as usize
    }

    /// The only member, if there is exactly one.
    pub fn solo(self) -> Option<usize> {
        self.0.is_power_of_two().then(|| self.first())
    }
}
