//! A model that counts the cycles of a Hopper multiprocessor. Its constants are fitted to sweeps on an H100 and an H200.

use super::config::{LINE_BYTES, Rounds};
use super::plan::{Choice, Problem};
use crate::epilogue::ROWS;
use crate::hopper::{CLUSTER, EMPTY_LINE, FROM_MEMORY, together};

/// The bytes that reach a multiprocessor in a cycle, if others leave memory to it.
const FROM_IDLE_MEMORY: f64 = 55.0;
/// The cycles of the whole L2 cache for a line. One that straddles two costs this many more, and so does one that is cut in parts.
const LINE_IN_L2: f64 = 0.0095;
const STRADDLING: f64 = 2.1;
const CUT: f64 = 1.65;
/// How much more slowly an operand comes from memory if several clusters wait for it.
const REPEATED: f64 = 0.2;
/// The fewest cycles of a step, and those between one tile and the next.
const SHORTEST_STEP: f64 = 245.0;
const NEW_TILE: f64 = 1200.0;
/// The cycles for each sum on its way out: at the end, more if its pieces are narrow, and between tiles that do not overlap.
const SUM_OUT: f64 = 0.06;
const SUM_IN_NARROW_PIECE: f64 = 0.03;
const SUM_BETWEEN_TILES: f64 = 0.1;
/// The cycles of a second launch, and for each sum that it adds.
const LAUNCH: f64 = 4900.0;
const SUM_FROM_MEMORY: f64 = 0.0033;
/// The cycles of a kernel whose launch chooses its cluster, of the barriers round a reduction there, and for each of a tile's sums.
const ANY_CLUSTER: f64 = 1200.0;
const MEETING: f64 = 1900.0;
const SUM_FROM_PEERS: f64 = 0.29;
/// The cycles that a kernel loses at its start and its end if it has a loop over tiles.
const LOOP: f64 = 1350.0;
/// The products of `f32` that a multiprocessor makes in a cycle, without the tensor cores.
const EXACT_PRODUCTS: f64 = 128.0;

impl Problem {
    pub(super) fn cycles(&self, choice: Choice) -> f64 {
        let Choice { config, width, splits } = choice;
        let (tile, cluster, lengths, counts) =
            ([config.tile[0], width], config.cluster, self.lengths(config), self.counts(choice));
        let (blocks, rounds, area) =
            ((self.blocks(choice) * splits) as f64, self.rounds(choice) as f64, (tile[0] * width) as f64);
        let only_if = |condition: bool, cycles: f64| if condition { cycles } else { 0.0 };
        let (mut lines, mut empty, mut bytes) = (0.0, 0.0, 0.0);
        for side in 0..2 {
            let (real, sharers) = (lengths[side] as f64 / counts[side] as f64, cluster[1 - side] as f64);
            let straddling = config.oriented(self.straddling)[side] as f64 / 8.0 * STRADDLING;
            let cut = only_if(!config.is_k_major[side] && !tile[side].is_multiple_of(ROWS), CUT);
            lines += real * (1.0 + straddling + cut) / sharers;
            empty += (tile[side] as f64 - real) / sharers;
            let slowness = 1.0 + only_if(counts[1 - side] > cluster[1 - side], REPEATED);
            bytes += (self.shape[0] * lengths[side]) as f64 * (self.depth * self.sizes[0]) as f64 * slowness;
        }
        let multiplying = match self.has_tensor_cores() {
            // Below 128 columns, they wait for shared memory.
            true => (tile[0] * (width + ROWS).div_ceil(2).max(width)) as f64 / 31.0,
            false => area * (LINE_BYTES / size_of::<f32>()) as f64 / EXACT_PRODUCTS,
        };
        let step = together(2, [multiplying, empty * EMPTY_LINE, lines * LINE_IN_L2 * blocks / rounds, SHORTEST_STEP]);
        let between = NEW_TILE + only_if(!self.can_overlap(config), area * SUM_BETWEEN_TILES);
        let work = rounds * self.steps().div_ceil(splits) as f64 * step + (rounds - 1.0) * between;
        let all = self.multiprocessors as f64;
        let reading = [FROM_MEMORY * all, FROM_IDLE_MEMORY * blocks.min(all)].map(|rate| bytes / rate);

        let is_narrow = !config.is_swapped && !width.is_multiple_of(ROWS);
        let storing = area * (SUM_OUT + only_if(is_narrow, SUM_IN_NARROW_PIECE));
        let ending = if config.is_split {
            let sums = self.shape.iter().map(|&size| size as f64).product::<f64>() * splits as f64;
            2.0 * storing + LAUNCH + sums * SUM_FROM_MEMORY
        } else {
            storing / splits as f64 + only_if(splits > 1, MEETING + area * SUM_FROM_PEERS)
        };
        let starting = match config.rounds {
            Rounds::Shared => ANY_CLUSTER,
            own => only_if(cluster != [1, 1], CLUSTER) + only_if(own != Rounds::One || rounds > 1.0, LOOP),
        };
        starting + together(4, [work, reading[0], reading[1]]) + ending
    }
}
