use mosaic::prelude::*;

/// One for each value of a byte.
pub const BINS: usize = 256;

/// Adds to `counts[b]` how often the byte `b` occurs. Each block counts in shared memory first.
#[kernel(threads = BINS)]
pub fn histogram(bytes: &Tensor<u8, 1>, counts: &mut Tensor<u32, 1>) {
    let mut own = Shared::<u32, 1>::new([BINS]);
    let bin = thread::index();
    own[bin] = 0;
    block::sync();

    for i in (thread::global_index()..bytes.len()).step_by(grid::threads()) {
        own.atomic_add(bytes[i] as usize, 1);
    }
    block::sync();

    if own[bin] > 0 {
        counts.atomic_add(bin, own[bin]);
    }
}
