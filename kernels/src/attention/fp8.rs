//! The forward pass with both products in fp8.
//!
//! The tensor cores take 8-bit operands only with K last, so a first kernel transposes the values. It also puts each step's
//! keys in the order in which the threads hold their weights, which then go to the second product with no shuffle.

use mosaic::Feature;
use mosaic::dsl::{DynParams, Origin};
use mosaic::operator::{Plan, absent};
use mosaic::prelude::*;

use super::Tiles;
use super::pages::{keys_and_values, load_keys};
use super::problem::{Output, Problem};
use super::rule::{Input, Rule, Side, Variant};
use super::sequence::{Heads, Rows, SLOT, Sizes};
use super::softmax::{Logarithms, Softmax};
use crate::{Real, Result};

/// The greatest weight is from 64 to 256, so that those down to 2⁻¹⁵ of it are not rounded to zero.
const WEIGHT_RANGE: [f32; 2] = [6.0, 2.0];

/// One for each sequence and head, or none.
type Scales = Tensor<f32, 2>;

pub(super) fn forward<O: Real>(plan: &Plan<'_>) -> Result<()> {
    let (mut problem, q) = (Problem::read(plan)?, plan.input::<f8e4m3, 4>("q")?);
    if q.is_empty() {
        return Ok(());
    }
    let [mut by_keys, mut jobs] = [problem.jobs(Side::Keys)?, problem.jobs(Side::Queries)?];
    let [k, v] = keys_and_values(plan, &mut jobs.params)?;
    by_keys.params.take_from(&jobs.params, |it| {
        matches!(it, Input::Pages | Input::PageCount | Input::PageSize | Input::PoolStep(..))
    });
    let (variant, head_dims, [batch, heads, queries, _]) = (&jobs.params.variant, problem.head_dims, q.shape());
    let scores = match plan.features().has(Feature::Wgmma) {
        true if head_dims[1] <= 64 && !variant.is_heavy() => [128, 128],
        true if head_dims[1] <= 128 => [128, 64],
        _ => [64, 32],
    };
    let tiles = Tiles { scores, head_dims };

    let lines = if variant.is_packed[1] { 1 } else { problem.sequences };
    let length = problem.slots(Side::Keys) / lines.max(1) * SLOT;
    let mut transposed = plan.scratch([lines, problem.heads[1], head_dims[1], length])?;
    let (sizes, count) = by_keys.of(scores[1]);
    let kernel = by_keys.params.kernel(plan, transpose_values, tiles)?;
    kernel.launch(Grid::new(count, warpgroup::SIZE), (v, &mut transposed, sizes, &*by_keys.params.args()))?;

    let scales = |name: &str, heads: usize| match plan.tensor(name)? {
        None => absent(),
        Some(given) => given.broadcast_to(&[problem.sequences, heads]).and_then(|it| it.view()).map_err(|_| {
            plan.check().bad_shape(
                name,
                given.shape(),
                format_args!("one that broadcasts to [{}, {heads}]", problem.sequences),
            )
        }),
    };
    let scales =
        [scales("q_scale", heads)?, scales("k_scale", problem.heads[1])?, scales("v_scale", problem.heads[1])?];
    let mut out = Output::<O>::new(plan, "output", [batch, heads, queries, v.shape()[3]])?;
    let mut logarithms =
        [plan.aligned_mut(plan.output::<f32, 3>("log_sum_exp")?.insert_axis(2)?, false)?, plan.scratch([0; 4])?];
    let (inputs, (sizes, count)) = ([plan.aligned(q)?, k, transposed.into_shared()], jobs.of(scores[0]));
    let arguments = ((inputs, scales), &mut out.view, logarithms.each_mut(), sizes, &*jobs.params.args());
    jobs.params.kernel(plan, attention_fp8::<O>, tiles)?.launch(tiles.grid(count), arguments)?;
    out.finish(plan)?;
    problem.check_sequences()
}

/// The columns in the order that turns an accumulator's layout into that of an 8-bit operand.
fn reordered<T: Storable>(tile: Tile<T>) -> Tile<T> {
    let [left, right] = tile.split(1);
    left.interleave(right)
}

