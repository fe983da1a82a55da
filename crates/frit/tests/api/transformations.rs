//! What the property tests cannot see: trees, compiled programs, and derivatives that no difference matches.

use std::sync::atomic::{AtomicUsize, Ordering};

use frit::{Array, Tree, barrier, checkpoint, concatenate, grad, jacfwd, jacrev, jit, jvp, stack, vmap, while_loop};

use crate::assert_is;

#[test]
fn jit_traces_once_for_each_signature() {
    let traces = AtomicUsize::new(0);
    let total = jit(|xs: Vec<Array<i32>>| {
        traces.fetch_add(1, Ordering::Relaxed);
        concatenate(&xs, 0).sum()
    });
    let call = |xs: &[&[i32]]| {
        let sum = total.call(xs.iter().map(|&x| x.into()).collect()).unwrap();
        (sum.to_scalar().unwrap(), traces.load(Ordering::Relaxed))
    };
    assert_eq!([call(&[&[1, 2]]), call(&[&[3, 4]]), call(&[&[5]])], [(3, 1), (7, 1), (5, 2)]);
    assert_eq!([call(&[&[1], &[1]]), call(&[&[6]])], [(2, 3), (6, 3)]);
    std::thread::scope(|scope| (0..4).for_each(|k| drop(scope.spawn(move || assert_eq!(call(&[&[k]]), (k, 3))))));
}

#[test]
fn an_update_leaves_a_clone_alone() {
    let (x, clear) = (Array::from([1, 2, 3]), jit(|x: Array<i32>| x.set(Array::from(1), 0)));
    assert_is(clear.call(x.clone()).unwrap(), &[3], &[1, 0, 3]);
    assert_is(x, &[3], &[1, 2, 3]);
}

#[test]
fn structs_nest_and_integers_get_no_gradient() {
    #[derive(Clone, Tree)]
    struct Term<T: frit::Float>(Array<T>, Array<i32>, Vec<Term<T>>);

    fn total(Term(x, times, rest): Term<f32>) -> Array<f32> {
        rest.into_iter().fold(x.powi(2) * times.cast::<f32>(), |sum, term| sum + total(term))
    }
    let inner = jit(total);
    let term = Term(3.0.into(), 2.into(), vec![Term(5.0.into(), 7.into(), vec![])]);
    let Term(first, times, mut rest) = jit(grad(|term| inner.call(term).unwrap())).call(term).unwrap();
    assert_is(stack(&[first, rest.remove(0).0]), &[2], &[12.0, 70.0]);
    assert_is(times, &[], &[0]);
}

#[test]
fn jacobians_have_the_results_axes_first() {
    let f = |x: Array<f64>| x.t().at(1..) * 2.0;
    let (x, wanted) = (Array::zeros(&[1, 3]), [0.0, 2.0, 0.0, 0.0, 0.0, 2.0]);
    assert_is(jacfwd(f)(x.clone()), &[2, 1, 1, 3], &wanted);
    assert_is(jacrev(f)(x), &[2, 1, 1, 3], &wanted);
}

#[test]
fn derivatives_cross_casts_and_stop_where_told() {
    let x = Array::from([2.0, 3.0]);
    assert_is(grad(|x: Array<f64>| x.cast::<f32>().powi(2).sum())(x.clone()), &[2], &[4.0, 6.0]);
    assert_is(grad(|x: Array<f64>| (x.stop_gradient() * x).sum())(x.clone()), &[2], &[2.0, 3.0]);
    assert_is(jvp(|x: Array<f64>| x.stop_gradient(), x.clone(), x.clone()).1, &[2], &[0.0, 0.0]);
    let square = |x: Array<frit::f16>| x.matmul_fast(&x);
    assert_is(grad(square)(x.cast()).cast(), &[2], &[4.0, 6.0]);
}

