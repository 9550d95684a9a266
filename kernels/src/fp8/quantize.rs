//! Rounds tensors to fp8. Each scale takes the greatest magnitude that it serves to the type's greatest number.

use std::sync::LazyLock;

use mosaic::DType;
use mosaic::operator::{Operator, Plan, Result, Schema, absent, for_type};
use mosaic::prelude::*;
use mosaic::runtime::{AsView, AsViewMut, View, ViewMut};

use super::BLOCK;

const DOC: &str =
    "`(values, scales)`, whose product is about `x`. `values` are e4m3, unless `out_dtype` or `out` says e5m2.

`block` is what one scale serves: 1x128 or 128x128 elements, a row, or a tensor, which is each matrix of a batch.";
/// The elements that a thread takes of a row at a time.
const RUN: usize = 16;

pub(super) static QUANTIZE_FP8: LazyLock<Operator> = LazyLock::new(|| {
    let schema = Schema::new("quantize_fp8", DOC)
        .types("T", "bf16|f16|f32")
        .types("F", "f8e4m3|f8e5m2")
        .input("x", "T[..., m, k]")
        .choice("block", &["1x128", "128x128", "row", "tensor"], "1x128")
        .keywords()
        .dtype("out_dtype", "F")
        .result("values", "F[..., m, k]")
        .result("scales", "f32[..., m, (k + 127)//128]")
        .when("block == 1x128")
        .or("f32[..., (m + 127)//128, (k + 127)//128]")
        .when("block == 128x128")
        .or("f32[..., m, 1]")
        .when("block == row")
        .or("f32[..., 1, 1]")
        .parallel("...")
        .parallel_if("m", "block == 1x128 | block == row");
    Operator::new(schema, |plan| {
        for_type!(plan.dtype("T")?, T in [bf16, f16, f32] => {
            for_type!(plan.dtype("F")?, F in [f8e4m3, f8e5m2] => quantize::<T, F>(plan))
        })
    })
});

/// The scales for these greatest magnitudes. They are normal numbers, so their reciprocals are finite.
fn scales_for(dtype: DType, greatest: Tile<f32>) -> Tile<f32> {
    (greatest / if dtype == DType::F8E4M3 { 448.0 } else { 57344.0 }).max(f32::MIN_POSITIVE)
}

/// The rows of a block's tile, and its threads.
fn tile_rows(is_square: bool) -> [usize; 2] {
    if is_square { [BLOCK, 256] } else { [32, 128] }
}

