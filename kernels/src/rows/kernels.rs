//! The row kernels. They compute in `f32`, and round once.

use std::f32::consts::LOG2_E;

use mosaic::prelude::*;

use super::passes::{Part, Passes};
use super::plan::Plan;

fn exp(x: Tile<f32>) -> Tile<f32> {
    (x * LOG2_E).exp2_approx()
}

/// The greatest element, and the sum of the exponentials relative to that. A part keeps its own exponentials, so the
/// second pass only scales them.
const EXPONENTIALS: Passes<2, [Tile<f32>; 2]> = Passes {
    summarise: |x, _| {
        // With a finite maximum, a part that is all -inf has the sum 0 and not NaN.
        let max = x.row_max().max(f32::MIN);
        let weights = exp(x - max);
        ([max, weights.row_sum()], [max, weights])
    },
    merge: |[maxima, sums]| {
        let max = maxima.row_max();
        [max, (sums * exp(maxima - max)).row_sum()]
    },
};

/// The sum of the squares.
const SQUARES: Passes<1, Tile<f32>> =
    Passes { summarise: |x, _| ([(x * x).row_sum()], x), merge: |[sums]| [sums.row_sum()] };

/// The count, the mean, and the sum of the squared distances from it, which loses nothing to a large mean.
const MOMENTS: Passes<3, Tile<f32>> = Passes {
    summarise: |x, count| {
        let mean = x.row_sum() * count.max(1.0).recip();
        ([Tile::full(mean.shape(), count), mean, ((x - mean) * (x - mean)).row_sum()], x)
    },
    merge: |[counts, means, spreads]| {
        let count = counts.row_sum();
        let mean = (counts * means).row_sum() / count.max(1.0);
        [count, mean, (spreads + counts * (means - mean) * (means - mean)).row_sum()]
    },
};

#[kernel(threads = plan.threads(), cluster = plan.blocks, resident = plan.resident)]
pub(super) fn softmax<T: Float, L: Layout>(#[comptime] plan: Plan, x: &Tensor<T, 2, L>, y: &mut Tensor<T, 2, L>) {
    EXPONENTIALS.both(plan, x, |part, [own_max, weights], [max, sum]| {
        part.store(y, weights * (sum == 0.0).select(0.0, exp(own_max - max) / sum));
    });
}

#[kernel(threads = plan.threads(), cluster = plan.blocks, resident = plan.resident)]
pub(super) fn rms_norm<T: Float, L: Layout>(
    #[comptime] plan: Plan,
    x: &Tensor<T, 2, L>,
    weight: &Tensor<T, 1, L>,
    [epsilon, per_element]: [f32; 2],
    y: &mut Tensor<T, 2, L>,
) {
    SQUARES.both(plan, x, |part, values, [squares]| {
        let scale = squares.mul_add(per_element, epsilon).rsqrt_approx();
        part.store(y, values * scale * part.load_columns(weight, 1.0));
    });
}

#[kernel(threads = plan.threads(), cluster = plan.blocks, resident = plan.resident)]
pub(super) fn layer_norm<T: Float, L: Layout>(
    #[comptime] plan: Plan,
    x: &Tensor<T, 2, L>,
    weight: &Tensor<T, 1, L>,
    bias: &Tensor<T, 1, L>,
    [epsilon, per_element]: [f32; 2],
    y: &mut Tensor<T, 2, L>,
) {
    MOMENTS.both(plan, x, |part, values, [_, mean, spread]| {
        let normal = (values - mean) * spread.mul_add(per_element, epsilon).rsqrt_approx();
        part.store(y, normal.mul_add(part.load_columns(weight, 1.0), part.load_columns(bias, 0.0)));
    });
}

#[kernel(threads = plan.threads(), cluster = plan.blocks, resident = plan.resident)]
pub(super) fn cross_entropy<T: Float, I: Int, L: Layout>(
    #[comptime] plan: Plan,
    logits: &Tensor<T, 2, L>,
    labels: &Tensor<I, 1>,
    losses: &mut Tensor<f32, 1>,
) {
    let (part, ([max, sum], _)) = (Part::first(plan), EXPONENTIALS.first(plan, logits));
    // Each of the first lanes finishes one row.
    let (mut own_max, mut own_sum) = (0.0f32, 0.0f32);
    for index in 0..plan.tile[0] {
        let [max, sum] = [max, sum].map(|column| column.slice([1, 1], [index, 0]).to_scalar());
        if warp::lane() == index {
            (own_max, own_sum) = (max, sum);
        }
    }
    let row = part.row + warp::lane();
    if part.is_leader() && warp::lane() < plan.tile[0] && row < losses.len() {
        let (label, classes) = (labels[row] as i64, logits.dim(1) as i64);
        assert!(label < classes, "row {} has the label {}, and there are {} classes", row, label, classes);
        losses[row] = if label < 0 { 0.0 } else { own_max - logits[(row, label as usize)] as f32 + own_sum.ln() };
    }
}
