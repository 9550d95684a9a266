//! The two ends of the operands' pipeline.

use mosaic::dsl::Consumer;
use mosaic::dsl::mma::Multiplies;
use mosaic::prelude::*;

use super::config::{Cluster, Config, LINE_BYTES, STRIPE};
use super::scales::{CHUNK, ScaleRing};
use super::schedule::{Job, Schedule};
use crate::epilogue::ROWS;
use crate::split_k::REUSED;

/// The most columns of fp8 partial sums that fit beside the totals of the widest tile.
const PIECE: usize = 128;

/// The sum of what `multiply` adds for each of the next `steps` stages, with one MMA always in flight.
#[device]
pub(super) fn accumulate(
    consumer: &Consumer,
    steps: u32,
    #[comptime] columns: usize,
    multiply: &dyn Fn(Accumulator<f32>, Val<u32>) -> Accumulator<f32>,
) -> Tile<f32> {
    let mut sums = Accumulator::zeros(warpgroup::tile([ROWS, columns]));
    for step in 0..steps {
        sums = multiply(sums, consumer.wait());
        mma::wait(1);
        if step > 0 {
            consumer.release();
        }
    }
    let sums = sums.wait();
    if steps > 0 {
        consumer.release();
    }
    sums
}

#[derive(Clone, Copy)]
pub(super) struct MainLoop<A, B> {
    config: Config,
    x: Stages<A>,
    weights: Stages<B>,
    pub pipeline: Pipeline,
    /// A barrier at which nobody arrives, so that a wait for the phase before its first passes at once.
    divider: Barriers,
}

#[device]
impl<A: Storable + Multiplies<B, Sum = f32>, B: Storable> MainLoop<A, B> {
    pub const DEPTH: usize = LINE_BYTES / size_of::<A>();

    #[comptime]
    pub fn new(config: Config) -> Self {
        let (Config { tile: [rows, columns], stages, .. }, warps) = (config, 4 * config.consumers());
        let of_weights = if config.variant.is_k_major { [columns, Self::DEPTH] } else { [Self::DEPTH, columns] };
        let pipeline = match config.cluster {
            Cluster::Weights | Cluster::Rows => Pipeline::clustered(stages, Scope::Warp, warps),
            _ => Pipeline::new(stages, Scope::Warp, warps),
        };
        let (x, weights) = (Stages::new(stages, [rows, Self::DEPTH]), Stages::overlaid(stages, of_weights, REUSED));
        Self { config, x, weights, pipeline, divider: Barriers::new(1, 1) }
    }

    /// Zeros the rows that are never loaded. All of the block calls this.
    pub fn clear(self) {
        if self.config.loaded < self.config.tile[0] {
            for stage in 0..val(self.config.stages) {
                self.x.stage(stage).store(Tile::zeros([self.config.tile[0], Self::DEPTH]));
            }
            block::sync();
        }
    }

    /// The producer. A tile that hangs over its group's end gets the next group's rows there, whose sums are not stored.
    pub fn produce(self, schedule: Schedule<'_>, x: &Tensor<A, 2, Aligned>, weights: [&Tensor<B, 3, Aligned>; 2]) {
        let (producer, config) = (self.pipeline.producer(), self.config);
        for round in 0..schedule.rounds() {
            let Job { group, row, column, steps: [first, end], .. } = schedule.job(round);
            for step in first..end {
                let (slot, k) = (producer.acquire(), step as usize * Self::DEPTH);
                for index in 0..config.variant.weights() {
                    let whole = self.weights.stage(slot.stage());
                    let (part, origin) = comptime!(match config.variant.is_k_major {
                        true => (whole.part([config.span(), Self::DEPTH], (index, 0)), (masked(group), column, k)),
                        false => (whole.part([Self::DEPTH, config.span()], (0, index)), (masked(group), k, column)),
                    });
                    if comptime!(config.cluster == Cluster::Weights) {
                        tma::multicast(Scope::Warp, Axis::X, part, weights[index], origin, slot.barrier());
                    } else {
                        tma::load(Scope::Warp, part, weights[index], origin, slot.barrier());
                    }
                }
                if comptime!(config.cluster == Cluster::Rows) {
                    slot.multicast(Axis::X, self.x, x, (row, k));
                } else {
                    let part = self.x.stage(slot.stage()).part([config.loaded, Self::DEPTH], (0, 0));
                    tma::load(Scope::Warp, part, x, (row, k), slot.barrier());
                }
                slot.commit();
            }
        }
    }

    fn own_rows(self, stage: u32) -> SharedTile<A> {
        self.x.stage(stage).part([ROWS, Self::DEPTH], (warpgroup::index(), 0))
    }

    /// A consumer's sums for the next `steps` stages of 16-bit operands, in stripes.
    pub fn multiply(self, consumer: &Consumer, steps: u32) -> Vec<Tile<f32>> {
        let columns = self.config.tile[1];
        let sums = accumulate(consumer, steps, columns, &|sums, stage| {
            let (x, weights) = (self.own_rows(stage), self.weights.stage(stage));
            if self.config.variant.is_k_major { sums.mma(x, weights.transposed()) } else { sums.mma(x, weights) }
        });
        comptime!((0..columns).step_by(STRIPE).map(|at| sums.slice([ROWS, STRIPE], [0, at])).collect())
    }

    /// The same for fp8. The tensor cores add up one block of K, and the threads then scale those partial sums and add them to
    /// the totals, with all 24 bits.
    pub fn multiply_scaled(self, [consumer, of_scales]: [&Consumer; 2], ring: ScaleRing, steps: u32) -> Vec<Tile<f32>> {
        let columns = self.config.tile[1];
        let piece = comptime!(if columns.is_multiple_of(PIECE) { PIECE } else { columns });
        let totals =
            Vec::from_iter((0..columns / STRIPE).map(|_| Var::new(Tile::zeros(warpgroup::tile([ROWS, STRIPE])))));
        for chunk in (0..steps).step_by(CHUNK) {
            let scales = of_scales.wait();
            for step in 0..(steps - chunk).min(CHUNK as u32) {
                let stage = consumer.wait();
                for start in (0..columns).step_by(piece) {
                    if start > 0 {
                        // With no loop before them, ptxas would start these MMAs while the last sums are still in their registers, and spill.
                        self.divider.at(0).wait(true);
                    }
                    let weights = self.weights.stage(stage).part([piece, Self::DEPTH], (start / piece, 0));
                    let partial = Accumulator::zeros(warpgroup::tile([ROWS, piece]));
                    let partial = partial.mma(self.own_rows(stage), weights.transposed());
                    let stripes = comptime!((start..start + piece).step_by(STRIPE));
                    let factors = Vec::from_iter(stripes.map(|at| (at, ring.factors(scales, step, at))));
                    let partial = partial.wait();
                    if start + piece == columns {
                        consumer.release();
                    }
                    for (at, factors) in factors {
                        let (total, sums) = (&totals[at / STRIPE], partial.slice([ROWS, STRIPE], [0, at - start]));
                        total.set(sums.mul_add(factors, total.get()));
                    }
                }
            }
            of_scales.release();
        }
        comptime!(totals.iter().map(Var::get).collect())
    }
}
