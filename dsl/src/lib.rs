//! Mosaic's kernel language. A kernel is Rust that runs once, on the host, and records what each thread is to do.
//! The record is printed as MLIR. This crate links neither LLVM nor CUDA.
//!
//! The base is a typed builder: [`KernelDef::trace`], [`Val`], [`Var`], [`Tensor`] and [`flow`]. The attributes
//! [`kernel`] and [`device`] rewrite Rust's own syntax into calls to it. [`ir`] is for libraries that add new kinds of
//! values.
//!
//! The attributes refer to the crate `mosaic`. To use them with this crate alone, put
//! `extern crate mosaic_dsl as mosaic;` in the crate's root.

#[doc(hidden)]
#[path = "expansion/mod.rs"]
pub mod __private;
mod definition;
mod error;
pub mod flow;
pub mod ir;
mod memory;
mod report;
mod scopes;
mod traced;
mod val;
mod var;

pub use definition::{IntoKernelDef, KernelDef, Param, Signature, require};
pub use error::TraceError;
pub use flow::steps::Steps;
pub use memory::{Aligned, Atomic, Coordinates, Layout, Shared, Strided, Tensor, UnitStride};
pub use mosaic_dsl_macros::{device, kernel};
pub use report::{Show, check, print};
pub use scopes::{block, grid, thread, warp};
pub use traced::{IntoTraced, Traced};
pub use val::scalar::{Bits, Float, Int, Number, Scalar, Signed};
pub use val::{IntoVal, Val, val};
pub use var::Var;

/// What a kernel's source needs.
pub mod prelude {
    pub use mosaic_abi::{bf16, f16};

    pub use crate::{
        Aligned, Float, Int, IntoVal, Layout, Number, Shared, Tensor, UnitStride, Val, Var, block, comptime, device,
        grid, kernel, thread, val, warp,
    };
}

/// Leaves an expression in a kernel as ordinary Rust, which runs while the kernel is traced.
///
/// `comptime!(assert!(tile % 8 == 0))` fails the trace, and `comptime!(mode as u32)` casts an enum.
#[macro_export]
macro_rules! comptime {
    ($($code:tt)*) => {{ $($code)* }};
}
