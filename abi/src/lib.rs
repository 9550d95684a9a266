//! What Mosaic's compiler, runtime and simulator agree on, defined once: architectures, element types, status codes and
//! errors, grids, the artifact, and the functions that generated code calls.

mod arch;
pub mod artifact;
#[doc(hidden)]
pub mod backend;
mod dtype;
mod error;
mod error_kind;
#[doc(hidden)]
pub mod fault;
mod file;
mod fp8;
mod grid;
#[doc(hidden)]
pub mod regions;
#[doc(hidden)]
pub mod rounding;
#[doc(hidden)]
pub mod rt;
mod scalar;
#[doc(hidden)]
pub mod sim;
mod status;
mod target;
#[doc(hidden)]
pub mod variant;

pub use arch::{Arch, ParseArchError};
pub use artifact::Artifact;
pub use dtype::{DType, Element};
pub use error::{Error, Result};
pub use error_kind::ErrorKind;
pub use file::{Bundle, FileError};
pub use fp8::{f8e4m3, f8e5m2};
pub use grid::{Dim3, Grid};
pub use half::{bf16, f16};
pub use scalar::Scalar;
pub use status::Status;
pub use target::Target;
