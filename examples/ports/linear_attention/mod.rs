//! Chunked linear attention with a decay for each head, as in RetNet and Lightning Attention.

mod kernel;

use mosaic::prelude::*;

use super::Variants;
use super::support::{compare, scattered, sum, upload};

pub fn variants() -> anyhow::Result<Variants> {
    let variant = |tile @ [n, d, w]: [usize; 3]| {
        Ok((format!("retention,n={n},d={d},w={w}"), kernel::retention(tile).mlir()?.into()))
    };
    [[64, 128, 64], [64, 128, 32], [128, 128, 64], [64, 64, 64], [64, 64, 32]].into_iter().map(variant).collect()
}

pub fn check(engine: &Engine, stream: &Stream) -> anyhow::Result<()> {
    let (shape @ [heads, length, d], rates) = ([2, 150, 64], [-0.02f32, -0.3]);
    let [q, k, v] = [1, 2, 3].map(|seed| Vec::from_iter(scattered(heads * length * d, seed).iter().map(|it| it / 4.0)));
    let (inputs, mut out) =
        ([upload(stream, &q, shape)?, upload(stream, &k, shape)?, upload(stream, &v, shape)?], stream.zeros(shape)?);
    let retention = engine.load(kernel::retention([64, d, 32]))?;
    retention.launch(
        stream,
        Grid::new([d / 32, heads], 128),
        (inputs.each_ref(), &stream.upload(&rates)?, &mut out),
    )?;
    let of_row = |row: usize| {
        let decay = |back: usize| (f64::from(rates[row / length]) * back as f64).exp2();
        let weight = |back: usize| decay(back) * sum(d, |i| q[row * d + i] * k[(row - back) * d + i]);
        let (weights, v) = (Vec::from_iter((0..=row % length).map(weight)), &v);
        (0..d).map(move |column| sum(weights.len(), |back| weights[back] * v[(row - back) * d + column]))
    };
    compare("out", stream.download(&out)?, &Vec::from_iter((0..heads * length).flat_map(of_row)), 1e-2)
}
