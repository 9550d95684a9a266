//! Which tiles of C each block takes, and which part of K.

use mosaic::prelude::*;

use super::config::{Config, Rounds};
use super::epilogue::Place;

#[derive(Clone, Copy)]
pub(super) struct Schedule {
    config: Config,
    /// For a persistent kernel. Its columns are whole tiles.
    tiles: Option<Scheduler>,
    /// How many tiles this block gets.
    pub rounds: Val<u32>,
    /// The steps along all of K.
    pub steps: Val<u32>,
    /// That of a tile, along the second operand.
    pub width: Val<usize>,
    splits: Val<u32>,
}

#[device]
impl Schedule {
    /// `width` counts only if the configuration has several.
    pub fn new(
        #[comptime] config: Config,
        [layers, rows, columns]: [usize; 3],
        steps: u32,
        [splits, width]: [u32; 2],
    ) -> Self {
        let ([down, across], widest) = (config.oriented([rows, columns]), val(config.tile[1]));
        let width = if config.widths > 1 { (width as usize).max(1).min(widest) } else { widest };
        let across = (across as u32 + (width as u32 - 1)) / (width as u32).max(1);
        let tiles = comptime!(![Rounds::One, Rounds::Shared].contains(&config.rounds))
            .then(|| Scheduler::new([down, across as usize], [config.tile[0], 1]).in_layers(layers as u32));
        Self { config, tiles, rounds: tiles.map_or(val(1), Scheduler::rounds), steps, width, splits }
    }

    /// Where a round's tile starts, along the first operand and the second.
    pub fn corner(self, round: u32) -> Place {
        if let Some(tiles) = self.tiles {
            let (row, across) = tiles.origin(round);
            Place::new(tiles.layer(round) as usize, row, across * self.width)
        } else {
            let [down, across, layer] = block::index_xyz();
            // A cluster lies along x, which alone has room for any number of blocks.
            let down = (down as u32 / self.peers()) as usize;
            Place::new(layer, down * self.config.tile[0], across * self.width)
        }
    }

    /// How many blocks have the same tile of the same matrix.
    pub fn peers(self) -> u32 {
        if comptime!(self.config.rounds == Rounds::Shared) { (cluster::blocks() as u32).max(1) } else { val(1) }
    }

    /// Which of the batch's GEMMs a tile belongs to, with its first step along K and the end of its steps.
    pub fn share(self, corner: Place) -> (u32, u32, u32) {
        let (layer, splits) = (corner.batch as u32, self.splits.max(1));
        let part = |index: u32, count: u32| {
            let each = self.steps.div_ceil(count);
            [index, index + 1].map(|at| (at * each).min(self.steps))
        };
        let (batch, [first, end]) = if self.config.is_split {
            (layer / splits, part(layer % splits, splits))
        } else if comptime!(self.config.rounds == Rounds::Shared) {
            (layer, part(cluster::rank() as u32, self.peers()))
        } else {
            (layer, [val(0), self.steps])
        };
        (batch, first, end)
    }
}
