use mosaic::prelude::*;

/// The positions of a page.
pub const PAGE: i32 = 16;

/// A block takes the queries of one head of keys, and one part of their sequence. The caches have the axes head, slot and
/// head_dim. The others have the sequence and the head, then the part if any, and then the query.
#[kernel(threads = 128, resident = resident)]
pub fn attend(
    #[comptime] [n, d, resident]: [usize; 3],
    [q, k, v]: [&Tensor<bf16, 3>; 3],
    (pages, lengths): (&Tensor<i32, 3>, &Tensor<i32, 1>),
    (parts, lse): (&mut Tensor<f32, 4>, &mut Tensor<f32, 4>),
    scale: f32,
) {
    let [part, head, sequence] = block::index_xyz();
    let (own, length) = (sequence * k.dim(0) + head, lengths[sequence] as usize);
    let (queries, span) = (q.load_tile([8, d], (own, 0, 0)), length.div_ceil(grid::blocks() * n) * n);
    let (mut greatest, mut total, mut sums) = (Tile::full([8, 1], f32::MIN), Tile::zeros([8, n]), Tile::zeros([8, d]));
    for start in (part * span..length.min(part * span + span)).step_by(n) {
        let positions = Tile::iota([n, 1], 0) + start as i32;
        let counts = positions < length as i32;
        let slots = pages.load_rows((positions / PAGE).only_where(counts), 1, (sequence, 0)) * PAGE + positions % PAGE;
        let scores = dot(queries, k.load_rows(slots, d, (head, 0)).transpose(), Tile::zeros([8, n]));
        let scores = counts.transpose().select(scores * scale, f32::NEG_INFINITY);
        let raised = greatest.max(scores.row_max());
        let (weights, decay) = ((scores - raised).exp2_approx(), (greatest - raised).exp2_approx());
        (greatest, total) = (raised, total * decay + weights);
        sums = dot(weights as bf16, v.load_rows(slots, d, (head, 0)), sums * decay);
    }
    parts.store_tile((own, part, 0, 0), sums * total.row_sum().max(1.0).recip_approx());
    lse.store_tile((own, part, 0, 0), greatest + total.row_sum().log2_approx());
}

/// A block joins the parts of one query. Here their axes are the query and then the part.
#[kernel(threads = 128)]
pub fn join(#[comptime] d: usize, [parts, lse]: [&Tensor<f32, 4>; 2], out: &mut Tensor<bf16, 3>) {
    let [own, query, _] = block::index_xyz();
    let logs = lse.load_tile([16, 1], (own, query, 0, 0));
    let weights = (logs - logs.reduce(Reduction::Max, 0)).exp2_approx();
    let sums = (parts.load_tile([16, d], (own, query, 0, 0)) * weights).reduce(Reduction::Add, 0);
    out.store_tile((own, query, 0), (sums / weights.reduce(Reduction::Add, 0)) as bf16);
}
