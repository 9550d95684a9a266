//! The front end for `linalg` and `tensor`: host code on tensors becomes host code that launches kernels.
//!
//! 1. [`inline`] puts helpers into their callers, and upstream turns named ops into `linalg.generic`.
//! 2. [`host`] walks each function, and has [`import`] add its ops to a [`graph`] of formulas, made of [`terms`]. A graph
//!    ends where other code needs one of its tensors.
//! 3. [`fusion`] chooses by their [`facts`] which tensors go to memory, and so the kernels.
//! 4. [`schedule`] chooses each kernel's loops and tiles, and [`emit`] writes it: in plain tiles, or else with a thread for
//!    each element, which can compute any formula.
//! 5. [`host`] plans the memory, and launches the kernels.

mod emit;
mod facts;
mod fusion;
mod graph;
mod host;
mod import;
mod inline;
mod schedule;
mod terms;
mod types;

use std::collections::HashSet;

pub(crate) use self::host::memrefs;
pub(crate) use self::import::captured;
use crate::Result;
use crate::describe::is_entry;
use crate::dialect::ASSERT;
use crate::ir::{Op, Symbols};
use crate::unit::Unit;

/// Whether the op itself is one for this front end, or takes or gives a tensor.
fn is_on_tensors(op: Op) -> bool {
    matches!(op.dialect(), "linalg" | "tensor" | "bufferization")
        || op.operands().into_iter().chain(op.defined_values()).any(|value| value.ty().is_tensor())
}

/// The same for the op and all in it.
fn has_tensors(op: Op) -> bool {
    is_on_tensors(op) || op.walk().into_iter().any(is_on_tensors)
}

/// Tiles in host code are a mistake, which a later pass names.
fn functions(root: Op) -> Vec<Op> {
    let has_tiles = |function: Op| function.walk().iter().any(|op| op.dialect() == "mosaic" && op.name() != ASSERT);
    root.children_named("func.func").into_iter().filter(|&it| has_tensors(it) && !has_tiles(it)).collect()
}

pub(crate) fn run(unit: &mut Unit<'_>, root: Op) -> Result<()> {
    let is_on_memrefs = |op: &Op| op.dialect() == "linalg" && !op.regions().is_empty() && op.results().is_empty();
    if crate::device::device_ops(root).iter().any(is_on_memrefs) {
        unit.cx.run_passes(root, "gpu.module(convert-linalg-to-loops)")?;
    }
    if functions(root).is_empty() {
        return Ok(());
    }
    inline::run(unit.cx, root);
    let host: Vec<Op> = root.children().into_iter().filter(|op| op.name() != "gpu.module").collect();
    let used = Symbols::new(&host).reached_from(host.iter().copied().filter(|&op| is_entry(op)));
    host.into_iter().filter(|op| !used.contains(op)).for_each(Op::erase);
    let named = root.walk().into_iter().filter(|op| op.dialect() == "linalg" && !op.regions().is_empty());
    let names = named.map(|op| (op.loc(), op.name())).collect();
    unit.cx.run_passes(root, "func.func(linalg-generalize-named-ops)")?;
    if root.walk().iter().any(|op| op.dialect() == "complex") {
        unit.cx.run_passes(root, "func.func(convert-complex-to-standard)")?;
    }

    let called: HashSet<String> = root.references().into_iter().map(|(_, name)| name).collect();
    let mut kernels = host::Kernels::new(root, names);
    for function in functions(root) {
        host::lower(unit, &mut kernels, function, !called.contains(&function.symbol()))?;
    }
    root.children_named("func.func").into_iter().for_each(|function| host::convert_signature(unit.cx, function));
    Ok(())
}
