//! Cuts a copy or a fill of strided memory into the pieces that a copy engine can do.

use std::ops::Range;

use smallvec::SmallVec;

use crate::backend::{Backend, Handle, Rows};
use crate::{Error, Result};

/// The strides of a dense tensor. [`byte_size`](super::byte_size) has accepted the shape.
pub(crate) fn row_major_strides(shape: &[usize], strides: &mut [isize]) {
    let mut stride = 1isize;
    for (slot, &size) in strides.iter_mut().zip(shape).rev() {
        *slot = stride;
        stride = stride.wrapping_mul(size.max(1) as isize);
    }
}

/// Elements of `size` bytes. Strides are in elements, and there is one for each axis.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Strided<'a> {
    pub address: u64,
    pub size: usize,
    pub shape: &'a [usize],
    pub strides: &'a [isize],
}

/// One axis of two tensors, with its strides in bytes.
#[derive(Clone, Copy)]
struct Axis {
    count: usize,
    pitch: [isize; 2],
}

/// Pitches at and above this are more than the driver's two-dimensional calls take.
const MAX_PITCH: isize = i32::MAX as isize;

impl Strided<'_> {
    pub fn is_empty(&self) -> bool {
        self.shape.contains(&0)
    }

    /// From its lowest byte to one past its highest.
    pub fn span(&self) -> Range<u64> {
        let (mut start, mut end) = (self.address, self.address.saturating_add(self.size as u64));
        if self.is_empty() {
            return start..start;
        }
        for (&count, &stride) in self.shape.iter().zip(self.strides) {
            let reach = (count - 1).saturating_mul(stride.unsigned_abs()).saturating_mul(self.size) as u64;
            if stride < 0 { start = start.saturating_sub(reach) } else { end = end.saturating_add(reach) }
        }
        start..end
    }

    /// Whether the elements lie in row-major order with no gaps.
    pub fn is_contiguous(&self) -> bool {
        let mut expected = 1isize;
        self.is_empty()
            || self.shape.iter().zip(self.strides).rev().all(|(&count, &stride)| {
                let fits = count == 1 || stride == expected;
                expected = expected.wrapping_mul(count as isize);
                fits
            })
    }

    /// Whether two indices may name one element. It is false when each stride clears all the smaller ones.
    pub fn may_overlap_itself(&self) -> bool {
        let axes = || self.shape.iter().zip(self.strides).map(|(&count, stride)| (count, stride.unsigned_abs()));
        let clears = |axis: usize, stride: usize| {
            let smaller = axes().enumerate().filter(|&(other, (_, step))| other != axis && step <= stride);
            smaller.fold(0usize, |reach, (_, (count, step))| reach.saturating_add(step.saturating_mul(count - 1)))
                < stride
        };
        !self.is_empty() && axes().enumerate().any(|(axis, (count, stride))| count > 1 && !clears(axis, stride))
    }

    /// Whether there is a period, within each repeat of which the two keep to different bytes. Neither is empty.
    #[cold]
    pub fn interleaves(&self, other: &Strided<'_>) -> bool {
        // Its first byte within a period, and how many follow.
        let extent = |it: &Strided<'_>, period: u64| {
            let reach = |(&count, &stride): (&usize, &isize)| {
                let pitch = stride.unsigned_abs().saturating_mul(it.size) as u64;
                if pitch.is_multiple_of(period) { 0 } else { pitch.saturating_mul(count as u64 - 1) }
            };
            (
                it.span().start % period,
                it.shape.iter().zip(it.strides).map(reach).fold(it.size as u64, u64::saturating_add),
            )
        };
        let periods = self.strides.iter().map(|stride| stride.unsigned_abs().saturating_mul(self.size) as u64);
        periods.filter(|&period| (1..1 << 62).contains(&period)).any(|period| {
            let ((own, own_bytes), (theirs, their_bytes)) = (extent(self, period), extent(other, period));
            let gap = (theirs + period - own) % period;
            own_bytes <= gap && their_bytes <= period - gap
        })
    }

    /// The axes of `self` and `other`, without those of one element, and merged where both tensors allow it.
    fn merged_axes(&self, other: &Self) -> SmallVec<[Axis; 6]> {
        let mut axes = SmallVec::<[Axis; 6]>::new();
        for ((&count, &own), &others) in self.shape.iter().zip(self.strides).zip(other.strides) {
            let pitch = [own, others].map(|stride| stride.wrapping_mul(self.size as isize));
            match axes.last_mut() {
                _ if count == 1 => {}
                Some(outer) if outer.pitch == pitch.map(|pitch| pitch.wrapping_mul(count as isize)) => {
                    *outer = Axis { count: outer.count.saturating_mul(count), pitch };
                }
                _ => axes.push(Axis { count, pitch }),
            }
        }
        axes
    }

    /// Calls `copy(to, from, width, count)` for each batch of rows of a copy from `source`.
    pub fn for_each_batch(
        &self,
        source: &Self,
        mut copy: impl FnMut(Rows, Rows, usize, usize) -> Result<()>,
    ) -> Result<()> {
        if self.shape != source.shape {
            return Err(Error::invalid(format!("cannot copy the shape {:?} into {:?}", source.shape, self.shape)));
        }
        if self.is_empty() {
            return Ok(());
        }
        let mut axes = self.merged_axes(source);
        let run = pop_if(&mut axes, |pitch| pitch == self.size as isize).map_or(1, |axis| axis.count);
        let width = run.saturating_mul(self.size);
        let rows = pop_if(&mut axes, |pitch| (width as isize..MAX_PITCH).contains(&pitch));
        let Axis { count, pitch } = rows.unwrap_or(Axis { count: 1, pitch: [width as isize; 2] });
        for_each_index(&axes, [self.address, source.address], &mut |addresses| {
            let [to, from] = [0, 1].map(|side| Rows { address: addresses[side], pitch: pitch[side] as usize });
            copy(to, from, width, count)
        })
    }

    /// # Safety
    /// Both tensors are valid until the stream has done the copy.
    pub(super) unsafe fn submit_copy(&self, backend: &dyn Backend, stream: Handle, source: &Self) -> Result<()> {
        // SAFETY: the caller's promise; every batch lies inside the tensors.
        self.for_each_batch(source, |to, from, width, count| unsafe { backend.copy(stream, to, from, width, count) })
    }

    /// # Safety
    /// The tensor is valid until the stream has filled it. It is not empty, and its elements have 1, 2, 4 or 8 bytes.
    pub(super) unsafe fn submit_fill(&self, backend: &dyn Backend, stream: Handle, bits: u64) -> Result<()> {
        let mut axes = self.merged_axes(self);
        let row = pop_if(&mut axes, |pitch| (1..MAX_PITCH).contains(&pitch));
        let (count, pitch) = row.map_or((1, self.size), |axis| (axis.count, axis.pitch[0] as usize));
        // SAFETY: the caller's promise; every row lies inside the tensor.
        for_each_index(&axes, [self.address; 2], &mut |[address, _]| unsafe {
            backend.fill(stream, Rows { address, pitch }, bits, self.size, count)
        })
    }
}

/// Takes the innermost axis if both its pitches pass `test`.
fn pop_if(axes: &mut SmallVec<[Axis; 6]>, test: impl Fn(isize) -> bool) -> Option<Axis> {
    if axes.last()?.pitch.into_iter().all(test) { axes.pop() } else { None }
}

fn for_each_index(axes: &[Axis], start: [u64; 2], visit: &mut dyn FnMut([u64; 2]) -> Result<()>) -> Result<()> {
    let Some((outer, inner)) = axes.split_first() else { return visit(start) };
    (0..outer.count as isize).try_for_each(|index| {
        let at = [0, 1].map(|side| start[side].wrapping_add(outer.pitch[side].wrapping_mul(index) as u64));
        for_each_index(inner, at, visit)
    })
}
