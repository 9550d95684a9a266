//! What the warps of a cluster work out together.

use mosaic_dialect::Opcode;

use super::Tile;
use crate::{IntoVal, Number, Scope, Val, cluster, warp};

/// Gives every warp of the cluster the columns of all its warps, side by side: those of the block of rank 0 first. All
/// must call it, each with a warp's tile of one column. `T` has 32 or 64 bits.
///
/// It costs one wait, however many rows there are, and publishes no other writes.
#[track_caller]
pub fn gather<T: Number>(column: Tile<T>) -> Tile<T> {
    let warps = Scope::Block.warps() * cluster::size();
    Tile::made_by(column.op(Opcode::Gather), warp::tile([column.shape().rows, warps]))
}

macro_rules! reductions {
    ($($name:ident $of_row:ident $what:literal;)*) => {$(
        #[doc = concat!("The ", $what, " of `value` over the cluster. All its threads call this, and get it. `T` has 32 or 64 bits.")]
        #[track_caller]
        pub fn $name<T: Number>(value: impl IntoVal<T>) -> Val<T> {
            gather(Tile::full(warp::tile([1, 1]), warp::$name(value))).$of_row().to_scalar()
        }
    )*};
}

reductions! {
    sum row_sum "sum";
    min row_min "minimum";
    max row_max "maximum";
}
