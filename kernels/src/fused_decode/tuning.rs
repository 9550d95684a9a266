//! Every constant that decides the speed of these operators, and not their results' meaning.

use super::pieces::PIECE_WORDS;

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

impl Tiling {
    /// The words of a row that a block reads in one step.
    pub fn step(self) -> usize {
        self.threads * self.pieces * PIECE_WORDS
    }

    /// Those with at most 64 registers of weights that span a row of so many words in one or two steps.
    pub fn alternatives(words: usize) -> Vec<Self> {
        let spans = [128, 256, 512].into_iter().flat_map(|threads| [1, 2, 4].map(|pieces| (threads, pieces)));
        let all = spans.flat_map(|(threads, pieces)| {
            let resident = |rows: usize| if rows * pieces > 8 { 512 } else { 1024 } / threads;
            [2, 4, 8, 16].map(|rows| Self { threads, pieces, rows, resident: resident(rows) })
        });
        all.filter(|it| (4..=16).contains(&(it.rows * it.pieces)) && (words / 2..2 * words).contains(&it.step()))
            .collect()
    }
}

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
