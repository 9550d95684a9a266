use std::f32::consts::{LN_2, LOG2_E};

use mosaic::prelude::*;

/// A cluster holds a row in registers, `n` logits in each warp, so the row is read once. Logarithms are in base two.
#[kernel(threads = warps * warp::SIZE, cluster = blocks, resident = 2048 / warps / (n / 32 + 20))]
pub fn cross_entropy(
    #[comptime] [n, warps, blocks]: [usize; 3],
    (logits, targets): (&Tensor<bf16, 2>, &Tensor<i64>),
    (losses, gradients): (&mut Tensor<f32>, &mut Tensor<bf16, 2>),
) {
    let (row, part, shape) = (block::index() / blocks, cluster::rank() * warps + warp::index(), warp::tile([1, n]));
    let (start, target) = (part * n - logits.misalignment((row, 0)), targets.load_tile(warp::tile([1, 1]), row));
    let values = logits.load_tile_or(shape, (row, start), bf16::NEG_INFINITY) as f32;
    let greatest = (values.row_max() * LOG2_E).max(f32::MIN);
    let weights = values.mul_add(LOG2_E, -greatest).exp2_approx();
    let parts = cluster::gather(greatest + weights.row_sum().log2_approx());
    let total = parts.row_max() + (parts - parts.row_max()).exp2_approx().row_sum().log2_approx();
    let (shares, column) = (weights * (greatest - total).exp2_approx(), (target - start as i64) as i32);
    gradients.store_tile((row, start), (Tile::iota(shape, 1) == column).select(shares - 1.0, shares) as bf16);
    if part == 0 {
        assert!(start + n * warps * blocks >= logits.dim(1), "a row of {} logits does not fit", logits.dim(1));
        losses[row] = total.to_scalar() * LN_2 - logits[(row, targets[row])] as f32;
    }
}
