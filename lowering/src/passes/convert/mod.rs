//! Rewrites what other compilers leave in a program into the dialects that the later passes know.

mod globals;
mod modules;
mod quantized;
mod tasks;
mod winograd;

use mosaic_abi::ErrorKind;

use crate::ir::{Builder, Op};
use crate::unit::Unit;
use crate::{Result, Severity};

/// Upstream's own pipeline for TOSA without `tosa-validate`, which knows only the types and sizes of TOSA's profiles, and
/// then its passes for the ops that the pipeline leaves.
const TOSA: &str = "func.func(tosa-optional-decompositions,canonicalize,tosa-infer-shapes,tosa-make-broadcastable,\
    tosa-to-scf,tosa-to-linalg-named,canonicalize,tosa-layerwise-constant-fold,tosa-make-broadcastable,tosa-to-linalg,\
    tosa-to-tensor,tosa-to-arith{include-apply-rescale=true},canonicalize)";

/// How the names of some ops start, and upstream's passes that convert those ops. They run in this order.
const CONVERSIONS: &[(&[&str], &str)] = &[
    (&["tosa.variable"], "tosa-to-mlprogram"),
    (&["tosa."], TOSA),
    (&["shape."], "func.func(shape-to-shape-lowering),convert-shape-to-std,convert-shape-constraints,canonicalize"),
    (
        &["bufferization.dealloc", "bufferization.clone"],
        "bufferization-lower-deallocations,convert-bufferization-to-memref",
    ),
];

pub(crate) fn run(unit: &mut Unit<'_>, root: Op) -> Result<()> {
    let cx = unit.cx;
    let script = root.walk().into_iter().find(|op| op.name() == "transform.named_sequence");
    if let Some(script) = script.filter(|_| unit.trace.options.passes.is_empty()) {
        unit.tell(
            Severity::Note,
            script,
            "this script is not applied; the pass `transform-interpreter` would".to_owned(),
        );
    }
    modules::flatten(cx, root)?;
    quantized::store_plainly(cx, root)?;
    let mut ops = root.walk();
    for (starts, passes) in CONVERSIONS {
        let is_meant = |op: &Op| starts.iter().any(|start| op.name().starts_with(start));
        if ops.iter().any(|op| is_meant(op) && op.name() != "bufferization.dealloc_tensor") {
            cx.run_passes(root, passes).and_then(|()| cx.verify(root, ErrorKind::Unsupported)).map_err(|error| {
                error.with_note(None, format!("while upstream's passes convert `{}`", starts[0].trim_end_matches('.')))
            })?;
            ops = root.walk();
        }
    }
    if let Some(op) = ops.iter().find(|op| op.dialect() == "tosa") {
        let error = op.unsupported(format!("upstream's passes cannot convert this `{}`", op.name()));
        return Err(error.with_help("give it ranked tensors with static sizes, or write it with `linalg`"));
    }
    if ops.iter().any(|op| op.dialect() == "async") {
        tasks::run_in_order(cx, root)?;
    }
    for op in ops {
        match op.dialect() {
            "ml_program" => globals::convert(cx, op)?,
            "linalg" if op.name().starts_with("linalg.winograd_") => winograd::expand(cx.before(op), op)?,
            "tensor" if op.name() == "tensor.reshape" => list_sizes(cx.before(op), op),
            _ => {}
        }
    }
    Ok(())
}

/// Has the host read the sizes of a `tensor.reshape`, if they are dynamic and only a tensor has them.
fn list_sizes(b: Builder<'_>, op: Op) {
    let (list, shape) = (op.operand(1), op.result(0).ty().shape());
    let is_listed = list.definer().is_some_and(|it| matches!(it.name(), "tensor.from_elements" | "arith.constant"));
    if shape.contains(&None) && !is_listed {
        let size = |axis: usize| b.value("tensor.extract", &[list, b.index(axis as i64)], list.ty().element());
        op.set_operand(1, b.value("tensor.from_elements", &(0..shape.len()).map(size).collect::<Vec<_>>(), list.ty()));
    }
}
