//! Every expression on every type, with awkward values as varying, uniform and constant operands.

use cranelift_codegen::isa;
use frit_kernel::{Binary, Builder, Cast, Cell, Reg, Ty, Unary, eval};
use frit_runtime::Device;
use frit_types::Direction;

use super::{Case, DEVICES, at_each_width, cell_of, for_instances, instance, load, store};
use crate::code::Compiler;
use crate::machine::Isa;
use crate::{CpuDevice, sse};

const INTEGERS: [Ty; 2] = [Ty::I32, Ty::I64];
const FLOATS: [Ty; 2] = [Ty::F32, Ty::F64];

fn edges(ty: Ty) -> Vec<u64> {
    if ty == Ty::Pred {
        return vec![0, 1];
    }
    if ty.is_float() {
        let limits = [2147483647.5, 2147483648.0, 4294967296.0, 2f64.powi(63), 2f64.powi(64), f64::MAX, f64::INFINITY];
        let values = [0.0, 5e-324, 1e-45, 1e-39, 0.1, 0.5, 1.0, 1.0000001, 1.5, 2.5, 3e38, f64::NAN];
        return values.iter().chain(&limits).flat_map(|&x| [x, -x]).map(|x| eval::from_float(ty, x)).collect();
    }
    let values = [0, 1, 2, 3, 7, 10, 64, 641, (1 << 24) + 1, (1 << 31) - 1, 1 << 31, (1 << 53) + 1, i64::MAX, i64::MIN];
    let values = values.iter().chain(&[0x1234_5678_9abc_def1, 0x4000_0040_0000_0001]);
    values.flat_map(|&x| [x, x.wrapping_neg()]).map(|x| eval::truncate(ty, x as u64)).collect()
}

type Operands = [(Ty, Vec<u64>)];

/// Applies `op` to all combinations of the operands' values: with all varying, with the last uniform, with all
/// uniform, and with the last a constant.
fn check_on(device: &CpuDevice, operands: &Operands, op: &dyn Fn(&mut Builder, &[Reg]) -> Reg) {
    let combinations: usize = operands.iter().map(|(_, values)| values.len()).product();
    let lanes = device.target().warp as usize;
    let (last, instances) = (operands.len() - 1, combinations.next_multiple_of(lanes));
    for uniform_from in [operands.len(), last, 0] {
        let mut case = Case::new(lanes);
        let (instance, block, mut period) = (instance(&mut case.b), case.b.block(), 1);
        let mut args = vec![];
        for (position, (ty, values)) in operands.iter().enumerate() {
            let mem = case.buffer(cell_of(*ty), (0..instances * lanes).map(|i| values[i / period % values.len()]));
            period *= values.len();
            let value = load(&mut case.b, mem, if position < uniform_from { instance } else { block });
            args.push(if *ty == Ty::Pred { case.b.compare_imm(Direction::Ne, value, 0) } else { value });
        }
        let (ty, values) = &operands[last];
        let mut lasts = vec![args[last]];
        if uniform_from != last && operands.len() == 2 {
            lasts.extend(values.iter().map(|&bits| case.b.constant(*ty, bits)));
        }
        for value in lasts {
            args[last] = value;
            let result = op(&mut case.b, &args);
            let out = case.output(cell_of(case.b.ty(result)), instances * lanes);
            store(&mut case.b, out, instance, result);
        }
        case.finish(instances * lanes).check_on(device);
    }
}

