use mosaic::prelude::*;

/// Adds all of `x` to `total[0]`. Any number of blocks works; `threads` is a power of two from 32 up.
///
/// Without `resident`, the assembler would spill a few registers to fit one more block.
#[kernel(threads = threads, resident = 1)]
pub fn sum<T: mosaic::dsl::Atomic>(#[comptime] threads: usize, x: &Tensor<T, 1>, total: &mut Tensor<T, 1>) {
    assert!(threads.is_power_of_two() && threads >= warp::SIZE, "a block cannot have {threads} threads");
    let mut own = T::lit(0);
    for i in (thread::global_index()..x.len()).step_by(grid::threads()) {
        own += x[i];
    }

    let mut of_warp = Shared::<T, 1>::new([threads / warp::SIZE]);
    own = warp::sum(own);
    if warp::lane() == 0 {
        of_warp[warp::index()] = own;
    }
    block::sync();

    if warp::index() == 0 {
        let lane = warp::lane();
        let of_block = warp::sum(if lane < of_warp.len() { of_warp[lane] } else { T::lit(0) });
        if lane == 0 {
            total.atomic_add(0, of_block);
        }
    }
}
