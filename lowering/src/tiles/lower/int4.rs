//! `mosaic.unpack_int4`: 4-bit integers become 16-bit floats, two at a time and with no conversion instruction.
//!
//! A nibble is put in the low bits of a float whose last place is worth 1, and that float's own value is taken away.

use mosaic_dialect::Opcode;
use mosaic_layout::{COLUMN, Layout, ROW};

use super::tile::{Tile, unpack};
use crate::ir::{Builder, Op};

/// `words` and `layout` are those of a first operand of `mma`, so each thread has the word of each of its elements.
pub(super) fn unpack_words(b: Builder<'_>, words: &Tile, layout: &Layout, op: Op) -> Tile {
    let (element, stays_raised) = (op.result(0).ty().element(), op.has_attr("raised"));
    let (pair, twice) = (b.cx.vector_type(element, 2), |half: i64| b.i32(half * 0x1_0001));
    // 128 as a bf16, and 1024 as an f16.
    let base = if element == b.cx.ty("bf16") { 0x4300 } else { 0x6400 };
    let offset = b.bitcast(twice(base + 8), pair);
    let two = |at: [usize; 2]| {
        let word = words.at([at[ROW], at[COLUMN] / 32 * 4]);
        let shifted = b.binary("llvm.lshr", word, b.i32((at[COLUMN] % 32 / 2) as i64));
        let raised = b.value(Opcode::AndOr.name(), &[shifted, twice(0xf), twice(base)], word.ty());
        let raised = b.bitcast(raised, pair);
        unpack(b, if stays_raised { raised } else { b.binary("llvm.fsub", raised, offset) }, element, 2)
    };
    Tile::new(layout, layout.registers().into_iter().step_by(2).flat_map(two).collect())
}
