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

/// The threads of a multiprocessor, which leaves each 128 registers.
const THREADS: usize = 512;
/// The threads of a block, unless one row needs more.
const BLOCK: usize = 256;
/// The widest accesses that a thread makes to each tensor, for one tile.
const ACCESSES: usize = 2;

impl Config {
    pub fn new(
        kind: Kind,
        length: usize,
        element_bytes: usize,
        access: Access,
        has_d_sum: bool,
        vectors: usize,
    ) -> Self {
        let per_thread = ACCESSES * VECTOR_BYTES / element_bytes;
        // Accesses of single elements take more registers, for their addresses.
        let (span, all) = (warp::SIZE * per_thread, if access == Access::Vectors { THREADS } else { THREADS / 2 });
        let (holds_rows, usual) = (length <= all * per_thread, BLOCK * per_thread);
        let columns = match length {
            _ if !holds_rows => usual,
            _ if length <= span / 2 => length.next_power_of_two().max(warp::SIZE),
            _ if length <= usual / 2 => length.next_multiple_of(span / 2),
            _ => length.next_multiple_of(span),
        };
        let tile = [1 << (usual / columns).max(1).ilog2(), columns];
        let threads = tile[0] * columns / per_thread;
        Self {
            kind,
            access,
            tile,
            threads,
            resident: all / threads,
            ahead: usize::from(vectors > 0),
            loads_early: false,
            is_narrow: element_bytes == 2,
            holds_rows,
            has_d_sum,
            vectors,
        }
    }

    /// The blocks along the rows, and along the columns.
    pub fn blocks(self, [rows, length]: [usize; 2], multiprocessors: usize) -> [usize; 2] {
        let (tiles, strips) = (rows.div_ceil(self.tile[0]), length.div_ceil(self.tile[1]));
        let most = (multiprocessors * self.resident / strips.max(1)).max(1);
        [if self.vectors == 0 { tiles } else { tiles.min(most) }, strips]
    }
}
