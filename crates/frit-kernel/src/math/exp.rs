//! Exponentials, and the functions that approach 1 exponentially.

use super::{
    Format, LN_2, LOG2_E, Polynomial, at_most, clamp, in_hardware, nearest, pick, quotient, reciprocal, two_to,
};
use crate::Unary;
use crate::builder::Val;

/// `e^r - 1 = r + r² P(r)` for `|r| <= ln(2) / 2`, within 2^-26.1 and 2^-55.6.
const EXP: Polynomial = Polynomial {
    single: &[0.49999997, 0.16666545, 0.04166746, 0.008366426, 0.0013868609],
    double: &[
        0.5000000000000006,
        0.16666666666666632,
        0.04166666666657509,
        0.008333333333368824,
        0.0013888888931901603,
        0.0001984126975474418,
        2.4801504922650103e-5,
        2.7557380957330633e-6,
        2.762617964550827e-7,
        2.50610446429912e-8,
    ],
};

/// `2^r = 1 + r P(r)` for `|r| <= 1/2`, within 2^-28.3 and 2^-57.8.
const EXP2: Polynomial = Polynomial {
    single: &[LN_2.0, 0.24022648, 0.0555036, 0.009618506, 0.0013390806, 0.00015326461],
    double: &[
        LN_2.0,
        0.24022650695910108,
        0.05550410866482172,
        0.009618129107601599,
        0.0013333558146546532,
        0.000154035304490451,
        1.5252733633673265e-5,
        1.3215438831366364e-6,
        1.0178160188706735e-7,
        7.073233796247846e-9,
        4.438840047579308e-10,
    ],
};

/// `tanh(x) = x + x³ P(x²)` for `|x| <= 5/8`, within 2^-27.7 and 2^-56.4.
const TANH: Polynomial = Polynomial {
    single: &[-0.3333328, 0.13331406, -0.053736515, 0.020628167, -0.005692296],
    double: &[
        -0.33333333333332854,
        0.13333333333261976,
        -0.05396825393122579,
        0.02186948757530584,
        -0.008863220993872621,
        0.003591989112575252,
        -0.0014549586006683888,
        0.0005863157280745408,
        -0.000228562725488687,
        7.714282390976142e-5,
        -1.6071875154031447e-5,
    ],
};

/// `erf(x) = x + x P(x²)` for `|x| <= 1`, within 2^-29.4 and 2^-56.0.
const ERF: Polynomial = Polynomial {
    single: &[0.12837917, -0.37612626, 0.11283579, -0.026853347, 0.005187162, -0.0007997853, 7.806903e-5],
    double: &[
        0.12837916709551256,
        -0.37612638903183343,
        0.11283791670936891,
        -0.02686617064193763,
        0.005223977596449266,
        -0.0008548325465592474,
        0.00012055279738544856,
        -1.4924447557719873e-5,
        1.6443883203663583e-6,
        -1.6181601405859178e-7,
        1.360488029258113e-8,
        -7.582998728946247e-10,
    ],
};

/// `erf(x) = 1 - 2^P(x - 1)` from 1 to 4 in `F32`, and to 6 in `F64`, within 2^-27.7 and 2^-57.1.
const ERFC: Polynomial = Polynomial {
    single: &[-2.6684167, -3.8072214, -1.2164017, -0.059698764, 0.013945999, -0.0023766686, 0.00019545994],
    double: &[
        -2.6684166967815997,
        -3.8072253458535865,
        -1.2163466576872066,
        -0.059959990014952225,
        0.01447574982931632,
        -0.0028535082871225022,
        0.0003423752841408472,
        3.793748294370699e-5,
        -3.9239655914760346e-5,
        1.3952639731011686e-5,
        -3.07554927654256e-6,
        2.953536672662124e-7,
        8.375578793930711e-8,
        -4.819568669456331e-8,
        1.2295532676268206e-8,
        -1.9039769258191985e-9,
        1.7224032222793754e-10,
        -7.022670923334555e-12,
    ],
};

