//! Which queries each block takes, and in which order.

use mosaic::prelude::*;

use super::config::Config;

/// One block's queries of one head, against all the keys that they see.
#[device]
#[derive(Clone, Copy)]
pub(super) struct Job {
    pub batch: u32,
    pub head: u32,
    /// Its first query.
    pub row: i32,
    /// How many tiles of keys it takes. There is at least one, even if no query sees a key.
    pub steps: i32,
}

/// Deals the jobs out to the blocks, with no communication between them.
///
/// Heads are taken in sections, whose keys and values stay in the L2 cache. Causal jobs differ in length, so a section is
/// sorted by that, every other section is reversed, and the jobs are dealt back and forth. Each block then gets about
/// the same work, and the shortest jobs come last.
#[device]
#[derive(Clone, Copy)]
pub(super) struct Schedule {
    #[comptime]
    config: Config,
    batches: u32,
    heads: u32,
    queries: i32,
    keys: i32,
    /// The most heads in a section.
    section: u32,
}

#[device]
impl Schedule {
    pub fn new(#[comptime] config: Config, [batches, heads, queries, keys]: [usize; 4], section: u32) -> Self {
        let (batches, heads) = (batches as u32, heads as u32);
        Self { config, batches, heads, queries: queries as i32, keys: keys as i32, section }
    }

    /// How many jobs each head has.
    fn per_head(self) -> u32 {
        (self.queries as u32).div_ceil(self.config.queries() as u32)
    }

    /// This block's place in the deal of `round`.
    fn seat(self, round: u32) -> u32 {
        let own = block::index() as u32;
        if self.config.is_causal && round % 2 == 1 { grid::blocks() as u32 - 1 - own } else { own }
    }

    /// How many jobs this block gets.
    pub fn rounds(self) -> u32 {
        let jobs = self.batches * self.heads * self.per_head();
        let whole = jobs / (grid::blocks() as u32).max(1);
        whole + (whole * grid::blocks() as u32 + self.seat(whole) < jobs) as u32
    }

    /// After the last round, this is a job of one step that lies outside the tensors.
    pub fn job(self, round: u32) -> Job {
        let (number, per_head) = (round * grid::blocks() as u32 + self.seat(round), self.per_head().max(1));
        let (all_heads, section) = (self.batches * self.heads, self.section.max(1));
        let (head, part) = if self.config.is_causal {
            let first = number / per_head / section * section;
            let (within, width) = (number - first * per_head, (all_heads - first).min(section).max(1));
            let (rank, is_reversed) = (within / width, (all_heads - first - 1) / section % 2 == 1);
            (first + within - rank * width, if is_reversed { rank } else { per_head - 1 - rank })
        } else {
            (number / per_head, number % per_head)
        };
        let (is_real, batch) = (number < all_heads * per_head, head / self.heads.max(1));
        let span = self.config.queries() as i32;
        let (top, width) = (part as i32 * span, self.config.keys as i32);
        let seen = if is_real { self.seen_by(top + (span - 1)) } else { 0 };
        Job {
            batch: if is_real { batch } else { self.batches },
            head: head - batch * self.heads,
            row: top,
            steps: (seen.max(1) + (width - 1)) / width,
        }
    }

    /// How many keys a query sees. The last query sees all, and each one before it one fewer if the mask is causal.
    pub fn seen_by(self, query: i32) -> i32 {
        if self.config.is_causal { (query + self.lead()).min(self.keys) } else { self.keys }
    }

    /// The same, for each query of a column that starts at `first`.
    pub fn seen_by_each(self, column: Shape, first: i32) -> Tile<i32> {
        if self.config.is_causal {
            (Tile::<i32>::iota(column, 0) + (first + self.lead())).min(self.keys)
        } else {
            Tile::full(column, self.keys)
        }
    }

    fn lead(self) -> i32 {
        self.keys - self.queries + 1
    }
}
