//! What the warps of a cluster work out together.

use super::Tile;
use crate::ir::Op;
use crate::{IntoVal, Number, Scope, Val, cluster, warp};

/// Gives every warp of the cluster the `values` of all its warps. All must call it, with the same `values` in each lane
/// of a warp. `T` has 32 or 64 bits.
///
/// Each result is a warp's tile of one row, with a column for each warp: those of the block of rank 0 first. It costs one
/// wait, however many values there are, and publishes no other writes.
#[track_caller]
pub fn gather<T: Number, const N: usize>(values: [impl IntoVal<T>; N]) -> [Tile<T>; N] {
    let (column, warps) = (warp::tile([N, 1]), Scope::Block.warps() * cluster::size());
    let (rows, mut own) = (Tile::<u32>::iota(column, 0), Tile::<T>::zeros(column));
    for (row, value) in (0..).zip(values) {
        own = rows.eq(row).select(value.into_val(), own);
    }
    let all = Tile::made_by(Op::trusted("mosaic.gather").operand(own), warp::tile([N, warps]));
    let mut results = [all; N];
    for (row, result) in results.iter_mut().enumerate() {
        *result = all.slice([1, warps], [row, 0]);
    }
    results
}

macro_rules! reductions {
    ($($name:ident $of_row:ident $what:literal;)*) => {$(
        #[doc = concat!("The ", $what, " of `value` over the cluster. All its threads call this, and get it. `T` has 32 or 64 bits.")]
        #[track_caller]
        pub fn $name<T: Number>(value: impl IntoVal<T>) -> Val<T> {
            let [of_warps] = gather([warp::$name(value)]);
            of_warps.$of_row().to_scalar()
        }
    )*};
}

reductions! {
    sum row_sum "sum";
    min row_min "minimum";
    max row_max "maximum";
}
