//! The functions that cudarc calls, and Mosaic does not.

use std::ffi::c_int;

use crate::functions::copy;
use crate::state::{CONTEXT_STACK, state};

#[unsafe(no_mangle)]
extern "C" fn cuCtxSetCurrent(context: usize) -> c_int {
    CONTEXT_STACK.with_borrow_mut(|all| {
        all.pop();
        all.push(context);
    });
    0
}

#[unsafe(no_mangle)]
extern "C" fn cuMemcpyDtoHAsync_v2(to: usize, from: usize, bytes: usize, stream: usize) -> c_int {
    copy(&mut state(), to, from, bytes, stream).err().unwrap_or(0)
}
