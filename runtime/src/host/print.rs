//! What host code prints, in the formats of MLIR's runner library.

use std::ffi::CStr;
use std::io::{self, Write};

use mosaic_abi::DType;

use crate::Scalar;
use crate::memory::Strided;

/// C's standard output. The driver prints there for `gpu.printf`, so sharing its buffer keeps the lines in order.
pub(crate) struct CStdout;

unsafe extern "C" {
    static mut stdout: *mut libc::FILE;
}

impl CStdout {
    /// The failure of the last write, if it had one. C drops what it could not write, so a later flush would succeed.
    pub fn take_error() -> io::Result<()> {
        let error = io::Error::last_os_error();
        // SAFETY: `stdout` is open for the life of the process.
        unsafe {
            if libc::ferror(stdout) == 0 {
                return Ok(());
            }
            libc::clearerr(stdout);
        }
        Err(error)
    }
}

impl Write for CStdout {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        // SAFETY: `data` is valid for its length, and `stdout` is open for the life of the process.
        let written = unsafe { libc::fwrite(data.as_ptr().cast(), 1, data.len(), stdout) };
        if written == data.len() { Ok(written) } else { Self::take_error().map(|()| written) }
    }

    fn flush(&mut self) -> io::Result<()> {
        // SAFETY: as in `write`.
        if unsafe { libc::fflush(stdout) } == 0 { Ok(()) } else { Self::take_error() }
    }
}

/// Prints as C's `%g` does.
pub(super) fn float(out: &mut dyn Write, value: f64) -> io::Result<()> {
    let mut text = [0u8; 32];
    // SAFETY: the format takes one double, and the capacity is the buffer's.
    unsafe { libc::snprintf(text.as_mut_ptr().cast(), text.len(), c"%g".as_ptr(), value) };
    out.write_all(CStr::from_bytes_until_nul(&text).unwrap_or_default().to_bytes())
}

/// Prints a memref's metadata and its elements.
///
/// # Safety
/// The host can read every element.
pub(super) unsafe fn memref(out: &mut dyn Write, memory: &Strided<'_>, dtype: DType, offset: i64) -> io::Result<()> {
    let base = memory.address.wrapping_sub(offset.wrapping_mul(memory.size as i64) as u64);
    let Strided { shape, strides, .. } = memory;
    write!(out, "Unranked Memref base@ = {base:#x} rank = {} offset = {offset}", shape.len())?;
    writeln!(out, " sizes = {shape:?} strides = {strides:?} data = ")?;
    let (open, close) = if shape.is_empty() { ("[", "]") } else { ("", "") };
    write!(out, "{open}")?;
    // SAFETY: the caller's promise.
    unsafe { elements(out, memory, dtype, memory.address, 0)? };
    writeln!(out, "{close}")
}

/// # Safety
/// As for [`memref`].
unsafe fn elements(
    out: &mut dyn Write,
    memory: &Strided<'_>,
    dtype: DType,
    address: u64,
    axis: usize,
) -> io::Result<()> {
    let rank = memory.shape.len();
    if axis == rank {
        let mut bytes = [0; 8];
        // SAFETY: `address` is an element's.
        unsafe { std::ptr::copy_nonoverlapping(address as *const u8, bytes.as_mut_ptr(), dtype.size()) };
        let value = Scalar::from_bits(dtype, u64::from_le_bytes(bytes));
        return match value.to_float() {
            Some(value) => float(out, value),
            None => write!(out, "{value}"),
        };
    }
    write!(out, "[")?;
    for index in 0..memory.shape[axis] {
        match index {
            0 => {}
            _ if axis + 1 == rank => write!(out, ", {:rank$}", "")?,
            _ => write!(out, ", \n{:indent$}", "", indent = axis + 1)?,
        }
        let step = memory.strides[axis].wrapping_mul((index * memory.size) as isize);
        // SAFETY: the index is inside the shape.
        unsafe { elements(out, memory, dtype, address.wrapping_add(step as u64), axis + 1)? };
    }
    write!(out, "]")
}
