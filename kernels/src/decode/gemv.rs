//! A matrix times a vector.

use mosaic::prelude::*;
use mosaic::runtime::{AsView, AsViewMut};

use crate::check::{Access, Check, with_layout};
use crate::{Library, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Config {
    /// What a warp reads in one step. A block has these rows, and its warps take turns along them.
    tile: [usize; 2],
    warps: usize,
    /// Blocks in a cluster, which all have the same rows.
    blocks: usize,
    /// Where 16-byte accesses are not possible, the layout in which adjacent lanes take adjacent elements.
    lanes: Option<&'static str>,
}

#[kernel(threads = config.warps * warp::SIZE, cluster = config.blocks)]
fn gemv<T: Float, L: Layout>(
    #[comptime] config: Config,
    weights: &Tensor<T, 2, L>,
    x: &Tensor<T, 1, L>,
    y: &mut Tensor<T, 2>,
) {
    let Config { tile: [rows, columns], warps, blocks, lanes } = config;
    let (row, turn) = (block::index() / blocks * rows, cluster::rank() * warps + warp::index());
    let mut sums = Tile::<f32>::zeros(warp::tile([rows, 1]));
    for column in (turn * columns..x.len()).step_by(blocks * warps * columns) {
        let tile = weights.load_tile(warp::tile(config.tile), (row, column));
        let tile = comptime!(lanes.map_or(tile, |lanes| tile.with_layout(lanes)));
        sums += (tile as f32 * x.load_tile(warp::tile([1, columns]), column) as f32).row_sum();
    }
    let totals = cluster::gather(sums).row_sum();
    if turn == 0 {
        y.store_tile((row, 0), totals as T);
    }
}

impl Library {
    /// Writes `weights · x` to `y`. `weights` has a row for each element of `y`, and the sums are kept in `f32`.
    pub fn gemv<T: Float>(
        &self,
        stream: &Stream,
        weights: &impl AsView<T, 2>,
        x: &impl AsView<T, 1>,
        y: &mut impl AsViewMut<T, 1>,
    ) -> Result<()> {
        let (check, weights, x, y) = (Check("gemv"), weights.as_view(), x.as_view(), y.as_view_mut());
        let [rows, length] = weights.shape();
        check.element::<T>(4)?;
        check.shape("x", x.shape(), [length])?;
        check.shape("y", y.shape(), [rows])?;

        let access = Access::of(&weights).min(Access::of(&x));
        let (tile, lanes) = match weights.strides() {
            _ if access == Access::Vectors => {
                let columns = length.next_power_of_two().clamp(256, 1024 / size_of::<T>());
                ([4096 / size_of::<T>() / columns, columns], None)
            }
            [1, across] if across != 1 && rows > 1 => ([64, 32], Some("lanes r1 r2 r4 r8 r16")),
            _ => ([4, 256], Some(Access::ELEMENTS)),
        };
        let (warps, blocks) = self.split(rows.div_ceil(tile[0]), length.div_ceil(tile[1]));
        let config = Config { tile, warps, blocks, lanes };
        let grid = Grid::new(rows.div_ceil(tile[0]) * blocks, warps * warp::SIZE);
        let arguments = (weights, x, y.insert_axis(1)?);
        Ok(with_layout!(access, L => self.kernel(gemv::<T, L>, config)?.launch(stream, grid, arguments)?))
    }

    /// The warps in a block and the blocks in a cluster that share out `steps`, for each of `bands` of rows. Few bands
    /// get more, to fill the card.
    pub(super) fn split(&self, bands: usize, steps: usize) -> (usize, usize) {
        let wanted = (16 * self.multiprocessors()).div_ceil(bands.max(1)).max(4);
        let parts = wanted.min(steps).next_power_of_two().min(if self.has_clusters() { 64 } else { 8 });
        (parts.min(8), parts.div_ceil(8))
    }
}
