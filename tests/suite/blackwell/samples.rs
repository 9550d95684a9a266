//! The kernels of `docs/blackwell.md`.

use mosaic::dsl::mma::ScaledBy;
use mosaic::prelude::*;

/// `c = a · bᵀ`, for `c` of 128×128. A step takes 128 bytes of K, and so many scales of each row.
#[kernel(threads = 256)]
pub fn scaled<T: ScaledBy<S>, S: Storable>(
    #[comptime] count: usize,
    [a, b]: [&Tensor<T, 2>; 2],
    [a_scales, b_scales]: [&Tensor<S, 2>; 2],
    c: &mut Tensor<f32, 2>,
) {
    let left = (SharedTile::new([128, 128]), SharedTile::new([128, count]));
    let right = (SharedTile::new([128, 128]), SharedTile::new([128, count]));
    let mut sums = Accumulator::zeros(block::tile([128, 128]));
    for step in 0..a.dim(1).div_ceil(128) {
        left.0.store(a.load_tile([128, 128], (0, 128 * step)));
        right.0.store(b.load_tile([128, 128], (0, 128 * step)));
        left.1.store(a_scales.load_tile([128, count], (0, count * step)));
        right.1.store(b_scales.load_tile([128, count], (0, count * step)));
        block::sync();
        sums = sums.mma_scaled(left, right);
        mma::wait(0);
        block::sync();
    }
    c.store_tile((0, 0), sums.wait());
}

/// Each pair of blocks takes 256×128 of `c`, and each block loads half of what that needs of `b`.
#[kernel(threads = 160, cluster = 2)]
pub fn paired(a: &Tensor<bf16, 2, Aligned>, b: &Tensor<bf16, 2, Aligned>, c: &mut Tensor<f32, 2>) {
    let (left, right) = (Stages::new(3, [128, 64]), Stages::new(3, [64, 64]));
    let (pipeline, steps) = (Pipeline::new(3, Scope::Warp, 4), a.dim(1).div_ceil(64));
    let (row, column) = (128 * block::index(), 128 * block::index_xyz()[1]);
    if warp::index() == 4 {
        let producer = pipeline.producer();
        for step in 0..steps {
            let slot = producer.acquire();
            slot.load(left, a, (row, 64 * step));
            slot.load(right, b, (64 * step, column + 64 * cluster::rank()));
            slot.commit();
        }
    } else {
        let consumer = pipeline.consumer();
        let mut sums = Accumulator::zeros(warpgroup::tile([128, 128]));
        for step in 0..steps {
            let stage = consumer.wait();
            sums = sums.mma_pair(left.stage(stage), right.stage(stage));
            mma::wait(1);
            if step > 0 {
                consumer.release();
            }
        }
        c.store_tile((row, column), sums.wait());
    }
}

/// The grid has a block for each 128 rows of `c`.
#[kernel(threads = 128, cluster = blocks)]
pub fn persistent(#[comptime] blocks: usize, a: &Tensor<bf16, 2>, b: &Tensor<bf16, 2>, c: &mut Tensor<f32, 2>) {
    let mut tile = block::index();
    while tile < grid::blocks() {
        let mut sums = Tile::zeros([128, 64]);
        for k in (0..a.dim(1)).step_by(64) {
            sums = dot(a.load_tile([128, 64], (128 * tile, k)), b.load_tile([64, 64], (k, 0)), sums);
        }
        c.store_tile((128 * tile, 0), sums);
        tile = grid::next_block();
    }
}

#[test]
fn the_manual_shows_these_kernels() {
    let fences = include_str!("../../../docs/blackwell.md").split("```rust\n").skip(1);
    let samples: Vec<&str> = fences.map(|rest| rest.split_once("```").unwrap().0).collect();
    assert_eq!(samples.len(), 3);
    samples.iter().for_each(|sample| assert!(include_str!("samples.rs").contains(sample), "{sample}"));
}
