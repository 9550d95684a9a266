//! A matrix of 4-bit weights times a vector.

use std::sync::LazyLock;

use mosaic::operator::{Args, Operator, Plan, Schema, for_type};
use mosaic::prelude::*;
use mosaic::runtime::{AsView, AsViewMut};

use super::{PER_WORD, group_size, slice_width};
use crate::gemv::split;
use crate::{Half, Library, Result};

/// The rows of a block, and the slices of a step: the shape of one tensor-core product.
const ROWS: usize = 16;
const SLICES: usize = 8;

pub(super) static GEMV_INT4: LazyLock<Operator> = LazyLock::new(|| {
    let schema = Schema::new("gemv_int4", "`weights @ x`, for the 4-bit weights that `quantize_int4` gives.")
        .types("T", "bf16|f16")
        .input("packed", "i32|u32[n, words]")
        .input("scales", "T[n, groups]")
        .input("x", "T[8*words]")
        .result("y", "T[n]")
        .parallel("n");
    Operator::new(schema, |plan| for_type!(plan.dtype("T")?, T in [bf16, f16] => multiply::<T>(plan)))
});

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Config {
    /// The columns of a slice. They all have one scale.
    width: usize,
    slices_per_group: usize,
    warps: usize,
    blocks: usize,
}

/// The tensor cores multiply each slice of the weights by all eight slices of `x`, and one column of that is kept. The
/// eight kept columns then lie just as their scales do.
#[kernel(threads = config.warps * warp::SIZE, cluster = config.blocks)]
fn gemv_int4<T: Half>(
    #[comptime] config: Config,
    packed: &Tensor<u32, 2, Aligned>,
    scales: &Tensor<T, 2>,
    x: &Tensor<T, 2, Aligned>,
    y: &mut Tensor<T, 2>,
) {
    let Config { width, slices_per_group, warps, blocks } = config;
    let (shape, words) = (warp::tile([ROWS, SLICES]), width / PER_WORD);
    let own_words = Stages::new(warps, [ROWS, SLICES * words]).stage(warp::index());
    let own_x = Stages::new(warps, [SLICES, width]).stage(warp::index());
    let (landed, columns) = (Barriers::new(warps, 1).at(warp::index()), Tile::<u32>::iota(shape, 1));
    let (row, turn) = (block::index() / blocks * ROWS, cluster::rank() * warps + warp::index());

    grid::wait_for_previous();
    grid::start_next();

    let (mut sums, mut parity) = (Tile::<f32>::zeros(shape), false);
    for step in (turn..x.dim(0).div_ceil(SLICES)).step_by(blocks * warps) {
        tma::load(Scope::Warp, own_words, packed, (row, step * (SLICES * words)), landed);
        tma::load(Scope::Warp, own_x, x, (step * SLICES, 0), landed);
        landed.arrive();
        let mut factors = Tile::<f32>::zeros(shape);
        if slices_per_group == 1 {
            factors = scales.load_tile(shape, (row, step * SLICES)) as f32;
        } else {
            for slice in 0..SLICES {
                let group = (step * SLICES + slice) / slices_per_group;
                factors = (columns == slice as u32)
                    .select(scales.load_tile(warp::tile([ROWS, 1]), (row, group)) as f32, factors);
            }
        }
        landed.wait(parity);

        let mut products = Tile::<f32>::zeros(shape);
        for slice in 0..SLICES {
            let weights = own_words.part([ROWS, words], (0, slice)).load(Scope::Warp).unpack_int4::<T>();
            let with_all = Accumulator::zeros(shape).mma(weights, own_x.transposed()).wait();
            products = (columns == slice as u32).select(with_all, products);
        }
        (sums, parity) = (products.mul_add(factors, sums), !parity);
        warp::sync();
    }
    let totals = cluster::gather(sums.row_sum()).row_sum();
    if turn == 0 {
        y.store_tile((row, 0), totals as T);
    }
}

impl Library {
    /// Writes `weights · x` to `y`, where each weight is a 4-bit level times the scale of its group.
    ///
    /// `packed` has a word for each eight columns, in the order of [`Tile::unpack_int4`]. `scales` has a column for
    /// each group of adjacent columns, and a group has a multiple of 32. [`quantize_int4`](Self::quantize_int4) makes
    /// both. `packed` and `x` are first copied, unless their rows are contiguous and start at multiples of 16 bytes.
    pub fn gemv_int4<T: Half>(
        &self,
        stream: &Stream,
        packed: &impl AsView<u32, 2>,
        scales: &impl AsView<T, 2>,
        x: &impl AsView<T, 1>,
        y: &mut impl AsViewMut<T, 1>,
    ) -> Result<()> {
        let args = Args::new().input("packed", packed).input("scales", scales).input("x", x).output("y", y);
        self.runner().call(stream, &GEMV_INT4, args)
    }
}

fn multiply<T: Half>(plan: &Plan<'_>) -> Result<()> {
    let (packed, x) = (plan.aligned(plan.input::<u32, 2>("packed")?)?, plan.aligned(plan.input::<T, 1>("x")?)?);
    let (scales, y) = (plan.input::<T, 2>("scales")?, plan.output::<T, 1>("y")?);
    let (rows, length) = (y.len(), x.len());
    let group = group_size(plan.check(), [rows, length], scales.shape())?;
    let width = slice_width(group);
    let (warps, blocks) = split(plan, rows.div_ceil(ROWS), length.div_ceil(SLICES * width));
    let config = Config { width, slices_per_group: group / width, warps, blocks };
    let grid = plan.early(Grid::new(rows.div_ceil(ROWS) * blocks, warps * warp::SIZE));
    plan.launch(gemv_int4::<T>, config, grid, (packed, scales, x.reshape([length / width, width])?, y.insert_axis(1)?))
}
