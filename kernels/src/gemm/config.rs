//! The choices that a product is compiled for.

use mosaic::prelude::warpgroup;

use crate::epilogue::ROWS;

/// The widest swizzle. A stage holds this much of K.
pub(super) const LINE_BYTES: usize = 128;

/// The distance between the widths that one kernel takes.
pub(super) const WIDTH_STEP: usize = 16;
/// The most blocks that share a tile's K within a cluster.
pub(super) const MOST_PEERS: usize = 8;

/// How blocks get their tiles.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Rounds {
    /// The grid has a block for each.
    One,
    /// The grid has a cluster for each, of a size that the launch chooses. Its blocks split K, and add up their sums
    /// through each other's shared memory.
    Shared,
    /// Each block stays on its multiprocessor, and takes one after another.
    Many,
    /// The same, and it stores each while it multiplies the next. K has more steps than a warpgroup has pieces of C.
    Overlapped,
}

/// Its pairs are for the tensor cores' first operand and for their second.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Config {
    /// Whether those are B and A. The first comes in multiples of 64 and the second in multiples of 8, so this lets a
    /// tile of C have few rows, or as many as fill the GPU best.
    pub is_swapped: bool,
    /// How much of each a block takes at a time.
    pub tile: [usize; 2],
    /// How many widths, [`WIDTH_STEP`] apart, a launch can give the tile along the second. Each has a main loop of its
    /// own, and they share the epilogue. So few kernels fit any number of rows closely.
    pub widths: usize,
    /// How much of the first a consumer takes: the rows of one instruction.
    pub rows: usize,
    /// Whether K is its last axis.
    pub is_k_major: [bool; 2],
    /// How many neighbouring tiles of it a cluster takes. Those blocks share their loads of the other.
    pub cluster: [usize; 2],
    pub stages: usize,
    /// How many pieces of C each consumer may have on their way out through TMA. With none, it stores them itself.
    pub buffers: usize,
    pub rounds: Rounds,
    pub is_split: bool,
    /// Whether the result is added to C. Each element gets one addition, so their order does not matter.
    pub adds: bool,
    pub arithmetic: Arithmetic,
}

/// How the main loop multiplies, and what it hands the epilogue.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) enum Arithmetic {
    /// With all the operands' bits.
    #[default]
    Full,
    /// `f32` operands go to the tensor cores.
    Tf32,
    /// The epilogue gets the bits of `i32` sums, which only one that does nothing can take.
    Integer,
}

/// What a caller asks of a product's sums.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Mode {
    /// Whether a row's bits must not depend on the other rows, which rules out split-K.
    pub is_batch_invariant: bool,
    /// Whether the result is added to C.
    pub adds: bool,
    pub arithmetic: Arithmetic,
}

impl Mode {
    pub(super) fn can_split(self) -> bool {
        !self.is_batch_invariant && !self.adds && self.arithmetic != Arithmetic::Integer
    }
}

impl Config {
    /// The widths that a launch can choose from, with the widest first.
    pub fn all_widths(self) -> impl Iterator<Item = usize> {
        (0..self.widths).map(move |index| self.tile[1] - index * WIDTH_STEP)
    }

    /// The cluster that the kernel declares.
    pub fn fixed_cluster(self) -> Option<[usize; 2]> {
        (self.rounds != Rounds::Shared).then_some(self.cluster)
    }

    /// How many warpgroups multiply.
    pub fn consumers(self) -> usize {
        self.tile[0] / self.rows
    }

    /// The width of an accumulator of 64 rows that takes as many registers as a consumer's.
    pub fn held(self) -> usize {
        self.tile[1] * self.rows / ROWS
    }

    pub fn threads(self) -> usize {
        (self.consumers() + 1) * warpgroup::SIZE
    }

    /// The registers of the producer's threads and of the consumers', where even shares would not do.
    pub fn registers(self) -> Option<[usize; 2]> {
        if self.consumers() == 3 {
            return Some([32, 160]);
        }
        // In a cluster that shares K, the producers help with the epilogue.
        (self.consumers() == 2 && self.held() > 64).then_some(if self.rounds == Rounds::Shared {
            [104, 200]
        } else {
            [40, 232]
        })
    }

    /// Turns a pair for the rows and the columns of C into one for the operands, and back.
    pub fn oriented<T>(self, [first, second]: [T; 2]) -> [T; 2] {
        if self.is_swapped { [second, first] } else { [first, second] }
    }

    /// How many of its accumulator's columns a consumer stores at a time, if an element of C has `size` bytes.
    pub fn piece_width(self, size: usize) -> usize {
        let widths = (1..=LINE_BYTES / size / 8).rev().map(|eighths| 8 * eighths);
        // The rows of a piece in shared memory have a swizzle only if their bytes are a power of two.
        let mut widths = widths.filter(|width| self.is_swapped || width.is_power_of_two());
        widths.find(|&width| self.tile[1].is_multiple_of(width)).unwrap_or(8)
    }
}
