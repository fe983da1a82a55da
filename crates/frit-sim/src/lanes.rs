//! Pure operations on a whole warp. Each opcode and type gets its own copy of the lane loop, in which the compiler
//! reduces [`eval`] to the few instructions that apply.

use frit_kernel::{Binary, Cast, Expr, MmaType, Ty, Unary, eval};
use frit_types::Direction;

/// The lanes that are computed together, and the widest warp that can be simulated.
pub const LANES: usize = 32;
pub const MAX_LANES: usize = 2 * LANES;

/// One value in each lane.
pub type Row = [u64; LANES];

/// One bit for each lane.
pub type Mask = u64;

/// The number of a row in a warp's register file.
pub type RowId = u32;

/// Fills the first of four rows from the others. Idle lanes are computed too, which is harmless: evaluation is total,
/// and a register cannot be seen outside the branch or loop that defines it.
pub type Compute = fn(&mut [Row], &[RowId; 4]);

pub fn active(mut mask: Mask) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let lane = (mask != 0).then(|| mask.trailing_zeros() as usize % MAX_LANES);
        mask &= mask.wrapping_sub(1);
        lane
    })
}

/// A warp's register file. One that is wider than a row has a second *bank* of rows for its upper lanes.
pub struct Registers {
    pub low: Vec<Row>,
    high: Vec<Row>,
}

impl Registers {
    pub fn new(rows: &[Row], width: u32) -> Self {
        Self { low: rows.into(), high: if width as usize > LANES { rows.into() } else { vec![] } }
    }

    #[inline]
    pub fn for_banks(&mut self, work: impl Fn(&mut [Row])) {
        work(&mut self.low);
        if !self.high.is_empty() {
            work(&mut self.high);
        }
    }

    #[inline]
    pub fn get(&self, row: RowId, lane: usize) -> u64 {
        (if lane < LANES { &self.low } else { &self.high })[row as usize][lane % LANES]
    }

    #[inline]
    pub fn set(&mut self, row: RowId, lane: usize, value: u64) {
        (if lane < LANES { &mut self.low } else { &mut self.high })[row as usize][lane % LANES] = value;
    }

    /// A function of each lane's value. Lanes that the warp lacks get 0.
    #[inline]
    pub fn map(&self, row: RowId, f: impl Fn(u64) -> usize) -> [usize; MAX_LANES] {
        let mut results = [0; MAX_LANES];
        for (results, values) in results.chunks_mut(LANES).zip(self.banks(row)) {
            results.copy_from_slice(&values.map(&f));
        }
        results
    }

    /// The lanes in which a predicate holds.
    pub fn ballot(&self, row: RowId) -> Mask {
        let of_bank = |values: &Row| values.iter().rev().fold(0, |mask, &bit| mask << 1 | bit & 1);
        self.banks(row).enumerate().fold(0, |mask, (bank, values)| mask | of_bank(values) << (LANES * bank))
    }

    fn banks(&self, row: RowId) -> impl Iterator<Item = &Row> {
        [&self.low[row as usize]].into_iter().chain(self.high.get(row as usize))
    }
}

#[inline(always)]
fn map(rows: &mut [Row], &[to, a, b, c]: &[RowId; 4], f: impl Fn(u64, u64, u64) -> u64) {
    let (a, b, c) = (&rows[a as usize], &rows[b as usize], &rows[c as usize]);
    let mut result = [0; LANES];
    for lane in 0..LANES {
        result[lane] = f(a[lane], b[lane], c[lane]);
    }
    rows[to as usize] = result;
}

/// [`eval::fma`] without its call to the C library. The product is exact in `f64`, and rounding the sum twice can go
/// wrong only if the first rounding lands half way between two `f32`, which for a normal result shows in its low bits.
#[inline(always)]
fn fma_f32(a: u64, b: u64, c: u64) -> u64 {
    // Inlined, this would be taken for one instruction and computed ahead of the test.
    #[cold]
    #[inline(never)]
    fn exactly(a: u64, b: u64, c: u64) -> u64 {
        eval::fma(Ty::F32, a, b, c)
    }
    let sum = eval::float(Ty::F32, a) * eval::float(Ty::F32, b) + eval::float(Ty::F32, c);
    let is_tie = sum.to_bits() % (1 << 29) == 1 << 28;
    let is_subnormal = sum.abs() < f32::MIN_POSITIVE.into() && sum != 0.0;
    if is_tie || is_subnormal { exactly(a, b, c) } else { eval::from_float(Ty::F32, sum) }
}