fn all_operations(device: &CpuDevice) {
    use Binary::*;
    let check = |types: &[Ty], op: &dyn Fn(&mut Builder, &[Reg]) -> Reg| {
        let thinned = |ty| edges(ty).into_iter().step_by(if types == [ty; 3] { 3 } else { 1 }).collect();
        check_on(device, &types.iter().map(|&ty| (ty, thinned(ty))).collect::<Vec<_>>(), op);
    };
    check(&[Ty::Pred], &|b, x| b.unary(Unary::Not, x[0]));
    for op in [And, Or, Xor] {
        check(&[Ty::Pred; 2], &|b, x| b.binary(op, x[0], x[1]));
    }
    for ty in INTEGERS {
        for op in [Unary::Neg, Unary::Not, Unary::Popcount, Unary::Clz] {
            check(&[ty], &|b, x| b.unary(op, x[0]));
        }
        for op in [Add, Sub, Mul, Min, Max, UMin, UMax, UMulHi, And, Or, Xor] {
            check(&[ty; 2], &|b, x| b.binary(op, x[0], x[1]));
        }
        let without = |excluded: u64| edges(ty).into_iter().filter(|&bits| bits != excluded).collect::<Vec<_>>();
        let (least, minus_one) = (1 << (ty.bits() - 1), eval::truncate(ty, u64::MAX));
        for op in [Div, Rem, UDiv, URem] {
            let divisors = without(0).into_iter().filter(|&bits| bits != minus_one).collect();
            check_on(device, &[(ty, edges(ty)), (ty, divisors)], &|b, x| b.binary(op, x[0], x[1]));
            check_on(device, &[(ty, without(least)), (ty, vec![minus_one])], &|b, x| b.binary(op, x[0], x[1]));
        }
        for op in [Shl, UShr, SShr] {
            check_on(device, &[(ty, edges(ty)), (Ty::I32, (0..ty.bits().into()).collect())], &|b, x| {
                b.binary(op, x[0], x[1])
            });
        }
        for (left, right) in [(1, ty.bits() - 1), (13, ty.bits() - 13), (13, 13)] {
            check(&[ty], &|b, x| {
                let (high, low) = (b.binary_imm(Shl, x[0], left), b.binary_imm(UShr, x[0], right.into()));
                b.binary(Or, high, low)
            });
        }
        for &direction in Direction::ALL {
            check(&[ty; 2], &|b, x| b.compare_unsigned(direction, x[0], x[1]));
        }
    }
    for ty in FLOATS {
        for op in [Unary::Neg, Unary::Abs, Unary::Sqrt, Unary::Floor, Unary::Ceil, Unary::Trunc, Unary::RoundEven] {
            check(&[ty], &|b, x| b.unary(op, x[0]));
        }
        for op in [Add, Sub, Mul, Div, Min, Max] {
            check(&[ty; 2], &|b, x| b.binary(op, x[0], x[1]));
        }
        check(&[ty; 3], &|b, x| b.fma(x[0], x[1], x[2]));
        // This is the product's rounding error, which is zero unless the operation is fused.
        check(&[ty; 2], &|b, x| {
            let product = b.binary(Mul, x[0], x[1]);
            let negated = b.unary(Unary::Neg, product);
            b.fma(x[0], x[1], negated)
        });
    }
    for ty in INTEGERS.into_iter().chain(FLOATS) {
        for &direction in Direction::ALL {
            check(&[ty; 2], &|b, x| b.compare(direction, x[0], x[1]));
            for first in [0, 1] {
                check(&[ty; 2], &|b, x| {
                    let holds = b.compare(direction, x[0], x[1]);
                    b.select(holds, x[first], x[1 - first])
                });
            }
        }
        check(&[ty, ty, Ty::Pred], &|b, x| b.select(x[2], x[0], x[1]));
        for to in INTEGERS.into_iter().chain(FLOATS).filter(|&to| to != ty) {
            check(&[ty], &|b, x| b.cast(Cast::Signed, to, x[0]));
            if !(ty.is_float() && to.is_float()) {
                check(&[ty], &|b, x| b.cast(Cast::Unsigned, to, x[0]));
            }
            if ty.bits() == to.bits() {
                check(&[ty], &|b, x| b.cast(Cast::Bits, to, x[0]));
            }
        }
    }
}

#[test]
fn operations_match_their_definitions() {
    DEVICES.iter().filter(|(machine, _)| machine.isa != Isa::Sse).for_each(|(_, device)| all_operations(device));
}

#[test]
fn operations_match_in_narrow_vectors() {
    DEVICES.iter().filter(|(machine, _)| machine.isa == Isa::Sse).for_each(|(_, device)| all_operations(device));
}

#[test]
fn operations_match_without_avx_or_fma() {
    use cranelift_codegen::settings::Configurable;
    let mut old = isa::lookup(sse::host().unwrap().triple().clone()).unwrap();
    old.enable("nehalem").unwrap();
    all_operations(&CpuDevice::with(Compiler::with_cranelift(&old, 8).unwrap(), 1).unwrap());
}

#[test]
fn half_precision_conversions_round_to_even() {
    DEVICES.iter().for_each(|(_, device)| half_precision_conversions(device));
}

fn half_precision_conversions(device: &CpuDevice) {
    check_on(device, &[(Ty::I32, (0..1 << 16).step_by(7).chain([0x7c00, 0xfc00, 0x1_8000]).collect())], &|b, x| {
        b.cast(Cast::FromF16, Ty::F32, x[0])
    });
    // Every sign and exponent, with fractions at and beside the ties of each precision.
    let ties = (12..23).flat_map(|bit| [1 << bit, 3 << bit, 0x7f_ffff >> bit << bit]);
    let fractions: Vec<u64> = ties.flat_map(|tie: u64| [tie - 1, tie, tie + 1]).chain([0, 1]).collect();
    let values = (0..512).flat_map(|high| fractions.iter().map(move |fraction| high << 23 | fraction & 0x7f_ffff));
    let operands = [(Ty::F32, values.collect())];
    check_on(device, &operands, &|b, x| b.cast(Cast::ToBF16, Ty::I32, x[0]));
    check_on(device, &operands, &|b, x| b.cast(Cast::ToF16, Ty::I32, x[0]));
}

#[test]
fn inactive_lanes_do_not_trap_on_division() {
    for (lanes, op) in at_each_width([Binary::Div, Binary::Rem, Binary::UDiv, Binary::URem]) {
        let mut case = Case::new(lanes);
        let dividends = case.buffer(Cell::I32, [1 << 31; 16]);
        let divisors = case.buffer(Cell::I32, [0, 5, u64::MAX, 7].repeat(4));
        for_instances(&mut case.b, 16, |b, i| {
            let (dividend, divisor) = (load(b, dividends, i), load(b, divisors, i));
            let is_defined = b.compare_imm(Direction::Gt, divisor, 0);
            b.when(is_defined, |b| {
                let result = b.binary(op, dividend, divisor);
                store(b, dividends, i, result);
            });
        });
        case.finish(16).check();
    }
}
