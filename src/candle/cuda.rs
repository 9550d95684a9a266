//! candle's CUDA back end, whose storage and stream are cudarc's.

use candle_core::cuda::CudaStorageSlice;
use candle_core::{CudaDevice, CudaStorage, Error, Result};
use mosaic_runtime::{Device, Error as RuntimeError, Stream};

use super::storage::{Memory, Place, Span, Submit};
use crate::{DType, operator};

/// By default candle has the per-thread stream. That serves here, since each call stays on its thread.
///
/// # Safety
/// `gpu` outlives the result.
pub(super) unsafe fn stream(device: &Device, gpu: &CudaDevice) -> mosaic_runtime::Result<Stream> {
    let theirs = gpu.cuda_stream();
    if device.cuda_context() != Some(theirs.context().cu_ctx().cast()) {
        return Err(RuntimeError::invalid(format!("{device:?} is not in the context of {gpu:?}")));
    }
    // SAFETY: the caller's promise, and the check above.
    unsafe { device.borrow_stream(theirs.cu_stream().cast()) }
}

pub(super) fn lend(stream: &Stream, places: Vec<Place<'_>>, submit: &mut Submit<'_>) -> Result<()> {
    let submitted = stream.with_slices(|slices| -> operator::Result<()> {
        macro_rules! span {
            ($memory:expr, $($Type:ident)*) => {
                match $memory {
                    $(Memory::Cuda(CudaStorage { slice: CudaStorageSlice::$Type(all), .. }) => {
                        slices.view(all).map(|view| Span(DType::$Type, view.address(), view.len(), false))
                    }
                    Memory::CudaMut(CudaStorage { slice: CudaStorageSlice::$Type(all), .. }) => {
                        slices.view_mut(all).map(|view| Span(DType::$Type, view.address(), view.len(), true))
                    })*
                    _ => Err(RuntimeError::invalid("the GPU cannot reach this storage")),
                }
            };
        }
        let mut operands = Vec::new();
        for Place { at, memory, layout } in places {
            let span = span!(memory, U8 U32 I16 I32 I64 F8E4M3 BF16 F16 F32 F64)?;
            // SAFETY: the slice is lent until `submit` has returned.
            operands.push((at, unsafe { span.operand(layout)? }));
        }
        submit(&operands)
    });
    submitted.map_err(Error::wrap)
}
