//! `mosaic.mma` on `f32` as it is, with fused multiply-adds. The tensor cores would keep only 10 bits of each fraction.

use std::collections::HashMap;

use mosaic_layout::{COLUMN, ROW, core};

use super::Lowerer;
use super::mma::{Left, Product, Stored};
use super::tile::{Tile, packed_type, unpack};
use crate::ir::{Builder, Type, Value};

/// In the layout of an A in registers, so many neighbouring lanes hold neighbouring columns.
const QUAD: usize = 4;

/// Reads a thread's elements of an operand, each at most once, and as many with one load as lie side by side.
struct Reader<'a> {
    operand: &'a Stored,
    anchor: Value,
    float: Type,
    /// How many neighbours in a row of the shared tile the thread needs.
    run: usize,
    known: HashMap<[usize; 2], Vec<Value>>,
}

impl Reader<'_> {
    fn at(&mut self, b: Builder<'_>, outer: usize, k: usize) -> Value {
        let (view, [row, column]) = (&self.operand.view, self.operand.position(outer, k));
        let (start, bytes) = ([row, column - column % self.run], self.run * view.swizzle.element);
        let run = self.known.entry(start).or_insert_with(|| {
            let packed = b.load_aligned(view.address(b, self.anchor, start), packed_type(b.cx, bytes), bytes);
            unpack(b, packed, self.float, self.run)
        });
        run[column % self.run]
    }
}

impl<'c> Lowerer<'_, 'c> {
    /// A loop goes along K, by as much as one load takes. Registers have no run-time index, so with A in them it goes over
    /// the lanes of a quad, and each round takes every fourth column.
    pub(super) fn exact_product(&self, b: Builder<'c>, product: &Product, accumulator: &Tile) -> Tile {
        let (layout, float) = (&accumulator.layout, product.elements[0]);
        let (along_k, rounds, depths) = match &product.a {
            Left::Registers(_) => (1, QUAD, Vec::from_iter((0..product.depth).step_by(QUAD))),
            Left::Shared(a) => {
                let run = a.view.longest_run().min(product.b.view.longest_run()).min(core(product.depth));
                (run, product.depth / run, Vec::from_iter(0..run))
            }
        };
        let origin = self.origin(b, layout);
        let sums = b.rolled(rounds, &accumulator.registers, |b, round, sums| {
            let reader = |operand, axis: usize| {
                let (&Stored { ref view, is_k_major }, first) = (operand, b.mul(round, along_k));
                let (start, run) = match is_k_major {
                    true => ([origin[axis], first], along_k),
                    false => ([first, origin[axis]], if axis == COLUMN { layout.run(view.longest_run()) } else { 1 }),
                };
                Reader { operand, anchor: view.anchor(b, start), float, run, known: HashMap::new() }
            };
            let mut left = HashMap::new();
            let places = layout.offsets(ROW).into_iter().flat_map(|row| depths.iter().map(move |&k| [row, k]));
            match &product.a {
                Left::Shared(a) => {
                    let mut own = reader(a, ROW);
                    left.extend(places.map(|[row, k]| ([row, k], own.at(b, row, k))));
                }
                Left::Registers(tile) => {
                    let lane = b.binary("llvm.or", b.binary("llvm.and", self.thread, b.i32(32 - QUAD as i64)), round);
                    left.extend(places.map(|at| (at, b.shuffle("idx", tile.at(at), lane, b.i32(-1), b.i32(31)))));
                }
            }
            // Column by column, so that few of B's elements are in registers at a time.
            let (mut right, mut sums) = (reader(&product.b, COLUMN), sums.to_vec());
            let mut order = Vec::from_iter(layout.registers().into_iter().enumerate());
            order.sort_by_key(|(_, at)| at[COLUMN]);
            for (index, [row, column]) in order {
                for &k in &depths {
                    let factors = [left[&[row, k]], right.at(b, column, k), sums[index]];
                    sums[index] = b.value("llvm.intr.fma", &factors, float);
                }
            }
            sums
        });
        Tile::new(layout, sums)
    }
}
