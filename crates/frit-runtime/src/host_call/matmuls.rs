//! Matmuls and convolutions. Narrower floats go by way of `f32`, and integers by way of `f64`, which holds their sums.

use std::borrow::Cow;

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use frit_library::{Axis, Geometry, Matrices, Real, Threads};
use frit_types::{Convolution, DType, Matmul, MatmulOperand, MatmulSizes, Role};
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

/// A type in which sums are carried.
trait Sum: Real + Pod + Into<f64> {
    fn of(x: f64) -> Self;

    fn read(bytes: &[u8], dtype: DType) -> Cow<'_, [Self]>;

    fn write(bytes: &mut [u8], dtype: DType, compute: impl FnOnce(&mut [Self]));
}

impl Sum for f64 {
    fn of(x: f64) -> Self {
        x
    }

    fn read(bytes: &[u8], dtype: DType) -> Cow<'_, [Self]> {
        match dtype {
            DType::I8 => cast_slice::<_, i8>(bytes).iter().map(|&x| Self::from(x)).collect(),
            _ => cast_slice(bytes).into(),
        }
    }

    fn write(bytes: &mut [u8], dtype: DType, compute: impl FnOnce(&mut [Self])) {
        if dtype == DType::F64 {
            return compute(cast_slice_mut(bytes));
        }
        let mut wide = vec![0.0; bytes.len() / dtype.bytes()];
        compute(&mut wide);
        cast_slice_mut::<_, i32>(bytes).iter_mut().zip(wide).for_each(|(to, sum)| *to = sum as i64 as i32);
    }
}

impl Sum for f32 {
    fn of(x: f64) -> Self {
        x as Self
    }

    fn read(bytes: &[u8], dtype: DType) -> Cow<'_, [Self]> {
        match dtype {
            DType::F16 => cast_slice::<_, f16>(bytes).to_f32_vec().into(),
            DType::F8E5M2 => bytes.iter().map(|&code| f16::from_bits(u16::from(code) << 8).to_f32()).collect(),
            DType::F8E4M3Fn => bytes.iter().copied().map(from_e4m3).collect(),
            DType::BF16 => cast_slice::<_, u16>(bytes).iter().map(|&x| Self::from_bits(u32::from(x) << 16)).collect(),
            _ => cast_slice(bytes).into(),
        }
    }

    fn write(bytes: &mut [u8], dtype: DType, compute: impl FnOnce(&mut [Self])) {
        if dtype == DType::F32 {
            return compute(cast_slice_mut(bytes));
        }
        let mut wide = vec![0.0; bytes.len() / dtype.bytes()];
        compute(&mut wide);
        match dtype {
            DType::F16 => cast_slice_mut::<_, f16>(bytes).convert_from_f32_slice(&wide),
            _ => cast_slice_mut::<_, bf16>(bytes).convert_from_f32_slice(&wide),
        }
    }
}

/// Its exponent has one bit less than that of an `f16`, and a bias that is less by 8.
fn from_e4m3(code: u8) -> f32 {
    let (sign, magnitude) = (u16::from(code & 0x80) << 8, u16::from(code & 0x7f));
    if magnitude == 0x7f { f32::NAN } else { f16::from_bits(sign | magnitude << 7).to_f32() * 256.0 }
}

pub fn multiply(matmul: &Matmul, args: &[&[u8]], result: &mut [u8], threads: Threads) {
    let is_wide = matches!(matmul.arithmetic.result, DType::F64 | DType::I32);
    let run = if is_wide { multiply_in::<f64> } else { multiply_in::<f32> };
    run(matmul, args, result, threads);
}

pub fn convolve(convolution: &Convolution, args: &[&[u8]], result: &mut [u8], threads: Threads) {
    let run = if convolution.arithmetic.result == DType::F64 { convolve_in::<f64> } else { convolve_in::<f32> };
    run(convolution, args, result, threads);
}

fn multiply_in<T: Sum>(matmul: &Matmul, args: &[&[u8]], result: &mut [u8], threads: Threads) {
    let &Matmul { arithmetic, sizes: MatmulSizes { columns, .. }, factors, gelu, .. } = matmul;
    let numbers = [0, 1].map(|side| {
        let size = arithmetic.operands.bytes();
        T::read(&args[side][factors[side].offset * size..][..matmul.span(side) * size], matmul.dtype(side))
    });
    let [left, right] = [0, 1].map(|side| {
        let (MatmulOperand { member_stride, line_stride, transposed, .. }, lines) = (factors[side], matmul.lines(side));
        Matrices { numbers: &numbers[side], lines, member_stride, line_stride, transposed }
    });
    T::write(result, arithmetic.result, |sums| {
        sums.fill(T::zeroed());
        T::add_matmuls(sums, left, right, threads);
        if matmul.scale {
            let scale = f64::from(f32::read(args[2], DType::F32)[0]);
            sums.iter_mut().for_each(|x| *x = T::of((*x).into() * scale));
        }
        for terms in &args[2 + usize::from(matmul.scale)..] {
            // A bias is one row, which repeats.
            let terms = T::read(terms, arithmetic.result);
            for (row, terms) in sums.chunks_exact_mut(columns).zip(terms.chunks_exact(columns).cycle()) {
                row.iter_mut().zip(terms).for_each(|(sum, &term)| *sum += term);
            }
        }
        if gelu {
            sums.iter_mut().for_each(|x| *x = T::of(frit_types::gelu((*x).into())[0]));
        }
    });
}

fn convolve_in<T: Sum>(convolution: &Convolution, args: &[&[u8]], result: &mut [u8], threads: Threads) {
    let &Convolution { wanted, arithmetic, images, groups, inputs, outputs, ref axes } = convolution;
    let axis = |&frit_types::Axis { input, filter, output, stride, dilation, low }| Axis {
        input,
        filter,
        output,
        stride,
        dilation,
        low,
    };
    let geometry = Geometry { images, groups, inputs, outputs, axes: axes.iter().map(axis).collect() };
    let [first, second] = [0, 1].map(|arg| T::read(args[arg], arithmetic.operands));
    let run = match wanted {
        Role::Input => T::add_input_gradient,
        Role::Filter => T::add_filter_gradient,
        Role::Output => T::add_convolution,
    };
    T::write(result, arithmetic.result, |sums| {
        sums.fill(T::zeroed());
        run(sums, &geometry, &first, &second, threads);
    });
}
