//! The first pass of softmax and of cross-entropy.

use std::f32::consts::LOG2_E;

use mosaic::prelude::*;

use super::passes::Passes;

pub(crate) fn exp(x: Tile<f32>) -> Tile<f32> {
    (x * LOG2_E).exp2_approx()
}

/// The greatest element, and the sum of the exponentials relative to that. A part keeps its own exponentials, so the
/// second pass only scales them.
#[device]
pub(crate) fn exponentials<T: Float>() -> Passes<T, 2, [Tile<f32>; 2]> {
    Passes {
        padding: Some(f32::NEG_INFINITY),
        summarise: |x, _| {
            // With a finite maximum, a part that is all -inf has the sum 0 and not NaN.
            let max = (x.row_max() as f32).max(f32::MIN);
            let weights = exp(x as f32 - max);
            ([max, weights.row_sum()], [max, weights])
        },
        merge: |[maxima, sums]| {
            let max = maxima.row_max();
            [max, (sums * exp(maxima - max)).row_sum()]
        },
        recall: |x, [max, _]| [max, exp(x as f32 - max)],
    }
}
