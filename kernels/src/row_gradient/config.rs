//! How the gradient's rows are shared out.
//!
//! A thread keeps the same columns in all its rows, so it adds up their weights' gradients by itself. Those sums are
//! all that a block leaves for a second kernel, so few large threads are best.

use mosaic::operator::{Access, VECTOR_BYTES};
use mosaic::prelude::*;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Kind {
    Softmax,
    RmsNorm,
    LayerNorm,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Config {
    pub kind: Kind,
    pub access: Access,
    /// What a block takes at a time.
    pub tile: [usize; 2],
    pub threads: usize,
    /// Blocks on a multiprocessor.
    pub resident: usize,
    /// How many of its own tiles further on a block has the L2 cache fetch, if any.
    pub ahead: usize,
    /// Whether a tile has whole rows. Otherwise a first kernel sums them up.
    pub holds_rows: bool,
    /// Whether a block loads its next tile before it works on this one.
    pub loads_early: bool,
    /// Whether elements have 16 bits.
    pub is_narrow: bool,
    pub has_d_sum: bool,
    /// How many of the weight and the bias get a gradient.
    pub vectors: usize,
}

/// The threads of a block, unless one row needs more.
const BLOCK: usize = 128;

impl Config {
    pub fn new(
        kind: Kind,
        length: usize,
        element_bytes: usize,
        access: Access,
        has_d_sum: bool,
        vectors: usize,
    ) -> Self {
        // The widest accesses that a thread makes to each tensor for a tile, and the threads of a multiprocessor. Sums for
        // the vectors take registers, and so do the addresses of single elements and of short rows.
        let is_light = vectors == 0 || kind == Kind::RmsNorm && length > if has_d_sum { 1024 } else { 512 };
        let (accesses, all) = match access {
            Access::Vectors if is_light => (2, 512),
            Access::Vectors => (4, 256),
            _ => (2, 256),
        };
        let per_thread = accesses * VECTOR_BYTES / element_bytes;
        let (holds_rows, usual, span) = (length <= all * per_thread, BLOCK * per_thread, warp::SIZE * per_thread);
        let length = if holds_rows { length.max(warp::SIZE) } else { usual };
        let rows = (usual / length.next_power_of_two()).max(1);
        let columns =
            if rows > BLOCK / warp::SIZE { length.next_power_of_two() } else { length.next_multiple_of(span) };
        let (tile, threads) = ([rows, columns], rows * columns / per_thread);
        let loads_early = access == Access::Vectors && vectors > 0 && !(kind == Kind::LayerNorm && has_d_sum);
        let ahead = match loads_early {
            true if has_d_sum || columns * element_bytes <= 4096 => 0,
            true => 2,
            false => usize::from(vectors > 0),
        };
        let (resident, is_narrow) = (all / threads, element_bytes == 2);
        Self { kind, access, tile, threads, resident, ahead, holds_rows, loads_early, is_narrow, has_d_sum, vectors }
    }

    /// The blocks along the rows, and along the columns.
    pub fn blocks(self, [rows, length]: [usize; 2], multiprocessors: usize) -> [usize; 2] {
        let (tiles, strips) = (rows.div_ceil(self.tile[0]), length.div_ceil(self.tile[1]));
        let most = (multiprocessors * self.resident / strips.max(1)).max(1);
        [if self.vectors == 0 { tiles } else { tiles.min(most) }, strips]
    }
}
