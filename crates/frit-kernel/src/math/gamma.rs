//! The logarithm of the gamma function, and its derivative.
//!
//! A large argument takes Stirling's series. A small one is moved by `Γ(x + 1) = x Γ(x)` into an interval around a zero
//! of the function, where that zero is a factor and so costs no digits. A negative one is reflected to `1 - x`; near
//! the zeros there, the error is small only beside the two terms that cancel.

use super::{Polynomial, Wide, at_most, log, reciprocal};
use crate::Unary;
use crate::builder::Val;

/// `lgamma(2 + t) = t P(t)` from -3/4 to 1/4, within 2^-25.3 and 2^-55.0.
const LGAMMA: Polynomial = Polynomial {
    single: &[
        0.42278433,
        0.32246697,
        -0.06735259,
        0.020583889,
        -0.0073613324,
        0.0028981639,
        -0.0014579466,
        -0.00018948733,
        -0.0008411857,
    ],
    double: &[
        0.42278433509846713,
        0.32246703342411304,
        -0.06735230105319161,
        0.020580808427854133,
        -0.007385551029592599,
        0.002890510322429904,
        -0.0011927538739122821,
        0.0005096699538437452,
        -0.00022315493202380211,
        9.944750969928198e-5,
        -4.494647601994697e-5,
        2.0590314922796202e-5,
        -9.039049337204426e-6,
        4.679719224598075e-6,
        -3.7063822640848907e-6,
        -4.427355376568523e-6,
        -7.853846477315073e-6,
        -5.067435570860532e-6,
        -1.783190439656389e-6,
    ],
};

/// `lgamma(x) = (x - 1/2) (log(x) - 1) + STIRLING_CONSTANT + P(1 / x²) / x` from 6.25 on, within 2^-31.1 and 2^-58.0.
const STIRLING: Polynomial = Polynomial {
    single: &[0.083333075, -0.0027482596],
    double: &[
        0.08333333333331709,
        -0.0027777777670994347,
        0.000793648323961046,
        -0.0005949658572274525,
        0.000826059875870006,
        -0.0014489233876436131,
    ],
};

/// `digamma(1 + t) = (t - DIGAMMA_ZERO) P(t - 1/2) / (1 + t)` from 0 to 1, within 2^-24.9 and 2^-54.8.
const DIGAMMA: Polynomial = Polynomial {
    single: &[
        1.4265838,
        0.31561473,
        -0.06281118,
        0.017935945,
        -0.005958136,
        0.0020927822,
        -0.00058602385,
        0.00036641074,
        -0.00046831826,
        -7.750895e-5,
    ],
    double: &[
        1.4265838140477494,
        0.31561474410964185,
        -0.06281369492030105,
        0.01793509965995775,
        -0.005921836372838154,
        0.0021055245430166175,
        -0.0007808824179863667,
        0.00029713873087437796,
        -0.00011492334969292663,
        4.4924800028443116e-5,
        -1.7694431276354476e-5,
        7.001728489178075e-6,
        -2.744841360717036e-6,
        1.087715813795204e-6,
        -5.177774705780919e-7,
        2.1109520505402752e-7,
    ],
};

/// `digamma(x) = log(x) - 1 / 2x - P(1 / x²) / x²` from 6 on, within 2^-29.3 and 2^-54.4.
const DIGAMMA_TAIL: Polynomial = Polynomial {
    single: &[0.08333191, -0.008178141],
    double: &[
        0.08333333333306073,
        -0.008333333160116533,
        0.003968215719235768,
        -0.004162665572213627,
        0.007357248505098827,
        -0.014875957412098897,
    ],
};

/// `sin(πr) / π = r + r³ P(r²)` for `|r| <= 1/2`, within 2^-27.2 and 2^-61.3.
const SINE: Polynomial = Polynomial {
    single: &[-1.6449333, 0.81171596, -0.19044459, 0.024719618],
    double: &[
        -1.6449340668482264,
        0.8117424252833462,
        -0.19075182412167535,
        0.026147847807943447,
        -0.0023460809132988605,
        0.00014842791661816342,
        -6.97226742325718e-6,
        2.4518340700585633e-7,
    ],
};

/// `(log(2π) - 1) / 2`.
const STIRLING_CONSTANT: f64 = 0.4189385332046727;
const DIGAMMA_ZERO: Wide = Wide(0.46163214496836236, -1.5522348162858677e-17);
/// The steps of the recurrence that lie between the polynomials' intervals and the series.
const STEPS: [f64; 4] = [1.0, 2.0, 3.0, 4.0];
/// Beyond this the series add nothing, and up to it [`reciprocal`] works.
const HUGE: f64 = 1e18;

pub(crate) fn lgamma(x: Val) -> Val {
    let [result] = Val::routine("lgamma", &[x], || {
        let is_negative = x.lt(0.0);
        let direct = positive_lgamma(x.unless(is_negative, x.like(1.0) - x));
        is_negative.rarely([direct], || {
            let sine = SINE.odd(from_integer(x).abs());
            [sine.gt(0.0).select(-log(sine) - direct, f64::INFINITY)]
        })
    });
    result
}

fn positive_lgamma(x: Val) -> Val {
    // `Γ(x)` is `Γ(2 + t)` over one factor, or times another.
    let (is_below, is_large) = (x.lt(1.25), x.ge(6.25));
    let t = x - ((x - 0.25).unary(Unary::Floor) + 1.0);
    let divisor = x.unless(x.lt(0.25), x.fma(x, x));
    let factor = STEPS.into_iter().fold(x.like(1.0), |product, k| product * x.ge(k + 1.25).select(x - k, 1.0));
    let log = log(factor.unless(is_below, divisor).unless(is_large, x));

    let r = reciprocal(at_most(x, HUGE));
    let series = (x - 0.5).fma(log - 1.0, STIRLING.at(r * r).fma(r, STIRLING_CONSTANT));
    is_large.select(series, t.fma(LGAMMA.at(t), log.unless(is_below, -log)))
}

pub(crate) fn digamma(x: Val) -> Val {
    let [result] = Val::routine("digamma", &[x], || {
        let is_negative = x.lt(0.0);
        let direct = positive_digamma(x.unless(is_negative, x.like(1.0) - x));
        is_negative.rarely([direct], || {
            let r = from_integer(x);
            let cosine = SINE.odd(r.like(0.5) - r.abs()) * std::f64::consts::PI;
            [(direct - cosine / SINE.odd(r)).unless(r.eq(0.0), f64::NAN)]
        })
    });
    result
}

fn positive_digamma(x: Val) -> Val {
    // The reciprocals that the recurrence adds are kept over one denominator.
    let (t, (zero, zero_rest)) = (x - x.unary(Unary::Floor), DIGAMMA_ZERO.parts(x));
    let mut fraction = [(t - zero - zero_rest) * DIGAMMA.at(t - 0.5), t + 1.0];
    let steps = STEPS.map(|k| (x.ge(k + 1.0), x - k));
    for (is_taken, term) in [(x.lt(1.0), -x)].into_iter().chain(steps) {
        let [above, below] = fraction;
        fraction = [above.unless(is_taken, above.fma(term, below)), below.unless(is_taken, below * term)];
    }

    let r = reciprocal(at_most(x, HUGE));
    let series = DIGAMMA_TAIL.at(r * r).fma(r, 0.5).fma(-r, log(x));
    x.ge(6.0).select(series, fraction[0] / fraction[1])
}

/// The exact distance from the nearest integer.
fn from_integer(x: Val) -> Val {
    x - x.unary(Unary::RoundEven)
}
