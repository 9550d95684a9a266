//! The two ends of attention's pipelines: the producers' loads, and a consumer's loop over the keys.

use mosaic::dsl::{Consumer, Producer};
use mosaic::prelude::*;

use super::config::Config;
use super::schedule::{Job, Schedule};
use crate::Half;
use crate::attention::rule::Side;
use crate::attention::scores::Corner;
use crate::attention::sequence::{Heads, Rows};
use crate::attention::softmax::{Running, Softmax};
use crate::epilogue::ROWS;

/// A ring of tiles, with its barriers.
#[derive(Clone, Copy)]
struct Ring<T> {
    tiles: Stages<T>,
    pipeline: Pipeline,
}

impl<T: Half> Ring<T> {
    #[track_caller]
    fn new(stages: usize, sizes: [usize; 2], consumers: usize) -> Self {
        Self { tiles: Stages::new(stages, sizes), pipeline: Pipeline::new(stages, Scope::Warp, 4 * consumers) }
    }
}

/// What the producers and the consumers share.
#[derive(Clone, Copy)]
pub(super) struct Rings<T> {
    config: Config,
    queries: Ring<T>,
    keys: Ring<T>,
    values: Ring<T>,
}

#[device]
impl<T: Half> Rings<T> {
    #[comptime]
    pub fn new(config: Config) -> Self {
        let Config { head_dims, consumers, .. } = config;
        let queries = Ring::new(config.query_stages, [config.queries(), head_dims[0]], consumers);
        let [keys, values] = head_dims.map(|head_dim| Ring::new(config.stages, [config.keys, head_dim], consumers));
        Self { config, queries, keys, values }
    }

    /// The producers: a warp each for K, V and Q. The consumers start the job after their last one too.
    pub fn produce(self, schedule: Schedule<'_>, q: &Heads<T>, k: &Heads<T>, v: &Heads<T>) {
        let Self { config, queries, keys, values } = self;
        let stream = |producer: &Producer, ring: Ring<T>, from: &Heads<T>, job: Job| {
            let head = job.rows.head / schedule.sizes.group.max(1);
            for step in 0..job.steps {
                let (row, slot) = (schedule.step(job, step).0, producer.acquire());
                slot.load(ring.tiles, from, schedule.rule.origin(Side::Keys, Rows { head, row, ..job.rows }, 0));
                slot.commit();
            }
        };
        if warp::index() == 4 * config.consumers {
            let producer = keys.pipeline.producer();
            for round in 0..schedule.rounds() + 1 {
                stream(&producer, keys, k, schedule.job(round));
            }
        } else if warp::index() == 4 * config.consumers + 1 {
            let producer = values.pipeline.producer();
            for round in 0..schedule.rounds() {
                stream(&producer, values, v, schedule.job(round));
            }
        } else if warp::index() == 4 * config.consumers + 2 {
            let producer = queries.pipeline.producer();
            for round in 0..schedule.rounds() + 1 {
                let (job, slot) = (schedule.job(round), producer.acquire());
                slot.load(queries.tiles, q, schedule.rule.origin(Side::Queries, job.rows, 0));
                slot.commit();
            }
        }
    }
}

/// This warpgroup's queries.
pub(super) fn own_rows(job: Job) -> Rows {
    Rows { row: job.rows.row + (warpgroup::index() * ROWS).cast::<i32>(), ..job.rows }
}

/// A consumer's main loop, as in FlashAttention-3.
///
/// In each step it starts two MMAs: the scores of the next keys, and the mix of the last values. It finds the greatest
/// scores while the second runs, and the weights while those of the other warpgroups do. The mix has then given up the last
/// weights' registers, so the new ones are rounded between the exponentials. The steps go on from one job to the next with no pause.
pub(super) struct MainLoop<'a, T> {
    rings: Rings<T>,
    schedule: Schedule<'a>,
    scale: Val<f32>,
    queries: Consumer,
    keys: Consumer,
    values: Consumer,
}

#[device]
impl<'a, T: Half> MainLoop<'a, T> {
    pub fn new(rings: Rings<T>, schedule: Schedule<'a>) -> Self {
        let [queries, keys, values] = [rings.queries, rings.keys, rings.values].map(|ring| ring.pipeline.consumer());
        Self { rings, schedule, scale: schedule.rule.factor(), queries, keys, values }
    }

