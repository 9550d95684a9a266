//! Chooses the loads that producers make ahead, and has the consumers read those that are worked on from their stages.

use std::collections::HashMap;

use mosaic_dialect::Opcode;

use super::build::Order;
use super::slice::{Obstacle, Slicer};
use super::{dots, remark};
use crate::dialect::{Scope, TileType};
use crate::ir::{Op, Value};
use crate::tiles::flow::is_loop;
use crate::tiles::tile_type;
use crate::unit::Unit;

/// A tile of so few bytes is worth a stage even where it is loaded only once, and shares another's barriers.
pub(super) const SMALL_BYTES: usize = 4096;
/// The widest box of TMA.
const MOST_COLUMNS: usize = 256;

/// For an operand of a dot, the load whose stage it is read from.
pub(super) type Direct = HashMap<(Op, usize), Op>;

pub(super) fn is_load(op: Op) -> bool {
    op.is(Opcode::Load) || op.is(Opcode::LoadRows)
}

/// Whether the innermost loop around `op` is also that of a dot.
pub(super) fn is_in_main_loop(op: Op) -> bool {
    let innermost = |op: Op| op.ancestors().find(|&outer| is_loop(outer));
    innermost(op).is_some_and(|own| dots(own).into_iter().any(|dot| innermost(dot) == Some(own)))
}

pub(super) struct Ahead<'a, 'c> {
    unit: &'a Unit<'c>,
    kernel: Op,
    slicer: &'a mut Slicer,
    obstacle: Option<Obstacle>,
    loads: Vec<Op>,
}

impl<'a, 'c> Ahead<'a, 'c> {
    pub fn new(unit: &'a Unit<'c>, kernel: Op, slicer: &'a mut Slicer, obstacle: Option<&str>) -> Self {
        let obstacle = obstacle.map(Obstacle::from).or_else(|| slicer.add_launch_ops().err());
        Self { unit, kernel, slicer, obstacle, loads: Vec::new() }
    }

    /// Says whether the producers will make this load. A kernel with no loop around a dot has none.
    pub fn add(&mut self, load: Op) -> bool {
        if self.loads.contains(&load) || !dots(self.kernel).iter().any(|dot| dot.ancestors().any(is_loop)) {
            return self.loads.contains(&load);
        }
        let ty = tile_type(load.result(0));
        let outcome = match &self.obstacle {
            Some(obstacle) => Err(obstacle.clone()),
            None if ty.scope != Scope::Block => Err(format!("its tile is a {}'s, and not the block's", ty.scope)),
            None => self.slicer.add_load(load),
        };
        self.loads.extend(outcome.is_ok().then_some(load));
        outcome.inspect_err(|why| self.explain(load, why)).is_ok()
    }

    fn explain(&self, load: Op, why: &str) {
        remark(self.unit, load, format!("this load is not pipelined: {why}"));
    }

    /// Adds the loads that go to registers, and gives the `load_staged` of each. That has no stage yet.
    pub fn stage_the_rest(mut self, direct: &Direct) -> HashMap<Op, Op> {
        let (order, all) = (Order::of(self.kernel), self.kernel.walk());
        let bytes = |load: Op| tile_type(load.result(0)).bytes();
        let first_dot = dots(self.kernel).first().map(|&dot| order.start(dot));
        for load in all.into_iter().filter(|&op| is_load(op) && !direct.values().any(|&own| own == op)) {
            let (ty, is_hot) = (tile_type(load.result(0)), is_in_main_loop(load));
            let is_in_epilogue =
                bytes(load) <= SMALL_BYTES && Some(order.start(load)) > first_dot && !self.loads.is_empty();
            let taken: usize = self.loads.iter().map(|&it| bytes(it) << usize::from(is_in_main_loop(it))).sum();
            if self.slicer.slice.values.contains(&load.result(0)) || !(is_hot || is_in_epilogue && can_be_copied(ty)) {
                continue;
            } else if !can_be_copied(ty) {
                self.explain(
                    load,
                    &format!("{ty} is neither a multiple of 8 rows of 32 bytes, nor one row of 16-byte pieces"),
                );
            } else if taken + 2 * bytes(load) > self.unit.features().shared_bytes() * 3 / 4 {
                self.explain(load, "shared memory has no room for two more of its tiles");
            } else {
                self.add(load);
            }
        }
        // The producers need the values of some, and keep those loads as they are.
        let is_for_consumers = |load: &Op| !self.slicer.slice.values.contains(&load.result(0));
        let stage = |load: Op| {
            let tile = load.result(0);
            let uses: Vec<(Op, usize)> = uses(tile).filter(|&own| !is_direct(own, direct)).collect();
            let first =
                uses.iter().filter_map(|(user, _)| user.within(load.block())).min_by_key(|&it| order.start(it))?;
            let staged =
                self.unit.cx.before(first).at(load.loc()).value(Opcode::LoadStaged.name(), &[tile, tile], tile.ty());
            uses.into_iter().for_each(|(user, at)| user.set_operand(at, staged));
            Some((load, staged.definer()?))
        };
        self.loads.iter().copied().filter(is_for_consumers).filter_map(stage).collect()
    }
}

fn can_be_copied(ty: TileType) -> bool {
    let is_one_row = ty.shape[0] == 1 && ty.bytes().is_multiple_of(16) && ty.shape[1] <= MOST_COLUMNS;
    (ty.takes_swizzle(32) || is_one_row) && ty.element.width() > Some(1)
}

fn uses(tile: Value) -> impl Iterator<Item = (Op, usize)> {
    let places = move |user: Op| {
        (0..user.operands().len()).filter(move |&at| user.operand(at) == tile).map(move |at| (user, at))
    };
    tile.users().into_iter().flat_map(places)
}

/// Whether this use leads only to dots that read the stage themselves.
fn is_direct((user, at): (Op, usize), direct: &Direct) -> bool {
    direct.contains_key(&(user, at))
        || user.is(Opcode::Transpose) && uses(user.result(0)).all(|own| is_direct(own, direct))
}
