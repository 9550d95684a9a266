//! Rings of stages in shared memory, and the barriers that pass each stage between the producers and the consumers.
//!
//! Each side counts its way round a ring twice over: the count gives the stage, and its half gives the barriers' parity.
//! Loads that are needed over the same stretch are one *batch*, and share a stage. Batches of the same tiles that do not live
//! together share a ring.

use std::cell::RefCell;

use mosaic_dialect::{Feature, Opcode, Role};

use super::ahead::{SMALL_BYTES, is_in_main_loop};
use super::build::Order;
use super::cluster;
use super::slice::Slicer;
use crate::dialect::{Scope, TileType};
use crate::ir::{Builder, Cx, Op, Value};
use crate::tiles::flow::is_loop;
use crate::tiles::{Launch, tile_type};
use crate::unit::Unit;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Side {
    Producer,
    Consumer,
}

pub(super) struct Batch {
    pub loads: Vec<Op>,
    /// The first and the last op of the loads' block that reads their stages.
    pub users: [Op; 2],
    pub ring: usize,
}

pub(super) struct Ring {
    pub tiles: Vec<(TileType, Value)>,
    /// Those that each side waits at.
    barriers: [Value; 2],
    counters: [Value; 2],
    /// How many blocks fill each other's stages.
    blocks: usize,
    /// How many loops are around its deepest loads.
    pub depth: usize,
    /// Whether a stage is still held while the next is awaited.
    pub is_overlapped: bool,
    /// The constants that depend on its number of stages, as so many times that less so much.
    constants: RefCell<Vec<(Op, [i64; 2])>>,
}

pub(super) struct Rings {
    pub batches: Vec<Batch>,
    pub rings: Vec<Ring>,
    /// That of the producers.
    pub scope: Scope,
    /// The loads that are multicast, and the axis of the cluster.
    common: Vec<Op>,
    axis: Option<&'static str>,
}

impl Rings {
    /// For these loads, each with the ops that read its stage.
    pub fn new(unit: &Unit<'_>, kernel: Op, launch: &Launch, loads: &[(Op, Vec<Op>)], slicer: &Slicer) -> Self {
        let (cx, axis) = (unit.cx, cluster::axis(launch).filter(|_| unit.has(Feature::Clusters)));
        let is_common =
            |&load: &Op| axis.is_some() && is_in_main_loop(load) && cluster::is_common(load, launch, slicer);
        let common: Vec<Op> = loads.iter().map(|it| it.0).filter(is_common).collect();
        let scope = super::occupancy::producers(kernel, launch);
        let (order, mut this) =
            (Order::of(kernel), Self { batches: Vec::new(), rings: Vec::new(), scope, common, axis });
        let is_small = |load: &Op| tile_type(load.result(0)).bytes() <= SMALL_BYTES;
        for (load, readers) in
            [false, true].into_iter().flat_map(|small| loads.iter().filter(move |it| is_small(&it.0) == small))
        {
            let users = [readers[0], readers[readers.len() - 1]].map(|op| op.within(load.block()).unwrap_or(op));
            let covers = |batch: &Batch| {
                let ([first, last], [from, to]) =
                    (users.map(|it| order.start(it)), batch.users.map(|it| order.start(it)));
                batch.loads[0].block() == load.block() && from <= first && last <= to
            };
            match this.batches.iter_mut().find(|batch| batch.users == users || is_small(load) && covers(batch)) {
                Some(batch) => batch.loads.push(*load),
                None => this.batches.push(Batch { loads: vec![*load], users, ring: 0 }),
            }
        }
        this.batches.iter_mut().for_each(|batch| batch.loads.sort_by_key(|&load| order.start(load)));
        this.batches.sort_by_key(|batch| order.start(batch.loads[0]));
        for at in 0..this.batches.len() {
            let (earlier, own) = (&this.batches[..at], &this.batches[at]);
            let (first, tiles): (Op, Vec<_>) =
                (own.loads[0], own.loads.iter().map(|it| tile_type(it.result(0))).collect());
            let is_over = |other: &Batch| {
                other.loads[0].block() != first.block() && order.end(other.users[1]) < order.start(first)
            };
            let blocks = if own.loads.iter().any(|it| this.common.contains(it)) { launch.cluster_blocks() } else { 1 };
            let is_free = |&number: &usize| {
                this.rings[number].blocks == blocks
                    && this.rings[number].tiles.iter().map(|tile| tile.0).eq(tiles.iter().copied())
                    && earlier.iter().filter(|other| other.ring == number).all(is_over)
            };
            let number = (0..this.rings.len()).find(is_free).unwrap_or(this.rings.len());
            if let Some(body) = kernel.body().filter(|_| number == this.rings.len()) {
                this.rings.push(Ring::new(
                    cx.at_start(body, first.loc()),
                    tiles,
                    [launch.warps, scope.warps(0)],
                    blocks,
                ));
            }
            this.rings[number].depth =
                this.rings[number].depth.max(first.ancestors().filter(|&op| is_loop(op)).count());
            this.batches[at].ring = number;
        }
        this
    }

    pub fn counters(&self) -> impl Iterator<Item = Value> {
        self.rings.iter().flat_map(|ring| ring.counters)
    }

