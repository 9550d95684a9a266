//! Mosaic's compiler: MLIR text in, an [`Artifact`](mosaic_abi::Artifact) out. It never touches the CUDA driver.
//!
//! [`compile`] may be called from any number of threads at once. Without the feature `llvm`, this crate is only the caller's
//! side, and a prebuilt `mosaic-worker` compiles.

// The caller's side shares its types with the compiler, which alone builds some of them.
#![cfg_attr(not(feature = "llvm"), allow(dead_code, unused_imports))]

mod assembler;
#[cfg(feature = "llvm")]
mod batches;
#[cfg(feature = "llvm")]
mod callers_pass;
mod client;
#[cfg(feature = "llvm")]
mod compile;
mod compiled;
#[cfg(feature = "llvm")]
mod describe;
#[cfg(feature = "llvm")]
mod device;
#[cfg(feature = "llvm")]
mod dialect;
mod error;
#[cfg(feature = "llvm")]
mod host;
#[cfg(feature = "llvm")]
mod ir;
#[cfg(feature = "llvm")]
mod limits;
#[cfg(feature = "llvm")]
mod linalg;
#[cfg(feature = "llvm")]
mod llvm;
#[cfg(feature = "llvm")]
mod loops;
pub mod mlir22;
mod options;
#[doc(hidden)]
pub mod output;
#[cfg(feature = "llvm")]
mod passes;
#[cfg(feature = "llvm")]
mod pipeline;
#[cfg(feature = "llvm")]
mod ptx;
#[cfg(feature = "llvm")]
mod sim;
#[cfg(feature = "llvm")]
mod sites;
mod source;
#[cfg(feature = "llvm")]
mod spare;
#[cfg(feature = "llvm")]
mod tiles;
#[cfg(feature = "llvm")]
mod trace;
#[cfg(feature = "llvm")]
mod unit;
#[cfg(feature = "llvm")]
mod variants;
mod worker;

pub use assembler::{Assembler, fat_binary};
pub use client::{compile, run_passes, toolchain};
pub use compiled::Compiled;
pub use error::{Diagnostic, Error, Result, Severity, Stage};
pub use options::{Listing, Options};
pub use source::Source;
#[cfg(feature = "llvm")]
#[doc(hidden)]
pub use worker::act_as_worker;
