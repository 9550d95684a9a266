//! Reductions and scans. Each bit of the axis is a step: within a thread, by a shuffle, or through scratch memory.

use std::collections::HashMap;

use mosaic_layout::{Bit, COLUMN, LANE_BITS, Layout, ROW, core};

use super::Lowerer;
use super::tile::{Bounds, Extent, Mask, Tile};
use crate::Result;
use crate::dialect::Scope;
use crate::ir::{Attr, Builder, Op, Type, Value};
use crate::tiles::{int_attr, tile_type};

/// The `arith` op that joins two elements.
fn joining_op(op: Op) -> String {
    let kind = op.attr("kind").and_then(Attr::string).unwrap_or_default();
    match kind.as_str() {
        "add" | "mul" if tile_type(op.operand(0)).element.float_width().is_some() => format!("arith.{kind}f"),
        "add" | "mul" | "and" | "or" | "xor" => format!("arith.{kind}i"),
        _ => format!("arith.{kind}"),
    }
}

/// The value that changes nothing when `join` takes it.
fn identity(b: Builder<'_>, join: &str, ty: Type) -> Value {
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

fn with(mut at: [usize; 2], axis: usize, value: usize) -> [usize; 2] {
    at[axis] = value;
    at
}

impl<'c> Lowerer<'_, 'c> {
    pub(super) fn reduce(&mut self, b: Builder<'c>, op: Op) -> Result<Tile> {
        let (tile, join, axis) = (self.operand(b, op, 0)?, joining_op(op), int_attr(op, "axis"));
        let mask = match &tile.mask {
            Mask::Loaded(loads) => {
                let whole = Extent { start: b.int("i64", 0), size: b.int("i64", 1) };
                Mask::Loaded(
                    loads
                        .iter()
                        .map(|load| [ROW, COLUMN].map(|own| if own == axis { whole } else { load[own] }))
                        .collect(),
                )
            }
            other => other.clone(),
        };
        let own = self.join_unmasked(b, &tile, axis, &join);
        Ok(self.join_threads(b, &tile.layout, own, axis, &join, tile_type(op.operand(0)).scope).with_mask(mask))
    }

    /// [`join_in_thread`], without the positions that are masked.
    fn join_unmasked(&self, b: Builder<'c>, tile: &Tile, axis: usize, join: &str) -> Vec<Value> {
        let Mask::Loaded(loads) = &tile.mask else { return join_in_thread(b, tile, axis, join) };
        let origin = b.resize(self.origin(b, &tile.layout)[axis], b.cx.ty("i64"), "llvm.zext");
        let masked = |b: Builder<'c>| {
            let own = |extent: Extent| Extent { start: b.binary("llvm.add", extent.start, origin), ..extent }.bounds(b);
            let bounds: Vec<Bounds> = loads.iter().map(|load| own(load[axis])).collect();
            let (neutral, mut tests) = (identity(b, join, tile.registers[0].ty()), HashMap::new());
            let register = |at: [usize; 2]| {
                let counts = *tests.entry(at[axis]).or_insert_with(|| {
                    let found = bounds.iter().map(|bounds| bounds.contains(b, at[axis]));
                    found.fold(b.int("i1", 0), |any, found| b.binary("llvm.or", any, found))
                });
                b.select(counts, tile.at(at), neutral)
            };
            join_in_thread(b, &Tile::build(&tile.layout, register), axis, join)
        };
        // Most tiles are not at an edge, and one test spares them a comparison for each element.
        let Extent { start, size } = loads[0][axis];
        let fits = b.compare("sle", b.add(start, tile.layout.shape()[axis]), size);
        let is_whole = b.binary("llvm.and", b.compare("sge", start, b.int("i64", 0)), fits);
        // Only the joined values leave the branches. A masked copy of the tile would double its registers.
        let types = vec![tile.registers[0].ty(); tile.layout.offsets(1 - axis).len()];
        b.choose(is_whole, &types, |b| join_in_thread(b, tile, axis, join), masked)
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

    /// After the step for a bit, each element has the running result and the total of the aligned span twice that wide.
    pub(super) fn scan(&mut self, b: Builder<'c>, op: Op) -> Result<Tile> {
        let (tile, join, scope) = (self.operand(b, op, 0)?, joining_op(op), tile_type(op.operand(0)).scope);
        let (layout, span) = (tile.layout.clone(), core(tile.layout.shape()[COLUMN]));
        let start_of = |at: [usize; 2], width: usize| with(at, COLUMN, at[COLUMN] / width * width);
        let mut totals: HashMap<[usize; 2], Value> =
            layout.registers().into_iter().zip(tile.registers.iter().copied()).collect();
        let mut running = tile.clone();
        for bit in Bit::range(COLUMN, 1, span) {
            let starts: Vec<[usize; 2]> =
                layout.registers().into_iter().filter(|at| at[COLUMN] % (2 * bit.step) == 0).collect();
            let lows: Vec<Value> = starts.iter().map(|at| totals[at]).collect();
            let index = layout.threads().iter().position(|&own| own == Some(bit));
            let others = match index {
                Some(index) => self.exchange(b, &lows, index, scope),
                None => starts.iter().map(|&at| totals[&bit.flip(at)]).collect(),
            };
            let before: HashMap<_, _> =
                starts.iter().copied().zip(if index.is_some() { &others } else { &lows }.iter().copied()).collect();
            let is_upper = index.map(|index| self.has_bit(b, index));
            running = Tile::build(&layout, |at| {
                let (own, carried) =
                    (running.at(at), || b.binary(&join, before[&start_of(at, 2 * bit.step)], running.at(at)));
                is_upper.map_or_else(
                    || if bit.is_in(at) { carried() } else { own },
                    |is_upper| b.select(is_upper, carried(), own),
                )
            });
            totals = starts
                .into_iter()
                .zip(lows.into_iter().zip(others).map(|(low, other)| b.binary(&join, low, other)))
                .collect();
        }
        // The repeats of a size that is no power of two follow each other in a thread's registers.
        for at in layout.registers().into_iter().filter(|at| at[COLUMN] % span == 0 && at[COLUMN] > 0) {
            totals.insert(at, b.binary(&join, totals[&with(at, COLUMN, at[COLUMN] - span)], totals[&at]));
        }
        let carried = |at: [usize; 2]| match at[COLUMN].checked_sub(span) {
            Some(column) => b.binary(&join, totals[&start_of(with(at, COLUMN, column), span)], running.at(at)),
            None => running.at(at),
        };
        Ok(Tile::build(&layout, carried).with_mask(tile.mask))
    }
}
