//! Finds the kernels in which a failed check cannot keep any thread waiting, so that no wait need look out for one.
//!
//! A thread whose check fails goes on, and its loads give zeros. If no load has a say in which barriers it passes, it passes
//! the same ones as ever. And if its loops go by the sizes of tensors, they are as short as ever.

use mosaic_dialect::{Group, Role};

use super::flow;
use crate::dialect::is_tile_op;
use crate::ir::{Op, Value};

/// How deep the expression of a loop's bound is followed.
const DEPTH: usize = 40;

pub(super) fn is_steady(kernel: Op) -> bool {
    let (ops, mut steering) = (kernel.walk(), Vec::new());
    for &op in &ops {
        let is_opaque = match op.name() {
            "scf.while" | "llvm.inline_asm" | "llvm.call_intrinsic" | "llvm.intr.trap" => true,
            _ if op.is_opaque_call() => true,
            name => {
                op.dialect() == "nvgpu" || op.dialect() == "nvvm" && !is_register(name) && name != "nvvm.griddepcontrol"
            }
        };
        let is_long = op.name() == "scf.for"
            && !(op.operands()[..2].iter().all(|&it| is_modest(it, DEPTH)) && is_positive(op.operand(2)));
        if is_opaque || is_long || op.acts_as_atomic() && op.has_attr("ordering") {
            return false;
        }
        let is_joint = |op: &Op| is_tile_op(*op) || op.dialect() == "gpu" && !is_position(*op);
        if op.name() == "scf.for" || flow::is_structured(op) && op.walk().iter().any(is_joint) {
            steering.extend(flow::controls(op));
        } else if !op.regions().is_empty() && op.walk().iter().any(is_joint) {
            return false;
        } else if op.definition().is_some_and(|it| matches!(it.group, Group::Synchronisation | Group::Tma)) {
            steering.extend([Role::Index, Role::Parity, Role::Rank].into_iter().flat_map(|role| op.all(role)));
        } else if op.name() == "gpu.shuffle" {
            steering.push(op.operand(2));
        }
    }
    flow::all_behind(steering, &flow::sources(&ops), is_kept_by_failure)
}

fn is_register(name: &str) -> bool {
    name.starts_with("nvvm.read.ptx.sreg.")
}

/// Whether `op` gives a number or a size of the launch.
fn is_position(op: Op) -> bool {
    let is_clock = ["clock", "timer"].iter().any(|word| op.name().contains(word));
    (op.dialect() == "gpu" || is_register(op.name()))
        && op.operands().is_empty()
        && op.results().len() == 1
        && !is_clock
}

/// Whether the results of `op` are the same in a muted thread, or `None` if they are where its operands are.
pub(super) fn is_kept_by_failure(op: Op) -> Option<bool> {
    // A muted thread has another divisor in a signed division.
    let is_signed_division =
        ["divs", "rems"].iter().any(|word| op.name().contains(word)) && op.operand(1).constant() < Some(1);
    let is_pure = ["arith", "index"].contains(&op.dialect()) && !is_signed_division || op.name() == "memref.dim";
    (!is_pure).then(|| is_position(op) || op.name() == "gpu.func")
}

fn is_positive(step: Value) -> bool {
    let is_cast = |op: &Op| ["arith.index_cast", "arith.index_castui", "arith.extui"].contains(&op.name());
    step.constant() > Some(0)
        || step.definer().is_some_and(|op| op.name() == "gpu.grid_dim" || is_cast(&op) && is_positive(op.operand(0)))
}

/// Whether an integer is made of sizes and positions in a way that cannot wrap below zero. No check need keep it small.
fn is_modest(value: Value, depth: usize) -> bool {
    let of = |value: Value| depth > 0 && is_modest(value, depth - 1);
    if let Some(constant) = value.constant() {
        return constant >= 0;
    }
    let Some(op) = value.definer() else {
        let counted = value.owner().and_then(|block| block.parent()).filter(|op| op.name() == "scf.for");
        return counted.and_then(Op::body).is_some_and(|body| body.arguments()[0] == value);
    };
    let operands = op.operands();
    match op.name().trim_start_matches("arith.") {
        "index_cast" | "index_castui" | "extui" | "extsi" | "trunci" | "divui" | "ceildivui" | "shrui" => {
            of(operands[0])
        }
        "cmpi" => true,
        "addi" | "muli" | "maxui" | "maxsi" | "minsi" => operands.into_iter().all(of),
        "minui" | "andi" | "remui" => operands.into_iter().any(of),
        "select" => (1..3).all(|at| of(operands[at]) || at == 2 && is_count_of_steps(operands[0], operands[2], depth)),
        "subi" => {
            let larger = operands[0].definer().filter(|op| op.name() == "arith.maxui");
            larger.is_some_and(|max| {
                max.operands().contains(&operands[1])
                    && max.operands().into_iter().all(|it| it == operands[1] || of(it))
            })
        }
        name => name == "memref.dim" || is_position(op),
    }
}

/// Whether `count` is `(n - 1) / step + 1` for a modest `n`, and `is_empty` holds where that is zero.
fn is_count_of_steps(is_empty: Value, count: Value, depth: usize) -> bool {
    let first = |value: Value, name: &str, second: Option<i64>| {
        value
            .definer()
            .filter(|op| op.name() == name && second.is_none_or(|it| op.operand(1).constant() == Some(it)))
            .map(|op| op.operand(0))
    };
    let n = first(count, "arith.addi", Some(1))
        .and_then(|it| first(it, "arith.divui", None))
        .and_then(|it| first(it, "arith.subi", Some(1)));
    let tests = |predicate: &str, bound: i64| {
        let own =
            is_empty.definer().map(|op| super::int_attr(op, "predicate")).and_then(|at| crate::ir::PREDICATES.get(at));
        own == Some(&predicate) && first(is_empty, "arith.cmpi", Some(bound)) == n
    };
    n.is_some_and(|n| depth > 0 && is_modest(n, depth - 1)) && (tests("eq", 0) || tests("ult", 1))
}