/// `(1 + 2x) exp(x²) erfc(x) = 1 + q P(q - 1/2)`, where `q = x / (x + 4)`, from 0 to where `erfc` underflows, within
/// 2^-25.8 and 2^-54.2.
const SCALED_ERFC: Polynomial = Polynomial {
    single: &[
        0.46599028, -1.4904646, 3.103947, -5.1184373, 7.005147, -8.004296, 7.4838753, -5.656813, 3.0924747, 0.8663362,
    ],
    double: &[
        0.4659902372511051,
        -1.4904649418644618,
        3.103967100549763,
        -5.1183813330237555,
        7.003512552911092,
        -8.008123666013718,
        7.525960505936527,
        -5.537037029733406,
        2.7808343141747214,
        -0.4089314892737159,
        -0.7340590640403021,
        0.6519641910712206,
        -0.06999837497988903,
        -0.2597641112705072,
        0.1514275429741705,
        0.07121872054134078,
        -0.10150866951745759,
        -0.01174635499884186,
        0.05327156036976268,
        -0.00010221506855655106,
        -0.01804465926179664,
    ],
};

/// Beyond this size an argument of `exp` overflows or vanishes, and within it [`scale`] works.
fn exp_limit(x: Val) -> f64 {
    pick(x, 170.0, 1400.0)
}

/// Multiplies by `2^n`, given `n` plus twice the bias. Taking two steps reaches subnormals and infinity.
fn scale<'s>(x: Val<'s>, fields: Val<'s>) -> Val<'s> {
    let (format, half) = (Format::of(x), fields >> 1);
    x * format.power_of_two(half) * format.power_of_two(fields - half)
}

/// The same bits, for a positive `x`. A CPU is slow over a product that underflows, as many in a softmax do. So where the
/// result `is_subnormal`, it is rounded on top of the least normal number, whose bits are then taken away.
fn scale_without_underflow<'s>(x: Val<'s>, fields: Val<'s>, is_subnormal: impl FnOnce() -> Val<'s>) -> Val<'s> {
    if x.has_special_functions() {
        return scale(x, fields);
    }
    let (format, half) = (Format::of(x), fields >> 1);
    let floor = is_subnormal().select(x.like(format.least_normal()), 0.0);
    ((x * format.power_of_two(half)).fma(format.power_of_two(fields - half), floor).bits() - floor.bits()).float()
}

pub(crate) fn exp(x: Val) -> Val {
    let format = Format::of(x);
    if in_hardware(x) {
        // Only the integer part is clamped. What it leaves goes to the hardware, and the product then overflows or
        // underflows as it should.
        let (high, low) = LOG2_E.parts(x);
        let span = (2 * format.bias - 1) as f64;
        let share = x.fma(high / span, (format.bias - 1) as f64 / span).unary(Unary::Saturate);
        let sum = share.fma(span, format.shifter() + 1.0);
        let (n, field) = (sum - (format.shifter() + format.bias as f64), sum.bits());
        return x.fma(low, x.fma(high, -n)).unary(Unary::Exp2Approx) * format.power_of_two(field);
    }
    let x = clamp(x, -exp_limit(x), exp_limit(x));
    let (n, fields) = nearest(x, LOG2_E.0, 2 * format.bias);
    let (high, low) = LN_2.parts(x);
    let r = n.fma(-low, n.fma(-high, x));
    let least = (1 - format.bias) as f64 * LN_2.0;
    scale_without_underflow(EXP.at(r).fma(r, 1.0).fma(r, 1.0), fields, || x.lt(least - 0.01))
}

pub(crate) fn exp2(x: Val) -> Val {
    if in_hardware(x) {
        let subnormal = x.lt(-126.0);
        let y = x.unless(subnormal, x + 64.0).unary(Unary::Exp2Approx);
        return y.unless(subnormal, y * two_to(-64));
    }
    let limit = pick(x, 250.0, 2000.0);
    let x = clamp(x, -limit, limit);
    let (n, fields) = nearest(x, 1.0, 2 * Format::of(x).bias);
    scale_without_underflow(EXP2.at(x - n).fma(x - n, 1.0), fields, || x.lt((1 - Format::of(x).bias) as f64))
}

