//! Split-K within a cluster: each block takes a part of K, and they add up their sums through distributed shared memory.
//! Each launch chooses the cluster. Such a kernel moves no registers between its warpgroups, since all meet again at its end.

use mosaic::operator::{Plan, Result};
use mosaic::prelude::*;
use mosaic::{Feature, Features};

/// The overlay of the main loop's stages whose memory the partial sums take over.
pub(crate) const REUSED: usize = 1;
/// The rows that a warpgroup adds up at a time.
const ROWS: usize = 8;
/// The named barrier at which a block's consumers meet.
const ALL_DONE: usize = 6;

/// The most blocks that share a tile.
const MOST: usize = 8;

/// What the choice of a tile and of its parts of K depends on.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Gpu {
    pub features: Features,
    pub multiprocessors: usize,
    /// How many clusters of each size run at once, if each block takes a whole SM.
    clusters: [usize; MOST],
}

impl Gpu {
    pub fn of(plan: &Plan<'_>) -> Result<Self> {
        Ok(Self {
            features: plan.features(),
            multiprocessors: plan.multiprocessors(),
            clusters: plan.resident_clusters()?,
        })
    }

    pub fn has_wgmma(&self) -> bool {
        self.features.has(Feature::Wgmma)
    }

    /// The numbers of parts, from 2 on, that K may have.
    pub fn splits(&self, may_split: bool) -> impl Iterator<Item = usize> {
        (2..=MOST).filter(move |&splits| may_split && self.has_wgmma() && self.clusters[splits - 1] > 0)
    }

    /// The SMs that clusters of this size fill. A cluster stays within a GPC, and some pairs of SMs are in none.
    pub fn filled(&self, cluster: usize) -> usize {
        if cluster <= 2 { self.multiprocessors } else { self.clusters[cluster - 1] * cluster }
    }
}

/// This block's first step along K, and the end of its steps.
#[device]
pub(crate) fn own_steps(steps: u32, #[comptime] is_split: bool) -> (u32, u32) {
    let [rank, splits] = if is_split { [cluster::rank() as u32, cluster::blocks() as u32] } else { [val(0), val(1)] };
    (steps * rank / splits.max(1), steps * (rank + 1) / splits.max(1))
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
            let (bands, splits) = (rows.min(height).div_ceil(ROWS) as u32, (cluster::blocks() as u32).max(1));
            for round in 0..bands.saturating_sub(cluster::rank() as u32).div_ceil(splits) {
                let band = cluster::rank() as u32 + round * splits;
                let from = |#[comptime] rank: usize| {
                    let mut sums = Tile::zeros(warpgroup::tile([ROWS, width]));
                    if splits > rank as u32 {
                        sums = own.part([ROWS, width], (band, 0)).in_block(rank).load(Scope::Warpgroup);
                    }
                    sums
                };
                // All the loads are under way before the first is needed.
                let [first, rest @ ..]: [_; MOST] = std::array::from_fn(from);
                store(comptime!(rest.into_iter().fold(first, |totals, sums| totals + sums)), band as usize * ROWS);
            }
        }
    }
}
