//! The online softmax of attention.

use std::f32::consts::LN_2;

use mosaic::prelude::*;

/// A weight may reach two to this power before its row is rescaled.
const HEADROOM: f32 = 8.0;
/// Up to this magnitude, a base is within a quarter of the exact product that it was rounded from.
const FINE_BASE: f32 = (1 << 22) as f32;

/// A softmax over the keys so far, in base two. Each of its tiles is a column.
#[device]
#[derive(Clone, Copy)]
pub(super) struct Softmax {
    /// What is taken off each scaled score: about the greatest one. It stays finite, so a masked row gets zeros.
    pub base: Tile<f32>,
    pub total: Tile<f32>,
}

#[device]
impl Softmax {
    /// Its state before any key.
    pub fn empty(column: Shape) -> Self {
        Self { base: Tile::full(column, f32::MIN), total: Tile::zeros(column) }
    }

    /// Its state after the first keys, and their weights.
    pub fn start(scores: Tile<f32>, scale: f32) -> (Self, Tile<f32>) {
        let base = (scores.row_max() * scale).max(f32::MIN);
        let weights = scores.mul_add(scale, -base).exp2_approx();
        (Self { base, total: weights.row_sum() }, weights)
    }

    /// Its state after more keys, their weights, and the factor for all earlier weights, which is seldom other than one.
    pub fn extend(self, scores: Tile<f32>, scale: f32) -> (Self, Tile<f32>, Tile<f32>) {
        let greatest = scores.row_max() * scale;
        let base = (greatest - self.base > HEADROOM).select(greatest, self.base);
        let (weights, decay) = (scores.mul_add(scale, -base).exp2_approx(), (self.base - base).exp2_approx());
        (Self { base, total: self.total.mul_add(decay, weights.row_sum()) }, weights, decay)
    }

    /// What turns the weighted sums of values into their means.
    pub fn reciprocal(self) -> Tile<f32> {
        (self.total == 0.0).select(0.0, self.total.recip_approx())
    }

    /// Whether the base is so large that its rounding error, which is in every exponent unless the scale is one, may
    /// have overflowed or underflowed the weights.
    pub fn is_coarse(self) -> Tile<bool> {
        (self.base.abs() > FINE_BASE) & (self.base != f32::MIN)
    }

    /// The natural logarithm of each row's sum of exponentials, as a row.
    pub fn log_sum_exp(self) -> Tile<f32> {
        ((self.base + self.total.log2_approx()) * LN_2).transpose()
    }
}
