//! A vector of floats in registers, for arithmetic that is too long for the compiler to vectorise reliably.

#![allow(unsafe_code)]

use std::array::from_fn;
use std::ops::{Add, Div, Mul, Sub};

use bytemuck::Pod;

use crate::vector::{Registers, Vector};

/// A value shows that the processor has its instructions. So each is made from another, and the first by
/// [`with_floats`](crate::with_floats).
pub trait Floats<T>: Copy + Add<Output = Self> + Sub<Output = Self> + Mul<Output = Self> + Div<Output = Self> {
    /// As [`Instructions::vectorised`](crate::Instructions::vectorised). Anywhere else its methods are slow.
    fn vectorised<R>(self, code: impl FnOnce() -> R) -> R;

    fn load(self, vector: Vector) -> Self;

    fn store(self) -> Vector;

    fn splat(self, x: T) -> Self;

    /// `self + x y`, fused if the instructions can.
    fn plus_product(self, x: Self, y: Self) -> Self;

    fn minus_product(self, x: Self, y: Self) -> Self;

    fn sqrt(self) -> Self;

    fn if_less(self, bound: Self, then: Self, otherwise: Self) -> Self;

    /// The lanes of both in turn.
    fn interleave(self, other: Self) -> [Self; 2];

    /// The reverse of that.
    fn deinterleave(self, other: Self) -> [Self; 2];
}

/// A number, and its vectors under each set of instructions.
pub trait Float: Pod + Send + Sync {
    const LANES: usize = size_of::<Vector>() / size_of::<Self>();

    type Portable: Floats<Self>;
    type Avx2: Floats<Self>;
    type Avx512: Floats<Self>;

    fn zeros(instructions: crate::Instructions) -> Zeros<Self>;
}

pub enum Zeros<T: Float> {
    Portable(T::Portable),
    Avx2(T::Avx2),
    Avx512(T::Avx512),
}

/// Evaluates an expression with a vector of zeros, of the best [`Floats`] for a number.
#[macro_export]
macro_rules! with_floats {
    ($instructions:expr, $number:ty, |$zero:ident| $code:expr) => {
        match <$number as $crate::Float>::zeros($instructions) {
            $crate::Zeros::Portable($zero) => $code,
            $crate::Zeros::Avx2($zero) => $code,
            $crate::Zeros::Avx512($zero) => $code,
        }
    };
}

/// Each operation is an expression of the registers `x`, `y`, `z` and `w`, or of one number.
macro_rules! floats {
    ($name:ident, $number:ty, $registers:ty, $run:path, |$x:ident, $y:ident, $z:ident, $w:ident| {
        splat: $splat:expr, add: $add:expr, sub: $sub:expr, mul: $mul:expr, div: $div:expr, plus: $plus:expr,
        minus: $minus:expr, sqrt: $sqrt:expr, less: $less:expr, zip: $zip:expr, unzip: $unzip:expr,
    }) => {
        #[derive(Clone, Copy)]
        pub struct $name(pub(super) $registers);

        floats!(@operators $name, $x, $y, Add add $add, Sub sub $sub, Mul mul $mul, Div div $div);

        impl Floats<$number> for $name {
            #[inline(always)]
            fn vectorised<R>(self, code: impl FnOnce() -> R) -> R {
                floats!(@run $run(code))
            }

            #[inline(always)]
            fn load(self, vector: Vector) -> Self {
                Self(Registers::load(vector))
            }

            #[inline(always)]
            fn store(self) -> Vector {
                self.0.store()
            }

            #[inline(always)]
            fn splat(self, $x: $number) -> Self {
                Self(floats!(@run $splat))
            }

            #[inline(always)]
            fn plus_product(self, Self($x): Self, Self($y): Self) -> Self {
                let $z = self.0;
                Self(floats!(@run $plus))
            }

            #[inline(always)]
            fn minus_product(self, Self($x): Self, Self($y): Self) -> Self {
                let $z = self.0;
                Self(floats!(@run $minus))
            }

            #[inline(always)]
            fn sqrt(self) -> Self {
                let $x = self.0;
                Self(floats!(@run $sqrt))
            }

            #[inline(always)]
            fn if_less(self, Self($y): Self, Self($z): Self, Self($w): Self) -> Self {
                let $x = self.0;
                Self(floats!(@run $less))
            }

            #[inline(always)]
            fn interleave(self, Self($y): Self) -> [Self; 2] {
                let $x = self.0;
                let [first, second] = floats!(@run $zip);
                [Self(first), Self(second)]
            }

            #[inline(always)]
            fn deinterleave(self, Self($y): Self) -> [Self; 2] {
                let $x = self.0;
                let [first, second] = floats!(@run $unzip);
                [Self(first), Self(second)]
            }
        }
    };
    (@operators $name:ident, $x:ident, $y:ident, $($operator:ident $method:ident $code:expr),*) => {$(
        impl $operator for $name {
            type Output = Self;

            #[inline(always)]
            fn $method(self, Self($y): Self) -> Self {
                let $x = self.0;
                Self(floats!(@run $code))
            }
        }
    )*};
    (@run $code:expr) => {{
        #[allow(unused_unsafe)]
        // SAFETY: There is a value of the type, so the processor has its instructions.
        let result = unsafe { $code };
        result
    }};
}