pub(crate) fn flushed_exp2(x: Val) -> Val {
    if in_hardware(x) { x.unary(Unary::Exp2Approx) } else { exp2(x) }
}

/// `2^x` where that is a normal number.
fn exp2_normal(x: Val) -> Val {
    if in_hardware(x) {
        return x.unary(Unary::Exp2Approx);
    }
    let format = Format::of(x);
    let (n, field) = nearest(x, 1.0, format.bias);
    EXP2.at(x - n).fma(x - n, 1.0) * format.power_of_two(field)
}

/// Gives `head` and `tail` such that `e^(x + rest) = 2^n (1 + head + tail)`. The head is exact, and the tail small.
fn exp_parts<'s>(x: Val<'s>, rest: Val<'s>, n: Val<'s>) -> (Val<'s>, Val<'s>) {
    let (high, low) = LN_2.parts(x);
    let (head, rest) = (n.fma(-high, x), n.fma(-low, rest));
    let r = head + rest;
    (head, (r * r).fma(EXP.at(r), rest))
}

/// `e^(x + rest)` for a `rest` of about an ulp of `x`, and close enough to come out exact where it can.
pub(super) fn exp_of_sum<'s>(x: Val<'s>, rest: Val<'s>) -> Val<'s> {
    let limit = exp_limit(x);
    let (x, rest) = (clamp(x, -limit, limit), x.abs().lt(limit).select(rest, 0.0));
    let (n, fields) = nearest(x, LOG2_E.0, 2 * Format::of(x).bias);
    let (head, tail) = exp_parts(x, rest, n);
    let sum = head + 1.0;
    scale(sum + (head - (sum - 1.0) + tail), fields)
}

pub(crate) fn expm1(x: Val) -> Val {
    let format = Format::of(x);
    let bounded = clamp(x, -40.0, pick(x, 89.0, 710.0));
    // Half the result is computed, because `2^n` may overflow where the result does not.
    let (n, field) = nearest(bounded, LOG2_E.0, format.bias - 1);
    let (head, tail) = exp_parts(bounded, x.like(-0.0), n);
    let power = format.power_of_two(field);
    let half = power.fma(tail, power.fma(head, power - 0.5));
    (half + half).unless(x.abs().lt(two_to(-60)), x)
}

pub(crate) fn tanh(x: Val) -> Val {
    let size = if in_hardware(x) { x.abs() } else { at_most(x.abs(), 20.0) };
    let large = reciprocal(exp2_normal(size * (2.0 * LOG2_E.0)) + 1.0).fma(-2.0, 1.0);
    size.ge(0.625).select(large.times_sign(x), TANH.odd(x))
}

pub(crate) fn erf(x: Val) -> Val {
    let size = at_most(x.abs(), pick(x, 4.0, 6.0));
    let large = x.like(1.0) - exp2_normal(ERFC.at(size - 1.0));
    size.ge(1.0).select(large.times_sign(x), x.fma(ERF.at(x * x), x))
}

pub(crate) fn erfc(x: Val) -> Val {
    let size = at_most(x.abs(), pick(x, 10.5, 28.0));
    let q = quotient(size, size + 4.0);
    let scaled = quotient(q.fma(SCALED_ERFC.at(q - 0.5), 1.0), size.fma(2.0, 1.0));
    // The exponential multiplies the square's rounding error by the square, so that error is taken out again.
    let square = size * size;
    let tail = scaled.fma((-size).fma(size, square), scaled) * exp(-square);
    tail.unless(x.lt(0.0), x.like(2.0) - tail)
}

/// `1 / (1 + exp(-x))` would overflow on the way to a subnormal result.
pub(crate) fn logistic(x: Val) -> Val {
    let odds = exp(-x.abs());
    quotient(x.lt(0.0).select(odds, 1.0), odds + 1.0)
}
