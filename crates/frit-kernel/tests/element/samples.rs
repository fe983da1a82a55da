//! Operands to try.

use frit_ir::Literal;
use frit_types::DType;

/// A fixed sequence of pseudo-random numbers, from a linear congruence whose weak low bits are mixed with its high
/// ones.
pub struct Random(pub u64);

impl Random {
    pub fn bits(&mut self) -> u64 {
        self.0 = self.0.wrapping_mul(6364136223846793005).wrapping_add(1);
        self.0 ^ (self.0 >> 32)
    }

    pub fn between(&mut self, low: f64, high: f64) -> f64 {
        let fraction = self.bits() as f64 / u64::MAX as f64;
        low + (high - low) * fraction
    }

    /// Any bits that an element may have.
    pub fn element(&mut self, dtype: DType) -> u64 {
        self.bits() >> (64 - dtype.bits())
    }
}

pub fn bits(dtype: DType, x: f64) -> u64 {
    Literal::from_floats(dtype, [x]).bits(0)
}

/// The values at which operations change their behaviour, and their neighbours. For 8 bits, that is all of them.
pub fn edges(dtype: DType) -> Vec<u64> {
    let (mask, sign) = (u64::MAX >> (64 - dtype.bits()), 1 << (dtype.bits() - 1));
    if dtype.bits() <= 8 {
        return (0..=mask).collect();
    }
    let centres: Vec<u64> = if dtype.is_float() {
        let infinity = bits(dtype, f64::INFINITY);
        let least_normal = 1 << infinity.trailing_zeros();
        let small = [0.5, 1.0, 1.5, 2.0, 2.5, 3.0, 7.0].map(|x| bits(dtype, x));
        let powers = [7, 8, 15, 16, 23, 24, 31, 32, 52, 53, 63, 64].map(|n| bits(dtype, 2f64.powi(n)));
        [1, least_normal, infinity].into_iter().chain(small).chain(powers).collect()
    } else {
        [1, 4, 7, 10, 16, 32, 64, 128, 256, 641, 1 << 15, 1 << 16, 1 << 24, 1 << 31, 1 << 32, 1 << 53, sign].into()
    };
    let opposite = |x: u64| if dtype.is_float() { x ^ sign } else { x.wrapping_neg() };
    let mut all: Vec<u64> =
        centres.iter().flat_map(|&x| [x - 1, x, x + 1]).flat_map(|x| [x & mask, opposite(x) & mask]).collect();
    all.sort_unstable();
    all.dedup();
    all
}

/// Every element if there are 16 bits or fewer, and otherwise the edges and `count` others.
pub fn singles(dtype: DType, count: usize) -> Vec<u64> {
    if dtype.bits() <= 16 {
        return (0..1 << dtype.bits()).collect();
    }
    let mut random = Random(1);
    edges(dtype).into_iter().chain((0..count).map(|_| random.element(dtype))).collect()
}

/// Every pair of edges, and `count` other pairs.
pub fn pairs(dtype: DType, count: usize) -> Vec<[u64; 2]> {
    let (edges, mut random) = (edges(dtype), Random(2));
    let crossed = edges.iter().flat_map(|&x| edges.iter().map(move |&y| [x, y]));
    crossed.chain((0..count).map(|_| [random.element(dtype), random.element(dtype)])).collect()
}

pub fn columns<const N: usize>(dtype: DType, rows: &[[u64; N]]) -> [Literal; N] {
    std::array::from_fn(|column| Literal::from_bits(dtype, rows.iter().map(|row| row[column])))
}
