use std::marker::PhantomData;
use std::ops::{Bound, RangeBounds};

use mosaic_abi::{DType, Element};

use super::{RawView, Strided, byte_size, row_major_strides};
use crate::{Device, Error, Result};

/// Marks a [`View`] that only reads, and can be copied.
#[derive(Clone, Copy, Debug)]
pub enum Shared {}

/// Marks a [`View`] that may write, and is the only way to its elements.
#[derive(Debug)]
pub enum Exclusive {}

/// A strided view of device memory, with `N` axes. It borrows like a slice.
///
/// A method that is given a bad axis or range fails; none panics.
#[derive(Clone, Copy, Debug)]
pub struct View<'a, T, const N: usize = 1, A = Shared> {
    address: u64,
    shape: [usize; N],
    strides: [isize; N],
    owner: Option<usize>,
    borrow: PhantomData<(&'a T, A)>,
}

/// A [`View`] that may write.
pub type ViewMut<'a, T, const N: usize = 1> = View<'a, T, N, Exclusive>;

/// A buffer or a view, where one is read.
pub trait AsView<T, const N: usize> {
    /// All of it, to read.
    fn as_view(&self) -> View<'_, T, N>;
}

/// A buffer or a writable view, where one is written.
pub trait AsViewMut<T, const N: usize>: AsView<T, N> {
    /// All of it, to read and write.
    fn as_view_mut(&mut self) -> ViewMut<'_, T, N>;
}

pub(super) fn check_same_count(old: &[usize], new: &[usize], element_size: usize) -> Result<()> {
    if byte_size(new, element_size).ok() == Some(byte_size(old, element_size)?) {
        return Ok(());
    }
    Err(Error::invalid(format!("cannot reshape {old:?} to {new:?}: the numbers of elements differ")))
}

impl<'a, T: Element, const N: usize, A> View<'a, T, N, A> {
    #[inline]
    pub(crate) fn dense(device: &Device, address: u64, shape: [usize; N]) -> Self {
        let mut strides = [0; N];
        row_major_strides(&shape, &mut strides);
        Self { address, shape, strides, owner: Some(device.identity()), borrow: PhantomData }
    }

    /// # Safety
    /// As for [`RawView::new`].
    unsafe fn foreign(address: u64, shape: [usize; N], strides: [isize; N], writable: bool) -> Result<Self> {
        // SAFETY: the caller's promise.
        unsafe { RawView::new(address, T::DTYPE, &shape, &strides, writable)? };
        Ok(Self { address, shape, strides, owner: None, borrow: PhantomData })
    }

    /// The integers of one width stand for each other, and for `bool` if that is a byte.
    ///
    /// # Safety
    /// The memory is valid for `'a`, and `raw` is writable if this is.
    #[doc(hidden)]
    pub unsafe fn from_untyped(raw: RawView<'_>) -> Result<Self> {
        let dtype = if raw.dtype == DType::Bool { DType::I8 } else { raw.dtype.signless() };
        match (raw.shape().try_into(), raw.strides().try_into()) {
            (Ok(shape), Ok(strides)) if dtype == T::DTYPE.signless() => {
                Ok(Self { address: raw.address(), shape, strides, owner: raw.owner, borrow: PhantomData })
            }
            _ => {
                let (own, shape) = (raw.dtype, raw.shape());
                Err(Error::invalid(format!("cannot view {own}{shape:?} as {} with {N} axes", T::DTYPE)))
            }
        }
    }

    #[inline]
    fn with<'b, const M: usize, B>(&self, shape: [usize; M], strides: [isize; M]) -> View<'b, T, M, B> {
        View { address: self.address, shape, strides, owner: self.owner, borrow: PhantomData }
    }

