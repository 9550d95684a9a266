use mosaic::prelude::*;

/// Its axes are the head, the position and head_dim.
type Heads = Tensor<bf16, 3>;

/// A block goes through one head in chunks of `n`, for `w` columns of the values. `rates` are in base two, and negative.
#[kernel(threads = 2 * n)]
pub fn retention(#[comptime] [n, d, w]: [usize; 3], [q, k, v]: [&Heads; 3], rates: &Tensor<f32, 1>, out: &mut Heads) {
    let (head, column) = (block::index_xyz()[1], block::index() * w);
    let (rate, steps) = (rates[head], Tile::<i32>::iota([n, 1], 0) as f32);
    let (gaps, mut state) = (steps - steps.transpose(), Tile::zeros([d, w]));
    let within = (gaps >= 0.0).select((gaps * rate).exp2_approx(), 0.0);
    let [since, until] = [steps + 1.0, (n - 1) as f32 - steps].map(|steps| (steps * rate).exp2_approx());
    for start in (0..q.dim(1)).step_by(n) {
        let [queries, keys] = [q, k].map(|tensor| tensor.load_tile([n, d], (head, start, 0)));
        let values = v.load_tile([n, w], (head, start, column));
        let scores = dot(queries, keys.transpose(), Tile::zeros([n, n]));
        let earlier = dot(queries, state as bf16, Tile::zeros([n, w]));
        state = dot(keys.transpose(), (values as f32 * until) as bf16, state * (rate * n as f32).exp2_approx());
        out.store_tile((head, start, column), dot((scores * within) as bf16, values, earlier * since) as bf16);
    }
}
