//! Each set of instructions that the processor has, against sums in `f64`. Most operands are small integers, whose sums
//! are exact in any order.

use bytemuck::{cast_slice, cast_slice_mut};
use frit_simd::Instructions;
use frit_types::{Arithmetic, Axis, Convolution, DType, Matmul, MatmulOperand, MatmulSizes, Role};
use half::{bf16, f16};

use crate::Machine;
use crate::patches::advance;

const TYPES: [[DType; 2]; 10] = {
    use DType::*;
    [
        [F32, F32],
        [F64, F64],
        [BF16, BF16],
        [BF16, F32],
        [F16, F16],
        [F16, F32],
        [F8E4M3Fn, BF16],
        [F8E5M2, F32],
        [I8, I32],
        [I32, I32],
    ]
};

struct Random(u64);

impl Random {
    fn below(&mut self, bound: usize) -> usize {
        self.0 = self.0.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (self.0 >> 33) as usize % bound
    }

    fn pick<T: Copy>(&mut self, options: &[T]) -> T {
        options[self.below(options.len())]
    }

    fn numbers(&mut self, count: usize, dtype: DType) -> Vec<f64> {
        let reach = if dtype.is_float() { 4 } else { 128 };
        (0..count).map(|_| self.below(2 * reach) as f64 - reach as f64).collect()
    }
}

fn e4m3(code: u8) -> f64 {
    let (exponent, fraction) = (i32::from(code >> 3 & 15), f64::from(code & 7) / 8.0);
    let magnitude = if exponent == 0 { fraction / 64.0 } else { (1.0 + fraction) * 2f64.powi(exponent - 7) };
    if code & 0x7f == 0x7f { f64::NAN } else { magnitude * if code < 0x80 { 1.0 } else { -1.0 } }
}

fn encode(numbers: &[f64], dtype: DType) -> Vec<u8> {
    let bits = |x: f64| match dtype {
        DType::F64 => x.to_bits(),
        DType::F32 => (x as f32).to_bits().into(),
        DType::F16 => f16::from_f64(x).to_bits().into(),
        DType::BF16 => bf16::from_f32(x as f32).to_bits().into(),
        DType::F8E5M2 => (f16::from_f64(x).to_bits() >> 8).into(),
        DType::F8E4M3Fn => (0..=255).find(|&code| e4m3(code) == x).expect("the number has a code").into(),
        _ => x as i64 as u64,
    };
    numbers.iter().flat_map(|&x| bits(x).to_le_bytes().into_iter().take(dtype.bytes())).collect()
}

fn in_turn(count: usize, work: &(dyn Fn() + Sync)) {
    (0..count).for_each(|_| work());
}

/// The result under each set of instructions. Tiles for any number of cores have to give the same bits.
fn results(args: &[Vec<u8>], bytes: usize, run: impl Fn(Machine, &[&[u8]], &mut [u8])) -> Vec<Vec<u8>> {
    let aligned = |bytes: &Vec<u8>| {
        let mut words = vec![0u64; bytes.len().div_ceil(8)];
        cast_slice_mut(&mut words)[..bytes.len()].copy_from_slice(bytes);
        words
    };
    let words = Vec::from_iter(args.iter().map(aligned));
    let args = Vec::from_iter(words.iter().zip(args).map(|(words, bytes)| &cast_slice(words)[..bytes.len()]));
    let result = |instructions| {
        let [one, many] = [1, 16].map(|cores| {
            let mut result = aligned(&vec![0xab; bytes]);
            let result = &mut cast_slice_mut(&mut result)[..bytes];
            run(Machine { instructions, threads: &in_turn, cores }, &args, result);
            result.to_vec()
        });
        assert!(one == many, "the bits depend on the cores with {instructions:?}");
        one
    };
    Instructions::all().map(result).collect()
}

fn products(matmul: &Matmul, args: &[Vec<u8>]) -> Vec<Vec<u8>> {
    let MatmulSizes { batch, rows, columns, .. } = matmul.sizes;
    let bytes = batch * rows * columns * matmul.arithmetic.result.bytes();
    results(args, bytes, |machine, args, result| machine.multiply(matmul, args, result))
}

