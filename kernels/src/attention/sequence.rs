//! Where each sequence of a batch lies, which keys its queries see by their distance, and which rows each job takes.

use mosaic::DType;
use mosaic::dsl::{DynParams, DynTensor, Origin, TileIndex};
use mosaic::prelude::*;

use super::rule::{Input, Rule, Side, Variant};
use crate::epilogue::natural;

/// Each sequence is cut into slots of this many positions, from its own start. Every kernel's tile divides a slot.
pub(super) const SLOT: usize = 128;
/// The numbers in a row of [`Input::Tiles`].
pub(super) const RECORD: usize = 6;
/// The tiles that a block of [`list_tiles`] lists, and sorts.
pub(super) const LISTED: usize = 256;

/// The sizes of a call, and the jobs of one launch. Those come in *lines*: one for each head of each sequence, or, if the tiles
/// are listed, one for each head.
#[device(host = HostSizes)]
#[derive(Clone, Copy)]
pub(super) struct Sizes {
    /// Of the side whose rows the jobs take.
    pub heads: u32,
    /// How many heads of queries share a head of keys.
    pub group: u32,
    pub queries: i32,
    pub keys: i32,
    pub lines: u32,
    pub per_line: u32,
    /// The most lines in a section, whose tensors stay in the L2 cache.
    pub section: u32,
}

#[device]
impl Sizes {
    pub fn jobs(self) -> u32 {
        self.lines * self.per_line
    }

    /// The line of the job with this number, and its rank there. A section's lines take turns, and only the first section is short.
    pub fn deal(self, number: u32) -> (u32, u32) {
        let (per_line, section) = (self.per_line.max(1), self.section.max(1));
        let end = self.lines - (self.lines - 1 - number / per_line) / section * section;
        let first = end.saturating_sub(section);
        let (within, width) = (number - first * per_line, (end - first).max(1));
        (first + within % width, within / width)
    }
}

/// Its axes are the batch, the head, the position and head_dim.
pub(super) type Heads<T> = Tensor<T, 4, Aligned>;

#[device]
#[derive(Clone, Copy)]
pub(super) struct Sequence {
    pub index: u32,
    /// Its first query and its first key in their tensors.
    pub starts: [i32; 2],
    pub queries: i32,
    pub keys: i32,
}

/// Some rows of scores: those of one head of one sequence, from `row` on.
#[device]
#[derive(Clone, Copy)]
pub(super) struct Rows {
    pub sequence: Sequence,
    pub head: u32,
    pub row: i32,
}

/// The element of a table of the plan's own at `at`, or its last along each axis.
pub(super) fn entry<const N: usize>(table: DynTensor, at: [Val<u32>; N]) -> Val<i32> {
    let at: [Val<usize>; N] = std::array::from_fn(|axis| at[axis].cast::<usize>().min(table.dim(axis) - 1));
    // SAFETY: the indices are inside the table, since the plans make no empty one.
    unsafe { table.typed::<i32, N>().load_unchecked(at) }
}

#[device]
impl Rule<'_> {
    /// The job of `size` rows that has this rank in its line. The lower the rank, the more work it tends to be.
    pub fn locate(self, sizes: Sizes, line: u32, rank: u32, #[comptime] size: usize) -> Rows {
        if let Some(tiles) = self.tensor(Input::Tiles) {
            let per_slot = (SLOT / size) as u32;
            let field = |#[comptime] at: u32| entry(tiles, [rank / per_slot, val(at)]);
            let starts = [field(1), field(2)];
            let sequence = Sequence { index: field(0) as u32, starts, queries: field(3), keys: field(4) };
            Rows { sequence, head: line, row: field(5) + (rank % per_slot) as i32 * size as i32 }
        } else {
            let index = line / sizes.heads.max(1);
            let sequence = Sequence { index, starts: [val(0); 2], queries: sizes.queries, keys: sizes.keys };
            let is_reversed = self.is_by_queries() && self.variant.has(Input::Right);
            let tile = if is_reversed { sizes.per_line - 1 - rank } else { rank };
            Rows { sequence, head: line - index * sizes.heads, row: tile as i32 * size as i32 }
        }
    }

    /// Where a sequence's queries start among the slots of all sequences, in positions.
    pub fn first_slot(self, sizes: Sizes, sequence: Sequence) -> usize {
        if self.variant.is_packed[0] {
            (sequence.starts[0] as usize / SLOT + sequence.index as usize) * SLOT
        } else {
            sequence.index as usize * (sizes.queries as usize).div_ceil(SLOT) * SLOT
        }
    }

    /// As [`store`](Self::store), for a warpgroup's tile in shared memory, and through TMA unless that would reach the next sequence.
    pub fn send<T: Storable>(self, rows: Rows, column: impl TileIndex + Copy, to: &mut Heads<T>, tile: SharedTile<T>) {
        let is_packed = self.variant.is_packed[comptime!(self.variant.side as usize)];
        if is_packed && rows.row + tile.sizes()[0] as i32 > self.rows_of(rows.sequence) {
            warpgroup::sync();
            for band in 0..((self.rows_of(rows.sequence) - rows.row).max(0) as u32).div_ceil(8) {
                let some = tile.part([8, tile.sizes()[1]], (band, 0)).load(Scope::Warpgroup);
                self.store(Rows { row: rows.row + 8 * band as i32, ..rows }, column, to, some);
            }
        } else {
            tma::store(Scope::Warpgroup, tile, to, self.origin(self.variant.side, rows, column));
        }
    }

    /// The columns of scores that count in this row, by their distance alone, are those from the first result up to the second.
    pub fn reach(self, sequence: Sequence, row: i32) -> (i32, i32) {
        let (before, after, columns) = self.band(sequence);
        let first = if let Some(before) = before { (row + before).max(0) } else { 0 };
        (first, if let Some(after) = after { (row + after).min(columns) } else { columns })
    }

    /// The first of the tiles of `width` columns that count in so many rows from `row` on, and how many they are.
    pub fn tiles_in_reach(self, sequence: Sequence, row: i32, #[comptime] [height, width]: [usize; 2]) -> (i32, i32) {
        let rows = self.rows_of(sequence);
        let (first, end) = (self.reach(sequence, row).0, self.reach(sequence, rows.min(row + height as i32) - 1).1);
        let tile = (first as u32 / width as u32) as i32;
        (tile, if row < rows && first < end { (end as u32).div_ceil(width as u32) as i32 - tile } else { 0 })
    }
}

