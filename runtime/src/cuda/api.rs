//! The driver's functions, as a table that is filled once.
//!
//! The types are cudarc's, but not the calls: its wrappers panic on a missing symbol, and return an enum, which is
//! undefined behaviour for a status that is newer than its headers. So enums only go in, and all that comes out is an
//! integer. Each symbol names its version, whichever `cuda.h` cudarc follows, and a missing one fails only when it is called.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::mem::ManuallyDrop;
use std::sync::OnceLock;

use cudarc::driver::sys::{
    CUDA_MEMCPY2D, CUdevice_attribute, CUfunction_attribute, CUgraphExecUpdateResultInfo, CUjit_option, CUlaunchConfig,
    CUmemPool_attribute, CUmemPoolProps, CUpointer_attribute, CUstreamCaptureMode, CUtensorMapDataType,
    CUtensorMapFloatOOBfill, CUtensorMapInterleave, CUtensorMapL2promotion, CUtensorMapSwizzle,
};
use libloading::Library;
use mosaic_abi::Status;

use crate::{Error, Result};

/// Declares `Api` with one method for each function. Handles are `usize`, which has the layout of the driver's
/// pointers.
macro_rules! driver_api {
    ($($name:ident($($param:ident: $ty:ty),*);)*) => {
        #[allow(non_snake_case)]
        pub(crate) struct Api {
            $($name: Option<unsafe extern "C" fn($($ty),*) -> c_int>,)*
            cuGetErrorString: Option<unsafe extern "C" fn(c_int, *mut *const c_char) -> c_int>,
        }

        #[allow(non_snake_case, clippy::too_many_arguments)]
        impl Api {
            fn load() -> Option<Self> {
                // SAFETY: loading the driver runs its initialisers, which have no preconditions.
                let library = ManuallyDrop::new(unsafe { Library::new("libcuda.so.1") }.ok()?);
                Some(Self {
                    // SAFETY: the signature is the one in `cuda.h`, and the library is never unloaded.
                    $($name: unsafe { library.get(stringify!($name).as_bytes()).ok().map(|symbol| *symbol) },)*
                    // SAFETY: likewise.
                    cuGetErrorString: unsafe { library.get(b"cuGetErrorString").ok().map(|symbol| *symbol) },
                })
            }

            $(
                /// # Safety
                /// As the driver's documentation says.
                #[inline]
                pub unsafe fn $name(&self, $($param: $ty),*) -> Result<()> {
                    let function = self.$name.ok_or_else(|| missing(stringify!($name)))?;
                    // SAFETY: the caller's promise.
                    match unsafe { function($($param),*) } {
                        0 => Ok(()),
                        code => Err(self.failure(stringify!($name), code)),
                    }
                }
            )*
        }
    };
}

