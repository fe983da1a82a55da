//! The calling thread's floating-point mode changes nothing, and is not changed.
#![cfg(target_arch = "x86_64")]
#![allow(unsafe_code)]

use std::arch::asm;
use std::hint::black_box;

use frit::{Array, Number};

#[test]
fn a_thread_that_flushes_and_rounds_toward_zero_gets_the_usual_bits() {
    let results = || {
        let x = Array::from([1e-30f32, 1.0]);
        let arrays = [&x * 1e-10f32 / 3.0f32, frit::jit(|x: Array<f32>| x * 1e-40f32).call(x).unwrap()];
        let constants = [1e-40, 0.1].map(|number| f32::from_f64(black_box(number)));
        Vec::from_iter(arrays.iter().flat_map(|array| array.to_vec().unwrap()).chain(constants).map(f32::to_bits))
    };
    let in_another_mode = || {
        let (mode, mut after) = (0xffc0u32, 0u32);
        // SAFETY: The thread is this test's own, and its code outside Frit only moves floats.
        unsafe { asm!("ldmxcsr [{}]", in(reg) &mode) };
        let bits = results();
        // SAFETY: The instruction writes four bytes to a local.
        unsafe { asm!("stmxcsr [{}]", in(reg) &mut after) };
        assert_eq!(after & !0x3f, mode);
        bits
    };
    let bits = std::thread::scope(|scope| scope.spawn(in_another_mode).join().unwrap());
    assert_eq!(bits, results());
    assert_eq!(bits[0], (1e-30f32 * 1e-10 / 3.0).to_bits());
}
