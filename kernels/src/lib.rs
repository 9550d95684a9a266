//! Fast kernels for the usual operations of a neural network, written only in Mosaic's public kernel language.
//!
//! Each operation is one method of [`Library`]. It chooses a configuration from the shapes, compiles that on first use,
//! and submits it to a stream.

mod attention;
mod check;
mod decode;
mod element;
mod epilogue;
mod gemm;
mod gemv;
mod library;
mod registry;
mod rows;
mod softmax;

pub use attention::AttentionOptions;
pub use decode::DecodeOptions;
pub use element::{GemmElement, Half, Real};
pub use gemm::{Fused, Place};
pub use library::Library;
pub use mosaic::operator::{Args, Error, Result};
pub use registry::operators;

#[cfg(doctest)]
#[doc = include_str!("../../docs/kernels.md")]
mod manual {}
