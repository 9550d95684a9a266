//! Mosaic's compiler: MLIR text in, an [`Artifact`](mosaic_abi::Artifact) out. It never touches the CUDA driver.
//!
//! [`compile`] may be called from any number of threads at once.

mod assembler;
mod batches;
mod callers_pass;
mod compile;
mod compiled;
mod describe;
mod device;
mod dialect;
mod error;
mod host;
mod ir;
mod limits;
mod linalg;
mod llvm;
mod loops;
pub mod mlir22;
mod options;
#[doc(hidden)]
pub mod output;
mod passes;
mod pipeline;
mod ptx;
mod sim;
mod sites;
mod source;
mod spare;
mod tiles;
mod trace;
mod unit;
mod variants;
mod worker;

pub use assembler::{Assembler, fat_binary};
pub use compile::{compile, run_passes, toolchain};
pub use compiled::Compiled;
pub use error::{Diagnostic, Error, Result, Severity, Stage};
pub use options::{Listing, Options};
pub use source::Source;
