//! Chooses a product's configuration, by a model that counts the cycles of a Hopper multiprocessor.

use std::cell::RefCell;
use std::collections::VecDeque;

use mosaic::Arch;
use mosaic::prelude::Grid;
use mosaic::{Feature, Features};

use super::config::{Config, LINE_BYTES, Mode, Rounds};
use crate::epilogue::ROWS;

/// What a tile may take of the second operand. It can be no multiple of 64 only where that has K as its last axis.
const WIDTHS: [usize; 17] = [256, 192, 128, 64, 240, 224, 200, 168, 160, 144, 120, 112, 96, 80, 48, 32, 16];
const MOST_PIECES: usize = 8;
const MOST_STAGES: usize = 16;
/// Barriers, alignment, and the scratch memory of a reduction in the epilogue.
const SLACK_BYTES: usize = 2048;

/// The bytes that reach a multiprocessor in a cycle.
const FROM_L2: f64 = 58.0;
const FROM_MEMORY: f64 = 17.0;
/// The same, if others leave memory to it.
const FROM_IDLE_MEMORY: f64 = 30.0;
/// The cycles that TMA takes to fill a line outside the tensor with zeros.
const EMPTY_LINE: f64 = 7.0;
/// Loading a line costs power, and on a busy GPU that is worth this many cycles.
const POWER_OF_LINE: f64 = 0.4;
/// The cycles between one tile and the next.
const NEW_TILE: f64 = 1000.0;
/// The sums that a multiprocessor writes out in a cycle, when nothing overlaps that.
const SUMS_OUT: f64 = 16.0;
/// The cycles that a cluster adds to a launch, and those of a second launch.
const CLUSTER: f64 = 1200.0;
const LAUNCH: f64 = 7000.0;

/// What the choice depends on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Problem {
    pub arch: Arch,
    pub multiprocessors: usize,
    /// The shape of C, which is not empty.
    pub shape: [usize; 3],
    pub depth: usize,
    /// The bytes of an element of A or B, and of C.
    pub sizes: [usize; 2],
    /// For A and for B.
    pub is_k_major: [bool; 2],
    /// Whether TMA can store to C.
    pub stores_lines: bool,
    /// Whether the epilogue has parameters.
    pub has_extras: bool,
    /// The shared memory to leave to the epilogue.
    pub spare_bytes: usize,
    pub mode: Mode,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Plan {
    pub config: Config,
    pub splits: usize,
    pub grid: Grid,
}

impl Problem {
    /// The plan that the model expects to be the fastest.
    pub fn plan(&self) -> Plan {
        const REMEMBERED: usize = 16;
        thread_local! {
            /// The search takes longer than a launch, and a program has few shapes.
            static RECENT: RefCell<VecDeque<(Problem, Plan)>> = const { RefCell::new(VecDeque::new()) };
        }
        let recall = |recent: &mut VecDeque<(Problem, Plan)>| {
            recent.iter().find(|(problem, _)| problem == self).map(|&(_, plan)| plan).unwrap_or_else(|| {
                let plan = self.search();
                recent.truncate(REMEMBERED - 1);
                recent.push_front((*self, plan));
                plan
            })
        };
        RECENT.try_with(|recent| recall(&mut recent.borrow_mut())).unwrap_or_else(|_| self.search())
    }

    fn search(&self) -> Plan {
        let first = self.outline(false, [ROWS; 2], [1, 1]);
        let mut best = (self.cycles(first, 1), first, 1);
        for config in self.outlines() {
            let fitting = (self.multiprocessors / self.blocks(config)).min(self.steps() / 4);
            let split = (fitting > 1 && self.mode == Mode::default())
                .then(|| self.steps().div_ceil(self.steps().div_ceil(fitting)));
            for splits in [1].into_iter().chain(split).filter(|&splits| self.is_possible(config, splits)) {
                let cycles = self.cycles(config, splits);
                if cycles < best.0 {
                    best = (cycles, config, splits);
                }
            }
        }
        self.complete(best.1, best.2)
    }

    /// The same plan, with no more stages than leave the spare bytes.
    pub fn fitted(&self, plan: Plan) -> Plan {
        self.complete(plan.config, plan.splits)
    }

