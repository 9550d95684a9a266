//! What a view's address and strides allow a kernel.

use mosaic_runtime::View;

use super::Result;
use crate::Element;

/// The bytes of the widest access.
pub const VECTOR_BYTES: usize = 16;

/// Whether the view can be passed for a `UnitStride` tensor.
pub fn has_unit_stride<T: Element, const N: usize, A>(view: &View<T, N, A>) -> bool {
    view.is_empty() || view.shape()[N - 1] == 1 || view.strides()[N - 1] == 1
}

/// Whether the view can be passed for an `Aligned` tensor.
pub fn is_aligned<T: Element, const N: usize, A>(view: &View<T, N, A>) -> bool {
    let (shape, strides) = (view.shape(), view.strides());
    let steps_evenly = |axis: usize| {
        shape[axis] == 1 || strides[axis].unsigned_abs().wrapping_mul(size_of::<T>()).is_multiple_of(VECTOR_BYTES)
    };
    view.is_empty()
        || has_unit_stride(view) && view.address().is_multiple_of(VECTOR_BYTES as u64) && (0..N - 1).all(steps_evenly)
}

/// How the rows of a view can be read or written, from the slowest way to the fastest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Access {
    /// Any strides.
    Strided,
    /// The last stride is 1.
    Adjacent,
    /// Each row is aligned, and a whole number of the widest accesses.
    Vectors,
}

impl Access {
    /// The tile layout in which adjacent lanes take adjacent elements, for rows that have no vectors.
    pub const ELEMENTS: &str = "elements";

    /// The fastest way that the view allows.
    pub fn of<T: Element, const N: usize, A>(view: &View<T, N, A>) -> Self {
        if is_aligned(view) && (view.shape()[N - 1] * size_of::<T>()).is_multiple_of(VECTOR_BYTES) {
            Self::Vectors
        } else if has_unit_stride(view) {
            Self::Adjacent
        } else {
            Self::Strided
        }
    }
}

/// An empty view, for an optional argument that is not given. A tile that is loaded from it is all fill.
pub fn absent<'a, T: Element, const N: usize>() -> Result<View<'a, T, N>> {
    // SAFETY: it has no elements.
    Ok(unsafe { View::from_raw(0, [0; N], [0; N])? })
}

/// Whether TMA can copy to and from the view.
pub fn is_copyable<T: Element, const N: usize, A>(view: &View<T, N, A>) -> bool {
    let goes_forward = |(size, stride): (usize, isize)| size == 1 || stride > 0;
    view.is_empty() || is_aligned(view) && view.shape().into_iter().zip(view.strides()).all(goes_forward)
}
