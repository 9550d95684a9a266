//! Mosaic's kernel language. A kernel is Rust that runs once, on the host, and records what each thread is to do.
//! The record is printed as MLIR. This crate links neither LLVM nor CUDA.
//!
//! The base is a typed builder: [`KernelDef::trace`], [`Val`], [`Var`], [`Tensor`], [`Tile`] and [`flow`]. The attributes
//! [`kernel`] and [`device`] rewrite Rust's own syntax into calls to it. [`ir`] is for libraries that add new kinds of
//! values.
//!
//! The attributes refer to the crate `mosaic`. To use them with this crate alone, put
//! `extern crate mosaic_dsl as mosaic;` in the crate's root.

#[doc(hidden)]
#[path = "expansion/mod.rs"]
pub mod __private;
mod definition;
mod dynamic;
mod error;
pub mod flow;
pub mod ir;
mod library;
mod memory;
mod plain;
mod ptx;
mod region;
mod report;
mod scopes;
mod tile;
mod traced;
mod val;
mod var;

#[doc(hidden)]
pub use definition::KernelText;
pub use definition::{IntoKernelDef, KernelDef, Param, Signature, require};
pub use dynamic::{DynParams, DynTensor, DynType, DynVal};
pub use error::TraceError;
pub use flow::steps::Steps;
pub use library::{Consumer, Philox, Pipeline, Positions, Producer, Scheduler, Slot};
pub use memory::{
    Aligned, Atomic, AtomicRef, Coordinate, Coordinates, GridBarrier, Layout, MemoryOrder, MemoryScope, Shared,
    Strided, StructTensor, SubTensor, Tensor, UnitStride,
};
pub use mosaic_dsl_macros::{device, kernel};
pub use plain::Plain;
pub use ptx::{PtxOutputs, inline_ptx};
pub use region::Region;
pub use report::{Assertion, Show, check, print};
pub use scopes::{block, cluster, grid, thread, warp, warpgroup};
pub use tile::mma::{self, Accumulator};
pub use tile::{
    Barrier, Barriers, Masked, NamedBarrier, Operand, Origin, Reduction, RowOrigin, Scope, Shape, SharedTile, Stages,
    Storable, Swizzle, Tile, TileElement, TileIndex, Transposed, dot, dot_scaled, dot_tf32, dot_tf32x3, masked,
    reduce_commutative, reduce_with, scan_reversed_with, scan_with, tma,
};
pub use traced::{IntoTraced, Traced};
pub use val::scalar::{Bits, Float, Int, Number, Scalar, Signed};
pub use val::{IntoVal, Val, val};
pub use var::{Edit, Var};

/// What a kernel's source needs.
pub mod prelude {
    pub use mosaic_abi::{bf16, f8e4m3, f8e5m2, f16};

    pub use crate::cluster::Axis;
    pub use crate::library::Philox;
    pub use crate::memory::{GridBarrier, MemoryOrder, MemoryScope, StructTensor};
    pub use crate::{
        Accumulator, Aligned, Barrier, Barriers, Float, Int, IntoVal, Layout, NamedBarrier, Number, Pipeline,
        Reduction, Scheduler, Scope, Shape, Shared, SharedTile, Stages, Storable, Swizzle, Tensor, Tile, UnitStride,
        Val, Var, block, cluster, comptime, device, dot, dot_scaled, dot_tf32, dot_tf32x3, grid, kernel, masked, mma,
        reduce_commutative, reduce_with, scan_reversed_with, scan_with, thread, tma, val, warp, warpgroup,
    };
}

/// Leaves an expression in a kernel as ordinary Rust, which runs while the kernel is traced.
///
/// `comptime!(assert!(tile % 8 == 0))` fails the trace, and `comptime!(mode as u32)` casts an enum.
#[macro_export]
macro_rules! comptime {
    ($($code:tt)*) => {{ $($code)* }};
}
