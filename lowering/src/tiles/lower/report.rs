//! Assertions and printing for each element of a tile.

use mosaic_abi::fault::MAX_VALUES;
use mosaic_layout::{COLUMN, ROW};

use super::Lowerer;
use crate::Result;
use crate::dialect::ASSERT;
use crate::ir::{Attr, Builder, Op, Value};

impl<'c> Lowerer<'_, 'c> {
    /// Each thread reports the first of its elements that fails, with its position if the message has room.
    pub(super) fn assert_all(&mut self, b: Builder<'c>, op: Op) -> Result<()> {
        let (tiles, mask) = self.all_operands(b, op)?;
        let (present, origin) =
            (self.counted_in(b, op.operand(0), &tiles[0].clone().with_mask(mask)), self.origin(b, &tiles[0].layout));
        let (mut message, mut count) = (op.attr("message").and_then(Attr::string).unwrap_or_default(), tiles.len() - 1);
        if count + 2 <= MAX_VALUES {
            (message, count) = (message + " (in row {}, column {} of the tile)", count + 2);
        }
        let (mut holds, mut values) = (b.int("i1", 1), vec![b.int("i64", 0); count]);
        for (at, is_present) in tiles[0].layout.registers().into_iter().zip(present).rev() {
            let fails = b.compare("ugt", is_present, tiles[0].at(at));
            let position = [ROW, COLUMN].map(|axis| b.to_word(b.add(origin[axis], at[axis])));
            let own = tiles[1..].iter().map(|tile| tile.at(at)).chain(position);
            holds = b.select(fails, b.int("i1", 0), holds);
            values = values.into_iter().zip(own).map(|(later, own)| b.select(fails, own, later)).collect();
        }
        b.op(ASSERT).operands(&[holds]).operands(&values).attr("message", b.cx.string_attr(&message)).build();
        Ok(())
    }

    pub(super) fn print(&mut self, b: Builder<'c>, op: Op) -> Result<()> {
        let (tiles, mask) = self.all_operands(b, op)?;
        let (present, origin) =
            (self.counted_in(b, op.operand(0), &tiles[0].clone().with_mask(mask)), self.origin(b, &tiles[0].layout));
        let format =
            b.cx.string_attr(&format!("[%d, %d] {}", op.attr("format").and_then(Attr::string).unwrap_or_default()));
        self.as_owner(b, &tiles[0].layout, |b| {
            for (at, is_present) in tiles[0].layout.registers().into_iter().zip(present) {
                let position = [ROW, COLUMN].map(|axis| b.add(origin[axis], at[axis]));
                let values: Vec<Value> = position.into_iter().chain(tiles.iter().map(|tile| tile.at(at))).collect();
                b.when(is_present, |b| _ = b.op("gpu.printf").operands(&values).attr("format", format).build());
            }
        });
        Ok(())
    }
}
