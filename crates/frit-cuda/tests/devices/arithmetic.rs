//! Every expression on every type, against `eval`, with registers and with immediates as operands.

use frit_kernel::{Binary, Builder, Cast, Cell, Reg, Target, Ty, Unary, eval, verify};
use frit_types::Direction;

use crate::harness::{Shorthand, kernel, noise, run};

#[derive(Clone, Copy, Debug)]
enum Op {
    Unary(Unary),
    Binary(Binary),
    Compare(Direction),
    CompareUnsigned(Direction),
    Fma,
    Select,
    Cast(Cast, Ty),
}

impl Op {
    /// Those that the verifier allows on `ty` for the oldest GPU, and so for all.
    fn all(ty: Ty) -> Vec<Self> {
        let casts = Cast::ALL.iter().flat_map(|&cast| Ty::ALL.iter().map(move |&to| Self::Cast(cast, to)));
        let ops = (Unary::ALL.iter().map(|&op| Self::Unary(op)))
            .chain(Binary::ALL.iter().map(|&op| Self::Binary(op)))
            .chain(Direction::ALL.iter().flat_map(|&op| [Self::Compare(op), Self::CompareUnsigned(op)]))
            .chain(casts.filter(|op| !matches!(op, Self::Cast(_, to) if *to == ty)))
            .chain([Self::Fma, Self::Select]);
        let is_valid = |op: &Self| {
            let probe = kernel(1, 32, |b| {
                let operands = operands(b, ty, 32);
                op.build(b, operands);
            });
            verify(&probe, &Target::nvidia(75)).is_ok()
        };
        // The builder would fold these away with the cast that makes the operand, before the verifier saw them.
        let changes_width = |op: &Self| matches!(op, Self::Cast(Cast::Bits, to) if to.bits() != ty.bits());
        ops.filter(|op| !changes_width(op) && is_valid(op)).collect()
    }

    fn arity(self) -> usize {
        match self {
            Self::Unary(_) | Self::Cast(..) => 1,
            Self::Fma => 3,
            _ => 2,
        }
    }

    fn build(self, b: &mut Builder, [x, y, z]: [Reg; 3]) -> Reg {
        match self {
            Self::Unary(op) => b.unary(op, x),
            Self::Binary(op @ (Binary::Shl | Binary::UShr | Binary::SShr)) => {
                let count = b.cast(Cast::Signed, Ty::I32, y);
                let count = b.binary_imm(Binary::And, count, (b.ty(x).bits() - 1).into());
                b.binary(op, x, count)
            }
            Self::Binary(op) => b.binary(op, x, y),
            Self::Compare(direction) => b.compare(direction, x, y),
            Self::CompareUnsigned(direction) => b.compare_unsigned(direction, x, y),
            Self::Fma => b.fma(x, y, z),
            Self::Select => {
                let thread = b.thread();
                let odd = b.binary_imm(Binary::And, thread, 1);
                let odd = b.compare_imm(Direction::Ne, odd, 0);
                b.select(odd, x, y)
            }
            Self::Cast(cast, to) => b.cast(cast, to, x),
        }
    }

    /// `None` where the IR leaves the result undefined.
    fn eval(self, ty: Ty, [x, y, z]: [u64; 3], thread: usize) -> Option<u64> {
        use Binary::*;
        Some(match self {
            Self::Unary(op) => eval::unary(op, ty, x),
            Self::Binary(op @ (Shl | UShr | SShr)) => eval::binary(op, ty, x, y % u64::from(ty.bits())),
            Self::Binary(Div | Rem | UDiv | URem) if !ty.is_float() && y == 0 => return None,
            Self::Binary(Div | Rem) if !ty.is_float() && x == 1 << (ty.bits() - 1) && eval::signed(ty, y) == -1 => {
                return None;
            }
            Self::Binary(op) => eval::binary(op, ty, x, y),
            Self::Compare(direction) => eval::compare(direction, ty, x, y).into(),
            Self::CompareUnsigned(direction) => direction.holds(x, y).into(),
            Self::Fma => eval::fma(ty, x, y, z),
            Self::Select => [y, x][thread % 2],
            Self::Cast(cast, to) => eval::cast(cast, ty, to, x),
        })
    }

    /// Any NaN stands for any other, and the special function unit is allowed its 2 ulp.
    fn agrees(self, result: Ty, a: u64, b: u64) -> bool {
        let is_nan = |bits: u64| match self {
            Self::Cast(Cast::ToF16, _) => bits & !0x8000 > 0x7c00 && bits >> 16 == 0,
            Self::Cast(Cast::ToBF16, _) => bits & !0x8000 > 0x7f80 && bits >> 16 == 0,
            _ => result.is_float() && eval::float(result, bits).is_nan(),
        };
        let is_approximate = matches!(self, Self::Unary(Unary::Exp2Approx | Unary::RcpApprox | Unary::RsqrtApprox));
        a.abs_diff(b) <= if is_approximate { 2 } else { 0 } || (is_nan(a) && is_nan(b))
    }
}

