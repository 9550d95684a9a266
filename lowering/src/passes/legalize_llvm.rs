//! Mends what upstream's conversions leave in the `llvm` dialect, on both sides.

use crate::Result;
use crate::ir::Op;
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
            _ => {}
        }
    }
    Ok(())
}
