//! The streams and tensors of other crates, each behind the feature of its name.

#[cfg(feature = "cudarc")]
pub(crate) mod cudarc;
#[cfg(feature = "ndarray")]
mod ndarray;
#[cfg(feature = "safetensors")]
mod safetensors;
