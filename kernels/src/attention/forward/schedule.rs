//! Which queries each block takes, and in which order.

use mosaic::prelude::*;

use crate::attention::blocks::Walk;
use crate::attention::rule::{Input, Rule};
use crate::attention::sequence::{Rows, Sizes};

/// One block's queries of one head, against all the keys that they see.
#[device]
#[derive(Clone, Copy)]
pub(super) struct Job {
    pub rows: Rows,
    pub walk: Walk,
    /// How many tiles of keys it takes. There is at least one, even if no query sees a key.
    pub steps: i32,
}

/// Deals the jobs out to the blocks, with no communication between them.
///
/// Lines are taken in sections, whose keys and values stay in the L2 cache. Causal jobs differ in length, so a section is
/// sorted by that, every other section is reversed, and the jobs are dealt back and forth. Each block then gets about
/// the same work, and the shortest jobs come last.
#[device]
#[derive(Clone, Copy)]
pub(super) struct Schedule<'a> {
    #[comptime]
    pub rule: Rule<'a>,
    /// The queries of a job, and the keys of a step.
    #[comptime]
    pub tile: [usize; 2],
    pub sizes: Sizes,
}

#[device]
impl Schedule<'_> {
    #[comptime]
    fn is_uneven(self) -> bool {
        [Input::Left, Input::Right, Input::Tiles].into_iter().any(|input| self.rule.variant.has(input))
    }

    /// This block's place in the deal of `round`.
    fn seat(self, round: u32) -> u32 {
        let own = block::index() as u32;
        if self.is_uneven() && round % 2 == 1 { grid::blocks() as u32 - 1 - own } else { own }
    }

    /// How many jobs this block gets.
    pub fn rounds(self) -> u32 {
        let (jobs, blocks) = (self.sizes.jobs(), grid::blocks() as u32);
        let whole = jobs / blocks.max(1);
        whole + (whole * blocks + self.seat(whole) < jobs) as u32
    }

    /// After the last round, this is a job of one step that lies outside the tensors.
    pub fn job(self, round: u32) -> Job {
        let (number, per_line) = (round * grid::blocks() as u32 + self.seat(round), self.sizes.per_line.max(1));
        let (lines, section) = (self.sizes.lines, self.sizes.section.max(1));
        let (line, rank) = if self.is_uneven() {
            let first = number / per_line / section * section;
            let (within, width) = (number - first * per_line, (lines - first).min(section).max(1));
            let (rank, is_reversed) = (within / width, (lines - first - 1) / section % 2 == 1);
            (first + within - rank * width, if is_reversed { per_line - 1 - rank } else { rank })
        } else {
            (number / per_line, number % per_line)
        };
        let is_real = number < self.sizes.jobs();
        let mut rows = self.rule.locate(self.sizes, if is_real { line } else { lines }, rank, self.tile[0]);
        // A formula then looks nothing up.
        if self.rule.variant.score_mod.as_ref().or(self.rule.variant.mask_mod.as_ref()).is_some() && !is_real {
            rows.sequence.queries = val(0);
        }
        let walk = self.rule.walk(rows, self.tile);
        Job { rows, walk, steps: if is_real { walk.steps.max(1) } else { 1 } }
    }

    /// The first key of a step, and whether the pattern may hide some of its scores.
    pub fn step(self, job: Job, step: i32) -> (i32, bool) {
        self.rule.step(job.rows, job.walk, step, self.tile[1])
    }
}
