//! How the lanes of a value relate to one another, and what each operation makes of that.

use std::array;

use frit_kernel::{Binary, Cast, Expr, Kernel, Reg, Ty, Unary, eval};
use frit_types::Direction;

use crate::lanes::MAX_LANES;

/// Steps stay below this, so that the difference of any two fits an `i32`.
const STEP_LIMIT: u64 = 1 << 30;

/// A quotient is guessed to be uniform only if the divisor is this many times the lanes' span. With a shorter period
/// too many warps would take the slow path.
const SPANS_PER_PERIOD: u64 = 4;

/// Says that each lane holds lane 0's value plus its step, with wrap-around.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pattern {
    /// In a shorter warp they repeat, so nothing here needs to know its length.
    pub steps: [i32; MAX_LANES],
    /// How many low bits of lane 0 are known: 64 if all are. They prove that an aligned warp crosses no boundary.
    known: u32,
    low: u64,
    /// Otherwise the pattern holds only if every guess behind it does.
    pub certain: bool,
}

/// What must be tested at run time for an operation's result to have its pattern.
#[derive(Clone, Copy, Debug)]
pub struct Guess {
    /// The operand whose lanes differ.
    pub subject: Reg,
    pub signed: bool,
    /// Whether to test, too, that the subject does not wrap around between its least lane and its greatest.
    pub may_wrap: bool,
    pub claim: Claim,
}

/// Something that holds for all lanes of a subject. The registers are uniform.
#[derive(Clone, Copy, Debug)]
pub enum Claim {
    Nothing,
    AtMost(Reg),
    AtLeast(Reg),
    /// They compare alike with `bound`. A lane that equals it counts as below it if `inclusive`, and else as above.
    OneSide {
        bound: Reg,
        inclusive: bool,
    },
    /// They have one quotient by this number.
    OnePeriod(u64),
}

type Outcome = Option<(Pattern, Option<Guess>)>;

fn low_bits(value: u64, count: u32) -> u64 {
    value & u64::MAX.checked_shr(64 - count).unwrap_or(0)
}

impl Pattern {
    pub const UNIFORM: Self = Self { steps: [0; MAX_LANES], known: 0, low: 0, certain: true };

    pub fn of_constant(bits: u64) -> Self {
        Self { known: 64, low: bits, ..Self::UNIFORM }
    }

    fn new(ty: Ty, known: u32, low: u64, step: impl Fn(usize) -> u64) -> Option<Self> {
        let steps: [i64; MAX_LANES] = array::from_fn(|lane| eval::signed(ty, step(lane)));
        let limit = if ty.is_float() { 1 } else { STEP_LIMIT };
        steps.iter().all(|step| step.unsigned_abs() < limit).then(|| Self {
            steps: steps.map(|step| step as i32),
            known: if known >= ty.bits() { 64 } else { known },
            low: low_bits(low, known.min(ty.bits())),
            certain: true,
        })
    }

    /// The pattern of lanes whose `known` low bits are given, and whose other bits are alike.
    fn of_lanes(ty: Ty, known: u32, lane: impl Fn(usize) -> u64) -> Option<Self> {
        let lanes: [u64; MAX_LANES] = array::from_fn(lane);
        Self::new(ty, known, lanes[0], |lane| lanes[lane].wrapping_sub(lanes[0]))
    }

    fn step(&self, lane: usize) -> u64 {
        i64::from(self.steps[lane]) as u64
    }

    fn is_flat(&self) -> bool {
        self.steps == [0; MAX_LANES]
    }

    pub fn is_uniform(&self) -> bool {
        self.certain && self.is_flat()
    }

    /// Every lane's bits, if they are known at compile time.
    pub fn lanes(&self, ty: Ty) -> Option<[u64; MAX_LANES]> {
        (self.certain && self.known == 64)
            .then(|| array::from_fn(|lane| eval::truncate(ty, self.low.wrapping_add(self.step(lane)))))
    }

    pub fn constant(&self) -> Option<u64> {
        (self.known == 64 && self.is_uniform()).then_some(self.low)
    }

    /// The least step and the greatest.
    pub fn extremes(&self) -> (i64, i64) {
        self.steps.iter().fold((0, 0), |(least, most), &step| (least.min(step.into()), most.max(step.into())))
    }

    /// What two patterns both say.
    pub fn join(self, other: Self) -> Option<Self> {
        let known = self.known.min(other.known).min((self.low ^ other.low).trailing_zeros());
        let certain = self.certain && other.certain;
        (self.steps == other.steps).then_some(Self { known, low: low_bits(self.low, known), certain, ..self })
    }