driver_api! {
    cuInit(flags: c_uint);
    cuDriverGetVersion(version: *mut c_int);
    cuDeviceGetCount(count: *mut c_int);
    cuDeviceGet(device: *mut c_int, ordinal: c_int);
    cuDeviceGetName(name: *mut c_char, capacity: c_int, device: c_int);
    cuDeviceGetAttribute(value: *mut c_int, attribute: CUdevice_attribute, device: c_int);
    cuDeviceTotalMem_v2(bytes: *mut usize, device: c_int);
    cuDevicePrimaryCtxGetState(device: c_int, flags: *mut c_uint, is_active: *mut c_int);
    cuDevicePrimaryCtxRetain(context: *mut usize, device: c_int);
    cuDevicePrimaryCtxRelease_v2(device: c_int);
    cuCtxGetCurrent(context: *mut usize);
    cuCtxGetDevice(device: *mut c_int);
    cuCtxPushCurrent_v2(context: usize);
    cuCtxPopCurrent_v2(context: *mut usize);
    cuCtxSynchronize();
    cuThreadExchangeStreamCaptureMode(mode: *mut c_uint);
    cuMemAlloc_v2(address: *mut u64, bytes: usize);
    cuMemAllocManaged(address: *mut u64, bytes: usize, flags: c_uint);
    cuMemFree_v2(address: u64);
    cuMemPoolCreate(pool: *mut usize, properties: *const CUmemPoolProps);
    cuMemPoolSetAttribute(pool: usize, attribute: CUmemPool_attribute, value: *const u64);
    cuMemPoolDestroy(pool: usize);
    cuMemAllocFromPoolAsync(address: *mut u64, bytes: usize, pool: usize, stream: usize);
    cuMemFreeAsync(address: u64, stream: usize);
    cuMemHostAlloc(address: *mut u64, bytes: usize, flags: c_uint);
    cuMemFreeHost(address: u64);
    cuMemHostRegister_v2(address: u64, bytes: usize, flags: c_uint);
    cuMemHostUnregister(address: u64);
    cuPointerGetAttributes(count: c_uint, attributes: *const CUpointer_attribute, values: *const *mut c_uint, address: u64);
    cuMemcpyAsync(to: u64, from: u64, bytes: usize, stream: usize);
    cuMemcpy2DAsync_v2(copy: *const CUDA_MEMCPY2D, stream: usize);
    cuMemsetD8Async(to: u64, value: u8, count: usize, stream: usize);
    cuMemsetD16Async(to: u64, value: u16, count: usize, stream: usize);
    cuMemsetD32Async(to: u64, value: u32, count: usize, stream: usize);
    cuMemsetD2D8Async(to: u64, pitch: usize, value: u8, width: usize, height: usize, stream: usize);
    cuMemsetD2D16Async(to: u64, pitch: usize, value: u16, width: usize, height: usize, stream: usize);
    cuMemsetD2D32Async(to: u64, pitch: usize, value: u32, width: usize, height: usize, stream: usize);
    cuStreamCreate(stream: *mut usize, flags: c_uint);
    cuStreamDestroy_v2(stream: usize);
    cuStreamSynchronize(stream: usize);
    cuStreamIsCapturing(stream: usize, status: *mut c_uint);
    cuStreamWaitEvent(stream: usize, event: usize, flags: c_uint);
    cuStreamBeginCapture_v2(stream: usize, mode: CUstreamCaptureMode);
    cuStreamEndCapture(stream: usize, graph: *mut usize);
    cuStreamGetCaptureInfo_v2(
        stream: usize, status: *mut c_uint, id: *mut u64, graph: *mut usize, nodes: *mut usize, count: *mut usize
    );
    cuUserObjectCreate(
        object: *mut usize, data: *mut c_void, destroy: unsafe extern "C" fn(*mut c_void), count: c_uint, flags: c_uint
    );
    cuUserObjectRelease(object: usize, count: c_uint);
    cuGraphRetainUserObject(graph: usize, object: usize, count: c_uint, flags: c_uint);
    cuGraphGetNodes(graph: usize, nodes: *mut usize, count: *mut usize);
    cuGraphDestroy(graph: usize);
    cuGraphInstantiateWithFlags(executable: *mut usize, graph: usize, flags: u64);
    cuGraphExecUpdate_v2(executable: usize, graph: usize, info: *mut CUgraphExecUpdateResultInfo);
    cuGraphLaunch(executable: usize, stream: usize);
    cuGraphExecDestroy(executable: usize);
    cuEventCreate(event: *mut usize, flags: c_uint);
    cuEventDestroy_v2(event: usize);
    cuEventRecord(event: usize, stream: usize);
    cuEventSynchronize(event: usize);
    cuEventQuery(event: usize);
    cuEventElapsedTime(milliseconds: *mut f32, start: usize, end: usize);
    cuModuleLoadDataEx(
        module: *mut usize, image: *const u8, count: c_uint, options: *const CUjit_option, values: *mut usize
    );
    cuModuleUnload(module: usize);
    cuModuleGetFunction(function: *mut usize, module: usize, name: *const c_char);
    cuFuncGetAttribute(value: *mut c_int, attribute: CUfunction_attribute, function: usize);
    cuFuncSetAttribute(function: usize, attribute: CUfunction_attribute, value: c_int);
    cuOccupancyMaxActiveClusters(count: *mut c_int, function: usize, config: *const CUlaunchConfig);
    cuOccupancyMaxPotentialClusterSize(blocks: *mut c_int, function: usize, config: *const CUlaunchConfig);
    cuLaunchKernelEx(config: *const CUlaunchConfig, function: usize, params: *mut *mut c_void, extra: *mut *mut c_void);
    cuTensorMapEncodeTiled(
        map: *mut c_void, dtype: CUtensorMapDataType, rank: u32, address: u64, shape: *const u64, strides: *const u64,
        tile: *const u32, steps: *const u32, interleave: CUtensorMapInterleave, swizzle: CUtensorMapSwizzle,
        l2: CUtensorMapL2promotion, fill: CUtensorMapFloatOOBfill
    );
}

#[cold]
fn missing(function: &str) -> Error {
    Error::new(Status::NO_DRIVER, format!("the CUDA driver has no function {function}"))
        .with_remedy("update NVIDIA's driver")
}

impl Api {
    /// The table, with the driver initialised.
    pub fn get() -> Result<&'static Self> {
        static API: OnceLock<Option<Api>> = OnceLock::new();
        let no_library = || Error::new(Status::NO_DRIVER, "the CUDA driver library, libcuda.so.1, was not found");
        let api = API.get_or_init(Self::load).as_ref().ok_or_else(no_library)?;
        // SAFETY: no preconditions, and it may be called any number of times.
        unsafe { api.cuInit(0)? };
        Ok(api)
    }

    #[cold]
    fn failure(&self, function: &str, code: c_int) -> Error {
        let function = function.trim_end_matches("_v2");
        let mut text = std::ptr::null();
        // SAFETY: it writes one pointer, to a static string.
        let described = self.cuGetErrorString.is_some_and(|describe| unsafe { describe(code, &mut text) } == 0);
        let message = if described && !text.is_null() {
            // SAFETY: the driver's strings end in a zero byte.
            format!("{function} failed: {}", unsafe { CStr::from_ptr(text) }.to_string_lossy())
        } else {
            format!("{function} failed")
        };
        Error::new(Status::from_code(code), message)
    }
}

/// Runs a call that gives its result through a pointer.
#[doc(hidden)]
pub fn out<T: Default>(call: impl FnOnce(*mut T) -> Result<()>) -> Result<T> {
    let mut value = T::default();
    call(&mut value).map(|()| value)
}
