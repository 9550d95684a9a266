//! Which tiles of C each block takes, and which part of K.

use mosaic::prelude::*;

use super::config::{Config, Rounds};
use super::epilogue::Place;

#[derive(Clone, Copy)]
pub(super) struct Schedule {
    config: Config,
    tiles: Scheduler,
    /// How many tiles this block gets.
    pub rounds: Val<u32>,
    /// The steps along all of K.
    pub steps: Val<u32>,
    splits: Val<u32>,
}

#[device]
impl Schedule {
    pub fn new(#[comptime] config: Config, [layers, rows, columns]: [usize; 3], steps: u32, splits: u32) -> Self {
        let tiles = Scheduler::new(config.oriented([rows, columns]), config.tile).in_layers(layers as u32);
        let rounds = if comptime!(config.rounds == Rounds::One) { val(1) } else { tiles.rounds() };
        Self { config, tiles, rounds, steps, splits }
    }

    /// Where a round's tile starts, along the first operand and the second.
    pub fn corner(self, round: u32) -> Place {
        if comptime!(self.config.rounds == Rounds::One) {
            let [down, across, layer] = block::index_xyz();
            Place::new(layer, down * self.config.tile[0], across * self.config.tile[1])
        } else {
            let (row, column) = self.tiles.origin(round);
            Place::new(self.tiles.layer(round) as usize, row, column)
        }
    }

    /// Which of the batch's GEMMs a tile belongs to, with its first step along K and the end of its steps.
    pub fn share(self, corner: Place) -> (u32, u32, u32) {
        let (layer, splits) = (corner.batch as u32, self.splits.max(1));
        if self.config.is_split {
            let (each, split) = (self.steps.div_ceil(splits), layer % splits);
            (layer / splits, (split * each).min(self.steps), (split * each + each).min(self.steps))
        } else {
            (layer, val(0), self.steps)
        }
    }
}
