//! Fast kernels for the usual operations of a neural network, written only in Mosaic's public kernel language.
//!
//! Each operation is one of the [`operators`], which a [`Library`] calls by name or through a typed method. A call chooses
//! a configuration from the shapes, compiles that on first use, and submits it to a stream.

// Without their bodies, the kernels use little of what was written for them.
#![cfg_attr(not(feature = "trace"), allow(unused))]

mod activation;
mod attention;
mod column_sums;
mod counting_sort;
mod cross_entropy;
mod element;
mod elementwise;
mod embedding;
mod epilogue;
mod finish;
mod fp8;
mod fused_decode;
mod gated_mlp;
mod gemm;
mod gemv;
mod grouped;
mod hopper;
mod int4;
mod library;
mod linear;
mod moe;
mod norms;
#[doc(hidden)]
pub mod precompiled;
mod registry;
mod rope;
mod row_gradient;
mod rows;
mod sampling;
mod softmax;
mod split_k;

pub use attention::{AttentionOptions, DecodeOptions, Term};
pub use element::{GemmElement, Half, Real};
pub use gemm::{Fused, Place};
pub use library::Library;
pub use mosaic::operator::{Args, Error, Result};
pub use registry::operators;

#[cfg(doctest)]
#[doc = include_str!("../../docs/precompiled.md")]
mod precompiled_manual {}

#[cfg(doctest)]
#[doc = include_str!("../../docs/kernels.md")]
mod manual {}

#[cfg(doctest)]
#[doc = include_str!("../../docs/operators.md")]
mod operators_manual {}

#[cfg(doctest)]
#[doc = include_str!("../../docs/attention.md")]
mod attention_manual {}

#[cfg(all(doctest, feature = "candle"))]
#[doc = include_str!("../../docs/candle.md")]
mod candle_manual {}

#[cfg(doctest)]
#[doc = include_str!("../../docs/ecosystem.md")]
mod ecosystem_manual {}