fn edges(ty: Ty) -> Vec<u64> {
    let magnitudes: Vec<u64> = if ty.is_float() {
        let power = |exponent| 2f64.powi(exponent);
        let small =
            [0.0, 0.3, 0.5, 1.0, 1.5, 2.5, 3.0, 127.9, 140.0, 1e-40, f32::MIN_POSITIVE.into(), f64::MIN_POSITIVE];
        let ties = [1.0 + power(-8), 1.0 + 3.0 * power(-8), 1.0 + power(-11), 1.0 + power(-24), power(-25), 65520.0];
        let large = [power(31), power(32), power(63), power(64), f32::MAX.into(), f64::MAX, f64::INFINITY, f64::NAN];
        let values = small.into_iter().chain(ties).chain(large);
        values.map(|value| eval::from_float(ty, value)).chain([1, (1 << (ty.bits() - 1)) - 1]).collect()
    } else {
        let halves = [0x3c00, 0x7c00, 0x7e00, 0x8001, 0x1_03ff];
        let wide = [(1 << 24) + 1, (1 << 31) - 1, 1 << 31, 1 << 32, (1 << 53) + 1, (1 << 63) - 1, 1 << 63];
        [0, 1, 2, 7, 31, 32, 63].into_iter().chain(halves).chain(wide).map(|bits| eval::truncate(ty, bits)).collect()
    };
    magnitudes.into_iter().flat_map(|bits| [bits, eval::unary(Unary::Neg, ty, bits)]).collect()
}

/// Loads three values from the 64-bit cells of the first argument.
fn operands(b: &mut Builder, ty: Ty, threads: usize) -> [Reg; 3] {
    let (input, id) = (b.input(0, Cell::I64, 3 * threads), b.id(32));
    [0, 1, 2].map(|operand| {
        let bits = b.read(input, id, operand * threads as i64);
        let bits = b.cast(Cast::Signed, if ty.bits() == 64 { Ty::I64 } else { Ty::I32 }, bits);
        if ty == Ty::Pred { b.compare_imm(Direction::Ne, bits, 0) } else { b.cast(Cast::Bits, ty, bits) }
    })
}

fn widen(b: &mut Builder, value: Reg) -> Reg {
    let bits = match b.ty(value) {
        Ty::Pred => {
            let [one, zero] = [1, 0].map(|bit| b.int(Ty::I32, bit));
            b.select(value, one, zero)
        }
        ty => b.cast(Cast::Bits, if ty.bits() == 64 { Ty::I64 } else { Ty::I32 }, value),
    };
    b.cast(Cast::Unsigned, Ty::I64, bits)
}

/// Tries all pairs of edge values, and then random bits. `count` is the number of operations that `ty` should have.
fn check(ty: Ty, count: usize) {
    let (ops, edges) = (Op::all(ty), edges(ty));
    assert_eq!(ops.len(), count, "{ops:?}");
    let (n, threads) = (edges.len(), (edges.len().pow(2) + 1000).next_multiple_of(32));
    let value = |operand: usize, i: usize| match i < n * n {
        true => edges[[i % n, i / n, noise(i) as usize % n][operand]],
        false => eval::truncate(ty, noise(3 * i + operand)),
    };
    let input: Vec<u64> = (0..3 * threads).map(|i| value(i / threads, i % threads)).collect();

    let immediates = if ty.is_float() { [-0.3, f64::NAN].map(|x| eval::from_float(ty, x)) } else { [-7i64 as u64, 10] };
    let mut cases = vec![];
    for &op in &ops {
        cases.push((op, None));
        let positions = (0..op.arity()).filter(|_| op.arity() > 1);
        cases.extend(positions.flat_map(|at| immediates.map(|bits| (op, Some((at, eval::truncate(ty, bits)))))));
    }
    let mut types = vec![];
    let kernel = kernel(threads as u32 / 32, 32, |b| {
        let (loaded, id) = (operands(b, ty, threads), b.id(32));
        let output = b.output(1, Cell::I64, cases.len() * threads);
        for (row, &(op, immediate)) in cases.iter().enumerate() {
            let mut operands = loaded;
            immediate.into_iter().for_each(|(at, bits)| operands[at] = b.constant(ty, bits));
            let result = op.build(b, operands);
            types.push(b.ty(result));
            let result = widen(b, result);
            b.write(output, id, (row * threads) as i64, result);
        }
    });
    run(&kernel, &[&input], |device, results| {
        let first_mistake = |row: usize| {
            let (op, immediate) = cases[row];
            (0..threads).find_map(|i| {
                let mut operands = [0, 1, 2].map(|operand| value(operand, i));
                immediate.into_iter().for_each(|(at, bits)| operands[at] = bits);
                let (actual, expected) = (results[1][row * threads + i], op.eval(ty, operands, i)?);
                let wrong = !op.agrees(types[row], actual, expected);
                wrong.then(|| format!("{op:?} of {operands:x?} gave {actual:#x}, not {expected:#x}"))
            })
        };
        let mistakes: Vec<String> = (0..cases.len()).filter_map(first_mistake).collect();
        assert!(mistakes.is_empty(), "{ty} on {device}: {mistakes:#?}");
    });
}

#[test]
fn predicates() {
    check(Ty::Pred, 5);
}

#[test]
fn narrow_integers() {
    check(Ty::I32, 43);
}

#[test]
fn wide_integers() {
    check(Ty::I64, 42);
}

#[test]
fn single_floats() {
    check(Ty::F32, 33);
}

#[test]
fn double_floats() {
    check(Ty::F64, 27);
}
