//! [`Backend`] in terms of driver calls.

use std::ffi::c_void;
use std::ptr::{null, null_mut};
use std::time::Duration;

use cudarc::driver::sys::CUevent_flags::{CU_EVENT_BLOCKING_SYNC, CU_EVENT_DISABLE_TIMING};
use cudarc::driver::sys::CUmemAttach_flags::CU_MEM_ATTACH_GLOBAL;
use cudarc::driver::sys::CUmemorytype::*;
use cudarc::driver::sys::CUpointer_attribute::*;
use cudarc::driver::sys::CUstream_flags::CU_STREAM_NON_BLOCKING;
use cudarc::driver::sys::{
    CU_MEMHOSTALLOC_DEVICEMAP, CU_MEMHOSTALLOC_PORTABLE, CU_MEMHOSTREGISTER_DEVICEMAP, CUDA_MEMCPY2D,
};
use mosaic_abi::artifact::{GpuModule, KernelInfo};
use mosaic_abi::backend::Space;
use mosaic_abi::backend::{Descriptor, TensorMapSpec};
use mosaic_abi::{Artifact, Status};

use super::api::{Api, out};
use super::{Cuda, launch, module, tensor_map};
use crate::backend::{Backend, Function, Handle, Rows};
use crate::{Error, Grid, Result};

impl Cuda {
    /// Like `enter`, for a call that puts work into `stream`, which a profile then shows under that stream's name.
    pub(super) fn submit(&self, stream: Handle, call: impl FnOnce(&Api) -> Result<()>) -> Result<()> {
        self.enter(call)?;
        if let Some(observer) = crate::hooks::work::observer() {
            observer.submitted(self.context(), stream);
        }
        Ok(())
    }

    /// Whether `address` is in a GPU's own memory, which the host cannot read.
    pub(crate) fn is_device_only(&self, address: u64) -> Result<bool> {
        let asked = [CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_IS_MANAGED];
        let (mut memory_type, mut is_managed) = (0, 0);
        let values = [&raw mut memory_type, &raw mut is_managed];
        // SAFETY: the call writes at most one integer for each attribute, and takes any address.
        self.enter(|api| unsafe { api.cuPointerGetAttributes(2, asked.as_ptr(), values.as_ptr(), address) })?;
        Ok(memory_type == CU_MEMORYTYPE_DEVICE as u32 && is_managed == 0)
    }
}

impl Backend for Cuda {
    fn identity(&self) -> usize {
        self.context()
    }

    fn alloc(&self, space: Space, bytes: usize) -> Result<u64> {
        let mapped = CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP;
        let global = CU_MEM_ATTACH_GLOBAL as u32;
        self.enter_relaxed(|api| {
            // SAFETY: each call writes one address.
            out(|address| unsafe {
                match space {
                    Space::Device => api.cuMemAlloc_v2(address, bytes),
                    Space::Pinned => api.cuMemHostAlloc(address, bytes, mapped),
                    Space::Managed => api.cuMemAllocManaged(address, bytes, global),
                }
            })
        })
    }

    unsafe fn free(&self, space: Space, address: u64) -> Result<()> {
        // SAFETY: the caller's promise. Both calls wait for the work that was submitted. The header says only that they
        // may, so a test on the GPU checks it: to wait here would ruin any capture in the context.
        self.enter_relaxed(|api| unsafe {
            match space {
                Space::Device | Space::Managed => api.cuMemFree_v2(address),
                Space::Pinned => api.cuMemFreeHost(address),
            }
        })
    }

    unsafe fn register_host(&self, address: u64, bytes: usize) -> Result<()> {
        if !self.keeps_host_addresses()? {
            return Err(Error::new(Status::NOT_SUPPORTED, "this GPU cannot reach host memory at the host's address"));
        }
        // SAFETY: the caller's promise.
        self.enter_relaxed(|api| unsafe { api.cuMemHostRegister_v2(address, bytes, CU_MEMHOSTREGISTER_DEVICEMAP) })
    }

    fn unregister_host(&self, address: u64) -> Result<()> {
        // SAFETY: the driver checks the address.
        self.enter_relaxed(|api| unsafe { api.cuMemHostUnregister(address) })
    }

    unsafe fn copy(&self, stream: Handle, to: Rows, from: Rows, width: usize, count: usize) -> Result<()> {
        let rows = || CUDA_MEMCPY2D {
            srcXInBytes: 0,
            srcY: 0,
            srcMemoryType: CU_MEMORYTYPE_UNIFIED,
            srcHost: null(),
            srcDevice: from.address,
            srcArray: null_mut(),
            srcPitch: from.pitch,
            dstXInBytes: 0,
            dstY: 0,
            dstMemoryType: CU_MEMORYTYPE_UNIFIED,
            dstHost: null_mut(),
            dstDevice: to.address,
            dstArray: null_mut(),
            dstPitch: to.pitch,
            WidthInBytes: width,
            Height: count,
        };
        // SAFETY: the caller's promise.
        self.submit(stream, |api| unsafe {
            match count {
                1 => api.cuMemcpyAsync(to.address, from.address, width, stream.0),
                _ => api.cuMemcpy2DAsync_v2(&rows(), stream.0),
            }
        })
    }

    unsafe fn fill(&self, stream: Handle, to: Rows, bits: u64, size: usize, count: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        self.submit(stream, |api| unsafe { fill(api, stream.0, to, bits, size, count) })
    }

    fn create_stream(&self) -> Result<Handle> {
        let flags = CU_STREAM_NON_BLOCKING as u32;
        // SAFETY: the call writes one handle.
        self.enter(|api| out(|stream| unsafe { api.cuStreamCreate(stream, flags) })).map(Handle)
    }

