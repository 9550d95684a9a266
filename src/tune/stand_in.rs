//! Memory that candidates write in place of the user's, which a trial therefore never changes.

use std::cmp::Reverse;

use mosaic_runtime::{Buffer, RawView, Result, Stream};

/// Allocations are aligned to this, and no kernel can ask for more.
const ALIGNMENT: u64 = 256;

/// A tensor with the shape, the strides and the alignment of one of the user's.
pub struct StandIn<'a> {
    original: RawView<'a>,
    _memory: Buffer<u8>,
    /// The lowest address of the original, and of the stand-in.
    lowest: [u64; 2],
    /// The axes from the largest stride to the smallest. Copies go in that order, upwards, which takes the fewest calls.
    axes: Vec<usize>,
    sorted_shape: Vec<usize>,
    sorted_strides: Vec<isize>,
}

impl<'a> StandIn<'a> {
    /// `original` has elements.
    pub fn new(stream: &Stream, original: RawView<'a>) -> Result<Self> {
        let (shape, strides, size) = (original.shape(), original.strides(), original.dtype().size());
        let reach = |axis: usize| (shape[axis] - 1) * strides[axis].unsigned_abs() * size;
        let mut axes: Vec<usize> = (0..shape.len()).collect();
        axes.sort_by_key(|&axis| Reverse(strides[axis].unsigned_abs()));
        let below: usize = axes.iter().filter(|&&axis| strides[axis] < 0).map(|&axis| reach(axis)).sum();
        let span = size + axes.iter().map(|&axis| reach(axis)).sum::<usize>();
        let lowest = original.address() - below as u64;
        let memory = stream.zeros([(lowest % ALIGNMENT) as usize + span])?;
        Ok(Self {
            original,
            lowest: [lowest, memory.address() + lowest % ALIGNMENT],
            _memory: memory,
            sorted_shape: axes.iter().map(|&axis| shape[axis]).collect(),
            sorted_strides: axes.iter().map(|&axis| strides[axis].abs()).collect(),
            axes,
        })
    }

    /// It as an argument.
    pub fn view(&self) -> Result<RawView<'_>> {
        let (original, address) = (self.original, self.lowest[1] + (self.original.address() - self.lowest[0]));
        // SAFETY: its memory spans the same as the original's, and freeing that waits for the stream.
        unsafe { RawView::new(address, original.dtype(), original.shape(), original.strides(), true) }
    }

    fn sorted(&self, lowest: u64) -> Result<RawView<'_>> {
        // SAFETY: these are the elements of the original or of the stand-in, in another order.
        unsafe { RawView::new(lowest, self.original.dtype(), &self.sorted_shape, &self.sorted_strides, true) }
    }

    /// Gives it the original's values.
    pub fn reset(&self, stream: &Stream) -> Result<()> {
        stream.copy_raw(self.sorted(self.lowest[1])?, self.sorted(self.lowest[0])?)
    }

    /// Its elements, in the order of their addresses.
    pub fn download(&self, stream: &Stream) -> Result<Vec<u8>> {
        stream.download_raw(self.sorted(self.lowest[1])?)
    }

    /// The index of the element that is at `position` in a download.
    pub fn index(&self, mut position: usize) -> Vec<usize> {
        let mut index = vec![0; self.axes.len()];
        for (&axis, &size) in self.axes.iter().zip(&self.sorted_shape).rev() {
            let upwards = position % size;
            index[axis] = if self.original.strides()[axis] < 0 { size - 1 - upwards } else { upwards };
            position /= size;
        }
        index
    }
}
