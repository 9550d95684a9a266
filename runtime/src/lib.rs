//! Devices, streams, buffers and launches. This crate loads what the compiler made, and links no LLVM.
//!
//! The CUDA driver is loaded at run time, so a program that uses this crate starts on a machine with no GPU. Every
//! failure is an [`Error`].

mod arg;
mod backend;
mod commands;
mod counters;
mod cuda;
mod declared_maps;
mod device;
mod event;
mod fault;
mod finished;
mod foreign;
#[doc(hidden)]
pub mod hooks;
mod host;
mod info;
mod kernel;
mod limits;
mod memory;
mod names;
mod platform;
mod program;
mod registry;
mod release;
mod signature;
mod sim;
mod stream;
mod tensor_map;
mod unreported;
mod variants;

pub use arg::Arg;
#[doc(hidden)]
pub use arg::{check_count, lay_out_struct};
pub use commands::{CommandBuffer, CustomCall, CustomCalls, HandlerError, Split, Update};
pub use cuda::DriverInfo;
pub use device::{Device, DeviceChoice};
pub use event::Event;
pub use finished::Finished;
#[cfg(feature = "cudarc")]
pub use foreign::cudarc::{CudarcSlice, Slices};
pub use host::{Entry, HostTensor, Value};
pub use info::DeviceInfo;
pub use kernel::Kernel;
pub use memory::{AsView, AsViewMut, Buffer, Exclusive, Pinned, RawBuffer, RawView, Scratch, Shared, View, ViewMut};
pub use mosaic_abi::{Dim3, Error, Grid, Result, Scalar};
#[doc(hidden)]
pub use mosaic_process as process;
pub use mosaic_simulator::{AccessPattern, PatternKind, SimOptions};
pub use platform::Platform;
pub use program::Program;
pub use stream::Stream;
pub use tensor_map::{Swizzle, TensorMap, TensorMapOptions};
#[doc(hidden)]
pub use variants::Recompile;