    /// Each lane's `count` low bits, if those are known and all lanes agree in the rest.
    fn within(&self, ty: Ty, count: u32) -> Option<[u64; MAX_LANES]> {
        let first = low_bits(self.low, count);
        let lanes = array::from_fn(|lane| eval::truncate(ty, first.wrapping_add(self.step(lane))));
        (count <= self.known && lanes.iter().all(|&bits| bits == low_bits(bits, count))).then_some(lanes)
    }

    /// Whether lanes cannot lie on both sides of a multiple of `period`.
    fn avoids_multiples(&self, ty: Ty, period: u64) -> bool {
        self.within(ty, self.known.min(period.trailing_zeros()).min(ty.bits() - 1)).is_some()
    }

    fn guess(&self, ty: Ty, subject: Reg, signed: bool, claim: Claim) -> Option<Guess> {
        let may_wrap = !self.avoids_multiples(ty, 0);
        (may_wrap || !matches!(claim, Claim::Nothing)).then_some(Guess { subject, signed, may_wrap, claim })
    }

    fn product(self, ty: Ty, other: Self) -> Option<Self> {
        let zeros = |pattern: Self| pattern.low.trailing_zeros().min(pattern.known);
        let known = (self.known + zeros(other)).min(other.known + zeros(self));
        let scales = |a: Self, b: Self| a.is_flat() || (b.is_flat() && b.known == 64);
        let step = |lane| self.step(lane).wrapping_mul(other.low).wrapping_add(other.step(lane).wrapping_mul(self.low));
        (scales(self, other) && scales(other, self))
            .then(|| Self::new(ty, known, self.low.wrapping_mul(other.low), step))?
    }
}

/// The pattern of an expression other than `Get`, given those of its operands.
pub fn infer(kernel: &Kernel, ty: Ty, expr: Expr, pattern: impl Fn(Reg) -> Option<Pattern>) -> Outcome {
    let operands = expr.operands();
    let mut patterns = [Pattern::UNIFORM; 3];
    for (slot, &reg) in patterns.iter_mut().zip(&operands) {
        *slot = pattern(reg)?;
    }
    let patterns = &patterns[..operands.len()];
    let from = operands.first().map_or(ty, |&reg| kernel.regs[reg]);
    if let Some(folded) = fold(kernel, ty, expr, patterns) {
        return Some((folded, None));
    }
    let special = match (expr, patterns) {
        _ if ty.is_float() || from.is_float() => None,
        (Expr::Block, _) if kernel.blocks == 1 => Some((Pattern::of_constant(0), None)),
        (Expr::Select(..), &[condition, a, b]) if condition.is_flat() => a.join(b).map(|joined| (joined, None)),
        _ if from == Ty::Pred => None,
        (Expr::Unary(Unary::Neg, _), &[a]) => a.product(ty, Pattern::of_constant(u64::MAX)).map(|p| (p, None)),
        (Expr::Binary(op, x, y), &[a, b]) => binary(op, ty, (x, a), (y, b)),
        (Expr::Compare(direction, x, y), &[a, b]) => compare(direction, from, true, (x, a), (y, b)),
        (Expr::CompareUnsigned(direction, x, y), &[a, b]) => compare(direction, from, false, (x, a), (y, b)),
        (Expr::Cast(cast @ (Cast::Signed | Cast::Unsigned), x), &[a]) => {
            let guess =
                if from.bits() < ty.bits() { a.guess(from, x, cast == Cast::Signed, Claim::Nothing) } else { None };
            Pattern::new(ty, a.known.min(32), a.low, |lane| a.step(lane)).map(|p| (p, guess))
        }
        _ => None,
    };
    let (mut result, guess) =
        special.or_else(|| patterns.iter().all(Pattern::is_flat).then_some((Pattern::UNIFORM, None)))?;
    result.certain = guess.is_none() && patterns.iter().all(|pattern| pattern.certain);
    // Guesses serve addresses and branches, and are not worth a second division.
    let divides = matches!(expr, Expr::Binary(Binary::Div | Binary::Rem | Binary::UDiv | Binary::URem, ..));
    let is_wasted = ty.is_float() || (divides && patterns[1].constant().is_none());
    (result.certain || !is_wasted).then_some((result, guess))
}

