//! The counters of barriers for a whole grid. A launch that fails may leave any value there, so each launch clears them.

use std::ffi::c_void;

use mosaic_abi::artifact::KernelInfo;
use mosaic_abi::{DType, Status};

use crate::declared_maps::Memref;
use crate::{Error, Result, Stream};

/// # Safety
/// From `params` up to `end`, each pointer is to the value of one of the kernel's own parameters.
#[inline]
pub(crate) unsafe fn clear(
    stream: &Stream,
    kernel: &KernelInfo,
    params: *const *mut c_void,
    end: *const *mut c_void,
) -> Result<()> {
    // SAFETY: the caller's promise. A memref with one axis has five fields, and the kernel may write this one.
    kernel.cleared.iter().try_for_each(|&first| unsafe {
        let params = std::slice::from_raw_parts(params, end.offset_from_unsigned(params));
        let fields = params.get(first..).and_then(<[_]>::first_chunk::<5>);
        let fields = fields.ok_or_else(|| Error::new(Status::INVALID_ARTIFACT, "a counter is not a tensor"))?;
        Memref::from_fields(DType::I32, fields).strided().fill(stream, 0)
    })
}
