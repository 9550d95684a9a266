//! FlashAttention's forward pass.

mod kernel;

use std::f64::consts::LOG2_E;

use mosaic::prelude::*;

use super::Variants;
use super::support::{compare, scattered, sum, upload};

pub fn variants() -> anyhow::Result<Variants> {
    let variant = |([m, n, d], causal): ([usize; 3], bool)| {
        Ok((
            format!("attention,m={m},n={n},d={d},causal={}", u8::from(causal)),
            kernel::attention(([m, n, d], causal)).mlir()?.into(),
        ))
    };
    let tiles = [[128, 128, 128], [128, 64, 128], [128, 128, 64], [192, 128, 64], [64, 128, 64]];
    tiles.into_iter().flat_map(|tile| [(tile, false), (tile, true)]).map(variant).collect()
}

/// For each query of each head, the weight of each key, and the logarithm of the sum that they were divided by.
pub fn weights(q: &[f64], k: &[f64], [length, d]: [usize; 2], is_causal: bool) -> Vec<(Vec<f64>, f64)> {
    let of_query = |query: usize| {
        let score =
            |key: usize| sum(d, |i| q[query * d + i] * k[(query / length * length + key) * d + i]) / (d as f64).sqrt();
        let all = Vec::from_iter(
            (0..length).map(|key| if is_causal && key > query % length { 0.0 } else { score(key).exp() }),
        );
        let total: f64 = all.iter().sum();
        (all.into_iter().map(|weight| weight / total).collect(), total.log2())
    };
    (0..q.len() / d).map(of_query).collect()
}

pub fn check(engine: &Engine, stream: &Stream) -> anyhow::Result<()> {
    let shape @ [heads, length, d] = [2, 150, 32];
    let [q, k, v] = [1, 2, 3].map(|seed| scattered(heads * length * d, seed));
    let inputs = [upload(stream, &q, shape)?, upload(stream, &k, shape)?, upload(stream, &v, shape)?];
    for is_causal in [false, true] {
        let (mut out, mut lse) = (stream.zeros(shape)?, stream.zeros([heads, length, 1])?);
        let (grid, scale) = (Grid::new([2 * length.div_ceil(128), heads], 128), (LOG2_E / (d as f64).sqrt()) as f32);
        let attention = engine.load(kernel::attention(([64, 32, d], is_causal)))?;
        attention.launch(stream, grid, (inputs.each_ref(), (&mut out, &mut lse, scale)))?;
        let weights = weights(&q, &k, [length, d], is_causal);
        let mixed =
            |at: usize| sum(length, |key| weights[at / d].0[key] * v[(at / d / length * length + key) * d + at % d]);
        compare("out", stream.download(&out)?, &Vec::from_iter((0..q.len()).map(mixed)), 8e-3)?;
        compare("lse", stream.download(&lse)?, &Vec::from_iter(weights.iter().map(|it| it.1)), 1e-4)?;
    }
    Ok(())
}
