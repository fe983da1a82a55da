//! Nests of arrays.

use std::panic::Location;

use frit_types::{ArrayType, DType};

use crate::error::{self, Result};
use crate::trace::{self, Value, require};
use crate::{Array, Element};

/// What transformations take and return: an [`Array`], or a tuple, array, `Vec`, `Option`, `Box` or struct of trees.
///
/// ```
/// use frit::{Array, Tree};
///
/// #[derive(Clone, Tree)]
/// struct Line {
///     slope: Array<f64>,
///     offset: Array<f64>,
/// }
///
/// let at_three = |line: Line| line.slope * 3.0 + line.offset;
/// let gradient = frit::grad(at_three)(Line { slope: 2.0.into(), offset: 1.0.into() });
/// assert_eq!(gradient.slope.to_scalar()?, 3.0);
/// # Ok::<(), frit::Error>(())
/// ```
pub trait Tree: Sized {
    /// A tree of the same structure, with the leaves that the walk gives. Only the derive macro should implement it.
    #[doc(hidden)]
    fn rebuild(&self, walk: &mut Walk<'_>) -> Self;
}

/// A visit to the leaves of a tree, in order.
#[doc(hidden)]
pub struct Walk<'a> {
    replace: &'a mut dyn FnMut(DType, &Leaf) -> Leaf,
    lengths: Vec<usize>,
}

/// An array of any element type, or the reason why there is none.
pub(crate) type Leaf = Result<Value>;

impl<T: Element> Tree for Array<T> {
    fn rebuild(&self, walk: &mut Walk<'_>) -> Self {
        Self::of((walk.replace)(T::DTYPE, &self.leaf))
    }
}

impl<A: Tree> Tree for Vec<A> {
    fn rebuild(&self, walk: &mut Walk<'_>) -> Self {
        walk.lengths.push(self.len());
        self.iter().map(|tree| tree.rebuild(walk)).collect()
    }
}

impl<A: Tree> Tree for Option<A> {
    fn rebuild(&self, walk: &mut Walk<'_>) -> Self {
        walk.lengths.push(self.is_some().into());
        self.as_ref().map(|tree| tree.rebuild(walk))
    }
}

impl<A: Tree> Tree for Box<A> {
    fn rebuild(&self, walk: &mut Walk<'_>) -> Self {
        Self::new(A::rebuild(self, walk))
    }
}

impl<A: Tree, const N: usize> Tree for [A; N] {
    fn rebuild(&self, walk: &mut Walk<'_>) -> Self {
        self.each_ref().map(|tree| tree.rebuild(walk))
    }
}

impl Tree for () {
    fn rebuild(&self, _: &mut Walk<'_>) -> Self {}
}

/// Calls a macro with the type parameters and field numbers of each tuple of 1 to 8 members.
macro_rules! for_tuples {
    ($each:ident) => {
        $each!(A 0);
        $each!(A 0, B 1);
        $each!(A 0, B 1, C 2);
        $each!(A 0, B 1, C 2, D 3);
        $each!(A 0, B 1, C 2, D 3, E 4);
        $each!(A 0, B 1, C 2, D 3, E 4, F 5);
        $each!(A 0, B 1, C 2, D 3, E 4, F 5, G 6);
        $each!(A 0, B 1, C 2, D 3, E 4, F 5, G 6, H 7);
    };
}
pub(crate) use for_tuples;

macro_rules! tuple_tree {
    ($($member:ident $field:tt),*) => {
        impl<$($member: Tree),*> Tree for ($($member,)*) {
            fn rebuild(&self, walk: &mut Walk<'_>) -> Self {
                ($(self.$field.rebuild(walk),)*)
            }
        }
    };
}
for_tuples!(tuple_tree);

/// Combines the arrays of `T` in two trees of one structure, as an optimiser's step does. Others are taken from `a`.
///
/// ```
/// # use frit::Array;
/// let weights = vec![Array::from(1.0f32), Array::from(2.0)];
/// let stepped = frit::zip_with(&weights, &weights, |w: Array<f32>, slope| w - slope * 0.5);
/// assert_eq!(stepped[1].to_scalar()?, 1.0);
/// # Ok::<(), frit::Error>(())
/// ```
#[track_caller]
pub fn zip_with<A: Tree, T: Element>(a: &A, b: &A, mut f: impl FnMut(Array<T>, Array<T>) -> Array<T>) -> A {
    let site = Location::caller();
    let ((leaves, lengths), (others, other_lengths)) = (flatten(a), flatten(b));
    let is_other = |leaf: &Leaf| leaf.as_ref().is_ok_and(|value| value.ty.dtype != T::DTYPE);
    let refuse = |why: String| fill(a, Err(trace::fail_at(site, why)));
    if lengths != other_lengths {
        return refuse("the two trees differ in the length of a Vec or Option".into());
    }
    if !leaves.is_empty() && leaves.iter().all(is_other) {
        return refuse(format!("the trees hold no array of {}", T::DTYPE));
    }
    let mut others = others.into_iter();
    map(a, |dtype, leaf| match others.next() {
        Some(other) if dtype == T::DTYPE => f(Array::of(leaf.clone()), Array::of(other)).leaf,
        _ => leaf.clone(),
    })
}

fn map<A: Tree>(tree: &A, mut replace: impl FnMut(DType, &Leaf) -> Leaf) -> A {
    tree.rebuild(&mut Walk { replace: &mut replace, lengths: Vec::new() })
}

/// The leaves, and the length of each `Vec` and `Option`. With the tree's Rust type, those lengths are its structure.
pub(crate) fn flatten(tree: &impl Tree) -> (Vec<Leaf>, Vec<usize>) {
    let mut leaves = Vec::new();
    let mut keep = |_, leaf: &Leaf| {
        leaves.push(leaf.clone());
        leaf.clone()
    };
    let mut walk = Walk { replace: &mut keep, lengths: Vec::new() };
    tree.rebuild(&mut walk);
    let lengths = walk.lengths;
    (leaves, lengths)
}

/// The leaves, if all of them can be used here.
pub(crate) fn values(tree: &impl Tree) -> Result<Vec<Value>> {
    error::all(flatten(tree).0.iter().map(trace::usable))
}

/// A tree with the structure of `like`, that holds the values, or else the error in every leaf.
pub(crate) fn fill<A: Tree>(like: &A, values: Result<Vec<Value>>) -> A {
    let mut values = values.map(Vec::into_iter);
    map(like, |_, _| Ok(values.as_mut().map_err(|error| error.clone())?.next().expect("a value for each leaf")))
}

/// All that a traced function can tell about a tree.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct Signature {
    lengths: Vec<usize>,
    pub types: Vec<ArrayType>,
}

impl Signature {
    pub fn of(tree: &impl Tree) -> Result<Self> {
        let (leaves, lengths) = flatten(tree);
        Ok(Self { lengths, types: error::all(leaves.into_iter().map(|leaf| Ok(leaf?.ty)))? })
    }
}

/// Checks that two trees have one structure and the same shapes. `what` names the pair.
pub(crate) fn require_alike<A: Tree>(what: &str, a: &A, b: &A) -> Result<()> {
    let (a, b) = error::both(Signature::of(a), Signature::of(b))?;
    require!(a.lengths == b.lengths, "{what} differ in the length of a Vec or Option");
    let pairs = a.types.iter().zip(&b.types);
    error::all(
        pairs.map(|(a, b)| if a == b { Ok(()) } else { Err(trace::fail(format!("{what} differ: {a} and {b}"))) }),
    )?;
    Ok(())
}
