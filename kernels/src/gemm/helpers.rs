//! The small kernels that some products need before and after the main one.

use mosaic::dsl::Param;
use mosaic::prelude::*;

use super::epilogue::{Finish, Place, rounded};
use super::main_loop::Matrices;
use crate::epilogue::BY_ELEMENT;

/// What a block of [`add_splits`] takes at a time.
pub(super) const SUMMED: [usize; 2] = [8, 64];
/// What a block of [`repack`] takes at a time.
pub(super) const COPIED: [usize; 2] = [32, 64];

/// Each matrix of `c` becomes `finish` of the sum of its `splits` matrices of `parts`, which are added in order.
#[kernel(threads = warpgroup::SIZE, resident = 4)]
pub(super) fn add_splits<O: Number + Storable, P: Param + 'static>(
    #[comptime] finish: &Finish<P>,
    parts: &Matrices<f32>,
    c: &mut Tensor<O, 3>,
    splits: u32,
    extras: P,
) {
    const AT_ONCE: u32 = 8;
    let tiles = Scheduler::new([c.dim(1), c.dim(2)], SUMMED).in_layers(c.dim(0) as u32).in_bands(1);
    let shape = warpgroup::tile(SUMMED);
    grid::start_next();
    grid::wait_for_previous();
    for round in 0..tiles.rounds() {
        let (batch, (row, column)) = (tiles.layer(round), tiles.origin(round));
        let mut sums = Tile::zeros(shape);
        for group in 0..splits.div_ceil(AT_ONCE) {
            for ahead in 0..AT_ONCE {
                let split = group * AT_ONCE + ahead;
                let layer = if split < splits { batch * splits + split } else { u32::MAX };
                sums += parts.load_tile(shape, (masked(layer), row, column));
            }
        }
        c.store_tile(
            (masked(batch), row, column),
            rounded(finish(sums, Place::new(batch as usize, row, column), &extras)),
        );
    }
}

/// Copies matrices of any alignment, or their transposes, to where TMA can read them.
#[kernel(threads = warpgroup::SIZE, resident = 4)]
pub(super) fn repack<T: Storable>(#[comptime] transposes: bool, from: &Tensor<T, 3>, to: &mut Matrices<T>) {
    let tiles = Scheduler::new([from.dim(1), from.dim(2)], COPIED).in_layers(from.dim(0) as u32).in_bands(1);
    grid::start_next();
    grid::wait_for_previous();
    for round in 0..tiles.rounds() {
        let (batch, (row, column)) = (tiles.layer(round), tiles.origin(round));
        let tile = from.load_tile(warpgroup::tile(COPIED), (masked(batch), row, column)).with_layout(BY_ELEMENT);
        if transposes {
            to.store_tile((masked(batch), column, row), tile.transpose().with_layout(BY_ELEMENT));
        } else {
            to.store_tile((masked(batch), row, column), tile);
        }
    }
}
