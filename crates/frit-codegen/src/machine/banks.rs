//! Bank conflicts. Shared memory serves one word of each bank at a time, so a warp's access to several words of one bank
//! is replayed for each.

use frit_kernel::Target;

use super::Instruction;

const WORD_BYTES: usize = 4;

/// What each replay adds to an access: the time in which shared memory could have served all its banks.
pub fn replay(target: &Target) -> Instruction {
    let latency = (target.shared_banks * WORD_BYTES) as f64 / target.costs.shared_bandwidth;
    Instruction { issue: latency * target.costs.lane_rate / f64::from(target.warp), latency }
}

/// How many times a warp's access is replayed, if each lane takes `bytes` from its address, or else takes no part.
pub fn replays(addresses: &[Option<usize>], bytes: usize, target: &Target) -> usize {
    let (banks, words) = (target.shared_banks, bytes.div_ceil(WORD_BYTES));
    // Wide accesses go a few lanes at a time in any case.
    let together = addresses.chunks((banks / words).max(1)).map(|lanes| {
        let mut firsts: Vec<usize> = lanes.iter().flatten().map(|address| address / WORD_BYTES).collect();
        firsts.sort_unstable_by_key(|&word| (word % banks, word));
        firsts.dedup();
        firsts.chunk_by(|a, b| a % banks == b % banks).map(|bank| bank.len() - 1).max().unwrap_or(0)
    });
    together.sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_access_is_replayed_for_each_further_word_of_a_bank() {
        let strided = |stride: usize, bytes: usize| {
            let addresses: Vec<_> = (0..32).map(|lane| Some(lane * stride)).collect();
            replays(&addresses, bytes, &Target::nvidia(90))
        };
        assert_eq!([0, 4, 8, 128, 132].map(|stride| strided(stride, 4)), [0, 0, 1, 31, 0]);
        assert_eq!([1, 2, 64].map(|stride| strided(stride, 1)), [0, 0, 15]);
        assert_eq!([16, 128, 144].map(|stride| strided(stride, 16)), [0, 28, 0]);
    }
}
