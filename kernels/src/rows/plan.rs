//! How rows are shared out among warps and blocks.

use mosaic::prelude::*;

use crate::check::Access;

/// A configuration of the row kernels. It depends only on the class of a row's length.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Plan {
    /// The rows and the columns that a warp holds at a time.
    pub tile: [usize; 2],
    /// Warps in a block.
    pub warps: usize,
    /// Blocks in a cluster.
    pub blocks: usize,
    /// Blocks on a multiprocessor.
    pub resident: usize,
    pub holder: Holder,
    /// What all the tensors allow.
    pub access: Access,
}

/// What holds a whole row.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Holder {
    /// Each warp has rows of its own.
    Warp,
    /// The warps of a cluster, which may be one block, have a part each.
    Cluster,
    /// Nothing: the warps of a cluster go along the row, once for each pass.
    Nobody,
}

/// What a warp holds of rows that are no longer: 32 elements in each thread.
const SPAN: usize = 1024;
const MOST_BLOCKS: usize = 16;

/// The least of 1, 2, 3, 4, 6, 8, 12 and so on that is at least `count`.
fn class_of(count: usize) -> usize {
    let power = count.next_power_of_two();
    if power / 4 * 3 >= count.max(1) { power / 4 * 3 } else { power }
}

impl Plan {
    pub fn new(length: usize, access: Access, has_clusters: bool) -> Self {
        let resident = 1;
        if length <= SPAN {
            let columns = if length > 256 { 256 * length.div_ceil(256) } else { length.next_power_of_two().max(32) };
            return Self {
                tile: [(SPAN / columns).min(8), columns],
                warps: 4,
                blocks: 1,
                holder: Holder::Warp,
                access,
                resident,
            };
        }
        let most_blocks = if has_clusters { MOST_BLOCKS } else { 1 };
        // Small blocks come first, since several of those on a multiprocessor take turns to load and to store.
        let fitting = [(SPAN, 8), (2 * SPAN, 8)].into_iter().find_map(|(span, most_warps)| {
            let parts = length.div_ceil(span);
            let blocks = parts.div_ceil(most_warps).next_power_of_two();
            let warps = class_of(parts.div_ceil(blocks));
            (blocks <= most_blocks).then_some(Self {
                tile: [1, span],
                warps,
                blocks,
                holder: Holder::Cluster,
                access,
                resident,
            })
        });
        fitting.unwrap_or(Self {
            tile: [1, SPAN],
            warps: 8,
            blocks: most_blocks,
            holder: Holder::Nobody,
            access,
            resident,
        })
    }

    pub fn threads(self) -> usize {
        self.warps * warp::SIZE
    }

    pub fn grid(self, rows: usize) -> Grid {
        let blocks = match self.holder {
            Holder::Warp => rows.div_ceil(self.tile[0] * self.warps),
            Holder::Cluster | Holder::Nobody => rows.saturating_mul(self.blocks),
        };
        Grid::new(blocks, self.threads())
    }
}
