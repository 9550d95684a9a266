//! candle's CUDA back end, whose storage and stream are cudarc's.

use candle_core::cuda::CudaStorageSlice;
use candle_core::cuda::cudarc::driver::{CudaView, CudaViewMut};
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

/// A slice as bytes, since candle's fp8 is not one of our element types.
enum Bytes<'a> {
    Read(CudaView<'a, u8>),
    Written(CudaViewMut<'a, u8>),
}

fn bytes_of(memory: Memory<'_>) -> Option<(DType, Bytes<'_>)> {
    macro_rules! each {
        ($($Type:ident)*) => {
            match memory {
                $(Memory::Cuda(CudaStorage { slice: CudaStorageSlice::$Type(all), .. }) => {
                    // SAFETY: any bytes are numbers of these types, and the other way round.
                    Some((DType::$Type, Bytes::Read(unsafe { all.transmute(all.num_bytes()) }?)))
                }
                Memory::CudaMut(CudaStorage { slice: CudaStorageSlice::$Type(all), .. }) => {
                    // SAFETY: the same.
                    Some((DType::$Type, Bytes::Written(unsafe { all.transmute_mut(all.num_bytes()) }?)))
                })*
                _ => None,
            }
        };
    }
    each!(U8 U32 I16 I32 I64 F8E4M3 BF16 F16 F32 F64)
}

pub(super) fn lend(stream: &Stream, places: Vec<Place<'_>>, submit: &mut Submit<'_>) -> Result<()> {
    let all = places.into_iter().map(|Place { at, memory, layout }| Some((at, bytes_of(memory)?, layout)));
    let mut all: Vec<_> = all.collect::<Option<_>>().ok_or_else(|| Error::msg("the GPU cannot reach this storage"))?;
    let submitted = stream.with_slices(|slices| -> operator::Result<()> {
        let mut operands = Vec::new();
        for (at, (dtype, bytes), layout) in &mut all {
            let (view, is_written) = match bytes {
                Bytes::Read(bytes) => (slices.view(bytes)?, false),
                Bytes::Written(bytes) => (slices.view_mut(bytes)?.into_shared(), true),
            };
            let span = Span(*dtype, view.address(), view.len() / dtype.size(), is_written);
            // SAFETY: the slice is lent until `submit` has returned.
            operands.push((*at, unsafe { span.operand(layout)? }));
        }
        submit(&operands)
    });
    submitted.map_err(Error::wrap)
}
