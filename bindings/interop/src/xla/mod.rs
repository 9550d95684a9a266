//! The XLA FFI handler that launches a kernel or calls a host function: on the GPU for the CUDA platform, and on the simulator for the CPU's.
//!
//! A custom call holds all that it needs, so it runs in any process that has the handler. Its attributes are `artifact`,
//! the contents of an artifact file, and `launch`. Only a call with a [`Promise`] is bound to its process.

mod arguments;
mod callee;
mod entry;
mod ffi;
mod launch;
mod modules;
mod promises;
mod types;

use std::ffi::{CStr, c_void};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::null_mut;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use mosaic_abi::Status;
use mosaic_runtime::{Error, Platform, Result};
use smallvec::SmallVec;

use self::arguments::Call;
pub use self::callee::{Callee, handler_of};
use self::ffi::{CallFrame, ErrorPointer};
pub use self::launch::{Launch, Source};
pub use self::promises::Promise;
use crate::{Args, Place, Queues};

static COUNTS: [AtomicU64; 2] = [const { AtomicU64::new(0) }; 2];

/// How many launches went straight to a stream, and how many into a graph.
pub fn counts() -> (u64, u64) {
    (COUNTS[0].load(Relaxed), COUNTS[1].load(Relaxed))
}

/// XLA's one name for a platform. Registering under any other spelling would be silently ignored.
pub fn platform_name(platform: Platform) -> &'static CStr {
    if platform == Platform::Cuda { c"CUDA" } else { c"Host" }
}

/// An `XLA_FFI_Handler *`, for the stages instantiate, initialize and execute. A `blocking` one can take a scalar from
/// an operand, and call a host function that waits. So it does not declare itself compatible with command buffers.
pub fn handler(platform: Platform, blocking: bool) -> *mut c_void {
    let function = match (platform == Platform::Cuda, blocking) {
        (true, true) => handle::<true, true>,
        (true, false) => handle::<true, false>,
        (false, true) => handle::<false, true>,
        (false, false) => handle::<false, false>,
    };
    function as *mut c_void
}

extern "C" fn handle<const CUDA: bool, const BLOCKING: bool>(frame: &CallFrame) -> ErrorPointer {
    answer(frame, !BLOCKING, || match frame.stage() {
        ffi::INSTANTIATE => modules::tie_to_executable(frame),
        ffi::INITIALIZE | ffi::EXECUTE => serve(frame, CUDA, BLOCKING),
        _ => Ok(()),
    })
}

/// Describes the handler if XLA asks for that, and otherwise runs `work`.
fn answer(frame: &CallFrame, is_recordable: bool, work: impl FnOnce() -> Result<()>) -> ErrorPointer {
    if frame.describe_handler(is_recordable) {
        return null_mut();
    }
    let served = catch_unwind(AssertUnwindSafe(work));
    let served = served.unwrap_or_else(|_| Err(Error::new(Status::PANIC, "Mosaic's XLA handler panicked")));
    served.map_or_else(|error| frame.error(&error), |()| null_mut())
}

/// Where the call runs, and the handle of its stream.
fn place_of(frame: &CallFrame, cuda: bool) -> Result<(Place, usize)> {
    Ok(if cuda { (Place::Gpu(frame.device_ordinal()?), frame.stream()?) } else { (Place::Host, 0) })
}

fn serve(frame: &CallFrame, cuda: bool, blocking: bool) -> Result<()> {
    let (place, handle) = place_of(frame, cuda)?;
    let (module, launch) = modules::find(frame)?;
    let (loaded, queues) = (module.at(place)?, Queues::at(place)?);
    // SAFETY: it is XLA's stream for this device.
    let stream = || unsafe { queues.stream(handle) }.map(|(stream, _)| stream);
    if frame.stage() == ffi::INITIALIZE {
        // This stage has loaded the kernel outside any capture. It also runs before each replay of a graph, and so is
        // where a check that failed in the last one comes to light.
        return stream().map(drop);
    }

    let call = Call { frame, sources: &launch.sources, stream: (cuda && blocking).then(stream).transpose()?, blocking };
    let missing = |what: &str| Error::invalid(format!("the attribute `launch` names no {what} of the artifact"));
    let Some(grid) = launch.grid else {
        let entry = loaded.entries.get(launch.index).ok_or_else(|| missing("host function"))?;
        // SAFETY: as for a kernel below.
        let capturing = unsafe { entry::run(&call, entry, queues, handle)? };
        COUNTS[usize::from(capturing)].fetch_add(1, Relaxed);
        return Ok(());
    };
    let kernel = loaded.kernels.get(launch.index).ok_or_else(|| missing("kernel"))?;
    let (mut strides, mut args) = (SmallVec::new(), Args::new());
    call.read(&kernel.info().params, &mut strides, &mut args)
        .map_err(|error| error.with_kernel(&kernel.info().name))?;
    // SAFETY: the stream and the buffers are XLA's for this device, and whoever calls a kernel vouches for it.
    unsafe {
        queues.submit(handle, &args, |stream, capturing| {
            call.fill_updates(&args, stream)?;
            kernel.launch(stream, grid, &args)?;
            COUNTS[usize::from(capturing)].fetch_add(1, Relaxed);
            Ok(())
        })
    }
}