    #[inline]
    pub(crate) fn read_only_raw(&self) -> RawView<'_> {
        let memory =
            Strided { address: self.address, size: size_of::<T>(), shape: &self.shape, strides: &self.strides };
        RawView { memory, dtype: T::DTYPE, writable: false, owner: self.owner }
    }

    /// The device address of the element whose indices are all zero.
    pub fn address(&self) -> u64 {
        self.address
    }

    /// The size of each axis.
    pub fn shape(&self) -> [usize; N] {
        self.shape
    }

    /// The stride of each axis, in elements.
    pub fn strides(&self) -> [isize; N] {
        self.strides
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.shape.iter().product()
    }

    /// Whether it has no elements.
    pub fn is_empty(&self) -> bool {
        self.shape.contains(&0)
    }

    /// Whether the elements lie in row-major order with no gaps.
    pub fn is_contiguous(&self) -> bool {
        self.read_only_raw().memory.is_contiguous()
    }

    fn size_of_axis(&self, axis: usize) -> Result<usize> {
        self.shape.get(axis).copied().ok_or_else(|| Error::invalid(format!("a view of {N} axes has no axis {axis}")))
    }

    fn advance(&mut self, axis: usize, steps: usize) {
        let bytes = self.strides[axis].wrapping_mul(steps as isize).wrapping_mul(size_of::<T>() as isize);
        self.address = self.address.wrapping_add(bytes as u64);
    }

    /// The part whose index along `axis` is in `range`.
    pub fn slice(mut self, axis: usize, range: impl RangeBounds<usize>) -> Result<Self> {
        let size = self.size_of_axis(axis)?;
        let start = match range.start_bound() {
            Bound::Included(&start) => start,
            Bound::Excluded(&start) => start.saturating_add(1),
            Bound::Unbounded => 0,
        };
        let end = match range.end_bound() {
            Bound::Included(&end) => end.saturating_add(1),
            Bound::Excluded(&end) => end,
            Bound::Unbounded => size,
        };
        if start > end || end > size {
            return Err(Error::invalid(format!("the range {start}..{end} does not fit axis {axis}, of size {size}")));
        }
        self.advance(axis, start);
        self.shape[axis] = end - start;
        Ok(self)
    }

    /// The parts before `index` along `axis`, and from it on.
    pub fn split_at(self, axis: usize, index: usize) -> Result<(Self, Self)> {
        let twin: Self = self.with(self.shape, self.strides);
        Ok((self.slice(axis, ..index)?, twin.slice(axis, index..)?))
    }

    /// Every `step`-th element along `axis`, from the first.
    pub fn step_by(mut self, axis: usize, step: usize) -> Result<Self> {
        let size = self.size_of_axis(axis)?;
        if step == 0 {
            return Err(Error::invalid("a view's step cannot be zero"));
        }
        self.shape[axis] = size.div_ceil(step);
        self.strides[axis] = self.strides[axis].wrapping_mul(step.min(size.max(1)) as isize);
        Ok(self)
    }

    /// The same elements, with `axis` running backwards.
    pub fn reverse(mut self, axis: usize) -> Result<Self> {
        self.advance(axis, self.size_of_axis(axis)?.saturating_sub(1));
        self.strides[axis] = self.strides[axis].wrapping_neg();
        Ok(self)
    }

    /// The same elements, where axis `i` is this view's axis `order[i]`.
    pub fn permute(self, order: [usize; N]) -> Result<Self> {
        if !(0..N).all(|axis| order.contains(&axis)) {
            return Err(Error::invalid(format!("{order:?} does not name each of {N} axes once")));
        }
        Ok(self.with(order.map(|axis| self.shape[axis]), order.map(|axis| self.strides[axis])))
    }

    /// The same elements, with the axes in reverse order.
    pub fn transpose(mut self) -> Self {
        self.shape.reverse();
        self.strides.reverse();
        self
    }

    /// The same elements, with a new axis of size 1 at `axis`. `M` is `N + 1`.
    pub fn insert_axis<const M: usize>(self, axis: usize) -> Result<View<'a, T, M, A>> {
        const { assert!(M == N + 1, "the result has one more axis") };
        if axis > N {
            return Err(Error::invalid(format!("a view of {N} axes cannot gain an axis at {axis}")));
        }
        let old = |new: usize| (new != axis).then(|| new - usize::from(new > axis));
        let shape = std::array::from_fn(|new| old(new).map_or(1, |old| self.shape[old]));
        Ok(self.with(shape, std::array::from_fn(|new| old(new).map_or(1, |old| self.strides[old]))))
    }

    /// The same elements with `M` axes. Axes of size 1 are added or removed at the front.
    pub fn with_rank<const M: usize>(self) -> Result<View<'a, T, M, A>> {
        if self.shape[..N.saturating_sub(M)].iter().any(|&size| size != 1) {
            return Err(Error::invalid(format!("cannot view {:?} with only {M} axes", self.shape)));
        }
        let old = |axis: usize| (axis + N).checked_sub(M);
        let shape = std::array::from_fn(|axis| old(axis).map_or(1, |axis| self.shape[axis]));
        Ok(self.with(shape, std::array::from_fn(|axis| old(axis).map_or(0, |axis| self.strides[axis]))))
    }

    /// The same elements, only to read.
    pub fn into_shared(self) -> View<'a, T, N> {
        self.with(self.shape, self.strides)
    }

    /// The same elements in another shape. The view must be contiguous.
    pub fn reshape<const M: usize>(self, shape: [usize; M]) -> Result<View<'a, T, M, A>> {
        check_same_count(&self.shape, &shape, size_of::<T>())?;
        if !self.is_contiguous() {
            let (old, strides) = (self.shape, self.strides);
            return Err(Error::invalid(format!(
                "cannot reshape {old:?} with strides {strides:?}: it is not contiguous"
            )));
        }
        let mut strides = [0; M];
        row_major_strides(&shape, &mut strides);
        Ok(self.with(shape, strides))
    }

    /// The same bytes as elements of `U`. If those have another size, so has the last axis: its elements must then be
    /// adjacent, and each row must start at a whole `U` and end at one.
    pub fn reinterpret<U: Element>(self) -> Result<View<'a, U, N, A>> {
        let (mut shape, mut strides, [old, new]) = (self.shape, self.strides, [size_of::<T>(), size_of::<U>()]);
        let mut fits = old == new || N > 0 && (self.is_empty() || self.address.is_multiple_of(new as u64));
        for axis in (0..N).filter(|_| old != new) {
            let is_moot = self.shape[axis] == 1 || self.is_empty();
            if axis + 1 == N {
                fits &= (is_moot || strides[axis] == 1) && (shape[axis] * old).is_multiple_of(new);
                (shape[axis], strides[axis]) = (shape[axis] * old / new, 1);
            } else {
                let bytes = strides[axis].wrapping_mul(old as isize);
                fits &= is_moot || bytes % new as isize == 0;
                strides[axis] = bytes / new as isize;
            }
        }
        if !fits {
            let (from, to, Self { address, shape, strides, .. }) = (T::DTYPE, U::DTYPE, self);
            let view = format!("{from}{shape:?} with strides {strides:?} at {address:#x}");
            return Err(Error::invalid(format!("cannot reinterpret {view}: its rows are not whole elements of {to}")));
        }
        Ok(View { address: self.address, shape, strides, owner: self.owner, borrow: PhantomData })
    }
}

