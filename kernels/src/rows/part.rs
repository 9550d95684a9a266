//! A warp's part of some rows.

use mosaic::operator::{Access, VECTOR_BYTES};
use mosaic::prelude::*;

use super::config::{Config, Holder};

/// Where a part lies.
#[derive(Clone, Copy)]
pub(crate) struct Part {
    config: Config,
    pub row: Val<usize>,
    pub column: Val<isize>,
    /// In a skewed configuration, the first of the columns that it may access, and their count. For most parts those are
    /// the row's whole vectors.
    bounds: Option<[Val<usize>; 2]>,
}

#[device]
impl Part {
    /// The warp's first part of `x`.
    pub fn first<T: Float, L: Layout>(config: Config, x: &Tensor<T, 2, L>) -> Self {
        let [rows, columns] = config.tile;
        let (row, column) = if config.holder == Holder::Warp {
            ((block::index() * config.warps + warp::index()) * rows, val(0))
        } else {
            (
                block::index() / config.blocks * config.classes()
                    + if config.classes() > 1 { block::index_xyz()[1] } else { val(0) },
                (cluster::rank() * config.warps + warp::index()) * columns,
            )
        };
        let bounds = config.is_skewed.then(|| {
            let each = VECTOR_BYTES / size_of::<T>();
            let start = ((each - x.misalignment((row, 0))) % each).min(x.dim(1));
            [start, (x.dim(1) - start) / each * each]
        });
        Self { config, row, column: bounds.map_or(column, |[start, _]| column + start) as isize, bounds }
    }

    /// In a skewed configuration, the cluster's first warp also has the elements before the row's vectors, and its second
    /// warp those after them. A part that held both kinds would access all its elements one at a time.
    pub fn edge<T: Float, L: Layout>(self, x: &Tensor<T, 2, L>) -> Self {
        let ([start, count], index) = (self.bounds.unwrap_or([val(0); 2]), self.column as usize / self.config.tile[1]);
        let (start, end) = ((index == 0).select(0, start + count), (index == 1).select(x.dim(1), start));
        let config = comptime!(Config { tile: [1, warp::SIZE], ..self.config });
        Self { config, row: self.row, column: start as isize, bounds: Some([start, end.saturating_sub(start)]) }
    }

    /// Whether it is the first part of a warp that has an [`edge`](Self::edge).
    pub fn has_edge(self) -> bool {
        self.column < 2 * self.config.tile[1] as isize
    }

    #[comptime]
    pub fn width(self) -> usize {
        self.config.tile[1]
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
        self.column < self.config.tile[1] as isize
    }

    /// How many of its columns it accesses in a row of this length.
    pub fn count(self, length: usize) -> f32 {
        let end = self.bounds.map_or(length, |[start, count]| start + count);
        (end as isize - self.column).max(0).min(self.config.tile[1] as isize) as i32 as f32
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
            let row = Self::first(config, x).row + config.ahead * config.classes();
            x.prefetch(Scope::Block, (row, cluster::rank() * share), share);
        }
    }

    /// Outside the tensor it has the `padding`, or else it is masked.
    pub fn load<T: Float, L: Layout>(self, x: &Tensor<T, 2, L>, #[comptime] padding: Option<f32>) -> Tile<T> {
        let load = |x: &Tensor<T, 2, L>, column: isize| match padding {
            Some(fill) => x.load_tile_padded(warp::tile(self.config.tile), (self.row, column), T::lit(fill)),
            None => x.load_tile(warp::tile(self.config.tile), (self.row, column)),
        };
        self.arranged(match self.bounds {
            Some([start, count]) => load(&x.narrow(1, start, count), self.column - start as isize),
            None => load(x, self.column),
        })
    }

    /// Its columns of a vector, which is all `fill` if it is empty.
    pub fn load_columns<T: Float, L: Layout>(self, vector: &Tensor<T, 1, L>, #[comptime] fill: f32) -> Tile<T> {
        self.arranged(vector.load_tile_or(warp::tile([1, self.config.tile[1]]), self.column, T::lit(fill)))
    }

    /// The same, but a skewed configuration takes the vector's [`shifted`](super::shifted) copies.
    pub fn load_shifted<T: Float, L: Layout>(self, vector: &Tensor<T, 1, L>, #[comptime] fill: f32) -> Tile<T> {
        let (copies, mut start) = (VECTOR_BYTES / size_of::<T>(), self.column);
        if self.config.is_skewed {
            start = (vector.len() > 0).select(start + (self.row % copies * (vector.len() / copies)) as isize, 0);
        }
        Self { column: start, ..self }.load_columns(vector, fill)
    }

    pub fn store<T: Float, L: Layout>(self, y: &mut Tensor<T, 2, L>, values: Tile<f32>) {
        self.store_rounded(y, values as T);
    }

    pub fn store_rounded<T: Float, L: Layout>(self, y: &mut Tensor<T, 2, L>, values: Tile<T>) {
        match self.bounds {
            Some([start, count]) => {
                y.narrow_mut(1, start, count).store_tile((self.row, self.column - start as isize), values)
            }
            None => y.store_tile((self.row, self.column), values),
        }
    }
}