/// Evaluates `$body` with the constant `$name` equal to `$value`, by repeating it for each variant.
macro_rules! specialise {
    ($name:ident: Ty = $value:expr => $body:expr) => {
        specialise!($name: Ty[Pred I32 I64 F32 F64] = $value => $body)
    };
    ($name:ident: $ty:ident[$($variant:ident)*] = $value:expr => $body:expr) => {
        match $value {
            $($ty::$variant => {
                const $name: $ty = $ty::$variant;
                $body
            })*
        }
    };
}

macro_rules! lanewise {
    ($f:expr) => {
        (|rows, ids| map(rows, ids, $f)) as Compute
    };
}

/// The loop for an expression of type `ty` whose first operand has type `from`; `None` if it has no operand.
pub fn compute(expr: Expr, from: Ty, ty: Ty) -> Option<Compute> {
    Some(match expr {
        Expr::Const(_) | Expr::Thread | Expr::Block | Expr::Get(_) => return None,
        Expr::Unary(op, _) => specialise!(TY: Ty = ty => specialise!(
            OP: Unary[Neg Not Popcount Clz Abs Sqrt Floor Ceil Trunc RoundEven Exp2Approx RcpApprox RsqrtApprox Saturate RoundTf32] = op
            => lanewise!(|a, _, _| eval::unary(OP, TY, a))
        )),
        Expr::Binary(op, ..) => specialise!(TY: Ty = ty => specialise!(
            OP: Binary[Add Sub Mul Div Rem Min Max UDiv URem UMin UMax UMulHi And Or Xor Shl UShr SShr] = op
            => lanewise!(|a, b, _| eval::binary(OP, TY, a, b))
        )),
        Expr::Compare(direction, ..) => specialise!(TY: Ty = from => specialise!(
            OP: Direction[Eq Ne Lt Le Gt Ge] = direction => lanewise!(|a, b, _| eval::compare(OP, TY, a, b).into())
        )),
        Expr::CompareUnsigned(direction, ..) => {
            specialise!(OP: Direction[Eq Ne Lt Le Gt Ge] = direction => lanewise!(|a, b, _| OP.holds(a, b).into()))
        }
        Expr::Fma(..) if ty == Ty::F32 => lanewise!(fma_f32),
        Expr::Fma(..) => lanewise!(|a, b, c| eval::fma(Ty::F64, a, b, c)),
        Expr::Pair(mma_type, ..) => {
            specialise!(OP: MmaType[F16 BF16 TF32 F64] = mma_type => lanewise!(|a, b, _| eval::pair(OP, a, b)))
        }
        Expr::Select(..) => lanewise!(|condition, a, b| b ^ ((a ^ b) & condition.wrapping_neg())),
        Expr::Cast(cast, _) => specialise!(FROM: Ty = from => specialise!(TO: Ty = ty => specialise!(
            OP: Cast[Signed Unsigned Bits ToF16 FromF16 ToBF16] = cast
            => lanewise!(|a, _, _| eval::cast(OP, FROM, TO, a))
        ))),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_fused_multiply_add_rounds_once() {
        // Each product falls just short of half a unit in the last place of an odd addend.
        let (above, below) = (1.0 + f32::EPSILON, 1.0 - f32::EPSILON);
        let (small, subnormal) = (2f32.powi(-75), f32::from_bits(0x40_0001));
        for operands in [[above * f32::EPSILON / 2.0, below, above], [above * small, below * small, subnormal]] {
            let [a, b, c] = operands.map(|x| u64::from(x.to_bits()));
            assert_eq!(fma_f32(a, b, c), c);
        }
    }
}
