//! Fast kernels for the usual operations of a neural network, written only in Mosaic's public kernel language.
//!
//! Each operation is one method of [`Library`]. It chooses a configuration from the shapes, compiles that on first use,
//! and submits it to a stream.

mod attention;
mod check;
mod decode;
mod element;
mod epilogue;
mod error;
mod gemm;
mod library;
mod rows;

pub use attention::AttentionOptions;
pub use decode::DecodeOptions;
pub use element::{GemmElement, Half, Real};
pub use error::{Error, Result};
pub use gemm::{Fused, Place};
pub use library::Library;

#[cfg(doctest)]
#[doc = include_str!("../../docs/kernels.md")]
mod manual {}
