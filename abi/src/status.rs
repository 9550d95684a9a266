use std::fmt;

/// The `i32` that every entry point and every `mosaic_rt_*` function returns.
///
/// Zero is success, a `CUresult` passes through unchanged, and Mosaic's own codes start at 10,000. It wraps an
/// integer rather than being an enum, because a newer driver returns codes that no list here has.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
#[repr(transparent)]
pub struct Status(i32);

macro_rules! own_statuses {
    ($($(#[$doc:meta])* $code:literal $name:ident,)*) => {
        impl Status {
            $($(#[$doc])* pub const $name: Self = Self($code);)*
        }

        const fn own_name(code: i32) -> Option<&'static str> {
            match code {
                $($code => Some(concat!("MOSAIC_ERROR_", stringify!($name))),)*
                _ => None,
            }
        }
    };
}

own_statuses! {
    /// The CUDA driver library is missing, or lacks a function.
    10_000 NO_DRIVER,
    /// An argument does not fit its parameter, or a view does not fit its buffer.
    10_001 INVALID_ARGUMENT,
    /// An assertion or a bounds check failed, in a kernel or in host code.
    10_002 CHECK_FAILED,
    /// The artifact is damaged, or was not made for this device.
    10_003 INVALID_ARTIFACT,
    /// The host is out of memory.
    10_004 HOST_OUT_OF_MEMORY,
    /// The program's output could not be written.
    10_005 OUTPUT_FAILED,
    /// Mosaic panicked, and the panic was caught.
    10_006 PANIC,
    /// The program did not compile.
    10_007 COMPILE_FAILED,
    /// The host ended the call early, as Python does for Ctrl-C.
    10_008 INTERRUPTED,
    /// A custom call's handler returned an error of its own.
    10_020 CUSTOM_CALL_FAILED,
    /// CUPTI is missing, or does not work with this driver or GPU.
    10_030 NO_PROFILER,
    /// Another profiler holds CUPTI.
    10_031 PROFILER_BUSY,
    /// The simulator found two conflicting accesses that nothing orders.
    10_100 DATA_RACE,
    /// The simulator found threads that wait for something that never happens.
    10_101 DEADLOCK,
    /// The simulator found a read of shared memory that nothing had written.
    10_102 UNINITIALIZED_READ,
}

macro_rules! cuda_statuses {
    ($($code:literal $name:ident,)*) => {
        impl Status {
            $(
                #[doc = concat!("`CUDA_ERROR_", stringify!($name), "`.")]
                pub const $name: Self = Self($code);
            )*
        }

        const fn cuda_name(code: i32) -> Option<&'static str> {
            match code {
                0 => Some("CUDA_SUCCESS"),
                $($code => Some(concat!("CUDA_ERROR_", stringify!($name))),)*
                _ => None,
            }
        }
    };
}

cuda_statuses! {
    1 INVALID_VALUE, 2 OUT_OF_MEMORY, 3 NOT_INITIALIZED, 4 DEINITIALIZED, 5 PROFILER_DISABLED,
    6 PROFILER_NOT_INITIALIZED, 7 PROFILER_ALREADY_STARTED, 8 PROFILER_ALREADY_STOPPED, 34 STUB_LIBRARY,
    36 CALL_REQUIRES_NEWER_DRIVER, 46 DEVICE_UNAVAILABLE, 47 MULTICAST_RESOURCE_FULL,
    100 NO_DEVICE, 101 INVALID_DEVICE, 102 DEVICE_NOT_LICENSED,
    200 INVALID_IMAGE, 201 INVALID_CONTEXT, 202 CONTEXT_ALREADY_CURRENT, 205 MAP_FAILED, 206 UNMAP_FAILED,
    207 ARRAY_IS_MAPPED, 208 ALREADY_MAPPED, 209 NO_BINARY_FOR_GPU, 210 ALREADY_ACQUIRED, 211 NOT_MAPPED,
    212 NOT_MAPPED_AS_ARRAY, 213 NOT_MAPPED_AS_POINTER, 214 ECC_UNCORRECTABLE, 215 UNSUPPORTED_LIMIT,
    216 CONTEXT_ALREADY_IN_USE, 217 PEER_ACCESS_UNSUPPORTED, 218 INVALID_PTX, 219 INVALID_GRAPHICS_CONTEXT,
    220 NVLINK_UNCORRECTABLE, 221 JIT_COMPILER_NOT_FOUND, 222 UNSUPPORTED_PTX_VERSION, 223 JIT_COMPILATION_DISABLED,
    224 UNSUPPORTED_EXEC_AFFINITY, 225 UNSUPPORTED_DEVSIDE_SYNC, 226 CONTAINED, 227 INSUFFICIENT_LOADER_VERSION,
    300 INVALID_SOURCE,
    301 FILE_NOT_FOUND, 302 SHARED_OBJECT_SYMBOL_NOT_FOUND, 303 SHARED_OBJECT_INIT_FAILED, 304 OPERATING_SYSTEM,
    400 INVALID_HANDLE, 401 ILLEGAL_STATE, 402 LOSSY_QUERY, 500 NOT_FOUND, 600 NOT_READY, 700 ILLEGAL_ADDRESS,
    701 LAUNCH_OUT_OF_RESOURCES, 702 LAUNCH_TIMEOUT, 703 LAUNCH_INCOMPATIBLE_TEXTURING,
    704 PEER_ACCESS_ALREADY_ENABLED, 705 PEER_ACCESS_NOT_ENABLED, 708 PRIMARY_CONTEXT_ACTIVE,
    709 CONTEXT_IS_DESTROYED, 710 ASSERT, 711 TOO_MANY_PEERS, 712 HOST_MEMORY_ALREADY_REGISTERED,
    713 HOST_MEMORY_NOT_REGISTERED, 714 HARDWARE_STACK_ERROR, 715 ILLEGAL_INSTRUCTION, 716 MISALIGNED_ADDRESS,
    717 INVALID_ADDRESS_SPACE, 718 INVALID_PC, 719 LAUNCH_FAILED, 720 COOPERATIVE_LAUNCH_TOO_LARGE,
    721 TENSOR_MEMORY_LEAK, 800 NOT_PERMITTED, 801 NOT_SUPPORTED, 802 SYSTEM_NOT_READY, 803 SYSTEM_DRIVER_MISMATCH,
    804 COMPAT_NOT_SUPPORTED_ON_DEVICE, 805 MPS_CONNECTION_FAILED, 806 MPS_RPC_FAILURE, 807 MPS_SERVER_NOT_READY,
    808 MPS_MAX_CLIENTS_REACHED, 809 MPS_MAX_CONNECTIONS_REACHED, 810 MPS_CLIENT_TERMINATED, 811 CDP_NOT_SUPPORTED,
    812 CDP_VERSION_MISMATCH, 900 STREAM_CAPTURE_UNSUPPORTED, 901 STREAM_CAPTURE_INVALIDATED,
    902 STREAM_CAPTURE_MERGE, 903 STREAM_CAPTURE_UNMATCHED, 904 STREAM_CAPTURE_UNJOINED, 905 STREAM_CAPTURE_ISOLATION,
    906 STREAM_CAPTURE_IMPLICIT, 907 CAPTURED_EVENT, 908 STREAM_CAPTURE_WRONG_THREAD, 909 TIMEOUT,
    910 GRAPH_EXEC_UPDATE_FAILURE, 911 EXTERNAL_DEVICE, 912 INVALID_CLUSTER_SIZE, 913 FUNCTION_NOT_LOADED,
    914 INVALID_RESOURCE_TYPE, 915 INVALID_RESOURCE_CONFIGURATION, 916 KEY_ROTATION, 917 STREAM_DETACHED,
    918 GRAPH_RECAPTURE_FAILURE, 919 FABRIC_NOT_READY, 999 UNKNOWN,
}

impl Status {
    /// Success.
    pub const OK: Self = Self(0);

    /// The status with this code.
    pub const fn from_code(code: i32) -> Self {
        Self(code)
    }

    /// The integer.
    pub const fn code(self) -> i32 {
        self.0
    }

    /// The name, such as `CUDA_ERROR_INVALID_VALUE`, or `None` for a code newer than this release.
    pub const fn name(self) -> Option<&'static str> {
        match cuda_name(self.0) {
            None => own_name(self.0),
            name => name,
        }
    }

    /// Whether the CUDA context is ruined, so that every later call in it fails too.
    pub const fn is_sticky(self) -> bool {
        matches!(self.0, 226 | 700 | 702 | 710 | 714..=719 | 721 | 810 | 911)
    }
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({})", self.name().unwrap_or("unknown CUDA status"), self.0)
    }
}

impl fmt::Debug for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
