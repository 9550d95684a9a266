use std::marker::PhantomData;

use mosaic_abi::Element;
use mosaic_abi::backend::Space;

use super::view::check_same_count;
use super::{Allocation, AsView, AsViewMut, View, ViewMut, byte_size};
use crate::{Device, Result, Stream};

/// A row-major tensor of `N` axes that owns its device memory. Dropping it waits for the work that was submitted.
#[derive(Debug)]
pub struct Buffer<T, const N: usize = 1> {
    allocation: Allocation,
    shape: [usize; N],
    element: PhantomData<T>,
}

impl Stream {
    /// Allocates a buffer of this shape, and fills it with zeros.
    pub fn zeros<T: Element, const N: usize>(&self, shape: [usize; N]) -> Result<Buffer<T, N>> {
        let mut buffer = Buffer::unfilled(self.device(), shape)?;
        self.fill(&mut buffer, T::zeroed())?;
        Ok(buffer)
    }

    /// Copies `data` into a new buffer, and waits for the copy.
    pub fn upload<T: Element>(&self, data: &[T]) -> Result<Buffer<T>> {
        self.refuse_while_recording("upload")?;
        let mut buffer = Buffer::unfilled(self.device(), [data.len()])?;
        self.write(&mut buffer, data)?;
        Ok(buffer)
    }
}

impl<T: Element, const N: usize> Buffer<T, N> {
    fn unfilled(device: &Device, shape: [usize; N]) -> Result<Self> {
        let allocation = Allocation::new(device, Space::Device, byte_size(&shape, size_of::<T>())?)?;
        Ok(Self::around(allocation, shape))
    }

    pub(super) fn around(allocation: Allocation, shape: [usize; N]) -> Self {
        Self { allocation, shape, element: PhantomData }
    }

    /// The size of each axis.
    pub fn shape(&self) -> [usize; N] {
        self.shape
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.shape.iter().product()
    }

    /// Whether it has no elements.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The device address of its first element.
    pub fn address(&self) -> u64 {
        self.allocation.address()
    }

    /// The same elements in another shape.
    pub fn reshape<const M: usize>(self, shape: [usize; M]) -> Result<Buffer<T, M>> {
        check_same_count(&self.shape, &shape, size_of::<T>())?;
        Ok(Buffer { allocation: self.allocation, shape, element: PhantomData })
    }

    /// All of it, to read.
    #[inline]
    pub fn view(&self) -> View<'_, T, N> {
        View::dense(self.allocation.device(), self.address(), self.shape)
    }

    /// All of it, to read and write.
    #[inline]
    pub fn view_mut(&mut self) -> ViewMut<'_, T, N> {
        View::dense(self.allocation.device(), self.address(), self.shape)
    }

    /// Frees it, and returns the error that dropping it would swallow.
    pub fn free(mut self) -> Result<()> {
        self.allocation.free()
    }
}

impl<T: Element, const N: usize> AsView<T, N> for Buffer<T, N> {
    #[inline]
    fn as_view(&self) -> View<'_, T, N> {
        self.view()
    }
}

impl<T: Element, const N: usize> AsViewMut<T, N> for Buffer<T, N> {
    #[inline]
    fn as_view_mut(&mut self) -> ViewMut<'_, T, N> {
        self.view_mut()
    }
}
