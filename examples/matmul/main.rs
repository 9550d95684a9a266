//! The plainest matrix product on the tensor cores: load, wait, multiply, wait.

#[path = "../common/mod.rs"]
mod common;

use mosaic::prelude::*;

const THREADS: usize = 128;
/// A block computes this many rows and columns of C, in steps of this much of K.
const SIDE: usize = 64;

#[kernel(threads = THREADS)]
fn matmul(a: &Tensor<bf16, 2, UnitStride>, b: &Tensor<bf16, 2, UnitStride>, c: &mut Tensor<bf16, 2, UnitStride>) {
    let shape = block::tile([SIDE, SIDE]);
    let (a_tile, b_tile) = (SharedTile::new([SIDE, SIDE]), SharedTile::new([SIDE, SIDE]));
    let [row, column, _] = block::index_xyz().map(|index| index * SIDE);
    let mut sums = Accumulator::zeros(shape);
    for step in 0..a.dim(1).div_ceil(SIDE) {
        a_tile.store(a.load_tile(shape, (row, step * SIDE)));
        b_tile.store(b.load_tile(shape, (step * SIDE, column)));
        block::sync();
        sums = sums.mma(a_tile, b_tile);
        mma::wait(0);
        block::sync();
    }
    c.store_tile((row, column), sums.wait() as bf16);
}

/// Checks the kernel for this M, N and K, which may be any numbers.
pub fn run(engine: &Engine, [m, n, k]: [usize; 3]) -> anyhow::Result<()> {
    let (kernel, stream) = (engine.load(matmul)?, engine.device().stream()?);
    let grid = Grid::new([m.div_ceil(SIDE), n.div_ceil(SIDE)], THREADS);
    common::check_product(&stream, [m, n, k], |a, b, c| Ok(kernel.launch(&stream, grid, (a, b, c))?))
}

fn main() -> anyhow::Result<()> {
    run(&Engine::new(&Device::from_env()?), [150, 99, 201])
}
