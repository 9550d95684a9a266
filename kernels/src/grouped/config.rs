//! What a product is compiled for, and how a call's shape chooses that.

use mosaic::operator::Plan;
use mosaic::prelude::*;
use mosaic::{Feature, Features};

use super::scales::scale_bytes;
use crate::activation::Activation;
use crate::epilogue::ROWS;
use crate::finish::Finish;
use crate::fp8::{BLOCK, Scaling};
use crate::hopper::{CLUSTER, EMPTY_LINE, FROM_L2, FROM_MEMORY, fastest, launch};
use crate::split_k::Gpu;

/// A stage holds this much of K: the widest swizzle, and one block of fp8.
pub(super) const LINE_BYTES: usize = 128;
/// The columns of the sums that have one scale for certain, and that leave together.
pub(super) const STRIPE: usize = 64;

/// The tiles, and how many blocks with each share an SM.
const TILES: [([usize; 2], usize); 7] =
    [([128, 256], 1), ([128, 192], 1), ([128, 128], 1), ([64, 128], 2), ([64, 64], 2), ([64, 128], 1), ([64, 64], 1)];
const MOST_STAGES: usize = 12;
/// The fewest rows of `x` that a stage is loaded with.
const LEAST_LOADED: usize = 16;
/// Groups of at most so many rows, on average, get the short tile.
const FEW_ROWS: usize = 40;
/// A piece of the result on its way out.
const PIECE_BYTES: usize = ROWS * LINE_BYTES;
/// Barriers and alignment.
const OTHER_BYTES: usize = 1 << 10;

/// What loading a line costs in power, as cycles.
const POWER_OF_LINE: f64 = 0.3;
/// The cycles that an fp8 consumer takes from the end of some MMAs to the start of the next.
const PROMOTING: f64 = 220.0;
/// The cycles between one tile and the next.
const NEW_TILE: f64 = 600.0;
/// The steps from which groups of fp8 gain by sharing their rows.
const LONG_STEPS: usize = 32;
/// The sums that an SM stores in a cycle.
const SUMS_OUT: f64 = 24.0;

/// What the blocks of a cluster share.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Cluster {
    Nothing,
    /// Two tiles, one below the other, have the same weights.
    Weights,
    /// Two tiles side by side have the same rows, and so the same group.
    Rows,
    /// As many blocks as the launch chooses have one tile, and each a part of K.
    Depth,
}

impl Cluster {
    /// How many tiles it has.
    pub fn tiles(self) -> usize {
        if matches!(self, Self::Weights | Self::Rows) { 2 } else { 1 }
    }

    pub fn is_split(self) -> bool {
        self == Self::Depth
    }
}

/// What a product computes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Variant {
    pub is_grouped: bool,
    /// Whether K is the weights' last axis.
    pub is_k_major: bool,
    /// That of the weights, if the operands are fp8.
    pub scaling: Option<Scaling>,
    /// With this there are two weights, a tile has half its columns from each, and the result is `activation(first) * second`.
    pub gate: Option<Activation>,
    /// Whether it also stores those two.
    pub saves: bool,
    pub finish: Finish,
}

