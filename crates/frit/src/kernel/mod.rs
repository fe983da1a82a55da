//! Kernels that are written by hand.
#![expect(private_bounds, reason = "the trait is sealed")]

mod reference;

use std::panic::Location;

use frit_types::{ArrayType, DType, Direction};

pub use self::reference::{Elements, Ref};
use crate::error::{self, Error, Result};
use crate::program::Programs;
use crate::trace::{self, Iterations, Prim, Value, require, types};
use crate::tree::{self, for_tuples};
use crate::{Array, CompiledKernel, Element, Tree};

/// A grid has fewer than 2^31 programs. Beyond this many indices, each program takes several.
const MOST_PROGRAMS: usize = 1 << 30;

/// A closure that runs once for each index of a range, in any order and at once, on any device.
///
/// It gets its index, and a [`Ref`] to each array of the launch. It computes with [`Array`]s, which are here scalars,
/// small vectors and tiles, and with [`cond`](crate::cond) and the loops. Frit gives each index a thread, or for tiles
/// a group of them.
///
/// ```
/// use frit::{Array, Kernel, Number, Ref};
///
/// fn histogram<T: Number>(i: Array<i64>, (samples, bins): (Ref<T>, Ref<u32>)) {
///     let bin = samples.at(&i).load() / T::from_f64(10.0);
///     bins.at(bin.cast::<i32>()).atomic_add(1);
/// }
///
/// let (kernel, samples) = (Kernel::new(histogram), Array::from([3.5f32, 25.0, 29.9, 0.0, 21.0]));
/// let (samples, bins) = kernel.launch(5, (samples, Array::zeros(&[3])))?;
/// assert_eq!(bins.to_vec()?, [2, 0, 3]);
/// assert!(kernel.launch(6, (samples, bins)).unwrap_err().to_string().contains("outside f32[5]"));
/// # Ok::<(), frit::Error>(())
/// ```
pub struct Kernel<'f, R: Refs> {
    body: Box<dyn Fn(Array<i64>, R) + Send + Sync + 'f>,
    block_size: Option<usize>,
    programs: Programs<R::Arrays>,
}

impl<'f, R: Refs> Kernel<'f, R> {
    /// The closure runs only to be traced, once for each count and set of shapes.
    pub fn new(body: impl Fn(Array<i64>, R) + Send + Sync + 'f) -> Self {
        Self { body: Box::new(body), block_size: None, programs: Programs::new("kernel") }
    }

    /// Asks for this many threads in each block, in place of Frit's choice. It must be a multiple of 32, up to 1,024.
    #[must_use]
    pub fn with_block_size(self, threads: usize) -> Self {
        Self { block_size: Some(threads), programs: Programs::new("kernel"), ..self }
    }

    /// Runs the indices `0..count`, waits for them, and gives the arrays as they are afterwards. An array that is
    /// written is copied first if a clone of it is left.
    ///
    /// An access outside an array touches nothing, and makes the launch fail. Inside a trace, the launch becomes part
    /// of that trace, and it is that call which fails.
    #[track_caller]
    pub fn launch(&self, count: usize, arrays: R::Arrays) -> Result<R::Arrays> {
        self.programs.call(Location::caller(), count, arrays, |arrays| self.bind(count, &arrays))
    }

    /// Compiles the kernel for such a launch without running it, and tells what it became.
    #[track_caller]
    pub fn compile(&self, count: usize, arrays: &R::Arrays) -> Result<CompiledKernel> {
        let site = Location::caller();
        let explanation = self.programs.explain(site, count, arrays, |arrays| self.bind(count, &arrays))?;
        let kernel = explanation.kernels().iter().find(|kernel| kernel.is_hand_written());
        kernel.cloned().ok_or_else(|| Error::new(site, "this launch writes nothing, so it has no kernel"))
    }

    fn bind(&self, count: usize, arrays: &R::Arrays) -> R::Arrays {
        let (site, programs) = (trace::site(), count.min(MOST_PROGRAMS));
        let results = tree::values(arrays).and_then(|operands| {
            require!(i64::try_from(count).is_ok(), "a kernel cannot have {count} indices");
            let params = [vec![ArrayType::scalar(DType::I32)], types(&operands)].concat();
            let body = trace::record(&params, |mut params| {
                let references = R::of(tree::fill(arrays, Ok(params.split_off(1))));
                for_indices(params[0].convert(DType::I64), count, |i| (self.body)(Array::of(Ok(i)), references));
                Ok(Vec::new())
            })?;
            error::all(body.nested().into_iter().map(|node| match node.prim {
                Prim::Grid { .. } => Err(trace::fail_at(node.site, "a kernel cannot launch another")),
                Prim::Barrier { in_loops: true } => Err(trace::fail_at(node.site, "a kernel cannot hold a barrier")),
                _ => Ok(()),
            }))?;
            trace::set_site(site);
            let grid = Prim::Grid { programs, block_size: self.block_size };
            Ok(trace::bind(grid, operands, vec![body], params[1..].to_vec()))
        });
        tree::fill(arrays, results)
    }
}

/// Visits the indices that fall to one program.
fn for_indices(program: Value, count: usize, visit: impl FnOnce(Value)) {
    if count <= MOST_PROGRAMS {
        return visit(program);
    }
    let iterations = Iterations { length: count.div_ceil(MOST_PROGRAMS), reverse: false, carries: 1 };
    trace::scan(iterations, vec![program], |carries| {
        let (index, next) = (&carries[0], &carries[0] + MOST_PROGRAMS as f64);
        let is_inside = index.compare(Direction::Lt, Value::from_bits(&index.ty, count as u64));
        let inside = trace::body(&[], |_| {
            visit(index.clone());
            Vec::new()
        });
        trace::bind(Prim::Cond, vec![is_inside], vec![trace::body(&[], |_| Vec::new()), inside], Vec::new());
        vec![next]
    });
}

/// What a [`Kernel`] gets: a [`Ref`], or a tuple or `Vec` of them.
pub trait Refs: FromArrays<<Self as Refs>::Arrays> {
    /// What it is launched with: the same, with an [`Array`] for each `Ref`.
    type Arrays: Tree;
}

trait FromArrays<A> {
    fn of(arrays: A) -> Self;
}

impl<T: Element> Refs for Ref<T> {
    type Arrays = Array<T>;
}

impl<T: Element> FromArrays<Array<T>> for Ref<T> {
    fn of(array: Array<T>) -> Self {
        Self(array)
    }
}

impl<R: Refs> Refs for Vec<R> {
    type Arrays = Vec<R::Arrays>;
}

impl<R: Refs> FromArrays<Vec<R::Arrays>> for Vec<R> {
    fn of(arrays: Vec<R::Arrays>) -> Self {
        arrays.into_iter().map(R::of).collect()
    }
}

macro_rules! tuple_refs {
    ($($member:ident $field:tt),*) => {
        impl<$($member: Refs),*> Refs for ($($member,)*) {
            type Arrays = ($($member::Arrays,)*);
        }

        impl<$($member: Refs),*> FromArrays<($($member::Arrays,)*)> for ($($member,)*) {
            fn of(arrays: ($($member::Arrays,)*)) -> Self {
                ($($member::of(arrays.$field),)*)
            }
        }
    };
}
for_tuples!(tuple_refs);
