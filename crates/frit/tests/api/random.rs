//! The expected numbers are those of jax 0.11.2 on XLA:CPU, for `fold_in(split(key((7 << 32) + 5), 3)[2], 9)`.

use frit::{Float, Key, bf16, f16, vmap};

use crate::{assert_close, assert_is};

fn key() -> Key {
    let [_, _, key] = Key::new((7 << 32) + 5).split();
    key.fold_in(9)
}

#[test]
fn integers_are_jaxs() {
    assert_is(key().bits::<u8>(&[2, 2]), &[2, 2], &[246, 85, 58, 183]);
    assert_is(key().bits::<u32>(&[2, 2]), &[2, 2], &[501635318, 3538965845, 3412731706, 328045751]);
    assert_is(key().bits::<u64>(&[2]), &[2], &[2631634636268316980, 14934969278723784251]);
    assert_is(key().integers(&[4], -5..1000), &[4], &[578, 792, 288, 297]);
    assert_is(key().integers(&[4], -5..1000003), &[4], &[167622, 612777, 233646, 395334]);
}

#[test]
fn floats_are_jaxs() {
    fn check<T: Float>(uniform: [f64; 2], normal: [f64; 2], rounding: f64) {
        assert_is(key().uniform::<T>(&[2]).cast(), &[2], &uniform);
        assert_close("normal", &key().normal::<T>(&[2]).cast().to_vec().unwrap(), &normal, rounding);
    }
    check::<bf16>([0.9609375, 0.328125], [1.7890625, -0.439453125], 4e-3);
    check::<f16>([0.3466796875, 0.3330078125], [-0.3935546875, -0.430908203125], 5e-4);
    check::<f32>([0.11679601669311523, 0.8239796161651611], [-1.1911566257476807, 0.9306382536888123], 2e-7);
    check::<f64>([0.14266119949151035, 0.8096263068998295], [-1.0684392965029623, 0.8765200411685093], 1e-15);
}

#[test]
fn the_tails_of_normals_are_jaxs() {
    let (single, double) = (key().normal::<f32>(&[20000]), key().normal::<f64>(&[20000]));
    assert_close("f32", &single.at(14187).cast().to_vec().unwrap(), &[3.921063184738159], 1e-5);
    assert_close("f64", &double.at(14947).to_vec().unwrap(), &[4.133410242421668], 1e-13);
}

#[test]
fn a_batch_of_keys_draws_as_each_would() {
    let each = key().split::<3>().map(|key| key.uniform::<f32>(&[2]).to_vec().unwrap());
    assert_is(vmap(|key: Key| key.uniform(&[2]))(key().split_many(3)), &[3, 2], &each.concat());
}
