//! The types that numbers are stored in, and those that they are computed in.

use bytemuck::Pod;
use faer::reborrow::ReborrowMut;
use faer::traits::ComplexField;
use faer::{Mat, MatMut, MatRef, c32, c64};
use frit_simd::vectorised;

use crate::matmuls::column;
use crate::padded::Padded;

/// In a matrix whose largest element is near 1, this is zero for all purposes.
pub(crate) const NEGLIGIBLE: f64 = 1e-290;

/// How a number is stored. A complex one is named after the bits of both its parts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Element {
    F32,
    F64,
    C64,
    C128,
}

/// Evaluates an expression with `S` as the type that an element is stored in.
macro_rules! stored {
    ($element:expr, $body:expr) => {
        stored!($element, $body, F32 f32, F64 f64, C64 c32, C128 c64)
    };
    ($element:expr, $body:expr, $($name:ident $ty:ty),*) => {
        match $element {
            $(Element::$name => {
                type S = $ty;
                $body
            })*
        }
    };
}

impl Element {
    pub fn bytes(self) -> usize {
        stored!(self, size_of::<S>())
    }

    pub(crate) fn is_complex(self) -> bool {
        self != self.part()
    }

    pub(crate) fn part(self) -> Self {
        if matches!(self, Self::F32 | Self::C64) { Self::F32 } else { Self::F64 }
    }

    pub(crate) fn complex(self) -> Self {
        if self.part() == Self::F32 { Self::C64 } else { Self::C128 }
    }

    /// A relative error that is lost when a result is stored.
    pub(crate) fn rounding(self) -> f64 {
        if self.part() == Self::F32 { f64::from(f32::EPSILON) / 64.0 } else { f64::EPSILON / 2.0 }
    }

    /// The columns of the matrix are contiguous.
    pub(crate) fn store<T: Number>(self, matrix: MatRef<T>, bytes: &mut [u8]) {
        for (from, to) in matrix.col_iter().zip(bytes.chunks_exact_mut(matrix.nrows() * self.bytes())) {
            self.store_vector(from.try_as_col_major().expect("the matrix is column-major").as_slice(), to);
        }
    }

    pub(crate) fn store_vector<T: Number>(self, vector: &[T], bytes: &mut [u8]) {
        if self == T::ELEMENT {
            return bytes.copy_from_slice(bytemuck::cast_slice(vector));
        }
        stored!(self, {
            let places = bytes.chunks_exact_mut(size_of::<S>());
            vectorised!(for (place, x) in places.zip(vector) {
                place.copy_from_slice(bytemuck::bytes_of(&S::narrow(x.wide())));
            });
        })
    }
}

/// Writes `i32` that count from one.
pub(crate) fn store_indices(indices: &[usize], bytes: &mut [u8]) {
    bytes.as_chunks_mut().0.iter_mut().zip(indices).for_each(|(place, &at)| *place = (at as i32 + 1).to_ne_bytes());
}

/// A column-major matrix that has at least one column, or a [batch](crate::batched) of those.
#[derive(Clone, Copy)]
pub struct Matrix<'a> {
    pub element: Element,
    pub rows: usize,
    pub columns: usize,
    pub bytes: &'a [u8],
}

impl<'a> Matrix<'a> {
    pub(crate) fn load<T: Number>(self) -> Padded<T> {
        let mut matrix = Padded::zeros(self.rows, self.columns);
        for j in 0..self.columns {
            let (length, column) = (self.rows * self.element.bytes(), matrix.column_mut(j));
            let bytes = &self.bytes[j * length..][..length];
            if self.element == T::ELEMENT {
                bytemuck::cast_slice_mut(column).copy_from_slice(bytes);
                continue;
            }
            stored!(self.element, {
                let numbers = bytes.chunks_exact(size_of::<S>()).map(bytemuck::pod_read_unaligned::<S>);
                vectorised!(for (place, x) in column.iter_mut().zip(numbers) {
                    *place = T::narrow(x.wide());
                });
            });
        }
        matrix
    }

