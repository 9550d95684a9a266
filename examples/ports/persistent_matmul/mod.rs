//! `y = silu(x · wᵀ + bias)`, with a block for each SM.

mod kernel;

use mosaic::prelude::*;

use super::Variants;
use super::support::{compare, scattered, sum, upload};

pub fn variants() -> anyhow::Result<Variants> {
    let variant = |[m, n]: [usize; 2]| Ok((format!("linear,m={m},n={n}"), kernel::linear([m, n]).mlir()?.into()));
    [[128, 256], [128, 128], [128, 192], [64, 256]].into_iter().map(variant).collect()
}

pub fn check(engine: &Engine, stream: &Stream) -> anyhow::Result<()> {
    let ([m, n, k], linear) = ([150, 264, 72], engine.load(kernel::linear([64, 128]))?);
    let (x, w, bias, mut y) = (scattered(m * k, 1), scattered(n * k, 2), scattered(n, 3), stream.zeros([m, n])?);
    let inputs = (upload(stream, &x, [m, k])?, upload(stream, &w, [n, k])?, upload(stream, &bias, [n])?);
    linear.launch(stream, Grid::new(2, 128), (&inputs.0, &inputs.1, &inputs.2, &mut y))?;
    let sums = (0..m * n).map(|at| sum(k, |i| x[at / n * k + i] * w[at % n * k + i]) + bias[at % n]);
    compare("y", stream.download(&y)?, &Vec::from_iter(sums.map(|sum| sum / (1.0 + (-sum).exp()))), 5e-3)
}
