//! Split-K within a cluster. Each block leaves its sums where its stages were, and all the cluster's warpgroups then share
//! out the adding and the epilogue.

use mosaic::prelude::*;

use super::config::{Config, MOST_PEERS};
use super::epilogue::{Function, Place, rounded};
use super::main_loop::OVERLAYS;
use super::schedule::Schedule;

/// The rows of C that a warpgroup adds up at a time.
const STRIP: usize = 8;

#[derive(Clone, Copy)]
pub(super) struct Reduction {
    config: Config,
    /// The block's sums, as they lie in C.
    sums: SharedTile<f32>,
}

#[device]
impl Reduction {
    #[comptime]
    pub fn new(config: Config) -> Self {
        Self { config, sums: Stages::overlaid(1, config.oriented(config.tile), OVERLAYS[0]).stage(0) }
    }

    /// Takes a consumer's sums.
    pub fn hold(self, sums: Tile<f32>) {
        let config = self.config;
        // Another warp may still be reading a stage.
        NamedBarrier::new(0, 4 * config.consumers()).sync();
        let [down, across] = config.oriented([warpgroup::index(), val(0)]);
        let own = self.sums.part(config.oriented([config.rows, config.tile[1]]), (down, across));
        own.store(if config.is_swapped { sums.transpose() } else { sums });
    }

    /// All of the cluster's threads call this. The sums are added in the order of K.
    pub fn finish<O: Number + Storable>(self, schedule: Schedule, function: &Function<'_>, c: &mut Tensor<O, 3>) {
        let (config, corner, peers) = (self.config, schedule.corner(val(0)), schedule.peers());
        let [top, left] = config.oriented([corner.row, corner.column]);
        let (sizes, [rows, _]) =
            ([STRIP, self.sums.sizes()[1]], config.oriented([val(config.tile[0]), schedule.width]));
        let strips = (rows.min(c.dim(1).saturating_sub(top)) as u32).div_ceil(STRIP as u32);
        let (first, stride) =
            (warpgroup::index() as u32 * peers + cluster::rank() as u32, peers * (config.consumers() as u32 + 1));
        grid::wait_for_previous();
        cluster::sync();
        for round in 0..strips.saturating_sub(first).div_ceil(stride.max(1)) {
            let strip = first + round * stride;
            let own = self.sums.part(sizes, (strip, 0));
            // All the loads are under way before the first is needed.
            let parts = [0, 1, 2, 3, 4, 5, 6, 7].map(|#[comptime] rank: u32| {
                let mut part = Tile::zeros(warpgroup::tile(sizes));
                if peers > rank {
                    part = own.in_block(rank).load(Scope::Warpgroup);
                }
                part
            });
            let place = Place::new(corner.batch, top + strip as usize * STRIP, left);
            c.store_tile((masked(place.batch), place.row, place.column), rounded(function(total(parts), place)));
        }
    }
}

fn total([first, rest @ ..]: [Tile<f32>; MOST_PEERS]) -> Tile<f32> {
    rest.into_iter().fold(first, |sums, part| sums + part)
}