impl Variant {
    pub fn weights(self) -> usize {
        1 + usize::from(self.gate.is_some())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Config {
    pub variant: Variant,
    pub tile: [usize; 2],
    /// The rows of `x` that are loaded. If `x` has few, the tile's others stay zeros, which TMA is slow to write.
    pub loaded: usize,
    pub stages: usize,
    /// How many pieces of the result each consumer may have on their way out through TMA. With none, it stores them itself.
    pub buffers: usize,
    pub resident: usize,
    pub cluster: Cluster,
    /// Those of the producers' threads and of the consumers', where they can be moved.
    pub registers: Option<[usize; 2]>,
}

/// What the choice depends on.
#[derive(Clone, Copy, Debug)]
pub(super) struct Problem {
    pub gpu: Gpu,
    pub variant: Variant,
    /// That of the result, which is not empty.
    pub shape: [usize; 2],
    pub steps: usize,
    /// How many groups there are, and the rows of the tiles that they are listed in.
    pub groups: Option<[usize; 2]>,
    pub may_split: bool,
    /// Whether TMA can store to the results.
    pub stores_lines: bool,
}

/// The rows of the tiles for this many rows in this many groups.
pub(super) fn height_for(features: Features, rows: usize, groups: usize, is_fp8: bool) -> usize {
    let is_short = rows <= FEW_ROWS * groups || is_fp8 && !features.has(Feature::Wgmma);
    if is_short { ROWS } else { 2 * ROWS }
}

impl Problem {
    /// The configuration that a model of Hopper's cycles expects to be the fastest, and its grid.
    pub fn choose(&self, plan: &Plan<'_>) -> (Config, Grid) {
        let mut clusters = vec![(Cluster::Nothing, 1)];
        if self.gpu.has_wgmma() && self.gpu.multiprocessors > 1 {
            clusters.push((if self.groups.is_some() { Cluster::Rows } else { Cluster::Weights }, 1));
            clusters.extend(self.gpu.splits(self.may_split).map(|splits| (Cluster::Depth, splits)));
        }
        let tiles = TILES.into_iter().flat_map(|tile| clusters.iter().map(move |&it| (tile, it)));
        let all = tiles.flat_map(|(tile, (cluster, splits))| {
            let usual = self.fitted(tile, cluster);
            let unbuffered = Self { stores_lines: false, ..*self }.fitted(tile, cluster);
            // The model cannot tell these apart, so it takes the first. Buffers pay only for whole tiles with many rows.
            let is_ragged = self.groups.is_some() && self.variant.scaling.is_some();
            let both = if is_ragged || usual.tile[0] == ROWS { [unbuffered, usual] } else { [usual, unbuffered] };
            both.map(|it| (it, splits))
        });
        let best = fastest(plan, all.filter(|&it| self.allows(it)), |it| self.cycles(it));
        let (config, splits) = best.unwrap_or((self.fitted(TILES[3], Cluster::Nothing), 1));

        let ([down, across], each) = (self.counts(config, 1.0), config.cluster.tiles());
        let resident = self.gpu.multiprocessors * config.resident / each * each;
        let grid = match config.cluster {
            Cluster::Depth => Grid::new([splits, down, across], config.threads()).cluster(splits),
            _ => Grid::new((down * across).min(resident), config.threads()),
        };
        (config, launch(plan, grid, down * across * splits, self.cycles((config, splits))))
    }

    fn fitted(&self, (tile, resident): ([usize; 2], usize), cluster: Cluster) -> Config {
        let (has_wgmma, consumers) = (self.gpu.has_wgmma(), tile[0] / ROWS);
        let moves_registers = has_wgmma && !cluster.is_split();
        let resident = if moves_registers { resident } else { 1 };
        let (has_buffers, stage) = (moves_registers && self.stores_lines, (tile[0] + tile[1]) * LINE_BYTES);
        // Without buffers, pieces pass through the compiler's scratch memory, of which the producers get a share too.
        let pieces = consumers + usize::from(!has_buffers);
        let taken = OTHER_BYTES + scale_bytes(self.variant.scaling, tile) + pieces * PIECE_BYTES;
        let room = self.gpu.features.shared_bytes() / resident - taken;
        let stages = (room / stage).min(MOST_STAGES);
        let has_second = room - stages * stage >= consumers * PIECE_BYTES;
        let is_short = tile[0] == ROWS && has_wgmma;
        Config {
            variant: self.variant,
            tile,
            loaded: if is_short { self.shape[0].next_power_of_two().clamp(LEAST_LOADED, ROWS) } else { tile[0] },
            stages,
            buffers: usize::from(has_buffers) + usize::from(has_buffers && has_second),
            resident,
            cluster,
            registers: (moves_registers && consumers * resident > 1).then_some(if resident == 1 {
                [40, 232]
            } else {
                [40, 216]
            }),
        }
    }

    fn allows(&self, (config, splits): (Config, usize)) -> bool {
        let (Config { tile: [rows, columns], cluster, .. }, scaling) = (config, self.variant.scaling);
        // `mma.sync` needs registers for its operands, and so does a scale for each column.
        let fits_registers = (columns <= BLOCK || config.registers.is_some() && scaling != Some(Scaling::RowBlocks))
            && (self.gpu.has_wgmma() || rows == ROWS || scaling.is_none());
        let [down, across] = self.counts(config, 1.0);
        fits_registers
            && self.groups.is_none_or(|[_, height]| rows == height)
            && config.span().is_multiple_of(STRIPE)
            && match cluster {
                // Blocks that could each have an SM would still share some, after an early start.
                Cluster::Nothing => config.resident == 1 || down * across > self.gpu.multiprocessors,
                Cluster::Weights | Cluster::Rows => rows > ROWS,
                Cluster::Depth => {
                    let is_crowded = rows > ROWS && scaling == Some(Scaling::RowBlocks);
                    !is_crowded && down * across * splits <= self.gpu.filled(splits)
                }
            }
    }

    /// The tiles along each axis, if this share of the groups adds a ragged one.
    fn counts(&self, config: Config, ragged: f64) -> [usize; 2] {
        let ([rows, columns], height) = (self.shape, config.tile[0]);
        let more = self.groups.map_or(0, |[groups, _]| (groups.min(rows) as f64 * ragged) as usize);
        let (down, across) = (rows.div_ceil(height) + more, columns.div_ceil(config.span()));
        match config.cluster {
            Cluster::Weights => [down.next_multiple_of(2), across],
            Cluster::Rows => [down, across.next_multiple_of(2)],
            _ => [down, across],
        }
    }

    fn cycles(&self, (config, splits): (Config, usize)) -> f64 {
        let Config { tile: [rows, columns], cluster, resident, .. } = config;
        let [down, across] = self.counts(config, 0.5);
        let busiest = (down * across * splits).div_ceil(self.gpu.multiprocessors);
        let is_alone = self.variant.scaling.is_some() && busiest.min(resident) * config.consumers() == 1;
        // Below 128 columns, the tensor cores wait for shared memory.
        let multiplying =
            (rows * (columns + ROWS).div_ceil(2).max(columns)) as f64 / 32.0 + if is_alone { PROMOTING } else { 0.0 };
        // An fp8 consumer's waits bound it, and a cluster makes them longer.
        let fetched = match cluster {
            Cluster::Weights if self.variant.scaling.is_none() => rows + columns / 2,
            Cluster::Rows if self.variant.scaling.is_none() || self.steps >= LONG_STEPS => rows / 2 + columns,
            _ => config.loaded + columns,
        };
        let real = config.loaded.min(self.shape[0]);
        let loading = ((real + columns) * LINE_BYTES) as f64 / FROM_L2 + (config.loaded - real) as f64 * EMPTY_LINE;
        let step = multiplying.max(loading) + fetched as f64 * POWER_OF_LINE;
        let ending = NEW_TILE + (rows * columns) as f64 / SUMS_OUT * if splits > 1 { 8.0 } else { 1.0 };
        let work = busiest as f64 * (self.steps.div_ceil(splits) as f64 * step + ending);
        let matrices = self.groups.map_or(1, |[groups, _]| groups.min(self.shape[0])) * self.variant.weights();
        let bytes = matrices as f64 * self.shape[1] as f64 * (self.steps * LINE_BYTES) as f64;
        let reading = bytes / FROM_MEMORY / self.gpu.multiprocessors as f64;
        work.max(reading) + work.min(reading) / 8.0 + if cluster == Cluster::Nothing { 0.0 } else { CLUSTER }
    }
}

impl Config {
    /// How many warpgroups multiply.
    pub fn consumers(self) -> usize {
        self.tile[0] / ROWS
    }

    pub fn threads(self) -> usize {
        (self.consumers() + 1) * warpgroup::SIZE
    }

    /// The columns of the result that a tile gives.
    pub fn span(self) -> usize {
        self.tile[1] / self.variant.weights()
    }

    /// Which of the weights a column of the tile is from, and how far that is from the tile's first there.
    pub fn source(self, column: usize) -> (usize, usize) {
        (column / self.span(), column % self.span())
    }
}
