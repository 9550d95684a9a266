use std::fmt;

/// Sizes along x, y and z. It converts from a number, or from an array of two or three; missing sizes are 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Dim3(pub [usize; 3]);

impl Dim3 {
    /// The product of the sizes, or `usize::MAX` if that overflows.
    #[inline]
    pub fn count(self) -> usize {
        self.0.into_iter().fold(1, usize::saturating_mul)
    }
}

impl From<usize> for Dim3 {
    #[inline]
    fn from(x: usize) -> Self {
        Self([x, 1, 1])
    }
}

impl From<[usize; 2]> for Dim3 {
    #[inline]
    fn from([x, y]: [usize; 2]) -> Self {
        Self([x, y, 1])
    }
}

impl From<[usize; 3]> for Dim3 {
    #[inline]
    fn from(sizes: [usize; 3]) -> Self {
        Self(sizes)
    }
}

impl fmt::Display for Dim3 {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [x, y, z] = self.0;
        write!(f, "{x}x{y}x{z}")
    }
}

/// The configuration of a launch. A grid with no blocks does nothing, and succeeds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Grid {
    /// Blocks in the grid.
    pub blocks: Dim3,
    /// Threads in a block.
    pub threads: Dim3,
    /// Blocks in a cluster.
    pub cluster: Option<Dim3>,
    /// Dynamic shared memory per block, in bytes.
    pub shared_bytes: usize,
    /// Whether all blocks must be resident at once.
    pub cooperative: bool,
    /// Whether the kernel may start before the one ahead of it in the stream has ended.
    pub programmatic: bool,
}

impl Grid {
    /// `blocks` blocks of `threads` threads.
    #[inline]
    pub fn new(blocks: impl Into<Dim3>, threads: impl Into<Dim3>) -> Self {
        let (blocks, threads) = (blocks.into(), threads.into());
        Self { blocks, threads, cluster: None, shared_bytes: 0, cooperative: false, programmatic: false }
    }

    /// The fewest blocks of `threads` threads that give each of `items` a thread.
    #[inline]
    pub fn covering(items: impl Into<Dim3>, threads: impl Into<Dim3>) -> Self {
        let (items, threads) = (items.into(), threads.into());
        // A block of no threads is refused at the launch.
        Self::new(std::array::from_fn::<_, 3, _>(|axis| items.0[axis].div_ceil(threads.0[axis].max(1))), threads)
    }

    /// Groups the blocks into clusters of this size, which must divide the grid. Needs sm_90.
    #[inline]
    pub fn cluster(self, blocks: impl Into<Dim3>) -> Self {
        Self { cluster: Some(blocks.into()), ..self }
    }

    /// Gives each block this much dynamic shared memory. Any amount that the GPU has works.
    #[inline]
    pub fn shared_bytes(self, shared_bytes: usize) -> Self {
        Self { shared_bytes, ..self }
    }

    /// Makes all blocks resident at once, so that they can wait for each other.
    #[inline]
    pub fn cooperative(self) -> Self {
        Self { cooperative: true, ..self }
    }

    /// Lets the kernel start while the one ahead of it in the stream still runs. It must then execute
    /// `griddepcontrol.wait` before it reads that kernel's results. Needs sm_90.
    #[inline]
    pub fn programmatic(self) -> Self {
        Self { programmatic: true, ..self }
    }
}

impl fmt::Display for Grid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "grid {}, block {}", self.blocks, self.threads)?;
        if let Some(cluster) = self.cluster {
            write!(f, ", cluster {cluster}")?;
        }
        if self.shared_bytes > 0 {
            write!(f, ", {} bytes of dynamic shared memory", self.shared_bytes)?;
        }
        if self.cooperative {
            f.write_str(", cooperative")?;
        }
        if self.programmatic {
            f.write_str(", programmatic")?;
        }
        Ok(())
    }
}
