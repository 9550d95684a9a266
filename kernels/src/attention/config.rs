//! The choices that attention is compiled for.

use mosaic::Arch;
use mosaic::prelude::warpgroup;
use mosaic::{Feature, Features};

use crate::epilogue::ROWS;

/// The values of head_dim.
pub(super) const HEAD_DIMS: [usize; 3] = [64, 128, 256];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Config {
    /// The length of a query, a key and a value.
    pub head_dim: usize,
    pub is_causal: bool,
    /// How many warpgroups compute.
    pub consumers: usize,
    /// How many keys a step takes.
    pub keys: usize,
    /// The stages of keys, and of values.
    pub stages: usize,
    pub query_stages: usize,
    /// How many pieces of the result each consumer may have on their way out.
    pub buffers: usize,
    /// Whether the consumers take strict turns at the tensor cores.
    pub takes_turns: bool,
}

impl Config {
    /// For so many heads in all, each with so many queries of this head_dim.
    pub fn choose(arch: Arch, multiprocessors: usize, [heads, queries, head_dim]: [usize; 3], is_causal: bool) -> Self {
        let keys = if head_dim == 256 { 16 } else { 64 };
        let least = Self {
            head_dim,
            is_causal,
            consumers: 1,
            keys,
            stages: 2,
            query_stages: 1,
            buffers: 1,
            takes_turns: false,
        };
        // A consumer's scores, weights and sums are all in tensor memory at once, where each of two has 256 columns.
        if Features::of(arch).has(Feature::TensorMemory) {
            let (consumers, keys) = if head_dim == 256 || queries <= ROWS { (1, 64) } else { (2, 128 * 64 / head_dim) };
            let stages = if head_dim == 256 { 2 } else { 3 };
            return Self { consumers, keys, stages, query_stages: 2, buffers: 2, ..least };
        }
        if !Features::of(arch).has(Feature::Wgmma) {
            return least;
        }
        // Each consumer makes a block faster, but makes for fewer and larger jobs.
        let speeds: &[f64] = if head_dim == 64 { &[0.57, 0.85, 1.0] } else { &[0.65, 1.0] };
        let time = |consumers: usize| {
            let rounds = (heads * queries.div_ceil(consumers * ROWS)).div_ceil(multiprocessors);
            (rounds * consumers) as f64 / speeds[consumers - 1]
        };
        let consumers = (1..=speeds.len()).min_by(|&one, &other| time(one).total_cmp(&time(other))).unwrap_or(1);
        match head_dim {
            64 => Self { consumers, keys: 128, stages: 3, query_stages: 2, takes_turns: consumers == 3, ..least },
            128 => Self { consumers, keys: 128, query_stages: 2, buffers: 2, ..least },
            _ => Self { consumers, keys: 64, buffers: 2, takes_turns: consumers == 2, ..least },
        }
    }

    pub fn threads(self) -> usize {
        (self.consumers + 1) * warpgroup::SIZE
    }

    /// How many queries a block takes.
    pub fn queries(self) -> usize {
        self.consumers * ROWS
    }

    /// The registers of the producers' threads and of the consumers', where even shares would not do.
    pub fn registers(self) -> Option<[usize; 2]> {
        match self.consumers {
            1 => None,
            2 => Some([24, 240]),
            _ => Some([32, 160]),
        }
    }
}
