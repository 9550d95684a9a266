//! Copies and fills, in a stream's order.

use mosaic_abi::{Element, Status};
use smallvec::{SmallVec, smallvec};

use super::raw_buffer::check_bytes;
use super::{AsView, AsViewMut, RawView, Strided, row_major_strides};
use crate::{Error, Result, Scalar, Stream};

impl Stream {
    /// Sets every element of `to`, without waiting.
    pub fn fill<T: Element, const N: usize>(&self, to: &mut impl AsViewMut<T, N>, value: T) -> Result<()> {
        let mut to = to.as_view_mut();
        let to = to.raw();
        to.check_device(self.device())?;
        // SAFETY: a view is device memory, and freeing that waits for the stream.
        unsafe { to.memory.fill(self, Scalar::from(value).bits()) }
    }

    /// Copies between two tensors of the same shape, without waiting.
    pub fn copy<T: Element, const N: usize>(
        &self,
        to: &mut impl AsViewMut<T, N>,
        from: &impl AsView<T, N>,
    ) -> Result<()> {
        let (mut to, from) = (to.as_view_mut(), from.as_view());
        self.copy_raw(to.raw(), from.raw())
    }

    /// Like [`copy`](Self::copy), for views whose type is known only at run time.
    pub fn copy_raw(&self, to: RawView<'_>, from: RawView<'_>) -> Result<()> {
        if !to.writable || to.dtype != from.dtype {
            return Err(Error::invalid(format!(
                "the destination of this copy must be a writable view of {}",
                from.dtype
            )));
        }
        to.check_device(self.device())?;
        from.check_device(self.device())?;
        if to.may_overlap(&from) {
            return Err(Error::invalid("the source and the destination of a copy overlap"));
        }
        // SAFETY: as in `fill`.
        unsafe { to.memory.copy_from(self, &from.memory) }
    }

    /// Copies `data` into `to` in row-major order, and waits for the copy.
    pub fn write<T: Element, const N: usize>(&self, to: &mut impl AsViewMut<T, N>, data: &[T]) -> Result<()> {
        let (mut to, _pass) = (to.as_view_mut(), self.outside_recordings("write")?);
        // SAFETY: `finish` waits for the copy while `data` is borrowed.
        self.finish(unsafe { self.copy_from_host(to.raw(), data.as_ptr() as u64, data.len()) })
    }

    /// Like [`write`](Self::write), for a view whose type is known only at run time. It takes the elements' bytes, which
    /// need not be aligned.
    pub fn write_raw(&self, to: RawView<'_>, bytes: &[u8]) -> Result<()> {
        let _pass = self.outside_recordings("write")?;
        if !to.writable {
            return Err(Error::invalid("the destination of a write must be a writable view"));
        }
        check_bytes(to.dtype, to.shape(), bytes)?;
        // SAFETY: as in `write`.
        self.finish(unsafe { self.copy_from_host(to, bytes.as_ptr() as u64, bytes.len() / to.dtype.size()) })
    }

    /// Copies `from` into `data` in row-major order. It waits for the stream, so it reports a check that failed.
    pub fn read<T: Element, const N: usize>(&self, data: &mut [T], from: &impl AsView<T, N>) -> Result<()> {
        let (from, _pass) = (from.as_view(), self.outside_recordings("read")?);
        // SAFETY: as in `write`.
        self.finish(unsafe { self.copy_to_host(data.as_mut_ptr() as u64, data.len(), from.raw()) })
    }

    /// Like [`read`](Self::read), into a new vector.
    pub fn download<T: Element, const N: usize>(&self, from: &impl AsView<T, N>) -> Result<Vec<T>> {
        self.refuse_while_recording("download")?;
        let mut data = zeroed(from.as_view().len())?;
        self.read(&mut data, from)?;
        Ok(data)
    }

    /// Like [`download`](Self::download), for a view whose type is known only at run time. It gives the elements' bytes.
    pub fn download_raw(&self, from: RawView<'_>) -> Result<Vec<u8>> {
        let _pass = self.outside_recordings("download")?;
        let len = from.shape().iter().product::<usize>();
        let mut data = zeroed(len * from.dtype.size())?;
        // SAFETY: as in `write`.
        self.finish(unsafe { self.copy_to_host(data.as_mut_ptr() as u64, len, from) }).map(|()| data)
    }

    fn finish(&self, submitted: Result<()>) -> Result<()> {
        submitted.map_err(|error| self.drain_after(error))?;
        self.synchronize()
    }

    /// Waits for the pieces of a failed copy that were submitted, so that none touches host memory afterwards.
    pub(crate) fn drain_after(&self, error: Error) -> Error {
        let _ = self.device().backend().synchronize(self.handle());
        error
    }

    /// # Safety
    /// `len` elements at `address` stay valid and unchanged until the stream has done the copy.
    pub(super) unsafe fn copy_from_host(&self, to: RawView<'_>, address: u64, len: usize) -> Result<()> {
        let strides = self.host_strides(to, len)?;
        // SAFETY: the caller's promise.
        unsafe { to.memory.copy_from(self, &Strided { address, strides: &strides, ..to.memory }) }
    }

    /// # Safety
    /// `len` elements at `address` stay valid and unused until the stream has done the copy.
    pub(super) unsafe fn copy_to_host(&self, address: u64, len: usize, from: RawView<'_>) -> Result<()> {
        let strides = self.host_strides(from, len)?;
        // SAFETY: the caller's promise.
        unsafe { Strided { address, strides: &strides, ..from.memory }.copy_from(self, &from.memory) }
    }

    /// The strides of `len` host elements that are copied to or from `view`.
    fn host_strides(&self, view: RawView<'_>, len: usize) -> Result<SmallVec<[isize; 6]>> {
        view.check_device(self.device())?;
        if view.shape().iter().product::<usize>() != len {
            return Err(Error::invalid(format!("{len} host elements do not match the shape {:?}", view.shape())));
        }
        let mut strides = smallvec![0; view.shape().len()];
        row_major_strides(view.shape(), &mut strides);
        Ok(strides)
    }
}

fn zeroed<T: Element>(len: usize) -> Result<Vec<T>> {
    let mut data = Vec::new();
    data.try_reserve_exact(len)
        .map_err(|_| Error::new(Status::HOST_OUT_OF_MEMORY, format!("the host has no room for {len} elements")))?;
    data.resize(len, T::zeroed());
    Ok(data)
}

impl super::Strided<'_> {
    /// Copies `source`, which has the same shape, into it.
    ///
    /// # Safety
    /// Both tensors are valid until the stream has done the copy.
    pub unsafe fn copy_from(&self, stream: &Stream, source: &Self) -> Result<()> {
        let _pass = stream.submitting();
        stream.record_transfer("a copy", &[self, source])?;
        // SAFETY: the caller's promise.
        let submitted = unsafe { self.submit_copy(stream.device().backend(), stream.handle(), source) };
        submitted.map_err(|error| stream.name_suspects(error))
    }

    /// # Safety
    /// The tensor is valid until the stream has filled it.
    pub unsafe fn fill(&self, stream: &Stream, bits: u64) -> Result<()> {
        if !matches!(self.size, 1 | 2 | 4 | 8) {
            return Err(Error::invalid(format!("cannot fill elements of {} bytes", self.size)));
        }
        if self.is_empty() {
            return Ok(());
        }
        let _pass = stream.submitting();
        stream.record_transfer("a fill", &[self])?;
        // SAFETY: the caller's promise, and the checks above.
        let submitted = unsafe { self.submit_fill(stream.device().backend(), stream.handle(), bits) };
        submitted.map_err(|error| stream.name_suspects(error))
    }
}
