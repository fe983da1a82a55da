//! Circular functions. An angle is written `q π/2 + r`, with `|r|` at most about `π/4`. Only the two low bits of `q`,
//! the *quadrant*, matter.

use std::f64::consts::{FRAC_2_PI, FRAC_PI_2, PI};

use frit_types::Direction;

use super::{Format, Polynomial, Wide, nearest, pick, two_to};
use crate::builder::Val;
use crate::{Binary, Cast, Ty};

/// `sin(r) = r + r³ P(r²)` for `|r| <= 1.01 π/4`, within 2^-27.8 and 2^-57.7.
const SIN: Polynomial = Polynomial {
    single: &[-0.16666654, 0.008332106, -0.00019507846],
    double: &[
        -0.16666666666666627,
        0.008333333333321067,
        -0.00019841269828696292,
        2.7557313297824227e-6,
        -2.5050695348075156e-8,
        1.5893105471978645e-10,
    ],
};

/// `cos(r) = 1 + r² P(r²)` on the same interval, within 2^-32.7 and 2^-63.7.
const COS: Polynomial = Polynomial {
    single: &[-0.5, 0.041666646, -0.0013887298, 2.4430088e-5],
    double: &[
        -0.5,
        0.04166666666666658,
        -0.001388888888887097,
        2.4801587287527978e-5,
        -2.7557313791578203e-7,
        2.0875647492879324e-9,
        -1.1355744205204742e-11,
    ],
};

/// `atan(t) = t + t³ P(t²)` for `|t| <= 1`, within 2^-25.8 and 2^-57.6.
const ATAN: Polynomial = Polynomial {
    single: &[-0.33333153, 0.19993769, -0.14211024, 0.10665893, -0.075519934, 0.043209426, -0.01636652, 0.0029203598],
    double: &[
        -0.3333333333333307,
        0.19999999999951754,
        -0.14285714282588308,
        0.11111111007346873,
        -0.09090907007861437,
        0.07692279889458713,
        -0.0666640442679178,
        0.058805298251076436,
        -0.05253526849833898,
        0.04722348593664445,
        -0.04219244224923732,
        0.036643174587326334,
        -0.029905773292828654,
        0.021987112793871343,
        -0.013902612688865598,
        0.007197910014833355,
        -0.00288562166567367,
        0.0008315636412750766,
        -0.00015221197497489284,
        1.3230080512997287e-5,
    ],
};

const HALF_PI: Wide = Wide(FRAC_PI_2, 6.123233995736766e-17);

/// `π/2` as sums of three floats. All are positive, so that reducing -0 leaves it negative.
const HALF_PI_SINGLE: [f64; 3] = [1.570796251296997, 7.549789415861596e-8, 5.390302529957765e-15];
const HALF_PI_DOUBLE: [f64; 3] = [FRAC_PI_2, 6.123233995736765e-17, 1.0828566739219139e-32];

/// The binary digits of `2/π`, after `LEADING_ZEROS` zeros.
const TWO_OVER_PI: [u64; 19] = [
    0x0000_a2f9_836e_4e44,
    0x1529_fc27_57d1_f534,
    0xddc0_db62_9599_3c43,
    0x9041_fe51_63ab_debb,
    0xc561_b724_6e3a_424d,
    0xd2e0_0649_2eea_09d1,
    0x921c_fe1d_eb1c_b129,
    0xa73e_e882_35f5_2ebb,
    0x4484_e99c_7026_b45f,
    0x7e41_3991_d639_8353,
    0x39f4_9c84_5f8b_bdf9,
    0x283b_1ff8_97ff_de05,
    0x980f_ef2f_118b_5a0a,
    0x6d1f_6d36_7ecf_27cb,
    0x09b7_4f46_3f66_9e5f,
    0xea2d_7527_bac7_ebe5,
    0xf17b_3d07_39f7_8a52,
    0x92ea_6bfb_5fb1_1f8d,
    0x5d08_5603_3046_fc7b,
];
const LEADING_ZEROS: i64 = 16;

pub(crate) fn sin(x: Val) -> Val {
    let [r, quadrant] = reduce(x);
    negate_in_lower_half(SIN.odd(r).unless(is_odd(quadrant), cos_near_zero(r)), quadrant)
}

pub(crate) fn cos(x: Val) -> Val {
    let [r, quadrant] = reduce(x);
    negate_in_lower_half(cos_near_zero(r).unless(is_odd(quadrant), SIN.odd(r)), quadrant + 1)
}

pub(crate) fn tan(x: Val) -> Val {
    let [r, quadrant] = reduce(x);
    let (sin, cos) = (SIN.odd(r), cos_near_zero(r));
    sin.unless(is_odd(quadrant), -cos) / cos.unless(is_odd(quadrant), sin)
}

