//! How many warps of a kernel one multiprocessor holds.

use super::KernelRun;

/// Each quarter of a multiprocessor has this many registers, which warps take 256 at a time.
const QUARTER_REGISTERS: usize = 16_384;

/// The limits of one multiprocessor.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Multiprocessor {
    pub threads: usize,
    pub blocks: usize,
    pub shared_bytes: usize,
    /// The shared memory that the system takes for each block.
    pub reserved_bytes: usize,
    /// Its highest clock rate.
    pub kilohertz: usize,
}

impl Multiprocessor {
    /// The simulator's.
    pub(super) const H100: Self =
        Self { threads: 2048, blocks: 32, shared_bytes: 228 << 10, reserved_bytes: 1024, kilohertz: 1_980_000 };

    /// `None` if the kernel's registers are not known.
    pub(super) fn occupancy(&self, run: &KernelRun) -> Option<f64> {
        let (warps, most_warps) = (run.grid.threads.count().div_ceil(32), self.threads / 32);
        let by_registers = QUARTER_REGISTERS.checked_div((32 * run.registers).next_multiple_of(256))? * 4;
        let by_memory = self.shared_bytes.checked_div((run.shared_bytes + self.reserved_bytes).next_multiple_of(128));
        let blocks = by_registers.min(most_warps).checked_div(warps)?.min(by_memory.unwrap_or(usize::MAX));
        Some((blocks.min(self.blocks) * warps) as f64 / most_warps.max(1) as f64)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Grid;

    #[test]
    fn each_limit_can_be_the_tightest() {
        let warps = |threads: usize, registers, shared_bytes| {
            let run = KernelRun { registers, shared_bytes, ..KernelRun::new("k", Grid::new(1, threads)) };
            Multiprocessor::H100.occupancy(&run).map(|share| share * 64.0)
        };
        assert_eq!(warps(256, 32, 0), Some(64.0));
        assert_eq!(warps(32, 16, 0), Some(32.0));
        assert_eq!(warps(768, 16, 0), Some(48.0));
        assert_eq!(warps(128, 33, 0), Some(48.0));
        assert_eq!(warps(384, 168, 0), Some(12.0));
        assert_eq!(warps(128, 32, 57 << 10), Some(12.0));
        assert_eq!(warps(128, 0, 0), None);
    }
}
