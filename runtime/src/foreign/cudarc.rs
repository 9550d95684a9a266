//! Working in cudarc's contexts, on its streams, and on its slices where they lie.

use std::cell::RefCell;
use std::marker::PhantomData;
use std::sync::Arc;

use cudarc::driver::{CudaContext, CudaSlice, CudaStream, CudaView, CudaViewMut, DevicePtr, DevicePtrMut, SyncOnDrop};
use mosaic_abi::Element;

use crate::backend::Handle;
use crate::cuda::Cuda;
use crate::memory::Confinement;
use crate::{Device, Error, Result, Stream, View, ViewMut};

/// `CU_STREAM_PER_THREAD`, which means another stream on each thread.
const PER_THREAD: usize = 2;

/// cudarc's `CudaSlice`, `CudaView` or `CudaViewMut`. Anyone may implement `DevicePtr`, with any address, so only these
/// are taken.
pub trait CudarcSlice<T>: DevicePtr<T> + sealed::Sealed {}

mod sealed {
    pub trait Sealed {}
}

macro_rules! slices {
    ($($Slice:ty),*) => {$(
        impl<T> sealed::Sealed for $Slice {}
        impl<T> CudarcSlice<T> for $Slice {}
    )*};
}
slices!(CudaSlice<T>, CudaView<'_, T>, CudaViewMut<'_, T>);

impl Device {
    /// Works in cudarc's context, and keeps it alive.
    pub fn from_cudarc(context: &Arc<CudaContext>) -> Result<Self> {
        // SAFETY: the device holds the context.
        let cuda = unsafe { Cuda::borrow(context.cu_ctx() as usize)? };
        Ok(Self::from_cuda(cuda, Some(context.clone())))
    }

    /// Submits work to one of cudarc's streams, and keeps it alive. This allocates a fault slot, so do it once.
    pub fn cudarc_stream(&self, stream: &Arc<CudaStream>) -> Result<Stream> {
        self.check_owns("stream", stream.context().cu_ctx() as usize)?;
        if stream.cu_stream() as usize == PER_THREAD {
            let error = Error::invalid("a per-thread stream is not one stream, and any thread may use a `Stream`");
            return Err(error.with_remedy("use `Device::stream`, whose `with_slices` takes that stream's slices too"));
        }
        Stream::borrowed(self, Handle(stream.cu_stream() as usize), Some(stream.clone()))
    }
}

/// Makes views of cudarc's memory, in [`Stream::with_slices`].
pub struct Slices<'env> {
    stream: &'env Stream,
    loans: RefCell<Vec<Loan<'env>>>,
    /// A slice must not count as borrowed for less than the whole call.
    invariant: PhantomData<&'env mut &'env ()>,
}

struct Loan<'env> {
    /// It borrows `home`, so it is dropped first. That tells cudarc's other streams of the use.
    _use: SyncOnDrop<'env>,
    home: Arc<CudaStream>,
    _confinement: Confinement,
}

impl Stream {
    /// Runs `submit`, which makes views of cudarc's slices and submits work on them to this stream. Nothing is copied,
    /// and the host does not wait.
    ///
    /// That work follows what cudarc has submitted for each slice, and what cudarc submits afterwards follows it, the
    /// freeing too. Nothing else could keep a slice alive, so other streams and command buffers refuse the views.
    pub fn with_slices<'env, R, E: From<Error>>(
        &'env self,
        submit: impl FnOnce(&Slices<'env>) -> Result<R, E>,
    ) -> Result<R, E> {
        self.refuse_while_recording("with_slices")?;
        let slices = Slices { stream: self, loans: RefCell::default(), invariant: PhantomData };
        let (submitted, ended) = (submit(&slices), slices.end());
        submitted.and_then(|value| Ok(ended.map(|()| value)?))
    }
}

impl<'env> Slices<'env> {
    /// All of a slice, to read.
    pub fn view<T: Element>(&self, slice: &'env impl CudarcSlice<T>) -> Result<View<'_, T>> {
        let (home, len) = (slice.stream().clone(), slice.len());
        self.lend(home, len, |home| slice.device_ptr(home))
    }

    /// All of a `CudaSlice` or a `CudaViewMut`, to read and write.
    pub fn view_mut<T: Element>(
        &self,
        slice: &'env mut (impl CudarcSlice<T> + DevicePtrMut<T>),
    ) -> Result<ViewMut<'_, T>> {
        let (home, len) = (slice.stream().clone(), slice.len());
        self.lend(home, len, |home| slice.device_ptr_mut(home))
    }

    fn lend<T: Element, A>(
        &self,
        home: Arc<CudaStream>,
        len: usize,
        take: impl FnOnce(&'env CudaStream) -> (u64, SyncOnDrop<'env>),
    ) -> Result<View<'_, T, 1, A>> {
        let (device, theirs) = (self.stream.device(), Handle(home.cu_stream() as usize));
        device.check_owns("slice", home.context().cu_ctx() as usize)?;
        // SAFETY: the loan holds `home` for longer than what borrows it.
        let (address, _use) = take(unsafe { &*Arc::as_ptr(&home) });
        let _confinement = Confinement::new(self.stream, address..address + (len * size_of::<T>()) as u64);
        self.loans.borrow_mut().push(Loan { _use, home, _confinement });
        if !address.is_multiple_of(size_of::<T>() as u64) {
            return Err(Error::invalid(format!("the slice at {address:#x} is misaligned for {} elements", T::DTYPE)));
        }
        self.order([theirs, self.stream.handle()])?;
        Ok(View::dense(device, address, [len]))
    }

    /// Makes the second stream's later work follow the first's earlier work.
    fn order(&self, [first, second]: [Handle; 2]) -> Result<()> {
        if first == second {
            return Ok(());
        }
        let (backend, _pass) = (self.stream.device().backend(), self.stream.outside_recordings("with_slices")?);
        let event = backend.create_event()?;
        let ordered = backend.record_event(event, first).and_then(|()| backend.wait_for_event(second, event));
        ordered.and(backend.destroy_event(event))
    }

    fn end(&self) -> Result<()> {
        let loans = self.loans.take();
        let mut homes: Vec<_> = loans.iter().map(|loan| Handle(loan.home.cu_stream() as usize)).collect();
        homes.dedup();
        let ordered = homes.into_iter().try_for_each(|home| self.order([self.stream.handle(), home]));
        // The slices may be freed next.
        ordered.inspect_err(|_| drop(self.stream.device().wait_for_all()))
    }
}

impl Drop for Slices<'_> {
    /// There are loans left only after a panic.
    fn drop(&mut self) {
        _ = self.end();
    }
}
