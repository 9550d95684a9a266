use std::f32::consts::LOG2_E;

use mosaic::prelude::*;

type Matrix = Tensor<bf16, 2>;

#[kernel(threads = 2 * m, cluster = 2)]
pub fn linear(#[comptime] [m, n]: [usize; 2], x: &Matrix, w: &Matrix, bias: &Tensor<bf16, 1>, y: &mut Matrix) {
    for (row, column) in Scheduler::new(y.shape(), [m, n]).in_bands(8) {
        let mut sums = Tile::zeros([m, n]);
        for k in (0..x.dim(1)).step_by(64) {
            sums = dot(x.load_tile([m, 64], (row, k)), w.load_tile([n, 64], (column, k)).transpose(), sums);
        }
        let sums = sums + bias.load_tile([1, n], column) as f32;
        y.store_tile((row, column), (sums * (1.0 + (sums * -LOG2_E).exp2_approx()).recip_approx()) as bf16);
    }
}
