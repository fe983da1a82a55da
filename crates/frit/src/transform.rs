//! Derivatives and batching of users' functions.

use std::panic::Location;

use frit_types::{ArrayType, Direction};

use crate::error::{self, Result, Site};
use crate::rules::{Pullback, batch, linearise};
use crate::trace::{self, Body, Prim, Value, layer, require, types};
use crate::tree::{self, Tree};
use crate::{Array, Float};

/// Traces a function that is to be transformed, for an argument with leaves of these types.
fn trace_pure<A: Tree, B: Tree>(like: &A, types: Result<Vec<ArrayType>>, f: impl FnOnce(A) -> B) -> (B, Result<Body>) {
    let (result, body) = trace::function(like, types, f);
    let checked = body.and_then(|body| match body.nested().into_iter().find(|node| node.has_effects()) {
        Some(node) if body.nodes.iter().any(|node| node.has_effects()) => {
            Err(trace::fail_at(node.site, "a function that is transformed cannot access a kernel's arrays"))
        }
        _ => Ok(body),
    });
    (result, checked)
}

/// Likewise, for the argument itself. It also gives the argument's leaves.
fn trace_at<A: Tree, B: Tree>(x: &A, f: impl FnOnce(A) -> B) -> (B, Result<(Body, Vec<Value>)>) {
    let values = tree::values(x);
    let (result, body) = trace_pure(x, values.clone().map(|values| types(&values)), f);
    (result, error::both(body, values))
}

/// Forward mode: `f(x)`, and its derivative in the direction `tangent`. Integers and booleans have tangents of zero.
///
/// ```
/// # use frit::Array;
/// let (y, slope) = frit::jvp(|x: Array<f64>| x.powi(3), 2.0.into(), 1.0.into());
/// assert_eq!((y.to_scalar()?, slope.to_scalar()?), (8.0, 12.0));
/// # Ok::<(), frit::Error>(())
/// ```
#[track_caller]
pub fn jvp<A: Tree, B: Tree>(f: impl FnOnce(A) -> B, x: A, tangent: A) -> (B, B) {
    trace::stage_tree(Location::caller(), || {
        let tangents = tree::require_alike("an argument and its tangent", &x, &tangent).and(tree::values(&tangent));
        let (y, traced) = trace_at(&x, f);
        let results = error::both(traced, tangents).map(|((body, x), tangents)| linearise(&body, x, tangents));
        let dy = tree::fill(&y, results.clone().map(|results| results.1));
        ((y, dy), results.map(|(y, dy)| [y, dy].concat()))
    })
}

/// Reverse mode: `f(x)`, and the gradient of its sum weighted by `cotangent`. Integers and booleans get zeros.
///
/// ```
/// # use frit::Array;
/// let (_, pulled) = frit::vjp(|x: Array<f64>| &x * &x, [1.0, 2.0].into(), [1.0, 10.0].into());
/// assert_eq!(pulled.to_vec()?, [2.0, 40.0]);
/// # Ok::<(), frit::Error>(())
/// ```
#[track_caller]
pub fn vjp<A: Tree, B: Tree>(f: impl FnOnce(A) -> B, x: A, cotangent: B) -> (B, A) {
    pull_back(Location::caller(), f, x, |y| {
        tree::require_alike("a result and its cotangent", y, &cotangent).and(tree::values(&cotangent))
    })
}

fn pull_back<A: Tree, B: Tree>(
    site: Site,
    f: impl FnOnce(A) -> B,
    x: A,
    cotangents: impl FnOnce(&B) -> Result<Vec<Value>>,
) -> (B, A) {
    trace::stage_tree(site, || {
        let (y, traced) = trace_at(&x, f);
        let results = traced.and_then(|(body, x)| {
            let cotangents = cotangents(&y)?;
            let pullback = Pullback::new(&body, x);
            Ok([pullback.results.clone(), pullback.pull(cotangents)].concat())
        });
        ((y, x), results)
    })
}

/// The value and the gradient of a function whose result is a scalar.
#[track_caller]
pub fn value_and_grad<A: Tree, T: Float>(f: impl Fn(A) -> Array<T>) -> impl Fn(A) -> (Array<T>, A) {
    let site = Location::caller();
    move |x| {
        pull_back(site, &f, x, |y| {
            let ty = y.leaf.clone()?.ty;
            require!(ty.rank() == 0, "a gradient needs a function whose result is a scalar, not {ty}");
            Ok(vec![Value::full(&ty, 1.0)])
        })
    }
}

/// The gradient of a function whose result is a scalar. What the function captures is held constant.
///
/// ```
/// # use frit::{Array, grad};
/// let third = grad(grad(grad(|x: Array<f64>| x.powi(4))));
/// assert_eq!(third(2.0.into()).to_scalar()?, 48.0);
/// # Ok::<(), frit::Error>(())
/// ```
#[track_caller]
pub fn grad<A: Tree, T: Float>(f: impl Fn(A) -> Array<T>) -> impl Fn(A) -> A {
    let both = value_and_grad(f);
    move |x| both(x).1
}

