//! A matrix of 4-bit weights times a vector.

use std::sync::LazyLock;

use mosaic::operator::{Args, Check, Operator, Plan, Schema, for_type};
use mosaic::prelude::*;
use mosaic::runtime::{AsView, AsViewMut};

use super::split;
use crate::{Half, Library, Result};

/// The weights in a word.
const PER_WORD: usize = 8;
/// The weights in four words, which are packed together.
const BUNDLE: usize = 32;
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

pub(super) static QUANTIZE_INT4: LazyLock<Operator> = LazyLock::new(|| {
    let doc = "`(packed, scales)` for `gemv_int4`. `group_size` is a multiple of 32 that divides the length of a row.";
    let schema = Schema::new("quantize_int4", doc)
        .types("T", "bf16|f16")
        .input("weights", "T[n, k]")
        .int("group_size", 128)
        .result("packed", "i32|u32[n, k//8]")
        .result("scales", "T[n, k/group_size]")
        .parallel("n");
    Operator::new(schema, |plan| for_type!(plan.dtype("T")?, T in [bf16, f16] => quantize::<T>(plan)))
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

/// A thread for each group of weights.
#[kernel(threads = QUANTIZERS)]
fn quantize_int4<T: Float>(weights: &Tensor<T, 2>, packed: &mut Tensor<u32, 2>, scales: &mut Tensor<T, 2>) {
    let index = thread::global_index();
    if index >= scales.len() {
        return;
    }
    let (row, group, size) = (index / scales.dim(1), index % scales.dim(1), weights.dim(1) / scales.dim(1));
    let (mut least, mut most, mut poison) = (0.0f32, 0.0f32, 0.0f32);
    for column in group * size..(group + 1) * size {
        let weight = weights[(row, column)] as f32;
        (least, most, poison) = (least.min(weight), most.max(weight), poison + 0.0 * weight);
    }
    // A weight that is not finite makes the scale a NaN, so that it is not lost.
    let scale = ((most / 7.0).max(least / -8.0) + poison) as T;
    scales[(row, group)] = scale;
    for word in group * size / PER_WORD..(group + 1) * size / PER_WORD {
        let mut bits = 0u32;
        for nibble in 0..PER_WORD {
            let column = word / 4 * BUNDLE + nibble % 4 * 8 + word % 4 * 2 + nibble / 4;
            let level = (weights[(row, column)] as f32 / scale as f32).round_ties_even() as i32;
            bits |= ((level.max(-8).min(7) + 8) as u32) << (4 * nibble);
        }
        packed[(row, word)] = bits;
    }
}

const QUANTIZERS: usize = 128;

/// The number of columns that share a scale.
fn group_size(check: Check, [rows, length]: [usize; 2], scales: [usize; 2]) -> Result<usize> {
    match length.checked_div(scales[1]) {
        None if scales[0] == rows && length == 0 => Ok(BUNDLE),
        Some(size) if scales[0] == rows && size > 0 && size * scales[1] == length && size.is_multiple_of(BUNDLE) => {
            Ok(size)
        }
        _ => {
            let expected = format_args!("[{rows}, n], where {length} columns make n groups of a multiple of {BUNDLE}");
            Err(check.bad_shape("scales", &scales, expected))
        }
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

    /// Rounds `weights` to 4 bits for [`gemv_int4`](Self::gemv_int4). The shape of `scales` sets the size of a group.
    ///
    /// A group gets the least scale at which the levels from -8 to 7 cover it, and each weight the nearest level.
    pub fn quantize_int4<T: Half>(
        &self,
        stream: &Stream,
        weights: &impl AsView<T, 2>,
        packed: &mut impl AsViewMut<u32, 2>,
        scales: &mut impl AsViewMut<T, 2>,
    ) -> Result<()> {
        let group = group_size(Check("quantize_int4"), weights.as_view().shape(), scales.as_view().shape())?;
        let args = Args::new().input("weights", weights).set("group_size", group);
        self.runner().call(stream, &QUANTIZE_INT4, args.output("packed", packed).output("scales", scales))
    }
}

fn multiply<T: Half>(plan: &Plan<'_>) -> Result<()> {
    let (packed, x) = (plan.aligned(plan.input::<u32, 2>("packed")?)?, plan.aligned(plan.input::<T, 1>("x")?)?);
    let (scales, y) = (plan.input::<T, 2>("scales")?, plan.output::<T, 1>("y")?);
    let (rows, length) = (y.len(), x.len());
    let group = group_size(plan.check(), [rows, length], scales.shape())?;
    let width = 1 << group.trailing_zeros().min(7);
    let (warps, blocks) = split(plan, rows.div_ceil(ROWS), length.div_ceil(SLICES * width));
    let config = Config { width, slices_per_group: group / width, warps, blocks };
    let grid = plan.early(Grid::new(rows.div_ceil(ROWS) * blocks, warps * warp::SIZE));
    plan.launch(gemv_int4::<T>, config, grid, (packed, scales, x.reshape([length / width, width])?, y.insert_axis(1)?))
}

fn quantize<T: Half>(plan: &Plan<'_>) -> Result<()> {
    let group = plan.get::<usize>("group_size")?;
    if !group.is_multiple_of(BUNDLE) {
        return Err(plan
            .check()
            .bad_value("group_size", format_args!("is {group}, and must be a multiple of {BUNDLE}")));
    }
    let (packed, scales) = (plan.output::<u32, 2>("packed")?, plan.output::<T, 2>("scales")?);
    let grid = Grid::covering(scales.len(), QUANTIZERS);
    plan.launch(|()| quantize_int4::<T>(), (), grid, (plan.input::<T, 2>("weights")?, packed, scales))
}
