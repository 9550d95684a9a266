//! Sums down the columns of a matrix, in an order that is the same in every run.

use mosaic::operator::{Access, Plan, Result, for_access};
use mosaic::prelude::*;
use mosaic::runtime::{AsViewMut, View, ViewMut};

use crate::elementwise::arranged;

const THREADS: usize = 256;

/// What a block takes at a time. Sums in `f32` are the few rows that another kernel has left, which need many blocks.
fn tile<T>() -> [usize; 2] {
    if size_of::<T>() == 4 { [512, 16] } else { [128, 64] }
}

/// Each row of the results is the sum of the next `count` rows, a whole number of tiles, of its own matrix of `x`.
#[kernel(threads = THREADS)]
fn add_rows<T: Float, O: Float, L: Layout>(
    #[comptime] access: Access,
    (x, count): (&Tensor<T, 3, L>, usize),
    (first, second): (&mut Tensor<O, 2>, &mut Tensor<O, 2>),
) {
    let (tile, [strip, part, matrix]) = (tile::<T>(), block::index_xyz());
    let mut total = Tile::zeros(tile);
    grid::wait_for_previous();
    grid::start_next();
    for row in (part * count..x.dim(1).min(part * count + count)).step_by(tile[0]) {
        total += arranged(access, x.load_tile_or(tile, (masked(matrix), row, strip * tile[1]), T::lit(0.0))) as f32;
    }
    let (sums, origin) = (total.reduce(Reduction::Add, 0) as O, (part, strip * tile[1]));
    if matrix == 0 {
        first.store_tile(origin, sums);
    } else {
        second.store_tile(origin, sums);
    }
}

/// Sums up one matrix or two. A result has a row for each part of its matrix, or else it is empty and not wanted.
pub(crate) fn column_sums<T: Float, O: Float>(
    plan: &Plan<'_>,
    x: View<'_, T, 3>,
    sums: (ViewMut<'_, O, 2>, ViewMut<'_, O, 2>),
) -> Result<()> {
    let ([matrices, rows, columns], [height, width], access) = (x.shape(), tile::<T>(), Access::of(&x));
    let parts = sums.0.shape()[0].max(1);
    if matrices == 0 {
        return Ok(());
    }
    let (grid, count) =
        (plan.early(Grid::new([columns.div_ceil(width), parts, matrices], THREADS)), rows.div_ceil(parts));
    for_access!(access, L => plan.launch(add_rows::<T, O, L>, access, grid, ((x, count.next_multiple_of(height)), sums)))
}

/// The same for one matrix, in two steps if it has too few columns to fill the GPU.
pub(crate) fn tall_column_sums<T: Float>(plan: &Plan<'_>, x: View<'_, T, 2>, sums: ViewMut<'_, T, 2>) -> Result<()> {
    let ([rows, columns], [height, width]) = (x.shape(), tile::<T>());
    let parts = (8 * plan.multiprocessors() / columns.div_ceil(width).max(1)).min(rows / (4 * height));
    if parts < 2 {
        return column_sums(plan, x.with_rank()?, (sums, plan.scratch([0, 0])?));
    }
    let mut partial = plan.scratch::<f32, 2>([parts, columns])?;
    column_sums(plan, x.with_rank()?, (partial.as_view_mut(), plan.scratch([0, 0])?))?;
    column_sums(plan, partial.into_shared().with_rank()?, (sums, plan.scratch([0, 0])?))
}