    /// The matrix where it lies, if it is stored as `T`.
    pub(crate) fn view<T: Number>(self) -> Option<MatRef<'a, T>> {
        let numbers = bytemuck::try_cast_slice(self.bytes).ok().filter(|_| self.element == T::ELEMENT)?;
        Some(MatRef::from_column_major_slice(numbers, self.rows, self.columns))
    }
}

pub(crate) trait Number: ComplexField + Pod + Send + Sync {
    const ELEMENT: Element;

    fn wide(self) -> c64;

    /// A real type drops the imaginary part.
    fn narrow(x: c64) -> Self;

    #[inline(always)]
    fn of(x: f64) -> Self {
        Self::narrow(x.into())
    }

    #[inline(always)]
    fn conjugate(self) -> Self {
        if Self::IS_REAL { self } else { Self::narrow(self.wide().conj()) }
    }

    #[inline(always)]
    fn times(self, factor: f64) -> Self {
        Self::narrow(self.wide() * factor)
    }

    /// `|re| + |im|`, which serves to compare magnitudes.
    #[inline(always)]
    fn size(self) -> f64 {
        if Self::IS_REAL { self.wide().re.abs() } else { self.wide().l1_norm() }
    }

    /// The quotient, without squaring a complex divisor's range.
    #[inline(always)]
    fn over(self, divisor: Self) -> Self {
        if Self::IS_REAL {
            return self / divisor;
        }
        let (x, y) = (self.wide(), divisor.wide());
        let largest = y.re.abs().max(y.im.abs());
        let unit = y / largest;
        Self::narrow(x / largest * unit.conj() / unit.norm_sqr())
    }
}

macro_rules! numbers {
    ($($ty:ty, $element:ident, $wide:expr, $narrow:expr;)*) => {$(
        impl Number for $ty {
            const ELEMENT: Element = Element::$element;

            #[inline(always)]
            fn wide(self) -> c64 {
                ($wide as fn(Self) -> c64)(self)
            }

            #[inline(always)]
            fn narrow(x: c64) -> Self {
                ($narrow as fn(c64) -> Self)(x)
            }
        }
    )*};
}

numbers! {
    f32, F32, |x| f64::from(x).into(), |x| x.re as f32;
    f64, F64, |x| x.into(), |x| x.re;
    c32, C64, |x| c64::new(x.re.into(), x.im.into()), |x| c32::new(x.re as f32, x.im as f32);
    c64, C128, |x| x, |x| x;
}

/// Every element of a matrix.
pub(crate) fn for_each<T: Number>(a: &mut Mat<T>, mut change: impl FnMut(&mut T)) {
    (0..a.ncols()).for_each(|j| a.col_as_slice_mut(j).iter_mut().for_each(&mut change));
}

/// Divides a matrix by the power of two that brings its largest element near 1, so that squares stay in range. Returns
/// that power, or `None` if an element is not finite.
pub(crate) fn normalise<T: Number>(mut a: MatMut<T>) -> Option<f64> {
    vectorised!({
        // Magnitudes have the order of their bits, and NaN comes last.
        let mut largest = 0;
        for j in 0..a.ncols() {
            for x in &*column(a.rb_mut(), j) {
                largest = largest.max(x.wide().re.abs().to_bits()).max(x.wide().im.abs().to_bits());
            }
        }
        let largest = Some(f64::from_bits(largest)).filter(|largest| largest.is_finite())?;
        let power = f64::from_bits(largest.to_bits() & f64::INFINITY.to_bits());
        let scale = if largest == 0.0 { 1.0 } else { power.clamp(f64::MIN_POSITIVE, f64::MIN_POSITIVE.recip()) };
        for j in 0..a.ncols() {
            for x in column(a.rb_mut(), j) {
                *x = x.times(scale.recip());
            }
        }
        Some(scale)
    })
}

/// Makes a matrix Hermitian, from its lower triangle.
pub(crate) fn mirror<T: Number>(mut a: MatMut<T>) {
    for j in 0..a.ncols() {
        a[(j, j)] = T::of(a[(j, j)].wide().re);
        (0..j).for_each(|i| a[(i, j)] = a[(j, i)].conjugate());
    }
}
