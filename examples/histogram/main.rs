//! A histogram of bytes, with atomics in shared and in global memory.

mod kernels;

use anyhow::ensure;
use mosaic::prelude::*;

fn main() -> anyhow::Result<()> {
    let device = Device::from_env()?;
    let (engine, stream) = (Engine::new(&device), device.stream()?);
    let data: Vec<u8> = (0..100_003u64).map(|i| (i * i / 7) as u8).collect();
    let (bytes, mut counts) = (stream.upload(&data)?, stream.zeros([kernels::BINS])?);

    engine.load(kernels::histogram)?.launch(&stream, Grid::new(16, kernels::BINS), (&bytes, &mut counts))?;

    let mut expected = [0u32; kernels::BINS];
    data.iter().for_each(|&byte| expected[usize::from(byte)] += 1);
    let got = stream.download(&counts)?;
    ensure!(got == expected, "the counts are {got:?}, and should be {expected:?}");
    println!("histogram: all {} bins are right on {}", kernels::BINS, device.info().name);
    Ok(())
}
