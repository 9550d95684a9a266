//! `y = a * x + y`, once with a thread for each element and once with 16-byte vectors.

mod kernels;

use anyhow::ensure;
use mosaic::prelude::*;

fn main() -> anyhow::Result<()> {
    let device = Device::from_env()?;
    let (engine, stream) = (Engine::new(&device), device.stream()?);
    let n = 100_003;
    let x = stream.upload(&(0..n).map(|i| i as f32).collect::<Vec<_>>())?;
    let mut y = stream.upload(&vec![1.0f32; n])?;

    let (plain, vectors) = (engine.load(kernels::saxpy)?, engine.load(kernels::saxpy_vectors)?);
    plain.launch(&stream, Grid::covering(n, 256), (2.0, &x, &mut y))?;
    vectors.launch(&stream, Grid::covering(n.div_ceil(kernels::WIDTH), 256), (3.0, &x, &mut y))?;

    for (i, got) in stream.download(&y)?.into_iter().enumerate() {
        ensure!(got == 5.0 * i as f32 + 1.0, "y[{i}] is {got}");
    }
    println!("saxpy: all {n} elements are right on {}", device.info().name);
    Ok(())
}
