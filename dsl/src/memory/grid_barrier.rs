//! A barrier for all the threads of a cooperative launch.

use mosaic_abi::DType;

use super::MemoryOrder::{Acquire, Release};
use super::tensor::memref_type;
use super::{MemoryScope, Tensor};
use crate::{Param, block, flow, grid, ir, thread};

/// The bit of the counter that flips when the last block arrives.
const PHASE: u32 = 1 << 31;

/// A barrier for the whole grid. A kernel takes it as a parameter, `barrier: &mut GridBarrier`, for which a launch takes a
/// buffer of one `u32` and clears it. The launch is refused unless its grid is cooperative.
#[derive(Debug)]
pub struct GridBarrier {
    pub(crate) counter: Tensor<u32>,
}

impl GridBarrier {
    /// Waits for all the grid's threads, and makes their earlier writes visible to each other. All must call it.
    #[track_caller]
    pub fn sync(&mut self) {
        let counter = self.counter.atomic(0, MemoryScope::Device);
        let ([x, y, z], [column, row, layer]) = (thread::index_xyz(), block::index_xyz());
        let [columns, rows, layers] = grid::blocks_xyz();
        // The blocks' steps add up to the phase bit, so the other bits are zero again for the next round.
        let step = (column | row | layer).eq(0).select(PHASE + 1 - (columns * rows * layers).cast::<u32>(), 1);
        block::sync();
        flow::when((x | y | z).eq(0), || {
            let before = counter.fetch_add(step, Release);
            flow::repeat_while(|| ((counter.load(Acquire) ^ before) & PHASE).eq(0), || ());
        });
        block::sync();
    }
}

impl Param for &mut GridBarrier {
    type Declared = GridBarrier;
    type Lent<'a> = &'a mut GridBarrier;

    fn declare(name: &str) -> GridBarrier {
        // SAFETY: it only makes a launch refuse more.
        unsafe { ir::kernel_attribute("mosaic.cooperative", "") };
        let attributes = [("mosaic.access", "\"write\""), ("mosaic.cleared", "")];
        // SAFETY: a launch checks that nothing overlaps it, and clears it.
        let counter = unsafe { ir::parameter(name, memref_type(DType::U32, 1, false), &attributes) };
        GridBarrier { counter: Tensor::wrap(counter) }
    }

    fn lend(declared: &mut GridBarrier) -> &mut GridBarrier {
        declared
    }
}
