//! Aligned memory, and its way into registers.

#![allow(unsafe_code)]

use std::ops::{Deref, DerefMut};

use bytemuck::{Pod, Zeroable, cast_slice, cast_slice_mut};

pub const VECTOR_BYTES: usize = 64;

/// A cache line, which is one or more vector registers.
#[derive(Clone, Copy)]
#[repr(C, align(64))]
pub struct Vector([u8; VECTOR_BYTES]);

// SAFETY: It is nothing but bytes, and is as long as its alignment, so it has no padding.
unsafe impl Zeroable for Vector {}
// SAFETY: Likewise.
unsafe impl Pod for Vector {}

impl Vector {
    pub const ZERO: Self = Self([0; VECTOR_BYTES]);
}

/// Vectors within a plain allocation, which `malloc` makes several times faster than an aligned one.
pub struct Aligned {
    bytes: Vec<u8>,
    start: usize,
}

impl Aligned {
    pub fn zeros(count: usize) -> Self {
        let bytes = vec![0; (count + 1) * VECTOR_BYTES];
        Self { start: bytes.as_ptr().addr().wrapping_neg() % VECTOR_BYTES, bytes }
    }
}

impl Deref for Aligned {
    type Target = [Vector];

    #[inline(always)]
    fn deref(&self) -> &[Vector] {
        cast_slice(&self.bytes[self.start..][..self.bytes.len() - VECTOR_BYTES])
    }
}

impl DerefMut for Aligned {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut [Vector] {
        let length = self.bytes.len() - VECTOR_BYTES;
        cast_slice_mut(&mut self.bytes[self.start..][..length])
    }
}

/// At least so many vectors of a buffer that only grows. They hold whatever was left in them.
pub fn room(buffer: &mut Vec<Vector>, count: usize) -> &mut [Vector] {
    if buffer.len() < count {
        *buffer = vec![Vector::ZERO; count];
    }
    &mut buffer[..count]
}

/// Asks for a cache line, at any address.
#[inline(always)]
pub fn prefetch<T>(_address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: Every x86-64 processor has the instruction, and it reads nothing.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(_address.cast());
    }
}

/// The registers that hold a vector.
pub trait Registers: Copy {
    fn load(vector: Vector) -> Self;

    fn store(self) -> Vector;
}

macro_rules! registers {
    ($($ty:ty),*) => {$(
        impl Registers for $ty {
            #[inline(always)]
            fn load(vector: Vector) -> Self {
                // SAFETY: Both types have the same size, and take any bits.
                unsafe { std::mem::transmute(vector) }
            }

            #[inline(always)]
            fn store(self) -> Vector {
                // SAFETY: Likewise.
                unsafe { std::mem::transmute(self) }
            }
        }
    )*};
}

registers!([f32; 16], [f64; 8], [i32; 16]);

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::{__m256, __m256d, __m256i, __m512, __m512bh, __m512d, __m512i};

    use super::{Registers, Vector};

    registers!([__m256; 2], [__m256d; 2], [__m256i; 2], __m512, __m512bh, __m512d, __m512i);
}
