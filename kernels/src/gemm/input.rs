//! Gets A or B into a form that TMA and the tensor cores can read.

use mosaic::operator::{Plan, is_copyable};
use mosaic::prelude::*;
use mosaic::runtime::View;

use super::config::LINE_BYTES;
use super::helpers::{COPIED, repack};
use super::product::grid_for_tiles;
use crate::Result;

/// Matrices whose axes are the batch, M or N, and K.
pub(super) struct Input<'a, T> {
    /// With the last two axes in the order in which they lie in memory.
    stored: View<'a, T, 3>,
    is_stored_k_major: bool,
}

impl<'a, T: Storable> Input<'a, T> {
    pub fn new(view: View<'a, T, 3>) -> Result<Self> {
        // TMA takes no stride of zero, and the kernel repeats a lone matrix itself.
        let view = if view.strides()[0] == 0 { view.slice(0, ..view.shape()[0].min(1))? } else { view };
        let (swapped, [_, outer, inner]) = (view.permute([0, 2, 1])?, view.strides().map(isize::unsigned_abs));
        let is_stored_k_major =
            is_copyable(&view) || !is_copyable(&swapped) && (view.shape()[1] == 1 || inner <= outer);
        Ok(Self { stored: if is_stored_k_major { view } else { swapped }, is_stored_k_major })
    }

    /// Whether the kernel gets it with K last. The tensor cores transpose only 16-bit elements.
    pub fn is_k_major(&self) -> bool {
        self.is_stored_k_major || size_of::<T>() != 2
    }

    fn is_transposed(&self) -> bool {
        self.is_k_major() != self.is_stored_k_major
    }

    fn is_read_in_place(&self) -> bool {
        is_copyable(&self.stored) && !self.is_transposed()
    }

    /// How many of eight rows of a stage straddle two lines of the L2 cache. A copy's rows do not.
    pub fn straddling(&self) -> usize {
        let pitch = self.stored.strides()[1].unsigned_abs() * size_of::<T>();
        let skew = if self.is_read_in_place() { pitch % LINE_BYTES } else { 0 };
        (0..8).filter(|row| !(row * skew).is_multiple_of(LINE_BYTES)).count()
    }

    /// The view for the kernel. Where the original will not do, this plans a copy.
    pub fn prepare(&self, plan: &'a Plan<'_>) -> Result<View<'a, T, 3>> {
        if self.is_read_in_place() {
            return Ok(self.stored);
        }
        let transposes = self.is_transposed();
        let [batch, rows, columns] = self.stored.shape();
        let grid = grid_for_tiles(plan, batch * rows.div_ceil(COPIED[0]) * columns.div_ceil(COPIED[1]));
        let [rows, columns] = if transposes { [columns, rows] } else { [rows, columns] };
        let padded = columns.next_multiple_of(LINE_BYTES / size_of::<T>());
        let mut packed = plan.scratch([batch, rows, padded])?.slice(2, ..columns)?;
        plan.launch(repack::<T>, transposes, grid, (self.stored, &mut packed))?;
        Ok(packed.into_shared())
    }
}
