//! The choices that attention is compiled for.

use mosaic::prelude::warpgroup;
use mosaic::{Feature, Features};

use crate::attention::rule::{Input, Variant};
use crate::epilogue::ROWS;

/// The shared memory of the barriers, and of aligning the tiles.
const BARRIER_BYTES: usize = 2048;
/// What it costs to end one job and start the next, in steps.
const NEW_JOB: f64 = 0.65;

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
    /// For so many lines of jobs, each with so many queries and keys. The keys of a step depend on no size but head_dim, so
    /// neither does a query's result.
    pub fn choose(
        features: Features,
        multiprocessors: usize,
        [lines, queries, length]: [usize; 3],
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
        let is_light = widest <= 96 && !variant.has_pattern() && !variant.is_heavy() && !variant.has(Input::Softcap);
        let speeds: &[f64] = if is_light && !is_listed {
            &[0.57, 0.88, 1.0]
        } else if widest > 128 {
            &[0.8, 1.0]
        } else {
            &[0.65, 1.0]
        };
        let keys = match () {
            () if variant.is_heavy() => 64,
            // With more, three consumers would run out of registers.
            () if is_light && (widest > 64 || variant.has(Input::Left)) => 96,
            () => 128,
        };
        let time = |consumers: usize| {
            let (height, per_line) = (consumers * ROWS, queries.div_ceil(consumers * ROWS));
            let steps = |job: usize| {
                let hidden = if variant.has(Input::Right) { queries.saturating_sub((job + 1) * height) } else { 0 };
                length.saturating_sub(hidden).div_ceil(keys) as f64 + NEW_JOB
            };
            // Causal jobs differ in length, and short ones fill the last round.
            let sampled = per_line.clamp(1, 16);
            let mean =
                (0..sampled).map(|at| steps((2 * at + 1) * per_line / (2 * sampled))).sum::<f64>() / sampled as f64;
            let (jobs, shortest) = (lines * per_line, steps(0));
            let rounds = jobs as f64 / multiprocessors as f64;
            let busiest = (rounds * mean + (rounds.ceil() - rounds) * shortest).max(steps(per_line));
            busiest * consumers as f64 / speeds[consumers - 1]
        };
        let consumers = (1..=speeds.len()).min_by(|&one, &other| time(one).total_cmp(&time(other))).unwrap_or(1);
        let chosen = Self { consumers, keys, takes_turns: consumers == 3, ..least };
        match widest {
            _ if widest <= 64 || keys == 96 => Self { stages: 3, query_stages: 2, ..chosen },
            ..=128 => Self { query_stages: 2, buffers: 2, ..chosen },
            _ => {
                Self { keys: keys / 2, buffers: 2, query_stages: 3 - consumers, takes_turns: consumers == 2, ..chosen }
            }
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
            let widths = [176, 160, 128, 96, 80, 64].into_iter().filter(|keys| 3 * keys / 4 + e / 2 <= most_held);
            for keys in
                widths.filter(|&keys| keys == self.keys || consumers > 1 && keys * consumers * 4 >= self.keys * 7)
            {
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

    /// Three consumers have no registers to spare with these sizes, and their number must not change the order of a sum.
    pub fn defers_totals(self) -> bool {
        self.keys < 128 || self.head_dims[1] > 64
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
