//! The two ends of attention's pipelines: the producers' loads, and a consumer's loop over the keys.

use mosaic::dsl::{Consumer, Producer};
use mosaic::prelude::*;

use super::config::Config;
use super::schedule::{Job, Schedule};
use super::softmax::Softmax;
use crate::Half;
use crate::epilogue::ROWS;

/// Its axes are the batch, the head, the position and head_dim.
pub(super) type Heads<T> = Tensor<T, 4, Aligned>;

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
        let Config { head_dim, consumers, .. } = config;
        let queries = Ring::new(config.query_stages, [config.queries(), head_dim], consumers);
        let [keys, values] = [(); 2].map(|()| Ring::new(config.stages, [config.keys, head_dim], consumers));
        Self { config, queries, keys, values }
    }

    /// The producers: a warp each for K, V and Q. The consumers start the job after their last one too.
    pub fn produce(self, schedule: Schedule, q: &Heads<T>, k: &Heads<T>, v: &Heads<T>) {
        let Self { config, queries, keys, values } = self;
        let stream = |producer: &Producer, ring: Ring<T>, from: &Heads<T>, job: Job| {
            let head = job.head / (q.dim(1) as u32 / (k.dim(1) as u32).max(1)).max(1);
            for step in 0..job.steps {
                let slot = producer.acquire();
                slot.load(ring.tiles, from, (masked(job.batch), masked(head), step * config.keys as i32, 0));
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
                slot.load(queries.tiles, q, (masked(job.batch), masked(job.head), job.row, 0));
                slot.commit();
            }
        }
    }
}

/// This warpgroup's first query.
pub(super) fn first_row(job: Job) -> Val<i32> {
    job.row + (warpgroup::index() * ROWS).cast::<i32>()
}

/// A consumer's main loop, as in FlashAttention-3.
///
/// In each step it starts two MMAs: the scores of the next keys, and the mix of the last values. It computes the weights
/// while the second runs, and while those of the other warpgroups do. The steps go on from one job to the next with no pause.
pub(super) struct MainLoop<T> {
    rings: Rings<T>,
    schedule: Schedule,
    scale: Val<f32>,
    queries: Consumer,
    keys: Consumer,
    values: Consumer,
}

#[device]
impl<T: Half> MainLoop<T> {
    pub fn new(rings: Rings<T>, schedule: Schedule, scale: f32) -> Self {
        let [queries, keys, values] = [rings.queries, rings.keys, rings.values].map(|ring| ring.pipeline.consumer());
        Self { rings, schedule, scale, queries, keys, values }
    }

    /// Runs all the block's jobs. `epilogue` gets each, with its weighted sums of values and its softmax.
    pub fn run(&self, epilogue: &mut dyn FnMut(Job, Tile<f32>, Softmax)) {
        let (config, schedule) = (self.rings.config, self.schedule);
        if warpgroup::index() == config.consumers - 1 {
            self.pass_turn();
        }
        let (mut job, mut own) = (schedule.job(0), self.queries.wait());
        let scores = self.score(own, self.keys.wait());
        self.pass_turn();
        let scores = scores.wait();
        self.keys.release();
        let (first, weights) = Softmax::start(self.mask(scores, job, val(0)), self.scale);
        let (mut softmax, mut weights) = (first, weights.cast::<T>());

        for round in 0..schedule.rounds() {
            let mut sums = Tile::zeros(warpgroup::tile([ROWS, config.head_dim]));
            let mut theirs = self.keys.wait();
            for step in 1..job.steps {
                let (scores, mixed) = self.multiply(own, theirs, sums, weights);
                let (extended, next, decay) = softmax.extend(self.mask(scores, job, step), self.scale);
                // ptxas would move the wait for the MMA above the weights, but it cannot move it across this loop.
                theirs = self.keys.wait();
                let mixed = self.finish_mix(mixed);
                (softmax, weights) = (extended, next.cast());
                sums = mixed.rescale(decay);
            }
            self.queries.release();

            // This job's last mix runs beside the next one's first scores.
            let (done, ended) = (job, softmax);
            (job, own) = (schedule.job(round + 1), self.queries.wait());
            let (scores, mixed) = self.multiply(own, theirs, sums, weights);
            let (first, next) = Softmax::start(self.mask(scores, job, val(0)), self.scale);
            let mixed = self.finish_mix(mixed);
            (softmax, weights) = (first, next.cast());
            epilogue(done, mixed, ended);
        }
        if warpgroup::index() == 0 {
            self.wait_for_turn();
        }
    }

    /// Starts `Q · Kᵀ` on these stages of the queries and the keys.
    fn score(&self, own: u32, theirs: u32) -> Accumulator<f32> {
        let Rings { config, queries, keys, .. } = self.rings;
        let own = queries.tiles.stage(own).part([ROWS, config.head_dim], (warpgroup::index(), 0));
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

    /// Gives minus infinity to the keys that a query does not see.
    fn mask(&self, scores: Tile<f32>, job: Job, step: i32) -> Tile<f32> {
        let keys = self.rings.config.keys as i32;
        if step * keys + keys > self.schedule.seen_by(first_row(job)) {
            let seen = self.schedule.seen_by_each(warpgroup::tile([ROWS, 1]), first_row(job)) - step * keys;
            (Tile::<i32>::iota(scores.shape(), 1) < seen).select(scores, f32::NEG_INFINITY)
        } else {
            scores
        }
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