impl Rule<'_> {
    /// The batch and the position in the tensors of one side.
    pub fn place(self, side: Side, sequence: Sequence, position: Val<i32>) -> (Val<u32>, Val<isize>) {
        let batch = if self.variant.is_packed[side as usize] { val(0) } else { sequence.index };
        (batch, natural(sequence.starts[side as usize] + position))
    }

    /// The origin of a tile of those tensors.
    pub fn origin(self, side: Side, rows: Rows, column: impl TileIndex) -> impl Origin<4> {
        let (batch, position) = self.place(side, rows.sequence, rows.row);
        (masked(batch), masked(rows.head), position, column)
    }

    /// The origin of a row of numbers, one for each query, in a tensor whose third axis has several kinds of those.
    pub fn origin_of_numbers(self, rows: Rows, kind: usize) -> impl Origin<4> {
        let (batch, position) = self.place(Side::Queries, rows.sequence, rows.row);
        (masked(batch), masked(rows.head), kind, position)
    }

    /// A tile of one side's tensors, with zeros past the end of the sequence.
    pub fn load<T: Storable>(self, side: Side, rows: Rows, from: &Heads<T>, [count, width]: [usize; 2]) -> Tile<T> {
        if !self.variant.is_ragged {
            return from.load_tile([count, width], self.origin(side, rows, 0));
        }
        let (Rows { sequence, head, row }, (batch, _)) = (rows, self.place(side, rows.sequence, rows.row));
        let (positions, length) =
            (Tile::<i32>::iota([count, 1], 0) + row, [sequence.queries, sequence.keys][side as usize]);
        let own = (positions + sequence.starts[side as usize]).only_where(positions.lt(length));
        from.load_rows(own, width, (masked(batch), masked(head), 0))
    }

    /// Stores the rows of a tile that are the sequence's own.
    pub fn store<T: Storable, L: Layout>(
        self,
        rows: Rows,
        column: impl TileIndex,
        to: &mut Tensor<T, 4, L>,
        tile: Tile<T>,
    ) {
        let (side, shape) = (self.variant.side, tile.shape());
        if self.variant.is_packed[side as usize] {
            let is_own = Tile::<i32>::iota(shape, 0).lt(self.rows_of(rows.sequence) - rows.row);
            to.store_tile_if(is_own, self.origin(side, rows, column), tile);
        } else {
            to.store_tile(self.origin(side, rows, column), tile);
        }
    }

    /// How many rows of scores a sequence has.
    pub fn rows_of(self, sequence: Sequence) -> Val<i32> {
        if self.is_by_queries() { sequence.queries } else { sequence.keys }
    }

    /// What is added to a row to get its first column and the one after its last, and the number of columns.
    pub fn band(self, sequence: Sequence) -> (Option<Val<i32>>, Option<Val<i32>>, Val<i32>) {
        let shift = if self.variant.is_top_left { val(0) } else { sequence.keys - sequence.queries };
        let [left, right] = [Input::Left, Input::Right].map(|input| self.scalar::<i32>(input));
        if self.is_by_queries() {
            // LLVM would move a plain `+ 1` to the rows' numbers, which then take more registers.
            (left.map(|left| shift - left), right.map(|right| shift + right.saturating_add(1)), sequence.keys)
        } else {
            (right.map(|right| -shift - right), left.map(|left| left - shift + 1), sequence.queries)
        }
    }
}

