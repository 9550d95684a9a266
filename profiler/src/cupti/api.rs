//! CUPTI's functions, as a table. All of them exist from 12.0 on, with the same signatures.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use libloading::os::unix::Library;
use mosaic_abi::Status;
use mosaic_runtime::{Error, Result};

pub(super) type Callback = extern "C" fn(user: *mut c_void, domain: u32, id: u32, data: *const c_void);
pub(super) type BufferRequested = extern "C" fn(buffer: *mut *mut u8, bytes: *mut usize, most_records: *mut usize);
pub(super) type BufferCompleted =
    extern "C" fn(context: usize, stream: u32, buffer: *mut u8, bytes: usize, used: usize);

/// The API version of CUDA 12.0's CUPTI.
const OLDEST: u32 = 18;
const MULTIPLE_SUBSCRIBERS: c_int = 39;

macro_rules! cupti_api {
    ($($name:ident($($param:ident: $ty:ty),*);)*) => {
        #[allow(non_snake_case)]
        pub(super) struct Api {
            pub path: PathBuf,
            pub version: u32,
            $($name: unsafe extern "C" fn($($ty),*) -> c_int,)*
            cuptiGetResultString: unsafe extern "C" fn(c_int, *mut *const c_char) -> c_int,
        }

        #[allow(non_snake_case)]
        impl Api {
            fn bind(library: &Library, path: &Path) -> Result<Self, libloading::Error> {
                // SAFETY: the signatures are those of CUPTI's headers, and `new` never unloads a library that it keeps.
                unsafe {
                    Ok(Self {
                        path: path.to_owned(),
                        version: 0,
                        $($name: *library.get(stringify!($name))?,)*
                        cuptiGetResultString: *library.get("cuptiGetResultString")?,
                    })
                }
            }

            $(
                /// # Safety
                /// As CUPTI's documentation says.
                pub unsafe fn $name(&self, $($param: $ty),*) -> Result<()> {
                    // SAFETY: the caller's promise.
                    match unsafe { (self.$name)($($param),*) } {
                        0 => Ok(()),
                        code => Err(self.failure(stringify!($name), code)),
                    }
                }
            )*
        }
    };
}

cupti_api! {
    cuptiGetVersion(version: *mut u32);
    cuptiGetTimestamp(nanoseconds: *mut u64);
    cuptiGetContextId(context: usize, id: *mut u32);
    cuptiGetStreamIdEx(context: usize, stream: usize, is_per_thread: u8, id: *mut u32);
    cuptiSubscribe(subscriber: *mut usize, callback: Callback, user: *mut c_void);
    cuptiFinalize();
    cuptiUnsubscribe(subscriber: usize);
    cuptiEnableDomain(enable: u32, subscriber: usize, domain: u32);
    cuptiActivityRegisterCallbacks(requested: BufferRequested, completed: BufferCompleted);
    cuptiActivityEnable(kind: u32);
    cuptiActivityDisable(kind: u32);
    cuptiActivityFlushAll(flags: u32);
    cuptiActivityGetNextRecord(buffer: *mut u8, used: usize, record: *mut *mut u8);
    cuptiActivityGetNumDroppedRecords(context: usize, stream: u32, dropped: *mut usize);
}

impl Api {
    /// Takes the functions from `library`, or says why it is no CUPTI that serves.
    pub fn new(library: Library, path: &Path) -> Result<Self, String> {
        let mut api = Self::bind(&library, path).map_err(|_| "it is not CUPTI".to_owned())?;
        // CUPTI hooks into the driver, so it can never be unloaded.
        std::mem::forget(library);
        let mut version = 0;
        // SAFETY: the call writes one integer.
        unsafe { api.cuptiGetVersion(&mut version) }.map_err(|error| error.message().to_owned())?;
        api.version = version;
        if version < OLDEST { Err(format!("it is older than CUDA 12, with API version {version}")) } else { Ok(api) }
    }

    #[cold]
    fn failure(&self, function: &str, code: c_int) -> Error {
        if code == MULTIPLE_SUBSCRIBERS {
            return Error::new(Status::PROFILER_BUSY, "another profiler holds CUPTI, which serves one at a time")
                .with_remedy(
                    "run without Nsight or compute-sanitizer, and before PyTorch's profiler, which never lets go of it",
                );
        }
        let mut text = std::ptr::null();
        // SAFETY: it writes one pointer, to a static string.
        let is_known = unsafe { (self.cuptiGetResultString)(code, &mut text) } == 0 && !text.is_null();
        // SAFETY: CUPTI's strings end in a zero byte.
        let name = if is_known { unsafe { CStr::from_ptr(text) }.to_string_lossy() } else { "an unknown error".into() };
        let remedy = match code {
            35 | 40 => "run as root, or let all users profile with the driver's NVreg_RestrictProfilingToAdminUsers=0",
            _ => "set MOSAIC_CUPTI to a CUPTI that is no newer than the driver, and no older than the GPU",
        };
        Error::new(Status::NO_PROFILER, format!("{function} failed with {name} ({code})"))
            .with_note(format!("CUPTI is {}", self.path.display()))
            .with_remedy(remedy)
    }
}

pub(super) static LOADED: OnceLock<Api> = OnceLock::new();
