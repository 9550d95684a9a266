//! Finds the blocks of scores that a mask hides whole, so that no kernel computes them.

use mosaic::dsl::DynParams;
use mosaic::prelude::*;

use super::rule::{Input, Rule, Variant};
use super::scores::Corner;
use super::sequence::{Rows, SLOT, Sequence, entry};

/// A sequence has at most this many blocks along each side, which keeps their map small at any length.
pub(super) const MOST_BLOCKS: usize = 1024;

/// The bits of a block's state: some of its scores count, and the pattern hides some.
const SHOWS: i32 = 2;
const HIDES: i32 = 1;

/// A block of threads for each state. Their axes are the batch, the head, the queries and the keys.
#[kernel(threads = 128)]
pub(super) fn survey_blocks(
    #[comptime] (variant, ()): (Variant, ()),
    [queries, keys]: [i32; 2],
    states: &mut Tensor<i32, 4>,
    params: DynParams,
) {
    let (rule, shape) = (Rule::new(&variant, params), block::tile([64, SLOT]));
    let [_, heads, rows, columns] = states.shape().map(|size| (size as u32).max(1));
    let number = block::index() as u32;
    let (line, row, column) = (number / columns / rows, number / columns % rows, number % columns);
    let sequence = Sequence { index: line / heads, starts: [val(0); 2], queries, keys };
    let (side, mut state) = (variant.granule as i32, 0);
    let [top, left] = [row, column].map(|index| index as i32 * side);
    for row in (top..queries.min(top + side)).step_by(64) {
        let (first, count) = rule.tiles_in_reach(sequence, row, shape.sizes());
        for column in (left.max(first * SLOT as i32)..(left + side).min((first + count) * SLOT as i32)).step_by(SLOT) {
            let at = Corner { sequence, head: line % heads, row, column };
            if let Some(pattern) = rule.in_pattern(shape, at) {
                let counts = rule.in_reach(shape, at) & (Tile::iota([64, 1], 0) < queries - row);
                let bits = counts.select(pattern.select(SHOWS, HIDES), 0);
                state |= bits.reduce(Reduction::Or, 1).reduce(Reduction::Or, 0).to_scalar();
            }
        }
    }
    if thread::index() == 0 {
        states[[sequence.index, line % heads, row, column]] = state;
    }
}

/// A warp for each row of states. Its list has the number of blocks that show, and then twice the index of each, plus one if the
/// pattern hides some of it.
#[kernel(threads = warp::SIZE)]
pub(super) fn list_blocks(#[comptime] (): (), states: &Tensor<i32, 4>, lists: &mut Tensor<i32, 4>) {
    let [_, heads, rows, columns] = states.shape().map(|size| (size as u32).max(1));
    let (number, lane) = (block::index() as u32, warp::lane() as u32);
    let (batch, head, row) = (number / rows / heads, number / rows % heads, number % rows);
    let mut count = 0u32;
    for first in (0..columns).step_by(warp::SIZE) {
        let column = first + lane;
        let state = if column < columns { states[[batch, head, row, column]] } else { 0 };
        let showing = warp::ballot(state & SHOWS != 0);
        if state & SHOWS != 0 {
            let place = 1 + count + (showing & ((1u32 << lane) - 1)).count_ones();
            lists[[batch, head, row, place]] = 2 * column as i32 + (state & HIDES);
        }
        count += showing.count_ones();
    }
    if lane == 0 {
        lists[[batch, head, row, val(0)]] = count as i32;
    }
}

/// The tiles of columns that some rows go through.
#[device]
#[derive(Clone, Copy)]
pub(super) struct Walk {
    /// The first tile, unless the blocks are listed.
    first: i32,
    pub steps: i32,
}

#[device]
impl Rule<'_> {
    /// An entry of the list of these rows' blocks, if there are lists. The head is one of the queries.
    #[comptime]
    fn listed(self, rows: Rows, at: Val<u32>) -> Option<Val<i32>> {
        let lists = self.tensor(Input::Blocks)?;
        Some(entry(lists, [rows.sequence.index, rows.head, rows.row.cast::<u32>() / self.variant.granule as u32, at]))
    }

    /// For tiles of these sizes.
    pub fn walk(self, rows: Rows, #[comptime] sizes: [usize; 2]) -> Walk {
        let (first, count) = self.tiles_in_reach(rows.sequence, rows.row, sizes);
        let listed = self.listed(rows, val(0)).map(|blocks| blocks * (self.variant.granule / sizes[1]) as i32);
        Walk { first, steps: listed.unwrap_or(count) }
    }

    /// The first column of a step, and whether the pattern may hide some of its scores. In a step past the last, none counts.
    pub fn step(self, rows: Rows, walk: Walk, step: i32, #[comptime] width: usize) -> (i32, bool) {
        let per_block = (self.variant.granule / width).max(1) as u32;
        if let Some(listed) = self.listed(rows, 1 + step as u32 / per_block) {
            let tile = (listed >> 1) * per_block as i32 + (step as u32 % per_block) as i32;
            (if step < walk.steps { tile * width as i32 } else { self.band(rows.sequence).2 }, listed & HIDES != 0)
        } else {
            ((walk.first + step) * width as i32, val(true))
        }
    }
}
