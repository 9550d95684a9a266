//! Reads MLIR's memref descriptors.

use crate::memory::Strided;
use crate::{Error, Result};

/// The start of a descriptor. The sizes and the strides follow it.
#[repr(C)]
pub(super) struct Header {
    pub allocated: u64,
    pub aligned: u64,
    pub offset: i64,
}

/// A memref whose rank is not in its type.
#[repr(C)]
pub(super) struct Unranked {
    pub rank: i64,
    pub descriptor: *const Header,
}

/// # Safety
/// `descriptor` points to a descriptor of this rank, which lives for `'a`.
pub(super) unsafe fn read<'a>(rank: i64, size: i64, descriptor: *const Header) -> Result<Strided<'a>> {
    // SAFETY: the caller's promise.
    let (header, shape, strides) = unsafe {
        let shape = descriptor.add(1).cast::<usize>();
        let strides = shape.add(rank as usize).cast::<isize>();
        (
            &*descriptor,
            std::slice::from_raw_parts(shape, rank as usize),
            std::slice::from_raw_parts(strides, rank as usize),
        )
    };
    if let Some(negative) = shape.iter().map(|&size| size as isize).find(|&size| size < 0) {
        return Err(Error::invalid(format!("a memref has the negative size {negative}")));
    }
    let address = header.aligned.wrapping_add(header.offset.wrapping_mul(size) as u64);
    Ok(Strided { address, size: size as usize, shape, strides })
}
