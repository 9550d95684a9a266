//! Chooses a product's kernel and its grid.

use std::cell::RefCell;
use std::collections::{HashSet, VecDeque};
use std::ops::RangeInclusive;

use mosaic::prelude::Grid;
use mosaic::{Arch, Feature, Features};

use super::config::{Arithmetic, Config, LINE_BYTES, MOST_PEERS, Mode, Rounds};
use super::family::{Kind, Variety};
use crate::epilogue::ROWS;

const MOST_PIECES: usize = 15;
const MOST_BUFFERS: usize = 8;
const MOST_STAGES: usize = 16;
/// Barriers, alignment, and the scratch memory of a reduction in the epilogue.
const SLACK_BYTES: usize = 2048;

/// What the choice depends on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Problem {
    pub arch: Arch,
    pub multiprocessors: usize,
    /// For clusters of 1 to 8 blocks.
    pub resident_clusters: [usize; MOST_PEERS],
    /// The shape of C, which is not empty.
    pub shape: [usize; 3],
    pub depth: usize,
    /// The bytes of an element of A or B, and of C.
    pub sizes: [usize; 2],
    /// Whether the operands are fp8, whose sums pass through a second accumulator.
    pub is_promoted: bool,
    /// For A and for B.
    pub is_k_major: [bool; 2],
    /// How many of eight of an operand's rows straddle two lines of the L2 cache.
    pub straddling: [usize; 2],
    /// Whether TMA can store to C.
    pub stores_lines: bool,
    /// Whether the epilogue has parameters.
    pub has_extras: bool,
    /// The shared memory to leave to the epilogue.
    pub spare_bytes: usize,
    pub mode: Mode,
    pub variety: Variety,
}

