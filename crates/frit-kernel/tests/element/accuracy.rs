//! The elementary functions, against the interpreter's in `f64`. With `--nocapture` the largest errors are printed.

use std::f64::consts::{FRAC_PI_2, PI};

use frit_ir::{Literal, OpKind};
use frit_types::BinaryOp::{Atan2, Power};
use frit_types::DType::{self, BF16, F16, F32, F64};
use frit_types::UnaryOp::{self, *};

use crate::machine::{Case, targets};
use crate::samples::{Random, bits, columns, pairs, singles};

/// How many operands are drawn from each range.
const COUNT: usize = 10_000;

/// The largest error allowed in ulp, on a CPU and on a GPU.
pub const UNARY_BOUNDS: &[(UnaryOp, [f64; 2])] = &[
    (Exp, [1.0, 2.0]),
    (Exp2, [1.0, 2.0]),
    (FlushedExp2, [1.0, 2.0]),
    (Expm1, [1.5, 1.5]),
    (Log, [1.5, 1.5]),
    (Log2, [1.5, 1.5]),
    (Log1p, [1.5, 1.5]),
    (Sin, [2.0, 2.0]),
    (Cos, [2.0, 2.0]),
    (Tan, [4.0, 4.0]),
    (Tanh, [2.0, 2.5]),
    (Erf, [1.5, 1.5]),
    (Erfc, [5.0, 6.0]),
    (Logistic, [3.0, 4.5]),
    (Lgamma, [6.0, 6.0]),
    (Digamma, [6.0, 6.0]),
    (Cbrt, [1.0, 1.0]),
    (Rsqrt, [1.5, 1.5]),
];

/// The distance from `exact` in its ulp. Infinity counts as the next float after the largest.
fn ulp_error(dtype: DType, found: f64, exact: f64) -> f64 {
    let same_sign = found.is_sign_negative() == exact.is_sign_negative();
    if exact.is_nan() || found.is_nan() {
        return if exact.is_nan() == found.is_nan() { 0.0 } else { f64::INFINITY };
    }
    if exact == 0.0 || exact.is_infinite() || !same_sign {
        return if found == exact && same_sign { 0.0 } else { f64::INFINITY };
    }
    let (fraction, bias) = (bits(dtype, f64::INFINITY).trailing_zeros(), bits(dtype, 1.0));
    let bias = (bias >> fraction) as i32;
    let exponent = ((exact.abs().to_bits() >> 52) as i32 - 1023).clamp(1 - bias, bias);
    let in_ulp = |x: f64| (x.abs() / 2f64.powi(exponent)).min(if exponent == bias { 2.0 } else { f64::MAX });
    (in_ulp(found) - in_ulp(exact)).abs() * 2f64.powi(fraction as i32)
}

fn check(name: &str, case: &Case, bounds: [f64; 2]) {
    // The C library treats a signalling NaN specially, and JAX does not.
    let quiet = |x: f64| if x.is_nan() { f64::NAN } else { x };
    let widen = |input: &Literal| Literal::from_floats(F64, (0..case.len()).map(|i| quiet(input.float(i))));
    let wide: Vec<Literal> = case.inputs.iter().map(widen).collect();
    let exact = Case::new(case.kind.clone(), &wide).reference().unwrap();
    for (target, bound) in targets().iter().zip(bounds) {
        let bound = match case.to {
            F16 | BF16 => 0.501,
            // The reference has an error of its own.
            F64 => bound + 1.0,
            _ => bound,
        };
        let found = case.run(target);
        let may_flush = |i: usize| case.kind == OpKind::Unary(FlushedExp2) && exact.float(i) < f32::MIN_POSITIVE.into();
        let judged = (0..case.len()).filter(|&i| !(may_flush(i) && found.float(i) == 0.0));
        let errors = judged.map(|i| (ulp_error(case.to, found.float(i), exact.float(i)), i));
        let (error, i) = errors.max_by(|a, b| a.0.total_cmp(&b.0)).unwrap();
        println!("{name} {} {} {error:.2}", case.to, target.architecture);
        let (found, exact) = (found.float(i), exact.float(i));
        assert!(
            error <= bound,
            "on {}, {} is {found:e}, not {exact:e}: {error} ulp",
            target.architecture,
            case.describe(i)
        );
    }
}

