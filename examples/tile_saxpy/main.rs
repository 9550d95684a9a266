//! `y = a * x + y`, a tile at a time.

use anyhow::ensure;
use mosaic::prelude::*;

const THREADS: usize = 256;
/// How many elements a block takes.
const SPAN: usize = 2048;

#[kernel(threads = THREADS)]
fn saxpy(a: f32, x: &Tensor<f32, 1, UnitStride>, y: &mut Tensor<f32, 1, UnitStride>) {
    let (shape, start) = (block::tile([1, SPAN]), block::index() * SPAN);
    y.store_tile(start, a * x.load_tile(shape, start) + y.load_tile(shape, start));
}

/// Checks the kernel on `n` elements.
pub fn run(engine: &Engine, n: usize) -> anyhow::Result<()> {
    let stream = engine.device().stream()?;
    let x = stream.upload(&(0..n).map(|i| i as f32).collect::<Vec<_>>())?;
    let mut y = stream.upload(&vec![1.0f32; n])?;
    engine.load(saxpy)?.launch(&stream, Grid::new(n.div_ceil(SPAN), THREADS), (2.0, &x, &mut y))?;

    for (i, got) in stream.download(&y)?.into_iter().enumerate() {
        ensure!(got == 2.0 * i as f32 + 1.0, "y[{i}] is {got}");
    }
    println!("tile_saxpy: all {n} elements are right on {}", engine.device().info().name);
    Ok(())
}

fn main() -> anyhow::Result<()> {
    run(&Engine::new(&Device::from_env()?), 100_003)
}
