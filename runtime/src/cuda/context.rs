//! A CUDA context, our own or borrowed, and making it current for the length of a call.

use std::ffi::{CStr, c_int};
use std::sync::Mutex;

use cudarc::driver::sys::CUdevice_attribute::{self, *};
use cudarc::driver::sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
use mosaic_abi::{Arch, Status};

use super::DriverInfo;
use super::api::{Api, out};
use crate::info::Multiprocessor;
use crate::release::give_back;
use crate::{DeviceInfo, Error, Result};

pub(crate) struct Cuda {
    pub(super) api: &'static Api,
    pub(super) info: DeviceInfo,
    context: usize,
    /// The device whose primary context we retained. `None` for a borrowed context.
    retained: Option<c_int>,
    /// Whether there was no context before we opened it.
    has_made_context: bool,
    /// The `CUmemoryPool` of scratch memory, once there is any.
    pub(super) pool: Mutex<Option<usize>>,
}

impl Cuda {
    /// Opens a GPU's primary context, the one that the CUDA runtime, PyTorch and JAX use too.
    pub fn open(ordinal: usize) -> Result<Self> {
        let api = Api::get()?;
        let device = find(api, ordinal)?;
        let info = describe(api, device)?;
        // SAFETY: `device` is valid, and the call writes two integers.
        let is_active: c_int = out(|active| unsafe { api.cuDevicePrimaryCtxGetState(device, &mut 0, active) })?;
        // SAFETY: `device` is valid, and the call writes one pointer.
        let context = out(|context| unsafe { api.cuDevicePrimaryCtxRetain(context, device) })?;
        Ok(Self {
            api,
            info,
            context,
            retained: Some(device),
            has_made_context: is_active == 0,
            pool: Mutex::default(),
        })
    }

    /// # Safety
    /// `context` is a `CUcontext` that outlives the result, or zero for the thread's current one.
    pub unsafe fn borrow(context: usize) -> Result<Self> {
        let api = Api::get()?;
        // SAFETY: the call writes one pointer.
        let context = if context == 0 { out(|current| unsafe { api.cuCtxGetCurrent(current) })? } else { context };
        if context == 0 {
            return Err(Error::new(Status::INVALID_CONTEXT, "this thread has no current CUDA context to borrow"));
        }
        // SAFETY: the call writes one integer.
        let device = with_current(api, context, || out(|device| unsafe { api.cuCtxGetDevice(device) }))?;
        Ok(Self {
            api,
            info: describe(api, device)?,
            context,
            retained: None,
            has_made_context: false,
            pool: Mutex::default(),
        })
    }

    /// Describes a GPU without creating a context on it.
    pub fn describe(ordinal: usize) -> Result<DeviceInfo> {
        let api = Api::get()?;
        describe(api, find(api, ordinal)?)
    }

    pub fn info(&self) -> &DeviceInfo {
        &self.info
    }

    pub fn context(&self) -> usize {
        self.context
    }

    pub fn has_made_context(&self) -> bool {
        self.has_made_context
    }

    /// Whether kernels find registered host memory at the address that it has on the host.
    pub(super) fn keeps_host_addresses(&self) -> Result<bool> {
        let name = CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM;
        Ok(attribute(self.api, self.info.ordinal as c_int, name)? != 0)
    }

    /// Runs `call` with this context current, and leaves the thread's own as it was.
    #[inline]
    pub(super) fn enter<T>(&self, call: impl FnOnce(&Api) -> Result<T>) -> Result<T> {
        with_current(self.api, self.context, || call(self.api))
    }

    /// Like [`enter`](Self::enter), for a call into another of NVIDIA's libraries.
    pub fn within<T>(&self, call: impl FnOnce() -> Result<T>) -> Result<T> {
        self.enter(|_| call())
    }

