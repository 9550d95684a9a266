//! A matrix transpose through shared memory.

mod kernels;

use anyhow::ensure;
use mosaic::prelude::*;

fn main() -> anyhow::Result<()> {
    let device = Device::from_env()?;
    let (engine, stream) = (Engine::new(&device), device.stream()?);
    let (rows, columns) = (150, 333);
    let from = stream.upload(&(0..rows * columns).map(|i| i as f32).collect::<Vec<_>>())?.reshape([rows, columns])?;
    let mut to = stream.zeros([columns, rows])?;

    let grid = Grid::new([columns, rows].map(|size| size.div_ceil(kernels::TILE)), [kernels::TILE, kernels::ROWS]);
    engine.load(kernels::transpose::<f32>)?.launch(&stream, grid, (&from, &mut to))?;

    for (i, got) in stream.download(&to)?.into_iter().enumerate() {
        let (column, row) = (i / rows, i % rows);
        ensure!(got == (row * columns + column) as f32, "to[({column}, {row})] is {got}");
    }
    println!("transpose: all {rows}x{columns} elements are right on {}", device.info().name);
    Ok(())
}
