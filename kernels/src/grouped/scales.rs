//! The pipeline of fp8 operands' scales. Warps of its own load them, so they may have any strides, and a group may start at
//! any row.

use mosaic::prelude::*;

use super::config::{Config, STRIPE};
use super::schedule::{Job, Schedule};
use crate::epilogue::ROWS;
use crate::fp8::{BLOCK, Scaling};

/// The steps along K that a stage serves.
pub(super) const CHUNK: usize = 4;
const STAGES: usize = 2;
/// The warps that load the scales of `x`. One more loads those of the weights.
const FOR_X: usize = 2;
/// The rows of scales that a warp loads at a time. More would not fit a producer's registers.
const AT_ONCE: usize = 32;

/// The most shared memory that it takes for such a tile.
pub(super) fn scale_bytes(scaling: Option<Scaling>, [rows, columns]: [usize; 2]) -> usize {
    let of_weights = if scaling == Some(Scaling::RowBlocks) { columns } else { AT_ONCE };
    scaling.map_or(0, |_| STAGES * (rows + of_weights) * CHUNK * size_of::<f32>())
}

#[derive(Clone, Copy)]
pub(super) struct ScaleRing {
    config: Config,
    /// These have a column for each step.
    of_x: Stages<f32>,
    of_weights: Stages<f32>,
    /// How many of a tile's columns have one row of `of_weights`.
    columns_per_scale: usize,
    pub pipeline: Pipeline,
}

#[device]
impl ScaleRing {
    #[comptime]
    pub fn new(config: Config) -> Self {
        let columns_per_scale = match config.variant.scaling {
            Some(Scaling::RowBlocks) => 1,
            _ if config.span().is_multiple_of(BLOCK) => BLOCK,
            _ => STRIPE,
        };
        let [of_x, of_weights] =
            [config.tile[0], config.tile[1] / columns_per_scale].map(|rows| Stages::new(STAGES, [rows, CHUNK]));
        let pipeline = Pipeline::new(STAGES, Scope::Warpgroup, 4 * config.consumers());
        Self { config, of_x, of_weights, columns_per_scale, pipeline }
    }

    /// The last three warps of the producers' warpgroup call this.
    pub fn produce(self, schedule: Schedule<'_>, of_x: &Tensor<f32, 2>, of_weights: [&Tensor<f32, 3>; 2]) {
        let (producer, own) = (self.pipeline.producer(), warp::index() % 4 - 1);
        for round in 0..schedule.rounds() {
            let job = schedule.job(round);
            for step in (job.steps[0]..job.steps[1]).step_by(CHUNK) {
                let (slot, step) = (producer.acquire(), step as usize);
                if own < FOR_X {
                    for band in (own..self.config.tile[0] / AT_ONCE).step_by(FOR_X) {
                        let scales =
                            of_x.load_tile_or(warp::tile([AT_ONCE, CHUNK]), (job.row + band * AT_ONCE, step), 0.0);
                        self.of_x
                            .stage(slot.stage())
                            .part([AT_ONCE, CHUNK], (band, 0))
                            .store(scales.with_layout("elements"));
                    }
                } else if comptime!(self.config.variant.scaling != Some(Scaling::Rows)) {
                    self.load_for_weights(of_weights, (job, step), self.of_weights.stage(slot.stage()));
                }
                // One arrives for the warpgroup's first warp too, which loads the operands.
                if own == 0 {
                    slot.barrier().arrive();
                }
                slot.commit();
            }
        }
    }

    fn load_for_weights(self, tensors: [&Tensor<f32, 3>; 2], (job, step): (Job, usize), to: SharedTile<f32>) {
        let (config, span) = (self.config, self.config.span());
        let load = |#[comptime] index: usize, #[comptime] rows: usize, row: usize| {
            let origin = (masked(job.group), row, step);
            tensors[index].load_tile_or(warp::tile([rows, CHUNK]), origin, 0.0).with_layout("elements")
        };
        if self.columns_per_scale == 1 {
            for index in 0..config.variant.weights() {
                for band in 0..val(span / AT_ONCE) {
                    let scales = load(index, AT_ONCE, job.column + band * AT_ONCE);
                    to.part([AT_ONCE, CHUNK], (index * span / AT_ONCE + band, 0)).store(scales);
                }
            }
        } else {
            comptime! {
                let sources = (0..config.tile[1]).step_by(self.columns_per_scale).map(|column| config.source(column));
                let all = Vec::from_iter(sources.map(|(index, offset)| load(index, 1, (job.column + offset) / BLOCK)));
                all.into_iter().zip(0..).for_each(|(scales, row)| to.part([1, CHUNK], (row, 0)).store(scales));
            }
        }
    }

    /// What one step's partial sums are multiplied by, in this consumer's stripe from `column` on.
    pub fn factors(self, stage: u32, step: u32, #[comptime] column: usize) -> Tile<f32> {
        let of_x = self.of_x.stage(stage).part([ROWS, 1], (warpgroup::index(), step)).load(Scope::Warpgroup);
        if comptime!(self.config.variant.scaling == Some(Scaling::Rows)) {
            of_x
        } else {
            let rows = comptime!(STRIPE.div_ceil(self.columns_per_scale));
            let part = self.of_weights.stage(stage).part([rows, 1], (column / self.columns_per_scale / rows, step));
            of_x * part.load(Scope::Warpgroup).transpose()
        }
    }
}
