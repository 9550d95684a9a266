//! A model that counts the cycles of a Hopper multiprocessor.

use super::config::{LINE_BYTES, Rounds};
use super::plan::{Choice, Problem};
use crate::epilogue::ROWS;
use crate::hopper::{CLUSTER, EMPTY_LINE, FROM_L2, FROM_MEMORY};

/// The bytes that reach a multiprocessor in a cycle, if others leave memory to it.
const FROM_IDLE_MEMORY: f64 = 30.0;
/// Loading a line costs power, and on a busy GPU that is worth this many cycles.
const POWER_OF_LINE: f64 = 0.4;
/// The cycles between one tile and the next.
const NEW_TILE: f64 = 1000.0;
/// The sums that a multiprocessor writes out in a cycle, when nothing overlaps that.
const SUMS_OUT: f64 = 16.0;
/// The cycles of a second launch.
const LAUNCH: f64 = 7000.0;
/// The cycles of the barriers round a reduction in a cluster, and the sums that a block then fetches in a cycle.
const MEETING: f64 = 1500.0;
const SUMS_FROM_PEERS: f64 = 8.0;
/// The products of `f32` that a multiprocessor makes in a cycle, without the tensor cores.
const EXACT_PRODUCTS: f64 = 128.0;

impl Problem {
    pub(super) fn cycles(&self, choice: Choice) -> f64 {
        let Choice { config, width, splits } = choice;
        let (tile, cluster, lengths, counts) =
            ([config.tile[0], width], config.cluster, self.lengths(config), self.counts(choice));
        let per_byte = (FROM_MEMORY * self.multiprocessors as f64)
            .min(FROM_IDLE_MEMORY * (self.blocks(choice) * splits) as f64)
            .recip();
        let (mut loading, mut power, mut reading) = (0.0, 0.0, 0.0);
        for side in 0..2 {
            let (lines, sharers) = ((lengths[side] as f64 / counts[side] as f64), cluster[1 - side] as f64);
            loading +=
                lines * LINE_BYTES as f64 / FROM_L2 * (0.8 + 0.2 / sharers) + (tile[side] as f64 - lines) * EMPTY_LINE;
            power += lines * POWER_OF_LINE * (1.0 + 1.0 / sharers);
            // A line that two clusters wait for comes from memory more slowly, and so does a lone line of a row.
            let is_repeated = counts[1 - side] > cluster[1 - side];
            let is_narrow = !config.is_k_major[side] && tile[side] == ROWS;
            let slowness = 1.0 + 0.2 * f64::from(u8::from(is_repeated)) + 0.05 * f64::from(u8::from(is_narrow));
            reading +=
                (self.shape[0] * lengths[side]) as f64 * (self.depth * self.sizes[0]) as f64 * per_byte * slowness;
        }
        let area = (tile[0] * tile[1]) as f64;
        let multiplying = match self.has_tensor_cores() {
            // Below 128 columns, they wait for shared memory.
            true => (tile[0] * (tile[1] + ROWS).div_ceil(2).max(tile[1])) as f64 / 32.0,
            false => area * (LINE_BYTES / size_of::<f32>()) as f64 / EXACT_PRODUCTS,
        };
        let tile_cycles = self.steps().div_ceil(splits) as f64 * (multiplying.max(loading) + power / 2.0) + NEW_TILE;
        let work = self.rounds(choice) as f64 * tile_cycles;
        let ending = if config.is_split {
            let sums = self.shape.iter().map(|&size| size as f64).product::<f64>() * splits as f64;
            area / SUMS_OUT + LAUNCH + sums * 2.0 * size_of::<f32>() as f64 * per_byte
        } else if config.rounds == Rounds::Shared && splits > 1 {
            CLUSTER + MEETING + area / SUMS_FROM_PEERS + area / SUMS_OUT / splits as f64
        } else {
            area / SUMS_OUT
        };
        let starting = if cluster == [1, 1] { 0.0 } else { CLUSTER };
        // Work and reading overlap, but not perfectly.
        starting + work.max(reading) + work.min(reading) / 8.0 + ending
    }
}