    /// A configuration with only the fields that the model looks at.
    fn outline(&self, is_swapped: bool, tile: [usize; 2], cluster: [usize; 2]) -> Config {
        let (is_k_major, rounds) = (self.is_k_major, Rounds::One);
        let rows = tile[0].min(self.most_rows());
        let config = Config {
            is_swapped,
            tile,
            rows,
            is_k_major,
            cluster,
            stages: 0,
            buffers: 0,
            rounds,
            is_split: false,
            adds: self.mode.adds,
        };
        Config { is_k_major: config.oriented(is_k_major), ..config }
    }

    /// Whether the products are `wgmma` or `tcgen05.mma`.
    fn is_async(&self) -> bool {
        Features::of(self.arch).has_async_mma()
    }

    /// The rows of one instruction. `tcgen05.mma` leaves half of its lanes idle with 64.
    fn most_rows(&self) -> usize {
        if Features::of(self.arch).has(Feature::TensorMemory) { 2 * ROWS } else { ROWS }
    }

    fn outlines(&self) -> impl Iterator<Item = Config> {
        let clusters: &[[usize; 2]] =
            if self.is_async() && self.multiprocessors > 1 { &[[1, 1], [2, 1], [1, 2]] } else { &[[1, 1]] };
        let most = 2 * self.most_rows();
        let heights = [4 * ROWS, 2 * ROWS, ROWS].into_iter().filter(move |&height| height <= most);
        let tiles = heights.flat_map(|height| WIDTHS.map(|width| [height, width]));
        let forms = tiles.flat_map(|tile| [(false, tile), (true, tile)]);
        forms.flat_map(move |(is_swapped, tile)| {
            clusters.iter().map(move |&cluster| self.outline(is_swapped, tile, cluster))
        })
    }

    fn is_possible(&self, config: Config, splits: usize) -> bool {
        let (is_async, [height, width], held) = (self.is_async(), config.tile, config.held());
        // `mma.sync` needs registers for its operands, and an 8-bit product for a second accumulator.
        let fits_registers = held <= 128
            || is_async && height > ROWS && (held <= 256 && self.sizes[0] > 1 || held <= 192 && self.stores_lines);
        // Swapping gains nothing for a width that works unswapped.
        let suits_order =
            config.is_swapped != width.is_multiple_of(ROWS) && (!config.is_swapped || is_async && config.is_k_major[1]);
        let has_few_pieces = width <= MOST_PIECES * config.piece_width(self.stored_size(splits));
        let can_share = |side: usize| config.cluster[side] == 1 || self.lengths(config)[side] > config.tile[side];
        fits_registers
            && suits_order
            && has_few_pieces
            && (0..2).all(can_share)
            && width.is_multiple_of(8 * config.cluster[0])
    }

    fn stored_size(&self, splits: usize) -> usize {
        if splits > 1 { size_of::<f32>() } else { self.sizes[1] }
    }

    fn steps(&self) -> usize {
        (self.depth * self.sizes[0]).div_ceil(LINE_BYTES)
    }

    fn lengths(&self, config: Config) -> [usize; 2] {
        config.oriented([self.shape[1], self.shape[2]])
    }

    /// How many tiles there are along each operand, once those are whole clusters.
    fn counts(&self, config: Config) -> [usize; 2] {
        let lengths = self.lengths(config);
        [0, 1].map(|side| lengths[side].div_ceil(config.tile[side]).next_multiple_of(config.cluster[side]))
    }

    fn blocks(&self, config: Config) -> usize {
        let [down, across] = self.counts(config);
        self.shape[0] * down * across
    }

    fn resident_clusters(&self, config: Config) -> usize {
        (self.multiprocessors / (config.cluster[0] * config.cluster[1])).max(1)
    }

    fn rounds(&self, config: Config, splits: usize) -> usize {
        (self.blocks(config) * splits).div_ceil(self.resident_clusters(config) * config.cluster[0] * config.cluster[1])
    }

