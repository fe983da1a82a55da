//! Products and convolutions of real numbers. They are methods so that they are compiled here, for two types.

use std::ops::AddAssign;

use crate::convolution::{self, Geometry};
use crate::matmuls::{self, Matrices};
use crate::threads::Threads;

/// Each function adds its result to `sums`, which is dense and row-major.
pub trait Real: Copy + AddAssign {
    fn add_matmuls(sums: &mut [Self], left: Matrices<Self>, right: Matrices<Self>, threads: Threads);

    fn add_convolution(sums: &mut [Self], geometry: &Geometry, input: &[Self], filter: &[Self], threads: Threads);

    fn add_input_gradient(sums: &mut [Self], geometry: &Geometry, filter: &[Self], output: &[Self], threads: Threads);

    fn add_filter_gradient(sums: &mut [Self], geometry: &Geometry, input: &[Self], output: &[Self], threads: Threads);
}

macro_rules! reals {
    ($($ty:ty),*) => {$(
        impl Real for $ty {
            fn add_matmuls(sums: &mut [Self], left: Matrices<Self>, right: Matrices<Self>, threads: Threads) {
                matmuls::add_matmuls(sums, left, right, threads);
            }

            fn add_convolution(sums: &mut [Self], geometry: &Geometry, x: &[Self], w: &[Self], threads: Threads) {
                convolution::add_output(sums, geometry, x, w, threads);
            }

            fn add_input_gradient(sums: &mut [Self], geometry: &Geometry, w: &[Self], y: &[Self], threads: Threads) {
                convolution::add_input(sums, geometry, w, y, threads);
            }

            fn add_filter_gradient(sums: &mut [Self], geometry: &Geometry, x: &[Self], y: &[Self], threads: Threads) {
                convolution::add_filter(sums, geometry, x, y, threads);
            }
        }
    )*};
}

reals!(f32, f64);
