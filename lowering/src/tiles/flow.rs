//! Where values go in structured control flow.

use std::collections::{HashMap, HashSet};

use super::is_elementwise;
use crate::Result;
use crate::dialect::is_tile_op;
use crate::ir::{Block, Op, Value};

pub(crate) fn is_structured(op: Op) -> bool {
    matches!(op.name(), "scf.for" | "scf.if" | "scf.while" | "scf.index_switch" | "scf.execute_region")
}

pub(super) fn is_loop(op: Op) -> bool {
    matches!(op.name(), "scf.for" | "scf.while")
}

fn arguments(op: Op, region: usize) -> Vec<Value> {
    op.regions()[region].first_block().map(Block::arguments).unwrap_or_default()
}

/// For each operand of `op` that control flow hands on: its position, and the value that it becomes.
pub(crate) fn targets(op: Op) -> Vec<(usize, Value)> {
    let parent = op.parent().filter(|&parent| is_structured(parent));
    let (first, values) = match (op.name(), parent.map(|parent| (parent.name(), parent))) {
        ("scf.for", _) => (3, op.results()),
        ("scf.while", _) => (0, arguments(op, 0)),
        ("scf.condition", Some((_, parent))) => (1, parent.results()),
        ("scf.yield", Some(("scf.while", parent))) => (0, arguments(parent, 0)),
        ("scf.yield", Some((_, parent))) => (0, parent.results()),
        _ => (0, Vec::new()),
    };
    (first..).zip(values).collect()
}

/// The block arguments of `op` that are one of its results seen from inside, each with that result.
pub(crate) fn twins(op: Op) -> Vec<(Value, Value)> {
    let inside = match op.name() {
        "scf.for" => arguments(op, 0).split_off(1),
        "scf.while" => arguments(op, 1),
        _ => Vec::new(),
    };
    inside.into_iter().zip(op.results()).collect()
}

/// For each value that these ops' control flow gives: those that may be handed to it, and its twin.
pub(crate) fn sources(ops: &[Op]) -> HashMap<Value, Vec<Value>> {
    let mut sources: HashMap<Value, Vec<Value>> = HashMap::new();
    for &op in ops {
        targets(op).into_iter().for_each(|(at, to)| sources.entry(to).or_default().push(op.operand(at)));
        for (inside, result) in twins(op) {
            sources.entry(inside).or_default().push(result);
            sources.entry(result).or_default().push(inside);
        }
    }
    sources
}

/// Whether `judge` accepts all that these values are computed from, through control flow too. It gets the op that owns each
/// value, and gives `None` to leave the verdict to that op's operands.
pub(super) fn all_behind(
    mut open: Vec<Value>,
    sources: &HashMap<Value, Vec<Value>>,
    judge: impl Fn(Op) -> Option<bool>,
) -> bool {
    let mut seen = HashSet::new();
    while let Some(value) = open.pop() {
        let Some(op) = value.definer().or_else(|| value.owner()?.parent()).filter(|_| seen.insert(value)) else {
            continue;
        };
        if is_structured(op) {
            open.extend(sources.get(&value).into_iter().flatten().copied().chain(controls(op)));
            continue;
        }
        match judge(op) {
            Some(false) => return false,
            Some(true) => {}
            None => open.extend(op.operands()),
        }
    }
    true
}

/// The values that decide whether, and how often, the regions of `op` run.
pub(crate) fn controls(op: Op) -> Vec<Value> {
    match op.name() {
        "scf.for" => op.operands()[..3].to_vec(),
        "scf.while" => {
            op.body().and_then(Block::terminator).map(|condition| condition.operand(0)).into_iter().collect()
        }
        _ => op.operands(),
    }
}

/// Fails if a tile goes where the lowering cannot follow it.
pub(super) fn check_supported(op: Op) -> Result<()> {
    if !op.successors().is_empty() {
        return Err(op.unsupported(format!("a kernel with tiles cannot use `{}`; use `scf`", op.name())));
    }
    if op.dialect() == "mosaic" || !is_tile_op(op) {
        return Ok(());
    }
    if op.operands().into_iter().chain(op.results()).any(|value| value.ty().dialect() == "mosaic") {
        let error = op.unsupported(format!("shared tiles and barriers cannot pass through `{}`", op.name()));
        return Err(error.with_help("carry an index, and pick the stage or the barrier where it is used"));
    }
    if is_elementwise(op) || is_structured(op) || !targets(op).is_empty() {
        return Ok(());
    }
    Err(op.unsupported(format!("`{}` does not work on tiles", op.name())))
}

/// Fails if a tile comes from outside the kernel, or if it has code that nothing leads to.
pub(super) fn check_kernel(kernel: Op) -> Result<()> {
    if let Some(ty) =
        arguments(kernel, 0).into_iter().map(Value::ty).find(|ty| ty.is_tensor() || ty.dialect() == "mosaic")
    {
        let error = kernel.invalid(format!("a kernel cannot take a {ty}"));
        return Err(error.with_help("pass a memref, and load or allocate in the kernel"));
    }
    let regions = kernel.walk().into_iter().chain([kernel]).flat_map(Op::regions);
    match regions.filter_map(|region| region.blocks().get(1)?.first_op()).next() {
        Some(op) => Err(op.unsupported("nothing leads to this block, and a kernel with tiles cannot have such a one")),
        None => Ok(()),
    }
}