/// Its lines are `gap` elements apart.
fn matmul(
    [operands, result]: [DType; 2],
    [batch, rows, columns, terms]: [usize; 4],
    transposed: [bool; 2],
    gap: usize,
) -> Matmul {
    let factors = [0, 1].map(|side| {
        let [down, across] = [[rows, terms], [terms, columns]][side];
        let [count, length] = if transposed[side] { [across, down] } else { [down, across] };
        let (offset, line_stride, member_stride) = (16 * gap, length + gap, count * (length + gap));
        let elements = offset + batch * member_stride - gap;
        MatmulOperand { elements, offset, member_stride, line_stride, transposed: transposed[side] }
    });
    Matmul::new(Arithmetic { operands, result, tf32: false }, MatmulSizes { batch, rows, columns, terms }, factors)
}

fn sums(matmul: &Matmul, numbers: &[Vec<f64>; 2]) -> Vec<f64> {
    let MatmulSizes { batch, rows, columns, terms } = matmul.sizes;
    let at = |side: usize, member: usize, i: usize, j: usize| {
        let MatmulOperand { offset, member_stride, line_stride, transposed, .. } = matmul.factors[side];
        let [line, place] = if transposed { [j, i] } else { [i, j] };
        numbers[side][offset + member * member_stride + line * line_stride + place]
    };
    let sum = |n: usize| {
        let (member, i, j) = (n / columns / rows, n / columns % rows, n % columns);
        (0..terms).fold(0.0, |sum, k| sum + at(0, member, i, k) * at(1, member, k, j))
    };
    (0..batch * rows * columns).map(sum).collect()
}

fn check_exactly(matmul: &Matmul, numbers: [Vec<f64>; 2]) {
    let wanted = encode(&sums(matmul, &numbers), matmul.arithmetic.result);
    let args = numbers.map(|numbers| encode(&numbers, matmul.arithmetic.operands));
    assert!(products(matmul, &args).iter().all(|found| *found == wanted), "{matmul:?}");
}

#[test]
fn matmuls_of_all_types_layouts_and_epilogues_are_exact() {
    let mut random = Random(1);
    let shapes = [
        [1, 1, 1, 1],
        [70, 5, 7, 9],
        [2, 13, 33, 65],
        [1, 97, 49, 515],
        [1, 800, 17, 35],
        [2, 14, 1100, 70],
        [1, 8, 300, 1100],
        [1, 130, 530, 19],
        [2, 7, 19, 9001],
        [1, 1, 4200, 67],
        [3, 50, 2, 300],
    ];
    for (types, shape) in TYPES.into_iter().flat_map(|types| shapes.map(|shape| (types, shape))) {
        for transposed in [[false, false], [false, true], [true, false], [true, true]] {
            let mut matmul = matmul(types, shape, transposed, random.below(3));
            [matmul.bias, matmul.addend] = [(); 2].map(|()| random.below(2) == 0);
            matmul.scale = types[0].is_narrow();
            let numbers = matmul.factors.map(|factor| random.numbers(factor.elements, types[0]));
            let mut wanted = sums(&matmul, &numbers);
            let mut args = numbers.map(|numbers| encode(&numbers, types[0])).to_vec();
            if matmul.scale {
                args.push(encode(&[0.25], DType::F32));
                wanted.iter_mut().for_each(|sum| *sum *= 0.25);
            }
            for count in [matmul.bias.then_some(shape[2]), matmul.addend.then_some(wanted.len())].into_iter().flatten()
            {
                let terms = random.numbers(count, types[1]);
                wanted.iter_mut().zip(terms.iter().cycle()).for_each(|(sum, term)| *sum += term);
                args.push(encode(&terms, types[1]));
            }
            let wanted = encode(&wanted, types[1]);
            assert!(products(&matmul, &args).iter().all(|found| *found == wanted), "{matmul:?}");
        }
    }
}

