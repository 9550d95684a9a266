//! Moves data between threads, through scratch memory.
//!
//! A kernel has one scratch buffer, of which each warp owns an equal part. A scope uses the parts of its own warps, so
//! scopes that run side by side never meet.

use std::collections::HashMap;

use mosaic_layout::{Layout, Staging};

use super::Lowerer;
use super::mask::Mask;
use super::shared_access::corners;
use super::threads::apply_linear;
use super::tile::{Tile, bytes_of, pack, packed_type, unpack};
use crate::dialect::{Scope, TileType};
use crate::ir::{Builder, Op, Value};
use crate::tiles::tile_type;
use crate::{Diagnostic, Severity};

pub(super) struct Scratch {
    global: Op,
    base: Value,
    /// A constant that is set to `bytes_per_warp` once that is final.
    stride: Value,
    bytes_per_warp: usize,
}

/// If each thread holds in `from` all that it holds in `to`: the bits of its number that pick among its registers.
fn picking_bits(from: &Layout, to: &Layout) -> Option<Vec<usize>> {
    let differing = (0..from.threads().len()).filter(|&at| from.threads()[at] != to.threads()[at]);
    let is_pick = |at: usize| from.threads()[at].is_none() && !from.threads().contains(&to.threads()[at]);
    let bits: Vec<usize> = differing.collect();
    (from.group_step() == to.group_step() && bits.iter().all(|&at| is_pick(at))).then_some(bits)
}

