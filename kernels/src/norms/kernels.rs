//! The norms' kernels. They compute in `f32`, and round once. With a residual they work on its rounded sum with `x`.

use std::convert::identity;

use mosaic::prelude::*;

use crate::rows::{Config, Passes};

type Matrix<T, L> = Tensor<T, 2, L>;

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

#[kernel(threads = config.threads(), cluster = config.blocks, resident = config.resident)]
pub(super) fn rms_norm<T: Float, L: Layout>(
    #[comptime] config: Config,
    (x_and_residual, [weight, _]): ([&Matrix<T, L>; 2], [&Tensor<T, 1, L>; 2]),
    [epsilon, per_element]: [f32; 2],
    (y, sum): (&mut Matrix<T, L>, &mut Matrix<T, L>),
) {
    squares().both(config, &x_and_residual[..config.terms], identity, |part, values, [squares]| {
        let scale = squares.mul_add(per_element, epsilon).rsqrt_approx();
        let (weight, values) = (part.load_shifted(weight, 1.0), values());
        if config.terms > 1 {
            part.store_rounded(sum, values);
        }
        part.store(y, values as f32 * scale * weight as f32);
    });
}

#[kernel(threads = config.threads(), cluster = config.blocks, resident = config.resident)]
pub(super) fn layer_norm<T: Float, L: Layout>(
    #[comptime] config: Config,
    (x_and_residual, [weight, bias]): ([&Matrix<T, L>; 2], [&Tensor<T, 1, L>; 2]),
    [epsilon, per_element]: [f32; 2],
    (y, sum): (&mut Matrix<T, L>, &mut Matrix<T, L>),
) {
    moments().both(config, &x_and_residual[..config.terms], identity, |part, values, [_, rough, rest, spread]| {
        let (weight, bias) = (part.load_shifted(weight, 1.0), part.load_shifted(bias, 0.0));
        let (mean, scale) = (rough + rest, spread.mul_add(per_element, epsilon).rsqrt_approx());
        let values = values();
        if config.terms > 1 {
            part.store_rounded(sum, values);
        }
        // The second term is what rounding has taken from `mean`. 16-bit elements have no register to spare for it.
        let centred = values as f32 - mean;
        let normal =
            if size_of::<T>() == 2 { centred * scale } else { centred.mul_add(scale, (mean - rough - rest) * scale) };
        part.store(y, normal.mul_add(weight as f32, bias as f32));
    });
}