#[test]
fn sums_of_integers_wrap() {
    let matmul = matmul([DType::I8, DType::I32], [1, 2, 3, 300_001], [false, true], 0);
    check_exactly(&matmul, matmul.factors.map(|factor| vec![-128.0; factor.elements]));
}

#[test]
fn subnormal_factors_and_products_are_kept() {
    for powers in [[-130, 20], [20, -130], [-66, -66], [-56, -56]] {
        let (matmul, mut random) = (matmul([DType::BF16, DType::F32], [1, 30, 40, 50], [false; 2], 0), Random(2));
        let numbers = [0, 1].map(|side| random.numbers(matmul.factors[side].elements, DType::BF16));
        check_exactly(&matmul, [0, 1].map(|side| numbers[side].iter().map(|x| x * 2f64.powi(powers[side])).collect()));
    }
}

#[test]
fn every_code_of_a_narrow_float_is_decoded() {
    let wide = |code: u16| f16::from_bits(code).to_f64();
    let formats: [(_, usize, &dyn Fn(_) -> _); 3] = [
        (DType::F16, 1 << 16, &wide),
        (DType::F8E5M2, 256, &|code: u16| wide(code << 8)),
        (DType::F8E4M3Fn, 256, &|code: u16| e4m3(code as u8)),
    ];
    for (dtype, count, value) in formats {
        let codes = (0..count).flat_map(|code| code.to_le_bytes().into_iter().take(dtype.bytes())).collect();
        let matmul = matmul([dtype, DType::F32], [1, 1, count, 1], [false; 2], 0);
        for found in products(&matmul, &[encode(&[1.0], dtype), codes]) {
            for (code, bytes) in found.as_chunks().0.iter().enumerate() {
                let (found, wanted) = (f64::from(f32::from_le_bytes(*bytes)), value(code as u16));
                assert!(found == wanted || found.is_nan() && wanted.is_nan(), "{dtype} {code:#x}: {found}");
            }
        }
    }
}

#[test]
fn sums_are_rounded_to_nearest_even() {
    for (dtype, factor) in [DType::F16, DType::BF16].into_iter().flat_map(|dtype| [0.375, 1.5, 0.5].map(|x| (dtype, x)))
    {
        let value =
            |code| if dtype == DType::F16 { f16::from_bits(code).to_f64() } else { bf16::from_bits(code).to_f64() };
        let numbers = Vec::from_iter((0..=u16::MAX).map(value).filter(|x| (x * factor).abs() > 0.0));
        check_exactly(&matmul([dtype; 2], [1, 1, numbers.len(), 1], [false; 2], 0), [vec![factor], numbers]);
    }
}

#[test]
fn gelu_is_within_a_rounding_of_every_16_bit_number() {
    for dtype in [DType::F16, DType::BF16] {
        let value =
            |code| if dtype == DType::F16 { f16::from_bits(code).to_f64() } else { bf16::from_bits(code).to_f64() };
        let matmul = Matmul { gelu: true, ..matmul([dtype; 2], [1, 1, 1 << 16, 1], [false; 2], 0) };
        for found in products(&matmul, &[encode(&[1.0], dtype), (0..=u16::MAX).flat_map(u16::to_le_bytes).collect()]) {
            for (code, bytes) in (0..=u16::MAX).zip(found.as_chunks().0) {
                let (x, code) = (value(code), u16::from_le_bytes(*bytes));
                let (found, wanted) = (value(code), frit_types::gelu(x)[0]);
                // The reference loses `1 + tanh` to cancellation.
                let bound = 0.51 * (value(code ^ 1) - found).abs() + 1e-15 * x.abs();
                let is_near = found == wanted || (found - wanted).abs() <= bound;
                assert!(is_near || found.is_nan() && wanted.is_nan(), "{dtype} {x}: {found} for {wanted}");
            }
        }
    }
}