    /// Runs all the block's jobs. `epilogue` gets the round and this warpgroup's rows of each, with its weighted sums of values and its softmax.
    pub fn run(&self, epilogue: &mut dyn FnMut((Val<u32>, Rows), Tile<f32>, Softmax)) {
        let (config, schedule) = (self.rings.config, self.schedule);
        if warpgroup::index() == config.consumers - 1 {
            self.pass_turn();
        }
        let (mut job, mut own) = (schedule.job(0), self.queries.wait());
        let (at, is_mixed) = self.corner(job, val(0));
        let scores = self.score(own, self.keys.wait());
        self.pass_turn();
        let scores = scores.wait();
        self.keys.release();
        let scores = self.mask(scores, at, is_mixed);
        let (first, weights) = Running::start(scores, self.scale, config.defers_totals()).weigh(scores, self.scale);
        let (mut softmax, mut weights) = (first, schedule.rule.thin(weights, at).cast::<T>());

        for round in 0..schedule.rounds() {
            let mut sums = Tile::zeros(warpgroup::tile([ROWS, config.head_dims[1]]));
            let mut theirs = self.keys.wait();
            for step in 1..job.steps {
                let (at, is_mixed) = self.corner(job, step);
                let (scores, mixed) = self.multiply(own, theirs, sums, weights);
                let scores = self.mask(scores, at, is_mixed);
                let (raised, decay) = softmax.raise(scores, self.scale);
                // ptxas would move the wait for the MMA above the maxima, but it cannot move it across this loop.
                theirs = self.keys.wait();
                sums = self.finish_mix(mixed).rescale(decay);
                let (extended, next) = raised.weigh(scores, self.scale);
                (softmax, weights) = (extended, schedule.rule.thin(next, at).cast());
            }
            self.queries.release();

            // This job's last mix runs beside the next one's first scores.
            let (done, ended) = (job, softmax.end());
            (job, own) = (schedule.job(round + 1), self.queries.wait());
            let (at, is_mixed) = self.corner(job, val(0));
            let (scores, mixed) = self.multiply(own, theirs, sums, weights);
            let scores = self.mask(scores, at, is_mixed);
            let (first, next) = Running::start(scores, self.scale, config.defers_totals()).weigh(scores, self.scale);
            let mixed = self.finish_mix(mixed);
            (softmax, weights) = (first, schedule.rule.thin(next, at).cast());
            epilogue((round, own_rows(done)), mixed, ended);
        }
        if warpgroup::index() == 0 {
            self.wait_for_turn();
        }
    }

    /// Starts `Q · Kᵀ` on these stages of the queries and the keys.
    fn score(&self, own: u32, theirs: u32) -> Accumulator<f32> {
        let Rings { config, queries, keys, .. } = self.rings;
        let own = queries.tiles.stage(own).part([ROWS, config.head_dims[0]], (warpgroup::index(), 0));
        let theirs = keys.tiles.stage(theirs);
        self.wait_for_turn();
        Accumulator::zeros(warpgroup::tile([ROWS, config.keys])).mma(own, theirs.transposed())
    }

    /// Gives those scores, while `sums + weights · V` still runs.
    fn multiply(&self, own: u32, theirs: u32, sums: Tile<f32>, weights: Tile<T>) -> (Tile<f32>, Accumulator<f32>) {
        let scores = self.score(own, theirs);
        let mixed = Accumulator::new(sums).mma(weights, self.rings.values.tiles.stage(self.values.wait()));
        self.pass_turn();
        let scores = scores.wait_leaving(1);
        self.keys.release();
        (scores, mixed)
    }

    fn finish_mix(&self, mixed: Accumulator<f32>) -> Tile<f32> {
        let mixed = mixed.wait();
        self.values.release();
        mixed
    }

    /// This warpgroup's scores of a step, and whether the pattern may hide some.
    fn corner(&self, job: Job, step: i32) -> (Corner, bool) {
        let (column, is_mixed) = self.schedule.step(job, step);
        (own_rows(job).at(column), is_mixed)
    }

    /// The scores of these products, with minus infinity for the keys that a query does not see.
    fn mask(&self, products: Tile<f32>, at: Corner, is_mixed: bool) -> Tile<f32> {
        self.schedule.rule.conceal(self.schedule.rule.logits::<T>(products, at).0, at, is_mixed)
    }

    /// The ping-pong of the warpgroups at the tensor cores.
    fn wait_for_turn(&self) {
        if self.rings.config.takes_turns {
            NamedBarrier::new(warpgroup::index(), 8).sync();
        }
    }

    fn pass_turn(&self) {
        if self.rings.config.takes_turns {
            NamedBarrier::new((warpgroup::index() + 1) % self.rings.config.consumers, 8).arrive();
        }
    }
}
