use mosaic::prelude::*;

/// Draws a token from the `k` greatest logits of each row of `x`, by the uniform number in `u`. `scale` is log₂ e over the
/// temperature.
#[kernel(threads = n / 32)]
pub fn sample(#[comptime] [k, n]: [usize; 2], x: &Tensor<bf16, 2>, u: &Tensor<f32>, y: &mut Tensor<u32>, scale: f32) {
    let (row, m) = (block::index(), k.next_power_of_two());
    let (mut best, mut ids) = (Tile::full([1, m], bf16::NEG_INFINITY), Tile::<u32>::zeros([1, m]));
    for start in (0..x.dim(1)).step_by(n) {
        let (top, at) = x.load_tile_or([1, n], (row, start), bf16::NEG_INFINITY).top_k(m, 1);
        let (merged, order) = best.concat(top, 1).top_k(m, 1);
        (best, ids) = (merged, ids.concat(at + start as u32, 1).take(order, 1));
    }
    let weights = ((best as f32 - best.row_max() as f32) * scale).exp2_approx();
    let sums = (Tile::iota([1, m], 1) < k as u32).select(weights, 0.0).scan(Reduction::Add);
    y.store_tile(row, ids.take(((sums < sums.row_max() * u[row]) as i32).row_sum(), 1));
}
