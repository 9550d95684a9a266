//! Mends what upstream's conversions leave in the `llvm` dialect, on both sides.

use crate::Result;
use crate::device::math::per_lane;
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
            // NVPTX has no code for these, and x86 none for some types.
            name @ ("llvm.intr.lround" | "llvm.intr.llround" | "llvm.intr.lrint" | "llvm.intr.llrint") => {
                let (b, rounding) =
                    (cx.before(op), if name.ends_with("round") { "llvm.intr.round" } else { "llvm.intr.roundeven" });
                let rounded = b.value(rounding, &op.operands(), op.operand(0).ty());
                op.replace_with(&[b.value("llvm.fptosi", &[rounded], op.result(0).ty())]);
            }
            // A back end crashes on a vector with one exponent.
            "llvm.intr.ldexp" if op.result(0).ty().is_vector() => {
                let (b, element) = (cx.before(op), op.result(0).ty().element());
                op.replace_with(&[per_lane(b, op, &mut |args| b.value("llvm.intr.ldexp", args, element))]);
            }
            // These take a pointer in no other address space than the generic one.
            name @ ("llvm.intr.masked.expandload" | "llvm.intr.masked.compressstore") => {
                let at = usize::from(name.ends_with("store"));
                if op.operand(at).ty().address_space() != Some(0) {
                    op.set_operand(
                        at,
                        cx.before(op).value("llvm.addrspacecast", &[op.operand(at)], cx.ty("!llvm.ptr")),
                    );
                }
            }
            "llvm.cmpxchg" => super::atomics::swap_bits(unit, op),
            _ => {}
        }
    }
    super::attributes::drop_untrue(cx, root);
    super::intrinsics::use_one_form(cx, root);
    Ok(())
}
