//! The elementary functions of `F32` and `F64`. `docs/numerics.md` has their measured errors.
//!
//! Each reduces its argument to a short interval, evaluates a polynomial there, and undoes the reduction. The usual
//! path has no branch, so special values are patched in by selects. It also never converts between integers and floats,
//! which vector units do slowly or not at all: a small integer is instead read from, or written to, the low bits of a
//! float whose last place is 1 (see [`Format::shifter`]).
//!
//! Polynomials are minimax fits whose coefficients were rounded one at a time, the rest being fitted again after each.
//! The errors quoted beside them are for `F32` and `F64`, relative to the function's value, with rounded coefficients
//! and exact arithmetic.

mod exp;
mod gamma;
mod log;
mod power;
mod remainder;
mod trig;

pub(crate) use self::exp::{erf, erfc, exp, exp2, expm1, flushed_exp2, logistic, tanh};
pub(crate) use self::gamma::{digamma, lgamma};
pub(crate) use self::log::{log, log1p, log2};
pub(crate) use self::power::{cbrt, power, rsqrt};
pub(crate) use self::remainder::remainder;
pub(crate) use self::trig::{atan2, cos, sin, tan};
use crate::builder::Val;
use crate::{Binary, Ty, Unary};

/// Rounds ties away from zero. Adding a whole half would round the float just below 0.5 up.
pub(crate) fn round_away(x: Val) -> Val {
    let nearly_half = x.like(pick(x, 0.5f32.next_down().into(), 0.5f64.next_down()));
    (x + nearly_half.times_sign(x)).unary(Unary::Trunc)
}

/// The choice for the type of `x`.
fn pick<T>(x: Val, single: T, double: T) -> T {
    if x.ty() == Ty::F32 { single } else { double }
}

/// Whether the special function unit computes in the type of `x`.
fn in_hardware(x: Val) -> bool {
    x.ty() == Ty::F32 && x.has_special_functions()
}

#[derive(Clone, Copy)]
struct Format {
    /// The bits after the point.
    fraction: i64,
    bias: i64,
}

impl Format {
    fn of(x: Val) -> Self {
        pick(x, Self { fraction: 23, bias: 127 }, Self { fraction: 52, bias: 1023 })
    }

    fn least_normal(self) -> f64 {
        two_to(1 - self.bias)
    }

    fn fraction_mask(self) -> i64 {
        (1 << self.fraction) - 1
    }

    /// A float whose last place is 1. Adding a small number to it rounds that number to an integer, and leaves the
    /// integer in the low bits of the sum.
    fn shifter(self) -> f64 {
        1.5 * two_to(self.fraction)
    }

    /// The power of two whose exponent field is in the low bits of `field`.
    fn power_of_two(self, field: Val) -> Val {
        (field << self.fraction).float()
    }
}

fn two_to(exponent: i64) -> f64 {
    f64::from_bits(((exponent + 1023) as u64) << 52)
}

/// The integer nearest to `x * scale`, as a float, and a register whose low bits hold that integer plus `offset`.
fn nearest(x: Val, scale: f64, offset: i64) -> (Val, Val) {
    let shifter = Format::of(x).shifter() + offset as f64;
    let sum = x.fma(scale, shifter);
    (sum - shifter, sum.bits())
}

/// A constant to twice the precision of `F64`: its nearest float, and the rest.
#[derive(Clone, Copy)]
struct Wide(f64, f64);

const LN_2: Wide = Wide(std::f64::consts::LN_2, 2.3190468138462996e-17);
const LOG2_E: Wide = Wide(std::f64::consts::LOG2_E, 2.0355273740931033e-17);

impl Wide {
    /// The nearest float of the type of `x`, and the rest.
    fn parts(self, x: Val) -> (f64, f64) {
        let high = pick(x, f64::from(self.0 as f32), self.0);
        (high, self.0 - high + self.1)
    }
}

/// Coefficients, lowest degree first.
struct Polynomial {
    single: &'static [f64],
    double: &'static [f64],
}

impl Polynomial {
    fn at<'s>(&self, x: Val<'s>) -> Val<'s> {
        horner(pick(x, self.single, self.double), x)
    }

    /// `x + x³ P(x²)`, for a polynomial that is negative at zero.
    fn odd<'s>(&self, x: Val<'s>) -> Val<'s> {
        let square = x * x;
        // Adding zero makes the cube of either zero positive, so that the sum keeps the sign of `x`.
        x.fma(square, 0.0).fma(self.at(square), x)
    }
}

fn horner<'s>(coefficients: &[f64], x: Val<'s>) -> Val<'s> {
    let (&highest, rest) = coefficients.split_last().expect("a polynomial has a coefficient");
    rest.iter().rev().fold(x.like(highest), |sum, &coefficient| sum.fma(x, coefficient))
}

/// Keeps a NaN. The IR's minimum is one instruction only on a GPU in `F32`; elsewhere a select is cheaper.
fn at_most(x: Val, limit: f64) -> Val {
    if in_hardware(x) { x.binary(Binary::Min, limit) } else { x.unless(x.gt(limit), limit) }
}

fn clamp(x: Val, low: f64, high: f64) -> Val {
    at_most(if in_hardware(x) { x.binary(Binary::Max, low) } else { x.unless(x.lt(low), low) }, high)
}

/// `1 / x` to an ulp, where both are normal in `F32`. A GPU's exact division costs several times as much.
fn reciprocal(x: Val) -> Val {
    if !x.has_special_functions() {
        return x.like(1.0) / x;
    }
    let estimate = x.to(Ty::F32).unary(Unary::RcpApprox).to(x.ty());
    if x.ty() == Ty::F32 {
        return estimate;
    }
    let error = (-x).fma(estimate, 1.0);
    error.fma(error, error).fma(estimate, estimate)
}

/// `x / y` to little more than half an ulp, for a finite `x` and a `y` that [`reciprocal`] takes.
fn quotient<'s>(x: Val<'s>, y: Val<'s>) -> Val<'s> {
    if !x.has_special_functions() {
        return x / y;
    }
    let inverse = reciprocal(y);
    let estimate = x * inverse;
    (-y).fma(estimate, x).fma(inverse, estimate)
}