    /// What the producers do in place of `load`, with these operands. Nothing if it is in no batch.
    pub fn produce(&self, b: Builder<'_>, load: Op, operand: impl Fn(Value) -> Value) -> Option<()> {
        let number = self.batches.iter().position(|it| it.loads.contains(&load))?;
        let batch = &self.batches[number];
        let at = batch.loads.iter().position(|&own| own == load)?;
        let ring = &self.rings[batch.ring];
        let count = if at == 0 { ring.wait(b, Side::Producer) } else { ring.count(b, Side::Producer) };
        let mut operands = vec![ring.stage(b, number, at, count), ring.barriers[Side::Consumer as usize], count];
        operands
            .extend([Role::Memref, Role::Rows, Role::Origin].into_iter().flat_map(|role| load.all(role)).map(operand));
        if load.is(Opcode::LoadRows) {
            b.op(Opcode::CopyRows.name()).operands(&operands).build();
        } else {
            let copy = b.scoped(Opcode::TmaLoad, self.scope, &operands);
            copy.set_attr("fallback", b.cx.attr("unit"));
            let axis = self.axis.filter(|_| self.common.contains(&load));
            axis.into_iter().for_each(|axis| copy.set_attr("multicast", b.cx.string_attr(axis)));
            load.attr("padded").into_iter().for_each(|padded| copy.set_attr("padded", padded));
        }
        if at + 1 == batch.loads.len() {
            ring.hand_to(b, Side::Consumer, count);
            ring.advance(b, Side::Producer, count);
        }
        Some(())
    }
}

impl Ring {
    /// `arrivals` are the warps of the consumers and of the producers.
    fn new(b: Builder<'_>, tiles: Vec<TileType>, arrivals: [usize; 2], blocks: usize) -> Self {
        let allocate = |ty: TileType| (ty, b.value(Opcode::SharedAlloc.name(), &[], ty.in_shared(b.cx, Some(1))));
        let barriers = [arrivals[0] * blocks, arrivals[1]].map(|warps| {
            let arrivals = b.cx.int_attr(b.cx.ty("i64"), warps as i64);
            let barriers = b.op(Opcode::BarrierAlloc.name()).attr_text("count", "1 : i64").attr("arrivals", arrivals);
            barriers.value(b.cx.ty("!mosaic.barriers"))
        });
        let counters =
            [(); 2].map(|()| b.op("memref.alloca").operand_groups(&[&[], &[]]).value(b.cx.ty("memref<i32>")));
        let (tiles, constants) = (tiles.into_iter().map(allocate).collect(), RefCell::default());
        Self { tiles, barriers, counters, blocks, depth: 0, is_overlapped: false, constants }
    }

    pub fn bytes(&self) -> usize {
        self.tiles.iter().map(|(ty, _)| ty.bytes().next_multiple_of(128)).sum()
    }

    pub fn set_stages(&self, cx: &Cx, stages: usize) {
        self.tiles.iter().for_each(|(ty, all)| all.set_type(ty.in_shared(cx, Some(stages))));
        let count = cx.int_attr(cx.ty("i64"), stages as i64);
        self.barriers.iter().filter_map(|it| it.definer()).for_each(|op| op.set_attr("count", count));
        for &(op, [times, less]) in self.constants.borrow().iter() {
            op.set_attr("value", cx.int_attr(op.result(0).ty(), times * stages as i64 - less));
        }
    }

    fn constant(&self, b: Builder<'_>, times: i64, less: i64) -> Value {
        let value = b.op("arith.constant").attr_text("value", "1 : i32").value(b.cx.ty("i32"));
        self.constants.borrow_mut().extend(value.definer().map(|op| (op, [times, less])));
        value
    }

    /// Where this side is, as an `index`.
    pub fn count(&self, b: Builder<'_>, side: Side) -> Value {
        let count = b.value("memref.load", &[self.counters[side as usize]], b.cx.ty("i32"));
        b.value("arith.index_castui", &[count], b.cx.ty("index"))
    }

    /// The count of the stage before this one.
    pub fn previous(&self, b: Builder<'_>, count: Value) -> Value {
        b.value("arith.index_castui", &[b.binary("arith.addi", word(count), self.constant(b, 1, 1))], count.ty())
    }

    pub fn advance(&self, b: Builder<'_>, side: Side, count: Value) {
        let next = b.binary("arith.addi", word(count), self.constant(b, 0, -1));
        let wraps = b.test("eq", next, self.constant(b, 2, 0));
        let next = b.value("arith.select", &[wraps, self.constant(b, 0, 0), next], next.ty());
        b.op("memref.store").operands(&[next, self.counters[side as usize]]).build();
    }

    /// Waits until this side's next stage is its own, and gives its count.
    pub fn wait(&self, b: Builder<'_>, side: Side) -> Value {
        let count = self.count(b, side);
        self.wait_at(b, side, count);
        count
    }

    /// In their first lap the producers wait for the phase before the first, which passes at once.
    pub fn wait_at(&self, b: Builder<'_>, side: Side, count: Value) {
        let parity = b.test(if side == Side::Producer { "ult" } else { "uge" }, word(count), self.constant(b, 1, 0));
        b.op(Opcode::BarrierWait.name()).operands(&[self.barriers[side as usize], count, parity]).build();
    }

    pub fn hand_to(&self, b: Builder<'_>, side: Side, count: Value) {
        let arrive = b.op(Opcode::BarrierArrive.name()).operands(&[self.barriers[side as usize], count]);
        if side == Side::Producer && self.blocks > 1 { arrive.attr_text("cluster", "unit") } else { arrive }.build();
    }

    /// The stage of the tile with this position, in the batch with this number.
    pub fn stage(&self, b: Builder<'_>, batch: usize, at: usize, count: Value) -> Value {
        b.stage_for(batch, self.tiles[at].1, count, self.tiles[at].0)
    }
}

/// The `i32` that a count was made from.
fn word(count: Value) -> Value {
    count.definer().map_or(count, |cast| cast.operand(0))
}
