use mosaic_abi::Arch;

/// The facts about a device.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct DeviceInfo {
    /// The GPU's name.
    pub name: String,
    /// Its number, as in `cuda:0`.
    pub ordinal: usize,
    /// The richest architecture that it runs.
    pub arch: Arch,
    /// Its compute capability, as major and minor.
    pub capability: (u32, u32),
    /// How many streaming multiprocessors it has.
    pub multiprocessors: usize,
    /// The size of its memory.
    pub memory_bytes: usize,
    /// The size of its L2 cache.
    pub l2_bytes: usize,
    /// The most shared memory that one block can have.
    pub max_shared_bytes: usize,
}

/// The limits of one multiprocessor.
#[derive(Clone, Copy, Debug)]
#[doc(hidden)]
pub struct Multiprocessor {
    pub threads: usize,
    pub blocks: usize,
    pub shared_bytes: usize,
    /// The shared memory that the system takes for each block.
    pub reserved_bytes: usize,
    /// Its highest clock rate.
    pub kilohertz: usize,
}

impl DeviceInfo {
    pub(crate) fn has(&self, feature: mosaic_dialect::Feature) -> bool {
        mosaic_dialect::Features::of(self.arch).has(feature)
    }
}
