//! Linear algebra and FFTs in the host's memory.
//!
//! Each function here does what the LAPACK routine that it names does, to one column-major matrix, and writes the
//! results as bytes. One that returns `false` has failed, and its results mean nothing. Matmuls, triangular solves and
//! large Hermitian eigenproblems are faer's. The rest is built on its matmuls, because faer's forms differ from
//! LAPACK's: it divides by a zero pivot, has other reflectors, gives out no Schur form, and errs in singular values of
//! low rank.
//!
//! faer and rustfft are generic, and slow to compile. So nothing public here is generic over numbers, as few types as
//! possible are instantiated, and the crate knows none of Frit's types.

pub mod batched;
mod eig;
mod eigh;
mod elimination;
mod fft;
mod householder;
mod interleave;
mod matmuls;
mod number;
mod padded;
mod reflectors;
mod rotation;
mod schur;
mod svd;

use faer::c64;
use frit_workers::Threads;

pub use crate::fft::Transform;
pub use crate::matmuls::Solve;
use crate::number::Number;
pub use crate::number::{Element, Matrix};
use crate::padded::Padded;

/// Evaluates an expression with `T` as the type in which an element type is computed. That is double precision, but
/// for real numbers that are `quick`.
macro_rules! computed {
    (quick $element:expr, $body:expr) => {
        if $element == Element::F32 {
            type T = f32;
            $body
        } else {
            computed!($element, $body)
        }
    };
    ($element:expr, $body:expr) => {
        if $element.is_complex() {
            type T = c64;
            $body
        } else {
            type T = f64;
            $body
        }
    };
}

/// `potrf` of the lower triangle.
pub fn cholesky(a: Matrix, factor: &mut [u8], threads: Threads) -> bool {
    computed!(quick a.element, {
        let mut l = a.load::<T>();
        let is_definite = elimination::cholesky(&mut l, threads);
        a.element.store(l.view(), factor);
        is_definite
    })
}

/// `getrf`, whose pivots count from one.
pub fn lu(a: Matrix, factors: &mut [u8], pivots: &mut [u8], threads: Threads) {
    let mut rows = vec![0; a.rows.min(a.columns)];
    computed!(quick a.element, {
        let mut both = a.load::<T>();
        elimination::lu(&mut both, &mut rows, threads);
        a.element.store(both.view(), factors);
    });
    number::store_indices(&rows, pivots);
}

/// `trsm`.
pub fn triangular_solve(a: Matrix, b: Matrix, how: Solve, solutions: &mut [u8], threads: Threads) {
    computed!(quick a.element, {
        let mut x = b.load::<T>();
        // With few right-hand sides, a copy of the matrix would take longer than the solve.
        match a.view::<T>() {
            Some(a) => matmuls::solve(a, x.view_mut(), how, threads),
            None => matmuls::solve(a.load::<T>().view(), x.view_mut(), how, threads),
        }
        a.element.store(x.view(), solutions);
    });
}

/// `geqrf`.
pub fn qr(a: Matrix, packed: &mut [u8], taus: &mut [u8], threads: Threads) {
    computed!(a.element, reduce::<T>(a, packed, taus, |a| reflectors::qr(a, threads)));
}

/// `geqp3` with no column fixed. The columns count from one.
pub fn pivoted_qr(a: Matrix, packed: &mut [u8], taus: &mut [u8], columns: &mut [u8], threads: Threads) {
    let mut order: Vec<usize> = (0..a.columns).collect();
    computed!(a.element, reduce::<T>(a, packed, taus, |a| reflectors::pivoted_qr(a, &mut order, threads)));
    number::store_indices(&order, columns);
}

/// `gehrd`.
pub fn hessenberg(a: Matrix, packed: &mut [u8], taus: &mut [u8], threads: Threads) {
    computed!(a.element, reduce::<T>(a, packed, taus, |a| reflectors::hessenberg(a, threads)));
}

/// `sytrd` or `hetrd` of the lower triangle, without the copies of the diagonals.
pub fn tridiagonal(a: Matrix, packed: &mut [u8], taus: &mut [u8], threads: Threads) {
    computed!(a.element, reduce::<T>(a, packed, taus, |a| reflectors::tridiagonal(a, threads)));
}

fn reduce<T: Number>(a: Matrix, packed: &mut [u8], taus: &mut [u8], run: impl FnOnce(&mut Padded<T>) -> Vec<T>) {
    let mut reduced = a.load::<T>();
    a.element.store_vector(&run(&mut reduced), taus);
    a.element.store(reduced.view(), packed);
}

/// `orgqr` or `ungqr`, with the taus as one column.
pub fn householder_product(packed: Matrix, taus: Matrix, q: &mut [u8], threads: Threads) {
    computed!(packed.element, {
        let product = reflectors::product(&packed.load::<T>(), taus.load().column(0), threads);
        packed.element.store(product.view(), q);
    });
}

/// `syevd` or `heevd` of the lower triangle.
pub fn eigh(a: Matrix, vectors: &mut [u8], values: &mut [u8], threads: Threads) -> bool {
    computed!(a.element, {
        let Some((v, w)) = eigh::eigh(a.load::<T>(), a.element.rounding(), threads) else { return false };
        a.element.store(v.view(), vectors);
        a.element.part().store_vector(&w, values);
    });
    true
}

/// `gesdd`. The sizes of `u` and `vᴴ` say whether they are thin or square.
pub fn svd(a: Matrix, values: &mut [u8], vectors: Option<[&mut [u8]; 2]>, threads: Threads) -> bool {
    let count = |bytes: &[u8], length: usize| bytes.len() / a.element.bytes() / length;
    let counts = vectors.as_ref().map(|[u, vh]| [count(u, a.rows), count(vh, a.columns)]);
    computed!(a.element, {
        let Some((s, found)) = svd::svd(a.load::<T>(), counts, a.element.rounding(), threads) else { return false };
        a.element.part().store_vector(&s, values);
        if let Some(([u, v], [u_bytes, vh_bytes])) = found.zip(vectors) {
            a.element.store(u.view(), u_bytes);
            a.element.store(svd::adjoint_of(&v).view(), vh_bytes);
        }
    });
    true
}

/// `gees`, without sorting.
pub fn schur(a: Matrix, form: &mut [u8], vectors: &mut [u8], threads: Threads) -> bool {
    computed!(a.element, {
        let Some([t, z]) = schur::schur(a.load::<T>().view().to_owned(), threads) else { return false };
        a.element.store(t.as_ref(), form);
        a.element.store(z.as_ref(), vectors);
    });
    true
}

/// `geev`, with complex results for a real matrix too. The vectors are the left and the right ones.
pub fn eig(a: Matrix, values: &mut [u8], vectors: [Option<&mut [u8]>; 2], threads: Threads) -> bool {
    let wanted = vectors.each_ref().map(Option::is_some);
    let Some(found) = computed!(a.element, eig::eig(a.load::<T>().view().to_owned(), wanted, threads)) else {
        return false;
    };
    let element = a.element.complex();
    element.store_vector(&found.values, values);
    found
        .vectors
        .iter()
        .flatten()
        .zip(vectors.into_iter().flatten())
        .for_each(|(x, bytes)| element.store(x.as_ref(), bytes));
    true
}
