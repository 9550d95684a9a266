//! What every function does at the edge: it checks pointers, catches panics, and keeps the error's text.

use std::cell::RefCell;
use std::ffi::{CStr, CString, c_char, c_void};
use std::fmt::Display;
use std::mem::MaybeUninit;
use std::panic::{AssertUnwindSafe, catch_unwind};

use mosaic_abi::Status;

pub struct Failure(Status, String);

pub type Result<T = ()> = std::result::Result<T, Failure>;

/// An output parameter.
pub type Out<'a, T> = Option<&'a mut MaybeUninit<T>>;

impl Failure {
    #[cold]
    pub fn new(status: Status, message: impl Display) -> Self {
        Self(status, format!("{message}\n  status: {status}"))
    }

    pub fn invalid(message: impl Display) -> Self {
        Self::new(Status::INVALID_ARGUMENT, message)
    }

    pub fn context(self, what: impl Display) -> Self {
        Self(self.0, format!("{what}: {}", self.1))
    }
}

impl From<mosaic_runtime::Error> for Failure {
    fn from(error: mosaic_runtime::Error) -> Self {
        Self(error.status(), error.to_string())
    }
}

thread_local!(static LAST_ERROR: RefCell<CString> = RefCell::default());

/// Runs the body of an exported function, and gives its status.
pub fn guard(body: impl FnOnce() -> Result) -> i32 {
    let result = catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(|panic| {
        let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref().copied());
        let failure = Failure::new(Status::PANIC, format!("Mosaic panicked: {}", text.unwrap_or("no message")));
        if text.is_none() {
            // Dropping it could panic again, with nothing left to catch that.
            std::mem::forget(panic);
        }
        Err(failure)
    });
    let Err(Failure(status, message)) = result else { return Status::OK.code() };
    // A thread that is ending may have lost its storage already.
    let _ = LAST_ERROR.try_with(|last| last.replace(c_string(&message)));
    status.code()
}

/// The body of a function that makes a handle.
pub fn create<T>(out: Out<'_, Box<T>>, make: impl FnOnce() -> Result<T>) -> i32 {
    guard(|| {
        given(out, "the output")?.write(Box::new(make()?));
        Ok(())
    })
}

/// The body of a function that frees one.
pub fn destroy<T>(handle: Option<Box<T>>) {
    guard(|| {
        drop(handle);
        Ok(())
    });
}

pub fn given<T>(pointer: Option<T>, name: &str) -> Result<T> {
    pointer.ok_or_else(|| Failure::invalid(format!("{name} is null")))
}

pub fn c_string(text: &str) -> CString {
    CString::new(text.replace('\0', "\\0")).unwrap_or_default()
}

/// # Safety
/// `pointer` is null or a C string.
pub unsafe fn text<'a>(pointer: *const c_char, name: &str) -> Result<Option<&'a str>> {
    // SAFETY: the caller's promise.
    let text = (!pointer.is_null()).then(|| unsafe { CStr::from_ptr(pointer) }.to_str());
    text.transpose().map_err(|_| Failure::invalid(format!("{name} is not UTF-8")))
}

/// Checks a pointer to `count` elements, which may be null if there are none.
pub fn elements<T>(pointer: *const T, count: usize, name: &str) -> Result<*mut [T]> {
    if count > isize::MAX as usize / size_of::<T>() {
        return Err(Failure::invalid(format!("{name} cannot have {count} elements")));
    }
    let start = if count == 0 { std::ptr::dangling() } else { given((!pointer.is_null()).then_some(pointer), name)? };
    Ok(std::ptr::slice_from_raw_parts_mut(start.cast_mut(), count))
}

/// # Safety
/// `pointer` is null or points to `count` elements.
pub unsafe fn slice<'a, T>(pointer: *const T, count: usize, name: &str) -> Result<&'a [T]> {
    // SAFETY: the caller's promise.
    elements(pointer, count, name).map(|elements| unsafe { &*elements })
}

/// A copy for C to free.
pub fn to_heap(bytes: &[u8]) -> Result<*mut c_void> {
    // SAFETY: it has no preconditions.
    let block = unsafe { libc::malloc(bytes.len().max(1)) };
    if block.is_null() {
        return Err(Failure::new(
            Status::HOST_OUT_OF_MEMORY,
            format!("the host has no room for {} bytes", bytes.len()),
        ));
    }
    // SAFETY: the block is new, and large enough.
    unsafe { block.cast::<u8>().copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
    Ok(block)
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn mosaic_free(bytes: *mut c_void) {
    // SAFETY: it is null, or came from `to_heap`.
    unsafe { libc::free(bytes) }
}

#[unsafe(no_mangle)]
pub extern "C" fn mosaic_last_error() -> *const c_char {
    LAST_ERROR.try_with(|last| last.borrow().as_ptr()).unwrap_or(c"".as_ptr())
}
