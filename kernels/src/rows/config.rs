//! How rows are shared out among warps and blocks.
//!
//! Speed comes from the bytes that a multiprocessor has under way, so each kernel gets as few registers as it can do
//! with. A large cluster also waits long for its slowest block, so its warps hold more: some parts wait in shared memory.

use mosaic::DType;
use mosaic::operator::Access;
use mosaic::prelude::*;

/// A configuration of the row kernels. It depends only on the class of a row's length.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Config {
    /// The rows and the columns of a part: what a warp has in its registers at a time.
    pub tile: [usize; 2],
    /// The parts that a warp loads at a time.
    pub parts: usize,
    /// How many of the first of them wait for the second pass in shared memory.
    pub parked: usize,
    /// How many rows further on a block has the L2 cache fetch, if any.
    pub ahead: usize,
    /// Warps in a block.
    pub warps: usize,
    /// Blocks in a cluster.
    pub blocks: usize,
    /// Blocks on a multiprocessor.
    pub resident: usize,
    pub holder: Holder,
    /// What all the tensors allow.
    pub access: Access,
    /// Whether parts start at a row's first multiple of 16 bytes, so that rows that are not aligned get such accesses too.
    pub is_skewed: bool,
    /// How many matrices are added up to give the rows.
    pub terms: usize,
}

/// What holds a whole row.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Holder {
    /// Each warp has rows of its own.
    Warp,
    /// The warps of a cluster, which may be one block.
    Cluster,
    /// Nothing: the warps of a cluster go along the row, once for each pass.
    Nobody,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Operation {
    Softmax,
    RmsNorm,
    LayerNorm,
    CrossEntropy,
    CrossEntropyGradient,
}

/// What decides a configuration.
#[derive(Clone, Copy, Debug)]
pub(super) struct Problem {
    pub operation: Operation,
    pub length: usize,
    pub dtype: DType,
    pub access: Access,
    /// Whether the rows of all tensors are equally far from being aligned.
    pub can_skew: bool,
    /// The most blocks that a cluster can have.
    pub max_cluster_blocks: usize,
}

/// The elements of a part: 32 in each thread.
const SPAN: usize = 1024;
/// The largest cluster that is planned for, and the largest that every GPU with clusters runs.
pub(super) const MOST_BLOCKS: usize = 16;
pub(super) const PORTABLE_BLOCKS: usize = 8;
const MOST_WARPS: usize = 8;
/// How far ahead the L2 cache fetches: what the memory delivers while a load waits.
const AHEAD_BYTES: usize = 2 << 20;

/// The least of 1, 2, 3, 4, 6, 8, 12 and so on that is at least `count`.
fn class_of(count: usize) -> usize {
    let power = count.next_power_of_two();
    if power / 4 * 3 >= count.max(1) { power / 4 * 3 } else { power }
}

impl Problem {
    /// A row's two edges take a warp each. A norm also needs copies of its vectors, which short rows do not repay.
    fn is_skewed(self) -> bool {
        let is_norm = matches!(self.operation, Operation::RmsNorm | Operation::LayerNorm);
        self.access == Access::Adjacent && self.can_skew && self.length > if is_norm { 2 * SPAN } else { SPAN }
    }

    pub fn config(self) -> Config {
        self.shared_out(self.share_out(self.length.div_ceil(SPAN)), self.is_skewed())
    }

    /// Configurations that differ from `best` in one way each.
    pub fn alternatives(self, best: Config) -> Vec<Config> {
        let Config { holder, tile: [rows, columns], parts, warps, blocks, .. } = best;
        let (count, mut all) = (self.length.div_ceil(SPAN), vec![Config { ahead: 0, ..best }]);
        all.extend([24, 32, 40].map(|held| Config { resident: (held / warps).clamp(1, 32), ..best }));
        if holder == Holder::Warp {
            all.push(Config { tile: [2 * rows, columns], ..best.with_more_registers() });
            all.extend((rows > 1).then_some(Config { tile: [rows / 2, columns], resident: 2 * best.resident, ..best }));
            return all;
        }
        if self.access == Access::Adjacent && self.can_skew {
            all.push(self.shared_out((holder, [parts, warps, blocks]), !best.is_skewed));
        }
        let clusters = [1, 2, 4, 8, 16].into_iter().filter(|&blocks| blocks <= self.max_cluster_blocks);
        let shares =
            clusters.flat_map(|blocks| [1, 2, 3, 4].map(|parts| [parts, count.div_ceil(parts * blocks), blocks]));
        let shares = shares.filter(|&[parts, warps, blocks]| {
            (2..=2 * MOST_WARPS).contains(&warps) && warps * blocks <= 128 && parts * warps * blocks <= count * 5 / 4
        });
        all.extend(shares.map(|share| self.shared_out((Holder::Cluster, share), best.is_skewed)));
        all
    }

    fn shared_out(self, (holder, [parts, warps, blocks]): (Holder, [usize; 3]), is_skewed: bool) -> Config {
        let Self { operation, length, access, .. } = self;
        let columns = class_of(length.div_ceil(256)) * length.next_power_of_two().clamp(32, 256);
        let tile = if holder == Holder::Warp { [(SPAN / columns).min(8), columns] } else { [1, SPAN] };
        let parked = match (holder, operation) {
            // Softmax keeps the exponentials of its last part. A norm needs those registers for its weights.
            (Holder::Cluster, Operation::Softmax | Operation::CrossEntropyGradient) => parts - 1,
            (Holder::Cluster, Operation::RmsNorm | Operation::LayerNorm) => parts,
            _ => 0,
        };
        let ahead = match holder {
            Holder::Warp => AHEAD_BYTES / (columns * self.dtype.size()),
            Holder::Cluster if operation != Operation::CrossEntropy => {
                AHEAD_BYTES * (parts + 1) / 2 / (parts * warps * blocks * SPAN * self.dtype.size())
            }
            _ => 0,
        };
        let resident = (self.occupancy(holder, parts, blocks) / warps).clamp(1, 16);
        Config { tile, parts, parked, ahead, warps, blocks, resident, holder, access, is_skewed, terms: 1 }
    }

