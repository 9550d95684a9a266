//! A product in `ldmatrix` and `mma.sync`, which each warp runs on its own rows.

use std::collections::HashMap;

use mosaic_layout::{COLUMN, LANE_BITS, Layout, ROW};

use super::Lowerer;
use super::elementwise::from_fp8;
use super::mma::{Left, Product, Stored};
use super::tile::{Tile, pack, unpack};
use crate::ir::{Builder, Value};

impl<'c> Lowerer<'_, 'c> {
    /// One step along K of a shared operand, in a layout of M or N rows.
    pub(super) fn load_step(&self, b: Builder<'c>, operand: &Stored, layout: &Layout, k: usize) -> Tile {
        match operand.is_k_major {
            true => self.load_shared(b, &operand.view, layout, [0, k]),
            false => self.load_shared(b, &operand.view, &layout.transposed(), [k, 0]).transposed(),
        }
    }

    pub(super) fn mma_sync(&self, b: Builder<'c>, product: &Product, accumulator: &Tile) -> Tile {
        let (layout, step) = (&accumulator.layout, product.step);
        let [a_layout, b_layout] =
            [ROW, COLUMN].map(|axis| Layout::mma([layout.shape()[axis], step], layout.warps(), step / 8));
        let b_layout = b_layout.map(b_layout.shape(), |index, bit| bit.filter(|_| index < LANE_BITS)).ungrouped();
        let mut sums: HashMap<[usize; 2], Value> =
            layout.registers().into_iter().zip(accumulator.registers.iter().copied()).collect();
        // The first two lanes of each four give the scales of two rows of A, and the first also those of a column of B.
        let scaled = product.scales.as_ref().map(|scales| {
            let row = b.binary("llvm.add", self.origin(b, layout)[ROW], b.mul(b.rem(self.thread, 2), 8));
            (scales, row, b.div(b.rem(self.thread, 32), 4))
        });
        for k in (0..product.depth).step_by(step) {
            let (left, left_k) = match &product.a {
                Left::Registers(tile) => (tile.clone(), k),
                Left::Shared(a) => (self.load_step(b, a, &a_layout, k), 0),
            };
            let right = self.load_step(b, &product.b, &b_layout, k);
            for [row, column] in layout.registers().into_iter().filter(|at| at[ROW] % 16 == 0 && at[COLUMN] % 8 == 0) {
                let cells = [[row, column], [row, column + 1], [row + 8, column], [row + 8, column + 1]];
                let words =
                    [product.fragment(b, &left, &[row, row + 8], left_k), product.fragment(b, &right, &[column], 0)];
                let before = cells.map(|at| sums[&at]);
                let after = match scaled {
                    Some((scales, of_a, of_b)) => {
                        scales.multiply(b, product, words, ([b.add(of_a, row), b.add(of_b, column)], k), &before)
                    }
                    None => multiply(b, product, words, before.to_vec()),
                };
                sums.extend(cells.into_iter().zip(after));
            }
        }
        Tile::build(layout, |at| sums[&at])
    }
}

/// Adds the product of one fragment of A and one of B to four sums.
fn multiply(b: Builder<'_>, product: &Product, words: [Vec<Value>; 2], sums: Vec<Value>) -> Vec<Value> {
    if product.elements[0].float_width() != Some(8) {
        return b.mma_sync(product.ptx_type(0), product.step, words, &sums);
    }
    // NVVM has no `mma.sync` for fp8. f16 holds every fp8 value, and the order along K is free if A and B agree on it.
    (0..2).fold(sums, |sums, half| {
        let widened = |side: usize, word: Value| {
            let bytes = unpack(b, word, b.cx.ty("i8"), 4);
            pack(b, &from_fp8(b, &bytes[2 * half..2 * half + 2], product.elements[side], b.cx.ty("f16")))
        };
        b.mma_sync("f16", 16, [0, 1].map(|side| words[side].iter().map(|&word| widened(side, word)).collect()), &sums)
    })
}
