//! Keeps a thread whose check has failed from doing harm as it goes on.

use mosaic_dialect::Opcode;

use super::state::{Flag, State};
use crate::ir::{Block, Cx, Op, Value};

pub(super) fn protect(cx: &Cx, state: &State, op: Op) {
    match op.name() {
        "llvm.load" if is_always_safe(op.operand(0)) => {}
        "llvm.store" if is_always_safe(op.operand(1)) => {}
        "llvm.load"
        | "llvm.store"
        | "llvm.atomicrmw"
        | "llvm.cmpxchg"
        | "llvm.intr.assume"
        | "nvvm.cp.async.shared.global" => {
            skip_after_failure(cx, state, op);
        }
        "llvm.call" if op.callee().is_some_and(|callee| ["vprintf", "free"].contains(&callee.as_str())) => {
            skip_after_failure(cx, state, op);
        }
        name if name.starts_with("llvm.intr.mem") || name.starts_with("llvm.intr.masked.") => {
            skip_after_failure(cx, state, op)
        }
        _ if op.is(Opcode::AddVector) => skip_after_failure(cx, state, op),
        // TMA checks its own bounds, but a plain bulk copy does not.
        name if name.starts_with("nvvm.cp.async.bulk.shared") || name.starts_with("nvvm.cp.async.bulk.global") => {
            skip_after_failure(cx, state, op);
        }
        // The GPU does not trap on these, but LLVM assumes that they never happen.
        "llvm.sdiv" | "llvm.udiv" | "llvm.srem" | "llvm.urem"
            if op.operand(1).constant().is_none_or(|divisor| divisor < 1) =>
        {
            let (b, divisor) = (cx.before(op), op.operand(1));
            let zero = b.zero(divisor.ty());
            let one = b.resize(b.compare("eq", zero, zero), divisor.ty(), "llvm.zext");
            let is_safe = if op.name().starts_with("llvm.u") {
                b.compare("ne", divisor, zero)
            } else {
                state.lacks(b, Flag::Muted)
            };
            op.set_operand(1, b.select(is_safe, divisor, one));
        }
        _ => {}
    }
}

/// Whether this is the thread's own variable, or a place in a shared tile, whose indices wrap around.
fn is_always_safe(address: Value) -> bool {
    let base =
        |address: &Value| address.definer().filter(|op| op.name() == "llvm.getelementptr").map(|op| op.operand(0));
    let global = std::iter::successors(Some(address), base)
        .last()
        .and_then(Value::definer)
        .and_then(|op| op.attr("global_name"));
    is_own_variable(address) || global.is_some_and(|name| name.to_string().starts_with("@__mosaic_tile_"))
}

/// Whether this is a fixed place in the thread's own stack.
fn is_own_variable(address: Value) -> bool {
    address.definer().is_some_and(|op| match op.name() {
        "llvm.alloca" => true,
        "llvm.getelementptr" => op.operands().len() == 1 && is_own_variable(op.operand(0)),
        _ => false,
    })
}

/// Moves `op` into a block that a failed thread jumps over, with zeros for its results.
pub(super) fn skip_after_failure(cx: &Cx, state: &State, op: Op) {
    let (start, rest) = (op.block(), Block::split_after(op));
    let guarded = start.add_successor_block(&[], op.loc());
    guarded.insert(op, None);
    for result in op.results() {
        result.replace_uses_with(rest.add_argument(result.ty(), op.loc()));
    }
    cx.after(op).jump(rest, &op.results());
    let b = cx.at_end(start, op.loc());
    let zeros: Vec<Value> = op.result_types().into_iter().map(|ty| b.zero(ty)).collect();
    b.branch(state.lacks(b, Flag::Muted), (guarded, &[]), (rest, &zeros));
}