impl<'c> Lowerer<'_, 'c> {
    /// Runs `work` on `bytes` of scratch memory that the scope has to itself.
    pub(super) fn with_scratch<T>(
        &mut self,
        b: Builder<'c>,
        scope: Scope,
        bytes: usize,
        work: impl FnOnce(&Self, Value) -> T,
    ) -> T {
        let warps = self.warps(scope);
        let mut scratch = self.scratch.take().unwrap_or_else(|| {
            let (global, base) = self.allocate(self.kernel.children()[0], 0, 128);
            self.buffers.pop();
            Scratch { global, base, stride: self.prologue.i32(0), bytes_per_warp: 0 }
        });
        scratch.bytes_per_warp = scratch.bytes_per_warp.max(bytes.div_ceil(warps).next_multiple_of(16));
        let first_warp = b.binary("llvm.sub", self.warp, self.warp_in(b, warps));
        let start = b.advance(scratch.base, b.binary("llvm.mul", first_warp, scratch.stride));
        self.scratch = Some(scratch);
        // A smaller scope's barriers have not told this one that its last use has ended.
        if self.has(|op| {
            op.results().into_iter().filter_map(|result| TileType::of(result.ty())).any(|tile| tile.scope < scope)
        }) {
            self.sync(b, scope);
        }
        work(self, start)
    }

    pub(super) fn finish_scratch(&mut self) {
        let Some(Scratch { global, stride, bytes_per_warp, .. }) = self.scratch else { return };
        let (cx, bytes) = (self.unit.cx, bytes_per_warp * self.launch.all_warps);
        global.set_attr("global_type", cx.type_attr(cx.ty(&format!("!llvm.array<{bytes} x i8>"))));
        stride.replace_uses_with(cx.before(stride.definer().unwrap_or(global)).i32(bytes_per_warp as i64));
        self.buffers.push((bytes, self.kernel));
    }

    /// Tells the user of a conversion that `user` has made necessary.
    pub(super) fn note_conversion(&self, user: Op, value: Value, from: &Layout, to: &Layout) {
        let ty = tile_type(value);
        if picking_bits(from, to).is_some() {
            return;
        }
        let plan = Staging::new(from, to, ty.element_bytes());
        let [stores, loads] = [from, to].map(|layout| layout.registers().len() >> plan.vector.len());
        let message = format!(
            "converts {ty} from `{from}` to `{to}` for `{}`: {stores} stores, {loads} loads and {} barriers in each thread, \
             through {} bytes of shared memory",
            user.name(),
            2 << plan.rounds.len(),
            plan.bytes
        );
        self.unit.trace.records().diagnostics.push(Diagnostic::new(Severity::Note, user.loc().position(), message));
    }

    pub(super) fn convert(&mut self, b: Builder<'c>, tile: &Tile, to: &Layout, scope: Scope) -> Tile {
        let converted = match picking_bits(&tile.layout, to) {
            Some(bits) => bits.into_iter().fold(tile.clone(), |tile, index| {
                let (picked, is_set) = (to.threads()[index], self.has_bit(b, index));
                let narrower = tile.layout.map(to.shape(), |at, bit| if at == index { picked } else { bit });
                Tile::build(&narrower, |at| {
                    b.select(is_set, tile.at(picked.map_or(at, |bit| bit.flip(at))), tile.at(at))
                })
            }),
            None => self.through_scratch(b, tile, to, scope),
        };
        let bits = tile.mask.map_bits(|bits| self.convert(b, bits, to, scope));
        converted.with_mask(Mask { spans: tile.mask.spans, bits })
    }

    /// The values of the elements' owners, in the layout `to`.
    pub(super) fn through_scratch(&mut self, b: Builder<'c>, tile: &Tile, to: &Layout, scope: Scope) -> Tile {
        let (plan, tiles) =
            (Staging::new(&tile.layout, to, bytes_of(tile.registers[0].ty())), std::slice::from_ref(tile));
        self.with_scratch(b, scope, plan.bytes, |this, scratch| this.stage(b, tiles, to, scope, &plan, scratch))
            .remove(0)
    }

    /// Converts tiles of one layout and type that have no mask. Small ones share their barriers.
    pub(super) fn convert_all(&mut self, b: Builder<'c>, tiles: &[Tile], to: &Layout, scope: Scope) -> Vec<Tile> {
        const SMALL_BYTES: usize = 512;
        let moving = tiles.first().filter(|first| picking_bits(&first.layout, to).is_none());
        match moving.map(|first| Staging::new(&first.layout, to, bytes_of(first.registers[0].ty()))) {
            Some(plan) if plan.bytes <= SMALL_BYTES => {
                let bytes = tiles.len() * plan.bytes.next_multiple_of(16);
                self.with_scratch(b, scope, bytes, |this, scratch| this.stage(b, tiles, to, scope, &plan, scratch))
            }
            _ => tiles.iter().map(|tile| self.convert(b, tile, to, scope)).collect(),
        }
    }

    fn stage(
        &self,
        b: Builder<'c>,
        tiles: &[Tile],
        to: &Layout,
        scope: Scope,
        plan: &Staging,
        scratch: Value,
    ) -> Vec<Tile> {
        let (from, register, count) = (&tiles[0].layout, tiles[0].registers[0].ty(), 1 << plan.vector.len());
        let bytes = count * bytes_of(register);
        // The thread's part of every address: a base for its group, and what its bits add by exclusive-or.
        let anchor = |layout: &Layout| {
            let images: Vec<usize> = layout.threads().iter().map(|bit| bit.map_or(0, |bit| plan.of_bit(bit))).collect();
            let step = layout
                .group_step()
                .map_or(0, |(axis, step)| plan.of_repeats([0, 1].map(|own| if own == axis { step } else { 0 })));
            let touched = images.iter().fold(0, |all, image| all | image);
            (b.advance(scratch, b.mul(self.group(b, layout), step)), apply_linear(b, self.thread, &images), touched)
        };
        let address = |b: Builder<'c>, (base, own, touched): (Value, Value, usize), index: usize, at: [usize; 2]| {
            let within = plan.of_core(at);
            b.offset(
                b.advance(base, b.binary("llvm.xor", own, b.i32((within & touched) as i64))),
                (within & !touched) + plan.of_repeats(at) + index * plan.bytes.next_multiple_of(16),
            )
        };
        let (writer, reader, mut loaded) = (anchor(from), anchor(to), vec![HashMap::new(); tiles.len()]);
        for round in corners([0, 0], &plan.rounds) {
            let starts = |layout: &Layout| {
                let in_round = |at: &[usize; 2]| plan.rounds.iter().all(|bit| bit.is_in(*at) == bit.is_in(round));
                layout
                    .registers()
                    .into_iter()
                    .filter(in_round)
                    .filter(|&at| !plan.vector.iter().any(|bit| bit.is_in(at)))
                    .collect::<Vec<_>>()
            };
            self.as_owner(b, from, |b| {
                for (index, tile) in tiles.iter().enumerate() {
                    for at in starts(from) {
                        let values: Vec<Value> = corners(at, &plan.vector).into_iter().map(|at| tile.at(at)).collect();
                        b.store_aligned(pack(b, &values), address(b, writer, index, at), bytes);
                    }
                }
            });
            self.sync(b, scope);
            for (index, loaded) in loaded.iter_mut().enumerate() {
                for at in starts(to) {
                    let packed = b.load_aligned(address(b, reader, index, at), packed_type(b.cx, bytes), bytes);
                    loaded.extend(corners(at, &plan.vector).into_iter().zip(unpack(b, packed, register, count)));
                }
            }
            self.sync(b, scope);
        }
        loaded.iter().map(|loaded| Tile::build(to, |at| loaded[&at])).collect()
    }

    /// The values of the thread whose number differs from this one's in the bit at `index`.
    pub(super) fn exchange(&mut self, b: Builder<'c>, values: &[Value], index: usize, scope: Scope) -> Vec<Value> {
        const AT_ONCE: usize = 8;
        let distance = b.i32(1 << index);
        if index < mosaic_layout::LANE_BITS {
            return values.iter().map(|&value| b.shuffle("bfly", value, distance, b.i32(-1), b.i32(31))).collect();
        }
        let (ty, warps) = (values[0].ty(), self.warps(scope));
        let (bytes, thread) = (bytes_of(ty), self.thread_in(b, warps));
        self.with_scratch(b, scope, values.len().min(AT_ONCE) * 32 * warps * bytes, |this, scratch| {
            let [own, other] =
                [thread, b.binary("llvm.xor", thread, distance)].map(|thread| b.advance(scratch, b.mul(thread, bytes)));
            let round = |values: &[Value]| {
                let slot = |base: Value, at: usize| b.offset(base, at * 32 * warps * bytes);
                values
                    .iter()
                    .enumerate()
                    .for_each(|(at, &value)| b.store_aligned(pack(b, &[value]), slot(own, at), bytes));
                this.sync(b, scope);
                let read = |at| unpack(b, b.load_aligned(slot(other, at), packed_type(b.cx, bytes), bytes), ty, 1)[0];
                let received: Vec<Value> = (0..values.len()).map(read).collect();
                this.sync(b, scope);
                received
            };
            values.chunks(AT_ONCE).flat_map(round).collect()
        })
    }
}
