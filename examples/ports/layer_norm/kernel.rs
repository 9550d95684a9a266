use mosaic::prelude::*;

/// A block for each row. `moments` gets the row's mean, and one over its standard deviation. It prefetches
/// the row that lies `ahead`.
#[kernel(threads = threads)]
pub fn forward(
    #[comptime] [n, threads, ahead]: [usize; 3],
    (x, weight, bias): (&Tensor<bf16, 2>, &Tensor<bf16>, &Tensor<bf16>),
    (y, moments): (&mut Tensor<bf16, 2>, &mut Tensor<f32>),
    epsilon: f32,
) {
    let (row, share) = (block::index(), (x.dim(1) as f32).recip_approx());
    let values = x.load_tile([1, n], (row, 0)) as f32;
    x.prefetch(Scope::Block, (row + ahead, 0), n);
    let mean = values.row_sum() * share;
    let scale = (((values - mean) * (values - mean)).row_sum() * share + epsilon).rsqrt_approx();
    let [weight, bias] = [weight, bias].map(|vector| vector.load_tile([1, n], 0) as f32);
    y.store_tile((row, 0), ((values - mean) * scale).mul_add(weight, bias) as bf16);
    moments.store_tile(2 * row, (Tile::<i32>::iota([1, 2], 1) == 0).select(mean, scale));
    assert!(x.dim(1) <= n, "a row of {} elements does not fit a tile of {n}", x.dim(1));
}

/// Each block takes many rows. Its shares of the weight's and the bias's gradients are two rows of `parts`.
#[kernel(threads = threads, resident = resident)]
pub fn backward(
    #[comptime] [n, threads, resident]: [usize; 3],
    ([x, dy], weight, moments): ([&Tensor<bf16, 2>; 2], &Tensor<bf16>, &Tensor<f32>),
    (dx, parts): (&mut Tensor<bf16, 2>, &mut Tensor<f32, 2>),
) {
    let (weight, share) = (weight.load_tile_or([1, n], 0, bf16::ZERO), (x.dim(1) as f32).recip_approx());
    let (mut dw, mut db) = (Tile::zeros([1, n]), Tile::zeros([1, n]));
    for row in (block::index()..x.dim(0)).step_by(grid::blocks()) {
        let [values, slopes] = [x, dy].map(|matrix| matrix.load_tile_or([1, n], (row, 0), bf16::ZERO));
        [x, dy].map(|matrix| matrix.prefetch(Scope::Block, (row + grid::blocks(), 0), n));
        moments.prefetch(Scope::Block, 2 * (row + grid::blocks()), 8);
        let [mean, scale] = [0, 1].map(|at| moments.load_tile_or([1, 1], 2 * row + at, 0.0));
        let (normal, weighted) = ((values as f32 - mean) * scale, slopes as f32 * weight as f32);
        (dw, db) = (normal.mul_add(slopes as f32, dw), db + slopes as f32);
        let shift = normal.mul_add((normal * weighted).row_sum(), weighted.row_sum());
        dx.store_tile((row, 0), (shift.mul_add(-share, weighted) * scale) as bf16);
    }
    parts.store_tile((2 * block::index(), 0), dw);
    parts.store_tile((2 * block::index() + 1, 0), db);
    assert!(x.dim(1) <= n, "a row of {} elements does not fit a tile of {n}", x.dim(1));
}

#[kernel(threads = 256)]
pub fn sum_columns(parts: &Tensor<f32, 2>, sums: &mut Tensor<f32>) {
    let mut total = Tile::zeros([256, 32]);
    for row in (0..parts.dim(0)).step_by(256) {
        total += parts.load_tile_or([256, 32], (row, block::index() * 32), 0.0);
    }
    sums.store_tile(block::index() * 32, total.reduce(Reduction::Add, 0));
}
