//! The choices that attention is compiled for.

use mosaic::prelude::warpgroup;
use mosaic::{Feature, Features};

use crate::attention::rule::{Input, Variant};
use crate::epilogue::ROWS;

/// The shared memory of the barriers, and of aligning the tiles.
const BARRIER_BYTES: usize = 2048;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Config {
    /// The columns of a tile of queries or keys, and of values.
    pub head_dims: [usize; 2],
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
    /// For so many lines of jobs, each with so many queries. The keys of a step depend on no size but head_dim, so neither does a
    /// query's result.
    pub fn choose(
        features: Features,
        multiprocessors: usize,
        [lines, queries]: [usize; 2],
        head_dims: [usize; 2],
        variant: &Variant,
    ) -> Self {
        let (widest, is_listed) = (head_dims[0].max(head_dims[1]), variant.has(Input::Tiles));
        let keys = if widest > 128 {
            16
        } else if variant.is_heavy() {
            32
        } else {
            64
        };
        let least = Self { head_dims, consumers: 1, keys, stages: 2, query_stages: 1, buffers: 1, takes_turns: false };
        // A consumer's scores, weights and sums are all in tensor memory at once, where each of two has 256 columns.
        if features.has(Feature::TensorMemory) {
            let consumers = if widest > 128 || queries <= ROWS { 1 } else { 2 };
            let (keys, stages) =
                (if widest > 64 || variant.is_heavy() { 64 } else { 128 }, if widest > 128 { 2 } else { 3 });
            return Self { consumers, keys, stages, query_stages: 2, buffers: 2, ..least };
        }
        if !features.has(Feature::Wgmma) {
            return least;
        }
        // Each consumer makes a block faster, but makes for fewer and larger jobs.
        let is_light = widest <= 64 && !is_listed && !variant.is_heavy() && !variant.has(Input::Softcap);
        let speeds: &[f64] = if is_light { &[0.57, 0.85, 1.0] } else { &[0.65, 1.0] };
        let time = |consumers: usize| {
            let rounds = (lines * queries.div_ceil(consumers * ROWS)).div_ceil(multiprocessors);
            (rounds * consumers) as f64 / speeds[consumers - 1]
        };
        let consumers = (1..=speeds.len()).min_by(|&one, &other| time(one).total_cmp(&time(other))).unwrap_or(1);
        let keys = if variant.is_heavy() { 64 } else { 128 };
        match widest {
            ..=64 => Self { consumers, keys, stages: 3, query_stages: 2, takes_turns: consumers == 3, ..least },
            65..=128 => Self { consumers, keys, query_stages: 2, buffers: 2, ..least },
            _ => Self { consumers, keys: keys / 2, buffers: 2, takes_turns: consumers == 2, ..least },
        }
    }

    /// Its neighbours for `wgmma`, as far as their tiles fit the registers and shared memory.
    pub fn alternatives(self, features: Features, variant: &Variant) -> Vec<Self> {
        if !features.has(Feature::Wgmma) || variant.has(Input::Tiles) || variant.is_heavy() {
            return Vec::new();
        }
        let [d, e] = self.head_dims;
        let bytes = |it: Self| {
            let pieces = it.buffers * it.queries() * it.piece();
            2 * (it.query_stages * it.queries() * d + it.stages * it.keys * (d + e) + pieces) + BARRIER_BYTES
        };
        let mut all = Vec::new();
        for (consumers, most_held) in [(2, 200), (3, 128), (1, 200)] {
            // A thread holds its share of the scores, the weights and the sums.
            let widths = [192, 176, 160, 144, 128, 96, 64].into_iter().filter(|keys| 3 * keys / 4 + e / 2 <= most_held);
            for keys in widths.filter(|&keys| keys >= self.keys * 3 / 4 && (consumers > 1 || keys == self.keys)) {
                let depths = [[3, 2, 2], [3, 2, 1], [2, 2, 2], [2, 2, 1], [2, 1, 2], [2, 1, 1]].into_iter();
                let mut fitted = depths.map(|[stages, query_stages, buffers]| Self {
                    consumers,
                    keys,
                    stages,
                    query_stages,
                    buffers,
                    takes_turns: false,
                    ..self
                });
                let deepest = fitted.find(|&it| bytes(it) <= features.shared_bytes());
                all.extend(deepest.into_iter().flat_map(|it| [it, Self { takes_turns: consumers > 1, ..it }]));
            }
        }
        all
    }

    /// The result leaves in pieces of this many columns.
    pub fn piece(self) -> usize {
        if self.head_dims[1].is_multiple_of(64) { 64 } else { 32 }
    }

    pub fn threads(self) -> usize {
        (self.consumers + 1) * warpgroup::SIZE
    }

    /// How many queries a block takes.
    pub fn queries(self) -> usize {
        self.consumers * ROWS
    }

    /// The registers of the producers' threads and of the consumers', where even shares would not do.
    pub fn registers(self, variant: &Variant) -> Option<[usize; 2]> {
        match self.consumers {
            1 => None,
            2 if variant.is_heavy() => Some([40, 232]),
            2 => Some([24, 240]),
            _ => Some([32, 160]),
        }
    }
}
