//! The version of an assembler, a driver or a library.

use std::fmt;

/// A CUDA release.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Release {
    pub major: u32,
    pub minor: u32,
    /// A driver does not tell its own.
    pub build: Option<u32>,
}

impl Release {
    /// NVIDIA's bug 4826023, which XLA's maintainers found from Hopper on. Any driver for 12.6 is taken to have it.
    pub fn miscompiles(self, sm: u32) -> bool {
        sm >= 90 && self.major == 12 && (self.minor, self.build.unwrap_or(0)) < (6, 85)
    }
}

impl fmt::Display for Release {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.major, self.minor)
    }
}
