//! Reductions of a `kind`. Each bit of the axis is a step: within a thread, by a shuffle, or through scratch memory.

use mosaic_layout::{Bit, COLUMN, LANE_BITS, Layout, ROW};

use super::Lowerer;
use super::mask::Mask;
use super::tile::Tile;
use crate::Result;
use crate::dialect::Scope;
use crate::ir::{Builder, Op, Type, Value};
use crate::tiles::masks::joining_op;
use crate::tiles::{int_attr, tile_type, with};

/// The value that changes nothing when `join` takes it.
pub(super) fn identity(b: Builder<'_>, join: &str, ty: Type) -> Value {
    let lowest = || -1i64 << (ty.width().unwrap_or(64) - 1);
    let float = |value: f64| b.op("arith.constant").attr("value", b.cx.float_attr(ty, value)).value(ty);
    match join.trim_start_matches("arith.") {
        "addf" => float(-0.0),
        "mulf" => float(1.0),
        "maxnumf" | "minnumf" => float(f64::NAN),
        "maximumf" => float(f64::NEG_INFINITY),
        "minimumf" => float(f64::INFINITY),
        "muli" => b.int_like(ty, 1),
        "maxsi" => b.int_like(ty, lowest()),
        "minsi" => b.int_like(ty, !lowest()),
        "minui" | "andi" => b.int_like(ty, -1),
        _ => b.int_like(ty, 0),
    }
}

/// Joins in pairs, which is more exact than a chain, and lets the instructions overlap.
fn join_all(b: Builder<'_>, join: &str, values: &[Value]) -> Value {
    match values {
        &[one] => one,
        _ => {
            let (left, right) = values.split_at(values.len() / 2);
            b.binary(join, join_all(b, join, left), join_all(b, join, right))
        }
    }
}

/// Joins what one thread holds along `axis`.
fn join_in_thread(b: Builder<'_>, tile: &Tile, axis: usize, join: &str) -> Vec<Value> {
    let own = tile.layout.offsets(axis);
    let line = |at| own.iter().map(|&offset| tile.at(with(at, axis, offset))).collect::<Vec<_>>();
    tile.layout.offsets(1 - axis).into_iter().map(|across| join_all(b, join, &line([across; 2]))).collect()
}

impl<'c> Lowerer<'_, 'c> {
    pub(super) fn reduce(&mut self, b: Builder<'c>, op: Op) -> Result<Tile> {
        let (tile, join, axis) = (self.operand(b, op, 0)?, joining_op(op), int_attr(op, "axis"));
        let (scope, counted) = (tile_type(op.operand(0)).scope, self.counted(b, op, &tile, axis));
        let whole = |b: Builder<'c>| join_in_thread(b, &tile, axis, &join);
        let masked = |b: Builder<'c>| join_in_thread(b, &self.neutralised(b, &tile, &counted, &join), axis, &join);
        let own = match (counted.spans[axis], &counted.bits) {
            (None, None) => whole(b),
            // Most tiles are not at an edge, and one test spares them a comparison for each element. Only the joined
            // values leave the branches: a masked copy of the tile would double its registers.
            (Some(span), None) => {
                let types = vec![tile.registers[0].ty(); tile.layout.offsets(1 - axis).len()];
                b.choose(span.bounds.covers(b, tile.layout.shape()[axis]), &types, whole, masked)
            }
            _ => masked(b),
        };
        // A line is present if any of its elements is.
        let mask = tile.mask.along([ROW, COLUMN].map(|own| own != axis && self.plan.masks.read(op.result(0))[own]));
        let bits = mask.map_bits(|bits| {
            let present = self.present(b, &Mask { bits: mask.bits.clone(), ..counted.clone() }, &bits.layout);
            let own = join_in_thread(b, &Tile::new(&bits.layout, present), axis, "arith.ori");
            self.join_threads(b, &bits.layout, own, axis, "arith.ori", scope)
        });
        Ok(self.join_threads(b, &tile.layout, own, axis, &join, scope).with_mask(Mask { spans: mask.spans, bits }))
    }

    /// The sum of each line along `axis`, for a tile of integers with no mask.
    pub(super) fn sum(&mut self, b: Builder<'c>, tile: &Tile, axis: usize, scope: Scope) -> Tile {
        self.join_threads(b, &tile.layout, join_in_thread(b, tile, axis, "arith.addi"), axis, "arith.addi", scope)
    }

    /// The elements of its operand that a reduction or a scan along `axis` counts.
    pub(super) fn counted(&self, b: Builder<'c>, op: Op, tile: &Tile, axis: usize) -> Mask {
        let axes = [ROW, COLUMN].map(|own| own == axis);
        let real = self.real_part(b, op.operand(0)).along(axes);
        if self.plan.masks.matters_to(op) { real.intersection(b, &tile.mask.along(axes)) } else { real }
    }

    /// The tile with the identity of `join` outside `mask`.
    pub(super) fn neutralised(&self, b: Builder<'c>, tile: &Tile, mask: &Mask, join: &str) -> Tile {
        if mask.is_empty() {
            return tile.clone();
        }
        let (neutral, present) = (identity(b, join, tile.registers[0].ty()), self.present(b, mask, &tile.layout));
        Tile::new(
            &tile.layout,
            present.into_iter().zip(&tile.registers).map(|(counts, &own)| b.select(counts, own, neutral)).collect(),
        )
    }

    /// Joins the threads' own results, `registers`, for a tile in `layout`.
    fn join_threads(
        &mut self,
        b: Builder<'c>,
        layout: &Layout,
        mut registers: Vec<Value>,
        axis: usize,
        join: &str,
        scope: Scope,
    ) -> Tile {
        let result = layout.resized(with(layout.shape(), axis, 1));
        let on_axis =
            (0..layout.threads().len()).filter(|&index| layout.threads()[index].is_some_and(|bit| bit.axis == axis));
        let (lanes, warps): (Vec<usize>, Vec<usize>) = on_axis.partition(|&index| index < LANE_BITS);
        for &index in &lanes {
            let others = self.exchange(b, &registers, index, scope);
            registers = registers.into_iter().zip(others).map(|(own, other)| b.binary(join, own, other)).collect();
        }
        let is_grouped = layout.group_step().is_some_and(|(own, _)| own == axis);
        let parts = if is_grouped { layout.groups() } else { 1 } << warps.len();
        if parts == 1 {
            return Tile::new(&result, registers);
        }

        // The warps' partial results make a small tile. Every warp gets all of it, spread over the lanes that are free.
        let shape = with(layout.shape(), axis, parts);
        let numbered_by = |bits: &[usize]| {
            layout.map(shape, |index, bit| match bits.iter().position(|&own| own == index) {
                Some(position) => Some(Bit { axis, step: 1 << position }),
                None => bit.filter(|bit| bit.axis != axis),
            })
        };
        let gathered = if is_grouped { numbered_by(&lanes).ungrouped() } else { numbered_by(&lanes) };
        let gathered = self.convert(b, &Tile::new(&numbered_by(&warps), registers), &gathered, scope);
        self.join_threads(b, &gathered.layout, join_in_thread(b, &gathered, axis, join), axis, join, scope)
    }
}
