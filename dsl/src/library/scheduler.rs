use crate::flow::looping::{IntoIterate, Iterate, Loop};
use crate::{IntoVal, Val, block, cluster, grid, ir};

/// Shares out the tiles of a matrix among the blocks along x of a grid of any size, so that a block can stay on its
/// multiprocessor and start one tile while it finishes another.
///
/// `for (row, column) in scheduler` gives the first element of each of this block's tiles, in the same order each time.
/// The blocks of a cluster get neighbouring tiles, one below the other along x and side by side along y. They get equally
/// many, so some may lie outside the matrix. Along y the grid is one cluster. There are fewer than 2³² tiles in all.
/// Nothing here is a run-time check.
#[derive(Clone, Copy, Debug)]
pub struct Scheduler {
    tile: [usize; 2],
    /// The matrix, in the tiles of a whole cluster.
    counts: [Val<u32>; 2],
    /// How many rows of those are walked side by side.
    band: u32,
    /// How many matrices there are, unless it is one.
    layers: Option<Val<u32>>,
    rounds: Val<u32>,
}

/// `dividend.div_ceil(divisor)` for a divisor that is not zero.
#[track_caller]
fn parts<T: crate::Int>(dividend: Val<T>, divisor: Val<T>) -> Val<T> {
    let one = T::lit(1);
    dividend.lt(one).select(dividend, (dividend - one).quotient(divisor) + one)
}

/// The number of this block's cluster, and how many clusters there are.
#[track_caller]
fn share() -> (Val<u32>, Val<u32>) {
    let blocks = cluster::size_xyz()[0] as u32;
    (block::index().cast::<u32>() / blocks, grid::blocks().cast::<u32>() / blocks)
}

/// How many tiles this block gets, if the clusters have so many to share.
#[track_caller]
fn rounds_for(tiles: Val<u32>) -> Val<u32> {
    let (first, stride) = share();
    parts(tiles.max(first) - first, stride)
}

impl Scheduler {
    /// For a matrix of these sizes, cut into tiles of those.
    #[track_caller]
    pub fn new(matrix: [Val<usize>; 2], tile: [usize; 2]) -> Self {
        let [x, y, z] = cluster::size_xyz();
        if tile.contains(&0) || z > 1 {
            ir::error(format!("cannot schedule tiles of {tile:?} over clusters of {x}x{y}x{z}"));
        }
        let counts: [Val<u32>; 2] = [(0, x), (1, y)]
            .map(|(axis, blocks)| parts(matrix[axis], Val::constant(tile[axis].saturating_mul(blocks))).cast());
        Self { tile, counts, band: 1, layers: None, rounds: rounds_for(counts[0] * counts[1]) }.in_bands(16)
    }

    /// For this many matrices of those sizes, one after the other. [`Scheduler::layer`] says which one a tile is of.
    #[track_caller]
    pub fn in_layers(self, count: impl IntoVal<u32>) -> Self {
        let count = count.into_val();
        Self { layers: Some(count), rounds: rounds_for(count * self.counts[0] * self.counts[1]), ..self }
    }

    /// Walks the matrix in bands of about this many rows of tiles, column by column. The tiles that are worked on at one
    /// time then lie close together, and share what they read in the L2 cache. The default is 16.
    #[track_caller]
    pub fn in_bands(self, rows: usize) -> Self {
        Self { band: (rows / cluster::size_xyz()[0]).clamp(1, u32::MAX as usize) as u32, ..self }
    }

    /// How many tiles this block gets.
    pub fn rounds(self) -> Val<u32> {
        self.rounds
    }

    /// The layer of this round's tile, and its number there.
    #[track_caller]
    fn locate(self, round: Val<u32>) -> (Val<u32>, Val<u32>) {
        let ((first, stride), each) = (share(), self.counts[0] * self.counts[1]);
        let number = first + round * stride;
        let layer = if self.layers.is_some() { number / each.max(1) } else { Val::constant(0) };
        (layer, number - layer * each)
    }

    /// Which matrix this block works on in `round`.
    #[track_caller]
    pub fn layer(self, round: Val<u32>) -> Val<u32> {
        self.locate(round).0
    }

    /// The first element of the tile that this block gets in `round`, which is below [`Scheduler::rounds`].
    #[track_caller]
    pub fn origin(self, round: Val<u32>) -> (Val<usize>, Val<usize>) {
        let ([rows, columns], number) = (self.counts, self.locate(round).1);
        let band = rows.min(self.band);
        let top = number.quotient((band * columns).max(1)) * band;
        let (within, height) = (number - top * columns, (rows - top).min(band).max(1));
        let column = within.quotient(height);
        let ([x, y, _], rank) = (cluster::size_xyz(), cluster::rank());
        let row = (top + within - column * height).cast::<usize>() * x + rank % x;
        (row * self.tile[0], (column.cast::<usize>() * y + rank / x) * self.tile[1])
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
