//! What the lanes of a varying value are like in most warps.
//!
//! An index that has no pattern is often nearly regular: it jumps where a row ends, or comes from a load that
//! neighbouring lanes share. A trend is only a hint, which chooses between ways of access that are all right.

use frit_kernel::{Binary, Cast, Expr, Kernel, Reg, Ty, Unary, eval};

use super::Pattern;

/// Jumps that come more often than once in so many lanes count as part of the spread.
const LEAST_PERIOD: u64 = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Trend {
    /// Between jumps: what each lane adds to the one before, if that is always the same.
    pub step: Option<i64>,
    /// Between jumps: how far apart the lanes of a warp are at most.
    pub spread: u64,
    /// The lanes from one jump to the next.
    pub period: u64,
}

impl Trend {
    pub fn of_pattern(pattern: Pattern, lanes: usize) -> Self {
        let steps = pattern.steps[..lanes].windows(2).map(|pair| i64::from(pair[1] - pair[0]));
        let step = i64::from(pattern.steps[1]);
        let runs = 1 + steps.filter(|&other| other != step).count() as u64;
        let (run, (least, most)) = (lanes as u64 / runs, pattern.extremes());
        match runs {
            1 => Self { step: Some(step), spread: most.abs_diff(least), period: u64::MAX },
            _ if run >= LEAST_PERIOD => Self { step: Some(step), spread: step.unsigned_abs() * (run - 1), period: run },
            _ => Self { step: None, spread: most.abs_diff(least), period: u64::MAX },
        }
    }

    /// Whether the lanes are equal between jumps.
    pub fn is_flat(&self) -> bool {
        self.spread == 0
    }

    /// The same with a further jump once in `period` lanes.
    pub fn with_jumps(self, period: u64) -> Option<Self> {
        (period >= LEAST_PERIOD).then(|| Self { period: self.period.min(period), ..self })
    }

    fn flat(period: u64) -> Self {
        Self { step: Some(0), spread: 0, period }
    }

    fn times(self, factor: i64) -> Self {
        let step = self.step.and_then(|step| step.checked_mul(factor));
        Self { step, spread: self.spread.saturating_mul(factor.unsigned_abs()), ..self }
    }

    fn plus(self, other: Self) -> Self {
        let step = self.step.zip(other.step).and_then(|(a, b)| a.checked_add(b));
        Self { step, spread: self.spread.saturating_add(other.spread), period: self.period.min(other.period) }
    }

    /// Of a value that is now one and now the other. A bound or a filler is taken to be the rare case.
    fn either(self, other: Self) -> Self {
        let (wider, narrower) = if self.spread < other.spread { (other, self) } else { (self, other) };
        let step = wider.step.filter(|_| narrower.is_flat() || narrower.step == wider.step);
        Self { step, period: self.period.min(other.period), ..wider }
    }

    /// Of the quotient and of the remainder.
    fn divided(self, divisor: u64, lanes: u64) -> [Self; 2] {
        let period = divisor.saturating_mul(lanes - 1) / self.spread.max(1);
        if period >= LEAST_PERIOD {
            let period = period.min(self.period);
            return [Self::flat(period), Self { period, ..self }];
        }
        [self.spread.div_ceil(divisor), self.spread.min(divisor - 1)].map(|spread| Self { step: None, spread, ..self })
    }
}

/// The trend of an expression that has no pattern, given the trends and the constants among its operands.
pub fn infer(
    kernel: &Kernel,
    ty: Ty,
    expr: Expr,
    trend: impl Fn(Reg) -> Option<Trend>,
    constant: impl Fn(Reg) -> Option<u64>,
) -> Option<Trend> {
    use Binary::*;
    let operands = expr.operands();
    if ty.is_float() || operands.is_empty() {
        return None;
    }
    let mut trends = [Trend::flat(u64::MAX); 3];
    for (slot, &operand) in trends.iter_mut().zip(&operands) {
        *slot = trend(operand)?;
    }
    let [a, b, c] = trends;
    let period = a.period.min(b.period).min(c.period);
    if trends.iter().all(Trend::is_flat) {
        return Some(Trend::flat(period));
    }
    let divided = |divisor: u64| a.divided(divisor, kernel.block_threads.into());
    Some(match expr {
        Expr::Unary(Unary::Neg | Unary::Not, _) => a.times(-1),
        Expr::Cast(Cast::Signed | Cast::Unsigned, _) => a,
        Expr::Compare(..) | Expr::CompareUnsigned(..) => a.step.and(b.step).map(|_| Trend::flat(period))?,
        Expr::Select(..) if a.is_flat() => Trend { period, ..b.either(c) },
        Expr::Binary(op, _, right) if ty != Ty::Pred => match (op, constant(right)) {
            (Add, _) => a.plus(b),
            (Sub, _) => a.plus(b.times(-1)),
            (Min | Max | UMin | UMax, _) => a.either(b),
            (Mul, Some(factor)) => a.times(eval::signed(ty, factor)),
            (Shl, Some(count @ ..63)) => a.times(1 << count),
            (Div | UDiv, Some(divisor @ 1..)) => divided(divisor)[0],
            (Rem | URem, Some(divisor @ 1..)) => divided(divisor)[1],
            (UShr | SShr, Some(count @ ..64)) => divided(1 << count)[0],
            (And, Some(mask)) if mask.wrapping_add(1).is_power_of_two() => divided(mask + 1)[1],
            _ => return None,
        },
        _ => return None,
    })
}
