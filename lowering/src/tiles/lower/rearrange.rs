//! Ops that put a tile's elements at other positions, or count them there.

use mosaic_layout::{COLUMN, Layout, ROW};

use super::Lowerer;
use super::elements::Fit;
use super::mask::{Mask, pairwise};
use super::tile::{Tile, bytes_of, pack, packed_type, unpack};
use crate::Result;
use crate::dialect::Scope;
use crate::ir::{Builder, Op, Value};
use crate::passes::atomics::update;
use crate::tiles::infer::concatenable;
use crate::tiles::{axis_of, tile_type, with};

impl<'c> Lowerer<'_, 'c> {
    /// The place of each register's element, if the tile lies row by row.
    fn numbers(&self, b: Builder<'c>, layout: &Layout) -> Vec<Value> {
        let ([row, column], width) = (self.origin(b, layout), layout.shape()[COLUMN]);
        let first = b.binary("llvm.add", b.mul(row, width), column);
        layout.registers().into_iter().map(|at| b.add(first, at[ROW] * width + at[COLUMN])).collect()
    }

    /// The elements of `tile` that have these [numbers](Self::numbers), through scratch memory.
    fn fetch(&mut self, b: Builder<'c>, tile: &Tile, numbers: &[Value], scope: Scope) -> Vec<Value> {
        let (ty, [rows, columns]) = (tile.registers[0].ty(), tile.layout.shape());
        let (bytes, run) = (bytes_of(ty), tile.layout.run(16 / bytes_of(ty)));
        self.with_scratch(b, scope, rows * columns * bytes, |this, scratch| {
            let address = |b: Builder<'c>, number: Value| b.advance(scratch, b.mul(number, bytes));
            this.as_owner(b, &tile.layout, |b| {
                for (numbers, values) in this.numbers(b, &tile.layout).chunks(run).zip(tile.registers.chunks(run)) {
                    b.store_aligned(pack(b, values), address(b, numbers[0]), run * bytes);
                }
            });
            this.sync(b, scope);
            let read = |&number: &Value| {
                unpack(b, b.load_aligned(address(b, number), packed_type(b.cx, bytes), bytes), ty, 1)[0]
            };
            let values = numbers.iter().map(read).collect();
            this.sync(b, scope);
            values
        })
    }

    /// What `change` makes of the tiles, with the mask that it makes of theirs.
    fn rearranged(&mut self, b: Builder<'c>, tiles: &[Tile], change: impl Fn(&mut Self, &[Tile]) -> Tile) -> Tile {
        let result = change(self, tiles);
        if tiles.iter().all(|tile| tile.mask.is_empty()) {
            return result;
        }
        let masks: Vec<Tile> =
            tiles.iter().map(|tile| Tile::new(&tile.layout, self.present(b, &tile.mask, &tile.layout))).collect();
        let bits = change(self, &masks);
        result.with_mask(Mask::with_bits([None; 2], &bits.layout, bits.registers))
    }

    pub(super) fn reshape(&mut self, b: Builder<'c>, op: Op, layout: &Layout) -> Result<Tile> {
        let (tile, scope) = (self.operand(b, op, 0)?, tile_type(op.result(0)).scope);
        Ok(self.rearranged(b, &[tile], |this, tiles| match tiles[0].layout.reshaped(layout.shape()) {
            Some(same) => Tile::new(&same, tiles[0].registers.clone()),
            None => Tile::new(layout, this.fetch(b, &tiles[0], &this.numbers(b, layout), scope)),
        }))
    }

    pub(super) fn concat(&mut self, b: Builder<'c>, op: Op, layout: &Layout) -> Result<Tile> {
        let (tiles, axis, layout) =
            ([self.operand(b, op, 0)?, self.operand(b, op, 1)?], axis_of(op), concatenable(op, layout));
        Ok(self.rearranged(b, &tiles, |_, tiles| {
            Tile::build(&layout, |at| match at[axis].checked_sub(tiles[0].layout.shape()[axis]) {
                Some(rest) => tiles[1].at(with(at, axis, rest)),
                None => tiles[0].at(at),
            })
        }))
    }

    /// Checks the indices that are operand `at` of `op` against `size`. It gives each as an `i32`, or zero if that is not to be
    /// used, and whether it is.
    fn checked_indices(&mut self, b: Builder<'c>, op: Op, at: usize, size: usize, message: &str) -> Result<[Tile; 2]> {
        let (indices, mut fit) = (self.operand(b, op, at)?, Fit::new(b, b.int("i64", size as i64)));
        let admit = |(&index, is_present): (&Value, Value)| {
            let (index, is_used) = fit.admit(b, index, is_present);
            (b.select(is_used, b.resize(index, b.cx.ty("i32"), "llvm.zext"), b.i32(0)), is_used)
        };
        let (safe, are_used) =
            indices.registers.iter().zip(self.counted_in(b, op.operand(at), &indices)).map(admit).unzip();
        fit.check(self, b, message);
        Ok([safe, are_used].map(|registers| Tile::new(&indices.layout, registers)))
    }

    pub(super) fn take(&mut self, b: Builder<'c>, op: Op) -> Result<Tile> {
        let (tile, axis, scope) = (self.operand(b, op, 0)?, axis_of(op), tile_type(op.result(0)).scope);
        let message = format!("index {{}} is outside axis {axis} of a tile, whose size is {{}}");
        let [indices, are_used] = self.checked_indices(b, op, 1, self.real_shape(op.operand(0))[axis], &message)?;
        let (layout, origin) = (&indices.layout, self.origin(b, &indices.layout));
        let numbers = Tile::build(layout, |at| {
            let [row, column] =
                [ROW, COLUMN].map(|own| if own == axis { indices.at(at) } else { b.add(origin[own], at[own]) });
            b.binary("llvm.add", b.mul(row, tile.layout.shape()[COLUMN]), column)
        });
        let taken = self.rearranged(b, &[tile], |this, tiles| {
            Tile::new(layout, this.fetch(b, &tiles[0], &numbers.registers, scope))
        });
        let bits = pairwise(b, "llvm.and", &self.present(b, &taken.mask, layout), &are_used.registers);
        let cleared = Tile::build(layout, |at| b.select(are_used.at(at), taken.at(at), b.zero(taken.at(at).ty())));
        let has_mask = !taken.mask.is_empty() || !self.operand(b, op, 1)?.mask.is_empty();
        Ok(if has_mask { cleared.with_mask(Mask::with_bits([None; 2], layout, bits)) } else { cleared })
    }

    pub(super) fn histogram(&mut self, b: Builder<'c>, op: Op, layout: &Layout) -> Result<Tile> {
        let (scope, bins) = (tile_type(op.result(0)).scope, self.real_shape(op.result(0))[COLUMN]);
        let [values, are_used] = self.checked_indices(b, op, 0, bins, "{} is outside a histogram of {} bins")?;
        Ok(self.with_scratch(b, scope, 4 * layout.shape()[COLUMN], |this, scratch| {
            let (counter, own) =
                (|b: Builder<'c>, bin: Value| b.advance(scratch, b.mul(bin, 4)), this.numbers(b, layout));
            this.as_owner(b, layout, |b| own.iter().for_each(|&bin| b.store_aligned(b.i32(0), counter(b, bin), 4)));
            this.sync(b, scope);
            this.as_owner(b, &values.layout, |b| {
                for (&bin, &is_used) in values.registers.iter().zip(&are_used.registers) {
                    b.when(is_used, |b| _ = update(b, "add", counter(b, bin), b.i32(1)));
                }
            });
            this.sync(b, scope);
            let counts = own.iter().map(|&bin| b.load_aligned(counter(b, bin), b.cx.ty("i32"), 4)).collect();
            this.sync(b, scope);
            Tile::new(layout, counts)
        }))
    }
}
