//! The kernels of decoding. The first two go through one part of the keys of one head, for a band of the queries that share them.

use std::f32::consts::LOG2_E;

use mosaic::DType;
use mosaic::dsl::DynParams;
use mosaic::prelude::*;

use crate::attention::Element;
use crate::attention::pages::load_keys;
use crate::attention::rule::{Input, Rule, Variant};
use crate::attention::sequence::{Heads, Rows, Sequence};

pub(super) const PAGED_RESIDENT: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Config {
    pub head_dims: [usize; 2],
    /// Those of a band, and of one step.
    pub queries: usize,
    pub keys: usize,
    /// The steps of a part, unless the parts share them out evenly.
    pub span: Option<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Merging {
    /// The parts and the columns that a warp reads at a time.
    pub tile: [usize; 2],
    pub warps: usize,
}

/// The axes are the sequence with the head, the part, the query, and then head_dim for the weighted sums of values, or else the
/// greatest score and the sum of the weights.
type Partial = Tensor<f32, 4, UnitStride>;

/// The length that a sequence is said to have.
fn length_of(rule: Rule<'_>, scope: Scope, sequence: Val<u32>, capacity: Val<i32>) -> Val<i64> {
    let length = rule.tensor(Input::Bounds(2)).map(|all| all.load_tile_or_zero(scope.tile([1, 1]), &[sequence.cast()]));
    length.map_or(capacity.cast(), |length| length.cast(DType::I64).to_tile::<i64>().to_scalar())
}

/// What one block does.
#[device]
#[derive(Clone, Copy)]
struct Part {
    /// The head is one of the keys, and the row is the first key that the query sees.
    rows: Rows,
    /// The steps of all parts, and the first of its own and the one after its last.
    steps: u32,
    first: u32,
    end: u32,
    first_query: usize,
}

#[device]
impl Part {
    fn new(rule: Rule<'_>, #[comptime] config: Config, (heads, capacity): (u32, i32)) -> Self {
        // The divisors are never zero, and `max` shows the compiler that.
        let ([pair, part, band], heads) = (block::index_xyz().map(|index| index as u32), heads.max(1));
        let (index, head) = (pair / heads, pair % heads);
        let keys = length_of(rule, Scope::Block, index, capacity).max(0).min(capacity as i64) as i32;
        let sequence = Sequence { index, starts: [val(0); 2], queries: val(1), keys };
        let row = rule.reach(sequence, val(0)).0;
        let steps = ((keys - row) as u32).div_ceil(config.keys as u32);
        let even = steps.div_ceil((grid::blocks_xyz()[1] as u32).max(1));
        let share = config.span.map_or(even, |span| val(span as u32));
        let (first, end) = (part * share, steps.min((part + 1) * share));
        Self { rows: Rows { sequence, head, row }, steps, first, end, first_query: band as usize * config.queries }
    }

    fn queries<T: Element>(self, q: &Tensor<T, 3>, group: usize, shape: Shape) -> Tile<T> {
        q.load_tile(shape, (masked(self.rows.sequence.index), self.rows.head as usize * group + self.first_query, 0))
    }

    fn store(self, [sums, totals]: [&mut Partial; 2], [mixed, greatest, total]: [Tile<f32>; 3]) {
        let [pair, part, _] = block::index_xyz();
        sums.store_tile((masked(pair), masked(part), self.first_query, 0), mixed);
        totals.store_tile((masked(pair), masked(part), self.first_query, 0), greatest);
        totals.store_tile((masked(pair), masked(part), self.first_query, 1), total);
    }
}

/// The greatest score after one more step, that step's weights, and the factor for all earlier ones.
fn weigh(rule: Rule<'_>, greatest: Tile<f32>, products: Tile<f32>, is_key: Tile<bool>) -> [Tile<f32>; 3] {
    let (scale, cap) = (rule.given::<f32>(Input::Scale), rule.scalar::<f32>(Input::Softcap));
    let scores = cap
        .map_or_else(|| products * (scale * LOG2_E), |cap| (products * (scale / cap)).tanh_approx() * (cap * LOG2_E));
    let scores = is_key.select(scores, f32::NEG_INFINITY);
    let raised = greatest.max(scores.row_max());
    [raised, (scores - raised).exp2_approx(), (greatest - raised).exp2_approx()]
}

/// A warp, which fetches its keys and values through TMA.
#[kernel(threads = warp::SIZE)]
pub(super) fn decode_attention<T: Element>(
    #[comptime] (variant, config): (Variant, Config),
    q: &Tensor<T, 3>,
    [k, v]: [&Heads<T>; 2],
    sizes: (u32, i32),
    [sums, totals]: [&mut Partial; 2],
    params: DynParams,
) {
    let (rule, Config { head_dims: [d, e], keys, .. }) = (Rule::new(&variant, params), config);
    let [narrow, wide, square, column] = [d, e, keys, 1].map(|columns| warp::tile([config.queries, columns]));
    grid::wait_for_previous();
    grid::start_next();
    let part = Part::new(rule, config, sizes);
    let Part { rows: Rows { sequence, head, row }, steps, first, end, .. } = part;
    // The last step ends at the last key, so only the first can hang over, and there TMA gives zeros or earlier keys.
    let start_of = |step: Val<u32>| sequence.keys - ((steps - step) * keys as u32) as i32;

    let (k_tile, v_tile) = (SharedTile::new([keys, d]), SharedTile::new([keys, e]));
    let (k_landed, v_landed) = (Barrier::new(1), Barrier::new(1));
    let fetch = |tile: SharedTile<T>, from: &Heads<T>, landed: Barrier, step: Val<u32>| {
        if step < end {
            warp::sync();
            tma::load(Scope::Warp, tile, from, (masked(sequence.index), masked(head), start_of(step), 0), landed);
            landed.arrive();
        }
    };
    fetch(k_tile, k, k_landed, first);
    fetch(v_tile, v, v_landed, first);
    let queries = SharedTile::new(narrow.sizes());
    queries.store(part.queries(q, sums.dim(2), narrow));
    warp::sync();

    let mut greatest = Tile::full(column, f32::MIN);
    let (mut total, mut mixed) = (Tile::<f32>::zeros(column), Tile::<f32>::zeros(wide));
    for step in first..end {
        let parity = (step - first) % 2 == 1;
        k_landed.wait(parity);
        let products = Accumulator::zeros(square).mma(queries, k_tile.transposed()).wait();
        fetch(k_tile, k, k_landed, step + 1);
        let [raised, weights, decay] =
            weigh(rule, greatest, products, Tile::<i32>::iota(square, 1) >= row - start_of(step));
        (greatest, total) = (raised, total.mul_add(decay, weights.row_sum()));
        v_landed.wait(parity);
        if variant.has(Input::Left) && step == 0 {
            // What lies before the window may be anything.
            let is_seen = Tile::<i32>::iota(warp::tile([keys, e]), 0) >= row - start_of(step);
            v_tile.store(is_seen.select(v_tile.load(Scope::Warp), T::lit(0.0)));
            warp::sync();
        }
        mixed = Accumulator::new(mixed * decay).mma(weights.cast::<T>(), v_tile).wait();
        fetch(v_tile, v, v_landed, step + 1);
    }
    part.store([sums, totals], [mixed, greatest, total]);
}

/// A warpgroup, whose producers gather the keys and values from their pages.
#[kernel(threads = warpgroup::SIZE, resident = PAGED_RESIDENT)]
pub(super) fn decode_paged_attention<T: Element>(
    #[comptime] (variant, config): (Variant, Config),
    q: &Tensor<T, 3>,
    [k, v]: [&Heads<T>; 2],
    sizes: (u32, i32),
    [sums, totals]: [&mut Partial; 2],
    params: DynParams,
) {
    let (rule, Config { head_dims: [d, e], queries: m, keys: n, .. }) = (Rule::new(&variant, params), config);
    let part = Part::new(rule, config, sizes);
    let queries = part.queries(q, sums.dim(2), block::tile([m, d]));
    let (mut greatest, mut total, mut mixed) = (Tile::full([m, 1], f32::MIN), Tile::zeros([m, n]), Tile::zeros([m, e]));
    for step in part.first..part.end {
        let rows = Rows { row: part.rows.row + (step * n as u32) as i32, ..part.rows };
        let products = dot(queries, load_keys(rule, 0, k, rows, [n, d], 0).transpose(), Tile::zeros([m, n]));
        let [raised, weights, decay] =
            weigh(rule, greatest, products, Tile::iota([1, n], 1) < rows.sequence.keys - rows.row);
        (greatest, total) = (raised, total * decay + weights);
        mixed = dot(weights.cast::<T>(), load_keys(rule, 1, v, rows, [n, e], 0), mixed * decay);
    }
    part.store([sums, totals], [mixed, greatest, total.row_sum()]);
}

/// A block for each query. The axes of `sums` and `totals` are now the head, the query, the part and the rest.
#[kernel(threads = merging.warps * warp::SIZE, resident = 2)]
pub(super) fn merge_decoded<T: Float>(
    #[comptime] (variant, merging): (Variant, Merging),
    [sums, totals]: [&Partial; 2],
    capacity: i32,
    out: &mut Tensor<T, 3>,
    params: DynParams,
) {
    let (rule, [parts, width]) = (Rule::new(&variant, params), merging.tile);
    let (index, column) = (block::index() as u32, warp::tile([parts, 1]));
    let [group, queries] = [sums.dim(1), out.dim(1)].map(|count| (count as u32).max(1));
    let (pair, query, sequence) = (index / group, index % group, index / queries);
    let (shape, offset) = (warp::tile([parts, width]), warp::index() * width);

    grid::wait_for_previous();
    grid::start_next();
    let (mut max, mut total) = (Tile::full(warp::tile([1, 1]), f32::MIN), Tile::<f32>::zeros(warp::tile([1, 1])));
    if let Some(sink) = rule.sink(warp::tile([1, 1]), index % queries) {
        max = max.max(sink);
        total = (sink - max).exp2_approx();
    }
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

    let length = length_of(rule, Scope::Warp, sequence, capacity);
    assert!(
        0 <= length && length <= capacity as i64,
        "sequence {} has the length {} in a cache of {}",
        sequence,
        length,
        capacity
    );
}
