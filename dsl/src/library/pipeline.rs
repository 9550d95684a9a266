use crate::cluster::{self, Axis};
use crate::{Barrier, Barriers, Layout, Origin, Scope, SharedTile, Stages, Storable, Tensor, Val, Var, ir, tma};

/// A ring of stages that a producer fills and consumers empty. It has the barriers, and any number of [`Stages`] of the
/// same count have the data.
///
/// Make it before the roles part. Each role then takes its end, outside its loops.
#[derive(Clone, Copy, Debug)]
pub struct Pipeline {
    stages: usize,
    producer: Scope,
    is_clustered: bool,
    full: Barriers,
    empty: Barriers,
}

impl Pipeline {
    /// A ring that one `producer` fills, and whose every stage `consumer_warps` warps release.
    #[track_caller]
    pub fn new(stages: usize, producer: Scope, consumer_warps: usize) -> Self {
        let (full, empty) = (Barriers::new(stages, producer.warps()), Barriers::new(stages, consumer_warps));
        Self { stages, producer, is_clustered: false, full, empty }
    }

    /// The same, but a stage is free only when that many warps have released it in every block of the cluster, as
    /// [`Slot::multicast`] needs. All those blocks must pass the same number of stages through it.
    #[track_caller]
    pub fn clustered(stages: usize, producer: Scope, consumer_warps: usize) -> Self {
        let blocks = cluster::size();
        Self { is_clustered: blocks > 1, ..Self::new(stages, producer, consumer_warps.saturating_mul(blocks)) }
    }

    /// The end that fills stages, from the first.
    #[track_caller]
    pub fn producer(self) -> Producer {
        // On the first lap every stage is free, and a wait for this parity passes at once.
        Producer { pipeline: self, next: Cursor::new(self.stages, true) }
    }

    /// The end that empties stages, from the first.
    #[track_caller]
    pub fn consumer(self) -> Consumer {
        Consumer { pipeline: self, next: Cursor::new(self.stages, false), oldest: Cursor::new(self.stages, false) }
    }
}

/// A place in the ring, and the parity of the lap.
#[derive(Debug)]
struct Cursor {
    last: u32,
    stage: Var<Val<u32>>,
    parity: Var<Val<bool>>,
}

impl Cursor {
    #[track_caller]
    fn new(stages: usize, parity: bool) -> Self {
        Self { last: stages.saturating_sub(1) as u32, stage: Var::new(0), parity: Var::new(parity) }
    }

    /// Gives the place and the parity, and moves on.
    #[track_caller]
    fn advance(&self) -> (Val<u32>, Val<bool>) {
        let (stage, parity) = (self.stage.get(), self.parity.get());
        let wraps = stage.eq(self.last);
        self.stage.set(wraps.select(0, stage + 1));
        self.parity.set(parity ^ wraps);
        (stage, parity)
    }
}

/// The end of a [`Pipeline`] that fills stages.
#[derive(Debug)]
pub struct Producer {
    pipeline: Pipeline,
    next: Cursor,
}

impl Producer {
    /// Waits until the next stage is free.
    #[track_caller]
    pub fn acquire(&self) -> Slot {
        let (stage, parity) = self.next.advance();
        self.pipeline.empty.at(stage).wait(parity);
        Slot { pipeline: self.pipeline, stage }
    }
}

/// A stage that is being filled.
#[derive(Debug)]
#[must_use = "the consumers wait for this stage until it is committed"]
pub struct Slot {
    pipeline: Pipeline,
    stage: Val<u32>,
}

impl Slot {
    /// Its index, for [`Stages::stage`].
    pub fn stage(&self) -> Val<u32> {
        self.stage
    }

    /// The barrier that its consumers wait at, for [`tma::load`].
    #[track_caller]
    pub fn barrier(&self) -> Barrier {
        self.pipeline.full.at(self.stage)
    }

    #[track_caller]
    fn tile<T: Storable>(&self, tiles: Stages<T>) -> SharedTile<T> {
        let (stages, count) = (self.pipeline.stages, tiles.count());
        if count != stages {
            ir::error(format!("the pipeline has {stages} stages, and these tiles have {count}"));
        }
        tiles.stage(self.stage)
    }

    /// Starts a [`tma::load`] into this stage of `tiles`.
    #[track_caller]
    pub fn load<T: Storable, const N: usize, L: Layout>(
        &self,
        tiles: Stages<T>,
        from: &Tensor<T, N, L>,
        origin: impl Origin<N>,
    ) {
        tma::load(self.pipeline.producer, self.tile(tiles), from, origin, self.barrier());
    }

    /// Starts a [`tma::multicast`] into this stage of `tiles`. With no cluster it is a load.
    #[track_caller]
    pub fn multicast<T: Storable, const N: usize, L: Layout>(
        &self,
        axis: Axis,
        tiles: Stages<T>,
        from: &Tensor<T, N, L>,
        origin: impl Origin<N>,
    ) {
        if cluster::size() > 1 && !self.pipeline.is_clustered {
            ir::error("a multicast would overwrite a stage that another block still reads; use `Pipeline::clustered`");
        }
        tma::multicast(self.pipeline.producer, axis, self.tile(tiles), from, origin, self.barrier());
    }

    /// Hands it to the consumers, who get it once its loads have landed.
    #[track_caller]
    pub fn commit(self) {
        self.barrier().arrive();
    }
}

/// The end of a [`Pipeline`] that empties stages. It may hold several at a time.
#[derive(Debug)]
pub struct Consumer {
    pipeline: Pipeline,
    next: Cursor,
    oldest: Cursor,
}

impl Consumer {
    /// Waits until the next stage is full, and gives its index.
    #[track_caller]
    pub fn wait(&self) -> Val<u32> {
        let (stage, parity) = self.next.advance();
        self.pipeline.full.at(stage).wait(parity);
        stage
    }

    /// Gives back the oldest stage that it holds. No product may still be reading it.
    #[track_caller]
    pub fn release(&self) {
        let barrier = self.pipeline.empty.at(self.oldest.advance().0);
        if self.pipeline.is_clustered { barrier.arrive_in_cluster() } else { barrier.arrive() }
    }
}
