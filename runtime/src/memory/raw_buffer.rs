use mosaic_abi::backend::Space;
use mosaic_abi::{DType, Element};

use super::{Allocation, Buffer, RawView, Strided, byte_size, row_major_strides};
use crate::{Error, Result, Stream};

/// A [`Buffer`] whose element type and rank are known only at run time.
#[derive(Debug)]
pub struct RawBuffer {
    allocation: Allocation,
    dtype: DType,
    shape: Vec<usize>,
    strides: Vec<isize>,
}

impl Stream {
    /// Copies the bytes of a row-major tensor, which need not be aligned, into a new buffer, and waits for the copy.
    pub fn upload_raw(&self, dtype: DType, shape: &[usize], bytes: &[u8]) -> Result<RawBuffer> {
        self.refuse_while_recording("upload")?;
        check_bytes(dtype, shape, bytes)?;
        let (allocation, mut strides) =
            (Allocation::new(self.device(), Space::Device, bytes.len())?, vec![0; shape.len()]);
        row_major_strides(shape, &mut strides);
        let mut buffer = RawBuffer { allocation, dtype, shape: shape.to_vec(), strides };
        self.write_raw(buffer.raw_mut(), bytes).map(|()| buffer)
    }
}

/// Fails unless these are the bytes of such a tensor.
pub(super) fn check_bytes(dtype: DType, shape: &[usize], bytes: &[u8]) -> Result<()> {
    if byte_size(shape, dtype.size()).ok() != Some(bytes.len()) {
        return Err(Error::invalid(format!("{} bytes are not those of {dtype}{shape:?}", bytes.len())));
    }
    match bytes.iter().take_while(|_| dtype == DType::Bool).position(|&byte| byte > 1) {
        Some(at) => Err(Error::invalid(format!("byte {at} is {}, and a bool is 0 or 1", bytes[at]))),
        None => Ok(()),
    }
}

impl RawBuffer {
    /// The element type.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The size of each axis.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// All of it, as an argument that is read.
    pub fn raw(&self) -> RawView<'_> {
        let Self { allocation, dtype, shape, strides } = self;
        let memory = Strided { address: allocation.address(), size: dtype.size(), shape, strides };
        RawView { memory, dtype: *dtype, writable: false, owner: Some(allocation.device().identity()) }
    }

    /// All of it, as an argument that may be written.
    pub fn raw_mut(&mut self) -> RawView<'_> {
        RawView { writable: true, ..self.raw() }
    }

    /// The same memory as a typed buffer, if it has this type and rank.
    pub fn into_typed<T: Element, const N: usize>(self) -> Result<Buffer<T, N>> {
        match self.shape[..].try_into() {
            Ok(shape) if self.dtype == T::DTYPE => Ok(Buffer::around(self.allocation, shape)),
            _ => Err(Error::invalid(format!("{}{:?} is not {} with {N} axes", self.dtype, self.shape, T::DTYPE))),
        }
    }
}
