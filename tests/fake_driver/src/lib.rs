//! A test double of `libcuda`: one Hopper GPU whose memory is the host's, and whose kernels do nothing.
//!
//! It fails the call that [`fake_reset`] names. [`fake_report`] lists the calls, what has not been given back, and
//! every call that the real driver would have refused.

#![allow(non_snake_case)]

mod for_cudarc;
mod functions;
mod state;

use std::ffi::{CString, c_char, c_int};

use state::{Failure, state};

/// Forgets the calls so far, and makes call number `first` and the `count - 1` after it return `status`.
#[unsafe(no_mangle)]
pub extern "C" fn fake_reset(first: usize, count: usize, status: c_int) {
    let mut state = state();
    state.calls.clear();
    state.failure = Failure { calls: first..first.saturating_add(count), status };
}

/// Sets how many GPUs there are.
#[unsafe(no_mangle)]
pub extern "C" fn fake_set_device_count(count: c_int) {
    state().devices = count;
}

/// Sets the largest cluster that the GPU runs.
#[unsafe(no_mangle)]
pub extern "C" fn fake_set_max_cluster_blocks(blocks: c_int) {
    state().max_cluster_blocks = blocks;
}

/// How many calls were made since the last reset.
#[unsafe(no_mangle)]
pub extern "C" fn fake_call_count() -> usize {
    state().calls.len()
}

/// A line for each of those calls, valid until the next report.
#[unsafe(no_mangle)]
pub extern "C" fn fake_calls() -> *const c_char {
    let mut state = state();
    let lines = CString::new(state.calls.join("\n")).unwrap_or_default();
    state.report.insert(lines).as_ptr()
}

/// Lines of the forms `function NAME`, `call NAME` and `problem TEXT`, valid until the next report. What is still held
/// is a problem, and is then forgotten.
#[unsafe(no_mangle)]
pub extern "C" fn fake_report() -> *const c_char {
    let mut state = state();
    let mut lines: Vec<String> = functions::NAMES.iter().map(|name| format!("function {name}")).collect();
    lines.extend(state.calls.iter().map(|name| format!("call {name}")));
    lines.extend(state.take_problems().iter().map(|problem| format!("problem {problem}")));
    state.report.insert(CString::new(lines.join("\n")).unwrap_or_default()).as_ptr()
}

/// Describes any status but those from 1000 on, which stand for the ones that a later driver may add.
///
/// # Safety
/// `text` can be written.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuGetErrorString(status: c_int, text: *mut *const c_char) -> c_int {
    let is_known = status < 1000;
    // SAFETY: the caller's promise.
    unsafe { *text = if is_known { c"as the test asked".as_ptr() } else { std::ptr::null() } };
    if is_known { 0 } else { state::INVALID_VALUE }
}