#[device]
impl Rule<'_> {
    /// The start and the length of a sequence's queries (0) or keys (1), and whether they fit tensors of these lengths.
    pub fn bounds(self, #[comptime] side: usize, index: u32, (sequences, totals): (u32, [i32; 2])) -> (i32, i32, bool) {
        let read = |#[comptime] which: usize, at: u32| {
            let all = self.tensor(Input::Bounds(which));
            all.map(|all| all.load(&[at as usize]).cast(DType::I64).to_val::<i64>())
        };
        let total = totals[side] as i64;
        let (start, end) = (read(side, index).unwrap_or(val(0)), read(side, index + 1).unwrap_or(total));
        let length = read(2, index).filter(|_| side == 1).unwrap_or(end - start);
        let leaves_no_gap = (index > 0 || start == 0) && (index + 1 < sequences || end == total);
        let is_inside = 0 <= start && start <= end && end <= total && 0 <= length && length <= end - start;
        (start as i32, length as i32, leaves_no_gap && is_inside)
    }
}

/// A thread for each sequence. This comes last in a plan, since a failed check would end the others' work too.
#[kernel(threads = LISTED)]
pub(super) fn check_sequences(#[comptime] (variant, ()): (Variant, ()), all: (u32, [i32; 2]), params: DynParams) {
    let (rule, index) = (Rule::new(&variant, params), thread::global_index() as u32);
    grid::wait_for_previous();
    grid::start_next();
    if index < all.0 {
        let [(_, _, queries_fit), (_, _, keys_fit)] = [0, 1].map(|side| rule.bounds(side, index, all));
        assert!(queries_fit, "`query_starts` must rise from 0 to {}, and does not at sequence {}", all.1[0], index);
        assert!(
            keys_fit,
            "`key_starts` must rise from 0 to {}, and `key_lengths` fit; sequence {} breaks that",
            all.1[1], index
        );
    }
}

/// Lists the slots of one side, where they differ in work, the most work first. Other kernels read only this list, and if a start or a
/// length is wrong, it has no rows for them.
#[kernel(threads = LISTED, resident = 1)]
pub(super) fn list_tiles(
    #[comptime] (variant, ()): (Variant, ()),
    (sequences, totals): (u32, [i32; 2]),
    tiles: &mut Tensor<i32, 2>,
    params: DynParams,
) {
    let (rule, side) = (Rule::new(&variant, params), comptime!(variant.side as usize));
    let range = |#[comptime] side: usize, index: u32| rule.bounds(side, index, (sequences, totals));
    grid::wait_for_previous();
    grid::start_next();
    let mut mistakes = 0u32;
    for index in (thread::index() as u32..sequences).step_by(LISTED) {
        mistakes += !(range(0, index).2 && range(1, index).2) as u32;
    }
    let (mistakes, own) = (block::sum(mistakes), thread::global_index() as u32);

    let mut sequence = Sequence { index: val(0), starts: [val(0); 2], queries: val(0), keys: val(0) };
    let mut row = own as i32 * SLOT as i32;
    if mistakes == 0 && own < tiles.dim(0) as u32 {
        let first_tile = |index: u32| {
            if variant.is_packed[side] {
                range(side, index).0 as u32 / SLOT as u32 + index
            } else {
                index * (totals[side] as u32).div_ceil(SLOT as u32)
            }
        };
        let (mut index, mut after) = (0u32, sequences);
        while after - index > 1 {
            let middle = (index + after) / 2;
            (index, after) = if first_tile(middle) <= own { (middle, after) } else { (index, middle) };
        }
        let (queries, keys) = (range(0, index), range(1, index));
        sequence = Sequence { index, starts: [queries.0, keys.0], queries: queries.1, keys: keys.1 };
        row = (own - first_tile(index)) as i32 * SLOT as i32;
    }

    // The backward pass needs each sequence's keys in their order.
    let work =
        if side == 0 { rule.walk(Rows { sequence, head: val(0), row }, [SLOT; 2]).steps } else { sequence.keys - row };
    let mut works = Shared::<i32, 1>::new([LISTED]);
    works[thread::index()] = if own < tiles.dim(0) as u32 { work } else { i32::MIN };
    block::sync();
    if own < tiles.dim(0) as u32 {
        let mut place = block::index() * LISTED;
        for other in 0..val(LISTED) {
            place += (works[other] > work || works[other] == work && other < thread::index()) as usize;
        }
        let Sequence { index, starts, queries, keys } = sequence;
        for (at, field) in [index as i32, starts[0], starts[1], queries, keys, row].into_iter().enumerate() {
            tiles[(place, at)] = field;
        }
    }
}
