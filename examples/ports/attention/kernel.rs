use mosaic::prelude::*;

/// Its axes are the head, the position and head_dim.
type Heads = Tensor<bf16, 3>;

/// `scale` includes log₂ e, and `lse` is in base two.
#[kernel(threads = 2 * m, cluster = if is_causal { 1 } else { 2 })]
pub fn attention(
    #[comptime] ([m, n, d], is_causal): ([usize; 3], bool),
    [q, k, v]: [&Heads; 3],
    (out, lse, scale): (&mut Heads, &mut Tensor<f32, 3>, f32),
) {
    // The longest rows go first.
    let (head, row) = (block::index_xyz()[1], (grid::blocks() - 1 - block::index()) * m);
    let (queries, end) = (q.load_tile([m, d], (head, row, 0)), k.dim(1).min(if is_causal { row + m } else { !0 }));
    let (mut greatest, mut total, mut sums) = (Tile::full([m, 1], f32::MIN), Tile::zeros([m, 1]), Tile::zeros([m, d]));
    let all_seen = if is_causal { row } else { end };
    for start in (0..end).step_by(n) {
        let mut scores = dot(queries, k.load_tile([n, d], (head, start, 0)).transpose(), Tile::zeros([m, n]));
        if start + n > all_seen {
            let seen = (Tile::iota([m, 1], 0) + (all_seen + 1) as i32).min(end as i32);
            scores = (Tile::iota([1, n], 1) < seen - start as i32).select(scores, f32::NEG_INFINITY);
        }
        let raised = greatest.max(scores.row_max() * scale);
        let (weights, decay) = (scores.mul_add(scale, -raised).exp2_approx(), (greatest - raised).exp2_approx());
        (greatest, total) = (raised, total.mul_add(decay, weights.row_sum()));
        sums = dot(weights as bf16, v.load_tile([n, d], (head, start, 0)), sums * decay);
    }
    out.store_tile((head, row, 0), (sums * total.recip_approx()) as bf16);
    lse.store_tile((head, row, 0), greatest + total.log2_approx());
}
