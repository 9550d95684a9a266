//! How much of its thread's stack host code has left.

use std::ops::Range;

use mosaic_abi::Status;

use crate::{Error, Result};

/// Kept for the runtime, the driver and the frames that are not checked, if the stack is four times as large.
const RESERVE: usize = 256 << 10;

thread_local! {
    static STACK: Range<usize> = own_stack();
}

/// It is empty if the C library cannot tell.
fn own_stack() -> Range<usize> {
    let (mut start, mut size) = (std::ptr::null_mut(), 0);
    // SAFETY: the attributes are read only once they are set up, and are destroyed after that.
    unsafe {
        let mut attributes = std::mem::zeroed();
        if libc::pthread_getattr_np(libc::pthread_self(), &mut attributes) == 0 {
            libc::pthread_attr_getstack(&attributes, &mut start, &mut size);
            libc::pthread_attr_destroy(&mut attributes);
        }
    }
    start as usize..start as usize + size
}

/// Nothing is known of a stack that is not the thread's own, such as a coroutine's, so there it passes.
pub(super) fn check_room(bytes: usize) -> Result<()> {
    let stack = STACK.with(Range::clone);
    let here = &raw const stack as usize;
    if !stack.contains(&here) || bytes.saturating_add(RESERVE.min(stack.len() / 4)) <= here - stack.start {
        return Ok(());
    }
    let what = if bytes == 0 { "another call".into() } else { format!("{bytes} more bytes") };
    let message = format!("this thread's stack of {} bytes has no room for {what}", stack.len());
    Err(Error::new(Status::HOST_OUT_OF_MEMORY, message).with_remedy("use `memref.alloc`, or recurse less deeply"))
}
