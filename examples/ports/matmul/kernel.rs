use mosaic::prelude::*;

/// Blocks take their tiles in bands of this many rows, so that neighbours share the L2 cache.
const BAND: usize = 8;

/// Two blocks, one above the other, share their loads of `b`.
#[kernel(threads = 2 * m, cluster = 2)]
pub fn matmul(#[comptime] [m, n]: [usize; 2], a: &Tensor<bf16, 2>, b: &Tensor<bf16, 2>, c: &mut Tensor<bf16, 2>) {
    let (row, column) = Scheduler::new(c.shape(), [m, n]).in_bands(BAND).origin(val(0));
    let mut sums = Tile::zeros([m, n]);
    for k in (0..a.dim(1)).step_by(64) {
        sums = dot(a.load_tile([m, 64], (row, k)), b.load_tile([64, n], (k, column)), sums);
    }
    c.store_tile((row, column), sums as bf16);
}
