use std::f32::consts::LN_2;

use mosaic::prelude::*;

/// Its axes are the head, the position and head_dim.
type Heads = Tensor<bf16, 3>;
/// A number for each head and position.
type Rows = Tensor<f32, 2>;

/// This runs first, and leaves `delta` for the other. `scale` includes log₂ e, and `lse` is in base two.
#[kernel(threads = 2 * m)]
pub fn of_queries(
    #[comptime] [m, n, d]: [usize; 3],
    [q, k, v, out, d_out]: [&Heads; 5],
    (lse, delta, d_q, scale): (&Rows, &mut Rows, &mut Heads, f32),
) {
    let (head, row) = (block::index_xyz()[1], (grid::blocks() - 1 - block::index()) * m);
    let [queries, outputs, d_outputs] = [q, out, d_out].map(|tensor| tensor.load_tile([m, d], (head, row, 0)));
    let (deltas, logs) = ((outputs as f32 * d_outputs as f32).row_sum(), lse.load_tile_or([1, m], (head, row), 0.0));
    delta.store_tile((head, row), deltas.transpose());
    let mut sums = Tile::zeros([m, d]);
    for start in (0..k.dim(1).min(row + m)).step_by(n) {
        let [keys, values] = [k, v].map(|tensor| tensor.load_tile([n, d], (head, start, 0)));
        let scores = dot(queries, keys.transpose(), Tile::zeros([m, n]));
        let d_weights = dot(d_outputs, values.transpose(), Tile::zeros([m, n]));
        let mut weights = scores.mul_add(scale, -logs.transpose()).exp2_approx();
        if start + n > row {
            weights = (Tile::iota([1, n], 1) <= Tile::iota([m, 1], 0) + (row - start) as i32).select(weights, 0.0);
        }
        sums = dot((weights * (d_weights - deltas)) as bf16, keys, sums);
    }
    d_q.store_tile((head, row, 0), (sums * (scale * LN_2)) as bf16);
}

/// It works on the transposes of the scores, whose rows are the keys.
#[kernel(threads = 2 * m)]
pub fn of_keys(
    #[comptime] [m, n, d]: [usize; 3],
    [q, k, v, d_out]: [&Heads; 4],
    ([lse, delta], [d_k, d_v], scale): ([&Rows; 2], [&mut Heads; 2], f32),
) {
    let (head, row) = (block::index_xyz()[1], block::index() * m);
    let [keys, values] = [k, v].map(|tensor| tensor.load_tile([m, d], (head, row, 0)));
    let (mut d_keys, mut d_values) = (Tile::zeros([m, d]), Tile::zeros([m, d]));
    for start in (row..q.dim(1)).step_by(n) {
        let [queries, d_outputs] = [q, d_out].map(|tensor| tensor.load_tile([n, d], (head, start, 0)));
        let [logs, deltas] = [lse, delta].map(|tensor| tensor.load_tile_or([1, n], (head, start), 0.0));
        let scores = dot(keys, queries.transpose(), Tile::zeros([m, n]));
        let d_weights = dot(values, d_outputs.transpose(), Tile::zeros([m, n]));
        let mut weights = scores.mul_add(scale, -logs).exp2_approx();
        if start < row + m {
            weights = (Tile::iota([1, n], 1) >= Tile::iota([m, 1], 0) + (row - start) as i32).select(weights, 0.0);
        }
        d_values = dot(weights as bf16, d_outputs, d_values);
        d_keys = dot((weights * (d_weights - deltas)) as bf16, queries, d_keys);
    }
    d_k.store_tile((head, row, 0), (d_keys * (scale * LN_2)) as bf16);
    d_v.store_tile((head, row, 0), d_values as bf16);
}
