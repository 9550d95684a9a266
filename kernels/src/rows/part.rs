//! A warp's part of some rows.

use mosaic::prelude::*;

use super::plan::{Holder, Plan};
use crate::check::Access;

/// Where a part lies.
#[derive(Clone, Copy)]
pub(super) struct Part {
    plan: Plan,
    pub row: Val<usize>,
    /// In a skewed plan, a row's first part starts before the row does.
    column: Val<isize>,
}

#[device]
impl Part {
    /// The warp's first part of `x`.
    pub fn first<T: Float, L: Layout>(plan: Plan, x: &Tensor<T, 2, L>) -> Self {
        let [rows, columns] = plan.tile;
        let (row, column) = if plan.holder == Holder::Warp {
            ((block::index() * plan.warps + warp::index()) * rows, val(0))
        } else {
            (block::index() / plan.blocks, (cluster::rank() * plan.warps + warp::index()) * columns)
        };
        Self { plan, row, column: (if plan.is_skewed { column - x.misalignment((row, 0)) } else { column }) as isize }
    }

    /// The warp's next part. Those of the cluster's other warps lie between.
    pub fn next(self, count: usize) -> Self {
        Self { column: self.column + (count * self.stride()) as isize, ..self }
    }

    /// How many parts the warp has of a row of this length, from this one on.
    pub fn remaining(self, length: usize) -> usize {
        ((length as isize - self.column).max(0) as usize).div_ceil(self.stride())
    }

    fn stride(self) -> usize {
        val(self.plan.blocks * self.plan.warps * self.plan.tile[1])
    }

    /// Whether it starts its rows.
    pub fn is_leader(self) -> bool {
        self.column <= 0
    }

    /// How many of its columns lie before the end of a row of this length.
    pub fn count(self, length: usize) -> f32 {
        (length as isize - self.column).max(0).min(self.plan.tile[1] as isize) as i32 as f32
    }

    /// The tile in the layout that suits the plan's accesses.
    pub fn arranged<T: Float>(self, tile: Tile<T>) -> Tile<T> {
        if self.plan.access == Access::Vectors || self.plan.is_skewed {
            tile
        } else {
            tile.with_layout(Access::ELEMENTS)
        }
    }

    /// Has the L2 cache fetch the block's share of a later row. The blocks that hold that row then wait far less for their
    /// loads, and so for each other.
    pub fn prefetch<T: Float, L: Layout>(plan: Plan, x: &Tensor<T, 2, L>) {
        let ([rows, columns], share) = (plan.tile, plan.warps * plan.parts * plan.tile[1]);
        if plan.ahead > 0 && plan.holder == Holder::Warp {
            let row = Self::first(plan, x).row + plan.ahead;
            (0..rows).for_each(|index| x.prefetch(Scope::Warp, (row + index, 0), columns));
        } else if plan.ahead > 0 {
            x.prefetch(Scope::Block, (block::index() / plan.blocks + plan.ahead, cluster::rank() * share), share);
        }
    }

    /// Outside the tensor it has the `padding`, or else it is masked.
    pub fn load<T: Float, L: Layout>(self, x: &Tensor<T, 2, L>, #[comptime] padding: Option<f32>) -> Tile<T> {
        let (shape, origin) = (warp::tile(self.plan.tile), (self.row, self.column));
        self.arranged(match padding {
            Some(fill) => x.load_tile_padded(shape, origin, T::lit(fill)),
            None => x.load_tile(shape, origin),
        })
    }

    /// Its columns of a vector, which is all `fill` if it is empty.
    pub fn load_columns<T: Float, L: Layout>(self, vector: &Tensor<T, 1, L>, #[comptime] fill: f32) -> Tile<T> {
        self.arranged(vector.load_tile_or(warp::tile([1, self.plan.tile[1]]), self.column, T::lit(fill)))
    }

    pub fn store<T: Float, L: Layout>(self, y: &mut Tensor<T, 2, L>, values: Tile<f32>) {
        y.store_tile((self.row, self.column), values as T);
    }
}
