//! Mends what upstream's conversions leave in the `llvm` dialect, on both sides.

use crate::Result;
use crate::ir::{Cx, Op, Value};
use crate::unit::Unit;

pub(crate) fn run(unit: &mut Unit<'_>, root: Op) -> Result<()> {
    let cx = unit.cx;
    for op in root.walk() {
        match op.name() {
            // `fmuladd` may round twice, and `vector.fma` promises once.
            "llvm.intr.fmuladd" => {
                op.replace_with(&[cx.before(op).value("llvm.intr.fma", &op.operands(), op.result(0).ty())])
            }
            "llvm.cmpxchg" => super::atomics::swap_bits(unit, op),
            "llvm.getelementptr" => allow_negative_strides(cx, op),
            _ => {}
        }
    }
    Ok(())
}

/// Upstream marks the address arithmetic of a memref access as never wrapping when read as unsigned, which a negative
/// stride does.
fn allow_negative_strides(cx: &Cx, address: Op) {
    const NO_UNSIGNED_WRAP: i64 = 4;
    let Some(flags) = address.attr("noWrapFlags").and_then(|flags| flags.int()) else { return };
    if flags & NO_UNSIGNED_WRAP != 0 {
        address.set_attr("noWrapFlags", cx.int_attr(cx.ty("i32"), flags & !NO_UNSIGNED_WRAP));
        address.operands().into_iter().skip(1).for_each(|index| allow_unsigned_wrap(cx, index));
    }
}

fn allow_unsigned_wrap(cx: &Cx, index: Value) {
    const SIGNED_AND_UNSIGNED: i64 = 3;
    const SIGNED: i64 = 1;
    let Some(op) = index.definer().filter(|op| matches!(op.name(), "llvm.add" | "llvm.mul")) else { return };
    if op.attr("overflowFlags").and_then(|flags| flags.int()) == Some(SIGNED_AND_UNSIGNED) {
        op.set_attr("overflowFlags", cx.int_attr(cx.ty("i32"), SIGNED));
        if op.name() == "llvm.add" {
            op.operands().into_iter().for_each(|term| allow_unsigned_wrap(cx, term));
        }
    }
}
