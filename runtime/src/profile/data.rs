//! What a profile holds.

use crate::Grid;

/// What a device did.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Work {
    /// It ran a kernel.
    Kernel(KernelRun),
    /// It copied memory.
    #[non_exhaustive]
    Copy {
        /// How much.
        bytes: u64,
        /// From where to where.
        direction: Direction,
    },
    /// It set memory to one value.
    #[non_exhaustive]
    Fill {
        /// How much.
        bytes: u64,
    },
}

/// The two ends of a copy.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Direction {
    /// An upload.
    HostToDevice,
    /// A download.
    DeviceToHost,
    /// Within one device's memory.
    OnDevice,
    /// From one device to another.
    BetweenDevices,
    /// Within the host's memory.
    HostToHost,
}

/// One run of a kernel.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct KernelRun {
    /// Its name in the source. A kernel of another library has its C++ name.
    pub name: String,
    /// How it was launched.
    pub grid: Grid,
    /// Registers per thread.
    pub registers: usize,
    /// Static and dynamic shared memory per block.
    pub shared_bytes: usize,
    /// Local memory per thread.
    pub local_bytes: usize,
    /// The bytes of spill stores and loads in its code. Only our assembler's report has them.
    pub spill_bytes: Option<usize>,
    /// The share of a multiprocessor's warps that its registers, shared memory and block size allow, from 0 to 1.
    pub occupancy: Option<f64>,
}

impl KernelRun {
    pub(super) fn new(name: &str, grid: Grid) -> Self {
        let (registers, shared_bytes, local_bytes, spill_bytes, occupancy) = Default::default();
        Self { name: name.to_owned(), grid, registers, shared_bytes, local_bytes, spill_bytes, occupancy }
    }
}
