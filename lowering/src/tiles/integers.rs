//! What can be told about an integer from the ops that compute it.

use mosaic_dialect::Opcode;
use mosaic_layout::core;

use crate::ir::{Block, Op, Value};

/// A power of two that is known to divide an integer.
pub(crate) fn known_factor(value: Value, depth: usize) -> usize {
    const ANY: usize = 1 << 20;
    let of = |value: Value| if depth == 0 { 1 } else { known_factor(value, depth - 1) };
    if let Some(constant) = value.constant() {
        return core(constant as usize | ANY);
    }
    let Some(op) = value.definer() else {
        return counting_loop(value).map_or(1, |op| of(op.operand(0)).min(of(op.operand(2))));
    };
    match op.name().trim_start_matches("arith.").trim_start_matches("index.") {
        "muli" | "mul" => (of(op.operand(0)) * of(op.operand(1))).min(ANY),
        "shli" | "shl" => (of(op.operand(0)) << op.operand(1).constant().unwrap_or(0).clamp(0, 20)).min(ANY),
        "andi" | "and" => of(op.operand(0)).max(of(op.operand(1))),
        "addi" | "add" | "subi" | "sub" | "minsi" | "minui" | "maxsi" | "maxui" | "remui" | "remsi" => {
            of(op.operand(0)).min(of(op.operand(1)))
        }
        "select" => of(op.operand(1)).min(of(op.operand(2))),
        "index_cast" | "index_castui" | "casts" | "castu" | "extsi" | "extui" | "trunci" => of(op.operand(0)),
        _ if op.is(Opcode::MaskedIndex) => of(op.operand(0)),
        _ => 1,
    }
}

/// Whether an integer is known not to be negative, short of an overflow.
pub(super) fn is_natural(value: Value, depth: usize) -> bool {
    let of = |value: Value| depth > 0 && is_natural(value, depth - 1);
    if let Some(constant) = value.constant() {
        return constant >= 0;
    }
    let Some(op) = value.definer() else { return counting_loop(value).is_some_and(|op| of(op.operand(0))) };
    match op.name().trim_start_matches("arith.").trim_start_matches("index.") {
        "index_castui" | "castu" | "extui" if op.operand(0).ty().width() < value.ty().width() => true,
        "index_cast" | "index_castui" | "casts" | "castu" | "extsi" | "trunci" | "divui" | "divu" | "shrui"
        | "shli" => of(op.operand(0)),
        _ if op.is(Opcode::MaskedIndex) => of(op.operand(0)),
        "addi" | "add" | "muli" | "mul" | "ori" | "maxui" | "minsi" | "divsi" | "remsi" => {
            op.operands().into_iter().all(of)
        }
        "andi" | "maxsi" | "minui" | "remui" | "remu" => op.operands().into_iter().any(of),
        "select" => of(op.operand(1)) && of(op.operand(2)),
        name => name == "memref.dim" || op.dialect() == "gpu" && op.operands().is_empty(),
    }
}

/// The loop whose counter `value` is.
fn counting_loop(value: Value) -> Option<Op> {
    let owner = value.owner().and_then(Block::parent);
    owner.filter(|op| op.name() == "scf.for" && op.body().is_some_and(|body| body.arguments()[0] == value))
}
