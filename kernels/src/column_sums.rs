//! Sums down the columns of a matrix, in an order that is the same in every run.

use mosaic::operator::{Access, Plan, Result, for_access};
use mosaic::prelude::*;
use mosaic::runtime::{AsViewMut, View, ViewMut};

use crate::elementwise::arranged;

const THREADS: usize = 256;
/// A block takes this many rows at a time, and this many bytes of each.
const ROWS: usize = 256;
const BYTES: usize = 128;

/// Each row of `sums` is the sum of the next `count` rows of `x`, which is a multiple of [`ROWS`].
#[kernel(threads = THREADS)]
fn add_rows<T: Float, O: Float, L: Layout>(
    #[comptime] access: Access,
    (x, count): (&Tensor<T, 2, L>, usize),
    sums: &mut Tensor<O, 2>,
) {
    let (tile, [strip, part, _]) = ([ROWS, BYTES / size_of::<T>()], block::index_xyz());
    let mut total = Tile::zeros(tile);
    grid::wait_for_previous();
    grid::start_next();
    for row in (part * count..x.dim(0).min(part * count + count)).step_by(ROWS) {
        total += arranged(access, x.load_tile_or(tile, (row, strip * tile[1]), T::lit(0.0))) as f32;
    }
    sums.store_tile((part, strip * tile[1]), total.reduce(Reduction::Add, 0) as O);
}

fn in_parts<T: Float, O: Float>(plan: &Plan<'_>, x: View<'_, T, 2>, sums: ViewMut<'_, O, 2>) -> Result<()> {
    let ([parts, columns], access) = (sums.shape(), Access::of(&x));
    let grid = plan.early(Grid::new([columns.div_ceil(BYTES / size_of::<T>()), parts, 1], THREADS));
    let count = x.shape()[0].div_ceil(parts).next_multiple_of(ROWS);
    for_access!(access, L => plan.launch(add_rows::<T, O, L>, access, grid, ((x, count), sums)))
}

/// `sums` has one row, or else it is empty and not wanted.
pub(crate) fn column_sums<T: Float, O: Float>(
    plan: &Plan<'_>,
    x: View<'_, T, 2>,
    sums: ViewMut<'_, O, 2>,
) -> Result<()> {
    let [rows, columns] = x.shape();
    if sums.is_empty() {
        return Ok(());
    }
    let parts = (4 * plan.multiprocessors() / columns.div_ceil(BYTES / size_of::<T>())).min(rows / (4 * ROWS));
    if parts < 2 {
        return in_parts(plan, x, sums);
    }
    let mut partial = plan.scratch::<f32, 2>([parts, columns])?;
    in_parts(plan, x, partial.as_view_mut())?;
    in_parts(plan, partial.into_shared(), sums)
}
