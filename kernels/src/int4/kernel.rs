//! `x · weightsᵀ` for 4-bit weights, as its transpose: the weights are the first operand of the MMAs, which comes from
//! registers. So they are dequantised there, and the rows of `x` can be any multiple of 8.

use mosaic::dsl::Consumer;
use mosaic::prelude::*;

use super::PER_WORD;
use super::config::{CONSUMERS, Config, FEATURES, TileConfig};
use crate::Half;
use crate::epilogue::ROWS;
use crate::split_k::{PartialSums, REUSED, own_steps};

/// The slices whose scales a consumer fetches together.
const CHUNK: usize = 8;
/// The rows of the result that a consumer transposes at a time.
const STORED: usize = 32;
/// The rows of tiles of weights that are walked side by side.
const BAND: usize = 128;

/// The scales, the zero points if there are any, and the number of slices in a group.
type Groups<'a, T> = (&'a Tensor<T, 2>, &'a Tensor<u8, 2>, Val<u32>);

/// A consumer's scales and zero points. TMA cannot take their short and unaligned rows, so it loads them itself, a chunk
/// ahead, and passes them through shared memory to the threads that have their rows.
struct Scales<T: Half> {
    config: Config,
    ahead: (Var<Tile<T>>, Var<Tile<u8>>),
    current: (SharedTile<T>, SharedTile<T>),
}

#[device]
impl<T: Half> Scales<T> {
    #[comptime]
    fn new(config: Config) -> Self {
        let (shape, group) = (warpgroup::tile([ROWS, CHUNK]), warpgroup::index());
        let both = Stages::new(2 * CONSUMERS, [ROWS, CHUNK]);
        let ahead = (Var::new(Tile::zeros(shape)), Var::new(Tile::zeros(shape)));
        Self { config, ahead, current: (both.stage(group), both.stage(group + CONSUMERS)) }
    }

    /// One element of `tensor` for each slice of a chunk, and zeros outside.
    fn gather<U: Number>(&self, tensor: &Tensor<U, 2>, per_group: u32, row: usize, chunk: u32) -> Tile<U> {
        if !self.config.has_long_groups {
            let origin = (row, chunk as usize * CHUNK);
            return tensor.load_tile_or(warpgroup::tile([ROWS, CHUNK]), origin, U::lit(0.0)).with_layout("elements");
        }
        let rows = Tile::<u32>::iota(warpgroup::tile([ROWS, 1]), 0) + row as u32;
        let groups = (Tile::<u32>::iota(warpgroup::tile([1, CHUNK]), 1) + chunk * CHUNK as u32) / per_group.max(1);
        let inside =
            |indices: Tile<u32>, #[comptime] axis: usize| indices.only_where(indices < tensor.dim(axis) as u32);
        tensor.load_elements([inside(rows, 0), inside(groups, 1)]).with_layout("elements")
    }

    /// Starts to load a chunk for the tile at `feature`.
    fn fetch(&self, groups: Groups<'_, T>, feature: usize, chunk: u32) {
        let ((scales, zeros, per_group), row) = (groups, feature + warpgroup::index() * ROWS);
        self.ahead.0.set(self.gather(scales, per_group, row, chunk));
        if self.config.has_zeros {
            self.ahead.1.set(self.gather(zeros, per_group, row, chunk));
        }
    }

    /// Makes that chunk the current one.
    fn advance(&self) {
        warpgroup::sync();
        self.current.0.store(self.ahead.0.get());
        if self.config.has_zeros {
            self.current.1.store(self.ahead.1.get() as T);
        }
        warpgroup::sync();
    }

    /// The scales and the zero points of a slice in the current chunk, as columns.
    fn of(&self, slice: u32) -> (Tile<T>, Option<Tile<T>>) {
        let column = |all: SharedTile<T>| all.part([ROWS, 1], (0, slice)).load(Scope::Warpgroup);
        (column(self.current.0), comptime!(self.config.has_zeros.then(|| column(self.current.1))))
    }
}

/// The stages of `x` and of the packed weights.
#[derive(Clone, Copy)]
struct Ring<T> {
    config: Config,
    x: Stages<T>,
    words: Stages<u32>,
}

