//! What a kind of device must do. Everything above this trait is the same for every kind.

use std::any::Any;
use std::ffi::c_void;
use std::time::Duration;

use mosaic_abi::Artifact;
use mosaic_abi::artifact::{GpuModule, KernelInfo};
use mosaic_abi::backend::{Descriptor, Space, TensorMapSpec};

use crate::{Grid, Result};

/// A back end's name for a stream, an event, a module or a function.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[doc(hidden)]
pub struct Handle(pub usize);

/// A kernel that is ready to launch.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Function {
    pub handle: Handle,
    pub static_shared_bytes: usize,
    /// The largest block that its registers and its declared bounds allow.
    pub max_threads: usize,
}

/// Runs of bytes, each `pitch` bytes after the last.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Rows {
    pub address: u64,
    pub pitch: usize,
}

/// Whether a stream's work goes into a graph instead of running.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Capture {
    None,
    Active,
    /// A call that cannot be captured was made, and the capture has not been ended yet.
    Broken,
}

/// Capturing a stream's work as a graph, and launching that as an executable.
pub(crate) trait Graphs {
    fn begin_capture(&self, stream: Handle) -> Result<()>;
    fn capture_status(&self, stream: Handle) -> Result<Capture>;
    /// Ends the capture, even a broken one, and gives its graph.
    fn end_capture(&self, stream: Handle) -> Result<Handle>;
    fn is_graph_empty(&self, graph: Handle) -> Result<bool>;
    fn destroy_graph(&self, graph: Handle) -> Result<()>;

    fn instantiate(&self, graph: Handle) -> Result<Handle>;
    /// Gives the executable the arguments of `graph`. If the two differ in more, it gives false and changes nothing.
    fn update_executable(&self, executable: Handle, graph: Handle) -> Result<bool>;
    /// # Safety
    /// The modules and the memory that were captured are still there.
    unsafe fn launch_executable(&self, executable: Handle, stream: Handle) -> Result<()>;
    fn destroy_executable(&self, executable: Handle) -> Result<()>;
}

pub(crate) trait Backend: Graphs + Any + Send + Sync {
    /// Tells address spaces apart: memory of one back end is valid in another only if this is the same.
    fn identity(&self) -> usize;

    /// Allocates `bytes` bytes, which is not zero, aligned to 256.
    fn alloc(&self, space: Space, bytes: usize) -> Result<u64>;
    /// Frees an allocation once the work that was submitted so far no longer needs it.
    ///
    /// # Safety
    /// `address` came from `alloc` with the same `space`, and is not used again.
    unsafe fn free(&self, space: Space, address: u64) -> Result<()>;
    /// Lets kernels reach host memory.
    ///
    /// # Safety
    /// The range stays allocated until it is unregistered.
    unsafe fn register_host(&self, address: u64, bytes: usize) -> Result<()>;
    fn unregister_host(&self, address: u64) -> Result<()>;

    /// Copies `count` rows of `width` bytes, between any two kinds of memory. With several rows, both pitches are at
    /// least `width`.
    ///
    /// # Safety
    /// Host memory on either side is valid until the stream has done the copy.
    unsafe fn copy(&self, stream: Handle, to: Rows, from: Rows, width: usize, count: usize) -> Result<()>;
    /// Stores the low `size` bytes of `bits` at the start of `count` rows. `size` is 1, 2, 4 or 8.
    ///
    /// # Safety
    /// As for `copy`.
    unsafe fn fill(&self, stream: Handle, to: Rows, bits: u64, size: usize, count: usize) -> Result<()>;

    fn create_stream(&self) -> Result<Handle>;
    fn destroy_stream(&self, stream: Handle) -> Result<()>;
    fn synchronize(&self, stream: Handle) -> Result<()>;
    fn synchronize_device(&self) -> Result<()>;

    fn create_event(&self) -> Result<Handle>;
    /// One for which the host waits asleep, and does not spin.
    fn create_sleeping_event(&self) -> Result<Handle> {
        self.create_event()
    }
    fn destroy_event(&self, event: Handle) -> Result<()>;
    fn record_event(&self, event: Handle, stream: Handle) -> Result<()>;
    fn wait_for_event(&self, stream: Handle, event: Handle) -> Result<()>;
    fn synchronize_event(&self, event: Handle) -> Result<()>;
    fn is_event_done(&self, event: Handle) -> Result<bool>;
    fn elapsed(&self, start: Handle, end: Handle) -> Result<Duration>;

    /// Loads `module`, which belongs to `artifact`.
    fn load_module(&self, artifact: &Artifact, module: &GpuModule) -> Result<Handle>;
    fn unload_module(&self, module: Handle) -> Result<()>;
    /// Finds a kernel, and does all that must precede its first launch, so that launches are legal under capture.
    fn prepare_function(&self, module: Handle, kernel: &KernelInfo) -> Result<Function>;
    /// Launches a grid that has blocks.
    ///
    /// # Safety
    /// `params` points to a pointer to each parameter, and the kernel is safe to run with them.
    unsafe fn launch(&self, stream: Handle, function: &Function, grid: &Grid, params: *mut *mut c_void) -> Result<()>;

    fn encode_tensor_map(&self, spec: &TensorMapSpec) -> Result<Descriptor>;
}
