//! A small library of lazy arrays. It builds a module of `linalg` in memory for each graph, and Mosaic does the rest.

mod array;
mod graph;
mod jit;
mod lower;

use anyhow::{Result, ensure};
use mosaic::DType;
use mosaic::prelude::*;

use crate::array::{Array, Binary, Unary};
use crate::jit::Jit;

const ROWS: usize = 37;
const WIDTH: usize = 72;

/// A norm, a product on the tensor cores, an activation and a softmax.
fn layer(x: &Array, weights: &Array, bias: &Array, gain: f32) -> Array {
    let normed = x * ((x * x).sum() / WIDTH as f32).map(Unary::Rsqrt);
    let hidden = normed.cast(DType::F16).matmul(&weights.transpose()) + bias;
    let logits = hidden.map(Unary::Tanh).zip(Binary::Max, -0.5) * gain;
    let shares = (&logits - logits.max()).map(Unary::Exp);
    &shares / shares.sum()
}

fn layer_on_the_host(row: &[f32], weights: &[f32], bias: &[f32], gain: f32) -> Vec<f32> {
    let scale = (row.iter().map(|x| x * x).sum::<f32>() / WIDTH as f32).sqrt().recip();
    let dot = |own: &[f32]| row.iter().zip(own).map(|(x, weight)| x * scale * weight).sum::<f32>();
    let share = |(own, bias): (&[f32], &f32)| ((dot(own) + bias).tanh().max(-0.5) * gain).exp();
    let shares: Vec<f32> = weights.chunks(WIDTH).zip(bias).map(share).collect();
    shares.iter().map(|share| share / shares.iter().sum::<f32>()).collect()
}

fn main() -> Result<()> {
    let device = Device::from_env()?;
    let mut jit = Jit::new(&device)?;
    let wave = |count: usize, scale: f32| Vec::from_iter((0..count).map(|i| ((i * i % 1009) as f32).sin() * scale));
    let (mut expected, all_weights, biases) = (wave(ROWS * WIDTH, 3.0), wave(WIDTH * WIDTH, 0.1), wave(WIDTH, 0.5));
    let (mut x, bias) = (jit.upload(&[ROWS, WIDTH], &expected)?, jit.upload(&[WIDTH], &biases)?);
    let weights = jit.upload(&[WIDTH, WIDTH], &all_weights)?.cast(DType::F16);
    jit.evaluate(&[&weights])?;

    for gain in [2.0, -1.5, 0.5] {
        x = layer(&x, &weights, &bias, gain);
        jit.evaluate(&[&x])?;
        expected = expected.chunks(WIDTH).flat_map(|row| layer_on_the_host(row, &all_weights, &biases, gain)).collect();
    }
    let got = jit.download(&x)?;
    ensure!(got.len() == expected.len(), "{} elements came back, not {}", got.len(), expected.len());
    for (i, (got, expected)) in got.into_iter().zip(expected).enumerate() {
        ensure!((got / expected - 1.0).abs() < 5e-3, "element {i} is {got}, not {expected}");
    }
    ensure!(jit.programs.len() == 2, "a cast and three layers of one form took {} programs", jit.programs.len());
    let kernels = jit.programs.values().map(|(program, _)| program.all_kernels().count()).max().unwrap_or(0);
    ensure!(kernels <= 4, "a layer took {kernels} kernels");
    let mistake = jit.download(&(x.matmul(&x) + 1.0)).err().map(|error| error.to_string());
    ensure!(mistake.as_deref() == Some("Matmul cannot take [[37, 72], [37, 72]]"), "a mistake gave {mistake:?}");
    println!("jit_compiler: three layers are right on {}, from one program of {kernels} kernels", device.info().name);
    Ok(())
}

#[test]
fn the_answers_are_right() -> Result<()> {
    main()
}
