//! A warp's part of some rows.

use mosaic::operator::Access;
use mosaic::prelude::*;

use super::config::{Config, Holder};

/// Where a part lies.
#[derive(Clone, Copy)]
pub(crate) struct Part {
    config: Config,
    pub row: Val<usize>,
    /// In a skewed configuration, a row's first part starts before the row does.
    pub column: Val<isize>,
}

#[device]
impl Part {
    /// The warp's first part of `x`.
    pub fn first<T: Float, L: Layout>(config: Config, x: &Tensor<T, 2, L>) -> Self {
        let [rows, columns] = config.tile;
        let (row, column) = if config.holder == Holder::Warp {
            ((block::index() * config.warps + warp::index()) * rows, val(0))
        } else {
            (block::index() / config.blocks, (cluster::rank() * config.warps + warp::index()) * columns)
        };
        Self {
            config,
            row,
            column: (if config.is_skewed { column - x.misalignment((row, 0)) } else { column }) as isize,
        }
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
        val(self.config.blocks * self.config.warps * self.config.tile[1])
    }

    /// Whether it starts its rows.
    pub fn is_leader(self) -> bool {
        self.column <= 0
    }

    /// How many of its columns lie before the end of a row of this length.
    pub fn count(self, length: usize) -> f32 {
        (length as isize - self.column).max(0).min(self.config.tile[1] as isize) as i32 as f32
    }

    /// The tile in the layout that suits the configuration's accesses.
    pub fn arranged<T: Float>(self, tile: Tile<T>) -> Tile<T> {
        if self.config.access == Access::Vectors || self.config.is_skewed {
            tile
        } else {
            tile.with_layout(Access::ELEMENTS)
        }
    }

    /// Has the L2 cache fetch the block's share of a later row. The blocks that hold that row then wait far less for their
    /// loads, and so for each other.
    pub fn prefetch<T: Float, L: Layout>(config: Config, x: &Tensor<T, 2, L>) {
        let ([rows, columns], share) = (config.tile, config.warps * config.parts * config.tile[1]);
        if config.ahead > 0 && config.holder == Holder::Warp {
            let row = Self::first(config, x).row + config.ahead;
            (0..rows).for_each(|index| x.prefetch(Scope::Warp, (row + index, 0), columns));
        } else if config.ahead > 0 {
            x.prefetch(Scope::Block, (block::index() / config.blocks + config.ahead, cluster::rank() * share), share);
        }
    }

    /// Outside the tensor it has the `padding`, or else it is masked.
    pub fn load<T: Float, L: Layout>(self, x: &Tensor<T, 2, L>, #[comptime] padding: Option<f32>) -> Tile<T> {
        let (shape, origin) = (warp::tile(self.config.tile), (self.row, self.column));
        self.arranged(match padding {
            Some(fill) => x.load_tile_padded(shape, origin, T::lit(fill)),
            None => x.load_tile(shape, origin),
        })
    }

    /// Its columns of a vector, which is all `fill` if it is empty.
    pub fn load_columns<T: Float, L: Layout>(self, vector: &Tensor<T, 1, L>, #[comptime] fill: f32) -> Tile<T> {
        self.arranged(vector.load_tile_or(warp::tile([1, self.config.tile[1]]), self.column, T::lit(fill)))
    }

    pub fn store<T: Float, L: Layout>(self, y: &mut Tensor<T, 2, L>, values: Tile<f32>) {
        y.store_tile((self.row, self.column), values as T);
    }
}
