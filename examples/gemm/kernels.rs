//! The GEMM kernel, and all that is specific to it.

use mosaic::prelude::*;

/// The choices that a GEMM is compiled for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Config {
    /// The rows and columns of C that a block computes at a time, both multiples of 128.
    pub tile: [usize; 2],
    /// How much of K a stage holds.
    pub depth: usize,
    /// How many stages the ring has.
    pub stages: usize,
    /// How many blocks, one below the other, share each tile of B.
    pub cluster: usize,
}

impl Config {
    /// For large matrices on sm_90a.
    pub const HOPPER: Self = Self { tile: [128, 256], depth: 64, stages: 4, cluster: 2 };
    /// For any GPU from sm_80 on.
    pub const PORTABLE: Self = Self { tile: [128, 128], depth: 32, stages: 4, cluster: 1 };
}

/// Two warpgroups multiply, each for half of a tile's rows, and one warp of a third feeds them.
const CONSUMERS: usize = 2;
/// The size of a block.
pub const THREADS: usize = (CONSUMERS + 1) * warpgroup::SIZE;
/// C leaves through shared memory in slices of this many columns.
const SLICE: usize = 64;

/// A row-major matrix, as TMA needs it.
pub type Matrix = Tensor<bf16, 2, Aligned>;

/// `c = a * b`. Each block stays on its multiprocessor, and works through its share of the tiles of `c`.
#[kernel(threads = THREADS, cluster = config.cluster)]
pub fn gemm(#[comptime] config: Config, a: &Matrix, b: &Matrix, c: &mut Matrix) {
    let Config { tile: [rows, columns], depth, stages, .. } = config;
    assert!(columns % (2 * SLICE) == 0, "a tile cannot have {columns} columns");
    let height = rows / CONSUMERS;
    let (a_tiles, b_tiles) = (Stages::new(stages, [rows, depth]), Stages::new(stages, [depth, columns]));
    let c_slices = Stages::new(2 * CONSUMERS, [height, SLICE]);
    let pipeline = Pipeline::clustered(stages, Scope::Warp, 4 * CONSUMERS);
    let tiles = Scheduler::new(c.shape(), config.tile);
    let (steps, group) = (a.dim(1).div_ceil(depth) as u32, warpgroup::index());

    if group == CONSUMERS {
        warpgroup::set_registers(40);
        if warp::index() == 4 * CONSUMERS {
            let producer = pipeline.producer();
            for (row, column) in tiles {
                for step in 0..steps {
                    let waiting = warp::region("wait for a free stage");
                    let (slot, k) = (producer.acquire(), step * depth as u32);
                    waiting.end();
                    let _loading = warp::region("issue loads");
                    slot.load(a_tiles, a, (row, k));
                    slot.multicast(Axis::X, b_tiles, b, (k, column));
                    slot.commit();
                }
            }
        }
    } else {
        warpgroup::set_registers(232);
        let consumer = pipeline.consumer();
        for (row, column) in tiles {
            let mut sums = Accumulator::zeros(warpgroup::tile([height, columns]));
            for step in 0..steps {
                let waiting = warpgroup::region("wait for data");
                let stage = consumer.wait();
                waiting.end();
                let _multiplying = warpgroup::region("multiply");
                sums = sums.mma(a_tiles.stage(stage).part([height, depth], (group, 0)), b_tiles.stage(stage));
                // This product runs on, and the one before it gives its stage back.
                mma::wait(1);
                if step > 0 {
                    consumer.release();
                }
            }
            let _storing = warpgroup::region("store");
            let result = sums.wait();
            if steps > 0 {
                consumer.release();
            }
            // Each warpgroup fills one of its two slices while TMA empties the other.
            for index in 0..columns / SLICE {
                let slice = c_slices.stage(2 * group + index % 2);
                tma::wait_for_stores(Scope::Warpgroup, 1);
                slice.store(result.slice([height, SLICE], [0, index * SLICE]) as bf16);
                tma::store(Scope::Warpgroup, slice, c, (row + group * height, column + index * SLICE));
            }
        }
    }
}
