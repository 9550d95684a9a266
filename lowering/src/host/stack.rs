//! Asks the runtime for room wherever host code can take any amount of stack.

use std::collections::HashSet;

use mosaic_abi::rt::Function;

use super::emitter::Emitter;
use crate::ir::{Attr, Op};

/// An allocation of up to so many numbers in a function's first block is part of its frame.
const SMALL: i64 = 256;

/// `earlier` has the functions that stand before the one that holds `op`.
pub(super) fn check(emitter: &mut Emitter<'_, '_>, op: Op, earlier: &HashSet<String>) {
    let b = emitter.cx.before(op);
    match (op.name(), op.attr("elem_type").and_then(Attr::ty)) {
        // Every cycle of calls has one that does not go to an earlier function.
        ("llvm.call", _) if op.callee().is_none_or(|callee| !earlier.contains(&callee)) => {
            emitter.call(op, Function::CheckStack, &[b.int("i64", 0); 2]);
        }
        ("llvm.alloca", Some(element)) => {
            let is_small =
                element.width().is_some() && op.operand(0).constant().is_some_and(|n| (0..=SMALL).contains(&n));
            if !is_small || op.parent().and_then(Op::body) != Some(op.block()) {
                let pointer = b.cx.ty("!llvm.ptr");
                let second = b.op("llvm.getelementptr").operands(&[b.zero(pointer)]);
                let second = second.attr("rawConstantIndices", b.cx.i32_array_attr(&[1]));
                let size = b.to_word(second.attr("elem_type", b.cx.type_attr(element)).value(pointer));
                emitter.call(op, Function::CheckStack, &[b.resize(op.operand(0), size.ty(), "llvm.zext"), size]);
            }
        }
        _ => {}
    }
}