#[device]
impl<T: Half> Ring<T> {
    /// Starts the MMAs of the next stage, a piece at a time: each is dequantised while the one before it is multiplied.
    /// It releases the stage before. `meanwhile` runs just after the stage's proxy fence, which waits for all earlier loads.
    fn multiply(
        self,
        (consumer, scales): (&Consumer, &Scales<T>),
        (step, sums): (u32, Accumulator<f32>),
        meanwhile: &dyn Fn(),
    ) -> Accumulator<f32> {
        let Config { tile: TileConfig { tokens, depth, .. }, width, scales_sums, .. } = self.config;
        let (piece, span) = comptime!((width.min(self.config.tile.piece()), width.min(depth)));
        let stage = consumer.wait();
        let own = self.words.stage(stage).part([ROWS, depth / PER_WORD], (warpgroup::index(), 0));
        let (words, x) = (own.load(Scope::Warpgroup), self.x.stage(stage));
        meanwhile();
        // Adds the products of the slice from `start` on.
        let add_slice = |sums: Accumulator<f32>, #[comptime] start: usize| {
            let (scale, zero) = scales.of((step * depth as u32 + start as u32) / width as u32);
            let mut sums = sums;
            for k in (start..start + span).step_by(piece) {
                let packed = words.slice([ROWS, piece / PER_WORD], [0, k / PER_WORD]);
                let levels = comptime!(zero.map_or_else(|| packed.unpack_int4(), |zero| packed.unpack_int4_less(zero)));
                let weights = if scales_sums { levels } else { levels * scale };
                sums = sums.mma(weights, x.part([tokens, piece], (0, k / piece)).transposed());
                mma::wait(1);
                if k == 0 {
                    consumer.release();
                }
            }
            (sums, scale)
        };
        let starts = comptime!((0..depth).step_by(span));
        comptime!(if scales_sums {
            let slices =
                Vec::from_iter(starts.map(|at| add_slice(Accumulator::zeros(warpgroup::tile([ROWS, tokens])), at)));
            let add = |total, (own, scale): (Accumulator<f32>, Tile<T>)| own.wait().mul_add(scale.cast::<f32>(), total);
            Accumulator::new(slices.into_iter().fold(sums.wait(), add))
        } else {
            starts.fold(sums, |sums, start| add_slice(sums, start).0)
        })
    }
}

/// One warp loads, and each of two warpgroups has 64 output features of a tile.
#[kernel(threads = config.tile.threads(), cluster = (!config.tile.is_split).then_some(1), resident = config.tile.resident)]
pub(super) fn linear_int4<T: Half>(
    #[comptime] config: Config,
    (x, packed): (&Tensor<T, 2, Aligned>, &Tensor<u32, 2, Aligned>),
    groups: (&Tensor<T, 2>, &Tensor<u8, 2>, u32),
    bias_and_residual: (&Tensor<T, 1>, &Tensor<T, 2>),
    y: &mut Tensor<T, 2>,
) {
    let TileConfig { tokens, depth, stages, is_split, .. } = config.tile;
    let words = Stages::new(stages, [FEATURES, depth / PER_WORD]);
    let ring = Ring { config, x: Stages::overlaid(stages, [tokens, depth], REUSED), words };
    let pipeline = Pipeline::new(stages, Scope::Warp, 4 * CONSUMERS);
    let partial = comptime!(is_split.then(|| PartialSums::new(CONSUMERS, [tokens, ROWS])));

    let (first, end) = own_steps(x.dim(1).div_ceil(depth) as u32, is_split);
    let ([rows, columns], [_, across, down]) = (y.shape(), block::index_xyz());
    let tiles = || Scheduler::new([columns, rows], [FEATURES, tokens]).in_bands(BAND);
    let rounds = if is_split { val(1) } else { tiles().rounds() };
    let corner = |round: u32| if is_split { (across * FEATURES, down * tokens) } else { tiles().origin(round) };
    #[comptime]
    let mut store = |sums: Tile<f32>, token: usize, feature: usize| {
        let origin = (token, feature + warpgroup::index() * ROWS);
        y.store_tile(origin, config.finish.apply(sums, origin, bias_and_residual));
    };
    thread::rematerialize_addresses();
    grid::start_next();
    grid::wait_for_previous();

    if warpgroup::index() == CONSUMERS {
        if config.tile.is_wide() {
            warpgroup::set_registers(40);
        }
        if warp::index() == 4 * CONSUMERS {
            let producer = pipeline.producer();
            // An empty stage comes first, so that every step has one to release. ptxas serialises MMAs around a branch.
            producer.acquire().commit();
            for round in 0..rounds {
                let (feature, token) = corner(round);
                for step in first..end {
                    let slot = producer.acquire();
                    slot.load(ring.words, packed, (feature, step as usize * (depth / PER_WORD)));
                    slot.load(ring.x, x, (token, step as usize * depth));
                    slot.commit();
                }
            }
        }
    } else {
        if config.tile.is_wide() {
            warpgroup::set_registers(232);
        }
        let (consumer, scales) = (pipeline.consumer(), Scales::<T>::new(config));
        let per_chunk = (CHUNK * config.width / depth) as u32;
        scales.fetch(groups, corner(val(0)).0, first / per_chunk);
        consumer.wait();
        for round in 0..rounds {
            let ((feature, token), next_feature) = (corner(round), corner(round + 1).0);
            let mut sums = Accumulator::zeros(warpgroup::tile([ROWS, tokens]));
            for step in first..end {
                sums = ring.multiply((&consumer, &scales), (step, sums), &|| {
                    if (step == first) | (step % per_chunk == 0) {
                        scales.advance();
                        let next = step / per_chunk + 1;
                        let goes_on = next * per_chunk < end;
                        scales.fetch(groups, goes_on.select(feature, next_feature), goes_on.select(next, 0));
                    }
                });
            }
            let sums = sums.wait().transpose();
            if let Some(partial) = partial {
                partial.claim().store(sums);
            } else {
                for at in (0..tokens).step_by(STORED) {
                    store(sums.slice([comptime!(STORED.min(tokens - at)), ROWS], [at, 0]), token + at, feature);
                }
            }
        }
    }
    if let Some(partial) = partial {
        let (feature, token) = corner(val(0));
        partial.add_up(rows - token, &mut |sums, at| store(sums, token + at, feature));
    }
}
