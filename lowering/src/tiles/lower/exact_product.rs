//! `mosaic.mma` on `f32` as it is, with fused multiply-adds. The tensor cores would keep only 10 bits of each fraction.

use std::collections::HashMap;

use mosaic_layout::{COLUMN, ROW};

use super::Lowerer;
use super::mma::{Left, Product, Stored};
use super::tile::Tile;
use crate::ir::{Builder, Value};

/// In the layout of an A in registers, so many neighbouring lanes hold neighbouring columns.
const QUAD: usize = 4;

impl<'c> Lowerer<'_, 'c> {
    /// A loop goes along K. Registers have no run-time index, so with A in them it goes over the lanes of a quad, and each
    /// round takes every fourth column.
    pub(super) fn exact_product(&self, b: Builder<'c>, product: &Product, accumulator: &Tile) -> Tile {
        let (layout, float) = (&accumulator.layout, product.elements[0]);
        let rounds = if matches!(product.a, Left::Registers(_)) { QUAD } else { product.depth };
        let origin = self.origin(b, layout);
        let sums = b.rolled(rounds, &accumulator.registers, |b, round, sums| {
            let read = |operand: &Stored, axis: usize, k: usize| -> HashMap<usize, Value> {
                let start = if operand.is_k_major { [origin[axis], round] } else { [round, origin[axis]] };
                let anchor = operand.view.anchor(b, start);
                let load = |at: usize| {
                    b.load_aligned(
                        operand.view.address(b, anchor, operand.position(at, k)),
                        float,
                        operand.view.swizzle.element,
                    )
                };
                layout.offsets(axis).into_iter().map(|at| (at, load(at))).collect()
            };
            (0..product.depth).step_by(rounds).fold(sums.to_vec(), |sums, k| {
                let left = match &product.a {
                    Left::Shared(a) => read(a, ROW, k),
                    Left::Registers(tile) => {
                        let lane =
                            b.binary("llvm.or", b.binary("llvm.and", self.thread, b.i32(32 - QUAD as i64)), round);
                        let fetch = |row: usize| b.shuffle("idx", tile.at([row, k]), lane, b.i32(-1), b.i32(31));
                        layout.offsets(ROW).into_iter().map(|row| (row, fetch(row))).collect()
                    }
                };
                let right = read(&product.b, COLUMN, k);
                let add = |([row, column], sum): ([usize; 2], Value)| {
                    b.value("llvm.intr.fma", &[left[&row], right[&column], sum], float)
                };
                layout.registers().into_iter().zip(sums).map(add).collect()
            })
        });
        Tile::new(layout, sums)
    }
}
