//! What the operations compute.

use frit::{Array, bf16, concatenate, f16, stack, window};

use crate::{assert_close, assert_is};

fn table(shape: &[usize]) -> Array<i32> {
    Array::from_slice(&Vec::from_iter(0..shape.iter().product::<usize>() as i32), shape)
}

#[test]
fn float_functions_match_rusts() {
    let (a, b) = ([0.3, 2.5, 7.25f64], [1.5, -0.75, 2.0]);
    macro_rules! check {
        ($($unary:ident)*; $($binary:ident)*) => {
            $(assert_close(stringify!($unary), &Array::from(a).$unary().to_vec().unwrap(), &a.map(f64::$unary), 1e-14);)*
            $(let wanted = [0, 1, 2].map(|k| a[k].$binary(b[k]));
            assert_close(stringify!($binary), &Array::from(a).$binary(b).to_vec().unwrap(), &wanted, 1e-14);)*
        };
    }
    check!(abs floor ceil round sqrt cbrt exp exp2 exp_m1 ln log2 ln_1p sin cos tan tanh; powf atan2);
    assert_close("powi", &Array::from(a).powi(-13).to_vec().unwrap(), &a.map(|x| x.powi(-13)), 1e-14);
}

#[test]
fn integers_wrap_and_casts_saturate() {
    let mut bytes = Array::from([250u8, 3]);
    bytes += 10;
    assert_is(bytes, &[2], &[4, 13]);
    assert_is(stack(&[Array::from(-7) / 2, Array::from(-7) % 2, Array::from(-7) >> 1]), &[3], &[-3, -1, -4]);
    assert_is(Array::from(u32::MAX) >> 31, &[], &[1]);
    assert_is(Array::from([-1.5f32, 300.0, f32::NAN, 2.9]).cast::<u8>(), &[4], &[0, 255, 0, 2]);
}

#[test]
fn reductions() {
    let x = table(&[2, 3]) - 9;
    assert_is(x.sum_axis(0), &[3], &[-15, -13, -11]);
    assert_is(x.max_axis(1), &[2], &[-7, -4]);
    assert_is(Array::from([u64::MAX]).min(), &[], &[u64::MAX]);
    assert_is(x.cumsum(1), &[2, 3], &[-9, -17, -24, -6, -11, -15]);
    assert_is(x.gt(-7).all_axis(1), &[2], &[false, true]);
    assert_is(x.eq(-8).any_axis(0), &[3], &[false, true, false]);
    assert_is(x.cast::<f32>().mean_axis(1), &[2], &[-8.0, -5.0]);
    assert_is(Array::from([1, 5, 5, 0]).argmax(0), &[], &[1]);
    assert_is(Array::from([1.0, f32::NAN, 0.0]).argmin(0), &[], &[1]);
    assert_is(Array::full(&[4096], bf16::ONE).sum(), &[], &[bf16::from_f32(4096.0)]);
    assert_is(Array::full(&[4096], f16::MAX).mean(), &[], &[f16::MAX]);
}

#[test]
fn shapes() {
    assert_is(table(&[1, 2, 3]).transpose(&[2, 0, 1]), &[3, 1, 2], &[0, 3, 1, 4, 2, 5]);
    assert_is(table(&[2, 2]).flip(0), &[2, 2], &[2, 3, 0, 1]);
    assert_is(concatenate(&[table(&[2, 1]), table(&[2, 2])], 1), &[2, 3], &[0, 0, 1, 1, 2, 3]);
}

#[test]
fn arrays_may_be_empty() {
    let none = Array::<f32>::from_slice(&[], &[0, 3]);
    assert_is(none.exp() + [1.0, 2.0, 3.0], &[0, 3], &[]);
    assert_is(none.t().matmul(&none).sum_axis(0), &[3], &[0.0; 3]);
    assert_is(table(&[3]).at(table(&[0])), &[0], &[]);
    assert_is(table(&[3]).set(1..1, 9), &[3], &[0, 1, 2]);
    assert_is(frit::vmap(|row: Array<f32>| row.max())(none.clone()), &[0], &[]);
    let slopes = frit::grad(|x: Array<f32>| frit::scan(x, none.clone(), |s, row| (s * row, ())).0.sum());
    assert_is(slopes([2.0; 3].into()), &[3], &[1.0; 3]);
}

#[test]
fn indices_are_clamped_in_reads_and_skipped_in_updates() {
    let (x, wild) = (table(&[4]), Array::from([-1i64, 2, 1 << 32, 2]));
    assert_is(x.at(&wild), &[4], &[0, 2, 3, 2]);
    assert_is(x.at(Array::from(u64::MAX)), &[], &[3]);
    assert_is(x.at(window(&Array::from(3), 2)), &[2], &[2, 3]);
    assert_is(x.set(&wild, [10, 20, 30, 40]), &[4], &[0, 1, 40, 3]);
    assert_is(x.add_at(&wild, [10, 20, 30, 40]), &[4], &[0, 1, 62, 3]);
    assert_is(x.set(window(&Array::from(3), 2), 9), &[4], &[0, 1, 2, 3]);
    assert_is(x.add_at(.., 1), &[4], &[1, 2, 3, 4]);
}

#[test]
fn the_axes_of_index_arrays_stand_where_the_first_does() {
    let (x, rows, columns) = (table(&[2, 3, 2]), Array::from_slice(&[2, 0], &[2, 1]), Array::from([1, 0]));
    assert_is(x.at((1.., &rows, &columns)), &[1, 2, 2], &[11, 10, 7, 6]);
    assert_is(x.at((&columns, 1)), &[2, 2], &[8, 9, 2, 3]);
    assert_is(x.set((.., &columns, 0), table(&[2, 2]) + 20), &[2, 3, 2], &[21, 1, 20, 3, 4, 5, 23, 7, 22, 9, 10, 11]);
}

#[test]
fn products_broadcast_their_batches() {
    assert_is(table(&[2, 3]).matmul(table(&[3, 2])), &[2, 2], &[10, 13, 28, 40]);
    assert_is(table(&[2]).matmul(table(&[2, 2, 2])), &[2, 2], &[2, 3, 6, 7]);
    assert_is(table(&[2, 1, 1, 2]).matmul(table(&[3, 2, 1])), &[2, 3, 1, 1], &[1, 3, 5, 3, 13, 23]);
    let halves = Array::full(&[2, 3], f16::from_f32(256.0));
    assert_is(halves.matmul_fast(halves.t()), &[2, 2], &[196608.0; 4]);
}

#[test]
fn solves_undo_products() {
    let a = Array::from_slice(&[0.0, 2.0, 1.0, 1.0, 0.0, 3.0, 4.0, 1.0, 0.0], &[3, 3]);
    let x = table(&[2, 3, 2]).cast::<f64>();
    assert_close("solve", &a.solve(a.matmul(&x)).to_vec().unwrap(), &x.to_vec().unwrap(), 1e-14);
    let a = Array::from_slice(&[2.0, 6.0, 1.0, 4.0], &[2, 2]);
    assert_is(a.solve_lower([2.0, 9.0]), &[2], &[1.0, 2.0]);
    assert_is(a.solve_upper([14.0, 8.0]), &[2], &[1.0, 2.0]);
    assert_is(a.cast::<f16>().solve([14.0, 9.0].map(f16::from_f32)).cast(), &[2], &[1.0, 2.0]);
    assert_is(Array::full(&[1, 1], bf16::from_f32(9.0)).cholesky().cast(), &[1, 1], &[3.0]);
    assert!(a.cholesky().to_vec().unwrap().into_iter().any(f64::is_nan));
}