impl<T: Element, const N: usize> View<'_, T, N> {
    /// A view of memory that another library owns. Strides are in elements.
    ///
    /// # Safety
    /// As for [`RawView::new`].
    pub unsafe fn from_raw(address: u64, shape: [usize; N], strides: [isize; N]) -> Result<Self> {
        // SAFETY: the caller's promise.
        unsafe { Self::foreign(address, shape, strides, false) }
    }

    /// Repeats `axis`, which has one element, `size` times.
    pub fn broadcast(mut self, axis: usize, size: usize) -> Result<Self> {
        let old = self.size_of_axis(axis)?;
        if old != 1 {
            return Err(Error::invalid(format!("cannot broadcast axis {axis}, whose size is {old}, not 1")));
        }
        (self.shape[axis], self.strides[axis]) = (size, 0);
        byte_size(&self.shape, size_of::<T>())?;
        Ok(self)
    }

    /// The view as an argument.
    #[inline]
    pub fn raw(&self) -> RawView<'_> {
        self.read_only_raw()
    }
}

impl<T: Element, const N: usize> ViewMut<'_, T, N> {
    /// A writable view of memory that another library owns. Strides are in elements.
    ///
    /// # Safety
    /// As for [`RawView::new`].
    pub unsafe fn from_raw_mut(address: u64, shape: [usize; N], strides: [isize; N]) -> Result<Self> {
        // SAFETY: the caller's promise.
        unsafe { Self::foreign(address, shape, strides, true) }
    }

    /// The view as an argument.
    #[inline]
    pub fn raw(&mut self) -> RawView<'_> {
        RawView { writable: true, ..self.read_only_raw() }
    }
}

impl<T: Element, const N: usize, A> AsView<T, N> for View<'_, T, N, A> {
    #[inline]
    fn as_view(&self) -> View<'_, T, N> {
        self.with(self.shape, self.strides)
    }
}

impl<T: Element, const N: usize> AsViewMut<T, N> for ViewMut<'_, T, N> {
    #[inline]
    fn as_view_mut(&mut self) -> ViewMut<'_, T, N> {
        self.with(self.shape, self.strides)
    }
}