/// If `is_transposed`, `x` holds the transposes of the matrices.
#[kernel(threads = tile_rows(is_square)[1])]
fn quantize_blocks<T: Float, F: Storable>(
    #[comptime] [is_square, is_transposed]: [bool; 2],
    x: &Tensor<T, 3>,
    (values, scales): (&mut Tensor<F, 3>, &mut Tensor<f32, 3>),
) {
    let (height, index, zero) = (tile_rows(is_square)[0], block::index() as u32, T::lit(0.0));
    let [down, across] = [values.dim(1).div_ceil(height), scales.dim(2)].map(|count| (count as u32).max(1));
    let (batch, band, block) =
        (masked(index / across / down), (index / across % down) as usize, (index % across) as usize);
    let (row, column) = (band * height, block * BLOCK);
    grid::wait_for_previous();
    grid::start_next();
    let tile = if is_transposed {
        x.load_tile_or([BLOCK, height], (batch, column, row), zero).transpose() as f32
    } else {
        x.load_tile_or([height, BLOCK], (batch, row, column), zero) as f32
    };
    let greatest = tile.abs().row_max();
    let own = scales_for(F::DTYPE, if is_square { greatest.reduce(Reduction::Max, 0) } else { greatest });
    values.store_tile((batch, row, column), (tile * own.recip()).cast());
    scales.store_tile((batch, if is_square { band } else { row }, block), own);
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Pass {
    /// A block has one row, which it reads twice.
    Both,
    /// It stores the greatest magnitude in its rows as their scale.
    Measure,
    /// It takes the greatest of those.
    Apply,
}

/// Each matrix has `parts` blocks, which take its rows in turns.
#[kernel(threads = threads)]
fn quantize_rows<T: Float, F: Storable>(
    #[comptime] (pass, threads): (Pass, usize),
    (x, measured, parts): (&Tensor<T, 3>, &Tensor<f32, 3>, usize),
    (values, scales): (&mut Tensor<F, 3>, &mut Tensor<f32, 3>),
) {
    let (parts, tile) = (parts.max(1), [1, RUN * threads]);
    let (batch, part) = (masked(block::index() / parts), block::index() % parts);
    let each_tile = |#[comptime] visit: &mut dyn FnMut(Tile<f32>, Val<usize>, Val<usize>)| {
        for row in (part..x.dim(1)).step_by(parts) {
            for column in (0..x.dim(2)).step_by(tile[1]) {
                visit(x.load_tile_or(tile, (batch, row, column), T::lit(0.0)) as f32, row, column);
            }
        }
    };
    grid::wait_for_previous();
    grid::start_next();
    let greatest = Var::new(Tile::<f32>::zeros(tile));
    if comptime!(pass == Pass::Apply) {
        for first in (0..parts).step_by(tile[1]) {
            greatest.set(greatest.get().max(measured.load_tile_or(tile, (batch, 0, first), 0.0)));
        }
    } else {
        each_tile(&mut |own, _, _| greatest.set(greatest.get().max(own.abs())));
    }
    let greatest = greatest.get().row_max();
    if comptime!(pass == Pass::Measure) {
        scales.store_tile((batch, 0, part), greatest);
    } else {
        let scale = scales_for(F::DTYPE, greatest);
        let factor = scale.recip();
        scales.store_tile((batch, part, 0), scale);
        each_tile(&mut |own, row, column| values.store_tile((batch, row, column), (own * factor).cast()));
    }
}

/// Quantises in blocks of 1×128, or in square ones.
pub(super) fn in_blocks<T: Float, F: Storable>(
    plan: &Plan<'_>,
    is_square: bool,
    x: View<'_, T, 3>,
    values: ViewMut<'_, F, 3>,
    scales: ViewMut<'_, f32, 3>,
) -> Result<()> {
    let ([batch, rows, columns], [height, threads]) = (x.shape(), tile_rows(is_square));
    let is_transposed = matches!(x.strides(), [_, 1, across] if across != 1 && rows > 1);
    let grid = plan.early(Grid::new(batch * rows.div_ceil(height) * columns.div_ceil(BLOCK), threads));
    let x = if is_transposed { x.permute([0, 2, 1])? } else { x };
    plan.launch(quantize_blocks::<T, F>, [is_square, is_transposed], grid, (x, (values, scales)))
}

fn quantize<T: Float, F: Storable>(plan: &Plan<'_>) -> Result<()> {
    let (x, mut values, scales) = (plan.input::<T, 3>("x")?, plan.output::<F, 3>("values")?, plan.output("scales")?);
    let ([batch, rows, columns], block) = (x.shape(), plan.get::<String>("block")?);
    let threads = if columns > 1024 { 256 } else { warp::SIZE };
    let launch = |pass, parts: usize, measured: View<'_, f32, 3>, results: (ViewMut<'_, F, 3>, ViewMut<'_, f32, 3>)| {
        let grid = plan.early(Grid::new(batch * parts, threads));
        plan.launch(quantize_rows::<T, F>, (pass, threads), grid, ((x, measured, parts), results))
    };
    match block.as_str() {
        "row" => launch(Pass::Both, rows, absent()?, (values, scales)),
        "tensor" => {
            let parts = rows.min(1024 / threads * plan.multiprocessors() / batch.max(1)).max(1);
            let mut measured = plan.scratch([batch, 1, parts])?;
            launch(Pass::Measure, parts, absent()?, (values.as_view_mut(), measured.as_view_mut()))?;
            launch(Pass::Apply, parts, measured.as_view(), (values, scales))
        }
        _ => in_blocks(plan, block == "128x128", x, values, scales),
    }
}
