//! Conversions from and to `ndarray`.

use ndarray::{ArrayBase, ArrayD, Data, Dimension};

use crate::{Array, Element, Result};

/// From any layout in memory.
impl<T: Element, S: Data<Elem = T>, D: Dimension> From<&ArrayBase<S, D>> for Array<T> {
    #[track_caller]
    fn from(array: &ArrayBase<S, D>) -> Self {
        let standard = array.as_standard_layout();
        Self::from_slice(standard.as_slice().expect("the layout is row-major"), array.shape())
    }
}

impl<T: Element> Array<T> {
    /// Waits for the elements, and copies them to the host.
    ///
    /// ```
    /// let matrix = ndarray::array![[1, 2, 3], [4, 5, 6]];
    /// let on_device = frit::Array::from(&matrix.t());
    /// assert_eq!(on_device.t().to_ndarray()?, matrix.into_dyn());
    /// # Ok::<(), frit::Error>(())
    /// ```
    #[track_caller]
    pub fn to_ndarray(&self) -> Result<ArrayD<T>> {
        Ok(ArrayD::from_shape_vec(self.shape(), self.to_vec()?).expect("the shape fits the elements"))
    }
}