    /// Like [`enter`](Self::enter), for a call that allocates, loads or frees. In a thread's usual mode, the driver refuses
    /// such a call while another library captures any stream, on any thread, and ruins that capture.
    pub(crate) fn enter_relaxed<T>(&self, call: impl FnOnce(&Api) -> Result<T>) -> Result<T> {
        self.enter(|api| {
            let mut mode = CU_STREAM_CAPTURE_MODE_RELAXED as u32;
            // SAFETY: the call swaps one integer.
            let mut swap = || unsafe { api.cuThreadExchangeStreamCaptureMode(&mut mode) };
            swap()?;
            let result = call(api);
            give_back(swap);
            result
        })
    }
}

impl Drop for Cuda {
    fn drop(&mut self) {
        self.destroy_pool();
        if let Some(device) = self.retained {
            // SAFETY: this balances the retain in `open`. Everything made in the context holds a reference to `self`.
            give_back(|| unsafe { self.api.cuDevicePrimaryCtxRelease_v2(device) });
        }
    }
}

#[inline]
fn with_current<T>(api: &Api, context: usize, call: impl FnOnce() -> Result<T>) -> Result<T> {
    // SAFETY: the call writes one pointer.
    if out(|current| unsafe { api.cuCtxGetCurrent(current) })? == context {
        return call();
    }
    // SAFETY: the context is alive as long as its `Cuda` is.
    unsafe { api.cuCtxPushCurrent_v2(context)? };
    let result = call();
    // A pop after a good push fails only while the driver shuts down. To report that in place of `result` would lose
    // a handle that the call has just made.
    // SAFETY: the call writes one pointer.
    give_back(|| unsafe { api.cuCtxPopCurrent_v2(&mut 0) });
    result
}

fn find(api: &Api, ordinal: usize) -> Result<c_int> {
    let count = DriverInfo::query()?.device_count;
    if ordinal >= count {
        let status = if count == 0 { Status::NO_DEVICE } else { Status::INVALID_DEVICE };
        return Err(Error::new(status, format!("there is no CUDA device {ordinal}; the driver sees {count}")));
    }
    // SAFETY: the call writes one integer.
    out(|device| unsafe { api.cuDeviceGet(device, ordinal as c_int) })
}

fn attribute(api: &Api, device: c_int, name: CUdevice_attribute) -> Result<u32> {
    // SAFETY: the call writes one integer.
    out(|value| unsafe { api.cuDeviceGetAttribute(value, name, device) }).map(c_int::unsigned_abs)
}

/// What one multiprocessor of a GPU holds at once.
#[doc(hidden)]
pub fn multiprocessor(ordinal: usize) -> Result<Multiprocessor> {
    let api = Api::get()?;
    let device = find(api, ordinal)?;
    let attribute = |name| attribute(api, device, name).map(|value| value as usize);
    Ok(Multiprocessor {
        threads: attribute(CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR)?,
        blocks: attribute(CU_DEVICE_ATTRIBUTE_MAX_BLOCKS_PER_MULTIPROCESSOR)?,
        shared_bytes: attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR)?,
        reserved_bytes: attribute(CU_DEVICE_ATTRIBUTE_RESERVED_SHARED_MEMORY_PER_BLOCK)?,
        kilohertz: attribute(CU_DEVICE_ATTRIBUTE_CLOCK_RATE)?,
    })
}

fn describe(api: &Api, device: c_int) -> Result<DeviceInfo> {
    let attribute = |name| attribute(api, device, name);
    let mut name = [0u8; 256];
    // SAFETY: the capacity leaves the last byte zero.
    unsafe { api.cuDeviceGetName(name.as_mut_ptr().cast(), 255, device)? };
    let name = CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned();
    let major = attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
    let minor = attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
    let arch = Arch::for_capability(major, minor).ok_or_else(|| {
        Error::new(Status::NOT_SUPPORTED, format!("{name} is sm_{major}{minor}, and Mosaic needs sm_75 or later"))
    })?;
    Ok(DeviceInfo {
        name,
        ordinal: device.unsigned_abs() as usize,
        arch,
        capability: (major, minor),
        multiprocessors: attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as usize,
        // SAFETY: the call writes one size.
        memory_bytes: out(|bytes| unsafe { api.cuDeviceTotalMem_v2(bytes, device) })?,
        l2_bytes: attribute(CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE)? as usize,
        max_shared_bytes: attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)? as usize,
    })
}