    fn destroy_stream(&self, stream: Handle) -> Result<()> {
        // SAFETY: here and below, a handle is alive as long as the object that holds it.
        self.enter(|api| unsafe { api.cuStreamDestroy_v2(stream.0) })
    }

    fn synchronize(&self, stream: Handle) -> Result<()> {
        // SAFETY: the handle is alive.
        self.enter(|api| unsafe { api.cuStreamSynchronize(stream.0) })
    }

    fn synchronize_device(&self) -> Result<()> {
        // SAFETY: no preconditions.
        self.enter(|api| unsafe { api.cuCtxSynchronize() })
    }

    fn create_event(&self) -> Result<Handle> {
        // SAFETY: the call writes one handle.
        self.enter(|api| out(|event| unsafe { api.cuEventCreate(event, 0) })).map(Handle)
    }

    fn create_sleeping_event(&self) -> Result<Handle> {
        let flags = CU_EVENT_BLOCKING_SYNC as u32 | CU_EVENT_DISABLE_TIMING as u32;
        // SAFETY: the call writes one handle.
        self.enter(|api| out(|event| unsafe { api.cuEventCreate(event, flags) })).map(Handle)
    }

    fn destroy_event(&self, event: Handle) -> Result<()> {
        // SAFETY: the handle is alive.
        self.enter(|api| unsafe { api.cuEventDestroy_v2(event.0) })
    }

    fn record_event(&self, event: Handle, stream: Handle) -> Result<()> {
        // SAFETY: the handles are alive.
        self.enter(|api| unsafe { api.cuEventRecord(event.0, stream.0) })
    }

    fn wait_for_event(&self, stream: Handle, event: Handle) -> Result<()> {
        // SAFETY: the handles are alive.
        self.enter(|api| unsafe { api.cuStreamWaitEvent(stream.0, event.0, 0) })
    }

    fn synchronize_event(&self, event: Handle) -> Result<()> {
        // SAFETY: the handle is alive.
        self.enter_relaxed(|api| unsafe { api.cuEventSynchronize(event.0) })
    }

    fn is_event_done(&self, event: Handle) -> Result<bool> {
        // SAFETY: the handle is alive.
        match self.enter_relaxed(|api| unsafe { api.cuEventQuery(event.0) }) {
            Err(error) if error.status() == Status::NOT_READY => Ok(false),
            other => other.map(|()| true),
        }
    }

    fn elapsed(&self, start: Handle, end: Handle) -> Result<Duration> {
        // SAFETY: the handles are alive, and the call writes one float.
        let milliseconds = self.enter(|api| out(|time| unsafe { api.cuEventElapsedTime(time, start.0, end.0) }))?;
        Ok(Duration::try_from_secs_f64(f64::from(milliseconds) / 1e3).unwrap_or_default())
    }

    fn load_module(&self, artifact: &Artifact, gpu_module: &GpuModule) -> Result<Handle> {
        self.enter_relaxed(|api| module::load(api, &self.info, artifact, gpu_module))
    }

    fn unload_module(&self, module: Handle) -> Result<()> {
        // SAFETY: the handle is alive.
        self.enter_relaxed(|api| unsafe { api.cuModuleUnload(module.0) })
    }

    fn prepare_function(&self, module: Handle, kernel: &KernelInfo) -> Result<Function> {
        self.enter_relaxed(|api| module::prepare_function(api, &self.info, module, kernel))
    }

    unsafe fn launch(&self, stream: Handle, function: &Function, grid: &Grid, params: *mut *mut c_void) -> Result<()> {
        // SAFETY: the caller's promise.
        let launch = |api: &Api| unsafe { launch::launch(api, stream, function, grid, params) };
        // The driver takes the context from the stream, which spares entering it. The handles up to 2 are the default
        // streams of whichever context is current.
        match (stream.0 > 2).then(|| launch(self.api)) {
            Some(Err(error)) if error.status() == Status::INVALID_CONTEXT => self.enter(launch),
            result => result.unwrap_or_else(|| self.enter(launch)),
        }
    }

    fn encode_tensor_map(&self, spec: &TensorMapSpec) -> Result<Descriptor> {
        self.enter(|api| tensor_map::encode(api, spec))
    }
}

/// # Safety
/// As for [`Backend::fill`].
unsafe fn fill(api: &Api, stream: usize, to: Rows, bits: u64, size: usize, count: usize) -> Result<()> {
    let Rows { address, pitch } = to;
    let (low, high) = (bits as u32, (bits >> 32) as u32);
    // SAFETY: the caller's promise.
    unsafe {
        match (size, pitch == size) {
            (1, true) => api.cuMemsetD8Async(address, bits as u8, count, stream),
            (2, true) => api.cuMemsetD16Async(address, bits as u16, count, stream),
            (4, true) => api.cuMemsetD32Async(address, low, count, stream),
            (1, false) => api.cuMemsetD2D8Async(address, pitch, bits as u8, 1, count, stream),
            (2, false) => api.cuMemsetD2D16Async(address, pitch, bits as u16, 1, count, stream),
            (4, false) => api.cuMemsetD2D32Async(address, pitch, low, 1, count, stream),
            (_, true) if low == high => api.cuMemsetD32Async(address, low, count.saturating_mul(2), stream),
            // The driver has no 64-bit fill, so each half is a column of its own.
            _ => {
                api.cuMemsetD2D32Async(address, pitch, low, 1, count, stream)?;
                api.cuMemsetD2D32Async(address.wrapping_add(4), pitch, high, 1, count, stream)
            }
        }
    }
}
