//! A tensor whose type and rank are values.

use std::marker::PhantomData;

use mosaic_runtime::{RawView, View, ViewMut};
use smallvec::SmallVec;

use super::error::invalid;
use super::{Meta, Result, VECTOR_BYTES};
use crate::{DType, Element};

/// A view whose element type and rank are known only at run time. Unlike a `RawView`, it owns its shape.
#[derive(Clone, Debug)]
pub struct Operand<'a> {
    /// Its first element, with no axes.
    origin: RawView<'static>,
    shape: SmallVec<[usize; 4]>,
    strides: SmallVec<[isize; 4]>,
    borrow: PhantomData<&'a ()>,
}

impl<'a> From<RawView<'a>> for Operand<'a> {
    #[inline]
    fn from(view: RawView<'a>) -> Self {
        // SAFETY: the view borrows the memory for as long.
        unsafe { Self::unbound(view) }
    }
}

impl<'a, T: Element, const N: usize> From<View<'a, T, N>> for Operand<'a> {
    fn from(view: View<'a, T, N>) -> Self {
        // SAFETY: the view borrows the memory for as long.
        unsafe { Self::unbound(view.raw()) }
    }
}

impl<'a, T: Element, const N: usize> From<ViewMut<'a, T, N>> for Operand<'a> {
    fn from(mut view: ViewMut<'a, T, N>) -> Self {
        // SAFETY: the view borrows the memory for as long.
        unsafe { Self::unbound(view.raw()) }
    }
}

impl<'a> Operand<'a> {
    /// The same tensor, which no longer borrows the view's shape.
    ///
    /// # Safety
    /// The view's memory is valid for `'a`.
    #[inline]
    pub unsafe fn unbound(view: RawView<'_>) -> Self {
        // SAFETY: `raw` gives the origin its shape back before any use.
        let origin = unsafe { view.part(0, view.dtype(), &[], &[], view.is_writable()) };
        Self { origin, shape: view.shape().into(), strides: view.strides().into(), borrow: PhantomData }
    }

    /// A tensor with no memory, for planning. It starts `skew` bytes past a multiple of 16.
    pub fn described(dtype: DType, shape: &[usize], strides: &[isize], skew: u64) -> Self {
        let strides: Vec<_> = (0..shape.len()).map(|axis| strides.get(axis).copied().unwrap_or(0)).collect();
        // SAFETY: no device takes a placeholder.
        unsafe { Self::unbound(RawView::placeholder(skew % VECTOR_BYTES as u64, dtype, shape, &strides, true)) }
    }

    /// The element type.
    pub fn dtype(&self) -> DType {
        self.origin.dtype()
    }

    /// The size of each axis.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The stride of each axis, in elements.
    pub fn strides(&self) -> &[isize] {
        &self.strides
    }