/// Where a step's transposed values are, from this one of their rows on. Each sequence starts a slot.
#[device]
fn place(rule: Rule<'_>, Rows { sequence, head, row }: Rows, #[comptime] first: usize) -> impl Origin<4> {
    let (batch, slot) = if rule.variant.is_packed[1] {
        (val(0), sequence.starts[1] as usize / SLOT + sequence.index as usize)
    } else {
        (sequence.index, val(0))
    };
    (masked(batch), masked(head), first, (slot * SLOT + row as usize) / 32 * 32)
}

/// A block for each step of keys. Zeros follow a sequence.
#[kernel(threads = warpgroup::SIZE)]
fn transpose_values(
    #[comptime] (variant, tiles): (Variant, Tiles),
    v: &Heads<f8e4m3>,
    transposed: &mut Heads<f8e4m3>,
    sizes: Sizes,
    params: DynParams,
) {
    let (rule, shape, number) =
        (Rule::new(&variant, params), [tiles.scores[1], tiles.head_dims[1]], block::index() as u32);
    let rows = rule.locate(sizes, number / sizes.per_line.max(1), number % sizes.per_line.max(1), shape[0]);
    if rows.row < rows.sequence.keys {
        let is_key = Tile::<i32>::iota([shape[0], 1], 0) < rows.sequence.keys - rows.row;
        let values = is_key.select(load_keys(rule, 1, v, rows, shape, 0), Tile::zeros(shape));
        transposed.store_tile(place(rule, rows, 0), reordered(values.transpose()));
    }
}

/// A block for each job.
#[kernel(threads = 2 * tiles.scores[0], resident = 1)]
fn attention_fp8<O: Real>(
    #[comptime] (variant, tiles): (Variant, Tiles),
    ([q, k, transposed], [q_scales, k_scales, v_scales]): ([&Heads<f8e4m3>; 3], [&Scales; 3]),
    out: &mut Heads<O>,
    logarithms: [&mut Logarithms; 2],
    sizes: Sizes,
    params: DynParams,
) {
    let (rule, Tiles { scores: [m, n], head_dims: [d, e] }) = (Rule::new(&variant, params), tiles);
    let (line, rank) = sizes.deal(block::index() as u32);
    let rows = rule.locate(sizes, line, rank, m);
    let (walk, head) = (rule.walk(rows, [m, n]), rows.head / sizes.group.max(1));
    let scale = |all: &Scales, head: u32| all.load_tile_or([1, 1], (rows.sequence.index, head), 1.0).to_scalar();
    let (queries, both_scales) =
        (q.load_tile([m, d], rule.origin(Side::Queries, rows, 0)), scale(q_scales, rows.head) * scale(k_scales, head));
    // Each product takes as many registers again as its sums.
    let width = if e > 128 { 64 } else { e };
    let pieces = Vec::from_iter((0..e / width).map(|_| Var::new(Tile::zeros([m, width]))));
    let mut softmax = Softmax::empty(block::tile([m, 1]));
    let last_step = ((rows.sequence.keys - 1).max(0) as u32 / n as u32 * n as u32) as i32;
    for step in 0..walk.steps {
        let (row, is_mixed) = rule.step(rows, walk, step, n);
        let (theirs, at) = (Rows { head, row, ..rows }, rows.at(row));
        let products = dot(queries, load_keys(rule, 0, k, theirs, [n, d], 0).transpose(), Tile::zeros([m, n]));
        let scores = if variant.changes_scores() || variant.has(Input::Softcap) {
            rule.logits::<O>(products * both_scales, at).0 * rule.factor()
        } else {
            products * (both_scales * rule.factor())
        };
        let (extended, weights, decay) =
            softmax.extend_within(rule.conceal(scores, at, is_mixed), val(1.0), WEIGHT_RANGE);
        softmax = extended;
        let weights = reordered(rule.thin(weights, at)) as f8e4m3;
        // A listed block may go on past the last step that was transposed. Its weights are zeros there.
        let written = Rows { row: row.min(last_step), ..theirs };
        for (index, sums) in pieces.iter().enumerate() {
            let values = transposed.load_tile([width, n], place(rule, written, index * width));
            sums.set(dot(weights, values.transpose(), sums.get().rescale(decay)));
        }
    }
    let (ended, factors) = softmax.finish(rule, rows.head);
    let factors = factors * scale(v_scales, head);
    for (index, sums) in pieces.iter().enumerate() {
        rule.store(rows, index * width, out, (sums.get() * factors).cast::<O>());
    }
    ended.store(rule, rows, logarithms);
}
