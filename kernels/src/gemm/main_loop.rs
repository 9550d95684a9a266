//! The two ends of a GEMM's pipeline: the producer's loads, and a consumer's loop along K.

use mosaic::dsl::mma::Multiplies;
use mosaic::dsl::{Consumer, Slot};
use mosaic::prelude::*;

use super::config::{Config, LINE_BYTES};
use super::schedule::Schedule;

/// A batch of matrices. If there is only one, every product uses that.
pub(super) type Matrices<T> = Tensor<T, 3, Aligned>;

/// The stages of A or of B. Each has one line's worth of K.
#[derive(Clone, Copy)]
struct OperandStages<T> {
    tiles: Stages<T>,
    is_k_major: bool,
}

#[device]
impl<T: Storable> OperandStages<T> {
    const DEPTH: usize = LINE_BYTES / size_of::<T>();

    #[comptime]
    fn new(stages: usize, length: usize, is_k_major: bool) -> Self {
        let sizes = if is_k_major { [length, Self::DEPTH] } else { [Self::DEPTH, length] };
        Self { tiles: Stages::new(stages, sizes), is_k_major }
    }

    /// This warpgroup's part of a stage.
    fn share(self, stage: u32, #[comptime] rows: usize) -> SharedTile<T> {
        let (whole, group) = (self.tiles.stage(stage), warpgroup::index());
        if self.is_k_major {
            whole.part([rows, Self::DEPTH], (group, 0))
        } else {
            whole.part([Self::DEPTH, rows], (0, group))
        }
    }

    /// Starts to load from `start` along M or N, for all the blocks along `axis` of the cluster.
    fn load(self, slot: &Slot, axis: Axis, from: &Matrices<T>, (batch, start, step): (u32, usize, u32)) {
        let (batch, k) = (batch.min(from.dim(0) as u32 - 1), step * Self::DEPTH as u32);
        if self.is_k_major {
            slot.multicast(axis, self.tiles, from, (masked(batch), start, k));
        } else {
            slot.multicast(axis, self.tiles, from, (masked(batch), k, start));
        }
    }

    /// The same for B, as a part from each of several matrices. `start` counts the rows of them all.
    fn load_parts(self, slot: &Slot, from: &[&Matrices<T>], start: usize, step: u32) {
        let whole = self.tiles.stage(slot.stage());
        for (index, matrix) in from.iter().enumerate() {
            let part = whole.part([whole.sizes()[0] / from.len(), Self::DEPTH], (index, 0));
            let origin = (masked(0), start / from.len(), step * Self::DEPTH as u32);
            tma::multicast(Scope::Warp, Axis::X, part, matrix, origin, slot.barrier());
        }
    }
}

/// The operands' stages, and the barriers that pass them between the producer and the consumers.
#[derive(Clone, Copy)]
pub(super) struct MainLoop<A, B> {
    a: OperandStages<A>,
    b: OperandStages<B>,
    /// The shape of a consumer's accumulator.
    sums: [usize; 2],
    pub pipeline: Pipeline,
}

#[device]
impl<A: Storable + Multiplies<B, Sum = f32>, B: Storable> MainLoop<A, B> {
    #[comptime]
    pub fn new(config: Config) -> Self {
        let Config { tile: [rows, columns], stages, is_k_major, .. } = config;
        let (a, b) =
            (OperandStages::new(stages, rows, is_k_major[0]), OperandStages::new(stages, columns, is_k_major[1]));
        Self {
            a,
            b,
            sums: [config.rows, columns],
            pipeline: Pipeline::clustered(stages, Scope::Warp, 4 * config.consumers()),
        }
    }

    /// How many steps it takes through all of `a`.
    pub fn steps(self, a: &Matrices<A>) -> u32 {
        a.dim(if self.a.is_k_major { 2 } else { 1 }).div_ceil(OperandStages::<A>::DEPTH) as u32
    }

    /// The producer: it loads both operands for each step of each of the block's tiles.
    /// If there are several of `b`, which are K-major, each fills an equal part of the tile.
    pub fn produce(self, schedule: Schedule, a: &Matrices<A>, b: &[&Matrices<B>]) {
        let producer = self.pipeline.producer();
        for round in 0..schedule.rounds {
            let corner = schedule.corner(round);
            let (batch, first, end) = schedule.share(corner);
            grid::wait_for_previous();
            for step in first..end {
                let slot = producer.acquire();
                self.a.load(&slot, Axis::Y, a, (batch, corner.row, step));
                if let [whole] = b {
                    self.b.load(&slot, Axis::X, whole, (batch, corner.column, step));
                } else {
                    self.b.load_parts(&slot, b, corner.column, step);
                }
                slot.commit();
            }
        }
    }

    /// The sum of the products of the next `steps` stages for this warpgroup's rows. `meanwhile` runs beside each.
    pub fn consume(self, consumer: &Consumer, steps: u32, meanwhile: &mut dyn FnMut(Val<u32>)) -> Tile<f32> {
        let Self { a, b, sums: [rows, columns], .. } = self;
        let shape = warpgroup::tile([rows, columns]);
        let multiply = |sums: Accumulator<f32>| {
            let stage = consumer.wait();
            let (left, right) = (a.share(stage, rows), b.tiles.stage(stage));
            match (a.is_k_major, b.is_k_major) {
                (true, true) => sums.mma(left, right.transposed()),
                (true, false) => sums.mma(left, right),
                (false, true) => sums.mma(left.transposed(), right.transposed()),
                (false, false) => sums.mma(left.transposed(), right),
            }
        };
        let mut add_up = |first: u32, end: u32| {
            let mut sums = Accumulator::zeros(shape);
            for step in first..end {
                sums = multiply(sums);
                // This product runs on, and the one before it gives its stage back.
                mma::wait(1);
                if step > first {
                    consumer.release();
                }
                meanwhile(step);
            }
            let sums = sums.wait();
            if end > first {
                consumer.release();
            }
            sums
        };
        if size_of::<A>() == 1 {
            // The tensor cores add up 8-bit products with only about 14 bits, so they get a few stages at a time.
            const AT_A_TIME: u32 = 4;
            let mut sums = Tile::zeros(shape);
            for run in 0..steps.div_ceil(AT_A_TIME) {
                sums += add_up(run * AT_A_TIME, (run * AT_A_TIME + AT_A_TIME).min(steps));
            }
            sums
        } else {
            add_up(val(0), steps)
        }
    }
}
