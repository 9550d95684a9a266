//! A custom call of a host function, whose results are XLA's buffers.

use mosaic_abi::artifact::{Access, Param, ParamType};
use mosaic_runtime::{Arg, Entry, Error, RawView, Result, Stream};
use smallvec::SmallVec;

use super::arguments::Call;
use super::ffi::CallFrame;
use crate::{Args, Queues, row_major};

/// Gives whether the stream was being captured.
///
/// # Safety
/// `handle` and the call's buffers are XLA's for the device of `queues`, and the caller vouches for the function.
pub unsafe fn run(call: &Call<'_>, entry: &Entry, queues: &Queues, handle: usize) -> Result<bool> {
    let (info, buffers) = (entry.info(), call.frame.results());
    let name = |error: Error| error.context(format_args!("`{}`", info.name));
    let may_write = |param: &Param| matches!(&param.ty, ParamType::Tensor(tensor) if tensor.access != Access::Read);
    if info.params.iter().any(may_write) {
        return Err(name(Error::invalid("XLA's operands are immutable, and a memref is not marked \"read\"")));
    }
    let (mut strides, result_strides): (_, Vec<_>) =
        (SmallVec::new(), buffers.iter().map(|buffer| row_major(buffer.shape())).collect());
    let (mut lent, mut results) = (Args::new(), Vec::new());
    call.read(&info.params, &mut strides, &mut lent).map_err(name)?;
    for (buffer, strides) in buffers.iter().zip(&result_strides) {
        // SAFETY: XLA's buffers are row-major here, and live until the stream has done this call's work.
        results.push(unsafe { RawView::new(buffer.address(), buffer.dtype()?, buffer.shape(), strides, true)? });
    }
    lent.extend(results.iter().copied().map(Arg::from));
    // SAFETY: the caller's promise.
    unsafe {
        queues.submit(handle, &lent, |stream, capturing| {
            let work = || entry.call_into(stream, &lent[..info.params.len()], &results);
            // XLA would not keep its memory for a graph, and has no allocator on the CPU.
            let is_ours = capturing || queues.device.cuda_context().is_none();
            if is_ours { work() } else { with_xla_memory(call.frame, stream, work) }.map(|_| capturing)
        })
    }
}

/// Runs `work` with its scratch memory from XLA, which by default has taken most of the GPU's.
///
/// # Safety
/// `stream` is the frame's, and no scratch memory outlives `work`.
unsafe fn with_xla_memory<T>(frame: &CallFrame, stream: &Stream, work: impl FnOnce() -> T) -> T {
    let frame = std::ptr::from_ref(frame);
    // SAFETY: the closures are called only during `work`, and are given back only what they gave. If XLA does not take
    // memory back, nothing else can be done with it.
    unsafe {
        let free = move |address, bytes| drop((*frame).free(address, bytes));
        stream.with_scratch_allocator(move |bytes| (*frame).allocate(bytes), free, work)
    }
}
