//! A sum over a whole array: in each thread, then each warp, then each block, and last with an atomic.

mod kernels;

use anyhow::ensure;
use mosaic::prelude::*;

fn main() -> anyhow::Result<()> {
    let device = Device::from_env()?;
    let (engine, stream) = (Engine::new(&device), device.stream()?);
    let numbers: Vec<i64> = (0..100_003).map(|i| i * i % 1009 - 500).collect();
    let (x, mut total) = (stream.upload(&numbers)?, stream.zeros([1])?);

    engine.load(kernels::sum::<i64>(256))?.launch(&stream, Grid::new(32, 256), (&x, &mut total))?;

    let (got, expected) = (stream.download(&total)?[0], numbers.iter().sum::<i64>());
    ensure!(got == expected, "the sum is {got}, and should be {expected}");
    println!("reduction: the sum {got} is right on {}", device.info().name);
    Ok(())
}
