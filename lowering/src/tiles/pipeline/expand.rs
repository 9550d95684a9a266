//! Rewrites the dots that need more than one run of instructions, or that suit the warps better when transposed.

use mosaic_dialect::{Feature, Opcode};

use super::dots;
use crate::dialect::TileType;
use crate::ir::{Attr, Builder, Op, Value};
use crate::tiles::{Launch, is_zero, tile_type};
use crate::unit::Unit;

/// The bits of an `f32` that the tensor cores read.
const TF32_BITS: i64 = -1 << 13;
/// `arith.cmpf`'s predicate that holds for a NaN.
const UNORDERED: &str = "14 : i64";

pub(super) fn run(unit: &Unit<'_>, kernel: Op, launch: &Launch) {
    for op in dots(kernel) {
        let (b, [left, right, sums]) = (unit.cx.before(op), [0, 1, 2].map(|at| op.operand(at)));
        let (ty, precision) = (tile_type(sums), op.attr("precision").and_then(Attr::string));
        let ([rows, columns], share) = (ty.shape, 16 * ty.scope.warps(launch.warps));
        // Each warp takes 16 rows.
        let is_swapped = rows % 16 != 0 || rows % share != 0 && columns % share == 0;
        let dot = |left: Value, right: Value, sums: Value| {
            let operands =
                if is_swapped { [right, left, sums].map(|tile| b.transpose(tile)) } else { [left, right, sums] };
            let new = b.op(Opcode::Dot.name()).operands(&operands).value(operands[2].ty());
            new.definer()
                .zip(precision.as_ref())
                .into_iter()
                .for_each(|(op, _)| op.set_attr("precision", b.cx.string_attr("tf32")));
            if is_swapped { b.transpose(new) } else { new }
        };
        let result = if precision.as_deref() == Some("tf32x3") {
            let zeros = b.full(ty, 0);
            let small = dot(remainder(b, left), right, dot(left, remainder(b, right), zeros));
            // An infinity leaves a NaN there, and the last pass has all that it means.
            let is_lost = b.op("arith.cmpf").operands(&[small, small]).attr_text("predicate", UNORDERED);
            let is_lost = is_lost.value(TileType { element: b.cx.ty("i1"), ..ty }.in_registers(b.cx));
            let small = b.value("arith.select", &[is_lost, zeros, small], sums.ty());
            b.binary("arith.addf", sums, dot(left, right, small))
        } else if tile_type(left).element.float_width() == Some(8) && unit.has(Feature::Wgmma) && !is_zero(sums) {
            // `wgmma` adds up 8-bit floats with only about 14 bits.
            b.binary("arith.addf", sums, dot(left, right, b.full(ty, 0)))
        } else if is_swapped {
            dot(left, right, sums)
        } else {
            continue;
        };
        op.replace_with(&[result]);
    }
}

/// What the tensor cores drop of each element. That of an infinity is a NaN.
fn remainder(b: Builder<'_>, tile: Value) -> Value {
    let words = TileType { element: b.cx.ty("i32"), ..tile_type(tile) };
    let kept =
        b.binary("arith.andi", b.value("arith.bitcast", &[tile], words.in_registers(b.cx)), b.full(words, TF32_BITS));
    b.binary("arith.subf", tile, b.value("arith.bitcast", &[kept], tile.ty()))
}
