//! Mosaic is an MLIR-based GPU kernel toolkit.
//!
//! ```
//! use mosaic::prelude::*;
//!
//! #[kernel]
//! fn saxpy(a: f32, x: &Tensor<f32, 1>, y: &mut Tensor<f32, 1>) {
//!     let i = thread::global_index();
//!     if i < y.len() {
//!         y[i] = a * x[i] + y[i];
//!     }
//! }
//!
//! # fn main() -> mosaic::Result<()> {
//! let device = Device::from_env()?;
//! let (stream, saxpy) = (device.stream()?, Engine::new(&device).load(saxpy)?);
//! let (x, mut y) = (stream.upload(&[1.0f32; 1000])?, stream.upload(&[3.0f32; 1000])?);
//! saxpy.launch(&stream, Grid::covering(1000, 256), (2.0, &x, &mut y))?;
//! assert_eq!(stream.download(&y)?, [5.0; 1000]);
//! # Ok(())
//! # }
//! ```

// The macros name this crate, and the operators' own kernels use them.
extern crate self as mosaic;

mod argument;
#[cfg(feature = "worker")]
mod cache;
#[cfg(feature = "candle")]
pub mod candle;
mod engine;
mod error;
mod kernel;
#[cfg(all(doctest, feature = "jit"))]
mod manual;
pub mod operator;
mod pack;
mod struct_buffer;
#[cfg(feature = "worker")]
pub mod tune;

#[doc(hidden)]
pub use argument::PlannedArgs;
pub use argument::{ArgList, Argument};
#[cfg(feature = "worker")]
pub use cache::{Cache, CacheStats, DiskCache, DiskUsage};
pub use engine::Engine;
pub use error::{Error, Result};
pub use kernel::Kernel;
pub use mosaic_abi::{
    Arch, Artifact, Bundle, DType, Element, ErrorKind, FileError, ParseArchError, Status, Target, artifact, bf16,
    f8e4m3, f8e5m2, f16,
};
pub use mosaic_dialect::{Feature, Features, MmaKind};
pub use mosaic_dsl as dsl;
#[doc(hidden)]
pub use mosaic_dsl::__private;
#[cfg(feature = "worker")]
pub use mosaic_lowering as compiler;
pub use mosaic_profiler as profile;
pub use mosaic_runtime as runtime;
pub use pack::Pack;
#[cfg(feature = "worker")]
pub use pack::Recorder;
pub use struct_buffer::StructBuffer;

/// What is needed to write a kernel and to launch it.
pub mod prelude {
    pub use mosaic_dsl::prelude::*;
    pub use mosaic_runtime::{Buffer, Device, Grid, Stream};

    #[cfg(feature = "worker")]
    pub use crate::tune::Autotuner;
    pub use crate::{Engine, StructBuffer};
}