    fn cycles(&self, config: Config, splits: usize) -> f64 {
        let (Config { tile, cluster, .. }, lengths, counts) = (config, self.lengths(config), self.counts(config));
        let per_byte = (FROM_MEMORY * self.multiprocessors as f64)
            .min(FROM_IDLE_MEMORY * (self.blocks(config) * splits) as f64)
            .recip();
        let (mut loading, mut power, mut reading) = (0.0, 0.0, 0.0);
        for side in 0..2 {
            let (lines, sharers) = ((lengths[side] as f64 / counts[side] as f64), cluster[1 - side] as f64);
            loading +=
                lines * LINE_BYTES as f64 / FROM_L2 * (0.8 + 0.2 / sharers) + (tile[side] as f64 - lines) * EMPTY_LINE;
            power += lines * POWER_OF_LINE * (1.0 + 1.0 / sharers);
            // A line that two clusters wait for comes from memory more slowly, and so does a lone line of a row.
            let is_repeated = counts[1 - side] > cluster[1 - side];
            let is_narrow = !config.is_k_major[side] && tile[side] == ROWS;
            let slowness = 1.0 + 0.2 * f64::from(u8::from(is_repeated)) + 0.05 * f64::from(u8::from(is_narrow));
            reading +=
                (self.shape[0] * lengths[side]) as f64 * (self.depth * self.sizes[0]) as f64 * per_byte * slowness;
        }
        // Below 128 columns, the tensor cores wait for shared memory.
        let multiplying = (tile[0] * (tile[1] + ROWS).div_ceil(2).max(tile[1])) as f64 / 32.0;
        let tile_cycles = self.steps().div_ceil(splits) as f64 * (multiplying.max(loading) + power / 2.0) + NEW_TILE;
        let work = self.rounds(config, splits) as f64 * tile_cycles;
        let sums = self.shape.iter().map(|&size| size as f64).product::<f64>() * splits as f64;
        let adding = if splits > 1 { LAUNCH + sums * 2.0 * size_of::<f32>() as f64 * per_byte } else { 0.0 };
        let starting = if cluster == [1, 1] { 0.0 } else { CLUSTER };
        // Work and reading overlap, but not perfectly.
        starting + work.max(reading) + work.min(reading) / 8.0 + (tile[0] * tile[1]) as f64 / SUMS_OUT + adding
    }

    fn complete(&self, config: Config, splits: usize) -> Plan {
        let (has_wgmma, is_split) = (Features::of(self.arch).has(Feature::Wgmma), splits > 1);
        let size = self.stored_size(splits);
        let (width, [down, across]) = (config.piece_width(size), self.counts(config));
        let pieces = config.tile[1] / width;
        let buffers = if self.stores_lines || is_split { pieces.min(if self.is_async() { 2 } else { 1 }) } else { 0 };
        let taken = buffers.max(1) * config.tile[0] * width * size + SLACK_BYTES + self.spare_bytes;
        let stages = Features::of(self.arch).shared_bytes().saturating_sub(taken)
            / ((config.tile[0] + config.tile[1]) * LINE_BYTES);

        // The finished tile takes registers, as do a second accumulator and the addresses of an epilogue's loads.
        let widest = if self.sizes[0] == 1 {
            128
        } else if self.has_extras {
            192
        } else {
            256
        };
        let can_overlap = has_wgmma && config.tile[1] <= widest && size == 2 && buffers > 0 && self.steps() > pieces;
        // Outside a loop over tiles, these spill.
        let needs_loop = buffers == 0 && config.held() > 128;
        let clusters = self.blocks(config) * splits / (config.cluster[0] * config.cluster[1]);
        let resident = [clusters.min(self.resident_clusters(config)) * config.cluster[0], config.cluster[1], 1];
        let (rounds, blocks) = match self.rounds(config, splits) {
            ..=1 if !needs_loop => (Rounds::One, [down, across, self.shape[0] * splits]),
            _ => (if can_overlap { Rounds::Overlapped } else { Rounds::Many }, resident),
        };
        let config = Config { stages: stages.clamp(2, MOST_STAGES), buffers, rounds, is_split, ..config };
        Plan { config, splits, grid: Grid::new(blocks, config.threads()) }
    }
}
