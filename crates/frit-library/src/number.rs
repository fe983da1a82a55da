//! The types that numbers are stored in, and those that they are computed in.

use bytemuck::Pod;
use faer::traits::ComplexField;
use faer::{Mat, MatRef, c32, c64};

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

    pub(crate) fn store<T: Number>(self, matrix: &Mat<T>, bytes: &mut [u8]) {
        for (j, column) in bytes.chunks_exact_mut(matrix.nrows() * self.bytes()).enumerate() {
            self.store_vector(matrix.col_as_slice(j), column);
        }
    }

    pub(crate) fn store_vector<T: Number>(self, vector: &[T], bytes: &mut [u8]) {
        stored!(self, {
            let places = bytes.chunks_exact_mut(size_of::<S>());
            places.zip(vector).for_each(|(place, x)| place.copy_from_slice(bytemuck::bytes_of(&S::narrow(x.wide()))));
        })
    }
}

/// Writes `i32` that count from one.
pub(crate) fn store_indices(indices: &[usize], bytes: &mut [u8]) {
    bytes.as_chunks_mut().0.iter_mut().zip(indices).for_each(|(place, &at)| *place = (at as i32 + 1).to_ne_bytes());
}

/// A column-major matrix that has at least one column.
#[derive(Clone, Copy)]
pub struct Matrix<'a> {
    pub element: Element,
    pub rows: usize,
    pub columns: usize,
    pub bytes: &'a [u8],
}

impl<'a> Matrix<'a> {
    pub(crate) fn load<T: Number>(self) -> Mat<T> {
        let mut matrix = Mat::zeros(self.rows, self.columns);
        for j in 0..self.columns {
            let bytes = &self.bytes[j * self.rows * self.element.bytes()..];
            stored!(self.element, {
                let numbers = bytes.chunks_exact(size_of::<S>()).map(bytemuck::pod_read_unaligned::<S>);
                matrix.col_as_slice_mut(j).iter_mut().zip(numbers).for_each(|(place, x)| *place = T::narrow(x.wide()));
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

    fn of(x: f64) -> Self {
        Self::narrow(x.into())
    }

    fn conjugate(self) -> Self {
        Self::narrow(self.wide().conj())
    }

    fn times(self, factor: f64) -> Self {
        Self::narrow(self.wide() * factor)
    }

    /// `|re| + |im|`, which serves to compare magnitudes.
    fn size(self) -> f64 {
        if Self::IS_REAL { self.wide().re.abs() } else { self.wide().l1_norm() }
    }

    /// The quotient, without squaring a complex divisor's range.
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

            #[inline]
            fn wide(self) -> c64 {
                ($wide as fn(Self) -> c64)(self)
            }

            #[inline]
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
pub(crate) fn normalise<T: Number>(a: &mut Mat<T>) -> Option<f64> {
    let (mut largest, mut is_finite) = (0.0f64, true);
    for_each(a, |x| {
        is_finite &= x.wide().is_finite();
        largest = largest.max(x.size());
    });
    let scale = if largest == 0.0 { 1.0 } else { largest.log2().floor().clamp(-1022.0, 1022.0).exp2() };
    for_each(a, |x| *x = x.times(scale.recip()));
    is_finite.then_some(scale)
}

/// Makes a matrix Hermitian, from its lower triangle.
pub(crate) fn mirror<T: Number>(a: &mut Mat<T>) {
    for j in 0..a.ncols() {
        a[(j, j)] = T::of(a[(j, j)].wide().re);
        (0..j).for_each(|i| a[(i, j)] = a[(j, i)].conjugate());
    }
}