#[test]
fn ties_share_a_derivative_and_zero_has_powers() {
    assert_is(grad(|x: Array<f32>| x.max())([1.0, 0.0, 1.0].into()), &[3], &[0.5, 0.0, 0.5]);
    assert_is(grad(|x: Array<f32>| x.maximum(0.0))(0.0.into()), &[], &[0.5]);
    let (base, power) =
        grad(|(a, b): (Array<f32>, Array<f32>)| a.powf(b).sum())(([0.0; 3].into(), [0.0, 1.0, 2.0].into()));
    assert_is(stack(&[base, power]), &[2, 3], &[0.0, 1.0, 0.0, 0.0, 0.0, 0.0]);
}

#[test]
fn reverse_mode_passes_a_while_loop_that_no_derivative_needs() {
    let doubling = |x: Array<f32>| while_loop(x, |x| x.lt(10.0), |x| x * 2.0);
    assert_is(grad(|x: Array<f32>| doubling(x.stop_gradient()) * x)(3.0.into()), &[], &[12.0]);
}

#[test]
fn a_barrier_stops_fusion_and_a_checkpoint_computes_again() {
    let x = Array::<f32>::zeros(&[1000]);
    let launches = |f: fn(Array<f32>) -> Array<f32>| jit(f).explain(&x).unwrap().launches().unwrap();
    assert_eq!([launches(|x| x.sin().exp()), launches(|x| barrier(x.sin()).exp())], [1, 2]);

    let (line, inner) = (format!("transformations.rs:{}", line!()), |x: Array<f32>| x.exp());
    let outer = |x: Array<f32>| inner(x).sin();
    let uses = |f: &(dyn Fn(Array<f32>) -> Array<f32> + Sync)| {
        let explanation = jit(grad(|x| f(x).sin().sum())).explain(&x).unwrap();
        explanation.kernels().iter().filter(|kernel| kernel.source().iter().any(|at| at.ends_with(&line))).count()
    };
    assert_eq!([uses(&outer), uses(&checkpoint(outer))], [1, 2]);
}

/// Writes a transposed block into an identity and applies that, beside a second small result.
fn place(v: Array<f32>, shear: f32) -> (Array<f32>, Array<f32>) {
    let ([a, b, c], zero, one) = ([0, 1, 2].map(|k| v.at(k)), Array::from(0.0), Array::from(1.0));
    let matrix = |rows: [[&Array<f32>; 3]; 3]| stack(&rows.map(|row| stack(&row.map(Array::clone))));
    let [above, below] = [&c, &b].map(|element| if shear == 0.0 { &zero } else { element });
    let marker = matrix([[&a, &zero, &zero], [&zero, &one, &zero], [&zero, &zero, &a]]);
    let block = matrix([[&a, above, &zero], [&zero, &b, &zero], [below, &zero, &c]]);
    (Array::eye(4).set((..3, ..3), block.t()).matmul(concatenate(&[v, [1.0].into()], 0)), marker)
}

#[test]
fn a_transposed_update_is_right_under_one_and_two_levels_of_vmap() {
    let batches: [&[usize]; 11] = [&[1], &[3], &[4], &[5], &[16], &[129], &[4, 5], &[5, 5], &[5, 4], &[3, 1], &[7, 33]];
    let mut rng = fastrand::Rng::with_seed(0);
    for (batch, shear) in batches.into_iter().flat_map(|batch| [(batch, 0.0), (batch, 1.0)]) {
        let points = (0..batch.iter().product()).map(|_| [(); 3].map(|()| f32::from(rng.i8(-64..=64)) / 16.0));
        let points: Vec<[f32; 3]> = points.collect();
        let (once, v) = (vmap(|v| place(v, shear)), Array::from_slice(&points.concat(), &[batch, &[3]].concat()));
        let (moved, marker) = if batch.len() == 1 { jit(&once) } else { jit(vmap(&once)) }.call(v).unwrap();
        let wanted = points.iter().flat_map(|&[a, b, c]| [a * a + shear * b * c, b * b + shear * c * a, c * c, 1.0]);
        assert_is(moved, &[batch, &[4]].concat(), &Vec::from_iter(wanted));
        let wanted = points.iter().flat_map(|&[a, ..]| [a, 0.0, 0.0, 0.0, 1.0, 0.0, 0.0, 0.0, a]);
        assert_is(marker, &[batch, &[3, 3]].concat(), &Vec::from_iter(wanted));
    }
}
