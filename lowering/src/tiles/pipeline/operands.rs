//! Chooses where the tensor cores read each operand of each dot.

use std::collections::HashMap;

use mosaic_dialect::{Feature, Opcode};

use super::build::{Order, is_loop, untransposed};
use super::slice::{Obstacle, Slicer};
use super::{dots, fills_warpgroups, remark};
use crate::dialect::{Scope, TileType};
use crate::ir::{Cx, Op, Value};
use crate::tiles::{Launch, tile_type};
use crate::unit::Unit;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Home {
    Registers,
    /// A stage that producer warps fill, in place of this load.
    Ring(Op),
    /// The shared tile with this number, which the threads store.
    Buffer(usize),
}

/// A tile that goes through shared memory.
pub(super) struct Buffer {
    tile: Value,
    /// Whether its transpose is stored.
    is_flipped: bool,
    users: Vec<Op>,
    /// Its stage, and the first op of its store, once those are made.
    pub made: Option<(Value, Op)>,
}

#[derive(Default)]
pub(super) struct Operands {
    /// For each dot, where its two operands are, and whether they lie there transposed.
    pub homes: HashMap<Op, [(Home, bool); 2]>,
    /// The loads that producers make, in order, each with its dots.
    pub loads: Vec<(Op, Vec<Op>)>,
    pub buffers: Vec<Buffer>,
}

impl Operands {
    /// `obstacle` is why the kernel cannot have producer warps.
    pub fn choose(unit: &Unit<'_>, kernel: Op, launch: &Launch, slicer: &mut Slicer, obstacle: Option<&str>) -> Self {
        let mut this = Self::default();
        let obstacle = obstacle.map(Obstacle::from).or_else(|| slicer.add_launch_waits().err());
        let has_loop = dots(kernel).iter().any(|dot| dot.ancestors().any(is_loop));
        for dot in dots(kernel) {
            let (sums, element) = (tile_type(dot.result(0)), tile_type(dot.operand(0)).element);
            let is_exact = element.float_width() >= Some(32) && !dot.has_attr("precision");
            let is_wgmma = unit.has(Feature::Wgmma)
                && !is_exact
                && fills_warpgroups(sums.shape[0], sums.scope.warps(launch.warps));
            let homes = [0, 1].map(|side| {
                let (tile, is_transposed) = untransposed(dot.operand(side));
                let (ty, is_k_major) = (tile_type(tile), is_transposed == (side == 1));
                let is_readable = ty.takes_swizzle(32) && (is_k_major || !is_wgmma || ty.element_bytes() == 2);
                let load = tile.definer().filter(|op| op.is(Opcode::Load));
                let outcome = load.filter(|_| has_loop).map(|load| match &obstacle {
                    Some(obstacle) => Err(obstacle.clone()),
                    None if ty.scope != Scope::Block => {
                        Err(format!("its tile is a {}'s, and not the block's", ty.scope))
                    }
                    None if !is_readable && !is_k_major => {
                        Err(format!("the tensor cores read {ty} only with K as its last axis; load its transpose"))
                    }
                    None if !is_readable => Err(format!("{ty} is not a multiple of 8 rows of 32 bytes")),
                    None => slicer.add_load(load).map(|()| load),
                });
                match (outcome, load) {
                    (Some(Ok(load)), _) => return (Home::Ring(load), is_transposed),
                    (Some(Err(why)), Some(load)) => remark(unit, load, format!("this load is not pipelined: {why}")),
                    _ => explain_work(unit, tile, dot),
                }
                // Registers serve only the left operand, and its transpose would cost a conversion.
                if side == 0 && !is_exact && !(is_transposed && is_readable) {
                    return (Home::Registers, false);
                }
                let is_flipped = !is_readable && !is_k_major;
                (Home::Buffer(this.buffer(tile, is_flipped, dot)), is_transposed != is_flipped)
            });
            this.homes.insert(dot, homes);
        }
        for load in kernel.walk_named(Opcode::Load.name()) {
            let reads = |dot: &Op| this.homes[dot].iter().any(|&(home, _)| home == Home::Ring(load));
            let users: Vec<Op> = dots(kernel).into_iter().filter(reads).collect();
            this.loads.extend((!users.is_empty()).then_some((load, users)));
        }
        this
    }

    fn buffer(&mut self, tile: Value, is_flipped: bool, user: Op) -> usize {
        let known = self.buffers.iter().position(|it| (it.tile, it.is_flipped) == (tile, is_flipped));
        let number = known.unwrap_or_else(|| {
            self.buffers.push(Buffer { tile, is_flipped, users: Vec::new(), made: None });
            self.buffers.len() - 1
        });
        self.buffers[number].users.push(user);
        number
    }

    /// Stores each buffer's tile where it is made, or before its first use in that block. Tiles that do not live together
    /// share their memory.
    pub fn make_buffers(&mut self, cx: &Cx, kernel: Op, launch: &Launch) {
        let (order, Some(body)) = (Order::of(kernel), kernel.body()) else { return };
        let mut lives: Vec<(Op, usize, usize)> = Vec::new();
        for (number, Buffer { tile, users, .. }) in self.buffers.iter().enumerate() {
            let block = tile.definer().map(Op::block).or(tile.owner()).unwrap_or(body);
            let users = || users.iter().filter_map(|user| user.within(block));
            let end = users().map(|user| order.end(user)).max().unwrap_or(0);
            lives.extend(users().min_by_key(|&user| order.start(user)).map(|first| (first, end, number)));
        }
        lives.sort_by_key(|&(first, ..)| order.start(first));
        // Each allocation, with where its last tile ends.
        let mut pool: Vec<(TileType, Value, usize)> = Vec::new();
        for (first, end, number) in lives {
            let (b, buffer) = (cx.before(first), &mut self.buffers[number]);
            let tile = if buffer.is_flipped { b.transpose(buffer.tile) } else { buffer.tile };
            let (ty, warps) = (tile_type(tile), tile_type(tile).scope.warps(launch.warps));
            let free = pool.iter().position(|&(own, _, busy)| own == ty && busy < order.start(first));
            let at = free.unwrap_or_else(|| {
                let stages = ty.in_shared(cx, Some(launch.warps.div_ceil(warps)));
                pool.push((ty, cx.at_start(body, first.loc()).value(Opcode::SharedAlloc.name(), &[], stages), 0));
                pool.len() - 1
            });
            pool[at].2 = end;
            let own = b.binary("arith.divui", b.value("gpu.subgroup_id", &[], cx.ty("index")), b.index(warps as i64));
            let stage = b.shared_stage(pool[at].1, own, ty);
            buffer.made = Some((stage, b.scoped(Opcode::Sync, ty.scope, &[])));
            b.op(Opcode::SharedStore.name()).operands(&[tile, stage]).build();
            b.scoped(Opcode::Sync, ty.scope, &[]);
        }
    }
}

/// Remarks on a load in a loop whose tile is worked on before it gets to `dot`.
fn explain_work(unit: &Unit<'_>, tile: Value, dot: Op) {
    let is_full = |value: &Value| TileType::of(value.ty()).is_some_and(|ty| ty.shape == tile_type(tile).shape);
    let source = |value: &Value| value.definer().filter(|op| !op.is(Opcode::Dot))?.operands().into_iter().find(is_full);
    let load = std::iter::successors(Some(tile), source).last().and_then(Value::definer);
    if let Some(load) =
        load.filter(|op| op.is(Opcode::Load) && op.block() == dot.block() && op.ancestors().any(is_loop))
    {
        remark(unit, load, "this load is not pipelined: its tile does not go straight to a `dot`".into());
    }
}
