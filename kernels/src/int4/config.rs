//! What `linear_int4` is compiled for, and how a call's shape chooses that.

use mosaic::operator::{Plan, Result};
use mosaic::prelude::*;

use crate::epilogue::ROWS;
use crate::finish::Finish;
use crate::hopper::{FROM_MEMORY, fastest, launch, together};
use crate::split_k::Gpu;

/// The warpgroups that multiply, and the output features that they have together.
pub(super) const CONSUMERS: usize = 2;
pub(super) const FEATURES: usize = CONSUMERS * ROWS;

/// The tiles: how many rows of `x` each has, the K of a stage, and how many blocks share an SM.
const TILES: [[usize; 3]; 15] = [
    [8, 256, 2],
    [16, 256, 2],
    [32, 256, 2],
    [8, 256, 1],
    [16, 256, 1],
    [32, 256, 1],
    [48, 256, 1],
    [64, 256, 1],
    [96, 128, 1],
    [112, 128, 1],
    [128, 128, 1],
    [160, 64, 1],
    [192, 64, 1],
    [224, 64, 1],
    [256, 64, 1],
];
const MOST_STAGES: usize = 8;
/// More tiles than this fill the GPU evenly, whole.
const MOST_SPLIT_TILES: usize = 1024;
/// The most columns of sums, for all slices of a stage, that are scaled in place of the weights.
const MOST_SUMS: usize = 32;
/// Scales, zero points, barriers, alignment and the epilogue's transposes.
const OTHER_BYTES: usize = 15 << 10;

/// The cycles that an SM takes for 64 of a block's K: to dequantise the weights, and to multiply them by each row of `x`.
const DEQUANTIZING: f64 = 265.0;
const MULTIPLYING: f64 = 4.35;
/// The cycles that a tile takes to start and to end. A cluster adds some for each block, and for each row of `x`.
const NEW_TILE: f64 = 4500.0;
const MEETING: f64 = 200.0;
const PER_TOKEN: f64 = 30.0;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Config {
    pub tile: TileConfig,
    /// The columns of a slice, which have one scale.
    pub width: usize,
    /// Whether a group has several slices.
    pub has_long_groups: bool,
    pub has_zeros: bool,
    /// Whether each slice's sums are scaled, and not its weights. With few rows they are fewer.
    pub scales_sums: bool,
    pub finish: Finish,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct TileConfig {
    /// The rows of `x`, which are the columns of the MMAs.
    pub tokens: usize,
    /// The K of a stage.
    pub depth: usize,
    pub stages: usize,
    pub resident: usize,
    /// Whether a cluster shares each tile's K. Otherwise blocks are persistent.
    pub is_split: bool,
}

impl TileConfig {
    /// The one that a model of Hopper's cycles expects to be the fastest for `m` rows of `x` and `n`×`k` weights, and its grid.
    pub fn choose(plan: &Plan<'_>, [m, n, k]: [usize; 3], may_split: bool) -> Result<(Self, Grid)> {
        let gpu = Gpu::of(plan)?;
        let widest = m.next_power_of_two().clamp(8, if gpu.has_wgmma() { 256 } else { 64 });
        let fitted = |[tokens, depth, resident]: [usize; 3], splits: usize| {
            let (depth, resident) = if gpu.has_wgmma() { (depth, resident) } else { (128, 1) };
            let stage = depth * (2 * tokens + FEATURES / 2);
            let stages = ((gpu.features.shared_bytes() / resident - OTHER_BYTES) / stage).min(MOST_STAGES);
            (Self { tokens, depth, stages, resident, is_split: splits > 1 }, splits)
        };
        let tiles_of = |own: Self| n.div_ceil(FEATURES) * m.div_ceil(own.tokens);
        let cycles = |(own, splits): (Self, usize)| {
            let busiest = (tiles_of(own) * splits).div_ceil(gpu.filled(splits));
            let each = together(2, [DEQUANTIZING, MULTIPLYING * own.tokens as f64]);
            let work = (busiest * k.div_ceil(own.depth).div_ceil(splits) * own.depth / 64) as f64 * each;
            let reading = n as f64 * k as f64 / 2.0 / FROM_MEMORY / gpu.multiprocessors as f64;
            let overhead =
                NEW_TILE + if own.is_split { MEETING * splits as f64 + PER_TOKEN * own.tokens as f64 } else { 0.0 };
            together(4, [work, reading]) + busiest.div_ceil(own.resident) as f64 * overhead
        };
        let tiles = TILES.into_iter().filter(|tile| (m.min(48)..=widest).contains(&tile[0]));
        let all = tiles.flat_map(|tile| gpu.splits(may_split).chain([1]).map(move |splits| fitted(tile, splits)));
        // Blocks that could each have an SM would still share some, after an early start.
        let all = all.filter(|&(own, splits)| {
            (own.resident == 1 || tiles_of(own) * splits > gpu.multiprocessors)
                && (!own.is_split || !own.is_wide() && tiles_of(own) < MOST_SPLIT_TILES)
        });
        let (best, splits) = fastest(plan, all, cycles).unwrap_or(fitted(TILES[0], 1));

        let grid = match best.is_split {
            true => Grid::new([splits, n.div_ceil(FEATURES), m.div_ceil(best.tokens)], best.threads()).cluster(splits),
            false => Grid::new(tiles_of(best).min(best.resident * gpu.multiprocessors), best.threads()),
        };
        Ok((best, launch(plan, grid, tiles_of(best) * splits, cycles((best, splits)))))
    }

    /// The columns of weights that a consumer dequantises at a time. Two such pieces are in its registers.
    pub fn piece(self) -> usize {
        if self.resident > 1 { 32 } else { (self.depth / 2).min(64) }
    }

    /// Whether a stage's slices of this width have so few sums that those fit beside the totals.
    pub fn can_scale_sums(self, width: usize) -> bool {
        self.depth.div_ceil(width) * self.tokens <= MOST_SUMS * 2 / self.resident && self.tokens <= MOST_SUMS
    }

    /// Whether the consumers need the registers of a whole producer warpgroup.
    pub fn is_wide(self) -> bool {
        self.tokens > 128
    }

    pub fn threads(self) -> usize {
        CONSUMERS * warpgroup::SIZE + if self.is_wide() { warpgroup::SIZE } else { warp::SIZE }
    }
}
