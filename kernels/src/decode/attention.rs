//! Attention for one new token of each sequence. Warps share out the keys, and a second kernel merges their results.

use std::f32::consts::LOG2_E;

use mosaic::Features;
use mosaic::prelude::*;
use mosaic::runtime::{AsView, AsViewMut, View};

use crate::check::{Check, absent};
use crate::{Half, Library, Result};

/// The queries that a warp takes: the rows of one tensor-core product.
const QUERIES: usize = 16;
/// The elements of the keys of one step, and so of its values.
const STEP_ELEMENTS: usize = 8192;

/// The choices of [`Library::decode_attention`].
#[derive(Clone, Copy, Debug, Default)]
pub struct DecodeOptions<'a> {
    lengths: Option<View<'a, i32>>,
    scale: Option<f32>,
}

impl<'a> DecodeOptions<'a> {
    /// Every sequence uses all its keys, and scores are divided by the square root of head_dim.
    pub fn new() -> Self {
        Self::default()
    }

    /// How many of its first keys each sequence uses. The default is all. What lies after them is never read, and a
    /// length that is negative or too long is a failed check, which the stream reports.
    pub fn lengths(self, lengths: View<'a, i32>) -> Self {
        Self { lengths: Some(lengths), ..self }
    }

    /// The factor of the scores. The default is one over the square root of head_dim.
    pub fn scale(self, scale: f32) -> Self {
        Self { scale: Some(scale), ..self }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Config {
    head_dim: usize,
    /// The keys of one step.
    keys: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Merging {
    /// The parts and the columns that a warp reads at a time.
    tile: [usize; 2],
    warps: usize,
}

/// Its axes are the sequence, the head, the position and head_dim.
type Cache<T> = Tensor<T, 4, Aligned>;

/// One warp goes through one part of the keys of one head, for up to 16 of the queries that share them. It leaves their
/// weighted sums of values in `sums`, whose axes are the head, the part, the query and head_dim. `totals` gets the
/// greatest score and the sum of the weights, in place of head_dim.
#[kernel(threads = warp::SIZE)]
fn decode_attention<T: Half>(
    #[comptime] config: Config,
    q: &Tensor<T, 3>,
    [k, v]: [&Cache<T>; 2],
    lengths: &Tensor<i32, 1>,
    scale: f32,
    [heads, parts]: [u32; 2],
    [sums, totals]: [&mut Tensor<f32, 4, UnitStride>; 2],
) {
    let Config { head_dim, keys } = config;
    let [wide, square, column] = [head_dim, keys, 1].map(|columns| warp::tile([QUERIES, columns]));
    // The divisors are never zero, and `max` shows the compiler that.
    let ([pair, part, band], heads) = (block::index_xyz().map(|index| index as u32), heads.max(1));
    let (sequence, head) = (pair / heads, pair % heads);
    grid::wait_for_previous();
    grid::start_next();
    let capacity = k.dim(2) as i32;
    let length = lengths.load_tile_or(warp::tile([1, 1]), sequence, capacity).to_scalar().max(0).min(capacity);
    let steps = (length as u32).div_ceil(keys as u32);
    let share = steps.div_ceil(parts.max(1));
    let (first, end) = (part * share, steps.min((part + 1) * share));
    // The last step ends at the last key, so only the first can hang over, and there TMA gives zeros.
    let start_of = |step: Val<u32>| length - ((steps - step) * keys as u32) as i32;

    let (k_tile, v_tile) = (SharedTile::new([keys, head_dim]), SharedTile::new([keys, head_dim]));
    let (k_landed, v_landed) = (Barrier::new(1), Barrier::new(1));
    let fetch = |tile: SharedTile<T>, from: &Cache<T>, landed: Barrier, step: Val<u32>| {
        if step < end {
            warp::sync();
            tma::load(Scope::Warp, tile, from, (masked(sequence), masked(head), start_of(step), 0), landed);
            landed.arrive();
        }
    };
    fetch(k_tile, k, k_landed, first);
    fetch(v_tile, v, v_landed, first);
    let (queries, first_query) = (SharedTile::new([QUERIES, head_dim]), band as usize * QUERIES);
    queries.store(q.load_tile(wide, (masked(sequence), head as usize * sums.dim(2) + first_query, 0)));
    warp::sync();

    let mut max = Tile::full(column, f32::MIN);
    let (mut total, mut mixed) = (Tile::<f32>::zeros(column), Tile::<f32>::zeros(wide));
    for step in first..end {
        let parity = (step - first) % 2 == 1;
        k_landed.wait(parity);
        let scores = Accumulator::zeros(square).mma(queries, k_tile.transposed()).wait();
        fetch(k_tile, k, k_landed, step + 1);
        let is_key = Tile::<i32>::iota(square, 1) >= -start_of(step);
        let scores = is_key.select(scores * (scale * LOG2_E), f32::NEG_INFINITY);
        let raised = max.max(scores.row_max());
        let (weights, decay) = ((scores - raised).exp2_approx(), (max - raised).exp2_approx());
        (max, total) = (raised, total.mul_add(decay, weights.row_sum()));
        v_landed.wait(parity);
        mixed = Accumulator::new(mixed * decay).mma(weights as T, v_tile).wait();
        fetch(v_tile, v, v_landed, step + 1);
    }
    sums.store_tile((masked(pair), masked(part), first_query, 0), mixed);
    totals.store_tile((masked(pair), masked(part), first_query, 0), max);
    totals.store_tile((masked(pair), masked(part), first_query, 1), total);
}

/// A block for each query. The axes of `sums` and `totals` are now the head, the query, the part and the rest.
#[kernel(threads = merging.warps * warp::SIZE, resident = 2)]
fn merge_decoded<T: Float>(
    #[comptime] merging: Merging,
    [sums, totals]: [&Tensor<f32, 4, UnitStride>; 2],
    (lengths, capacity): (&Tensor<i32, 1>, i32),
    out: &mut Tensor<T, 3>,
) {
    let [parts, width] = merging.tile;
    let (index, column) = (block::index() as u32, warp::tile([parts, 1]));
    let [group, queries] = [sums.dim(1), out.dim(1)].map(|count| (count as u32).max(1));
    let (pair, query, sequence) = (index / group, index % group, index / queries);
    let (shape, offset) = (warp::tile([parts, width]), warp::index() * width);

    grid::wait_for_previous();
    grid::start_next();
    let (mut max, mut total) = (Tile::full(warp::tile([1, 1]), f32::MIN), Tile::<f32>::zeros(warp::tile([1, 1])));
    let mut mixed = Tile::<f32>::zeros(warp::tile([1, width]));
    for part in (0..sums.dim(2)).step_by(parts) {
        let [maxima, weights] = [0, 1].map(|at| totals.load_tile(column, (masked(pair), masked(query), part, at)));
        let raised = max.max(maxima.reduce(Reduction::Max, 0));
        let (factors, decay) = ((maxima - raised).exp2_approx(), (max - raised).exp2_approx());
        let values = sums.load_tile(shape, (masked(pair), masked(query), part, offset));
        (max, total) = (raised, total.mul_add(decay, (weights * factors).reduce(Reduction::Add, 0)));
        mixed = mixed.mul_add(decay, (values * factors).reduce(Reduction::Add, 0));
    }
    out.store_tile(
        (masked(sequence), index % queries, offset),
        (mixed * (total == 0.0).select(0.0, total.recip_approx())) as T,
    );

    let length = lengths.load_tile(warp::tile([1, 1]), sequence).to_scalar();
    assert!(
        0 <= length && length <= capacity,
        "sequence {} has the length {} in a cache of {}",
        sequence,
        length,
        capacity
    );
}

impl Library {
    /// Writes `softmax(scale * q · kᵀ) · v` to `out`, for one query of each head of each sequence.
    ///
    /// The axes of `q` and `out` are the sequence, the head and head_dim, which is 64, 128 or 256. Those of `k`
    /// and `v` are the sequence, the head, the position and head_dim, with any strides that are multiples of 16
    /// bytes. They may have fewer heads than `q`, each of which then serves a group of adjacent queries. A sequence
    /// with no keys gets zeros.
    pub fn decode_attention<T: Half>(
        &self,
        stream: &Stream,
        q: &impl AsView<T, 3>,
        k: &impl AsView<T, 4>,
        v: &impl AsView<T, 4>,
        options: DecodeOptions<'_>,
        out: &mut impl AsViewMut<T, 3>,
    ) -> Result<()> {
        let (check, q, k, v) = (Check("decode_attention"), q.as_view(), k.as_view(), v.as_view());
        let (out, [sequences, queries, head_dim], [_, heads, capacity, _]) = (out.as_view_mut(), q.shape(), k.shape());
        if ![64, 128, 256].contains(&head_dim) {
            return Err(check.bad_shape("q", &q.shape(), "a head_dim of 64, 128 or 256"));
        }
        check.shape("k", k.shape(), [sequences, heads, capacity, head_dim])?;
        if !queries.is_multiple_of(heads) {
            return Err(check.bad_shape("k", &k.shape(), format_args!("a number of heads that divides {queries}")));
        }
        if capacity > 1 << 30 {
            return Err(check.bad_shape("k", &k.shape(), "at most 2^30 positions"));
        }
        check.shape("v", v.shape(), k.shape())?;
        check.shape("out", out.shape(), q.shape())?;
        check.copyable("k", &k)?;
        check.copyable("v", &v)?;
        options.lengths.map_or(Ok(()), |lengths| check.shape("lengths", lengths.shape(), [sequences]))?;
        let (lengths, scale) =
            (options.lengths.map_or_else(absent, Ok)?, options.scale.unwrap_or((head_dim as f32).sqrt().recip()));
        if !scale.is_finite() {
            return Err(check.bad_value("scale", format_args!("is {scale}, and must be finite")));
        }

        let (config, pairs, group) =
            (Config { head_dim, keys: STEP_ELEMENTS / head_dim }, sequences * heads, queries / heads.max(1));
        let bands = group.div_ceil(QUERIES);
        let parts = self.parts_of_cache(config, pairs * bands, capacity);
        let at_a_time = parts.next_power_of_two().min(32);
        let warps = (at_a_time * head_dim / 1024).clamp(1, 8);
        let attend = self.kernel(decode_attention::<T>, config)?;
        let merge = self.kernel(merge_decoded::<T>, Merging { tile: [at_a_time, head_dim / warps], warps })?;

        let mut scratch = stream.scratch::<f32, 4>([pairs, parts, group, head_dim + 8])?;
        let (mut sums, mut totals) = scratch.view_mut().split_at(3, head_dim)?;
        let (counts, results) = ([heads as u32, parts as u32], [&mut sums, &mut totals]);
        attend.launch(
            stream,
            self.early(Grid::new([pairs, parts, bands], warp::SIZE)),
            (q, [k, v], lengths, scale, counts, results),
        )?;
        let results = [sums.as_view().permute([0, 2, 1, 3])?, totals.as_view().permute([0, 2, 1, 3])?];
        let grid = self.early(Grid::new(sequences * queries, warps * warp::SIZE));
        Ok(merge.launch(stream, grid, (results, (lengths, capacity as i32), out))?)
    }

    /// How many warps share the keys of each of `heads`.
    fn parts_of_cache(&self, Config { head_dim, keys }: Config, heads: usize, capacity: usize) -> usize {
        // The driver keeps 1 KiB of a block's shared memory, and its tiles are aligned to as much.
        let shared_bytes = 2 * (2 * STEP_ELEMENTS + QUERIES * head_dim) + 2048;
        let (multiprocessors, heads) = (self.multiprocessors(), heads.max(1));
        let room = multiprocessors * ((Features::of(self.engine().arch()).shared_bytes() + 1024) / shared_bytes);
        // A last wave of few warps could not keep the memory busy.
        let fills = |parts: &usize| 5 * (parts * heads) >= 4 * (parts * heads).next_multiple_of(room) && *parts > 0;
        let parts = (1..=4).map(|waves| waves * room / heads).find(fills).unwrap_or(1);
        // More parts take longer to merge.
        parts.min((2 * multiprocessors / heads).max(64)).min(capacity / (2 * keys)).max(1)
    }
}
