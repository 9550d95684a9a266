//! Temporary memory for the launches of one stream.
//!
//! It is allocated and freed in the stream's order, from a pool that all the device's streams share. A graph may be
//! replayed on any stream, so a capture gets pieces of its own, which belong to the graph.

use std::cell::RefCell;
use std::marker::PhantomData;
use std::rc::Rc;
use std::sync::Arc;

use mosaic_abi::Element;
use mosaic_abi::backend::Space;

use super::pieces::Piece;
use super::{Allocation, View, ViewMut, byte_size};
use crate::backend::Handle;
use crate::cuda::drop_released;
use crate::release::give_back;
use crate::{Result, Stream};

/// Temporary device memory for work on one stream, from [`Stream::scratch`]. Drop it once that work is submitted.
#[derive(Debug)]
pub struct Scratch<'a, T, const N: usize = 1> {
    stream: &'a Stream,
    address: u64,
    owner: Owner,
    shape: [usize; N],
    element: PhantomData<T>,
}

#[derive(Debug)]
enum Owner {
    /// There are no bytes.
    Nobody,
    /// Another library's allocator, with the number of bytes. A `Scratch` may have left its thread, so it looks that up.
    Foreign(usize),
    /// The GPU's pool.
    Pool(Allocation),
    /// A graph, whose capture may use the piece again.
    Capture(Piece, Arc<Allocation>),
    /// The simulator, whose work has ended when it is submitted, and whose recordings keep the memory that they name.
    Simulator { _memory: Allocation },
}

struct Allocator {
    /// Which stream of which device it serves.
    key: (usize, Handle),
    allocate: Box<dyn Fn(usize) -> Result<u64>>,
    free: Box<dyn Fn(u64, usize)>,
}

thread_local! {
    /// What [`Stream::with_scratch_allocator`] has set.
    static FOREIGN: RefCell<Option<Rc<Allocator>>> = const { RefCell::new(None) };
}

impl Stream {
    /// Lends a row-major tensor of unspecified contents. The work that uses it must be submitted to this stream.
    ///
    /// The memory comes from a pool of the device, to which it returns when that work has ended. At each
    /// synchronisation the pool gives all but 64 MiB back to the driver. Under a capture, Mosaic's or another
    /// library's, the memory belongs to the graph. After that graph is destroyed, it is freed when any stream next lends
    /// scratch memory outside a capture, or is dropped.
    pub fn scratch<T: Element, const N: usize>(&self, shape: [usize; N]) -> Result<Scratch<'_, T, N>> {
        let (address, owner) = match byte_size(&shape, size_of::<T>())? {
            0 => (0, Owner::Nobody),
            bytes => self.allocate_scratch(bytes)?,
        };
        Ok(Scratch { stream: self, address, owner, shape, element: PhantomData })
    }

    /// Runs `submit`, in which this thread's calls of [`scratch`](Self::scratch) on this stream get their memory from
    /// `allocate`. That takes a number of bytes and gives an address, as a framework's caching allocator does. `free` is
    /// given both when this thread drops the [`Scratch`], and may reuse the memory in this stream's order.
    ///
    /// # Safety
    /// Each address is a multiple of 256, on this device. Its bytes serve nothing else until the work that is submitted
    /// to this stream before they are freed has ended, in every replay if it is captured. No [`Scratch`] outlives `submit`.
    pub unsafe fn with_scratch_allocator<T>(
        &self,
        allocate: impl Fn(usize) -> Result<u64> + 'static,
        free: impl Fn(u64, usize) + 'static,
        submit: impl FnOnce() -> T,
    ) -> T {
        struct Restore(Option<Rc<Allocator>>);
        impl Drop for Restore {
            fn drop(&mut self) {
                drop(FOREIGN.replace(self.0.take()));
            }
        }
        let allocator = Allocator { key: self.scratch_key(), allocate: Box::new(allocate), free: Box::new(free) };
        let _restore = Restore(FOREIGN.replace(Some(Rc::new(allocator))));
        submit()
    }

    fn scratch_key(&self) -> (usize, Handle) {
        (self.device().identity(), self.handle())
    }

    fn foreign_allocator(&self) -> Option<Rc<Allocator>> {
        FOREIGN.with_borrow(Clone::clone).filter(|allocator| allocator.key == self.scratch_key())
    }

    fn allocate_scratch(&self, bytes: usize) -> Result<(u64, Owner)> {
        if let Some(allocator) = self.foreign_allocator() {
            return Ok(((allocator.allocate)(bytes)?, Owner::Foreign(bytes)));
        }
        let Some(cuda) = self.device().as_cuda() else {
            let memory = Allocation::new(self.device(), Space::Device, bytes)?;
            return Ok((memory.address(), Owner::Simulator { _memory: memory }));
        };
        if !self.is_capturing()? {
            drop_released();
            let memory = Allocation::in_order(self.device(), cuda, self.handle(), bytes)?;
            return Ok((memory.address(), Owner::Pool(memory)));
        }
        let wanted = Piece { capture: cuda.capture_id(self.handle())?, bytes };
        let (piece, memory) = match self.scratch_pool().take(wanted) {
            Some(found) => found,
            None => {
                // Rounding up spares a need that grows slowly a piece for each call, and wastes at most a quarter.
                let bytes = bytes.next_multiple_of((bytes.next_power_of_two() / 8).max(4096));
                let memory = Arc::new(Allocation::new(self.device(), Space::Device, bytes)?);
                self.keep_with_capture(memory.clone())?;
                (Piece { bytes, ..wanted }, memory)
            }
        };
        Ok((memory.address(), Owner::Capture(piece, memory)))
    }
}

impl<T: Element, const N: usize> Scratch<'_, T, N> {
    /// The tensor.
    pub fn view_mut(&mut self) -> ViewMut<'_, T, N> {
        View::dense(self.stream.device(), self.address, self.shape)
    }

    /// Gives it back, with the error that `Drop` cannot return.
    pub(crate) fn free(mut self) -> Result<()> {
        if let Owner::Pool(memory) = &mut self.owner { memory.free_in_order(self.stream.handle()) } else { Ok(()) }
    }
}

impl<T, const N: usize> Drop for Scratch<'_, T, N> {
    fn drop(&mut self) {
        match &mut self.owner {
            Owner::Pool(memory) => give_back(|| memory.free_in_order(self.stream.handle())),
            Owner::Capture(piece, memory) => self.stream.scratch_pool().put(*piece, memory),
            Owner::Foreign(bytes) => {
                self.stream.foreign_allocator().into_iter().for_each(|allocator| (allocator.free)(self.address, *bytes))
            }
            _ => {}
        }
    }
}
