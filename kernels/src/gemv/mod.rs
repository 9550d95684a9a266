//! A matrix times a vector.

use std::sync::LazyLock;

use mosaic::operator::{Access, Args, Autocast, Operator, Plan, Schema, for_access, for_type};
use mosaic::prelude::*;
use mosaic::runtime::{AsView, AsViewMut};

use crate::precompiled::coarse;
use crate::{Library, Real, Result};

pub(crate) static OPERATORS: &[&LazyLock<Operator>] = &[&GEMV];

static GEMV: LazyLock<Operator> = LazyLock::new(|| {
    let schema = Schema::new("gemv", "`weights @ x`, for a matrix and a vector.")
        .types("T", "bf16|f16|f32")
        .input("weights", "T[n, k]")
        .input("x", "T[k]")
        .result("y", "T[n]")
        .autocast(Autocast::Lower)
        .parallel("n")
        .parallel("k");
    Operator::new(schema, |plan| for_type!(plan.dtype("T")?, T in [bf16, f16, f32] => multiply::<T>(plan)))
});

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Config {
    /// What a warp reads in one step. A block has these rows, and its warps take turns along them.
    tile: [usize; 2],
    warps: usize,
    /// Blocks in a cluster, which all have the same rows.
    blocks: usize,
    /// The warps that a multiprocessor holds.
    occupancy: usize,
    /// Where 16-byte accesses are not possible, the layout in which adjacent lanes take adjacent elements.
    lanes: Option<&'static str>,
}

#[kernel(threads = config.warps * warp::SIZE, cluster = config.blocks, resident = (config.occupancy / config.warps).min(16))]
fn gemv<T: Float, L: Layout>(
    #[comptime] config: Config,
    weights: &Tensor<T, 2, L>,
    x: &Tensor<T, 1, L>,
    y: &mut Tensor<T, 2>,
) {
    let Config { tile: [rows, columns], warps, blocks, lanes, .. } = config;
    let (row, turn) = (block::index() / blocks * rows, cluster::rank() * warps + warp::index());
    grid::wait_for_previous();
    grid::start_next();

    let width = columns.min(256);
    let mut sums = Tile::<f32>::zeros(warp::tile([rows, width]));
    for column in (turn * columns..x.len()).step_by(blocks * warps * columns) {
        let tile = weights.load_tile(warp::tile(config.tile), (row, column));
        let tile = comptime!(lanes.map_or(tile, |lanes| tile.with_layout(lanes)));
        let inputs = x.load_tile(warp::tile([1, columns]), column);
        for at in (0..columns).step_by(width) {
            sums = (tile.slice([rows, width], [0, at]) as f32).mul_add(inputs.slice([1, width], [0, at]) as f32, sums);
        }
    }
    let totals = cluster::gather(sums.row_sum()).row_sum();
    if turn == 0 {
        y.store_tile((row, 0), totals as T);
    }
}

impl Library {
    /// Writes `weights · x` to `y`. `weights` has a row for each element of `y`, and the sums are kept in `f32`.
    pub fn gemv<T: Real>(
        &self,
        stream: &Stream,
        weights: &impl AsView<T, 2>,
        x: &impl AsView<T, 1>,
        y: &mut impl AsViewMut<T, 1>,
    ) -> Result<()> {
        self.runner().call(stream, &GEMV, Args::new().input("weights", weights).input("x", x).output("y", y))
    }
}

fn multiply<T: Real>(plan: &Plan<'_>) -> Result<()> {
    let (weights, x, y) = (plan.input::<T, 2>("weights")?, plan.input::<T, 1>("x")?, plan.output::<T, 1>("y")?);
    let [rows, length] = weights.shape();
    let access = coarse(plan, Access::of(&weights).min(Access::of(&x)));
    let columns = 2048 / size_of::<T>();
    // Many small warps keep the most loads under way. Short rows come several at a time, so that blocks have some work.
    let (tile, occupancy, lanes) = match (access, weights.strides()) {
        (Access::Vectors, _) if length >= 4 * columns => ([1, columns], 32, None),
        (Access::Vectors, _) if length >= 2 * columns => ([2, columns / 2], 24, None),
        (Access::Vectors, _) => ([8, columns / 4], 8, None),
        (_, [1, across]) if across != 1 && rows > 1 => ([32, 32], 8, Some("lanes r1 r2 r4 r8 r16")),
        _ => ([2, 512], if plan.is_precompiled() { 8 } else { 16 }, Some(Access::ELEMENTS)),
    };
    let (warps, blocks) = split(plan, rows.div_ceil(tile[0]), length.div_ceil(tile[1]));
    let config = Config { tile, warps, blocks, occupancy, lanes };
    let grid = Grid::new(rows.div_ceil(tile[0]) * blocks, warps * warp::SIZE);
    for_access!(access, L => plan.launch(gemv::<T, L>, config, plan.early(grid), (weights, x, y.insert_axis(1)?)))
}

/// The warps in a block and the blocks in a cluster that share out `steps`, for each of `bands` of rows. Few bands
/// get more, to fill the GPU.
pub(crate) fn split(plan: &Plan<'_>, bands: usize, steps: usize) -> (usize, usize) {
    if plan.is_precompiled() {
        return (4, 1);
    }
    let for_each_band = |count: usize| (count * plan.multiprocessors() / bands.max(1)).next_power_of_two();
    let warps = for_each_band(16).clamp(4, 8).min(steps.next_power_of_two());
    let most_blocks = if plan.has_clusters() { steps.div_ceil(warps).next_power_of_two().min(8) } else { 1 };
    (warps, for_each_band(1).min(most_blocks))
}
