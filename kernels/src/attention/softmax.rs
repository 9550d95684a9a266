//! The online softmax of attention.

use std::f32::consts::LN_2;

use mosaic::prelude::*;

use super::rule::Rule;
use super::sequence::Rows;

/// A weight may reach two to this power before its row is rescaled.
const HEADROOM: f32 = 8.0;
/// Up to this magnitude, a base is within a quarter of the exact product that it was rounded from.
const FINE_BASE: f32 = (1 << 22) as f32;

/// Its axes are the batch, the head, the kind of number and the query.
pub(super) type Logarithms = Tensor<f32, 4, UnitStride>;

/// A softmax over the keys so far, in base two. Each of its tiles is a column.
#[device]
#[derive(Clone, Copy)]
pub(super) struct Softmax {
    /// What is taken off each scaled score: about the greatest one. It stays finite, so a masked row gets zeros.
    pub base: Tile<f32>,
    pub total: Tile<f32>,
}

/// The base for these scores too, and the factor for all earlier weights.
#[device]
fn raise(
    old: Tile<f32>,
    scores: Tile<f32>,
    scale: f32,
    #[comptime] [least, headroom]: [f32; 2],
) -> (Tile<f32>, Tile<f32>) {
    let greatest = scores.row_max() * scale - least;
    let base = (greatest - old > headroom).select(greatest, old);
    (base, (old - base).exp2_approx())
}

/// A [`Softmax`] for a warpgroup. A step has two halves, so that the caller can wait for its last product between them.
#[device]
#[derive(Clone, Copy)]
pub(super) struct Running {
    base: Tile<f32>,
    /// One for each row, or one for every eighth weight.
    totals: Tile<f32>,
}

/// The sums of a tile's rows, in the shape of `totals`. Elements that lie a multiple of eight apart are in one thread.
fn folded(tile: Tile<f32>, totals: Shape) -> Tile<f32> {
    let [rows, columns] = tile.shape().sizes();
    if totals.columns == 1 {
        return tile.row_sum();
    }
    (8..columns).step_by(8).fold(tile.slice([rows, 8], [0, 0]), |sums, at| sums + tile.slice([rows, 8], [0, at]))
}

#[device]
impl Running {
    /// Its state when it has room for the first keys' scores. With `defers`, the threads of a row keep their own totals until the
    /// end, which saves shuffles and takes two more registers.
    pub fn start(scores: Tile<f32>, scale: f32, #[comptime] defers: bool) -> Self {
        let totals = Tile::zeros(warpgroup::tile([scores.shape().rows, if defers { 8 } else { 1 }]));
        Self { base: (scores.row_max() * scale).max(f32::MIN), totals }
    }

    /// Its state when it has room for these scores, and the factor for all earlier weights.
    pub fn raise(self, scores: Tile<f32>, scale: f32) -> (Self, Tile<f32>) {
        let (base, decay) = raise(self.base, scores, scale, [0.0, HEADROOM]);
        (Self { base, totals: self.totals * decay }, decay)
    }

    /// Its state after them, and their weights.
    pub fn weigh(self, scores: Tile<f32>, scale: f32) -> (Self, Tile<f32>) {
        let weights = scores.mul_add(scale, -self.base).exp2_approx();
        (Self { totals: self.totals + folded(weights, self.totals.shape()), ..self }, weights)
    }

    pub fn end(self) -> Softmax {
        Softmax { base: self.base, total: self.totals.row_sum() }
    }
}

#[device]
impl Softmax {
    /// Its state before any key.
    pub fn empty(column: Shape) -> Self {
        Self { base: Tile::full(column, f32::MIN), total: Tile::zeros(column) }
    }

    /// Its state after more keys, their weights, and the factor for all earlier weights, which is seldom other than one.
    pub fn extend(self, scores: Tile<f32>, scale: f32) -> (Self, Tile<f32>, Tile<f32>) {
        self.extend_within(scores, scale, [0.0, HEADROOM])
    }

    /// The same, where the greatest weight starts as two to the power `least`, and may grow by two to the power `headroom`.
    pub fn extend_within(
        self,
        scores: Tile<f32>,
        scale: f32,
        #[comptime] [least, headroom]: [f32; 2],
    ) -> (Self, Tile<f32>, Tile<f32>) {
        let (base, decay) = raise(self.base, scores, scale, [least, headroom]);
        let weights = scores.mul_add(scale, -base).exp2_approx();
        (Self { base, total: self.total.mul_add(decay, weights.row_sum()) }, weights, decay)
    }

    /// What turns the weighted sums of values into their means.
    fn reciprocal(self) -> Tile<f32> {
        (self.total == 0.0).select(0.0, self.total.recip_approx())
    }

    /// Whether the base is so large that its rounding error, which is in every exponent unless the scale is one, may
    /// have overflowed or underflowed the weights.
    pub fn is_coarse(self) -> Tile<bool> {
        (self.base.abs() > FINE_BASE) & (self.base != f32::MIN)
    }

    /// Its state after the head's sink, if there are sinks, and what turns the weighted sums of values into the result.
    pub fn finish(self, rule: Rule<'_>, head: u32) -> (Self, Tile<f32>) {
        if let Some(sink) = rule.sink(self.base.shape(), head) {
            let (ended, _, decay) = self.extend(sink, val(1.0));
            (ended, rule.boosted(ended.reciprocal() * decay))
        } else {
            (self, rule.boosted(self.reciprocal()))
        }
    }

    /// Stores the logarithm of each row's sum of exponentials. The natural one goes to the first tensor. The second gets that
    /// in base two as the sum of two numbers, since one would lose the weights' precision where the scores are large.
    pub fn store(self, rule: Rule<'_>, rows: Rows, [natural, precise]: [&mut Logarithms; 2]) {
        let (is_empty, rest) = (self.total == 0.0, self.total.log2_approx());
        let high = self.base + rest;
        let store = |to: &mut Logarithms, #[comptime] kind: usize, column: Tile<f32>| {
            let (row, origin) = (column.transpose(), rule.origin_of_numbers(rows, kind));
            if rule.variant.is_packed[0] {
                to.store_tile_if(Tile::<i32>::iota(row.shape(), 1) < rows.sequence.queries - rows.row, origin, row);
            } else {
                to.store_tile(origin, row);
            }
        };
        if !natural.is_empty() {
            store(natural, 0, high * LN_2);
        }
        if !precise.is_empty() {
            store(precise, 0, is_empty.select(f32::INFINITY, high));
            store(precise, 1, is_empty.select(0.0, (self.base - high) + rest));
        }
    }
}
