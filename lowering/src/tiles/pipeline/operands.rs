//! Chooses where the tensor cores read each operand of each dot.

use std::collections::HashMap;

use mosaic_dialect::{Feature, Opcode};

use super::ahead::{Ahead, is_load};
use super::build::{Order, untransposed};
use super::slice::Slicer;
use super::{dots, fills_warpgroups};
use crate::dialect::TileType;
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
    /// The loads that producers make, in order, each with the ops that read its stage.
    pub loads: Vec<(Op, Vec<Op>)>,
    pub buffers: Vec<Buffer>,
}

/// How the instructions of a dot can read its operands.
struct Reading {
    /// Whether they are `wgmma` or `tcgen05.mma`, which transpose only 16-bit elements.
    is_async: bool,
    takes_left_registers: bool,
}

impl Reading {
    fn of(unit: &Unit<'_>, dot: Op, launch: &Launch) -> Self {
        let (sums, element) = (tile_type(dot.result(0)), tile_type(dot.operand(0)).element);
        let is_exact = element.float_width() >= Some(32) && !dot.has_attr("precision");
        let fills = fills_warpgroups(sums.shape[0], sums.scope.warps(launch.warps));
        let is_tcgen05 = unit.has(Feature::TensorMemory) && element.float_width().is_some() && fills;
        let takes_left_registers = !is_exact && (!is_tcgen05 || element.width() == Some(16));
        Self { is_async: (unit.has(Feature::Wgmma) && fills || is_tcgen05) && !is_exact, takes_left_registers }
    }

    /// Whether they can read this operand from shared memory, as it is before its transposes.
    fn takes(&self, operand: Value, side: usize) -> bool {
        let (tile, is_transposed) = untransposed(operand);
        let (ty, is_k_major) = (tile_type(tile), is_transposed == (side == 1));
        ty.takes_swizzle(32) && (is_k_major || !self.is_async || ty.element_bytes() == 2)
    }
}

impl Operands {
    /// `obstacle` is why the kernel cannot have producer warps.
    pub fn choose(unit: &Unit<'_>, kernel: Op, launch: &Launch, slicer: &mut Slicer, obstacle: Option<&str>) -> Self {
        let (mut this, mut direct) = (Self::default(), HashMap::new());
        let mut ahead = Ahead::new(unit, kernel, slicer, obstacle);
        for (dot, side) in dots(kernel).into_iter().flat_map(|dot| [(dot, 0), (dot, 1)]) {
            let load = untransposed(dot.operand(side)).0.definer().filter(|&op| is_load(op));
            let is_readable = Reading::of(unit, dot, launch).takes(dot.operand(side), side);
            direct.extend(load.filter(|&load| is_readable && ahead.add(load)).map(|load| ((dot, side), load)));
        }
        let staged = ahead.stage_the_rest(&direct);
        for dot in dots(kernel) {
            let reading = Reading::of(unit, dot, launch);
            let homes = [0, 1].map(|side| {
                let ((tile, is_transposed), is_readable) =
                    (untransposed(dot.operand(side)), reading.takes(dot.operand(side), side));
                if let Some(&load) = direct.get(&(dot, side)) {
                    return (Home::Ring(load), is_transposed);
                }
                // Registers serve only the left operand, and its transpose would cost a conversion.
                if side == 0 && reading.takes_left_registers && !(is_transposed && is_readable) {
                    return (Home::Registers, false);
                }
                let is_flipped = !is_readable && is_transposed != (side == 1);
                (Home::Buffer(this.buffer(tile, is_flipped, dot)), is_transposed != is_flipped)
            });
            this.homes.insert(dot, homes);
        }
        let ops = kernel.walk();
        for &load in ops.iter().filter(|&&op| is_load(op)) {
            let reads =
                |op: &Op| staged.get(&load) == Some(op) || (0..2).any(|side| direct.get(&(*op, side)) == Some(&load));
            let users: Vec<Op> = ops.iter().copied().filter(reads).collect();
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
            let stage = b.stage_for(number, pool[at].1, own, ty);
            buffer.made = Some((stage, b.scoped(Opcode::Sync, ty.scope, &[])));
            b.op(Opcode::SharedStore.name()).operands(&[tile, stage]).build();
            b.scoped(Opcode::Sync, ty.scope, &[]);
        }
    }
}