/// The Jacobian by forward mode, which suits few inputs. Its shape is the result's, then the argument's.
#[track_caller]
pub fn jacfwd<T: Float, U: Float>(f: impl Fn(Array<T>) -> Array<U>) -> impl Fn(Array<T>) -> Array<U> {
    let site = Location::caller();
    move |x| {
        Array::build_at(site, || {
            let (body, x) = trace_at(&x, &f).1?;
            let columns = on_basis(&x[0].ty.clone(), |tangent| linearise(&body, x, tangent).1);
            Ok(columns.rotate(0, body.params[0].rank(), columns.rank()))
        })
    }
}

/// The Jacobian by reverse mode, which suits few outputs. Its shape is the result's, then the argument's.
///
/// ```
/// # use frit::{Array, jacfwd, jacrev};
/// let hessian = jacfwd(jacrev(|x: Array<f64>| x.at(0).powi(2) * x.at(1)));
/// assert_eq!(hessian([3.0, 5.0].into()).to_vec()?, [10.0, 6.0, 6.0, 0.0]);
/// # Ok::<(), frit::Error>(())
/// ```
#[track_caller]
pub fn jacrev<T: Float, U: Float>(f: impl Fn(Array<T>) -> Array<U>) -> impl Fn(Array<T>) -> Array<T> {
    let site = Location::caller();
    move |x| {
        Array::build_at(site, || {
            let (body, x) = trace_at(&x, &f).1?;
            let pullback = Pullback::new(&body, x);
            Ok(on_basis(&body.results[0].ty, |cotangent| pullback.pull(cotangent)))
        })
    }
}

/// Applies a linear map to each unit vector among the arrays of one type, whose shape comes first in the result.
fn on_basis(ty: &ArrayType, map: impl FnOnce(Vec<Value>) -> Vec<Value>) -> Value {
    let (count, map) = (ty.elements(), trace::body(std::slice::from_ref(ty), map));
    let basis = Value::triangle(&[count, count], Direction::Eq).convert(ty.dtype);
    let images = batch(&map, vec![basis.reshape(&trace::stacked(ty, count).shape)], count).remove(0);
    images.reshape(&[&ty.shape, &images.shape()[1..]].concat())
}

/// Applies a function along the first axis of every array of its argument. What it captures is shared by the whole
/// batch.
///
/// ```
/// # use frit::Array;
/// let weights = Array::from([1, 10]);
/// let rows = Array::from_slice(&[1, 2, 3, 4, 5, 6], &[3, 2]);
/// assert_eq!(frit::vmap(|row: Array<i32>| row.matmul(&weights))(rows).to_vec()?, [21, 43, 65]);
/// # Ok::<(), frit::Error>(())
/// ```
#[track_caller]
pub fn vmap<A: Tree, B: Tree>(f: impl Fn(A) -> B) -> impl Fn(A) -> B {
    let site = Location::caller();
    move |x| {
        trace::stage_tree(site, || {
            let stacks = stacks("vmap", &x);
            let members = stacks.clone().map(|(stacks, _)| stacks.iter().map(|stack| layer(&stack.ty)).collect());
            let (y, body) = trace_pure(&x, members, &f);
            (y, error::both(body, stacks).map(|(body, (stacks, size))| batch(&body, stacks, size)))
        })
    }
}

/// The leaves of a tree, and the size of the first axis, which they must share.
pub(crate) fn stacks(user: &str, tree: &impl Tree) -> Result<(Vec<Value>, usize)> {
    let stacks = tree::values(tree)?;
    require!(!stacks.is_empty(), "{user} needs at least one array to go along");
    for stack in &stacks {
        require!(stack.rank() > 0, "{user} goes along the first axis, and {} has none", stack.ty);
        let first = &stacks[0].ty;
        require!(stack.shape()[0] == first.shape[0], "{user} needs one size of first axis: {first} and {}", stack.ty);
    }
    let size = stacks[0].shape()[0];
    Ok((stacks, size))
}

/// The same function, whose intermediate arrays reverse mode computes again instead of keeping.
///
/// The step of a [`scan`](crate::scan) is always treated so.
#[track_caller]
pub fn checkpoint<A: Tree, B: Tree>(f: impl Fn(A) -> B) -> impl Fn(A) -> B {
    let site = Location::caller();
    move |x| {
        trace::stage_tree(site, || {
            let (y, body) = trace_pure(&(), Ok(Vec::new()), |()| f(x));
            let results = body.map(|body| (types(&body.results), body));
            (y, results.map(|(types, body)| trace::bind(Prim::Checkpoint, Vec::new(), vec![body], types)))
        })
    }
}

/// The same arrays. No rewrite or fusion crosses this point, in derivatives either. A loop that holds it runs on the
/// host.
#[track_caller]
pub fn barrier<A: Tree>(x: A) -> A {
    trace::stage_tree(Location::caller(), || {
        let values = tree::values(&x);
        (x, values.map(|values| trace::barrier(values, true)))
    })
}
