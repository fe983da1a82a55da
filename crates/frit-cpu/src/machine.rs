//! What code is made for: an instruction set, and the number of lanes in a warp.

use frit_kernel::Cell;
use frit_types::named_enum;

named_enum! {
    /// Each has all the instructions of those before it.
    pub enum Isa {
        /// SSE4.2 and whatever else Cranelift finds, in vectors of 128 bits.
        Sse = "sse",
        Avx2 = "avx2",
        /// That of Ice Lake and Zen 4. The processors before them lower their clock for long vectors.
        Avx512 = "avx512",
    }
}

impl Isa {
    /// Whether this processor has all the extensions that the code may use.
    #[cfg(target_arch = "x86_64")]
    pub fn is_supported(self) -> bool {
        use std::is_x86_feature_detected as has;
        match self {
            Self::Sse => has!("sse4.2"),
            Self::Avx2 => {
                let has_bits = has!("bmi1") && has!("bmi2") && has!("lzcnt") && has!("popcnt");
                has!("avx2") && has!("fma") && has!("f16c") && has_bits
            }
            Self::Avx512 => {
                let has_basics = has!("avx512f") && has!("avx512vl") && has!("avx512bw") && has!("avx512dq");
                let has_bits = has!("avx512cd") && has!("avx512vbmi") && has!("avx512vpopcntdq");
                Self::Avx2.is_supported() && has_basics && has_bits
            }
        }
    }

    #[cfg(not(target_arch = "x86_64"))]
    pub fn is_supported(self) -> bool {
        false
    }

    /// The numbers of lanes that its back end takes.
    pub fn lanes(self) -> &'static [usize] {
        match self {
            Self::Sse => &[8, 16],
            Self::Avx2 => &[8],
            Self::Avx512 => &[8, 16],
        }
    }

    pub fn vector_bytes(self) -> usize {
        match self {
            Self::Sse => 16,
            Self::Avx2 => 32,
            Self::Avx512 => 64,
        }
    }

    pub fn converts_f16(self) -> bool {
        self > Self::Sse
    }

    /// Whether loads can have masks too, and an access under one costs no more than another.
    pub fn masks_freely(self) -> bool {
        self == Self::Avx512
    }

    /// Whether one instruction can store those of a run of cells that a mask picks.
    pub fn can_mask(self, cell: Cell) -> bool {
        match self {
            Self::Sse => false,
            Self::Avx2 => cell.bytes() >= 4,
            Self::Avx512 => true,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Machine {
    pub isa: Isa,
    pub lanes: usize,
}

impl Machine {
    /// All that this processor can run, from the oldest instruction set to the newest.
    pub fn supported() -> impl Iterator<Item = Self> {
        let sets = Isa::ALL.iter().copied().filter(|isa| isa.is_supported());
        sets.flat_map(|isa| isa.lanes().iter().map(move |&lanes| Self { isa, lanes }))
    }
}