/// A kernel, and what its launch decides.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Choice {
    pub config: Config,
    pub width: usize,
    /// The parts of K, which a cluster or a second kernel adds up.
    pub splits: usize,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Plan {
    pub choice: Choice,
    pub grid: Grid,
    pub cycles: f64,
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
        let best = self.choices().min_by(|one, other| one.0.total_cmp(&other.0));
        self.complete(best.map_or(Choice { config: self.outline(Kind::LEAST), width: ROWS, splits: 1 }, |it| it.1))
    }

    /// All that suit it, each with its cycles.
    fn choices(&self) -> impl Iterator<Item = (f64, Choice)> {
        let configs = self.kinds().into_iter().map(|kind| self.outline(kind)).filter(|&it| self.is_possible(it));
        let wholes =
            configs.flat_map(|config| config.all_widths().map(move |width| Choice { config, width, splits: 1 }));
        let all = wholes.flat_map(|whole| self.splits(whole).map(move |splits| Choice { splits, ..whole }));
        all.filter(|&it| self.fits(it)).map(|choice| (self.cycles(choice), choice))
    }

    /// The best width of each kernel and split, by the model's order. A family's take turns with those that it leaves out.
    pub fn alternatives(&self) -> Vec<Plan> {
        let ranked = |problem: Self| {
            let (mut all, mut seen) = (Vec::from_iter(problem.choices()), HashSet::new());
            all.sort_by(|one, other| one.0.total_cmp(&other.0));
            all.retain(|(_, choice)| seen.insert((choice.config, choice.splits)));
            all.into_iter().map(move |(_, choice)| problem.complete(choice)).enumerate()
        };
        let wider = if self.variety == Variety::Few { Self { variety: Variety::Any, ..*self } } else { *self };
        let mut all = Vec::from_iter(ranked(*self).chain(ranked(wider)));
        all.sort_by_key(|&(rank, _)| rank);
        all.into_iter().map(|(_, plan)| plan).collect()
    }

    /// Every kernel that a product may get which differs from this one only in its number of rows, if they are few.
    pub fn family(&self) -> Vec<Config> {
        let kinds = if self.has_family() { self.kinds() } else { Vec::new() };
        let is_rare = |kind: &Kind| kind.is_split && self.has_wgmma() && self.variety == Variety::Few;
        let outlines = kinds.into_iter().filter(|kind| !is_rare(kind)).map(|kind| self.outline(kind));
        outlines.filter(|&it| self.is_possible(it)).map(|it| self.fitted(it)).collect()
    }

    /// A configuration with only the fields that the model looks at.
    fn outline(&self, Kind { is_swapped, tile, widths, cluster, rounds, is_split }: Kind) -> Config {
        let (is_k_major, Mode { adds, arithmetic, .. }) = (self.is_k_major, self.mode);
        let (rows, stages, buffers) = (tile[0].min(self.most_rows()), 0, 0);
        let config = Config {
            is_swapped,
            tile,
            widths,
            rows,
            is_k_major,
            cluster,
            stages,
            buffers,
            rounds,
            is_split,
            adds,
            arithmetic,
        };
        Config { is_k_major: config.oriented(is_k_major), ..config }
    }

    pub(super) fn has_tensor_cores(&self) -> bool {
        self.sizes[0] < size_of::<f32>() || self.mode.arithmetic == Arithmetic::Tf32
    }

    /// Whether the products are `wgmma` or `tcgen05.mma`.
    pub(super) fn is_async(&self) -> bool {
        Features::of(self.arch).has_async_mma() && self.has_tensor_cores()
    }

    pub(super) fn has_wgmma(&self) -> bool {
        self.is_async() && Features::of(self.arch).has(Feature::Wgmma)
    }

    /// The rows of one instruction. `tcgen05.mma` leaves half of its lanes idle with 64.
    pub(super) fn most_rows(&self) -> usize {
        if self.is_async() && !self.has_wgmma() { 2 * ROWS } else { ROWS }
    }

    /// Whatever the number of rows.
    fn is_possible(&self, config: Config) -> bool {
        let (is_async, [height, width], held) = (self.is_async(), config.tile, config.held());
        // `mma.sync` needs registers for its operands, and fp8 for a second accumulator.
        let fits_registers = held <= 128
            || is_async && height > ROWS && (held <= 256 && !self.is_promoted || held <= 192 && self.stores_lines);
        let has_any_width = self.has_wgmma() && self.stores_lines && (config.is_k_major[1] || width.is_multiple_of(32));
        let is_too_short = config.rounds == Rounds::Overlapped && self.steps() <= self.pieces(config);
        fits_registers
            && (config.consumers() < 3 || held <= 192 && !self.is_promoted && self.stores_lines)
            && (is_async || !config.is_swapped)
            && (width.is_multiple_of(ROWS) || config.is_swapped && config.is_k_major[1] || has_any_width)
            && self.pieces(config) <= MOST_PIECES
            && width.is_multiple_of(8 * config.cluster[0])
            && !(is_too_short && self.variety == Variety::Precompiled)
    }

    /// Into how many parts it is worth trying to split K.
    fn splits(&self, whole: Choice) -> RangeInclusive<usize> {
        let (steps, fitting) = (self.steps(), self.multiprocessors / self.blocks(whole));
        let most = |least_steps: usize| if self.mode.can_split() { fitting.min(steps / least_steps).max(1) } else { 1 };
        match whole.config {
            Config { rounds: Rounds::Shared, .. } => 2 - usize::from(self.has_family())..=most(2).min(MOST_PEERS),
            Config { is_split: true, .. } => {
                let count = steps.div_ceil(steps.div_ceil(most(4)).max(1)).max(1);
                count.max(2 - usize::from(self.variety == Variety::Staged))..=count
            }
            _ => 1..=1,
        }
    }

    fn fits(&self, choice: Choice) -> bool {
        let Choice { config, width, splits } = choice;
        let (lengths, tile) = (self.lengths(config), [config.tile[0], width]);
        let can_share =
            |side: usize| config.cluster[side] == 1 || self.multiprocessors > 1 && lengths[side] > tile[side];
        (0..2).all(can_share)
            && (config.rounds != Rounds::Shared || self.blocks(choice) <= self.resident_clusters[splits - 1])
    }

    fn stored_size(&self, config: Config) -> usize {
        if config.is_split { size_of::<f32>() } else { self.sizes[1] }
    }

    fn pieces(&self, config: Config) -> usize {
        config.tile[1].div_ceil(config.piece_width(self.stored_size(config)))
    }

    pub(super) fn steps(&self) -> usize {
        (self.depth * self.sizes[0]).div_ceil(LINE_BYTES)
    }

    pub(super) fn lengths(&self, config: Config) -> [usize; 2] {
        config.oriented([self.shape[1], self.shape[2]])
    }

    /// How many tiles there are along each operand, once those are whole clusters.
    pub(super) fn counts(&self, Choice { config, width, .. }: Choice) -> [usize; 2] {
        let (lengths, tile) = (self.lengths(config), [config.tile[0], width]);
        [0, 1].map(|side| lengths[side].div_ceil(tile[side]).next_multiple_of(config.cluster[side]))
    }

    pub(super) fn blocks(&self, choice: Choice) -> usize {
        let [down, across] = self.counts(choice);
        self.shape[0] * down * across
    }

    /// How many blocks run at once.
    fn resident(&self, config: Config) -> usize {
        let blocks = config.cluster[0] * config.cluster[1];
        (self.multiprocessors / blocks).max(1) * blocks
    }

    pub(super) fn rounds(&self, choice: Choice) -> usize {
        (self.blocks(choice) * choice.splits).div_ceil(self.resident(choice.config))
    }

    /// Whether a tile can leave while the next is multiplied.
    pub(super) fn can_overlap(&self, config: Config) -> bool {
        // The finished tile takes registers, as do a second accumulator and the addresses of an epilogue's loads.
        let widest = match (config.consumers(), self.has_extras) {
            _ if self.is_promoted => 128,
            (3, true) => 128,
            (3, false) => 160,
            (_, true) => 192,
            (_, false) => 256,
        };
        let has_buffers = self.stores_lines && self.stored_size(config) == 2;
        self.has_wgmma() && config.tile[1] <= widest && has_buffers && self.steps() > self.pieces(config)
    }

    /// With its buffers and stages. It overlaps only if it can.
    fn fitted(&self, config: Config) -> Config {
        let (size, [height, width]) = (self.stored_size(config), config.tile);
        let piece_bytes = config.piece_width(size) * size;
        let stages_with = |buffers: usize| {
            let taken = buffers.max(1) * height * piece_bytes + SLACK_BYTES + self.spare_bytes;
            let room = Features::of(self.arch).shared_bytes().saturating_sub(taken);
            // A cluster's sums lie over the first operand's stages, and may need more.
            let sums = if config.rounds == Rounds::Shared { height * width * size_of::<f32>() } else { 0 };
            (room / ((height + width) * LINE_BYTES)).min(room.saturating_sub(sums) / (width * LINE_BYTES))
        };
        let wanted = if self.is_async() { (2 * LINE_BYTES / piece_bytes).min(MOST_BUFFERS) } else { 1 };
        let buffers = if self.stores_lines || config.is_split { wanted.min(self.pieces(config)) } else { 0 };
        let buffers = if self.has_wgmma() && stages_with(buffers) < 4 { buffers.div_ceil(2) } else { buffers };
        let rounds =
            if config.rounds == Rounds::Overlapped && !self.can_overlap(config) { Rounds::Many } else { config.rounds };
        Config { stages: stages_with(buffers).clamp(2, MOST_STAGES), buffers, rounds, ..config }
    }

    fn complete(&self, choice: Choice) -> Plan {
        let (mut config, [down, across], splits) = (self.fitted(choice.config), self.counts(choice), choice.splits);
        // Outside a loop over tiles, these spill.
        let needs_loop = config.buffers == 0 && config.held() > 128;
        if config.rounds == Rounds::One && (self.rounds(choice) > 1 || needs_loop) {
            config = self.fitted(Config { rounds: Rounds::Overlapped, ..config });
        }
        let grid = |blocks: [usize; 3]| Grid::new(blocks, config.threads());
        let grid = match config.rounds {
            Rounds::Shared => grid([down * splits, across, self.shape[0]]).cluster(splits),
            Rounds::One => grid([down, across, self.shape[0] * splits]),
            Rounds::Many | Rounds::Overlapped => {
                let blocks = (self.blocks(choice) * splits).min(self.resident(config));
                grid([blocks / config.cluster[1], config.cluster[1], 1])
            }
        };
        Plan { choice: Choice { config, ..choice }, grid, cycles: self.cycles(choice) }
    }
}
