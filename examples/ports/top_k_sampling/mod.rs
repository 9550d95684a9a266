//! Top-k sampling of a token from each row of logits.

mod kernel;

use std::f64::consts::LOG2_E;

use mosaic::prelude::*;

use super::Variants;
use super::support::{compare, scattered, upload};

pub fn variants() -> anyhow::Result<Variants> {
    let variant = |[k, n]: [usize; 2]| Ok((format!("sample,k={k},n={n}"), kernel::sample([k, n]).mlir()?.into()));
    [20, 50, 64].into_iter().flat_map(|k| [4096, 8192, 16384].map(|n| [k, n])).map(variant).collect()
}

pub fn check(engine: &Engine, stream: &Stream) -> anyhow::Result<()> {
    let (shape @ [rows, vocabulary], k, n, temperature) = ([5, 4500], 20, 2048, 0.7);
    let [coarse, fine] = [1, 7].map(|seed| scattered(rows * vocabulary + seed, seed));
    let logit = |at: usize| bf16::from_f64(3.0 * coarse[at] + fine[at * at % fine.len()]).to_f64();
    let logits = Vec::from_iter((0..rows * vocabulary).map(logit));
    // Each uniform number lies in the middle of the interval of one rank.
    let draw = |(logits, rank): (&[f64], usize)| {
        let mut order = Vec::from_iter(0..vocabulary);
        order.sort_by(|&a, &b| logits[b].total_cmp(&logits[a]));
        let weights = Vec::from_iter(order[..k].iter().map(|&at| (logits[at] / temperature).exp()));
        let middle = (weights[..rank].iter().sum::<f64>() + weights[rank] / 2.0) / weights.iter().sum::<f64>();
        (middle as f32, order[rank] as f64)
    };
    let (uniform, wanted): (Vec<f32>, Vec<f64>) = logits.chunks(vocabulary).zip([0, 19, 7, 12, 3]).map(draw).unzip();
    let (x, u, mut y) = (upload(stream, &logits, shape)?, stream.upload(&uniform)?, stream.zeros([rows])?);
    let sample = engine.load(kernel::sample([k, n]))?;
    sample.launch(stream, Grid::new(rows, n / 32), (&x, &u, &mut y, (LOG2_E / temperature) as f32))?;
    compare("tokens", stream.download(&y)?, &wanted, 0.0)
}
