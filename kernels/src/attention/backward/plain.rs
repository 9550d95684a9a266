//! The backward pass in the plain style, for any options on any GPU. Each gradient has a kernel whose blocks own their part of it, so
//! nothing is added atomically.

use mosaic::dsl::DynParams;
use mosaic::prelude::*;

use super::rows::{Statistics, Weights, load_statistics};
use crate::attention::rule::{Input, Rule, Side, Variant};
use crate::attention::sequence::{Heads, Rows, Sequence, Sizes};
use crate::attention::{Element, Tiles};

/// A block for each job of queries.
#[kernel(threads = 2 * tiles.scores[0])]
pub(super) fn attention_queries_backward<T: Element>(
    #[comptime] (variant, tiles): (Variant, Tiles),
    [q, k, v, d_out]: [&Heads<T>; 4],
    (statistics, d_q): (&Statistics, &mut Heads<T>),
    sizes: Sizes,
    params: DynParams,
) {
    let (rule, Tiles { scores: [m, n], head_dims: [d, e] }) = (Rule::new(&variant, params), tiles);
    let (line, rank) = sizes.deal(block::index() as u32);
    let rows = rule.locate(sizes, line, rank, m);
    let (walk, head) = (rule.walk(rows, [m, n]), rows.head / sizes.group.max(1));
    let [queries, d_outputs] =
        [(q, d), (d_out, e)].map(|(from, width)| rule.load(Side::Queries, rows, from, [m, width]));
    let [high, low, delta] = load_statistics(rule, statistics, sizes, rows, m).map(Tile::transpose);
    let mut sums = Tile::zeros([m, d]);
    for step in 0..walk.steps {
        let (row, is_mixed) = rule.step(rows, walk, step, n);
        let theirs = Rows { head, row, ..rows };
        let [keys, values] = [(k, d), (v, e)].map(|(from, width)| rule.load(Side::Keys, theirs, from, [n, width]));
        let products = dot(queries, keys.transpose(), Tile::zeros([m, n]));
        let d_weights = dot(d_outputs, values.transpose(), Tile::zeros([m, n]));
        let weights = Weights::of::<T>(rule, rows.at(row), is_mixed, products, [high, low]);
        sums = dot(weights.d_products(d_weights, delta).cast::<T>(), keys, sums);
    }
    rule.store(rows, 0, d_q, (sums * rule.given::<f32>(Input::Scale)).cast::<T>());
}

/// A block for each job of keys, which goes through all heads of queries that share them. It makes the gradients that are
/// `wanted`: those of the keys, of the values, or both.
#[kernel(threads = 2 * tiles.scores[0], resident = 1)]
pub(super) fn attention_keys_backward<T: Element>(
    #[comptime] (variant, (tiles, wanted)): (Variant, (Tiles, [bool; 2])),
    [q, k, v, d_out]: [&Heads<T>; 4],
    (statistics, [d_k, d_v]): (&Statistics, [&mut Heads<T>; 2]),
    sizes: Sizes,
    params: DynParams,
) {
    let (rule, Tiles { scores: [m, n], head_dims: [d, e] }) = (Rule::new(&variant, params), tiles);
    let (line, rank) = sizes.deal(block::index() as u32);
    let rows = rule.locate(sizes, line, rank, m);
    let [keys, values] = [(k, d), (v, e)].map(|(from, width)| rule.load(Side::Keys, rows, from, [m, width]));
    let (mut d_keys, mut d_values) = (Tile::zeros([m, d]), Tile::zeros([m, e]));
    for head in rows.head * sizes.group..(rows.head + 1) * sizes.group {
        let own = Rows { head, ..rows };
        let walk = rule.walk(own, [m, n]);
        for step in 0..walk.steps {
            let (row, is_mixed) = rule.step(own, walk, step, n);
            let theirs = Rows { row, ..own };
            let load = |from: &Heads<T>, #[comptime] width: usize| rule.load(Side::Queries, theirs, from, [n, width]);
            let (queries, d_outputs) = (load(q, d), load(d_out, e));
            let [high, low, delta] = load_statistics(rule, statistics, sizes, theirs, n);
            let products = dot(keys, queries.transpose(), Tile::zeros([m, n]));
            let d_weights = wanted[0].then(|| dot(values, d_outputs.transpose(), Tile::zeros([m, n])));
            let weights = Weights::of::<T>(rule, own.at(row), is_mixed, products, [high, low]);
            if wanted[1] {
                d_values = dot(weights.of_values().cast::<T>(), d_outputs, d_values);
            }
            if let Some(d_weights) = d_weights {
                d_keys = dot(weights.d_products(d_weights, delta).cast::<T>(), queries, d_keys);
            }
        }
    }
    if wanted[0] {
        rule.store(rows, 0, d_k, (d_keys * rule.given::<f32>(Input::Scale)).cast::<T>());
    }
    if wanted[1] {
        rule.store(rows, 0, d_v, rule.boosted(d_values).cast::<T>());
    }
}

