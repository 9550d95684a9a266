//! The backward pass of causal FlashAttention, with no atomics: one kernel for the queries, and one for keys and values.

mod kernel;

use std::f64::consts::LOG2_E;

use mosaic::prelude::*;

use super::Variants;
use super::attention::weights;
use super::support::{compare, scattered, sum, upload};

pub fn variants() -> anyhow::Result<Variants> {
    let mut all = Vec::new();
    for tile @ [m, n, d] in [[128, 128, 128], [64, 64, 128], [128, 128, 64], [64, 128, 64]] {
        all.push((format!("of_queries,m={m},n={n},d={d}"), kernel::of_queries(tile).mlir()?.into()));
    }
    for tile @ [m, n, d] in [[128, 64, 128], [64, 64, 128], [128, 64, 64], [64, 64, 64]] {
        all.push((format!("of_keys,m={m},n={n},d={d}"), kernel::of_keys(tile).mlir()?.into()));
    }
    Ok(all)
}

pub fn check(engine: &Engine, stream: &Stream) -> anyhow::Result<()> {
    let shape @ [heads, length, d] = [2, 100, 32];
    let (rows, factor) = (heads * length, 1.0 / (d as f64).sqrt());
    let [q, k, v, d_out] = [1, 2, 3, 4].map(|seed| scattered(rows * d, seed));
    let weights = weights(&q, &k, [length, d], true);
    // For each row, the sum over its head's rows of a factor times that row of `tensor`.
    let mix = |tensor: &[f64], factor: &dyn Fn(usize, usize) -> f64| {
        let term = |at: usize, other: usize| factor(at / d, other) * tensor[other * d + at % d];
        Vec::from_iter((0..rows * d).map(|at| sum(length, |i| term(at, at / d / length * length + i))))
    };
    let weight = |query: usize, key: usize| weights[query].0[key % length];
    let out = mix(&v, &weight);
    let d_score = |query: usize, key: usize| {
        factor * weight(query, key) * sum(d, |i| d_out[query * d + i] * (v[key * d + i] - out[query * d + i]))
    };
    let d_scores =
        Vec::from_iter((0..rows * length).map(|at| d_score(at / length, at / length / length * length + at % length)));
    let d_score = |query: usize, key: usize| d_scores[query * length + key % length];

    let [q_in, k_in, v_in, out_in, d_out_in] = [&q, &k, &v, &out, &d_out].map(|it| upload(stream, it, shape));
    let (q_in, k_in, v_in, out_in, d_out_in) = (&q_in?, &k_in?, &v_in?, &out_in?, &d_out_in?);
    let lse = stream.upload(&Vec::from_iter(weights.iter().map(|it| it.1 as f32)))?.reshape([heads, length])?;
    let (mut d_q, mut d_k, mut d_v) = (stream.zeros(shape)?, stream.zeros(shape)?, stream.zeros(shape)?);
    let (mut delta, grid) = (stream.zeros([heads, length])?, Grid::new([length.div_ceil(64), heads], 128));
    let (of_queries, of_keys) =
        (engine.load(kernel::of_queries([64, 32, d]))?, engine.load(kernel::of_keys([64, 32, d]))?);
    let scale = (LOG2_E * factor) as f32;
    of_queries.launch(stream, grid, ([q_in, k_in, v_in, out_in, d_out_in], (&lse, &mut delta, &mut d_q, scale)))?;
    of_keys.launch(stream, grid, ([q_in, k_in, v_in, d_out_in], ([&lse, &delta], [&mut d_k, &mut d_v], scale)))?;
    compare("d_q", stream.download(&d_q)?, &mix(&k, &d_score), 1e-2)?;
    compare("d_k", stream.download(&d_k)?, &mix(&q, &|key, query| d_score(query, key)), 1e-2)?;
    compare("d_v", stream.download(&d_v)?, &mix(&d_out, &|key, query| weight(query, key)), 1e-2)
}
