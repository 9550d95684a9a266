//! Rewrites ops that upstream's conversions would get wrong for us, on both sides.

use crate::ir::Op;
use crate::unit::Unit;
use crate::{Result, dialect};

pub(crate) fn run(unit: &mut Unit<'_>, root: Op) -> Result<()> {
    let cx = unit.cx;
    for op in root.walk() {
        match op.name() {
            // Upstream aborts the host, or traps the kernel and with it the context.
            "cf.assert" => {
                let message = op.attr("msg").and_then(|message| message.string()).unwrap_or_default();
                let message = cx.string_attr(&format!("assertion failed: {message}"));
                cx.before(op).op(dialect::ASSERT).operands(&op.operands()).attr("message", message).build();
                op.erase();
            }
            // The wrappers have no use here, and they would rename the runner library's functions.
            "func.func" => op.remove_attr("llvm.emit_c_interface"),
            _ => {}
        }
    }
    Ok(())
}
