//! Tells an abort for want of memory from any other.
//!
//! LLVM and the C++ library write a fixed message and abort, which leaves `ENOMEM` in `errno`. Rust may print a
//! backtrace first, which does not, so its handler is looked for on the stack.

use std::ffi::{c_int, c_void};

const GO_ON: c_int = 0;
const STOP: c_int = 4;

unsafe extern "C" {
    fn _Unwind_Backtrace(visit: extern "C" fn(*mut c_void, *mut c_void) -> c_int, state: *mut c_void) -> c_int;
    fn _Unwind_GetRegionStart(frame: *mut c_void) -> usize;
}

/// Forgets any allocation that failed in this thread's earlier work.
pub(super) fn forget_failures() {
    // SAFETY: the variable is this thread's own.
    unsafe { *libc::__errno_location() = 0 };
}

/// Whether this thread, in its handler of `SIGABRT`, has aborted because an allocation failed. It does not allocate.
pub(super) fn caused_abort() -> bool {
    extern "C" fn visit(frame: *mut c_void, is_found: *mut c_void) -> c_int {
        // SAFETY: the unwinder passes a frame, and the flag that it was given.
        unsafe {
            if _Unwind_GetRegionStart(frame) != std::alloc::handle_alloc_error as *const () as usize {
                return GO_ON;
            }
            *is_found.cast::<bool>() = true;
        }
        STOP
    }
    if std::io::Error::last_os_error().raw_os_error() == Some(libc::ENOMEM) {
        return true;
    }
    let mut is_found = false;
    // SAFETY: the flag outlives the walk, which only reads the stack.
    unsafe { _Unwind_Backtrace(visit, (&raw mut is_found).cast()) };
    is_found
}
