//! Mosaic is an MLIR-based GPU kernel toolkit.

pub use mosaic_abi::{Arch, Artifact, DType, Element, ErrorKind, ParseArchError, Status, artifact, bf16, f16};
#[cfg(feature = "jit")]
pub use mosaic_lowering as compiler;
pub use mosaic_runtime as runtime;