fn cos_near_zero(r: Val) -> Val {
    COS.at(r * r).fma(r * r, 1.0)
}

fn is_odd(quadrant: Val) -> Val {
    (quadrant & 1).ne(0)
}

fn negate_in_lower_half<'s>(y: Val<'s>, quadrant: Val<'s>) -> Val<'s> {
    y.times_sign((quadrant << i64::from(quadrant.ty().bits() - 2)).float())
}

/// Gives `r` and the quadrant, by Cody and Waite's subtraction in parts.
fn reduce(x: Val) -> [Val; 2] {
    Val::routine("reduce angle", &[x], || {
        let (q, quadrant) = nearest(x, FRAC_2_PI, 0);
        let r = pick(x, HALF_PI_SINGLE, HALF_PI_DOUBLE).into_iter().fold(x, |r, part| q.fma(-part, r));
        x.abs().ge(two_to(pick(x, 17, 40))).rarely([r, quadrant], || reduce_huge(x))
    })
}

/// Payne and Hanek's reduction: multiplies the significand, as an integer, by just those digits of `2/π` that reach
/// the quadrant and the bits below it. The product is in fixed point, with two bits before the point.
fn reduce_huge(x: Val) -> [Val; 2] {
    let (format, bits) = (Format::of(x), x.abs().bits());
    let significand = ((bits & format.fraction_mask()) | (1 << format.fraction)).cast(Cast::Unsigned, Ty::I64);
    let first_digit = (bits >> format.fraction).to(Ty::I32) + (LEADING_ZEROS - 2 - format.bias - format.fraction);
    let window = digits(first_digit, pick(x, 1, 4), pick(x, 2, 3));

    let mut high = significand * window[0] + significand.binary(Binary::UMulHi, window[1]);
    let mut low = None;
    // An `F64` can come within 2^-61 of a multiple of `π/2`, so it needs a second word. That word is taken as signed,
    // which spares the conversions below any cancellation.
    if let Some(&last) = window.get(2) {
        let middle = significand * window[1];
        let sum = middle + significand.binary(Binary::UMulHi, last);
        high = high.unless(sum.compare_unsigned(Direction::Lt, middle), high + 1) + (sum >> 63);
        low = Some(sum);
    }
    let quadrant = (high + (1 << 61)) >> 62;
    let fraction = high - (quadrant << 62);

    let head = fraction.to(x.ty());
    let tail = (fraction - head.to(Ty::I64)).to(x.ty());
    let tail = low.map_or(tail, |low| low.to(x.ty()).fma(two_to(-64), tail));
    let (half_pi, half_pi_rest) = HALF_PI.parts(x);
    let r = head.fma(half_pi, head.fma(half_pi_rest, tail * half_pi)) * two_to(-62);
    let quadrant = quadrant.to(bits.ty());
    // Multiplying by zero turns an infinite angle into NaN.
    [x.fma(0.0, r.times_sign(x)), quadrant.unless(x.lt(0.0), -quadrant)]
}

/// `count` words of [`TWO_OVER_PI`] from bit `first`, which lies in the first `2^levels` words. A kernel has no
/// constant memory, so each bit of the word's index chooses between two overlapping runs of words.
fn digits(first: Val, levels: usize, count: usize) -> Vec<Val> {
    let table = &TWO_OVER_PI[..(1 << levels) + count];
    let mut words: Vec<Val> = table.iter().map(|&word| first.literal(Ty::I64, word as i64)).collect();
    for stride in (0..levels).rev().map(|level| 1 << level) {
        let skip = (first & (64 * stride as i64)).ne(0);
        words = words.iter().zip(&words[stride..]).map(|(&near, &far)| near.unless(skip, far)).collect();
    }
    let shift = first & 63;
    words.windows(2).map(|pair| (pair[0] << shift) | (pair[1] >> 1 >> (shift ^ 63))).collect()
}

pub(crate) fn atan2<'s>(y: Val<'s>, x: Val<'s>) -> Val<'s> {
    let (height, width) = (y.abs(), x.abs());
    let steep = height.gt(width);
    let slope = height.unless(steep, width) / width.unless(steep, height);
    // Two zeros, or two infinities, have no quotient but do have an angle.
    let slope = slope.unless(height.eq(width), x.like(1.0).unless(height.eq(0.0), 0.0));
    let angle = ATAN.odd(slope);
    let angle = angle.unless(steep, x.like(FRAC_PI_2) - angle);
    angle.unless(x.bits().lt(0), x.like(PI) - angle).times_sign(y)
}
