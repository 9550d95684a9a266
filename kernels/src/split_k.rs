//! Split-K within a cluster: each block takes a part of K, and they add up their sums through distributed shared memory.

use mosaic::prelude::*;

/// The overlay of the main loop's stages whose memory the partial sums take over.
pub(crate) const REUSED: usize = 1;
/// The rows that a warpgroup adds up at a time.
const ROWS: usize = 8;
/// The named barrier at which a block's consumers meet.
const ALL_DONE: usize = 6;

/// This block's first step along K, and the end of its steps, if a cluster of `splits` blocks shares them.
#[device]
pub(crate) fn own_steps(steps: u32, #[comptime] splits: usize) -> (u32, u32) {
    let rank = if splits > 1 { cluster::rank() as u32 } else { val(0) };
    (steps * rank / splits as u32, steps * (rank + 1) / splits as u32)
}

/// The most SMs that clusters of this size are sure to fill, if each SM holds `resident` blocks. A cluster stays within a GPC,
/// which has any number of pairs of SMs.
pub(crate) fn reachable(multiprocessors: usize, cluster: usize, resident: usize) -> usize {
    if cluster <= 2 * resident { multiprocessors } else { (multiprocessors * 7 / 8).max(1) }
}

/// A tile of sums for each of a block's first warpgroups.
#[derive(Clone, Copy)]
pub(crate) struct PartialSums(Stages<f32>);

#[device]
impl PartialSums {
    #[comptime]
    pub fn new(consumers: usize, sizes: [usize; 2]) -> Self {
        Self(Stages::overlaid(consumers, sizes, REUSED))
    }

    /// Waits until all consumers have left the main loop, and gives the place for this one's sums.
    pub fn claim(self) -> SharedTile<f32> {
        NamedBarrier::new(ALL_DONE, 4 * self.0.count()).sync();
        self.0.stage(warpgroup::index())
    }

    /// All threads of the cluster call this, once their sums are in place. The blocks share out the tile's first `rows`, and
    /// `store` gets the totals of a few at a time, with the number of the first. Parts are added in the order of K.
    pub fn add_up(self, rows: usize, store: &mut dyn FnMut(Tile<f32>, Val<usize>)) {
        cluster::sync();
        if warpgroup::index() < self.0.count() {
            let own = self.0.stage(warpgroup::index());
            let [height, width] = own.sizes();
            for band in (cluster::rank()..rows.min(height).div_ceil(ROWS)).step_by(cluster::size()) {
                let part = own.part([ROWS, width], (band, 0));
                let mut totals = part.in_block(0).load(Scope::Warpgroup);
                for rank in 1..cluster::size() {
                    totals += part.in_block(rank).load(Scope::Warpgroup);
                }
                store(totals, band * ROWS);
            }
        }
    }
}
