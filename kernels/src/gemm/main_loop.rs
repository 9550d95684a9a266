//! The two ends of a GEMM's pipeline: the producer's loads, and a consumer's loop along K.

use std::any::Any;

use mosaic::DType;
use mosaic::dsl::mma::Multiplies;
use mosaic::dsl::{Consumer, Slot};
use mosaic::prelude::*;

use super::config::{Arithmetic, Config, LINE_BYTES, Rounds};
use super::schedule::Schedule;

/// A batch of matrices. If there is only one, every product uses that.
pub(super) type Matrices<T> = Tensor<T, 3, Aligned>;

/// The numbers of the shared memory that the operands' stages lie in.
pub(super) const OVERLAYS: [usize; 2] = [1, 2];

/// The tensor cores add up products of fp8 with only about 14 bits, so they get a few stages at a time.
pub(super) fn is_promoted<T: Storable>() -> bool {
    [DType::F8E4M3, DType::F8E5M2].contains(&T::DTYPE)
}

/// The stages of A or of B. Each has one line's worth of K.
#[derive(Clone, Copy)]
struct OperandStages<T> {
    tiles: Stages<T>,
    /// Along M or N.
    length: usize,
    is_k_major: bool,
}

#[device]
impl<T: Storable> OperandStages<T> {
    const DEPTH: usize = LINE_BYTES / size_of::<T>();

    #[comptime]
    fn new(config: Config, side: usize, length: usize) -> Self {
        let is_k_major = config.is_k_major[side];
        let sizes = if is_k_major { [length, Self::DEPTH] } else { [Self::DEPTH, length] };
        Self { tiles: Stages::overlaid(config.stages, sizes, OVERLAYS[side]), length, is_k_major }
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
    fn load(
        self,
        slot: &Slot,
        #[comptime] axis: Option<Axis>,
        from: &Matrices<T>,
        (batch, start, step): (u32, usize, u32),
    ) {
        let (batch, k) = (batch.min(from.dim(0) as u32 - 1), step * Self::DEPTH as u32);
        let [row, column] = if self.is_k_major { [start, k as usize] } else { [k as usize, start] };
        match axis {
            Some(axis) => slot.multicast(axis, self.tiles, from, (masked(batch), row, column)),
            None => slot.load(self.tiles, from, (masked(batch), row, column)),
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
pub(super) struct MainLoop<A, B> {
    config: Config,
    a: OperandStages<A>,
    /// For each width, in the same memory.
    b: Vec<OperandStages<B>>,
    pub pipeline: Pipeline,
}

#[device]
impl<A: Storable + Multiplies<B, Sum: Number>, B: Storable> MainLoop<A, B> {
    #[comptime]
    pub fn new(config: Config) -> Self {
        let a = OperandStages::new(config, 0, config.tile[0]);
        let b = config.all_widths().map(|width| OperandStages::new(config, 1, width)).collect();
        let pipeline = if config.rounds == Rounds::Shared { Pipeline::new } else { Pipeline::clustered };
        Self { config, a, b, pipeline: pipeline(config.stages, Scope::Warp, 4 * config.consumers()) }
    }

    /// How many steps it takes through all of `a`.
    pub fn steps(&self, a: &Matrices<A>) -> u32 {
        a.dim(if self.a.is_k_major { 2 } else { 1 }).div_ceil(OperandStages::<A>::DEPTH) as u32
    }

    /// The producer: it loads both operands for each step of each of the block's tiles.
    /// If there are several of `b`, which are K-major, each fills an equal part of the tile.
    pub fn produce(&self, schedule: Schedule, a: &Matrices<A>, b: &[&Matrices<B>]) {
        let producer = self.pipeline.producer();
        let [down, across] = comptime!([Axis::X, Axis::Y].map(|axis| self.config.fixed_cluster().map(|_| axis)));
        for round in 0..schedule.rounds {
            let corner = schedule.corner(round);
            let (batch, first, end) = schedule.share(corner);
            grid::wait_for_previous();
            for step in first..end {
                let slot = producer.acquire();
                self.a.load(&slot, across, a, (batch, corner.row, step));
                if let [whole] = b {
                    let origin = (batch, corner.column, step);
                    with_width(&self.b, schedule.width, &mut |b: OperandStages<B>| b.load(&slot, down, whole, origin));
                } else {
                    self.b[0].load_parts(&slot, b, corner.column, step);
                }
                slot.commit();
            }
        }
    }

    /// The sum of the products of the next `steps` stages for this warpgroup's rows, with zeros past the tile's `width`.
    /// `meanwhile` runs beside each.
    pub fn consume(
        &self,
        consumer: &Consumer,
        (steps, width): (u32, usize),
        meanwhile: &mut dyn FnMut(Val<u32>),
    ) -> Tile<f32> {
        let (rows, widest) = (self.config.rows, self.config.tile[1]);
        let all = Var::new(Tile::zeros(warpgroup::tile([rows, widest])));
        with_width(&self.b, width, &mut |b: OperandStages<B>| {
            let sums = self.consume_with(b, consumer, steps, meanwhile);
            all.set(padded(sums, widest));
        });
        all.get()
    }

    fn consume_with(
        &self,
        b: OperandStages<B>,
        consumer: &Consumer,
        steps: u32,
        meanwhile: &mut dyn FnMut(Val<u32>),
    ) -> Tile<f32> {
        let shape = warpgroup::tile([self.config.rows, b.length]);
        let mut add_up = |first: u32, end: u32| {
            let mut sums = Accumulator::zeros(shape);
            for step in first..end {
                sums = self.multiply(sums, b, consumer.wait());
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
            match self.config.arithmetic {
                Arithmetic::Integer => Tile::<f32>::from_bits(sums.cast::<u32>()),
                Arithmetic::Full | Arithmetic::Tf32 => sums.cast::<f32>(),
            }
        };
        if comptime!(is_promoted::<A>()) {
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

    #[comptime]
    fn multiply(&self, sums: Accumulator<A::Sum>, b: OperandStages<B>, stage: Val<u32>) -> Accumulator<A::Sum> {
        let (left, right) = (self.a.share(stage, self.config.rows), b.tiles.stage(stage));
        let in_tf32 = || {
            let (sums, left, right): (Accumulator<f32>, SharedTile<f32>, SharedTile<f32>) = same((sums, left, right))?;
            same(sums.mma_tf32(left, right.transposed()))
        };
        let rounded = if self.config.arithmetic == Arithmetic::Tf32 { in_tf32() } else { None };
        rounded.unwrap_or_else(|| match self.config.is_k_major {
            [true, true] => sums.mma(left, right.transposed()),
            [true, false] => sums.mma(left, right),
            [false, true] => sums.mma(left.transposed(), right.transposed()),
            [false, false] => sums.mma(left.transposed(), right),
        })
    }
}

/// The value, if its type is `U`.
fn same<T: Any, U: Any + Copy>(value: T) -> Option<U> {
    (&value as &dyn Any).downcast_ref().copied()
}

/// Runs `body` on those of the stages that have this width, or else on the last.
#[device]
fn with_width<T: Storable>(all: &[OperandStages<T>], width: usize, body: &mut dyn FnMut(OperandStages<T>)) {
    if all.len() == 1 {
        body(all[0]);
    } else if width == all[0].length {
        body(all[0]);
    } else {
        with_width(&all[1..], width, body);
    }
}

fn padded(sums: Tile<f32>, width: usize) -> Tile<f32> {
    let [rows, own] = sums.shape().sizes();
    if own == width { sums } else { sums.concat(Tile::zeros(warpgroup::tile([rows, width - own])), 1) }
}
