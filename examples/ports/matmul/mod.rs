//! `c = a · b`, with a block for each tile.

mod kernel;

use mosaic::prelude::*;

use super::Variants;
use super::support::{compare, scattered, sum, upload};

pub fn variants() -> anyhow::Result<Variants> {
    let variant = |[m, n]: [usize; 2]| Ok((format!("matmul,m={m},n={n}"), kernel::matmul([m, n]).mlir()?.into()));
    [[128, 256], [128, 128], [64, 128], [128, 64]].into_iter().map(variant).collect()
}

pub fn check(engine: &Engine, stream: &Stream) -> anyhow::Result<()> {
    let ([m, n, k], matmul) = ([300, 136, 200], engine.load(kernel::matmul([128, 128]))?);
    let (a, b, mut c) = (scattered(m * k, 1), scattered(k * n, 2), stream.zeros([m, n])?);
    let grid = Grid::new(2 * m.div_ceil(256) * n.div_ceil(128), 256);
    matmul.launch(stream, grid, (&upload(stream, &a, [m, k])?, &upload(stream, &b, [k, n])?, &mut c))?;
    let wanted = Vec::from_iter((0..m * n).map(|at| sum(k, |i| a[at / n * k + i] * b[i * n + at % n])));
    compare("c", stream.download(&c)?, &wanted, 4e-3)
}