    /// One of the few that a pack has: that of the next longer class, in one block. Longer rows are read once for each
    /// pass, as are all but short ones that have no vectors.
    pub fn precompiled(self) -> Config {
        let classes: &[usize] = match self.access {
            Access::Vectors => &[128, SPAN, 2 * SPAN, 4 * SPAN, 8 * SPAN, 16 * SPAN],
            _ => &[SPAN],
        };
        let length = classes.iter().copied().find(|&class| self.length <= class).unwrap_or(64 * SPAN);
        let config = Self { length, can_skew: false, max_cluster_blocks: 1, ..self }.config();
        // Any strides take registers for addresses.
        if self.access == Access::Vectors { config } else { config.with_more_registers() }
    }

    /// For a row of `count` parts: its holder, the parts of a warp, the warps of a block, and the blocks of a cluster.
    fn share_out(self, count: usize) -> (Holder, [usize; 3]) {
        let most_blocks = 1 << self.max_cluster_blocks.ilog2();
        // Short-lived blocks overlap best, but large clusters wait long. Cross-entropy only reads, so its waits
        // cost twice as much, and its gradient has work for each warp that two parts can share.
        let small_cluster = if matches!(self.operation, Operation::CrossEntropy | Operation::CrossEntropyGradient) {
            1
        } else {
            most_blocks.min(4)
        };
        let parts = if count <= MOST_WARPS * small_cluster { 1 } else { 2 };
        let blocks = count.div_ceil(parts * MOST_WARPS).next_power_of_two();
        let is_uneven_gradient = self.operation == Operation::CrossEntropyGradient && self.access == Access::Adjacent;
        match count {
            0 | 1 => (Holder::Warp, [1, 4, 1]),
            // The warps that have a row's ends are late, and two large blocks wait less for them than four.
            33..=54 if is_uneven_gradient && self.dtype.size() == 2 && most_blocks >= 2 => {
                (Holder::Cluster, [3, count.div_ceil(6), 2])
            }
            _ if blocks <= most_blocks => (Holder::Cluster, [parts, count.div_ceil(parts * blocks), blocks]),
            _ => (Holder::Nobody, [1, MOST_WARPS, most_blocks.min(8)]),
        }
    }

    /// How many warps a multiprocessor is to hold. 16 leave each thread 128 registers, and 40 leave it 48. These are
    /// the most that pay and that spill nothing, for sm_90a.
    fn occupancy(self, holder: Holder, parts: usize, blocks: usize) -> usize {
        let (is_held, has_vectors) = (holder == Holder::Cluster, self.access == Access::Vectors);
        match self.operation {
            Operation::LayerNorm | Operation::CrossEntropyGradient if self.dtype.size() > 2 => 8,
            _ if self.dtype.size() > 2 => 16,
            Operation::Softmax | Operation::RmsNorm if is_held && has_vectors && parts == 1 && blocks > 1 => 40,
            Operation::Softmax if self.dtype == DType::BF16 && is_held && self.is_skewed() && blocks > 1 => 35,
            Operation::Softmax | Operation::CrossEntropy if is_held && self.access != Access::Strided => 32,
            Operation::CrossEntropyGradient if is_held && has_vectors => 32,
            Operation::RmsNorm if is_held && has_vectors => 32,
            Operation::LayerNorm if is_held && has_vectors && parts == 1 => 32,
            Operation::RmsNorm if is_held && self.access == Access::Adjacent && parts == 1 => 36,
            Operation::LayerNorm if is_held && self.is_skewed() && parts == 1 => 36,
            Operation::LayerNorm if has_vectors && self.length > 256 => 24,
            Operation::CrossEntropyGradient if is_held && self.access == Access::Adjacent => 28,
            Operation::LayerNorm | Operation::CrossEntropyGradient => 16,
            _ if self.access == Access::Strided => 16,
            _ => 24,
        }
    }
}

impl Config {
    /// The same, for rows that are the sum of two. A thread then has twice the bytes under way.
    pub fn with_residual(self) -> Self {
        Self { terms: 2, ahead: self.ahead.div_ceil(2), resident: (self.resident * 2 / 3).max(1), ..self }
    }

    /// The same, with twice the registers for each thread.
    pub fn with_more_registers(self) -> Self {
        Self { resident: (self.resident / 2).max(1), ..self }
    }

    /// The grid goes through the rows this many times, each time taking those with one remainder. These are equally far from being
    /// aligned, so that they take the same [`shifted`](super::shifted) copies, which then stay in the L1 cache. All those of a
    /// short row do so anyway.
    pub fn classes(self) -> usize {
        if self.is_skewed && self.parked == self.parts && self.blocks > 1 { 8 } else { 1 }
    }

    pub fn threads(self) -> usize {
        self.warps * warp::SIZE
    }

    pub fn grid(self, rows: usize) -> Grid {
        let blocks = match self.holder {
            Holder::Warp => rows.div_ceil(self.tile[0] * self.warps),
            Holder::Cluster | Holder::Nobody => rows.div_ceil(self.classes()).saturating_mul(self.blocks),
        };
        Grid::new([blocks, self.classes(), 1], self.threads())
    }
}
