//! A matrix product in which one warpgroup loads with TMA while another multiplies.

#[path = "../common/mod.rs"]
mod common;

use mosaic::prelude::*;

const THREADS: usize = 2 * warpgroup::SIZE;
/// A block computes this many rows and columns of C, in steps of this much of K.
const SIDE: usize = 64;
const STAGES: usize = 3;

/// `c = a * b`, with one warpgroup that loads and one that multiplies.
#[kernel(threads = THREADS)]
pub fn matmul(a: &Tensor<bf16, 2, Aligned>, b: &Tensor<bf16, 2, Aligned>, c: &mut Tensor<bf16, 2, Aligned>) {
    let (a_tiles, b_tiles) = (Stages::new(STAGES, [SIDE, SIDE]), Stages::new(STAGES, [SIDE, SIDE]));
    let pipeline = Pipeline::new(STAGES, Scope::Warpgroup, 4);
    let [row, column, _] = block::index_xyz().map(|index| index * SIDE);
    let steps = a.dim(1).div_ceil(SIDE);
    if warpgroup::index() == 1 {
        let producer = pipeline.producer();
        for step in 0..steps {
            let slot = producer.acquire();
            slot.load(a_tiles, a, (row, step * SIDE));
            slot.load(b_tiles, b, (step * SIDE, column));
            slot.commit();
        }
    } else {
        let consumer = pipeline.consumer();
        let mut sums = Accumulator::zeros(warpgroup::tile([SIDE, SIDE]));
        for _ in 0..steps {
            let stage = consumer.wait();
            sums = sums.mma(a_tiles.stage(stage), b_tiles.stage(stage));
            mma::wait(0);
            consumer.release();
        }
        c.store_tile((row, column), sums.wait() as bf16);
    }
}

/// Checks the kernel for this M, N and K, of which N and K are multiples of 8.
pub fn run(engine: &Engine, [m, n, k]: [usize; 3]) -> anyhow::Result<()> {
    let (kernel, stream) = (engine.load(matmul)?, engine.device().stream()?);
    let grid = Grid::new([m.div_ceil(SIDE), n.div_ceil(SIDE)], THREADS);
    common::check_product(&stream, [m, n, k], |a, b, c| Ok(kernel.launch(&stream, grid, (a, b, c))?))
}

fn main() -> anyhow::Result<()> {
    run(&Engine::new(&Device::from_env()?), [150, 104, 328])
}
