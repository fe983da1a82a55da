//! Numbers side by side, with arithmetic on each.

#![allow(unsafe_code)]

use std::ops::{Add, Div, Mul, Sub};

use bytemuck::{Pod, Zeroable, cast_slice, cast_slice_mut};

#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Lanes<T, const N: usize>(pub [T; N]);

// SAFETY: It is an array of such numbers.
unsafe impl<T: Zeroable, const N: usize> Zeroable for Lanes<T, N> {}
// SAFETY: Likewise.
unsafe impl<T: Pod, const N: usize> Pod for Lanes<T, N> {}

impl<T: Copy, const N: usize> Lanes<T, N> {
    #[inline(always)]
    pub fn splat(x: T) -> Self {
        Self([x; N])
    }

    /// Changes each lane, given its number.
    #[inline(always)]
    pub fn each(mut self, change: impl Fn(usize, T) -> T) -> Self {
        for lane in 0..N {
            self.0[lane] = change(lane, self.0[lane]);
        }
        keep_loop();
        self
    }

    /// With the lanes before `first` from another. There are at most eight, of 4, 8 or 16 bytes.
    #[inline(always)]
    pub fn from_lane(mut self, first: usize, before: Self) -> Self
    where
        T: Pod,
    {
        // The compiler would compare each lane's number in a way of its own, and then find no vector instruction.
        macro_rules! blend {
            ($word:ty) => {{
                static MASKS: [[$word; 16]; 2] = [[0; 16], [<$word>::MAX; 16]];
                let (words, others): (&mut [$word], &[$word]) = (cast_slice_mut(&mut self.0), cast_slice(&before.0));
                let masks = &MASKS.as_flattened()[16 - first * (words.len() / N)..][..words.len()];
                for at in 0..words.len() {
                    words[at] = words[at] & masks[at] | others[at] & !masks[at];
                }
            }};
        }
        if align_of::<T>() == 4 {
            blend!(u32)
        } else {
            blend!(u64)
        }
        self
    }

    /// Combines the lanes in pairs. Their number is a power of two.
    #[inline(always)]
    pub fn reduce(self, combine: impl Fn(T, T) -> T) -> T {
        // Otherwise the compiler narrows the loop that made them, to suit the steps below.
        let (mut lanes, mut half) = (std::hint::black_box(self).0, N / 2);
        while half > 0 {
            for lane in 0..half {
                lanes[lane] = combine(lanes[lane], lanes[lane + half]);
            }
            half /= 2;
        }
        lanes[0]
    }
}

/// Keeps the compiler from vectorising the loop around it once more, across its iterations and with gathers.
#[inline(always)]
fn keep_loop() {
    #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
    // SAFETY: There is no instruction.
    unsafe {
        std::arch::asm!("", options(nomem, nostack, preserves_flags));
    }
}

macro_rules! operators {
    ($($name:ident $method:ident),*) => {$(
        impl<T: Copy + $name<Output = T>, const N: usize> $name for Lanes<T, N> {
            type Output = Self;

            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                self.each(|lane, x| x.$method(other.0[lane]))
            }
        }
    )*};
}

operators!(Add add, Sub sub, Mul mul, Div div);