/// Evaluates what depends on nothing but constants and the lane's number.
fn fold(kernel: &Kernel, ty: Ty, expr: Expr, patterns: &[Pattern]) -> Option<Pattern> {
    let mut operands = [[0; MAX_LANES]; 3];
    for ((slot, pattern), reg) in operands.iter_mut().zip(patterns).zip(expr.operands()) {
        *slot = pattern.lanes(kernel.regs[reg])?;
    }
    let is_flat = expr != Expr::Thread && patterns.iter().all(Pattern::is_flat);
    let mut lanes = [0; MAX_LANES];
    for (lane, bits) in lanes.iter_mut().enumerate().take(if is_flat { 1 } else { MAX_LANES }) {
        let [a, b, c] = operands.map(|lanes| lanes[lane]);
        *bits = match expr {
            Expr::Block | Expr::Get(_) | Expr::Pair(..) => return None,
            Expr::Const(bits) => return Some(Pattern::of_constant(bits)),
            Expr::Thread => lane as u64 % u64::from(kernel.block_threads),
            Expr::Unary(op, _) => eval::unary(op, ty, a),
            Expr::Binary(op, ..) => eval::binary(op, ty, a, b),
            Expr::Compare(direction, x, _) => eval::compare(direction, kernel.regs[x], a, b).into(),
            Expr::CompareUnsigned(direction, ..) => direction.holds(a, b).into(),
            Expr::Fma(..) => eval::fma(ty, a, b, c),
            Expr::Select(..) => [c, b][a as usize],
            Expr::Cast(cast, x) => eval::cast(cast, kernel.regs[x], ty, a),
        };
    }
    if is_flat { Some(Pattern::of_constant(lanes[0])) } else { Pattern::of_lanes(ty, 64, |lane| lanes[lane]) }
}

fn binary(op: Binary, ty: Ty, (x, a): (Reg, Pattern), (y, b): (Reg, Pattern)) -> Outcome {
    use Binary::*;
    let apply = |a, b| eval::binary(op, ty, a, b);
    let known = a.known.min(b.known);
    let exact = match (op, b.constant()) {
        (Add | Sub, _) => Pattern::new(ty, known, apply(a.low, b.low), |lane| apply(a.step(lane), b.step(lane))),
        (Mul, _) => a.product(ty, b),
        (Shl, Some(count)) => a.product(ty, Pattern::of_constant(apply(1, count))),
        (And, Some(mask)) if mask == low_bits(mask, a.known) => {
            Pattern::of_lanes(ty, 64, |lane| a.low.wrapping_add(a.step(lane)) & mask)
        }
        (And | Or | Xor, _) => (a.within(ty, known).zip(b.within(ty, known)))
            .and_then(|(a, b)| Pattern::of_lanes(ty, known, |lane| apply(a[lane], b[lane]))),
        (UShr | SShr, Some(count)) if count < a.known.into() && a.known < 64 => (a.within(ty, a.known))
            .and_then(|lanes| Pattern::of_lanes(ty, a.known - count as u32, |lane| lanes[lane] >> count)),
        _ => None,
    };
    if let Some(exact) = exact {
        return Some((exact, None));
    }
    let (period, is_remainder) = match (op, b.constant()) {
        (UDiv | URem, Some(divisor @ 1..)) => (divisor, op == URem),
        (UShr | SShr, Some(count)) if count < ty.bits().into() => (1 << count, false),
        (And, Some(mask)) if eval::truncate(ty, mask.wrapping_add(1)).is_power_of_two() => (mask + 1, true),
        (Min | Max | UMin | UMax, _) if a.is_flat() != b.is_flat() => {
            // A clamp is expected to change nothing.
            let (subject, pattern, bound) = if b.is_flat() { (x, a, y) } else { (y, b, x) };
            let claim = if matches!(op, Min | UMin) { Claim::AtMost(bound) } else { Claim::AtLeast(bound) };
            return Some((pattern, pattern.guess(ty, subject, matches!(op, Min | Max), claim)));
        }
        _ => return None,
    };
    let (least, most) = a.extremes();
    let guess = match a.avoids_multiples(ty, period) {
        true => None,
        false if period < SPANS_PER_PERIOD * most.abs_diff(least) => return None,
        false => a.guess(ty, x, false, Claim::OnePeriod(period)),
    };
    let remainder = Pattern::new(ty, a.known.min(period.trailing_zeros()), a.low, |lane| a.step(lane))?;
    Some((if is_remainder { remainder } else { Pattern::UNIFORM }, guess))
}

fn compare(direction: Direction, ty: Ty, signed: bool, (x, a): (Reg, Pattern), (y, b): (Reg, Pattern)) -> Outcome {
    if a.is_flat() == b.is_flat() || matches!(direction, Direction::Eq | Direction::Ne) {
        return None;
    }
    if a.is_flat() {
        return compare(direction.swapped(), ty, signed, (y, b), (x, a));
    }
    let inclusive = matches!(direction, Direction::Le | Direction::Gt);
    // The answer changes at a multiple of this power of two.
    let zeros = b.low.wrapping_add(inclusive.into()).trailing_zeros().min(b.known).min(63);
    let is_aligned = a.avoids_multiples(ty, 1 << zeros);
    Some((
        Pattern::UNIFORM,
        if is_aligned { None } else { a.guess(ty, x, signed, Claim::OneSide { bound: y, inclusive }) },
    ))
}