#[test]
fn unary() {
    for dtype in [F16, BF16, F32, F64] {
        let (mut operands, mut random) = (singles(dtype, COUNT), Random(7));
        if dtype.bits() > 16 {
            let range = if dtype == F32 { 110.0 } else { 1100.0 };
            for limit in [1.0, 2.0, 7.0, 40.0, range, 2e5] {
                operands.extend((0..COUNT).map(|_| bits(dtype, random.between(-limit, limit))));
            }
            operands.extend((0..COUNT).map(|_| bits(dtype, random.between(-60.0, 60.0).exp2())));
            operands.extend((0..COUNT).map(|_| bits(dtype, random.between(0.0, 45.0).exp2().round() * FRAC_PI_2)));
            operands.extend((0..COUNT / 10).map(|_| random.element(dtype) >> 12));
        }
        let signed = Literal::from_bits(dtype, operands.iter().copied());
        let magnitudes = Literal::from_floats(dtype, (0..operands.len()).map(|i| signed.float(i).abs()));
        for &(op, bounds) in UNARY_BOUNDS {
            // Below 0 these have zeros, where no bound in ulp holds.
            let input = if matches!(op, Lgamma | Digamma) { &magnitudes } else { &signed };
            check(op.name(), &Case::new(OpKind::Unary(op), std::slice::from_ref(input)), bounds);
        }
    }
}

#[test]
fn atan2() {
    for dtype in [F16, BF16, F32, F64] {
        let (mut rows, mut random) = (pairs(dtype, COUNT), Random(8));
        rows.extend((0..4 * COUNT).map(|_| [(); 2].map(|()| bits(dtype, random.between(-4.0, 4.0)))));
        check("atan2", &Case::new(OpKind::Binary(Atan2), &columns(dtype, &rows)), [2.5; 2]);
    }
}

#[test]
fn power() {
    for (dtype, range) in [(F16, 26.0), (BF16, 150.0), (F32, 150.0), (F64, 1075.0)] {
        let (mut rows, mut random) = (pairs(dtype, COUNT), Random(9));
        // The exponents spread the results over the whole range, where an error in the logarithm weighs most.
        for spread in [1e-4, 0.5, 2.0, range] {
            rows.extend((0..COUNT).map(|_| {
                let log = random.between(-spread, spread);
                [bits(dtype, log.exp2()), bits(dtype, random.between(-range, range) / log)]
            }));
        }
        rows.extend(
            (0..COUNT)
                .map(|_| [random.between(-9.0, 9.0), random.between(-30.0, 30.0).round()].map(|x| bits(dtype, x))),
        );
        check("power", &Case::new(OpKind::Binary(Power), &columns(dtype, &rows)), [1.5; 2]);
    }
}

#[test]
fn power_with_a_constant_exponent() {
    for dtype in [F32, F64] {
        let bases = Literal::from_bits(dtype, singles(dtype, 2 * COUNT));
        for exponent in (-6..=10).map(|halves| f64::from(halves) / 2.0) {
            let case = Case::new(OpKind::Binary(Power), &[bases.clone(), Literal::from_floats(dtype, [exponent])]);
            check(&format!("power({exponent})"), &case, [3.0; 2]);
        }
    }
}

