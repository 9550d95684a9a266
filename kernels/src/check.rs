//! Checks of arguments, whose errors name the operation and the parameter.

#[allow(unused_imports)]
pub(crate) use mosaic::operator::{Access, Check, VECTOR_BYTES, absent, has_unit_stride, is_aligned, is_copyable};

/// Launches a kernel's version for the tensor layout that an [`Access`] allows, which is its last type parameter. It
/// starts early, so it must call `grid::wait_for_previous`.
#[allow(unused_macros)]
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
#[allow(unused_imports)]
pub(crate) use launch_for;
