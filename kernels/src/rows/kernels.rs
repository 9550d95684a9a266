//! The row kernels. They compute in `f32`, and round once.

use std::f32::consts::LOG2_E;

use mosaic::prelude::*;

use super::part::Part;
use super::passes::Passes;
use super::plan::Plan;

fn exp(x: Tile<f32>) -> Tile<f32> {
    (x * LOG2_E).exp2_approx()
}

/// The greatest element, and the sum of the exponentials relative to that. A part keeps its own exponentials, so the
/// second pass only scales them.
#[device]
fn exponentials<T: Float>() -> Passes<T, 2, [Tile<f32>; 2]> {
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

/// The sum of the squares.
#[device]
fn squares<T: Float>() -> Passes<T, 1, Tile<T>> {
    Passes {
        padding: Some(0.0),
        summarise: |x, _| ([(x as f32 * x as f32).row_sum()], x),
        merge: |[sums]| [sums.row_sum()],
        recall: |x, _| x,
    }
}

/// It is exact if the quotient is an `f32`. A division would be too, but its subroutine takes registers.
#[device]
fn mean_of(sum: Tile<f32>, count: Tile<f32>) -> Tile<f32> {
    let share = count.max(1.0).recip_approx();
    (sum * share).mul_add(-count, sum).mul_add(share, sum * share)
}

/// The count, a rough mean, the true mean's distance from that, and the sum of the squared distances from the true mean.
/// A mean in one `f32` could be off by more than the elements differ, which a small epsilon would blow up to ones.
#[device]
fn moments<T: Float>() -> Passes<T, 4, Tile<T>> {
    Passes {
        padding: None,
        summarise: |x, count| {
            let (sum, count) = ((x as f32).row_sum(), Tile::full(warp::tile([x.shape().rows, 1]), count));
            let rough = mean_of(sum, count);
            let shifted = x as f32 - rough;
            // Where 16-bit elements lie so close that it matters, their sum is exact.
            let (rest, distances) = if size_of::<T>() == 2 {
                (mean_of(rough.mul_add(-count, sum), count), shifted)
            } else {
                let rest = mean_of(shifted.row_sum(), count);
                (rest, shifted - rest)
            };
            ([count, rough, rest, (distances * distances).row_sum()], x)
        },
        merge: |[counts, roughs, rests, spreads]| {
            let count = counts.row_sum();
            let rough = (counts * roughs).row_sum() * count.max(1.0).recip_approx();
            let means = roughs - rough + rests;
            let rest = mean_of((counts * means).row_sum(), count);
            [count, rough, rest, (spreads + counts * (means - rest) * (means - rest)).row_sum()]
        },
        recall: |x, _| x,
    }
}

#[kernel(threads = plan.threads(), cluster = plan.blocks, resident = plan.resident)]
pub(crate) fn softmax<T: Float, L: Layout>(#[comptime] plan: Plan, x: &Tensor<T, 2, L>, y: &mut Tensor<T, 2, L>) {
    exponentials().both(plan, x, |part, kept, [max, sum]| {
        let [own_max, weights] = kept();
        part.store(y, weights * (exp(own_max - max) * (sum == 0.0).select(0.0, sum.recip_approx())));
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
    squares().both(plan, x, |part, values, [sum]| {
        let scale = sum.mul_add(per_element, epsilon).rsqrt_approx();
        let weight = part.load_columns(weight, 1.0);
        part.store(y, values() as f32 * scale * weight as f32);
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
    moments().both(plan, x, |part, values, [_, rough, rest, spread]| {
        let (weight, bias) = (part.load_columns(weight, 1.0), part.load_columns(bias, 0.0));
        let (mean, scale) = (rough + rest, spread.mul_add(per_element, epsilon).rsqrt_approx());
        // The second term is what rounding has taken from `mean`. 16-bit elements have no register to spare for it.
        let centred = values() as f32 - mean;
        let normal =
            if size_of::<T>() == 2 { centred * scale } else { centred.mul_add(scale, (mean - rough - rest) * scale) };
        part.store(y, normal.mul_add(weight as f32, bias as f32));
    });
}

#[kernel(threads = plan.threads(), cluster = plan.blocks, resident = plan.resident)]
pub(super) fn cross_entropy<T: Float, I: Int, L: Layout>(
    #[comptime] plan: Plan,
    logits: &Tensor<T, 2, L>,
    labels: &Tensor<I, 1>,
    losses: &mut Tensor<f32, 1>,
) {
    let (part, ([max, sum], _)) = (Part::first(plan, logits), exponentials().first(plan, logits, &[]));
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
