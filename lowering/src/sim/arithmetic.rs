//! Where the host's arithmetic traps or differs, makes it do what the GPU does.

use crate::ir::{Cx, Op};

pub(super) fn rewrite(cx: &Cx, op: Op) {
    let at = cx.before(op);
    match op.name() {
        name @ ("llvm.sdiv" | "llvm.udiv" | "llvm.srem" | "llvm.urem") => {
            let (left, right, ty) = (op.operand(0), op.operand(1), op.result(0).ty());
            if ty.element().width() == Some(1) || right.constant().is_some_and(|divisor| divisor > 0) {
                return;
            }
            let zero = at.zero(ty);
            let all_ones = at.value("llvm.sext", &[at.compare("eq", zero, zero)], ty);
            let one = at.binary("llvm.sub", zero, all_ones);
            let by_zero = at.compare("eq", right, zero);
            let mut safe = at.select(by_zero, one, right);
            let mut dividend = left;
            if name.starts_with("llvm.s") {
                // The least number divided by -1 traps on the host, and its negation divided by 1 does not.
                let by_minus_one = at.compare("eq", right, all_ones);
                dividend = at.select(by_minus_one, at.binary("llvm.sub", zero, left), left);
                safe = at.select(by_minus_one, one, safe);
            }
            op.replace_with(&[at.select(by_zero, all_ones, at.binary(name, dividend, safe))]);
        }
        name @ ("llvm.fptosi" | "llvm.fptoui") => {
            op.replace_with(&[at.intrinsic(&format!("{name}.sat"), &op.operands(), op.result(0).ty())]);
        }
        // Either zero would do, and the GPU takes -0 for the lesser.
        name @ ("llvm.intr.minnum" | "llvm.intr.maxnum") => {
            let ordered = if name.ends_with("minnum") { "llvm.minimumnum" } else { "llvm.maximumnum" };
            op.replace_with(&[at.intrinsic(ordered, &op.operands(), op.result(0).ty())]);
        }
        _ => {}
    }
}
