//! An XLA FFI handler for work that a binding knows by name, such as an operator. Its one attribute is `call`.

use std::ffi::c_void;
use std::sync::atomic::Ordering::Relaxed;

use mosaic_runtime::{Arg, Platform, RawView, Result, Stream};
use smallvec::SmallVec;

use super::ffi::{self, CallFrame, ErrorPointer};
use super::{COUNTS, answer, place_of};
use crate::{Args, Place, Queues, row_major};

/// What a custom call runs.
pub trait Callee {
    /// `buffers` are the operands and then the results. With no stream, it only gets ready, and their addresses mean nothing.
    fn serve(call: &[u8], buffers: &[RawView<'_>], place: Place, stream: Option<&Stream>) -> Result<()>;
}

/// An `XLA_FFI_Handler *`, for the stages initialize and execute. It declares itself compatible with command buffers.
pub fn handler_of<C: Callee>(platform: Platform) -> *mut c_void {
    (if platform == Platform::Cuda { handle::<C, true> } else { handle::<C, false> }) as *mut c_void
}

extern "C" fn handle<C: Callee, const CUDA: bool>(frame: &CallFrame) -> ErrorPointer {
    answer(frame, true, || match frame.stage() {
        ffi::INITIALIZE | ffi::EXECUTE => serve::<C>(frame, CUDA),
        _ => Ok(()),
    })
}

fn serve<C: Callee>(frame: &CallFrame, cuda: bool) -> Result<()> {
    let ((place, handle), call, runs) = (place_of(frame, cuda)?, frame.bytes("call")?, frame.stage() == ffi::EXECUTE);
    let all = || frame.operands().iter().chain(frame.results());
    let strides: SmallVec<[_; 12]> = all().map(|buffer| row_major(buffer.shape())).collect();
    let mut buffers = SmallVec::<[_; 12]>::new();
    for (at, (buffer, strides)) in all().zip(&strides).enumerate() {
        let (dtype, shape, is_result) = (buffer.dtype()?, buffer.shape(), at >= frame.operands().len());
        buffers.push(match runs {
            // SAFETY: XLA's buffers are row-major here, and live until the stream has done this call's work.
            true => unsafe { RawView::new(buffer.address(), dtype, shape, strides, is_result)? },
            false => RawView::placeholder(0, dtype, shape, strides, is_result),
        });
    }
    let queues = Queues::at(place)?;
    if !runs {
        // SAFETY: it is XLA's stream for this device. A check that failed in a graph's last replay comes to light here.
        unsafe { queues.stream(handle)? };
        return C::serve(call, &buffers, place, None);
    }
    let lent: Args<'_> = buffers.iter().copied().map(Arg::from).collect();
    // SAFETY: the stream and the buffers are XLA's for this device.
    unsafe {
        queues.submit(handle, &lent, |stream, capturing| {
            C::serve(call, &buffers, place, Some(stream))?;
            COUNTS[usize::from(capturing)].fetch_add(1, Relaxed);
            Ok(())
        })
    }
}
