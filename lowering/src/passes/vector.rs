//! Expands the `vector` ops that upstream's conversion passes leave alone.
//!
//! The patterns for them exist, but in passes that run only on `func.func`. The transform dialect applies them anywhere.

use crate::Result;
use crate::ir::{AffineExpr, Attr, Op};
use crate::unit::Unit;

/// An op, and the pattern sets that remove it.
const EXPANSIONS: &[(&str, &[&str])] = &[
    ("vector.mask", &["lower_masked_transfers"]),
    ("vector.multi_reduction", &["lower_multi_reduction"]),
    ("vector.scan", &["lower_scan"]),
    ("vector.transfer_read", &["transfer_permutation_patterns"]),
    ("vector.transfer_write", &["transfer_permutation_patterns"]),
];

pub(crate) fn run(unit: &mut Unit<'_>, root: Op) -> Result<()> {
    let ops = root.walk();
    for op in &ops {
        if let Some(value) = op
            .defined_values()
            .into_iter()
            .find(|value| value.ty().element().is_scalable_vector() || value.ty().is_scalable_vector())
        {
            return Err(
                op.unsupported(format!("{} is a scalable vector, which neither the GPU nor the host has", value.ty()))
            );
        }
        if op.name() == "vector.vscale" {
            return Err(
                op.unsupported("`vector.vscale` is about scalable vectors, which neither the GPU nor the host has")
            );
        }
    }
    let needed = EXPANSIONS
        .iter()
        .filter(|(name, _)| ops.iter().any(|op| op.name() == *name))
        .flat_map(|(_, patterns)| *patterns);
    let patterns: String = needed.map(|name| format!("transform.apply_patterns.vector.{name}\n")).collect();
    if patterns.is_empty() {
        return Ok(());
    }
    // The patterns fold whatever else they meet, so functions without such ops are left as they are.
    let holds_one =
        |function: &Op| function.walk().iter().any(|op| EXPANSIONS.iter().any(|(name, _)| op.name() == *name));
    let functions: Vec<Op> = ops.into_iter().filter(|&op| crate::describe::is_function(op)).filter(holds_one).collect();
    unit.cx.apply_patterns(&functions, &patterns)
}

/// The axis of the memref that each axis of a vector runs along.
pub(crate) fn axes_of_vector(op: Op, memref_rank: usize, vector_rank: usize) -> Vec<Option<usize>> {
    let input = |expr: AffineExpr| if let AffineExpr::Input(axis) = expr { Some(axis) } else { None };
    match op.attr("permutation_map").and_then(Attr::affine_results) {
        Some(map) => map.into_iter().map(input).collect(),
        None => (0..vector_rank).map(|axis| (memref_rank + axis).checked_sub(vector_rank)).collect(),
    }
}
