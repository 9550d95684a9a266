//! What the backward pass needs for each query, and the short kernels before and after its main ones.

use mosaic::dsl::DynParams;
use mosaic::prelude::*;

use crate::attention::rule::{Input, Rule, Side, Variant};
use crate::attention::scores::Corner;
use crate::attention::sequence::{Heads, Rows, SLOT, Sizes};

/// Its axes are the head, the kind of number and the slots of all sequences. Past a sequence's end, they give weights of zero.
pub(super) type Statistics = Tensor<f32, 3, Aligned>;

/// The kinds. The logarithm of the sum of exponentials is `HIGH + LOW`, and `DELTA` is the mean gradient of the weights. `LOW` is
/// all zeros in a slot where it does not matter, and has none in the others.
pub(super) const HIGH: usize = 0;
pub(super) const LOW: usize = 1;
pub(super) const DELTA: usize = 2;
pub(super) const KINDS: usize = 3;

/// Below this, `LOW` is less than a hundredth of the rounding error of a 16-bit weight.
const SMALL_HIGH: f32 = 256.0;

/// A block for each slot of queries. It also clears `counters`.
#[kernel(threads = 256, resident = 2)]
pub(super) fn prepare_attention_backward<T: Float>(
    #[comptime] (variant, head_dim): (Variant, usize),
    [out, d_out]: [&Heads<T>; 2],
    [precise, d_natural]: [&Tensor<f32, 4>; 2],
    (statistics, counters): (&mut Statistics, &mut Tensor<i32, 1>),
    sizes: Sizes,
    params: DynParams,
) {
    let (rule, number, row) = (Rule::new(&variant, params), block::index() as u32, block::tile([1, SLOT]));
    grid::wait_for_previous();
    grid::start_next();
    let rows = rule.locate(sizes, number / sizes.per_line.max(1), number % sizes.per_line.max(1), SLOT);
    let origin = |#[comptime] column: usize| rule.origin(Side::Queries, rows, column);
    let is_own = Tile::<i32>::iota(row, 1) < rows.sequence.queries - rows.row;
    let d_logarithm = d_natural.load_tile_or(row, rule.origin_of_numbers(rows, 0), 0.0);
    let high = precise.load_tile_if_or(is_own, rule.origin_of_numbers(rows, 0), f32::INFINITY);
    let low = precise.load_tile_if_or(is_own, rule.origin_of_numbers(rows, 1), 0.0);
    let width = 1usize << head_dim.trailing_zeros().min(7);
    let mut sums = Tile::<f32>::zeros([SLOT, 1]);
    for column in (0..head_dim).step_by(width) {
        let [one, other] = [out, d_out].map(|tensor| tensor.load_tile_or([SLOT, width], origin(column), T::lit(0.0)));
        sums += (one as f32 * other as f32).row_sum();
    }
    let delta = is_own.select(sums.transpose() - d_logarithm, 0.0);
    let needs_low = (high.is_finite() & (high.abs() > SMALL_HIGH)).select(1u32, 0).row_max() != 0;
    let low = needs_low.select((low == 0.0).select(f32::MIN_POSITIVE, low), 0.0);
    let first = rule.first_slot(sizes, rows.sequence) + rows.row as usize;
    for (kind, numbers) in [(HIGH, high), (LOW, low), (DELTA, delta)] {
        statistics.store_tile((masked(rows.head), kind, first), numbers);
    }
    for index in (thread::global_index()..counters.len()).step_by(grid::threads()) {
        counters[index] = 0;
    }
}

/// The weights of a tile of scores, and the gradients that follow from theirs. The statistics are broadcast.
#[derive(Clone, Copy)]
pub(super) struct Weights<'a> {
    rule: Rule<'a>,
    /// Those that dropout drops are negative, which takes no registers of its own.
    signed: Tile<f32>,
    /// The derivatives of the scores, unless they are one.
    slope: Option<Tile<f32>>,
}

impl<'a> Weights<'a> {
    pub fn new(rule: Rule<'a>, at: Corner, exponents: Tile<f32>, slope: Option<Tile<f32>>) -> Self {
        let all = exponents.exp2_approx();
        // A formula need not have a derivative where the score does not count.
        let slope = slope.map(|it| if rule.variant.score_mod.is_some() { all.eq(0.0).select(0.0, it) } else { it });
        Self { rule, signed: rule.kept(all.shape(), at).map_or(all, |kept| kept.select(all, -all)), slope }
    }

    /// From the products of the queries and the keys.
    pub fn of<T: Float>(
        rule: Rule<'a>,
        at: Corner,
        is_mixed: Val<bool>,
        products: Tile<f32>,
        [high, low]: [Tile<f32>; 2],
    ) -> Self {
        let (logits, slope) = rule.logits::<T>(products, at);
        Self::new(rule, at, rule.conceal(logits * rule.factor() - high - low, at, is_mixed), slope)
    }

    /// What the values were multiplied by, but for dropout's factor.
    pub fn of_values(self) -> Tile<f32> {
        if self.rule.variant.has(Input::Seed) { self.signed.max(0.0) } else { self.signed }
    }

    /// The gradient of the final scores. `d_weights` are the products of the values and the result's gradient.
    pub fn d_scores(self, d_weights: Tile<f32>, delta: Tile<f32>) -> Tile<f32> {
        Self { slope: None, ..self }.d_products(d_weights, delta)
    }

    /// The gradient of the scaled products.
    pub fn d_products(self, d_weights: Tile<f32>, delta: Tile<f32>) -> Tile<f32> {
        let (all, d_weights) = match self.rule.variant.has(Input::Seed) {
            true => (self.signed.abs(), self.signed.gt(0.0).select(self.rule.boosted(d_weights), 0.0)),
            false => (self.signed, d_weights),
        };
        self.slope.map_or(all, |slope| all * slope) * (d_weights - delta)
    }
}

/// The high and the low part of so many queries' logarithms, and their deltas, each as a row.
pub(super) fn load_statistics(
    rule: Rule<'_>,
    from: &Statistics,
    sizes: Sizes,
    rows: Rows,
    count: usize,
) -> [Tile<f32>; 3] {
    let first = rule.first_slot(sizes, rows.sequence) + rows.row.cast::<usize>();
    [HIGH, LOW, DELTA].map(|kind| from.load_tile_or([1, count], (masked(rows.head), kind, first), 0.0))
}

/// A block for each head.
#[kernel(threads = 256)]
pub(super) fn attention_sinks_backward<S: Float>(
    #[comptime] (variant, ()): (Variant, ()),
    statistics: &Statistics,
    d_sinks: &mut Tensor<S, 1>,
    params: DynParams,
) {
    let (head, mut sums) = (block::index() as u32, Tile::<f32>::zeros([1, 1024]));
    if let Some(sink) = Rule::new(&variant, params).sink(block::tile([1, 1]), head) {
        for first in (0..statistics.dim(2)).step_by(1024) {
            let load = |#[comptime] kind: usize, fill: f32| {
                statistics.load_tile_or([1, 1024], (masked(head), kind, first), fill)
            };
            sums -= (sink - load(HIGH, val(f32::INFINITY)) - load(LOW, val(0.0))).exp2_approx() * load(DELTA, val(0.0));
        }
        d_sinks.store_tile(head, sums.row_sum() as S);
    }
}