    /// It as a kernel's untyped argument.
    #[inline]
    pub fn raw(&self) -> RawView<'_> {
        // SAFETY: these are its own elements.
        unsafe { self.origin.part(0, self.dtype(), &self.shape, &self.strides, self.origin.is_writable()) }
    }

    pub(super) fn meta(&self) -> Meta<i64> {
        let shape = self.shape.iter().map(|&size| size as i64).collect();
        Meta { dtype: self.dtype(), shape, strides: self.strides.iter().map(|&stride| stride as i64).collect() }
    }

    /// # Safety
    /// These axes, from `offset` bytes on, reach only its own bytes.
    pub(super) unsafe fn part(&self, offset: i64, dtype: DType, shape: &[usize], strides: &[isize]) -> Self {
        // SAFETY: the caller's promise.
        unsafe { Self::unbound(self.origin.part(offset, dtype, shape, strides, self.origin.is_writable())) }
    }

    /// The same elements with `rank` axes, if its strides allow. The first stands for all the leading ones, and axes of
    /// size 1 are added at the front of too few.
    pub fn with_rank(&self, rank: usize) -> Option<Self> {
        let leading = (self.shape.len() + 1).saturating_sub(rank).min(self.shape.len());
        let (mut count, mut step) = (1usize, 1isize);
        for (&size, &stride) in self.shape.iter().zip(&self.strides).take(leading).rev().filter(|axis| *axis.0 != 1) {
            if count == 1 {
                step = stride;
            } else if stride != step.wrapping_mul(count as isize) && !self.shape.contains(&0) {
                return None;
            }
            count = count.saturating_mul(size);
        }
        let mut merged = self.clone();
        merged.shape.drain(..leading);
        merged.strides.drain(..leading);
        if count != 1 {
            merged.shape.insert(0, count);
            merged.strides.insert(0, step);
        }
        while merged.shape.len() < rank {
            merged.shape.insert(0, 1);
            merged.strides.insert(0, if merged.strides.is_empty() { 1 } else { 0 });
        }
        (merged.shape.len() == rank).then_some(merged)
    }

    /// The same elements, read-only, repeated to this shape by NumPy's rules.
    pub fn broadcast_to(&self, shape: &[usize]) -> Result<Self> {
        let refusal = || invalid(format!("cannot broadcast {:?} to {shape:?}", self.shape));
        let missing = shape.len().checked_sub(self.shape.len()).ok_or_else(refusal)?;
        let stride = |(axis, &size): (usize, &usize)| match axis.checked_sub(missing) {
            Some(own) if self.shape[own] == size => Ok(self.strides[own]),
            Some(own) if self.shape[own] != 1 => Err(refusal()),
            _ => Ok(0),
        };
        let strides = shape.iter().enumerate().map(stride).collect::<Result<Vec<_>>>()?;
        // SAFETY: a new stride is zero.
        Ok(unsafe { Self::unbound(self.origin.part(0, self.dtype(), shape, &strides, false)) })
    }

    /// The same elements, where axis `i` is this one's axis `order[i]`.
    pub fn permute(&self, order: &[usize]) -> Result<Self> {
        if order.len() != self.shape.len() || !(0..order.len()).all(|axis| order.contains(&axis)) {
            return Err(invalid(format!("{order:?} does not name each of {} axes once", self.shape.len())));
        }
        let shape = order.iter().map(|&axis| self.shape[axis]).collect();
        Ok(Self { shape, strides: order.iter().map(|&axis| self.strides[axis]).collect(), ..self.clone() })
    }

    /// Every run of `size` neighbours along `axis`, read-only. That axis then counts the runs, and a new one after it their elements.
    pub fn windows(&self, axis: usize, size: usize) -> Result<Self> {
        let Some(spare) = self.shape.get(axis).and_then(|length| length.checked_sub(size)).filter(|_| size > 0) else {
            return Err(invalid(format!("axis {axis} of {:?} has no run of {size}", self.shape)));
        };
        let (mut shape, mut strides) = (self.shape.clone(), self.strides.clone());
        shape[axis] = size;
        shape.insert(axis, spare + 1);
        strides.insert(axis, strides[axis]);
        // SAFETY: the two indices add up to one of that axis.
        Ok(unsafe { Self::unbound(self.origin.part(0, self.dtype(), &shape, &strides, false)) })
    }

    /// It as a typed view. The integers of one width stand for each other, and a `u8` for a `bool`.
    pub fn view<T: Element, const N: usize>(&self) -> Result<View<'a, T, N>> {
        // SAFETY: it borrows the memory for as long.
        Ok(unsafe { View::from_untyped(self.raw())? })
    }

    /// It as a writable typed view.
    pub fn view_mut<T: Element, const N: usize>(self) -> Result<ViewMut<'a, T, N>> {
        if !self.origin.is_writable() {
            return Err(invalid("the tensor is read-only"));
        }
        // SAFETY: it borrows the memory for as long, and may write.
        Ok(unsafe { View::from_untyped(self.raw())? })
    }
}