mod portable {
    use super::*;

    fn run<R>(code: impl FnOnce() -> R) -> R {
        code()
    }

    macro_rules! portable {
        ($name:ident, $number:ty, $lanes:literal) => {
            floats!($name, $number, [$number; $lanes], run, |x, y, z, w| {
                splat: [x; $lanes],
                add: from_fn(|i| x[i] + y[i]),
                sub: from_fn(|i| x[i] - y[i]),
                mul: from_fn(|i| x[i] * y[i]),
                div: from_fn(|i| x[i] / y[i]),
                plus: from_fn(|i| z[i] + x[i] * y[i]),
                minus: from_fn(|i| z[i] - x[i] * y[i]),
                sqrt: from_fn(|i| x[i].sqrt()),
                less: from_fn(|i| if x[i] < y[i] { z[i] } else { w[i] }),
                zip: [0, $lanes / 2].map(|first| from_fn(|i| [x, y][i % 2][first + i / 2])),
                unzip: [0, 1].map(|first| from_fn(|i| [x, y].as_flattened()[2 * i + first])),
            });
        };
    }

    portable!(F32, f32, 16);
    portable!(F64, f64, 8);
}

#[cfg(target_arch = "x86_64")]
mod avx2 {
    use std::arch::x86_64::*;

    use super::*;
    use crate::instructions::with_avx2;

    macro_rules! both {
        ($operation:expr, $($x:ident),*) => { [$operation($($x[0]),*), $operation($($x[1]),*)] };
    }

    /// Unpacking stays within each half of a register, which `$halves` and `$quarters` make up for.
    macro_rules! avx2 {
        ($name:ident, $number:ty, $register:ty, $splat:ident $add:ident $sub:ident $mul:ident $div:ident $plus:ident
         $minus:ident $sqrt:ident $compare:ident $blend:ident $low:ident $high:ident $halves:ident, $even:expr,
         $odd:expr, $quarters:expr) => {
            floats!($name, $number, [$register; 2], with_avx2, |x, y, z, w| {
                splat: [$splat(x); 2],
                add: both!($add, x, y),
                sub: both!($sub, x, y),
                mul: both!($mul, x, y),
                div: both!($div, x, y),
                plus: both!($plus, x, y, z),
                minus: both!($minus, x, y, z),
                sqrt: both!($sqrt, x),
                less: {
                    let mask = both!($compare::<_CMP_LT_OQ>, x, y);
                    both!($blend, w, z, mask)
                },
                zip: {
                    let (low, high) = (both!($low, x, y), both!($high, x, y));
                    let (first, second) = (both!($halves::<0x20>, low, high), both!($halves::<0x31>, low, high));
                    [[first[0], second[0]], [first[1], second[1]]]
                },
                unzip: {
                    let (first, second) = ([x[0], y[0]], [x[1], y[1]]);
                    let (even, odd) = (both!($even, first, second), both!($odd, first, second));
                    [both!($quarters, even), both!($quarters, odd)]
                },
            });
        };
    }

    #[target_feature(enable = "avx2")]
    #[inline]
    fn exchange_middle_quarters(x: __m256) -> __m256 {
        _mm256_castpd_ps(_mm256_permute4x64_pd::<0xd8>(_mm256_castps_pd(x)))
    }

    avx2!(
        F32, f32, __m256, _mm256_set1_ps _mm256_add_ps _mm256_sub_ps _mm256_mul_ps _mm256_div_ps _mm256_fmadd_ps
        _mm256_fnmadd_ps _mm256_sqrt_ps _mm256_cmp_ps _mm256_blendv_ps _mm256_unpacklo_ps _mm256_unpackhi_ps
        _mm256_permute2f128_ps, _mm256_shuffle_ps::<0x88>, _mm256_shuffle_ps::<0xdd>, exchange_middle_quarters
    );
    avx2!(
        F64, f64, __m256d, _mm256_set1_pd _mm256_add_pd _mm256_sub_pd _mm256_mul_pd _mm256_div_pd _mm256_fmadd_pd
        _mm256_fnmadd_pd _mm256_sqrt_pd _mm256_cmp_pd _mm256_blendv_pd _mm256_unpacklo_pd _mm256_unpackhi_pd
        _mm256_permute2f128_pd, _mm256_unpacklo_pd, _mm256_unpackhi_pd, _mm256_permute4x64_pd::<0xd8>
    );
}

#[cfg(target_arch = "x86_64")]
mod avx512 {
    use std::arch::x86_64::*;

    use super::*;
    use crate::instructions::with_avx512;

