use mosaic::prelude::*;

#[kernel(threads = threads)]
pub fn dropout(#[comptime] [n, threads]: [usize; 2], x: &Tensor<bf16>, y: &mut Tensor<bf16>, p: f32, seed: u64) {
    let start = block::index() * n;
    let values = x.load_tile([1, n], start);
    let is_kept = Philox::new(seed).uniform(Tile::<usize>::iota([1, n], 1) + start) >= p;
    y.store_tile(start, is_kept.select(values as f32 * (1.0 - p).recip_approx(), 0.0) as bf16);
}
