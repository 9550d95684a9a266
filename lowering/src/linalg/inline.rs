//! Inlines the helpers that work on tensors, so that fusion sees through calls, and those that a formula's body calls.

use super::has_tensors;
use crate::ir::{Cx, Op, Symbols};
use crate::tiles::inline::inline;

/// Helpers that call each other twice would double a program with each level. Past this many new ops, calls stay calls.
const MOST_OPS: usize = 200_000;

pub(super) fn run(cx: &Cx, root: Op) {
    let functions = root.children_named("func.func");
    let symbols = Symbols::new(&functions);
    let cyclic = symbols.in_cycles();
    let on_tensors = symbols.leading_to(functions.iter().copied().filter(|&function| has_tensors(function)));
    let mut calls: Vec<Op> = functions.iter().flat_map(|function| function.walk_named("func.call")).collect();
    let mut added = 0;
    while let Some(call) = calls.pop().filter(|_| added < MOST_OPS) {
        let Some(callee) = call.callee().and_then(|name| symbols.get(&name)) else { continue };
        let is_in_formula = call.ancestors().any(|outer| matches!(outer.dialect(), "linalg" | "tensor"));
        let is_plain = !cyclic.contains(&callee) && callee.regions()[0].blocks().len() == 1;
        if !is_plain || !(is_in_formula || on_tensors.contains(&callee)) {
            continue;
        }
        added += callee.walk().len();
        calls.extend(inline(cx, call, callee));
    }
}
