//! Tunes a sum that accumulates in place, and then the GEMM. `autotune M N K` sets the GEMM's sizes.

#[path = "../common/mod.rs"]
mod common;
#[allow(dead_code)]
#[path = "../gemm/kernels.rs"]
mod gemm;
#[path = "../reduction/kernels.rs"]
mod reduction;

use anyhow::{Context, ensure};
use mosaic::prelude::*;

#[derive(Debug)]
struct Sum {
    threads: usize,
    items_per_thread: usize,
}

fn tune_sum(engine: &Engine, stream: &Stream, n: usize) -> anyhow::Result<()> {
    let each = |threads| [1, 16, 256].map(|items_per_thread| Sum { threads, items_per_thread });
    let configs = [256, 64, 1024].into_iter().flat_map(each);
    let sum = Autotuner::new(engine, configs, |config| reduction::sum::<u32>(config.threads));
    let grid = |config: &Sum| Grid::covering(n.div_ceil(config.items_per_thread), config.threads);

    // The first launch tunes, unless an earlier run has stored a choice. `total` sees only that one launch.
    let (x, mut total) = (stream.upload(&vec![3u32; n])?, stream.upload(&[7u32])?);
    let chosen = sum.launch(stream, grid, (&x, &mut total))?;
    ensure!(stream.download(&total)? == [7 + 3 * n as u32], "the sum is wrong");
    println!("the sum of {n} elements is right, with {chosen:?}");
    Ok(())
}

fn tune_gemm(engine: &Engine, stream: &Stream, sizes @ [m, n, _]: [usize; 3]) -> anyhow::Result<()> {
    // Six stages of the larger tile are more than a block's shared memory holds, so those drop out.
    let mut configs = Vec::new();
    for tile in [[128, 256], [128, 128]] {
        for (stages, cluster) in [(4, 2), (4, 1), (3, 2), (6, 2), (6, 1)] {
            configs.push(gemm::Config { tile, depth: 64, stages, cluster });
        }
    }
    let product = Autotuner::new(engine, configs, |&config| gemm::gemm(config));
    let grid = |&gemm::Config { tile: [rows, columns], cluster, .. }: &gemm::Config| {
        let resident = (stream.device().info().multiprocessors / cluster).max(1);
        Grid::new(resident.min(m.div_ceil(rows * cluster) * n.div_ceil(columns)) * cluster, gemm::THREADS)
    };
    common::check_product(stream, sizes, |a, b, mut c| {
        print!("{}", product.tune(stream, None, grid, (a, b, &mut c))?);
        Ok(product.launch(stream, grid, (a, b, c)).map(drop)?)
    })
}

fn main() -> anyhow::Result<()> {
    let sizes: Vec<usize> = std::env::args().skip(1).map(|size| size.parse()).collect::<Result<_, _>>()?;
    let device = Device::from_env()?;
    let (elements, usual) = if device.is_simulator() { (10_000, [128; 3]) } else { (1 << 26, [2048; 3]) };
    let sizes = if sizes.is_empty() { usual } else { sizes.try_into().ok().context("give M, N and K")? };
    let (engine, stream) = (Engine::new(&device), device.stream()?);
    tune_sum(&engine, &stream, elements)?;
    tune_gemm(&engine, &stream, sizes)
}
