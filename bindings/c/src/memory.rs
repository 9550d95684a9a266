//! Device memory and pinned memory.

use std::ffi::c_void;

use mosaic_runtime::{Buffer, Pinned, ViewMut};

use crate::boundary::{Failure, Out, Result, create, destroy, elements, given, guard, slice};
use crate::device::StreamHandle;

pub enum Memory {
    Device(Buffer<u8>),
    Pinned(Pinned<u8>),
}

impl Memory {
    fn address_and_size(&self) -> (u64, usize) {
        match self {
            Self::Device(buffer) => (buffer.address(), buffer.len()),
            Self::Pinned(pinned) => (pinned.address(), pinned.len()),
        }
    }

    fn part(&self, offset: usize, size: usize) -> Result<ViewMut<'_, u8>> {
        let (address, whole) = self.address_and_size();
        if offset.checked_add(size).is_none_or(|end| end > whole) {
            return Err(Failure::invalid(format!(
                "{size} bytes at offset {offset} do not fit in memory of {whole} bytes"
            )));
        }
        // SAFETY: the bytes lie inside it, and freeing it waits for the work that uses them.
        Ok(unsafe { ViewMut::from_raw_mut(address + offset as u64, [size], [1])? })
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn mosaic_memory_alloc(stream: Option<&StreamHandle>, size: usize, out: Out<'_, Box<Memory>>) -> i32 {
    create(out, || Ok(Memory::Device(given(stream, "`stream`")?.stream.zeros([size])?)))
}

#[unsafe(no_mangle)]
pub extern "C" fn mosaic_memory_alloc_pinned(
    stream: Option<&StreamHandle>,
    size: usize,
    out: Out<'_, Box<Memory>>,
) -> i32 {
    create(out, || Ok(Memory::Pinned(given(stream, "`stream`")?.stream.device().pinned(size)?)))
}

#[unsafe(no_mangle)]
pub extern "C" fn mosaic_memory_address(memory: Option<&Memory>) -> *mut c_void {
    memory.map_or(0, |memory| memory.address_and_size().0) as *mut c_void
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn mosaic_memory_write(
    stream: Option<&StreamHandle>,
    to: Option<&Memory>,
    offset: usize,
    from: *const u8,
    size: usize,
) -> i32 {
    guard(|| {
        let mut to = given(to, "`to`")?.part(offset, size)?;
        // SAFETY: the caller's promise.
        Ok(given(stream, "`stream`")?.stream.write(&mut to, unsafe { slice(from, size, "`from`")? })?)
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn mosaic_memory_read(
    stream: Option<&StreamHandle>,
    to: *mut u8,
    from: Option<&Memory>,
    offset: usize,
    size: usize,
) -> i32 {
    guard(|| {
        let from = given(from, "`from`")?.part(offset, size)?;
        // SAFETY: the caller's promise. The bytes are only written.
        Ok(given(stream, "`stream`")?.stream.read(unsafe { &mut *elements(to, size, "`to`")? }, &from)?)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn mosaic_memory_free(memory: Option<Box<Memory>>) {
    destroy(memory);
}
