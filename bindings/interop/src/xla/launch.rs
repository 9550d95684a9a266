//! The attribute `launch`, an array of `u64`. Exported programs store it, and `docs/embedding.md` gives its layout.

use mosaic_runtime::{Dim3, Error, Grid, Result};
use smallvec::SmallVec;

const VERSION: u64 = 1;
const HOST_FUNCTION: u64 = 8;

/// Where an argument comes from.
#[derive(Clone, Copy, Debug)]
pub enum Source {
    /// A constant with these bits.
    Scalar(u64),
    /// The operand with this index. For a scalar parameter it has one element.
    Operand(u32),
    /// The result with this index.
    Result(u32),
    /// A result that starts as a copy of an operand.
    Update {
        /// The result's index.
        result: u32,
        /// The operand's.
        operand: u32,
    },
}

impl Source {
    fn encode(&self) -> [u64; 2] {
        match *self {
            Self::Scalar(bits) => [0, bits],
            Self::Operand(index) => [1, index.into()],
            Self::Result(index) => [2, index.into()],
            Self::Update { result, operand } => [3, u64::from(result) | u64::from(operand) << 32],
        }
    }

    fn decode(words: &[u64]) -> Option<Self> {
        Some(match *words {
            [0, bits] => Self::Scalar(bits),
            [1, index] => Self::Operand(index.try_into().ok()?),
            [2, index] => Self::Result(index.try_into().ok()?),
            [3, both] => Self::Update { result: both as u32, operand: (both >> 32) as u32 },
            _ => return None,
        })
    }
}

/// What a custom call runs.
pub struct Launch {
    /// The index in the artifact of the kernel, or of the host function.
    pub index: usize,
    /// The kernel's grid. A host function has none, and its results are the call's.
    pub grid: Option<Grid>,
    /// One for each parameter.
    pub sources: SmallVec<[Source; 12]>,
}

impl Launch {
    /// The attribute's words.
    pub fn encode(&self) -> Vec<u64> {
        let Grid { blocks, threads, cluster, shared_bytes, cooperative, programmatic, .. } =
            self.grid.unwrap_or(Grid::new(1, 1));
        let flags = u64::from(cluster.is_some()) | u64::from(cooperative) << 1 | u64::from(programmatic) << 2;
        let flags = self.grid.map_or(HOST_FUNCTION, |_| flags);
        let sizes = [blocks.0, threads.0, cluster.map_or([0; 3], |cluster| cluster.0)].concat();
        let mut words = vec![VERSION, self.index as u64];
        words.extend(sizes.into_iter().chain([shared_bytes]).map(|size| size as u64));
        words.push(flags);
        words.extend(self.sources.iter().flat_map(Source::encode));
        words
    }

    pub(super) fn decode(words: &[u64]) -> Result<Self> {
        let damaged = || Error::invalid("the attribute `launch` is damaged, or from a later version of Mosaic");
        let Some((&[VERSION, index, ref sizes @ .., shared_bytes, flags @ 0..=HOST_FUNCTION], rest)) =
            words.split_first_chunk::<13>()
        else {
            return Err(damaged());
        };
        let sources = rest.chunks(2).map(Source::decode).collect::<Option<_>>().ok_or_else(damaged)?;
        let dim = |at: usize| Dim3(std::array::from_fn(|axis| sizes[at + axis] as usize));
        let mut grid = Grid::new(dim(0), dim(3)).shared_bytes(shared_bytes as usize);
        (grid.cluster, grid.cooperative, grid.programmatic) =
            ((flags & 1 != 0).then(|| dim(6)), flags & 2 != 0, flags & 4 != 0);
        Ok(Self { index: index as usize, grid: (flags != HOST_FUNCTION).then_some(grid), sources })
    }
}
