use crate::flow::looping::{IntoIterate, Iterate, Loop};
use crate::{Val, block, cluster, grid, ir};

/// Shares out the tiles of a matrix among the blocks along x of a grid of any size, so that a block can stay on its
/// multiprocessor and start one tile while it finishes another.
///
/// `for (row, column) in scheduler` gives the first element of each of this block's tiles, in the same order each time.
/// The blocks of a cluster get tiles that lie one below the other, and equally many, so some may lie below the matrix.
/// The matrix has fewer than 2³² tiles. Nothing here is a run-time check.
#[derive(Clone, Copy, Debug)]
pub struct Scheduler {
    tile: [usize; 2],
    /// The matrix, in the tiles of a whole cluster.
    counts: [Val<u32>; 2],
    /// How many rows of those are walked side by side.
    band: u32,
    first: Val<u32>,
    stride: Val<u32>,
    rounds: Val<u32>,
}

/// `dividend.div_ceil(divisor)` for a divisor that is not zero.
#[track_caller]
fn parts<T: crate::Int>(dividend: Val<T>, divisor: Val<T>) -> Val<T> {
    let one = T::lit(1);
    dividend.lt(one).select(dividend, (dividend - one).quotient(divisor) + one)
}

impl Scheduler {
    /// For a matrix of these sizes, cut into tiles of those.
    #[track_caller]
    pub fn new(matrix: [Val<usize>; 2], tile: [usize; 2]) -> Self {
        let [blocks, y, z] = cluster::size_xyz();
        if tile.contains(&0) || y * z > 1 {
            ir::error(format!(
                "cannot schedule tiles of {tile:?} over clusters of {blocks}x{y}x{z}, not along x alone"
            ));
        }
        let rows = parts(matrix[0], Val::constant(tile[0].saturating_mul(blocks))).cast::<u32>();
        let columns = parts(matrix[1], Val::constant(tile[1])).cast::<u32>();
        let (first, stride) =
            (block::index().cast::<u32>() / blocks as u32, grid::blocks().cast::<u32>() / blocks as u32);
        let rounds = parts((rows * columns).max(first) - first, stride);
        Self { tile, counts: [rows, columns], band: 1, first, stride, rounds }.in_bands(16)
    }

    /// Walks the matrix in bands of about this many rows of tiles, column by column. The tiles that are worked on at one
    /// time then lie close together, and share what they read in the L2 cache. The default is 16.
    #[track_caller]
    pub fn in_bands(self, rows: usize) -> Self {
        Self { band: (rows / cluster::size()).clamp(1, u32::MAX as usize) as u32, ..self }
    }

    /// How many tiles this block gets.
    pub fn rounds(self) -> Val<u32> {
        self.rounds
    }

    /// The first element of the tile that this block gets in `round`, which is below [`Scheduler::rounds`].
    #[track_caller]
    pub fn origin(self, round: Val<u32>) -> (Val<usize>, Val<usize>) {
        let ([rows, columns], number) = (self.counts, self.first + round * self.stride);
        let band = rows.min(self.band);
        let top = number.quotient((band * columns).max(1)) * band;
        let (within, height) = (number - top * columns, (rows - top).min(band).max(1));
        let column = within.quotient(height);
        let row = (top + within - column * height).cast::<usize>() * cluster::size() + cluster::rank();
        (row * self.tile[0], column.cast::<usize>() * self.tile[1])
    }
}

impl IntoIterate for Scheduler {
    type Iterate = Self;

    fn into_iterate(self) -> Self {
        self
    }
}

impl Iterate for Scheduler {
    type Item = (Val<usize>, Val<usize>);

    fn advance(&mut self, looping: &mut Loop) -> Option<Self::Item> {
        Some(self.origin(looping.count(None, self.rounds)?))
    }
}
