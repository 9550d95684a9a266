//! Checks of arguments, whose errors name the operation and the parameter.

use std::fmt::Display;

use mosaic::Element;
use mosaic::runtime::View;

use crate::{Error, Result};

/// The bytes of the widest access.
pub(crate) const VECTOR_BYTES: usize = 16;

/// Checks the arguments of the operation of this name.
#[derive(Clone, Copy)]
pub(crate) struct Check(pub &'static str);

impl Check {
    /// Fails unless the shape is `expected`.
    pub fn shape<const N: usize>(self, argument: &'static str, found: [usize; N], expected: [usize; N]) -> Result<()> {
        if found == expected { Ok(()) } else { Err(self.bad_shape(argument, &found, format_args!("{expected:?}"))) }
    }

    /// Fails unless the view can be passed for an `Aligned` tensor.
    pub fn aligned<T: Element, const N: usize, A>(self, argument: &'static str, view: &View<T, N, A>) -> Result<()> {
        if is_aligned(view) {
            return Ok(());
        }
        let problem = format!(
            "has the address {:#x} and the strides {:?}, but its last stride must be 1, and its rows must start at \
             multiples of {VECTOR_BYTES} bytes",
            view.address(),
            view.strides()
        );
        Err(self.bad_layout(argument, problem))
    }

    /// Fails unless TMA can copy to and from the view.
    pub fn copyable<T: Element, const N: usize, A>(self, argument: &'static str, view: &View<T, N, A>) -> Result<()> {
        self.aligned(argument, view)?;
        if is_copyable(view) {
            return Ok(());
        }
        Err(self.bad_layout(argument, format_args!("has the strides {:?}, but they must be positive", view.strides())))
    }

    /// `expected` follows "must have".
    pub fn bad_shape(self, argument: &'static str, found: &[usize], expected: impl Display) -> Error {
        Error::Shape { operation: self.0, argument, found: found.to_vec(), expected: expected.to_string() }
    }

    /// `problem` follows the argument's name.
    pub fn bad_layout(self, argument: &'static str, problem: impl Display) -> Error {
        Error::Layout { operation: self.0, argument, problem: problem.to_string() }
    }

    /// `problem` follows the argument's name.
    pub fn bad_value(self, argument: &'static str, problem: impl Display) -> Error {
        Error::Value { operation: self.0, argument, problem: problem.to_string() }
    }
}

/// Whether the view can be passed for a `UnitStride` tensor.
pub(crate) fn has_unit_stride<T: Element, const N: usize, A>(view: &View<T, N, A>) -> bool {
    view.is_empty() || view.shape()[N - 1] == 1 || view.strides()[N - 1] == 1
}

/// Whether the view can be passed for an `Aligned` tensor.
pub(crate) fn is_aligned<T: Element, const N: usize, A>(view: &View<T, N, A>) -> bool {
    let (shape, strides) = (view.shape(), view.strides());
    let steps_evenly = |axis: usize| {
        shape[axis] == 1 || strides[axis].unsigned_abs().wrapping_mul(size_of::<T>()).is_multiple_of(VECTOR_BYTES)
    };
    view.is_empty()
        || has_unit_stride(view) && view.address().is_multiple_of(VECTOR_BYTES as u64) && (0..N - 1).all(steps_evenly)
}

/// How the rows of a view can be read or written, from the slowest way to the fastest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Access {
    Strided,
    Adjacent,
    /// Each row is aligned, and a whole number of the widest accesses.
    Vectors,
}

impl Access {
    /// The tile layout in which adjacent lanes take adjacent elements, for rows that have no vectors.
    pub const ELEMENTS: &str = "lanes c1 c2 c4 c8 c16";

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

/// Launches a kernel's version for the tensor layout that an [`Access`] allows, which is its last type parameter. It
/// starts early, so it must call `grid::wait_for_previous`.
macro_rules! launch_for {
    ($access:expr, $library:expr, $kernel:ident::<$($T:ty),*>($config:expr), $stream:expr, $grid:expr, $arguments:expr) => {{
        use mosaic::dsl::{Aligned, Strided, UnitStride};
        let (stream, grid, arguments) = ($stream, $library.early($grid), $arguments);
        Ok(match $access {
            Access::Strided => $library.kernel($kernel::<$($T,)* Strided>, $config)?.launch(stream, grid, arguments),
            Access::Adjacent => $library.kernel($kernel::<$($T,)* UnitStride>, $config)?.launch(stream, grid, arguments),
            Access::Vectors => $library.kernel($kernel::<$($T,)* Aligned>, $config)?.launch(stream, grid, arguments),
        }?)
    }};
}
pub(crate) use launch_for;

/// An empty view, for an optional argument that is not given. A tile that is loaded from it is all fill.
pub(crate) fn absent<'a, T: Element, const N: usize>() -> Result<View<'a, T, N>> {
    // SAFETY: it has no elements.
    Ok(unsafe { View::from_raw(0, [0; N], [0; N])? })
}

/// Whether TMA can copy to and from the view.
pub(crate) fn is_copyable<T: Element, const N: usize, A>(view: &View<T, N, A>) -> bool {
    let goes_forward = |(size, stride): (usize, isize)| size == 1 || stride > 0;
    view.is_empty() || is_aligned(view) && view.shape().into_iter().zip(view.strides()).all(goes_forward)
}
