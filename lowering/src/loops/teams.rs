//! Has a block, a warpgroup or a warp run one iteration, which was written to run once.
//!
//! All its threads compute the same scalars and take the same branches. They share the parallel loops inside. They all store
//! the same value, once each has read what it needs, and only one of them does an atomic update.

use super::accesses::Access;
use super::nest::{is_mapped, is_parallel, level, once, variables};
use super::{Tried, dependence, reductions};
use crate::device::forall::{Level, unit_threads};
use crate::ir::{Block, Builder, Cx, Op};

/// `#gpu.thread` names no more axes.
const MOST_AXES: usize = 10;

/// How many threads run a piece of code together, unless it is the whole block.
pub(super) type Team = Option<i64>;

pub(super) struct Teams<'c> {
    pub cx: &'c Cx,
    pub threads: [i64; 3],
    pub is_trusted: bool,
    /// The allocations that a team makes together.
    pub temporaries: Vec<(Op, Team)>,
}

/// Whether threads can share this loop, which has no mapping.
pub(super) fn can_share(op: Op, is_trusted: bool) -> bool {
    is_parallel(op)
        && !is_mapped(op)
        && variables(op).len() <= MOST_AXES
        && reductions::joins(op).is_some()
        && (is_trusted || dependence::check(op, true).is_ok())
}

impl Teams<'_> {
    /// For the regions of `outer`.
    pub fn run(&mut self, outer: Op, team: Team) -> Tried<()> {
        let ops = outer.regions().into_iter().flat_map(|region| region.blocks()).flat_map(Block::ops);
        ops.collect::<Vec<_>>().into_iter().try_for_each(|op| self.op(op, team))
    }

    pub fn op(&mut self, op: Op, team: Team) -> Tried<()> {
        let (b, after) = (self.cx.before(op), self.cx.after(op));
        match (level(op), Access::of(op).filter(|access| access.writes)) {
            (Some(Level::Block), _) => self.run(op, team)?,
            (Some(level), _) => {
                b.synchronize_among(team);
                if unit_threads(level) > 1 {
                    self.run(op, Some(unit_threads(level).min(team.unwrap_or(i64::MAX))))?;
                }
            }
            (_, Some(access)) if access.is_atomic() => {
                if !op.result(0).users().is_empty() {
                    return Err(format!(
                        "several threads would need the result of the `{}`{}",
                        op.name(),
                        op.on_line()
                    ));
                }
                b.synchronize_among(team);
                let (single, inside) = once(b);
                inside.insert(op);
                self.map_to_threads(single);
            }
            (_, Some(_)) => [b, after].into_iter().for_each(|b| b.synchronize_among(team)),
            _ if op.name() == "vector.mask" && Access::all_in(op).iter().any(|access| access.writes) => {
                [b, after].into_iter().for_each(|b| b.synchronize_among(team));
            }
            _ if matches!(op.name(), "memref.alloc" | "memref.alloca") => self.temporaries.push((op, team)),
            _ if can_share(op, self.is_trusted) && (op.results().is_empty() || team.is_none()) => {
                b.synchronize_among(team);
                if op.results().is_empty() { self.map_to_threads(op) } else { self.reduce(b, op) }
            }
            _ => self.run(op, team)?,
        }
        Ok(())
    }

    fn map_to_threads(&self, op: Op) {
        let order = dependence::coalescing_order(op);
        let place = |axis: usize| order.iter().rev().position(|&it| it == axis).unwrap_or(0);
        let entries = (0..order.len()).map(|axis| self.cx.attr(&format!("#gpu.thread<linear_dim_{}>", place(axis))));
        op.set_attr("mapping", self.cx.array_attr(&entries.collect::<Vec<_>>()));
    }

    fn reduce(&self, b: Builder<'_>, op: Op) {
        let (joins, order) = (reductions::joins(op).unwrap_or_default(), dependence::coalescing_order(op));
        let thread = b.value("arith.index_castui", &[b.linear_thread(Some(&self.threads))], b.cx.ty("index"));
        let own = reductions::share(b, op, &order, [thread, b.index(self.threads.iter().product())], &joins);
        let totals = joins.iter().zip(own).zip(reductions::initial(op));
        let totals: Vec<_> =
            totals.map(|((join, own), initial)| join.apply(b, initial, join.across_block(b, own))).collect();
        op.replace_with(&totals);
    }
}