    /// Takes each lane from where an expression of its number says, counting through both registers.
    macro_rules! permuted {
        ($permute:ident, $index:ty, $x:ident, $y:ident, |$i:ident, $lanes:ident| $origin:expr) => {{
            let origins = const {
                const N: usize = size_of::<Vector>() / size_of::<$index>();
                let (mut origins, mut $i, $lanes) = ([0; N], 0, N);
                while $i < $lanes {
                    origins[$i] = $origin as $index;
                    $i += 1;
                }
                origins
            };
            $permute($x, __m512i::load(bytemuck::cast(origins)), $y)
        }};
    }

    macro_rules! avx512 {
        ($name:ident, $number:ty, $index:ty, $register:ty, $splat:ident $add:ident $sub:ident $mul:ident $div:ident
         $plus:ident $minus:ident $sqrt:ident $compare:ident $blend:ident $permute:ident) => {
            floats!($name, $number, $register, with_avx512, |x, y, z, w| {
                splat: $splat(x),
                add: $add(x, y),
                sub: $sub(x, y),
                mul: $mul(x, y),
                div: $div(x, y),
                plus: $plus(x, y, z),
                minus: $minus(x, y, z),
                sqrt: $sqrt(x),
                less: $blend($compare::<_CMP_LT_OQ>(x, y), w, z),
                zip: [
                    permuted!($permute, $index, x, y, |i, n| i / 2 + i % 2 * n),
                    permuted!($permute, $index, x, y, |i, n| (n + i) / 2 + i % 2 * n),
                ],
                unzip: [
                    permuted!($permute, $index, x, y, |i, n| 2 * i),
                    permuted!($permute, $index, x, y, |i, n| 2 * i + 1),
                ],
            });
        };
    }

    avx512!(
        F32, f32, u32, __m512, _mm512_set1_ps _mm512_add_ps _mm512_sub_ps _mm512_mul_ps _mm512_div_ps _mm512_fmadd_ps
        _mm512_fnmadd_ps _mm512_sqrt_ps _mm512_cmp_ps_mask _mm512_mask_blend_ps _mm512_permutex2var_ps
    );
    avx512!(
        F64, f64, u64, __m512d, _mm512_set1_pd _mm512_add_pd _mm512_sub_pd _mm512_mul_pd _mm512_div_pd _mm512_fmadd_pd
        _mm512_fnmadd_pd _mm512_sqrt_pd _mm512_cmp_pd_mask _mm512_mask_blend_pd _mm512_permutex2var_pd
    );
}

#[cfg(not(target_arch = "x86_64"))]
use self::{portable as avx2, portable as avx512};

macro_rules! numbers {
    ($($number:ty, $name:ident;)*) => {$(
        impl Float for $number {
            type Portable = portable::$name;
            type Avx2 = avx2::$name;
            type Avx512 = avx512::$name;

            fn zeros(instructions: crate::Instructions) -> Zeros<Self> {
                if instructions.has(crate::Level::Avx512) {
                    Zeros::Avx512(avx512::$name(Registers::load(Vector::ZERO)))
                } else if instructions.has(crate::Level::Avx2) {
                    Zeros::Avx2(avx2::$name(Registers::load(Vector::ZERO)))
                } else {
                    Zeros::Portable(portable::$name(Registers::load(Vector::ZERO)))
                }
            }
        }
    )*};
}

numbers! {
    f32, F32;
    f64, F64;
}

#[cfg(test)]
mod tests {
    use bytemuck::{cast_slice, cast_slice_mut};

    use super::*;
    use crate::Instructions;

    fn check<T: Float + From<i8> + Into<f64>>(zero: impl Floats<T>) {
        let vector = |number: &dyn Fn(usize) -> usize| {
            let mut vector = [Vector::ZERO];
            cast_slice_mut(&mut vector).iter_mut().enumerate().for_each(|(i, x)| *x = T::from(number(i) as i8));
            zero.load(vector[0])
        };
        let [x, y, three] = [vector(&|i| 2 * i), vector(&|i| 2 * i + 1), zero.splat(3.into())];
        let ([low, high], n) = (x.interleave(y), T::LANES as f64);
        let [even, odd] = low.deinterleave(high);
        let cases: [(_, &dyn Fn(f64) -> f64); 9] = [
            (low, &|i| i),
            (high, &|i| n + i),
            (even, &|i| 2.0 * i),
            (odd, &|i| 2.0 * i + 1.0),
            ((y * y).sqrt() - x + three, &|_| 4.0),
            (x * y / y, &|i| 2.0 * i),
            (x.plus_product(y, three), &|i| 8.0 * i + 3.0),
            (x.minus_product(y, three), &|i| -4.0 * i - 3.0),
            (y.if_less(three, three, x), &|i| if i == 0.0 { 3.0 } else { 2.0 * i }),
        ];
        for (case, (found, wanted)) in cases.into_iter().enumerate() {
            let found = [found.store()];
            assert!((0..).zip(cast_slice::<_, T>(&found)).all(|(i, &x)| x.into() == wanted(i.into())), "case {case}");
        }
    }

    #[test]
    fn all_instructions_agree() {
        for instructions in Instructions::all() {
            with_floats!(instructions, f32, |zero| check(zero));
            with_floats!(instructions, f64, |zero| check(zero));
        }
    }
}
