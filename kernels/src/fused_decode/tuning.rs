//! Every constant that decides the speed of these operators, and not their results' meaning.

/// How a block of a product reads its weights: all at once, before it waits for its input.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Tiling {
    /// At least 128.
    pub threads: usize,
    /// The 16-byte pieces that a thread has of each row.
    pub pieces: usize,
    /// A power of two from 2 to 16. A gated unit takes half of them from each matrix.
    pub rows: usize,
    /// The blocks that an SM holds, with one token.
    pub resident: usize,
}

/// A product takes the first whose threads span a row, or else the last, in several steps.
pub(super) const TILINGS: [Tiling; 4] = [
    Tiling { threads: 128, pieces: 1, rows: 8, resident: 8 },
    Tiling { threads: 128, pieces: 2, rows: 8, resident: 4 },
    Tiling { threads: 256, pieces: 2, rows: 8, resident: 2 },
    Tiling { threads: 256, pieces: 4, rows: 4, resident: 2 },
];

/// Up to 4. A product of more tokens goes to the tensor cores.
pub(super) const MOST_TOKENS: usize = 4;

/// How much the first wave of a product's blocks brings into the L2 cache for the second, if the weights are constant.
pub(super) const PREFETCH_BYTES: usize = 8 << 20;

/// The warps in a block of attention: at least 4.
pub(super) const ATTENTION_WARPS: usize = 4;

/// The blocks of that kind whose registers fit an SM. One is to fit beside those of the product before it.
pub(super) const ATTENTION_RESIDENT: usize = 4;

/// The keys of which a thread has a part in each step.
pub(super) const ATTENTION_KEYS: usize = 2;

/// The most blocks that share out a head's keys.
pub(super) const ATTENTION_CLUSTER: usize = 8;

/// How many blocks of attention an SM is to get, where the batch leaves a choice. Fewer let more queries share each key.
pub(super) const ATTENTION_BLOCKS: usize = 1;