#[test]
fn long_sums_stay_accurate() {
    let (matmul, mut random) = (matmul([DType::F32; 2], [1, 2, 3, 1 << 21], [false, true], 0), Random(3));
    let numbers =
        matmul.factors.map(|factor| Vec::from_iter((0..factor.elements).map(|_| random.below(1 << 20) as f64)));
    let wanted = sums(&matmul, &numbers);
    for found in products(&matmul, &numbers.map(|numbers| encode(&numbers, DType::F32))) {
        for (bytes, wanted) in found.as_chunks().0.iter().zip(&wanted) {
            assert!((f64::from(f32::from_le_bytes(*bytes)) / wanted - 1.0).abs() < 4e-7);
        }
    }
}

/// Each product of the definition goes to the array that is wanted.
fn convolved(problem: &Convolution, mut arrays: [Vec<f64>; 3]) -> Vec<f64> {
    let &Convolution { wanted, images, groups, inputs, outputs, ref axes, .. } = problem;
    arrays[wanted as usize].fill(0.0);
    let (mut pixel, mut tap) = (vec![0; axes.len()], vec![0; axes.len()]);
    let [pixels, taps] = [Role::Output, Role::Filter].map(|role| problem.places(role));
    for n in 0..images * pixels * taps {
        let place = axes.iter().zip(pixel.iter().zip(&tap)).try_fold(n / taps / pixels, |place, (axis, (i, k))| {
            let at = usize::try_from((i * axis.stride + k * axis.dilation) as i64 - axis.low).ok()?;
            (at < axis.input).then_some(place * axis.input + at)
        });
        for (place, channel) in
            place.into_iter().flat_map(|place| (0..groups * outputs * inputs).map(move |c| (place, c)))
        {
            let (output, input) = (channel / inputs, channel % inputs);
            let at = [
                (place * groups + output / outputs) * inputs + input,
                match problem.outputs_last {
                    true => (n % taps * inputs + input) * groups * outputs + output,
                    false => (output * taps + n % taps) * inputs + input,
                },
                n / taps * groups * outputs + output,
            ];
            arrays[wanted as usize][at[wanted as usize]] +=
                problem.given().map(|role| arrays[role as usize][at[role as usize]]).product::<f64>();
        }
        if advance(&mut tap, axes.iter().map(|axis| axis.filter)) {
            advance(&mut pixel, axes.iter().map(|axis| axis.output));
        }
    }
    std::mem::take(&mut arrays[wanted as usize])
}

#[test]
fn convolutions_and_their_gradients_are_exact() {
    let mut random = Random(4);
    for _ in 0..300 {
        let (rank, [operands, result]) = (1 + random.below(3), random.pick(&TYPES[..6]));
        let axis = |_| {
            let [input, output] = [(); 2].map(|()| 1 + random.below([300, 14, 5][rank - 1]));
            let (filter, stride, dilation) =
                (1 + random.below(4), random.pick(&[1, 1, 2, 3, 4]), random.pick(&[1, 1, 2, 3]));
            Axis { input, filter, output, stride, dilation, low: random.below(6) as i64 - 2 }
        };
        let (axes, arithmetic) = ((0..rank).map(axis).collect(), Arithmetic { operands, result, tf32: false });
        let [images, groups] = [(); 2].map(|()| random.pick(&[1, 1, 2, 5]));
        let [inputs, outputs] = [(); 2].map(|()| random.pick(&[1, 3, 8, 17, 70]));
        let problem = Convolution {
            wanted: random.pick(Role::ALL),
            arithmetic,
            images,
            groups,
            inputs,
            outputs,
            axes,
            outputs_last: random.below(2) == 0,
        };
        let arrays = [0, 1, 2].map(|at| random.numbers(problem.shape(Role::ALL[at]).iter().product(), operands));
        let args = Vec::from_iter(problem.given().map(|role| encode(&arrays[role as usize], operands)));
        let wanted = encode(&convolved(&problem, arrays), result);
        let found = results(&args, wanted.len(), |machine, args, result| {
            machine.convolve(&problem, [args[0], args[1]], result)
        });
        assert!(found.iter().all(|found| *found == wanted), "{problem:?}");
    }
}
