//! Microkernels for any processor, which the compiler vectorises.

use std::array::from_fn;

use bytemuck::Pod;
use frit_simd::Registers;

use super::{Arithmetic, Job};

/// Elsewhere a fused multiply-add may be a call.
const FUSES: bool = cfg!(target_arch = "aarch64");

pub fn f32(job: Job) {
    by_lanes::<f32, 16>(job, |sum, x, y| if FUSES { x.mul_add(y, sum) } else { sum + x * y }, |x, y| x + y);
}

pub fn f64(job: Job) {
    by_lanes::<f64, 8>(job, |sum, x, y| if FUSES { x.mul_add(y, sum) } else { sum + x * y }, |x, y| x + y);
}

pub fn i32(job: Job) {
    by_lanes::<i32, 16>(job, |sum, x, y| sum.wrapping_add(x.wrapping_mul(y)), i32::wrapping_add);
}

#[inline(always)]
fn by_lanes<W: Pod, const N: usize>(job: Job, step: impl Fn(W, W, W) -> W, add: impl Fn(W, W) -> W)
where
    [W; N]: Registers,
{
    let step = |sums: [W; N], x: [W; N], y: [W; N]| from_fn(|i| step(sums[i], x[i], y[i]));
    let add = |x: [W; N], y: [W; N], _| from_fn(|i| add(x[i], y[i]));
    Arithmetic { splat: |x| [x; N], step, add, bias: None }.by_halves(job);
}
