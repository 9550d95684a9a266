//! The forward pass in the plain style. It takes `f32` and paged caches.

use mosaic::dsl::DynParams;
use mosaic::prelude::*;

use super::repair::{PIECE, Repair};
use crate::attention::pages::load_keys;
use crate::attention::rule::{Rule, Side, Variant};
use crate::attention::sequence::{Heads, Rows, Sizes};
use crate::attention::softmax::{Logarithms, Softmax};
use crate::attention::{Element, Tiles};

/// The queries that a repair takes at a time.
const SIDE: usize = 16;

/// A block for each job, with the arguments of [`attention`](super::kernel::attention).
#[kernel(threads = 2 * tiles.scores[0])]
pub(super) fn plain_attention<T: Element>(
    #[comptime] (variant, tiles): (Variant, Tiles),
    [q, k, v]: [&Heads<T>; 3],
    out: &mut Heads<T>,
    logarithms: [&mut Logarithms; 2],
    sizes: Sizes,
    params: DynParams,
) {
    let (rule, Tiles { scores: [m, n], head_dims: [d, e] }) = (Rule::new(&variant, params), tiles);
    let (line, rank) = sizes.deal(block::index() as u32);
    let rows = rule.locate(sizes, line, rank, m);
    let (walk, head) = (rule.walk(rows, [m, n]), rows.head / sizes.group.max(1));
    let queries = q.load_tile([m, d], rule.origin(Side::Queries, rows, 0));
    let (mut softmax, mut sums) = (Softmax::empty(block::tile([m, 1])), Tile::zeros([m, e]));
    for step in 0..walk.steps {
        let (row, is_mixed) = rule.step(rows, walk, step, n);
        let (theirs, at) = (Rows { head, row, ..rows }, rows.at(row));
        let products = dot(queries, load_keys(rule, 0, k, theirs, [n, d], 0).transpose(), Tile::zeros([m, n]));
        let scores = rule.conceal(rule.logits::<T>(products, at).0, at, is_mixed);
        let (extended, weights, decay) = softmax.extend(scores, rule.factor());
        softmax = extended;
        sums = dot(rule.thin(weights, at).cast::<T>(), load_keys(rule, 1, v, theirs, [n, e], 0), sums.rescale(decay));
    }
    let (ended, factors) = softmax.finish(rule, rows.head);
    let factors = if variant.changes_scores() { factors } else { softmax.is_coarse().select(f32::NAN, factors) };
    rule.store(rows, 0, out, (sums * factors).cast::<T>());
    ended.store(rule, rows, logarithms);
}

/// It follows that kernel, with the same arguments and a warp for each job, and [repairs](super::repair) those that need it.
#[kernel(threads = warp::SIZE, stages = 0)]
pub(super) fn repair_attention<T: Element>(
    #[comptime] (variant, tiles): (Variant, Tiles),
    [q, k, v]: [&Heads<T>; 3],
    out: &mut Heads<T>,
    [natural, precise]: [&mut Logarithms; 2],
    sizes: Sizes,
    params: DynParams,
) {
    let (rule, Tiles { scores: [m, _], head_dims: [d, e] }) = (Rule::new(&variant, params), tiles);
    grid::wait_for_previous();
    grid::start_next();
    let (number, zero) = (block::index() as u32, T::lit(0.0));
    let job = rule.locate(sizes, number / sizes.per_line.max(1), number % sizes.per_line.max(1), m);
    let (head, end) = (job.head / sizes.group.max(1), job.sequence.queries.min(job.row + m as i32));

    let repair = Repair { rule, inputs: [q, k, v], head_dim: d, sums: block::tile([SIDE, PIECE]), room: None };

    // Zero, unless an element of the job's first row or column is not finite.
    let probe = |#[comptime] shape: [usize; 2], #[comptime] axis: usize| {
        let is_own = Tile::<i32>::iota(shape, 0) < end - job.row;
        let edge = out.load_tile_if_or(is_own, rule.origin(Side::Queries, job, 0), zero);
        (edge as f32 * 0.0).reduce(Reduction::Add, axis).to_scalar()
    };
    if probe([1, e], 1) + probe([m, 1], 0) != 0.0 {
        block::sync();
        for row in (job.row..end).step_by(SIDE) {
            for piece in 0..val((e / PIECE) as i32) {
                let (rows, column) = (Rows { row, ..job }, piece * PIECE as i32);
                let (softmax, sums) = repair.run(rows, head, column);
                let (ended, factors) = softmax.finish(rule, rows.head);
                rule.store(rows, column, out, (sums * factors).cast::<T>());
                if piece == 0 {
                    ended.store(rule, rows, [natural, precise]);
                }
            }
        }
    }
}
