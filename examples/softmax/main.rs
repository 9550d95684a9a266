//! The softmax of each row of a matrix, for rows of any length up to the tile's.

use std::f32::consts::LOG2_E;

use anyhow::ensure;
use mosaic::prelude::*;

/// A block has this many warps, and each takes one row.
const WARPS: usize = 4;

#[kernel(threads = WARPS * warp::SIZE)]
fn softmax(#[comptime] width: usize, x: &Tensor<f32, 2, UnitStride>, y: &mut Tensor<f32, 2, UnitStride>) {
    assert!(x.dim(1) <= width, "a row of {} elements does not fit a tile of {}", x.dim(1), width);
    let origin = (block::index() * WARPS + warp::index(), 0);
    let row = x.load_tile(warp::tile([1, width]), origin);
    let weights = ((row - row.row_max()) * LOG2_E).exp2_approx();
    y.store_tile(origin, weights * weights.row_sum().recip());
}

/// Checks the kernel on a matrix of these sizes.
pub fn run(engine: &Engine, [rows, columns]: [usize; 2]) -> anyhow::Result<()> {
    let stream = engine.device().stream()?;
    // All are far below zero, so a padding of zeros that reached a reduction would swamp them.
    let x: Vec<f32> = (0..rows * columns).map(|i| 8.0 * (i as f32).sin() - 200.0).collect();
    let (device_x, mut y) = (stream.upload(&x)?.reshape([rows, columns])?, stream.zeros([rows, columns])?);
    let kernel = engine.load(softmax(columns.next_power_of_two()))?;
    kernel.launch(&stream, Grid::new(rows.div_ceil(WARPS), WARPS * warp::SIZE), (&device_x, &mut y))?;

    for (row, (x, y)) in x.chunks(columns).zip(stream.download(&y)?.chunks(columns)).enumerate() {
        let total: f64 = x.iter().map(|&x| f64::from(x).exp()).sum();
        for (&x, &got) in x.iter().zip(y) {
            let expected = f64::from(x).exp() / total;
            ensure!((f64::from(got) / expected - 1.0).abs() < 1e-5, "row {row} has {got} for {expected}");
        }
    }
    println!("softmax: all {rows}x{columns} elements are right on {}", engine.device().info().name);
    Ok(())
}

fn main() -> anyhow::Result<()> {
    run(&Engine::new(&Device::from_env()?), [37, 781])
}
