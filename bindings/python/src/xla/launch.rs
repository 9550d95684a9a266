//! The attribute `launch`, which says what a custom call runs. It is an array of `u64`, stored in exported programs:
//!
//! | words | meaning |
//! |---|---|
//! | 0 | the version of this layout, 1 |
//! | 1 | the kernel's index in the artifact |
//! | 2 to 10 | the blocks, the threads and the cluster, each along x, y and z |
//! | 11 | the bytes of dynamic shared memory |
//! | 12 | flags: 1 clustered, 2 cooperative, 4 programmatic |
//! | the rest | a pair for each parameter: a kind, and a value |
//!
//! Kind 0 has a scalar's bits, 1 an operand's index, and 2 a result's. Kind 3 is a result that starts as a copy of an
//! operand: the result's index is in the low half, and the operand's in the high half.

use mosaic::runtime::{Dim3, Grid};

use crate::error::{Failure, Result};

const VERSION: u64 = 1;
pub const SCALAR: u64 = 0;
pub const OPERAND: u64 = 1;
pub const RESULT: u64 = 2;
pub const UPDATE: u64 = 3;

pub struct Launch<'a> {
    pub kernel: usize,
    pub grid: Grid,
    pub sources: &'a [[u64; 2]],
}

impl<'a> Launch<'a> {
    pub fn encode(&self) -> Vec<u64> {
        let Grid { blocks, threads, cluster, shared_bytes, cooperative, programmatic, .. } = self.grid;
        let flags = u64::from(cluster.is_some()) | u64::from(cooperative) << 1 | u64::from(programmatic) << 2;
        let sizes = [blocks.0, threads.0, cluster.map_or([0; 3], |cluster| cluster.0)].concat();
        let mut words = vec![VERSION, self.kernel as u64];
        words.extend(sizes.into_iter().chain([shared_bytes]).map(|size| size as u64));
        words.push(flags);
        words.extend(self.sources.as_flattened());
        words
    }

    pub fn decode(words: &'a [u64]) -> Result<Self> {
        let Some((&[VERSION, kernel, ref sizes @ .., shared_bytes, flags], rest)) = words.split_first_chunk::<13>()
        else {
            return Err(Failure::invalid("the attribute `launch` is damaged, or from a later version of Mosaic"));
        };
        let dim = |at: usize| Dim3(std::array::from_fn(|axis| sizes[at + axis] as usize));
        let mut grid = Grid::new(dim(0), dim(3)).shared_bytes(shared_bytes as usize);
        (grid.cluster, grid.cooperative, grid.programmatic) =
            ((flags & 1 != 0).then(|| dim(6)), flags & 2 != 0, flags & 4 != 0);
        Ok(Self { kernel: kernel as usize, grid, sources: rest.as_chunks().0 })
    }
}