#[test]
fn whole_results_are_exact() {
    for (dtype, target) in [F32, F64].into_iter().flat_map(|dtype| targets().map(|target| (dtype, target))) {
        let expect = |kind: OpKind, inputs: &[&[f64]], results: &[f64]| {
            let inputs: Vec<_> = inputs.iter().map(|input| Literal::from_floats(dtype, input.to_vec())).collect();
            let case = Case::new(kind, &inputs);
            let found = case.run(&target);
            (0..case.len()).for_each(|i| assert_eq!(found.float(i), results[i], "{}", case.describe(i)));
        };
        let over = |range: std::ops::Range<i32>, f: &dyn Fn(i32) -> f64| range.map(f).collect::<Vec<f64>>();
        let (exponents, powers) = (over(-149..128, &f64::from), over(-149..128, &|n| 2f64.powi(n)));
        expect(OpKind::Unary(Exp2), &[&exponents], &powers);
        expect(OpKind::Unary(Log2), &[&powers], &exponents);
        expect(OpKind::Binary(Power), &[&[2.0], &exponents], &powers);
        expect(OpKind::Binary(Power), &[&[10.0], &over(0..11, &f64::from)], &over(0..11, &|n| 10f64.powi(n)));
        let (roots, cubes) = (over(-255..256, &f64::from), over(-255..256, &|n| f64::from(n).powi(3)));
        expect(OpKind::Unary(Cbrt), &[&cubes], &roots);
        expect(OpKind::Binary(Power), &[&roots, &[3.0; 511]], &cubes);
        for op in [Tanh, Erf] {
            expect(OpKind::Unary(op), &[&[f64::NEG_INFINITY, -30.0, 30.0, f64::INFINITY]], &[-1.0, -1.0, 1.0, 1.0]);
        }
        expect(OpKind::Unary(Lgamma), &[&[1.0, 2.0]], &[0.0, 0.0]);
        expect(OpKind::Unary(Logistic), &[&[f64::NEG_INFINITY, 0.0, f64::INFINITY]], &[0.0, 0.5, 1.0]);
        for op in [Exp, Cos, Erfc] {
            expect(OpKind::Unary(op), &[&[0.0, -0.0]], &[1.0, 1.0]);
        }
        expect(OpKind::Unary(Expm1), &[&[f64::NEG_INFINITY, -50.0]], &[-1.0, -1.0]);
    }
}

/// The results are mpmath's, as a float and the rest. The first operand is the `f64` nearest to a multiple of π/2.
#[test]
fn hard_cases_in_double_precision() {
    use OpKind::{Binary, Unary};
    let cases = [
        (Unary(Cos), vec![5.319372648326541e255], -4.687165924254628e-19, 4.372e-36),
        (Unary(Tan), vec![5.319372648326541e255], -2.133485385753704e18, 9.233e01),
        (Unary(Sin), vec![1e22], -0.8522008497671888, -6.781e-18),
        (Unary(Sin), vec![1.7976931348623157e308], 0.004961954789184062, -2.505e-19),
        (Unary(Cos), vec![45.553093477052], -6.189806365883577e-19, 5.558e-36),
        (Unary(Sin), vec![PI], 1.2246467991473532e-16, -2.995e-33),
        (Unary(Exp), vec![709.78], 1.7928227943945155e308, 8.276e291),
        (Unary(Exp2), vec![-1000.3], 7.58045610561355e-302, 5.622e-319),
        (Unary(Expm1), vec![0.36], 0.43332941456034024, -3.844e-18),
        (Unary(Log), vec![5e-324], -744.4400719213812, -4.422e-14),
        (Unary(Log2), vec![1.0000000000000002], 3.203426503814917e-16, 1.826e-32),
        (Unary(Log1p), vec![-0.2929], -0.3465831803719419, -9.361e-18),
        (Unary(Tanh), vec![0.6251], 0.5546689604240068, -2.300e-17),
        (Unary(Erf), vec![1.0001], 0.8427422995485203, 1.335e-17),
        (Unary(Cbrt), vec![1e-310], 4.641588833612774e-104, -2.800e-121),
        (Unary(Rsqrt), vec![3.0], 0.5773502691896257, 3.345e-17),
        (Binary(Power), vec![1.4, 2100.5], 8.748607690998166e306, -3.094e290),
        (Binary(Power), vec![1.0000000000000002, 3e18], 1.98719262165461e289, 8.532e272),
        (Binary(Atan2), vec![0.99, -1.0], 2.361219573523157, 1.993e-16),
    ];
    for (kind, operands, nearest, rest) in cases {
        let inputs: Vec<_> = operands.iter().map(|&x| Literal::from_floats(F64, [x, x])).collect();
        let case = Case::new(kind, &inputs);
        for target in targets() {
            let (found, ulp) = (case.run(&target).float(0), f64::abs(nearest).next_up() - f64::abs(nearest));
            assert!((found - nearest - rest).abs() <= 1.5 * ulp, "{} is {found:e}", case.describe(0));
        }
    }
}
