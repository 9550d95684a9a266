//! Finds the memrefs that host code loads or stores itself, so that a call can refuse device memory for them.
//!
//! It follows views, casts and calls. It does not follow a memref through memory, a branch or a loop's results.

use std::collections::{HashMap, HashSet};

use crate::ir::{Op, Value};

fn is_access(op: Op) -> bool {
    matches!(op.dialect(), "memref" | "affine" | "vector")
        && ["load", "store", "copy", "atomic", "transfer_", "gather", "scatter"].iter().any(|it| op.name().contains(it))
}

fn is_view(op: Op) -> bool {
    matches!(op.dialect(), "memref" | "vector") && !is_access(op) && op.name() != "memref.realloc"
}

fn is_memref(value: &Value) -> bool {
    value.ty().is_memref() || value.ty().is_unranked_memref()
}

/// Kernels must have been outlined.
pub(crate) fn accessed_memrefs(root: Op) -> HashSet<Value> {
    let functions: HashMap<String, Op> =
        root.children_named("func.func").into_iter().map(|function| (function.symbol(), function)).collect();
    let (mut pending, mut passed) = (Vec::new(), HashMap::<Value, Vec<Value>>::new());
    for op in functions.values().flat_map(|function| function.walk()) {
        if is_access(op) {
            pending.extend(op.operands());
        } else if let Some(body) = op.callee().and_then(|callee| functions.get(&callee)?.body()) {
            body.arguments()
                .into_iter()
                .zip(op.operands())
                .for_each(|(to, from)| passed.entry(to).or_default().push(from));
        }
    }
    let mut accessed = HashSet::new();
    while let Some(value) = pending.pop() {
        if is_memref(&value) && accessed.insert(value) {
            pending.extend(passed.remove(&value).unwrap_or_default());
            pending.extend(value.definer().filter(|&op| is_view(op)).and_then(|op| op.operands().first().copied()));
        }
    }
    accessed
}
