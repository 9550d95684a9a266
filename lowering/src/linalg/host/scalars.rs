//! Finds the scalars that can stay on the GPU: those that come from a tensor, and go only into others.

use std::collections::HashSet;

use crate::ir::{Op, Value};
use crate::linalg::types::is_number;

fn is_formula(op: Op) -> bool {
    matches!(op.name(), "linalg.generic" | "tensor.generate" | "tensor.pad")
}

/// Whether a kernel does all that `user` does with the scalar. Sizes are the host's.
fn takes_on_gpu(user: Op, scalar: Value) -> bool {
    let is_not_among = |group: usize| user.operand_groups()[group..].iter().all(|it| !it.contains(&scalar));
    let is_a_shape = || user.result(0).users().iter().any(|it| it.name() == "tensor.reshape");
    match user.name() {
        _ if user.ancestors().any(is_formula) => true,
        "linalg.generic" | "tensor.insert" => true,
        "tensor.from_elements" => !is_a_shape(),
        "tensor.splat" => !user.operands()[1..].contains(&scalar),
        "tensor.extract_slice" => is_not_among(2),
        "tensor.insert_slice" => is_not_among(3),
        "arith.select" => user.result(0).ty().is_tensor(),
        _ => false,
    }
}

pub(super) fn deferred(function: Op) -> HashSet<Op> {
    let is_arithmetic = |op: Op| {
        matches!(op.dialect(), "arith" | "math" | "complex")
            && op.operands().into_iter().chain(op.results()).all(|it| is_number(it.ty()))
    };
    let mut ops = function.walk();
    ops.retain(|&op| (op.name() == "tensor.extract" || is_arithmetic(op)) && !op.ancestors().any(is_formula));
    let mut possible = HashSet::new();
    for &op in ops.iter().rev() {
        let stays = |scalar: Value| {
            scalar.users().into_iter().all(|user| possible.contains(&user) || takes_on_gpu(user, scalar))
        };
        if op.results().into_iter().all(stays) {
            possible.insert(op);
        }
    }
    let mut deferred = HashSet::new();
    for op in ops.into_iter().filter(|op| possible.contains(op)) {
        if op.name() == "tensor.extract"
            || op.operands().iter().any(|it| it.definer().is_some_and(|it| deferred.contains(&it)))
        {
            deferred.insert(op);
        }
    }
    deferred
}
