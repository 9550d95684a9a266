//! Launches the kernel that `build.rs` compiled. This program has no compiler in it.

use anyhow::{Result, ensure};
use mosaic::prelude::*;
use mosaic::{Bundle, Kernel};

const ARTIFACT: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/square.mosaic"));

fn main() -> Result<()> {
    let device = Device::from_env()?;
    let (program, stream) = (device.load_bundle(&Bundle::from_bytes(ARTIFACT)?)?, device.stream()?);
    // SAFETY: it was compiled from a `#[kernel]` with these parameters.
    let square: Kernel<(&Tensor<f32, 1>, &mut Tensor<f32, 1>)> =
        unsafe { Kernel::from_untyped(program.kernel("square")?) };

    let numbers: Vec<f32> = (0..1000u16).map(f32::from).collect();
    let (x, mut y) = (stream.upload(&numbers)?, stream.zeros([numbers.len()])?);
    square.launch(&stream, Grid::covering(numbers.len(), 256), (&x, &mut y))?;
    ensure!(stream.download(&y)?.into_iter().eq(numbers.iter().map(|x| x * x)), "the squares are wrong");
    println!("aot: the squares are right on {}, from code for {}", device.info().name, program.artifact().arch);
    Ok(())
}