/// A block for each tile of the bias. It adds up the gradients along the axes that the bias was broadcast along, and `is_shared`
/// says whether the queries and the keys are among those.
#[kernel(threads = 2 * tiles.scores[0])]
pub(super) fn attention_bias_backward<T: Element, B: Float>(
    #[comptime] (variant, (tiles, is_shared)): (Variant, (Tiles, [bool; 2])),
    [q, k, v, d_out]: [&Heads<T>; 4],
    (statistics, d_bias): (&Statistics, &mut Tensor<B, 4>),
    sizes: Sizes,
    params: DynParams,
) {
    let (rule, Tiles { scores: [m, n], head_dims: [d, e] }) = (Rule::new(&variant, params), tiles);
    let mut number = block::index() as u32;
    let mut along = |#[comptime] axis: usize, #[comptime] step: usize, all: usize| {
        let count = (d_bias.dim(axis) as u32).div_ceil(step as u32).max(1);
        let own = number % count;
        number /= count;
        (own, if d_bias.dim(axis) == 1 { (all as u32).div_ceil(step as u32) } else { own + 1 })
    };
    let (columns, rows) = (along(3, n, k.dim(2)), along(2, m, q.dim(2)));
    let (heads, batches) = (along(1, 1, q.dim(1)), along(0, 1, q.dim(0)));
    let mut sums = Tile::<f32>::zeros([m, n]);
    for index in batches.0..batches.1 {
        let keys = rule.bounds(1, index, (q.dim(0) as u32, [sizes.queries, sizes.keys])).1.min(sizes.keys);
        let sequence = Sequence { index, starts: [val(0); 2], queries: sizes.queries, keys };
        for head in heads.0..heads.1 {
            for row in rows.0..rows.1 {
                for column in columns.0..columns.1 {
                    let own = Rows { sequence, head, row: row as i32 * m as i32 };
                    let theirs = Rows { sequence, head: head / sizes.group.max(1), row: column as i32 * n as i32 };
                    let [products, d_weights] = [(q, k, d), (d_out, v, e)].map(|(left, right, width)| {
                        let left = rule.load(Side::Queries, own, left, [m, width]);
                        let right = rule.load(Side::Keys, theirs, right, [n, width]);
                        dot(left, right.transpose(), Tile::zeros([m, n]))
                    });
                    let [high, low, delta] = load_statistics(rule, statistics, sizes, own, m).map(Tile::transpose);
                    let weights = Weights::of::<T>(rule, own.at(theirs.row), val(true), products, [high, low]);
                    sums += weights.d_scores(d_weights, delta);
                }
            }
        }
    }
    let sums = (0..2).filter(|&axis| is_shared[axis]).fold(sums, |sums, axis| sums.reduce(Reduction::Add, axis));
    d_bias.store_tile(
        (masked(batches.0), masked(heads.0), rows.0 as usize * m, columns.0 as usize * n),
        sums.cast::<B>(),
    );
}
